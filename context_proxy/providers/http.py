"""The direct transport, for upstreams that already speak the client's protocol.

It changes only the model name and the key, and does not parse the reply. A stream is handed on chunk by chunk as it
arrives. The route's timeout covers the whole of a plain reply, but for a stream it covers each silence. A redirect is
never followed, because the key would go with it.
"""

import asyncio
import os
import time
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Mapping
from functools import cache, partial
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp

from context_proxy import __version__, limits
from context_proxy.errors import UpstreamError
from context_proxy.providers import wire
from context_proxy.providers.addresses import PATHS
from context_proxy.providers.spans import traced
from context_proxy.providers.upstream import Caller, Target, UpstreamResponse
from context_proxy.text import verbatim
from context_proxy.text.jsonio import Object

# An idle connection is dropped before the server would drop it: local servers do so after five seconds.
_IDLE_SECONDS = {"http": 4, "https": 50}
_CONNECT_SECONDS = 10
_LARGE_BODY_BYTES = 2**20  # a larger one is written in slices, since a copy of it all would hold the event loop
NETWORK_ERRORS = (TimeoutError, aiohttp.ClientError, OSError)


class DirectTransport:
    def __init__(self) -> None:
        self._sessions: dict[str, aiohttp.ClientSession] = {}

    async def close(self) -> None:
        for session in self._sessions.values():
            await session.close()

    @traced
    async def send(self, target: Target, protocol: str, body: Object, caller: Caller) -> UpstreamResponse:
        wire.demand_key(target, caller)
        body = {**body, "model": target.model}
        try:
            async with asyncio.timeout(target.route.timeout):
                response = await self._post(target, PATHS[protocol], caller, verbatim.pieces(body))
                headers = wire.response_headers(response.headers.items())
                if response.status == 200 and _is_stream(response, body):
                    chunks = read_chunks(target, response)
                    return UpstreamResponse(200, headers, chunks=chunks, close=partial(close_reply, response, chunks))
                content = await _read_whole(target, response, protocol)
        except NETWORK_ERRORS as error:
            raise failure(target, error) from None
        if 300 <= response.status < 400:
            raise wire.redirected(target, response.status)
        return UpstreamResponse(response.status, headers, body=content)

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
        url = address.url(
            path, model=target.model, query=query or (caller.query if target.route.is_transparent else "")
        )
        all_headers = {
            **({} if data is None else {"content-type": "application/json"}),
            **(headers or {}),
            **wire.direct_headers(target, path, caller),
        }
        scheme, proxy = _scheme_and_proxy(address.base)
        return await self._session(scheme).request(
            method, url, data=data, headers=all_headers, proxy=proxy, allow_redirects=False
        )

    async def _post(
        self, target: Target, path: str, caller: Caller, pieces: list[bytes | memoryview]
    ) -> aiohttp.ClientResponse:
        size = sum(map(len, pieces))
        if size <= _LARGE_BODY_BYTES:
            return await self.request("POST", target, path, caller, data=b"".join(pieces))
        headers = {"content-length": str(size)}
        return await self.request("POST", target, path, caller, data=_in_slices(pieces), headers=headers)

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
    most = limits.MAX_EMBEDDINGS_BYTES if protocol == "embeddings" else limits.MAX_REPLY_BYTES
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


async def read_chunks(target: Target, response: aiohttp.ClientResponse) -> AsyncGenerator[bytes, None]:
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
        raise failure(target, error) from None
    finally:
        watchdog.cancel()


async def close_reply(response: aiohttp.ClientResponse, chunks: AsyncGenerator[bytes, None]) -> None:
    response.release()  # this closes a connection whose reply is unfinished
    await chunks.aclose()


def failure(target: Target, error: Exception) -> UpstreamError:
    """The exception's own text is not used, because it gives the upstream's address away."""
    if isinstance(error, aiohttp.ConnectionTimeoutError):
        return wire.unreachable(target, f"no connection in {_CONNECT_SECONDS} seconds")
    if isinstance(error, TimeoutError):
        return wire.timed_out(target)
    # A failed DNS lookup has a negative number, and a TLS error has one of OpenSSL's, usually 1. Neither is an errno.
    number = getattr(error, "errno", None)
    if isinstance(number, int) and number > 1 and not isinstance(error, aiohttp.ClientSSLError):
        return wire.unreachable(target, os.strerror(number))
    return wire.unreachable(target, type(error).__name__)
