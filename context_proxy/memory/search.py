"""One turn's view of its user's other conversations, and the search of them."""

import math
import re
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from itertools import islice

from context_proxy.concurrency.tasks import Background
from context_proxy.errors import StoreError
from context_proxy.history.conversation import END, ConversationState, QuotedUpTo, conversation_of
from context_proxy.history.message import MessageReader, Path
from context_proxy.immutable import replace
from context_proxy.memory.cache import Memories, Owner, UserMemory, VectorsOfUser
from context_proxy.memory.references import JoinedPath, OtherConversations, PastConversation
from context_proxy.planning.checkpoint import Checkpoint, Passage, Remembered
from context_proxy.providers.upstream import Caller
from context_proxy.recall.dates import Dating, day_of
from context_proxy.recall.day_search import asks_by_day, days_asked_for, rank_by_day
from context_proxy.recall.definitions import DefinitionSearch
from context_proxy.recall.embeddings import SemanticSearch
from context_proxy.recall.key_search import NoteIndex, NoteSearch, QueryWordSearch, QueryWriter
from context_proxy.recall.notes import Notebook
from context_proxy.recall.rank import Ranking, select
from context_proxy.recall.search import RecallQuery, Retriever, Scope, Source
from context_proxy.recall.word_search import LexicalSearch, MessageWords
from context_proxy.recall.words import fold, plain_terms
from context_proxy.telemetry.logs import DegradedMode, Observer

# Whether a question is about anything in its user's memory.
#
# A conversation's folded part is always about the question in some way. A user's other conversations are mostly about
# something else, and among thousands of messages some word of any question can be found. So the best hit must account
# for much of the question, and the more so the larger the memory is. A weak hit is enough if the question points to the
# past, or to somebody or something that the memory knows: "Biscuit", or "my dog".

# Shares of the question, as `Ranking.match` gives them. They were chosen on LoCoMo and `benchmarks.unrelated`.
_ENOUGH_FOR_EACH_DOUBLING = 0.055  # of the number of messages: half of the question at 500
_LEAST_ENOUGH, _MOST_ENOUGH = 0.2, 0.6
_ENOUGH_IF_PERSONAL = 0.12

_MOST_SUBJECTS = 8
_STEM_LETTERS = 5
_SEARCHED_BYTES = 4000  # of a hit, for a subject

_THE_PAST = re.compile(
    r"""\b(?: remember | remind | again | last\ time | (?:did|have|had|am|was|were|where\ do)\ (?:i|you|we)
            | (?:i|you|we)\ (?:said|told|mentioned|asked|suggested|recommended|discussed|talked|decided|agreed) )\b
        | 我的 | 我们 | 记得 | 上次 | 私の | 僕の | 前回""",
    re.IGNORECASE | re.VERBOSE,
)
_OWNED = re.compile(
    r"""\b(?: my | our | mein\w* | unser\w* | mon | ma | mes | notre | mis? | nuestr\w+ | meus? | minhas? | mi[oa]
            | mijn | мо[йяёеию]\w* | наш\w* | 내 | 제 | 우리 )\ (\w+(?:\ \w+)?)""",
    re.IGNORECASE | re.VERBOSE,
)
_INNER_WORD = re.compile(r"(?<=[\w,] )\w{3,}")


def best_match(rankings: Sequence[Ranking]) -> float:
    return max((ranking.match for ranking in rankings), default=0)


def is_relevant(query: RecallQuery, rankings: Sequence[Ranking], messages: int) -> bool:
    """`messages` is how many the memory has."""
    match = best_match(rankings)
    if match >= min(max(_ENOUGH_FOR_EACH_DOUBLING * math.log2(messages), _LEAST_ENOUGH), _MOST_ENOUGH):
        return True
    if match < _ENOUGH_IF_PERSONAL:
        return False
    names_a_speaker = any(ranking.source == "words" and ranking.favoured for ranking in rankings)
    return names_a_speaker or bool(_THE_PAST.search(query.question)) or _has_a_known_subject(query, rankings)


