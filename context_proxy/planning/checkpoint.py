"""How one request's history was laid out for the model.

    | superseded | folded, but for the pins | kept, and perhaps shortened |
    0            start                      cut                          length

A checkpoint says all that by index, and holds no message's text. Each request stores its own. The next request starts
from it, so the forwarded prefix stays the same and the provider's cache stays warm. The inspector builds the prompt
again from it.
"""

import zlib
from collections.abc import Container, Iterable, Mapping, Sequence
from enum import Enum, IntEnum
from itertools import accumulate, groupby, pairwise
from operator import attrgetter
from typing import NamedTuple

from msgspec import Struct, field

from context_proxy.history.conversation import QuotedUpTo, Span
from context_proxy.history.message import RESULT_ROLES, Message, Path, Role, total_tokens
from context_proxy.immutable import replace
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object

# What goes between two forwarded messages that were not neighbours in the history.
#
# Providers and chat templates refuse a prompt that does not start with a user message, that has one role twice in a
# row, or that has a user message straight after a tool's result. Pinned messages would break those rules wherever they
# meet. Anthropic also wants a system message to stand between a user's message and the reply.

GAP_TEXT = "[Messages that stood here are left out.]"
GAP_TOKENS = 14  # of a message with that text


class Join(Enum):
    """The roles of the fixed messages that go between the two."""

    MERGE = ()  # none: the two user messages become one
    USER_GAP = ("user",)
    ASSISTANT_GAP = ("assistant",)
    TURN_GAP = ("assistant", "user")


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
            joins[index] = Join.MERGE
        elif role is Role.USER and role_before in (*RESULT_ROLES, Role.SYSTEM) and not is_neighbour:
            joins[index] = Join.ASSISTANT_GAP
        elif role in (Role.ASSISTANT, Role.SYSTEM) and role_before in (None, Role.ASSISTANT) and not is_neighbour:
            joins[index] = Join.USER_GAP
        elif role is Role.SYSTEM and role_before is Role.SYSTEM and not is_neighbour:
            joins[index] = Join.TURN_GAP
        before, role_before = index, role
    return joins


def gap_tokens(joins: dict[int, Join]) -> int:
    return GAP_TOKENS * sum(len(join.value) for join in joins.values())


def added_messages(joins: dict[int, Join]) -> int:
    """Those that fill the gaps, less one for each merge."""
    return sum(-1 if join is Join.MERGE else len(join.value) for join in joins.values())


# The wording that a checkpoint is rendered in. Old ones keep theirs, so that the inspector shows what was really sent.
# 1: recalled passages are `USER: ...` lines inside an <earlier> tag, and one message at most is pinned.
# 2: each recalled passage stands under a fence line, and so does each date.
# 3: a digest stands for folded messages that have no summary, and a summary that is too long loses its middle.
#    Whatever is cut short says "left out".
LAYOUT_VERSION = 3

CARRIED_OVERHEAD = 12  # the tokens of the line that introduces a carried system message


class Shortened(NamedTuple):
    keep: int  # characters kept of each long text
    tokens: int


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


class Recalled(NamedTuple):
    passages: tuple[Passage, ...]
    tokens: int  # those of `remembered` included
    clues: tuple[Clue, ...] = ()
    dates: tuple[DateLine, ...] = ()
    today: int = 0  # the question's day, counted from 1970-01-01, if there are dates
    remembered: "Remembered | None" = None


class Remembered(NamedTuple):
    """Passages of the user's other conversations. Their text is read from there for every prompt."""

    quoted: Recalled  # with addresses in the place of indexes
    sources: tuple[QuotedUpTo, ...]


class Replay(NamedTuple):
    """A reply in which the model used the recall tool. The whole exchange is forwarded in the place of its messages."""

    request: str  # the ID of the request that holds the exchange
    length: int  # the reply's messages
    tokens: int  # of the exchange
    messages: int  # of the exchange
    is_rebound: bool = False  # the prompt changed between its rounds, so thinking that was bound to it is stale
    orphans: tuple[int, ...] = ()  # reasoning items of the reply that led only to a look-up


