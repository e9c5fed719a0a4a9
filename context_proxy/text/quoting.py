"""Finding a long passage that two texts share."""

from collections.abc import Iterator


def single_spaced(text: str) -> str:
    """Whoever quotes a text may indent it or wrap its lines again."""
    return " ".join(text.split())


def shared_passages(source: str, text: str, length: int) -> Iterator[str]:
    """Passages of `source` that are in `text` too, each of at least `length` characters.

    The source is cut into blocks of half that length, so any such passage holds a whole block. Each block is looked for
    once, and then extended both ways.
    """
    size = length // 2
    for start in range(0, len(source) - size + 1, size):
        found = text.find(source[start : start + size])
        if found < 0:
            continue
        before = _agreeing(source[max(0, start - size) : start][::-1], text[max(0, found - size) : found][::-1])
        after = _agreeing(source[start : start + length], text[found : found + length])
        if before + after >= length:
            yield source[start - before : start + after]


def _agreeing(one: str, other: str) -> int:
    """How many characters the two have in common at their start."""
    differing = (index for index, (left, right) in enumerate(zip(one, other, strict=False)) if left != right)
    return next(differing, min(len(one), len(other)))
