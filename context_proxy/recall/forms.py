"""The other forms of a question's word that a conversation has: endings, attached articles, compounds.

Nobody says which language a conversation is in, and many mix two. So passages are indexed as they were written, and the
question's words are compared with the conversation's vocabulary instead. A word is stemmed by every Snowball stemmer of
its script. Two words are then forms of each other if

- they share a stem: "собаке" and "собакой", "libro" and "libri";
- only their last few letters differ: "arabası" and "arabamın"; or
- a long enough stem of one is inside the other: "Kündigung" and "gekündigt", "Vertrag" and "Mietvertrag".

With so many stemmers some matches are false, so another form counts for less than the word itself. The index stems
English by itself, and an English word gets only the last rule, in a stricter form.
"""

import re
import sys
import threading
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import snowballstemmer

from context_proxy.recall.words import fold

# By the first word of a letter's Unicode name.
_LANGUAGES = {
    "LATIN": (
        *("english", "german", "dutch", "swedish", "danish", "french", "spanish", "portuguese", "italian"),
        *("romanian", "polish", "czech", "finnish", "hungarian", "turkish", "indonesian"),
    ),
    "CYRILLIC": ("russian", "serbian"),
    "GREEK": ("greek",),
    "ARABIC": ("arabic", "persian"),
    "DEVANAGARI": ("hindi", "nepali"),
    "TAMIL": ("tamil",),
    "ARMENIAN": ("armenian",),
}
_SEMITIC_SCRIPTS = ("ARABIC", "HEBREW")  # words have no written vowels, and articles are attached in front
_PAIRED_SCRIPTS = ("CJK", "HIRAGANA", "KATAKANA", "HANGUL", "THAI", "LAO", "MYANMAR", "KHMER")  # see terms.py
# Snowball has no Hebrew. These are the attached conjunctions, prepositions and article, and the usual endings.
_HEBREW_PREFIXES = re.compile("[וש]?[בלמכ]?ה?")
_HEBREW_ENDING = re.compile("(?:ימ|ות|[התיו])$")

# Letters. Shorter stems than these match too many unrelated words.
_SHORTEST_STEM = 3
_SHORTEST_INNER_STEM = 4
_SHORTEST_ENGLISH_INNER_STEM = 5
_SHORTEST_SHARED_START = 5
_LONGEST_ENDING = 3
_LETTERS_TO_LOSE_ONE = 5  # a word this long is also tried without its last letter

_MOST_CANDIDATES = 48  # compared with one word, the closest in length first
_MOST_OCCURRENCES = 400  # of one fragment
_MOST_FORMS = 12
_BUCKETS = 32


def _stemmer(name: str) -> Any:
    stemmer = snowballstemmer.stemmer(name)
    stemmer.maxCacheSize = 0  # so that no one's words outlive a delete
    return stemmer


class _Stemmers(threading.local):
    """A stemmer may not be shared between threads."""

    def __init__(self) -> None:
        self.by_language = {name: _stemmer(name) for names in _LANGUAGES.values() for name in names}
        self.porter = _stemmer("porter")


_stemmers = _Stemmers()


def index_stems(terms: list[str]) -> list[str]:
    """What the index files each term under. Porter's rules suit English, and leave most other words alone."""
    stems: list[str] = _stemmers.porter.stemWords(terms)
    return [stem if len(term) >= _SHORTEST_STEM else term for term, stem in zip(terms, stems, strict=True)]