class Checkpoint(Struct, frozen=True):
    length: int = 0  # messages in the history that it was made for
    original_tokens: int = 0  # of those from `start` on
    start: int = 0  # messages before this index were replaced by the client's own summary
    cut: int = 0  # messages before this index are folded
    pins: Mapping[int, Pin] = field(default_factory=dict)  # folded messages that are forwarded all the same, in order
    standing: tuple[int, ...] = ()  # folded messages with rules or state in force, whether or not they found room
    knows_standing: bool = False  # otherwise the folded messages have not been searched for those
    shortened: Mapping[int, Shortened] = field(default_factory=dict)
    media_left_out: Mapping[int, tuple[int, ...]] = field(default_factory=dict)  # places among a message's media
    # Kept messages in which the client itself has replaced results. For each result: its placeholder, or nothing.
    pruned: Mapping[int, tuple[str, ...]] = field(default_factory=dict)
    carried: tuple[int, ...] = ()  # folded system messages, repeated inside the summary message
    spans: tuple[Span, ...] = ()  # the summaries in use; a digest stands in for any gap before the cut
    is_digest: bool = False  # the route has no summariser, so no summary is missing
    summary_limit: int = 0  # tokens
    trail_limit: int = 0  # the part of that which may go to the list of files
    placement: str = "system"  # of the summary: see protocols/base.py. Version 1 did not store it
    recalled: Mapping[int, Recalled] = field(default_factory=dict)  # by the user message that they are put in front of
    offers_tool: bool = False  # the recall tool is among the tools, and stubs name it
    replays: Mapping[int, Replay] = field(default_factory=dict)  # by the reply's first message
    orphans: frozenset[int] = frozenset()  # of replays that have ended. Without their calls, providers refuse them
    asks_for_json: bool = False  # the summary message must hold that word
    # These two are kept only for a model that binds thinking to the prompt before it.
    stale_thinking: tuple[Span, ...] = ()  # messages that are forwarded without their thinking
    opening: str = ""  # a digest of the tools, the system prompt and the summary
    scale: float | None = None  # the provider's count over ours, once it is known
    version: int = LAYOUT_VERSION

    @property
    def folded(self) -> Span:
        return Span(self.start, self.cut)

    @property
    def has_folded(self) -> bool:
        return self.cut > self.start

    @property
    def is_compressed(self) -> bool:
        return self.has_folded or bool(self.shortened or self.media_left_out)

    @property
    def changes_prompt(self) -> bool:
        """After a client's own compaction, passages may be recalled into a prompt that is not compressed."""
        return self.is_compressed or bool(self.recalled)

    @property
    def can_recall(self) -> bool:
        return bool(self.cut or self.shortened)

    @property
    def summarised(self) -> int:
        """How many of the folded messages have a summary."""
        return sum(span.end - span.start for span in self.spans)

    @property
    def is_degraded(self) -> bool:
        return not self.is_digest and self.summarised < self.cut - self.start

    @property
    def hidden_end(self) -> int:
        """No message from this index on is hidden."""
        return max(self.cut, max((*self.shortened, *self.pruned), default=-1) + 1)

    def folds_as(self, other: "Checkpoint") -> bool:
        """Whether both fold, pin and shorten the same messages, and use the same summaries."""
        names = ("cut", "pins", "shortened", "media_left_out", "spans")
        return all(getattr(self, name) == getattr(other, name) for name in names)

    def first_change(self, before: "Checkpoint") -> int | None:
        """The first message that is forwarded otherwise than it was, or else the first new one.

        None if the change lies before any message: in the tools, or in the summary.
        """
        opening = ("offers_tool", "cut", "spans", "carried", "summary_limit", "asks_for_json")
        if any(getattr(self, name) != getattr(before, name) for name in opening):
            return None
        changed = {before.length, *(before.pruned.keys() ^ self.pruned.keys())}
        for name in ("pins", "shortened", "media_left_out", "recalled", "replays"):
            changed.update(index for index, _ in getattr(before, name).items() ^ getattr(self, name).items())
        return min(changed)

    def is_hidden(self, index: int) -> bool:
        """Whether the model lacks this message's full text."""
        if index in self.shortened or index in self.pruned:
            return True
        if index in self.pins:
            return self.pins[index].form in (Form.STUBS, Form.TEXTS, Form.SEALED)
        return index < self.cut and index not in self.carried

    def has_stale_thinking(self, index: int) -> bool:
        if index in self.replays and self.replays[index].is_rebound:
            return True
        return any(span.start <= index < span.end for span in self.stale_thinking)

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
        if not self.has_folded or self.version == 1:
            return {}
        return find_joins(history, self.kept(min(self.cut + 1, len(history))), self.start)

    def message_count(self, history: Path) -> int:
        """How many messages stand for the history, the summary aside."""
        replayed = sum(replay.messages - replay.length for replay in self.replays.values())
        return len(self.pins) + len(history) - self.cut + added_messages(self.joins(history)) + replayed

    def tokens_of(self, message: Message) -> int:
        """What a kept message costs as it is forwarded."""
        index, tokens = message.index, message.tokens
        if index in self.pins:
            tokens = self.pins[index].tokens or tokens
        if index in self.shortened:
            tokens = min(self.shortened[index].tokens, message.tokens)  # the client may have pruned it since
        if index in self.recalled:
            tokens += self.recalled[index].tokens
        return tokens

    def kept_tokens(self, history: Path) -> int:
        """The sum of `tokens_of` over the kept messages, with joins and replays. Most messages need no Python call."""
        total = total_tokens(history[self.cut :]) + gap_tokens(self.joins(history))
        for index in {*self.pins, *self.shortened, *self.recalled}:
            total += self.tokens_of(history[index])
            if index >= self.cut:
                total -= history[index].tokens
        for index, replay in self.replays.items():
            total += replay.tokens - total_tokens(history[index : index + replay.length])
        return total

    def occupied_tokens(self, history: Path) -> int:
        """The most tokens that it can take, however long its summary turns out."""
        return self.kept_tokens(history) + self.summary_limit + carried_tokens(history, self.carried)


