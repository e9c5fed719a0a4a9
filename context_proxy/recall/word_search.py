"""Search by words. Each conversation that has folded gets a full-text index in memory, built on first use."""

import asyncio
import re
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager

from context_proxy.concurrency.tasks import run_sized
from context_proxy.history.message import Message, MessageReader, Path, total_tokens
from context_proxy.planning.checkpoint import Passage
from context_proxy.recall.calls import Calls, in_brief
from context_proxy.recall.index import PassageIndex
from context_proxy.recall.keywords import Keywords
from context_proxy.recall.passages import PassageText, read_passages
from context_proxy.recall.query import RecallQuery, Scope
from context_proxy.recall.rank import Ranking
from context_proxy.recall.source import Source
from context_proxy.recall.speakers import Speakers
from context_proxy.recall.word_index import WordIndex
from context_proxy.store.cache import PerConversation

_EMPTY_BYTES = 3000
_SPEAKER_WEIGHT = 2.0  # of the messages of somebody whom the question names
# A call's arguments are JSON, where "\nretry" at the start of a line would give the term "nretry".
_ESCAPE = re.compile(r"\\[\\nrt]")


class MessageWords:
    """The index of one conversation, or of one user's."""

    def __init__(self, assumed_rows: int = 0) -> None:
        self.lock = asyncio.Lock()  # held to use it, since a thread may be adding to it
        self._assumed_rows = assumed_rows
        self.clear()

    @property
    def memory_bytes(self) -> int:
        return _EMPTY_BYTES + self.words.memory_bytes + self.passages.memory_bytes + self.speakers.memory_bytes

    def clear(self) -> None:
        self.words = WordIndex(self._assumed_rows)
        self.passages = PassageIndex()
        self.speakers = Speakers()

    async def add(self, messages: Sequence[Message], path: Path, reader: MessageReader) -> None:
        words, passages, speakers = self.words, self.passages, self.speakers

        def add() -> None:
            found = read_passages(messages, reader)
            calls = Calls(path, reader)
            words.add([_searched_text(passage, calls) for passage in found])
            passages.add(messages, found)
            for passage in found:
                if passage.passage.start == 0:
                    speakers.add(passage.message, passage.name, passage.text)

        try:
            await run_sized(add, indexed_tokens=total_tokens(messages))
        except BaseException:
            self.clear()  # the client left, and the thread may still be writing to the old index
            raise

    def hidden_with(self, term: str, scope: Scope, most: int) -> list[Passage]:
        """The newest passages that have a term, and that the model lacks."""
        rows = dict.fromkeys(self.words.rows_with(term, most), 1.0)
        return list(self.passages.hidden_hits(rows, scope.path, scope.checkpoint))


OpenWords = Callable[[Scope], AbstractAsyncContextManager[MessageWords]]
"""Gives the index, locked, with every message that the scope hides."""


class ConversationWords:
    def __init__(self) -> None:
        self._indexes = PerConversation(MessageWords)

    @asynccontextmanager
    async def open(self, scope: Scope) -> AsyncIterator[MessageWords]:
        index = self._indexes[scope.conversation]
        hidden_end = scope.checkpoint.hidden_end
        async with index.lock:
            missing = index.passages.unknown_tail(scope.path, hidden_end)
            if index.passages.message_count > 2 * len(missing) > hidden_end:
                # Most of this path is new and most of the index is of other branches, as after early edits.
                index.clear()
                missing = list(scope.path[:hidden_end])
            if missing:
                await index.add(missing, scope.path, scope.reader)
                self._indexes.measure(scope.conversation)
            yield index


class LexicalSearch(Source):
    def __init__(self, index_of: OpenWords) -> None:
        self.index_of = index_of

    def applies(self, query: RecallQuery) -> bool:
        return bool(query.keywords.words)

    async def search(self, query: RecallQuery) -> list[Ranking]:
        async with self.index_of(query) as index:
            found = index.words.search(query.keywords)
            hits = index.passages.hidden_hits(found.scores, query.path, query.checkpoint)
            named = index.speakers.named_by(keyword.term for keyword in query.keywords.words)
        match = found.match(max(hits.values(), default=0))
        return [Ranking("words", hits, favoured=named, favour=_SPEAKER_WEIGHT, match=match)]

    async def ranking(self, source: str, keywords: Keywords, scope: Scope) -> Ranking:
        """For words that are not the question's own. Its keys are the ones that each message matched."""
        async with self.index_of(scope) as index:
            found = index.words.search(keywords)
            hits = index.passages.hidden_hits(found.scores, scope.path, scope.checkpoint)
            worst_first = sorted(found.scores, key=found.scores.__getitem__)
            keys = {index.passages.message_index(row): found.rarest_keyword(row) for row in worst_first}
        return Ranking(source, hits, keys=keys, match=found.match(max(hits.values(), default=0)))


def _searched_text(passage: PassageText, calls: Calls) -> str:
    """With the speaker's name. The start of a result is also found by its call, as a file is by its path."""
    text = _ESCAPE.sub(" ", passage.text) if passage.has_calls else passage.text
    answered = (calls.answered_by(passage.message, call_id) for call_id in passage.answers)
    return " ".join([passage.name, *(in_brief(call.part) for call in answered if call), text])
