"""A turn's history and its user's other conversations by address, and the references that lead into those."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice

from context_proxy.history.conversation import QuotedUpTo, address, conversation_of, index_of
from context_proxy.history.exchange import Exchange, Lookup, Round
from context_proxy.history.message import Content, Message, MessageReader, Path, starts_with
from context_proxy.immutable import replace
from context_proxy.planning.checkpoint import Checkpoint, Recalled, Remembered
from context_proxy.recall.passages import Corpus, sections_of
from context_proxy.recall.search import Pasts
from context_proxy.text.credentials import masked_json

_MEDIA_DATA = re.compile(rb"[A-Za-z0-9+/]{1000,}")
_WITHDRAWN = "This text has been deleted."  # shorter than any result that quotes something
_GONE = "[This text was in a conversation that has been deleted since, or is shared.]"


class JoinedHistory(Corpus):
    """It reads the messages of all these conversations. As a corpus, it hides only those of the other ones."""

    is_memory = True

    def __init__(self, own: Path, reader: MessageReader, pasts: Pasts) -> None:
        self.own = own
        self.pasts = pasts
        self.withdrawn: set[int] = set()  # the addresses of messages that may not be recalled
        self.messages = self._messages = _ByAddress(own, pasts)
        self.reader = _JoinedReader(reader.protocol, reader.read, reader.count, pasts=pasts)

    def get(self, address: int) -> Message | None:
        branch, index = self._messages.branch_of(address), index_of(address)
        return branch[index] if index < len(branch) else None

    def has(self, source: QuotedUpTo) -> bool:
        """Whether it has been neither deleted nor edited."""
        message = self.get(source.address)
        return message is not None and message.id == source.id

    def holds(self, sources: Iterable[QuotedUpTo]) -> bool:
        """Whether all of these may still be quoted."""
        return all(self.has(source) and source.address not in self.withdrawn for source in sources)

    def shares(self, address: int) -> bool:
        """Whether the turn's own conversation has this message too: two may open in the same way."""
        return starts_with(self.own, index_of(address) + 1, self.messages[address].id)

    def is_hidden(self, address: int) -> bool:
        """Whether another conversation has this message, and this one has not."""
        past, index = self.pasts.get(conversation_of(address)), index_of(address)
        if past is None or index >= len(past.messages) or address in self.withdrawn:
            return False
        return not starts_with(self.own, index + 1, past.messages[index].id)

    def following(self, message: Message) -> Message | None:
        return self.get(message.index + 1)

    def around(self, address: int, distance: int) -> Path:
        index = index_of(address)
        return self._messages.branch_of(address)[max(index - distance, 0) : index + distance + 1]

    def later_than(self, message: Message, most: int) -> Iterable[Message]:
        time = self.time_of(message) or 0
        pasts = sorted(
            (past for past in self.pasts.values() if past.times[-1] >= time), key=lambda past: -past.times[-1]
        )
        timed = (pair for past in pasts for pair in zip(past.times[::-1], past.messages[::-1], strict=True))
        return (one for said, one in islice(timed, most) if (said, one.index) > (time, message.index))

    def branches(self) -> Iterable[Path]:
        return (past.messages for past in self.pasts.values())

    def newest_first(self) -> Iterator[Message]:
        """The turn's own messages, and then those of the conversation that was used last."""
        yield from reversed(self.own)
        for past in sorted(self.pasts.values(), key=lambda past: (past.times[-1], past.uid), reverse=True):
            yield from (message for message in reversed(past.messages) if self.is_hidden(message.index))

    def time_of(self, message: Message) -> float | None:
        """When a message of another conversation was saved."""
        past, index = self.pasts.get(conversation_of(message.index)), index_of(message.index)
        return past.times[index] if past and index < len(past.times) else None


class _ByAddress(dict[int, Message]):
    """It keeps those that it has found, since a ranking asks for each of its messages many times."""

    def __init__(self, own: Path, pasts: Pasts) -> None:
        self._own = own
        self._pasts = pasts

    def __missing__(self, address: int) -> Message:
        message = self[address] = self.branch_of(address)[index_of(address)]
        return message

    def branch_of(self, address: int) -> Path:
        uid = conversation_of(address)
        if not uid:
            return self._own
        past = self._pasts.get(uid)
        return past.messages if past else ()


class _JoinedReader(MessageReader, frozen=True, kw_only=True):
    """Each conversation has its own protocol."""

    pasts: Pasts

    def content(self, message: Message) -> Content:
        past = self.pasts.get(conversation_of(message.index))
        return MessageReader.content(past.reader if past else self, message)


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


def without_lost_passages(checkpoint: Checkpoint, history: JoinedHistory | None, question: int | None) -> Checkpoint:
    """Where a source is gone, all that was remembered for that question is withdrawn.

    The question in hand loses its other passages too, so that it can be searched for anew.
    """
    lost = [
        index
        for index, recalled in checkpoint.recalled.items()
        if recalled.remembered and not (history and _stands(recalled.remembered, history))
    ]
    if not lost:
        return checkpoint
    kept = {
        index: _own_part(recalled) if index in lost else recalled for index, recalled in checkpoint.recalled.items()
    }
    ended = {index for index in lost if index == question or not kept[index].passages}
    return checkpoint.with_records(
        Recalled, {index: recalled for index, recalled in kept.items() if index not in ended}
    )


def _stands(remembered: Remembered, history: JoinedHistory) -> bool:
    quoted = (passage.message for passage in remembered.quoted.passages)
    return history.holds(remembered.sources) and history.withdrawn.isdisjoint(quoted)


def _own_part(recalled: Recalled) -> Recalled:
    remembered_tokens = recalled.remembered.quoted.tokens if recalled.remembered else 0
    return replace(recalled, tokens=recalled.tokens - remembered_tokens, remembered=None)


def without_lost_results(one: Round, history: JoinedHistory | None) -> Round:
    """For a round of the turn in hand, whose source was deleted while the model was thinking."""

    def checked(lookup: Lookup) -> Lookup:
        if not lookup.quotations or (history and history.holds(quoted.message for quoted in lookup.quotations)):
            return lookup
        return lookup._replace(result=_WITHDRAWN, stretches=(), quotations=())

    return one._replace(lookups=tuple(map(checked, one.lookups)))


def with_quotations(exchange: Exchange, history: JoinedHistory) -> Exchange:
    """A stored exchange, with the text of other conversations put back into its results."""
    rounds = (
        one._replace(lookups=tuple(_filled(lookup, history) for lookup in one.lookups)) for one in exchange.rounds
    )
    return exchange._replace(rounds=tuple(rounds))


def _filled(lookup: Lookup, history: JoinedHistory) -> Lookup:
    pieces, taken, cut_out = [], 0, 0
    for quoted in lookup.quotations:
        text = _GONE  # only the inspector shows this: such an exchange is not forwarded
        if history.holds([quoted.message]):
            message = history.messages[quoted.message.address]
            text = sections_of(history.reader.content(message), message.index)[quoted.section].text
            text = text[quoted.start : quoted.end]
        place = quoted.position - cut_out
        pieces += [lookup.result[taken:place], text]
        taken, cut_out = place, cut_out + quoted.end - quoted.start
    return lookup._replace(result="".join([*pieces, lookup.result[taken:]]))
