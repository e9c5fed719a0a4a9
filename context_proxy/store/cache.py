"""Which conversations a process keeps in memory, with at most one `CachedConversation` for each.

Other parts of the program keep their own state for a conversation, such as a search index, in a `PerConversation` map.
That state is dropped when the conversation leaves the cache or is deleted, and counts toward the cache's size.
"""

import math
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise, takewhile
from typing import Any, Generic, NamedTuple, Protocol, TypeVar
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

from context_proxy.concurrency import in_flight
from context_proxy.concurrency.tasks import run_heavy, run_sized
from context_proxy.errors import StoreError
from context_proxy.history.conversation import (
    COMPRESSED,
    GROUP,
    RECENT_REQUESTS,
    Changes,
    Conversation,
    ConversationKey,
    ConversationState,
    NotedSpan,
    RequestRecord,
    Spend,
    Summary,
)
from context_proxy.history.message import Message, Path, starts_with
from context_proxy.history.tree import MessageTree, Readers, has_runs
from context_proxy.immutable import replace
from context_proxy.store import media, turns, usage, users
from context_proxy.store.conversations import count_deletions, existing_uids
from context_proxy.store.driver import Store
from context_proxy.store.turns import Commit
from context_proxy.store.usage import add_usage
from context_proxy.store.users import User, Writer
from context_proxy.telemetry.logs import DegradedMode, Observer

T = TypeVar("T")
K = TypeVar("K")
V = TypeVar("V", bound="Sized")
_MOST_CONFLICTS = 50
_MOST_UNSTORED_ANCHORS = 16
_ENTRY_BYTES = 3000  # the locks, maps and other fixed costs of one cached conversation
_UNSTORED_ENTRY_BYTES = 700  # memory, besides the text
_LARGE_BYTES = 2 * 2**20  # a conversation of about 2,000 messages
_IDLE_SECONDS = 900


class ConversationCache:
    def __init__(
        self,
        store: Store,
        most_bytes: int,
        readers: Readers,
        observer: Observer | None = None,
        *,
        most_large_bytes: int = 0,
        add_handles: media.AddHandles = lambda message, _: message,
        on_oversize: Callable[[int], None] = lambda _: None,
    ) -> None:
        self.readers = readers
        self.add_handles = add_handles
        self.observer = observer
        self._store = store
        # A conversation that a request or a job is using is found here even after it was evicted, so that a process
        # never has two copies of it.
        self._in_use: WeakValueDictionary[ConversationKey, CachedConversation] = WeakValueDictionary()
        self._recent: Recent[ConversationKey, CachedConversation] = Recent(
            most_bytes, on_oversize, most_large_bytes=most_large_bytes
        )
        # By tenant and anchor. It stands in for the store's anchors, for turns that were not stored. The conversations
        # in each set keep it alive.
        self.unstored_holders: WeakValueDictionary[tuple[str, bytes], WeakSet[CachedConversation]]
        self.unstored_holders = WeakValueDictionary()
        self._deletions: int | None = None  # the store's count, when all of these were last known to exist
        self._loaded: WeakSet[CachedConversation] = WeakSet()  # since then; one may have been deleted as it was read

    async def open(self, key: ConversationKey, seen: ConversationState | None = None) -> "CachedConversation":
        """The conversation with an up-to-date snapshot, which is empty if nothing is stored.

        `seen` is its state as the caller has just read it from the store. A snapshot in that state needs no query.
        """
        while True:
            cached = self.peek(key)
            if cached.snapshot.state != seen:
                await cached.refresh()
            if not cached.deleted:
                return cached

    def peek(self, key: ConversationKey) -> "CachedConversation":
        """The conversation without asking the store, so its snapshot may be out of date or empty."""
        cached = self._in_use.get(key)
        if cached is None:
            cached = self._in_use[key] = CachedConversation(key, self._store, self)
        return cached

    def get(self, key: ConversationKey) -> "CachedConversation | None":
        """Only if it is in memory."""
        return self._in_use.get(key)

    def holds(self, cached: "CachedConversation") -> bool:
        return self._in_use.get(cached.key) is cached

    def keep(self, cached: "CachedConversation") -> None:
        """Note that it has been used, and measure it again."""
        if self.holds(cached):
            self._recent.keep(cached.key, cached)

    def note_loaded(self, cached: "CachedConversation") -> None:
        self._loaded.add(cached)

    def forget(self, key: ConversationKey) -> None:
        """Call it after deleting the conversation from the store."""
        self._in_use.pop(key, None)
        self._recent.drop(key)

    def forget_unstored(self, tenant: str | None, *, name: str | None = None, user: str | None = None) -> bool:
        """Forget those of this name and user that have unstored turns, and say whether there were any.

        An empty `user` stands for requests that have none.
        """
        keys = [
            key
            for key, cached in self._in_use.items()
            if cached.unstored.requests and tenant in (None, key.tenant)
            if name in (None, key.name) and user in (None, cached.unstored.user or "")
        ]
        for key in keys:
            self.forget(key)
        return bool(keys)

    def drop_idle(self) -> None:
        self._recent.drop_idle()

    async def drop_deleted(self) -> None:
        """Forget what other processes have deleted. While nothing is deleted or loaded, that reads a single row."""
        if not self._in_use:
            return
        deletions = await count_deletions(self._store)
        suspects = self._loaded if deletions == self._deletions else self._in_use.values()
        uids = {cached: uid for cached in suspects if (uid := cached.snapshot.state.uid) is not None}
        existing = await existing_uids(self._store, list(uids.values())) if uids else set()
        for cached, uid in uids.items():
            self._loaded.discard(cached)
            if uid not in existing and self.holds(cached):
                self.forget(cached.key)
        self._deletions = deletions


