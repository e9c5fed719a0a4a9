"""How one request's history was laid out for the model.

    | superseded | folded, but for the pins | kept, and perhaps edited |
    0            start                      cut                       length

A checkpoint says all that by index, and holds no message's text. Each request stores its own. The next request starts
from it, so the forwarded prefix stays the same and the provider's cache stays warm. The inspector builds the prompt
again from it.

Whatever else a step of the pipeline does to a prompt is a *record*: an `Edit` of a message, or an `Insert` of the
proxy's own text. Counting, comparing and storing work on any record, so a new kind needs no change here.
"""

import zlib
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from enum import Enum, IntEnum, IntFlag, StrEnum
from itertools import accumulate, groupby, pairwise
from operator import attrgetter
from typing import Any, ClassVar, NamedTuple, Self, TypeVar, cast

from msgspec import Struct, convert, field, to_builtins

from context_proxy.history.conversation import QuotedUpTo, Span
from context_proxy.history.message import RESULT_ROLES, Message, Path, Role, total_tokens
from context_proxy.immutable import replace
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object

# The wording that a checkpoint is rendered in. Old ones keep theirs, so that the inspector shows what was really sent.
# 1: recalled passages are `USER: ...` lines inside an <earlier> tag, and one message at most is pinned.
# 2: each recalled passage stands under a fence line, and so does each date.
# 3: a digest stands for folded messages that have no summary, and a summary that is too long loses its middle.
#    Whatever is cut short says "left out".
# 4: a gap after a pinned user message is marked, even where the order of roles does not demand it. A quote's
#    relative times are resolved beside it.
# 5: the plain text of a provider's own tool is its report, and no longer its type and its prose.
LAYOUT_VERSION = 5

CARRIED_OVERHEAD = 12  # the tokens of the line that introduces a carried system message
GAP_TEXT = "[Messages that stood here are left out.]"
GAP_TOKENS = 14  # of a message with that text

# A record stands at the index of a message, or at one of these.
OPENING = -1  # in front of the prompt's first user message
TOOLS = -2

_KINDS: "dict[str, type[Record]]" = {}
_NONE: Mapping[int, Any] = {}
_KIND = attrgetter("kind")
_WINDOW_BITS = -10  # a raw stream with a small window: zlib's default would allocate 256 kB for a hundred bytes
_WORTH_DEFLATING = 100  # bytes
_VERSION_1_FIELDS = (
    *("length", "original", "cut", "pinned", "shortened"),
    *("carried", "spans", "summary_limit", "recalled", "scale"),
)


class Record(Struct, frozen=True, array_like=True, kw_only=True):
    """What a step has decided. One that is neither an edit nor an insert is its note to the next request.

    Its kind and its fields are stored, the fields in their order and `tokens` last.
    """

    kind: ClassVar[str]
    # One that lasts is carried on to later requests, until its message is folded or the whole history fits again.
    lasts: ClassVar[bool] = False
    tokens: int = 0

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            _KINDS[cls.kind] = cls

    def pack(self) -> Sequence[Any]:
        return cast(Sequence[Any], to_builtins(self))

    @classmethod
    def unpack(cls, row: Sequence[Any]) -> Self:
        return convert(row, cls)


R = TypeVar("R", bound=Record)


class Edit(Record, frozen=True):
    """A kept message goes in another form, which takes `tokens`; or 0, if the planner is to count it whole."""

    def reason(self, message: Message) -> str:
        """As the inspector tells it."""
        return f"It was edited: {self.kind}."


class Insert(Record, frozen=True):
    """Text in front of a user message, or a tool, which adds `tokens`.

    One that lasts is counted with the history. Any other has its room set aside, as the system prompt has.
    """


class Text(Insert, frozen=True):
    """An insert that holds its own words. A user's words are held by reference instead, so that a delete ends them."""

    text: str


class RecallTool(Insert, frozen=True):
    """While it is offered, stubs name it."""

    kind = "recall_tool"


class Need(IntEnum):
    """Why a function of the client's is loaded, from the firmest to the weakest. The numbers are stored."""

    FORCED = 0
    ASKED = 1
    CALLED = 2
    SUGGESTED = 3  # a further match for a look-up
    NAMED = 4  # in the instructions
    MATCHED = 5


