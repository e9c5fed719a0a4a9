"""What a conversation keeps in memory while the store takes no writes, or its requests may not be stored.

It holds no messages: the client resends those, and the first commit that succeeds stores them all. It holds what would
otherwise be paid for again at each turn, which is the summaries and the checkpoints. Both are found by message IDs, so
they serve only a request that itself holds every message that they were made from.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakSet

from context_proxy.history.records import RequestRecord, Spend, Summary

_ENTRY_BYTES = 700  # memory, besides the text


class UnstoredSummary(NamedTuple):
    summary: Summary | None  # None for calls that gave none, and are still to be charged
    spend: Spend
    route: str


@dataclass(slots=True)
class Unstored:
    requests: tuple[RequestRecord, ...] = ()
    anchors: tuple[WeakSet[Any], ...] = ()  # for each anchor of the latest turns, the conversations that have it
    user: str | None = None  # of the latest turn
    summaries: list[UnstoredSummary] = field(default_factory=list)

    @property
    def memory_bytes(self) -> int:
        """A summary's text is counted by the scheduler, which holds it too."""
        texts = sum(len(request.checkpoint) + len(request.exchange) for request in self.requests)
        return texts + _ENTRY_BYTES * (len(self.requests) + len(self.summaries) + len(self.anchors))
