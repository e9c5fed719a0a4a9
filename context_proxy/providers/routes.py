"""The routes of the settings, each sent over the transport that suits it.

`Providers` resolves a model name to a `Target`, and sends a request to it: directly if the upstream speaks the
request's protocol, and otherwise through LiteLLM. It also finds a target's window. Where the settings have none, it
asks the upstream, and asks again in the background when that answer is old.

The routes can be replaced while requests are open. A request pins the routes that it begins with, in a context
variable. Each task that it starts inherits them, so its fallbacks and background jobs still find a removed route.
"""

import asyncio
import hashlib
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from functools import lru_cache

from cachetools import LRUCache, TTLCache

from context_proxy.errors import ProxyError, UpstreamError
from context_proxy.planning.budget import Window
from context_proxy.providers import passthrough, targets, windows
from context_proxy.providers.http import DirectTransport
from context_proxy.providers.litellm import LiteLLMTransport
from context_proxy.providers.redaction import without_keys
from context_proxy.providers.stalling import unless_stalled
from context_proxy.providers.upstream import NOBODY, Caller, Target, UpstreamResponse
from context_proxy.providers.windows import Listed
from context_proxy.settings import routing
from context_proxy.settings.schema import Route
from context_proxy.text.jsonio import Object

_LISTING_SECONDS = 60  # a local server may be started again with another window
_MAX_CACHED_TARGETS = 1024  # a glob route serves as many names as clients care to send

_Key = tuple[str, str | None, str, bytes]


class _RouteTable:
    def __init__(self, routes: Sequence[Route], environment: Mapping[str, str]) -> None:
        self._routes = routes
        self._environment = environment
        self.resolve = lru_cache(maxsize=_MAX_CACHED_TARGETS)(self._resolve)

    def expects_litellm(self) -> bool:
        return any(_expects_litellm(self.resolve(route.name)) for route in self._routes if not route.is_glob)

    def _resolve(self, name: str) -> Target:
        route = routing.match(self._routes, name)
        if route is None:
            names = ", ".join(known.name for known in self._routes)
            message = f"No route serves the model '{name}'. There are: {names}."
            raise ProxyError(404, "model_not_found", message, param="model")
        return targets.resolve(route, name, self._environment)


