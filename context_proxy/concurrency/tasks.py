"""The one place that decides what runs in a thread.

Work that holds the event loop delays every other request, but the hop to a thread costs more than most steps of a turn
do. So a caller says how large its work is, and it gets a thread only if it would take more than a few milliseconds.
The work must read only immutable data, or data that the caller holds a lock on.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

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
