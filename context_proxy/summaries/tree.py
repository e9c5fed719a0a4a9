"""Summaries by the exact span that they cover, and the order in which they merge."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

from context_proxy.history.content import Role
from context_proxy.history.messages import Message, holds
from context_proxy.planning.checkpoint import Span

MOST_SINGLE_TURNS = 8
_FEWEST_SLOTS = 4
_SMALLEST_SUMMARY = 16


class Summary(NamedTuple):
    start: int
    end: int
    node: bytes  # the ID of its last message, which fixes every message before it: no summary outlives an edit
    depth: int  # how many times its oldest fact has been rewritten
    tokens: int
    text: str

    @property
    def span(self) -> Span:
        return Span(self.start, self.end)


class Cover(NamedTuple):
    summaries: list[Summary]
    gaps: list[Span]  # still to be summarised
    pairs: list[tuple[Summary, Summary]]  # still to be merged

    @property
    def complete(self) -> bool:
        return not (self.gaps or self.pairs)


class SummaryTree:
    """All the summaries of one conversation, on any branch."""

    def __init__(self) -> None:
        self._by_start: dict[int, tuple[Summary, ...]] = {}
        self.size = 0

    def add(self, summary: Summary) -> None:
        known = self._by_start.get(summary.start, ())
        if all(other.node != summary.node for other in known):
            self._by_start[summary.start] = (*known, summary)
            self.size += len(summary.text) + 300

    def get(self, path: Sequence[Message], span: Span) -> Summary | None:
        return next((summary for summary in self._starting(path, span.start) if summary.end == span.end), None)

    def cover(self, path: Sequence[Message], spans: Iterable[Span], cut: int) -> list[Summary]:
        """The summaries of these spans, and the fewest others that fill the gaps up to the cut."""
        found = [summary for span in spans if (summary := self.get(path, span))]
        for position, end in gaps(found, cut):
            while position < end:
                options = [summary for summary in self._starting(path, position) if summary.end <= end]
                if options:
                    found.append(max(options, key=lambda summary: summary.end))
                position = found[-1].end if options else position + 1
        return sorted(found)

    def settle(self, path: Sequence[Message], spans: Iterable[Span], cut: int, limit: int) -> Cover:
        """The cover up to the cut, merged toward `limit` tokens as far as the summaries at hand allow."""
        found = self.cover(path, spans, cut)
        missing = gaps(found, cut)
        while pairs := merges(found, limit):
            parents = {pair: self.get(path, Span(pair[0].start, pair[1].end)) for pair in pairs}
            if unmerged := [pair for pair, parent in parents.items() if not parent]:
                return Cover(found, missing, unmerged)
            children = {summary.start for pair in pairs for summary in pair}
            found = sorted([*(s for s in found if s.start not in children), *filter(None, parents.values())])
        return Cover(found, missing, [])

    def reachable(self, path: Sequence[Message], start: int) -> set[int]:
        """The cuts past `start` that need no new summary of messages."""
        ends: set[int] = set()
        frontier = [start]
        while frontier:
            new = {summary.end for summary in self._starting(path, frontier.pop())} - ends
            ends |= new
            frontier += new
        return ends

    def _starting(self, path: Sequence[Message], start: int) -> list[Summary]:
        return [summary for summary in self._by_start.get(start, ()) if holds(path, summary.end, summary.node)]


def gaps(summaries: Sequence[Summary], cut: int) -> list[Span]:
    edges = [0, *(edge for summary in summaries for edge in summary.span), cut]
    return [Span(start, end) for start, end in zip(edges[::2], edges[1::2], strict=True) if start < end]


def leaves(path: Sequence[Message], gap: Span, tokens: int, by_turn: bool) -> list[Span]:
    """Split a gap into spans for one summariser call each. A message larger than `tokens` is a span of its own."""
    openers = [index for index in range(gap.start + 1, gap.end) if path[index].role is Role.USER]
    forced = set(openers) if by_turn and len(openers) < MOST_SINGLE_TURNS else set()
    edges, size = [gap.start], 0
    for index in range(*gap):
        if index > edges[-1] and (index in forced or size + path[index].tokens > tokens):
            edges.append(index)
            size = 0
        size += path[index].tokens
    return [Span(*pair) for pair in pairwise([*edges, gap.end])]


def next_size(summaries: Sequence[Summary], limit: int) -> int:
    """The tokens to ask of a new summary. As a counter needs more digits, a deeper tree needs more and smaller ones."""
    depth = max((summary.depth for summary in summaries), default=0)
    return max(limit // (_FEWEST_SLOTS + depth // 2), _SMALLEST_SUMMARY)


def merges(summaries: Sequence[Summary], limit: int) -> list[tuple[Summary, Summary]]:
    """The next round of merges, which can run side by side; none once the summaries fit.

    Neighbours of equal depth go first, as in a binary counter, and the shallowest and oldest among them.
    """
    excess = sum(summary.tokens + 1 for summary in summaries) - limit
    pairs = [(left, right) for left, right in pairwise(summaries) if left.end == right.start]
    first = min(map(_merge_order, pairs), default=None)
    chosen: list[tuple[Summary, Summary]] = []
    for left, right in pairs:
        if excess > 0 and _merge_order((left, right)) == first and not (chosen and chosen[-1][1] is left):
            chosen.append((left, right))
            both = left.tokens + right.tokens
            excess -= both - min(next_size(summaries, limit), both // 2) + 1
    return chosen


def _merge_order(pair: tuple[Summary, Summary]) -> tuple[bool, int]:
    return pair[0].depth != pair[1].depth, max(pair[0].depth, pair[1].depth)
