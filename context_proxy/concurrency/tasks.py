"""Work that leaves a request's own task: in a thread or in the background, how much at once, and when again.

Work that holds the event loop delays every other request, but the hop to a thread costs more than most steps of a turn
do. So a caller hands over what its work reads, and it gets a thread only if that would take over a few milliseconds.
"""

import asyncio
import ctypes
import logging
import os
import platform
import threading
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Coroutine, Sized
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from contextvars import copy_context
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")


class _Light(NamedTuple):
    """How much work of one depth takes a few milliseconds."""

    bytes: int
    entries: int


_SCANNED = _Light(bytes=16 * 2**20, entries=2000)
_PARSED = _Light(bytes=2 * 2**20, entries=200)
_ANALYSED = _Light(bytes=32_000, entries=48)

# Parsing or writing JSON takes up to twenty times its size for a moment. It holds the GIL, so a queue loses nothing.
_HUGE_LOAD = 8
_ONE_AT_A_TIME = ThreadPoolExecutor(1, thread_name_prefix="huge")

# After this long a background call ranks with the awaited ones, or a busy tenant could keep others degraded for ever.
_OVERDUE_SECONDS = 30.0

# Pauses, in seconds.
FIRST_PAUSE = 1.0
_LONGEST_DOUBLED_PAUSE = 30.0
LONGEST_PAUSE = 3600.0  # a provider that asks for more is tried again after this long

_M_ARENA_MAX = -8  # from malloc.h
_TRIM_SECONDS = 10


async def run_sized(work: Callable[[], T], *, scans: int | Sized = 0, parses: object = 0, analyses: object = 0) -> T:
    """Run work at once if it is light, and in a thread if it is heavy.

    Give it what the work reads, by how closely: `scans` only passes over it, `parses` parses, writes or hashes its
    JSON, and `analyses` counts, searches or indexes its text. That may be bytes or text or their size, a message, or
    any collection of these. What is scanned is not opened, so a long history costs nothing to hand over.

    The work must read only immutable data, or data that the caller holds a lock on.
    """
    load = _load(parses, _PARSED) if parses else 0
    if load > _HUGE_LOAD:
        return await asyncio.get_running_loop().run_in_executor(_ONE_AT_A_TIME, copy_context().run, work)
    if analyses:
        load += _load(analyses, _ANALYSED)
    if scans:
        load += _load(scans if isinstance(scans, int | bytes | str) else range(len(scans)), _SCANNED)
    if load > 1:
        return await run_heavy(work)
    return work()


async def run_heavy(work: Callable[[], T]) -> T:
    """Run work that blocks, or whose size is not known beforehand."""
    return await asyncio.to_thread(work)


def _load(data: object, light: _Light) -> float:
    """Over 1 is heavy. A range stands for so many entries. Any record is one, and a message adds its payload."""
    if isinstance(data, (bytes, str)):
        return len(data) / light.bytes
    if isinstance(data, int):
        return data / light.bytes
    if isinstance(data, range):
        return len(data) / light.entries
    if isinstance(data, dict) or hasattr(data, "_fields") or not hasattr(data, "__iter__"):
        return 1 / light.entries + len(getattr(data, "payload", b"")) / light.bytes
    load = 0.0
    for member in data:
        load += member / light.bytes if type(member) is int else _load(member, light)
        if load > _HUGE_LOAD:
            break
    return load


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


class _Waiter(NamedTuple):
    tenant: str
    is_awaited: Callable[[], bool]
    since: float


class FairSlots:
    """Shares a bounded number of calls between tenants.

    A slot that comes free goes to a call that a request is waiting for, if there is one. Among equals it goes to the
    tenant that holds the fewest, then to the one that was served longest ago, and then to that tenant's oldest call. A
    call is ranked at that moment and not when it joins the queue, so a job moves up as soon as a request starts to wait
    for it. No slot stands idle while a call is queued, and none is taken away.
    """

    def __init__(self, most: int, at_first: int | None = None) -> None:
        self._most = most
        self._size = min(at_first or most, most)
        self._queue: dict[asyncio.Event, _Waiter] = {}  # oldest first
        self._held: Counter[str] = Counter()
        self._last_served: dict[str, float] = {}  # forgotten whenever the queue is empty

    def narrow(self) -> None:
        """Halve the slots. The calls that hold one go on."""
        self._size = max(self._size // 2, 1)

    def widen(self) -> None:
        self._size = min(self._size + 1, self._most)
        self._hand_out()

    @asynccontextmanager
    async def hold(self, tenant: str, is_awaited: Callable[[], bool] = lambda: False) -> AsyncIterator[None]:
        granted = asyncio.Event()
        self._queue[granted] = _Waiter(tenant, is_awaited, time.monotonic())
        self._hand_out()
        try:
            await granted.wait()
            yield
        finally:
            if granted.is_set():
                self._held -= Counter([tenant])  # this also drops a tenant that holds none
                self._hand_out()
            else:
                del self._queue[granted]

    def _hand_out(self) -> None:
        now = time.monotonic()

        def rank(call: asyncio.Event) -> tuple[bool, int, float]:
            tenant, is_awaited, since = self._queue[call]
            can_wait = not is_awaited() and now - since < _OVERDUE_SECONDS
            return can_wait, self._held[tenant], self._last_served.get(tenant, 0.0)

        while self._queue and self._held.total() < self._size:
            call = min(self._queue, key=rank)
            tenant = self._queue.pop(call).tenant
            self._held[tenant] += 1
            self._last_served[tenant] = now
            call.set()
        if not self._queue:
            self._last_served.clear()


class Backoff:
    """A pause after a failure, which doubles while the failures go on."""

    def __init__(self) -> None:
        self._seconds = 0.0
        self._until = 0.0

    @property
    def waiting(self) -> bool:
        return time.monotonic() < self._until

    def fail(self) -> None:
        if self.waiting:
            return  # calls that ran side by side count as one failure
        self._seconds = min(max(self._seconds * 2, FIRST_PAUSE), _LONGEST_DOUBLED_PAUSE)
        self.wait(self._seconds)

    def wait(self, seconds: float) -> None:
        """Pause for at least so long from now."""
        self._until = max(self._until, time.monotonic() + min(seconds, LONGEST_PAUSE))

    def succeed(self) -> None:
        self._seconds = 0.0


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
