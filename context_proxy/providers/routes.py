"""The routes of one settings file, each sent over the transport that suits it."""

import asyncio
from collections.abc import Mapping, Sequence
from functools import lru_cache

from cachetools import LRUCache, TTLCache

from context_proxy.errors import ProxyError
from context_proxy.planning.budget import Window
from context_proxy.providers import targets
from context_proxy.providers.direct import DirectTransport
from context_proxy.providers.through_litellm import LiteLLMTransport
from context_proxy.providers.upstream import Caller, Target, UpstreamResponse
from context_proxy.settings import routing
from context_proxy.settings.schema import Route
from context_proxy.text.jsonio import Object

_LISTING_SECONDS = 60  # a local server may be started again with another window


class Providers:
    def __init__(self, routes: Sequence[Route], environment: Mapping[str, str]) -> None:
        self._routes, self._environment = routes, environment
        self._direct, self._litellm = DirectTransport(), LiteLLMTransport()
        self._resolved = lru_cache(1024)(self._resolve)
        self._listed: LRUCache[str, Window | None] = LRUCache(1024)
        self._lookups: TTLCache[str, asyncio.Future[None]] = TTLCache(1024, _LISTING_SECONDS)
        self._preload: asyncio.Future[object] | None = None

    def start(self) -> None:
        named = [self.resolve(route.name) for route in self._routes if not route.is_glob]
        if any(not target.direct or not (target.relays("chat") or target.route.protocols) for target in named):
            self._preload = self._litellm.load()

    async def close(self) -> None:
        await self._direct.close()

    @property
    def ready(self) -> bool:
        return self._preload is None or self._preload.done()

    def resolve(self, name: str) -> Target:
        return self._resolved(name)

    async def window(self, target: Target, ask: bool = True) -> Window | None:
        if target.window or not target.api_base or target.api_base == targets.OPENAI_BASE:
            return target.window
        if ask and target.subject not in self._lookups:
            self._lookups[target.subject] = asyncio.ensure_future(self._look_up(target))
        if ask and target.subject not in self._listed:  # only the first request waits for the answer
            await asyncio.shield(self._lookups[target.subject])
        return self._listed.get(target.subject)

    async def _look_up(self, target: Target) -> None:
        self._listed[target.subject] = await self._direct.listed_window(target) or self._listed.get(target.subject)

    async def send(self, target: Target, protocol: str, body: Object, caller: Caller) -> UpstreamResponse:
        transport = self._direct if target.relays(protocol) else self._litellm
        try:
            return await transport.send(target, protocol, body, caller)
        except ProxyError:
            # The server is down, and may come back with another window.
            self._lookups.pop(target.subject, None)
            self._listed.pop(target.subject, None)
            raise

    def _resolve(self, name: str) -> Target:
        if (route := routing.match(self._routes, name)) is None:
            names = ", ".join(route.name for route in self._routes)
            raise ProxyError(
                404, "model_not_found", f"No route serves the model '{name}'. There are: {names}.", "model"
            )
        return targets.resolve(route, name, self._environment)
