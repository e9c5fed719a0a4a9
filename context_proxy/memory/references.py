"""A turn's history and its user's other conversations as one path, whose indexes are addresses."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import overload

from msgspec import Struct

from context_proxy.history.conversation import END, Note, NotedSpan, QuotedUpTo, address, conversation_of, index_of
from context_proxy.history.exchange import Exchange, Lookup, Round
from context_proxy.history.message import Content, Message, MessageReader, Path, Role, starts_with
from context_proxy.immutable import replace
from context_proxy.planning.checkpoint import Checkpoint, Recalled
from context_proxy.recall.dates import Times
from context_proxy.recall.note_spans import Digests, find_coverage
from context_proxy.recall.passages import sections_of
from context_proxy.text.credentials import masked, masked_json

# The newest branch of one of a user's other conversations, as their memory holds it.

_MEDIA_DATA = re.compile(rb"[A-Za-z0-9+/]{1000,}")


class PastConversation(Struct, frozen=True, eq=False):
    uid: int
    name: str
    reader: MessageReader
    messages: tuple[Message, ...]  # each has its address for an index
    times: Sequence[float] = ()  # for each message, when it was saved
    notes: tuple[Note, ...] = ()  # they cite addresses
    lacks_notes: bool = False  # on its last message
    text_bytes: int = 0


def read_past(
    uid: int,
    name: str,
    reader: MessageReader,
    branch: Path,
    *,
    noted_spans: Sequence[NotedSpan],
    times: Times,
    updated: float,
    before: PastConversation | None,
) -> PastConversation:
    """What has not changed since `before` is taken from there."""
    kept = before.messages[: common_length(before.messages, branch)] if before else ()
    messages = kept + addressed(uid, branch[len(kept) :])
    known_times = before.times[: len(kept)] if before else ()
    holding = find_coverage(noted_spans, branch, Digests(), reader).holding
    notes = dict.fromkeys(note for span in holding for note in span.notes)
    return PastConversation(
        uid=uid,
        name=name,
        reader=reader,
        messages=messages,
        times=(*known_times, *_saved(branch[len(kept) :], times, updated)),
        notes=tuple(Note(masked(note.text), tuple(address(uid, index) for index in note.messages)) for note in notes),
        lacks_notes=all(span.end < len(branch) or span.failed_on for span in holding),
        text_bytes=sum(len(message.payload) for message in messages),
    )


def addressed(uid: int, messages: Path) -> tuple[Message, ...]:
    """Only text is ever quoted, so the data of pictures and files is not kept. Nor are credentials."""
    return tuple(
        Message(
            id=message.id,
            parent=message.parent,
            index=address(uid, message.index),
            role=message.role,
            tokens=message.tokens,
            estimated_tokens=message.estimated_tokens,
            depends_on=message.depends_on,
            payload=masked_json(_MEDIA_DATA.sub(b"", message.payload) if message.estimated_tokens else message.payload),
            fingerprint=message.fingerprint,
        )
        for message in messages
    )


def common_length(one: Path, other: Path) -> int:
    """How many messages two paths have in common. An ID fixes all before it, so the search starts at the end."""
    length = min(len(one), len(other))
    while length and one[length - 1].id != other[length - 1].id:
        length -= 1
    return length


def _saved(messages: Path, times: Times, updated: float) -> list[float]:
    """A message that came in bulk has no time of its own. It was saved with the next one that has."""
    saved = []
    for message in reversed(messages):
        updated = times.get(message.id) or updated
        saved.append(updated)
    return saved[::-1]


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


# Following the references that checkpoints and exchanges hold to a user's other conversations.

_WITHDRAWN = "This text has been deleted."  # shorter than any result that quotes something
_GONE = "[This text was in a conversation that has been deleted since, or is shared.]"


def without_lost_passages(checkpoint: Checkpoint, path: JoinedPath | None, question: int | None) -> Checkpoint:
    """Where a source is gone, all that was remembered for that question is withdrawn.

    The question in hand loses its other passages too, so that it can be searched for anew.
    """
    lost = [
        index
        for index, recalled in checkpoint.recalled.items()
        if recalled.remembered and not (path and path.holds(recalled.remembered.sources))
    ]
    if not lost:
        return checkpoint
    kept = {
        index: _own_part(recalled) if index in lost else recalled for index, recalled in checkpoint.recalled.items()
    }
    ended = {index for index in lost if index == question or not kept[index].passages}
    return replace(checkpoint, recalled={index: recalled for index, recalled in kept.items() if index not in ended})


def without_lost_results(one: Round, path: JoinedPath | None) -> Round:
    """For a round of the turn in hand, whose source was deleted while the model was thinking."""

    def checked(lookup: Lookup) -> Lookup:
        if not lookup.quotations or (path and path.holds(quoted.message for quoted in lookup.quotations)):
            return lookup
        return lookup._replace(result=_WITHDRAWN, stretches=(), quotations=())

    return one._replace(lookups=tuple(map(checked, one.lookups)))


def with_quotations(exchange: Exchange, path: JoinedPath) -> Exchange:
    """A stored exchange, with the text of other conversations put back into its results."""
    rounds = (one._replace(lookups=tuple(_filled(lookup, path) for lookup in one.lookups)) for one in exchange.rounds)
    return exchange._replace(rounds=tuple(rounds))


def _own_part(recalled: Recalled) -> Recalled:
    remembered_tokens = recalled.remembered.quoted.tokens if recalled.remembered else 0
    return recalled._replace(tokens=recalled.tokens - remembered_tokens, remembered=None)


def _filled(lookup: Lookup, path: JoinedPath) -> Lookup:
    pieces, taken, cut_out = [], 0, 0
    for quoted in lookup.quotations:
        text = _GONE  # only the inspector shows this: such an exchange is not forwarded
        if path.holds([quoted.message]):
            message = path[quoted.message.address]
            text = sections_of(path.reader.content(message), message.index)[quoted.section].text
            text = text[quoted.start : quoted.end]
        place = quoted.position - cut_out
        pieces += [lookup.result[taken:place], text]
        taken, cut_out = place, cut_out + quoted.end - quoted.start
    return lookup._replace(result="".join([*pieces, lookup.result[taken:]]))
