"""Keeps the memory of a long-running process level, where its C library is glibc. Elsewhere nothing here has an effect.

glibc gives each thread an arena of its own, and memory that is freed in one arena is of no use to the others. An index
is built in whichever thread is free, so in time every arena grows to hold the whole cache. One arena avoids that, and
the threads hardly compete for it, since they take turns at the GIL. glibc also keeps freed pages that lie below one
in use, until it is asked to give them back.
"""

import ctypes
import os
import platform
import threading
import time

_M_ARENA_MAX = -8  # from malloc.h
_TRIM_SECONDS = 10


def keep_level() -> None:
    """Call this before other threads start: an arena that exists stays in use."""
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
