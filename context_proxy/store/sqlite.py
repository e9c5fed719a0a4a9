"""The SQLite driver.

sqlite3 blocks, so scripts run on threads, each with its own connection and queue. Each kind of read has one, so that a
slow search holds up no turn. Another takes all the writes that are waiting and commits them in one transaction, with a
savepoint around each so that they fail separately. The database is in WAL mode, so reads never wait for a write.

A light script costs less than the hop to a thread and back. So while no write is queued, the event loop borrows the
writer's connection and runs it at once. The loop must never wait, so outside a batch that connection has no busy
timeout and makes no checkpoints. If the script fails there for any reason, it goes to a thread after all. Every so
often the loop asks the writer thread for the checkpoint that it has skipped.

Deleted text can be read in the log until that is truncated, which a read that is under way prevents. A checkpoint that
waits for the read keeps every write waiting too. So it gives up soon and is made again until it succeeds, and only the
delete's caller waits for that, for a while. A delete that finds no room is made again in steps: see disk.py.
"""

import asyncio
import os
import sqlite3
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar

from context_proxy.concurrency.tasks import run_heavy
from context_proxy.errors import StoreError, StoreFullError, UsageError
from context_proxy.store import schema
from context_proxy.store.disk import Disk, checkpoint, is_lack_of_room, with_note_of_orphans
from context_proxy.store.driver import READS, Access, Query, Script, Store

T = TypeVar("T")
_WORDS = {
    "$SERIAL": "INTEGER PRIMARY KEY AUTOINCREMENT",
    "$FLOAT": "REAL",
    "$BYTES": "BLOB",
    "$NOW": "clock()",
    "$SKIP_LOCKED": "",
    "$LOCK": "",  # writes take turns anyway
    "$COUNTED": "",  # `RETURNING` would make a temporary table, and `_drive` has the count without it
    "$SQLITE": "",
}
_MIN_SQLITE_VERSION = (3, 35)  # for RETURNING
_BUSY_MS = 3000
_STILL_BUSY_MS = 50  # once a write has timed out, the next ones do not each wait as long
_TRUNCATE_BUSY_MS = 20  # enough for the reads of a turn to end
_TRUNCATE_PAUSE_SECONDS = 0.2
_MAX_BATCH_SIZE = 128
_PAGES_OF_A_STATEMENT = 2  # about what a light write adds to the log
_PAGES_OF_A_TRANSACTION = 8
_WAL_CHECKPOINT_PAGES = 250  # about 1 MB
_WAL_SIZE_LIMIT_BYTES = 1_100_000  # a log that has grown past its usual size is cut back to this
_WAL_SWITCH_ATTEMPTS = 50
_WAL_SWITCH_PAUSE_SECONDS = 0.05


class _Job(NamedTuple):
    script: Callable[[], Script[Any]]
    access: Access
    future: asyncio.Future[Any]


_Queue = SimpleQueue[_Job | None]  # None tells the thread to stop
# Runs a batch on a connection, and gives each job's result or exception.
_BatchRunner = Callable[[sqlite3.Connection, list[_Job]], list[Any]]


