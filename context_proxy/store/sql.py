"""The store's operations, in SQL that SQLite and PostgreSQL both read.

Every operation raises StoreError while the store is full, locked, gone or unreachable. Some tables and columns have
older names than the code does: migrations.py lists them.
"""

import secrets
from abc import abstractmethod
from collections.abc import Sequence
from functools import partial
from time import time as now
from typing import Any

from context_proxy.errors import StoreFullError
from context_proxy.history.conversation import Changes, Conversation, ConversationKey, SystemPrompt
from context_proxy.history.records import NotedSpan, RequestRecord, Spend, Summary
from context_proxy.history.tree import Entry, stored_bytes
from context_proxy.store import responses, searching, turns, usage, writers
from context_proxy.store.items import ItemStore
from context_proxy.store.logs import MESSAGES, NOTED_SPANS, REQUESTS, SUMMARIES
from context_proxy.store.rows import Commit, FoundResponse, LeaseId, Overview, Position, ResponseRef, Vector
from context_proxy.store.scripts import Access, Query, Script, batches, marks, operation
from context_proxy.store.usage import Account
from context_proxy.store.writers import User, Writer
from context_proxy.text.jsonio import decode_text

# An operation that is no larger than this is "light": SQLite runs it without the hop to a thread.
_LIGHT_ROWS = 16
_LIGHT_BYTES = 32_000
_LONG_LOAD_MESSAGES = 1000
# A store that was full is ready again once it takes the commit that it last refused, up to a size, and this much more.
_SPARE_BYTES = 64_000
_LARGEST_TRIAL_BYTES = 1_000_000