def _has_a_known_subject(query: RecallQuery, rankings: Sequence[Ranking]) -> bool:
    """A name is a word that has a capital letter both inside the question's sentence and in a hit."""
    names = [word for word in _INNER_WORD.findall(query.question) if word.istitle()][:_MOST_SUBJECTS]
    owned = [term[:_STEM_LETTERS] for term in plain_terms(" ".join(_OWNED.findall(query.question)))][:_MOST_SUBJECTS]
    if not names and not owned:
        return False
    hits = {query.path[passage.message] for ranking in rankings for passage in ranking.scores}
    text = b"\n".join([hit.payload[:_SEARCHED_BYTES] for hit in hits]).decode("utf-8", "replace")
    folded = fold(text) if owned else ""
    return any(name in text for name in names) or any(stem in folded for stem in owned)


# What the searches of a conversation need in order to search a user's memory instead.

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


class Memory:
    """It is empty for a user's first conversation, and while the store is down."""

    def __init__(self, path: JoinedPath, retriever: Retriever, messages: int) -> None:
        self.path = path
        self._messages = messages
        self._retriever = retriever
        self._checkpoint = OtherConversations(cut=END, path=path)

    async def search(self, query: RecallQuery) -> list[Ranking]:
        """Empty unless something bears on the question."""
        if not self.path.pasts:
            return []
        query = self._elsewhere(query)
        if query.may_call_models:
            self._retriever.index_ahead(query)
        rankings = await self._retriever.search(query)
        return rankings if is_relevant(query, rankings, self._messages) else []

    def select(self, rankings: list[Ranking], tokens: int) -> Remembered | None:
        path = self.path
        quoted = select(rankings, path, self._checkpoint, path.reader, tokens, dating_of(path))
        if quoted is None:
            return None
        last_quoted = {conversation_of(passage.message): path[passage.message] for passage in quoted.passages}
        sources = tuple(QuotedUpTo(message.index, message.id) for message in last_quoted.values())
        return Remembered(quoted._replace(clues=()), sources)  # a note's key or a query word would be a trace of them

    async def look_up(self, query: RecallQuery) -> list[Passage]:
        """For a call of the recall tool. The model has asked, so even a weak match is shown."""
        return await self._retriever.look_up(self._elsewhere(query)) if self.path.pasts else []

    def _elsewhere(self, query: RecallQuery) -> RecallQuery:
        return replace(query, path=self.path, reader=self.path.reader, checkpoint=self._checkpoint)


class MemoryRecall:
    def __init__(
        self,
        memories: Memories,
        *,
        notebook: Notebook,
        query_writer: QueryWriter,
        semantic: SemanticSearch,
        background: Background,
        observer: Observer,
    ) -> None:
        self._memories = memories
        self._notebook = notebook
        self._query_writer = query_writer
        self._semantic = semantic
        self._observer = observer
        self._upkeep = Upkeep(memories, background, observer)

    async def open(self, caller: Caller, state: ConversationState, own: Path, reader: MessageReader) -> Memory | None:
        """For a turn in the conversation that has this state. None unless that is its user's alone."""
        if caller.user is None or state.is_shared or state.user not in (None, caller.user):
            return None
        try:
            memory = await self._memories.open(Owner(caller.tenant, caller.user), but=state.uid or 0)
        except StoreError as error:
            self._observer.degraded(DegradedMode.STORE, "", f"{error.message} Other conversations are not searched.")
            return Memory(JoinedPath(own, reader, {}), Retriever([]), messages=0)

        pasts = dict(memory.pasts)
        pasts.pop(state.uid or 0, None)
        path = JoinedPath(own, reader, pasts)
        words = LexicalSearch(partial(self._upkeep.words, memory))
        notes = NoteSearch(MemoryNotes(self._upkeep, memory, path, self._notebook))
        sources = [
            words,
            DefinitionSearch(words),
            MemoryDays(path),
            notes,
            QueryWordSearch(self._query_writer, words, notes),
            MemoryMeaning(self._upkeep, memory, self._semantic),
        ]
        return Memory(path, Retriever(sources), memory.size.messages)