class SqliteStore(Store):
    def __init__(self, url: str) -> None:
        path, _, options = url.removeprefix("sqlite:///").partition("?")
        self.path = Path(path).expanduser().absolute()
        self._synchronous = "FULL" if options == "synchronous=full" else "NORMAL"
        self._connect = partial(_connect, self.path, synchronous=self._synchronous, busy_ms=_BUSY_MS)
        self._disk = Disk(self.path)
        self._reads: dict[Access, _Queue] = {access: SimpleQueue() for access in READS}
        self._writes: _Queue = SimpleQueue()
        self._threads: list[tuple[threading.Thread, _Queue]] = []
        self._inode = 0
        self._writer: sqlite3.Connection | None = None
        self._lock_timed_out = False  # whether the last batch of writes failed to get the lock
        self._queued_writes = 0  # while there are none, the event loop may use the writer's connection
        self._light_pages = 0  # about how many the event loop has written since it asked for a checkpoint
        self._log_holds_deleted = False  # only the writer thread sets it
        self._truncating: asyncio.Task[None] | None = None

    async def open(self) -> None:
        if sqlite3.sqlite_version_info < _MIN_SQLITE_VERSION:
            raise UsageError(f"SQLite 3.35 or later is needed, and this Python has {sqlite3.sqlite_version}.")
        try:
            self._writer = await run_heavy(self._open_with_room)
            readers = {access: self._connect() for access in READS}
        except (sqlite3.Error, OSError) as error:
            cause = getattr(error, "strerror", None) or error
            raise UsageError(f"Cannot open the store {self.path}: {cause}.") from None
        for access, reader in readers.items():
            self._start_thread(self._reads[access], reader, _read_batch)
        self._start_thread(self._writes, self._writer, self._write_batch)

    async def close(self) -> None:
        threads = self._threads
        self._threads = []  # from here on `run` refuses, and what is already queued is finished
        if self._truncating:
            self._truncating.cancel()
        for thread, queue in threads:
            queue.put(None)
            await run_heavy(thread.join)

    async def run(self, script: Callable[[], Script[T]], access: Access, light: bool = False) -> T:
        if not self._threads or not self._writer:
            raise StoreError("it is closed")
        waits_for_disk = self._synchronous == "FULL" and access not in READS
        if light and not waits_for_disk and self._queued_writes == 0:
            try:
                return self._run_on_loop(self._writer, script(), access)
            except (sqlite3.Error, OSError):
                pass  # the thread will wait for the lock, or report the failure
        result = await self._enqueue(script, access)
        if access is Access.ERASE and result and self._truncating:
            await asyncio.wait([self._truncating], timeout=_BUSY_MS / 1000)
        return result

    def _run_on_loop(self, connection: sqlite3.Connection, script: Script[T], access: Access) -> T:
        self._check_file()
        if access in READS:
            return _drive(connection, script)
        if access is Access.SINGLE:
            result = _drive(connection, script)
            self._light_pages += _PAGES_OF_A_STATEMENT
        else:
            connection.execute("BEGIN IMMEDIATE")
            with connection:
                result = _drive(connection, script)
            self._light_pages += _PAGES_OF_A_TRANSACTION
        if self._light_pages >= _WAL_CHECKPOINT_PAGES:
            self._light_pages = 0
            # The job still runs. Cancelling its future only says that nobody waits for the result.
            self._enqueue(_restart_log, Access.WRITE).cancel()
        return result

    def _enqueue(self, script: Callable[[], Script[T]], access: Access) -> asyncio.Future[T]:
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        job = _Job(script, access, future)
        if access in READS:
            self._reads[access].put(job)
        else:
            self._queued_writes += 1
            self._writes.put(job)
        return future

    def _deliver(self, jobs: list[_Job], results: list[Any]) -> None:
        """Runs on the event loop, as does every other use of `_queued_writes`, which therefore needs no lock."""
        for job, result in zip(jobs, results, strict=True):
            if job.access not in READS:
                self._queued_writes -= 1
            if job.future.cancelled():
                continue
            if isinstance(result, Exception):
                job.future.set_exception(result)
            else:
                job.future.set_result(result)
        if self._log_holds_deleted and self._threads and not self._truncating:
            self._truncating = asyncio.create_task(self._keep_truncating())

    async def _keep_truncating(self) -> None:
        try:
            while self._log_holds_deleted:
                await asyncio.sleep(_TRUNCATE_PAUSE_SECONDS)
                with suppress(StoreError):
                    await self._enqueue(_truncate_log, Access.WRITE)
        finally:
            self._truncating = None

    def _check_file(self) -> None:
        """SQLite would go on writing to a file that has been deleted or replaced, and all of that would be lost."""
        if os.stat(self.path).st_ino != self._inode:
            raise FileNotFoundError

    def _open_with_room(self) -> sqlite3.Connection:
        """Even opening it takes room, for the log's index."""
        try:
            return self._open_writer()
        except sqlite3.Error as error:
            if not is_lack_of_room(error):
                raise
        self._disk.release_reserve()
        return self._open_writer()

    def _open_writer(self) -> sqlite3.Connection:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        if not self.path.exists():
            self.path.touch(mode=0o600)
        self._inode = self.path.stat().st_ino
        connection = self._connect()
        _switch_to_wal(connection)
        _migrate(connection)
        _forbid_waiting(connection)
        return connection

    def _start_thread(self, queue: _Queue, connection: sqlite3.Connection, run_batch: _BatchRunner) -> None:
        loop = asyncio.get_running_loop()
        thread = threading.Thread(target=self._serve, args=(loop, queue, connection, run_batch), daemon=True)
        self._threads.append((thread, queue))
        thread.start()

    def _serve(
        self, loop: asyncio.AbstractEventLoop, queue: _Queue, connection: sqlite3.Connection, run_batch: _BatchRunner
    ) -> None:
        stopping = False
        while not stopping:
            jobs, stopping = _next_batch(queue)
            try:
                self._check_file()
                results = run_batch(connection, jobs)
            except FileNotFoundError:
                results = [StoreError("its file is gone") for _ in jobs]
            except (sqlite3.Error, OSError) as error:
                results = [_store_error(error) for _ in jobs]
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self._deliver, jobs, results)
            del jobs, results  # they may be large, and the next batch may be long in coming
        connection.close()

    def _write_batch(self, connection: sqlite3.Connection, jobs: list[_Job]) -> list[Any]:
        _allow_waiting(connection, _STILL_BUSY_MS if self._lock_timed_out else _BUSY_MS)
        try:
            if any(job.script is _restart_log for job in jobs):
                checkpoint(connection, "PASSIVE")
            self._disk.keep_room(connection)
            results = self._transact(connection, jobs)
            for place, job in enumerate(jobs):
                if isinstance(results[place], StoreFullError):
                    results[place] = self._try_alone(connection, job)
            if any(job.access is Access.ERASE for job in jobs):
                self._disk.clear_orphans(connection)
            has_deleted = any(job.access is Access.ERASE and result for job, result in zip(jobs, results, strict=True))
            if has_deleted or any(job.script is _truncate_log for job in jobs):
                _allow_waiting(connection, _TRUNCATE_BUSY_MS)
                self._log_holds_deleted = checkpoint(connection, "TRUNCATE")
            return results
        finally:
            _forbid_waiting(connection)

    def _transact(self, connection: sqlite3.Connection, jobs: list[_Job]) -> list[Any]:
        try:
            self._lock_timed_out = True  # and it stays so if the next line raises
            connection.execute("BEGIN IMMEDIATE")
            self._lock_timed_out = False
            with connection:
                return _run_in_savepoints(connection, jobs)
        except sqlite3.Error as error:
            return [_store_error(error) for _ in jobs]

    def _try_alone(self, connection: sqlite3.Connection, job: _Job) -> Any:
        """It may have been another job of its batch that found no room, or only the log that was full."""
        if job.access is Access.ERASE:
            with self._disk.orphans_allowed(connection):
                (result,) = self._transact(connection, [job._replace(script=partial(with_note_of_orphans, job.script))])
            return result
        checkpoint(connection, "PASSIVE")
        (result,) = self._transact(connection, [job])
        if isinstance(result, StoreFullError):
            self.has_lacked_room = True
        return result


