"""The endpoints that call a model, those that preview such a call, and the list of models.

Those that call a model speak ASGI directly, since every request's overhead counts.
"""

import asyncio
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route as Endpoint
from starlette.types import Receive, Scope, Send

from context_proxy.concurrency.tasks import run_sized
from context_proxy.engine.resent_bytes import parse_body
from context_proxy.errors import ContextLengthError, ProxyError, invalid
from context_proxy.gateway.gateway import Gateway, Preview
from context_proxy.gateway.relay import ClientRequest, ResponseWriter
from context_proxy.prompt.draft import new_request_id
from context_proxy.protocols import ADAPTERS
from context_proxy.protocols.base import ProtocolAdapter
from context_proxy.providers.routes import Providers
from context_proxy.providers.upstream import Caller, Headers
from context_proxy.settings.schema import Route
from context_proxy.size_limits import check_name
from context_proxy.telemetry import tracing
from context_proxy.telemetry.logs import Observer, RequestTrace
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object
from context_proxy.web.access import Access
from context_proxy.web.bodies import Bodies
from context_proxy.web.connection import Peer, peer_of, report_cut_short
from context_proxy.web.replies import adapter_for, json_response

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


class AsgiWriter:
    """The ResponseWriter of one request."""

    def __init__(self, send: Send, trace: RequestTrace, peer: Peer) -> None:
        self._send = send
        self._peer = peer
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
            self._peer.send_head_with_body(length)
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
        writer = AsgiWriter(send, trace, peer_of(scope))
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
        peer = peer_of(scope)
        with self._bodies.room(caller.tenant):
            body = await self._bodies.read(caller, scope, receive)
            writer.restart_clock()
            client = ClientRequest(caller, self._adapter, body, trace, peer.limit_unread)
            await until_the_client_leaves(self._handler(client, writer), trace, writer, peer)


async def until_the_client_leaves(work: Awaitable[None], trace: RequestTrace, writer: AsgiWriter, peer: Peer) -> None:
    """A client that leaves cancels the work, which closes the provider's call and frees the conversation."""
    task = asyncio.current_task()
    assert task
    client_left = False

    def cancel() -> None:
        nonlocal client_left
        if not writer.finished:
            client_left = True
            task.cancel()

    peer.watch(cancel)
    try:
        await work
    except asyncio.CancelledError:
        if not client_left or task.uncancel():
            raise  # the server is shutting down
        trace.status = 499
        trace.error = "client_left"
    finally:
        peer.watch(None)


class PreviewEndpoints:
    """/context/preview, and the two endpoints that count tokens, which are previews too."""

    def __init__(self, access: Access, gateway: Gateway, bodies: Bodies, first_model: str | None) -> None:
        """`first_model` is the route that counts a request which names none."""
        self._access = access
        self._gateway = gateway
        self._bodies = bodies
        self._first_model = first_model

    def endpoints(self) -> list[Endpoint]:
        return [
            Endpoint("/context/preview", self._preview, methods=["POST"]),
            Endpoint("/v1/messages/count_tokens", self._count_tokens, methods=["POST"]),
            Endpoint("/v1/responses/input_tokens", self._input_tokens, methods=["POST"]),
        ]

    async def _preview(self, request: Request) -> Response:
        protocol = request.query_params.get("protocol", "chat")
        if protocol not in ADAPTERS:
            raise invalid("protocol", f"must be one of {', '.join(ADAPTERS)}")
        data = await self._read(request)
        draft, headers = await self._dry_run(request, protocol, data)
        return json_response({**draft.body, "model": draft.target.model}, headers=dict(headers))

    async def _count_tokens(self, request: Request) -> Response:
        data = await self._read(request)
        return await self._count(request, "messages", data, {})

    async def _input_tokens(self, request: Request) -> Response:
        data = await self._read(request)
        filled = await run_sized(lambda: _with_defaults(data, self._first_model), parses=data)
        return await self._count(request, "responses", filled, {"object": "response.input_tokens"})

    async def _count(self, request: Request, protocol: str, body: bytes, fields: Object) -> Response:
        """What would be forwarded, so that an agent does not compact a history which the proxy keeps in bounds."""
        try:
            draft, headers = await self._dry_run(request, protocol, body)
        except ContextLengthError as error:
            return json_response({**fields, "input_tokens": error.original_tokens})
        tokens = round(draft.forwarded_tokens * (draft.profile.scale or 1))
        return json_response({**fields, "input_tokens": tokens}, headers=dict(headers))

    async def _read(self, request: Request) -> bytes:
        return await self._bodies.read(self._access.admit(request.scope).caller, request.scope, request.receive)

    async def _dry_run(self, request: Request, protocol: str, body: bytes) -> Preview:
        caller = self._access.admit(request.scope).caller
        trace = RequestTrace(new_request_id(), protocol)
        return await self._gateway.preview(ClientRequest(caller, ADAPTERS[protocol], body, trace))


def _with_defaults(data: bytes, model: str | None) -> bytes:
    """A count needs neither a model nor any input, where a response needs both."""
    body = parse_body(data, messages_field="input")
    if body.get("model") is None:
        body["model"] = model
    if not any(map(body.get, ("input", "conversation", "previous_response_id"))):
        body["input"] = ""
    return jsonio.dumps(body)


class ModelList:
    """The list of models, which the proxy answers by itself."""

    def __init__(self, access: Access, providers: Providers, routes: Sequence[Route]) -> None:
        self._access = access
        self._providers = providers
        self._names = [route.name for route in routes if not route.is_glob]

    def endpoints(self) -> list[Endpoint]:
        return [
            Endpoint("/v1/models", self._models),
            Endpoint("/v1/models/{name:path}", self._model),
        ]

    async def _models(self, request: Request) -> Response:
        self._access.admit(request.scope)
        listing = {
            "object": "list",
            "data": [_describe_model(name) for name in self._names],
            "has_more": False,
            "first_id": self._names[0] if self._names else None,
            "last_id": self._names[-1] if self._names else None,
        }
        return json_response(listing)

    async def _model(self, request: Request) -> Response:
        self._access.admit(request.scope)
        target = self._providers.resolve(check_name("model", request.path_params["name"]))
        return json_response(_describe_model(target.name))


def _describe_model(name: str) -> Object:
    """With the fields of both OpenAI's and Anthropic's listings."""
    openai = {"id": name, "object": "model", "created": 0, "owned_by": "context-proxy"}
    return {**openai, "type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z"}
