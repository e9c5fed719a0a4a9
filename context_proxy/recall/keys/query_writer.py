"""Asks a model for the words that the answer to a question might use.

The call is a task of its own, kept under the question's text. So it can start before the search needs it, and a retry,
a fallback or a further tool round gets the same words, or the same failure, without another call.
"""

import asyncio

from cachetools import LRUCache

from context_proxy.concurrency.background import Background
from context_proxy.errors import StoreError
from context_proxy.history.records import Spend
from context_proxy.providers.call_policy import Lane, RestingError
from context_proxy.providers.helper_model import CompletionError
from context_proxy.recall.key_prompts import query_prompt
from context_proxy.recall.keys.client import KeyClient
from context_proxy.recall.keys.replies import read_query_words
from context_proxy.recall.query import RecallQuery
from context_proxy.store.cache import PerConversation
from context_proxy.telemetry import tracing
from context_proxy.telemetry.observer import DegradedMode, Observer
from context_proxy.text.jsonio import Object

SECONDS = 2.0
_REPLY_TOKENS = 120  # a dozen words, in a script that takes several tokens a word
_RECENT_QUESTIONS = 8
_QUESTION_BYTES = 2000  # memory

Words = tuple[str, ...]


class _Recent:
    def __init__(self) -> None:
        self.calls: LRUCache[int, asyncio.Task[Words]] = LRUCache(_RECENT_QUESTIONS)

    @property
    def memory_bytes(self) -> int:
        return _QUESTION_BYTES * len(self.calls)


class QueryWriter:
    def __init__(self, client: KeyClient, background: Background, observer: Observer) -> None:
        self._client = client
        self._background = background
        self._observer = observer
        self._recent = PerConversation(_Recent)

    async def words(self, query: RecallQuery) -> Words:
        """Empty after any failure, and wherever the model is not to be asked."""
        call = self.start(query)
        # The call outlives a client that leaves, since its retry will want the words.
        return await asyncio.shield(call) if call else ()

    def start(self, query: RecallQuery) -> asyncio.Task[Words] | None:
        """The call for this question, which may have ended already. None if there is to be none."""
        name = query.settings.query_route
        # A model that calls the recall tool chooses its own words.
        if name is None or query.text is not None or not query.checkpoint.cut:
            return None
        question, turn_before = query.masked_question, query.turn_before()
        calls = self._recent[query.conversation].calls
        key = hash((name, question, turn_before))
        if key not in calls and query.may_call_models and query.keywords.words:
            route = self._client.route(name, query.caller, DegradedMode.QUERY_WORDS)
            if route:
                prompt = query_prompt(question, turn_before)
                calls[key] = self._background.start(self._write(query, route, prompt))
                self._recent.measure(query.conversation)
        return calls.get(key)

    async def _write(self, query: RecallQuery, route: Lane, prompt: list[Object]) -> Words:
        try:
            async with route.call(SECONDS, is_urgent=True):
                with tracing.span("query_words"):
                    completion, spend = await self._client.ask(route, prompt, max_tokens=_REPLY_TOKENS)
        except RestingError:
            return ()
        except CompletionError as error:
            self._client.report(route, str(error))
            return ()

        self._background.start(self._charge(query, spend))
        words = None if completion.refused else read_query_words(completion.text)
        if completion.cut_off and not words:
            return self._fail(route, "its reply was cut off before any word")
        if words is None:
            return self._fail(route, "its reply was not a list of words")
        route.health.backoff.succeed()
        return words

    def _fail(self, route: Lane, problem: str) -> Words:
        route.health.backoff.fail()
        self._client.report(route, problem)
        return ()

    async def _charge(self, query: RecallQuery, spend: Spend) -> None:
        try:
            await query.conversation.add_notes((), spend, query.route)
        except StoreError as error:
            self._observer.degraded(DegradedMode.STORE, "", f"{error.message} A call for query words is not charged.")