# By the field of `Overview` that each fills.
_OVERVIEW_COLUMNS = {
    **{name: name for name in ("uid", "tenant", "name", "title", "route", "protocol", "created", "updated")},
    **{name: name for name in ("length", "requests", "compressions")},
    "user": "end_user",
    "is_shared": "shared",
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
_WRITTEN_BY = "uid IN (SELECT conversation FROM cp_writers WHERE end_user = ?)"
# SQLite keeps the order of a CROSS JOIN. Left to itself, it may walk all of a tenant's conversations first.
_OF_TENANT = "CROSS JOIN cp_conversations c WHERE c.uid = conversation AND c.tenant = ?"
# It comes last in its transaction, since every other deletion waits for this row.
_COUNT_DELETION = Query("UPDATE cp_deletions SET total = total + 1")


class SqlStore(ItemStore):
    _has_lacked_room = False  # a driver sets it when a write finds no room
    _refused_bytes = 0

    @abstractmethod
    async def open(self) -> None:
        """Connect, and bring the format up to date. Raises UsageError for a store that cannot be used."""

    @abstractmethod
    async def close(self) -> None: ...

    async def ping(self) -> None:
        """Raises StoreError unless it can be written to. Even a full store may take a small row."""
        size = min(self._refused_bytes, _LARGEST_TRIAL_BYTES) + _SPARE_BYTES if self._has_lacked_room else 0
        await self.run(partial(_trial_write, size), Access.WRITE)
        if size:
            self._has_lacked_room = False

    # Turns.

    async def changes(self, key: ConversationKey, snapshot: Conversation) -> Changes | None:
        """What the snapshot lacks, if anything. A state with no `uid` means that the snapshot is void."""
        known = snapshot.state
        state = await self.run(partial(turns.read_state, key), Access.READ, light=True)
        if state == known:
            return None
        no_new_messages = known.uid is not None and state.messages == known.messages
        access = Access.LOAD if state.messages - known.messages > _LONG_LOAD_MESSAGES else Access.READ
        return await self.run(partial(turns.read_changes, snapshot, state), access, light=no_new_messages)

    async def commit(self, key: ConversationKey, commit: Commit) -> int | None:
        """All or nothing. Returns the `uid`, or None if the conversation is no longer in the state `commit.before`."""
        sizes = [stored_bytes(entry) for entry in commit.messages]
        sizes += [len(ref.body or b"") for ref in commit.response_refs]
        sizes += [len(echo) for ref in commit.response_refs for _, echo in ref.echoes]
        if commit.request and commit.request.exchange:
            sizes.append(len(commit.request.exchange))
        if commit.system_prompt.id != commit.before.system_id:
            sizes.append(len(commit.system_prompt.payload))
        rows = len(sizes) + len(commit.new_items)
        light = not commit.removed_item and rows <= _LIGHT_ROWS and sum(sizes) <= _LIGHT_BYTES
        try:
            return await self.run(partial(turns.write_commit, key, commit), Access.WRITE, light=light)
        except StoreFullError:
            self._refused_bytes = sum(sizes)
            raise

    @operation(Access.WRITE)
    def commit_all(self, key: ConversationKey, commits: Sequence[Commit], users: Sequence[User]) -> Script[bool]:
        return (yield from turns.write_commits(key, commits, users))

    @operation(Access.SINGLE, light=True)
    def reserve(self, key: ConversationKey, time: float, uid: int | None = None) -> Script[None]:
        """Make an empty conversation, or keep an empty one from expiring. It is not listed until it has a message.

        With a `uid` none is made, so a job cannot bring back the name of one that has been deleted.
        """
        if uid is not None:
            yield Query("UPDATE cp_conversations SET updated = ? WHERE uid = ? AND messages = 0", (time, uid))
            return
        yield Query(
            """INSERT INTO cp_conversations (tenant, name, created, updated) VALUES (?, ?, ?, ?)
            ON CONFLICT (tenant, name) DO UPDATE SET updated = excluded.updated WHERE cp_conversations.messages = 0""",
            (key.tenant, key.name, time, time),
        )

    @operation(Access.WRITE, light=True)
    def add_writer(self, key: ConversationKey, writer: Writer, time: float) -> Script[int | None]:
        """Note that a user is about to write in a conversation, which is made empty if there is none.

        Returns its `uid`, or None if the user has been erased since the request arrived.
        """
        if not (yield from writers.may_enter(key.tenant, writer)):
            return None
        [(uid,)] = yield Query(
            """INSERT INTO cp_conversations (tenant, name, created, updated) VALUES (?, ?, ?, ?)
            ON CONFLICT (tenant, name) DO UPDATE SET created = cp_conversations.created RETURNING uid""",
            (key.tenant, key.name, time, time),
        )
        yield from writers.enter(uid, [writer.user])
        return int(uid)

    @operation(Access.READ, light=True)
    def is_erased(self, tenant: str, writer: Writer) -> Script[bool]:
        return (yield from writers.is_erased(tenant, writer))

    @operation(Access.WRITE, light=True)
    def add_summary(self, uid: int, summary: Summary | None, spend: Spend, route: str) -> Script[bool]:
        """Charge summariser calls, and keep their result if they had one. False if the conversation was deleted."""
        added = [summary] if summary else []
        summaries = yield from _charge(uid, spend, route, log="summaries", added=len(added))
        if summaries is None:
            return False
        yield from SUMMARIES.append(uid, summaries - len(added), added)
        return True

    @operation(Access.WRITE, light=True)
    def add_notes(self, uid: int, spans: Sequence[NotedSpan], spend: Spend, route: str) -> Script[bool]:
        """Charge calls for search keys, and keep any notes that they gave. False if the conversation was deleted."""
        length = yield from _charge(uid, spend, route, log="noted_spans", added=len(spans))
        if length is None:
            return False
        yield from NOTED_SPANS.append(uid, length - len(spans), spans)
        return True

    async def find(self, tenant: str, anchors: Sequence[bytes]) -> str | None:
        """The name of the oldest conversation that has the first of these anchors that any has."""
        return await self.run(partial(_find, tenant, anchors), Access.READ, light=len(anchors) <= _LIGHT_ROWS)

    @operation(Access.READ, light=True)
    def anchored(self, tenant: str, anchor: bytes, *, limit: int) -> Script[list[str]]:
        """The names of some conversations that have this anchor."""
        rows = yield Query(f"SELECT c.name FROM cp_anchors {_OF_TENANT} AND node = ? LIMIT ?", (tenant, anchor, limit))
        return [str(name) for (name,) in rows]

    @operation(Access.READ)
    def unanswered_summaries(
        self, tenant: str, user: str | None, *, since: float, conversations: int
    ) -> Script[list[tuple[str, int, bytes]]]:
        """Each one's conversation, end and last message, in the latest conversations that have nothing else."""
        rows = yield Query(
            """SELECT name, span_end, node FROM (
                SELECT uid, name FROM cp_conversations WHERE messages = 0 AND summaries > 0 AND shared = 0
                AND tenant || '' = ? AND COALESCE(end_user, '') = ? AND updated > ? ORDER BY updated DESC LIMIT ?
            ) c CROSS JOIN cp_summaries WHERE conversation = uid""",  # `|| ''` keeps it to the index of empty ones
            (tenant, user or "", since, conversations),
        )
        return [(name, end, last_message) for name, end, last_message in rows]

    # Reading and removing conversations.

    async def overviews(
        self,
        *,
        tenant: str | None,
        limit: int,
        name: str | None = None,
        user: str | None = None,
        search: str = "",
        before: Position | None = None,
        with_empty: bool = False,
        costliest_since: float | None = None,
    ) -> list[Overview]:
        """Latest first. With no tenant, those of every tenant.

        With `costliest_since`, those that were used since then, by their cost and then their tokens.
        """
        order = "updated DESC" if costliest_since is None else "cost DESC, forwarded DESC"
        conditions: dict[str, Sequence[Any]] = {"TRUE" if with_empty else f"NOT ({_UNUSED})": ()}
        if tenant is not None:
            conditions["tenant = ?"] = (tenant,)
        if name is not None:
            conditions["name = ?"] = (name,)
        if user is not None:
            conditions[_WRITTEN_BY] = (user,)
        if search:
            conditions |= searching.condition("name || ' ' || route || ' ' || title", search)
        if costliest_since is not None:
            conditions["requests > 0 AND updated >= ?"] = (costliest_since,)
        if before:
            conditions["(updated, uid) < (?, ?)"] = (before.updated, before.uid)
        query = Query(
            f"""SELECT {", ".join(_OVERVIEW_COLUMNS.values())}, {_USER_AS_SENT} FROM cp_conversations
            WHERE {" AND ".join(conditions)} ORDER BY {order}, uid DESC LIMIT ?""",
            (*(value for values in conditions.values() for value in values), limit),
        )
        rows = await self.run(partial(_rows, query), Access.SCAN if name is None else Access.READ)
        found = [(Overview(**dict(zip(_OVERVIEW_COLUMNS, row, strict=True))), as_sent) for *row, as_sent in rows]
        return [one._replace(user=decode_text(as_sent)) if as_sent else one for one, as_sent in found]

    @operation(Access.READ)
    def requests(self, uid: int, *, start: int, limit: int) -> Script[list[RequestRecord]]:
        return list(filter(None, (yield from REQUESTS.read(uid, start, start + limit))))

    @operation(Access.LOAD)
    def request_log(self, uid: int, *, start: int, end: int) -> Script[list[RequestRecord | None]]:
        """With None for each that is lost."""
        return (yield from REQUESTS.read(uid, start, end))

    @operation(Access.LOAD)
    def message_log(self, uid: int, *, end: int) -> Script[list[Entry | None]]:
        """With None for each entry that is lost."""
        return (yield from MESSAGES.read(uid, 0, end))

    @operation(Access.LOAD)
    def request_ends(self, uid: int) -> Script[list[tuple[bytes, bytes]]]:
        """For each request, the IDs of its reply and of its system prompt."""
        rows = yield Query("SELECT reply, preamble FROM cp_requests WHERE conversation = ? ORDER BY seq", (uid,))
        return [(bytes(reply), bytes(system_id)) for reply, system_id in rows]

    @operation(Access.READ)
    def exchanges(self, uid: int, request_ids: Sequence[str]) -> Script[dict[str, bytes]]:
        found = {}
        for batch in batches(request_ids):
            rows = yield Query(
                f"SELECT id, exchange FROM cp_requests WHERE conversation = ? AND id IN ({marks(len(batch))})",
                (uid, *batch),
            )
            found.update({request_id: bytes(exchange) for request_id, exchange in rows if exchange})
        return found

    @operation(Access.READ)
    def system_prompt(self, uid: int, system_id: bytes) -> Script[SystemPrompt]:
        return (yield from turns.read_system_prompt(uid, system_id))

    @operation(Access.ERASE)
    def delete(self, key: ConversationKey) -> Script[bool]:
        """The rows of every other table go with it, by their foreign keys."""
        return bool((yield from _delete("tenant = ? AND name = ?", key)))

    @operation(Access.ERASE)
    def erase_user(self, tenant: str | None, user: str) -> Script[list[ConversationKey]]:
        """Delete every conversation in which the user has written, or has begun to. With no tenant, in every one."""
        yield from writers.record_erasure(tenant, user)
        return (yield from _delete(f"tenant = COALESCE(?, tenant) AND {_WRITTEN_BY}", (tenant, user)))

    @operation(Access.READ, light=True)
    def deletions(self) -> Script[int]:
        """A number that changes whenever a conversation is deleted."""
        [(total,)] = yield Query("SELECT total FROM cp_deletions")
        return int(total)

    @operation(Access.READ)
    def existing(self, uids: Sequence[int]) -> Script[set[int]]:
        found: set[int] = set()
        for batch in batches(uids):
            rows = yield Query(f"SELECT uid FROM cp_conversations WHERE uid IN ({marks(len(batch))})", batch)
            found.update(uid for (uid,) in rows)
        return found

    @operation(Access.READ)
    def writers(self, uid: int) -> Script[list[str]]:
        """Their IDs, as the application sent them."""
        rows = yield Query("SELECT end_user, as_sent FROM cp_writers WHERE conversation = ? ORDER BY end_user", (uid,))
        return [decode_text(as_sent) if as_sent else str(user) for user, as_sent in rows]

    @operation(Access.READ)
    def tenants_of(self, user: str) -> Script[list[str]]:
        rows = yield Query(f"SELECT DISTINCT tenant FROM cp_conversations WHERE {_WRITTEN_BY}", (user,))
        return [str(tenant) for (tenant,) in rows]

    @operation(Access.ERASE)
    def expire(self, *, used_before: float, empty_before: float, limit: int) -> Script[list[ConversationKey]]:
        """Delete some of the conversations that were last used before a time, and what else has run out."""
        yield Query("DELETE FROM cp_leases WHERE expires < $NOW")
        yield Query("DELETE FROM cp_lessons WHERE expires < $NOW")
        yield from writers.expire_erasures()
        deleted = []
        # An import counts as a use, however old its messages are.
        old = "updated < ? AND imported < ?"
        for condition, time in ((old, used_before), (f"{_UNUSED} AND {old}", empty_before)):
            # The condition stands twice, so that PostgreSQL checks it again on a row that a turn has just updated.
            rows = yield Query(
                f"""DELETE FROM cp_conversations WHERE {condition}
                AND uid IN (SELECT uid FROM cp_conversations WHERE {condition} LIMIT ?) RETURNING tenant, name""",
                (time, time, time, time, limit),
            )
            deleted += [ConversationKey(tenant, name) for tenant, name in rows]
        if deleted:
            yield _COUNT_DELETION
        return deleted

    # Stored responses.

    @operation(Access.READ)
    def responses(self, tenant: str, ids: Sequence[str]) -> Script[dict[str, FoundResponse]]:
        """By ID. Where a provider has used one ID twice, the conversation that was used last has it."""
        found = {}
        for batch in batches(ids):
            rows = yield Query(
                f"""SELECT c.name, id, node, h.preamble, body FROM cp_handles h {_OF_TENANT}
                AND id IN ({marks(len(batch))}) ORDER BY c.updated""",
                (tenant, *batch),
            )
            for conversation, ref_id, message, system_id, body in rows:
                found[ref_id] = FoundResponse(conversation, ResponseRef(ref_id, message, system_id, body))
        return found

    async def whole_response(self, tenant: str, response_id: str) -> bytes | None:
        stored = await self.run(partial(responses.read, tenant, response_id), Access.READ)
        return await responses.joined(*stored) if stored else None

    @operation(Access.ERASE)
    def delete_response(self, tenant: str, response_id: str) -> Script[bool]:
        rows = yield Query(
            """DELETE FROM cp_handles WHERE id = ? AND body IS NOT NULL
            AND EXISTS (SELECT 1 FROM cp_conversations WHERE uid = conversation AND tenant = ?) RETURNING id""",
            (response_id, tenant),
        )
        return bool(rows)

    # Embeddings.

    @operation(Access.READ)
    def vectors(self, uid: int, model: str, message_ids: Sequence[bytes]) -> Script[list[Vector]]:
        found = []
        for batch in batches(message_ids):
            rows = yield Query(
                f"""SELECT node, start, data FROM cp_vectors
                WHERE conversation = ? AND model = ? AND node IN ({marks(len(batch))})""",
                (uid, model, *batch),
            )
            found += [Vector(message, start, data) for message, start, data in rows]
        return found

    @operation(Access.WRITE)
    def add_vectors(self, uid: int, model: str, vectors: Sequence[Vector]) -> Script[None]:
        # The update changes nothing. It locks the row, so that a delete comes wholly before or after the insert.
        exists = yield Query("UPDATE cp_conversations SET habit = habit WHERE uid = ? RETURNING uid", (uid,))
        if exists:
            yield Query(
                """INSERT INTO cp_vectors (conversation, model, node, start, data) VALUES (?, ?, ?, ?, ?)
                ON CONFLICT DO NOTHING""",
                [(uid, model, vector.message, vector.start, vector.data) for vector in vectors],
                many=True,
            )

    # What replicas share for a time. The store's own clock decides, so theirs need not agree.

    @operation(Access.SINGLE, light=True)
    def take_lease(self, lease: LeaseId, seconds: float) -> Script[bool]:
        """Take or renew a lease. False while another holder has it."""
        rows = yield Query(
            """INSERT INTO cp_leases (name, holder, expires) VALUES (?, ?, $NOW + ?)
            ON CONFLICT (name) DO UPDATE SET holder = excluded.holder, expires = excluded.expires
            WHERE cp_leases.holder = excluded.holder OR cp_leases.expires < $NOW RETURNING name""",
            (lease.name, lease.holder, seconds),
        )
        return bool(rows)

    @operation(Access.SINGLE, light=True)
    def release_lease(self, lease: LeaseId) -> Script[None]:
        yield from turns.release_lease(lease)

    @operation(Access.READ, light=True)
    def learned_limits(self, subject: str) -> Script[dict[str, int]]:
        rows = yield Query("SELECT name, value FROM cp_lessons WHERE subject = ? AND expires > $NOW", (subject,))
        return {str(name): int(value) for name, value in rows}

    @operation(Access.SINGLE, light=True)
    def learn_limit(self, subject: str, name: str, value: int, seconds: float) -> Script[None]:
        yield Query(
            """INSERT INTO cp_lessons (subject, name, value, expires) VALUES (?, ?, ?, $NOW + ?)
            ON CONFLICT (subject, name) DO UPDATE SET value = excluded.value, expires = excluded.expires""",
            (subject, name, value, seconds),
        )


def _trial_write(size: int) -> Script[None]:
    trial = LeaseId(name=secrets.token_hex(8), holder=secrets.token_hex(size // 2))  # random, or it would be compressed
    yield Query("INSERT INTO cp_leases (name, holder, expires) VALUES (?, ?, 0)", trial)
    yield from turns.release_lease(trial)


def _rows(query: Query) -> Script[Sequence[Sequence[Any]]]:
    return (yield query)


def _delete(condition: str, arguments: Sequence[Any]) -> Script[list[ConversationKey]]:
    rows = yield Query(f"DELETE FROM cp_conversations WHERE {condition} RETURNING tenant, name", arguments)
    if rows:
        yield _COUNT_DELETION
    return [ConversationKey(tenant, name) for tenant, name in rows]


def _charge(uid: int, spend: Spend, route: str, *, log: str, added: int) -> Script[int | None]:
    """Charge the proxy's own calls, and lengthen a log. Returns its new length, or None if the conversation is gone."""
    increments = {
        log: added,
        "summariser_input": spend.input_tokens,
        "summariser_output": spend.output_tokens,
        "cost": spend.dollars,
        "saved": -spend.dollars,
        "owed_input": spend.input_tokens,
        "owed_output": spend.output_tokens,
        "owed_cost": spend.dollars,
    }
    assignments = ", ".join(f"{column} = {column} + ?" for column in increments)
    rows = yield Query(
        f"UPDATE cp_conversations SET {assignments} WHERE uid = ? RETURNING {log}, tenant, end_user",
        (*increments.values(), uid),
    )
    if not rows:
        return None
    length, tenant, user = rows[0]
    if any(spend):
        yield from usage.add(Account(uid, tenant, user, route), now(), usage.of_spend(spend))
    return int(length)


def _find(tenant: str, anchors: Sequence[bytes]) -> Script[str | None]:
    for batch in batches(anchors):
        rows = yield Query(
            f"SELECT node, c.name, c.uid FROM cp_anchors {_OF_TENANT} AND node IN ({marks(len(batch))})",
            (tenant, *batch),
        )
        if rows:
            _, _, name = min((batch.index(anchor), uid, name) for anchor, name, uid in rows)
            return str(name)
    return None
