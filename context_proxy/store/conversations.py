"""Queries on stored conversations as wholes: to list them, read their logs, find them and delete them."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from context_proxy.history.conversation import GROUP, MADE, OLD, ConversationKey, ConversationState, RequestRecord
from context_proxy.history.tree import Entry
from context_proxy.store import users
from context_proxy.store.driver import (
    BY_KEY,
    COUNT_DELETION,
    DELETED_KEYS,
    LIGHT_ROWS,
    OF_TENANT,
    STATE_COLUMNS,
    Access,
    Query,
    Script,
    Store,
    batches,
    delete_where,
    marks,
    operation,
    state_of,
)
from context_proxy.store.turns import MESSAGES, REQUESTS
from context_proxy.store.users import WRITTEN_BY
from context_proxy.text.credentials import masked
from context_proxy.text.jsonio import decode_text

MOST_ANCHORS = 200  # in one call of `read_holders`
# By the field of `Overview` that each fills.
_OVERVIEW_COLUMNS = {
    **{name: name for name in ("uid", "tenant", "name", "scope", "title", "route", "protocol", "created", "updated")},
    **{name: name for name in ("length", "requests", "compressions")},
    "user": "end_user",
    "is_shared": f"shared = 1 OR scope = '{GROUP}'",
    "original_tokens": "original",
    "forwarded_tokens": "forwarded",
    "summariser_input_tokens": "summariser_input",
    "summariser_output_tokens": "summariser_output",
    "saved_dollars": "CASE WHEN priced > 0 THEN saved END",
    "cost_dollars": "CASE WHEN priced > 1 THEN cost END",  # version 1 kept no cost
    "estimated_requests": "estimated",
}
_USER_AS_SENT = "(SELECT as_sent FROM cp_writers w WHERE conversation = uid AND w.end_user = cp_conversations.end_user)"
# What a first request leaves if it fails. A conversation that a client has created is in use even while it is empty.
_UNUSED = "messages = 0 AND metadata IS NULL"
_FINAL_SIGMA = {"\N{GREEK SMALL LETTER FINAL SIGMA}": "\N{GREEK SMALL LETTER SIGMA}"}


class Overview(NamedTuple):
    """A conversation's totals."""

    uid: int
    tenant: str
    name: str
    scope: str
    title: str
    route: str
    protocol: str
    created: float
    updated: float
    length: int
    requests: int
    compressions: int
    user: str | None  # as the application sent it
    is_shared: bool
    original_tokens: int
    forwarded_tokens: int
    summariser_input_tokens: int
    summariser_output_tokens: int
    saved_dollars: float | None
    cost_dollars: float | None
    estimated_requests: int

    @property
    def key(self) -> ConversationKey:
        return ConversationKey(self.tenant, self.name, self.scope)


class Position(NamedTuple):
    """A place in the list of conversations, which is ordered by these two, latest first."""

    updated: float
    uid: int


async def list_overviews(
    store: Store,
    *,
    tenant: str | None,
    limit: int,
    name: str | None = None,
    user: str | None = None,
    shared: bool = False,
    search: str = "",
    before: Position | None = None,
    with_empty: bool = False,
    costliest_in: range | None = None,
) -> list[Overview]:
    """Latest first. With no tenant, those of every tenant. An empty `user` stands for those that have none.

    With `costliest_in`, those with a request in those seconds, by their cost and then their tokens.
    """
    order = "updated DESC" if costliest_in is None else "cost DESC, forwarded DESC"
    conditions: dict[str, Sequence[Any]] = {"TRUE" if with_empty else f"NOT ({_UNUSED})": ()}
    if tenant is not None:
        conditions["tenant = ?"] = (tenant,)
    if name is not None:
        conditions["name = ?"] = (name,)
    if user:
        conditions[WRITTEN_BY] = (user,)
    elif user is not None:
        conditions["end_user IS NULL"] = ()
    if shared:
        conditions[f"({_OVERVIEW_COLUMNS['is_shared']})"] = ()
    if search:
        conditions |= _holds("name || ' ' || route || ' ' || title", search)
    if costliest_in is not None:
        start, end = costliest_in.start, costliest_in.stop
        has_one = "EXISTS (SELECT 1 FROM cp_requests WHERE conversation = uid AND time >= ? AND time < ?)"
        conditions[f"requests > 0 AND updated >= ? AND (updated < ? OR {has_one})"] = (start, end, start, end)
    if before:
        conditions["(updated, uid) < (?, ?)"] = (before.updated, before.uid)
    query = Query(
        f"""SELECT {", ".join(_OVERVIEW_COLUMNS.values())}, {_USER_AS_SENT} FROM cp_conversations
        WHERE {" AND ".join(conditions)} ORDER BY {order}, uid DESC LIMIT ?""",
        (*(value for values in conditions.values() for value in values), limit),
    )
    rows = await store.run(partial(_rows, query), Access.SCAN if name is None else Access.READ)
    found = [(Overview(**dict(zip(_OVERVIEW_COLUMNS, row, strict=True))), as_sent) for *row, as_sent in rows]
    # An earlier release may have stored a title with a credential in it.
    return [one._replace(title=masked(one.title), user=decode_text(sent) if sent else one.user) for one, sent in found]


