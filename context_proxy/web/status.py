"""/healthz, /readyz, /metrics and /context/status."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route as Endpoint

from context_proxy.concurrency.tasks import run_heavy
from context_proxy.errors import ProxyError
from context_proxy.providers.routes import Providers
from context_proxy.store.sql import SqlStore
from context_proxy.telemetry.metrics import Telemetry
from context_proxy.web.access import Access
from context_proxy.web.replies import json_response
from context_proxy.web.troubles import Troubles


class StatusEndpoints:
    def __init__(
        self, access: Access, providers: Providers, store: SqlStore, telemetry: Telemetry, troubles: Troubles
    ) -> None:
        self._access = access
        self._providers = providers
        self._store = store
        self._telemetry = telemetry
        self._troubles = troubles

    def endpoints(self) -> list[Endpoint]:
        return [
            Endpoint("/healthz", self._health),
            Endpoint("/readyz", self._readiness),
            Endpoint("/metrics", self._metrics),
            Endpoint("/context/status", self._status),
        ]

    async def _health(self, _: Request) -> Response:
        return json_response({"status": "ok"})

    async def _readiness(self, _: Request) -> Response:
        if not self._providers.ready:
            raise ProxyError(503, "starting", "LiteLLM is still loading.")
        await self._store.ping()
        return json_response({"status": "ready"})

    async def _status(self, request: Request) -> Response:
        visitor = self._access.admit(request.scope)
        degraded = await self._troubles.in_force()
        return json_response({"tenant": visitor.caller.tenant, "sees_all": visitor.sees_all, "degraded": degraded})

    async def _metrics(self, request: Request) -> Response:
        if not self._access.admit(request.scope).sees_all:
            problem = "/metrics needs auth.admin_key, or with no auth a local caller with no key."
            raise ProxyError(403, "admin_only", problem)
        return Response(await run_heavy(self._telemetry.exposition), media_type="text/plain; version=0.0.4")
