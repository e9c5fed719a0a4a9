"""All the messages of one conversation, on every branch.

The log's entries are messages, and runs that stand for repeated ones. A run is expanded only while a path through it is
in use, so the tree knows the IDs of its two ends alone. That is enough: a commit logs its path from the last message
that is `in` the tree, so every entry's parent is known, and so is the end of every branch.
"""

import zlib
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, groupby, pairwise
from operator import attrgetter
from typing import NamedTuple

from msgspec import Struct, field

from context_proxy.history.message import (
    Content,
    Message,
    MessageReader,
    Path,
    Role,
    contains,
    digest,
    starts_with,
    whole_hash,
)
from context_proxy.immutable import replace
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object

Readers = Mapping[str, Callable[[Object], Content]]  # by protocol

_ENTRY_BYTES = 400  # the memory that an entry takes besides its JSON
_COPIES_WITH_RUNS = 3  # each text is also held in its normal form, and as the newest branch was sent

# The end of the ID that marks a `Seam`.
_SEAM_TAG = b"\xffcmp"
_OFFSET_BYTES = 2
LARGEST_OFFSET = 256**_OFFSET_BYTES - 1
_SUFFIX_BYTES = len(_SEAM_TAG) + _OFFSET_BYTES

# What decoding a stored value raises, if it is not what was written.
UNDECODABLE = (ValueError, TypeError, LookupError, AttributeError, zlib.error)

_NOBODY = b"lost"
_GAP = Message(
    _NOBODY, _NOBODY, index=0, role=Role.USER, tokens=0, estimated_tokens=0, depends_on=0, payload=b"", fingerprint=0
)


class Run(NamedTuple):
    """Consecutive messages of one path, each equal to an earlier entry of the log but for its place.

    An edit gives every later message a new ID, though not a new text. A client that rewrites an early message at each
    turn would have its whole history stored again each time. So such messages are logged as a run, which names the
    entries that hold their text. Their IDs are worked out again when the branch is needed.
    """

    parent: bytes  # of its first message
    start: int  # the index of that message
    first: bytes  # the IDs of its first and last message
    last: bytes
    protocol: str
    sources: bytes  # as `_pack_positions` gives them


Entry = Message | Run