def _rows(query: Query) -> Script[Sequence[Sequence[Any]]]:
    return (yield query)


def _holds(text: str, search: str) -> dict[str, Sequence[str]]:
    """The condition that the SQL expression `text` holds the search in any case, and its arguments.

    SQLite's `lower` knows only ASCII, and PostgreSQL's knows what the database's locale does, which may be no more. So
    the other capitals are named, but only those that the search has need of.
    """
    small = "".join(map(_small, search))
    escaped = small.replace("!", "!!").replace("%", "!%").replace("_", "!_")
    forms = {*search, *search.upper(), *_FINAL_SIGMA}
    others = "".join(sorted(one for one in forms if not one.isascii() and one != _small(one) and _small(one) in small))
    if not others:
        return {f"lower({text}) LIKE ? ESCAPE '!'": (f"%{escaped}%",)}
    return {f"lower(translate({text}, ?, ?)) LIKE ? ESCAPE '!'": (others, "".join(map(_small, others)), f"%{escaped}%")}


def _small(letter: str) -> str:
    return _FINAL_SIGMA.get(letter) or letter.lower()[0]


# Reading the logs of one.


@operation(Access.READ)
def read_requests(uid: int, *, start: int, limit: int) -> Script[list[RequestRecord]]:
    return list(filter(None, (yield from REQUESTS.read(uid, start, start + limit))))


@operation(Access.LOAD)
def read_request_log(uid: int, *, start: int, end: int) -> Script[list[RequestRecord | None]]:
    """With None for each that is lost."""
    return (yield from REQUESTS.read(uid, start, end))


@operation(Access.LOAD)
def read_message_log(uid: int, *, end: int) -> Script[list[Entry | None]]:
    """With None for each entry that is lost."""
    return (yield from MESSAGES.read(uid, 0, end))


@operation(Access.LOAD)
def read_request_ends(uid: int) -> Script[list[tuple[bytes, bytes]]]:
    """For each request, the IDs of its reply and of its system prompt."""
    rows = yield Query("SELECT reply, preamble FROM cp_requests WHERE conversation = ? ORDER BY seq", (uid,))
    return [(bytes(reply), bytes(system_id)) for reply, system_id in rows]


@operation(Access.READ)
def read_exchanges(uid: int, request_ids: Sequence[str]) -> Script[dict[str, bytes]]:
    found = {}
    for batch in batches(request_ids):
        rows = yield Query(
            f"SELECT id, exchange FROM cp_requests WHERE conversation = ? AND id IN ({marks(len(batch))})",
            (uid, *batch),
        )
        found.update({request_id: bytes(exchange) for request_id, exchange in rows if exchange})
    return found


# Finding what a request may belong to.


@operation(Access.READ, light=True)
def read_states(keys: Sequence[ConversationKey]) -> Script[dict[ConversationKey, ConversationState]]:
    """Of those that exist."""
    one = f"SELECT tenant, name, scope, {STATE_COLUMNS} FROM cp_conversations WHERE {BY_KEY}"
    rows = yield Query(" UNION ALL ".join([one] * len(keys)), [value for key in keys for value in key])
    return {ConversationKey(*row[:3]): state_of(row[3:]) for row in rows}


