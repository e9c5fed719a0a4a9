"""How one request's history was laid out for the model.

    | superseded | folded, but for the pins | kept, and perhaps shortened |
    0            start                      cut                          length

A checkpoint says all that by index, and holds no message's text. Each request stores its own. The next request starts
from it, so the forwarded prefix stays the same and the provider's cache stays warm. The inspector builds the prompt
again from it.
"""

from collections.abc import Container, Mapping
from enum import IntEnum
from typing import NamedTuple

from msgspec import Struct, field

from context_proxy.history.addresses import QuotedUpTo
from context_proxy.history.message import Message, Path, total_tokens
from context_proxy.history.records import Span
from context_proxy.immutable import replace
from context_proxy.planning.joins import Join, added_messages, find_joins, gap_tokens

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
    placement: str = "system"  # of the summary: see protocols/placement.py. Version 1 did not store it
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
