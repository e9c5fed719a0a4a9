"""A key for what a span of messages says, whatever comes before it.

A message's ID changes with any edit before it. A summary is written from its own span alone, so it holds on every
branch that has the same messages at the same indexes. The key tests for that. It is the sum of one hash for each
message, so a merged summary's key is the sum of its children's, and no message is read again for it. Keys are stored,
which makes this part of the store's format.
"""

from collections.abc import Iterable
from hashlib import blake2b
from itertools import accumulate

from context_proxy.history.content import Content
from context_proxy.history.message import Message, Path, root_id, starts_with
from context_proxy.history.records import Span
from context_proxy.protocols.registry import READERS

_KEY_BYTES = 16
_READERS_BY_ROOT = {root_id(protocol): read for protocol, read in READERS.items()}
_MESSAGE_BYTES = 250  # memory


def key_of(start: int, contents: Iterable[Content]) -> bytes:
    """The key of messages that stand from this index on."""
    return _as_key(sum(_hash(index, content) for index, content in enumerate(contents, start)))


def joined(left: bytes, right: bytes) -> bytes:
    """The key of two neighbouring spans. It is empty if either has none."""
    return _as_key(int.from_bytes(left) + int.from_bytes(right)) if left and right else b""


class ContentKeys:
    """The keys of spans on the paths of one conversation. Each message is read once, on whichever branch."""

    def __init__(self) -> None:
        self._hashes: dict[tuple[int, int], int] = {}
        # For the latest path: its IDs, and the sum of the hashes before each index.
        self._ids: list[bytes] = []
        self._sums = [0]

    @property
    def memory_bytes(self) -> int:
        return _MESSAGE_BYTES * len(self._hashes)

    def of(self, path: Path, span: Span) -> bytes:
        if span.end > len(self._ids) or self._ids[span.end - 1] != path[span.end - 1].id:
            if self._ids and not starts_with(path, len(self._ids), self._ids[-1]):
                self._ids, self._sums = [], [0]
            added = path[len(self._ids) : span.end]
            self._sums[-1:] = accumulate(self.read(path, added), initial=self._sums[-1])
            self._ids += [message.id for message in added]
        return _as_key(self._sums[span.end] - self._sums[span.start])

    def unread(self, messages: Path) -> list[Message]:
        return [message for message in messages if _slot(message) not in self._hashes]

    def read(self, path: Path, messages: Path) -> list[int]:
        """The hashes of some messages of the path. A thread may call it, so that `of` has nothing left to read."""
        read = _READERS_BY_ROOT[path[0].parent]
        for message in self.unread(messages):
            self._hashes[_slot(message)] = _hash(message.index, read(message.item()))
        return [self._hashes[_slot(message)] for message in messages]


def _slot(message: Message) -> tuple[int, int]:
    return message.index, hash(message.payload)


def _hash(index: int, content: Content) -> int:
    return int.from_bytes(blake2b(index.to_bytes(8) + content.normal_form(), digest_size=_KEY_BYTES).digest())


def _as_key(total: int) -> bytes:
    return (total % (1 << 8 * _KEY_BYTES)).to_bytes(_KEY_BYTES)
