"""When a conversation's requests were made, and how far each one reached."""

from functools import partial
from typing import NamedTuple

from context_proxy.store.driver import Access, Driver, Query, Script


class RequestTime(NamedTuple):
    time: float
    length: int  # of its history, in messages
    reply: bytes  # the ID of the last message of its reply


async def request_times(store: Driver, uid: int, *, start: int, end: int) -> list[RequestTime]:
    """Oldest first. Requests are numbered from zero."""
    return await store.run(partial(_read, uid, start, end), Access.READ)


def _read(uid: int, start: int, end: int) -> Script[list[RequestTime]]:
    rows = yield Query(
        "SELECT time, length, reply FROM cp_requests WHERE conversation = ? AND seq >= ? AND seq < ? ORDER BY seq",
        (uid, start, end),
    )
    return [RequestTime(time, length, bytes(reply)) for time, length, reply in rows]
