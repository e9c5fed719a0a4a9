"""Asks a server for the window that it has loaded a model with."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from context_proxy.planning.budget import Window
from context_proxy.providers.catalog import Listing
from context_proxy.providers.direct import NETWORK_ERRORS, DirectTransport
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


async def listed_window(transport: DirectTransport, target: Target) -> Listed:
    server = _Server(transport, target)
    try:
        async with asyncio.timeout(_SECONDS):
            for listing in target.traits.listings:
                listed = await _READERS[listing](server)
                if listed != Listed():
                    return listed._replace(listing=listing)
    except NETWORK_ERRORS:
        pass  # the request that follows will meet the same failure, and report it
    return Listed()


class _Server:
    def __init__(self, transport: DirectTransport, target: Target) -> None:
        self._transport = transport
        self._target = target
        self.model = target.model

    async def ask(self, path: str, body: Object | None = None) -> Object:
        """Empty if the server has no such endpoint."""
        method, data = ("POST", jsonio.dumps(body)) if body else ("GET", None)
        response = await self._transport.request(method, self._target, path, Caller(tenant=""), data=data)
        try:
            return as_object(jsonio.loads(await response.read()))
        except ValueError:
            return {}


async def _openai(server: _Server) -> Listed:
    models = as_objects((await server.ask("models")).get("data"))
    # A server with one model answers to any name.
    model = models[0] if len(models) == 1 else _named(models, "id", [server.model])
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
