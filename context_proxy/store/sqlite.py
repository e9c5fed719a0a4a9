"""The SQLite driver: one thread reads, and one writes all that is waiting in a single transaction.

A light operation costs less than the hop to a thread, so it runs at once if it needs no lock wait and no disk flush.
"""

import asyncio
import os
import sqlite3
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar

from context_proxy.errors import StoreError, UsageError
from context_proxy.store import migrations
from context_proxy.store.scripts import Access, Query, Script
from context_proxy.store.sql import SqlStore

T = TypeVar("T")
_WORDS = {
    "$SERIAL": "INTEGER PRIMARY KEY AUTOINCREMENT",
    "$FLOAT": "REAL",
    "$BYTES": "BLOB",
    "$NOW": "((julianday('now') - 2440587.5) * 86400.0)",
}
_BUSY_MS = 3000
_STILL_BUSY_MS = 50  # once a write has timed out, the next ones do not each wait as long
_MOST_IN_A_BATCH = 128
_LOG_PAGES = 250
_WRITES_PER_CHECKPOINT = 32  # about as many pages


class _Job(NamedTuple):
    script: Callable[[], Script[Any]]
    access: Access
    future: asyncio.Future[Any]


_Queue = SimpleQueue[_Job | None]


class SqliteStore(SqlStore):
    def __init__(self, url: str) -> None:
        path, _, options = url.removeprefix("sqlite:///").partition("?")
        self.path = Path(path).expanduser().absolute()
        self._synchronous = "FULL" if options == "synchronous=full" else "NORMAL"
        self._reads: _Queue = SimpleQueue()
        self._writes: _Queue = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._inode = 0
        self._locked = False
        self._writer: sqlite3.Connection | None = None
        self._queued = 0  # while there are none, the event loop may use the writer's connection
        self._light_writes = 0

    async def open(self) -> None:
        if sqlite3.sqlite_version_info < (3, 35):
            raise UsageError(f"SQLite 3.35 or later is needed, and this Python has {sqlite3.sqlite_version}.")
        try:
            writer = self._writer = await asyncio.to_thread(self._prepare)
            reader = self._connect()
        except (sqlite3.Error, OSError) as error:
            raise UsageError(
                f"Cannot open the store {self.path}: {getattr(error, 'strerror', None) or error}."
            ) from None
        for queue, connection, work in ((self._reads, reader, self._read), (self._writes, writer, self._write)):
            arguments = asyncio.get_running_loop(), queue, connection, work
            self._threads.append(threading.Thread(target=self._serve, args=arguments, daemon=True))
            self._threads[-1].start()

    async def close(self) -> None:
        threads, self._threads = self._threads, []
        for queue, thread in zip((self._reads, self._writes), threads, strict=False):
            queue.put(None)
            await asyncio.to_thread(thread.join)

    async def run(self, script: Callable[[], Script[T]], access: Access, light: bool = False) -> T:
        if not self._threads or not self._writer:
            raise StoreError("it is closed")
        if light and not self._queued and (access is Access.READ or self._synchronous == "NORMAL"):
            with suppress(sqlite3.Error, OSError):  # the thread will wait for the lock, or report the failure
                return self._run_now(self._writer, script(), access)
        return await self._enqueue(script, access)

    def _run_now(self, connection: sqlite3.Connection, script: Script[T], access: Access) -> T:
        self._check_file()
        if access is Access.READ:
            return _drive(connection, script)
        connection.execute("BEGIN IMMEDIATE")
        with connection:
            result = _drive(connection, script)
        self._light_writes += 1
        if self._light_writes % _WRITES_PER_CHECKPOINT == 0:
            self._enqueue(_touch, Access.WRITE).cancel()  # nobody waits for it
        return result

    def _enqueue(self, script: Callable[[], Script[T]], access: Access) -> asyncio.Future[T]:
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._queued += access is not Access.READ
        (self._reads if access is Access.READ else self._writes).put(_Job(script, access, future))
        return future

    def _deliver(self, jobs: list[_Job], results: list[Any]) -> None:
        for job, result in zip(jobs, results, strict=True):
            self._queued -= job.access is not Access.READ
            if not job.future.cancelled():
                (job.future.set_exception if isinstance(result, Exception) else job.future.set_result)(result)

    def _check_file(self) -> None:
        if os.stat(self.path).st_ino != self._inode:
            raise FileNotFoundError

    def _connect(self) -> sqlite3.Connection:
        connection = sqlite3.connect(self.path, _BUSY_MS / 1000, isolation_level=None, check_same_thread=False)
        pragmas = "foreign_keys = ON", "secure_delete = ON", "journal_size_limit = 1100000"
        for pragma in (*pragmas, f"synchronous = {self._synchronous}"):
            connection.execute(f"PRAGMA {pragma}")
        return connection

    def _prepare(self) -> sqlite3.Connection:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        if not self.path.exists():
            self.path.touch(0o600)
        self._inode = self.path.stat().st_ino
        connection = self._connect()
        for attempts_left in reversed(range(50)):
            try:
                connection.execute("PRAGMA journal_mode = WAL")  # this one does not wait for a lock by itself
                break
            except sqlite3.OperationalError as error:
                if not attempts_left or error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
                    raise
                time.sleep(0.05)
        if migrations.statements(connection.execute("PRAGMA user_version").fetchone()[0]):
            connection.execute("BEGIN IMMEDIATE")
            for statement in migrations.statements(connection.execute("PRAGMA user_version").fetchone()[0]):
                connection.execute(_spelt(statement))
            connection.execute(f"PRAGMA user_version = {len(migrations.MIGRATIONS)}")
            connection.execute("COMMIT")
        _allow_waiting(connection, 0)
        return connection

    def _serve(
        self,
        loop: asyncio.AbstractEventLoop,
        queue: _Queue,
        connection: sqlite3.Connection,
        work: Callable[[sqlite3.Connection, list[_Job]], list[Any]],
    ) -> None:
        running = True
        while running:
            waiting = [queue.get()]
            while not queue.empty() and len(waiting) < _MOST_IN_A_BATCH:
                waiting.append(queue.get())
            running = None not in waiting
            jobs = [job for job in waiting if job]
            try:
                self._check_file()
                results = work(connection, jobs)
            except (sqlite3.Error, OSError) as error:
                cause = "its file is gone" if isinstance(error, FileNotFoundError) else str(error)
                results = [StoreError(cause) for _ in jobs]
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self._deliver, jobs, results)
            del waiting, jobs, results
        connection.close()

    def _read(self, connection: sqlite3.Connection, jobs: list[_Job]) -> list[Any]:
        return [_outcome(connection, job) for job in jobs]

    def _write(self, connection: sqlite3.Connection, jobs: list[_Job]) -> list[Any]:
        _allow_waiting(connection, _STILL_BUSY_MS if self._locked else _BUSY_MS)
        try:
            if any(job.script is _touch for job in jobs):
                _checkpoint(connection, "PASSIVE")
            self._locked = True
            connection.execute("BEGIN IMMEDIATE")
            self._locked = False
            with connection:
                results = _each_alone(connection, jobs)
            if any(job.access is Access.ERASE and result for job, result in zip(jobs, results, strict=True)):
                _checkpoint(connection, "TRUNCATE")
            return results
        finally:
            _allow_waiting(connection, 0)


