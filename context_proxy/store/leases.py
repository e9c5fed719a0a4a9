"""Taking turns across processes, without holding a database connection meanwhile."""

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from weakref import WeakValueDictionary

from context_proxy.errors import StoreError
from context_proxy.history.conversation import ConversationKey
from context_proxy.history.messages import digest
from context_proxy.service.means import Means
from context_proxy.text import jsonio

LEASE_SECONDS = 6.0  # so long does a dead holder keep the others waiting


@dataclass(slots=True)
class Lease:
    name: str
    holder: str
    failure: StoreError | None = None  # with the store down, only this process is kept out
    held: bool = False  # a commit may give it back before the block ends
    renewal: asyncio.TimerHandle | None = None


class Leases:
    def __init__(self, means: Means) -> None:
        self._store, self._background = means.store, means.background
        self._holder = secrets.token_hex(8)
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    @asynccontextmanager
    async def hold(self, purpose: str, key: ConversationKey) -> AsyncIterator[Lease]:
        lease = Lease(digest(jsonio.dumps([purpose, *key])).hex(), self._holder)
        async with self._locks.setdefault(lease.name, asyncio.Lock()):
            await self._acquire(lease)
            try:
                yield lease
            finally:
                if lease.renewal:
                    lease.renewal.cancel()
                if lease.held:
                    await self._background.finish(self._release(lease))

    async def _acquire(self, lease: Lease) -> None:
        pause = 0.005
        try:
            while not await self._store.lease(lease.name, lease.holder, LEASE_SECONDS):
                await asyncio.sleep(pause)
                pause = min(pause * 1.5, 0.2)
        except StoreError as error:
            lease.failure = error
        else:
            lease.held = True
            self._renew_later(lease)

    def _renew_later(self, lease: Lease) -> None:
        loop = asyncio.get_running_loop()
        lease.renewal = loop.call_later(LEASE_SECONDS / 3, lambda: self._background.start(self._renew(lease)))

    async def _renew(self, lease: Lease) -> None:
        if lease.held:
            self._renew_later(lease)
            with suppress(StoreError):
                await self._store.lease(lease.name, lease.holder, LEASE_SECONDS)

    async def _release(self, lease: Lease) -> None:
        lease.held = False
        with suppress(StoreError):  # it runs out by itself
            await self._store.release(lease.name, lease.holder)
