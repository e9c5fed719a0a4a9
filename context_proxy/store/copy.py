"""Copies one store into another.

Each conversation is read in one transaction and written in another, so a copy that was interrupted can be run again.
If the target already has a conversation of the same key, the two are compared by their requests. An earlier
copy that has fallen behind is replaced, one that is level or ahead is left alone, and anything else is a conflict.
The totals of usage are copied row by row, and of two rows with one ID the one that is further on is kept.

The target notes each copy under the source's identity. So a later run removes the copies of what has been deleted in
the source since, and does not bring back what has been deleted in the target. Either holds only while the other store
has left the conversation as it was.
"""

import secrets
from collections.abc import AsyncIterator, Sequence
from enum import Enum
from functools import partial
from typing import Any, NamedTuple

from context_proxy.history.conversation import ConversationKey
from context_proxy.store import usage
from context_proxy.store.conversations import count_deletions, existing_uids
from context_proxy.store.driver import BY_KEY, Access, Query, Script, Store, delete_where, marks
from context_proxy.store.schema import OWNED_TABLES

# The columns that are copied. That is all but a conversation's `uid`, and the `conversation` column that refers to it,
# because the target numbers its conversations itself.
COLUMNS = {
    "cp_conversations": (
        "tenant, name, created, updated, messages, requests, summaries, protocol, head, preamble, habit, title, route, "
        "length, compressions, original, forwarded, summariser_input, summariser_output, saved, priced, owed_input, "
        "owed_output, owed_cost, noted_spans, metadata, end_user, shared, by_content, imported, cost, estimated, "
        "scope, removals, head_route, space"
    ),
    "cp_messages": "seq, id, parent, depth, role, tokens, estimated, reach, payload, run",
    "cp_preambles": "id, payload",
    "cp_summaries": "seq, span_start, span_end, node, depth, tokens, text, content_key",
    "cp_requests": (
        "seq, id, time, route, protocol, action, compression, node, length, reply, preamble, budget, original, "
        "forwarded, cached, saved, checkpoint, summariser_input, summariser_output, exchange, bill"
    ),
    "cp_anchors": "node",
    "cp_handles": "id, node, preamble, body, echoes, removals, added",
    "cp_vectors": "model, node, start, data",
    "cp_notes": "seq, span_start, span_end, node, digests, notes, failed_on",
    "cp_items": "seq, id, depth",
    "cp_writers": "end_user, as_sent",
    "cp_message_times": "node, time",
    "cp_user_usage": f"day, tenant, end_user, {usage.COLUMNS}",
    "cp_removals": "seq, span_start, span_end, node, takes_results",
    "cp_withdrawals": "tenant, end_user, text_hash, start",
}
_PAGE_SIZE = 200
_Row = dict[str, Any]


class _Dump(NamedTuple):
    uid: int
    conversation: _Row
    owned: dict[str, list[_Row]]  # by table

    @property
    def key(self) -> ConversationKey:
        return ConversationKey(*(self.conversation[column] for column in ConversationKey._fields))


class _Source(NamedTuple):
    id: str
    deletions: int  # how many it has seen. A backup that was restored lacks conversations too, and counts no more.


class Outcome(Enum):
    COPIED = "copied"
    PRESENT = "already there"
    REMOVED = "removed, as in the source"
    LEFT_OUT = "left out, since the target has deleted them"
    CONFLICT = "in conflict"  # the target has other turns under this ID, and keeps them
    KEPT = "deleted in the source, but continued in the target"


