"""An inverted index in flat arrays: for each term, the texts that have it.

It is built from the stored messages when first needed, so it is the same on every store, takes no room there, and
cannot hold another tenant's words or outlive a delete. Texts are known by their rows, which count from zero.

A process holds hundreds of these, and each question reads some forty terms. SQLite's FTS5 needs a connection for each
index and a query for each term, which came to two fifths of a long turn. A dictionary of lists takes four times the
memory.
"""

from array import array
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, chain
from typing import NamedTuple

# A posting is a row, and below it how often the text has the term.
_COUNT_BITS = 4
_MOST_COUNT = 2**_COUNT_BITS - 1

# Each `add` makes a segment. It joins the one before, unless that is far larger or would take long to join.
_SEGMENT_RATIO = 4
_LARGEST_JOINED_POSTINGS = 100_000
_SEGMENT_BYTES = 400

_SATURATION, _LENGTH_WEIGHT = 1.2, 0.75  # BM25's usual k1 and b


class _Segment(NamedTuple):
    keys: Sequence[int]  # the hashes of its terms, in order
    starts: Sequence[int]  # of each one's postings, and then the end of them all
    postings: Sequence[int]

    @classmethod
    def of(cls, by_key: Mapping[int, Sequence[int]]) -> "_Segment":
        keys = sorted(by_key)
        lists = list(map(by_key.__getitem__, keys))
        starts = array("I", accumulate(map(len, lists), initial=0))
        return cls(array("q", keys), starts, array("I", chain.from_iterable(lists)))

    def find(self, key: int) -> tuple[int, int]:
        """Where its postings start and end."""
        place = bisect_left(self.keys, key)
        if place == len(self.keys) or self.keys[place] != key:
            return 0, 0
        return self.starts[place], self.starts[place + 1]


class InvertedIndex:
    def __init__(self) -> None:
        self._segments: list[_Segment] = []  # oldest first
        self._lengths = array("I")  # by row, in terms
        self._total_length = 0

    @property
    def rows(self) -> int:
        return len(self._lengths)

    @property
    def memory_bytes(self) -> int:
        segments = sum(_SEGMENT_BYTES + 12 * len(one.keys) + 4 * len(one.postings) for one in self._segments)
        return segments + 4 * self.rows

    def add(self, texts: Sequence[Sequence[str]]) -> None:
        """Index these as the next rows. Each is its terms."""
        by_key: defaultdict[int, list[int]] = defaultdict(list)
        for row, terms in enumerate(texts, self.rows):
            base = row << _COUNT_BITS
            for key, count in Counter(map(hash, terms)).items():
                by_key[key].append(base + count if count < _MOST_COUNT else base + _MOST_COUNT)
        self._lengths.extend(map(len, texts))
        self._total_length += sum(map(len, texts))

        segment = _Segment.of(by_key)
        while self._segments:
            before = len(self._segments[-1].postings)
            if before > min(_SEGMENT_RATIO * len(segment.postings), _LARGEST_JOINED_POSTINGS):
                break
            segment = _joined(self._segments.pop(), segment)
        if segment.postings:
            self._segments.append(segment)

    def count(self, term: str) -> int:
        """How many rows have it."""
        key, total = hash(term), 0
        for segment in self._segments:
            start, end = segment.find(key)
            total += end - start
        return total

    def matches(self, terms: Iterable[str], most: int) -> dict[int, float]:
        """The newest rows that have any of the terms, newest first. Each has its BM25 score, less the rarity."""
        postings: list[int] = []
        for key in set(map(hash, terms)):
            postings += self._newest(key, most)
        if not postings:
            return {}
        postings.sort(reverse=True)
        fixed, lengths = _SATURATION * (1 - _LENGTH_WEIGHT), self._lengths
        for_each_term = _SATURATION * _LENGTH_WEIGHT * self.rows / self._total_length
        scores = {}
        for posting in postings[:most]:
            row, count = posting >> _COUNT_BITS, posting & _MOST_COUNT
            if row not in scores:
                scores[row] = count / (count + fixed + for_each_term * lengths[row])
        return scores

    def _newest(self, key: int, most: int) -> list[int]:
        found: list[int] = []
        for segment in reversed(self._segments):
            start, end = segment.find(key)
            found += segment.postings[max(start, end - (most - len(found))) : end]
        return found


def _joined(older: _Segment, newer: _Segment) -> _Segment:
    by_key: defaultdict[int, list[int]] = defaultdict(list)
    for keys, starts, postings in (older, newer):
        for key, start, end in zip(keys, starts, starts[1:], strict=False):
            by_key[key] += postings[start:end]
    return _Segment.of(by_key)
