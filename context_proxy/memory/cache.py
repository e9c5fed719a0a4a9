"""Keeps each active user's conversations in memory, and in step with the store.

Every prompt starts with one query for a checksum of the user's other conversations, so any replica can serve any turn.
If that has changed, the few newest are listed, which nearly always explains it. Otherwise all are. Only those that have
changed are read.
"""

import asyncio
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

from context_proxy.concurrency.tasks import Background, run_sized
from context_proxy.history.conversation import Note
from context_proxy.history.message import CountTokens, Message, MessageReader
from context_proxy.memory.references import JoinedPath, PastConversation, Pasts, common_length, read_past
from context_proxy.recall.day_search import Arrivals
from context_proxy.recall.embeddings import PassageVectors
from context_proxy.recall.key_search import NoteIndex
from context_proxy.recall.word_search import MessageWords
from context_proxy.settings.schema import RouteTable
from context_proxy.store import recall
from context_proxy.store.cache import CachedConversation, ConversationCache, Recent
from context_proxy.store.conversations import Position, count_deletions, existing_uids
from context_proxy.store.driver import Store
from context_proxy.store.recall import Checksum, Listed, Listing

# The search indexes of one user's memory. Each is built when it is first needed, and then only added to.
#
# A hit counts only if its message is still at its address, so the rows of an edited branch can stay. Those of a deleted
# conversation may not: then all the indexes are thrown away.

# Whether a word is rare decides whether anything is recalled at all, and a new user's few messages cannot tell.
_ASSUMED_ROWS = 100
_MESSAGES_AT_ONCE = 2000  # in one thread
_ID_BYTES = 100  # memory


class WordsOfUser:
    def __init__(self) -> None:
        self.index = MessageWords(_ASSUMED_ROWS)
        self.made_from: Pasts = {}
        # Conversations that open in the same way have the same messages, which are indexed once.
        self._indexed: set[bytes] = set()
        self._repeated: set[bytes] = set()

    @property
    def memory_bytes(self) -> int:
        return self.index.memory_bytes + _ID_BYTES * len(self._indexed)

    async def update(self, pasts: Pasts, reader: MessageReader) -> None:
        """Hold the index's lock, and let it run to its end."""
        changed = _changed(pasts, self.made_from)
        edited_away = {message.id for past in changed for message in self._edited_away(past)}
        self._indexed -= edited_away
        if edited_away & self._repeated or self.index.passages.message_count > 2 * len(self._indexed) + _ASSUMED_ROWS:
            self.index.clear()
            self.made_from, self._indexed, self._repeated = {}, set(), set()
            changed = _changed(pasts, {})
        path = JoinedPath((), reader, pasts)
        new = (message for past in changed for message in self._new_in(past))
        while batch := list(islice(new, _MESSAGES_AT_ONCE)):
            await self.index.add(batch, path, path.reader)
        self.made_from = pasts

    def _edited_away(self, past: PastConversation) -> Iterable[Message]:
        before = self.made_from.get(past.uid)
        return before.messages[common_length(before.messages, past.messages) :] if before else ()

    def _new_in(self, past: PastConversation) -> Iterator[Message]:
        before = self.made_from.get(past.uid)
        for message in past.messages[common_length(before.messages, past.messages) if before else 0 :]:
            if message.id in self._indexed:
                self._repeated.add(message.id)
            else:
                self._indexed.add(message.id)
                yield message


class NotesOfUser:
    def __init__(self) -> None:
        self.index = NoteIndex(_ASSUMED_ROWS)
        self.made_from: Pasts = {}

    async def update(self, pasts: Pasts) -> None:
        """Hold the index's lock, and let it run to its end."""
        changed = _changed(pasts, self.made_from)
        before = {note for past in changed if past.uid in self.made_from for note in self.made_from[past.uid].notes}
        notes: list[Note] = [note for past in changed for note in past.notes]
        if before.difference(notes):  # an edit has ended some
            self.index.clear()
            before, notes = set(), [note for past in _changed(pasts, {}) for note in past.notes]
        new = [note for note in notes if note not in before]
        if new:
            await self.index.add(new)
        self.made_from = pasts


class VectorsOfUser:
    """By one model."""

    def __init__(self) -> None:
        self.index = PassageVectors()
        self.asked_for: dict[int, PastConversation] = {}  # those whose stored vectors have been read
        self.incomplete: dict[int, None] = {}  # those of them that lacked some, the latest last


class Indexes:
    def __init__(self) -> None:
        self.words = WordsOfUser()
        self.notes = NotesOfUser()
        self.vectors: defaultdict[str, VectorsOfUser] = defaultdict(VectorsOfUser)

    @property
    def memory_bytes(self) -> int:
        vectors = sum(of_model.index.memory_bytes for of_model in self.vectors.values())
        return self.words.memory_bytes + self.notes.index.memory_bytes + vectors


