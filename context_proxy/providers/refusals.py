"""Reads a provider's error reply for the few refusals that the proxy can put right.

Providers word these refusals in their own ways. Known wordings are matched as text, and any other is taken for an
overflow if one of its clauses says that the prompt's length is past a limit.

An error may quote the request, as a validation error does, and anyone can write "maximum context length is 100" in a
message. What is learned from a refusal applies to every tenant, so one whose wording also stands in the request is
marked as `echoed`. It may still be real: people do ask about these errors. It is worth a retry, but teaches nothing.
"""

import re
import string
from collections.abc import Iterable
from enum import Enum

from msgspec import Struct

from context_proxy.immutable import replace

_REFUSING_STATUSES = (400, 404, 413, 422, 500)
_LONGEST_ERROR = 8000  # bytes that are looked at
_NEAR_CHARACTERS = 80
_END_LETTERS = 12  # about two words
_NOT_ALPHANUMERIC = bytes(set(range(128)) - set((string.ascii_lowercase + string.digits).encode()))
_ESCAPED_SPACE = re.compile(rb"\\(?:[nrtbf]|u00[01][0-9a-f])")


def _any_of(*wordings: str) -> re.Pattern[str]:
    """`N` in a wording stands for a number, which is captured."""
    return re.compile("|".join(wordings).replace("N", r"(\d[\d,]{0,12})"))


_NOT_OVERFLOW = _any_of(
    *("rate.?limit", "per min", r"\btpm\b", "per (?:hour|day)", "too many tokens(?!.{0,60}prompt)", "throttl", "quota"),
    *("maximum tokens you requested", "valid range of max_tokens", "cannot be greater than"),
)
_OVERFLOW = _any_of(
    "context.?length.?exceeded",
    "maximum context length",
    "configured limit of",
    "exceeds the context window",
    "prompt is too long",
    "input token count.{0,40}exceeds",
    "input is too long",
    "longer than the model's context length",
    "exceed_context_size_error",
    "exceeds the available context size",
    "greater than the context length",
    "context length of only",
    "reduce the length of the messages",
    "too large for model with",
    "maximum prompt length",
    "exceed context limit",
    "contextwindowexceeded",
    "`inputs` (?:tokens . `max_new_tokens` must be|must have less than)",
    r"current length is \d+ while limit is",
    "range of input length should be",
    "(?:上下文|输入|提示词)[^。]{0,24}(?:超出|超过|超长|过长)",
)

# An overflow in any other words names a length and an excess in one clause, and is not about some other field.
_CLAUSE = re.compile(r'(?:(?![.;] )[^"\n])+')
_LENGTH = (
    r"(?:tokens?\b|context.?(?:window|length|size|limit)|(?:prompt|input|conversation|messages).?(?:length|size)"
    r"|(?<![a-z'`.])(?:prompt|input|conversation|context|messages)(?= (?:is |are |was )?(?:too l|exceed|overflow)))"
)
_EXCESS = (
    r"(?:exceed|overflow|too (?:long|large|big|many)|(?:longer|larger|greater|more) than|not fit|over the|limit is)"
)
_PAST_A_LIMIT = re.compile(f"{_LENGTH}.{{0,80}}?{_EXCESS}|{_EXCESS}.{{0,80}}?{_LENGTH}")
_OF_THE_PROMPT = _any_of("prompt", "input", "context", "messages", "conversation")
_OF_THE_REPLY = _any_of("max.?(?:new.?)?tokens", "output", "completion", "generat")
_OF_ANOTHER_FIELD = _any_of(
    *("tool", "function", "schema", "description", "metadata", r"\bstop", "logit", "budget", "cache", "image", "audio"),
    *("string", "array", "credit", "balance", "billing", "daily", "monthly", r"(?:access|api|auth\w*|bearer).token"),
)
# A limit this many times the size of the request and its reply is a limit on something else.
_UNRELATED_LIMIT_FACTOR = 8

