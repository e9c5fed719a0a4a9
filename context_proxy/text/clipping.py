"""Making text shorter without hiding that it was."""

import re

from context_proxy.history.content import Count

_SENTENCE_END = re.compile(r"[.!?…][\"')\]»”]*(?=\s|$)|[。！？।؟]|(?=\n)")
_BREAKS = ("\n\n", "\n", "。", ". ", " ")
_NOTE_LENGTH = 48


def clip(text: str, keep: int) -> str:
    """The start and the end, around a note of what was left out."""
    if len(text) <= keep + _NOTE_LENGTH:
        return text
    tail = keep * 2 // 5
    return f"{text[: keep - tail]}\n[... {len(text) - keep} characters left out ...]\n{text[len(text) - tail :]}"


def whole_sentences(text: str) -> str:
    """The text up to its last sentence end; empty if it has none."""
    return text[: max((match.end() for match in _SENTENCE_END.finditer(text)), default=0)].rstrip()


def trim(text: str, tokens: int, count: Count) -> str:
    """The longest start that fits, ending on a sentence unless that would give up most of it."""
    if (size := count(text)) <= tokens:
        return text
    while text and size >= tokens:
        text = text[: max(0, min(len(text) * (tokens - 1) // max(size, 1), len(text) - 1))]
        size = count(text)
    sentences = whole_sentences(text)
    return sentences if len(sentences) >= len(text) / 2 else text + "…"


def split(text: str, size: int) -> list[tuple[int, int]]:
    """Bounds of pieces of at most `size` characters that cover the text, broken at the best place in reach."""
    bounds, start = [], 0
    while len(text) - start > size:
        found = ((text.rfind(mark, start + size // 2, start + size), len(mark)) for mark in _BREAKS)
        end = next((at + width for at, width in found if at >= 0), start + size)
        bounds.append((start, end))
        start = end
    return [*bounds, (start, len(text))]
