"""Finds the folded passages that bear on a question."""

from context_proxy.history.messages import MessageReader, Path
from context_proxy.planning.checkpoint import Passage, Recalled
from context_proxy.providers.routes import Providers
from context_proxy.providers.upstream import Caller
from context_proxy.recall import ranking
from context_proxy.recall.index import Scores
from context_proxy.recall.lexical import LexicalSearch
from context_proxy.recall.query import RecallQuery
from context_proxy.recall.semantic import EmbeddingRoute, SemanticSearch
from context_proxy.settings.schema import Recall
from context_proxy.store.cache import CachedConversation

# The tool's hits are ranked as for this much room, whatever a result has, so that its pages follow one order.
_RANKING_TOKENS = 2000


class Retriever:
    def __init__(self, lexical: LexicalSearch, semantic: SemanticSearch, providers: Providers) -> None:
        self._lexical = lexical
        self._semantic = semantic
        self._providers = providers

    async def recall(
        self, query: RecallQuery, settings: Recall, caller: Caller, *, tokens: int, may_call_models: bool
    ) -> Recalled | None:
        hits = await self._lexical.search(query)
        if may_call_models:
            hits = await self._with_meaning(hits, query, settings, caller)
        return ranking.select(hits, query.path, query.checkpoint, query.reader, tokens)

    async def look_up(self, query: RecallQuery, settings: Recall, caller: Caller) -> list[Passage]:
        """The passages for a call of the recall tool, best first."""
        hits = await self._lexical.search(query)
        for passage, score in (await self._lexical.search_after_escapes(query)).items():
            hits[passage] = hits.get(passage, 0) + score
        hits = await self._with_meaning(hits, query, settings, caller)
        return ranking.rank(hits, query.path, query.checkpoint, _RANKING_TOKENS)

    def index_ahead(
        self, conversation: CachedConversation, path: Path, reader: MessageReader, settings: Recall, caller: Caller
    ) -> None:
        """Start on the indexes that are too slow to build while a question waits."""
        if settings.embedding_route:
            route = EmbeddingRoute(self._providers.resolve(settings.embedding_route), caller)
            self._semantic.index_ahead(conversation, path, reader, route)

    async def _with_meaning(self, hits: Scores, query: RecallQuery, settings: Recall, caller: Caller) -> Scores:
        if not settings.embedding_route:
            return hits
        route = EmbeddingRoute(self._providers.resolve(settings.embedding_route), caller)
        return ranking.fuse([hits, await self._semantic.search(query, route)])
