"""Text that arrives in pieces, joined once at the end so that a long reply takes linear time."""

from typing import Any

# A guard against runaway recursion. The assemblers never put Fragments anywhere near this deep.
_MAX_DEPTH = 24


class Fragments(list[str]):
    """The pieces of one string. It has a type of its own so that it can be told from a JSON array."""


def joined(value: Any, depth: int = 0) -> Any:
    """A copy of a JSON value in which every Fragments has become a string."""
    if isinstance(value, Fragments):
        # A surrogate pair may have been split between two pieces. The trip through UTF-16 makes it one character.
        return "".join(value).encode("utf-16-le", "surrogatepass").decode("utf-16-le", "surrogatepass")
    if isinstance(value, dict) and depth < _MAX_DEPTH:
        return {key: joined(child, depth + 1) for key, child in value.items()}
    if isinstance(value, list) and depth < _MAX_DEPTH:
        return [joined(child, depth + 1) for child in value]
    return value
