"""The conversations in memory: bounded in bytes, and checked against the store at every use."""

import asyncio
import time
from collections.abc import Hashable
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from cachetools import TTLCache

from context_proxy.concurrency.backoff import Backoff
from context_proxy.history.conversation import Conversation, ConversationKey
from context_proxy.planning.checkpoint import Checkpoint
from context_proxy.recall.search import TextIndex, VectorIndex
from context_proxy.service.shelf import Shelf
from context_proxy.store.rows import Store

IDLE_SECONDS = 900
_LIVE_BYTES = 3000


@dataclass(eq=False)
class Live:
    """One conversation and all that is derived from it. After a delete, its ID gets a new one of these."""

    key: ConversationKey
    conversation: Conversation = field(default_factory=Conversation)
    deleted: bool = False
    writing: asyncio.Lock = field(default_factory=asyncio.Lock)  # held to bring the copy up to date, and to commit
    planning: asyncio.Lock = field(default_factory=asyncio.Lock)
    searching: asyncio.Lock = field(default_factory=asyncio.Lock)
    jobs: dict[tuple[bytes, int], tuple[int, asyncio.Task[None]]] = field(default_factory=dict)  # each with its cut
    stalled: bool = False  # a request has already waited in vain for those jobs
    backoff: Backoff = field(default_factory=Backoff)
    layout: tuple[bytes, Checkpoint] | None = None  # the latest request's, with its stored form
    rendered: tuple[Hashable, str, int] = (None, "", 0)  # the latest summary message: its layout, text and tokens
    words: Shelf[TextIndex] | None = None
    vectors: dict[str, Shelf[VectorIndex]] = field(default_factory=dict)  # by embedding model

    def checkpoint(self, stored: bytes) -> Checkpoint:
        return self.layout[1] if self.layout and self.layout[0] == stored else Checkpoint.decode(stored)

    @property
    def size(self) -> int:
        shelves = (self.words.size if self.words else 0) + sum(shelf.size for shelf in self.vectors.values())
        return self.conversation.size + shelves + len(self.rendered[1]) + _LIVE_BYTES * (4 if self.words else 1)


class Conversations:
    def __init__(self, store: Store, most_bytes: int) -> None:
        self._store = store
        self._in_use: WeakValueDictionary[ConversationKey, Live] = WeakValueDictionary()
        # One that is larger than the cache takes all of it, rather than being read again at every turn.
        self._recent: TTLCache[ConversationKey, Live] = TTLCache(
            most_bytes, IDLE_SECONDS, getsizeof=lambda live: min(live.size, most_bytes)
        )

    def cached(self, key: ConversationKey) -> Live:
        """The copy as it is, which may be out of date or empty."""
        if (live := self._in_use.get(key)) is None:
            live = self._in_use[key] = Live(key)
        return live

    async def open(self, key: ConversationKey) -> Live:
        while True:
            live = self.cached(key)
            async with live.writing:
                await self.refresh(live)
            if not live.deleted:
                return live

    async def refresh(self, live: Live) -> None:
        """The caller holds `live.writing`."""
        known = live.conversation.state
        if not live.deleted and (changes := await self._store.changes(live.key, known)):
            if changes.state.uid is not None:
                live.conversation.apply(changes)
                self.keep(live)
            elif known.uid is not None:
                self.forget(live.key)

    async def establish(self, live: Live) -> int | None:
        """Up to date and with a row in the store, for what is written before a first turn. None if it was deleted."""
        async with live.writing:
            if live.conversation.state.uid is None and not live.deleted:
                await self._store.create(live.key, time.time())
            await self.refresh(live)
        return None if live.deleted else live.conversation.state.uid

    def keep(self, live: Live) -> None:
        if not live.deleted:
            self._recent[live.key] = live

    def forget(self, key: ConversationKey) -> None:
        if live := self._in_use.pop(key, None):
            live.deleted = True
        self._recent.pop(key, None)

    def drop_idle(self) -> None:
        self._recent.expire()
