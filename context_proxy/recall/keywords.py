"""The words of a question that are worth searching for, and how much each one counts."""

import re
from itertools import pairwise
from typing import NamedTuple

from context_proxy.recall import forms
from context_proxy.recall.words import fold, parts_of, terms_of, words_of

_MOST_KEYWORDS = 96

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
    folders = words_of(" ".join(_FOLDERS.findall(text))) if "/" in text or "\\" in text else []
    words = words_of(_FOLDERS.sub(" ", text) if folders else text)

    found: dict[str, Keyword] = {}
    for place, word in enumerate(words):
        if word in _COMMON:
            continue  # half of most questions, and the rules below would drop them too
        for keyword in _keywords_in(word):
            if _has_subject(keyword.term) or (place and word in _NAMES):
                found.setdefault(keyword.term, keyword)
    for word in folders:
        for term in filter(_has_subject, terms_of(word)[:1]):
            found.setdefault(term, Keyword(term, word, _FOLDERS_WEIGHT / len(folders)))

    keywords = list(found.values())
    if len(keywords) > _MOST_KEYWORDS:
        # A long message tends to be pasted material, with the question before or after it.
        half = _MOST_KEYWORDS // 2
        keywords = keywords[:half] + keywords[-half:]
    folded = list(map(fold, words[:_MOST_KEYWORDS]))
    return Keywords(keywords, _joins(folded), is_english=not _ENGLISH.isdisjoint(folded))


def plain_terms(text: str) -> list[str]:
    """The terms that are words of their own, and not the joins of an identifier's parts."""
    return [keyword.term for keyword in keywords_of(text).words if not keyword.is_identifier]


def matching_words(question: str, text: str) -> list[str]:
    """The question's words that the text has too, in any form."""
    keywords = keywords_of(question)
    vocabulary = forms.Vocabulary()
    vocabulary.add(term for word in words_of(text) for term in terms_of(word))
    return [
        keyword.spelling
        for keyword in keywords.words
        if vocabulary.has_any_form(keyword.spelling, is_english=keywords.is_english)
    ]


def asks(text: str) -> bool:
    """Whether the text asks for something, as "And why?" does and "Thanks!" does not."""
    return bool(_ASKS.search(text))


def _keywords_in(word: str) -> list[Keyword]:
    terms, parts = terms_of(word), parts_of(word)
    if len(terms) < 2:
        return [Keyword(fold(part), part) for part in parts]
    whole = Keyword(terms[0], word, _IDENTIFIER_WEIGHT, is_identifier=True)
    return [whole, *(Keyword(fold(part), part, _PART_WEIGHT) for part in parts)]


def _has_subject(term: str) -> bool:
    return bool(term) and term not in _COMMON and not _HIRAGANA.fullmatch(term)


def _joins(words: list[str]) -> list[str]:
    """Of two and of three words. "a way" is not "away", so a join starts with a word that has a subject."""
    pairs = [first + second if _has_subject(first) and len(second) > 1 else "" for first, second in pairwise(words)]
    triples = [pair + third for pair, third in zip(pairs, words[2:], strict=False) if pair]
    return [*filter(None, pairs), *triples]
