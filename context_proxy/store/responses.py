"""The rows of stored responses.

A response echoes its request's instructions and tools, which an agent sends unchanged at every turn. So these are kept
once for each conversation, by their hash, in the table of its system prompts. The response's own row names them.
"""

from collections.abc import Mapping, Sequence
from functools import partial

from context_proxy.concurrency.threads import run_sized
from context_proxy.history.messages import digest
from context_proxy.store.rows import FoundResponse, ResponseRef
from context_proxy.store.scripts import OF_TENANT, Access, Driver, Query, Script, batches, marks, operation
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object

_ECHOED_FIELDS = ("instructions", "tools")
_SMALLEST_ECHO = 512  # bytes; a shorter one is not worth a query


class ResponseStore(Driver):
    @operation(Access.READ)
    def responses(self, tenant: str, ids: Sequence[str]) -> Script[dict[str, FoundResponse]]:
        """By ID. Where a provider has used one ID twice, the conversation that was used last has it."""
        found = {}
        for batch in batches(ids):
            rows = yield Query(
                f"""SELECT c.name, id, node, h.preamble, body FROM cp_handles h {OF_TENANT}
                AND id IN ({marks(len(batch))}) ORDER BY c.updated""",
                (tenant, *batch),
            )
            for conversation, ref_id, message, system_id, body in rows:
                found[ref_id] = FoundResponse(conversation, ResponseRef(ref_id, message, system_id, body))
        return found

    async def whole_response(self, tenant: str, response_id: str) -> bytes | None:
        stored = await self.run(partial(_read, tenant, response_id), Access.READ)
        return await _joined(*stored) if stored else None

    @operation(Access.ERASE)
    def delete_response(self, tenant: str, response_id: str) -> Script[bool]:
        rows = yield Query(
            """DELETE FROM cp_handles WHERE id = ? AND body IS NOT NULL
            AND EXISTS (SELECT 1 FROM cp_conversations WHERE uid = conversation AND tenant = ?) RETURNING id""",
            (response_id, tenant),
        )
        return bool(rows)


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
        rows.append((uid, ref.id, ref.message, ref.system_id, ref.body, jsonio.dumps(named) if named else None))
    yield Query(
        """INSERT INTO cp_handles (conversation, id, node, preamble, body, echoes) VALUES (?, ?, ?, ?, ?, ?)
        ON CONFLICT (conversation, id) DO UPDATE
        SET node = excluded.node, preamble = excluded.preamble, body = excluded.body, echoes = excluded.echoes""",
        rows,
        many=True,
    )


def _read(tenant: str, response_id: str) -> Script[tuple[bytes, dict[str, bytes]] | None]:
    """What `_joined` takes. Where a provider has used one ID twice, the conversation that was used last has it."""
    rows = yield Query(
        f"SELECT conversation, body, echoes FROM cp_handles {OF_TENANT} AND id = ? ORDER BY c.updated DESC LIMIT 1",
        (tenant, response_id),
    )
    if not rows:
        return None
    [(uid, body, named)] = rows
    echoes = {}
    for name, echo_id in jsonio.loads(named or b"{}").items():
        sql = "SELECT payload FROM cp_preambles WHERE conversation = ? AND id = ?"
        found = yield Query(sql, (uid, bytes.fromhex(echo_id)))
        if not found:
            return None  # deleted between these reads
        echoes[name] = bytes(found[0][0])
    return None if body is None else (bytes(body), echoes)
