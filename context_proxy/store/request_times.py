"""When a conversation's requests were made, and how far each one reached."""

from functools import partial
from typing import NamedTuple

from context_proxy.store.scripts import Access, Driver, Query, Script


class RequestTime(NamedTuple):
    time: float
    last_message: bytes  # of its history
    reply: bytes  # the ID of the last message of its reply


async def request_times(store: Driver, uid: int) -> list[RequestTime]:
    """Oldest first."""
    return await store.run(partial(_read, uid), Access.READ)


def _read(uid: int) -> Script[list[RequestTime]]:
    rows = yield Query("SELECT time, node, reply FROM cp_requests WHERE conversation = ? ORDER BY seq", (uid,))
    return [RequestTime(time, bytes(last_message), bytes(reply)) for time, last_message, reply in rows]
