"""Shares a bounded number of model calls between tenants.

A slot that comes free goes to a call that a request is waiting for, if there is one. Among equals it goes to the tenant
that holds the fewest, then to the one that was served longest ago, and then to that tenant's oldest call. A call is
ranked at that moment and not when it joins the queue, so a job moves up as soon as a request starts to wait for it.
No slot stands idle while a call is queued, and none is taken away.
"""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import NamedTuple

# After this long a background call ranks with the awaited ones, or a busy tenant could keep others degraded for ever.
_OVERDUE_SECONDS = 30.0


class Claim(NamedTuple):
    tenant: str
    is_awaited: Callable[[], bool] = lambda: False


class FairSlots:
    def __init__(self, most: int, at_first: int | None = None) -> None:
        self._most = most
        self._size = min(at_first or most, most)
        self._queue: dict[asyncio.Event, tuple[Claim, float]] = {}  # oldest first, each with the time that it came
        self._held: Counter[str] = Counter()
        self._last_served: dict[str, float] = {}  # forgotten whenever the queue is empty

    def narrow(self) -> None:
        """Halve the slots. The calls that hold one go on."""
        self._size = max(self._size // 2, 1)

    def widen(self) -> None:
        self._size = min(self._size + 1, self._most)
        self._hand_out()

    @asynccontextmanager
    async def hold(self, claim: Claim) -> AsyncIterator[None]:
        granted = asyncio.Event()
        self._queue[granted] = claim, time.monotonic()
        self._hand_out()
        try:
            await granted.wait()
            yield
        finally:
            if granted.is_set():
                self._held -= Counter([claim.tenant])  # this also drops a tenant that holds none
                self._hand_out()
            else:
                del self._queue[granted]

    def _hand_out(self) -> None:
        now = time.monotonic()

        def rank(call: asyncio.Event) -> tuple[bool, int, float]:
            claim, queued = self._queue[call]
            can_wait = not claim.is_awaited() and now - queued < _OVERDUE_SECONDS
            return can_wait, self._held[claim.tenant], self._last_served.get(claim.tenant, 0.0)

        while self._queue and self._held.total() < self._size:
            call = min(self._queue, key=rank)
            claim, _ = self._queue.pop(call)
            self._held[claim.tenant] += 1
            self._last_served[claim.tenant] = now
            call.set()
        if not self._queue:
            self._last_served.clear()
