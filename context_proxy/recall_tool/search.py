"""The hits of a search by the recall tool, in the order in which they are shown.

Exact matches come first, the newest first; then those that differ in case or white space; then matches by words. The
order does not depend on the room that a result has, so an offset means the same on every page. Hits are found only as
far as they are read.
"""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, takewhile
from operator import eq
from typing import NamedTuple

from context_proxy.history.conversation import conversation_of
from context_proxy.history.exchange import Ref
from context_proxy.history.message import Role
from context_proxy.memory.references import JoinedHistory
from context_proxy.planning.checkpoint import Checkpoint, Form, Passage
from context_proxy.protocols import ADAPTERS
from context_proxy.protocols.clip import Clip
from context_proxy.recall.passages import Section, sections_of, text_of
from context_proxy.recall.words import fold, term_starts
from context_proxy.text.plain import split

_ASCII_WORD = re.compile(r"[A-Za-z0-9]+")
_TWO_WORD_CHARACTERS = re.compile(r"[A-Za-z0-9]{2}")
_UNBROKEN = re.compile(r"\S+")
_DISTINCTIVE_CHARACTERS = 24  # about four words
_FILTER_WORDS = 3
# A call's arguments are JSON inside JSON, and the inner one may spell any character as an escape.
_INNER_ESCAPE = b"\\\\u00"

# Characters on each side of an exact match, where they fit: about a function for the first, and a block for the rest.
FIRST_MARGIN = 1500
MARGIN = 600
# No excerpt grows past this, since a result is paid for on every request until the next compression. In a coding run,
# filling each result to 4,000 tokens cost nearly twice as much and found no more.
WIDEST_MARGIN = 2000

_CHUNK_CHARACTERS = 900  # as a passage of a tool result
_NEARBY_CHUNKS = 24  # decoding moves a passage by less than this many
_MOST_PLAIN_WORDS = 6
_CODE = re.compile(r"[\n(){}\[\]<>=;:`|/\\_]")
_NOTHING = range(0)


class Hit(NamedTuple):
    section: Section
    match: range
    bounds: range  # an excerpt grows no further than this
    is_exact: bool

    def around(self, margin: int) -> range:
        return range(max(self.match.start - margin, self.bounds.start), min(self.match.stop + margin, self.bounds.stop))


class Search:
    def __init__(self, query: str, branch: "Branch", within: Ref | None) -> None:
        """A message that is named is searched whole, whether or not the model has it."""
        self._query = query
        self._branch = branch
        self._within = within
        self._needle = _Needle(query)
        self._stems = term_starts(query)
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
        return [
            message.index for message in self._branch.history.newest_first() if self._needle.may_be_in(message.payload)
        ]

    def _sections(self, indexes: Sequence[int]) -> Iterator[Section]:
        if self._within:
            yield from reversed(self._branch.sections_at(self._within))
        for index in indexes:
            yield from reversed(self._branch.sections(index))

    def _matching(self, matcher: Callable[[str], Iterator[range]], indexes: Sequence[int]) -> Iterator[Hit]:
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
        plain = self._branch.reader.text(self._branch.messages[passage.message])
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


class _Needle:
    """Finds a query's own characters in a text, in time that is in proportion to the text, whatever the query."""

    def __init__(self, query: str) -> None:
        self._query = query
        self._squeezed = _squeeze(query)
        words = sorted(_ASCII_WORD.findall(query), key=len, reverse=True)
        self._filter_words = [word.lower().encode() for word in words[:_FILTER_WORDS]]

    def may_be_in(self, payload: bytes) -> bool:
        """Rules out most messages without parsing them. JSON leaves ASCII letters and digits as they are."""
        lowered = payload.lower()
        return all(word in lowered for word in self._filter_words) or _INNER_ESCAPE in payload

    def anywhere(self, text: str) -> Iterator[range]:
        return _occurrences(self._query, text)

    def exactly(self, text: str) -> Iterator[range]:
        """Not inside a longer word, or "cat" would be buried under every "concatenate"."""
        return (match for match in self.anywhere(text) if not _is_accidental(text, match))

    def loosely(self, text: str) -> Iterator[range]:
        """Whatever the case and the white space."""
        squeezed = _squeeze(text)
        if self._squeezed not in squeezed:
            return
        runs = [run.span() for run in _UNBROKEN.finditer(text)]
        squeezed_starts = list(accumulate((end - start for start, end in runs), initial=0))

        def in_text(position: int) -> int:
            run = bisect_right(squeezed_starts, position) - 1
            return runs[run][0] + position - squeezed_starts[run]

        for found in _occurrences(self._squeezed, squeezed):
            match = range(in_text(found.start), in_text(found.stop - 1) + 1)
            if not _is_accidental(text, match):
                yield match


