"""The store's operations, in SQL that SQLite and PostgreSQL both read."""

from collections.abc import Sequence
from dataclasses import fields, replace
from functools import partial
from operator import attrgetter
from typing import Any

from context_proxy.engine.ledger import RequestRecord, Spend
from context_proxy.history.content import Role
from context_proxy.history.conversation import RECENT_ENTRIES, Changes, ClientStyle, ConversationKey, ConversationState
from context_proxy.history.messages import Message
from context_proxy.store.rows import Commit, Overview, ResponseRef, Vector
from context_proxy.store.scripts import Access, Driver, Query, Script, insert, marks, operation
from context_proxy.summaries.tree import Summary
from context_proxy.text.jsonio import decode_text, encode_text

_ROLES = list(Role)
_BATCH = 500
_LIGHT_BYTES = 32_000
_entry_columns = attrgetter(*(field.name for field in fields(RequestRecord)))
_CREATE = "INSERT INTO cp_conversations (tenant, name, created, updated) VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING"
_RELEASE = "DELETE FROM cp_leases WHERE name = ? AND holder = ?"
_ADVANCE = """
    UPDATE cp_conversations SET messages = ?, requests = ?, protocol = ?, head = ?, preamble = ?, habit = ?,
        updated = ?, title = ?, length = ?, route = ?, compressions = compressions + ?, original = original + ?,
        forwarded = forwarded + ?, saved = saved + ?, priced = priced | ?
    WHERE uid = ? AND messages = ? AND requests = ? RETURNING owed_input, owed_output, owed_cost"""
_CHARGE = """
    UPDATE cp_conversations SET summaries = summaries + ?, summariser_input = summariser_input + ?,
        summariser_output = summariser_output + ?, saved = saved - ?, owed_input = owed_input + ?,
        owed_output = owed_output + ?, owed_cost = owed_cost + ? WHERE uid = ? RETURNING summaries"""
_OVERVIEWS = """
    SELECT uid, tenant, name, title, route, protocol, created, updated, length, requests, compressions, original,
        forwarded, summariser_input, summariser_output, CASE WHEN priced = 1 THEN saved END FROM cp_conversations"""
# SQLite keeps the order of a CROSS JOIN. Left to itself, it may walk all of a tenant's conversations first.
_JOINED = "CROSS JOIN cp_conversations c WHERE c.uid = conversation AND c.tenant = ?"


