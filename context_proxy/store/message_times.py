"""When imported messages were written, as their file says. Any other message is dated by its request."""

from collections.abc import Mapping
from functools import partial

from context_proxy.store.driver import Access, Driver, Query, Script


def add_message_times(uid: int, times: Mapping[bytes, float], *, imported: float) -> Script[None]:
    """The conversation begins and ends with these times too, and the time of the import is kept for retention."""
    yield Query(
        "INSERT INTO cp_message_times (conversation, node, time) VALUES (?, ?, ?) ON CONFLICT DO NOTHING",
        [(uid, message, time) for message, time in times.items()],
        many=True,
    )
    first, last = min(times.values()), max(times.values())
    yield Query(
        "UPDATE cp_conversations SET created = ?, updated = ?, imported = ? WHERE uid = ?",
        (min(first, imported), min(last, imported), imported, uid),
    )


async def message_times(store: Driver, uid: int) -> dict[bytes, float]:
    """By message ID."""
    return await store.run(partial(_read, uid), Access.READ)


def _read(uid: int) -> Script[dict[bytes, float]]:
    rows = yield Query("SELECT node, time FROM cp_message_times WHERE conversation = ?", (uid,))
    return {bytes(message): time for message, time in rows}
