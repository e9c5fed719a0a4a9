"""Turns text into the terms of a word search. Passages and questions are treated alike.

- A term is in lower case and has no accents: "Straße" gives "strasse", and "Málaga" gives "malaga".
- An identifier gives its parts, and their join: `maxUploadSize` and `max_upload_size` both give "maxuploadsize",
  "max", "upload" and "size". `_format` gives "_format" and "format".
- Text in a script with no spaces gives overlapping pairs of characters, which find a word without a dictionary:
  "护照号码" gives "护照", "照号" and "号码".
"""

import re
import unicodedata
from collections.abc import Iterable
from itertools import chain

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


def words_of(text: str) -> list[str]:
    """As they are written."""
    if not text.isascii():
        text = _UNSPACED_RUN.sub(_as_pairs, unicodedata.normalize("NFKC", text))
    return _WORD.findall(text)


def parts_of(word: str) -> list[str]:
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


def terms_of(word: str) -> list[str]:
    """The whole word comes first."""
    if word.isascii() and word.isalpha() and word.islower() and len(word) <= _LONGEST_WORD:
        return [word]  # most words, and the rules below would find the same
    parts = [term for term in map(fold, parts_of(word)) if term]
    if len(parts) > 1:
        return ["".join(parts), *parts]
    # `_format` and `__iter__` are names in code, but _this_ is emphasis.
    is_private = word.startswith("__") or (word.startswith("_") and not word.endswith("_"))
    return [f"_{parts[0]}", *parts] if parts and is_private else parts


def analyse(texts: Iterable[str]) -> tuple[list[list[str]], list[str]]:
    """Each text as its terms, and the terms of them all in order of appearance."""
    words = [words_of(text) for text in texts]
    distinct = dict.fromkeys(chain.from_iterable(words))  # each word is worked on only once
    spelt = {word: terms_of(word) for word in distinct}
    analysed = [list(chain.from_iterable(map(spelt.__getitem__, of_text))) for of_text in words]
    return analysed, list(dict.fromkeys(chain.from_iterable(spelt.values())))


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
