"""Search by words. Each conversation that has folded gets a full-text index in memory, built on first use."""

import asyncio
import re
from collections.abc import Sequence
from dataclasses import replace

from context_proxy.concurrency.threads import run_sized
from context_proxy.history.messages import Message, MessageReader, total_tokens
from context_proxy.recall import terms
from context_proxy.recall.fts import FtsIndex
from context_proxy.recall.index import PassageIndex, Scores
from context_proxy.recall.passages import read_passages
from context_proxy.recall.query import RecallQuery
from context_proxy.recall.ranking import Ranking
from context_proxy.recall.source import Source
from context_proxy.store.cache import PerConversation

_CONNECTION_BYTES = 9000  # the Python objects around the database
_MOST_ESCAPED_WORDS = 12
_STEM_LETTERS = 4


class _Words:
    """One conversation's index. Hold the lock to use it, since a thread may be adding to it."""

    def __init__(self) -> None:
        self.lock = asyncio.Lock()
        self.clear()

    @property
    def memory_bytes(self) -> int:
        return _CONNECTION_BYTES + self.engine.size + self.passages.memory_bytes

    def clear(self) -> None:
        self.engine = FtsIndex()
        self.passages = PassageIndex()


class LexicalSearch(Source):
    def __init__(self) -> None:
        self._indexes = PerConversation(_Words)

    def applies(self, query: RecallQuery) -> bool:
        return True

    async def search(self, query: RecallQuery) -> list[Ranking]:
        hits = await self._hits(query)
        if query.text is not None:
            for passage, score in (await self._hits_after_escapes(query)).items():
                hits[passage] = hits.get(passage, 0) + score
        return [Ranking("words", hits)]

    async def _hits(self, query: RecallQuery) -> Scores:
        words = self._indexes[query.conversation]
        async with words.lock:
            missing = words.passages.unknown_tail(query.path, query.checkpoint.hidden_end)
            if words.passages.message_count > 2 * len(missing) > query.checkpoint.hidden_end:
                # Most of this path is new and most of the index is of other branches, as after early edits.
                words.clear()
                missing = list(query.path[: query.checkpoint.hidden_end])
            if missing:
                await _add(words, missing, query.reader)
                self._indexes.measure(query.conversation)
            rows = words.engine.search(query.question(), query.turn_before)
            return words.passages.hidden_hits(rows, query.path, query.checkpoint)

    async def _hits_after_escapes(self, query: RecallQuery) -> Scores:
        r"""A call's arguments are indexed as JSON, where "\nretry" at the start of a line gives the term "nretry"."""
        words = terms.subject_terms(query.question())[:_MOST_ESCAPED_WORDS]
        if not words:
            return {}
        hits = await self._hits(replace(query, text=" ".join(f"n{word} t{word}" for word in words)))

        # "rain" has found "train" as well, so the escape has to be there. The word's ending may differ.
        starts = b"|".join(re.escape(word[:_STEM_LETTERS].encode()) for word in words)
        escaped = re.compile(rb"\\[nt](?:%b)" % starts, re.IGNORECASE)
        payloads = {passage.message: query.path[passage.message].payload for passage in hits}
        confirmed = await run_sized(
            lambda: {index for index, payload in payloads.items() if escaped.search(payload)},
            text_bytes=sum(map(len, payloads.values())),
        )
        return {passage: score for passage, score in hits.items() if passage.message in confirmed}


async def _add(words: _Words, messages: Sequence[Message], reader: MessageReader) -> None:
    engine, passages = words.engine, words.passages

    def index() -> None:
        found = read_passages(messages, reader)
        engine.add([passage.text for passage in found])
        passages.add(messages, found)

    try:
        await run_sized(index, indexed_tokens=total_tokens(messages))
    except BaseException:
        words.clear()  # the client left, and the thread may still be writing to the old index
        raise
