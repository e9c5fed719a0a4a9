"""What the Responses API stores: responses, the log of deletes that they have yet to go through, and items.

A response echoes its request's instructions and tools, which an agent sends unchanged at every turn. So these are kept
once for each conversation, by their hash, in the table of its system prompts. The response's own row names them.

A conversation of `/v1/conversations` is *managed*: its client adds and deletes single items. They are the messages of
its newest branch. A message's own ID changes when one before it is deleted, so `cp_items` gives each place on that
branch an ID that does not. It is written in the commit that moves the branch. A deleted item keeps its row, with no
place, so that a client which deletes while it pages can still ask for what comes after it.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from context_proxy.concurrency import in_flight
from context_proxy.concurrency.tasks import run_sized
from context_proxy.history.conversation import ConversationKey, ConversationState
from context_proxy.history.message import digest
from context_proxy.history.tree import Removed
from context_proxy.store import users
from context_proxy.store.driver import (
    OF_TENANT,
    STATE_COLUMNS,
    Access,
    Query,
    Script,
    Store,
    batches,
    marks,
    operation,
    state_of,
)
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object

_ECHOED_FIELDS = ("instructions", "tools")
_SMALLEST_ECHO = 512  # bytes; a shorter one is not worth a query


class ResponseRef(NamedTuple):
    """A provider's ID for a response or one of its items, by which a later request may name it."""

    id: str
    message: bytes
    system_id: bytes = b""
    body: bytes | None = None  # the response, with null for each of its `echoes`; None for an item
    echoes: Sequence[tuple[str, bytes]] = ()  # each a field's name and JSON; given only when it is written
    removals: int = 0  # how many of the conversation's deletes its path had been through
    added: int | None = None  # the messages of a response's own input and output; version 2 stored no count


class FoundResponse(NamedTuple):
    key: ConversationKey
    state: ConversationState
    ref: ResponseRef  # without its body
    size: int | None  # of that body; None for an item


@operation(Access.READ)
def find_responses(tenant: str, ids: Sequence[str]) -> Script[list[FoundResponse]]:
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


async def read_response(store: Store, uid: int, response_id: str) -> bytes | None:
    await in_flight.hold("response", await store.run(partial(_read_size, uid, response_id), Access.READ))
    stored = await store.run(partial(_read, uid, response_id), Access.READ)
    return await _joined(*stored) if stored else None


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


async def _joined(body: bytes, echoes: Mapping[str, bytes]) -> bytes:
    if not echoes:
        return body
    return await run_sized(
        lambda: jsonio.dumps(jsonio.loads(body) | {name: jsonio.loads(data) for name, data in echoes.items()}),
        parses=(body, echoes.values()),
    )


def split_response(response: Object) -> tuple[bytes, list[tuple[str, bytes]]]:
    """The `body` and the `echoes` of its `ResponseRef`."""
    fields = ((name, jsonio.dumps(response.get(name))) for name in _ECHOED_FIELDS)
    echoes = {name: data for name, data in fields if len(data) >= _SMALLEST_ECHO}
    return jsonio.dumps(response | dict.fromkeys(echoes)), list(echoes.items())


def add_refs(uid: int, refs: Sequence[ResponseRef]) -> Script[None]:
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


@operation(Access.READ)
def has_twin(uid: int, ref: ResponseRef) -> Script[bool]:
    """Whether another response has the same history and output, as after a retry."""
    sql = "SELECT 1 FROM cp_handles WHERE conversation = ? AND node = ? AND id <> ? AND body IS NOT NULL"
    return bool((yield Query(sql, (uid, ref.message, ref.id))))


@operation(Access.ERASE)
def delete_refs(uid: int, ids: Sequence[str]) -> Script[bool]:
    """Those of a managed conversation's items stay, until the items are deleted."""
    yield Query(
        """DELETE FROM cp_handles WHERE conversation = ? AND id = ? AND NOT EXISTS (
            SELECT 1 FROM cp_items i
            WHERE i.conversation = cp_handles.conversation AND i.id = cp_handles.id AND depth IS NOT NULL)""",
        [(uid, ref_id) for ref_id in ids],
        many=True,
    )
    return True


def read_preamble_size(uid: int | None, preamble_id: bytes) -> Script[int]:
    """Of a system prompt or an echo."""
    rows = yield Query("SELECT length(payload) FROM cp_preambles WHERE conversation = ? AND id = ?", (uid, preamble_id))
    return sum(size for (size,) in rows)


def log_removal(uid: int, seq: int, removed: Removed) -> Script[None]:
    yield Query(
        """INSERT INTO cp_removals (conversation, seq, span_start, span_end, node, takes_results)
        VALUES (?, ?, ?, ?, ?, ?)""",
        (uid, seq, removed.start, removed.end, removed.last_message, int(removed.takes_results)),
    )


@operation(Access.READ)
def read_removals(uid: int, *, start: int, end: int) -> Script[list[Removed]]:
    rows = yield Query(
        """SELECT span_start, span_end, node, takes_results FROM cp_removals
        WHERE conversation = ? AND seq >= ? AND seq < ? ORDER BY seq""",
        (uid, start, end),
    )
    return [Removed(first, after, bytes(last), bool(takes_results)) for first, after, last, takes_results in rows]


# Managed conversations.


