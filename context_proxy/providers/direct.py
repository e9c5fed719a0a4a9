"""The direct relay, for upstreams that already speak the client's protocol. It changes the model name and the key."""

import asyncio
import io
import os
import time
from collections.abc import AsyncGenerator
from functools import cache, partial
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp

from context_proxy import __version__
from context_proxy.errors import UpstreamError
from context_proxy.planning.budget import Window
from context_proxy.providers import wire
from context_proxy.providers.targets import OPENAI_BASE
from context_proxy.providers.upstream import Caller, Target, UpstreamResponse
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object, as_count, as_object, as_objects

_PATHS = {"chat": "chat/completions", "responses": "responses", "messages": "messages", "embeddings": "embeddings"}
_WINDOW_FIELDS = (
    *("n_ctx", "max_model_len", "loaded_context_length", "context_length", "context_window"),
    *("max_context_length", "max_input_tokens"),
)
# An idle connection is dropped before the server would drop it: local servers do so after five seconds.
_IDLE_SECONDS = {"http": 4, "https": 50}
_CONNECT_SECONDS = 10


class DirectTransport:
    def __init__(self) -> None:
        self._sessions: dict[str, aiohttp.ClientSession] = {}

    async def close(self) -> None:
        for session in self._sessions.values():
            await session.close()

    async def send(self, target: Target, protocol: str, body: Object, caller: Caller) -> UpstreamResponse:
        key, seconds = wire.key_for(target, caller), target.route.timeout
        body = {**body, "model": target.model}
        try:
            async with asyncio.timeout(seconds):
                response = await self._request(target, _PATHS[protocol], caller, jsonio.dumps(body))
                headers = wire.response_headers(response.headers.items())
                if response.status == 200 and _is_stream(response, body):
                    chunks = _chunks(target, response, key)
                    return UpstreamResponse(200, headers, chunks=chunks, close=partial(_close, response, chunks))
                content = await response.read()
        except (TimeoutError, aiohttp.ClientError, OSError) as error:
            raise _failure(target, error) from None
        if 300 <= response.status < 400:
            raise wire.unreachable(target, f"it redirects with {response.status}, and a key is never sent elsewhere")
        return UpstreamResponse(
            response.status, headers, content if response.status == 200 else wire.redact(content, key)
        )

    async def listed_window(self, target: Target) -> Window | None:
        try:
            async with asyncio.timeout(3):
                response = await self._request(target, "models", Caller(""), None)
                models = as_objects(as_object(jsonio.loads(await response.read())).get("data"))
        except (TimeoutError, aiohttp.ClientError, OSError, ValueError):
            return None
        # A server with one model answers to any name.
        model = models[0] if len(models) == 1 else next((m for m in models if m.get("id") == target.model), {})
        fields = {**model, **as_object(model.get("meta"))}
        sizes = (as_count(fields.get(name)) for name in _WINDOW_FIELDS)
        return next((Window(size) for size in sizes if size), None)

    async def _request(self, target: Target, path: str, caller: Caller, data: bytes | None) -> aiohttp.ClientResponse:
        headers = {"content-type": "application/json", **wire.request_headers(target, caller)}
        key = caller.provider_key if target.route.forward_key else target.api_key
        if path == "messages" or target.provider == "anthropic":
            headers.setdefault("anthropic-version", "2023-06-01")
            headers.update({"x-api-key": key} if key else {})
        if key and target.provider != "anthropic":
            headers["authorization"] = f"Bearer {key}"
        scheme, proxy = _way_to(target.api_base or OPENAI_BASE)
        return await self._session(scheme).request(
            "GET" if data is None else "POST",
            f"{target.api_base}/{path}",
            data=_large(data) if data and len(data) > 2**20 else data,
            headers=headers,
            proxy=proxy,
            allow_redirects=False,
        )

    def _session(self, scheme: str) -> aiohttp.ClientSession:
        if scheme not in self._sessions:
            self._sessions[scheme] = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS.get(scheme, 4)),
                cookie_jar=aiohttp.DummyCookieJar(),  # one tenant's cookies must not reach another's requests
                timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS),
                headers={"user-agent": f"context-proxy/{__version__}"},
            )
        return self._sessions[scheme]


def _large(data: bytes) -> aiohttp.Payload:
    """aiohttp warns of a large body that is not a file."""
    return aiohttp.BytesIOPayload(io.BytesIO(data), disposition=None)


@cache
def _way_to(api_base: str) -> tuple[str, str | None]:
    """The scheme, and the HTTP proxy that the environment names. aiohttp would look it up in a thread on every call."""
    url = urlsplit(api_base)
    local = url.hostname in ("localhost", "127.0.0.1", "::1")
    return url.scheme, None if local or proxy_bypass(url.netloc) else getproxies().get(url.scheme)


def _is_stream(response: aiohttp.ClientResponse, body: Object) -> bool:
    kind = response.headers.get("content-type", "")
    return "event-stream" in kind or (bool(body.get("stream")) and "json" not in kind and "html" not in kind)


class _Watchdog:
    """One timer that watches a stream for silence. aiohttp's own would be set again for every chunk."""

    def __init__(self, content: aiohttp.StreamReader, seconds: float) -> None:
        self._content, self._seconds = content, seconds
        self.since: float | None = None  # None while it is the client that is slow
        self._look()

    def _look(self) -> None:
        if (left := self._seconds - (time.monotonic() - self.since if self.since else 0)) <= 0:
            self._content.set_exception(TimeoutError())
        else:
            self.timer = asyncio.get_running_loop().call_later(left, self._look)


async def _chunks(target: Target, response: aiohttp.ClientResponse, key: str | None) -> AsyncGenerator[bytes, None]:
    watchdog = _Watchdog(response.content, target.route.timeout)
    try:
        while True:
            watchdog.since = time.monotonic()
            if not (chunk := await response.content.readany()):
                return
            watchdog.since = None
            yield wire.redact(chunk, key) if b'"error"' in chunk else chunk
    except (TimeoutError, aiohttp.ClientError, OSError) as error:
        raise _failure(target, error) from None
    finally:
        watchdog.timer.cancel()


async def _close(response: aiohttp.ClientResponse, chunks: AsyncGenerator[bytes, None]) -> None:
    response.release()  # this closes a connection whose reply is unfinished
    await chunks.aclose()


def _failure(target: Target, error: Exception) -> UpstreamError:
    if isinstance(error, aiohttp.ConnectionTimeoutError):
        return wire.unreachable(target, f"no connection in {_CONNECT_SECONDS} seconds")
    if isinstance(error, TimeoutError):
        return wire.timed_out(target)
    number = getattr(error, "errno", None)
    plain = isinstance(number, int) and number > 1 and not isinstance(error, aiohttp.ClientSSLError)
    return wire.unreachable(target, os.strerror(number or 0) if plain else type(error).__name__)
