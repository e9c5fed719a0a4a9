"""What recall asks of the store: embeddings, the times of messages, and the conversations in a user's memory."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from context_proxy.history.conversation import ConversationKey
from context_proxy.store.conversations import Position
from context_proxy.store.driver import LIGHT_ROWS, Access, Query, Script, Store, batches, marks, operation

_ROWS = "messages + requests + noted_spans"
_SELECTED = """FROM cp_conversations WHERE tenant = ? AND end_user = ? AND (updated, uid) >= (?, ?)
    AND shared = 0 AND length > 0 AND head_route IS NOT NULL AND uid <> ?"""


class Vector(NamedTuple):
    """The embedding of the passage that starts at this offset in a message."""

    message: bytes
    start: int
    data: bytes


@operation(Access.READ)
def read_vectors(uid: int, model: str, message_ids: Sequence[bytes]) -> Script[list[Vector]]:
    found = []
    for batch in batches(message_ids):
        rows = yield Query(
            f"""SELECT node, start, data FROM cp_vectors
            WHERE conversation = ? AND model = ? AND node IN ({marks(len(batch))})""",
            (uid, model, *batch),
        )
        found += [Vector(message, start, data) for message, start, data in rows]
    return found


@operation(Access.WRITE)
def add_vectors(uid: int, model: str, vectors: Sequence[Vector]) -> Script[None]:
    # The update changes nothing. It locks the row, so that a delete comes wholly before or after the insert.
    exists = yield Query("UPDATE cp_conversations SET habit = habit WHERE uid = ? RETURNING uid", (uid,))
    if exists:
        yield Query(
            """INSERT INTO cp_vectors (conversation, model, node, start, data) VALUES (?, ?, ?, ?, ?)
            ON CONFLICT DO NOTHING""",
            [(uid, model, vector.message, vector.start, vector.data) for vector in vectors],
            many=True,
        )


class RequestTime(NamedTuple):
    time: float
    length: int  # of its history, in messages
    reply: bytes  # the ID of the last message of its reply


@operation(Access.READ)
def request_times(uid: int, *, start: int, end: int) -> Script[list[RequestTime]]:
    """When requests were made, and how far each one reached. Oldest first; they are numbered from zero."""
    rows = yield Query(
        "SELECT time, length, reply FROM cp_requests WHERE conversation = ? AND seq >= ? AND seq < ? ORDER BY seq",
        (uid, start, end),
    )
    return [RequestTime(time, length, bytes(reply)) for time, length, reply in rows]


@operation(Access.READ)
def message_times(uid: int) -> Script[dict[bytes, float]]:
    """Of imported messages, by ID."""
    rows = yield Query("SELECT node, time FROM cp_message_times WHERE conversation = ?", (uid,))
    return {bytes(message): time for message, time in rows}


# The conversations that one user's memory is made of, and whether any of them has changed.


class Listing(NamedTuple):
    """Those that nobody else has written in."""

    tenant: str
    user: str
    since: Position  # older ones are left out
    but: int  # the `uid` of one to leave out, or 0

    def arguments(self) -> tuple[Any, ...]:
        return self.tenant, self.user, self.since.updated, self.since.uid, self.but


class Listed(NamedTuple):
    uid: int
    key: ConversationKey
    updated: float
    rows: int  # in its logs, which only grow


class Checksum(NamedTuple):
    """A conversation that comes, goes or changes alters it, whichever replica did that and whatever its clock says."""

    conversations: int
    uids: int
    rows: int
    updated: float  # the latest; deleting the last item moves a head and adds no row

    @classmethod
    def of(cls, listed: Collection[Listed]) -> "Checksum":
        return cls(
            conversations=len(listed),
            uids=sum(map(attrgetter("uid"), listed)),
            rows=sum(map(attrgetter("rows"), listed)),
            updated=max(map(attrgetter("updated"), listed), default=0),
        )


async def checksum(store: Store, listing: Listing, has_memory: Callable[[str], bool]) -> tuple[list[str], Checksum]:
    """The routes of those that count, and their checksum."""
    by_route = await store.run(partial(_checksums, listing), Access.READ, light=True)
    routes = list(filter(has_memory, by_route))
    counted = [by_route[route] for route in routes]
    return routes, Checksum(
        conversations=sum(one.conversations for one in counted),
        uids=sum(one.uids for one in counted),
        rows=sum(one.rows for one in counted),
        updated=max((one.updated for one in counted), default=0),
    )


def _checksums(listing: Listing) -> Script[dict[str, Checksum]]:
    sql = f"SELECT head_route, count(*), sum(uid), sum({_ROWS}), max(updated) {_SELECTED} GROUP BY head_route"
    found = yield Query(sql, listing.arguments())
    return {route: Checksum(count, int(uids), int(rows), updated) for route, count, uids, rows, updated in found}


async def newest(store: Store, listing: Listing, routes: Sequence[str], limit: int) -> list[Listed]:
    """Latest first."""
    if not routes:
        return []
    return await store.run(partial(_newest, listing, routes, limit), Access.READ, light=limit <= LIGHT_ROWS)


def _newest(listing: Listing, routes: Sequence[str], limit: int) -> Script[list[Listed]]:
    found = yield Query(
        f"""SELECT uid, name, scope, updated, {_ROWS} {_SELECTED} AND head_route IN ({marks(len(routes))})
        ORDER BY updated DESC, uid DESC LIMIT ?""",
        (*listing.arguments(), *routes, limit),
    )
    return [Listed(uid, ConversationKey(listing.tenant, name, scope), *rest) for uid, name, scope, *rest in found]


async def keys(store: Store, tenant: str, uids: Sequence[int]) -> dict[int, ConversationKey]:
    """Of those that exist and are not shared."""
    return await store.run(partial(_keys, tenant, uids), Access.READ) if uids else {}


def _keys(tenant: str, uids: Sequence[int]) -> Script[dict[int, ConversationKey]]:
    found: dict[int, ConversationKey] = {}
    for batch in batches(uids):
        sql = f"SELECT uid, tenant, name, scope FROM cp_conversations WHERE shared = 0 AND uid IN ({marks(len(batch))})"
        found.update((uid, ConversationKey(*key)) for uid, *key in (yield Query(sql, batch)) if key[0] == tenant)
    return found
