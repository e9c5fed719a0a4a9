"""Taking turns across processes, without holding a database connection meanwhile."""

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from weakref import WeakValueDictionary

from context_proxy.core import jsonio
from context_proxy.core.conversation import Key
from context_proxy.core.errors import StoreError
from context_proxy.core.nodes import digest
from context_proxy.service.means import Means

LEASE_SECONDS = 6.0  # so long does a dead holder keep the others waiting


class Leases:
    def __init__(self, means: Means) -> None:
        self._store, self._background = means.store, means.background
        self._holder = secrets.token_hex(8)
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    @asynccontextmanager
    async def hold(self, purpose: str, key: Key) -> AsyncIterator[StoreError | None]:
        """With the store down, only this process is kept out, and the error is yielded for the caller to weigh."""
        name = digest(jsonio.dumps([purpose, *key])).hex()
        lock = self._locks.setdefault(name, asyncio.Lock())
        async with lock:
            failure = await self._acquire(name)
            renewal = asyncio.create_task(self._renew(name))
            try:
                yield failure
            finally:
                renewal.cancel()
                if failure is None:
                    await self._background.finish(self._release(name))

    async def _acquire(self, name: str) -> StoreError | None:
        pause = 0.005
        try:
            while not await self._store.lease(name, self._holder, LEASE_SECONDS):
                await asyncio.sleep(pause)
                pause = min(pause * 1.5, 0.2)
        except StoreError as error:
            return error
        return None

    async def _renew(self, name: str) -> None:
        while True:
            await asyncio.sleep(LEASE_SECONDS / 3)
            with suppress(StoreError):
                await self._store.lease(name, self._holder, LEASE_SECONDS)

    async def _release(self, name: str) -> None:
        with suppress(StoreError):  # it runs out by itself
            await self._store.release(name, self._holder)
