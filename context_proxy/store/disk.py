"""Keeps enough room on an SQLite store's disk for a delete.

A delete is a write: each page that it clears goes to the write-ahead log first. The log is reused once it has been
copied into the database, but a database that cannot grow takes no such copy, and from then on nothing can be written.
So the database is stopped from growing a little before the disk is full. Since something else may fill the disk, a
reserve file beside the store holds room that a delete can claim.
"""

import os
import shutil
import sqlite3
import sys
from contextlib import suppress
from pathlib import Path

_RESERVE_BYTES = 8 * 2**20
_LOG_BYTES = 2 * 2**20  # twice the log's usual size
_LARGEST_SHARE = 8  # on a tiny disk, each of those two takes at most an eighth
_PLENTY_BYTES = 256 * 2**20  # with this much free, no one commit fills the disk
_ANY_PAGES = 2**32 - 2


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


def _file_size_limits() -> list[int]:
    """That of `ulimit -f`, if one is set."""
    if sys.platform == "win32":
        return []
    import resource

    limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
    return [] if limit == resource.RLIM_INFINITY else [limit]
