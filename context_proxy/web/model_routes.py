"""The routes that call a model. They speak ASGI directly, since every request's overhead counts."""

import asyncio
import logging
import secrets
import time
from collections.abc import Awaitable, Callable, Mapping

from starlette.types import ASGIApp, Receive, Scope, Send

from context_proxy.errors import ProxyError
from context_proxy.protocols.adapter import ProtocolAdapter
from context_proxy.providers.upstream import Headers
from context_proxy.service.means import Means
from context_proxy.service.turn import Call, ResponseWriter
from context_proxy.telemetry.observer import RequestTrace
from context_proxy.text import jsonio
from context_proxy.web.access import Access
from context_proxy.web.replies import read_body

Handler = Callable[[Call, ResponseWriter], Awaitable[None]]


class _Client:
    """The Sink of one request."""

    def __init__(self, send: Send, trace: RequestTrace) -> None:
        self._send, self._trace = send, trace
        self.arrived = time.perf_counter()
        self.started = self.finished = self.left = False

    async def start(self, status: int, headers: Headers, length: int | None) -> None:
        trace, self.started = self._trace, True
        trace.status = status
        trace.added_seconds = time.perf_counter() - self.arrived - trace.upstream_seconds
        headers = [*headers, ("x-request-id", trace.id)]
        headers += [("x-conversation-id", trace.conversation)] if trace.conversation else []
        headers += [] if length is None else [("content-length", str(length))]
        raw = [(name.encode("latin-1"), value.encode("utf-8", "surrogateescape")) for name, value in headers]
        await self._send({"type": "http.response.start", "status": status, "headers": raw})

    async def write(self, data: bytes, last: bool) -> None:
        self.finished = last
        await self._send({"type": "http.response.body", "body": data, "more_body": not last})

    async def cancel_on_leaving(self, receive: Receive, task: asyncio.Task[None]) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        if not self.finished:
            self.left = True
            task.cancel()


class ModelRoute:
    def __init__(self, means: Means, access: Access, name: str, adapter: ProtocolAdapter, handler: Handler) -> None:
        self._means, self._access, self._name, self._dialect, self._handler = means, access, name, adapter, handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        trace = RequestTrace(f"req_{secrets.token_hex(8)}", self._name)
        client = _Client(send, trace)
        try:
            caller = self._access.admit(scope).caller
            body = await read_body(caller.headers, receive, self._means.settings.server.max_body_mb)
            client.arrived = time.perf_counter()
            await self._until_the_client_leaves(Call(caller, self._dialect, body, trace), client, receive)
        except ProxyError as error:
            await self._refuse(client, trace, error)
        except Exception:
            logging.getLogger("context_proxy").exception("Request %s failed.", trace.id)
            problem = f"The proxy failed. Its log has the cause, under {trace.id}."
            await self._refuse(client, trace, ProxyError(500, "internal_error", problem))
        finally:
            trace.seconds = time.perf_counter() - client.arrived
            self._means.observer.request(trace)

    async def _until_the_client_leaves(self, call: Call, client: _Client, receive: Receive) -> None:
        task = asyncio.current_task()
        assert task
        watcher = asyncio.create_task(client.cancel_on_leaving(receive, task))
        try:
            await self._handler(call, client)
        except asyncio.CancelledError:
            if not client.left or task.uncancel():
                raise
            call.trace.status, call.trace.error = 499, "client_left"
        finally:
            watcher.cancel()

    async def _refuse(self, client: _Client, trace: RequestTrace, error: ProxyError) -> None:
        trace.error = error.code
        if not client.started:  # otherwise the server breaks the connection, which no client takes for an end
            body = jsonio.dumps(self._dialect.error(error))
            retry = [("retry-after", "1")] if error.status == 503 else []
            await client.start(error.status, [("content-type", "application/json"), *retry], len(body))
            await client.write(body, last=True)


class Shortcut:
    """Takes a POST straight to its model route, which handles its own errors and needs no more of the framework."""

    def __init__(self, app: ASGIApp, routes: Mapping[str, ModelRoute]) -> None:
        self._app, self._routes = app, {f"/v1/{path}": route for path, route in routes.items()}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = self._routes.get(scope["path"]) if scope.get("method") == "POST" else None
        await (route or self._app)(scope, receive, send)
