"""Search by date: a question that names a day finds what was said on it or of it, whatever the words."""

import asyncio
import math
import time
from collections import ChainMap
from collections.abc import Sequence
from copy import copy
from functools import partial
from itertools import chain

from context_proxy.concurrency.tasks import run_sized
from context_proxy.history.conversation import Conversation, conversation_of, index_of
from context_proxy.history.dates import (
    Dating,
    Stamps,
    Times,
    as_date,
    day_of,
    days_named,
    end_of_day,
    names_a_day,
    note_request,
    without_days,
)
from context_proxy.history.message import RESULT_ROLES, Message, Path, Role
from context_proxy.recall.passages import Corpus, read_passages
from context_proxy.recall.rank import Ranking
from context_proxy.recall.search import MemoryCorpus, RecallQuery, Source
from context_proxy.recall.words import plain_terms
from context_proxy.store.cache import CachedConversation, PerConversation
from context_proxy.store.driver import Store
from context_proxy.store.recall import RequestTime, message_times, request_times
from context_proxy.telemetry.logs import Observer, store_optional
from context_proxy.text.plain import clip

_QUESTION_CHARACTERS = 600  # a day in the middle of a longer message is part of some pasted text
_MOST_MESSAGES = 160
_TOLD_WITHIN = 31  # days, in which a message may say "last month" of a day
_LONGEST_TELLING = 400  # tokens
_SCORES = {Role.USER: 1.0, Role.MIXED: 0.6, Role.ASSISTANT: 0.6, Role.SYSTEM: 0.3, Role.TOOL: 0.3}

# "What did we discuss yesterday?" has only its day to go by. A question with a subject may mention a day in passing, so
# there a day's messages, which all lift each other as neighbours, must stay below the best match of the words.
_WEIGHT_ALONE = 1.0
_WEIGHT_BESIDE_A_SUBJECT = 0.3
_FAVOUR = 2.0  # of those messages, where the words find them too
_MATCH = 0.3  # a day says little by itself: "Is it going to rain today?" names one too

_ENTRY_BYTES = 60  # memory, for one message's time


class DaySearch(Source):
    def __init__(self, arrivals: "Arrivals") -> None:
        self._arrivals = arrivals

    def applies(self, query: RecallQuery) -> bool:
        return names_a_day(clip(query.question, _QUESTION_CHARACTERS))

    async def search(self, query: RecallQuery) -> list[Ranking]:
        dating = await self._arrivals.dating(query)
        if dating is None:
            return []
        question, corpus = clip(query.question, _QUESTION_CHARACTERS), query.corpus
        days = days_named(question, as_date(dating.today))
        # In a memory every message has a time, so most of its conversations can be passed over.
        branches = (one for one in corpus.branches() if not corpus.is_memory or _spans_any(one, days, dating))
        candidates = list(chain.from_iterable(branches))
        arrived, later = await run_sized(lambda: _around(candidates, days, dating, corpus), scans=candidates)
        telling = await run_sized(lambda: _telling_of(days, later, dating, corpus), analyses=later)
        if not (arrived or telling):
            return []
        # Of too many, what people wrote is taken first.
        messages = sorted(telling + arrived, key=lambda message: -_SCORES[message.role])[:_MOST_MESSAGES]
        openings = await run_sized(
            lambda: [found for message in messages for found in read_passages([message], corpus.reader)[:1]],
            analyses=messages,
        )
        scores = {found.passage: _SCORES[found.message.role] for found in openings}
        has_subject = len(plain_terms(without_days(question))) > 1
        weight = _WEIGHT_BESIDE_A_SUBJECT if has_subject else _WEIGHT_ALONE
        favoured = {message.index for message in telling + arrived}
        return [Ranking("day", scores, weight, favoured=favoured, favour=_FAVOUR, match=_MATCH * weight)]


def _spans_any(branch: Path, days: set[int], dating: Dating) -> bool:
    first, last = dating.days_ago(branch[0]) or 0, dating.days_ago(branch[-1]) or 0
    return any(first + _TOLD_WITHIN >= days_ago >= last for days_ago in days)


def _around(candidates: Path, days: set[int], dating: Dating, corpus: Corpus) -> tuple[list[Message], list[Message]]:
    """The hidden messages of so many days ago, and the first short ones of the weeks after."""
    arrived: list[Message] = []
    later: list[Message] = []
    weeks_after = range(min(days, default=0) - _TOLD_WITHIN, max(days, default=0))
    for message in candidates:
        days_ago = dating.days_ago(message)
        if days_ago is None or not corpus.is_hidden(message.index):
            continue
        if days_ago in days:
            arrived.append(message)
        elif days_ago in weeks_after and message.role not in RESULT_ROLES and message.tokens <= _LONGEST_TELLING:
            later.append(message)
    later.sort(key=lambda message: -(dating.days_ago(message) or 0))  # a memory's conversations are in no order
    return arrived, later[:_MOST_MESSAGES]


def _telling_of(days: set[int], messages: Path, dating: Dating, corpus: Corpus) -> list[Message]:
    """Those that name one of the days, as "I went bowling yesterday" names the day before its own."""

    def named_by(message: Message) -> set[int]:
        days_ago = dating.days_ago(message) or 0
        named = days_named(corpus.reader.text(message), as_date(dating.today - days_ago))
        return {days_ago + before for before in named}

    return [message for message in messages if not days.isdisjoint(named_by(message))]


class _Log:
    def __init__(self) -> None:
        self.lock = asyncio.Lock()
        self.times: Times = {}
        self.stamps = Stamps()
        self.requests = 0  # how many of the conversation's are in `times`
        self.message_rows = 0  # how many it had by then
        self.first_midnight = math.inf  # the end of the day of the earliest of their times

    @property
    def memory_bytes(self) -> int:
        return _ENTRY_BYTES * (len(self.times) + 2 * len(self.stamps.days))


