"""Reading a body and writing JSON."""

from collections.abc import Mapping
from typing import Any

from starlette.responses import Response
from starlette.types import Receive

from context_proxy.errors import ProxyError
from context_proxy.text import jsonio


def json_response(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    fixed = {"cache-control": "no-store", "x-content-type-options": "nosniff"}
    return Response(jsonio.dumps(value), status, {**fixed, **(headers or {})}, "application/json")


async def read_body(headers: Mapping[str, str], receive: Receive, most_mb: float) -> bytes:
    if (encoding := headers.get("content-encoding", "identity")) != "identity":
        raise ProxyError(415, "unsupported_encoding", f"The Content-Encoding {encoding[:20]!r} is not supported.")
    most, declared = most_mb * 2**20, headers.get("content-length", "")
    chunks, size = [], 0
    while not (declared.isdecimal() and int(declared) > most) and size <= most:
        message = await receive()
        if message["type"] != "http.request":
            raise ProxyError(499, "client_left", "The client closed the connection.")
        chunks.append(message.get("body", b""))
        size += len(chunks[-1])
        if not message.get("more_body") and size <= most:
            return b"".join(chunks)
    raise ProxyError(413, "request_too_large", f"The request body is over {most_mb:g} MB, set by server.max_body_mb.")
