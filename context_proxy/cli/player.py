"""Plays a saved conversation through the engine, turn by turn, with its saved replies in place of a model's."""

from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path

from context_proxy.cli.keywords import KeywordSummariser
from context_proxy.cli.saved.conversation import Saved
from context_proxy.engine.bill import cacheable_prefix
from context_proxy.engine.engine import EngineCore
from context_proxy.errors import ContextLengthError
from context_proxy.history.content import Role
from context_proxy.history.conversation import ConversationKey
from context_proxy.history.records import RequestRecord, Span
from context_proxy.history.resolve import HistoryMode
from context_proxy.immutable import replace
from context_proxy.prompt.draft import TurnRequest
from context_proxy.protocols.base import Reply, Usage
from context_proxy.providers.routes import Providers
from context_proxy.providers.upstream import Caller
from context_proxy.settings.schema import Settings
from context_proxy.store.opening import make_store
from context_proxy.telemetry.logs import LogObserver
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object


def offline_settings(folder: Path, *, route: str, model: str, window: int, tool: str = "auto") -> Settings:
    """One route with the default settings. The model gives it prices, and is never called."""
    only_route = {"name": route, "model": model, "context_window": window, "cache_breakpoints": False}
    only_route["recall"] = {"tool": tool}
    return Settings.model_validate({"store": f"sqlite:///{folder / 'store.db'}", "routes": [only_route]})


class Player:
    def __init__(self, settings: Settings) -> None:
        providers = Providers(settings.routes, environment={})
        self._target = providers.resolve(settings.routes[0].name)
        self._store = make_store(settings.store)
        self._engine = EngineCore(
            settings, store=self._store, providers=providers, observer=LogObserver(), summary_model=KeywordSummariser()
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
        items = list(saved.request.items)
        stored = 0
        for reply in replies(saved):
            new_items = items[stored : reply.start]
            asked = TurnRequest(
                adapter=saved.adapter,
                request=replace(saved.request, items=new_items, references={}, retrievable=False),
                body_bytes=len(jsonio.dumps(new_items)),
                caller=Caller(key.tenant),
                conversation=key.name,
                mode=HistoryMode.APPEND,
                target=self._target,
            )
            try:
                async with self._engine.turn(asked) as turn:
                    plan = await turn.prepare(self._target)
                    usage = Usage(cached=cacheable_prefix(turn.resolved, plan))  # as a provider with a cache has it
                    if lookups and reply.start in lookups and plan.checkpoint.offers_tool:
                        await turn.look_up(plan, Reply([lookups[reply.start]], usage))
                        usage = Usage()  # so the ledger takes it that the cache goes on working
                        plan = await turn.prepare(self._target)
                    await turn.commit(plan, Reply(items[reply.start : reply.end], usage))
            except ContextLengthError as refusal:
                yield refusal
            else:
                stored = reply.end
                await self._engine.idle()  # in a real conversation, summaries are written while the person reads
                yield None

    async def requests(self, key: ConversationKey) -> list[RequestRecord]:
        found = await self._store.overviews(tenant=key.tenant, name=key.name, limit=1)
        if not found:
            return []
        return await self._store.requests(found[0].uid, start=0, limit=found[0].requests)


def replies(saved: Saved) -> Iterator[Span]:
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