def carried_tokens(history: Path, carried: tuple[int, ...]) -> int:
    return sum(history[index].tokens + CARRIED_OVERHEAD for index in carried)


# The stored form of a checkpoint. It is part of the store's format, so every form that was ever written is read.
#
# One is written for each request, so it is kept small: deflated JSON, with empty fields left out. Layout version 1 is
# an array of ten fields. Later versions are objects that name their version.

_WINDOW_BITS = -10  # a raw stream with a small window: zlib's default would allocate 256 kB for a hundred bytes
_VERSION_1_FIELDS = (
    *("length", "original", "cut", "pinned", "shortened"),
    *("carried", "spans", "summary_limit", "recalled", "scale"),
)


def encode_checkpoint(checkpoint: Checkpoint) -> bytes:
    fields = {
        "version": checkpoint.version,
        "length": checkpoint.length,
        "original": checkpoint.original_tokens,
        "cut": checkpoint.cut or None,
        "start": checkpoint.start or None,
        "pins": [[index, int(p.reason), int(p.form), p.tokens, *p.parts] for index, p in checkpoint.pins.items()],
        "standing": list(checkpoint.standing),
        "searched": checkpoint.knows_standing or None,
        "pruned": _steps(list(checkpoint.pruned)),
        "placeholders": list(checkpoint.pruned.values()),
        "placement": None if checkpoint.placement == "system" else checkpoint.placement,
        "trail_limit": checkpoint.trail_limit or None,
        "json": checkpoint.asks_for_json or None,
        "shortened": [[index, short.keep, short.tokens] for index, short in checkpoint.shortened.items()],
        "media": [[index, *places] for index, places in checkpoint.media_left_out.items()],
        "carried": list(checkpoint.carried),
        "spans": [list(span) for span in checkpoint.spans],
        "digest": checkpoint.is_digest or None,
        "summary_limit": checkpoint.summary_limit or None,
        "recalled": [[index, *_pack_recalled(found)] for index, found in checkpoint.recalled.items()],
        "tool": checkpoint.offers_tool or None,
        "replays": [
            [index, replay.request, replay.length, replay.tokens, replay.messages, replay.is_rebound, *replay.orphans]
            for index, replay in checkpoint.replays.items()
        ],
        "orphans": _steps(sorted(checkpoint.orphans)),
        "stale": [list(span) for span in checkpoint.stale_thinking],
        "opening": checkpoint.opening or None,
        "scale": checkpoint.scale,
    }
    present = {name: value for name, value in fields.items() if value not in (None, [])}
    compressor = zlib.compressobj(wbits=_WINDOW_BITS, memLevel=2)
    return compressor.compress(jsonio.dumps(present)) + compressor.flush()