class ToolSet(Insert, frozen=True):
    """The client's functions that are forwarded, where not all are. `tokens` are those of the tool that loads more."""

    kind = "tools"
    loaded: tuple[tuple[str, Need], ...]  # the last are the first to give way
    total: int
    listing_tokens: int  # the room for the names of the others


class Excerpt(Insert, frozen=True):
    """It stands in front of a user's message that is too long for the window, and says so."""

    kind = "excerpt"
    message: int  # its index
    characters: int  # of its plain text
    summary: str  # empty until one is ready


class Shortened(Edit, frozen=True):
    kind = "shortened"
    lasts = True
    keep: int  # characters kept of each long text

    def reason(self, message: Message) -> str:
        sizes = f"from {message.tokens} to {self.tokens} tokens"
        return f"It was too bulky to keep whole, so its middle was left out: {sizes}."


class Passage(Struct, frozen=True, order=True, gc=False):
    """A stretch of a message's plain text."""

    message: int
    start: int = 0
    end: int = 0  # 0: the whole message

    @property
    def is_whole(self) -> bool:
        return self.end == 0


class Clue(NamedTuple):
    """Why a message was recalled, where the question's own words do not explain it."""

    message: int
    source: str
    key: str = ""  # what matched, such as a query word or the key of a note


class DateLine(NamedTuple):
    """The day of a recalled message, and of those after it up to the next such line."""

    message: int
    days_ago: int | None  # before the question's day; None if it is not known


class Label(IntFlag):
    """What the model is told of a recalled message, beside its speaker. The numbers are stored."""

    EDITED = 1  # it read a file that has been written to since
    ELSEWHERE = 2  # it is from under another system prompt
    MEDIA = 4  # it has a picture or the like, which cannot be quoted


class Remembered(NamedTuple):
    """Passages of the user's other conversations. Their text is read from there for every prompt."""

    quoted: "Recalled"  # with addresses in the place of indexes
    sources: tuple[QuotedUpTo, ...]


class Recalled(Insert, frozen=True):
    """Passages in front of the question that they were found for. `tokens` include those of `remembered`."""

    kind = "recalled"
    lasts = True
    passages: tuple[Passage, ...]
    clues: tuple[Clue, ...] = ()
    dates: tuple[DateLine, ...] = ()
    today: int = 0  # the question's day, counted from 1970-01-01, if there are dates
    remembered: Remembered | None = None
    labels: tuple[tuple[int, Label], ...] = ()  # by message

    def pack(self) -> Sequence[Any]:
        """Most passages are whole messages, with no offsets. Most questions have no need of the last field."""
        steps = _steps([passage.message for passage in self.passages])
        offsets = [[place, one.start, one.end] for place, one in enumerate(self.passages) if one.end]
        extras: Object = {}
        if self.dates:
            date_steps = _steps([line.message for line in self.dates])
            extras["dates"] = [self.today, date_steps, [line.days_ago for line in self.dates]]
        for source, group in groupby(self.clues, attrgetter("source")):
            clues = list(group)
            packed = [source, _steps([clue.message for clue in clues]), [clue.key for clue in clues]]
            extras.setdefault("clues", []).append(packed)
        if self.labels:
            extras["labels"] = [[message, int(label)] for message, label in self.labels]
        if self.remembered:
            quoted, sources = self.remembered
            extras["remembered"] = [quoted.pack(), [[source.address, source.id.hex()] for source in sources]]
        return [self.tokens, steps, offsets, *([extras] if extras else [])]

    @classmethod
    def unpack(cls, row: Sequence[Any]) -> Self:
        tokens, steps, offsets, extras, *_ = *row, {}
        passages = list(map(Passage, accumulate(steps)))
        for place, start, end in offsets:
            passages[place] = Passage(passages[place].message, start, end)
        clues = tuple(
            Clue(message, source, key)
            for source, clue_steps, keys in extras.get("clues", ())
            for message, key in zip(accumulate(clue_steps), keys, strict=True)
        )
        today, date_steps, days_ago = extras.get("dates", (0, (), ()))
        dates = tuple(map(DateLine, accumulate(date_steps), days_ago))
        remembered = None
        if "remembered" in extras:
            quoted, sources = extras["remembered"]
            ends = tuple(QuotedUpTo(address, bytes.fromhex(message_id)) for address, message_id in sources)
            remembered = Remembered(cls.unpack(quoted), ends)
        labels = tuple((message, Label(label)) for message, label in extras.get("labels", ()))
        return cls(tuple(passages), clues, dates, today, remembered, labels, tokens=tokens)


