"""The input bill of an agent's run against its whole history with a warm cache, and what the agent is left with.

The model is a script that gives the recorded replies. Where it is offered the recall tool, it first looks up the text
of any edit that its prompt lacks. That shows what the way back costs, and not that a real model would take it.
"""

import argparse
import json
from pathlib import Path
from typing import NamedTuple

from benchmarks import contenders, results
from benchmarks.contenders import Send
from benchmarks.needs import RECALL_TOOL, Needs, Tally, missing_texts
from testbed.prompts import Line, Object, count, lines_of
from testbed.provider import Provider, Raw
from testbed.replies import Say
from testbed.seen import Seen

CACHE_READ, CACHE_WRITE, SUMMARISER_INPUT, OUTPUT = 0.1, 1.25, 1.0, 5.0


class Bill(NamedTuple):
    cost: float
    unchanged: float  # the share of forwarded tokens in a prefix that the request before also had
    lookups: int


class Meter:
    """A prompt cache that matches whole messages against the request before, and never expires."""

    def __init__(self) -> None:
        self._before: list[Line] = []
        self._cost, self._cached, self._forwarded = 0.0, 0, 0
        self._lookups = 0

    def request(self, seen: Seen) -> None:
        """Tool definitions stand first in a prompt, so a change to them empties the cache."""
        tools = seen.body.get("tools")
        definitions = [Line("system", json.dumps(tools, separators=(",", ":")))] if tools else []
        self.prompt(definitions + seen.lines)

    def look_up(self, say: Say) -> None:
        """The recorded replies are the same for every contender, so only this output is on the bill."""
        for call_id, name, arguments in say.calls:
            self._cost += Line("assistant", name, calls=[call_id], arguments=json.dumps(arguments)).tokens * OUTPUT
            self._lookups += 1

    def prompt(self, lines: list[Line]) -> None:
        pairs = enumerate(zip(self._before, lines, strict=False))
        shared = next((index for index, (old, new) in pairs if old != new), len(self._before))
        cached, tokens = sum(line.tokens for line in lines[:shared]), sum(line.tokens for line in lines)
        self._cost += cached * CACHE_READ + (tokens - cached) * CACHE_WRITE
        self._before, self._cached, self._forwarded = lines, self._cached + cached, self._forwarded + tokens

    def summarise(self, seen: Seen) -> Say:
        say = contenders.filler(seen)
        self._cost += seen.tokens * SUMMARISER_INPUT + count(say.text) * OUTPUT
        return say

    @property
    def bill(self) -> Bill:
        return Bill(self._cost, self._cached / self._forwarded, self._lookups)


class Model:
    """Answers the rounds of one request."""

    def __init__(self, reply: Object, index: int, meter: Meter) -> None:
        self._reply, self._index, self._meter = reply, index, meter
        self._has_asked = False

    def answer(self, seen: Seen) -> Say | Raw:
        self._meter.request(seen)
        is_offered = any(tool["function"]["name"] == RECALL_TOOL for tool in seen.body.get("tools", []))
        missing = missing_texts(seen.body["messages"], self._reply) if is_offered and not self._has_asked else []
        if not missing:
            choice = {"index": 0, "message": self._reply, "finish_reason": "stop"}
            return Raw(200, {"choices": [choice], "usage": {"prompt_tokens": seen.tokens, "completion_tokens": 1}})
        self._has_asked = True
        say = Say()
        for number, text in enumerate(missing):
            longest_line = max(text.split("\n"), key=len)
            say.calls.append((f"lookup_{self._index}_{number}", RECALL_TOOL, {"query": longest_line}))
        self._meter.look_up(say)
        return say


def measure(messages: list[Object], provider: Provider, send: Send | None) -> tuple[Bill, Needs]:
    meter, needs = Meter(), Needs()
    provider.summarise = meter.summarise
    for index, message in enumerate(messages):
        if message["role"] != "assistant" or not index:
            continue
        if send is None:
            meter.prompt(lines_of("chat", {"messages": messages[:index]}))
            continue
        provider.answer = Model(message, index, meter).answer
        send("run", messages[:index])
        needs.check(messages[:index], provider.last.body["messages"], reply=message)
        provider.seen.clear()
    return meter.bill, needs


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
            lookups = f", {bill.lookups} look-ups" if bill.lookups else ""
            figures.add(name, bill.cost / full.cost, f"unchanged prefix {bill.unchanged:.1%}{lookups}")

        route = {"context_window": 1_000_000, "compression": {"max_tokens": limit}}
        with contenders.proxy(provider, route) as send:
            report("context-proxy", send)
        # A saved run has no tool definitions. Making some up would add to this row's bill and to no other.
        with contenders.proxy(provider, {**route, "recall": {"tool": "always"}}) as send:
            report("context-proxy with the recall tool", send)
        if not options.no_peers:
            for name, send in contenders.peers(provider, limit, limit // 2).items():
                report(name, send)
    tasks = _panel("Requests that hold their task", {name: needs.tasks for name, needs in needs_of.items()})
    edits = _panel("Edits that see their old text", {name: needs.edits for name, needs in needs_of.items()})
    figures.save(options.json, *(panel for panel in (tasks, edits) if panel.shares))


if __name__ == "__main__":
    main()