async def copy(source: Store, target: Store) -> AsyncIterator[tuple[ConversationKey, Outcome]]:
    # The count is read before each conversation is, so any later delete raises it.
    origin = _Source(await source.run(_identity, Access.WRITE), await count_deletions(source))
    last_uid = 0
    while copied := await target.run(partial(_copies_after, origin, last_uid), Access.READ):
        for uid in sorted(set(copied) - await existing_uids(source, copied)):
            removal = await target.run(partial(_remove, origin, uid), Access.ERASE)
            if removal:
                yield removal
        last_uid = copied[-1]

    last_uid = 0
    while uids := await source.run(partial(_uids_after, last_uid), Access.READ):
        for uid in uids:
            # WRITE gives a transaction, so that a proxy still using the source cannot add a turn between two tables.
            dump = await source.run(partial(_dump, uid), Access.WRITE)
            if dump:  # or else it has been deleted since it was listed
                yield dump.key, await target.run(partial(_restore, origin, dump), Access.WRITE)
        last_uid = uids[-1]
    last_id = ""
    while rows := await source.run(partial(_usage_after, last_id), Access.READ):
        await target.run(partial(_restore_usage, rows), Access.WRITE)
        last_id = rows[-1][0]


def _identity() -> Script[str]:
    yield Query(
        "INSERT INTO cp_identity SELECT ? WHERE NOT EXISTS (SELECT 1 FROM cp_identity)", (secrets.token_hex(8),)
    )
    [(identity,)] = yield Query("SELECT min(id) FROM cp_identity")
    return str(identity)


def _copies_after(origin: _Source, last_uid: int) -> Script[list[int]]:
    """The source's numbers of some that were copied before its latest delete."""
    rows = yield Query(
        """SELECT source_uid FROM cp_copies WHERE source = ? AND source_uid > ? AND deletions < ?
        ORDER BY source_uid LIMIT ?""",
        (origin.id, last_uid, origin.deletions, _PAGE_SIZE),
    )
    return [uid for (uid,) in rows]


def _remove(origin: _Source, source_uid: int) -> Script[tuple[ConversationKey, Outcome] | None]:
    copy_of = "FROM cp_copies WHERE source = ? AND source_uid = ?"
    arguments = origin.id, source_uid
    for key in (yield from delete_where(f"(uid, updated) IN (SELECT uid, updated {copy_of})", arguments)):
        yield Query(f"DELETE {copy_of}", arguments)
        return key, Outcome.REMOVED
    kept = yield Query(
        f"SELECT tenant, name, scope FROM cp_conversations WHERE uid IN (SELECT uid {copy_of})", arguments
    )
    if kept:
        return ConversationKey(*kept[0]), Outcome.KEPT
    yield Query(f"DELETE {copy_of}", arguments)
    return None


def _usage_after(last_id: str) -> Script[Sequence[Sequence[Any]]]:
    sql = f"SELECT id, day, tenant, route, arm, {usage.COLUMNS} FROM cp_usage WHERE id > ? ORDER BY id LIMIT ?"
    return (yield Query(sql, (last_id, _PAGE_SIZE)))


def _restore_usage(rows: Sequence[Sequence[Any]]) -> Script[None]:
    yield Query(
        f"""INSERT INTO cp_usage (id, day, tenant, route, arm, {usage.COLUMNS}) VALUES ({marks(len(rows[0]))})
        ON CONFLICT (id) DO UPDATE SET {", ".join(f"{name} = excluded.{name}" for name in usage.Totals._fields)}
        WHERE excluded.requests >= cp_usage.requests AND excluded.summariser_input >= cp_usage.summariser_input""",
        rows,
        many=True,
    )


def _uids_after(last_uid: int) -> Script[list[int]]:
    rows = yield Query("SELECT uid FROM cp_conversations WHERE uid > ? ORDER BY uid LIMIT ?", (last_uid, _PAGE_SIZE))
    return [uid for (uid,) in rows]


def _dump(uid: int) -> Script[_Dump | None]:
    found = yield from _select("cp_conversations", "uid = ?", uid)
    if not found:
        return None
    owned = {}
    for table in OWNED_TABLES:
        owned[table] = yield from _select(table, "conversation = ?", uid)
    return _Dump(uid, conversation=found[0], owned=owned)