class Providers:
    """A library passes `owns_process=False`. LiteLLM is then used as the host has set it up, and no environment
    variable, LiteLLM setting or logger level is changed."""

    def __init__(self, routes: Sequence[Route], environment: Mapping[str, str], *, owns_process: bool = True) -> None:
        self._table = _RouteTable(routes, environment)
        self._pinned: ContextVar[_RouteTable] = ContextVar("routes")
        self._environment = environment
        self._direct = DirectTransport()
        self._litellm = LiteLLMTransport(owns_process=owns_process)
        self._litellm_import: asyncio.Future[object] | None = None
        # Both are keyed by `_listing_key`. When a lookup expires, its window stays in use until the next one ends.
        self._listed: LRUCache[_Key, Listed] = LRUCache(maxsize=_MAX_CACHED_TARGETS)
        self._lookups: TTLCache[_Key, asyncio.Future[None]] = TTLCache(_MAX_CACHED_TARGETS, ttl=_LISTING_SECONDS)

    def start(self) -> None:
        """Begin to import LiteLLM if a route is likely to need it, so that the first request does not wait."""
        if self._table.expects_litellm():
            self._litellm_import = self._litellm.load()

    def replace_routes(self, routes: Sequence[Route]) -> None:
        """The connections stay, and so does all that is known of each model."""
        table = _RouteTable(routes, self._environment)
        if table.expects_litellm():
            self._litellm.load()  # `ready` stays true, or a reload would take every replica out of its load balancer
        self._table = table

    def pin_routes(self) -> None:
        """This task, and those that it starts, keep the present routes even if they are replaced."""
        self._pinned.set(self._table)

    async def close(self) -> None:
        for lookup in self._lookups.values():
            lookup.cancel()
        await self._direct.close()

    @property
    def ready(self) -> bool:
        return self._litellm_import is None or self._litellm_import.done()

    def resolve(self, name: str) -> Target:
        """Raises ProxyError for a model that no route serves."""
        return self._pinned.get(self._table).resolve(name)

    async def window(self, target: Target, ask: bool = True, caller: Caller = NOBODY) -> Window | None:
        """The configured window, or the upstream's own, or the model table's. `ask` allows a request for it."""
        if not windows.may_list(target):
            return target.window
        caller = caller if target.route.forward_key else NOBODY
        key = _listing_key(target, caller)
        if ask:
            if key not in self._lookups:
                self._lookups[key] = asyncio.ensure_future(self._look_up(target, caller))
            lookup, known = self._lookups[key], self._listed.get(key)
            if known is None or known.is_unloaded:  # a request waits only if there is no firm answer
                await asyncio.shield(lookup)
        return self._listed.get(key, Listed()).window or target.window

    async def describe_window(self, target: Target, caller: Caller = NOBODY) -> str:
        """The window and where it comes from, for people."""
        window = await self.window(target, caller=caller)
        if window is None:
            return "unknown: set context_window, or it is learned from the provider's first refusal"
        listed = self._listed.get(_listing_key(target, caller), Listed())
        if listed.window and listed.listing:
            source = listed.listing.value
        else:
            source = "configured" if target.has_own_window else "LiteLLM's table"
        unit = "tokens of input" if window.input_only else "tokens"
        return f"{window.tokens} {unit} ({source})"

    async def send(self, target: Target, protocol: str, body: Object, caller: Caller) -> UpstreamResponse:
        """Returns any HTTP reply, even a refusal. If none comes, this call or its chunks raise UpstreamError."""
        transport = self._direct if target.relays(protocol) else self._litellm
        try:
            response = await transport.send(target, protocol, body, caller)
            return unless_stalled(without_keys(response, target, caller, body), target)
        except UpstreamError:
            # The server is down, and may come back with another window.
            self._lookups.pop(_listing_key(target, caller), None)
            self._listed.pop(_listing_key(target, caller), None)
            raise

    async def pass_through(self, target: Target, request: passthrough.RawRequest, caller: Caller) -> UpstreamResponse:
        """For what is not a conversation. Most rerankers have an API of their own, which LiteLLM translates."""
        body = request.body if isinstance(request.body, dict) else None
        if target.takes_http:
            response = await passthrough.send(self._direct, target, request, caller)
        elif request.path == "rerank" and body is not None:
            response = await self._litellm.send(target, "rerank", body, caller)
        else:
            raise ProxyError(400, "cannot_bridge", passthrough.why_unreachable(target, f"/v1/{request.path}"))
        response = without_keys(response, target, caller, body)
        is_events = any(name == "content-type" and "event-stream" in value for name, value in response.headers)
        return unless_stalled(response, target) if is_events else response

    async def _look_up(self, target: Target, caller: Caller) -> None:
        key = _listing_key(target, caller)
        listed = await windows.listed_window(self._direct, target, caller)
        before = self._listed.get(key, Listed())
        if before.window and not before.is_unloaded and (listed.is_unloaded or not listed.window):
            return  # a server unloads an idle model, and most likely loads it again as it was
        self._listed[key] = listed
        if listed.is_unloaded:
            self._lookups.pop(key, None)  # so that the next request asks again


def _listing_key(target: Target, caller: Caller) -> _Key:
    """With the address, since a reload may lead the same route to another server.

    What a provider lists to one caller's key, or refuses it, says nothing of another's.
    """
    if not target.route.forward_key:
        return target.subject, target.api_base, "", b""
    return target.subject, target.api_base, caller.tenant, hashlib.sha256((caller.provider_key or "").encode()).digest()


def _expects_litellm(target: Target) -> bool:
    if not target.direct:
        return True
    # Clients are taken to speak Chat Completions, unless the route names its protocols.
    return not target.route.protocols and not target.relays("chat")
