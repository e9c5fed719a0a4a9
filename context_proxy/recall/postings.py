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
    postings: "array[int]"

    @classmethod
    def of(cls, by_key: Mapping[int, Sequence[int]]) -> "_Segment":
        keys = sorted(by_key)
        lists = list(map(by_key.__getitem__, keys))
        starts = array("I", accumulate(map(len, lists), initial=0))
        return cls(array("q", keys), starts, array("I", chain.from_iterable(lists)))

    def by_key(self) -> dict[int, "array[int]"]:
        bounds = zip(self.keys, self.starts, self.starts[1:], strict=False)
        return {key: self.postings[start:end] for key, start, end in bounds}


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

    def postings(self, term: str, most: int) -> Sequence[int]:
        """A term's newest postings, in the order of their rows. They are quick to get and to count, unlike scores."""
        key, found = hash(term), array("I")
        for keys, starts, postings in self._segments:
            place = bisect_left(keys, key)
            if place < len(keys) and keys[place] == key:
                start, end = starts[place], starts[place + 1]
                found += postings[max(start, end - most) : end]
        return found[-most:]

    def scores(self, postings: Sequence[int]) -> dict[int, float]:
        """The rows of these postings, newest first. Each has its BM25 score, less the rarity."""
        if not postings:
            return {}
        fixed, lengths = _SATURATION * (1 - _LENGTH_WEIGHT), self._lengths
        for_each_term = _SATURATION * _LENGTH_WEIGHT * self.rows / self._total_length
        scores = {}
        for posting in reversed(postings):
            row, count = posting >> _COUNT_BITS, posting & _MOST_COUNT
            scores[row] = count / (count + fixed + for_each_term * lengths[row])
        return scores

    def matches(self, terms: Iterable[str], most: int) -> dict[int, float]:
        """The scores of the newest rows that have any of the terms. A row counts for the one that it has most often."""
        postings = sorted(chain.from_iterable(self.postings(term, most) for term in set(terms)))
        by_row = {posting >> _COUNT_BITS: posting for posting in postings[-most:]}
        return self.scores(list(by_row.values()))


def _joined(older: _Segment, newer: _Segment) -> _Segment:
    by_key = older.by_key()
    for key, postings in newer.by_key().items():
        by_key[key] = by_key[key] + postings if key in by_key else postings
    return _Segment.of(by_key)
