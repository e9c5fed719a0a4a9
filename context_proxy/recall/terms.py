"""The words of a text, for an engine that splits at spaces and punctuation."""

import re

# Thai, Lao, Myanmar, Khmer, kana, Han and Hangul: written without spaces, or with endings joined on.
_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30fa\u30fc-\u30ff\u3400-\u9fff\uac00-\ud7af]+")
_WORD = re.compile("(?:[^\\W_]|[\u0300-\u036f\u0900-\u0963\u0966-\u0eff\u1000-\u109f\u1780-\u17d3])+")
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
_HIRAGANA = re.compile("[\u3040-\u309f]+")
_ASKS = re.compile(r"[?？吗呢]|\b(?:why|when|where|who|which|what|how|explain|elaborate|more)\b", re.IGNORECASE)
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


def indexable(text: str) -> str:
    """Scripts with no spaces become overlapping pairs of characters, which find a word without a dictionary."""
    if text.isascii():
        return text.replace("\0", " ")
    return _UNSPACED.sub(_pairs, _UNSTORABLE.sub(" ", text))


def _pairs(match: re.Match[str]) -> str:
    run = match.group()
    pairs = [run[index : index + 2] for index in range(max(len(run) - 1, 1))]
    # Many Chinese and Japanese words are a single character.
    return f" {' '.join(pairs + [sign for sign in run if len(run) > 1 and _is_han(sign)])} "


def _is_han(sign: str) -> bool:
    return (
        "\u3400" <= sign <= "\u9fff"
        and sign not in "的了是我你他她它们在有和就不也都这那吗呢吧啊什么个一为怎哪谢好何私"
    )


def subject_terms(text: str) -> list[str]:
    """The words that could tell one passage from another, each once."""
    words = dict.fromkeys(_WORD.findall(indexable(text).lower()))
    return [word for word in words if word not in _COMMON and len(word) < 80 and not _HIRAGANA.fullmatch(word)]


def asks(text: str) -> bool:
    return bool(_ASKS.search(text))