def _allow_waiting(connection: sqlite3.Connection, milliseconds: int) -> None:
    """With none, it waits neither for a lock nor for the flush of a checkpoint."""
    connection.execute(f"PRAGMA busy_timeout = {milliseconds}")
    connection.execute(f"PRAGMA wal_autocheckpoint = {_LOG_PAGES if milliseconds else 0}")


def _checkpoint(connection: sqlite3.Connection, mode: str) -> None:
    with suppress(sqlite3.Error):
        connection.execute(f"PRAGMA wal_checkpoint({mode})")


def _touch() -> Script[None]:
    """The first write after a checkpoint starts the log afresh, which takes a flush. So the thread makes it."""
    rows = yield Query("PRAGMA user_version")
    yield Query(f"PRAGMA user_version = {rows[0][0]}")


def _each_alone(connection: sqlite3.Connection, jobs: list[_Job]) -> list[Any]:
    """One job's failure undoes no other's work."""
    results = []
    for job in jobs:
        connection.execute("SAVEPOINT job")
        results.append(_outcome(connection, job))
        if isinstance(results[-1], Exception):
            if not connection.in_transaction:  # a full disk ends the whole transaction
                return [results[-1]] * len(jobs)
            connection.execute("ROLLBACK TO job")
        connection.execute("RELEASE job")
    return results


@cache
def _spelt(sql: str) -> str:
    return migrations.in_dialect(sql, _WORDS)


def _drive(connection: sqlite3.Connection, script: Script[T]) -> T:
    try:
        query = next(script)
        while True:
            execute = connection.executemany if query.many else connection.execute
            query = script.send(execute(_spelt(query.sql), query.arguments).fetchall())
    except StopIteration as stop:
        result: T = stop.value
        return result


def _outcome(connection: sqlite3.Connection, job: _Job) -> Any:
    """The script's result, or the exception for its caller."""
    try:
        return _drive(connection, job.script())
    except sqlite3.Error as error:
        return StoreError(str(error))
    except Exception as error:  # noqa: BLE001 - raised again in the caller, and this thread must live on
        return error
