"""The two sources that search with what a model wrote: a conversation's index notes, and a question's query words."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from cachetools import LRUCache

from context_proxy.concurrency.tasks import Background, run_sized
from context_proxy.history.conversation import Note, Spend
from context_proxy.immutable import replace
from context_proxy.planning.checkpoint import Excerpt, Passage
from context_proxy.providers.helper_model import BadReplyError, Completion, HelperModel, HelperModels, Purpose
from context_proxy.recall.key_prompts import query_prompt, read_query_words
from context_proxy.recall.notes import Notebook
from context_proxy.recall.passages import Corpus, Scores, closest_passage, may_be_split
from context_proxy.recall.rank import Ranking
from context_proxy.recall.search import CAUGHT_UP_AT_ONCE, MemoryIndex, Pasts, RecallQuery, Source, Texts
from context_proxy.recall.word_search import WordIndex, WordSearch
from context_proxy.recall.words import Keywords, keywords_of
from context_proxy.store.cache import PerConversation
from context_proxy.telemetry.logs import DegradedMode, Observer, store_optional
from context_proxy.text.jsonio import Object

_QUERY_WORDS = Purpose(
    DegradedMode.QUERY_WORDS,
    warning="{problem}. Recall goes on without it.",
    remedy="recall.query_route to a route with an API key that is accepted",
)
_SECONDS = 2.0
_REPLY_TOKENS = 120  # a dozen words, in a script that takes several tokens a word
_RECENT_QUESTIONS = 8
_QUESTION_BYTES = 2000  # memory

_CITED_FAVOUR = 1.5  # a message that any note cites holds a fact, and not only small talk
# At full weight, right words found a point or two more on LoCoMo, but wrong ones lost four. At half, they lose nothing.
_QUERY_WORDS_WEIGHT = 0.5
_MOST_LONG_MESSAGES = 24  # read in one search, to find which of their passages a note is about
_NOTE_BYTES = 50  # memory, apart from the index and the note itself

_Words = tuple[str, ...]


class NoteSearch(Source):
    setting = "notes_route"

    def __init__(self, notebook: Notebook) -> None:
        self._notebook = notebook
        self._indexes = PerConversation(_NoteIndex)

    @asynccontextmanager
    async def _open(self, query: RecallQuery) -> AsyncIterator["_NoteIndex"]:
        """The index, locked and up to date."""
        if query.memory:
            async with query.memory.open(_MemoryNotes) as of_user:
                yield of_user.index
            return
        index = self._indexes[query.conversation]
        async with index.lock:
            notes = await self._notebook.notes(query)
            if notes is not index.made_from:
                await index.update(notes)
                self._indexes.measure(query.conversation)
            yield index

    async def search(self, query: RecallQuery) -> list[Ranking]:
        ranking = await self.ranking(query.keywords, query)
        # Notes that match nothing may be nonsense, so what they cite is not favoured either.
        return [ranking] if ranking.scores else []

    def index_ahead(self, query: RecallQuery) -> None:
        if query.memory:
            query.memory.catch_up(query.memory.take_unnoted(CAUGHT_UP_AT_ONCE), query, self._notebook.write_ahead)
        else:
            self._notebook.write_ahead(query)

    async def ranking(self, keywords: Keywords, query: RecallQuery) -> Ranking:
        """Each hidden message that a matching note cites has the score of its best note, and that note's key."""
        async with self._open(query) as index:
            found = index.words.search(keywords)
            best: dict[int, tuple[Note, float]] = {}
            for row in sorted(found.scores, key=found.scores.__getitem__, reverse=True):
                for cited in filter(query.corpus.is_hidden, index.rows[row].messages):
                    best.setdefault(cited, (index.rows[row], found.scores[row]))
            favoured = index.cited
        scores = await _by_passage(best, query.corpus)
        keys = {cited: note.key for cited, (note, _) in best.items()}
        match = found.match(max(scores.values(), default=0))
        return Ranking("notes", scores, keys=keys, favoured=favoured, favour=_CITED_FAVOUR, match=match)


