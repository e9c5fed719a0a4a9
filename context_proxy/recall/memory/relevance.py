"""Whether a question is about anything in its user's memory.

A conversation's folded part is always about the question in some way. A user's other conversations are mostly about
something else, and among thousands of messages some word of any question can be found. So the best hit must account for
much of the question, and the more so the larger the memory is. A weak hit is enough if the question points to the past,
or to somebody or something that the memory knows: "Biscuit", or "my dog".
"""

import math
import re
from collections.abc import Sequence

from context_proxy.recall.keywords import plain_terms
from context_proxy.recall.query import RecallQuery
from context_proxy.recall.rank import Ranking
from context_proxy.recall.words import fold

# Shares of the question, as `Ranking.match` gives them. They were chosen on LoCoMo and `benchmarks.unrelated`.
_ENOUGH_FOR_EACH_DOUBLING = 0.055  # of the number of messages: half of the question at 500
_LEAST_ENOUGH, _MOST_ENOUGH = 0.2, 0.6
_ENOUGH_IF_PERSONAL = 0.12

_MOST_SUBJECTS = 8
_STEM_LETTERS = 5
_SEARCHED_BYTES = 4000  # of a hit, for a subject

_THE_PAST = re.compile(
    r"""\b(?: remember | remind | again | last\ time | (?:did|have|had|am|was|were|where\ do)\ (?:i|you|we)
            | (?:i|you|we)\ (?:said|told|mentioned|asked|suggested|recommended|discussed|talked|decided|agreed) )\b
        | 我的 | 我们 | 记得 | 上次 | 私の | 僕の | 前回""",
    re.IGNORECASE | re.VERBOSE,
)
_OWNED = re.compile(
    r"""\b(?: my | our | mein\w* | unser\w* | mon | ma | mes | notre | mis? | nuestr\w+ | meus? | minhas? | mi[oa]
            | mijn | мо[йяёеию]\w* | наш\w* | 내 | 제 | 우리 )\ (\w+(?:\ \w+)?)""",
    re.IGNORECASE | re.VERBOSE,
)
_INNER_WORD = re.compile(r"(?<=[\w,] )\w{3,}")


def best_match(rankings: Sequence[Ranking]) -> float:
    return max((ranking.match for ranking in rankings), default=0)


def is_relevant(query: RecallQuery, rankings: Sequence[Ranking], messages: int) -> bool:
    """`messages` is how many the memory has."""
    match = best_match(rankings)
    if match >= min(max(_ENOUGH_FOR_EACH_DOUBLING * math.log2(messages), _LEAST_ENOUGH), _MOST_ENOUGH):
        return True
    if match < _ENOUGH_IF_PERSONAL:
        return False
    names_a_speaker = any(ranking.source == "words" and ranking.favoured for ranking in rankings)
    return names_a_speaker or bool(_THE_PAST.search(query.question)) or _has_a_known_subject(query, rankings)


def _has_a_known_subject(query: RecallQuery, rankings: Sequence[Ranking]) -> bool:
    """A name is a word that has a capital letter both inside the question's sentence and in a hit."""
    names = [word for word in _INNER_WORD.findall(query.question) if word.istitle()][:_MOST_SUBJECTS]
    owned = [term[:_STEM_LETTERS] for term in plain_terms(" ".join(_OWNED.findall(query.question)))][:_MOST_SUBJECTS]
    if not names and not owned:
        return False
    hits = {query.path[passage.message] for ranking in rankings for passage in ranking.scores}
    text = b"\n".join([hit.payload[:_SEARCHED_BYTES] for hit in hits]).decode("utf-8", "replace")
    folded = fold(text) if owned else ""
    return any(name in text for name in names) or any(stem in folded for stem in owned)
