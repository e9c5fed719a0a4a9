"""The Starlette application: every route, and the shape of its errors."""

from collections.abc import Callable
from pathlib import Path

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import FileResponse, RedirectResponse, Response
from starlette.routing import Route
from starlette.types import Lifespan

from context_proxy.errors import ProxyError
from context_proxy.limits import check_name
from context_proxy.service.archive import Archive
from context_proxy.service.means import Means
from context_proxy.service.proxy import Proxy
from context_proxy.text.jsonio import Object
from context_proxy.web.access import Access
from context_proxy.web.context_routes import ContextRoutes
from context_proxy.web.model_routes import ModelRoute, Shortcut
from context_proxy.web.replies import json_response

_FOLDER = Path(__file__).parent
_MEDIA_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_INSPECTOR_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}
_EXPOSED = [
    *("X-Context-Action", "X-Context-Original-Tokens", "X-Context-Forwarded-Tokens", "X-Context-Warning"),
    *("X-Context-Ignored", "X-Conversation-Id", "X-Request-Id", "Retry-After"),
]


class Server:
    def __init__(self, means: Means, proxy: Proxy, archive: Archive, metrics: Callable[[], bytes]) -> None:
        self._means, self._proxy, self._archive, self._metrics = means, proxy, archive, metrics
        self._access = Access(means.settings)
        self._files = {path.name: path for path in (_FOLDER / "ui").iterdir() if path.suffix in _MEDIA_TYPES}

    def application(self, lifespan: Lifespan[Starlette]) -> Starlette:
        means, access, adapters = self._means, self._access, self._means.adapters
        paths = {"chat": "chat/completions", "responses": "responses", "messages": "messages"}
        handlers = {
            path: ModelRoute(means, access, name, adapters[name], self._proxy.converse) for name, path in paths.items()
        }
        handlers["embeddings"] = ModelRoute(means, access, "embeddings", adapters["chat"], self._proxy.embed)
        routes = [
            *(Route(f"/v1/{path}", handler, methods=["POST"]) for path, handler in handlers.items()),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._model),
            Route("/v1/responses/{id:path}", self._response, methods=["GET", "DELETE"]),
            *ContextRoutes(means, access, self._proxy, self._archive).routes(),
            Route("/context/openapi.json", lambda _: FileResponse(_FOLDER / "openapi.json")),
            Route("/healthz", self._health),
            Route("/readyz", self._readiness),
            Route("/metrics", self._exposition),
            Route("/ui/{name:path}", self._inspector),
            *(Route(path, lambda _: RedirectResponse("ui/")) for path in ("/", "/ui")),
        ]
        origins = means.settings.server.cors_origins
        cors = Middleware(CORSMiddleware, origins, ["*"], ["*"], expose_headers=_EXPOSED)
        errors = {ProxyError: self._error, HTTPException: self._error}
        middleware = [*([cors] if origins else []), Middleware(Shortcut, handlers)]
        return Starlette(routes=routes, middleware=middleware, exception_handlers=errors, lifespan=lifespan)

    async def _health(self, _: Request) -> Response:
        return json_response({"status": "ok"})

    async def _readiness(self, _: Request) -> Response:
        if not self._means.upstreams.ready:
            raise ProxyError(503, "starting", "LiteLLM is still loading.")
        await self._means.store.ping()
        return json_response({"status": "ready"})

    def _exposition(self, request: Request) -> Response:
        if not self._access.admit(request.scope).sees_all:
            raise ProxyError(
                403, "admin_only", "/metrics needs auth.admin_key, or with no auth a local caller with no key."
            )
        return Response(self._metrics(), media_type="text/plain; version=0.0.4")

    async def _models(self, request: Request) -> Response:
        self._access.admit(request.scope)
        models = [_model(route.name) for route in self._means.settings.routes if not route.is_glob]
        ids = [model["id"] for model in models] or [None]
        return json_response(
            {"object": "list", "data": models, "has_more": False, "first_id": ids[0], "last_id": ids[-1]}
        )

    async def _model(self, request: Request) -> Response:
        self._access.admit(request.scope)
        return json_response(
            _model(self._means.upstreams.resolve(check_name("model", request.path_params["name"])).name)
        )

    async def _response(self, request: Request) -> Response:
        tenant, response_id = self._access.admit(request.scope).caller.tenant, request.path_params["id"]
        if request.method != "DELETE":
            return Response(await self._archive.response(tenant, response_id), media_type="application/json")
        await self._archive.delete_response(tenant, response_id)
        return json_response({"id": response_id, "object": "response", "deleted": True})

    async def _inspector(self, request: Request) -> Response:
        """The files hold no data, so anyone may load them. What they fetch obeys auth."""
        if (path := self._files.get(request.path_params["name"] or "index.html")) is None:
            raise HTTPException(404)
        return FileResponse(path, media_type=_MEDIA_TYPES[path.suffix], headers=_INSPECTOR_HEADERS)

    async def _error(self, request: Request, error: Exception) -> Response:
        path = request.scope["path"]
        if not isinstance(error, ProxyError):
            status = getattr(error, "status_code", 404)
            hint = (
                " An OpenAI client's base URL ends in /v1, and an Anthropic client's does not." if status == 404 else ""
            )
            error = ProxyError(status, "unknown_route", f"There is no route {request.method} {path[:200]}.{hint}")
        protocol = "messages" if "/messages" in path and path.startswith("/v1/") else "chat"
        return json_response(self._means.adapters[protocol].error(error), error.status)


def _model(name: str) -> Object:
    """With the fields of both OpenAI's and Anthropic's listings."""
    anthropic = {"type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z"}
    return {"id": name, "object": "model", "created": 0, "owned_by": "context-proxy", **anthropic}
