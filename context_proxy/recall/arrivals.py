"""Keeps the times of each conversation's messages, as dates.py works them out from its requests.

The requests are read from the store once. After that the snapshot has the new ones, so a warm turn needs no query.
Imported messages have no request. Their times are stored, and are read again only if another import adds to them.
"""

import asyncio
import math
import time
from collections import ChainMap
from collections.abc import Sequence

from context_proxy.concurrency.tasks import run_sized
from context_proxy.errors import StoreError
from context_proxy.history.conversation import Conversation
from context_proxy.recall.dates import Dating, Times, day_of, note_request
from context_proxy.recall.query import RecallQuery, Scope
from context_proxy.store.cache import PerConversation
from context_proxy.store.cached import CachedConversation
from context_proxy.store.message_times import message_times
from context_proxy.store.request_times import RequestTime, request_times
from context_proxy.store.sql import SqlStore
from context_proxy.telemetry.observer import DegradedMode, Observer

_ENTRY_BYTES = 60


class _Log:
    def __init__(self) -> None:
        self.lock = asyncio.Lock()
        self.times: Times = {}
        self.requests = 0  # how many of the conversation's are in `times`
        self.message_rows = 0  # how many it had by then
        self.earliest = math.inf  # of their times

    @property
    def memory_bytes(self) -> int:
        return _ENTRY_BYTES * len(self.times)


class Arrivals:
    def __init__(self, store: SqlStore, observer: Observer) -> None:
        self._store = store
        self._observer = observer
        self._logs = PerConversation(_Log)

    def began_today(self, conversation: CachedConversation) -> bool:
        """Whether it is known, with no work, that nothing arrived on an earlier day."""
        log = self._logs[conversation]
        if not log.requests:
            state = conversation.snapshot.state
            return not state.requests and not state.messages
        return day_of(log.earliest) >= day_of(time.time())

    async def dating(self, query: RecallQuery) -> Dating | None:
        """None if no message is known to be from a day before the question's."""
        if self.began_today(query.conversation):
            return None
        log = await self._caught_up(query.conversation)
        asked = None
        if query.question_index < len(query.path) - 1:  # an agent may have worked on it past midnight
            asked = log.times.get(query.path[query.question_index].id)
        today = day_of(time.time() if asked is None else asked)
        if not log.times or day_of(log.earliest) >= today:
            return None
        return Dating(today, lambda message: log.times.get(message.id))

    async def stored_times(self, conversation: CachedConversation) -> Times:
        return (await self._caught_up(conversation)).times

    async def times(self, scope: Scope) -> Times:
        """With the messages of the request in hand, which is not stored yet."""
        log = await self._caught_up(scope.conversation)
        times: Times = ChainMap({}, log.times)
        path, now = scope.path, time.time()
        await run_sized(lambda: note_request(times, reversed(path), len(path), now), messages_walked=len(path))
        return times

    async def _caught_up(self, conversation: CachedConversation) -> _Log:
        log = self._logs[conversation]
        async with log.lock:
            snapshot = conversation.snapshot
            try:
                await self._read_imported(log, conversation)
                requests = await self._requests(snapshot, start=log.requests)
            except StoreError as error:
                problem = f"{error.message} Recalled messages are shown without their dates."
                self._observer.degraded(DegradedMode.STORE, "", problem)
                return log
            if requests:
                new_rows = snapshot.state.messages - log.message_rows
                added = await run_sized(lambda: _added(log.times, requests, snapshot), messages_walked=4 * new_rows)
                log.times.update(added)
                log.requests, log.message_rows = snapshot.state.requests, snapshot.state.messages
                log.earliest = min(log.earliest, *(request.time for request in requests))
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
            log.earliest = min(imported.values())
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


def _added(known: Times, requests: Sequence[RequestTime], snapshot: Conversation) -> Times:
    """It may run in a thread, so it leaves `known` as it is."""
    added: Times = {}
    times = ChainMap(added, known) if known else added
    for request in requests:
        # A run repeats the messages of another branch, so they came in bulk.
        note_request(times, snapshot.messages.ancestry_up_to_a_run(request.reply), request.length, request.time)
    return added
