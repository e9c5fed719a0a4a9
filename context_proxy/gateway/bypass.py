"""`X-Context-Bypass: true`: the request goes to its route as it is, once, and the store is neither read nor written."""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping

from context_proxy.errors import ProxyError, invalid, shutting_down
from context_proxy.gateway.client import ClientRequest, ResponseWriter, send_whole, start_stream
from context_proxy.protocols import sse
from context_proxy.providers.routes import Providers
from context_proxy.providers.upstream import Target
from context_proxy.text.jsonio import Object

_VALUES = {"": False, "false": False, "0": False, "true": True, "1": True}
_NAMES_HISTORY = ("previous_response_id", "conversation")
_HEADERS = [("x-context-action", "none")]


def is_asked_for(headers: Mapping[str, str]) -> bool:
    """A misspelt value is refused, since its sender counts on nothing being stored."""
    value = _VALUES.get(headers.get("x-context-bypass", "").strip().lower())
    if value is None:
        raise invalid("X-Context-Bypass", "must be true or false")
    return value


async def relay(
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
            await send_whole(writer, client.adapter, response, _HEADERS)
        else:
            await start_stream(writer, response, _HEADERS)
            await _pass_on(response.chunks, client, writer)
    finally:
        if response.close:
            await response.close()


async def _pass_on(chunks: AsyncIterator[bytes], client: ClientRequest, writer: ResponseWriter) -> None:
    """Only whole events are passed on, so that an error event can follow any of them."""
    splitter = sse.Splitter()
    try:
        async for chunk in chunks:
            await writer.write(b"".join(event.raw for event in splitter.feed(chunk)), last=False)
    except ProxyError as error:
        client.trace.error = error.code
        await writer.write(_error_event(client, error), last=True)
    except asyncio.CancelledError:
        await writer.write(_error_event(client, shutting_down()), last=True)  # for a client that is still there
        raise
    else:
        rest = splitter.finish()
        await writer.write(rest.raw if rest else b"", last=True)


def _error_event(client: ClientRequest, error: ProxyError) -> bytes:
    return sse.encode(client.adapter.error(error), name=None if client.adapter.name == "chat" else "error")
