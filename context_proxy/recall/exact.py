"""Finding a query's own characters in a text. Each matcher takes time in proportion to the text, whatever the query."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterator
from itertools import accumulate

Matcher = Callable[[str], Iterator[range]]

_ASCII_WORD = re.compile(r"[A-Za-z0-9]+")
_TWO_WORD_CHARACTERS = re.compile(r"[A-Za-z0-9]{2}")
_UNBROKEN = re.compile(r"\S+")
_DISTINCTIVE_CHARACTERS = 24  # about four words
_FILTER_WORDS = 3
# A call's arguments are JSON inside JSON, and the inner one may spell any character as an escape.
_INNER_ESCAPE = b"\\\\u00"


class Needle:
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
