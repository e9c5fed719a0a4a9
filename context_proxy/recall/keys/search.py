"""The two sources that search with what a model wrote: a conversation's index notes, and a question's query words."""

import asyncio
from collections.abc import Sequence

from context_proxy.concurrency.threads import run_sized
from context_proxy.history.records import Note
from context_proxy.planning.checkpoint import Passage
from context_proxy.recall.index import Scores
from context_proxy.recall.keys.notebook import Notebook
from context_proxy.recall.keys.query_writer import QueryWriter
from context_proxy.recall.keywords import Keywords, keywords_of
from context_proxy.recall.lexical import LexicalSearch
from context_proxy.recall.passages import closest_passage, may_be_split
from context_proxy.recall.query import RecallQuery, Scope
from context_proxy.recall.ranking import Ranking
from context_proxy.recall.source import Source
from context_proxy.recall.word_index import WordIndex
from context_proxy.store.cache import PerConversation

_CITED_FAVOUR = 1.5  # a message that any note cites holds a fact, and not only small talk
# At full weight, right words found a point or two more on LoCoMo, but wrong ones lost four. At half, they lose nothing.
_QUERY_WORDS_WEIGHT = 0.5
_MOST_LONG_MESSAGES = 24  # read in one search, to find which of their passages a note is about
_NOTE_TOKENS = 25
_NOTE_BYTES = 50  # memory, apart from the index and the note itself


class _NoteIndex:
    """The notes that hold on a conversation's latest path. Hold the lock to use it."""

    def __init__(self) -> None:
        self.lock = asyncio.Lock()
        self.clear()

    @property
    def memory_bytes(self) -> int:
        return self.words.memory_bytes + _NOTE_BYTES * len(self.rows)

    def clear(self) -> None:
        self.words = WordIndex()
        self.rows: list[Note] = []
        self.cited: frozenset[int] = frozenset()
        self.made_from: Sequence[Note] = ()

    async def update(self, notes: Sequence[Note]) -> None:
        if not set(notes).issuperset(self.rows):
            self.clear()  # an edit has ended some, and an FTS5 table with no content cannot delete
        indexed, words = set(self.rows), self.words
        new = [note for note in notes if note not in indexed]
        try:
            await run_sized(lambda: words.add([note.text for note in new]), indexed_tokens=_NOTE_TOKENS * len(new))
        except BaseException:
            self.clear()  # the client left, and the thread may still be writing to the old index
            raise
        self.rows += new
        self.cited = self.cited.union(*(note.messages for note in new))
        self.made_from = notes


class NoteSearch(Source):
    def __init__(self, notebook: Notebook) -> None:
        self._notebook = notebook
        self._indexes = PerConversation(_NoteIndex)

    def applies(self, query: RecallQuery) -> bool:
        return query.settings.notes_route is not None and bool(query.keywords.words)

    async def search(self, query: RecallQuery) -> list[Ranking]:
        scores, keys = await self.hits(query.keywords, query)
        if not scores:
            return []  # notes that match nothing may be nonsense, so what they cite is not favoured either
        cited = self._indexes[query.conversation].cited
        return [Ranking("notes", scores, keys=keys, favoured=cited, favour=_CITED_FAVOUR)]

    def index_ahead(self, scope: Scope) -> None:
        self._notebook.write_ahead(scope)

    async def hits(self, keywords: Keywords, scope: Scope) -> tuple[Scores, dict[int, str]]:
        """For each hidden message that a matching note cites: the score of its best note, and that note's key."""
        index = self._indexes[scope.conversation]
        async with index.lock:
            notes = await self._notebook.notes(scope)
            if notes is not index.made_from:
                await index.update(notes)
                self._indexes.measure(scope.conversation)
            by_row = index.words.search(keywords).scores
            best: dict[int, tuple[Note, float]] = {}
            for row in sorted(by_row, key=by_row.__getitem__, reverse=True):
                for cited in filter(scope.checkpoint.is_hidden, index.rows[row].messages):
                    best.setdefault(cited, (index.rows[row], by_row[row]))
        return await _by_passage(best, scope), {cited: note.key for cited, (note, _) in best.items()}


class QueryWordSearch(Source):
    def __init__(self, writer: QueryWriter, lexical: LexicalSearch, notes: NoteSearch) -> None:
        self._writer = writer
        self._lexical = lexical
        self._notes = notes

    def applies(self, query: RecallQuery) -> bool:
        return query.settings.query_route is not None and bool(query.keywords.words)

    async def search(self, query: RecallQuery) -> list[Ranking]:
        written = keywords_of(" ".join(await self._writer.words(query)))
        own = {keyword.term for keyword in query.keywords.words}
        words = [keyword for keyword in written.words if keyword.term not in own]
        if not words:
            return []
        keywords = Keywords(words, joins=[], is_english=query.keywords.is_english)
        scores, keys = await self._lexical.hits(keywords, query)
        rankings = [Ranking("query words", scores, weight=_QUERY_WORDS_WEIGHT, keys=keys)]
        if query.settings.notes_route:
            scores, keys = await self._notes.hits(keywords, query)
            rankings.append(Ranking("notes", scores, weight=_QUERY_WORDS_WEIGHT, keys=keys))
        return rankings


async def _by_passage(best: dict[int, tuple[Note, float]], scope: Scope) -> Scores:
    """`best` is by message, the best first. In a long message, a note stands for the passage with most of its words."""
    scores = {Passage(index): score for index, (_, score) in best.items() if not may_be_split(scope.path[index])}
    long = [scope.path[index] for index in best if may_be_split(scope.path[index])][:_MOST_LONG_MESSAGES]

    def locate() -> None:
        for message in long:
            note, score = best[message.index]
            scores[closest_passage(message, scope.reader.text(message), note.text)] = score

    await run_sized(locate, text_bytes=sum(len(message.payload) for message in long))
    return scores