class Vocabulary:
    """Terms are kept one on each line of a string, which is small, and the quickest thing to search within.

    There are two sets of such strings, by a term's first letter and by its last, since most searches know one of those.
    """

    def __init__(self) -> None:
        self._by_start = ["\n"] * _BUCKETS
        self._by_end = ["\n"] * _BUCKETS

    def __contains__(self, term: str) -> bool:
        return f"\n{term}\n" in self._by_start[_bucket(term[:1])]

    @property
    def memory_bytes(self) -> int:
        return 2 * sum(map(sys.getsizeof, self._by_start))

    def add(self, terms: Iterable[str]) -> None:
        """Their order is kept, since it decides which are seen of a fragment that very many terms hold."""
        new = [term for term in dict.fromkeys(terms) if term not in self]
        for buckets, letter in ((self._by_start, 0), (self._by_end, -1)):
            lines: defaultdict[int, list[str]] = defaultdict(list)
            for term in new:
                lines[_bucket(term[letter])].append(term)
            for bucket, added in lines.items():
                buckets[bucket] += "\n".join([*added, ""])

    def has_any_form(self, word: str, *, is_english: bool) -> bool:
        term = fold(word)
        stem = _english_stem(term)
        has_same_stem = any(
            _english_stem(other) == stem for other in self._having("\n" + stem[: max(len(stem) - 1, 1)])
        )
        return term in self or has_same_stem or bool(self.other_forms(word, is_english=is_english))

    def other_forms(self, word: str, *, is_english: bool) -> list[str]:
        """`word` is as it was written, with its accents. The forms are terms, the closest in length first."""
        term = fold(word)
        script = _script_of(term)
        if script in _PAIRED_SCRIPTS or any(map(str.isdigit, term)):
            return []
        if is_english and term.isascii():
            return _closest(self._english_forms(term), term)[:_MOST_FORMS]

        stems = {stem for stem in _stems(word.casefold(), script) if len(stem) >= _SHORTEST_STEM or stem == term}
        candidates = {other for fragment in _fragments(term, stems, script) for other in self._having(fragment)}
        forms = (
            other for other in _closest(candidates, term)[:_MOST_CANDIDATES] if _are_related(term, stems, other, script)
        )
        return list(forms)[:_MOST_FORMS]

    def _english_forms(self, term: str) -> set[str]:
        """Such as "painter" for "painting", "allergies" for "allergic", and "kickboxing" for "boxing"."""
        stem = _english_stem(term)
        found: set[str] = set()
        if len(stem) >= _SHORTEST_INNER_STEM:
            found.update(self._having("\n" + stem))
        if len(term) >= _SHORTEST_ENGLISH_INNER_STEM:
            found.update(self._having(term + "\n"))
        if len(stem) > _SHORTEST_ENGLISH_INNER_STEM:
            # A shorter word that this one is derived from.
            starts = self._having("\n" + stem[:_SHORTEST_ENGLISH_INNER_STEM])
            found.update(other for other in starts if stem[:-2] in other)
        return {other for other in found if _english_stem(other) != stem}

    def _having(self, fragment: str) -> Iterator[str]:
        """The terms that hold a fragment. A line break in it stands for the start or the end of a term."""
        if fragment[0] == "\n":
            lines = self._by_start[_bucket(fragment[1:2])]
        elif fragment[-1] == "\n":
            lines = self._by_end[_bucket(fragment[-2])]
        else:
            lines = "".join([bucket for bucket in self._by_start if fragment in bucket])
        end = 0
        for _ in range(_MOST_OCCURRENCES):
            place = lines.find(fragment, end)
            if place < 0:
                return
            start, end = lines.rfind("\n", 0, place + 1) + 1, lines.find("\n", place + 1)
            yield lines[start:end]


def _bucket(letter: str) -> int:
    return ord(letter) % _BUCKETS if letter else 0


def _script_of(term: str) -> str:
    return unicodedata.name(term[0], "").partition(" ")[0].partition("-")[0] if term else ""


def _english_stem(term: str) -> str:
    stem: str = _stemmers.by_language["english"].stemWord(term)
    return stem


def _stems(word: str, script: str) -> set[str]:
    """The word itself is among them."""
    term = fold(word)
    stemmed = {_stemmers.by_language[language].stemWord(word) for language in _LANGUAGES.get(script, ())}
    stems = {term, *map(fold, stemmed)}
    if script == "HEBREW":
        stems |= _hebrew_stems(term)
    if len(term) >= _LETTERS_TO_LOSE_ONE:
        stems.add(term[:-1])
    return stems


def _hebrew_stems(term: str) -> set[str]:
    """A letter that could be a prefix may also be the word's own, so each reading gives a stem."""
    rests = {term[start:] for start in range(len(term)) if _HEBREW_PREFIXES.fullmatch(term, 0, start)}
    return rests | {_HEBREW_ENDING.sub("", rest) for rest in rests}


def _fragments(term: str, stems: set[str], script: str) -> set[str]:
    """A related term holds one of these: a stem of this one, or the first letters of its own stem."""
    if script in _SEMITIC_SCRIPTS:
        return stems | _stretches(term, _SHORTEST_STEM)
    own = {stem if len(stem) >= _SHORTEST_INNER_STEM else "\n" + stem for stem in stems}
    return own | {"\n" + stretch for stretch in _stretches(term, _SHORTEST_INNER_STEM)}


def _stretches(term: str, letters: int) -> set[str]:
    return {term[start : start + letters] for start in range(len(term) - letters + 1)}


def _are_related(term: str, stems: set[str], other: str, script: str) -> bool:
    other_stems = _stems(other, script)
    return (
        not stems.isdisjoint(other_stems)
        or _differ_only_at_end(term, other)
        or any(_is_inside(stem, other, script) for stem in stems)
        or any(_is_inside(stem, term, script) for stem in other_stems)
    )


def _differ_only_at_end(term: str, other: str) -> bool:
    """For the chains of endings that stemmers give up on, and for languages that have no stemmer."""
    shared = max(_SHORTEST_SHARED_START, max(len(term), len(other)) - _LONGEST_ENDING)
    return len(term) >= shared and term[:shared] == other[:shared]


def _is_inside(stem: str, term: str, script: str) -> bool:
    if script in _SEMITIC_SCRIPTS:
        return len(stem) >= _SHORTEST_STEM and stem in term
    is_rhyme = script == "LATIN" and term.find(stem) == 1  # one letter is seldom a prefix: "rain" and "train"
    return len(stem) >= _SHORTEST_INNER_STEM and stem in term and not is_rhyme


def _closest(terms: set[str], term: str) -> list[str]:
    return sorted(terms - {term}, key=lambda other: (abs(len(other) - len(term)), other))
