"""A full-text index in an in-memory SQLite FTS5 table.

The table is built from the stored messages when first needed, so it is the same on every store, takes no room there,
and cannot hold another tenant's words or outlive a delete. It keeps no text, only the index: texts are known by their
row numbers, which count from zero in the order they were added.
"""

import sqlite3
from collections.abc import Iterable, Sequence

_CONNECTION_BYTES = 150_000  # an allowance for the memory that SQLite takes apart from the table's pages
_PAGE_BYTES = 4096  # SQLite's default

# The texts are terms already, so the tokenizer has only to split at spaces, and to stem English.
_CREATE = """CREATE VIRTUAL TABLE texts USING fts5(text, content='', tokenize="porter ascii tokenchars '_'")"""
_INSERT = "INSERT INTO texts (rowid, text) VALUES (?, ?)"
# Every insert adds a segment, and a term has to be looked up in each. A negative number joins them all, and a positive
# one only those of a like size. Either way about so many pages are written at most.
_MERGE_SEGMENTS = "INSERT INTO texts (texts, rank) VALUES ('merge', ?)"
_MERGED_PAGES = 64
_COUNT = "SELECT count(*) FROM (SELECT 1 FROM texts WHERE texts MATCH ? LIMIT ?)"
# FTS5 gives a better match a lower score, hence the minus sign.
_MATCHES = "SELECT rowid, -bm25(texts) FROM texts WHERE texts MATCH ? ORDER BY rowid DESC LIMIT ?"


class FtsIndex:
    def __init__(self) -> None:
        self._database = sqlite3.connect(":memory:", check_same_thread=False, cached_statements=8)
        self._database.execute(_CREATE)
        self.rows = 0
        self.memory_bytes = _CONNECTION_BYTES

    def __del__(self) -> None:
        self._database.close()

    def add(self, texts: Sequence[str]) -> None:
        """Index these as the next rows. Each is terms with spaces between them."""
        with self._database:
            self._database.executemany(_INSERT, enumerate(texts, start=self.rows))
            is_small = self.memory_bytes - _CONNECTION_BYTES <= _MERGED_PAGES * _PAGE_BYTES
            self._database.execute(_MERGE_SEGMENTS, (-_MERGED_PAGES if is_small else _MERGED_PAGES,))
        self.rows += len(texts)
        (pages,) = self._database.execute("PRAGMA page_count").fetchone()
        self.memory_bytes = _CONNECTION_BYTES + pages * _PAGE_BYTES

    def count(self, term: str, most: int) -> int:
        """How many rows have the term. Counting stops at `most`."""
        count: int = self._database.execute(_COUNT, (_any_of([term]), most)).fetchone()[0]
        return count

    def matches(self, terms: Iterable[str], most: int) -> list[tuple[int, float]]:
        """The newest rows that have any of the terms, each with its BM25 score."""
        return self._database.execute(_MATCHES, (_any_of(terms), most)).fetchall()


def _any_of(terms: Iterable[str]) -> str:
    """Quotes keep FTS5 from reading a term as query syntax. A term never has a quote in it."""
    return " OR ".join([f'"{term}"' for term in terms])
