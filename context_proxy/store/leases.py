"""What processes share for a time: leases, by which they take turns, and the limits that they have learned.

A lease is a row that names its holder and runs out after a few seconds, so it holds no database connection. The holder
renews it for as long as it works, so a process that dies keeps the others waiting only briefly. Leases save work and
keep turns in order, but nothing is lost without them: commits check for conflicts by themselves.

The store's own clock decides when either runs out, so the replicas' clocks need not agree.
"""

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakValueDictionary

from context_proxy.concurrency import in_flight
from context_proxy.concurrency.tasks import Background
from context_proxy.errors import ProxyError, StoreError
from context_proxy.history.conversation import ConversationKey
from context_proxy.history.message import digest
from context_proxy.store.driver import Access, Query, Script, Store, operation
from context_proxy.telemetry.logs import DegradedMode, Observer, store_optional
from context_proxy.text import jsonio

LEASE_SECONDS = 6.0  # so long does a dead holder keep the others waiting
CHANGE_WAIT_SECONDS = 600.0  # for a request that has no route, and so no timeout of its own
RELEASE_LEASE = "DELETE FROM cp_leases WHERE name = ? AND holder = ?"
_FIRST_POLL_SECONDS = 0.005
_LONGEST_POLL_SECONDS = 0.2


class LeaseId(NamedTuple):
    name: str
    holder: str


@dataclass(slots=True)
class Lease:
    id: LeaseId
    lock: in_flight.Lock | None = None  # keeps this process's other tasks out, until it is let go
    held: bool = False  # in the store
    failure: StoreError | None = None  # with the store down, only this process is kept out
    renewal: asyncio.TimerHandle | None = None

    def let_go(self) -> None:
        """Call it once the store no longer has the lease. A commit may give it back before the block ends."""
        self.held = False
        if self.renewal:
            self.renewal.cancel()
        if self.lock:
            self.lock.release()
            self.lock = None


class Leases:
    def __init__(self, store: Store, background: Background, observer: Observer) -> None:
        self._store = store
        self._background = background
        self._observer = observer
        self._holder = secrets.token_hex(8)
        # All tasks of a process are one holder, so they take turns among themselves first.
        self._locks: WeakValueDictionary[str, in_flight.Lock] = WeakValueDictionary()

    @asynccontextmanager
    async def hold(self, purpose: str, key: ConversationKey, wait_seconds: float | None = None) -> AsyncIterator[Lease]:
        """Raises ProxyError after `wait_seconds`. A background job, which no client waits for, gives none."""
        name = digest(jsonio.dumps([purpose, *key])).hex()
        lease = Lease(LeaseId(name, self._holder))
        try:
            if not await self._take_if_free(lease):
                await self._wait_for(lease, wait_seconds)
            yield lease
        finally:
            if lease.held:
                await self._background.finish(self._release(lease))
            else:
                lease.let_go()

    async def _take_if_free(self, lease: Lease) -> bool:
        """Nearly every lease is, and needs no timer."""
        if lease.id.name in self._locks:
            return False
        await self._lock(lease)
        return await self._take(lease)

    async def _wait_for(self, lease: Lease, seconds: float | None) -> None:
        pause = _FIRST_POLL_SECONDS
        try:
            async with asyncio.timeout(seconds):
                if lease.lock is None:
                    await self._lock(lease)
                while not await self._take(lease):
                    with in_flight.blocked():
                        await asyncio.sleep(pause)
                    pause = min(pause * 1.5, _LONGEST_POLL_SECONDS)
        except TimeoutError:
            problem = f"This request has waited {seconds:g} seconds for an earlier one in its conversation to end."
            raise ProxyError(503, "conversation_busy", f"{problem} Send it again.") from None

    async def _lock(self, lease: Lease) -> None:
        lock = self._locks.setdefault(lease.id.name, in_flight.Lock())
        await lock.acquire()
        lease.lock = lock

    async def _take(self, lease: Lease) -> bool:
        """False while another process has it."""
        try:
            lease.held = await take_lease(self._store, lease.id, LEASE_SECONDS)
        except StoreError as error:
            lease.failure = error
            self._observer.degraded(DegradedMode.STORE, "", f"{error.message} A lease could not be taken.")
            return True
        if lease.held:
            self._renew_later(lease)
        return lease.held

    def _renew_later(self, lease: Lease) -> None:
        loop = asyncio.get_running_loop()
        lease.renewal = loop.call_later(LEASE_SECONDS / 3, lambda: self._background.start(self._renew(lease)))

    async def _renew(self, lease: Lease) -> None:
        if not lease.held:
            return
        self._renew_later(lease)
        with store_optional(self._observer, "A lease could not be renewed."):
            await take_lease(self._store, lease.id, LEASE_SECONDS)

    async def _release(self, lease: Lease) -> None:
        lease.held = False
        try:
            with store_optional(self._observer, "A lease is left to run out."):
                await release_lease(self._store, lease.id)
        finally:
            lease.let_go()


@operation(Access.SINGLE, light=True)
def take_lease(lease: LeaseId, seconds: float) -> Script[bool]:
    """Take or renew a lease. False while another holder has it."""
    rows = yield Query(
        """INSERT INTO cp_leases (name, holder, expires) VALUES (?, ?, $NOW + ?)
        ON CONFLICT (name) DO UPDATE SET holder = excluded.holder, expires = excluded.expires
        WHERE cp_leases.holder = excluded.holder OR cp_leases.expires < $NOW $COUNTED""",
        (lease.name, lease.holder, seconds),
    )
    return bool(rows)


@operation(Access.SINGLE, light=True)
def release_lease(lease: LeaseId) -> Script[None]:
    yield Query(RELEASE_LEASE, lease)


@operation(Access.READ, light=True)
def read_limits(subject: str) -> Script[dict[str, int]]:
    rows = yield Query("SELECT name, value FROM cp_lessons WHERE subject = ? AND expires > $NOW", (subject,))
    return {str(name): int(value) for name, value in rows}


@operation(Access.SINGLE, light=True)
def write_limit(subject: str, name: str, value: int, seconds: float) -> Script[None]:
    yield Query(
        """INSERT INTO cp_lessons (subject, name, value, expires) VALUES (?, ?, ?, $NOW + ?)
        ON CONFLICT (subject, name) DO UPDATE SET value = excluded.value, expires = excluded.expires""",
        (subject, name, value, seconds),
    )
