"""Reads a provider's error reply for the few refusals that the proxy can put right."""

import re
from dataclasses import dataclass
from enum import Enum

_N = r"(\d[\d,]{0,12})"
_NOT_OVERFLOW = re.compile(
    r"rate.?limit|per min|\btpm\b|too many tokens|request_too_large|throttl|quota|maximum tokens you requested"
    r"|valid range of max_tokens|cannot be greater than"
)
_OVERFLOW = re.compile(
    r"context.?length.?exceeded|maximum context length|configured limit of|exceeds the context window"
    r"|prompt is too long|input token count.{0,40}exceeds|input is too long|longer than the model's context length"
    r"|exceed_context_size_error|exceeds the available context size|greater than the context length"
    r"|context length of only|reduce the length of the messages|too large for model with|maximum prompt length"
    r"|exceed context limit|contextwindowexceeded"
)
_INPUT_CAP = re.compile(rf"configured limit of {_N}|allowed \({_N}\)")
_WINDOW = re.compile(
    rf"maximum (?:context|prompt) length (?:is|of) {_N}|tokens > {_N} maximum|context length \({_N} tokens\)"
    rf"|n_ctx\\*\"?: ?{_N}|context length of only {_N}|too large for model with {_N}|context size \({_N} tokens\)"
    rf"|exceed context limit: \d+ \+ \d+ > {_N}"
)
# "You requested N" is left out: it includes max_tokens. So are lower bounds and counts of characters.
_PROMPT = re.compile(
    rf"resulted in {_N} tokens|too long: {_N} tokens|input token count \({_N}\)|\({_N} tokens\) (?:is longer|exceeds)"
    rf"|n_prompt_tokens\\*\"?: ?{_N}|{_N} in (?:the messages|your prompt)|contains {_N} (?:input )?tokens"
    rf"|{_N} of text input|exceed context limit: {_N} \+"
)


@dataclass(frozen=True, slots=True)
class Overflow:
    window: int | None
    input_only: bool
    prompt: int | None


class Quirk(Enum):
    """A rule of the model's template or API that the forwarded request broke. The values are stored."""

    ONE_SYSTEM = "one_system"
    NO_SYSTEM = "no_system"
    BOUND_THINKING = "bound_thinking"


_QUIRKS = {
    Quirk.ONE_SYSTEM: re.compile(
        r"system message must be at the beginning|roles must alternate|(?:only one|multiple) system message"
    ),
    Quirk.NO_SYSTEM: re.compile(r"system role (?:is )?not supported|developer instruction is not enabled"),
    Quirk.BOUND_THINKING: re.compile(r"bound to a different conversation"),
}


def read_refusal(status: int, body: bytes) -> Overflow | Quirk | None:
    if status not in (400, 413, 422, 500):
        return None
    text = body[:8000].decode("utf-8", "replace").lower().replace("\\u003e", ">").replace("\\u0027", "'")
    if _OVERFLOW.search(text) and not _NOT_OVERFLOW.search(text):
        cap = _number(_INPUT_CAP, text)
        return Overflow(cap or _number(_WINDOW, text), cap is not None, _number(_PROMPT, text))
    return next((quirk for quirk, pattern in _QUIRKS.items() if pattern.search(text)), None)


def _number(pattern: re.Pattern[str], text: str) -> int | None:
    match = pattern.search(text)
    return int(next(filter(None, match.groups())).replace(",", "")) or None if match else None