_TOO_MANY_IMAGES = _any_of(
    "too (?:many images|much media)",
    r"(?:at most|up to|more than|maximum of) \d+ image",
    r"\d+ images.{0,40}(?:exceed|maximum|limit)",
    "(?:number of (?:input )?images|image count|images (?:allowed )?per (?:request|prompt)).{0,40}(?:exceed|limit|max)",
    "(?:exceed|max).{0,40}(?:number of (?:allowed |input )?images|image count)",
)
_IMAGE_CAP = _any_of(
    "(?:at most|up to|more than|>) N",
    r"(?:max|maximum|limit|allowed)(?: is| of|:)? \(?N",
    r"images(?: is|:| \() ?N",
)
# Anthropic takes only smaller images once a request has more than so many.
_LARGE_AMONG_MANY = _any_of("max allowed size for many-image requests")
_MANY_IMAGES = 20
_TOO_MANY_BYTES = _any_of(
    "request_too_large",
    "(?:request|payload|entity|body)(?: size| body)? (?:is )?too large",
    "(?:request|payload|body) (?:size |length )?exceed.{0,40}(?:size|bytes|[km]i?b)",
)
_INPUT_CAP = _any_of(
    "configured limit of N", r"allowed \(N\)", r"input length should be \[\d+, ?N", "must have less than N"
)
_WINDOW = _any_of(
    "maximum (?:context|prompt) length (?:is|of) N",
    "tokens > N maximum",
    r"context (?:length|size) \(N tokens\)",
    r'n_ctx\\*"?: ?N',
    "context length of only N",
    "too large for model with N",
    r"exceed context limit: \d+ \+ \d+ > N",
    "`max_new_tokens` must be <= N",
)
# A bare number in brackets is left out: MiniMax puts its error code there.
_ANY_LIMIT = _any_of(
    r"(?:limit|max|maximum|window|max(?:imum)? length|context (?:length|size))(?: is| of|:)? N", "N.token limit"
)
# "You requested N" is left out: it includes max_tokens. So are lower bounds and counts of characters.
_PROMPT = _any_of(
    "resulted in N tokens",
    "too long: N tokens",
    r"input token count \(N\)",
    r"\(N tokens\) (?:is longer|exceeds)",
    r'n_prompt_tokens\\*"?: ?N',
    "N in (?:the messages|your prompt)",
    "contains N (?:input )?tokens",
    "N of text input",
    "(?:prompt token count of|current length is) N",
    "given: N",
    r"exceed context limit: N \+",
)
# Refusals of the fields of a bridged request.
_LONGEST_REPLY = re.compile(
    r"supports at most (\d{1,9}) completion tokens"
    r"|valid range of max_tokens is \[1, (\d{1,9})\]"
    r"|> (\d{1,9}), which is the maximum allowed number of output tokens"
    r"|max_(?:completion_)?tokens\W{0,2} must be less than or equal to \W?(\d{1,9})"
)
_NO_REASONING = re.compile(
    r"does not support (?:thinking|reasoning)"
    r"|(?:unsupported parameter|unrecognized request argument supplied): \W{0,2}reasoning"
    r"|reasoning.effort\W{0,2} is not supported with this model"
)


class Quirk(Enum):
    """A rule of the model's template or API. The values are stored."""

    ONE_SYSTEM = "one_system"
    NO_SYSTEM = "no_system"
    BOUND_THINKING = "bound_thinking"
    NO_TOOLS = "no_tools"
    NO_CACHE_MARKS = "no_cache_marks"
    NO_STREAM_OPTIONS = "no_stream_options"
    NO_REASONING = "no_reasoning"  # it holds for bridged requests


