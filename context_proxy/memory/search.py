"""One turn's view of its user's other conversations, and the search of them."""

from functools import partial

from context_proxy.concurrency.background import Background
from context_proxy.errors import StoreError
from context_proxy.history.addresses import END, QuotedUpTo, conversation_of
from context_proxy.history.conversation import ConversationState
from context_proxy.history.message import MessageReader, Path
from context_proxy.immutable import replace
from context_proxy.memory.cache import Memories, Owner
from context_proxy.memory.references import JoinedPath, OtherConversations
from context_proxy.planning.checkpoint import Passage, Remembered
from context_proxy.providers.upstream import Caller
from context_proxy.recall.definitions import DefinitionSearch
from context_proxy.recall.embeddings import SemanticSearch
from context_proxy.recall.key_search import NoteSearch, QueryWordSearch
from context_proxy.recall.keys.query_writer import QueryWriter
from context_proxy.recall.memory.relevance import is_relevant
from context_proxy.recall.memory.sources import MemoryDays, MemoryMeaning, MemoryNotes, Upkeep, dating_of
from context_proxy.recall.notes import Notebook
from context_proxy.recall.query import RecallQuery
from context_proxy.recall.rank import Ranking
from context_proxy.recall.search import Retriever
from context_proxy.recall.selection import select
from context_proxy.recall.word_search import LexicalSearch
from context_proxy.telemetry.observer import DegradedMode, Observer


class Memory:
    """It is empty for a user's first conversation, and while the store is down."""

    def __init__(self, path: JoinedPath, retriever: Retriever, messages: int) -> None:
        self.path = path
        self._messages = messages
        self._retriever = retriever
        self._checkpoint = OtherConversations(cut=END, path=path)

    async def search(self, query: RecallQuery) -> list[Ranking]:
        """Empty unless something bears on the question."""
        if not self.path.pasts:
            return []
        query = self._elsewhere(query)
        if query.may_call_models:
            self._retriever.index_ahead(query)
        rankings = await self._retriever.search(query)
        return rankings if is_relevant(query, rankings, self._messages) else []

    def select(self, rankings: list[Ranking], tokens: int) -> Remembered | None:
        path = self.path
        quoted = select(rankings, path, self._checkpoint, path.reader, tokens, dating_of(path))
        if quoted is None:
            return None
        last_quoted = {conversation_of(passage.message): path[passage.message] for passage in quoted.passages}
        sources = tuple(QuotedUpTo(message.index, message.id) for message in last_quoted.values())
        return Remembered(quoted._replace(clues=()), sources)  # a note's key or a query word would be a trace of them

    async def look_up(self, query: RecallQuery) -> list[Passage]:
        """For a call of the recall tool. The model has asked, so even a weak match is shown."""
        return await self._retriever.look_up(self._elsewhere(query)) if self.path.pasts else []

    def _elsewhere(self, query: RecallQuery) -> RecallQuery:
        return replace(query, path=self.path, reader=self.path.reader, checkpoint=self._checkpoint)


class MemoryRecall:
    def __init__(
        self,
        memories: Memories,
        *,
        notebook: Notebook,
        query_writer: QueryWriter,
        semantic: SemanticSearch,
        background: Background,
        observer: Observer,
    ) -> None:
        self._memories = memories
        self._notebook = notebook
        self._query_writer = query_writer
        self._semantic = semantic
        self._observer = observer
        self._upkeep = Upkeep(memories, background, observer)

    async def open(self, caller: Caller, state: ConversationState, own: Path, reader: MessageReader) -> Memory | None:
        """For a turn in the conversation that has this state. None unless that is its user's alone."""
        if caller.user is None or state.is_shared or state.user not in (None, caller.user):
            return None
        try:
            memory = await self._memories.open(Owner(caller.tenant, caller.user), but=state.uid or 0)
        except StoreError as error:
            self._observer.degraded(DegradedMode.STORE, "", f"{error.message} Other conversations are not searched.")
            return Memory(JoinedPath(own, reader, {}), Retriever([]), messages=0)

        pasts = dict(memory.pasts)
        pasts.pop(state.uid or 0, None)
        path = JoinedPath(own, reader, pasts)
        words = LexicalSearch(partial(self._upkeep.words, memory))
        notes = NoteSearch(MemoryNotes(self._upkeep, memory, path, self._notebook))
        sources = [
            words,
            DefinitionSearch(words),
            MemoryDays(path),
            notes,
            QueryWordSearch(self._query_writer, words, notes),
            MemoryMeaning(self._upkeep, memory, self._semantic),
        ]
        return Memory(path, Retriever(sources), memory.size.messages)
