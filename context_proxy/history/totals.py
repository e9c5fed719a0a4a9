"""What every turn asks of its whole path, kept in arrays so that only new messages have to be looked at.

Thousands of messages lie all over memory, and each walk over them costs a twentieth of a turn.
"""

from array import array
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate, compress, count
from operator import ne

from msgspec import Struct, field

from context_proxy.history.content import Role
from context_proxy.history.message import Path, total_tokens
from context_proxy.history.pruning import PrunedMessage

_CHANGING_END = 64  # messages; a client that changes anything mostly does so among its last few


class PathTotals(Struct, frozen=True, eq=False):
    path: Path = ()
    fingerprints: "array[int]" = field(default_factory=lambda: array("q"))
    tokens_before: "array[int]" = field(default_factory=lambda: array("q", [0]))  # each message, and the end
    pruned: tuple[int, ...] = ()  # the indexes of results that the client has replaced with a placeholder
    metered: tuple[int, ...] = ()  # of messages whose count depends on the model: system ones, and those with media

    def of(self, path: Path) -> "PathTotals":
        """Those of another path. As far as it has the same messages, these are used."""
        if path is self.path:
            return self
        same = _common_length(path, self.path)
        new = path[same:]
        tokens = accumulate((message.tokens for message in new), initial=self.tokens_before[same])
        pruned = (one.index for one in new if isinstance(one, PrunedMessage))
        metered = (one.index for one in new if one.estimated_tokens or one.role is Role.SYSTEM)
        return PathTotals(
            path=path,
            fingerprints=self.fingerprints[:same] + array("q", [message.fingerprint for message in new]),
            tokens_before=self.tokens_before[:same] + array("q", tokens),
            pruned=(*self.pruned[: bisect_left(self.pruned, same)], *pruned),
            metered=(*self.metered[: bisect_left(self.metered, same)], *metered),
        )

    def tokens_in(self, path: Path, start: int) -> int:
        """From `start` to the end. A path that has been counted again, or made longer, is added up."""
        if path is not self.path:
            return total_tokens(path[start:])
        return self.tokens_before[-1] - self.tokens_before[min(start, len(path))]

    def identical_to(self, fingerprints: "array[int]", start: int) -> int:
        """How many of these fingerprints are those of the messages from `start` on."""
        return _common_length(fingerprints, self.fingerprints[start:])


def _common_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Of their starts. Comparing slices is several times quicker than a loop, so all but the end is tried that way."""
    length = min(len(first), len(second))
    settled = max(length - _CHANGING_END, 0)
    if first[:settled] != second[:settled]:
        settled = 0
    return next(compress(count(settled), map(ne, first[settled:length], second[settled:length])), length)
