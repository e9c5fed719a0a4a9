"""Search by date: a question that names a day finds what arrived on it, whatever the words."""

from collections.abc import Sequence

from context_proxy.concurrency.tasks import run_sized
from context_proxy.history.content import Role
from context_proxy.history.message import Message
from context_proxy.recall.arrivals import Arrivals
from context_proxy.recall.dates import Dating, as_date
from context_proxy.recall.keywords import plain_terms
from context_proxy.recall.named_days import days_named, names_a_day, without_days
from context_proxy.recall.passages import read_passages
from context_proxy.recall.query import RecallQuery
from context_proxy.recall.rank import Ranking
from context_proxy.recall.source import Source
from context_proxy.text.plain import clip

_QUESTION_CHARACTERS = 600  # a day in the middle of a longer message is part of some pasted text
_MOST_MESSAGES = 160
_SCORES = {Role.USER: 1.0, Role.MIXED: 0.6, Role.ASSISTANT: 0.6, Role.SYSTEM: 0.3, Role.TOOL: 0.3}

# "What did we discuss yesterday?" has only its day to go by. A question with a subject may mention a day in passing, so
# there a day's messages, which all lift each other as neighbours, must stay below the best match of the words.
_WEIGHT_ALONE = 1.0
_WEIGHT_BESIDE_A_SUBJECT = 0.3
_MATCH = 0.3  # a day says little by itself: "Is it going to rain today?" names one too


class DaySearch(Source):
    def __init__(self, arrivals: Arrivals) -> None:
        self._arrivals = arrivals

    def applies(self, query: RecallQuery) -> bool:
        return not self._arrivals.began_today(query.conversation) and asks_by_day(query)

    async def search(self, query: RecallQuery) -> list[Ranking]:
        dating = await self._arrivals.dating(query)
        if dating is None:
            return []
        return await rank_by_day(query, dating, query.path[: query.checkpoint.hidden_end])


def asks_by_day(query: RecallQuery) -> bool:
    return names_a_day(_question(query))


def days_asked_for(query: RecallQuery, dating: Dating) -> set[int]:
    """Counted back from the question's day."""
    return days_named(_question(query), as_date(dating.today))


async def rank_by_day(query: RecallQuery, dating: Dating, candidates: Sequence[Message]) -> list[Ranking]:
    messages = await run_sized(lambda: _arrived(candidates, dating, query), messages_walked=len(candidates))
    openings = await run_sized(
        lambda: [found for message in messages for found in read_passages([message], query.reader)[:1]],
        text_bytes=sum(len(message.payload) for message in messages),
    )
    scores = {found.passage: _SCORES[found.message.role] for found in openings}
    has_subject = len(plain_terms(without_days(_question(query)))) > 1
    weight = _WEIGHT_BESIDE_A_SUBJECT if has_subject else _WEIGHT_ALONE
    return [Ranking("day", scores, weight, match=_MATCH * weight)] if scores else []


def _question(query: RecallQuery) -> str:
    return clip(query.question, _QUESTION_CHARACTERS)


def _arrived(candidates: Sequence[Message], dating: Dating, query: RecallQuery) -> list[Message]:
    """The hidden messages of the days that are asked for. Of too many, what people wrote is taken first."""
    days, is_hidden = days_asked_for(query, dating), query.checkpoint.is_hidden
    messages = [message for message in candidates if dating.days_ago(message) in days and is_hidden(message.index)]
    return sorted(messages, key=lambda message: -_SCORES[message.role])[:_MOST_MESSAGES]