class Reason(IntEnum):
    """Why a message is pinned. The numbers are stored."""

    TASK = 0
    ASIDE = 1
    EXCHANGE = 2
    RULES = 3
    STATE = 4
    EFFECT = 5


class Form(IntEnum):
    """How much of a pinned message is forwarded, from the most to the least. The numbers are stored."""

    WHOLE = 0
    STUBS = 1  # its tool results are stubbed, but for those at `parts`
    WORDS = 2  # what the person wrote, without the tool results
    TEXTS = 3  # only the texts at `parts`
    SEALED = 4  # only the sealed parts


class Pin(NamedTuple):
    reason: Reason
    form: Form = Form.WHOLE
    parts: tuple[int, ...] = ()  # places among the message's parts
    tokens: int = 0  # as it is forwarded; 0 if that is the message's own count


class Bound(IntEnum):
    """What left no room for a pin. The numbers are stored."""

    BUDGET = 0
    WINDOW = 1
    ALLOWANCE = 2
    MESSAGES = 3


class Unpinned(Record, frozen=True):
    """The messages that should have stayed word for word, and that the last compression folded or cut."""

    kind = "unpinned"
    lasts = True
    messages: tuple[tuple[int, Reason, Bound], ...]


class Cause(StrEnum):
    """Why a request went otherwise than usual, where its layout does not show that. The values are stored."""

    TOOLS_REFUSED = "tools_refused"
    TOOL_HAS_NO_ROOM = "tool_has_no_room"
    TOOL_CLASHES = "tool_clashes"
    THINKING_REFUSED = "thinking_refused"
    COUNT_TOO_LOW = "count_too_low"
    COUNT_HAS_MORE = "count_has_more"


class Replay(NamedTuple):
    """A reply in which the model used a hidden tool. The whole exchange is forwarded in the place of its messages."""

    request: str  # the ID of the request that holds the exchange
    length: int  # the reply's messages
    tokens: int  # of the exchange
    messages: int  # of the exchange
    is_rebound: bool = False  # the prompt changed between its rounds, so thinking that was bound to it is stale
    orphans: tuple[int, ...] = ()  # reasoning items of the reply that led only to a look-up


class Join(Enum):
    """The roles of the fixed messages that go between two forwarded ones which were not neighbours in the history.

    Providers and chat templates refuse a prompt that does not start with a user message, that has one role twice in a
    row, or that has a user message straight after a tool's result. Pinned messages would break those rules wherever
    they meet. Anthropic also wants a system message to stand between a user's message and the reply.
    """

    MERGE = ()  # none: the two user messages become one
    MERGE_OVER_GAP = ("inside",)  # the same, with the note of a gap between their texts
    NOTE = ("after",)  # none: the user message before ends in that note
    USER_GAP = ("user",)
    ASSISTANT_GAP = ("assistant",)
    TURN_GAP = ("assistant", "user")

    @property
    def added_messages(self) -> int:
        if self in (Join.MERGE, Join.MERGE_OVER_GAP):
            return -1
        return 0 if self is Join.NOTE else len(self.value)


class SummaryLayout(Struct, frozen=True):
    """What the summary message is made of."""

    spans: tuple[Span, ...] = ()  # the summaries in use; a digest stands in for any gap before the cut
    is_digest: bool = False  # the route has no summariser, so no summary is missing
    carried: tuple[int, ...] = ()  # folded system messages, which it repeats
    limit: int = 0  # tokens, beside those
    trail_limit: int = 0  # the part of that which may go to the list of files
    placement: str = "system"  # see `place_summary` in protocols/base.py. Version 1 did not store it
    asks_for_json: bool = False  # it must hold that word


