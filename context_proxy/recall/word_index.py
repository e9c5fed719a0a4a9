"""Scores texts by the keywords that they have.

Each keyword is looked up by itself, so that it can have its own weight and its other forms. BM25 says how well a text
matches it, and the number of texts that have it says how much that is worth.

A search's cost grows with the postings that it reads, a posting being one text that holds one term. To keep that from
growing with the conversation, it takes the rarest keywords first and stops at a fixed number of postings.
"""

import math
from collections.abc import Sequence
from heapq import nlargest
from itertools import pairwise
from typing import NamedTuple

from context_proxy.recall.forms import Vocabulary, index_stems
from context_proxy.recall.keywords import Keyword, Keywords
from context_proxy.recall.postings import InvertedIndex
from context_proxy.recall.terms import DEFINING_WORDS, analyse

# Bounds on the work of one search. They are round figures that trade recall for time.
_MOST_KEYWORDS = 24
_MOST_POSTINGS = 1200
_MOST_HITS = 150
_MOST_KEYWORDS_WITH_FORMS = 16  # a longer question has enough words that match as they are
_MOST_FORM_POSTINGS = 100  # for one keyword
_COMMON_POSTINGS = 64  # a keyword with more, that is also in half of all texts, is not worth reading

_TEXTS_AT_ONCE = 500  # analysing holds the interpreter's lock, so even in a thread it must pause for the event loop

_TELLING_KEYWORDS = 6  # a text that has so many of a long question's rarest is a full match

_FORM_WEIGHT = 0.6  # of another form of a keyword
_JOIN_WEIGHT = 1.5  # of adjacent keywords that a text has as one word

_DEFINING = frozenset(DEFINING_WORDS)
_DEFINED = "="  # in front of a term that follows one of those; no term has it


class WordHits(NamedTuple):
    scores: dict[int, float]  # by row
    keywords: dict[int, str]  # by row: the rarest keyword that it has
    full_score: float  # about what a text with all the keywords would get

    def match(self, best: float) -> float:
        """A score as a share of the whole question."""
        return min(best / self.full_score, 1)


class WordIndex:
    def __init__(self, assumed_rows: int = 0) -> None:
        """Among a few texts every word seems common. With `assumed_rows`, rarity counts so many more that lack it."""
        self._assumed_rows = assumed_rows
        self._engine = InvertedIndex()
        self._vocabulary = Vocabulary()

    @property
    def memory_bytes(self) -> int:
        return self._engine.memory_bytes + self._vocabulary.memory_bytes

    def add(self, texts: Sequence[str]) -> None:
        """Index these as the next rows, which count from zero."""
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            self._add(texts[start : start + _TEXTS_AT_ONCE])

    def _add(self, texts: Sequence[str]) -> None:
        analysed, terms = analyse(texts)
        stems = dict(zip(terms, index_stems(terms), strict=True))
        self._engine.add([[*map(stems.__getitem__, of_text), *_defined_in(of_text)] for of_text in analysed])
        self._vocabulary.add(terms)

    def rows_with(self, term: str, most: int) -> list[int]:
        """The newest rows that have a term. If there are too many, those where it follows a word like `def` as well."""
        if term not in self._vocabulary:
            return []
        rows = self._engine.matches(index_stems([term]), most)
        if len(rows) == most:
            rows |= self._engine.matches([_DEFINED + term], most)
        return sorted(rows, reverse=True)

    def search(self, keywords: Keywords) -> WordHits:
        joins = [
            Keyword(join, join, _JOIN_WEIGHT, is_identifier=True) for join in keywords.joins if join in self._vocabulary
        ]
        wants_forms = len(keywords.words) <= _MOST_KEYWORDS_WITH_FORMS
        counted = [
            (min(self._engine.count(*index_stems([keyword.term])), _MOST_POSTINGS), keyword)
            for keyword in (*keywords.words, *joins)
        ]
        weights = [keyword.weight * self._rarity(count) for count, keyword in counted[: len(keywords.words)]]
        counted = sorted((count, keyword) for count, keyword in counted if count or wants_forms)

        scores: dict[int, float] = {}
        matched: dict[int, str] = {}
        postings = 0
        for count, keyword in counted[:_MOST_KEYWORDS]:
            postings += count
            is_common = count > max(_COMMON_POSTINGS, self._engine.rows // 2)
            if scores and (is_common or postings > _MOST_POSTINGS):
                break
            forms = []
            if wants_forms and not keyword.is_identifier:
                forms = self._vocabulary.other_forms(keyword.spelling, is_english=keywords.is_english)
            for row, score in self._scores(keyword, count, forms).items():
                if row in scores:
                    scores[row] += score
                else:
                    scores[row] = score
                    matched[row] = keyword.spelling
        if len(scores) > _MOST_HITS:
            scores = {row: scores[row] for row in nlargest(_MOST_HITS, scores, key=scores.__getitem__)}
        # Common words alone, as in "That helps.", are no full match for anything.
        full_score = max(sum(nlargest(_TELLING_KEYWORDS, weights)), self._rarity(0))
        return WordHits(scores, matched, full_score)

    def _scores(self, keyword: Keyword, count: int, forms: list[str]) -> dict[int, float]:
        exact = self._engine.matches(index_stems([keyword.term]), _MOST_POSTINGS) if count else {}
        scores = _scaled(exact, keyword.weight * self._rarity(len(exact)))
        if not forms:
            return scores
        found = self._engine.matches(index_stems(forms), _MOST_FORM_POSTINGS)
        others = {row: score for row, score in found.items() if row not in scores}
        return scores | _scaled(others, keyword.weight * _FORM_WEIGHT * self._rarity(len(exact) + len(others)))

    def _rarity(self, count: int) -> float:
        """The inverse document frequency, in the form that is never negative."""
        return math.log(1 + (self._engine.rows + self._assumed_rows - count + 0.5) / (count + 0.5))


def _defined_in(terms: Sequence[str]) -> list[str]:
    if _DEFINING.isdisjoint(terms):
        return []
    return [_DEFINED + term for before, term in pairwise(terms) if before in _DEFINING]


def _scaled(matches: dict[int, float], mean: float) -> dict[int, float]:
    if not matches:
        return {}
    scale = mean * len(matches) / sum(matches.values())
    return {row: score * scale for row, score in matches.items()}
