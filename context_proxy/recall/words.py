"""The words of a text as a search sees them: its terms, a question's keywords, and the other forms of a word.

Passages and questions are treated alike:

- A term is in lower case and has no accents: "Straße" gives "strasse", and "Málaga" gives "malaga".
- An identifier gives its parts, and their join: `maxUploadSize` and `max_upload_size` both give "maxuploadsize",
  "max", "upload" and "size". `_format` gives "_format" and "format".
- Text in a script with no spaces gives overlapping pairs of characters, which find a word without a dictionary:
  "护照号码" gives "护照", "照号" and "号码".
"""

import re
import sys
import threading
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from itertools import chain, pairwise
from typing import Any, NamedTuple

import snowballstemmer

# Scripts that are written without spaces, or with endings joined on to their words.
_UNSPACED_RUN = re.compile(
    "["
    "\u0e00-\u0eff"  # Thai and Lao
    "\u1000-\u109f"  # Myanmar
    "\u1780-\u17ff"  # Khmer
    "\u3040-\u30fa\u30fc-\u30ff"  # kana, without the middle dot that separates words
    "\u3400-\u9fff"  # Han
    "\uac00-\ud7af"  # Hangul
    "]+"
)

# Marks that people write or leave out as they please.
_OPTIONAL_MARKS = (
    "\u0300-\u036f"  # accents
    "\u0591-\u05bd\u05bf\u05c1\u05c2\u05c4\u05c5\u05c7"  # Hebrew vowel points
    "\u0640\u064b-\u065f\u0670"  # Arabic vowel signs and hamza, and the stroke that stretches a word
)
_OPTIONAL_MARK = re.compile(f"[{_OPTIONAL_MARKS}]")

# Python does not count combining marks as letters, so the scripts that rely on them are added.
_WORD = re.compile(
    rf"[\w{_OPTIONAL_MARKS}"
    "\u0900-\u0963\u0966-\u0eff"  # Devanagari to Lao, without the two dandas that end a sentence
    "\u1000-\u109f"  # Myanmar
    "\u1780-\u17d3"  # Khmer, without its punctuation
    "]+"
)
# Underscores, the U in maxUpload, and the S in HTTPServer. "URLs" stays whole.
_PART_BOUNDARY = re.compile(r"_+|(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")

# Letters that Unicode does not relate to their plain form: Turkish, Polish and Nordic ones, the Hebrew letters that
# change at the end of a word, and the Persian and Arabic spellings of the same two letters.
_PLAIN_LETTERS = str.maketrans("ıłøđךםןףץیىک", "ilodכמנפצييك")

# What stands before the name in a definition, in the widely used programming languages.
DEFINING_WORDS = (
    *("def", "class", "function", "func", "fn", "fun", "sub", "struct", "enum", "interface", "trait", "type"),
    *("module", "const", "let", "var", "val", "define"),
)

_KOREAN_PARTICLES = "은는이가을를에의도와과로"
_COMMON_HAN = frozenset("的了是我你他她它们在有和就不也都这那吗呢吧啊什么个一为怎哪谢好何私")
_LONGEST_WORD = 80  # a round figure: anything longer is taken for encoded data
_PLAIN_WORD = re.compile(f"[a-z]{{1,{_LONGEST_WORD}}}")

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
_PAIRED_SCRIPTS = ("CJK", "HIRAGANA", "KATAKANA", "HANGUL", "THAI", "LAO", "MYANMAR", "KHMER")  # indexed in pairs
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
_ENDING_LETTERS = 3  # that choose a bucket; no shorter ending is searched for

_MOST_KEYWORDS = 96
_START_LETTERS = 5

# An identifier counts for more than the same words in prose. Its parts are there for when it is spelt otherwise.
_IDENTIFIER_WEIGHT = 2.0
_PART_WEIGHT = 0.7
# Most of the files in a conversation share their folders, so all the folders of a path count as little as this.
_FOLDERS_WEIGHT = 0.5
_FOLDERS = re.compile(r"(?<![\w.~:/\\-])[\w.~:/\\-]*[/\\](?=[\w.-]*\w\.[A-Za-z]\w{0,5}\b)")

_HIRAGANA = re.compile("[\u3040-\u309f]+")  # on its own, it mostly spells particles and endings
_ASKS = re.compile(r"[?？؟吗呢]|\b(?:why|when|where|who|which|what|how|explain|elaborate|more)\b", re.IGNORECASE)

