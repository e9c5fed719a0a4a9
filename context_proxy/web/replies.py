"""The replies that the proxy makes itself: JSON, errors in the caller's protocol, and why a path is not served."""

from collections.abc import AsyncIterator, Mapping
from typing import Any
from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from context_proxy.errors import ProxyError, invalid
from context_proxy.protocols import ADAPTERS
from context_proxy.protocols.base import ProtocolAdapter
from context_proxy.text import jsonio

_JSON_HEADERS = {"cache-control": "no-store", "x-content-type-options": "nosniff"}
_MAX_PATH_CHARACTERS = 200
LARGEST_NUMBER = 10**9

# Why a path of OpenAI's or Anthropic's SDK is not served, by its segment after /v1.
_REASONS = {
    "It administers the provider's account, which no caller of the proxy may do.": (
        *("organization", "organizations", "projects", "api_keys", "usage", "dashboard", "compliance", "safety"),
        *("fine_tuning", "evals", "vaults", "webhook_endpoints", "webhook_event_types", "tunnels", "user_profiles"),
    ),
    "It keeps state at the provider, where the proxy can neither fold it nor keep tenants apart.": (
        *("assistants", "threads", "agents", "sessions", "chatkit", "containers", "environments", "skills"),
        *("videos", "memory_stores", "deployments", "deployment_runs", "dreams"),
    ),
    "The proxy carries no WebSocket or WebRTC session.": ("realtime", "live"),
}
_REASON_BY_SEGMENT = {segment: reason for reason, segments in _REASONS.items() for segment in segments}


def json_response(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    all_headers = {**_JSON_HEADERS, **(headers or {})}
    return Response(jsonio.dumps(value), status_code=status, headers=all_headers, media_type="application/json")


async def json_stream(chunks: AsyncIterator[bytes]) -> Response:
    """A failure to make the first chunk, as for lack of room, is still an ordinary error."""
    return _JsonStream(await anext(chunks), chunks)


class _JsonStream(Response):
    """A failure after the first chunk breaks the connection, which no client takes for a proper end.

    Starlette's StreamingResponse would read the chunks in another task, where they would not count as in flight.
    """

    def __init__(self, first: bytes, rest: AsyncIterator[bytes]) -> None:
        self.status_code, self.media_type, self.background = 200, "application/json", None
        self.init_headers(_JSON_HEADERS)
        self._first, self._rest = first, rest

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        chunk: bytes | None = self._first
        del self._first
        while chunk is not None and not await request.is_disconnected():
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
            chunk = await anext(self._rest, None)
        await send({"type": "http.response.body"})


def error_response(scope: Scope, error: ProxyError) -> Response:
    headers = {"retry-after": "1"} if error.status == 503 else None
    return json_response(adapter_for(scope).error(error), error.status, headers)


def adapter_for(scope: Scope) -> ProtocolAdapter:
    """The protocol whose errors the caller can read. Some paths, such as /v1/files, belong to both providers."""
    is_anthropic = any(name == b"anthropic-version" for name, _ in scope["headers"])
    return ADAPTERS["messages" if is_anthropic or scope["path"].startswith("/v1/messages") else "chat"]


def describe_call(scope: Scope) -> str:
    """The method and path, quoted so that they cannot break a line of the log. A query may hold a key."""
    return f"{scope['method']} {quote(scope['path'], errors='replace')}"[:_MAX_PATH_CHARACTERS]


def query_number(request: Request, name: str, *, default: int, lowest: int = 0, highest: int = LARGEST_NUMBER) -> int:
    text = request.query_params.get(name, str(default))
    is_number = text.removeprefix("-").isdecimal() and len(text) < 12
    if not is_number or not lowest <= int(text) <= highest:
        raise invalid(name, f"must be a whole number from {lowest} to {highest}")
    return int(text)


def unserved(scope: Scope, status: int) -> ProxyError:
    """`status` is the router's: 404, or 405 for a path that takes other methods."""
    return ProxyError(status, "unknown_route", f"There is no route {describe_call(scope)}. {_why(scope, status)}")


def _why(scope: Scope, status: int) -> str:
    if status == 405:
        return f"The proxy does not serve that path with {scope['method']}."
    match scope["path"].split("/"):
        case ["", "v1", segment, *_] if segment in _REASON_BY_SEGMENT:
            return f"{_REASON_BY_SEGMENT[segment]} Call the provider itself."
        case ["", "v1", segment, *_] if segment != "v1":
            return "It is not among the endpoints that the proxy serves or passes on."
        case _:
            return "An OpenAI client's base URL ends in /v1, and an Anthropic client's does not."
