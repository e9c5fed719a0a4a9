"""Summaries by the exact span that they cover, and the order in which they merge.

Each folded span is summarised once, as a leaf. When the summaries in use outgrow their limit, two neighbours are merged
into a parent. Neighbours of equal depth merge first, as the digits of a binary counter carry, so a fact is rewritten
about log2(n) times in n compressions. Rewriting one running summary would do it n times, and lose more each time.

A summary is used on any branch that has the same messages in its span. After an edit, only the summaries that cover the
edited message are written again. That message gets a leaf of its own. If it keeps changing, its leaf is the last to be
merged, so that each change costs one small call.

A *content key* stands for what a span of messages says, whatever comes before it, as a message's ID cannot. It is the
sum of one hash for each message and its index, so a merged summary's key is the sum of its children's, and no message
is read again for it. Keys are stored, which makes them part of the store's format.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b
from itertools import accumulate, pairwise
from operator import attrgetter
from typing import NamedTuple

from context_proxy.history.conversation import Span, Summary
from context_proxy.history.message import Content, Message, Path, Role, root_id, starts_with
from context_proxy.protocols import READERS

MOST_SINGLE_TURNS = 8  # in a longer gap, one call for each turn would keep the client waiting
_MOST_EDITS = 3  # stretches in one gap; more would crowd the other summaries out, and each takes a call
_SETTLED_AFTER = 16  # summaries, which is several compressions: a leaf that has not changed for so long merges as usual
FEWEST_SLOTS = 4  # summaries that fit side by side in the limit
_SMALLEST_SUMMARY = 16
_SUMMARY_BYTES = 800  # memory, besides the text

_KEY_BYTES = 16
_READERS_BY_ROOT = {root_id(protocol): read for protocol, read in READERS.items()}
_MESSAGE_BYTES = 250  # memory


class Pair(NamedTuple):
    """Two neighbours that are to be merged."""

    left: Summary
    right: Summary

    @property
    def span(self) -> Span:
        return Span(self.left.start, self.right.end)

    @property
    def depth(self) -> int:
        return max(self.left.depth, self.right.depth)


class Cover(NamedTuple):
    """The summaries up to a cut, and the work that is left."""

    summaries: list[Summary]
    gaps: list[Span]  # still to be summarised
    pairs: list[Pair]  # still to be merged

    @property
    def complete(self) -> bool:
        return not (self.gaps or self.pairs)


@dataclass(slots=True)
class _Versions:
    """The summaries of one span, on all branches."""

    by_last_message: dict[bytes, Summary] = field(default_factory=dict)
    by_content: dict[bytes, Summary] = field(default_factory=dict)
    latest: int = 0  # how many summaries the tree had when the last of these was added


class SummaryTree:
    """All the summaries of one conversation, on any branch. A method sees only those that hold for its path."""

    def __init__(self, summaries: Iterable[Summary] = ()) -> None:
        self.keys = ContentKeys()
        self._spans: dict[int, dict[int, _Versions]] = {}  # by start, and then by end
        self._count = 0
        self._summary_bytes = 0
        for summary in summaries:
            self.add(summary)

    @property
    def memory_bytes(self) -> int:
        return self._summary_bytes + self.keys.memory_bytes

    def add(self, summary: Summary) -> None:
        """The first summary of a span's messages stays, since a prompt may already hold it."""
        versions = self._spans.setdefault(summary.start, {}).setdefault(summary.end, _Versions())
        if summary.last_message not in versions.by_last_message:
            first = versions.by_content.setdefault(summary.content_key, summary) if summary.content_key else summary
            versions.by_last_message[summary.last_message] = first
            self._count += 1
            versions.latest = self._count
            self._summary_bytes += _SUMMARY_BYTES + len(summary.text)

    def get(self, path: Path, span: Span) -> Summary | None:
        versions = self._spans.get(span.start, {}).get(span.end)
        if versions is None or span.end > len(path):
            return None
        own = versions.by_last_message.get(path[span.end - 1].id)
        if own or not versions.by_content:
            return own
        return versions.by_content.get(self.keys.of(path, span))

    def spans_of_other_branches(self, path: Path) -> list[Span]:
        """The spans for which `get` has to look at what the path's messages say."""
        return [
            Span(start, end)
            for start, by_end in self._spans.items()
            for end, versions in by_end.items()
            if end <= len(path) and versions.by_content and path[end - 1].id not in versions.by_last_message
        ]

    def find_all(self, path: Path, spans: Iterable[Span]) -> list[Summary]:
        """The summaries of those spans that have one."""
        found = (self.get(path, span) for span in spans)
        return [summary for summary in found if summary]

    def cover(self, path: Path, spans: Iterable[Span], folded: Span, limit: int) -> Cover:
        """The summaries of `spans` and of the rest of `folded`, merged toward `limit` tokens as far as they can be."""
        found = self._fill_gaps(path, self.find_all(path, spans), folded)
        missing = gaps(found, folded)
        changing = {leaf.span for leaf in found if self._keeps_changing(leaf)}
        while pairs := _next_merges(found, limit, changing):
            unmerged = [pair for pair in pairs if not self.get(path, pair.span)]
            if unmerged:
                return Cover(found, missing, unmerged)
            children = {child for pair in pairs for child in pair}
            parents = self.find_all(path, [pair.span for pair in pairs])
            found = sorted([summary for summary in found if summary not in children] + parents)
        return Cover(found, missing, [])

    def reachable_cuts(self, path: Path, start: int) -> set[int]:
        """The cuts past `start` that need no new summary of messages, but for those that an edit has changed."""
        ends: set[int] = set()
        frontier = [start]
        while frontier:
            new = {summary.end for summary in self._starting_at(path, frontier.pop())} - ends
            ends |= new
            frontier += new
        return ends | {
            span.end for span in self.spans_of_other_branches(path) if span.start >= start and self.get(path, span)
        }

    def _fill_gaps(self, path: Path, summaries: list[Summary], folded: Span) -> list[Summary]:
        """Add the fewest summaries that fit into the gaps."""
        found = list(summaries)
        for gap in gaps(summaries, folded):
            position = gap.start
            while position < gap.end:
                options = [summary for summary in self._starting_at(path, position) if summary.end <= gap.end]
                if options:
                    found.append(max(options, key=lambda summary: summary.end))
                    position = found[-1].end
                else:
                    position += 1
        return sorted(found)

    def _starting_at(self, path: Path, start: int) -> list[Summary]:
        return self.find_all(path, [Span(start, end) for end in self._spans.get(start, ())])

    def _keeps_changing(self, summary: Summary) -> bool:
        versions = self._spans[summary.start][summary.end]
        return summary.depth == 0 and len(versions.by_content) > 1 and self._count - versions.latest < _SETTLED_AFTER


