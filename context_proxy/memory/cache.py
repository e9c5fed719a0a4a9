"""Keeps each active user's conversations in memory, and in step with the store.

Every prompt starts with one query for a checksum of the user's other conversations, so any replica can serve any turn.
If that has changed, the few newest are listed, which nearly always explains it. Otherwise all are. Only those that have
changed are read.
"""

import asyncio
import math
import re
import threading
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from cachetools import LRUCache
from cachetools import cached as memoised

from context_proxy.concurrency.tasks import Background, run_sized
from context_proxy.history.client_wordings import is_billing_line
from context_proxy.history.conversation import Note, NotedSpan, SystemPrompt, address
from context_proxy.history.dates import Times
from context_proxy.history.message import MessageReader, Path, digest
from context_proxy.memory.references import addressed
from context_proxy.providers import catalog
from context_proxy.recall.day_search import Arrivals
from context_proxy.recall.note_batches import Digests, find_coverage
from context_proxy.recall.search import PastConversation, Pasts
from context_proxy.settings.schema import RouteTable
from context_proxy.statements import cues
from context_proxy.store import recall
from context_proxy.store.cache import CachedConversation, ConversationCache, Recent
from context_proxy.store.conversations import Position, count_deletions, existing_uids
from context_proxy.store.driver import Store
from context_proxy.store.recall import Checksum, Listed, Listing
from context_proxy.telemetry.logs import Observer
from context_proxy.text import jsonio
from context_proxy.text.credentials import masked

_EVER = Position(-math.inf, 0)
_FEW = 8  # conversations that are likely to have changed since a user's last turn
_READS_AT_ONCE = 2  # of cold users' conversations, in the whole process
_GROWTH = 1.25  # of its bounds, that a memory may reach before its oldest conversations are let go

_ROLE_CHARACTERS = 4000  # of a system prompt, in which a role play would be set up
_CHANGING = re.compile(
    r"\W|\b(?:[^\W\d]*\d\w*|[ap]m|morning|afternoon|evening|(?:mon|tues?|wed(?:nes)?|thu(?:rs)?|fri|sat(?:ur)?|sun)(?:day)?"
    r"|(?:jan|feb)(?:r?uary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|(?:sep|oct|nov|dec)(?:t|[teo]+m?ber)?)\b"
)

# Memory, besides the text.
_USER_BYTES = 5000
_CONVERSATION_BYTES = 800
_MESSAGE_BYTES = 350
_NOTE_BYTES = 350


class _Size(NamedTuple):
    conversations: int = 0
    messages: int = 0
    text_bytes: int = 0
    notes: int = 0

    def plus(self, past: PastConversation, times: int = 1) -> "_Size":
        return _Size(
            self.conversations + times,
            self.messages + times * len(past.messages),
            self.text_bytes + times * past.text_bytes,
            self.notes + times * len(past.notes),
        )

    def share_of(self, bound: "_Size") -> float:
        return max(
            self.conversations / bound.conversations, self.messages / bound.messages, self.text_bytes / bound.text_bytes
        )


BOUND = _Size(conversations=2000, messages=100_000, text_bytes=32 * 2**20)  # docs/memory.md states it


class Owner(NamedTuple):
    tenant: str
    user: str