class QueryWordSearch(Source):
    """Asks a model for the words that the answer to a question might use, and searches with those.

    The call is a task of its own, kept under the question's text. So it can start before the search needs it, and a
    retry, a fallback or a further tool round gets the same words, or the same failure, without another call.
    """

    setting = "query_route"

    def __init__(
        self, lexical: WordSearch, notes: NoteSearch, helpers: HelperModels, background: Background, observer: Observer
    ) -> None:
        self._lexical = lexical
        self._notes = notes
        self._helpers = helpers
        self._background = background
        self._observer = observer
        self._recent = PerConversation(_RecentCalls)

    def start(self, query: RecallQuery) -> None:
        if query.checkpoint.cut:
            self._call_for(query)

    async def search(self, query: RecallQuery) -> list[Ranking]:
        has_text = query.memory or query.checkpoint.cut or query.checkpoint.of(Excerpt)
        keywords = await self._keywords(query) if has_text else None
        if keywords is None:
            return []
        rankings = [await self._lexical.ranking("query words", keywords, query)]
        if query.settings.notes_route:
            rankings.append(await self._notes.ranking(keywords, query))
        return [replace(ranking, weight=_QUERY_WORDS_WEIGHT, favoured=frozenset()) for ranking in rankings]

    async def search_texts(self, query: RecallQuery, texts: Texts) -> list[Ranking]:
        keywords = await self._keywords(query)
        if keywords is None:
            return []
        return [
            replace(await self._lexical.ranking_of_texts("query words", keywords, texts), weight=_QUERY_WORDS_WEIGHT)
        ]

    async def _keywords(self, query: RecallQuery) -> Keywords | None:
        """Those that the question itself lacks, if there are any."""
        call = self._call_for(query)
        if call is None:
            return None
        # The call outlives a client that leaves, since its retry will want the words.
        written = keywords_of(" ".join(await asyncio.shield(call)))
        own = {keyword.term for keyword in query.keywords.words}
        words = [keyword for keyword in written.words if keyword.term not in own]
        return Keywords(words, joins=[], is_english=query.keywords.is_english) if words else None

    def _call_for(self, query: RecallQuery) -> asyncio.Task[_Words] | None:
        """The call for this question, which may have ended already. None if there is to be none."""
        name = query.settings.query_route
        if query.text is not None:
            return None  # a model that calls a hidden tool chooses its own words
        question, turn_before = query.masked_question, query.turn_before()
        calls = self._recent[query.conversation].calls
        key = hash((name, question, turn_before))
        if key not in calls and query.may_call_models and query.keywords.words:
            model = self._helpers.available(_QUERY_WORDS, name, query.caller)
            if model:
                prompt = query_prompt(question, turn_before)
                calls[key] = self._background.start(self._write(query, model, prompt))
                self._recent.measure(query.conversation)
        return calls.get(key)

    async def _write(self, query: RecallQuery, model: HelperModel, prompt: list[Object]) -> _Words:
        words = await model.ask(
            prompt, _read_words, max_tokens=_REPLY_TOKENS, seconds=_SECONDS, span="query_words", is_urgent=True
        )
        if any(spend := model.take_spend()):
            self._background.start(self._charge(query, spend))
        return words or ()

    async def _charge(self, query: RecallQuery, spend: Spend) -> None:
        with store_optional(self._observer, "A call for query words is not charged."):
            await query.conversation.add_notes((), spend, query.route)


def _read_words(completion: Completion) -> _Words:
    words = None if completion.refused else read_query_words(completion.text)
    if completion.cut_off and not words:
        raise BadReplyError("its reply was cut off before any word")
    if words is None:
        raise BadReplyError("its reply was not a list of words")
    return words


class _RecentCalls:
    def __init__(self) -> None:
        self.calls: LRUCache[int, asyncio.Task[_Words]] = LRUCache(_RECENT_QUESTIONS)

    @property
    def memory_bytes(self) -> int:
        return _QUESTION_BYTES * len(self.calls)


class _NoteIndex:
    """The notes that hold on a conversation's latest path, or in a user's conversations. Hold the lock to use it."""

    def __init__(self, assumed_rows: int = 0) -> None:
        self.lock = asyncio.Lock()
        self._assumed_rows = assumed_rows
        self.clear()

    @property
    def memory_bytes(self) -> int:
        return self.words.memory_bytes + _NOTE_BYTES * len(self.rows)

    def clear(self) -> None:
        self.words = WordIndex(self._assumed_rows)
        self.rows: list[Note] = []
        self.cited: set[int] = set()
        self.made_from: Sequence[Note] = ()

    async def update(self, notes: Sequence[Note]) -> None:
        if not set(notes).issuperset(self.rows):
            self.clear()  # an edit has ended some, and the index can only be added to
        indexed = set(self.rows)
        await self.add([note for note in notes if note not in indexed])
        self.made_from = notes

    async def add(self, notes: Sequence[Note]) -> None:
        words, texts = self.words, [note.text for note in notes]
        try:
            await run_sized(lambda: words.add(texts), analyses=texts)
        except BaseException:
            self.clear()  # the client left, and the thread may still be writing to the old index
            raise
        self.rows += notes
        self.cited.update(*(note.messages for note in notes))


class _MemoryNotes(MemoryIndex):
    def __init__(self) -> None:
        super().__init__()
        self.index = _NoteIndex(self.ASSUMED_ROWS)

    @property
    def memory_bytes(self) -> int:
        return self.index.memory_bytes

    async def update(self, pasts: Pasts, corpus: Corpus) -> None:
        changed = self.changed(pasts)
        before = {note for past in changed if past.uid in self.made_from for note in self.made_from[past.uid].notes}
        notes = [note for past in changed for note in past.notes]
        if before.difference(notes):  # an edit has ended some
            self.index.clear()
            self.made_from = {}
            before, notes = set(), [note for past in self.changed(pasts) for note in past.notes]
        new = [note for note in notes if note not in before]
        if new:
            await self.index.add(new)


async def _by_passage(best: dict[int, tuple[Note, float]], corpus: Corpus) -> Scores:
    """`best` is by message, the best first. In a long message, a note stands for the passage with most of its words."""
    scores = {Passage(index): score for index, (_, score) in best.items() if not may_be_split(corpus.messages[index])}
    long = [corpus.messages[index] for index in best if may_be_split(corpus.messages[index])][:_MOST_LONG_MESSAGES]

    def locate() -> None:
        for message in long:
            note, score = best[message.index]
            scores[closest_passage(message, corpus.reader.text(message), note.text)] = score

    await run_sized(locate, analyses=long)
    return scores