class Checkpoint(Struct, frozen=True):
    length: int = 0  # messages in the history that it was made for
    original_tokens: int = 0  # of those from `start` on
    start: int = 0  # messages before this index were replaced by the client's own summary
    # Kept messages in which the client itself has replaced results. For each result: its placeholder, or nothing.
    pruned: Mapping[int, tuple[str, ...]] = field(default_factory=dict)
    cut: int = 0  # messages before this index are folded
    summary: SummaryLayout = SummaryLayout()
    pins: Mapping[int, Pin] = field(default_factory=dict)  # folded messages that are forwarded all the same, in order
    standing: tuple[int, ...] = ()  # folded messages with rules or state in force, whether or not they found room
    knows_standing: bool = False  # otherwise the folded messages have not been searched for those
    replays: Mapping[int, Replay] = field(default_factory=dict)  # by the reply's first message
    orphans: frozenset[int] = frozenset()  # of replays that have ended. Without their calls, providers refuse them
    records: Mapping[type[Record], Mapping[int, Record]] = field(default_factory=dict)  # by kind, and then by place
    scale: float | None = None  # the provider's count over ours, once it is known
    causes: tuple[str, ...] = ()  # values of `Cause`. Like the scale, they are set when the request is stored
    version: int = LAYOUT_VERSION

    def of(self, kind: type[R]) -> Mapping[int, R]:
        return self.records.get(kind, _NONE)  # type: ignore[return-value]  # `cast` would be a call

    def at(self, place: int, family: type[R]) -> list[R]:
        return [one for by_place in self.records.values() if isinstance(one := by_place.get(place), family)]

    def each(self, family: type[R]) -> Iterator[tuple[int, R]]:
        for kind in self.records:
            if issubclass(kind, family):
                yield from self.of(kind).items()

    def with_records(self, kind: type[R], by_place: Mapping[int, R]) -> "Checkpoint":
        """With these in the place of all that it has of their kind."""
        if not by_place and kind not in self.records:
            return self
        # The order of the kinds is that of their texts in a prompt, so it must not depend on which came first.
        records: dict[type[Record], Mapping[int, Record]] = {**self.records}
        records[kind] = by_place
        return replace(self, records={one: records[one] for one in sorted(records, key=_KIND) if records[one]})

    def keeping(self, is_kept: Callable[[int, Record], bool]) -> "Checkpoint":
        """With only the records that pass."""
        records = {
            kind: kept
            for kind, by_place in self.records.items()
            if (kept := {place: one for place, one in by_place.items() if is_kept(place, one)})
        }
        return replace(self, records=records)

    def unfolded(self) -> "Checkpoint":
        """With all undone that earlier requests have decided."""
        return Checkpoint(
            length=self.length,
            original_tokens=self.original_tokens,
            start=self.start,
            cut=self.start,
            orphans=self.keeping_replays(()).orphans,
            records={kind: by_place for kind, by_place in self.records.items() if not kind.lasts},
            scale=self.scale,
        )

    @property
    def shortened(self) -> Mapping[int, Shortened]:
        return self.of(Shortened)

    @property
    def recalled(self) -> Mapping[int, Recalled]:
        return self.of(Recalled)

    @property
    def offers_tool(self) -> bool:
        """Whether the model has the recall tool."""
        return RecallTool in self.records

    @property
    def tool_set(self) -> ToolSet | None:
        return self.of(ToolSet).get(TOOLS)

    @property
    def has_hidden_tools(self) -> bool:
        return RecallTool in self.records or ToolSet in self.records

    @property
    def folded(self) -> Span:
        return Span(self.start, self.cut)

    @property
    def has_folded(self) -> bool:
        return self.cut > self.start

    @property
    def is_compressed(self) -> bool:
        return self.cut > self.start or bool(self.records and any(self.each(Edit)))

    @property
    def changes_prompt(self) -> bool:
        """Passages may be recalled into a prompt that is not compressed, as after a client's own compaction."""
        return self.is_compressed or bool(
            self.records and any(type(one) is not RecallTool for _, one in self.each(Insert))
        )

    @property
    def can_recall(self) -> bool:
        return self.cut > 0 or Shortened in self.records

    @property
    def summarised(self) -> int:
        """How many of the folded messages have a summary."""
        return sum(span.end - span.start for span in self.summary.spans)

    @property
    def is_degraded(self) -> bool:
        return self.has_folded and not self.summary.is_digest and self.summarised < self.cut - self.start

    @property
    def hidden_end(self) -> int:
        """No message from this index on is hidden."""
        return max(self.cut, max((*self.shortened, *self.pruned), default=-1) + 1)

    def hidden_test(self) -> Callable[[int], bool]:
        """`is_hidden`, for a search that asks it of hundreds of messages. In most chats only the cut decides."""
        is_plain = not (self.shortened or self.pruned or self.pins or self.summary.carried)
        return self.cut.__gt__ if is_plain else self.is_hidden

    def is_hidden(self, index: int) -> bool:
        """Whether the model lacks this message's full text."""
        if index in self.records.get(Shortened, ()) or index in self.pruned:
            return True
        if index in self.pins:
            return self.pins[index].form in (Form.STUBS, Form.TEXTS, Form.SEALED)
        return index < self.cut and index not in self.summary.carried

    def folds_as(self, other: "Checkpoint") -> bool:
        """Whether both fold, pin and edit the same messages, and use the same summaries."""
        if (self.cut, self.pins, self.summary.spans) != (other.cut, other.pins, other.summary.spans):
            return False
        return all(
            self.of(kind) == other.of(kind) for kind in {*self.records, *other.records} if issubclass(kind, Edit)
        )

    def first_change(self, before: "Checkpoint") -> int:
        """The first place that is forwarded otherwise than it was, or else the first new message."""
        opening = attrgetter("cut", "summary.spans", "summary.carried", "summary.limit", "summary.asks_for_json")
        changed = {before.length if opening(self) == opening(before) else OPENING}
        changed.update(before.pruned.keys() ^ self.pruned.keys())
        for old, new in (before.pins, self.pins), (before.replays, self.replays):
            changed.update(index for index, _ in old.items() ^ new.items())
        for kind in {*self.records, *before.records}:
            if issubclass(kind, Edit | Insert):
                was, now = before.of(kind), self.of(kind)
                changed.update(place for place in {*was, *now} if _differ(was.get(place), now.get(place)))
        return min(changed)

    def kept(self, length: int) -> list[int]:
        """The indexes of the messages that are forwarded, of a history of this length."""
        return [*self.pins, *range(self.cut, length)]

    def keeping_replays(self, kept: Container[int]) -> "Checkpoint":
        """The checkpoint with only the replays at these indexes."""
        ended = (replay for index, replay in self.replays.items() if index not in kept)
        orphans = self.orphans.union(*(replay.orphans for replay in ended))
        return replace(
            self,
            replays={index: replay for index, replay in self.replays.items() if index in kept},
            orphans=orphans,  # folded ones too: they may be pinned, or be unfolded again
        )

    def joins(self, history: Path) -> dict[int, Join]:
        """They lie among the pins, and between the last of them and the cut."""
        if self.cut <= self.start or self.version == 1:
            return {}
        if not self.pins and self.cut < len(history) and history[self.cut].role is Role.USER:
            return {}  # as in most chats
        joins = find_joins(history, self.kept(min(self.cut + 1, len(history))), self.start)
        if self.version < 4:
            old = (one for one in joins.items() if one[1] is not Join.NOTE)
            return {index: Join.MERGE if join is Join.MERGE_OVER_GAP else join for index, join in old}
        return joins

    def message_count(self, history: Path) -> int:
        """How many messages stand for the history, the summary aside."""
        replayed = sum(replay.messages - replay.length for replay in self.replays.values())
        return len(self.pins) + len(history) - self.cut + added_messages(self.joins(history)) + replayed

    def tokens_of(self, message: Message) -> int:
        """What a kept message costs as it is forwarded, with the lasting inserts in front of it."""
        index, tokens, added = message.index, message.tokens, 0
        if index in self.pins:
            tokens = self.pins[index].tokens or tokens
        for by_place in self.records.values():
            record = by_place.get(index)
            if isinstance(record, Edit):
                tokens = min(record.tokens or tokens, tokens)  # the client may have pruned it since
            elif record and record.lasts:
                added += record.tokens
        return tokens + added

    def kept_tokens(self, history: Path) -> int:
        """The sum of `tokens_of` over the kept messages, with joins and replays. Most messages need no Python call."""
        total = total_tokens(history[self.cut :]) + gap_tokens(self.joins(history))
        for index in set(self.pins).union(*self.records.values()):
            if index < 0:
                total += sum(insert.tokens for insert in self.at(index, Insert) if insert.lasts)
            elif index >= self.cut:
                total += self.tokens_of(history[index]) - history[index].tokens
            elif index in self.pins:
                total += self.tokens_of(history[index])
        for index, replay in self.replays.items():
            total += replay.tokens - total_tokens(history[index : index + replay.length])
        return total

    def occupied_tokens(self, history: Path) -> int:
        """The most tokens that it can take of the history's room, however long its summary turns out."""
        return self.kept_tokens(history) + self.summary.limit + carried_tokens(history, self.summary.carried)

    def tokens_set_aside(self) -> int:
        """Those of the inserts that do not last."""
        return sum(insert.tokens for _, insert in self.each(Insert) if not insert.lasts) if self.records else 0


