"""context-proxy replay"""

import asyncio
import json
import re
import tempfile
import time
from argparse import Namespace
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from context_proxy.cli import tables
from context_proxy.cli.saved.conversation import Saved
from context_proxy.cli.saved.files import describe_skipped, read_saved
from context_proxy.engine.bill import cacheable_prefix
from context_proxy.engine.engine import EngineCore
from context_proxy.errors import ContextLengthError, ProxyError, UsageError
from context_proxy.history.appends_and_edits import HistoryMode
from context_proxy.history.conversation import ConversationKey, RequestRecord, Span
from context_proxy.history.message import Role, tool_tokens
from context_proxy.immutable import replace
from context_proxy.prompt.draft import Draft, TurnRequest
from context_proxy.protocols.base import Reply, Request, Usage
from context_proxy.providers.catalog import count
from context_proxy.providers.model_profile import CACHE_MINIMUM, MILLION, Prices
from context_proxy.providers.routes import Providers, resolve
from context_proxy.providers.upstream import Caller
from context_proxy.recall.words import plain_terms
from context_proxy.settings.schema import Route, Settings
from context_proxy.store import make_store
from context_proxy.store.conversations import list_overviews, read_requests
from context_proxy.telemetry.logs import LogObserver
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object
from context_proxy.text.plain import trim

_NOTE = (
    "Summary sizes are estimated: no model was called. Costs are for input, with a prompt cache that expires in the "
    "file's pauses. A model's look-ups with the recall tool would add a little."
)
_USUAL_MODEL = "gpt-4o-mini"
_ROUTE = "replay"
_LARGEST_SHOWN = 10
_TITLE_CHARACTERS = 40
_MOST_MISSING = 1_000_000  # tokens, whatever a log says


_LABEL = "Stand-in summary (keywords, no model):"
_LABELS_AND_JSON_RESULTS = re.compile(r"^(TOOL: [\[{].*|[A-Z]+:)", re.MULTILINE)
_LONG_WORD = re.compile(r"\b[^\W_]{4,}\b")


def run(options: Namespace) -> None:
    conversations, skipped = read_saved(options.file)
    if options.id:
        conversations = [conversation for conversation in conversations if conversation.id == options.id]
        if not conversations:
            raise UsageError(f"{options.file} has no conversation with the ID {options.id!r}.")
    if not conversations:
        raise UsageError(f"{options.file} holds no conversations.")
    logged = (one.billing.model for one in conversations if _prices_of(one.billing.model))
    options.model = options.model or next(logged, _USUAL_MODEL)
    if not _prices_of(options.model):
        raise UsageError(f"LiteLLM's table has no prices for '{options.model}'. Name another with --model.")
    with tempfile.TemporaryDirectory(prefix="context-proxy-replay-") as folder:
        settings = offline_settings(Path(folder), route=_ROUTE, model=options.model, window=options.window)
        results = asyncio.run(_replay(Player(settings), conversations))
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
        print(f"\n{describe_skipped(skipped)}")


def _prices_of(model: str) -> Prices | None:
    try:
        return resolve(Route(name="*"), model, environment={}).profile.prices
    except ProxyError:
        return None


async def _replay(player: "Player", conversations: list[Saved]) -> list[Object]:
    results = []
    console = Console(stderr=True)
    async with player.running():
        with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
            bar = progress.add_task("Replaying", total=sum(1 for one in conversations for _ in _replies(one)))
            for number, conversation in enumerate(conversations):
                key = ConversationKey.of_user(_ROUTE, str(number), None)
                refused = 0
                async for refusal in player.play(conversation, key):
                    if refusal:
                        refused += 1
                    progress.advance(bar)
                figures = _figures(await player.requests(key))
                results.append({"messages": conversation.length, "refused": refused, **figures})
    return results


def _figures(requests: list[RequestRecord]) -> Object:
    summariser_input = sum(request.summariser_input_tokens for request in requests)
    summariser_output = sum(request.summariser_output_tokens for request in requests)
    # What the replies cost is the same either way, so it is left out.
    bills = [request.bill for request in requests if request.bill]
    replies = sum(bill.output_tokens * Prices(*bill.prices).output / MILLION for bill in bills if bill.prices)
    cost = sum(bill.dollars or 0 for bill in bills) - replies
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
    setting = f"at a window of {options.window:,} tokens" if options.window else "under max_tokens: auto"
    print(f"{options.file.name} {setting}: {several}{counts}.\n")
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


# The engine with no provider, which the demo uses too


def offline_settings(folder: Path, *, route: str, model: str, window: int | None, tool: str = "auto") -> Settings:
    """One route, with that window or else under `auto`. The model gives it prices, and is never called."""
    only_route: Object = {"name": route, "model": model, "context_window": window, "cache_breakpoints": False}
    only_route |= {"recall": {"tool": tool}, "compression": {"max_tokens": None if window else "auto"}}
    return Settings.model_validate({"store": f"sqlite:///{folder / 'store.db'}", "routes": [only_route]})


