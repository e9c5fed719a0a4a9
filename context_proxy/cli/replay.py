"""context-proxy replay"""

import asyncio
import json
import tempfile
from argparse import Namespace
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from context_proxy.cli import saved, tables
from context_proxy.cli.player import Player, offline_settings, replies
from context_proxy.cli.saved.conversation import Saved
from context_proxy.errors import UsageError
from context_proxy.history.conversation import ConversationKey
from context_proxy.history.records import RequestRecord
from context_proxy.providers import bundled
from context_proxy.providers.prices import Prices
from context_proxy.text.jsonio import Object

_NOTE = "Summary sizes are estimated: no model was called. Costs are for input, and assume a warm prompt cache."
_ROUTE = "replay"
_LARGEST_SHOWN = 10
_TITLE_CHARACTERS = 40


def run(options: Namespace) -> None:
    conversations, skipped = saved.read(options.file)
    if options.id:
        conversations = [conversation for conversation in conversations if conversation.id == options.id]
        if not conversations:
            raise UsageError(f"{options.file} has no conversation with the ID {options.id!r}.")
    if not conversations:
        raise UsageError(f"{options.file} holds no conversations.")
    facts = bundled.facts(options.model) or bundled.facts(options.model.partition("/")[2])
    if not facts or not facts.prices:
        raise UsageError(f"LiteLLM's table has no prices for '{options.model}'. Name another with --model.")
    with tempfile.TemporaryDirectory(prefix="context-proxy-replay-") as folder:
        settings = offline_settings(Path(folder), route=_ROUTE, model=options.model, window=options.window)
        results = asyncio.run(_replay(Player(settings), conversations, facts.prices))
    total = {}
    for name in results[0]:
        values = [result[name] for result in results]
        total[name] = max(values) if name.startswith("largest") else sum(values)
    named = [{"id": one.id, "title": one.title, **result} for one, result in zip(conversations, results, strict=True)]
    if options.json:
        heading = {"window": options.window, "model": options.model, "note": _NOTE}
        print(json.dumps({**heading, **total, "skipped": skipped, "conversations": named}, indent=2))
        return
    _print(total, len(results), options)
    if len(named) > 1:
        _print_largest(named)
    if skipped:
        print(f"\n{saved.describe_skipped(skipped)}")


async def _replay(player: Player, conversations: list[Saved], prices: Prices) -> list[Object]:
    results = []
    console = Console(stderr=True)
    async with player.running():
        with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
            bar = progress.add_task("Replaying", total=sum(1 for one in conversations for _ in replies(one)))
            for number, conversation in enumerate(conversations):
                key = ConversationKey.of_user(_ROUTE, str(number), None)
                refused = 0
                async for refusal in player.play(conversation, key):
                    if refusal:
                        refused += 1
                    progress.advance(bar)
                figures = _figures(await player.requests(key), prices)
                results.append({"messages": conversation.length, "refused": refused, **figures})
    return results


def _figures(requests: list[RequestRecord], prices: Prices) -> Object:
    summariser_input = sum(request.summariser_input_tokens for request in requests)
    summariser_output = sum(request.summariser_output_tokens for request in requests)
    # What the replies cost is the same either way, so it is left out.
    output_tokens = sum(request.bill.output_tokens for request in requests if request.bill)
    cost = sum(request.cost_dollars or 0 for request in requests) - output_tokens * prices.output
    saving = sum(request.saved_dollars or 0 for request in requests)
    return {
        "requests": len(requests),
        "compressions": sum(request.compression for request in requests),
        "largest_original_tokens": max((request.original_tokens for request in requests), default=0),
        "largest_forwarded_tokens": max((request.forwarded_tokens for request in requests), default=0),
        "original_tokens": sum(request.original_tokens for request in requests),
        "forwarded_tokens": sum(request.forwarded_tokens for request in requests),
        "summariser_tokens": summariser_input + summariser_output,
        "original_cost_usd": cost + saving,
        "cost_usd": cost,
        "saved_usd": saving,
    }


def _print(total: Object, conversations: int, options: Namespace) -> None:
    counts = f"{total['messages']:,} messages, {total['requests']:,} requests, {total['compressions']:,} compressions"
    several = f"{conversations:,} conversations, " if conversations > 1 else ""
    print(f"{options.file.name} at a window of {options.window:,} tokens: {several}{counts}.\n")
    costs = tables.dollars(total["original_cost_usd"]), tables.dollars(total["cost_usd"])
    rows: list[list[str | int]] = [
        ["Largest prompt", total["largest_original_tokens"], total["largest_forwarded_tokens"]],
        ["Prompt tokens", total["original_tokens"], total["forwarded_tokens"]],
        ["Summariser tokens", 0, total["summariser_tokens"]],
        [f"Cost on {options.model}", *costs],
    ]
    tables.show(["", "Whole history", "Through the proxy"], rows)
    print(f"\nNet {'saving' if total['saved_usd'] >= 0 else 'loss'}: {tables.dollars(abs(total['saved_usd']))}.")
    if total["refused"]:
        print(f"{total['refused']:,} more would be refused: the system prompt and latest message alone do not fit.")
        print("The figures leave those out. A larger --window would take them.")
    print(_NOTE)


def _print_largest(results: list[Object]) -> None:
    print("\nEach conversation was replayed by itself. These are the largest, and --id replays one alone.\n")
    largest = sorted(results, key=lambda result: result["largest_original_tokens"], reverse=True)[:_LARGEST_SHOWN]
    rows = [
        [one["id"], one["title"][:_TITLE_CHARACTERS], one["largest_original_tokens"], tables.dollars(one["saved_usd"])]
        for one in largest
    ]
    tables.show(["ID", "Title", "Largest prompt", "Net saving"], rows, left=2)
