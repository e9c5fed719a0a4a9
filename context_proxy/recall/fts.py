"""BM25 over one conversation, in an in-memory SQLite FTS5 table.

It is built from the stored messages when first needed, so it is the same on every store, takes no room there, and
cannot hold another tenant's words or outlive a delete.
"""

import sqlite3
from collections.abc import Callable, Sequence
from itertools import accumulate

from context_proxy.recall import terms

_MOST_WORDS = 96
_FEW_WORDS = 8  # in such a question, one word that is missed matters
_MOST_TERMS = 24
_MOST_POSTINGS = 1200  # the work of one search does not grow with the conversation
_MOST_HITS = 150
_EMPTY_BYTES = 150_000


class FtsIndex:
    def __init__(self) -> None:
        self._database = sqlite3.connect(":memory:", check_same_thread=False, cached_statements=8)
        tokenizer = "porter unicode61 remove_diacritics 2 categories 'L* N* Co M*'"
        self._database.execute(
            f"""CREATE VIRTUAL TABLE passages USING fts5(text, content='', tokenize="{tokenizer}")"""
        )
        self._rows = 0
        self._frequencies: dict[str, int] = {}
        self.size = _EMPTY_BYTES

    def __del__(self) -> None:
        self._database.close()

    def add(self, texts: Sequence[str]) -> None:
        with self._database:
            rows = enumerate(map(terms.indexable, texts), self._rows)
            self._database.executemany("INSERT INTO passages (rowid, text) VALUES (?, ?)", rows)
            # A word is looked up in every segment, so they are joined, with a bound on the pages written.
            self._database.execute("INSERT INTO passages (passages, rank) VALUES ('merge', -64)")
        self._rows += len(texts)
        self._frequencies.clear()
        self.size = _EMPTY_BYTES + 4096 * self._database.execute("PRAGMA page_count").fetchone()[0]

    def search(self, question: str, context: Callable[[], str]) -> dict[int, float]:
        words = terms.subject_terms(question)
        if not words and terms.asks(question):
            words = terms.subject_terms(context())
        if len(words) > _MOST_WORDS:
            words = words[: _MOST_WORDS // 2] + words[-_MOST_WORDS // 2 :]
        chosen = [self._phrase(word) if len(words) <= _FEW_WORDS else f'"{word}"' for word in words]
        if len(chosen) > _MOST_TERMS or self._rows > _MOST_POSTINGS:
            rarest = sorted(filter(self._frequency, chosen), key=self._frequency)[:_MOST_TERMS]
            postings = accumulate(map(self._frequency, rarest))
            chosen = [phrase for phrase, so_far in zip(rarest, postings, strict=True) if so_far <= _MOST_POSTINGS]
        if not chosen:
            return {}
        newest = (
            "SELECT rowid, -bm25(passages) AS score FROM passages WHERE passages MATCH ? ORDER BY rowid DESC LIMIT ?"
        )
        sql = f"SELECT * FROM ({newest}) ORDER BY score DESC LIMIT ?"
        return dict(self._database.execute(sql, (" OR ".join(chosen), _MOST_POSTINGS, _MOST_HITS)))

    def _phrase(self, word: str) -> str:
        """A long word that is nowhere to be found is looked for without its ending, since the stemmer is English."""
        exact = f'"{word}"'
        return f'"{word[:-2]}"*' if len(word) > 7 and word.isalpha() and not self._frequency(exact) else exact

    def _frequency(self, phrase: str) -> int:
        if phrase not in self._frequencies:
            if len(self._frequencies) > 500:
                self._frequencies.clear()
            sql = "SELECT count(*) FROM (SELECT 1 FROM passages WHERE passages MATCH ? LIMIT ?)"
            self._frequencies[phrase] = self._database.execute(sql, (phrase, _MOST_POSTINGS)).fetchone()[0]
        return self._frequencies[phrase]
