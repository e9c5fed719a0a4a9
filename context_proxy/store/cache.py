"""Which conversations a process keeps in memory, with at most one `CachedConversation` for each.

Other parts of the program keep their own state for a conversation, such as a search index, in a `PerConversation` map.
That state is dropped when the conversation leaves the cache or is deleted, and counts toward the cache's size.
"""

from collections.abc import Callable
from typing import Generic, TypeVar
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

from context_proxy.history.conversation import (
    ConversationKey,
)
from context_proxy.history.tree import Readers
from context_proxy.store import media
from context_proxy.store.cached import CachedConversation
from context_proxy.store.recent import Recent, Sized
from context_proxy.store.sql import SqlStore
from context_proxy.telemetry.observer import Observer


class ConversationCache:
    def __init__(
        self,
        store: SqlStore,
        most_bytes: int,
        readers: Readers,
        observer: Observer | None = None,
        *,
        most_large_bytes: int = 0,
        stubber: media.Stubber = lambda message, _: message,
        on_oversize: Callable[[int], None] = lambda _: None,
    ) -> None:
        self.readers = readers
        self.stubber = stubber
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

    async def open(self, key: ConversationKey) -> CachedConversation:
        """The conversation with an up-to-date snapshot, which is empty if nothing is stored."""
        while True:
            cached = self.peek(key)
            await cached.refresh()
            if not cached.deleted:
                return cached

    def peek(self, key: ConversationKey) -> CachedConversation:
        """The conversation without asking the store, so its snapshot may be out of date or empty."""
        cached = self._in_use.get(key)
        if cached is None:
            cached = self._in_use[key] = CachedConversation(key, self._store, self)
        return cached

    def get(self, key: ConversationKey) -> CachedConversation | None:
        """Only if it is in memory."""
        return self._in_use.get(key)

    def holds(self, cached: CachedConversation) -> bool:
        return self._in_use.get(cached.key) is cached

    def keep(self, cached: CachedConversation) -> None:
        """Note that it has been used, and measure it again."""
        if self.holds(cached):
            self._recent.keep(cached.key, cached)

    def note_loaded(self, cached: CachedConversation) -> None:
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
        deletions = await self._store.deletions()
        suspects = self._loaded if deletions == self._deletions else self._in_use.values()
        uids = {cached: uid for cached in suspects if (uid := cached.snapshot.state.uid) is not None}
        existing = await self._store.existing(list(uids.values())) if uids else set()
        for cached, uid in uids.items():
            self._loaded.discard(cached)
            if uid not in existing and self.holds(cached):
                self.forget(cached.key)
        self._deletions = deletions


State = TypeVar("State", bound=Sized)


class PerConversation(Generic[State]):
    """One owner's private state for each conversation. A state must not refer to its conversation, or neither goes."""

    def __init__(self, make_state: Callable[[], State]) -> None:
        self._make_state = make_state
        self._states: WeakKeyDictionary[CachedConversation, State] = WeakKeyDictionary()

    def __getitem__(self, cached: CachedConversation) -> State:
        state = self._states.get(cached)
        if state is None:
            state = self._states[cached] = self._make_state()
        return state

    def measure(self, cached: CachedConversation) -> None:
        """Call it when the state has grown."""
        cached.account_for(self, self[cached].memory_bytes)
