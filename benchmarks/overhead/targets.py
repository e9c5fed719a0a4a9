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
THROUGHPUT = "time for each request at 64 connections and 4,000 messages"
_STREAMS = ("2, streamed", "600, streamed", "4,000, streamed", "2, paced stream")


class Target(NamedTuple):
    figure: str  # the name of a workload, for its CPU time; or MEMORY, or THROUGHPUT
    rival: str
    most: Fraction
    required: bool = True  # otherwise an aim
    rivals_figure: str = ""  # if it is another


def _must_and_aim(figure: str, rival: str, most: Fraction, aim: Fraction, rivals_figure: str = "") -> list[Target]:
    return [Target(figure, rival, most, True, rivals_figure), Target(figure, rival, aim, False, rivals_figure)]


TARGETS = (
    Target("2", "litellm", Fraction(1, 8)),
    Target("600", "litellm", Fraction(1, 7)),
    Target("4,000", "litellm", Fraction(1, 8)),
    *_must_and_aim("600", "sdk", Fraction(1, 4), Fraction(1, 6)),
    *_must_and_aim("600, reply not resent", "sdk", Fraction(1, 4), Fraction(1, 6)),
    *_must_and_aim("4,000", "floor", Fraction(1), Fraction(1, 2)),
    *_must_and_aim("6,000", "proxy", Fraction(14, 10), Fraction(11, 10), "600"),
    *_must_and_aim("60, 10 of them with an image", "proxy", Fraction(4), Fraction(2), "60, 1 of them with an image"),
    Target(THROUGHPUT, "floor", Fraction(2)),
    *(Target(name, "litellm", Fraction(1, 10)) for name in _STREAMS),
    *_must_and_aim(MEMORY, "litellm", Fraction(1, 2), Fraction(1, 3)),
    *(Target(name, "floor", Fraction(2), required=False) for name in ("2", "600", *_STREAMS)),
)


def ratios(results: Mapping[str, Result]) -> Iterator[tuple[Target, float | None]]:
    """None where this run lacks one side."""
    for target in TARGETS:
        ours = _value(results.get("proxy"), target.figure)
        theirs = _value(results.get(target.rival), target.rivals_figure or target.figure)
        yield target, ours / theirs if ours and theirs else None


def _value(result: Result | None, figure: str) -> float | None:
    if result is None:
        return None
    if figure == MEMORY:
        return result.loaded_mb
    if figure == THROUGHPUT:
        return 1 / result.rates["4,000"].per_second if "4,000" in result.rates else None
    return result.costs[figure].cpu_ms if figure in result.costs else None