def _differ(first: Record | None, second: Record | None) -> bool:
    """The same record may have been counted differently."""
    return first != second and not (first and second and replace(first, tokens=second.tokens) == second)


def carried_tokens(history: Path, carried: tuple[int, ...]) -> int:
    return sum(history[index].tokens + CARRIED_OVERHEAD for index in carried)


def find_joins(history: Path, indexes: Iterable[int], start: int = 0) -> dict[int, Join]:
    """For messages that are forwarded in this order, the join in front of each one that needs any."""
    joins = {}
    before = start - 1
    role_before = None
    for index in indexes:
        role = history[index].role
        is_neighbour = index == before + 1
        if role is Role.MIXED and not is_neighbour:
            role = Role.USER  # its calls are folded, so only the person's words are sent

        if role is Role.USER and role_before is Role.USER:
            # Unmarked, an order that was carried out long ago would look like a part of the latest one.
            joins[index] = Join.MERGE if is_neighbour else Join.MERGE_OVER_GAP
        elif role is Role.USER and role_before in (*RESULT_ROLES, Role.SYSTEM) and not is_neighbour:
            joins[index] = Join.ASSISTANT_GAP
        elif role in (Role.ASSISTANT, Role.SYSTEM) and role_before in (None, Role.ASSISTANT) and not is_neighbour:
            joins[index] = Join.USER_GAP
        elif role is Role.SYSTEM and role_before is Role.SYSTEM and not is_neighbour:
            joins[index] = Join.TURN_GAP
        elif role is Role.ASSISTANT and role_before is Role.USER and not is_neighbour and _is_in_a_run(history, before):
            joins[index] = Join.NOTE  # this reply does not answer that message, which may be a skill's orders
        before, role_before = index, role
    return joins


