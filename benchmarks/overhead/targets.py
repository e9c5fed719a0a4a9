"""The project's speed targets. Each is a ratio to a rival in the same run, so that it holds on any machine."""

from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import NamedTuple

from benchmarks.overhead.measuring import Result

LABELS = {
    "direct": "No proxy",
    "floor": "The floor",
    "proxy": "context-proxy",
    "postgres": "context-proxy on PostgreSQL",
    "sdk": "LiteLLM SDK relay",
    "litellm": "LiteLLM proxy",
}
MEMORY = "memory"
_STREAMS = ("2, streamed", "600, streamed", "4,000, streamed", "2, paced stream")


class Target(NamedTuple):
    figure: str  # the name of a workload, for its CPU time, or MEMORY
    rival: str
    most: Fraction
    required: bool = True  # otherwise an aim


TARGETS = (
    Target("600", "litellm", Fraction(1, 6)),
    Target("600", "sdk", Fraction(1, 4)),
    *(Target(name, "litellm", Fraction(1, 8)) for name in ("2", "4,000")),
    *(Target(name, "litellm", Fraction(1, 10)) for name in _STREAMS),
    Target(MEMORY, "litellm", Fraction(1, 2)),
    *(Target(name, "floor", Fraction(2), required=False) for name in ("2", "600", "4,000", *_STREAMS)),
    Target(MEMORY, "litellm", Fraction(1, 3), required=False),
)


def ratios(results: Mapping[str, Result]) -> Iterator[tuple[Target, float | None]]:
    """None where this run lacks one side."""
    for target in TARGETS:
        ours, theirs = (_value(results.get(name), target.figure) for name in ("proxy", target.rival))
        yield target, ours / theirs if ours and theirs else None


def _value(result: Result | None, figure: str) -> float | None:
    if result and figure == MEMORY:
        return result.loaded_mb
    return result.costs[figure].cpu_ms if result and figure in result.costs else None
