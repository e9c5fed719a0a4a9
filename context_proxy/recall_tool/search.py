"""The hits of a search by the recall tool, in the order in which they are shown.

Exact matches come first, the newest first; then those that differ in case or white space; then matches by words. The
order does not depend on the room that a result has, so an offset means the same on every page. Hits are found only as
far as they are read.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from context_proxy.history.exchange import Ref
from context_proxy.planning.checkpoint import Passage
from context_proxy.recall.branch import Branch
from context_proxy.recall.exact import Matcher, Needle
from context_proxy.recall.keywords import plain_terms
from context_proxy.recall.passages import text_of
from context_proxy.recall.sections import Section
from context_proxy.recall.words import fold
from context_proxy.text.plain import split

# Characters on each side of an exact match, where they fit: about a function for the first, and a block for the rest.
FIRST_MARGIN = 1500
MARGIN = 600
# No excerpt grows past this, since a result is paid for on every request until the next compression. In a coding run,
# filling each result to 4,000 tokens cost nearly twice as much and found no more.
WIDEST_MARGIN = 2000

_CHUNK_CHARACTERS = 900  # as a passage of a tool result
_NEARBY_CHUNKS = 24  # decoding moves a passage by less than this many
_STEM_LETTERS = 5
_MOST_PLAIN_WORDS = 6
_CODE = re.compile(r"[\n(){}\[\]<>=;:`|/\\_]")


class Hit(NamedTuple):
    section: Section
    match: range
    bounds: range  # an excerpt grows no further than this
    is_exact: bool

    def around(self, margin: int) -> range:
        return range(max(self.match.start - margin, self.bounds.start), min(self.match.stop + margin, self.bounds.stop))


class Search:
    def __init__(self, query: str, branch: Branch, within: Ref | None) -> None:
        """A message that is named is searched whole, whether or not the model has it."""
        self._query = query
        self._branch = branch
        self._within = within
        self._needle = Needle(query)
        self._stems = [term[:_STEM_LETTERS] for term in plain_terms(query)]
        self._taken: dict[Section, bytearray] = {}  # a one for each character that a hit shows
        self._seen_texts: set[str] = set()
        self.in_view: dict[Section, None] = {}  # those with an exact match that the model has, in order

    def exact_hits(self) -> Iterator[Hit]:
        indexes = [] if self._within else self._candidates()
        yield from self._matching(self._needle.exactly, indexes)
        yield from self._matching(self._needle.loosely, indexes)
        if not self._taken:
            yield from self._matching(self._needle.anywhere, indexes)

    @property
    def has_exact_match(self) -> bool:
        return bool(self._taken or self.in_view)

    @property
    def wants_words(self) -> bool:
        """Code or a long quotation that has been found needs no more. Ask this once the exact hits have run out."""
        is_plain = 0 < len(self._stems) <= _MOST_PLAIN_WORDS and not _CODE.search(self._query)
        return is_plain or not self.has_exact_match

    def word_hits(self, passages: Iterable[Passage]) -> Iterator[Hit]:
        """`passages` are the index's, best first. Beside an exact match, only those with every word are worth room."""
        needed = len(self._stems) if self.has_exact_match else 0
        if self._within:
            hits: Iterable[Hit] = self._best_chunks(self._branch.sections_at(self._within))
        else:
            hits = (hit for passage in passages for hit in self._located(passage))
        for hit in hits:
            if self._words_in(hit) >= needed and self._is_lacking(hit.section, hit.match) and self._take(hit):
                yield hit

    def _candidates(self) -> list[int]:
        return [message.index for message in reversed(self._branch.path) if self._needle.may_be_in(message.payload)]

    def _sections(self, indexes: Sequence[int]) -> Iterator[Section]:
        if self._within:
            yield from reversed(self._branch.sections_at(self._within))
        for index in indexes:
            yield from reversed(self._branch.sections(index))

    def _matching(self, matcher: Matcher, indexes: Sequence[int]) -> Iterator[Hit]:
        for section in self._sections(indexes):
            shown_to = 0
            for match in matcher(section.text):
                if match.stop <= shown_to:
                    continue
                shown_to = match.stop + MARGIN
                # A match just outside a gap counts as hidden, since the text that goes with it is.
                near = range(max(match.start - FIRST_MARGIN, 0), min(match.stop + FIRST_MARGIN, len(section.text)))
                if not self._is_lacking(section, near):
                    self.in_view[section] = None
                    shown_to = match.stop
                    continue
                hit = Hit(section, match, self._bounds(section, near), is_exact=True)
                if self._take(hit):
                    yield hit

    def _is_lacking(self, section: Section, stretch: range) -> bool:
        return self._within is not None or _overlap(stretch, self._branch.hidden(section)) > 0

    def _bounds(self, section: Section, near: range) -> range:
        if self._within:
            return range(len(section.text))
        hidden = self._branch.hidden(section)
        return range(min(hidden.start, near.start), max(hidden.stop, near.stop))

    def _take(self, hit: Hit) -> bool:
        """Note a hit, and say whether it is new: not inside an earlier one, and not the same text in another place."""
        if hit.section not in self._taken:
            self._taken[hit.section] = bytearray(len(hit.section.text))
        taken = self._taken[hit.section]
        if 2 * taken.count(1, hit.match.start, hit.match.stop) > len(hit.match):
            return False
        shown = hit.around(MARGIN)
        taken[shown.start : shown.stop] = b"\1" * len(shown)
        text = _text(hit.section, hit.around(FIRST_MARGIN))
        is_new = text not in self._seen_texts
        self._seen_texts.add(text)
        return is_new

    def _located(self, passage: Passage) -> list[Hit]:
        """The index counts in the message's plain text, where arguments are escaped and results run together."""
        sections = self._branch.sections(passage.message)
        if passage.is_whole:
            return [_word_hit(section, 0, len(section.text)) for section in sections if section.text]
        plain = self._branch.reader.text(self._branch.path[passage.message])
        text = text_of(passage, plain)
        for section in sections:
            start = section.text.find(text)
            if start >= 0:
                return [_word_hit(section, start, start + len(text))]

        # Of the chunks with the most words, the one nearest to where the passage should be.
        chunks = _chunks(sections)
        expected = len(chunks) * (passage.start + passage.end) // (2 * len(plain))
        nearest = sorted(range(len(chunks)), key=lambda place: abs(place - expected))
        nearby = [chunks[place] for place in nearest[:_NEARBY_CHUNKS]]
        return [max(nearby, key=self._words_in)] if nearby else []

    def _best_chunks(self, sections: Sequence[Section]) -> list[Hit]:
        return sorted(filter(self._words_in, _chunks(sections)), key=self._words_in, reverse=True)

    def _words_in(self, hit: Hit) -> int:
        text = fold(_text(hit.section, hit.match))
        return sum(stem in text for stem in self._stems)


def _chunks(sections: Sequence[Section]) -> list[Hit]:
    return [
        _word_hit(section, start, end)
        for section in sections
        if section.text
        for start, end in split(section.text, _CHUNK_CHARACTERS)
    ]


def _word_hit(section: Section, start: int, end: int) -> Hit:
    """A passage is its own context, so it does not grow."""
    return Hit(section, range(start, end), bounds=range(start, end), is_exact=False)


def _text(section: Section, stretch: range) -> str:
    return section.text[stretch.start : stretch.stop]


def _overlap(first: range, second: range) -> int:
    return min(first.stop, second.stop) - max(first.start, second.start)
