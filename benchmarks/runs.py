"""The input bill of Claude Code's runs under Anthropic's cache, as a share of going direct.

The client marks its system prompt and its last block, as Claude Code does. The model is a script that gives the
recorded replies. If its prompt lacks a line of an edit's old text, it first looks that up, once.
"""

import argparse
import json
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from benchmarks import contenders
from benchmarks.needs import RECALL_TOOL, Tally
from benchmarks.overhead.markdown import table
from testbed import replies
from testbed.billing import PRICES, Books
from testbed.caches import ANTHROPIC
from testbed.prompts import Object
from testbed.provider import Provider, Raw
from testbed.replies import Say
from testbed.seen import Seen

_MARK = {"cache_control": {"type": "ephemeral"}}
_LOOKUP_TOKENS = 40  # that the model writes for one


def _words(count: int, seed: int) -> str:
    return " ".join(random.Random(seed).choices(["read", "file", "path", "line", "tool", "text", "call"], k=count))


# A saved run has neither, so these stand in: 13,000 tokens in all.
_SYSTEM = [{"type": "text", "text": _words(3500, 0), **_MARK}]
_TOOLS = [{"name": f"tool{n}", "description": _words(925, n), "input_schema": {"type": "object"}} for n in range(10)]


@dataclass
class Outcome:
    direct: list[Books] = field(default_factory=list)
    proxied: list[Books] = field(default_factory=list)
    worst_moment: float = 0  # the highest share, had a run ended after any of its requests
    unaided: Tally = field(default_factory=Tally)
    in_the_end: Tally = field(default_factory=Tally)


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list) and not (isinstance(value, dict) and value.get("name") == RECALL_TOOL):
        for child in value.values() if isinstance(value, dict) else value:
            yield from _strings(child)


def _missing_line(old_text: str, messages: list[Object]) -> str:
    """The longest. Empty if the messages hold every line."""
    shown = "\n".join(_strings(messages))
    return max((line for line in map(str.strip, old_text.splitlines()) if line not in shown), key=len, default="")


def _step(provider: Provider, url: str, run: list[Object], place: int, outcome: Outcome) -> None:
    *earlier, last = run[:place]
    blocks = [{"type": "text", "text": last["content"]}] if isinstance(last["content"], str) else last["content"]
    messages = [*earlier, last | {"content": [*blocks[:-1], blocks[-1] | _MARK]}]
    body = {"model": "chat", "max_tokens": 32_000, "system": _SYSTEM, "tools": _TOOLS, "messages": messages}
    edits = [old for block in run[place]["content"] if (old := block.get("input", {}).get("old_string"))]
    edits = [old for old in edits if not _missing_line(old, messages)]
    rounds: list[list[str]] = []

    def answer(seen: Seen, books: Books) -> Say | Raw:
        rounds.append(missing := [_missing_line(old, seen.body["messages"]) for old in edits])
        if any(missing) and len(rounds) == 1 and seen.body["tools"][-1]["name"] == RECALL_TOOL:
            calls = [(f"find{place}x{n}", RECALL_TOOL, {"query": line}) for n, line in enumerate(filter(None, missing))]
            return books.bill(seen, Say(calls=calls), _LOOKUP_TOKENS * len(calls))
        say = books.bill(seen, Say(), output_tokens=0)
        return Raw(200, replies.whole("messages", say, say.prompt_tokens or 0) | {"content": run[place]["content"]})

    for address, books in (provider.url, outcome.direct[-1]), (url, outcome.proxied[-1]):
        rounds.clear()
        provider.answer = lambda seen, books=books: answer(seen, books)  # type: ignore[misc]
        contenders.post(address, body, {"X-Conversation-Id": f"run{len(outcome.direct)}"}, path="messages")
    provider.seen.clear()
    for at_first, at_last in zip(rounds[0], rounds[-1], strict=True):
        outcome.unaided.add(not at_first)
        outcome.in_the_end.add(not at_last)
    outcome.worst_moment = max(outcome.worst_moment, outcome.proxied[-1].dollars / outcome.direct[-1].dollars)


def _row(provider: Provider, runs: list[list[Object]], read_share: float, limit: str) -> list[str]:
    books, outcome = Books(rules=ANTHROPIC, read_price=read_share * PRICES["input"]), Outcome()
    provider.summarise = lambda seen: outcome.proxied[-1].bill(seen, contenders.filler(seen))
    route = {"name": "chat", "model": "anthropic/mock", "api_base": provider.url.removesuffix("/v1"), "api_key": ""}
    settings = {"context_window": 1_000_000, "prices": books.prices, "compression": {"max_tokens": limit}}
    with contenders.running([route | settings]) as url:
        for run in runs:
            outcome.direct.append(replace(books))
            outcome.proxied.append(replace(books))
            for place in (place for place, message in enumerate(run) if place and message["role"] == "assistant"):
                _step(provider, url, run, place, outcome)
            time.sleep(1)  # a summary that the last request has started is on this run's bill
    direct = sum(one.dollars for one in outcome.direct)
    each = (ours.dollars / theirs.dollars for ours, theirs in zip(outcome.proxied, outcome.direct, strict=True))
    return [
        f"{read_share:g}",
        f"{sum(one.dollars for one in outcome.proxied) / direct:.0%}",
        ", ".join(f"{share:.0%}" for share in each),
        f"{sum(one.own_dollars for one in outcome.proxied) / direct:.1%}",
        f"{outcome.worst_moment:.0%}",
        f"{outcome.unaided}; {outcome.in_the_end}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help='one {"messages": [...]} a line, as Messages')
    parser.add_argument("--max-tokens", default="auto")
    options = parser.parse_args()
    runs = [json.loads(line)["messages"] for line in options.file.read_text().splitlines()]
    with Provider() as provider:
        provider.checks_pairs = False  # a real run has calls that were never answered
        rows = [_row(provider, runs, share, options.max_tokens) for share in (0.1, 0.05)]
    edits = "Edits that see their text: unaided; after a look-up"
    print(table(["A cache read costs", "Input bill", "Each run", "The summariser", "The worst moment", edits], rows))


if __name__ == "__main__":
    main()
