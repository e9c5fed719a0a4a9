"""BM25 over one conversation, in an in-memory SQLite FTS5 table.

The table is built from the stored messages when first needed, so it is the same on every store, takes no room there,
and cannot hold another tenant's words or outlive a delete. It keeps no text, only the index: passages are known by
their row numbers, which count from zero in the order they were added.

A search matches any of the question's subject words. Its cost grows with the number of postings it reads, a posting
being one passage that holds one term. To keep that from growing with the conversation, a search in a large table uses
the rarest terms, as many as fit a fixed number of postings. BM25 gives the common ones little weight anyway.
"""

import sqlite3
from collections.abc import Callable, Sequence

from context_proxy.recall import terms

# Bounds on the work of one search. They are round figures that trade recall for time.
_MAX_WORDS = 96  # taken from a question
_MAX_TERMS = 24  # in a query
_MAX_POSTINGS = 1200
_MAX_HITS = 150
_MAX_CACHED_FREQUENCIES = 500

# In a question this short, one missed word matters. If a long word is not found, its ending is dropped.
_SHORT_QUESTION_WORDS = 8
_LONG_WORD_LETTERS = 8
_ENDING_LETTERS = 2

_CONNECTION_BYTES = 150_000  # an allowance for the memory that SQLite takes apart from the table's pages
_PAGE_BYTES = 4096  # SQLite's default

# Marks (M*) count as part of a word, or Hindi and Thai words would be split at their vowel signs.
_CREATE = """
    CREATE VIRTUAL TABLE passages USING fts5(
        text, content='', tokenize="porter unicode61 remove_diacritics 2 categories 'L* N* Co M*'"
    )
"""
_INSERT = "INSERT INTO passages (rowid, text) VALUES (?, ?)"
# Every insert adds a segment, and a term has to be looked up in each. This joins them, writing about 64 pages at most.
_MERGE_SEGMENTS = "INSERT INTO passages (passages, rank) VALUES ('merge', -64)"
_COUNT_MATCHES = "SELECT count(*) FROM (SELECT 1 FROM passages WHERE passages MATCH ? LIMIT ?)"
# Only the newest matches are scored. FTS5 gives a better match a lower score, hence the minus sign.
_SEARCH = """
    SELECT * FROM (
        SELECT rowid, -bm25(passages) AS score FROM passages WHERE passages MATCH ? ORDER BY rowid DESC LIMIT ?
    ) ORDER BY score DESC LIMIT ?
"""


class FtsIndex:
    def __init__(self) -> None:
        self._database = sqlite3.connect(":memory:", check_same_thread=False, cached_statements=8)
        self._database.execute(_CREATE)
        self._rows = 0
        self._frequencies: dict[str, int] = {}
        self.size = _CONNECTION_BYTES  # the memory it takes, in bytes

    def __del__(self) -> None:
        self._database.close()

    def add(self, texts: Sequence[str]) -> None:
        """Index these passages as the next rows."""
        with self._database:
            rows = enumerate(map(terms.indexable, texts), start=self._rows)
            self._database.executemany(_INSERT, rows)
            self._database.execute(_MERGE_SEGMENTS)
        self._rows += len(texts)
        self._frequencies.clear()
        (pages,) = self._database.execute("PRAGMA page_count").fetchone()
        self.size = _CONNECTION_BYTES + pages * _PAGE_BYTES

    def search(self, question: str, context: Callable[[], str]) -> dict[int, float]:
        """The best rows with their scores, where higher is better.

        `context` gives the text to search for when the question has no subject of its own, as with "And why?".
        """
        words = _words_to_find(question, context)
        if len(words) <= _SHORT_QUESTION_WORDS:
            phrases = [self._exact_or_prefix(word) for word in words]
        else:
            phrases = [_exact(word) for word in words]

        if len(phrases) > _MAX_TERMS or self._rows > _MAX_POSTINGS:
            phrases = self._rarest(phrases)
        if not phrases:
            return {}
        query = " OR ".join(phrases)
        return dict(self._database.execute(_SEARCH, (query, _MAX_POSTINGS, _MAX_HITS)))

    def _exact_or_prefix(self, word: str) -> str:
        """The stemmer knows only English, and not all of that. A prefix lets "allergic" find "allergies"."""
        exact = _exact(word)
        if len(word) >= _LONG_WORD_LETTERS and word.isalpha() and self._frequency(exact) == 0:
            return _exact(word[:-_ENDING_LETTERS]) + "*"
        return exact

    def _rarest(self, phrases: list[str]) -> list[str]:
        """The rarest of the phrases that occur at all, as many as the bounds on terms and postings allow."""
        occurring = [phrase for phrase in phrases if self._frequency(phrase) > 0]
        occurring.sort(key=self._frequency)
        chosen = []
        postings = 0
        for phrase in occurring[:_MAX_TERMS]:
            postings += self._frequency(phrase)
            if postings > _MAX_POSTINGS:
                break
            chosen.append(phrase)
        return chosen

    def _frequency(self, phrase: str) -> int:
        """How many passages match the phrase. Counting stops at the bound on postings."""
        if phrase not in self._frequencies:
            if len(self._frequencies) > _MAX_CACHED_FREQUENCIES:
                self._frequencies.clear()
            (matches,) = self._database.execute(_COUNT_MATCHES, (phrase, _MAX_POSTINGS)).fetchone()
            self._frequencies[phrase] = matches
        return self._frequencies[phrase]


def _words_to_find(question: str, context: Callable[[], str]) -> list[str]:
    words = terms.subject_terms(question)
    if not words and terms.asks(question):
        words = terms.subject_terms(context())
    if len(words) > _MAX_WORDS:
        # A long message tends to be pasted material, with the question before or after it.
        half = _MAX_WORDS // 2
        words = words[:half] + words[-half:]
    return words


def _exact(word: str) -> str:
    """Quotes keep FTS5 from reading a word as query syntax. A subject term never has a quote in it."""
    return f'"{word}"'
