"""The direct transport, for upstreams that already speak the client's protocol, and for requests that are no turn.

It changes only the model name and the key, and does not parse the reply. A stream is handed on chunk by chunk as it
arrives. The route's timeout covers the whole of a plain reply, but for a stream it covers each silence. A redirect is
never followed, because the key would go with it.

The replies of both transports then pass two guards: `unless_stalled`, and that of redaction.py.
"""

import asyncio
import io
import os
import time
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Mapping
from contextlib import suppress
from functools import cache, partial
from typing import IO, NamedTuple
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp

from context_proxy import __version__, size_limits
from context_proxy.errors import UpstreamError, invalid
from context_proxy.immutable import replace
from context_proxy.protocols import sse
from context_proxy.providers import upstream
from context_proxy.providers.upstream import PATHS, Caller, Target, UpstreamResponse
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object

# An idle connection is dropped before the server would drop it: local servers do so after five seconds.
_IDLE_SECONDS = {"http": 4, "https": 50}
_CONNECT_SECONDS = 10
_LARGE_BODY_BYTES = 2**20  # a larger one is written in slices, since a copy of it all would hold the event loop
_MAX_ERROR_BYTES = 2**20
_UNREAD_SECONDS = 0.5
NETWORK_ERRORS = (TimeoutError, aiohttp.ClientError, OSError)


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


class DirectTransport:
    def __init__(self) -> None:
        self._sessions: dict[str, aiohttp.ClientSession] = {}

    async def close(self) -> None:
        for session in self._sessions.values():
            await session.close()

    async def send(self, target: Target, protocol: str, body: Object, caller: Caller) -> UpstreamResponse:
        upstream.demand_key(target, caller)
        body = {**body, "model": target.model}
        try:
            async with asyncio.timeout(target.route.timeout):
                data, framing = _in_one_or_slices(jsonio.pieces(body))
                response = await self.request("POST", target, PATHS[protocol], caller, data=data, headers=framing)
                headers = upstream.response_headers(response.headers.items())
                if response.status == 200 and _is_stream(response, body):
                    chunks = _read_chunks(target, response)
                    return UpstreamResponse(200, headers, chunks=chunks, close=partial(_close_reply, response, chunks))
                content = await _read_whole(target, response, protocol)
        except NETWORK_ERRORS as error:
            raise _failure(target, error) from None
        if 300 <= response.status < 400:
            raise upstream.redirected(target, response.status)
        return UpstreamResponse(response.status, headers, body=content)

    async def pass_through(self, target: Target, request: RawRequest, caller: Caller) -> UpstreamResponse:
        """A success has `chunks`, and an error has `body`. Raises UpstreamError if no reply comes.

        The route's timeout covers the wait for the reply, and each silence in it or in a streamed upload. So a large
        file may take any time, as long as it keeps moving.
        """
        upstream.demand_key(target, caller)
        try:
            async with asyncio.timeout(target.route.timeout) as deadline:

                def extend_deadline() -> None:
                    deadline.reschedule(asyncio.get_running_loop().time() + target.route.timeout)

                data, headers = _encode(request, on_progress=extend_deadline)
                response = await self.request(
                    request.method, target, request.path, caller, data=data, headers=headers, query=request.query
                )
                reply_headers = upstream.response_headers(response.headers.items())
                if response.status < 300:
                    chunks = _read_chunks(target, response)
                    close = partial(_close_reply, response, chunks)
                    return UpstreamResponse(response.status, reply_headers, chunks=chunks, close=close)
                error = await _read_error(response)
        except NETWORK_ERRORS as cause:
            raise _failure(target, cause) from None
        if response.status < 400 and not target.route.is_transparent:  # a program follows its own provider's redirects
            raise upstream.redirected(target, response.status)
        return UpstreamResponse(response.status, reply_headers, body=error)

    async def request(
        self,
        method: str,
        target: Target,
        path: str,
        caller: Caller,
        *,
        data: bytes | AsyncIterable[bytes | memoryview] | aiohttp.Payload | None = None,
        headers: Mapping[str, str] | None = None,
        query: str = "",
    ) -> aiohttp.ClientResponse:
        """`path` is relative to the API's base, or with a leading slash to the server's root. Raises NETWORK_ERRORS."""
        address = target.address
        assert address, "only LiteLLM knows where this provider is"
        if target.route.is_transparent:
            query = query or caller.query
        url = address.url(path, model=target.model, query=query)
        all_headers = {
            **({} if data is None else {"content-type": "application/json"}),
            **(headers or {}),
            **upstream.direct_headers(target, path, caller),
        }
        scheme, proxy = _scheme_and_proxy(address.base)
        return await self._session(scheme).request(
            method, url, data=data, headers=all_headers, proxy=proxy, allow_redirects=False
        )

    def _session(self, scheme: str) -> aiohttp.ClientSession:
        if scheme not in self._sessions:
            idle_seconds = _IDLE_SECONDS.get(scheme, _IDLE_SECONDS["http"])
            self._sessions[scheme] = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=idle_seconds),
                cookie_jar=aiohttp.DummyCookieJar(),  # one tenant's cookies must not reach another's requests
                timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS),
                headers={"user-agent": f"context-proxy/{__version__}"},
            )
        return self._sessions[scheme]


def _in_one_or_slices(pieces: list[bytes | memoryview]) -> tuple[bytes | AsyncIterator[memoryview], dict[str, str]]:
    """A body, and the headers that it needs."""
    size = sum(map(len, pieces))
    if size <= _LARGE_BODY_BYTES:
        return b"".join(pieces), {}
    return _in_slices(pieces), {"content-length": str(size)}


