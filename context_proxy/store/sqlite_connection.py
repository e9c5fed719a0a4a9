"""One SQLite connection: its settings, its format, and running a script on it. Every call here blocks."""

import sqlite3
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TypeVar

from context_proxy.store import schema, searching
from context_proxy.store.driver import Script

T = TypeVar("T")
_WORDS = {
    "$SERIAL": "INTEGER PRIMARY KEY AUTOINCREMENT",
    "$FLOAT": "REAL",
    "$BYTES": "BLOB",
    "$NOW": "clock()",
    "$SKIP_LOCKED": "",
    "$LOCK": "",  # writes take turns anyway
    "$SQLITE": "",
}
_WAL_CHECKPOINT_PAGES = 250  # about 1 MB
_WAL_SIZE_LIMIT_BYTES = 1_100_000  # a log that has grown past its usual size is cut back to this
_WAL_SWITCH_ATTEMPTS = 50
_WAL_SWITCH_PAUSE_SECONDS = 0.05


def connect(path: Path, *, synchronous: str, busy_ms: int) -> sqlite3.Connection:
    connection = sqlite3.connect(path, timeout=busy_ms / 1000, isolation_level=None, check_same_thread=False)
    connection.create_function("translate", 3, searching.translate, deterministic=True)
    # SQLite's own clock ticks in milliseconds, which is too coarse to tell whether a request came before an erasure.
    connection.create_function("clock", 0, time.time)
    connection.execute("PRAGMA foreign_keys = ON")
    connection.execute("PRAGMA secure_delete = ON")
    connection.execute(f"PRAGMA journal_size_limit = {_WAL_SIZE_LIMIT_BYTES}")
    connection.execute(f"PRAGMA synchronous = {synchronous}")
    return connection


def drive(connection: sqlite3.Connection, script: Script[T]) -> T:
    """Run each query that the script yields and send it the rows, until it returns."""
    try:
        query = next(script)
        while True:
            execute = connection.executemany if query.many else connection.execute
            rows = execute(_in_dialect(query.sql), query.arguments).fetchall()
            query = script.send(rows)
    except StopIteration as stop:
        result: T = stop.value
        return result


def checkpoint(connection: sqlite3.Connection, mode: str) -> bool:
    """Says whether another connection stood in its way, so that it is worth making again. A failure is ignored."""
    with suppress(sqlite3.Error):
        is_blocked, _, _ = connection.execute(f"PRAGMA wal_checkpoint({mode})").fetchone()
        return bool(is_blocked)
    return False


def allow_waiting(connection: sqlite3.Connection, milliseconds: int) -> None:
    connection.execute(f"PRAGMA busy_timeout = {milliseconds}")
    connection.execute(f"PRAGMA wal_autocheckpoint = {_WAL_CHECKPOINT_PAGES}")


def forbid_waiting(connection: sqlite3.Connection) -> None:
    """Make a connection safe for the event loop: it waits neither for a lock nor for a checkpoint's disk flush."""
    connection.execute("PRAGMA busy_timeout = 0")
    connection.execute("PRAGMA wal_autocheckpoint = 0")


def switch_to_wal(connection: sqlite3.Connection) -> None:
    """This pragma ignores the busy timeout, and several workers may be opening a new file at once."""
    for attempt in range(1, _WAL_SWITCH_ATTEMPTS + 1):
        try:
            connection.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if attempt == _WAL_SWITCH_ATTEMPTS or error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
                raise
            time.sleep(_WAL_SWITCH_PAUSE_SECONDS)


def migrate(connection: sqlite3.Connection) -> None:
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
