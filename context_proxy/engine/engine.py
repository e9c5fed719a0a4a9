"""The engine, put together from its parts. The gateway, preview, replay and the library all take their turns here.

    async with core.turn(asked) as turn:        # resolve.py: its conversation and whole history
        draft = await turn.prepare(target)      # pipeline.py: a prompt that fits
        reply = ...                             # the caller asks the model
        await turn.commit(draft, reply)         # commit.py: stored, all or nothing

While `turn.look_up` finds that a reply calls only the recall tool, the turn is prepared and sent again.
The engine calls models for summaries, embeddings and search keys, but never for the conversation's own reply.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from context_proxy.concurrency.tasks import Background, run_heavy
from context_proxy.engine.identity import Ownership
from context_proxy.engine.references import References
from context_proxy.engine.resent_bytes import Recogniser
from context_proxy.engine.resolve import Resolver
from context_proxy.engine.turn import OpenTurn
from context_proxy.memory.search import RecallService
from context_proxy.prompt.draft import Services, TurnRequest
from context_proxy.protocols import READERS
from context_proxy.protocols.media import with_handles
from context_proxy.providers import catalog
from context_proxy.providers.discovery import ModelProfiles
from context_proxy.providers.helper_model import HelperModels, TextModel
from context_proxy.providers.routes import Providers
from context_proxy.recall.embeddings import load_numpy
from context_proxy.recall_tool.lookups import Lookups
from context_proxy.recall_tool.markers import Copiers
from context_proxy.recall_tool.results import Answerer
from context_proxy.settings.schema import RouteTable, Settings
from context_proxy.store.cache import ConversationCache
from context_proxy.store.driver import Store
from context_proxy.store.leases import Leases
from context_proxy.store.retention import Retention
from context_proxy.summaries.jobs import SummaryScheduler
from context_proxy.telemetry.logs import DegradedMode, Observer

_JOB_GRACE_SECONDS = 2  # at shutdown; a summary that is cut off is written again when it is next needed


class EngineCore:
    def __init__(
        self,
        settings: Settings,
        *,
        store: Store,
        providers: Providers,
        observer: Observer,
        summary_model: TextModel | None = None,
    ) -> None:
        """`summary_model` writes the summaries in place of the routes' providers."""
        self._store = store
        self._providers = providers
        self._observer = observer
        self._first_settings = settings
        self._routes = RouteTable(settings.routes)
        self._background = background = Background()
        self.cache = ConversationCache(
            store,
            most_bytes=settings.server.cache_bytes,
            most_large_bytes=settings.server.large_cache_bytes,
            readers=READERS,
            observer=observer,
            add_handles=with_handles,
            on_oversize=partial(_warn_of_size, observer, "A conversation", "cache_mb"),
        )
        self.recogniser = Recogniser(settings.server.cache_bytes, settings.server.large_cache_bytes)
        self.profiles = ModelProfiles(providers.windows, store, observer)
        self.retention = Retention(store, self.cache, observer, days=settings.retention_days)

        self.leases = leases = Leases(store, background, observer)
        helpers = HelperModels(providers, self.profiles, observer, settings.server.summary_concurrency, summary_model)
        scheduler = SummaryScheduler(helpers, leases, background, observer)
        recall = RecallService(
            store,
            self.cache,
            leases,
            helpers,
            background,
            observer,
            routes=self._routes,
            give_way=scheduler.give_way,
            memory_bytes=int(settings.server.user_memory_mb * 2**20),
            on_oversize=partial(_warn_of_size, observer, "A user's memory", "user_memory_mb"),
        )
        self.memories = recall.memories
        self._services = Services(store, observer, background, scheduler, recall)
        self._copiers = Copiers()
        self._answerer = Answerer(recall.retriever)
        self.ownership = ownership = Ownership(store, self.cache, self._routes)
        self.references = References(store, self.cache, leases, ownership, catalog.count)
        self._resolver = Resolver(store, self.cache, leases, ownership, self.references, observer, catalog.count)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Open the store and do the housekeeping. At the end, close the store and the providers' connections."""
        await run_heavy(lambda: load_tables(self._first_settings))
        await self._store.open()
        sweeper = asyncio.create_task(self.retention.sweep_forever())
        watcher = asyncio.create_task(self.retention.watch_forever(self.cache.drop_deleted, self.memories.drop_deleted))
        try:
            yield
        finally:
            sweeper.cancel()
            watcher.cancel()
            await self._background.close(_JOB_GRACE_SECONDS)
            await self._providers.close()
            await self._store.close()

    @asynccontextmanager
    async def turn(self, asked: TurnRequest) -> AsyncIterator[OpenTurn]:
        async with self._resolver.resolve(asked) as turn:
            yield OpenTurn(turn, self._services, self.profiles, Lookups(turn, self._answerer, self._copiers))

    def reload(self, settings: Settings) -> None:
        """Take new routes and a new retention period. Call `load_tables` first, in a thread."""
        self._providers.replace_routes(settings.routes)
        self._routes.routes = settings.routes
        self.retention.keep_for(settings.retention_days)

    async def idle(self) -> None:
        """Wait until every summary, note and embedding that has been started is finished."""
        await self._background.idle()


def load_tables(settings: Settings) -> None:
    """Load what the first turn would otherwise wait for."""
    catalog.count("")
    catalog.facts("")
    if any(route.recall.embedding_route for route in settings.routes):
        load_numpy()


def _warn_of_size(observer: Observer, what: str, setting: str, size: int) -> None:
    problem = f"{what} takes {size / 2**20:.1f} MB, more than half of server.{setting}."
    observer.degraded(DegradedMode.OVERSIZE, "", f"{problem} Only one such stays in memory, so raise that setting.")
