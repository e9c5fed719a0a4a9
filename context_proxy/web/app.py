"""The server, put together from its parts.

The store, the providers, the engine and the metrics last as long as the process. The site, which is the endpoints and
their middleware, holds nothing but settings, and a reload makes a new one. A request stays in the site that it entered.
"""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import FileResponse, RedirectResponse, Response
from starlette.routing import Match
from starlette.routing import Route as Endpoint
from starlette.types import ASGIApp, ExceptionHandler, Message, Receive, Scope, Send

from context_proxy.archive.conversations import Archive
from context_proxy.archive.export_import import Exporter
from context_proxy.archive.responses_api import ManagedConversations, StoredResponses
from context_proxy.concurrency.tasks import run_heavy
from context_proxy.engine.engine import EngineCore, load_tables
from context_proxy.errors import ProxyError
from context_proxy.gateway.gateway import Gateway
from context_proxy.gateway.passthrough import Passthrough
from context_proxy.inspector.views import Inspection
from context_proxy.prompt.draft import new_request_id
from context_proxy.providers import catalog
from context_proxy.providers.helper_model import TextModel
from context_proxy.providers.routes import Providers
from context_proxy.settings.schema import Settings
from context_proxy.store import make_store
from context_proxy.store.driver import Store
from context_proxy.telemetry import tracing
from context_proxy.telemetry.logs import Observer, RequestTrace
from context_proxy.telemetry.metrics import Telemetry
from context_proxy.web.access import Access, headers_of
from context_proxy.web.bodies import Bodies, InFlight, adapter_for, describe_call, error_response, json_response
from context_proxy.web.connection import RefuseCancelled, wait_for_cancelled
from context_proxy.web.context_endpoints import ContextEndpoints
from context_proxy.web.conversation_endpoints import ConversationEndpoints
from context_proxy.web.model_endpoints import LookupEndpoints, PreviewEndpoints, Shortcut, model_endpoints
from context_proxy.web.passthrough_endpoints import any_other_path, passthrough_endpoints
from context_proxy.web.status import StatusEndpoints, Troubles

# Why a path is not served, in words that tell its caller what to do.

# By the segment after /v1, for the paths of OpenAI's and Anthropic's SDKs.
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


# The inspector's files. They hold no data, so anyone may load them. What they fetch obeys auth.

_MEDIA_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}


def inspector_endpoints() -> list[Endpoint]:
    files = {path.name: path for path in Path(__file__).with_name("ui").iterdir() if path.suffix in _MEDIA_TYPES}

    async def serve_file(request: Request) -> Response:
        path = files.get(request.path_params["name"] or "index.html")
        if path is None:
            raise HTTPException(404)
        return FileResponse(path, media_type=_MEDIA_TYPES[path.suffix], headers=_HEADERS)

    async def redirect(_: Request) -> Response:
        return RedirectResponse("ui/")

    return [Endpoint("/ui/{name:path}", serve_file), Endpoint("/", redirect), Endpoint("/ui", redirect)]


# Turns tracing on where the `OTEL_*` variables ask for it, and opens the span of each request to `/v1`.

if TYPE_CHECKING:
    from context_proxy.telemetry.otel import Tracer

_ENDPOINT_VARIABLES = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")

logger = logging.getLogger("context_proxy")


def wants_tracing(environment: Mapping[str, str]) -> bool:
    """The SDK is not asked, since it is not to be imported unless it is needed."""
    exporter = environment.get("OTEL_TRACES_EXPORTER", "").strip().lower()
    if exporter == "none" or environment.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return False
    return bool(exporter or any(map(environment.get, _ENDPOINT_VARIABLES)))