_NO_SYSTEM_ROLE = _any_of(
    "system (?:role|messages?) (?:is |are )?not (?:supported|allowed)", "developer instruction is not enabled"
)
_QUIRKS = {
    Quirk.ONE_SYSTEM: _any_of(
        "system message must be at the beginning", "roles must alternate", "(?:only one|multiple) system message"
    ),
    Quirk.NO_SYSTEM: _NO_SYSTEM_ROLE,
    Quirk.NO_CACHE_MARKS: _any_of(
        "(?:unsupported|unrecognized|unknown|extra|additional).{0,80}cache_(?:control|breakpoint)",
        "cache_(?:control|breakpoint).{0,60}(?:not (?:permitted|supported|allowed)|unsupported)",
    ),
    Quirk.BOUND_THINKING: _any_of("bound to a different conversation"),
    Quirk.NO_TOOLS: _any_of(
        r"(?:does not|doesn't) support (?:parameters: \[[^\]]*)?(?:tools|(?:tool|function).?(?:use|call))",
        r"(?:tools|(?:tool|function).?(?:use|call(?:s|ing)))\W{0,3} (?:is |are )?not (?:\w+ )?(?:supported|enabled)",
        r"(?:unsupported|unrecognized|unknown) (?:parameter|request argument supplied|field)\W{1,5}tools",
        "no endpoints found that support tool use",
        "tools param requires --jinja",
        "requires --enable-auto-tool-choice",
    ),
}


class Overflow(Struct, frozen=True):
    """The prompt was too long. The numbers are the provider's own, where it gave them."""

    window: int | None
    input_only: bool
    prompt: int | None
    echoed: bool = False


class BrokenRule(Struct, frozen=True):
    quirk: Quirk
    echoed: bool = False


class TooManyImages(Struct, frozen=True):
    most: int | None
    echoed: bool = False


class TooManyBytes(Struct, frozen=True):
    echoed: bool = False


class RefusedFields(Struct, frozen=True):
    """What a bridged request may not ask of a model that the model table lacks, or is wrong about.

    An Azure deployment has a name of its owner's choosing, and LiteLLM takes every model of Ollama's to reason. Agents
    always ask for reasoning and for a long reply, so without this they could not use such a model at all.
    """

    longest_reply: int | None
    reasoning: bool
    echoed: bool


Refusal = Overflow | BrokenRule | TooManyImages | TooManyBytes


def may_be_refusal(status: int) -> bool:
    return status in _REFUSING_STATUSES


def error_text(error: bytes) -> str:
    """The start of an error, in the form in which wordings are matched."""
    return _readable(error[:_LONGEST_ERROR]).decode("utf-8", "replace")


def read_refusal(status: int, error: bytes, request: bytes = b"", *, tokens: int | None = None) -> Refusal | None:
    """`request` is all that the caller had a hand in: the body as it was sent, and the headers.

    `tokens` is the size of the prompt and its reply, where the caller has counted it.
    """
    if not may_be_refusal(status):
        return None
    text = error_text(error)
    may_be_size = not _NOT_OVERFLOW.search(text)
    if may_be_size and _OVERFLOW.search(text):
        return _read_overflow(text, list(_OVERFLOW.finditer(text)), _Echoes(request))
    for quirk, wording in _QUIRKS.items():
        if wording.search(text):
            return BrokenRule(quirk, echoed=_Echoes(request).holds_all(wording.finditer(text)))
    if not may_be_size:
        return None
    return (
        _read_image_cap(text, request)
        or _judge_overflow(text, request, tokens)
        or _read_byte_cap(status, text, request)
    )


def read_refused_fields(error: bytes, request: bytes) -> RefusedFields | None:
    """`request` is all that the caller had a hand in, as for `read_refusal`."""
    text = error_text(error)
    limit, reasoning = _LONGEST_REPLY.search(text), _NO_REASONING.search(text)
    wordings = [match for match in (limit, reasoning) if match]
    if not wordings:
        return None
    return RefusedFields(
        longest_reply=int("".join(limit.groups(""))) if limit else None,
        reasoning=reasoning is not None,
        echoed=any(map(_Echoes(request).holds, wordings)),
    )


