"""context-proxy replay"""

import asyncio
import json
import tempfile
from argparse import Namespace
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from context_proxy.cli import saved, tables
from context_proxy.cli.player import Player, replies
from context_proxy.engine.ledger import RequestRecord
from context_proxy.errors import UsageError
from context_proxy.history.conversation import ConversationKey
from context_proxy.providers import bundled
from context_proxy.providers.prices import Prices
from context_proxy.text.jsonio import Object

_NOTE = "Summary sizes are estimated: no model was called. Costs are for input, and assume a warm prompt cache."
_ROUTE = "replay"


def run(options: Namespace) -> None:
    conversations = saved.read(options.file)
    facts = bundled.facts(options.model) or bundled.facts(options.model.partition("/")[2])
    if not facts or not facts.prices:
        raise UsageError(f"LiteLLM's table has no prices for '{options.model}'. Name another with --model.")
    with tempfile.TemporaryDirectory(prefix="context-proxy-replay-") as folder:
        player = Player(Path(folder), _ROUTE, options.model, options.window)
        results = asyncio.run(_replay(player, conversations, facts.prices))
    total = {name: (max if "largest" in name else sum)(result[name] for result in results) for name in results[0]}
    if options.json:
        heading = {"window": options.window, "model": options.model, "note": _NOTE}
        print(json.dumps({**heading, **total, "conversations": results}, indent=2))
    else:
        _print(total, len(results), options)


async def _replay(player: Player, conversations: list[saved.Saved], prices: Prices) -> list[Object]:
    results, console = [], Console(stderr=True)
    async with player.app.opened() as app:
        with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
            bar = progress.add_task("Replaying", total=sum(1 for one in conversations for _ in replies(one)))
            for number, conversation in enumerate(conversations):
                key, refused = ConversationKey(_ROUTE, str(number)), 0
                async for refusal in player.play(conversation, key):
                    refused += refusal is not None
                    progress.advance(bar)
                found = await app.means.store.overviews(*key, "", None, 1)
                entries = await app.means.store.entries(found[0].uid, 0, found[0].requests) if found else []
                messages = len(conversation.request.system_messages) + len(conversation.request.items)
                results.append({"messages": messages, "refused": refused, **_figures(entries, prices)})
    return results


def _figures(entries: list[RequestRecord], prices: Prices) -> Object:
    spent = sum(entry.summariser_input for entry in entries), sum(entry.summariser_output for entry in entries)
    cost = sum(prices.prompt(entry.forwarded, entry.cached) for entry in entries)
    cost += spent[0] * prices.input + spent[1] * prices.output
    saving = sum(entry.saved or 0 for entry in entries)
    return {
        "requests": len(entries),
        "compressions": sum(entry.compression for entry in entries),
        "largest_original_tokens": max((entry.original for entry in entries), default=0),
        "largest_forwarded_tokens": max((entry.forwarded for entry in entries), default=0),
        "original_tokens": sum(entry.original for entry in entries),
        "forwarded_tokens": sum(entry.forwarded for entry in entries),
        "summariser_tokens": sum(spent),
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
    print(_NOTE)
