"""/healthz, /readyz, /metrics and /context/status."""

import asyncio
import time
from contextlib import suppress

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route as Endpoint

from context_proxy.concurrency.tasks import run_heavy
from context_proxy.errors import ProxyError, StoreError
from context_proxy.providers.routes import Providers
from context_proxy.store.driver import Store
from context_proxy.store.leases import read_limits, write_limit
from context_proxy.telemetry.logs import DegradedMode
from context_proxy.telemetry.metrics import Telemetry
from context_proxy.text.jsonio import Object
from context_proxy.web.access import Access
from context_proxy.web.replies import json_response

SHARE_SECONDS = 2
_SUBJECT = "degraded"  # among the learned limits, whose own subjects have spaces
_IN_FORCE_SECONDS = 300
_LEARNED_SECONDS = 3600  # these are reported once, and then worked around for as long as they are remembered
_LEARNED = (DegradedMode.OVERFLOW, DegradedMode.QUIRK)


class Troubles:
    """The degraded modes that are in force, in any process that shares the store.

    Each process notes when it last met each mode on each route, and writes that to the store with an expiry. Only the
    mode and the route's name are shared: a warning's text may name another tenant's request.
    """

    def __init__(self, store: Store, telemetry: Telemetry) -> None:
        self._store = store
        self._last_seen = telemetry.last_degraded
        self._shared: dict[tuple[DegradedMode, str], float] = {}

    async def in_force(self) -> list[Object]:
        """The latest first. While the store is down, those of this process alone."""
        now = time.time()
        found = {
            (mode.value, route): seen for (mode, route), seen in self._last_seen.items() if now < seen + _lasts(mode)
        }
        try:
            for name, seen in (await read_limits(self._store, _SUBJECT)).items():
                kind, _, route = name.partition(" ")
                found[kind, route] = max(seen, found.get((kind, route), 0))
        except StoreError:
            found[DegradedMode.STORE.value, ""] = now
        latest_first = sorted(found, key=found.__getitem__, reverse=True)
        return [{"kind": kind, "route": route or None, "last_seen": found[kind, route]} for kind, route in latest_first]

    async def share_forever(self) -> None:
        while True:
            await asyncio.sleep(SHARE_SECONDS)
            with suppress(StoreError):  # whatever else uses the store reports that, and this is tried again
                await self._share()

    async def _share(self) -> None:
        for (mode, route), seen in list(self._last_seen.items()):
            left = seen + _lasts(mode) - time.time()
            if left > 0 and self._shared.get((mode, route)) != seen:
                await write_limit(self._store, _SUBJECT, f"{mode.value} {route}", int(seen), left)
                self._shared[mode, route] = seen


def _lasts(mode: DegradedMode) -> int:
    return _LEARNED_SECONDS if mode in _LEARNED else _IN_FORCE_SECONDS


class StatusEndpoints:
    def __init__(
        self, access: Access, providers: Providers, store: Store, telemetry: Telemetry, troubles: Troubles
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
