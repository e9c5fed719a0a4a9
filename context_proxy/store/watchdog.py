"""Notices a database that has gone silent, so that requests do not each wait for it.

A query that takes long proves nothing: it may be large, or be waiting for a lock or a connection. So when operations
are waiting and none has ended for a while, a probe decides. If that gets no answer either, the waiting operations fail,
and later ones fail at once. The probe is then repeated until it is answered.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from context_proxy.errors import StoreError

T = TypeVar("T")
CHECK_SECONDS = 0.5


class Watchdog:
    def __init__(self, probe: Callable[[], Awaitable[bool]]) -> None:
        """`probe` says whether the database answers, and has its own timeout."""
        self._probe = probe
        self._waiting: set[asyncio.Timeout] = set()
        self._is_silent = False
        self._has_answered = False  # since the last check

    async def guard(self, operation: Callable[[], Awaitable[T]]) -> T:
        """Raises StoreError if the database is silent, or is found to be meanwhile."""
        if self._is_silent:
            raise _silent()
        try:
            async with asyncio.timeout(None) as deadline:
                self._waiting.add(deadline)
                try:
                    result = await operation()
                finally:
                    self._waiting.discard(deadline)
        except TimeoutError:
            raise _silent() from None
        self._has_answered = True
        return result

    async def watch_forever(self) -> None:
        while True:
            was_waiting, self._has_answered = bool(self._waiting), False
            await asyncio.sleep(CHECK_SECONDS)
            if was_waiting and not self._has_answered and not await self._probe() and not self._has_answered:
                await self._wait_for_an_answer()

    async def _wait_for_an_answer(self) -> None:
        self._is_silent = True
        while self._waiting:
            self._waiting.pop().reschedule(0)
        while not await self._probe():
            await asyncio.sleep(CHECK_SECONDS)
        self._is_silent = False


def _silent() -> StoreError:
    return StoreError("the database has stopped answering")
