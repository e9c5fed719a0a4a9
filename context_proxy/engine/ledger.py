"""What a request cost, against what it would have cost with no proxy."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from context_proxy.history.messages import Message
from context_proxy.planning.checkpoint import Checkpoint
from context_proxy.protocols.adapter import Usage
from context_proxy.providers.prices import CACHE_MINIMUM, Prices

CACHE_SECONDS = 600


class Spend(NamedTuple):
    input: int = 0
    output: int = 0
    cost: float = 0.0


@dataclass(frozen=True, slots=True)
class RequestRecord:
    """One answered request. The order of the fields is the order of the stored columns."""

    id: str
    time: float
    route: str
    protocol: str
    action: str
    compression: bool  # whether this request changed the layout
    node: bytes  # its last message
    length: int
    reply: bytes  # the last message of its reply
    preamble: bytes
    budget: int | None
    original: int
    forwarded: int
    cached: int
    saved: float | None  # None where the model has no known price
    checkpoint: bytes
    summariser_input: int = 0  # spent since the request before, and taken off `saved`
    summariser_output: int = 0


def same_summary(before: Checkpoint, after: Checkpoint) -> bool:
    return all(getattr(before, name) == getattr(after, name) for name in ("cut", "spans", "carried", "summary_limit"))


def unchanged_prefix(
    history: Sequence[Message], before: Checkpoint, after: Checkpoint, forwarded: int, fixed: int
) -> int:
    """How many of the `forwarded` tokens of the previous request open this one too."""
    if not same_summary(before, after):
        return fixed
    if (before.shortened, before.recalled) == (after.shortened, after.recalled):
        return forwarded
    kept = [history[index] for index in before.kept(before.length)]
    differing = (place for place, node in enumerate(kept) if before.tokens_of(node) != after.tokens_of(node))
    return forwarded - sum(map(before.tokens_of, kept[next(differing, len(kept)) :]))


def cache_hit(prefix: int, age: float) -> int:
    return prefix if prefix >= CACHE_MINIMUM and age < CACHE_SECONDS else 0


def saving(prices: Prices, original: int, would_be_cached: int, forwarded: int, cached: int, usage: Usage) -> float:
    """The whole history, cached as far as it was sent before, less what was forwarded. A loss is negative."""
    scale = usage.prompt / forwarded if usage.prompt and forwarded else 1.0
    actual = prices.prompt(forwarded * scale, cached * scale if usage.cached is None else usage.cached)
    return prices.prompt(original * scale, would_be_cached * scale) - actual