class SqlStore(Driver):
    """The Store port, less opening and closing."""

    @operation(Access.READ)
    def ping(self) -> Script[None]:
        yield Query("SELECT uid FROM cp_conversations LIMIT 1")

    async def changes(self, key: ConversationKey, known: ConversationState) -> Changes | None:
        if (state := await self._state(key)) == known:
            return None
        light = known.uid is not None and state.messages == known.messages
        return await self.run(partial(self._catch_up, known, state), Access.READ, light)

    @operation(Access.READ, light=True)
    def _state(self, key: ConversationKey) -> Script[ConversationState]:
        columns = "uid, messages, requests, summaries, protocol, head, preamble, habit"
        if not (rows := (yield Query(f"SELECT {columns} FROM cp_conversations WHERE tenant = ? AND name = ?", key))):
            return ConversationState()
        uid, messages, requests, summaries, protocol, head, preamble, habit = rows[0]
        return ConversationState(
            uid, messages, requests, summaries, protocol, head or b"", preamble or b"", ClientStyle(habit)
        )

    def _catch_up(self, known: ConversationState, state: ConversationState) -> Script[Changes]:
        restored_from_backup = any(now < before for now, before in zip(state[1:4], known[1:4], strict=True))
        if state.uid is None or known.uid not in (None, state.uid) or restored_from_backup:
            return Changes(ConversationState())
        messages = yield from _rows("cp_messages", state.uid, known.messages, state.messages)
        summaries = yield from _rows("cp_summaries", state.uid, known.summaries, state.summaries)
        first = max(known.requests, state.requests - RECENT_ENTRIES)
        requests = yield from _rows("cp_requests", state.uid, first, state.requests)
        preamble = None if state.preamble == known.preamble else (yield from _preamble(state.uid, state.preamble))
        if len(messages) < state.messages - known.messages:
            return Changes(ConversationState())  # it was deleted between two of these reads
        ids = {row[2]: row[2] for row in messages}  # a parent's ID is then held once
        nodes = [
            Message(r[2], ids.get(r[3], r[3]), r[4], _ROLES[r[5]], r[6], r[7], r[8], r[9], hash(r[9])) for r in messages
        ]
        made = [Summary(r[2], r[3], r[4], r[5], r[6], decode_text(r[7])) for r in summaries]
        return Changes(state, nodes, made, [_entry(row) for row in requests], preamble)

    @operation(Access.SINGLE, light=True)
    def create(self, key: ConversationKey, time: float) -> Script[None]:
        yield Query(_CREATE, (*key, time, time))

    async def commit(self, key: ConversationKey, commit: Commit) -> int | None:
        payloads = [*(node.payload for node in commit.nodes), *(handle.body or b"" for handle in commit.handles)]
        light = len(payloads) <= 16 and sum(map(len, [*payloads, *(commit.preamble or ())])) <= _LIGHT_BYTES
        return await self.run(partial(self._commit, key, commit), Access.WRITE, light)

    def _commit(self, key: ConversationKey, commit: Commit) -> Script[int | None]:
        before, after, entry, uid = commit.before, commit.after, commit.entry, commit.before.uid
        if uid is None:
            if not (created := (yield Query(f"{_CREATE} RETURNING uid", (*key, commit.time, commit.time)))):
                return None
            uid = int(created[0][0])
        state = after.messages, after.requests, after.protocol, after.head, after.preamble, int(after.habit)
        overview = commit.time, commit.title, commit.length, *_totals(entry)
        if not (owed := (yield Query(_ADVANCE, (*state, *overview, uid, before.messages, before.requests)))):
            return None
        rows = [
            (uid, seq, n.id, n.parent, n.depth, int(n.role), n.tokens, n.estimated, n.depends_on, n.payload)
            for seq, n in enumerate(commit.nodes, before.messages)
        ]
        yield from insert("cp_messages", rows)
        if entry:
            yield from _insert_entry(uid, before.requests, entry, Spend(*owed[0]))
        yield from insert("cp_preambles", [(uid, *commit.preamble)] if commit.preamble else [])
        if commit.passed:
            passed = [(uid, node) for node in commit.passed]
            yield Query("DELETE FROM cp_anchors WHERE conversation = ? AND node = ?", passed, many=True)
        yield from insert("cp_anchors", [(uid, node) for node in commit.anchors])
        if commit.handles:
            newer = "node = excluded.node, preamble = excluded.preamble, body = excluded.body"
            sql = f"INSERT INTO cp_handles VALUES ({marks(5)}) ON CONFLICT (conversation, id) DO UPDATE SET {newer}"
            yield Query(sql, [(uid, *handle) for handle in commit.handles], many=True)
        if commit.release:
            yield Query(_RELEASE, commit.release)
        return uid

    @operation(Access.WRITE, light=True)
    def add_summary(self, uid: int, summary: Summary | None, spend: Spend, anchor: bool) -> Script[bool]:
        rows = yield Query(_CHARGE, (int(summary is not None), *spend, *spend, uid))
        if rows and summary:
            yield from insert("cp_summaries", [(uid, rows[0][0] - 1, *summary[:-1], encode_text(summary.text))])
            yield from insert("cp_anchors", [(uid, summary.node)] if anchor else [])
        return bool(rows)

    async def find(self, tenant: str, nodes: Sequence[bytes]) -> str | None:
        return await self.run(partial(self._find, tenant, nodes), Access.READ, light=len(nodes) <= 16)

    def _find(self, tenant: str, nodes: Sequence[bytes]) -> Script[str | None]:
        for start in range(0, len(nodes), _BATCH):
            batch = list(nodes[start : start + _BATCH])
            sql = f"SELECT node, c.name, c.uid FROM cp_anchors {_JOINED} AND node IN ({marks(len(batch))})"
            if rows := (yield Query(sql, (tenant, *batch))):
                return str(min(rows, key=lambda row: (batch.index(row[0]), row[2]))[1])
        return None

    @operation(Access.READ)
    def overviews(
        self, tenant: str | None, name: str | None, search: str, before: tuple[float, int] | None, limit: int
    ) -> Script[list[Overview]]:
        pattern = "%" + search.replace("!", "!!").replace("%", "!%").replace("_", "!_") + "%"
        filters: dict[str, Sequence[Any] | None] = {
            "messages > 0": (),
            "tenant = ?": None if tenant is None else (tenant,),
            "name = ?": None if name is None else (name,),
            "lower(name || ' ' || route || ' ' || title) LIKE lower(?) ESCAPE '!'": (pattern,) if search else None,
            "(updated, uid) < (?, ?)": before,
        }
        where = " AND ".join(condition for condition, values in filters.items() if values is not None)
        arguments = [value for values in filters.values() for value in values or ()]
        rows = yield Query(f"{_OVERVIEWS} WHERE {where} ORDER BY updated DESC, uid DESC LIMIT ?", (*arguments, limit))
        return [Overview(*row) for row in rows]

    @operation(Access.READ)
    def entries(self, uid: int, start: int, limit: int) -> Script[list[RequestRecord]]:
        return [_entry(row) for row in (yield from _rows("cp_requests", uid, start, start + limit))]

    @operation(Access.READ)
    def preamble(self, uid: int, preamble_id: bytes) -> Script[bytes]:
        return (yield from _preamble(uid, preamble_id))

    @operation(Access.ERASE)
    def delete(self, key: ConversationKey) -> Script[bool]:
        return bool((yield Query("DELETE FROM cp_conversations WHERE tenant = ? AND name = ? RETURNING uid", key)))

    @operation(Access.ERASE)
    def expire(self, before: float, limit: int) -> Script[list[ConversationKey]]:
        yield Query("DELETE FROM cp_leases WHERE expires < $NOW")
        yield Query("DELETE FROM cp_lessons WHERE expires < $NOW")
        old = "SELECT uid FROM cp_conversations WHERE updated < ? LIMIT ?"
        sql = f"DELETE FROM cp_conversations WHERE updated < ? AND uid IN ({old}) RETURNING tenant, name"
        return [ConversationKey(*row) for row in (yield Query(sql, (before, before, limit)))]

    @operation(Access.READ)
    def handles(self, tenant: str, ids: Sequence[str]) -> Script[dict[str, tuple[str, ResponseRef]]]:
        found = {}
        for start in range(0, len(ids), _BATCH):
            batch = ids[start : start + _BATCH]
            sql = (
                f"SELECT c.name, id, node, h.preamble, body FROM cp_handles h {_JOINED} AND id IN ({marks(len(batch))})"
            )
            for name, *handle in (yield Query(f"{sql} ORDER BY c.updated", (tenant, *batch))):
                found[handle[0]] = name, ResponseRef(*handle)
        return found

    @operation(Access.ERASE)
    def delete_handle(self, tenant: str, handle_id: str) -> Script[bool]:
        owned = "EXISTS (SELECT 1 FROM cp_conversations WHERE uid = conversation AND tenant = ?)"
        sql = f"DELETE FROM cp_handles WHERE id = ? AND body IS NOT NULL AND {owned} RETURNING id"
        return bool((yield Query(sql, (handle_id, tenant))))

    @operation(Access.READ)
    def vectors(self, uid: int, model: str) -> Script[list[Vector]]:
        rows = yield Query(
            "SELECT node, start, data FROM cp_vectors WHERE conversation = ? AND model = ?", (uid, model)
        )
        return [Vector(*row) for row in rows]

    @operation(Access.WRITE)
    def add_vectors(self, uid: int, model: str, vectors: Sequence[Vector]) -> Script[None]:
        # The update locks the row, so that a delete comes wholly before or after the insert.
        if (yield Query("UPDATE cp_conversations SET habit = habit WHERE uid = ? RETURNING uid", (uid,))):
            yield from insert("cp_vectors", [(uid, model, *vector) for vector in vectors])

    @operation(Access.SINGLE, light=True)
    def lease(self, name: str, holder: str, seconds: float) -> Script[bool]:
        sql = """
            INSERT INTO cp_leases VALUES (?, ?, $NOW + ?)
            ON CONFLICT (name) DO UPDATE SET holder = excluded.holder, expires = excluded.expires
            WHERE cp_leases.holder = excluded.holder OR cp_leases.expires < $NOW RETURNING name"""
        return bool((yield Query(sql, (name, holder, seconds))))

    @operation(Access.SINGLE, light=True)
    def release(self, name: str, holder: str) -> Script[None]:
        yield Query(_RELEASE, (name, holder))

    @operation(Access.READ, light=True)
    def lessons(self, subject: str) -> Script[dict[str, int]]:
        rows = yield Query("SELECT name, value FROM cp_lessons WHERE subject = ? AND expires > $NOW", (subject,))
        return {row[0]: row[1] for row in rows}

    @operation(Access.SINGLE, light=True)
    def learn(self, subject: str, name: str, value: int, seconds: float) -> Script[None]:
        newer = "ON CONFLICT (subject, name) DO UPDATE SET value = excluded.value, expires = excluded.expires"
        yield Query(f"INSERT INTO cp_lessons VALUES (?, ?, ?, $NOW + ?) {newer}", (subject, name, value, seconds))


