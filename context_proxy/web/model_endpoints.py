"""The endpoints that call a model. They speak ASGI directly, since every request's overhead counts."""

import asyncio
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from starlette.routing import Route as Endpoint
from starlette.types import ASGIApp, Receive, Scope, Send

from context_proxy.errors import ProxyError
from context_proxy.gateway.client import ClientRequest, ResponseWriter
from context_proxy.gateway.gateway import Gateway
from context_proxy.prompt.draft import new_request_id
from context_proxy.protocols.base import ProtocolAdapter
from context_proxy.protocols.registry import ADAPTERS
from context_proxy.providers.upstream import Caller, Headers
from context_proxy.telemetry import tracing
from context_proxy.telemetry.observer import Observer, RequestTrace
from context_proxy.text import jsonio
from context_proxy.web.access import Access
from context_proxy.web.bodies import Bodies
from context_proxy.web.connection import limit_unread
from context_proxy.web.draining import report_cut_short
from context_proxy.web.replies import adapter_for

Handler = Callable[[ClientRequest, ResponseWriter], Awaitable[None]]


def model_endpoints(gateway: Gateway, access: Access, observer: Observer, bodies: Bodies) -> list[Endpoint]:
    def endpoint(path: str, name: str, adapter: ProtocolAdapter, handler: Handler) -> Endpoint:
        app = _ModelEndpoint(name, adapter, handler, access=access, observer=observer, bodies=bodies)
        return Endpoint(path, app, methods=["POST"])

    return [
        endpoint("/v1/chat/completions", "chat", ADAPTERS["chat"], gateway.converse),
        endpoint("/v1/responses", "responses", ADAPTERS["responses"], gateway.converse),
        endpoint("/v1/responses/compact", "compact", ADAPTERS["responses"], gateway.compact),
        endpoint("/v1/messages", "messages", ADAPTERS["messages"], gateway.converse),
        endpoint("/v1/embeddings", "embeddings", ADAPTERS["chat"], gateway.embed),
    ]


class Shortcut:
    """Takes a POST straight to its model endpoint, which handles its own errors and needs no more of the framework."""

    def __init__(self, app: ASGIApp, endpoints: Sequence[Endpoint]) -> None:
        self._app = app
        self._by_path = {endpoint.path: endpoint.app for endpoint in endpoints}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope.get("method") == "POST":
            app = self._by_path.get(scope["path"], app)
        await app(scope, receive, send)


class AsgiWriter:
    """The ResponseWriter of one request."""

    def __init__(self, send: Send, trace: RequestTrace) -> None:
        self._send = send
        self._trace = trace
        self.arrived = time.perf_counter()
        self.started = False
        self.finished = False

    def restart_clock(self) -> None:
        """Once the body is read: a slow upload is not the proxy's latency."""
        self.arrived = time.perf_counter()

    async def start(self, status: int, headers: Headers, length: int | None) -> None:
        self.started = True
        trace = self._trace
        trace.status = status
        trace.added_seconds = time.perf_counter() - self.arrived - trace.upstream_seconds
        headers = [*headers, ("x-request-id", trace.id)]
        if trace.conversation:
            headers.append(("x-conversation-id", trace.conversation))
        if length is not None:
            headers.append(("content-length", str(length)))
        raw = [(name.encode("latin-1"), value.encode("utf-8", "surrogateescape")) for name, value in headers]
        await self._send({"type": "http.response.start", "status": status, "headers": raw})

    async def write(self, data: bytes, last: bool) -> None:
        if self.finished:
            return  # a shutdown may interrupt a request after its last byte
        self.finished = last
        await self._send({"type": "http.response.body", "body": data, "more_body": not last})


class TracedEndpoint(ABC):
    """Admits the caller, answers any failure with an error, and reports each request to the log and the metrics."""

    def __init__(self, name: str, *, access: Access, observer: Observer) -> None:
        self._name = name
        self._access = access
        self._observer = observer

    @abstractmethod
    async def serve(
        self, scope: Scope, receive: Receive, caller: Caller, trace: RequestTrace, writer: AsgiWriter
    ) -> None: ...

    def error_adapter(self, scope: Scope) -> ProtocolAdapter:
        return adapter_for(scope)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        trace = RequestTrace(new_request_id(), self._name)
        tracing.current().follow(trace)
        writer = AsgiWriter(send, trace)
        try:
            caller = self._access.admit(scope).caller
            trace.tenant = caller.tenant
            await self.serve(scope, receive, caller, trace, writer)
        except ProxyError as error:
            await self._refuse(scope, writer, trace, error)
        except asyncio.CancelledError:
            await self._refuse(scope, writer, trace, report_cut_short(self._observer, trace.route))
        except Exception:
            logging.getLogger("context_proxy").exception("Request %s failed.", trace.id)
            problem = f"The proxy failed. Its log has the cause, under {trace.id}."
            await self._refuse(scope, writer, trace, ProxyError(500, "internal_error", problem))
        finally:
            trace.seconds = time.perf_counter() - writer.arrived
            self._observer.request(trace)

    async def _refuse(self, scope: Scope, writer: AsgiWriter, trace: RequestTrace, error: ProxyError) -> None:
        trace.error = error.code
        if writer.started:
            return  # the server breaks the connection, which no client takes for a proper end
        body = jsonio.dumps(self.error_adapter(scope).error(error))
        headers = [("content-type", "application/json")]
        if error.status == 503:
            headers.append(("retry-after", "1"))
        await writer.start(error.status, headers, len(body))
        await writer.write(body, last=True)


class _ModelEndpoint(TracedEndpoint):
    def __init__(
        self,
        name: str,
        adapter: ProtocolAdapter,
        handler: Handler,
        *,
        access: Access,
        observer: Observer,
        bodies: Bodies,
    ) -> None:
        super().__init__(name, access=access, observer=observer)
        self._adapter = adapter
        self._handler = handler
        self._bodies = bodies

    def error_adapter(self, scope: Scope) -> ProtocolAdapter:
        return self._adapter

    async def serve(
        self, scope: Scope, receive: Receive, caller: Caller, trace: RequestTrace, writer: AsgiWriter
    ) -> None:
        async with self._bodies.read(caller, receive) as body:
            writer.restart_clock()
            client = ClientRequest(caller, self._adapter, body, trace, partial(limit_unread, scope))
            work = self._handler(client, writer)
            await until_the_client_leaves(work, trace, writer, receive)


async def until_the_client_leaves(
    work: Awaitable[None], trace: RequestTrace, writer: AsgiWriter, receive: Receive
) -> None:
    """A client that leaves cancels the work, which closes the provider's call and frees the conversation."""
    task = asyncio.current_task()
    assert task
    client_left = False

    async def watch() -> None:
        nonlocal client_left
        while (await receive())["type"] != "http.disconnect":
            pass
        if not writer.finished:
            client_left = True
            task.cancel()

    watcher = asyncio.create_task(watch())
    try:
        await work
    except asyncio.CancelledError:
        if not client_left or task.uncancel():
            raise  # the server is shutting down
        trace.status = 499
        trace.error = "client_left"
    finally:
        watcher.cancel()
