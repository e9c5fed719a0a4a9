"""Scores texts by the keywords that they have.

Each keyword is looked up by itself, so that it can have its own weight and its other forms. BM25 says how well a text
matches it, and the number of texts that have it says how much that is worth.

A search's cost grows with the postings that it reads, a posting being one text that holds one term. To keep that from
growing with the conversation, it takes the rarest keywords first and stops at a fixed number of postings.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from context_proxy.recall.forms import Vocabulary, index_stems
from context_proxy.recall.keywords import Keyword, Keywords
from context_proxy.recall.postings import InvertedIndex
from context_proxy.recall.words import DEFINING_WORDS, analyse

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


class _Matches(NamedTuple):
    """The rows that have one keyword, or that have only its other forms."""

    keyword: Keyword
    scores: dict[int, float]  # by row; they say how the rows compare with each other
    worth: float  # what they add to a row on average


class WordHits(NamedTuple):
    scores: dict[int, float]  # by row
    matches: list[_Matches]  # the rarest keyword first
    full_score: float  # about what a text with all the keywords would get

    def rarest_keyword(self, row: int) -> str:
        return next(one.keyword.spelling for one in self.matches if row in one.scores)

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
        searched = [*keywords.words, *joins]
        stems = index_stems([keyword.term for keyword in searched])
        postings = {
            keyword: self._engine.postings(stem, _MOST_POSTINGS) for keyword, stem in zip(searched, stems, strict=True)
        }
        matches = self._rarest_matches(searched, postings, keywords)

        weights = sorted((word.weight * self._rarity(len(postings[word])) for word in keywords.words), reverse=True)
        # Common words alone, as in "That helps.", are no full match for anything.
        full_score = max(sum(weights[:_TELLING_KEYWORDS]), self._rarity(0))
        return WordHits(_best_totals(matches), matches, full_score)

    def _rarest_matches(
        self, searched: list[Keyword], postings: dict[Keyword, Sequence[int]], keywords: Keywords
    ) -> list[_Matches]:
        wants_forms = len(keywords.words) <= _MOST_KEYWORDS_WITH_FORMS
        counted = sorted((len(postings[keyword]), keyword) for keyword in searched if postings[keyword] or wants_forms)
        common = max(_COMMON_POSTINGS, self._engine.rows // 2)

        matches: list[_Matches] = []
        postings_read = 0
        for count, keyword in counted[:_MOST_KEYWORDS]:
            postings_read += count
            if matches and (count > common or postings_read > _MOST_POSTINGS):
                break
            exact = self._engine.scores(postings[keyword])
            if exact:
                matches.append(_Matches(keyword, exact, keyword.weight * self._rarity(count)))
            if wants_forms and not keyword.is_identifier:
                matches += self._by_other_forms(keyword, exact, is_english=keywords.is_english)
        return matches

    def _by_other_forms(self, keyword: Keyword, exact: dict[int, float], *, is_english: bool) -> list[_Matches]:
        forms = self._vocabulary.other_forms(keyword.spelling, is_english=is_english)
        if not forms:
            return []
        found = self._engine.matches(index_stems(forms), _MOST_FORM_POSTINGS)
        others = {row: score for row, score in found.items() if row not in exact}
        worth = keyword.weight * _FORM_WEIGHT * self._rarity(len(exact) + len(others))
        return [_Matches(keyword, others, worth)] if others else []

    def _rarity(self, count: int) -> float:
        """The inverse document frequency, in the form that is never negative."""
        return math.log(1 + (self._engine.rows + self._assumed_rows - count + 0.5) / (count + 0.5))


def _defined_in(terms: Sequence[str]) -> list[str]:
    if _DEFINING.isdisjoint(terms):
        return []
    return [_DEFINED + term for before, term in pairwise(terms) if before in _DEFINING]


def _best_totals(matches: list[_Matches]) -> dict[int, float]:
    totals: dict[int, float] = {}
    for _, scores, worth in matches:
        scale = worth * len(scores) / sum(scores.values())
        for row, score in scores.items():
            totals[row] = totals.get(row, 0.0) + score * scale
    if len(totals) <= _MOST_HITS:
        return totals
    best = sorted(totals, key=totals.__getitem__, reverse=True)  # at this size, quicker than a heap
    return {row: totals[row] for row in best[:_MOST_HITS]}
