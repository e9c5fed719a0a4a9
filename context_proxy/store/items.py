"""The rows behind `/v1/conversations`: a conversation's metadata, and the IDs of its items.

Such a conversation is *managed*: its client adds and deletes single items. They are the messages of its newest branch.
A message's own ID changes when one before it is deleted, so `cp_items` gives each place on that branch an ID that does
not. It is written in the commit that moves the branch. A deleted item keeps its row, with no place, so that a client
which deletes while it pages can still ask for what comes after it.
"""

from collections.abc import Sequence
from typing import NamedTuple

from context_proxy.history.conversation import ConversationKey, ConversationState
from context_proxy.store import users
from context_proxy.store.driver import Access, Driver, Query, Script, batches, marks, operation
from context_proxy.store.rows import STATE_COLUMNS, ItemPlace, NewItem, state_of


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


class ItemStore(Driver):
    @operation(Access.WRITE, light=True)
    def create_managed(
        self, key: ConversationKey, protocol: str, metadata: bytes, time: float, writer: users.Writer | None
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
    def managed(self, tenant: str, name: str) -> Script[Managed | None]:
        rows = yield Query(
            f"""SELECT scope, uid, created, metadata, {STATE_COLUMNS} FROM cp_conversations
            WHERE tenant = ? AND name = ? AND metadata IS NOT NULL""",
            (tenant, name),
        )
        for scope, uid, created, metadata, *state in rows:
            return Managed(ConversationKey(tenant, name, scope), uid, created, metadata, state_of(state))
        return None

    @operation(Access.SINGLE, light=True)
    def set_metadata(self, uid: int, metadata: bytes, time: float) -> Script[None]:
        yield Query("UPDATE cp_conversations SET metadata = ?, updated = ? WHERE uid = ?", (metadata, time, uid))

    @operation(Access.READ, light=True)
    def item(self, uid: int, item_id: str) -> Script[Items]:
        return (yield from _read(uid, "id = ?", item_id))

    @operation(Access.READ)
    def items_from(self, uid: int, index: int) -> Script[Items]:
        return (yield from _read(uid, "depth >= ? ORDER BY seq", index))

    @operation(Access.READ, light=True)
    def item_page(self, uid: int, *, after: str | None, descending: bool, limit: int) -> Script[Items | None]:
        """None if no item ever had the ID `after`."""
        order, beyond = ("DESC", "<") if descending else ("ASC", ">")
        if after is None:
            return (yield from _read(uid, f"TRUE ORDER BY seq {order} LIMIT ?", limit))
        rows = yield Query("SELECT seq FROM cp_items WHERE conversation = ? AND id = ?", (uid, after))
        if not rows:
            return None
        (seq,) = rows[0]
        return (yield from _read(uid, f"seq {beyond} ? ORDER BY seq {order} LIMIT ?", seq, limit))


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


def _read(uid: int, condition: str, *arguments: object) -> Script[Items]:
    """One statement reads the places and the head, so that no commit can come between them."""
    rows = yield Query(
        f"""SELECT id, depth, (SELECT head FROM cp_conversations WHERE uid = ?) FROM cp_items
        WHERE conversation = ? AND depth IS NOT NULL AND {condition}""",
        (uid, uid, *arguments),
    )
    places = [ItemPlace(item_id, place) for item_id, place, _ in rows]
    return Items(places, head=next((head for _, _, head in rows), b""))