def _changed(pasts: Pasts, before: Pasts) -> list[PastConversation]:
    """Oldest first: of a word that is in too many rows, a search reads the last."""
    changed = [past for uid, past in pasts.items() if before.get(uid) is not past]
    return sorted(changed, key=lambda past: (past.times[-1], past.uid))


_EVER = Position(-math.inf, 0)
_FEW = 8  # conversations that are likely to have changed since a user's last turn
_READS_AT_ONCE = 2  # of cold users' conversations, in the whole process
_GROWTH = 1.25  # of its bounds, that a memory may reach before its oldest conversations are let go

# Memory, besides the text.
_USER_BYTES = 5000
_CONVERSATION_BYTES = 800
_MESSAGE_BYTES = 350
_NOTE_BYTES = 350


class Size(NamedTuple):
    conversations: int = 0
    messages: int = 0
    text_bytes: int = 0
    notes: int = 0

    def plus(self, past: PastConversation, times: int = 1) -> "Size":
        return Size(
            self.conversations + times,
            self.messages + times * len(past.messages),
            self.text_bytes + times * past.text_bytes,
            self.notes + times * len(past.notes),
        )

    def share_of(self, bound: "Size") -> float:
        return max(
            self.conversations / bound.conversations, self.messages / bound.messages, self.text_bytes / bound.text_bytes
        )


BOUND = Size(conversations=2000, messages=100_000, text_bytes=32 * 2**20)  # docs/memory.md states it


class Owner(NamedTuple):
    tenant: str
    user: str


class UserMemory:
    def __init__(self, owner: Owner) -> None:
        self.owner = owner
        self.lock = asyncio.Lock()  # held while it catches up
        self.pasts: Pasts = {}  # replaced at each change, so that a turn can keep the one that it got
        self.indexes = Indexes()
        self.listed: dict[int, Listed] = {}
        self.broken: dict[int, Listed] = {}  # left out, and not read again until they change
        self.size = Size()
        self.since = _EVER
        self.most_share = _GROWTH  # of the bound; more if one conversation took it far past that
        self.checked: tuple[int, Checksum] | None = None  # with the conversation that was left out
        self.sent_for_notes: dict[int, bytes] = {}  # by conversation: its last message at that time
        self.found_at: int | None = None  # the store's count of deletions, when all of `pasts` were last found there

    @property
    def memory_bytes(self) -> int:
        size = self.size
        parts = _CONVERSATION_BYTES * size.conversations + _MESSAGE_BYTES * size.messages + _NOTE_BYTES * size.notes
        return _USER_BYTES + size.text_bytes + parts + self.indexes.memory_bytes

    def put(self, read: Sequence[tuple[Listed, PastConversation]]) -> None:
        pasts = dict(self.pasts)
        for listed, past in read:
            if past.uid in pasts:
                self.size = self.size.plus(pasts[past.uid], times=-1)
            else:
                self.found_at = None  # it may have been deleted as it was read
            self.size = self.size.plus(past)
            self.listed[past.uid], pasts[past.uid] = listed, past
        self.pasts = pasts

    def remove(self, uids: Iterable[int]) -> None:
        """The indexes go too, since they hold words of these conversations."""
        gone = self.pasts.keys() & uids
        if not gone:
            return
        for uid in gone:
            self.size = self.size.plus(self.pasts[uid], times=-1)
            del self.listed[uid]
            self.sent_for_notes.pop(uid, None)
        self.pasts = {uid: past for uid, past in self.pasts.items() if uid not in gone}
        self.indexes = Indexes()
        self.checked = None

    def checksum(self, but: int, changed: Sequence[Listed] = ()) -> Checksum:
        listed = self.broken | self.listed | {one.uid: one for one in changed}
        listed.pop(but, None)
        return Checksum.of(listed.values())


