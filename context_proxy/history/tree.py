"""All the messages of one conversation, on every branch.

The log's entries are messages, and runs that stand for repeated ones. A run is expanded only while a path through it is
in use, so the tree knows the IDs of its two ends alone. That is enough: a commit logs its path from the last message
that is `in` the tree, so every entry's parent is known, and so is the end of every branch.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from operator import attrgetter

from msgspec import Struct, field

from context_proxy.history.content import Content
from context_proxy.history.message import Message, Path, contains, digest
from context_proxy.history.runs import Run, pack_positions, unpack_positions
from context_proxy.history.stubs import whole_hash
from context_proxy.immutable import replace
from context_proxy.text.jsonio import Object

Entry = Message | Run
Readers = Mapping[str, Callable[[Object], Content]]  # by protocol

_ENTRY_BYTES = 400  # the memory that an entry takes besides its JSON
_COPIES_WITH_RUNS = 3  # each text is also held in its normal form, and as the newest branch was sent


class MessageTree(Struct, frozen=True):
    """An immutable view of an append-only log.

    A tree shares its log with the trees that grew from it, and sees only the first `_length` entries. So adding a turn
    costs only what is new, and a thread may read a tree while the next one is made.
    """

    readers: Readers = field(default_factory=dict)
    _log: list[Entry] = field(default_factory=list)
    _positions: dict[bytes, int] = field(default_factory=dict)
    _stubbed: dict[int, int] = field(default_factory=dict)  # positions, by the hash of the whole payload
    _length: int = 0
    _entry_bytes: int = 0
    _has_runs: bool = False
    _normal_forms: dict[tuple[str, bytes], bytes] = field(default_factory=dict)  # by protocol and payload
    _entered_run: dict[bytes, Message] = field(default_factory=dict)  # the run that `get` walked into last

    @property
    def memory_bytes(self) -> int:
        return self._entry_bytes * (_COPIES_WITH_RUNS if self._has_runs else 1)

    @property
    def has_stubs(self) -> bool:
        return bool(self._stubbed)

    def position_of_whole(self, payload_hash: int) -> int:
        """The row that has the payload which a stub names."""
        return self._stubbed[payload_hash]

    def with_stubs(self, path: Path) -> Path:
        """The path with the log's own payload for each message that the log has with stubs."""
        if not self._stubbed:
            return path
        lighter = list(path)
        for message in filter(attrgetter("estimated_tokens"), path):
            position = self._stubbed.get(hash(message.payload))
            if position is not None and isinstance(logged := self._log[position], Message):
                lighter[message.index] = replace(message, payload=logged.payload)
        return lighter

    def __contains__(self, message_id: object) -> bool:
        """Whether a new entry may name this message as its parent."""
        return isinstance(message_id, bytes) and self._entry(message_id) is not None

    def get(self, message_id: bytes) -> Message | None:
        """A message inside a run is found by a caller that walks into the run from one of its ends."""
        entry = self._entry(message_id)
        if isinstance(entry, Message):
            return entry
        if entry is None:
            return self._entered_run.get(message_id)
        messages = {message.id: message for message in self._expand(entry)}
        if message_id not in self._entered_run:  # otherwise two runs overlap here, and the walk may go on in either
            self._entered_run.clear()
        self._entered_run.update(messages)
        return messages[message_id]

    def ends(self) -> list[bytes]:
        """The ID of each branch's last message, oldest first."""
        entries = self._log[: self._length]
        parents = {entry.parent for entry in entries}
        last_ids = dict.fromkeys(entry.id if isinstance(entry, Message) else entry.last for entry in entries)
        return [last for last in last_ids if last not in parents]

    def ancestry_up_to_a_run(self, message_id: bytes) -> Iterator[Message]:
        """The message, its parent, and so on, as far as none has to be read and hashed."""
        while isinstance(entry := self._entry(message_id), Message):
            yield entry
            message_id = entry.parent

    def with_messages(self, entries: Sequence[Entry]) -> "MessageTree":
        """With a run among the entries, this tree's log is left alone, so the call may be made in a thread."""
        log, positions, stubbed = self._log, self._positions, self._stubbed
        adds_runs = has_runs(entries)
        # If the log is longer than this tree, another has already grown from it, and the rest is that one's.
        if adds_runs or len(log) > self._length:
            log, positions, stubbed = [], {}, {}
            _append(log, positions, stubbed, self._log[: self._length])
        _append(log, positions, stubbed, entries)
        return MessageTree(
            readers=self.readers,
            _log=log,
            _positions=positions,
            _stubbed=stubbed,
            _length=len(log),
            _entry_bytes=self._entry_bytes + sum(_ENTRY_BYTES + stored_bytes(entry) for entry in entries),
            _has_runs=self._has_runs or adds_runs,
            _normal_forms=self._normal_forms,
        )

    def path_to(self, message_id: bytes, along: Path = ()) -> tuple[Message, ...]:
        """The messages from the first to this one. As far as it agrees with the path `along`, that one is copied."""
        if message_id not in self:  # it may be inside a run
            return next((tuple(along[: message.index + 1]) for message in along if message.id == message_id), ())
        beyond = []
        shared: Path = ()
        for message in self._ancestry(message_id):
            if contains(along, message):
                shared = along[: message.index + 1]
                break
            beyond.append(message)
        return tuple(shared) + tuple(reversed(beyond))

    def as_entries(self, messages: Path, protocol: str) -> list[Entry]:
        """The new end of a path as it is to be logged, with a run for each stretch whose text the log already has."""
        payloads = {message.payload for message in messages}
        positions = {
            _but_for_place(entry): position
            for position, entry in enumerate(self._log[: self._length])
            if isinstance(entry, Message) and entry.payload in payloads
        }

        def is_repeated(message: Message) -> bool:
            return _but_for_place(message) in positions and self._id_of(message, message.parent, protocol) == message.id

        entries: list[Entry] = []
        for repeated, group in groupby(messages, is_repeated):
            stretch = list(group)
            if repeated:
                sources = pack_positions([positions[_but_for_place(message)] for message in stretch])
                first, last = stretch[0], stretch[-1]
                entries.append(Run(first.parent, first.index, first.id, last.id, protocol, sources))
            else:
                entries += stretch
        return entries

    def moved(self, message: Message, parent: Message, protocol: str) -> Message | None:
        """The message under another parent. None if its ID holds more than a run's does, so that it has to be read."""
        if self._id_of(message, message.parent, protocol) != message.id:
            return None
        return _placed(message, self._id_of(message, parent.id, protocol), parent.id, parent.index + 1)

    def _entry(self, message_id: bytes) -> Entry | None:
        position = self._positions.get(message_id, self._length)
        return self._log[position] if position < self._length else None

    def _ancestry(self, message_id: bytes) -> Iterator[Message]:
        """The message, its parent, and so on."""
        while entry := self._entry(message_id):
            if isinstance(entry, Message):
                yield entry
            else:
                messages = self._expand(entry)
                yield from reversed(messages) if message_id == entry.last else messages[:1]
            message_id = entry.parent

    def _expand(self, run: Run) -> list[Message]:
        messages = []
        parent = run.parent
        for index, position in enumerate(unpack_positions(run.sources), run.start):
            source = self._log[position]
            assert isinstance(source, Message), "a run names only entries that hold their own text"
            message = _placed(source, self._id_of(source, parent, run.protocol), parent, index)
            messages.append(message)
            parent = message.id
        # Other rows name the two ends. They must be found even if a later release reads a message otherwise.
        messages[0] = replace(messages[0], id=run.first)
        messages[-1] = replace(messages[-1], id=run.last)
        return messages

    def _id_of(self, message: Message, parent: bytes, protocol: str) -> bytes:
        """The ID that a message with this one's text has under that parent, in a run.

        Stored runs must keep their IDs, so it leaves out details, and a message that has any joins no new run.
        """
        key = protocol, message.payload
        if key not in self._normal_forms:
            self._normal_forms[key] = self.readers[protocol](message.item()).form_without_details()
        return digest(parent + self._normal_forms[key])


