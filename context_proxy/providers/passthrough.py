"""Sends a request that is not a conversation to a provider's own HTTP API, and hands the reply on unparsed.

The route's timeout covers the wait for the reply, and each silence in it or in a streamed upload. So a large file may
take any time, as long as it keeps moving.
"""

import asyncio
import io
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import IO, NamedTuple

import aiohttp

from context_proxy.errors import invalid
from context_proxy.providers import http, wire
from context_proxy.providers.spans import traced_passthrough
from context_proxy.providers.upstream import Caller, Target, UpstreamResponse
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object

_MAX_ERROR_BYTES = 2**20


class FormFile(NamedTuple):
    content: IO[bytes]
    name: str
    content_type: str


Form = list[tuple[str, str | FormFile]]  # the parts of a multipart body, in order; a name may repeat


class RawRequest(NamedTuple):
    method: str
    path: str  # relative to the provider's API base, like "audio/speech"
    body: Object | Form | AsyncIterator[bytes] | None
    headers: Mapping[str, str] = {}
    query: str = ""


async def send(
    transport: http.DirectTransport, target: Target, request: RawRequest, caller: Caller
) -> UpstreamResponse:
    """A success has `chunks`, and an error has `body`. Raises UpstreamError if no reply comes."""
    sending = partial(_send, transport, target, request)
    names_model = isinstance(request.body, dict | list)  # an account's request is not parsed
    return await traced_passthrough(sending, target, caller, path=request.path, names_model=names_model)


async def _send(
    transport: http.DirectTransport, target: Target, request: RawRequest, caller: Caller
) -> UpstreamResponse:
    wire.demand_key(target, caller)
    try:
        async with asyncio.timeout(target.route.timeout) as deadline:

            def extend_deadline() -> None:
                deadline.reschedule(asyncio.get_running_loop().time() + target.route.timeout)

            data, headers = _encode(request, on_progress=extend_deadline)
            response = await transport.request(
                request.method, target, request.path, caller, data=data, headers=headers, query=request.query
            )
            reply_headers = wire.response_headers(response.headers.items())
            if response.status < 300:
                chunks = http.read_chunks(target, response)
                close = partial(http.close_reply, response, chunks)
                return UpstreamResponse(response.status, reply_headers, chunks=chunks, close=close)
            error = await _read_error(response)
    except http.NETWORK_ERRORS as cause:
        raise http.failure(target, cause) from None
    if response.status < 400 and not target.route.is_transparent:  # a program follows its own provider's redirects
        raise wire.redirected(target, response.status)
    return UpstreamResponse(response.status, reply_headers, body=error)


def why_unreachable(target: Target, what: str) -> str:
    return (
        f"The route '{target.route.name}' is reached only through LiteLLM, which cannot pass {what} on unchanged. "
        "If its provider has an OpenAI-compatible API, give a route that api_base and a model like openai/NAME."
    )


def _encode(request: RawRequest, on_progress: Callable[[], None]) -> tuple[aiohttp.Payload | None, Mapping[str, str]]:
    body = request.body
    payload: aiohttp.Payload
    if body is None:
        return None, request.headers
    if isinstance(body, dict):
        payload = aiohttp.BytesIOPayload(io.BytesIO(jsonio.dumps(body)), disposition=None)
        content_type = "application/json"
    elif isinstance(body, list):
        payload = _multipart(body)
        content_type = payload.content_type
    else:
        payload = aiohttp.AsyncIterablePayload(_reporting(body, on_progress))
        content_type = payload.content_type
    return payload, {"content-type": content_type, **request.headers}


def _multipart(form: Form) -> aiohttp.Payload:
    # Quoting would turn the name `image[]` into `image%5B%5D`, which providers do not undo.
    data = aiohttp.FormData(quote_fields=False, default_to_multipart=True)
    for name, value in form:
        try:
            if isinstance(value, str):
                data.add_field(name, value)
            else:
                data.add_field(name, value.content, filename=value.name, content_type=value.content_type)
        except ValueError:
            raise invalid(name[:100], "has a control character in its name, its file's name or its type") from None
    return data()


async def _reporting(chunks: AsyncIterator[bytes], on_progress: Callable[[], None]) -> AsyncIterator[bytes]:
    async for chunk in chunks:
        # A provider may answer before the upload ends, and there is then no deadline left to extend.
        with suppress(RuntimeError):
            on_progress()
        yield chunk


async def _read_error(response: aiohttp.ClientResponse) -> bytes:
    """Whole, because a key that is split between two chunks would escape redaction."""
    async with response:
        try:
            return await response.content.readexactly(_MAX_ERROR_BYTES)
        except asyncio.IncompleteReadError as ended:
            return ended.partial