def _entry(row: Sequence[Any]) -> RequestRecord:
    values = list(row)[2:]
    values[5] = bool(values[5])
    return RequestRecord(*values)


def _totals(entry: RequestRecord | None) -> tuple[str, int, int, int, float, int]:
    if entry is None:
        return "", 0, 0, 0, 0.0, 0
    priced = int(entry.saved is not None)
    return entry.route, int(entry.compression), entry.original, entry.forwarded, entry.saved or 0.0, priced


def _insert_entry(uid: int, seq: int, entry: RequestRecord, owed: Spend) -> Script[None]:
    """Summaries are made between requests, so each request is charged for those made since the one before."""
    if any(owed):
        saved = None if entry.saved is None else entry.saved - owed.cost
        entry = replace(entry, saved=saved, summariser_input=owed.input, summariser_output=owed.output)
        yield Query("UPDATE cp_conversations SET owed_input = 0, owed_output = 0, owed_cost = 0 WHERE uid = ?", (uid,))
    columns = [int(value) if isinstance(value, bool) else value for value in _entry_columns(entry)]
    yield from insert("cp_requests", [(uid, seq, *columns)])


def _rows(table: str, uid: int, start: int, end: int) -> Script[Sequence[Sequence[Any]]]:
    if start >= end:
        return []
    sql = f"SELECT * FROM {table} WHERE conversation = ? AND seq >= ? AND seq < ? ORDER BY seq"
    return (yield Query(sql, (uid, start, end)))


def _preamble(uid: int, preamble_id: bytes) -> Script[bytes]:
    rows = yield Query("SELECT payload FROM cp_preambles WHERE conversation = ? AND id = ?", (uid, preamble_id))
    return bytes(rows[0][0]) if rows else b""