def decode_checkpoint(data: bytes) -> Checkpoint:
    fields = jsonio.loads(zlib.decompress(data, wbits=_WINDOW_BITS))
    if isinstance(fields, list):
        fields = dict(zip(_VERSION_1_FIELDS, fields, strict=True), version=1)
        if fields["pinned"] is not None:
            fields["pins"] = [[fields["pinned"], Reason.TASK, Form.WORDS, 0]]
    return Checkpoint(
        version=fields["version"],
        length=fields["length"],
        original_tokens=fields["original"],
        cut=fields.get("cut", 0),
        start=fields.get("start", 0),
        pins={
            index: Pin(Reason(reason), Form(form), tuple(parts), tokens)
            for index, reason, form, tokens, *parts in fields.get("pins", ())
        },
        standing=tuple(fields.get("standing", ())),
        knows_standing=fields.get("searched", False),
        pruned=dict(zip(accumulate(fields.get("pruned", ())), map(tuple, fields.get("placeholders", ())), strict=True)),
        placement=fields.get("placement", "system"),
        trail_limit=fields.get("trail_limit", 0),
        asks_for_json=fields.get("json", False),
        shortened={index: Shortened(keep, tokens) for index, keep, tokens in fields.get("shortened", ())},
        media_left_out={index: tuple(places) for index, *places in fields.get("media", ())},
        carried=tuple(fields.get("carried", ())),
        spans=tuple(Span(start, end) for start, end in fields.get("spans", ())),
        is_digest=fields.get("digest", False),
        summary_limit=fields.get("summary_limit", 0),
        recalled={index: _unpack_recalled(*packed) for index, *packed in fields.get("recalled", ())},
        offers_tool=fields.get("tool", False),
        replays={
            index: Replay(request, length, tokens, messages, is_rebound, tuple(orphans))
            for index, request, length, tokens, messages, is_rebound, *orphans in fields.get("replays", ())
        },
        orphans=frozenset(accumulate(fields.get("orphans", ()))),
        stale_thinking=tuple(Span(start, end) for start, end in fields.get("stale", ())),
        opening=fields.get("opening", ""),
        scale=fields.get("scale"),
    )


def _steps(indexes: Sequence[int]) -> list[int]:
    """Each index as its distance from the one before, which deflates well."""
    return [after - before for before, after in pairwise([0, *indexes])]


def _pack_recalled(recalled: Recalled) -> list[object]:
    """Dates, clues and passages of other conversations are in a last field, which most have no need of."""
    extras: Object = {}
    if recalled.dates:
        steps = _steps([line.message for line in recalled.dates])
        extras["dates"] = [recalled.today, steps, [line.days_ago for line in recalled.dates]]
    for source, group in groupby(recalled.clues, attrgetter("source")):
        clues = list(group)
        packed = [source, _steps([clue.message for clue in clues]), [clue.key for clue in clues]]
        extras.setdefault("clues", []).append(packed)
    if recalled.remembered:
        quoted, sources = recalled.remembered
        extras["remembered"] = [_pack_recalled(quoted), [[source.address, source.id.hex()] for source in sources]]
    return [recalled.tokens, *_pack(recalled.passages), *([extras] if extras else [])]


def _unpack_recalled(tokens: int, steps: list[int], offsets: list[list[int]], extras: Object | None = None) -> Recalled:
    extras = extras or {}
    today, date_steps, days_ago = extras.get("dates", (0, (), ()))
    clues = tuple(
        Clue(message, source, key)
        for source, clue_steps, keys in extras.get("clues", ())
        for message, key in zip(accumulate(clue_steps), keys, strict=True)
    )
    dates = tuple(map(DateLine, accumulate(date_steps), days_ago))
    remembered = None
    if "remembered" in extras:
        quoted, sources = extras["remembered"]
        ends = tuple(QuotedUpTo(address, bytes.fromhex(message_id)) for address, message_id in sources)
        remembered = Remembered(_unpack_recalled(*quoted), ends)
    return Recalled(_unpack(steps, offsets), tokens, clues, dates, today, remembered)


def _pack(passages: Sequence[Passage]) -> tuple[list[int], list[list[int]]]:
    """The messages' indexes, and offsets only for the passages that have any."""
    steps = _steps([passage.message for passage in passages])
    offsets = [[place, passage.start, passage.end] for place, passage in enumerate(passages) if not passage.is_whole]
    return steps, offsets


def _unpack(steps: list[int], offsets: list[list[int]]) -> tuple[Passage, ...]:
    passages = list(map(Passage, accumulate(steps)))
    for place, start, end in offsets:
        passages[place] = Passage(passages[place].message, start, end)
    return tuple(passages)
