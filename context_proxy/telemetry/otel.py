"""Records spans with the OpenTelemetry SDK. This module is imported only when tracing is on.

The SDK reads the `OTEL_*` variables itself, but for the two that choose an exporter. It reads those only in its private
auto-configuration, which also installs global providers. Nothing global is set here, not even the active span, so no
other library in the process, such as LiteLLM, can add spans or attributes that hold message text.
"""

import asyncio
import os
import threading
from collections.abc import Mapping, Sequence
from importlib.metadata import entry_points

from opentelemetry import propagate, trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import SERVICE_NAME, SERVICE_VERSION, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import SpanKind, StatusCode
from opentelemetry.util.types import AttributeValue
from starlette.routing import BaseRoute, Match, Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from context_proxy import __version__
from context_proxy.errors import ProxyError, UsageError
from context_proxy.telemetry.logs import RequestTrace
from context_proxy.telemetry.tracing import CURRENT, NO_SPAN, Attributes, Span

_OTLP_EXPORTERS = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}  # entry points, by protocol
_FLUSH_SECONDS = 2  # the SDK would try a dead collector for up to 30


class Tracer:
    def __init__(self) -> None:
        """Raises UsageError for an exporter that is not installed, and ValueError for a value that the SDK refuses."""
        names = os.environ.get("OTEL_TRACES_EXPORTER", "").strip() or "otlp"
        exporters = [_exporter(name.strip().lower()) for name in names.split(",")]
        self._provider = TracerProvider(resource=_resource(), shutdown_on_exit=False)
        for exporter in exporters:
            self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("context_proxy", __version__)

    async def serve(
        self,
        app: ASGIApp,
        routes: Sequence[BaseRoute],
        headers: Mapping[str, str],
        scope: Scope,
        receive: Receive,
        send: Send,
    ) -> None:
        """Serve a request to `/v1` in a span, under the trace that its headers name, unless the sampler leaves it out.

        Starlette's own middleware would export queries, and the paths under `/context` that name end users.
        """
        CURRENT.set(NO_SPAN)  # a request's task may inherit the context of the one before it on the same connection
        span = self._span_of(scope, routes, headers) if scope["path"].startswith("/v1/") else NO_SPAN

        async def note_status(message: Message) -> None:
            if message["type"] == "http.response.start":
                span.set({"http.response.status_code": message["status"]})
                if message["status"] >= 500:
                    span.fail(str(message["status"]))
            await send(message)

        with span:
            await app(scope, receive, note_status if span.is_recorded else send)

    def _span_of(self, scope: Scope, routes: Sequence[BaseRoute], headers: Mapping[str, str]) -> Span:
        method = scope["method"]
        matching = (one for one in routes if isinstance(one, Route) and one.matches(scope)[0] is Match.FULL)
        route = next((one.path_format for one in matching), None)
        attributes = {
            "http.request.method": method,
            "http.route": route,
            "url.scheme": scope["scheme"],
            "url.path": scope["path"] if route else None,  # any other path could hold anything
        }
        name = f"{method} {route}" if route else method
        span = self._tracer.start_span(name, propagate.extract(headers), SpanKind.SERVER, _known(attributes))
        return _RecordedSpan(self._tracer, span, conversation="") if span.is_recording() else NO_SPAN

    def close(self) -> None:
        """Blocks while the last spans are sent."""
        flush = threading.Thread(target=self._provider.shutdown, daemon=True)
        flush.start()
        flush.join(_FLUSH_SECONDS)


class _RecordedSpan(Span):
    is_recorded = True

    def __init__(self, tracer: trace.Tracer, span: trace.Span, conversation: str) -> None:
        self._tracer = tracer
        self._span = span
        self._context = trace.set_span_in_context(span, Context())
        self._conversation = conversation
        self._request: RequestTrace | None = None

    def child(self, name: str, *, conversation: str = "", is_call: bool = False) -> Span:
        conversation = conversation or (self._request.conversation if self._request else self._conversation)
        kind = SpanKind.CLIENT if is_call else SpanKind.INTERNAL
        span = self._tracer.start_span(name, self._context, kind, _known({"gen_ai.conversation.id": conversation}))
        return _RecordedSpan(self._tracer, span, conversation)

    def follow(self, request: RequestTrace) -> None:
        self._request = request

    def set(self, attributes: Attributes) -> None:
        if self._span.is_recording():  # a background job may outlive its request's span
            self._span.set_attributes(_known(attributes))

    def add_event(self, name: str, attributes: Attributes) -> None:
        if self._span.is_recording():
            self._span.add_event(name, _known(attributes))

    def fail(self, error_type: str) -> None:
        if self._span.is_recording():
            self._span.set_attribute("error.type", error_type)
            self._span.set_status(StatusCode.ERROR)

    def end(self, error: BaseException | None = None) -> None:
        if not self._span.is_recording():
            return
        if self._request:
            self._describe(self._request)
        if error:
            self.fail(_error_type(error))
        self._span.end()

    def headers(self) -> dict[str, str]:
        headers: dict[str, str] = {}
        propagate.inject(headers, self._context)
        return headers

    def __enter__(self) -> Span:
        self._token = CURRENT.set(self)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        CURRENT.reset(self._token)
        self.end(error)

    def _describe(self, request: RequestTrace) -> None:
        """Tokens are not given as `gen_ai.usage`, which a backend would add to those of the provider's calls."""
        self.set(
            {
                "gen_ai.conversation.id": request.conversation,
                "context_proxy.request_id": request.id,
                "context_proxy.model": request.model,
                "context_proxy.route": request.route,
                "context_proxy.action": request.action,
                "context_proxy.original_tokens": request.original or None,
                "context_proxy.forwarded_tokens": request.forwarded or None,
                "context_proxy.error": request.error,
            }
        )
        # A 4xx is no error of a server's. A stream that breaks is one, though its status was 200.
        if request.error and not 400 <= request.status < 500:
            self.fail(request.error)


def _exporter(name: str) -> SpanExporter:
    advice = f"OTEL_TRACES_EXPORTER names '{name}', and no such exporter is installed"
    if name == "otlp":
        given = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
        protocol = (given or "http/protobuf").strip().lower()
        if protocol not in _OTLP_EXPORTERS:
            raise UsageError(f"the OTLP protocol '{protocol}' is not supported. Use http/protobuf or grpc")
        name = _OTLP_EXPORTERS[protocol]
        package = f"opentelemetry-exporter-{name.replace('_', '-')}"
        advice = f"the OTLP protocol '{protocol}' needs another package: pip install {package}"
    for entry_point in entry_points(group="opentelemetry_traces_exporter", name=name):
        exporter: SpanExporter = entry_point.load()()
        return exporter
    raise UsageError(advice)


def _resource() -> Resource:
    """The variables come before the proxy's own name and version."""
    resource = Resource({SERVICE_VERSION: __version__}).merge(Resource.create())
    if str(resource.attributes[SERVICE_NAME]).startswith("unknown_service"):
        return resource.merge(Resource({SERVICE_NAME: "context-proxy"}))
    return resource


def _known(attributes: Attributes) -> dict[str, AttributeValue]:
    return {name: value for name, value in attributes.items() if value is not None and value != ""}


def _error_type(error: BaseException) -> str:
    """An exception's text and traceback are not recorded, since they may quote a prompt."""
    if isinstance(error, ProxyError):
        return error.code
    return "cancelled" if isinstance(error, asyncio.CancelledError) else type(error).__qualname__
