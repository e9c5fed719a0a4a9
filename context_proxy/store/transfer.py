"""Copies one store into another.

Each conversation is read in one transaction and written in another, so a copy that was interrupted can be run again.
If the target already has a conversation of the same tenant and name, the two are compared by their requests. An earlier
copy that has fallen behind is replaced, one that is level or ahead is left alone, and anything else is a conflict.
The totals of usage are copied row by row, and of two rows with one ID the one that is further on is kept.
"""

from collections.abc import AsyncIterator, Sequence
from enum import Enum
from functools import partial
from typing import Any, NamedTuple

from context_proxy.history.conversation import ConversationKey
from context_proxy.store import usage
from context_proxy.store.migrations import OWNED_TABLES
from context_proxy.store.scripts import Access, Driver, Query, Script, insert, marks

# The columns that are copied. That is all but a conversation's `uid`, and the `conversation` column that refers to it,
# because the target numbers its conversations itself.
COLUMNS = {
    "cp_conversations": (
        "tenant, name, created, updated, messages, requests, summaries, protocol, head, preamble, habit, title, route, "
        "length, compressions, original, forwarded, summariser_input, summariser_output, saved, priced, owed_input, "
        "owed_output, owed_cost, noted_spans, metadata, end_user, shared, by_content, imported, cost, estimated"
    ),
    "cp_messages": "seq, id, parent, depth, role, tokens, estimated, reach, payload, run",
    "cp_preambles": "id, payload",
    "cp_summaries": "seq, span_start, span_end, node, depth, tokens, text, content_key",
    "cp_requests": (
        "seq, id, time, route, protocol, action, compression, node, length, reply, preamble, budget, original, "
        "forwarded, cached, saved, checkpoint, summariser_input, summariser_output, exchange, bill"
    ),
    "cp_anchors": "node",
    "cp_handles": "id, node, preamble, body, echoes",
    "cp_vectors": "model, node, start, data",
    "cp_notes": "seq, span_start, span_end, node, digests, notes, failed_on",
    "cp_items": "seq, id, depth",
    "cp_writers": "end_user, as_sent",
    "cp_message_times": "node, time",
    "cp_user_usage": f"day, tenant, end_user, {usage.COLUMNS}",
}
_PAGE_SIZE = 200

_Row = dict[str, Any]


class _Dump(NamedTuple):
    conversation: _Row
    owned: dict[str, list[_Row]]  # by table


class Outcome(Enum):
    COPIED = "copied"
    PRESENT = "already there"
    CONFLICT = "in conflict"  # the target has other turns under this ID, and keeps them


async def copy(source: Driver, target: Driver) -> AsyncIterator[tuple[ConversationKey, Outcome]]:
    last_uid = 0
    while uids := await source.run(partial(_uids_after, last_uid), Access.READ):
        for uid in uids:
            # WRITE gives a transaction, so that a proxy still using the source cannot add a turn between two tables.
            dump = await source.run(partial(_dump, uid), Access.WRITE)
            if dump is None:  # deleted since it was listed
                continue
            outcome = await target.run(partial(_restore, dump), Access.WRITE)
            yield ConversationKey(dump.conversation["tenant"], dump.conversation["name"]), outcome
        last_uid = uids[-1]
    last_id = ""
    while rows := await source.run(partial(_usage_after, last_id), Access.READ):
        await target.run(partial(_restore_usage, rows), Access.WRITE)
        last_id = rows[-1][0]


def _usage_after(last_id: str) -> Script[Sequence[Sequence[Any]]]:
    sql = f"SELECT id, day, tenant, route, {usage.COLUMNS} FROM cp_usage WHERE id > ? ORDER BY id LIMIT ?"
    return (yield Query(sql, (last_id, _PAGE_SIZE)))


def _restore_usage(rows: Sequence[Sequence[Any]]) -> Script[None]:
    yield Query(
        f"""INSERT INTO cp_usage (id, day, tenant, route, {usage.COLUMNS}) VALUES ({marks(len(rows[0]))})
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
    return _Dump(conversation=found[0], owned=owned)


def _select(table: str, condition: str, *arguments: Any) -> Script[list[_Row]]:
    rows = yield Query(f"SELECT {COLUMNS[table]} FROM {table} WHERE {condition}", arguments)
    names = COLUMNS[table].split(", ")
    return [dict(zip(names, row, strict=True)) for row in rows]


def _restore(dump: _Dump) -> Script[Outcome]:
    source = dump.conversation
    present = yield Query(
        """SELECT uid, created, updated, messages, requests, summaries, noted_spans
        FROM cp_conversations WHERE tenant = ? AND name = ?""",
        (source["tenant"], source["name"]),
    )
    if present:
        uid, created, updated, messages, requests, summaries, noted_spans = present[0]
        target_requests = yield Query("SELECT seq, id FROM cp_requests WHERE conversation = ?", (uid,))
        if created != source["created"] or _have_diverged(dump.owned["cp_requests"], target_requests):
            return Outcome.CONFLICT
        ahead = requests > source["requests"]
        logs = {"messages": messages, "summaries": summaries, "noted_spans": noted_spans}
        level = requests == source["requests"] and all(length >= source[log] for log, length in logs.items())
        if source["metadata"] is not None:  # its metadata may change, and its last item go, with no row added to a log
            level = level and updated >= source["updated"]
        if ahead or level:
            return Outcome.PRESENT
        yield Query("DELETE FROM cp_conversations WHERE uid = ?", (uid,))
    yield from _insert(dump)
    return Outcome.COPIED


def _have_diverged(source_requests: list[_Row], target_requests: Sequence[Sequence[Any]]) -> bool:
    """Whether the two stores hold different requests under the same number."""
    source_ids = {request["seq"]: request["id"] for request in source_requests}
    return any(seq in source_ids and source_ids[seq] != request_id for seq, request_id in target_requests)


def _insert(dump: _Dump) -> Script[None]:
    columns = ", ".join(dump.conversation)
    values = tuple(dump.conversation.values())
    [(uid,)] = yield Query(
        f"INSERT INTO cp_conversations ({columns}) VALUES ({marks(len(values))}) RETURNING uid", values
    )
    for table, rows in dump.owned.items():
        yield from insert(f"{table} (conversation, {COLUMNS[table]})", [(uid, *row.values()) for row in rows])
