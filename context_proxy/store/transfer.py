"""Copies one store into another, a whole conversation at a time, so that it can be run again after an interruption."""

from collections.abc import AsyncIterator, Sequence
from enum import Enum
from functools import partial
from typing import Any

from context_proxy.history.conversation import ConversationKey
from context_proxy.store.migrations import OWNED_TABLES
from context_proxy.store.scripts import Access, Driver, Query, Script, insert, marks

_COLUMNS = """tenant, name, created, messages, requests, summaries, updated, protocol, head, preamble, habit, title,
    route, length, compressions, original, forwarded, summariser_input, summariser_output, saved, priced, owed_input,
    owed_output, owed_cost"""
_Dump = tuple[Sequence[Any], dict[str, Sequence[Sequence[Any]]]]


class Outcome(Enum):
    COPIED = "copied"
    PRESENT = "already there"
    CONFLICT = "in conflict"  # the target has other turns under this ID, and keeps them


async def copy(source: Driver, target: Driver) -> AsyncIterator[tuple[ConversationKey, Outcome]]:
    last = 0
    while uids := await source.run(partial(_next_uids, last), Access.READ):
        for last in uids:
            # Read in a transaction, so that a proxy still using the source cannot add a turn between two tables.
            if dump := await source.run(partial(_dump, last), Access.WRITE):
                yield ConversationKey(*dump[0][:2]), await target.run(partial(_restore, dump), Access.WRITE)


def _next_uids(last: int) -> Script[list[int]]:
    rows = yield Query("SELECT uid FROM cp_conversations WHERE uid > ? ORDER BY uid LIMIT 200", (last,))
    return [row[0] for row in rows]


def _dump(uid: int) -> Script[_Dump | None]:
    found = yield Query(f"SELECT {_COLUMNS} FROM cp_conversations WHERE uid = ?", (uid,))
    tables = {}
    for table in OWNED_TABLES:
        tables[table] = yield Query(f"SELECT * FROM {table} WHERE conversation = ?", (uid,))
    return (tuple(found[0]), tables) if found else None


def _restore(dump: _Dump) -> Script[Outcome]:
    row, tables = dump
    columns = "uid, created, messages, requests, summaries"
    if present := (yield Query(f"SELECT {columns} FROM cp_conversations WHERE tenant = ? AND name = ?", row[:2])):
        uid, created, *counts = present[0]
        theirs = yield Query("SELECT seq, id FROM cp_requests WHERE conversation = ?", (uid,))
        ours = {request[1]: request[2] for request in tables["cp_requests"]}
        if created != row[2] or any(ours.get(seq, request) != request for seq, request in theirs):
            return Outcome.CONFLICT
        if counts[1] > row[4] or all(there >= here for there, here in zip(counts, row[3:6], strict=True)):
            return Outcome.PRESENT
        yield Query("DELETE FROM cp_conversations WHERE uid = ?", (uid,))
    made = yield Query(f"INSERT INTO cp_conversations ({_COLUMNS}) VALUES ({marks(len(row))}) RETURNING uid", row)
    for table, rows in tables.items():
        yield from insert(table, [(made[0][0], *list(owned)[1:]) for owned in rows])
    return Outcome.COPIED
