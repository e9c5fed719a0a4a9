"""What one request holds of `server.in_flight_mb`: its body, and all that it brings back from the store.

Whoever is about to read or copy something large calls `hold` first. A request's `Room` belongs to its task, so that
call does nothing in a background job, a command or the library, where no client is there to be told to retry.
"""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any, Literal

from context_proxy.errors import ProxyError

WAIT_SECONDS = 30.0
LARGEST_IN_BUDGET = 4  # a budget holds this many of the largest request, so that one always fits
_UNCOUNTED_BYTES = 16_000  # from the store; any open request takes about as much
_TENANT_SHARE = 0.75  # many deployments have a single tenant, which should be able to use most of the budget

Part = Literal["body", "snapshot", "system prompt", "response", "text", "media"]

_rooms: dict[asyncio.Task[Any] | None, "Room"] = {}


def current_room() -> "Room | None":
    return _rooms.get(asyncio.current_task())


async def hold(part: Part, size: int) -> None:
    if size > _UNCOUNTED_BYTES and (room := current_room()):
        await room.hold(part, size)


def largest() -> int | None:
    """The most bytes that this request may come to."""
    room = current_room()
    return room.largest if room else None


def check_size(size: int, what: str) -> None:
    most = largest()
    if most is not None and size > most:
        problem = f"With {what}, this request comes to {size / 2**20:.1f} MB, and the limit is {most / 2**20:g} MB."
        raise ProxyError(413, "request_too_large", f"{problem} That is a quarter of server.in_flight_mb.")


def blocked() -> AbstractContextManager[None]:
    """Around a wait for something that another request has."""
    room = current_room()
    return room.budget.blocked(room.claim) if room else nullcontext()


class Lock(asyncio.Lock):
    """For a lock whose holder may call `hold`. It tells the budget who has it, and who waits for it."""

    _takers = 0  # have it or wait for it. `locked` is false while it passes to the next, though a newcomer must wait
    _holder: "Room | None" = None

    async def acquire(self) -> Literal[True]:
        self._takers += 1
        try:
            with blocked() if self._takers > 1 else nullcontext():
                await super().acquire()
        except BaseException:
            self._takers -= 1
            raise
        self._holder = current_room()
        if self._holder:
            self._holder.claim.locks += 1
        return True

    def release(self) -> None:
        super().release()
        self._takers -= 1
        if self._holder:
            self._holder.claim.locks -= 1
            self._holder = None


class Room:
    """A `with` block gives this task's room. All that it holds is given back when the outermost such block ends."""

    def __init__(self, budget: "ByteBudget", tenant: str, overloaded: Callable[[str], ProxyError]) -> None:
        self.budget = budget
        self.claim = Claim(tenant)
        self._overloaded = overloaded
        self._parts: dict[Part, int] = {}
        self._task = asyncio.current_task()

    def __enter__(self) -> "Room":
        return _rooms.setdefault(self._task, self)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if _rooms[self._task] is self:
            del _rooms[self._task]
            self.budget.release(self.claim)

    @property
    def largest(self) -> int:
        return self.budget.capacity // LARGEST_IN_BUDGET

    async def hold(self, part: Part, size: int) -> None:
        """A part that is made again, as a prompt is for a retry, counts once. Raises ProxyError if there is no room."""
        self._parts[part] = max(size, self._parts.get(part, 0))
        total = min(sum(self._parts.values()), max(self.largest, self._parts.get("body", 0)))
        if total <= self.claim.size or self.budget.try_grow(self.claim, total):
            return
        with suppress(TimeoutError):
            async with asyncio.timeout(WAIT_SECONDS):
                if await self.budget.wait_to_grow(self.claim, total):
                    return
        raise self._overloaded(self.claim.tenant)


@dataclass(slots=True, eq=False)
class Claim:
    """What one request holds of one budget."""

    tenant: str
    size: int = 0
    locks: int = 0

    @property
    def has_begun(self) -> bool:
        """Whether it has something that another request may be waiting for."""
        return bool(self.size or self.locks)


class ByteBudget:
    """A number of bytes that requests share.

    One rule keeps it fair: a request gets room only if as much again is left free, both in the whole budget and in its
    tenant's share. So however many large requests are open, a smaller one still fits, and so does another tenant's.

    A request may ask for more while it holds some, or holds a lock, so requests could wait for each other. The budget
    therefore knows which of them are waiting, here or for a lock. One that has begun waits only if it would fit once
    all the others that are at work have ended. Otherwise it is refused, which frees what it holds.
    """

    def __init__(self, capacity: int = 0) -> None:
        self.capacity = capacity
        self.used = 0
        self._by_tenant: dict[str, int] = {}
        self._asking: dict[Claim, tuple[int, asyncio.Future[bool]]] = {}  # in the order of arrival
        self._blocked: set[Claim] = set()  # these wait for something else that a request has

    def try_grow(self, claim: Claim, size: int) -> bool:
        """Raise the claim to `size`, if there is room."""
        if not self._fits(size, self.used - claim.size, self._by_tenant.get(claim.tenant, 0) - claim.size):
            return False
        self._set(claim, size)
        return True

    async def wait_to_grow(self, claim: Claim, size: int) -> bool:
        """False if only requests that are waiting too could make the room."""
        answer: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._asking[claim] = size, answer
        try:
            if claim.has_begun:
                self._refuse_the_stuck()
            return await answer
        finally:
            del self._asking[claim]

    @contextmanager
    def blocked(self, claim: Claim) -> Iterator[None]:
        """Around a wait for a lock, whose holder may be waiting for room."""
        self._blocked.add(claim)
        try:
            self._refuse_the_stuck()
            yield
        finally:
            self._blocked.discard(claim)

    def release(self, claim: Claim) -> None:
        if not claim.size:
            return
        self._set(claim, 0)
        if not self._asking:
            return
        for waiter in sorted(self._asking, key=lambda waiter: not waiter.has_begun):
            size, answer = self._asking[waiter]
            if not answer.done() and self.try_grow(waiter, size):
                answer.set_result(True)

    def _refuse_the_stuck(self) -> None:
        begun = [claim for claim, (_, answer) in self._asking.items() if claim.has_begun and not answer.done()]
        if not begun:
            return
        idle: Counter[str] = Counter()
        for claim in (*begun, *self._blocked):
            idle[claim.tenant] += claim.size
        total = idle.total()
        for claim in reversed(begun):
            size, answer = self._asking[claim]
            if not self._fits(size, total - claim.size, idle[claim.tenant] - claim.size):
                answer.set_result(False)
                idle[claim.tenant] -= claim.size
                total -= claim.size

    def _fits(self, size: int, others: int, tenants_others: int) -> bool:
        return 2 * size <= min(self.capacity - others, self.capacity * _TENANT_SHARE - tenants_others)

    def _set(self, claim: Claim, size: int) -> None:
        growth, claim.size = size - claim.size, size
        self.used += growth
        if held := self._by_tenant.pop(claim.tenant, 0) + growth:  # without auth, every key is a tenant
            self._by_tenant[claim.tenant] = held