class Memories:
    def __init__(
        self,
        store: Store,
        cache: ConversationCache,
        arrivals: Arrivals,
        background: Background,
        *,
        routes: RouteTable,
        count: CountTokens,
        most_bytes: int,
        on_oversize: Callable[[int], None],
    ) -> None:
        self._store = store
        self._cache = cache
        self._arrivals = arrivals
        self._background = background
        self._routes = routes
        self._readers = {name: MessageReader(name, read, count) for name, read in cache.readers.items()}
        self._cold_reads = asyncio.Semaphore(_READS_AT_ONCE)
        self._recent: Recent[Owner, UserMemory] = Recent(most_bytes, on_oversize)

    async def open(self, owner: Owner, but: int) -> UserMemory:
        """Up to date, except for the conversation whose `uid` is `but`. Raises StoreError."""
        memory = self._recent.get(owner) or UserMemory(owner)
        self._recent.keep(owner, memory)
        async with memory.lock:
            routes, checksum = await recall.checksum(self._store, Listing(*owner, memory.since, but), self._is_fed_by)
        if memory.checked != (but, checksum):
            # It goes on if the client leaves, or a retry after a timeout would never find it done.
            await self._background.finish(self._catch_up(memory, but, routes, checksum))
        return memory

    def measure(self, memory: UserMemory) -> None:
        """Call it when the memory has grown."""
        if self._recent.get(memory.owner) is memory:
            self._recent.keep(memory.owner, memory)

    async def drop_deleted(self) -> None:
        """Let go of deleted conversations, whose users may never come back. Raises StoreError."""
        self._recent.drop_idle()
        if not self._recent.values():
            return
        deletions = await count_deletions(self._store)
        suspects = {memory: memory.pasts for memory in self._recent.values() if memory.found_at != deletions}
        uids = [uid for pasts in suspects.values() for uid in pasts]
        existing = await existing_uids(self._store, uids) if uids else set()
        for memory, pasts in suspects.items():
            if memory.pasts is pasts:
                memory.found_at = deletions
            memory.remove(pasts.keys() - existing)
            if pasts and not memory.pasts:
                self._recent.drop(memory.owner)

    def _is_fed_by(self, route: str) -> bool:
        """An import has no route."""
        return not route or self._routes.has_memory(route)

    async def _catch_up(self, memory: UserMemory, but: int, routes: Sequence[str], checksum: Checksum) -> None:
        async with memory.lock:
            selected = Listing(*memory.owner, memory.since, but)
            newest = await recall.newest(self._store, selected, routes, _FEW)
            if memory.checksum(but, newest) == checksum:
                await self._read_changes(memory, newest)
            else:
                await self._read_all(memory, selected, routes)
            if memory.size.share_of(BOUND) > memory.most_share:
                await self._read_all(memory, selected, routes)
            memory.checked = but, memory.checksum(but)
        self.measure(memory)

    async def _read_changes(self, memory: UserMemory, newest: Sequence[Listed]) -> None:
        """They are in use, so they are read through the cache, which fetches only their new rows."""
        read = []
        for listed in newest:
            if memory.listed.get(listed.uid) != listed:
                past = await self._read(memory, listed, self._cache)
                if past:
                    read.append((listed, past))
                else:
                    memory.remove([listed.uid])
        if read:
            memory.put(read)

    async def _read_all(self, memory: UserMemory, selected: Listing, routes: Sequence[str]) -> None:
        """The newest first, up to the bound."""
        # A cache of its own, so that a thousand old conversations do not push others' out of the real one.
        scratch = ConversationCache(
            self._store,
            most_bytes=1,
            readers=self._cache.readers,
            observer=self._cache.observer,
            add_handles=self._cache.add_handles,
        )
        kept, read, size = {selected.but}, [], Size()
        newest = await recall.newest(self._store, selected, routes, BOUND.conversations)
        memory.broken = {listed.uid: listed for listed in newest if memory.broken.get(listed.uid) == listed}
        for listed in newest:
            past = memory.pasts.get(listed.uid)
            if memory.listed.get(listed.uid) != listed:
                async with self._cold_reads:
                    past = await self._read(memory, listed, scratch)
                # The two refer to each other, so the text would stay until the next collection of cycles.
                scratch.forget(listed.key)
            if past is None:
                continue
            kept.add(listed.uid)
            read.append((listed, past))
            size = size.plus(past)
            if size.share_of(BOUND) >= 1:
                memory.since = Position(listed.updated, listed.uid)
                break
        memory.remove(memory.pasts.keys() - kept)
        memory.put(read)
        memory.most_share = _GROWTH * max(memory.size.share_of(BOUND), 1)

    async def _read(self, memory: UserMemory, listed: Listed, cache: ConversationCache) -> PastConversation | None:
        """None if it has been deleted, emptied or shared since it was listed, or has lost a message."""
        if memory.broken.get(listed.uid) == listed:
            return None
        cached = await cache.open(listed.key)
        snapshot = cached.snapshot
        if snapshot.is_broken:
            memory.broken[listed.uid] = listed
        if snapshot.state.uid != listed.uid or snapshot.state.is_shared or not snapshot.branch:
            return None
        read = partial(
            read_past,
            listed.uid,
            listed.key.name,
            self._readers[snapshot.state.protocol],
            snapshot.branch,
            noted_spans=snapshot.noted_spans,
            times=await self._arrivals.stored_times(cached),
            updated=listed.updated,
            before=memory.pasts.get(listed.uid),
        )
        size = snapshot.memory_bytes  # masking a text takes about a quarter as long as counting it
        return await run_sized(read, messages_walked=2 * len(snapshot.branch), json_bytes=size, text_bytes=size // 4)

    async def conversation(self, memory: UserMemory, past: PastConversation) -> CachedConversation | None:
        """The whole of it, for work that stores something there. None if it is gone. Raises StoreError."""
        listed = memory.listed.get(past.uid)
        cached = await self._cache.open(listed.key) if listed else None
        return cached if cached and cached.snapshot.state.uid == past.uid else None