class UserMemory:
    def __init__(self, owner: Owner) -> None:
        self.owner = owner
        self.lock = asyncio.Lock()  # held while it catches up
        self.pasts: Pasts = {}  # replaced at each change, so that a turn can keep the one that it got
        self.states: dict[type, Any] = {}  # what the sources of recall keep of it, such as their indexes
        self.listed: dict[int, Listed] = {}
        self.broken: dict[int, Listed] = {}  # left out, and not read again until they change
        self.size = _Size()
        self.since = _EVER
        self.most_share = _GROWTH  # of the bound; more if one conversation took it far past that
        self.checked: tuple[int, Checksum] | None = None  # with the conversation that was left out
        self.sent_for_notes: dict[int, bytes] = {}  # by conversation: its last message at that time
        self.found_at: int | None = None  # the store's count of deletions, when all of `pasts` were last found there

    @property
    def memory_bytes(self) -> int:
        size = self.size
        parts = _CONVERSATION_BYTES * size.conversations + _MESSAGE_BYTES * size.messages + _NOTE_BYTES * size.notes
        return _USER_BYTES + size.text_bytes + parts + sum(state.memory_bytes for state in self.states.values())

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
        self.states = {}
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
        observer: Observer,
        routes: RouteTable,
        recent: Recent[Owner, UserMemory],
    ) -> None:
        self._store = store
        self._cache = cache
        self._arrivals = arrivals
        self.background = background
        self.observer = observer
        self._routes = routes
        self._readers = {name: MessageReader(name, read, catalog.count) for name, read in cache.readers.items()}
        self._cold_reads = asyncio.Semaphore(_READS_AT_ONCE)
        self._recent = recent

    async def open(self, owner: Owner, but: int) -> UserMemory:
        """Up to date, except for the conversation whose `uid` is `but`. Raises StoreError."""
        memory = self._recent.get(owner) or UserMemory(owner)
        self._recent.keep(owner, memory)
        async with memory.lock:
            routes, checksum = await recall.checksum(self._store, Listing(*owner, memory.since, but), self._is_fed_by)
        if memory.checked != (but, checksum):
            # It goes on if the client leaves, or a retry after a timeout would never find it done.
            await self.background.finish(self._catch_up(memory, but, routes, checksum))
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
        kept, read, size = {selected.but}, [], _Size()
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
            _read_past,
            listed.uid,
            listed.key.name,
            self._readers[snapshot.state.protocol],
            snapshot.branch,
            space=snapshot.state.space,
            system=snapshot.system_prompt,
            noted_spans=snapshot.noted_spans,
            times=await self._arrivals.stored_times(cached),
            updated=listed.updated,
            before=memory.pasts.get(listed.uid),
        )
        notes = (note.text for span in snapshot.noted_spans for note in span.notes)
        return await run_sized(read, parses=[*snapshot.branch, snapshot.system_prompt.payload], analyses=notes)

    async def conversation(self, memory: UserMemory, past: PastConversation) -> CachedConversation | None:
        """The whole of it, for work that stores something there. None if it is gone. Raises StoreError."""
        listed = memory.listed.get(past.uid)
        cached = await self._cache.open(listed.key) if listed else None
        return cached if cached and cached.snapshot.state.uid == past.uid else None


def _read_past(
    uid: int,
    name: str,
    reader: MessageReader,
    branch: Path,
    *,
    space: str,
    system: SystemPrompt,
    noted_spans: Sequence[NotedSpan],
    times: Times,
    updated: float,
    before: PastConversation | None,
) -> PastConversation:
    """What has not changed since `before` is taken from there."""
    kept = before.messages[: before.shared_with(branch)] if before else ()
    messages = kept + addressed(uid, branch[len(kept) :])
    known_times = before.times[: len(kept)] if before else ()
    holding = find_coverage(noted_spans, branch, Digests(), reader).holding
    notes = dict.fromkeys(note for span in holding for note in span.notes)
    persona, is_role_play = persona_of(system, reader)
    return PastConversation(
        uid=uid,
        name=name,
        reader=reader,
        messages=messages,
        times=(*known_times, *_saved(branch[len(kept) :], times, updated)),
        notes=tuple(Note(masked(note.text), tuple(address(uid, index) for index in note.messages)) for note in notes),
        lacks_notes=all(span.end < len(branch) or span.failed_on for span in holding),
        text_bytes=sum(len(message.payload) for message in messages),
        space=space,
        persona=persona,
        is_role_play=is_role_play,
    )


@memoised(LRUCache(256), key=lambda system, reader: (system.id, reader.protocol), lock=threading.Lock())
def persona_of(system: SystemPrompt, reader: MessageReader) -> tuple[bytes, bool]:
    """A hash of a system prompt without its dates, times and IDs; and whether it sets up a role play."""
    contents = map(reader.read, system.messages())
    texts = (part.text for content in contents for part in content.parts if not is_billing_line(part.text))
    text = "\n".join(texts).lower()
    words = _CHANGING.sub(" ", text).split()
    return digest(jsonio.encode_text(" ".join(words))) if words else b"", bool(
        cues.ROLE_PLAY.search(text[:_ROLE_CHARACTERS])
    )


def _saved(messages: Path, times: Times, updated: float) -> list[float]:
    """A message that came in bulk has no time of its own. It was saved with the next one that has."""
    saved = []
    for message in reversed(messages):
        updated = times.get(message.id) or updated
        saved.append(updated)
    return saved[::-1]
