"""The routes of the settings, each sent over the transport that suits it.

`Providers` resolves a model name to a `Target`, and sends a request to it: directly if the upstream speaks the
request's protocol, and otherwise through LiteLLM. It also finds a target's window. Where the settings have none, it
asks the upstream, and asks again in the background when that answer is old.

The routes can be replaced while requests are open. A request pins the routes that it begins with, in a context
variable. Each task that it starts inherits them, so its fallbacks and background jobs still find a removed route.
"""

import asyncio
import hashlib
import os
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextvars import ContextVar
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode, urlsplit

from cachetools import LRUCache, TTLCache

from context_proxy.errors import ProxyError, UpstreamError, UsageError
from context_proxy.planning.budget import Window
from context_proxy.providers import http, targets, upstream
from context_proxy.providers.catalog import Api, Listing
from context_proxy.providers.http import NETWORK_ERRORS, DirectTransport, unless_stalled, without_keys
from context_proxy.providers.litellm import LiteLLMTransport
from context_proxy.providers.upstream import NOBODY, Caller, Target, UpstreamResponse
from context_proxy.settings import loader, schema
from context_proxy.settings.schema import Route, Settings
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object, as_count, as_object, as_objects, as_text

# Asks a server for the window that it has loaded a model with, or a provider for the one that it lists.

_SECONDS = 3  # for all the listings together
# What servers call the window in /v1/models. The size that a model was loaded with comes before the largest it allows.
_WINDOW_FIELDS = (
    "n_ctx",
    "max_model_len",
    "loaded_context_length",
    "context_length",
    "context_window",
    "max_context_length",
    "max_input_tokens",
)
_NUM_CTX = re.compile(r"^num_ctx\s+(\d{1,9})$", re.MULTILINE)


class Listed(NamedTuple):
    window: Window | None = None
    is_unloaded: bool = False  # the server will know once a request has made it load the model
    listing: Listing | None = None


def may_list(target: Target) -> bool:
    """Whether to ask. The model table has a model's largest window, and a server of one's own often loads less."""
    traits = target.traits
    if target.has_own_window or target.address is None or not traits.listings:
        return False
    if target.address.base == traits.api_base and not traits.is_self_hosted:
        return target.window is None and traits.lists_hosted_windows
    return True


async def listed_window(transport: DirectTransport, target: Target, caller: Caller) -> Listed:
    server = _Server(transport, target, upstream.for_own_call(target, caller), _catalogue_query(caller))
    try:
        async with asyncio.timeout(_SECONDS):
            for listing in _listings(target):
                listed = await _READERS[listing](server)
                if listed != Listed():
                    return listed._replace(listing=listing)
    except NETWORK_ERRORS:
        pass  # the request that follows will meet the same failure, and report it
    return Listed()


def _listings(target: Target) -> list[Listing]:
    """Those after the first are guesses. A key is not sent to a server's root on a guess, if its API is elsewhere."""
    first, *guesses = target.traits.listings
    is_at_root = urlsplit(target.api_base or "").path in ("", "/v1")
    return [first, *(listing for listing in guesses if is_at_root or listing is Listing.OPENAI)]


def _catalogue_query(caller: Caller) -> str:
    """ChatGPT's backend lists the models that one version of Codex can use, and demands to be told which."""
    if "chatgpt-account-id" not in caller.headers:
        return ""
    return urlencode({"client_version": caller.headers.get("version", "0.0.0")}, errors="replace")


class _Server:
    def __init__(self, transport: DirectTransport, target: Target, caller: Caller, catalogue_query: str) -> None:
        self._transport = transport
        self._target = target
        self._caller = caller
        self.model = target.model
        self.api = target.traits.api
        self.catalogue_query = catalogue_query

    async def ask(self, path: str, body: Object | None = None, query: str = "") -> Object:
        """Empty if the server has no such endpoint."""
        method, data = ("POST", jsonio.dumps(body)) if body else ("GET", None)
        response = await self._transport.request(method, self._target, path, self._caller, data=data, query=query)
        try:
            return as_object(jsonio.loads(await response.read()))
        except ValueError:
            return {}