class _Echoes:
    """Tells whether words of an error came from the request. Only letters and digits count, as quoting is lossy."""

    def __init__(self, request: bytes) -> None:
        # An error may quote a line break as its escape, which holds a letter, or as a space.
        spellings = (_readable(request), _ESCAPED_SPACE.sub(b"", _readable(request)))
        self._letters = b" ".join(spelling.translate(None, _NOT_ALPHANUMERIC) for spelling in spellings)

    def holds(self, match: re.Match[str]) -> bool:
        return match.group().encode().translate(None, _NOT_ALPHANUMERIC) in self._letters

    def holds_an_end_of(self, match: re.Match[str]) -> bool:
        letters = match.group().encode().translate(None, _NOT_ALPHANUMERIC)
        return letters[:_END_LETTERS] in self._letters or letters[-_END_LETTERS:] in self._letters

    def holds_all(self, matches: Iterable[re.Match[str]]) -> bool:
        return all(map(self.holds, matches))

    def best(self, matches: Iterable[re.Match[str]]) -> re.Match[str] | None:
        """The first match that is the provider's own, or else the first."""
        return min(matches, key=self.holds, default=None)


def _read_overflow(text: str, wordings: list[re.Match[str]], echoes: _Echoes) -> Overflow:
    window = echoes.best([*_INPUT_CAP.finditer(text), *_WINDOW.finditer(text)])
    echoed = echoes.holds(window) if window else echoes.holds_all(wordings)
    if window is None:
        # Such a number may be anything, so it counts only if it stands close behind the wording.
        window = _ANY_LIMIT.search(text, wordings[0].start(), wordings[0].end() + _NEAR_CHARACTERS)
        echoed = echoed or bool(window and echoes.holds(window))
    prompt = echoes.best(_PROMPT.finditer(text))
    return Overflow(
        window=_number(window),
        input_only=window is not None and window.re is _INPUT_CAP,
        prompt=None if prompt and echoes.holds(prompt) else _number(prompt),
        echoed=echoed,
    )


def _judge_overflow(text: str, request: bytes, tokens: int | None) -> Overflow | None:
    for clause in _CLAUSE.finditer(text):
        words = clause.group()
        is_of_the_reply = _OF_THE_REPLY.search(words) and not _OF_THE_PROMPT.search(words)
        wording = _PAST_A_LIMIT.search(text, *clause.span())
        if not wording or is_of_the_reply or _OF_ANOTHER_FIELD.search(words) or "bytes" in words:
            continue
        echoes = _Echoes(request)
        overflow = _read_overflow(text, [wording], echoes)
        if tokens and overflow.window and overflow.window > tokens * _UNRELATED_LIMIT_FACTOR:
            return None
        # The match may begin in the provider's own words and run on into a quotation.
        return replace(overflow, echoed=overflow.echoed or echoes.holds_an_end_of(wording))
    return None


def _read_image_cap(text: str, request: bytes) -> TooManyImages | None:
    if _LARGE_AMONG_MANY.search(text):
        return TooManyImages(_MANY_IMAGES, echoed=True)  # it holds for these images, and is no fact about the model
    wording = _TOO_MANY_IMAGES.search(text)
    if not wording:
        return None
    echoes = _Echoes(request)
    cap = _IMAGE_CAP.search(text, wording.start(), wording.end() + _NEAR_CHARACTERS)
    return TooManyImages((_number(cap) or 0) if cap else None, echoed=echoes.holds(wording))


def _read_byte_cap(status: int, text: str, request: bytes) -> TooManyBytes | None:
    if status == 413:
        return TooManyBytes()
    wording = _TOO_MANY_BYTES.search(text)
    return TooManyBytes(echoed=_Echoes(request).holds(wording)) if wording else None


def _number(match: re.Match[str] | None) -> int | None:
    if match is None:
        return None
    digits = next(group for group in match.groups() if group)
    return int(digits.replace(",", "")) or None


def _readable(data: bytes) -> bytes:
    """In lower case, and without the JSON escapes that some servers use for plain characters."""
    return data.lower().replace(b"\\u003e", b">").replace(b"\\u003c", b"<").replace(b"\\u0027", b"'")