class Tracing:
    """Middleware. Its tracer is in the lifespan's state, so each worker has one, and keeps it through a reload.

    Starlette's own middleware would export queries, and the paths under `/context` that name end users.
    """

    def __init__(self, app: ASGIApp, endpoints: Sequence[Endpoint]) -> None:
        self._app = app
        self._endpoints = endpoints

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._live(scope, receive, send)
            return
        tracer = scope["state"]["tracer"]
        # A request's task may inherit the context of the one before it on the same connection.
        tracing.CURRENT.set(tracing.NO_SPAN)
        if tracer and scope["path"].startswith("/v1/"):
            await self._serve(tracer, scope, receive, send)
        else:
            await self._app(scope, receive, send)

    async def _live(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["state"]["tracer"] = tracer = await run_heavy(_start_tracer)

        async def flush_before_the_end(message: Message) -> None:
            # Background jobs have ended by then. An exit handler would not run, since uvicorn dies of its signal.
            if tracer and message["type"].startswith("lifespan.shutdown"):
                await run_heavy(tracer.close)
            await send(message)

        await self._app(scope, receive, flush_before_the_end)

    async def _serve(self, tracer: "Tracer", scope: Scope, receive: Receive, send: Send) -> None:
        method = scope["method"]
        route = next((one.path_format for one in self._endpoints if one.matches(scope)[0] is Match.FULL), None)
        attributes = {
            "http.request.method": method,
            "http.route": route,
            "url.scheme": scope["scheme"],
            "url.path": scope["path"] if route else None,  # any other path could hold anything
        }
        with tracer.request(f"{method} {route}" if route else method, headers_of(scope), attributes) as span:

            async def note_status(message: Message) -> None:
                if message["type"] == "http.response.start":
                    span.set({"http.response.status_code": message["status"]})
                    if message["status"] >= 500:
                        span.fail(str(message["status"]))
                await send(message)

            await self._app(scope, receive, note_status if span.is_recorded else send)


def _start_tracer() -> "Tracer | None":
    try:
        from context_proxy.telemetry.otel import Tracer

        tracer = Tracer()
    except ImportError:
        logger.warning("Tracing is off: the OTEL_* variables ask for it, but it needs an extra: pip install '.[otel]'")
    except Exception as error:  # noqa: BLE001 - exporters and propagators are plug-ins, and may raise anything
        logger.warning("Tracing is off: %s.", str(error).rstrip("."))
    else:
        logger.info("Tracing is on.")
        return tracer
    return None


# A web page can read only the response headers that are named to it.
_EXPOSED_HEADERS = [
    *("X-Context-Action", "X-Context-Original-Tokens", "X-Context-Forwarded-Tokens", "X-Context-Warning"),
    *("X-Context-Restored", "X-Context-Ignored", "X-Conversation-Id", "X-Request-Id", "Retry-After"),
]


class Application:
    def __init__(
        self,
        settings: Settings,
        *,
        store: Store | None = None,
        providers: Providers | None = None,
        summary_model: TextModel | None = None,
    ) -> None:
        """The parts that are not given are made from the settings."""
        self._store = store or make_store(settings.store)
        self._providers = providers or Providers(settings.routes, os.environ)
        self.telemetry = Telemetry()
        self.engine = EngineCore(
            settings, store=self._store, providers=self._providers, observer=self.telemetry, summary_model=summary_model
        )
        self.bodies = Bodies(self.telemetry)
        self._troubles = Troubles(self._store, self.telemetry)
        self._loop: Future[asyncio.AbstractEventLoop] = Future()  # set once the server has started
        self.site = self._site_for(settings)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._providers.pin_routes()
        await self.site(scope, receive, send)

    def reload(self, settings: Settings) -> None:
        """Call this in another thread than the server's. Once it returns, new requests are served by these settings."""
        load_tables(settings)

        async def swap() -> None:  # in one step of the event loop, so that no request sees half of it
            site = self._site_for(settings)
            self.engine.reload(settings)
            self.site = site

        loop = self._loop.result()
        asyncio.run_coroutine_threadsafe(swap(), loop).result()

    @asynccontextmanager
    async def _lifespan(self, _: Starlette) -> AsyncIterator[None]:
        async with self.engine.running():
            self._providers.start()
            self._loop.set_result(asyncio.get_running_loop())
            sharing = asyncio.create_task(self._troubles.share_forever())
            try:
                yield
            finally:
                await wait_for_cancelled()
                sharing.cancel()

    def _site_for(self, settings: Settings) -> Starlette:
        store, providers, telemetry, engine = self._store, self._providers, self.telemetry, self.engine
        for route in settings.routes:
            telemetry.expect(route.name)
        gateway = Gateway(engine, providers, telemetry)
        archive, exporter = Archive(store, engine.cache), Exporter(store, engine.cache)
        inspection = Inspection(store, engine.cache, catalog.count)
        responses = StoredResponses(store, engine.references)
        managed = ManagedConversations(
            store, engine.cache, engine.leases, engine.ownership, engine.references, catalog.count
        )
        access = Access(settings)
        bodies = self.bodies
        bodies.configure(settings.server)
        first_model = next((route.name for route in settings.routes if not route.is_glob), None)
        passthrough = Passthrough(providers, settings)
        # A program's own provider answers for its models and its account.
        transparent = next((route for route in settings.routes if route.is_transparent), None)
        with_accounts = bool(settings.passthrough or not transparent)

        models = model_endpoints(gateway, access, telemetry, bodies)
        endpoints = [
            *models,
            *ConversationEndpoints(access, managed, responses, bodies).endpoints(),
            *([] if transparent else LookupEndpoints(access, providers, settings.routes).endpoints()),
            *PreviewEndpoints(access, gateway, bodies, first_model).endpoints(),
            *ContextEndpoints(access, archive, inspection, exporter).endpoints(),
            *passthrough_endpoints(passthrough, access, telemetry, bodies, with_accounts=with_accounts),
            *StatusEndpoints(access, providers, store, telemetry, self._troubles).endpoints(),
            *inspector_endpoints(),
            *([any_other_path(transparent, passthrough, access, telemetry)] if transparent else []),
        ]
        middleware = [Middleware(Shortcut, models), Middleware(RefuseCancelled, telemetry)]
        middleware.append(Middleware(InFlight, bodies, access))
        if settings.server.cors_origins:
            cors = Middleware(
                CORSMiddleware,
                allow_origins=settings.server.cors_origins,
                allow_methods=["*"],
                allow_headers=["*"],
                expose_headers=_EXPOSED_HEADERS,
            )
            middleware.insert(0, cors)
        if wants_tracing(os.environ):
            middleware.insert(0, Middleware(Tracing, endpoints))

        handlers: dict[type[Exception], ExceptionHandler] = {
            ProxyError: _error_response,
            HTTPException: partial(_unserved_response, telemetry),
        }
        return Starlette(routes=endpoints, middleware=middleware, exception_handlers=handlers, lifespan=self._lifespan)


async def _error_response(request: Request, error: Exception) -> Response:
    assert isinstance(error, ProxyError)
    return error_response(request.scope, error)


async def _unserved_response(observer: Observer, request: Request, refusal: Exception) -> Response:
    assert isinstance(refusal, HTTPException)
    error = unserved(request.scope, refusal.status_code)
    trace = RequestTrace(new_request_id(), "unserved", error.status, error.code, call=describe_call(request.scope))
    observer.request(trace)
    headers = {**(refusal.headers or {}), "x-request-id": trace.id}
    return json_response(adapter_for(request.scope).error(error), error.status, headers)
