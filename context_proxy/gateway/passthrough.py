"""Requests that are not conversations. Each goes to one route, once, and nothing of it is stored.

A request that names a model goes to that model's route. One about files, batches and the like names none, and concerns
an account at a provider. It goes to the route that the setting `passthrough` names. Under `run`, a request for any
other path goes to the program's own provider.

A conversation with `X-Context-Bypass: true` goes as it is to its model's route. The store is neither read nor written.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from urllib.parse import quote, urlsplit

from context_proxy.errors import ProxyError, invalid, shutting_down
from context_proxy.gateway.relay import ClientRequest, ResponseWriter, send_whole, start_stream
from context_proxy.protocols import sse
from context_proxy.providers import routes
from context_proxy.providers.http import Form, RawRequest
from context_proxy.providers.routes import Providers
from context_proxy.providers.upstream import Target
from context_proxy.settings.schema import Route, Settings
from context_proxy.size_limits import check_name
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object, as_object, as_objects

MESSAGE_BATCHES = "messages/batches"
_MODERATION_MODEL = "omni-moderation-latest"  # what OpenAI uses when a request names none
_ADDED_HEADERS = [
    ("x-accel-buffering", "no"),  # or nginx would hold a stream back
    # A caller's file is served from the inspector's origin, so a browser must not run it.
    ("content-security-policy", "sandbox"),
    ("x-content-type-options", "nosniff"),
]

_NAMES_HISTORY = ("previous_response_id", "conversation")
_BYPASS_HEADERS = [("x-context-action", "none")]


class Passthrough:
    def __init__(self, providers: Providers, settings: Settings) -> None:
        self._providers = providers
        self._account_route = settings.passthrough
        self._route_names = [route.name for route in settings.routes if route.has_one_model]

    async def to_model(self, client: ClientRequest, path: str, body: Object | Form, writer: ResponseWriter) -> None:
        model = dict(body).get("model")
        if model is None and path == "moderations":
            target = self._moderator()
            if target.route.name == _MODERATION_MODEL:
                body = _with_model(body, target.model)
        else:
            client.trace.model = check_name("model", model)
            target = self._providers.resolve(client.trace.model)
            body = _with_model(body, target.model)
        await self._relay(client, target, RawRequest("POST", path, body), writer)

    async def to_account(self, client: ClientRequest, request: RawRequest, writer: ResponseWriter) -> None:
        if not self._account_route:
            message = (
                f"/v1/{request.path} belongs to an account at a provider, which every caller of this proxy would "
                "share. It is served only where the top-level setting `passthrough` names a route."
            )
            raise ProxyError(404, "passthrough_not_set", message)
        await self._relay(client, self._providers.resolve(self._account_route), request, writer)

    async def to_program_provider(
        self, route: Route, client: ClientRequest, request: RawRequest, writer: ResponseWriter
    ) -> None:
        """The request's path is the whole of it. The proxy's /v1 stands for the provider's API base."""
        target = routes.resolve(route, route.name, {})
        path = request.path.removeprefix("/v1/")
        if path.startswith("/"):
            path = urlsplit(target.api_base or "").path.removesuffix("/v1") + path
        await self._relay(client, target, request._replace(path=path), writer)

    def _moderator(self) -> Target:
        """The route for a moderation that names no model."""
        for target in self._resolvable(_MODERATION_MODEL, self._account_route, *self._route_names):
            if target.takes_http and target.protocols != ("messages",):
                return target
        message = f"No route leads to a provider that moderates. Name a model, or add a route '{_MODERATION_MODEL}'."
        raise ProxyError(404, "model_not_found", message, param="model")

    def _resolvable(self, *names: str | None) -> Iterator[Target]:
        for name in filter(None, names):
            with suppress(ProxyError):
                yield self._providers.resolve(name)

    async def _relay(self, client: ClientRequest, target: Target, request: RawRequest, writer: ResponseWriter) -> None:
        client.trace.route = target.route.name
        started = time.perf_counter()
        try:
            response = await self._providers.pass_through(target, request, client.caller)
        finally:
            client.trace.upstream_seconds = time.perf_counter() - started
        if response.chunks is None:
            await send_whole(writer, client.adapter, response, _ADDED_HEADERS)
            return
        try:
            chunks = response.chunks
            if request.path.startswith(MESSAGE_BATCHES) and not request.path.endswith("/results"):
                chunks = _with_own_results_urls(chunks)
            added = [header for header in _ADDED_HEADERS if header not in response.headers]
            await writer.start(response.status, [*response.headers, *added], None)
            async for chunk in chunks:
                await writer.write(chunk, last=False)
            await writer.write(b"", last=True)
        finally:
            if response.close:
                await response.close()


def _with_model(body: Object | Form, model: str) -> Object | Form:
    if isinstance(body, dict):
        return {**body, "model": model}
    return [("model", model), *(part for part in body if part[0] != "model")]


async def _with_own_results_urls(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Anthropic's SDKs fetch a batch's `results_url`, and would take the proxy's key to the provider's address.

    They resolve a path against their base URL, which holds behind any reverse proxy.
    """
    content = b"".join([chunk async for chunk in chunks])
    try:
        reply = as_object(jsonio.loads(content))
    except ValueError:
        reply = {}
    ended = [batch for batch in (reply, *as_objects(reply.get("data"))) if batch.get("results_url")]
    for batch in ended:
        batch["results_url"] = f"/v1/{MESSAGE_BATCHES}/{quote(str(batch.get('id')), safe='')}/results"
    yield jsonio.dumps(reply) if ended else content


async def bypass(
    providers: Providers, target: Target, endpoint: str, body: Object, client: ClientRequest, writer: ResponseWriter
) -> None:
    """`endpoint` is the client's protocol, or "compact"."""
    if endpoint == "compact" and not target.relays(endpoint):
        raise invalid("X-Context-Bypass", "cannot be used here: only the proxy could compact for this route")
    for field in _NAMES_HISTORY:
        if endpoint == "responses" and body.get(field) and not target.relays(endpoint):
            raise invalid(field, "cannot be used with X-Context-Bypass on this route, whose history only the proxy has")

    client.trace.action = "none"
    started = time.perf_counter()
    response = await providers.send(target, endpoint, body, client.caller)
    client.trace.upstream_seconds = time.perf_counter() - started
    try:
        if response.chunks is None:
            await send_whole(writer, client.adapter, response, _BYPASS_HEADERS)
        else:
            await start_stream(writer, response, _BYPASS_HEADERS)
            await _pass_on(response.chunks, client, writer)
    finally:
        if response.close:
            await response.close()


async def _pass_on(chunks: AsyncIterator[bytes], client: ClientRequest, writer: ResponseWriter) -> None:
    """Only whole events are passed on, so that an error event can follow any of them."""
    reader = sse.Reader()
    try:
        async for chunk in chunks:
            await writer.write(b"".join(event.raw for event in reader.feed(chunk)), last=False)
    except ProxyError as error:
        client.trace.error = error.code
        await writer.write(_error_event(client, error), last=True)
    except asyncio.CancelledError:
        await writer.write(_error_event(client, shutting_down()), last=True)  # for a client that is still there
        raise
    else:
        rest = reader.finish()
        await writer.write(rest.raw if rest else b"", last=True)


def _error_event(client: ClientRequest, error: ProxyError) -> bytes:
    return sse.encode(client.adapter.error(error), name=None if client.adapter.name == "chat" else "error")