# Words that say nothing of a subject. Those of other languages get little weight from being in most passages.
_COMMON_WORDS = """
    a about after again all also am an and any are as at be because been before being both but by can could d did didn
    do does doesn doing don during each earlier else for from had has have having he her here hers him his how i if in
    into is isn it its just ll m may me might more most much my no nor not now of off ok okay on once only or other our
    out over own please re really remember remind s said same say she should so some such sure t tell than thank thanks
    that the their them then there these they this those through to told too up us ve very was wasn we were what when
    where which while who whom whose why will with would yeah yes you your explain elaborate hello hi continue go great
    good cool nice
    什么 怎么 为什 我们 你们 他们 这个 那个 一个 是什 我的 你的 的是 谢谢 多少 哪里 可以 好的
"""
_COMMON = frozenset(_COMMON_WORDS.split())
_NAMES = frozenset(("May", "Will", "Don", "US", "IT"))  # common words, unless they are written so within a sentence
# Those that show a question to be in English: not the shortest ones, nor any that is a word in a neighbouring language.
_NOT_ONLY_ENGLISH = """
    all also are been but can continue cool don for had has have her here his may more most nice nor not okay once over
    same such sure too was will
"""
_ENGLISH = frozenset(word for word in _COMMON if word.isascii() and len(word) > 2) - set(_NOT_ONLY_ENGLISH.split())


class Keyword(NamedTuple):
    term: str
    spelling: str  # as it was written, which stemmers need
    weight: float = 1.0
    is_identifier: bool = False


class Keywords(NamedTuple):
    words: list[Keyword]
    joins: list[str]  # of adjacent words, which may be one word in a passage: "user name" for `userName`
    is_english: bool


def keywords_of(text: str) -> Keywords:
    """Each term once, in the text's order."""
    folders = _words_of(" ".join(_FOLDERS.findall(text))) if "/" in text or "\\" in text else []
    words = _words_of(_FOLDERS.sub(" ", text) if folders else text)

    found: dict[str, Keyword] = {}
    for place, word in enumerate(words):
        if word in _COMMON:
            continue  # half of most questions, and the rules below would drop them too
        if _PLAIN_WORD.fullmatch(word):  # most of the rest, and those rules would find the same
            if word not in found:
                found[word] = Keyword(word, word)
            continue
        for keyword in _keywords_in(word):
            if _has_subject(keyword.term) or (place and word in _NAMES):
                found.setdefault(keyword.term, keyword)
    for word in folders:
        for term in filter(_has_subject, _terms_of(word)[:1]):
            found.setdefault(term, Keyword(term, word, _FOLDERS_WEIGHT / len(folders)))

    keywords = list(found.values())
    if len(keywords) > _MOST_KEYWORDS:
        # A long message tends to be pasted material, with the question before or after it.
        half = _MOST_KEYWORDS // 2
        keywords = keywords[:half] + keywords[-half:]
    folded = list(map(str.lower if text.isascii() else fold, words[:_MOST_KEYWORDS]))
    return Keywords(keywords, _joins(folded), is_english=not _ENGLISH.isdisjoint(folded))


def plain_terms(text: str) -> list[str]:
    """The terms that are words of their own, and not the joins of an identifier's parts."""
    return [keyword.term for keyword in keywords_of(text).words if not keyword.is_identifier]


def term_starts(text: str) -> list[str]:
    """The first letters of each plain term, which find it whatever its ending."""
    return [term[:_START_LETTERS] for term in plain_terms(text)]


def matching_words(question: str, text: str) -> list[str]:
    """The question's words that the text has too, in any form."""
    keywords = keywords_of(question)
    vocabulary = Vocabulary()
    vocabulary.add(term for word in _words_of(text) for term in _terms_of(word))
    return [
        keyword.spelling
        for keyword in keywords.words
        if vocabulary.has_any_form(keyword.spelling, is_english=keywords.is_english)
    ]


def asks(text: str) -> bool:
    """Whether the text asks for something, as "And why?" does and "Thanks!" does not."""
    return bool(_ASKS.search(text))


def _keywords_in(word: str) -> list[Keyword]:
    terms, parts = _terms_of(word), _parts_of(word)
    if len(terms) < 2:
        return [Keyword(fold(part), part) for part in parts]
    whole = Keyword(terms[0], word, _IDENTIFIER_WEIGHT, is_identifier=True)
    return [whole, *(Keyword(fold(part), part, _PART_WEIGHT) for part in parts)]


def _has_subject(term: str) -> bool:
    return bool(term) and term not in _COMMON and (term.isascii() or not _HIRAGANA.fullmatch(term))


