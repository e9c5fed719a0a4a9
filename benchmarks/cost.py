"""The input bill of an agent's run against its whole history with a warm cache, and what the agent is left with."""

import argparse
import json
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks import contenders, results
from benchmarks.contenders import Send
from benchmarks.needs import Needs, Tally
from testbed.prompts import Line, Object, count, lines_of
from testbed.provider import Provider, Raw, Seen
from testbed.replies import Say

CACHE_READ, CACHE_WRITE, SUMMARISER_INPUT, SUMMARISER_OUTPUT = 0.1, 1.25, 1.0, 5.0


class Bill(NamedTuple):
    cost: float
    unchanged: float  # the share of forwarded tokens in a prefix that the request before also had


class Meter:
    """A prompt cache that matches whole messages against the request before, and never expires."""

    def __init__(self) -> None:
        self._before: list[Line] = []
        self._cost, self._cached, self._forwarded = 0.0, 0, 0

    def prompt(self, lines: list[Line]) -> None:
        pairs = enumerate(zip(self._before, lines, strict=False))
        shared = next((index for index, (old, new) in pairs if old != new), len(self._before))
        cached, tokens = sum(line.tokens for line in lines[:shared]), sum(line.tokens for line in lines)
        self._cost += cached * CACHE_READ + (tokens - cached) * CACHE_WRITE
        self._before, self._cached, self._forwarded = lines, self._cached + cached, self._forwarded + tokens

    def summarise(self, seen: Seen) -> Say:
        say = contenders.filler(seen)
        self._cost += seen.tokens * SUMMARISER_INPUT + count(say.text) * SUMMARISER_OUTPUT
        return say

    @property
    def bill(self) -> Bill:
        return Bill(self._cost, self._cached / self._forwarded)


def measure(messages: list[Object], provider: Provider, send: Send | None) -> tuple[Bill, Needs]:
    meter, needs = Meter(), Needs()
    provider.summarise = meter.summarise
    for index, message in enumerate(messages):
        if message["role"] != "assistant" or not index:
            continue
        if send is None:
            meter.prompt(lines_of("chat", {"messages": messages[:index]}))
            continue
        provider.answer = partial(_recorded, reply=message)
        send("run", messages[:index])
        meter.prompt(provider.last.lines)
        needs.check(messages[:index], provider.last.body["messages"], reply=message)
        provider.seen.clear()
    return meter.bill, needs


def _recorded(seen: Seen, reply: Object) -> Raw:
    choice = {"index": 0, "message": reply, "finish_reason": "stop"}
    return Raw(200, {"choices": [choice], "usage": {"prompt_tokens": seen.tokens, "completion_tokens": 1}})


def _panel(title: str, tallies: dict[str, Tally]) -> results.Figures:
    figures = results.Figures(title)
    for name, tally in tallies.items():
        if tally.total:  # a run may have no edits
            figures.add(name, tally.met / tally.total, str(tally))
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help='{"messages": [...]}')
    parser.add_argument("--max-tokens", type=int, default=32_000)
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--json", type=Path, help="save the figures, for benchmarks.chart")
    options = parser.parse_args()
    messages, limit = json.loads(options.file.read_text())["messages"], options.max_tokens
    figures = results.Figures(f"Input bill (lower is better), {options.file.name}, limit {limit:,}")
    needs_of: dict[str, Needs] = {}
    with Provider() as provider:
        provider.checks_pairs = False  # a real run has calls that were never answered
        full, _ = measure(messages, provider, None)

        def report(name: str, send: Send) -> None:
            bill, needs_of[name] = measure(messages, provider, send)
            figures.add(name, bill.cost / full.cost, f"unchanged prefix {bill.unchanged:.1%}")

        with contenders.proxy(provider, {"context_window": 1_000_000, "compression": {"max_tokens": limit}}) as send:
            report("context-proxy", send)
        if not options.no_peers:
            for name, send in contenders.peers(provider, limit, limit // 2).items():
                report(name, send)
    tasks = _panel("Requests that hold their task", {name: needs.tasks for name, needs in needs_of.items()})
    edits = _panel("Edits that see their old text", {name: needs.edits for name, needs in needs_of.items()})
    figures.save(options.json, *(panel for panel in (tasks, edits) if panel.shares))


if __name__ == "__main__":
    main()
