"""What the searches of a conversation need in order to search a user's memory instead."""

import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from itertools import islice

from context_proxy.concurrency.background import Background
from context_proxy.errors import StoreError
from context_proxy.memory.cache import Memories, UserMemory
from context_proxy.memory.references import JoinedPath
from context_proxy.planning.checkpoint import Checkpoint
from context_proxy.recall.dates import Dating, day_of
from context_proxy.recall.day_search import asks_by_day, days_asked_for, rank_by_day
from context_proxy.recall.embeddings import SemanticSearch
from context_proxy.recall.key_search import NoteIndex
from context_proxy.recall.memory.indexes import VectorsOfUser
from context_proxy.recall.memory.past import PastConversation
from context_proxy.recall.notes import Notebook
from context_proxy.recall.query import RecallQuery, Scope
from context_proxy.recall.rank import Ranking
from context_proxy.recall.source import Source
from context_proxy.recall.word_search import MessageWords
from context_proxy.telemetry.observer import DegradedMode, Observer

# Conversations that lack notes or vectors, as imported ones do, get them so many at each question. docs/memory.md
# states these two.
_CAUGHT_UP_AT_ONCE = 8
_MOST_EMBEDDED_MESSAGES = 10_000


class Upkeep:
    """Keeps the indexes of users' memories up to date, and has their conversations noted and embedded."""

    def __init__(self, memories: Memories, background: Background, observer: Observer) -> None:
        self._memories = memories
        self._background = background
        self._observer = observer

    @asynccontextmanager
    async def words(self, memory: UserMemory, scope: Scope) -> AsyncIterator[MessageWords]:
        words = memory.indexes.words

        async def update() -> None:
            async with words.index.lock:
                await words.update(memory.pasts, scope.reader)
            self._memories.measure(memory)

        if words.made_from is not memory.pasts:
            await self._background.finish(update())
        async with words.index.lock:
            yield words.index

    @asynccontextmanager
    async def notes(self, memory: UserMemory) -> AsyncIterator[NoteIndex]:
        notes = memory.indexes.notes

        async def update() -> None:
            async with notes.index.lock:
                await notes.update(memory.pasts)
            self._memories.measure(memory)

        if notes.made_from is not memory.pasts:
            await self._background.finish(update())
        async with notes.index.lock:
            yield notes.index

    async def vectors(self, memory: UserMemory, semantic: SemanticSearch, model: str) -> VectorsOfUser:
        """Vectors are stored some time after their turn, so the latest conversations that lacked any are read again."""
        vectors = memory.indexes.vectors[model]

        async def update() -> None:
            again = set(islice(reversed(vectors.incomplete), _CAUGHT_UP_AT_ONCE))
            for past in reversed(_latest(memory, _MOST_EMBEDDED_MESSAGES)):
                if vectors.asked_for.get(past.uid) is not past or past.uid in again:
                    await semantic.load(vectors.index, past.uid, past.messages, past.reader, model)
                    vectors.asked_for[past.uid] = past
                    vectors.incomplete.pop(past.uid, None)
                    if not vectors.index.passages.has(past.messages[-1]):
                        vectors.incomplete[past.uid] = None
            self._memories.measure(memory)

        await self._background.finish(update())
        return vectors

    def catch_up(
        self, memory: UserMemory, pasts: Sequence[PastConversation], asking: Scope, work: Callable[[Scope], None]
    ) -> None:
        """Start work on the whole of each conversation, under the settings and the key of the one that is asking."""

        async def start() -> None:
            for past in pasts:
                try:
                    cached = await self._memories.conversation(memory, past)
                except StoreError as error:
                    self._observer.degraded(DegradedMode.STORE, "", f"{error.message} Search keys are written later.")
                    return
                if cached and cached.snapshot.state.protocol == past.reader.protocol:
                    branch = cached.snapshot.branch
                    whole = Checkpoint(length=len(branch), cut=len(branch))
                    work(Scope(cached, branch, past.reader, whole, asking.settings, asking.caller, asking.route))

        if pasts:
            self._background.start(start())


class MemoryNotes:
    def __init__(self, upkeep: Upkeep, memory: UserMemory, path: JoinedPath, notebook: Notebook) -> None:
        self._upkeep = upkeep
        self._memory = memory
        self._path = path
        self._notebook = notebook

    def open(self, scope: Scope) -> AbstractAsyncContextManager[NoteIndex]:
        return self._upkeep.notes(self._memory)

    def write_ahead(self, scope: Scope) -> None:
        if scope.settings.notes_route is None:
            return
        sent = self._memory.sent_for_notes
        lacking = [
            past
            for past in self._path.pasts.values()
            if past.lacks_notes and sent.get(past.uid) != past.messages[-1].id
        ]
        latest = sorted(lacking, key=lambda past: past.times[-1])[-_CAUGHT_UP_AT_ONCE:]
        sent.update((past.uid, past.messages[-1].id) for past in latest)
        self._upkeep.catch_up(self._memory, latest, scope, self._notebook.write_ahead)


class MemoryMeaning(Source):
    def __init__(self, upkeep: Upkeep, memory: UserMemory, semantic: SemanticSearch) -> None:
        self._upkeep = upkeep
        self._memory = memory
        self._semantic = semantic

    def applies(self, query: RecallQuery) -> bool:
        return self._semantic.applies(query)

    async def search(self, query: RecallQuery) -> list[Ranking]:
        route, memory = self._semantic.route_of(query), self._memory
        if route is None:
            return []
        vectors = await self._upkeep.vectors(memory, self._semantic, route.target.model)
        latest = islice(reversed(vectors.incomplete), _CAUGHT_UP_AT_ONCE)
        self._upkeep.catch_up(memory, [vectors.asked_for[uid] for uid in latest], query, self._semantic.index_ahead)
        return await self._semantic.rank(query, vectors.index, route)


class MemoryDays(Source):
    def __init__(self, path: JoinedPath) -> None:
        self._path = path

    def applies(self, query: RecallQuery) -> bool:
        return asks_by_day(query)

    async def search(self, query: RecallQuery) -> list[Ranking]:
        dating = dating_of(self._path)
        days = days_asked_for(query, dating)
        candidates = [
            message
            for past in self._path.pasts.values()
            if any(day_of(past.times[0]) <= dating.today - days_ago <= day_of(past.times[-1]) for days_ago in days)
            for message in past.messages
        ]
        return await rank_by_day(query, dating, candidates)


def dating_of(path: JoinedPath) -> Dating:
    return Dating(day_of(time.time()), lambda message: path.time_of(message.index))


def _latest(memory: UserMemory, messages: int) -> list[PastConversation]:
    """Latest first, up to the one that reaches so many messages."""
    latest = []
    for past in sorted(memory.pasts.values(), key=lambda past: past.times[-1], reverse=True):
        if messages <= 0:
            break
        latest.append(past)
        messages -= len(past.messages)
    return latest