class Arrivals:
    """Keeps the times of each conversation's messages, as dates.py works them out from its requests.

    The requests are read from the store once. After that the snapshot has the new ones, so a warm turn needs no query.
    Imported messages have no request. Their times are stored, and are read again only if another import adds to them.
    """

    def __init__(self, store: Store, observer: Observer) -> None:
        self._store = store
        self._observer = observer
        self._logs = PerConversation(_Log)

    def began_today(self, conversation: CachedConversation) -> bool:
        """Whether it is known, with no work, that nothing arrived on an earlier day."""
        log = self._logs[conversation]
        if not log.requests:
            state = conversation.snapshot.state
            return not state.requests and not state.messages
        return time.time() < log.first_midnight

    async def dating(self, query: RecallQuery) -> Dating | None:
        """None for a conversation in which no message is known to be from a day before the question's."""
        if query.memory:
            return Dating(day_of(time.time()), partial(_time_in_memory, query.memory, {}))
        stamps = self._logs[query.conversation].stamps
        stamps.read(query.path)
        stamped = stamps.days
        if self.began_today(query.conversation) and not stamped:
            return None
        dating = await self._dating_by(stamps, query.conversation, query.path)
        log, asked = self._logs[query.conversation], None
        if query.question_index < len(query.path) - 1:  # an agent may have worked on it past midnight
            asked = log.times.get(query.path[query.question_index].id)
        if asked is None:
            asked = time.time()
        if not stamped and not (log.times and asked >= log.first_midnight):
            return None
        return dating._replace(today=dict(stamped).get(query.question_index) or day_of(asked))

    async def dating_of(self, conversation: CachedConversation, path: Path) -> Dating:
        """As seen from now."""
        stamps = self._logs[conversation].stamps
        stamps.read(path)
        return await self._dating_by(stamps, conversation, path)

    async def _dating_by(self, stamps: Stamps, conversation: CachedConversation, path: Path) -> Dating:
        """`stamps` have just read the path."""
        stamps = copy(stamps)  # another request may read another branch meanwhile
        times = await self.stored_times(conversation)

        def arrival_of(message: Message) -> float | None:
            return times.get(message.id)

        def time_of(message: Message) -> float | None:
            return stamps.time_of(message.index, path, arrival_of)

        return Dating(day_of(time.time()), time_of if stamps.days else arrival_of)

    async def stored_times(self, conversation: CachedConversation) -> Times:
        return (await self._caught_up(conversation)).times

    async def times(self, query: RecallQuery) -> Times:
        """With the messages of the request in hand, which is not stored yet."""
        log = await self._caught_up(query.conversation)
        times: Times = ChainMap({}, log.times)
        path, now = query.path, time.time()
        await run_sized(lambda: note_request(times, reversed(path), len(path), now), scans=path)
        return times

    async def _caught_up(self, conversation: CachedConversation) -> _Log:
        log = self._logs[conversation]
        async with log.lock:
            snapshot = conversation.snapshot
            requests = []
            with store_optional(self._observer, "Messages are quoted and summarised without their dates."):
                await self._read_imported(log, conversation)
                requests = await self._requests(snapshot, start=log.requests)
            if requests:
                new_rows = range(log.message_rows, snapshot.state.messages)
                added = await run_sized(lambda: _added(log.times, requests, snapshot), parses=new_rows)
                log.times.update(added)
                log.requests, log.message_rows = snapshot.state.requests, snapshot.state.messages
                log.first_midnight = min(log.first_midnight, end_of_day(min(request.time for request in requests)))
                self._logs.measure(conversation)
        return log

    async def _read_imported(self, log: _Log, conversation: CachedConversation) -> None:
        """Nothing is imported into a conversation that has had a request."""
        state = conversation.snapshot.state
        if state.uid is None or log.requests or log.message_rows == state.messages:
            return
        imported = await message_times(self._store, state.uid)
        if imported:
            log.times.update(imported)
            log.first_midnight = end_of_day(min(imported.values()))
            self._logs.measure(conversation)
        if not state.requests:
            log.message_rows = state.messages

    async def _requests(self, snapshot: Conversation, start: int) -> list[RequestTime]:
        uid, end = snapshot.state.uid, snapshot.state.requests
        if uid is None or start >= end:
            return []
        if end - start <= len(snapshot.recent_requests):
            return [RequestTime(one.time, one.length, one.reply) for one in snapshot.recent_requests[start - end :]]
        return await request_times(self._store, uid, start=start, end=end)


def _time_in_memory(memory: MemoryCorpus, read: dict[int, Stamps], message: Message) -> float | None:
    """There, only the stamps of a client that writes them from the start count. Finding others would take too long."""
    past = memory.pasts.get(conversation_of(message.index))
    if past is None:
        return None
    if past.uid not in read:
        stamps = read[past.uid] = Stamps()
        stamps.read(past.messages[:2])
        if stamps.days:
            stamps.read(past.messages)
    return read[past.uid].time_of(index_of(message.index), past.messages, memory.time_of)


def _added(known: Times, requests: Sequence[RequestTime], snapshot: Conversation) -> Times:
    """It may run in a thread, so it leaves `known` as it is."""
    added: Times = {}
    times = ChainMap(added, known) if known else added
    for request in requests:
        # A run repeats the messages of another branch, so they came in bulk.
        note_request(times, snapshot.messages.ancestry_up_to_a_run(request.reply), request.length, request.time)
    return added