def _select(table: str, condition: str, *arguments: Any) -> Script[list[_Row]]:
    rows = yield Query(f"SELECT {COLUMNS[table]} FROM {table} WHERE {condition}", arguments)
    names = COLUMNS[table].split(", ")
    return [dict(zip(names, row, strict=True)) for row in rows]


def _restore(origin: _Source, dump: _Dump) -> Script[Outcome]:
    source = dump.conversation
    noted = yield Query("SELECT uid, updated FROM cp_copies WHERE source = ? AND source_uid = ?", (origin.id, dump.uid))
    copied_at = {row[0]: row[1] for row in noted}  # when the source had last changed it, by the copy's `uid`
    present = yield Query(
        f"""SELECT uid, created, updated, messages, requests, summaries, noted_spans, removals
        FROM cp_conversations WHERE {BY_KEY}""",
        dump.key,
    )
    if present:
        uid, created, updated, messages, requests, summaries, noted_spans, removals = present[0]
        target_requests = yield Query("SELECT seq, id FROM cp_requests WHERE conversation = ?", (uid,))
        if created != source["created"] or _have_diverged(dump.owned["cp_requests"], target_requests):
            return Outcome.CONFLICT
        if copied_at.get(uid, updated) not in (updated, source["updated"]):
            return Outcome.CONFLICT  # both have changed it, though perhaps with no request
        ahead = requests > source["requests"]
        logs = {"messages": messages, "summaries": summaries, "noted_spans": noted_spans, "removals": removals}
        level = requests == source["requests"] and all(length >= source[log] for log, length in logs.items())
        if source["metadata"] is not None:  # that may change with no row added to a log
            level = level and updated >= source["updated"]
        if ahead or level:
            yield from _insert_rows("cp_withdrawals", uid, dump.owned["cp_withdrawals"])  # no log counts those
            yield from _note_copy(origin, dump, uid)
            return Outcome.PRESENT
        dump.owned["cp_withdrawals"] += yield from _select("cp_withdrawals", "conversation = ?", uid)
        yield Query("DELETE FROM cp_conversations WHERE uid = ?", (uid,))
    elif source["updated"] in copied_at.values():
        return Outcome.LEFT_OUT
    yield from _note_copy(origin, dump, (yield from _insert(dump)))
    return Outcome.COPIED


def _note_copy(origin: _Source, dump: _Dump, uid: int) -> Script[None]:
    yield Query(
        """INSERT INTO cp_copies (source, source_uid, uid, updated, deletions) VALUES (?, ?, ?, ?, ?)
        ON CONFLICT (source, source_uid)
        DO UPDATE SET uid = excluded.uid, updated = excluded.updated, deletions = excluded.deletions""",
        (origin.id, dump.uid, uid, dump.conversation["updated"], origin.deletions),
    )


def _have_diverged(source_requests: list[_Row], target_requests: Sequence[Sequence[Any]]) -> bool:
    """Whether the two stores hold different requests under the same number."""
    source_ids = {request["seq"]: request["id"] for request in source_requests}
    return any(seq in source_ids and source_ids[seq] != request_id for seq, request_id in target_requests)


def _insert(dump: _Dump) -> Script[int]:
    columns = ", ".join(dump.conversation)
    values = tuple(dump.conversation.values())
    [(uid,)] = yield Query(
        f"INSERT INTO cp_conversations ({columns}) VALUES ({marks(len(values))}) RETURNING uid", values
    )
    for table, rows in dump.owned.items():
        yield from _insert_rows(table, uid, rows)
    return int(uid)


def _insert_rows(table: str, uid: int, rows: list[_Row]) -> Script[None]:
    if rows:
        sql = f"INSERT INTO {table} (conversation, {COLUMNS[table]}) VALUES ({marks(len(rows[0]) + 1)})"
        yield Query(f"{sql} ON CONFLICT DO NOTHING", [(uid, *row.values()) for row in rows], many=True)