class NewItem(NamedTuple):
    """A message that a managed conversation gains."""

    place: int  # its index on the newest branch
    message: bytes
    given_id: str | None
    made_id: str  # in case it has none, or that one is taken


class ItemPlace(NamedTuple):
    id: str
    place: int


class Managed(NamedTuple):
    key: ConversationKey
    uid: int
    created: float
    metadata: bytes
    state: ConversationState


class Items(NamedTuple):
    """Some items, and the end of the branch on which they have those places."""

    places: list[ItemPlace]
    head: bytes


@operation(Access.WRITE, light=True)
def create_managed(
    key: ConversationKey, protocol: str, metadata: bytes, time: float, writer: users.Writer | None
) -> Script[bool]:
    """False if the writer has been erased since the request arrived."""
    if writer and not (yield from users.may_enter(key.tenant, writer)):
        return False
    rows = yield Query(
        """INSERT INTO cp_conversations (tenant, name, scope, protocol, metadata, created, updated)
        VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING RETURNING uid""",
        (*key, protocol, metadata, time, time),
    )
    if writer and rows:
        yield from users.enter(rows[0][0], [writer.user])
    return True


@operation(Access.READ, light=True)
def find_managed(tenant: str, name: str) -> Script[Managed | None]:
    rows = yield Query(
        f"""SELECT scope, uid, created, metadata, {STATE_COLUMNS} FROM cp_conversations
        WHERE tenant = ? AND name = ? AND metadata IS NOT NULL""",
        (tenant, name),
    )
    for scope, uid, created, metadata, *state in rows:
        return Managed(ConversationKey(tenant, name, scope), uid, created, metadata, state_of(state))
    return None


@operation(Access.SINGLE, light=True)
def set_metadata(uid: int, metadata: bytes, time: float) -> Script[None]:
    yield Query("UPDATE cp_conversations SET metadata = ?, updated = ? WHERE uid = ?", (metadata, time, uid))


@operation(Access.READ, light=True)
def read_item(uid: int, item_id: str) -> Script[Items]:
    return (yield from _read_items(uid, "id = ?", item_id))


@operation(Access.READ)
def read_items_from(uid: int, index: int) -> Script[Items]:
    return (yield from _read_items(uid, "depth >= ? ORDER BY seq", index))


@operation(Access.READ, light=True)
def read_item_page(uid: int, *, after: str | None, descending: bool, limit: int) -> Script[Items | None]:
    """None if no item ever had the ID `after`."""
    order, beyond = ("DESC", "<") if descending else ("ASC", ">")
    if after is None:
        return (yield from _read_items(uid, f"TRUE ORDER BY seq {order} LIMIT ?", limit))
    rows = yield Query("SELECT seq FROM cp_items WHERE conversation = ? AND id = ?", (uid, after))
    if not rows:
        return None
    (seq,) = rows[0]
    return (yield from _read_items(uid, f"seq {beyond} ? ORDER BY seq {order} LIMIT ?", seq, limit))


def _read_items(uid: int, condition: str, *arguments: object) -> Script[Items]:
    """One statement reads the places and the head, so that no commit can come between them."""
    rows = yield Query(
        f"""SELECT id, depth, (SELECT head FROM cp_conversations WHERE uid = ?) FROM cp_items
        WHERE conversation = ? AND depth IS NOT NULL AND {condition}""",
        (uid, uid, *arguments),
    )
    places = [ItemPlace(item_id, place) for item_id, place, _ in rows]
    return Items(places, head=next((head for _, _, head in rows), b""))


def add_items(uid: int, items: Sequence[NewItem]) -> Script[None]:
    """An item keeps the ID that it came with, unless another has it. Some servers number each reply's items afresh."""
    [(last,)] = yield Query("SELECT COALESCE(MAX(seq), -1) FROM cp_items WHERE conversation = ?", (uid,))
    taken: set[str] = set()
    for batch in batches([item.given_id for item in items if item.given_id]):
        named = f"conversation = ? AND id IN ({marks(len(batch))})"
        yield Query(f"DELETE FROM cp_items WHERE {named} AND depth IS NULL", (uid, *batch))
        rows = yield Query(f"SELECT id FROM cp_items WHERE {named}", (uid, *batch))
        taken.update(item_id for (item_id,) in rows)

    by_id = {}
    for item in items:
        item_id = item.given_id if item.given_id and item.given_id not in taken else item.made_id
        taken.add(item_id)
        by_id[item_id] = item
    yield Query(
        "INSERT INTO cp_items (conversation, seq, id, depth) VALUES (?, ?, ?, ?)",
        [(uid, seq, item_id, item.place) for seq, (item_id, item) in enumerate(by_id.items(), last + 1)],
        many=True,
    )
    # These let an `item_reference` name them.
    yield Query(
        "INSERT INTO cp_handles (conversation, id, node, preamble) VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING",
        [(uid, item_id, item.message, b"") for item_id, item in by_id.items()],
        many=True,
    )


def remove_item(uid: int, item: ItemPlace) -> Script[None]:
    yield Query("UPDATE cp_items SET depth = NULL WHERE conversation = ? AND id = ?", (uid, item.id))
    yield Query("UPDATE cp_items SET depth = depth - 1 WHERE conversation = ? AND depth > ?", (uid, item.place))
    yield Query("DELETE FROM cp_handles WHERE conversation = ? AND id = ?", (uid, item.id))
