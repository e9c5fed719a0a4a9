"""Turns tracing on where the `OTEL_*` variables ask for it, and opens the span of each request to `/v1`."""

import logging
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from starlette.routing import Match
from starlette.routing import Route as Endpoint
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from context_proxy.concurrency.tasks import run_heavy
from context_proxy.telemetry import tracing
from context_proxy.web.access import headers_of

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
