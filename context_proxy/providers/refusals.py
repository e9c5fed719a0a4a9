"""Reads a provider's error reply for the few refusals that the proxy can put right.

Providers word these refusals in their own ways, so they are matched as text. But an error may also quote the request,
as a validation error does, and anyone can write "maximum context length is 100" in a message. What is learned from a
refusal applies to every tenant, so a match that also stands in the request is marked as `echoed`. Such a refusal may
still be real: people do ask about these errors. It is worth a retry, but it teaches nothing.
"""

import re
import string
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum

_REFUSING_STATUSES = (400, 404, 413, 422, 500)
_LONGEST_ERROR = 8000  # bytes that are looked at
_NOT_ALPHANUMERIC = bytes(set(range(256)) - set((string.ascii_lowercase + string.digits).encode()))
_ESCAPED_SPACE = re.compile(rb"\\(?:[nrtbf]|u00[01][0-9a-f])")


def _any_of(*wordings: str) -> re.Pattern[str]:
    """`N` in a wording stands for a number, which is captured."""
    return re.compile("|".join(wordings).replace("N", r"(\d[\d,]{0,12})"))


_NOT_OVERFLOW = _any_of(
    *("rate.?limit", "per min", r"\btpm\b", "too many tokens", "throttl", "quota", "request_too_large"),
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
)
_INPUT_CAP = _any_of("configured limit of N", r"allowed \(N\)")
_WINDOW = _any_of(
    "maximum (?:context|prompt) length (?:is|of) N",
    "tokens > N maximum",
    r"context (?:length|size) \(N tokens\)",
    r'n_ctx\\*"?: ?N',
    "context length of only N",
    "too large for model with N",
    r"exceed context limit: \d+ \+ \d+ > N",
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
    r"exceed context limit: N \+",
)


class Quirk(Enum):
    """A rule of the model's template or API. The values are stored."""

    ONE_SYSTEM = "one_system"
    NO_SYSTEM = "no_system"
    BOUND_THINKING = "bound_thinking"
    NO_TOOLS = "no_tools"


_QUIRKS = {
    Quirk.ONE_SYSTEM: _any_of(
        "system message must be at the beginning", "roles must alternate", "(?:only one|multiple) system message"
    ),
    Quirk.NO_SYSTEM: _any_of("system role (?:is )?not supported", "developer instruction is not enabled"),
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


@dataclass(frozen=True, slots=True)
class Overflow:
    """The prompt was too long. The numbers are the provider's own, where it gave them."""

    window: int | None
    input_only: bool
    prompt: int | None
    echoed: bool = False


@dataclass(frozen=True, slots=True)
class BrokenRule:
    quirk: Quirk
    echoed: bool = False


Refusal = Overflow | BrokenRule


def may_be_refusal(status: int) -> bool:
    return status in _REFUSING_STATUSES


def read_refusal(status: int, error: bytes, request: bytes = b"") -> Refusal | None:
    """`request` is all that the caller had a hand in: the body as it was sent, and the headers."""
    if not may_be_refusal(status):
        return None
    text = _readable(error[:_LONGEST_ERROR]).decode("utf-8", "replace")
    if _OVERFLOW.search(text) and not _NOT_OVERFLOW.search(text):
        return _read_overflow(text, _Echoes(request))
    for quirk, wording in _QUIRKS.items():
        if wording.search(text):
            return BrokenRule(quirk, echoed=_Echoes(request).holds_all(wording.finditer(text)))
    return None


class _Echoes:
    """Tells whether words of an error came from the request. Only letters and digits count, as quoting is lossy."""

    def __init__(self, request: bytes) -> None:
        # An error may quote a line break as its escape, which holds a letter, or as a space.
        spellings = (_readable(request), _ESCAPED_SPACE.sub(b"", _readable(request)))
        self._letters = b" ".join(spelling.translate(None, _NOT_ALPHANUMERIC) for spelling in spellings)

    def holds(self, match: re.Match[str]) -> bool:
        return match.group().encode().translate(None, _NOT_ALPHANUMERIC) in self._letters

    def holds_all(self, matches: Iterable[re.Match[str]]) -> bool:
        return all(map(self.holds, matches))

    def best(self, matches: Iterable[re.Match[str]]) -> re.Match[str] | None:
        """The first match that is the provider's own, or else the first."""
        return min(matches, key=self.holds, default=None)


def _read_overflow(text: str, echoes: _Echoes) -> Overflow:
    window = echoes.best([*_INPUT_CAP.finditer(text), *_WINDOW.finditer(text)])
    prompt = echoes.best(_PROMPT.finditer(text))
    return Overflow(
        window=_number(window),
        input_only=window is not None and window.re is _INPUT_CAP,
        prompt=None if prompt and echoes.holds(prompt) else _number(prompt),
        echoed=echoes.holds(window) if window else echoes.holds_all(_OVERFLOW.finditer(text)),
    )


def _readable(data: bytes) -> bytes:
    """In lower case, and without the JSON escapes that some servers use for plain characters."""
    return data.lower().replace(b"\\u003e", b">").replace(b"\\u0027", b"'")


def _number(match: re.Match[str] | None) -> int | None:
    if match is None:
        return None
    digits = next(group for group in match.groups() if group)
    return int(digits.replace(",", "")) or None
