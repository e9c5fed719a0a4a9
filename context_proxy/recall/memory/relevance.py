"""Whether a question is about anything in its user's memory.

A conversation's folded part is always about the question in some way. A user's other conversations are mostly about
something else, and among thousands of messages some word of any question can be found. So the best hit must account for
much of the question, and the more so the larger the memory is. A weak hit is enough if the question itself points to
the past, or has a name that the memory knows.
"""

import math
import re
from collections.abc import Sequence

from context_proxy.recall.query import RecallQuery
from context_proxy.recall.ranking import Ranking
from context_proxy.text import jsonio

# Shares of the question, as `Ranking.match` gives them. docs/memory.md says how they fare.
_ENOUGH_FOR_EACH_DOUBLING = 0.055  # of the number of messages: half of the question at 500
_LEAST_ENOUGH, _MOST_ENOUGH = 0.2, 0.6
_ENOUGH_IF_PERSONAL = 0.12
_MOST_NAMES = 8
_SEARCHED_BYTES = 4000  # of a hit, for a name

_INNER_WORD = re.compile(r"(?<=[\w,] )\w{3,}")
_PERSONAL = re.compile(
    r"""\b(?: my | mine | our | we | remember | remind | again | last\ time
            | (?:did|have|had|am|was|were|where\ do)\ (?:i|you)
            | (?:i|you)\ (?:said|told|mentioned|asked|suggested|recommended)
            | mein\w* | unser\w* | wir | mon | ma | mes | notre | nous | mi | mis | nuestr\w+ | meus? | minhas?
            | mi[oa] | mijn | мо[йяёеию]\w* | наш\w* )\b
        | 我的 | 我们 | 记得 | 上次 | 私の | 僕の | 前回 | 우리 | \b[내제]\s""",
    re.IGNORECASE | re.VERBOSE,
)


def best_match(rankings: Sequence[Ranking]) -> float:
    return max((ranking.match for ranking in rankings), default=0)


def is_relevant(query: RecallQuery, rankings: Sequence[Ranking], messages: int) -> bool:
    """`messages` is how many the memory has."""
    match = best_match(rankings)
    if match >= min(max(_ENOUGH_FOR_EACH_DOUBLING * math.log2(messages), _LEAST_ENOUGH), _MOST_ENOUGH):
        return True
    return match >= _ENOUGH_IF_PERSONAL and (bool(_PERSONAL.search(query.question)) or _has_a_name(query, rankings))


def _has_a_name(query: RecallQuery, rankings: Sequence[Ranking]) -> bool:
    """That of a speaker, or a word that has a capital letter both inside the question's sentence and in a hit."""
    if any(ranking.source == "words" and ranking.favoured for ranking in rankings):
        return True
    names = [jsonio.encode_text(word) for word in _INNER_WORD.findall(query.question) if word.istitle()][:_MOST_NAMES]
    hits = (query.path[passage.message] for ranking in rankings for passage in ranking.scores)
    return bool(names) and any(name in hit.payload[:_SEARCHED_BYTES] for hit in hits for name in names)