class Holder(NamedTuple):
    anchor: bytes
    key: ConversationKey
    state: ConversationState


async def read_holders(store: Store, tenant: str, user: str | None, anchors: Sequence[bytes]) -> list[Holder]:
    """For each anchor, the conversations that have it and may be this user's.

    Two are enough to show that it is not one conversation's alone. One with no user from before there were scopes may
    be any user's.
    """
    one = f"""SELECT * FROM (SELECT node, name, scope, {STATE_COLUMNS} FROM cp_anchors {OF_TENANT} AND node = ?
        AND shared = 0 AND (COALESCE(end_user, '') = ? OR (end_user IS NULL AND scope = '{OLD}')) LIMIT 2) h"""
    arguments = [value for anchor in anchors for value in (tenant, anchor, user or "")]
    query = Query(" UNION ALL ".join([one] * len(anchors)), arguments)
    rows = await store.run(partial(_rows, query), Access.READ, light=len(anchors) <= LIGHT_ROWS)
    return [
        Holder(bytes(anchor), ConversationKey(tenant, name, scope), state_of(state))
        for anchor, name, scope, *state in rows
    ]


@operation(Access.READ)
def read_unanswered_summaries(
    tenant: str, user: str | None, *, since: float, conversations: int
) -> Script[list[tuple[str, int, bytes]]]:
    """Each one's conversation, end and last message, in the latest conversations that have nothing else."""
    rows = yield Query(
        f"""SELECT name, span_end, node FROM (
            SELECT uid, name FROM cp_conversations WHERE messages = 0 AND summaries > 0 AND scope = '{MADE}'
            AND tenant || '' = ? AND COALESCE(end_user, '') = ? AND updated > ? ORDER BY updated DESC LIMIT ?
        ) c CROSS JOIN cp_summaries WHERE conversation = uid""",  # `|| ''` keeps it to the index of empty ones
        (tenant, user or "", since, conversations),
    )
    return [(name, end, last_message) for name, end, last_message in rows]


# Deleting: by name or by age. A count of deletions lets other processes notice.


@operation(Access.ERASE)
def delete_conversation(key: ConversationKey) -> Script[bool]:
    """The rows of every other table go with it, by their foreign keys."""
    return bool((yield from delete_where(BY_KEY, key)))


@operation(Access.ERASE)
def expire(*, used_before: float, empty_before: float, limit: int) -> Script[list[ConversationKey]]:
    """Delete some of the conversations that were last used before a time, and what else has run out."""
    yield Query("DELETE FROM cp_leases WHERE expires < $NOW")
    yield Query("DELETE FROM cp_lessons WHERE expires < $NOW")
    yield from users.expire_erasures()
    deleted = []
    # An import counts as a use, however old its messages are.
    old = "updated < ? AND imported < ?"
    for condition, time in ((old, used_before), (f"{_UNUSED} AND {old}", empty_before)):
        # The condition stands twice, so that PostgreSQL checks it again on a row that a turn has just updated.
        rows = yield Query(
            f"""DELETE FROM cp_conversations WHERE {condition}
            AND uid IN (SELECT uid FROM cp_conversations WHERE {condition} LIMIT ?) {DELETED_KEYS}""",
            (time, time, time, time, limit),
        )
        deleted += [ConversationKey(*row) for row in rows]
    if deleted:
        yield COUNT_DELETION
    return deleted


@operation(Access.READ, light=True)
def count_deletions() -> Script[int]:
    """A number that changes whenever a conversation is deleted."""
    [(total,)] = yield Query("SELECT total FROM cp_deletions")
    return int(total)


@operation(Access.READ)
def existing_uids(uids: Sequence[int]) -> Script[set[int]]:
    found: set[int] = set()
    for batch in batches(uids):
        rows = yield Query(f"SELECT uid FROM cp_conversations WHERE uid IN ({marks(len(batch))})", batch)
        found.update(uid for (uid,) in rows)
    return found