async def _openai(server: _Server) -> Listed:
    listing = await server.ask("models", query=server.catalogue_query)
    models, catalogue = as_objects(listing.get("data")), as_objects(listing.get("models"))
    model = _named(models, "id", [server.model]) or _named(catalogue, "slug", [server.model])
    if not model and models and server.api is Api.ANTHROPIC:  # its list comes in pages, and has no aliases
        model = await server.ask(f"models/{quote(server.model, safe='', errors='replace')}")
    if not model.get("id") and len(models) == 1 and not listing.get("has_more"):
        model = models[0]  # a server with one model answers to any name
    fields = {**model, **as_object(model.get("meta"))}
    return _listed(next(filter(None, (as_count(fields.get(name)) for name in _WINDOW_FIELDS)), None))


async def _lm_studio(server: _Server) -> Listed:
    models = as_objects((await server.ask("/api/v1/models")).get("models"))
    loaded = [instance for model in models for instance in as_objects(model.get("loaded_instances"))]
    model = _named(models, "key", [server.model])
    instances = [_named(loaded, "id", [server.model]), *as_objects(model.get("loaded_instances"))]
    sizes = (as_count(as_object(instance.get("config")).get("context_length")) for instance in instances)
    tokens = next(filter(None, sizes), None)
    if tokens or not model:
        return _listed(tokens)
    return _listed(as_count(model.get("max_context_length")))._replace(is_unloaded=True)


async def _ollama(server: _Server) -> Listed:
    running = (await server.ask("/api/ps")).get("models")
    if not isinstance(running, list):
        return Listed()
    model = _named(as_objects(running), "name", [server.model, f"{server.model}:latest"])
    if model:
        return _listed(as_count(model.get("context_length")))
    parameters = as_text((await server.ask("/api/show", {"model": server.model})).get("parameters"))
    setting = _NUM_CTX.search(parameters)
    return _listed(int(setting[1]) if setting else None)._replace(is_unloaded=True)


def _named(models: Sequence[Object], field: str, names: Sequence[str]) -> Object:
    return next((model for model in models if model.get(field) in names), {})


def _listed(tokens: int | None) -> Listed:
    return Listed(Window(tokens) if tokens else None)


_READERS: dict[Listing, Callable[[_Server], Awaitable[Listed]]] = {
    Listing.OPENAI: _openai,
    Listing.LM_STUDIO: _lm_studio,
    Listing.OLLAMA: _ollama,
}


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
        route = schema.match(self._routes, name)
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
        if not may_list(target):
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

    async def pass_through(self, target: Target, request: http.RawRequest, caller: Caller) -> UpstreamResponse:
        """For what is not a conversation. Most rerankers have an API of their own, which LiteLLM translates."""
        body = request.body if isinstance(request.body, dict) else None
        if target.takes_http:
            response = await http.send(self._direct, target, request, caller)
        elif request.path == "rerank" and body is not None:
            response = await self._litellm.send(target, "rerank", body, caller)
        else:
            raise ProxyError(400, "cannot_bridge", http.why_unreachable(target, f"/v1/{request.path}"))
        response = without_keys(response, target, caller, body)
        is_events = any(name == "content-type" and "event-stream" in value for name, value in response.headers)
        return unless_stalled(response, target) if is_events else response

    async def _look_up(self, target: Target, caller: Caller) -> None:
        key = _listing_key(target, caller)
        listed = await listed_window(self._direct, target, caller)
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


# Loads the settings, and checks that each route leads to a provider.


def load_settings(source: Path | Mapping[str, Any] | None, environment: Mapping[str, str] = os.environ) -> Settings:
    """`source` is a YAML file, or a mapping of the same shape. None means ./proxy.yaml, or else the built-in defaults.

    Raises UsageError, with a line for each wrong setting.
    """
    fault_of = partial(targets.fault_of, environment=environment)
    if isinstance(source, Mapping):
        settings = loader.load_mapping(source, environment, fault_of)
    else:
        settings = loader.load(source, environment, fault_of)
    if settings.passthrough:
        _check_passthrough(settings, settings.passthrough, environment)
    return settings


def _check_passthrough(settings: Settings, name: str, environment: Mapping[str, str]) -> None:
    route = schema.match(settings.routes, name)
    assert route, "the loader has checked that a route serves it"
    try:
        target = targets.resolve(route, name, environment)
    except ProxyError as error:
        raise UsageError(f"passthrough: {error.message}") from None
    if not target.takes_http:
        raise UsageError(f"passthrough: {http.why_unreachable(target, 'files and batches')}")
