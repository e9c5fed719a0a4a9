"""Reading a request, and writing JSON."""

from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from typing import Any
from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope

from context_proxy.errors import ProxyError, invalid
from context_proxy.protocols.adapter import ProtocolAdapter
from context_proxy.protocols.registry import ADAPTERS
from context_proxy.text import jsonio

_JSON_HEADERS = {"cache-control": "no-store", "x-content-type-options": "nosniff"}
_BYTES_PER_MB = 2**20
_MAX_PATH_CHARACTERS = 200
LARGEST_NUMBER = 10**9


def json_response(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    all_headers = {**_JSON_HEADERS, **(headers or {})}
    return Response(jsonio.dumps(value), status_code=status, headers=all_headers, media_type="application/json")


def json_stream(chunks: AsyncIterator[bytes]) -> Response:
    """A failure on the way breaks the connection, which no client takes for a proper end."""
    return StreamingResponse(chunks, headers=_JSON_HEADERS, media_type="application/json")


def adapter_for(scope: Scope) -> ProtocolAdapter:
    """The protocol whose errors the caller can read. Some paths, such as /v1/files, belong to both providers."""
    is_anthropic = any(name == b"anthropic-version" for name, _ in scope["headers"])
    return ADAPTERS["messages" if is_anthropic or scope["path"].startswith("/v1/messages") else "chat"]


def describe_call(scope: Scope) -> str:
    """The method and path, quoted so that they cannot break a line of the log. A query may hold a key."""
    return f"{scope['method']} {quote(scope['path'], errors='replace')}"[:_MAX_PATH_CHARACTERS]


async def read_body(headers: Mapping[str, str], receive: Receive, most_mb: float) -> bytes:
    return b"".join([chunk async for chunk in body_chunks(headers, receive, most_mb)])


def body_chunks(headers: Mapping[str, str], receive: Receive, most_mb: float) -> AsyncGenerator[bytes, None]:
    """What the headers show to be wrong is raised at once, before any of the body is asked for."""
    encoding = headers.get("content-encoding", "identity")
    if encoding != "identity":
        raise ProxyError(415, "unsupported_encoding", f"The Content-Encoding {encoding[:20]!r} is not supported.")

    declared = headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > most_mb * _BYTES_PER_MB:
        raise _too_large(most_mb)
    return _counted_chunks(receive, most_mb)


async def _counted_chunks(receive: Receive, most_mb: float) -> AsyncGenerator[bytes, None]:
    """A chunked body declares no length, so the bytes are counted as well."""
    size = 0
    while True:
        message = await receive()
        if message["type"] != "http.request":
            raise ProxyError(499, "client_left", "The client closed the connection.")
        chunk = message.get("body", b"")
        size += len(chunk)
        if size > most_mb * _BYTES_PER_MB:
            raise _too_large(most_mb)
        yield chunk
        if not message.get("more_body"):
            return


def query_number(request: Request, name: str, *, default: int, lowest: int = 0, highest: int = LARGEST_NUMBER) -> int:
    text = request.query_params.get(name, str(default))
    is_number = text.removeprefix("-").isdecimal() and len(text) < 12
    if not is_number or not lowest <= int(text) <= highest:
        raise invalid(name, f"must be a whole number from {lowest} to {highest}")
    return int(text)


def _too_large(most_mb: float) -> ProxyError:
    return ProxyError(413, "request_too_large", f"The request body is over {most_mb:g} MB, set by server.max_body_mb.")