class Update(NamedTuple):
    commit: Commit
    new_branch: Path | None  # the turn's own path, if it becomes the newest branch


class CachedConversation:
    """The way to one conversation's rows. It holds the latest snapshot, and replaces it on a refresh or a commit.

    One query shows whether the snapshot is current, so every use starts with that, and any replica can serve any turn.
    After a delete this one stays `deleted`, writes nothing more, and the name gets a new one.

    A *volatile* one writes no text. It serves requests that may not be stored, and a user's first request in a
    conversation that is not yet theirs, until that is answered.
    """

    def __init__(self, key: ConversationKey, store: Store, cache: ConversationCache) -> None:
        self.key = key
        self.is_volatile = key.is_volatile
        self._host: CachedConversation | None = None  # of a copy that a new user works in
        self._store = store
        self._cache = cache
        self._snapshot = Conversation(messages=MessageTree(cache.readers))
        self._lock = in_flight.Lock()  # held while the snapshot is being replaced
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
        async with self._lock:
            await self._catch_up()

    async def filled(self, value: T) -> T:
        """A JSON value that was made from its messages, with the data of their media. Raises StoreError."""
        if not self._snapshot.messages.has_handles:
            return value
        return await media.filled(self._store, self._snapshot, value)

    async def reserve(self) -> None:
        """Refresh, and make sure of a row in the store, for summaries that are written before a first turn is."""
        async with self._lock:
            if not (self._snapshot.state.messages or self.deleted or self.is_volatile):
                await turns.reserve(self._store, self.key, time.time(), self._snapshot.state.uid)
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
        if not is_known and may_be_others and not (state.uid and await users.has_written(self._store, state.uid, user)):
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
                for_snapshot, for_store = await self._packed(update.commit)
                uid = await turns.write_commit(self._store, self.key, for_store)
                if uid is not None:
                    await self._take_in(uid, for_snapshot, update.new_branch)
                    return True
                await self._catch_up()
        raise StoreError("other replicas keep writing to this conversation")

    async def commit_all(
        self, make_updates: Sequence[Callable[[Conversation], Update | None]], writers: Sequence[User]
    ) -> bool:
        """Write several updates and their users in one transaction. False if another replica came first."""
        async with self._lock:
            draft, commits = self._copy(), []
            for make_update in make_updates:
                update = make_update(draft.snapshot)
                if update:
                    for_snapshot, for_store = await draft._packed(update.commit)
                    commits.append(for_store)
                    await draft._take_in(draft.snapshot.state.uid, for_snapshot, update.new_branch)
            return not commits or await turns.write_commits(self._store, self.key, commits, writers)

    async def add_summary(self, summary: Summary | None, spend: Spend, route: str) -> None:
        """Store a summary, and charge its cost to a route. The snapshot gets it at the next refresh."""
        if self.is_volatile:
            if self._host:
                self.unstored.summaries.append(UnstoredSummary(summary, Spend(), route))
            await self.charge(route, usage.of_spend(spend))
            return
        is_stored = False
        try:
            await self._add(lambda uid: turns.add_summary(self._store, uid, summary, spend, route))
            is_stored = self._snapshot.state.uid is not None
        finally:
            if not is_stored:
                self.unstored.summaries.append(UnstoredSummary(summary, spend, route))

    async def charge(self, route: str, totals: usage.Totals, arm: str = COMPRESSED) -> None:
        """Add what a volatile conversation has cost to its tenant's totals. Raises StoreError."""
        if any(totals):
            await add_usage(self._store, self.key.tenant, route, totals, arm)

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
        """Store any notes, and charge the cost of search keys to a route."""
        if self.is_volatile:
            await self._apply(Changes(self._snapshot.state, noted_spans=spans), None)
            await self.charge(route, usage.of_spend(spend))
            return
        if self._snapshot.state.uid is None:
            await self.reserve()
        await self._add(lambda uid: turns.add_notes(self._store, uid, spans, spend, route))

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
            return not await users.is_erased(self._store, self.key.tenant, writer)
        uid = await users.add_writer(self._store, self.key, writer, time.time(), shares=shares)
        if uid is None:
            return False
        await self._catch_up()
        state = self._snapshot.state
        # Another `uid` means that it has been deleted between those two calls.
        return state.uid == uid and (shares or state.is_shared or state.user == writer.user.id)

    async def _catch_up(self) -> None:
        known = self._snapshot.state
        changes = (
            None
            if self.deleted or self.is_volatile
            else await turns.read_changes(self._store, self.key, self._snapshot)
        )
        if changes and changes.messages and changes.state.uid is not None:
            messages = await media.loaded(
                self._store,
                changes.state.uid,
                changes.messages,
                first_seq=known.messages,
                add_handles=self._cache.add_handles,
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

    async def _packed(self, commit: Commit) -> tuple[Commit, Commit]:
        """The commit for the snapshot, which has handles for media, and for the store, which has the data."""
        snapshot, new = self._snapshot, commit.messages
        has_media = any(isinstance(entry, Message) and entry.estimated_tokens for entry in new)
        if not has_media:
            commit = await _with_runs(snapshot, commit)
            return commit, commit
        entries = await media.entries_with_handles(new, self._cache.add_handles, commit.after.protocol)
        commit = await _with_runs(snapshot, replace(commit, messages=entries))
        return commit, replace(commit, messages=await media.as_stored(self._store, snapshot, commit.messages, new))

    async def _take_in(self, uid: int | None, commit: Commit, new_branch: Path | None) -> None:
        changes = Changes(
            commit.after._replace(uid=uid),
            messages=commit.messages,
            requests=[commit.request] if commit.request else [],
            system_prompt=commit.system_prompt if new_branch else None,
            title=commit.title if commit.request else "",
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


async def _with_runs(snapshot: Conversation, commit: Commit) -> Commit:
    """The commit with runs in place of the messages that a new branch repeats.

    The reply keeps rows of its own, since a later request may name any of its items.
    """
    request, before = commit.request, commit.before
    messages = [message for message in commit.messages if isinstance(message, Message)]
    sent = list(takewhile(lambda message: not request or message.index < request.length, messages))
    if len(sent) < 2 or not before.messages or sent[0].parent == before.head:
        return commit
    if any(message.parent != previous.id for previous, message in pairwise(messages)):
        return commit  # they fork, and a message inside a run cannot be a parent
    if snapshot.is_broken:
        return commit  # stored requests and responses name these messages, and could not find them inside a run
    entries = await run_sized(
        partial(snapshot.messages.as_entries, sent, request.protocol if request else commit.after.protocol),
        parses=sent,
        scans=range(before.messages),
    )
    entries += messages[len(sent) :]
    return replace(commit, messages=entries, after=commit.after._replace(messages=before.messages + len(entries)))


class UnstoredSummary(NamedTuple):
    summary: Summary | None  # None for calls that gave none, and are still to be charged
    spend: Spend
    route: str


@dataclass(slots=True)
class Unstored:
    """What a conversation keeps in memory while the store takes no writes, or its requests may not be stored.

    It holds no messages: the client resends those, and the first commit that succeeds stores them all. It holds what
    would otherwise be paid for again at each turn, which is the summaries and the checkpoints. Both are found by
    message IDs, so they serve only a request that itself holds every message that they were made from.
    """

    requests: tuple[RequestRecord, ...] = ()
    anchors: tuple[WeakSet[Any], ...] = ()  # for each anchor of the latest turns, the conversations that have it
    user: str | None = None  # of the latest turn
    summaries: list[UnstoredSummary] = field(default_factory=list)

    @property
    def memory_bytes(self) -> int:
        """A summary's text is counted by the scheduler, which holds it too."""
        texts = sum(len(request.checkpoint) + len(request.exchange) for request in self.requests)
        return texts + _UNSTORED_ENTRY_BYTES * (len(self.requests) + len(self.summaries) + len(self.anchors))


class Sized(Protocol):
    @property
    def memory_bytes(self) -> int: ...


class PerConversation(Generic[V]):
    """One owner's private state for each conversation. A state must not refer to its conversation, or neither goes."""

    def __init__(self, make_state: Callable[[], V]) -> None:
        self._make_state = make_state
        self._states: WeakKeyDictionary[CachedConversation, V] = WeakKeyDictionary()

    def __getitem__(self, cached: CachedConversation) -> V:
        state = self._states.get(cached)
        if state is None:
            state = self._states[cached] = self._make_state()
        return state

    def measure(self, cached: CachedConversation) -> None:
        """Call it when the state has grown."""
        cached.account_for(self, self[cached].memory_bytes)


class Recent(Generic[K, V]):
    """A bounded set of recently used things, in which a single large one cannot push out the rest.

    A value that takes more than half of the bound is held beside it, until the next such value takes its place. Holding
    it inside would evict most others, and not holding it would have it read again at every turn. `on_oversize` is told
    its size whenever one comes to that place.

    With `most_large_bytes`, values over `large_bytes` have a second bound to themselves. They take long to read again,
    and small ones come in such numbers that they would fill any bound. Small ones give up to half of their room to
    large ones, so a few of those do not add to the total.
    """

    def __init__(
        self,
        most_bytes: int,
        on_oversize: Callable[[int], None] = lambda _: None,
        *,
        most_large_bytes: int = 0,
        large_bytes: int = _LARGE_BYTES,
    ) -> None:
        self._most_bytes = most_bytes
        self._most_large_bytes = most_large_bytes
        self._large_bytes = large_bytes
        self._on_oversize = on_oversize
        self._queues: tuple[_Queue[K, V], ...] = _Queue(), _Queue(), _Queue()  # small, large and oversize

    def get(self, key: K) -> V | None:
        for queue in self._queues:
            if entry := queue.entries.get(key):
                return entry[0]
        return None

    def values(self) -> list[V]:
        return [value for queue in self._queues for value, _, _ in queue.entries.values()]

    def keep(self, key: K, value: V) -> None:
        """Note that it has been used, and measure it again."""
        small, large, oversize = self._queues
        size, now = value.memory_bytes, time.monotonic()
        if self._large_bytes < size <= self._most_large_bytes / 2:
            queue = large
        elif size <= self._most_bytes / 2:
            queue = small
        else:
            queue = oversize
            if key not in oversize.entries:
                self._on_oversize(size)
            oversize.trim(0, now)
        self.drop(key)
        queue.entries[key] = value, size, now
        queue.total_bytes += size
        large.trim(self._most_large_bytes, now)
        small.trim(max(self._most_bytes - large.total_bytes, self._most_bytes / 2), now)

    def drop(self, key: K) -> None:
        for queue in self._queues:
            if entry := queue.entries.pop(key, None):
                queue.total_bytes -= entry[1]

    def drop_idle(self) -> None:
        for queue in self._queues:
            queue.trim(math.inf, time.monotonic())


class _Queue(Generic[K, V]):
    def __init__(self) -> None:
        self.entries: OrderedDict[K, tuple[V, int, float]] = OrderedDict()  # with its size and last use; oldest first
        self.total_bytes = 0

    def trim(self, most_bytes: float, now: float) -> None:
        """Drop the oldest until the rest are within this size, and none of them is idle."""
        while self.entries:
            _, size, used = next(iter(self.entries.values()))
            if self.total_bytes <= most_bytes and now - used < _IDLE_SECONDS:
                return
            self.entries.popitem(last=False)
            self.total_bytes -= size
