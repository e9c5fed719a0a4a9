"""Puts the service together from its adapters."""

import asyncio
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from starlette.applications import Starlette

from context_proxy.concurrency.background import Background
from context_proxy.errors import UsageError
from context_proxy.protocols.adapter import ProtocolAdapter
from context_proxy.protocols.chat.adapter import Chat
from context_proxy.protocols.messages.adapter import Messages
from context_proxy.protocols.responses.adapter import Responses
from context_proxy.providers import bundled, targets
from context_proxy.providers.routes import Providers
from context_proxy.recall.fts import FtsIndex
from context_proxy.recall.search import Engines, VectorIndex
from context_proxy.service.archive import Archive
from context_proxy.service.conversations import Conversations
from context_proxy.service.means import Means
from context_proxy.service.proxy import Proxy
from context_proxy.settings import loader
from context_proxy.settings.schema import Settings
from context_proxy.store.rows import Store
from context_proxy.store.sqlite import SqliteStore
from context_proxy.telemetry.metrics import Telemetry
from context_proxy.web.server import Server

if TYPE_CHECKING:
    from context_proxy.store.postgres import PostgresStore

ADAPTERS: Mapping[str, ProtocolAdapter] = {adapter.name: adapter for adapter in (Chat(), Responses(), Messages())}
_JOB_GRACE_SECONDS = 2


def load_settings(path: Path | None, environment: Mapping[str, str] = os.environ) -> Settings:
    return loader.load(path, environment, lambda route: targets.fault_of(route, environment))


def make_store(url: str) -> "SqliteStore | PostgresStore":
    if url.startswith("sqlite:"):
        return SqliteStore(url)
    try:
        from context_proxy.store.postgres import PostgresStore
    except ModuleNotFoundError:
        raise UsageError("A PostgreSQL store needs the postgres extra: pip install '.[postgres]'") from None
    return PostgresStore(url)


def _vector_index() -> VectorIndex:
    from context_proxy.recall.vectors import CosineIndex  # NumPy is loaded only where a route has embeddings

    return CosineIndex()


class App:
    def __init__(self, settings: Settings, providers: Providers | None = None, store: Store | None = None) -> None:
        self.providers = providers or Providers(settings.routes, os.environ)
        self.telemetry = Telemetry()
        for route in settings.routes:
            self.telemetry.expect(route.name)
        store, engines = store or make_store(settings.store), Engines(FtsIndex, _vector_index)
        self.means = Means(
            settings, store, self.providers, ADAPTERS, engines, self.telemetry, bundled.count, Background()
        )
        conversations = Conversations(store, int(settings.server.cache_mb * 2**20))
        self.proxy = Proxy(self.means, conversations)
        self.archive = Archive(self.means, conversations)

    @asynccontextmanager
    async def opened(self) -> AsyncIterator["App"]:
        await self.means.store.open()
        try:
            yield self
        finally:
            await self.means.background.close(_JOB_GRACE_SECONDS)
            await self.providers.close()
            await self.means.store.close()

    def web(self) -> Starlette:
        return Server(self.means, self.proxy, self.archive, self.telemetry.exposition).application(self._serving)

    @asynccontextmanager
    async def _serving(self, _: Starlette) -> AsyncIterator[None]:
        async with self.opened():
            bundled.count("")  # load what the first request would otherwise wait for
            bundled.facts("")
            if any(route.recall.embedding_route for route in self.means.settings.routes):
                _vector_index()
            self.providers.start()
            sweeper = asyncio.create_task(self.archive.sweep_forever())
            try:
                yield
            finally:
                sweeper.cancel()
