"""Text that arrives in pieces, joined once at the end so that a long reply takes linear time."""

from typing import Any

_DEEPEST = 24


class Fragments(list[str]):
    pass


def joined(value: Any, depth: int = 0) -> Any:
    if isinstance(value, Fragments):
        # A surrogate pair may have been split between two pieces.
        return "".join(value).encode("utf-16-le", "surrogatepass").decode("utf-16-le", "surrogatepass")
    if isinstance(value, dict) and depth < _DEEPEST:
        return {key: joined(child, depth + 1) for key, child in value.items()}
    if isinstance(value, list) and depth < _DEEPEST:
        return [joined(child, depth + 1) for child in value]
    return value
