"""Cuts a text to a number of tokens without losing its end, which has the newest facts."""

import re

from context_proxy.history.content import CountTokens

_GAP = " [… left out] "
_MOST_CHARACTERS_PER_TOKEN = 6
_TO_LAST_STOP = re.compile(r".*(?:[.!?](?=\s)|[。！？\n])", re.DOTALL)
_TO_LAST_SPACE = re.compile(r".*\s", re.DOTALL)
_TO_FIRST_STOP = re.compile(r".*?(?:[.!?]\s|[。！？\n])", re.DOTALL)
_TO_FIRST_SPACE = re.compile(r"\S*\s")


def ends(text: str, tokens: int, count: CountTokens) -> list[str]:
    """The text alone if it fits, or else its start and its end. Only as much as might fit is counted."""
    text = text.strip()
    keep = tokens * _MOST_CHARACTERS_PER_TOKEN
    if len(text) <= keep and count(text) <= tokens:
        return [text]
    keep = min(keep, len(text) - 1)
    while keep > 1:
        stretches = [_start(text[: keep * 3 // 5]), _end(text[len(text) - keep * 2 // 5 :])]
        size = sum(map(count, stretches))
        if size <= tokens:
            return stretches
        keep = min(keep * tokens // size, keep * 9 // 10)
    return ["", ""]


def without_middle(text: str, tokens: int, count: CountTokens) -> str:
    """At most so many tokens, with a note where the rest was. Empty if there is no room for that."""
    if count(text) <= tokens:
        return text
    stretches = ends(text, tokens - count(_GAP) - 1, count)
    return _GAP.join(stretches).strip() if any(stretches) else ""


def _start(text: str) -> str:
    """It ends with a sentence, or else a word, unless that gives up half of it."""
    found = (pattern.match(text) for pattern in (_TO_LAST_STOP, _TO_LAST_SPACE))
    return next((match[0] for match in found if match and match.end() > len(text) // 2), text).rstrip()


def _end(text: str) -> str:
    found = (pattern.match(text) for pattern in (_TO_FIRST_STOP, _TO_FIRST_SPACE))
    return next((text[match.end() :] for match in found if match and match.end() < len(text) // 2), text).lstrip()
