"""One conversation as a process keeps it in memory.

A `CachedConversation` is the way to one conversation's rows. It holds the latest snapshot, and replaces it on a refresh
or a commit. One query shows whether the snapshot is current, so every use starts with that, and any replica can serve
any turn.

A *volatile* one writes no text. It serves requests that may not be stored, and a user's first request in a conversation
that is not yet theirs, until that is answered.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, TypeVar
from weakref import WeakSet

from context_proxy.concurrency import in_flight
from context_proxy.concurrency.tasks import run_heavy
from context_proxy.errors import StoreError
from context_proxy.history.conversation import (
    GROUP,
    RECENT_REQUESTS,
    Changes,
    Conversation,
    ConversationKey,
    ConversationState,
)
from context_proxy.history.message import Path, starts_with
from context_proxy.history.records import NotedSpan, RequestRecord, Spend, Summary
from context_proxy.history.tree import MessageTree, has_runs
from context_proxy.immutable import replace
from context_proxy.store import media, usage
from context_proxy.store.packing import pack
from context_proxy.store.rows import Commit
from context_proxy.store.sql import SqlStore
from context_proxy.store.unstored import Unstored, UnstoredSummary
from context_proxy.store.users import User, Writer
from context_proxy.telemetry.observer import DegradedMode

if TYPE_CHECKING:
    from context_proxy.store.cache import ConversationCache

T = TypeVar("T")
_MOST_CONFLICTS = 50
_MOST_UNSTORED_ANCHORS = 16
_ENTRY_BYTES = 3000  # the locks, maps and other fixed costs of one cached conversation


class Update(NamedTuple):
    commit: Commit
    new_branch: Path | None  # the turn's own path, if it becomes the newest branch


class CachedConversation:
    """After a delete this one stays `deleted`, writes nothing more, and the name gets a new one."""

    def __init__(self, key: ConversationKey, store: SqlStore, cache: "ConversationCache") -> None:
        self.key = key
        self.is_volatile = key.is_volatile
        self._host: CachedConversation | None = None  # of a copy that a new user works in
        self._store = store
        self._cache = cache
        self._snapshot = Conversation(messages=MessageTree(cache.readers))
        self._lock = asyncio.Lock()  # held while the snapshot is being replaced
        self.unstored = Unstored()
        self._attached_bytes: dict[object, int] = {}
        self._unerased_since: dict[str, float] = {}  # by user: when the earliest request that was let in had arrived

    @property
    def snapshot(self) -> Conversation:
        return self._snapshot

    @property
    def deleted(self) -> bool:
        return not self._cache.holds(self._host or self)

    @property
    def memory_bytes(self) -> int:
        return _ENTRY_BYTES + self._snapshot.memory_bytes + sum(self._attached_bytes.values())

    async def refresh(self) -> None:
        with in_flight.blocked() if self._lock.locked() else nullcontext():
            await self._lock.acquire()
        try:
            await self._catch_up()
        finally:
            self._lock.release()

    async def filled(self, value: T) -> T:
        """A JSON value that was made from its messages, with the data of their media. Raises StoreError."""
        return await media.filled(self._store, self._snapshot, value)

    async def reserve(self) -> None:
        """Refresh, and make sure of a row in the store, for summaries that are written before a first turn is."""
        async with self._lock:
            if not (self._snapshot.state.messages or self.deleted or self.is_volatile):
                await self._store.reserve(self.key, time.time(), self._snapshot.state.uid)
            await self._catch_up()

    async def for_writer(self, writer: Writer | None) -> "CachedConversation":
        """Call it before any work for a user. Erasing them then deletes the row, so that work can store nothing.

        Somebody who is new to a conversation that may be others' gets a volatile copy. Were they entered and their
        request failed, erasing them would delete a conversation with no word of theirs.
        """
        if writer is None or self.is_volatile:
            return self
        state, user = self._snapshot.state, writer.user.id
        is_known = user == state.user or user in self._unerased_since
        may_be_others = state.messages or state.is_managed or self.key.scope == GROUP
        if not is_known and may_be_others and not (state.uid and await self._store.has_written(state.uid, user)):
            copy = self._copy()
            copy._host, copy.is_volatile = self, True
            return copy
        return await self.entered(writer, shares=False)

    async def entered(self, writer: Writer | None, *, shares: bool) -> "CachedConversation":
        """The conversation with this user among its writers. Unless they `share` it, it must be theirs or nobody's.

        If they have been erased since their request arrived, it gets a copy that counts as deleted.
        """
        if self._host:
            host = await self._host.entered(writer, shares=shares)
            host.unstored.summaries += self.unstored.summaries
            return host
        # A request that is older than all before it may have waited while this conversation was erased and begun again.
        if writer is None or self._unerased_since.get(writer.user.id, math.inf) <= writer.arrived:
            return self
        async with self._lock:
            if self.deleted or not await self._let_in(writer, shares=shares):
                return self._copy()
            self._unerased_since[writer.user.id] = writer.arrived
        return self

    async def commit(self, make_update: Callable[[Conversation], Update | None]) -> bool:
        """Write what `make_update` makes of the latest snapshot, and say whether there was anything to write.

        `make_update` is called again if another replica came first.
        """
        async with self._lock:
            for _ in range(_MOST_CONFLICTS):
                update = None if self.deleted else make_update(self._snapshot)
                if update is None:
                    return False
                packed = await pack(update.commit, self._snapshot, self._store, self._cache.stubber)
                uid = await self._store.commit(self.key, packed.for_store)
                if uid is not None:
                    await self._take_in(uid, packed.for_snapshot, update.new_branch)
                    return True
                await self._catch_up()
        raise StoreError("other replicas keep writing to this conversation")

    async def commit_all(
        self, make_updates: Sequence[Callable[[Conversation], Update | None]], users: Sequence[User]
    ) -> bool:
        """Write several updates and their users in one transaction. False if another replica came first."""
        async with self._lock:
            draft, commits = self._copy(), []
            for make_update in make_updates:
                update = make_update(draft.snapshot)
                if update:
                    packed = await pack(update.commit, draft.snapshot, self._store, self._cache.stubber)
                    commits.append(packed.for_store)
                    await draft._take_in(draft.snapshot.state.uid, packed.for_snapshot, update.new_branch)
            return not commits or await self._store.commit_all(self.key, commits, users)

    async def add_summary(self, summary: Summary | None, spend: Spend, route: str) -> None:
        """Store a summary, and charge its cost to a route. The snapshot gets it at the next refresh."""
        if self.is_volatile:
            if self._host:
                self.unstored.summaries.append(UnstoredSummary(summary, Spend(), route))
            await self.charge(route, usage.of_spend(spend))
            return
        is_stored = False
        try:
            await self._add(lambda uid: self._store.add_summary(uid, summary, spend, route))
            is_stored = self._snapshot.state.uid is not None
        finally:
            if not is_stored:
                self.unstored.summaries.append(UnstoredSummary(summary, spend, route))

    async def charge(self, route: str, totals: usage.Totals) -> None:
        """Add what a volatile conversation has cost to its tenant's totals. Raises StoreError."""
        if any(totals):
            await self._store.add_usage(self.key.tenant, route, totals)

    def keep_unstored(self, request: RequestRecord, anchors: Sequence[bytes], user: str | None) -> None:
        """Remember a turn that was not stored, so that the next one can find it and start from its checkpoint."""
        unstored = self.unstored
        unstored.requests = (*unstored.requests, request)[-RECENT_REQUESTS:]
        unstored.user = user
        keys = [(self.key.tenant, anchor) for anchor in anchors[:_MOST_UNSTORED_ANCHORS]]
        holders = [self._cache.unstored_holders.setdefault(key, WeakSet()) for key in keys]
        for conversations in holders:
            conversations.add(self)
        unstored.anchors = (*holders, *unstored.anchors)[:_MOST_UNSTORED_ANCHORS]
        self.account_for(Unstored, unstored.memory_bytes)

    async def store_unstored(self, path: Path) -> None:
        """Call it once this path has been committed. Summaries of any other are charged for, and not kept."""
        unstored = self.unstored
        if not (unstored.requests or unstored.summaries) or self.deleted or self._snapshot.state.uid is None:
            return
        unstored.requests, unstored.anchors = (), ()
        self.account_for(Unstored, unstored.memory_bytes)
        while unstored.summaries:
            summary, spend, route = unstored.summaries.pop(0)
            is_on_path = summary and starts_with(path, summary.end, summary.last_message)
            await self.add_summary(summary if is_on_path else None, spend, route)

    async def add_notes(self, spans: Sequence[NotedSpan], spend: Spend, route: str) -> None:
        """The same for notes, if there are any, and the cost of search keys."""
        if self.is_volatile:
            await self._apply(Changes(self._snapshot.state, noted_spans=spans), None)
            await self.charge(route, usage.of_spend(spend))
            return
        if self._snapshot.state.uid is None:
            await self.reserve()
        await self._add(lambda uid: self._store.add_notes(uid, spans, spend, route))

    async def _add(self, write: Callable[[int], Awaitable[bool]]) -> None:
        uid = self._snapshot.state.uid
        if uid is None or self.deleted:
            return
        exists = await write(uid)
        if not exists and not self.deleted:
            self._cache.forget(self.key)

    def report_damage(self, problem: str) -> None:
        if self._cache.observer:
            conversation = f"The conversation {self.key.name!r} of the tenant {self.key.tenant!r}"
            self._cache.observer.degraded(DegradedMode.DAMAGE, "", f"{conversation} is damaged. {problem}")

    def account_for(self, owner: object, memory_bytes: int) -> None:
        """Count memory that is held elsewhere on this conversation's behalf."""
        if self._attached_bytes.get(owner) != memory_bytes:
            self._attached_bytes[owner] = memory_bytes
            self._cache.keep(self)

    def _copy(self) -> "CachedConversation":
        """The cache does not hold it, so it stores nothing."""
        copy = CachedConversation(self.key, self._store, self._cache)
        copy._snapshot = self._snapshot
        return copy

    async def _let_in(self, writer: Writer, *, shares: bool) -> bool:
        if writer.user.id == self._snapshot.state.user:
            return not await self._store.is_erased(self.key.tenant, writer)
        uid = await self._store.add_writer(self.key, writer, time.time(), shares=shares)
        if uid is None:
            return False
        await self._catch_up()
        state = self._snapshot.state
        # Another `uid` means that it has been deleted between those two calls.
        return state.uid == uid and (shares or state.is_shared or state.user == writer.user.id)

    async def _catch_up(self) -> None:
        known = self._snapshot.state
        changes = None if self.deleted or self.is_volatile else await self._store.changes(self.key, self._snapshot)
        if changes and changes.messages and changes.state.uid is not None:
            messages = await media.loaded(
                self._store,
                changes.state.uid,
                changes.messages,
                first_seq=known.messages,
                stubber=self._cache.stubber,
                protocol=changes.state.protocol,
            )
            changes = Changes(ConversationState()) if messages is None else replace(changes, messages=messages)
        if changes is None or self.deleted:
            return
        if changes.state.uid is not None:
            await self._apply(changes, None)
            if changes.losses:
                self.report_damage("Some of its rows are missing or cannot be read, and its export says which.")
        elif known.uid is not None:
            self._cache.forget(self.key)

    async def _take_in(self, uid: int | None, commit: Commit, new_branch: Path | None) -> None:
        changes = Changes(
            commit.after._replace(uid=uid),
            messages=commit.messages,
            requests=[commit.request] if commit.request else [],
            system_prompt=commit.system_prompt if new_branch else None,
        )
        await self._apply(changes, new_branch)

    async def _apply(self, changes: Changes, new_branch: Path | None) -> None:
        is_first = self._snapshot.state.uid is None
        updated = partial(self._snapshot.updated, changes, new_branch)
        # One small row may stand for any number of messages, each of which is read and hashed.
        self._snapshot = await run_heavy(updated) if has_runs(changes.messages) else updated()
        if is_first:
            self._cache.note_loaded(self)
        self._cache.keep(self)