def gaps(summaries: Sequence[Summary], folded: Span) -> list[Span]:
    """The parts of the folded span that these summaries, which are in order, leave out."""
    found = []
    position = folded.start
    for summary in summaries:
        if position < summary.start:
            found.append(Span(position, summary.start))
        position = summary.end
    if position < folded.end:
        found.append(Span(position, folded.end))
    return found


def split_at_edits(gap: Span, edited: Collection[int]) -> list[Span]:
    """Set the edited messages of a gap apart, so that the rest is not summarised again when they next change."""
    edges = [index for index in range(gap.start + 1, gap.end) if (index in edited) != (index - 1 in edited)]
    if len(edges) > 2 * _MOST_EDITS:
        return [gap]
    return [Span(start, end) for start, end in pairwise([gap.start, *edges, gap.end])]


def leaves(
    path: Path, gap: Span, *, tokens: int, by_turn: bool, size_of: Callable[[Message], int] = attrgetter("tokens")
) -> list[Span]:
    """Split a gap into spans for one summariser call each. A step larger than `tokens` is a span of its own."""
    turn_starts = {index for index in range(gap.start + 1, gap.end) if path[index].role is Role.USER}
    if not by_turn or len(turn_starts) >= MOST_SINGLE_TURNS:
        turn_starts = set()
    edges = [gap.start]
    size = 0
    for index in range(gap.start, gap.end):
        # A result is read with its call, even if the two are then too much for one request.
        first = index - path[index].depends_on
        if first > edges[-1] and (index in turn_starts or size + size_of(path[index]) > tokens):
            edges.append(first)
            size = sum(map(size_of, path[first:index]))
        size += size_of(path[index])
    return [Span(start, end) for start, end in pairwise([*edges, gap.end])]


def next_size(summaries: Sequence[Summary], limit: int) -> int:
    """The tokens to ask of a new summary. As a counter needs more digits, a deeper tree needs more and smaller ones."""
    depth = max((summary.depth for summary in summaries), default=0)
    return max(limit // (FEWEST_SLOTS + depth // 2), _SMALLEST_SUMMARY)


def _next_merges(summaries: Sequence[Summary], limit: int, changing: Collection[Span]) -> list[Pair]:
    """The next round of merges, which can run side by side; none once the summaries fit."""
    excess = sum(summary.tokens + 1 for summary in summaries) - limit
    neighbours = [Pair(left, right) for left, right in pairwise(summaries) if left.end == right.start]
    neighbours = [pair for pair in neighbours if not any(child.span in changing for child in pair)] or neighbours
    first_rank = min(map(_merge_rank, neighbours), default=None)
    chosen: list[Pair] = []
    for pair in neighbours:
        overlaps = bool(chosen) and chosen[-1].right is pair.left
        if excess > 0 and _merge_rank(pair) == first_rank and not overlaps:
            chosen.append(pair)
            both = pair.left.tokens + pair.right.tokens
            excess -= both - min(next_size(summaries, limit), both // 2) + 1
    return chosen


def _merge_rank(pair: Pair) -> tuple[bool, int]:
    """Neighbours of equal depth go first, and the shallowest among them."""
    return pair.left.depth != pair.right.depth, pair.depth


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