def has_runs(entries: Iterable[Entry]) -> bool:
    return Run in map(type, entries)


def stored_bytes(entry: Entry) -> int:
    return len(entry.payload if isinstance(entry, Message) else entry.sources)


def _append(log: list[Entry], positions: dict[bytes, int], stubbed: dict[int, int], entries: Iterable[Entry]) -> None:
    for entry in entries:
        if isinstance(entry, Message):
            positions.setdefault(entry.id, len(log))
            payload_hash = whole_hash(entry.payload) if entry.estimated_tokens else None
            if payload_hash is not None:
                stubbed.setdefault(payload_hash, len(log))
        else:
            positions.setdefault(entry.first, len(log))
            positions.setdefault(entry.last, len(log))
        log.append(entry)


def _placed(source: Message, own_id: bytes, parent: bytes, index: int) -> Message:
    return Message(  # twice as quick as `replace`
        id=own_id,
        parent=parent,
        index=index,
        role=source.role,
        tokens=source.tokens,
        estimated_tokens=source.estimated_tokens,
        depends_on=source.depends_on,
        payload=source.payload,
        fingerprint=source.fingerprint,
    )


def _but_for_place(message: Message) -> Hashable:
    return message.payload, message.role, message.tokens, message.estimated_tokens, message.depends_on