async def _in_slices(pieces: list[bytes | memoryview]) -> AsyncIterator[memoryview]:
    for piece in pieces:
        for start in range(0, len(piece), _LARGE_BODY_BYTES):
            yield memoryview(piece)[start : start + _LARGE_BODY_BYTES]
            await asyncio.sleep(0)  # a socket that keeps up never makes the writer wait


@cache
def _scheme_and_proxy(api_base: str) -> tuple[str, str | None]:
    """The HTTP proxy is the one that the environment names. aiohttp would look it up in a thread on every call."""
    url = urlsplit(api_base)
    if url.hostname in ("localhost", "127.0.0.1", "::1") or proxy_bypass(url.netloc):
        return url.scheme, None
    return url.scheme, getproxies().get(url.scheme)


def _is_stream(response: aiohttp.ClientResponse, body: Object) -> bool:
    content_type = response.headers.get("content-type", "")
    if "event-stream" in content_type:
        return True
    # Some servers label a stream as plain text, or not at all.
    return bool(body.get("stream")) and "json" not in content_type and "html" not in content_type


async def _read_whole(target: Target, response: aiohttp.ClientResponse, protocol: str) -> bytes:
    most = size_limits.MAX_EMBEDDINGS_BYTES if protocol == "embeddings" else size_limits.MAX_REPLY_BYTES
    chunks = []
    size = 0
    async with response:
        while chunk := await response.content.readany():
            size += len(chunk)
            if size > most:
                problem = f"The reply on the route '{target.route.name}' is over {most / 2**20:g} MB."
                raise UpstreamError(502, "upstream_invalid_reply", problem)
            chunks.append(chunk)
    return b"".join(chunks)


class _Watchdog:
    """Fails a read that has waited too long for the provider.

    aiohttp's read timeout would cancel a timer and set another for every chunk. This keeps one timer, and when it
    fires, sets it again for whatever time the current read has left.
    """

    def __init__(self, content: aiohttp.StreamReader, seconds: float) -> None:
        self._content = content
        self._seconds = seconds
        self.waiting_since: float | None = None  # None between reads, when it is the client that takes the time
        self._check()

    def cancel(self) -> None:
        self._timer.cancel()

    def _check(self) -> None:
        remaining = self._seconds
        if self.waiting_since is not None:
            remaining -= time.monotonic() - self.waiting_since
        if remaining <= 0:
            self._content.set_exception(TimeoutError())
        else:
            self._timer = asyncio.get_running_loop().call_later(remaining, self._check)


async def _read_chunks(target: Target, response: aiohttp.ClientResponse) -> AsyncGenerator[bytes, None]:
    watchdog = _Watchdog(response.content, target.route.timeout)
    try:
        while True:
            watchdog.waiting_since = time.monotonic()
            chunk = await response.content.readany()
            watchdog.waiting_since = None
            if not chunk:
                return
            yield chunk
    except NETWORK_ERRORS as error:
        raise _failure(target, error) from None
    finally:
        watchdog.cancel()


async def _close_reply(response: aiohttp.ClientResponse, chunks: AsyncGenerator[bytes, None]) -> None:
    response.release()  # this closes a connection whose reply is unfinished
    await chunks.aclose()


def _failure(target: Target, error: Exception) -> UpstreamError:
    """The exception's own text is not used, because it gives the upstream's address away."""
    if isinstance(error, aiohttp.ConnectionTimeoutError):
        return upstream.unreachable(target, f"no connection in {_CONNECT_SECONDS} seconds")
    if isinstance(error, TimeoutError):
        return upstream.timed_out(target)
    # A failed DNS lookup has a negative number, and a TLS error has one of OpenSSL's, usually 1. Neither is an errno.
    number = getattr(error, "errno", None)
    if isinstance(number, int) and number > 1 and not isinstance(error, aiohttp.ClientSSLError):
        return upstream.unreachable(target, os.strerror(number))
    return upstream.unreachable(target, type(error).__name__)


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


def unless_stalled(response: UpstreamResponse, target: Target) -> UpstreamResponse:
    """Ends a stream of events that only keeps its connection alive. The transports time only silences."""
    return response if response.chunks is None else replace(response, chunks=_Watched(response.chunks, target))


class _Watched(AsyncIterator[bytes]):
    """Parsing every event would double the cost of relaying it. So after an event that says something, the stream
    passes unread for a moment, and the route's timeout counts from then. Only time spent waiting for the provider does.
    """

    def __init__(self, chunks: AsyncIterator[bytes], target: Target) -> None:
        self._chunks = chunks
        self._route = target.route
        self._waited = -_UNREAD_SECONDS
        self._reader = sse.Reader()

    async def __anext__(self) -> bytes:
        started = time.monotonic()
        chunk = await anext(self._chunks)
        self._waited += time.monotonic() - started
        if self._waited < 0:
            return chunk
        # An event whose start passed unread has no data here, and so says nothing.
        if not all(map(sse.says_nothing, self._reader.feed(chunk))):
            self._waited, self._reader = -_UNREAD_SECONDS, sse.Reader()
        elif self._waited > self._route.timeout:
            problem = f"The provider of the route '{self._route.name}' sent only keep-alives"
            limit = f"for {self._route.timeout:g} seconds. The route's timeout sets that limit."
            raise UpstreamError(504, "upstream_timeout", f"{problem} {limit}")
        return chunk
