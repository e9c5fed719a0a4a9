"""The server, put together from its parts."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response

from context_proxy.archive.archive import Archive
from context_proxy.engine.core import EngineCore
from context_proxy.errors import ProxyError
from context_proxy.gateway.gateway import Gateway
from context_proxy.protocols.registry import ADAPTERS
from context_proxy.providers import bundled
from context_proxy.providers.completions import TextModel
from context_proxy.providers.routes import Providers
from context_proxy.settings.schema import Settings
from context_proxy.store.opening import make_store
from context_proxy.store.sql import SqlStore
from context_proxy.telemetry.metrics import Telemetry
from context_proxy.web.access import Access
from context_proxy.web.context_endpoints import ContextEndpoints
from context_proxy.web.inspector import inspector_endpoints
from context_proxy.web.lookup_endpoints import LookupEndpoints
from context_proxy.web.model_endpoints import Shortcut, model_endpoints
from context_proxy.web.replies import json_response
from context_proxy.web.status_endpoints import StatusEndpoints

# A web page can read only the response headers that are named to it.
_EXPOSED_HEADERS = [
    *("X-Context-Action", "X-Context-Original-Tokens", "X-Context-Forwarded-Tokens", "X-Context-Warning"),
    *("X-Context-Ignored", "X-Conversation-Id", "X-Request-Id", "Retry-After"),
]


def create_app(
    settings: Settings,
    *,
    store: SqlStore | None = None,
    providers: Providers | None = None,
    summary_model: TextModel | None = None,
) -> Starlette:
    """The parts that are not given are made from the settings. The engine is at `app.state.engine`."""
    store = store or make_store(settings.store)
    upstreams = providers or Providers(settings.routes, os.environ)
    telemetry = Telemetry()
    for route in settings.routes:
        telemetry.expect(route.name)
    engine = EngineCore(settings, store=store, providers=upstreams, observer=telemetry, summary_model=summary_model)
    gateway = Gateway(engine, upstreams, telemetry)
    archive = Archive(store, engine.cache, bundled.count)
    access = Access(settings)
    max_body_mb = settings.server.max_body_mb

    models = model_endpoints(gateway, access, telemetry, max_body_mb)
    endpoints = [
        *models,
        *LookupEndpoints(access, upstreams, archive, settings.routes).endpoints(),
        *ContextEndpoints(access, gateway, archive, max_body_mb).endpoints(),
        *StatusEndpoints(access, upstreams, store, telemetry).endpoints(),
        *inspector_endpoints(),
    ]
    middleware = [Middleware(Shortcut, models)]
    if settings.server.cors_origins:
        cors = Middleware(
            CORSMiddleware,
            allow_origins=settings.server.cors_origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=_EXPOSED_HEADERS,
        )
        middleware.insert(0, cors)

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        async with engine.running():
            upstreams.start()
            yield

    handlers = {ProxyError: _error_response, HTTPException: _error_response}
    app = Starlette(routes=endpoints, middleware=middleware, exception_handlers=handlers, lifespan=lifespan)
    app.state.engine = engine
    return app


async def _error_response(request: Request, error: Exception) -> Response:
    """An error in the shape of the protocol that the path belongs to."""
    path = request.scope["path"]
    if not isinstance(error, ProxyError):
        status = getattr(error, "status_code", 404)
        problem = f"There is no route {request.method} {path[:200]}."
        if status == 404:
            problem += " An OpenAI client's base URL ends in /v1, and an Anthropic client's does not."
        error = ProxyError(status, "unknown_route", problem)
    protocol = "messages" if "/messages" in path and path.startswith("/v1/") else "chat"
    return json_response(ADAPTERS[protocol].error(error), error.status)
