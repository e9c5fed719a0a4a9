"""Deleting from an SQLite store whose disk is full.

One transaction for all of a conversation's rows may need more room in the log than there is. So a delete that finds no
room is made again in steps: first the conversation's own row, which takes it out of sight, and then the rows that this
has orphaned, a few at a time. disk.py keeps room for one such step.
"""

import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TypeVar

from context_proxy.store import schema
from context_proxy.store.disk import Disk, is_lack_of_room
from context_proxy.store.driver import Query, Script, marks
from context_proxy.store.sqlite_connection import checkpoint

T = TypeVar("T")
_ROWS_PER_STEP = 256
_SUBJECT = "orphans"  # of a row among the learned limits, which is there for as long as any may be left


@contextmanager
def allowed(connection: sqlite3.Connection, disk: Disk) -> Iterator[None]:
    """Make what room there can be, and let a delete leave the rows that refer to its own."""
    disk.release_reserve()
    checkpoint(connection, "RESTART")
    connection.execute("PRAGMA foreign_keys = OFF")
    try:
        yield
    finally:
        connection.execute("PRAGMA foreign_keys = ON")


def noting(delete: Callable[[], Script[T]]) -> Script[T]:
    """The delete, with a note that never expires. After a crash, it has the next sweep finish the work."""
    yield Query("INSERT OR REPLACE INTO cp_lessons VALUES (?, '', 0, 9e999)", (_SUBJECT,))
    return (yield from delete())


def clear(connection: sqlite3.Connection, disk: Disk) -> None:
    """What cannot be cleared is left for the next delete or sweep."""
    with suppress(sqlite3.Error):
        note = connection.execute("SELECT rowid FROM cp_lessons WHERE subject = ?", (_SUBJECT,)).fetchone()
        if not note:
            return
        disk.release_reserve()
        cleared = []
        for table in schema.OWNED_TABLES:
            rows = [row for _, row, *_ in connection.execute(f"PRAGMA foreign_key_check({table})")]
            for start in range(0, len(rows), _ROWS_PER_STEP):
                cleared.append(_delete_rows(connection, table, rows[start : start + _ROWS_PER_STEP]))
        if all(cleared):
            _delete_rows(connection, "cp_lessons", note)
        checkpoint(connection, "TRUNCATE")
        disk.keep_room(connection)


def _delete_rows(connection: sqlite3.Connection, table: str, rows: Sequence[int]) -> bool:
    """In as many transactions as it takes. False if there is a row for which the log has no room."""
    checkpoint(connection, "RESTART")
    try:
        connection.execute(f"DELETE FROM {table} WHERE rowid IN ({marks(len(rows))})", rows)
        return True
    except sqlite3.Error as error:
        if not is_lack_of_room(error):
            raise
    half = len(rows) // 2
    if not half:
        return False
    return _delete_rows(connection, table, rows[:half]) & _delete_rows(connection, table, rows[half:])