def _store_error(error: Exception) -> StoreError:
    return StoreFullError(str(error)) if is_lack_of_room(error) else StoreError(str(error))


def _restart_log() -> Script[None]:
    """A write that changes nothing. The writer thread makes a checkpoint before any batch that holds it.

    The first write after a checkpoint starts the log afresh, which takes a disk flush. This is that write, so that
    the flush does not fall to the event loop.
    """
    [(version,)] = yield Query("PRAGMA user_version")
    yield Query(f"PRAGMA user_version = {version}")


def _truncate_log() -> Script[None]:
    """It does nothing itself. The writer thread truncates the log after any batch that holds it."""
    yield Query("SELECT 1")


def _next_batch(queue: _Queue) -> tuple[list[_Job], bool]:
    """Wait for a job, and take those behind it too. Also says whether the thread has been told to stop."""
    waiting = [queue.get()]
    while not queue.empty() and len(waiting) < _MAX_BATCH_SIZE:
        waiting.append(queue.get())
    return [job for job in waiting if job is not None], None in waiting


def _read_batch(connection: sqlite3.Connection, jobs: list[_Job]) -> list[Any]:
    return [_outcome(connection, job) for job in jobs]


def _run_in_savepoints(connection: sqlite3.Connection, jobs: list[_Job]) -> list[Any]:
    """A job that fails is rolled back alone, and the others keep their work."""
    results = []
    for job in jobs:
        connection.execute("SAVEPOINT job")
        result = _outcome(connection, job)
        results.append(result)
        if isinstance(result, Exception):
            if not connection.in_transaction:  # a full disk ends the whole transaction
                return [result] * len(jobs)
            connection.execute("ROLLBACK TO job")
        connection.execute("RELEASE job")
    return results


