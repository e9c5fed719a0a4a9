"""An SQLite store on a disk that fills up, where a delete must still succeed.

A delete is a write: each page that it clears goes to the write-ahead log first. The log is reused once it has been
copied into the database, but a database that cannot grow takes no such copy, and from then on nothing can be written.
So the database is stopped from growing a little before the disk is full. Since something else may fill the disk, a
reserve file beside the store holds room that a delete can claim.

Even so, one transaction for all of a conversation's rows may need more room in the log than there is. So a delete that
finds no room is made again in steps: first the conversation's own row, which takes it out of sight, and then the rows
that this has orphaned, a few at a time.
"""

import os
import shutil
import sqlite3
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from context_proxy.store import schema
from context_proxy.store.driver import Query, Script, T, marks

_RESERVE_BYTES = 8 * 2**20
_LOG_BYTES = 2 * 2**20  # twice the log's usual size
_LARGEST_SHARE = 8  # on a tiny disk, each of those two takes at most an eighth
_PLENTY_BYTES = 256 * 2**20  # with this much free, no one commit fills the disk
_ANY_PAGES = 2**32 - 2
_ROWS_PER_STEP = 256
_ORPHANS = "orphans"  # of a row among the learned limits, which is there for as long as any may be left


class Disk:
    def __init__(self, database: Path) -> None:
        self._database = database
        self._reserve = database.with_name(f"{database.name}-reserve")
        self._is_capped = False

    def keep_room(self, connection: sqlite3.Connection) -> None:
        """Top up the reserve, and limit the database's size to what is left."""
        total, _, free = shutil.disk_usage(self._database)
        spare = max(free - min(_LOG_BYTES, total // _LARGEST_SHARE), 0)
        spare -= self._top_up(min(_RESERVE_BYTES, total // _LARGEST_SHARE), spare)
        caps = _file_size_limits()
        if spare < _PLENTY_BYTES:
            caps.append(self._database.stat().st_size + spare // 2)  # a new page is in the log and in the database
        if caps or self._is_capped:
            (page_bytes,) = connection.execute("PRAGMA page_size").fetchone()
            pages = max(min(caps) // page_bytes, 1) if caps else _ANY_PAGES
            connection.execute(f"PRAGMA max_page_count = {pages}")
            self._is_capped = bool(caps)

    def release_reserve(self) -> None:
        with suppress(OSError):
            os.truncate(self._reserve, 0)

    @contextmanager
    def orphans_allowed(self, connection: sqlite3.Connection) -> Iterator[None]:
        """Make what room there can be, and let a delete leave the rows that refer to its own."""
        self.release_reserve()
        checkpoint(connection, "RESTART")
        connection.execute("PRAGMA foreign_keys = OFF")
        try:
            yield
        finally:
            connection.execute("PRAGMA foreign_keys = ON")

    def clear_orphans(self, connection: sqlite3.Connection) -> None:
        """What cannot be cleared is left for the next delete or sweep."""
        with suppress(sqlite3.Error):
            note = connection.execute("SELECT rowid FROM cp_lessons WHERE subject = ?", (_ORPHANS,)).fetchone()
            if not note:
                return
            self.release_reserve()
            cleared = []
            for table in schema.OWNED_TABLES:
                rows = [row for _, row, *_ in connection.execute(f"PRAGMA foreign_key_check({table})")]
                for start in range(0, len(rows), _ROWS_PER_STEP):
                    cleared.append(_delete_rows(connection, table, rows[start : start + _ROWS_PER_STEP]))
            if all(cleared):
                _delete_rows(connection, "cp_lessons", note)
            checkpoint(connection, "TRUNCATE")
            self.keep_room(connection)

    def _top_up(self, wanted: int, spare: int) -> int:
        """Returns the bytes that it has added."""
        with suppress(OSError), open(os.open(self._reserve, os.O_WRONLY | os.O_CREAT, 0o600), "ab") as reserve:
            added = min(wanted - reserve.tell(), spare)
            if added > 0:
                if sys.platform == "linux":
                    os.posix_fallocate(reserve.fileno(), reserve.tell(), added)
                else:
                    reserve.write(os.urandom(added))  # zeros might be compressed away
                return added
        return 0


def is_lack_of_room(error: BaseException) -> bool:
    """A quota or a limit on a file's size shows as an I/O error."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR)


def checkpoint(connection: sqlite3.Connection, mode: str) -> bool:
    """Says whether another connection stood in its way, so that it is worth making again. A failure is ignored."""
    with suppress(sqlite3.Error):
        is_blocked, _, _ = connection.execute(f"PRAGMA wal_checkpoint({mode})").fetchone()
        return bool(is_blocked)
    return False


def with_note_of_orphans(delete: Callable[[], Script[T]]) -> Script[T]:
    """The delete, with a note that never expires. After a crash, it has the next sweep finish the work."""
    yield Query("INSERT OR REPLACE INTO cp_lessons VALUES (?, '', 0, 9e999)", (_ORPHANS,))
    return (yield from delete())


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


def _file_size_limits() -> list[int]:
    """That of `ulimit -f`, if one is set."""
    if sys.platform == "win32":
        return []
    import resource

    limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
    return [] if limit == resource.RLIM_INFINITY else [limit]
