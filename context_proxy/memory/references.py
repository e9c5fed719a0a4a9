"""A turn's history and its user's other conversations as one path, whose indexes are addresses."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import overload

from context_proxy.history.addresses import END, QuotedUpTo, address, conversation_of, index_of
from context_proxy.history.content import Content, Role
from context_proxy.history.message import Message, MessageReader, Path, starts_with
from context_proxy.planning.checkpoint import Checkpoint
from context_proxy.recall.memory.past import PastConversation

Pasts = Mapping[int, PastConversation]  # by `uid`

# It stands at every address that has no message, so that a look at a neighbour needs no bounds.
_GAP = Message(
    id=b"",
    parent=b"",
    index=-1,
    role=Role.SYSTEM,
    tokens=0,
    estimated_tokens=0,
    depends_on=0,
    payload=b'{"role":"system","content":""}',
    fingerprint=0,
)


class JoinedPath(Sequence[Message]):
    """It is sparse. Read it by address, by a slice within one conversation, or in reverse."""

    def __init__(self, own: Path, reader: MessageReader, pasts: Pasts) -> None:
        self.own = own
        self.pasts = pasts
        self.reader: MessageReader = _JoinedReader(reader.protocol, reader.read, reader.count, pasts=pasts)
        self._found: dict[int, Message] = {}  # a ranking asks for each of its messages many times

    def __len__(self) -> int:
        return END

    @overload
    def __getitem__(self, where: int) -> Message: ...

    @overload
    def __getitem__(self, where: slice) -> Path: ...

    def __getitem__(self, where: int | slice) -> Message | Path:
        if isinstance(where, slice):
            return self._stretch(where)
        message = self._found.get(where)
        if message is None:
            messages, index = self._messages_of(conversation_of(where)), index_of(where)
            message = self._found[where] = messages[index] if index < len(messages) else _GAP
        return message

    def __iter__(self) -> Iterator[Message]:
        raise TypeError("a joined path is sparse, and cannot be walked from its start")

    def __reversed__(self) -> Iterator[Message]:
        """The turn's own messages, and then those of the conversation that was used last."""
        yield from reversed(self.own)
        for past in sorted(self.pasts.values(), key=lambda past: (past.times[-1], past.uid), reverse=True):
            yield from (message for message in reversed(past.messages) if self.is_remembered(message.index))

    def is_remembered(self, message: int) -> bool:
        """Whether another conversation has this message, and this one has not: they may open in the same way."""
        past, index = self.pasts.get(conversation_of(message)), index_of(message)
        if past is None or index >= len(past.messages):
            return False
        return not starts_with(self.own, index + 1, past.messages[index].id)

    def holds(self, sources: Iterable[QuotedUpTo]) -> bool:
        """Whether none of these has been deleted or edited."""
        return all(self[source.address].id == source.id for source in sources)

    def time_of(self, message: int) -> float | None:
        """When a message of another conversation was saved."""
        past, index = self.pasts.get(conversation_of(message)), index_of(message)
        return past.times[index] if past and index < len(past.times) else None

    def _messages_of(self, uid: int) -> Path:
        if not uid:
            return self.own
        past = self.pasts.get(uid)
        return past.messages if past else ()

    def _stretch(self, where: slice) -> Path:
        """It lies in the conversation in which it ends. With no end, that is the turn's own."""
        uid = conversation_of(where.stop or 0)
        if uid <= 0:
            return self.own[where]
        return self._messages_of(uid)[max(where.start - address(uid, 0), 0) : index_of(where.stop)]


class _JoinedReader(MessageReader, frozen=True, kw_only=True):
    """Each conversation has its own protocol."""

    pasts: Pasts

    def content(self, message: Message) -> Content:
        past = self.pasts.get(conversation_of(message.index))
        return MessageReader.content(past.reader if past else self, message)


class OtherConversations(Checkpoint, frozen=True, kw_only=True):
    """What a search of the memory takes the model to lack."""

    path: JoinedPath

    def is_hidden(self, index: int) -> bool:
        return self.path.is_remembered(index)
