"""Asks a server for the window that it has loaded a model with, or a provider for the one that it lists."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple
from urllib.parse import quote, urlencode, urlsplit

from context_proxy.planning.budget import Window
from context_proxy.providers import wire
from context_proxy.providers.catalog import Api, Listing
from context_proxy.providers.http import NETWORK_ERRORS, DirectTransport
from context_proxy.providers.upstream import Caller, Target
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object, as_count, as_object, as_objects, as_text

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
    server = _Server(transport, target, wire.for_own_call(target, caller), _catalogue_query(caller))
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
