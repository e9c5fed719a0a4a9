"""The store's operations, in SQL that SQLite and PostgreSQL both read.

Those here read a conversation's logs and add to them. Each other subject has a base class, in a file of its own.

Every operation raises StoreError while the store is full, locked, gone or unreachable. Some tables and columns have
older names than the code does: migrations.py lists them.
"""

import secrets
from abc import abstractmethod
from collections.abc import Sequence
from functools import partial
from time import time as now

from context_proxy.concurrency import in_flight
from context_proxy.errors import StoreFullError
from context_proxy.history.conversation import (
    Changes,
    Conversation,
    ConversationKey,
    NotedSpan,
    RequestRecord,
    Spend,
    Summary,
    SystemPrompt,
)
from context_proxy.history.tree import Entry, stored_bytes
from context_proxy.store import turns, usage
from context_proxy.store.conversations import DeletionStore, FindingStore, OverviewStore
from context_proxy.store.driver import LIGHT_ROWS, Access, Commit, LeaseId, Query, Script, batches, marks, operation
from context_proxy.store.expiring import ExpiringStore
from context_proxy.store.recall import VectorStore
from context_proxy.store.responses import ItemStore, ResponseStore, read_preamble_size
from context_proxy.store.turns import MESSAGES, NOTED_SPANS, REQUESTS, SUMMARIES
from context_proxy.store.usage import Account
from context_proxy.store.users import User, WriterStore

_LIGHT_BYTES = 32_000  # of a commit
_LONG_LOAD_MESSAGES = 1000
# A store that was full is ready again once it takes the commit that it last refused, up to a size, and this much more.
_SPARE_BYTES = 64_000
_LARGEST_TRIAL_BYTES = 1_000_000


class SqlStore(
    DeletionStore, ExpiringStore, FindingStore, ItemStore, OverviewStore, ResponseStore, VectorStore, WriterStore
):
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

    async def changes(self, key: ConversationKey, snapshot: Conversation) -> Changes | None:
        """What the snapshot lacks, if anything. A state with no `uid` means that the snapshot is void."""
        known = snapshot.state
        state = await self.run(partial(turns.read_state, key), Access.READ, light=True)
        if state == known:
            return None
        access = Access.LOAD if state.messages - known.messages > _LONG_LOAD_MESSAGES else Access.READ
        if known.uid is None and state.messages and in_flight.largest():
            text, largest_media = await self.run(partial(turns.read_sizes, state), access)
            await in_flight.hold("snapshot", text)
            await in_flight.hold("media", largest_media)
        no_new_messages = known.uid is not None and state.messages == known.messages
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
        light = not commit.removed and rows <= LIGHT_ROWS and sum(sizes) <= _LIGHT_BYTES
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
            """INSERT INTO cp_conversations (tenant, name, scope, created, updated) VALUES (?, ?, ?, ?, ?)
            ON CONFLICT (tenant, name, scope)
            DO UPDATE SET updated = excluded.updated WHERE cp_conversations.messages = 0""",
            (*key, time, time),
        )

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

    @operation(Access.WRITE, light=True)
    def add_usage(self, tenant: str, route: str, totals: usage.Totals) -> Script[None]:
        """For what was spent on no stored conversation."""
        yield from usage.add(Account(0, tenant, None, route), now(), totals)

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

    async def system_prompt(self, uid: int, system_id: bytes) -> SystemPrompt:
        size = await self.run(partial(read_preamble_size, uid, system_id), Access.READ, light=True)
        await in_flight.hold("system prompt", size)
        return await self.run(partial(turns.read_system_prompt, uid, system_id), Access.READ)


def _trial_write(size: int) -> Script[None]:
    trial = LeaseId(name=secrets.token_hex(8), holder=secrets.token_hex(size // 2))  # random, or it would be compressed
    yield Query("INSERT INTO cp_leases (name, holder, expires) VALUES (?, ?, 0)", trial)
    yield from turns.release_lease(trial)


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
