"""What stands for the data of a picture, recording or file in a message that is kept in memory.

The data stays in the store. Its stub holds all that planning needs to know of it, so a message with stubs has the same
ID, text and token counts as the whole one. Whatever leaves the process, or is stored, has its stubs filled first: see
store/media.py. A stub starts with a secret of this process, so no client can write one.
"""

import re
import secrets
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

LARGE_PAYLOAD_BYTES = 16_000  # a smaller message keeps its media, since fetching it would cost more than holding it

_PREFIX = f"stub-{secrets.token_hex(12)}"
_PREFIX_BYTES = _PREFIX.encode()
_IN_JSON = re.compile(b'"(%b[^"]*)"' % _PREFIX_BYTES)


class Stub(NamedTuple):
    payload_hash: int  # of the whole message, by which the tree finds its row
    place: int  # of the data among that message's strings
    length: int  # of the data
    identity: int  # this field and the rest describe the part that holds the data
    estimate: int
    width: int  # zero where it is not known
    height: int
    pages: int

    def text(self) -> str:
        return ":".join(map(str, (_PREFIX, *self)))


def read_stub(text: str) -> Stub | None:
    return Stub(*map(int, text.split(":")[1:])) if text.startswith(_PREFIX) else None


def first_stub(strings: Iterable[str]) -> Stub | None:
    return next(filter(None, map(read_stub, strings)), None)


def whole_hash(payload: bytes) -> int | None:
    """The hash of the payload that this one stands for. None if it has no stub."""
    start = payload.find(_PREFIX_BYTES)
    if start < 0:
        return None
    return Stub(*map(int, payload[start : payload.index(b'"', start)].split(b":")[1:])).payload_hash


def split_at_stubs(data: bytes) -> tuple[list[bytes], list[Stub]]:
    """The stubs in some JSON, and the text before, between and after their strings."""
    pieces = _IN_JSON.split(data)
    return pieces[::2], list(filter(None, (read_stub(piece.decode()) for piece in pieces[1::2])))


def whole_size(payload: bytes) -> int:
    """About the length that it has once it is filled."""
    return len(payload) + sum(stub.length for stub in split_at_stubs(payload)[1])


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """A copy of a JSON value with each string changed, in the order of `all_strings`. Keys stay as they are."""
    if isinstance(value, dict):
        return {key: map_strings(child, change) for key, child in value.items()}
    if isinstance(value, list):
        return [map_strings(child, change) for child in value]
    return change(value) if isinstance(value, str) else value


def all_strings(value: Any) -> list[str]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return [text for child in value for text in all_strings(child)]
    return [value] if isinstance(value, str) else []
