"""All the messages of one conversation, on every branch."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from context_proxy.history.messages import Message, Path, contains

_MESSAGE_BYTES = 400  # the memory that a message takes besides its JSON


@dataclass(frozen=True, slots=True)
class MessageTree:
    """An immutable view of an append-only log.

    A tree shares its log with the trees that grew from it, and sees only the first `_length` entries. So adding a turn
    costs only what is new, and a thread may read a tree while the next one is made.
    """

    _log: list[Message] = field(default_factory=list)
    _positions: dict[bytes, int] = field(default_factory=dict)
    _length: int = 0
    memory_bytes: int = 0

    def __contains__(self, message_id: object) -> bool:
        return isinstance(message_id, bytes) and self.get(message_id) is not None

    def get(self, message_id: bytes) -> Message | None:
        position = self._positions.get(message_id, self._length)
        return self._log[position] if position < self._length else None

    def with_messages(self, messages: Sequence[Message]) -> "MessageTree":
        log, positions = self._log, self._positions
        if len(log) > self._length:
            # Another tree has already grown from this one, and the rest of the log is that one's.
            log = log[: self._length]
            positions = {message.id: position for position, message in enumerate(log)}
        for message in messages:
            positions.setdefault(message.id, len(log))
            log.append(message)
        added_bytes = sum(_MESSAGE_BYTES + len(message.payload) for message in messages)
        return MessageTree(log, positions, len(log), self.memory_bytes + added_bytes)

    def path_to(self, message_id: bytes, along: Path = ()) -> tuple[Message, ...]:
        """The messages from the first to this one. As far as it agrees with the path `along`, that one is copied."""
        beyond = []
        message = self.get(message_id)
        while message and not contains(along, message):
            beyond.append(message)
            message = self.get(message.parent)
        shared = along[: message.index + 1] if message else ()
        return tuple(shared) + tuple(reversed(beyond))
