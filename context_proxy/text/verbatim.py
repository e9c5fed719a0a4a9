"""JSON that is passed on as its bytes, without being parsed and written again."""

import secrets
from array import array
from bisect import bisect_right
from collections.abc import Sequence
from typing import Any, NamedTuple, overload

from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object

_PLACE = secrets.token_hex(16)  # no client can know it, so it stands in no request


class Verbatim:
    """In a list, it stands for some valid JSON values with commas between them."""

    def __init__(self, data: memoryview) -> None:
        self.data = data

    def values(self) -> list[Any]:
        values: list[Any] = jsonio.loads(b"".join((b"[", self.data, b"]")))
        return values


def pieces(value: Any) -> list[bytes | memoryview]:
    """The JSON of a value that may hold one `Verbatim`, whose bytes are not copied."""
    found: list[Verbatim] = []

    def mark(verbatim: Verbatim) -> str:
        found.append(verbatim)
        return _PLACE

    data = jsonio.dumps(value, default=mark)
    if not found:
        return [data]
    before, _, after = data.partition(jsonio.dumps(_PLACE))
    return [before, found[0].data, after]


def expanded(values: Any) -> Any:
    """A list with its `Verbatim` parsed."""
    if not isinstance(values, list):
        return values
    return [one for value in values for one in (value.values() if isinstance(value, Verbatim) else [value])]


class Block(NamedTuple):
    """Some whole messages in a row. Its offsets count from the first message's first byte."""

    start: int
    end: int
    messages_end: int  # how many messages it and the blocks before it hold
    digest: int  # of its bytes, and of the comma before them


class ResentItems(Sequence[Object]):
    """A request's messages. The first ones are known from an earlier request, and are parsed only if they are read."""

    def __init__(
        self, data: memoryview, blocks: Sequence[Block], new: list[Object], fingerprints: "array[int]"
    ) -> None:
        """`data` is the bytes of the blocks. `fingerprints` are those of all the messages."""
        self.known = Verbatim(data)
        self.new = new
        self.fingerprints = fingerprints
        self._blocks = blocks
        self._known_length = blocks[-1].messages_end if blocks else 0
        self._parsed: dict[int, Object] = {}

    def __len__(self) -> int:
        return self._known_length + len(self.new)

    @overload
    def __getitem__(self, where: int) -> Object: ...

    @overload
    def __getitem__(self, where: slice) -> list[Object]: ...

    def __getitem__(self, where: int | slice) -> Object | list[Object]:
        if isinstance(where, slice):
            return [self[index] for index in range(len(self))[where]]
        if where >= self._known_length:
            return self.new[where - self._known_length]
        if where < 0:
            return self[range(len(self))[where]]
        if where not in self._parsed:
            block = self._blocks[bisect_right(self._blocks, where, key=lambda block: block.messages_end)]
            items = Verbatim(self.known.data[block.start : block.end]).values()
            self._parsed.update(enumerate(items, block.messages_end - len(items)))
        return self._parsed[where]
