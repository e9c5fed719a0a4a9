"""Turns text into terms for a search engine that splits at spaces and punctuation.

Such an engine would take a whole Chinese or Thai sentence for one word. So text in those scripts is rewritten as
overlapping pairs of characters, which find a word without a dictionary: "护照号码" gives "护照", "照号" and
"号码". Passages and questions are rewritten alike. A question also loses the words that nearly any passage has.
"""

import re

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

# Letters and digits. Python does not count combining marks among those, so the scripts that rely on them are added.
_WORD = re.compile(
    r"(?:[^\W_]|["
    "\u0300-\u036f"  # combining accents
    "\u0900-\u0963\u0966-\u0eff"  # Devanagari to Lao, without the two dandas that end a sentence
    "\u1000-\u109f"  # Myanmar
    "\u1780-\u17d3"  # Khmer, without its punctuation
    "])+"
)

_UNSTORABLE = re.compile("[\0\ud800-\udfff]")  # NULs and lone surrogates, which SQLite's text cannot safely hold
_HIRAGANA = re.compile("[\u3040-\u309f]+")  # on its own, it mostly spells particles and endings
_ASKS = re.compile(r"[?？吗呢]|\b(?:why|when|where|who|which|what|how|explain|elaborate|more)\b", re.IGNORECASE)

_WORD_LENGTH_LIMIT = 80  # a round figure: anything so long is taken for encoded data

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
_COMMON_HAN = frozenset("的了是我你他她它们在有和就不也都这那吗呢吧啊什么个一为怎哪谢好何私")


def indexable(text: str) -> str:
    """The text as the engine should see it."""
    if text.isascii():
        return text.replace("\0", " ")
    return _UNSPACED_RUN.sub(_as_pairs, _UNSTORABLE.sub(" ", text))


def _as_pairs(match: re.Match[str]) -> str:
    run = match.group()
    if len(run) == 1:
        return f" {run} "
    pairs = [run[index : index + 2] for index in range(len(run) - 1)]
    # Many Chinese and Japanese words are a single character, so those are terms as well.
    singles = [character for character in run if _is_uncommon_han(character)]
    return f" {' '.join(pairs + singles)} "


def _is_uncommon_han(character: str) -> bool:
    return "\u3400" <= character <= "\u9fff" and character not in _COMMON_HAN


def subject_terms(text: str) -> list[str]:
    """The words that could tell one passage from another, each once and in their order."""
    words = dict.fromkeys(_WORD.findall(indexable(text).lower()))
    return [
        word
        for word in words
        if word not in _COMMON and len(word) < _WORD_LENGTH_LIMIT and not _HIRAGANA.fullmatch(word)
    ]


def asks(text: str) -> bool:
    """Whether the text asks for something, as "And why?" does and "Thanks!" does not."""
    return bool(_ASKS.search(text))


def matching_words(question: str, text: str) -> list[str]:
    """The question's words that the text has too, in the question's order."""
    known = set(subject_terms(text))
    return [word for word in subject_terms(question) if word in known]
