"""Removing what has run out: old conversations from the store, and idle or deleted ones from memory."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from context_proxy.errors import StoreError
from context_proxy.store.cache import ConversationCache
from context_proxy.store.conversations import expire
from context_proxy.store.driver import Store
from context_proxy.telemetry import logs
from context_proxy.telemetry.logs import DegradedMode, Observer, store_optional

SWEEP_SECONDS = 60
WATCH_SECONDS = 2  # so long may a conversation that another process has deleted stay in memory
_DAY = 86_400
# A first request that fails leaves its summaries, so that a retry with its ID need not pay again. That conversation has
# no messages and is not listed, so it goes after this long, whatever `retention_days` is.
_EMPTY_SECONDS = _DAY
_BATCH = 100


class Retention:
    def __init__(self, store: Store, cache: ConversationCache, observer: Observer, days: float | None) -> None:
        self._store = store
        self._cache = cache
        self._observer = observer
        self.keep_for(days)

    def keep_for(self, days: float | None) -> None:
        """From the next sweep on."""
        self._seconds = days * _DAY if days else None

    async def sweep(self) -> None:
        self._cache.drop_idle()
        now = time.time()
        used_before = now - self._seconds if self._seconds else 0.0
        with store_optional(self._observer, "Old conversations are removed later."):
            while True:
                keys = await expire(
                    self._store, used_before=used_before, empty_before=now - _EMPTY_SECONDS, limit=_BATCH
                )
                if not keys:
                    return
                for key in keys:
                    self._cache.forget(key)
                logs.audit("delete", "expired conversations", by="the proxy", conversations=len(keys))

    async def sweep_forever(self) -> None:
        while True:
            await self.sweep()
            pause = SWEEP_SECONDS if self._seconds is None else max(1.0, min(SWEEP_SECONDS, self._seconds / 2))
            await asyncio.sleep(pause)

    async def watch_forever(self, *drop_deleted: Callable[[], Awaitable[None]]) -> None:
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            try:
                for drop in drop_deleted:
                    await drop()
            except StoreError as error:
                self._observer.degraded(DegradedMode.STORE, "", f"{error.message} Deleted text leaves memory later.")
                await asyncio.sleep(4 * WATCH_SECONDS)  # or an outage would fill the log
