"""The rows of stored responses, and the log of deletes that their histories have yet to go through.

A response echoes its request's instructions and tools, which an agent sends unchanged at every turn. So these are kept
once for each conversation, by their hash, in the table of its system prompts. The response's own row names them.
"""

from collections.abc import Mapping, Sequence
from functools import partial

from context_proxy.concurrency import in_flight
from context_proxy.concurrency.tasks import run_sized
from context_proxy.history.conversation import ConversationKey
from context_proxy.history.message import digest
from context_proxy.history.removals import Removed
from context_proxy.store.driver import OF_TENANT, Access, Driver, Query, Script, batches, marks, operation
from context_proxy.store.rows import STATE_COLUMNS, FoundResponse, ResponseRef, state_of
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object

_ECHOED_FIELDS = ("instructions", "tools")
_SMALLEST_ECHO = 512  # bytes; a shorter one is not worth a query


class ResponseStore(Driver):
    @operation(Access.READ)
    def responses(self, tenant: str, ids: Sequence[str]) -> Script[list[FoundResponse]]:
        """A provider may have used one ID twice. Those of the conversation that was used last come last."""
        found = []
        for batch in batches(ids):
            rows = yield Query(
                f"""SELECT h.id, h.node, h.system_id, h.size, h.applied, h.added, name, scope, {STATE_COLUMNS} FROM (
                    SELECT conversation, id, node, preamble AS system_id, length(body) AS size,
                        removals AS applied, added
                    FROM cp_handles WHERE id IN ({marks(len(batch))})
                ) h {OF_TENANT} ORDER BY c.updated""",
                (*batch, tenant),
            )
            for ref_id, message, system_id, size, removals, added, name, scope, *state in rows:
                ref = ResponseRef(ref_id, message, system_id, removals=removals, added=added)
                found.append(FoundResponse(ConversationKey(tenant, name, scope), state_of(state), ref, size))
        return found

    async def whole_response(self, uid: int, response_id: str) -> bytes | None:
        await in_flight.hold("response", await self.run(partial(_read_size, uid, response_id), Access.READ))
        stored = await self.run(partial(_read, uid, response_id), Access.READ)
        return await _joined(*stored) if stored else None

    @operation(Access.READ)
    def has_twin(self, uid: int, ref: ResponseRef) -> Script[bool]:
        """Whether another response has the same history and output, as after a retry."""
        sql = "SELECT 1 FROM cp_handles WHERE conversation = ? AND node = ? AND id <> ? AND body IS NOT NULL"
        return bool((yield Query(sql, (uid, ref.message, ref.id))))

    @operation(Access.ERASE)
    def delete_refs(self, uid: int, ids: Sequence[str]) -> Script[bool]:
        """Those of a managed conversation's items stay, until the items are deleted."""
        yield Query(
            """DELETE FROM cp_handles WHERE conversation = ? AND id = ? AND NOT EXISTS (
                SELECT 1 FROM cp_items i
                WHERE i.conversation = cp_handles.conversation AND i.id = cp_handles.id AND depth IS NOT NULL)""",
            [(uid, ref_id) for ref_id in ids],
            many=True,
        )
        return True

    @operation(Access.READ)
    def removals(self, uid: int, *, start: int, end: int) -> Script[list[Removed]]:
        rows = yield Query(
            """SELECT span_start, span_end, node, takes_results FROM cp_removals
            WHERE conversation = ? AND seq >= ? AND seq < ? ORDER BY seq""",
            (uid, start, end),
        )
        return [Removed(first, after, bytes(last), bool(takes_results)) for first, after, last, takes_results in rows]


def log_removal(uid: int, seq: int, removed: Removed) -> Script[None]:
    yield Query(
        """INSERT INTO cp_removals (conversation, seq, span_start, span_end, node, takes_results)
        VALUES (?, ?, ?, ?, ?, ?)""",
        (uid, seq, removed.start, removed.end, removed.last_message, int(removed.takes_results)),
    )


def split_response(response: Object) -> tuple[bytes, list[tuple[str, bytes]]]:
    """The `body` and the `echoes` of its `ResponseRef`."""
    fields = ((name, jsonio.dumps(response.get(name))) for name in _ECHOED_FIELDS)
    echoes = {name: data for name, data in fields if len(data) >= _SMALLEST_ECHO}
    return jsonio.dumps(response | dict.fromkeys(echoes)), list(echoes.items())


async def _joined(body: bytes, echoes: Mapping[str, bytes]) -> bytes:
    if not echoes:
        return body
    return await run_sized(
        lambda: jsonio.dumps(jsonio.loads(body) | {name: jsonio.loads(data) for name, data in echoes.items()}),
        json_bytes=len(body) + sum(map(len, echoes.values())),
    )


def write(uid: int, refs: Sequence[ResponseRef]) -> Script[None]:
    rows = []
    for ref in refs:
        named = {}
        for name, data in ref.echoes:
            echo_id = digest(data)
            named[name] = echo_id.hex()
            # Asking first spares sending it to the database.
            if not (yield Query("SELECT 1 FROM cp_preambles WHERE conversation = ? AND id = ?", (uid, echo_id))):
                yield Query(
                    "INSERT INTO cp_preambles (conversation, id, payload) VALUES (?, ?, ?)", (uid, echo_id, data)
                )
        echoes = jsonio.dumps(named) if named else None
        rows.append((uid, ref.id, ref.message, ref.system_id, ref.body, echoes, ref.removals, ref.added))
    yield Query(
        """INSERT INTO cp_handles (conversation, id, node, preamble, body, echoes, removals, added)
        VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (conversation, id) DO UPDATE
        SET node = excluded.node, preamble = excluded.preamble, body = excluded.body, echoes = excluded.echoes,
        removals = excluded.removals, added = excluded.added""",
        rows,
        many=True,
    )


def read_preamble_size(uid: int | None, preamble_id: bytes) -> Script[int]:
    """Of a system prompt or an echo."""
    rows = yield Query("SELECT length(payload) FROM cp_preambles WHERE conversation = ? AND id = ?", (uid, preamble_id))
    return sum(size for (size,) in rows)


def _read_size(uid: int, response_id: str) -> Script[int]:
    sql = "SELECT length(body), echoes FROM cp_handles WHERE conversation = ? AND id = ?"
    total = 0
    for size, named in (yield Query(sql, (uid, response_id))):
        total += size or 0
        for echo_id in jsonio.loads(named or b"{}").values():
            total += yield from read_preamble_size(uid, bytes.fromhex(echo_id))
    return total


def _read(uid: int, response_id: str) -> Script[tuple[bytes, dict[str, bytes]] | None]:
    """What `_joined` takes."""
    rows = yield Query("SELECT body, echoes FROM cp_handles WHERE conversation = ? AND id = ?", (uid, response_id))
    if not rows:
        return None
    [(body, named)] = rows
    echoes = {}
    for name, echo_id in jsonio.loads(named or b"{}").items():
        sql = "SELECT payload FROM cp_preambles WHERE conversation = ? AND id = ?"
        found = yield Query(sql, (uid, bytes.fromhex(echo_id)))
        if not found:
            return None  # deleted between these reads
        echoes[name] = bytes(found[0][0])
    return None if body is None else (bytes(body), echoes)
