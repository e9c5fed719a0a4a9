"""Reading a body and writing JSON."""

from collections.abc import Mapping
from typing import Any

from starlette.responses import Response
from starlette.types import Receive

from context_proxy.errors import ProxyError
from context_proxy.text import jsonio

_JSON_HEADERS = {"cache-control": "no-store", "x-content-type-options": "nosniff"}
_BYTES_PER_MB = 2**20


def json_response(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    all_headers = {**_JSON_HEADERS, **(headers or {})}
    return Response(jsonio.dumps(value), status_code=status, headers=all_headers, media_type="application/json")


async def read_body(headers: Mapping[str, str], receive: Receive, most_mb: float) -> bytes:
    encoding = headers.get("content-encoding", "identity")
    if encoding != "identity":
        raise ProxyError(415, "unsupported_encoding", f"The Content-Encoding {encoding[:20]!r} is not supported.")

    limit = most_mb * _BYTES_PER_MB
    declared = headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > limit:
        raise _too_large(most_mb)

    # A chunked body declares no length, so the bytes are counted as well.
    chunks = []
    size = 0
    while True:
        message = await receive()
        if message["type"] != "http.request":
            raise ProxyError(499, "client_left", "The client closed the connection.")
        chunk = message.get("body", b"")
        chunks.append(chunk)
        size += len(chunk)
        if size > limit:
            raise _too_large(most_mb)
        if not message.get("more_body"):
            return b"".join(chunks)


def _too_large(most_mb: float) -> ProxyError:
    return ProxyError(413, "request_too_large", f"The request body is over {most_mb:g} MB, set by server.max_body_mb.")