def _is_in_a_run(history: Path, index: int) -> bool:
    return index > 0 and history[index - 1].role in RESULT_ROLES


def gap_tokens(joins: dict[int, Join]) -> int:
    return GAP_TOKENS * sum(len(join.value) for join in joins.values())


def added_messages(joins: dict[int, Join]) -> int:
    """Those that fill the gaps, less one for each merge."""
    return sum(join.added_messages for join in joins.values())


def encode_checkpoint(checkpoint: Checkpoint) -> bytes:
    """One is stored for each request, so it is kept small: deflated JSON, with empty fields left out."""
    fields: Object = {
        "version": checkpoint.version,
        "length": checkpoint.length,
        "original": checkpoint.original_tokens,
    }
    if checkpoint.scale:
        fields["scale"] = checkpoint.scale
    if checkpoint.causes:
        fields["causes"] = checkpoint.causes
    if checkpoint.cut or checkpoint.records or checkpoint.pruned or checkpoint.replays or checkpoint.orphans:
        fields |= {name: value for name, value in _layout_fields(checkpoint).items() if value}
    data = jsonio.dumps(fields)
    compressor = zlib.compressobj(level=-1 if len(data) > _WORTH_DEFLATING else 0, wbits=_WINDOW_BITS, memLevel=2)
    return compressor.compress(data) + compressor.flush()


