"""The conversations that one user's memory is made of, and whether any of them has changed."""

from collections.abc import Collection, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from context_proxy.store.rows import Position
from context_proxy.store.scripts import LIGHT_ROWS, Access, Driver, Query, Script, batches, marks

_ROWS = "messages + requests + noted_spans"
_SELECTED = """FROM cp_conversations WHERE tenant = ? AND end_user = ? AND (updated, uid) >= (?, ?)
    AND shared = 0 AND length > 0 AND uid <> ?"""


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
    name: str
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


async def checksum(store: Driver, listing: Listing) -> Checksum:
    return await store.run(partial(_checksum, listing), Access.READ, light=True)


async def newest(store: Driver, listing: Listing, limit: int) -> list[Listed]:
    """Latest first."""
    return await store.run(partial(_newest, listing, limit), Access.READ, light=limit <= LIGHT_ROWS)


async def names(store: Driver, tenant: str, uids: Sequence[int]) -> dict[int, str]:
    """Of those that exist and are not shared."""
    return await store.run(partial(_names, tenant, uids), Access.READ) if uids else {}


def _checksum(listing: Listing) -> Script[Checksum]:
    sql = f"SELECT count(*), sum(uid), sum({_ROWS}), max(updated) {_SELECTED}"
    [(conversations, uids, rows, updated)] = yield Query(sql, listing.arguments())
    return Checksum(conversations, int(uids or 0), int(rows or 0), updated or 0)


def _newest(listing: Listing, limit: int) -> Script[list[Listed]]:
    sql = f"SELECT uid, name, updated, {_ROWS} {_SELECTED} ORDER BY updated DESC, uid DESC LIMIT ?"
    rows = yield Query(sql, (*listing.arguments(), limit))
    return [Listed(*row) for row in rows]


def _names(tenant: str, uids: Sequence[int]) -> Script[dict[int, str]]:
    found: dict[int, str] = {}
    for batch in batches(uids):
        sql = f"SELECT uid, name, tenant FROM cp_conversations WHERE shared = 0 AND uid IN ({marks(len(batch))})"
        found.update((uid, name) for uid, name, owner in (yield Query(sql, batch)) if owner == tenant)
    return found
