"""Work that leaves a request's own task: what runs in a thread, and what runs in the background.

Work that holds the event loop delays every other request, but the hop to a thread costs more than most steps of a turn
do. So a caller says how large its work is, and it gets a thread only if it would take more than a few milliseconds. The
work must read only immutable data, or data that the caller holds a lock on.
"""

import asyncio
import ctypes
import logging
import os
import platform
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any, TypeVar

T = TypeVar("T")

# How much of each kind of work takes a few milliseconds.
_TEXT_BYTES = 32_000
_INDEXED_TOKENS = 4000
_JSON_BYTES = 2 * 2**20
_MESSAGES_READ = 48
_MESSAGES_WALKED = 2000

# Parsing or writing JSON takes up to twenty times its size for a moment. It holds the GIL, so a queue loses nothing.
_HUGE_JSON_BYTES = 16 * 2**20
_ONE_AT_A_TIME = ThreadPoolExecutor(1, thread_name_prefix="huge")

_M_ARENA_MAX = -8  # from malloc.h
_TRIM_SECONDS = 10


async def run_sized(
    work: Callable[[], T],
    *,
    text_bytes: int = 0,
    indexed_tokens: int = 0,
    json_bytes: int = 0,
    messages_read: int = 0,
    messages_walked: int = 0,
) -> T:
    """Run work at once if it is light, and in a thread if it is heavy.

    `text_bytes` is text to count or search, `indexed_tokens` is text to add to a search index, and `json_bytes` is JSON
    to parse or write. `messages_read` are each parsed, hashed and counted; `messages_walked` are only looked at.
    """
    if json_bytes > _HUGE_JSON_BYTES:
        return await asyncio.get_running_loop().run_in_executor(_ONE_AT_A_TIME, copy_context().run, work)
    load = (
        text_bytes / _TEXT_BYTES
        + indexed_tokens / _INDEXED_TOKENS
        + json_bytes / _JSON_BYTES
        + messages_read / _MESSAGES_READ
        + messages_walked / _MESSAGES_WALKED
    )
    if load > 1:
        return await run_heavy(work)
    return work()


async def run_heavy(work: Callable[[], T]) -> T:
    """Run work that blocks, or whose size is not known beforehand."""
    return await asyncio.to_thread(work)


class Background:
    """Tasks that outlive the request that started them. None is garbage-collected, and shutdown can wait for them."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Start work that nobody has to wait for. If it fails, that is logged."""
        task = self._track(work)
        task.add_done_callback(_log_failure)
        return task

    async def finish(self, work: Coroutine[Any, Any, T]) -> T:
        """Wait for work that must run to its end even if the caller is cancelled."""
        return await asyncio.shield(self._track(work))

    async def idle(self) -> None:
        """Wait until there are no tasks, including those that other tasks start."""
        while self._tasks:
            await asyncio.wait(self._tasks)

    async def close(self, grace_seconds: float) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=grace_seconds)
        while self._tasks:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks)

    def _track(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task


def _log_failure(task: asyncio.Task[Any]) -> None:
    if not task.cancelled() and task.exception():
        logging.getLogger("context_proxy").error("A background job failed.", exc_info=task.exception())


def keep_level() -> None:
    """Keep the memory of a long-running process level, where its C library is glibc. Call it before threads start.

    glibc gives each thread an arena of its own, and memory that is freed in one arena is of no use to the others. An
    index is built in whichever thread is free, so in time every arena grows to hold the whole cache. One arena avoids
    that, and the threads hardly compete for it, since they take turns at the GIL. glibc also keeps freed pages that lie
    below one in use, until it is asked to give them back.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    if "MALLOC_ARENA_MAX" not in os.environ:
        libc.mallopt(_M_ARENA_MAX, 1)

    def trim_forever() -> None:
        while True:
            time.sleep(_TRIM_SECONDS)
            libc.malloc_trim(ctypes.c_size_t(0))

    threading.Thread(target=trim_forever, name="trim", daemon=True).start()