def _squeeze(text: str) -> str:
    """Lower case with no white space. İ alone would become two characters, and Σ alone depends on its neighbours."""
    return "".join(text.replace("İ", "i").lower().replace("ς", "σ").split())


def _occurrences(needle: str, text: str) -> Iterator[range]:
    start = text.find(needle)
    while start >= 0:
        yield range(start, start + len(needle))
        start = text.find(needle, start + len(needle))


def _is_accidental(text: str, match: range) -> bool:
    """Whether a short match starts or ends inside a word."""
    if len(match) >= _DISTINCTIVE_CHARACTERS:
        return False
    return any(edge and _TWO_WORD_CHARACTERS.match(text, edge - 1) for edge in (match.start, match.stop))


class Branch:
    """A history as one look-up reads it, and which of its text the model lacks. No message is decoded twice."""

    def __init__(self, history: JoinedHistory, checkpoint: Checkpoint) -> None:
        self.history = history
        self.messages = history.messages
        self.reader = history.reader
        self._checkpoint = checkpoint
        self._sections: dict[int, list[Section]] = {}
        self._hidden: dict[Section, range] = {}
        # A recalled reply does not count, since its calls are quoted with their escapes.
        self._recalled = {
            passage.message
            for recalled in checkpoint.recalled.values()
            for passage in recalled.passages
            if passage.is_whole and history.messages[passage.message].role is not Role.ASSISTANT
        }

    def sections(self, index: int) -> list[Section]:
        if index not in self._sections:
            self._sections[index] = sections_of(self.reader.content(self.messages[index]), index)
        return self._sections[index]

    def sections_at(self, ref: Ref) -> list[Section]:
        """Empty for a result that the message does not have."""
        sections = self.sections(ref.message)
        if ref.result is None:
            return sections
        results = [section for section in sections if section.result]
        return results[ref.result - 1 : ref.result] if ref.result else []

    def hidden(self, section: Section) -> range:
        """From the first character that the model lacks to the last."""
        if section not in self._hidden:
            self._hidden.update(self._hidden_in(section.ref.message))
        return self._hidden[section]

    def _hidden_in(self, index: int) -> dict[Section, range]:
        checkpoint, sections = self._checkpoint, self.sections(index)
        whole = {section: range(len(section.text)) for section in sections}
        pin = checkpoint.pins.get(index)
        if conversation_of(index):
            return whole
        if index in self._recalled:
            return dict.fromkeys(sections, _NOTHING)
        if not checkpoint.is_hidden(index):
            lacks_results = pin is not None and pin.form is Form.WORDS
            return {section: whole[section] if lacks_results and section.result else _NOTHING for section in sections}

        is_forwarded = pin.form is Form.WHOLE if pin else index >= checkpoint.cut
        if not is_forwarded or index in checkpoint.pruned:
            return whole
        item = ADAPTERS[self.reader.protocol].shorten(
            self.messages[index].item(), Clip(checkpoint.shortened[index].keep)
        )
        shortened = sections_of(self.reader.read(item), index)
        if len(shortened) != len(sections):
            return whole
        return {full: _left_out(full.text, short.text) for full, short in zip(sections, shortened, strict=True)}


def _left_out(text: str, shortened: str) -> range:
    head = _agreeing(text, shortened)
    tail = _agreeing(reversed(text), reversed(shortened))
    return range(head, len(text) - tail)


def _agreeing(first: Iterable[str], second: Iterable[str]) -> int:
    """How many characters are the same before the first that differs."""
    return sum(takewhile(bool, map(eq, first, second)))
