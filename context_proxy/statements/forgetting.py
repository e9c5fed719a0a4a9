"""What a person means by "forget what I said about my sister's illness"."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from context_proxy.statements import cues
from context_proxy.statements.find import Sentence

_STEM_LETTERS = 5
_MOST_TERMS = 12
_FRAME = re.compile(
    r"\b(?:please|about|earlier|before|just|now|ever|thanks?|me|sobre|sur|über|gesagt|habe|bitte)\b|'s\b"
)
_EVERYTHING = re.compile(r"\b(?:everything|all)\b")
_NARROWED = re.compile(r"\babout (?!me\b|everything\b|all\b)")  # a pronoun or a quotation gives no stem


class Forgetting(NamedTuple):
    stems: tuple[str, ...]  # of its subject. With none, it means the person's message before
    is_total: bool = False

    def matches(self, folded_texts: Sequence[str]) -> list[int]:
        """The places of the texts that have most of its subject's words, and at least half of them."""
        if self.is_total:
            return list(range(len(folded_texts)))
        starts = [re.compile(rf"(?<![a-z]){re.escape(stem)}") for stem in self.stems]
        counts = [sum(bool(start.search(text)) for start in starts) for text in folded_texts]
        least = max(*counts, (len(starts) + 1) // 2, 1)
        return [place for place, count in enumerate(counts) if count >= least]


def forgetting_in(sentences: Sequence[Sentence], terms_of: Callable[[str], list[str]]) -> Forgetting | None:
    """`terms_of` gives the words of a text that are worth searching for."""
    for sentence in sentences:
        if match := cues.FORGET.search(sentence.words):
            subject = re.split(r"[,;]| and (?:tell|give|let|just|start|help)\b", sentence.words[match.end() :])[0]
            stems = dict.fromkeys(term[:_STEM_LETTERS] for term in terms_of(_FRAME.sub(" ", subject)))
            is_total = not stems and bool(_EVERYTHING.search(match[0])) and not _NARROWED.search(match[0] + subject)
            return Forgetting(tuple(stems)[:_MOST_TERMS], is_total)
    return None