def _joins(words: list[str]) -> list[str]:
    """Of two and of three words. "a way" is not "away", so a join starts with a word that has a subject."""
    pairs = [first + second if _has_subject(first) and len(second) > 1 else "" for first, second in pairwise(words)]
    triples = [pair + third for pair, third in zip(pairs, words[2:], strict=False) if pair]
    return [*filter(None, pairs), *triples]


# Terms.


def analyse(texts: Iterable[str]) -> tuple[list[list[str]], list[str]]:
    """Each text as its terms, and the terms of them all in order of appearance."""
    words = [_words_of(text) for text in texts]
    distinct = dict.fromkeys(chain.from_iterable(words))  # each word is worked on only once
    is_plain = _PLAIN_WORD.fullmatch
    spelt = {word: [word] if is_plain(word) else _terms_of(word) for word in distinct}
    analysed = [list(chain.from_iterable(map(spelt.__getitem__, of_text))) for of_text in words]
    return analysed, list(dict.fromkeys(chain.from_iterable(spelt.values())))


def _words_of(text: str) -> list[str]:
    """As they are written."""
    if not text.isascii():
        text = _UNSPACED_RUN.sub(_as_pairs, unicodedata.normalize("NFKC", text))
    return _WORD.findall(text)


def _terms_of(word: str) -> list[str]:
    """The whole word comes first."""
    if _PLAIN_WORD.fullmatch(word):
        return [word]  # most words, and the rules below would find the same
    parts = [term for term in map(fold, _parts_of(word)) if term]
    if len(parts) > 1:
        return ["".join(parts), *parts]
    # `_format` and `__iter__` are names in code, but _this_ is emphasis.
    is_private = word.startswith("__") or (word.startswith("_") and not word.endswith("_"))
    return [f"_{parts[0]}", *parts] if parts and is_private else parts


def _parts_of(word: str) -> list[str]:
    """The words that an identifier is made of, as they are written. Any other word is its own only part."""
    if len(word) > _LONGEST_WORD:
        return []
    if "_" not in word and word[1:].islower():
        return [word]
    return [part for part in _PART_BOUNDARY.split(word) if part]


def fold(text: str) -> str:
    """Without case or accents."""
    if text.isascii():
        return text.lower()
    bare = _OPTIONAL_MARK.sub("", unicodedata.normalize("NFD", text.casefold()))
    return unicodedata.normalize("NFC", bare).translate(_PLAIN_LETTERS)


def index_stems(terms: list[str]) -> list[str]:
    """What the index files each term under. Porter's rules suit English, and leave most other words alone."""
    stems: list[str] = _stemmers.porter.stemWords(terms)
    return [stem if len(term) >= _SHORTEST_STEM else term for term, stem in zip(terms, stems, strict=True)]


def _as_pairs(match: re.Match[str]) -> str:
    run = match.group()
    if len(run) == 1:
        return f" {run} "
    pairs = [run[index : index + 2] for index in range(len(run) - 1)]
    # Many Chinese, Japanese and Korean words are a single character, so those are terms as well.
    singles = [character for character in run if _is_uncommon_han(character)]
    if len(run) <= 3 and run[1] in _KOREAN_PARTICLES:
        singles.append(run[0])
    return f" {' '.join(pairs + singles)} "


def _is_uncommon_han(character: str) -> bool:
    return "\u3400" <= character <= "\u9fff" and character not in _COMMON_HAN


# Other forms.


