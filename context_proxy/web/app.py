"""The server, put together from its parts.

The store, the providers, the engine and the metrics last as long as the process. The site, which is the endpoints and
their middleware, holds nothing but settings, and a reload makes a new one. A request stays in the site that it entered.
"""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from concurrent.futures import Future
from contextlib import asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route as Endpoint
from starlette.types import ASGIApp, ExceptionHandler, Receive, Scope, Send

from context_proxy.archive.conversations import Archive
from context_proxy.archive.export_import import Exporter, Importer
from context_proxy.archive.profiles import Profiles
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
from context_proxy.web.bodies import Bodies, InFlight
from context_proxy.web.connection import RefuseCancelled, wait_for_cancelled
from context_proxy.web.context_endpoints import ContextEndpoints, inspector_endpoints
from context_proxy.web.conversation_endpoints import ConversationEndpoints
from context_proxy.web.model_endpoints import ModelList, PreviewEndpoints, model_endpoints
from context_proxy.web.passthrough_endpoints import any_other_path, passthrough_endpoints
from context_proxy.web.replies import adapter_for, describe_call, error_response, json_response, unserved
from context_proxy.web.status import StatusEndpoints, Troubles

if TYPE_CHECKING:
    from context_proxy.telemetry.otel import Tracer

# A web page can read only the response headers that are named to it.
_EXPOSED_HEADERS = [
    *("X-Context-Action", "X-Context-Original-Tokens", "X-Context-Forwarded-Tokens", "X-Context-Warning"),
    *("X-Context-Restored", "X-Context-Ignored", "X-Conversation-Id", "X-Request-Id", "Retry-After"),
]

logger = logging.getLogger("context_proxy")


class Application:
    def __init__(
        self,
        settings: Settings,
        *,
        store: Store | None = None,
        providers: Providers | None = None,
        summary_model: TextModel | None = None,
        clock: Callable[[], float] | None = None,
    ) -> None:
        """The parts that are not given are made from the settings."""
        self._store = store or make_store(settings.store)
        self._providers = providers or Providers(settings.routes, os.environ)
        self.telemetry = Telemetry()
        self.engine = EngineCore(
            settings,
            store=self._store,
            providers=self._providers,
            observer=self.telemetry,
            summary_model=summary_model,
            clock=clock,
        )
        self.bodies = Bodies(self.telemetry)
        self._troubles = Troubles(self._store, self.telemetry)
        self._loop: Future[asyncio.AbstractEventLoop] = Future()  # set once the server has started
        self._tracer: Tracer | None = None
        self.site, self._entry = self._site_for(settings)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._providers.pin_routes()
        if self._tracer:
            await self._tracer.serve(self._entry, self.site.routes, headers_of(scope), scope, receive, send)
        else:
            await self._entry(scope, receive, send)

    def reload(self, settings: Settings) -> None:
        """Call this in another thread than the server's. Once it returns, new requests are served by these settings."""
        load_tables(settings)

        async def swap() -> None:  # in one step of the event loop, so that no request sees half of it
            site = self._site_for(settings)
            self.engine.reload(settings)
            self.site, self._entry = site

        loop = self._loop.result()
        asyncio.run_coroutine_threadsafe(swap(), loop).result()

    @asynccontextmanager
    async def _lifespan(self, _: Starlette) -> AsyncIterator[None]:
        async with self._tracing(), self.engine.running():
            self._providers.start()
            self._loop.set_result(asyncio.get_running_loop())
            sharing = asyncio.create_task(self._troubles.share_forever())
            try:
                yield
            finally:
                await wait_for_cancelled()
                sharing.cancel()

    @asynccontextmanager
    async def _tracing(self) -> AsyncIterator[None]:
        """It outlasts the background jobs. An exit handler would not run, since uvicorn dies of its signal."""
        if tracing.is_wanted(os.environ):
            self._tracer = await run_heavy(_start_tracer)
        try:
            yield
        finally:
            if self._tracer:
                await run_heavy(self._tracer.close)

    def _site_for(self, settings: Settings) -> tuple[Starlette, ASGIApp]:
        """The site, and the way into it."""
        store, providers, telemetry, engine = self._store, self._providers, self.telemetry, self.engine
        for route in settings.routes:
            telemetry.expect(route.name)
        gateway = Gateway(engine, providers, telemetry)
        archive, exporter = Archive(store, engine.cache), Exporter(store, engine.cache)
        profiles = Profiles(store, engine.memories, Importer(store, engine.cache, catalog.count))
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
            *([] if transparent else ModelList(access, providers, settings.routes).endpoints()),
            *PreviewEndpoints(access, gateway, bodies, first_model).endpoints(),
            *ContextEndpoints(access, archive, inspection, exporter, profiles, bodies).endpoints(),
            *passthrough_endpoints(passthrough, access, telemetry, bodies, with_accounts=with_accounts),
            *StatusEndpoints(access, providers, store, telemetry, self._troubles).endpoints(),
            *inspector_endpoints(),
            *([any_other_path(transparent, passthrough, access, telemetry)] if transparent else []),
        ]
        middleware = [Middleware(RefuseCancelled, telemetry), Middleware(InFlight, bodies, access)]
        handlers: dict[type[Exception], ExceptionHandler] = {
            ProxyError: _error_response,
            HTTPException: partial(_unserved_response, telemetry),
        }
        site = Starlette(routes=endpoints, middleware=middleware, exception_handlers=handlers, lifespan=self._lifespan)
        entry = _with_shortcut(site, models)
        if origins := settings.server.cors_origins:
            entry = CORSMiddleware(
                entry, origins, allow_methods=["*"], allow_headers=["*"], expose_headers=_EXPOSED_HEADERS
            )
        return site, entry


def _with_shortcut(app: ASGIApp, models: Sequence[Endpoint]) -> ASGIApp:
    """Takes a POST straight to its model endpoint, which handles its own errors and needs none of the framework."""
    by_path = {("POST", endpoint.path): endpoint.app for endpoint in models}

    def enter(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        return by_path.get((scope.get("method", ""), scope.get("path", "")), app)(scope, receive, send)

    return enter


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