def _layout_fields(checkpoint: Checkpoint) -> Object:
    summary = checkpoint.summary
    return {
        "cut": checkpoint.cut,
        "start": checkpoint.start,
        "pins": [[index, int(p.reason), int(p.form), p.tokens, *p.parts] for index, p in checkpoint.pins.items()],
        "standing": checkpoint.standing,
        "searched": checkpoint.knows_standing,
        "pruned": _steps(checkpoint.pruned),
        "placeholders": list(checkpoint.pruned.values()),
        "spans": list(map(list, summary.spans)),
        "digest": summary.is_digest,
        "carried": summary.carried,
        "summary_limit": summary.limit,
        "trail_limit": summary.trail_limit,
        "placement": summary.placement != "system" and summary.placement,
        "json": summary.asks_for_json,
        "replays": [
            [index, replay.request, replay.length, replay.tokens, replay.messages, replay.is_rebound, *replay.orphans]
            for index, replay in checkpoint.replays.items()
        ],
        "orphans": _steps(sorted(checkpoint.orphans)),
        "records": {
            kind.kind: [_steps(by_place), [record.pack() for record in by_place.values()]]
            for kind, by_place in checkpoint.records.items()
        },
    }


def decode_checkpoint(data: bytes) -> Checkpoint:
    """This is part of the store's format, so every form that was ever written is read.

    Layout version 1 is an array of ten fields. Later versions are objects that name their version. A kind of record
    that no step writes any more is passed over.
    """
    fields = jsonio.loads(zlib.decompress(data, wbits=_WINDOW_BITS))
    if isinstance(fields, list):
        fields = dict(zip(_VERSION_1_FIELDS, fields, strict=True), version=1)
        if fields["pinned"] is not None:
            fields["pins"] = [[fields["pinned"], Reason.TASK, Form.WORDS, 0]]
    records = fields.get("records") or _fields_as_records(fields)
    return Checkpoint(
        version=fields["version"],
        length=fields["length"],
        original_tokens=fields["original"],
        start=fields.get("start", 0),
        pruned=dict(zip(accumulate(fields.get("pruned", ())), map(tuple, fields.get("placeholders", ())), strict=True)),
        cut=fields.get("cut", 0),
        summary=SummaryLayout(
            spans=tuple(Span(start, end) for start, end in fields.get("spans", ())),
            is_digest=fields.get("digest", False),
            carried=tuple(fields.get("carried", ())),
            limit=fields.get("summary_limit", 0),
            trail_limit=fields.get("trail_limit", 0),
            placement=fields.get("placement", "system"),
            asks_for_json=fields.get("json", False),
        ),
        pins={
            index: Pin(Reason(reason), Form(form), tuple(parts), tokens)
            for index, reason, form, tokens, *parts in fields.get("pins", ())
        },
        standing=tuple(fields.get("standing", ())),
        knows_standing=fields.get("searched", False),
        replays={
            index: Replay(request, length, tokens, messages, is_rebound, tuple(orphans))
            for index, request, length, tokens, messages, is_rebound, *orphans in fields.get("replays", ())
        },
        orphans=frozenset(accumulate(fields.get("orphans", ()))),
        records={
            _KINDS[kind]: dict(zip(accumulate(steps), map(_KINDS[kind].unpack, rows), strict=True))
            for kind, (steps, rows) in records.items()
            if kind in _KINDS
        },
        scale=fields.get("scale"),
        causes=tuple(fields.get("causes", ())),
    )


def _fields_as_records(fields: Object) -> Object:
    """Stores of formats 1 and 2 have a field of its own for each kind, whose rows start with their place."""
    kinds = {
        "bound_thinking": "opening" in fields and [[OPENING, fields["opening"], fields.get("stale", [])]],
        "media": [[index, places] for index, *places in fields.get("media", ())],
        "recall_tool": "tool" in fields and [[TOOLS]],
        "recalled": fields.get("recalled"),
        "shortened": fields.get("shortened"),
    }
    return {kind: [_steps([row[0] for row in rows]), [row[1:] for row in rows]] for kind, rows in kinds.items() if rows}


def _steps(indexes: Iterable[int]) -> list[int]:
    """Each index as its distance from the one before, which deflates well."""
    return [after - before for before, after in pairwise([0, *indexes])] if indexes else []
