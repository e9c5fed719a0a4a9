"""Work that outlives a request, and work that is too heavy for the event loop."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")
HEAVY_BYTES = 32_000  # counting this much text takes a few milliseconds
HEAVY_BODY = 2**21  # and so does parsing this much JSON


class Background:
    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = self._track(work)
        task.add_done_callback(_report)
        return task

    async def finish(self, work: Coroutine[Any, Any, T]) -> T:
        """Wait for work that must run to its end even if the client leaves."""
        return await asyncio.shield(self._track(work))

    async def idle(self) -> None:
        while self._tasks:
            await asyncio.wait(self._tasks)

    async def close(self, grace: float) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=grace)
        while self._tasks:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks)

    def _track(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task


def _report(task: asyncio.Task[Any]) -> None:
    if not task.cancelled() and (error := task.exception()):
        logging.getLogger("context_proxy").error("A background job failed.", exc_info=error)


async def compute(heavy: bool, work: Callable[[], T]) -> T:
    """A thread costs more than light work does, so only heavy work gets one."""
    return await asyncio.to_thread(work) if heavy else work()