class Vocabulary:
    """The terms of an index, and the other forms of a question's word among them: endings, articles, compounds.

    Nobody says which language a conversation is in, and many mix two. So passages are indexed as they were written, and
    the question's words are compared with the vocabulary instead. A word is stemmed by every Snowball stemmer of its
    script. Two words are then forms of each other if

    - they share a stem: "собаке" and "собакой", "libro" and "libri";
    - only their last few letters differ: "arabası" and "arabamın"; or
    - a long enough stem of one is inside the other: "Kündigung" and "gekündigt", "Vertrag" and "Mietvertrag".

    With so many stemmers some matches are false, so another form counts for less than the word itself. The index stems
    English by itself, and an English word gets only the last rule, in a stricter form.
    """

    def __init__(self) -> None:
        # One term on each line of a string, which is small, and the quickest thing to search within. There are two sets
        # of such strings, by a term's first letter and by its ending, since most searches know one of those.
        self._by_start = ["\n"] * _BUCKETS
        self._by_end = ["\n"] * _BUCKETS

    @property
    def memory_bytes(self) -> int:
        return 2 * sum(map(sys.getsizeof, self._by_start))

    def known(self, terms: Iterable[str]) -> list[str]:
        """Those of these terms that it has."""
        return [term for term in terms if f"\n{term}\n" in self._by_end[hash(term[-_ENDING_LETTERS:]) % _BUCKETS]]

    def add(self, terms: Iterable[str]) -> None:
        """Their order is kept, since it decides which are seen of a fragment that very many terms hold."""
        new = dict.fromkeys(terms)
        for term in self.known(new):
            del new[term]
        starts, ends = [ord(term[0]) for term in new], [hash(term[-_ENDING_LETTERS:]) for term in new]
        for buckets, keys in ((self._by_start, starts), (self._by_end, ends)):
            lines: defaultdict[int, list[str]] = defaultdict(list)
            for term, key in zip(new, keys, strict=True):
                lines[key % _BUCKETS].append(term)
            for bucket, added in lines.items():
                buckets[bucket] += "\n".join([*added, ""])

    def has_any_form(self, word: str, *, is_english: bool) -> bool:
        term, stem_of = fold(word), _stemmers.english.stemWord
        stem = stem_of(term)
        has_same_stem = stem in map(stem_of, self._having("\n" + stem[: max(len(stem) - 1, 1)]))
        return has_same_stem or bool(self.known([term]) or self.other_forms(word, is_english=is_english))

    def other_forms(self, word: str, *, is_english: bool) -> list[str]:
        """`word` is as it was written, with its accents. The forms are terms, the closest in length first."""
        term = fold(word)
        if not term.isalpha() and any(map(str.isdigit, term)):
            return []
        if is_english and term.isascii():
            return self._english_forms(term)
        script = _script_of(term)
        if script in _PAIRED_SCRIPTS:
            return []

        stems = {stem for stem in _stems(word.casefold(), script) if len(stem) >= _SHORTEST_STEM or stem == term}
        candidates = {other for fragment in _fragments(term, stems, script) for other in self._having(fragment)}
        forms = (
            other for other in _closest(candidates, term)[:_MOST_CANDIDATES] if _are_related(term, stems, other, script)
        )
        return list(forms)[:_MOST_FORMS]

    def _english_forms(self, term: str) -> list[str]:
        """Such as "painter" for "painting", "allergies" for "allergic", and "kickboxing" for "boxing"."""
        stem_of = _stemmers.english.stemWord
        stem = stem_of(term)
        found = []
        if len(stem) > _SHORTEST_ENGLISH_INNER_STEM:
            # Besides longer words, a shorter one that this one is derived from.
            starts, inner = self._having("\n" + stem[:_SHORTEST_ENGLISH_INNER_STEM]), stem[:-2]
            found = [other for other in starts if inner in other]
            if len(starts) == _MOST_OCCURRENCES:
                found += self._having("\n" + stem)
        elif len(stem) >= _SHORTEST_INNER_STEM:
            found = self._having("\n" + stem)
        if len(term) >= _SHORTEST_ENGLISH_INNER_STEM:
            found += self._having(term + "\n")
        forms = {other for other in found if other != term and stem_of(other) != stem}
        return _closest(forms, term)[:_MOST_FORMS] if forms else []

    def _having(self, fragment: str) -> list[str]:
        """The terms that hold a fragment. A line break in it stands for the start or the end of a term."""
        if fragment[0] == "\n":
            lines = self._by_start[ord(fragment[1]) % _BUCKETS if fragment != "\n" else 0]
        elif fragment[-1] == "\n":
            lines = self._by_end[hash(fragment[-_ENDING_LETTERS - 1 : -1]) % _BUCKETS]
        else:
            lines = "".join([bucket for bucket in self._by_start if fragment in bucket])
        found: list[str] = []
        place = lines.find(fragment)
        while place >= 0 and len(found) < _MOST_OCCURRENCES:
            start, end = lines.rfind("\n", 0, place + 1) + 1, lines.find("\n", place + 1)
            found.append(lines[start:end])
            place = lines.find(fragment, end)
        return found


def _script_of(term: str) -> str:
    return unicodedata.name(term[0], "").partition(" ")[0].partition("-")[0] if term else ""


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


def _stemmer(name: str) -> Any:
    stemmer = snowballstemmer.stemmer(name)
    stemmer.maxCacheSize = 0  # so that no one's words outlive a delete
    return stemmer


class _Stemmers(threading.local):
    """A stemmer may not be shared between threads."""

    def __init__(self) -> None:
        self.by_language = {name: _stemmer(name) for names in _LANGUAGES.values() for name in names}
        self.english = self.by_language["english"]
        self.porter = _stemmer("porter")


_stemmers = _Stemmers()
