"""Ways to cut text: out of its middle, off its end, or into pieces."""

import re
from collections.abc import Callable

_SENTENCE_END = re.compile(
    r"""
    [.!?…] ["')\]»”]* (?=\s|$)  # a stop and any closing quotes or brackets, but not the point in 3.14
    | [。！？।؟]                 # Chinese, Japanese, Devanagari and Arabic stops, with or without a space after them
    | (?=\n)                    # the end of a line, since headings and list items have no stop
    """,
    re.VERBOSE,
)

# Where `split` may break, best first: after a paragraph, a line, a sentence, a word.
_BREAKS = ("\n\n", "\n", "。", ". ", " ")

# A little more than the length of the note that `clip` inserts, so that clipping never makes a text longer.
_NOTE_LENGTH = 48
NOTE_PATTERN = r"\n\[\.\.\. \d+ characters left out \.\.\.\]\n"


def clip(text: str, keep: int) -> str:
    """`keep` characters of the text, three fifths from its start and the rest from its end, around a note."""
    if len(text) <= keep + _NOTE_LENGTH:
        return text
    tail_length = keep * 2 // 5
    head = text[: keep - tail_length]
    tail = text[len(text) - tail_length :]
    return f"{head}\n[... {len(text) - keep} characters left out ...]\n{tail}"


def whole_sentences(text: str) -> str:
    """The text up to its last sentence end; empty if it has none."""
    end = 0
    for match in _SENTENCE_END.finditer(text):
        end = match.end()
    return text[:end].rstrip()


def trim(text: str, tokens: int, count: Callable[[str], int]) -> str:
    """A start of the text that fits in `tokens`. It ends on a sentence, unless that would give up most of it."""
    size = count(text)
    if size <= tokens:
        return text

    # Tokens are not spread evenly, so cut in proportion and count again. One token is left for the ellipsis.
    target = tokens - 1
    while text and size > target:
        in_proportion = len(text) * target // max(size, 1)
        length = min(in_proportion, len(text) - 1)
        text = text[: max(length, 0)]
        size = count(text)

    sentences = whole_sentences(text)
    if len(sentences) >= len(text) / 2:
        return sentences
    return text + "…"


def split(text: str, size: int) -> list[tuple[int, int]]:
    """The start and end of each piece, for pieces of at most `size` characters that cover the text."""
    bounds = []
    start = 0
    while len(text) - start > size:
        # Only the second half is searched, so that an early paragraph break does not make a tiny piece.
        end = _best_break(text, earliest=start + size // 2, latest=start + size)
        bounds.append((start, end))
        start = end
    bounds.append((start, len(text)))
    return bounds


def _best_break(text: str, *, earliest: int, latest: int) -> int:
    for separator in _BREAKS:
        position = text.rfind(separator, earliest, latest)
        if position >= 0:
            return position + len(separator)
    return latest