class Player:
    """Plays a saved conversation through the engine, turn by turn, with its saved replies in place of a model's."""

    def __init__(self, settings: Settings) -> None:
        providers = Providers(settings.routes, environment={})
        self._target = providers.resolve(settings.routes[0].name)
        self._store = make_store(settings.store)
        self._now = time.time()  # as the saved conversation has it, if it has times
        self._engine = EngineCore(
            settings,
            store=self._store,
            providers=providers,
            observer=LogObserver(),
            summary_model=keyword_summary,
            clock=lambda: self._now,
        )

    @asynccontextmanager
    async def running(self) -> AsyncIterator["Player"]:
        async with self._engine.running():
            yield self

    async def play(
        self, saved: Saved, key: ConversationKey, lookups: Mapping[int, Object] | None = None
    ) -> AsyncIterator[ContextLengthError | None]:
        """Takes one turn for each saved reply. It yields None, or the refusal of a request that cannot fit.

        A saved conversation holds no look-ups. `lookups` has, by a reply's index, a call of the recall tool that the
        model makes before that reply if the tool is offered.
        """
        items, request = list(saved.request.items), _as_it_was_sent(saved)
        stored = 0
        for reply in _replies(saved):
            new_items = items[stored : reply.start]
            self._now = saved.times[reply.start - 1] if saved.times else time.time()
            asked = TurnRequest(
                adapter=saved.adapter,
                request=replace(request, items=new_items, references={}, retrievable=False),
                body_bytes=len(jsonio.dumps(new_items)),
                caller=Caller(key.tenant),
                conversation=key.name,
                mode=HistoryMode.APPEND,
                target=self._target,
            )
            try:
                async with self._engine.turn(asked) as turn:
                    draft = await turn.prepare(self._target)
                    usage = self._usage(draft, saved)
                    if lookups and reply.start in lookups and draft.checkpoint.offers_tool:
                        await turn.look_up(draft, Reply([lookups[reply.start]], usage))
                        usage = Usage()  # so the ledger takes it that the cache goes on working
                        draft = await turn.prepare(self._target)
                    self._now = saved.times[reply.end - 1] if saved.times else time.time()
                    await turn.commit(draft, Reply(items[reply.start : reply.end], usage))
            except ContextLengthError as refusal:
                yield refusal
            else:
                stored = reply.end
                await self._engine.idle()  # in a real conversation, summaries are written while the person reads
                yield None

    def _usage(self, draft: Draft, saved: Saved) -> Usage:
        """As a provider with a cache has it."""
        cached = cacheable_prefix(draft, self._now)
        written = draft.forwarded_tokens - cached if draft.forwarded_tokens >= CACHE_MINIMUM else 0
        for_an_hour = written if saved.billing.caches_for_an_hour else 0
        return Usage(cached=cached, cache_written=written, written_for_an_hour=for_an_hour)

    async def requests(self, key: ConversationKey) -> list[RequestRecord]:
        found = await list_overviews(self._store, tenant=key.tenant, name=key.name, limit=1)
        if not found:
            return []
        return await read_requests(self._store, found[0].uid, start=0, limit=found[0].requests)


def _as_it_was_sent(saved: Saved) -> Request:
    """A log's messages lack the agent's tools, and may lack its instructions. One stand-in tool takes their room."""
    request, adapter, first = saved.request, saved.adapter, next(_replies(saved), None)
    if saved.billing.caches_for_an_hour:
        request = replace(request, body={**request.body, "cache_control": {"type": "ephemeral", "ttl": "1h"}})
    if not first or request.tools or not (saved.billing.prompt_tokens or saved.billing.preamble):
        return request
    logged = sum(adapter.read(item).tokens(count) for item in [*request.system_messages, *request.items[: first.start]])
    missing = max(saved.billing.prompt_tokens - logged, count(jsonio.dumps(saved.billing.preamble).decode()))

    def tools(words: int) -> list[Object]:
        # It is no function, so it is never left to be loaded on demand.
        return [{"type": "custom", "name": "agent", "description": " word" * words}]

    least, sample = tool_tokens(tools(0), count), tool_tokens(tools(1000), count)
    stand_in = tools(min(missing - least, _MOST_MISSING) * 1000 // (sample - least))
    return replace(request, body={**request.body, "tools": stand_in}, tools=[stand_in])


def _replies(saved: Saved) -> Iterator[Span]:
    """Where each reply starts and ends. A last question with none gets an empty one."""
    contents = [saved.adapter.read(item) for item in saved.request.items]
    end = 0
    for start, content in enumerate(contents):
        if content.role is Role.ASSISTANT and start > end:
            end = start + 1
            while end < len(contents) and contents[end].continues:
                end += 1
            yield Span(start, end)
    if end < len(contents) and contents[-1].role is not Role.ASSISTANT:
        yield Span(len(contents), len(contents))


def keyword_summary(prompt: str, max_tokens: int) -> str:
    """A summariser that is no model, and says so. It lists the most telling words, up to a summary's usual length."""
    tokens = max_tokens * 5 // 7  # the rest of the limit is room to finish a sentence
    transcript = prompt.rpartition("</transcript")[0].partition("\n<transcript")[2].replace(_LABEL, "")
    uses = Counter(_LONG_WORD.findall(_LABELS_AND_JSON_RESULTS.sub("", transcript)))
    ranked = sorted(filter(plain_terms, uses), key=lambda word: -uses[word] * len(word))
    text = trim(f"{_LABEL} {', '.join(ranked[:tokens]) or 'none'}.", tokens, count)
    if text.endswith("…"):
        text = (text.rpartition(",")[0] or text) + "."
    return text
