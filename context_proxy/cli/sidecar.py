"""The proxy that `run` keeps in a thread beside its program: one loopback port for each provider, over one store."""

import asyncio
import socket
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import uvicorn
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from context_proxy.cli import serve
from context_proxy.cli.programs import V1_ALIAS, Upstream
from context_proxy.errors import UsageError
from context_proxy.settings.schema import ProgramRoute, Route, Settings
from context_proxy.web.app import Application

HOST = "127.0.0.1"
_DRAIN_SECONDS = 2  # the program has ended, so only something that it left running can still be waiting


class Sidecar:
    def __init__(self, settings: Settings) -> None:
        server = settings.server.model_copy(update={"host": HOST, "drain_seconds": _DRAIN_SECONDS})
        self._settings = settings.model_copy(update={"server": server})
        self._listeners: dict[Upstream, socket.socket] = {}
        self.request_ids: set[str] = set()  # which tell this run's requests from those of others in the store

    def address_for(self, upstream: Upstream) -> str:
        if upstream not in self._listeners:
            self._listeners[upstream] = serve.listen(HOST, 0)
        return f"http://{HOST}:{self._listeners[upstream].getsockname()[1]}"

    @contextmanager
    def serving(self) -> Iterator[None]:
        """The ports already listen, so a request that comes before the proxy is ready only waits."""
        servers = {self._server_for(upstream): listener for upstream, listener in self._listeners.items()}

        async def serve_all() -> None:
            await asyncio.gather(*(server.serve([listener]) for server, listener in servers.items()))

        with ThreadPoolExecutor(max_workers=1) as thread:  # off the main thread, uvicorn leaves the signals alone
            served = thread.submit(asyncio.run, serve_all())
            try:
                yield
            finally:
                for server in servers:
                    server.should_exit = True
                served.result()

    def _server_for(self, upstream: Upstream) -> uvicorn.Server:
        settings = self._settings
        if not settings.auth.enabled:  # with auth, the program's key is the proxy's own and must go no further
            routes = tuple(_leading_to(upstream, route) for route in settings.routes)
            settings = settings.model_copy(update={"routes": routes})
        app = _declining_websockets(_respelling(self._noting_ids(Application(settings))))
        return uvicorn.Server(serve.server_config(app, settings))

    def _noting_ids(self, app: ASGIApp) -> ASGIApp:
        async def noting(scope: Scope, receive: Receive, send: Send) -> None:
            async def note(message: Message) -> None:
                request_id = dict(message.get("headers", ())).get(b"x-request-id")
                if request_id:
                    self.request_ids.add(request_id.decode())
                await send(message)

            await app(scope, receive, note)

        return noting


def _declining_websockets(app: ASGIApp) -> ASGIApp:
    """Codex tries a WebSocket first. At a 426 it turns to HTTP, and at any other refusal it retries for seconds."""

    async def declining(scope: Scope, receive: Receive, send: Send) -> None:
        asks_for_websocket = (b"upgrade", b"websocket") in scope.get("headers", ())
        await (Response(status_code=426) if asks_for_websocket else app)(scope, receive, send)

    return declining


def _respelling(app: ASGIApp) -> ASGIApp:
    """The application knows /v1 by that name alone, and reads one line for each header."""

    async def respelling(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            headers: dict[bytes, bytes] = {}
            for name, value in scope["headers"]:
                separator = b"; " if name == b"cookie" else b", "
                headers[name] = headers[name] + separator + value if headers.get(name, value) != value else value
            scope["headers"] = list(headers.items())
            if scope["path"].startswith(f"{V1_ALIAS}/"):
                scope["path"] = "/v1" + scope["path"].removeprefix(V1_ALIAS)
                scope["raw_path"] = b"/v1" + scope["raw_path"].removeprefix(V1_ALIAS.encode())
        await app(scope, receive, send)

    return respelling


def _leading_to(upstream: Upstream, route: Route) -> Route:
    """A catch-all route that names no provider and no key leads where the program would have gone."""
    names_provider = route.model or route.api_base or route.litellm_params or route.transport == "litellm"
    if route.name != "*" or names_provider or route.api_key is not None:
        return route
    filled = {
        "model": "anthropic/*" if "messages" in upstream.protocols else "openai/*",
        "api_base": upstream.api_base,
        "protocols": route.protocols or upstream.protocols,
        "forward_key": True,
    }
    try:
        return ProgramRoute.model_validate({**route.model_dump(exclude_unset=True), **filled})
    except ValueError:
        # The address is not quoted, since a password in it is one of the reasons to be here.
        raise UsageError(
            "The base URL that the program has for its provider must start with http:// or https://, "
            "and hold no user name or password."
        ) from None
