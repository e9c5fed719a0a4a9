"""Seeded chat text. Word frequencies follow Zipf's law, so that a full-text index has real work to do."""

import random
import re
from functools import cache
from itertools import accumulate

from context_proxy.providers import catalog

STREAM_CHUNKS = 200
BYTES_PER_TOKEN = 5.4  # of a request made of this text, its JSON included
_VOCABULARY = 20_000
_MESSAGE_WORDS = (26, 33)  # about 30 to 40 tokens
_GRAMMAR = """
    the of and to a in I that it you is for was on with we my have this but be at as so not they are or from had an
    about what can if do all there when up out just would been will our some then more which were did how into also
"""


@cache
def _vocabulary() -> tuple[list[str], list[float]]:
    """The tokeniser's whole words, which it ranks by frequency. Every fifth is a compound, of several tokens."""
    encoding = catalog._encoding()
    tokens = map(encoding.decode_single_token_bytes, range(100_000))
    found = [token[1:].decode() for token in tokens if re.fullmatch(rb" [a-z]{4,}", token)]
    content = [word if rank % 5 else word + found[rank // 5] for rank, word in enumerate(found)]
    ranked = list(dict.fromkeys(_GRAMMAR.split() + content))[:_VOCABULARY]
    return ranked, list(accumulate(1 / rank for rank in range(1, len(ranked) + 1)))


def words(chance: random.Random, count: int) -> list[str]:
    ranked, weights = _vocabulary()
    return chance.choices(ranked, cum_weights=weights, k=count)


def sentence(chance: random.Random, mark: str, length: int = 0) -> str:
    return " ".join(words(chance, length or chance.randint(*_MESSAGE_WORDS))).capitalize() + mark


def question(chance: random.Random) -> str:
    """Only questions end with a question mark, which lets the provider find the last one without parsing."""
    return sentence(chance, "?")


def reply(asked: bytes, streamed: bool, is_retake: bool = False) -> str:
    """It follows from the end of the question alone, so a conversation is the same through every contender."""
    return sentence(random.Random(asked[-40:] + b"again" * is_retake), ".", STREAM_CHUNKS if streamed else 0)


def summary(prompt: str) -> str:
    """Filler of the length that the prompt asks for."""
    length = int(re.findall(r"(\d+) words", prompt)[-1])
    return sentence(random.Random(prompt), ".", length)
