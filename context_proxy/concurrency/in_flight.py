"""What one request holds of `server.in_flight_mb`: its body, and all that it brings back from the store.

Whoever is about to read or copy something large calls `hold` first. A request's `Room` belongs to its task, so that
call does nothing in a background job, a command or the library, where no client is there to be told to retry.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, Literal

from context_proxy.concurrency.budget import ByteBudget, Claim
from context_proxy.errors import ProxyError

WAIT_SECONDS = 30.0
LARGEST_IN_BUDGET = 4  # a budget holds this many of the largest request, so that one always fits
_UNCOUNTED_BYTES = 16_000  # from the store; any open request takes about as much

Part = Literal["body", "snapshot", "system prompt", "response", "text", "media"]


class Room:
    def __init__(self, budget: ByteBudget, tenant: str, overloaded: Callable[[str], ProxyError]) -> None:
        self.budget = budget
        self.claim = Claim(tenant)
        self._overloaded = overloaded
        self._parts: dict[Part, int] = {}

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


_rooms: dict[asyncio.Task[Any] | None, Room] = {}


@contextmanager
def room_for(budget: ByteBudget, tenant: str, overloaded: Callable[[str], ProxyError]) -> Iterator[Room]:
    """This task's room. All that it holds is given back when the outermost such block ends."""
    task = asyncio.current_task()
    if task in _rooms:
        yield _rooms[task]
        return
    room = _rooms[task] = Room(budget, tenant, overloaded)
    try:
        yield room
    finally:
        del _rooms[task]
        budget.release(room.claim)


async def hold(part: Part, size: int) -> None:
    if size > _UNCOUNTED_BYTES and (room := _rooms.get(asyncio.current_task())):
        await room.hold(part, size)


def largest() -> int | None:
    """The most bytes that this request may come to."""
    room = _rooms.get(asyncio.current_task())
    return room.largest if room else None


def check_size(size: int, what: str) -> None:
    most = largest()
    if most is not None and size > most:
        problem = f"With {what}, this request comes to {size / 2**20:.1f} MB, and the limit is {most / 2**20:g} MB."
        raise ProxyError(413, "request_too_large", f"{problem} That is a quarter of server.in_flight_mb.")


def blocked() -> AbstractContextManager[None]:
    """Around a wait for a lock that another request has."""
    room = _rooms.get(asyncio.current_task())
    return room.budget.blocked(room.claim) if room else nullcontext()