class MessageTree(Struct, frozen=True):
    """An immutable view of an append-only log.

    A tree shares its log with the trees that grew from it, and sees only the first `_length` entries. So adding a turn
    costs only what is new, and a thread may read a tree while the next one is made.
    """

    readers: Readers = field(default_factory=dict)
    _log: list[Entry] = field(default_factory=list)
    _positions: dict[bytes, int] = field(default_factory=dict)
    _handle_rows: dict[int, int] = field(default_factory=dict)  # positions, by the hash of the whole payload
    _length: int = 0
    _entry_bytes: int = 0
    _has_runs: bool = False
    _normal_forms: dict[tuple[str, bytes], bytes] = field(default_factory=dict)  # by protocol and payload
    _entered_run: dict[bytes, Message] = field(default_factory=dict)  # the run that `get` walked into last

    @property
    def memory_bytes(self) -> int:
        return self._entry_bytes * (_COPIES_WITH_RUNS if self._has_runs else 1)

    @property
    def has_handles(self) -> bool:
        return bool(self._handle_rows)

    def position_of_whole(self, payload_hash: int) -> int:
        """The row that has the payload which a handle names."""
        return self._handle_rows[payload_hash]

    def with_handles(self, path: Path) -> Path:
        """The path with the log's own payload for each message that the log has with handles."""
        if not self._handle_rows:
            return path
        lighter = list(path)
        for message in filter(attrgetter("estimated_tokens"), path):
            position = self._handle_rows.get(hash(message.payload))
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
        log, positions, handle_rows = self._log, self._positions, self._handle_rows
        adds_runs = has_runs(entries)
        # If the log is longer than this tree, another has already grown from it, and the rest is that one's.
        if adds_runs or len(log) > self._length:
            log, positions, handle_rows = [], {}, {}
            _append(log, positions, handle_rows, self._log[: self._length])
        _append(log, positions, handle_rows, entries)
        return MessageTree(
            readers=self.readers,
            _log=log,
            _positions=positions,
            _handle_rows=handle_rows,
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
                sources = _pack_positions([positions[_but_for_place(message)] for message in stretch])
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


def _pack_positions(positions: Sequence[int]) -> bytes:
    """Each as a step from the one before. Turns are much alike, so thousands of steps deflate to a few dozen bytes."""
    return zlib.compress(jsonio.dumps([after - before for before, after in pairwise([0, *positions])]))


def unpack_positions(packed: bytes) -> list[int]:
    return list(accumulate(jsonio.loads(zlib.decompress(packed))))


def _append(
    log: list[Entry], positions: dict[bytes, int], handle_rows: dict[int, int], entries: Iterable[Entry]
) -> None:
    for entry in entries:
        if isinstance(entry, Message):
            positions.setdefault(entry.id, len(log))
            payload_hash = whole_hash(entry.payload) if entry.estimated_tokens else None
            if payload_hash is not None:
                handle_rows.setdefault(payload_hash, len(log))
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


# A client's own compaction


class Seam(NamedTuple):
    """Where a client's own compaction joins the history that it replaced.

    The new history is stored as a continuation of the old branch, so that the old messages can still be recalled. The
    join is recorded in the ID of the message that quotes the summary: that ID ends in a tag, and in the number of
    messages of the new history that come before it. Any copy of the messages therefore has the seams too, and they are
    found without reading a message. This is part of the store's format.
    """

    start: int  # the index of the new history's first message
    summary: Message  # the one that quotes the summary


def summary_id(plain_id: bytes, offset: int) -> bytes:
    """The ID of a message that quotes the summary, and has `offset` messages of the new history before it."""
    return plain_id[:-_SUFFIX_BYTES] + _SEAM_TAG + offset.to_bytes(_OFFSET_BYTES, "big")


def has_normal_form(message: Message, normal_form: bytes) -> bool:
    plain_id = digest(message.parent + normal_form)
    return plain_id == message.id or summary_id(plain_id, _offset(message)) == message.id


def seams_among(entries: Iterable[Entry]) -> tuple[Seam, ...]:
    """A run holds none: its IDs are worked out from the text alone."""
    messages = (entry for entry in entries if isinstance(entry, Message))
    tagged = (message for message in messages if message.id[-_SUFFIX_BYTES:-_OFFSET_BYTES] == _SEAM_TAG)
    return tuple(Seam(one.index - _offset(one), one) for one in tagged if _offset(one) < one.index)


def superseded_in(path: Path, seams: Iterable[Seam]) -> int:
    """How many of the path's messages lie before its last seam."""
    return max((seam.start for seam in seams if contains(path, seam.summary)), default=0)


def _offset(message: Message) -> int:
    return int.from_bytes(message.id[-_OFFSET_BYTES:], "big")


# Messages that a client has deleted by their ID


class Removed(NamedTuple):
    """Messages `start` to `end`, of any path that has the ID `last_message` at the end of them."""

    start: int
    end: int
    last_message: bytes
    takes_results: bool = False  # so do the results of its calls, which no provider takes alone


def without(path: Path, removals: Iterable[Removed], reader: MessageReader, tree: MessageTree) -> tuple[Message, ...]:
    """The path after these deletes, each of an item of `/v1/conversations` or of a response.

    A delete makes a new newest branch at once. But stored responses name the messages that they ended in, on branches
    that still hold the deleted text. So each delete is also logged, and a path that is reached through an older
    response goes through the deletes since, in their order. That gives it the same IDs as the newest branch got, so
    summaries are shared.
    """
    rest = _Remainder(path, reader, tree)
    for removed in removals:
        if rest.reaches(removed.end) and starts_with(rest.placed, removed.end, removed.last_message):
            end = removed.end
            while removed.takes_results and rest.reaches(end + 1) and end - rest.placed[end].depends_on < removed.end:
                end += 1
            rest.remove(removed.start, end)
    rest.reaches(len(path))
    return tuple(rest.placed)


class _Remainder:
    """A path from which messages are removed. Those after a gap get their new IDs only once these are asked for.

    So many deletes in a row, in either direction, cost no more than one. A message is read and counted again only if
    it leans on what has gone.
    """

    def __init__(self, path: Path, reader: MessageReader, tree: MessageTree) -> None:
        self.placed = list(path)
        self._reader = reader
        self._tree = tree
        self._since_gap = len(path)  # how many of the messages before the next are those that it had there
        self._unplaced: list[Message | int] = []  # the next one last. A number is the most for `_since_gap` there

    def remove(self, start: int, end: int) -> None:
        self._unplaced += [self._since_gap, *reversed(self.placed[end:])]
        del self.placed[start:]
        self._since_gap = 0

    def reaches(self, length: int) -> bool:
        """Place so many messages, if there are."""
        while len(self.placed) < length and self._unplaced:
            entry = self._unplaced.pop()
            if isinstance(entry, int):
                self._since_gap = min(self._since_gap, entry)
            else:
                self.placed.append(self._moved(entry))
                self._since_gap += 1
        return len(self.placed) >= length

    def _moved(self, old: Message) -> Message:
        reader, is_clear = self._reader, max(1, old.depends_on) <= self._since_gap
        if is_clear and (moved := self._tree.moved(old, self.placed[-1], reader.protocol)):
            return moved
        item = old.item()
        message = reader.new_message(self.placed, item, reader.read(item))
        for seam in seams_among([old]):
            if old.index - seam.start <= self._since_gap:
                return replace(message, id=summary_id(message.id, old.index - seam.start))
        return message


# Rows that are missing or cannot be read


class Losses(NamedTuple):
    """The rows that could not be read."""

    messages: frozenset[int] = frozenset()  # their positions in the log
    summaries: int = 0
    noted_spans: int = 0
    requests: int = 0  # of the recent ones, wholly or in part

    def plus(self, other: "Losses") -> "Losses":
        return Losses(
            self.messages | other.messages,
            self.summaries + other.summaries,
            self.noted_spans + other.noted_spans,
            self.requests + other.requests,
        )


class Remains(NamedTuple):
    messages: Sequence[Message]  # only their text and role can be relied on
    missing: list[int]  # the indexes that the others had


def salvaged(entries: Sequence[Entry | None], known: Container[bytes], lost: Container[int]) -> list[Entry]:
    """New entries as the tree can take them. `known` has the IDs before them, and `lost` all positions with no text.

    The tree relies on every message's ancestors being there. So a message that is lost takes all that follow it out of
    the tree: they are *cut off*. To a request, none of these was ever stored, and a client that resends its history
    stores them again. Runs name entries by their position, so each keeps its place in the log, under an ID that nothing
    refers to. What was cut off never reaches a prompt. An export gives it, by `remains`.
    """
    whole: set[bytes] = set()
    kept: list[Entry] = []
    for entry in entries:
        if entry is None:
            kept.append(_GAP)
            continue
        has_ancestors = _first_index(entry) == 0 or entry.parent in whole or entry.parent in known
        if isinstance(entry, Message):
            kept.append(entry if has_ancestors else replace(entry, id=_NOBODY, parent=_NOBODY))
            whole.update([entry.id] if has_ancestors else ())
        elif has_ancestors and not any(source in lost for source in unpack_positions(entry.sources)):
            kept.append(entry)
            whole.update((entry.first, entry.last))
        else:
            kept.append(_GAP)
    return kept


def remains(log: Sequence[Entry | None], head: bytes, length: int) -> Remains:
    """What is left of the branch of this length that ends in `head`.

    Only a lost message named its parent. That is taken to be the latest earlier entry that comes closest to the gap.
    """
    ends: dict[bytes, tuple[int, int]] = {}  # by ID: the entry's position, and the message's index
    for position, entry in enumerate(log):
        if isinstance(entry, Message):
            ends.setdefault(entry.id, (position, entry.index))
        elif entry:
            ends.setdefault(entry.first, (position, entry.start))
            ends.setdefault(entry.last, (position, entry.start + len(unpack_positions(entry.sources)) - 1))

    found: dict[int, Message] = {}
    wanted, position, start = head, len(log), length
    while start > 0:
        if wanted in ends:
            position, last = ends[wanted]
        else:
            earlier = [(index, place) for place, index in ends.values() if place < position and index < start - 1]
            if not earlier:
                break
            last, position = max(earlier)
        entry = log[position]
        if entry is None or last >= start:
            break
        wanted, start = entry.parent, _first_index(entry)
        texts = [entry] if isinstance(entry, Message) else [log[one] for one in unpack_positions(entry.sources)]
        for index, text in zip(range(start, last + 1), texts, strict=False):
            if isinstance(text, Message):
                found[index] = text
    return Remains([found[index] for index in sorted(found)], [index for index in range(length) if index not in found])


def _first_index(entry: Entry) -> int:
    return entry.start if isinstance(entry, Run) else entry.index