def _outcome(connection: sqlite3.Connection, job: _Job) -> Any:
    """The script's result, or the exception for its caller."""
    try:
        return _drive(connection, job.script())
    except sqlite3.Error as error:
        return _store_error(error)
    except Exception as error:  # noqa: BLE001 - raised again in the caller, and this thread must live on
        return error


# One connection. Every call here blocks.


def _connect(path: Path, *, synchronous: str, busy_ms: int) -> sqlite3.Connection:
    connection = sqlite3.connect(path, timeout=busy_ms / 1000, isolation_level=None, check_same_thread=False)
    connection.create_function("translate", 3, _translate, deterministic=True)
    # SQLite's own clock ticks in milliseconds, which is too coarse to tell whether a request came before an erasure.
    connection.create_function("clock", 0, time.time)
    connection.execute("PRAGMA foreign_keys = ON")
    connection.execute("PRAGMA secure_delete = ON")
    connection.execute(f"PRAGMA journal_size_limit = {_WAL_SIZE_LIMIT_BYTES}")
    connection.execute(f"PRAGMA synchronous = {synchronous}")
    return connection


def _drive(connection: sqlite3.Connection, script: Script[T]) -> T:
    """Run each query that the script yields and send it the rows, until it returns."""
    try:
        query = next(script)
        while True:
            execute = connection.executemany if query.many else connection.execute
            cursor = execute(_in_dialect(query.sql), query.arguments)
            query = script.send(cursor.fetchall() if cursor.description else [()] * cursor.rowcount)
    except StopIteration as stop:
        result: T = stop.value
        return result


def _allow_waiting(connection: sqlite3.Connection, milliseconds: int) -> None:
    connection.execute(f"PRAGMA busy_timeout = {milliseconds}")
    connection.execute(f"PRAGMA wal_autocheckpoint = {_WAL_CHECKPOINT_PAGES}")


def _forbid_waiting(connection: sqlite3.Connection) -> None:
    """Make a connection safe for the event loop: it waits neither for a lock nor for a checkpoint's disk flush."""
    connection.execute("PRAGMA busy_timeout = 0")
    connection.execute("PRAGMA wal_autocheckpoint = 0")


def _switch_to_wal(connection: sqlite3.Connection) -> None:
    """This pragma ignores the busy timeout, and several workers may be opening a new file at once."""
    for attempt in range(1, _WAL_SWITCH_ATTEMPTS + 1):
        try:
            connection.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if attempt == _WAL_SWITCH_ATTEMPTS or error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
                raise
            time.sleep(_WAL_SWITCH_PAUSE_SECONDS)


def _migrate(connection: sqlite3.Connection) -> None:
    if not schema.statements(_version(connection), but="$POSTGRES"):
        return
    connection.execute("PRAGMA foreign_keys = OFF")  # or a table that is made again would take all other rows with it
    progress = schema.Progress()
    with progress.reported():
        _lock_for_migrating(connection)
        # Another process may have migrated while this one waited for the lock.
        for statement in progress.steps(_version(connection), but="$POSTGRES"):
            connection.execute(_in_dialect(statement))
        connection.execute(f"PRAGMA user_version = {len(schema.MIGRATIONS)}")
        (conversations,) = connection.execute("SELECT count(*) FROM cp_conversations").fetchone()
        connection.execute("COMMIT")
    connection.execute("PRAGMA foreign_keys = ON")
    progress.committed(conversations)


def _lock_for_migrating(connection: sqlite3.Connection) -> None:
    """Another process that upgrades an older store holds the lock for longer than the busy timeout."""
    while True:
        try:
            connection.execute("BEGIN IMMEDIATE")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or not _version(connection):
                raise


def _version(connection: sqlite3.Connection) -> int:
    (version,) = connection.execute("PRAGMA user_version").fetchone()
    return int(version)


@cache
def _in_dialect(sql: str) -> str:
    return schema.in_dialect(sql, _WORDS)


def _translate(text: str, old: str, new: str) -> str:
    """PostgreSQL's function of this name, for SQLite."""
    for one, other in zip(old, new, strict=True):
        text = text.replace(one, other)
    return text
