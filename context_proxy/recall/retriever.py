"""Finds the folded passages that bear on a question."""

from context_proxy.history.messages import MessageReader, Path
from context_proxy.planning.checkpoint import Recalled
from context_proxy.providers.routes import Providers
from context_proxy.providers.upstream import Caller
from context_proxy.recall import ranking
from context_proxy.recall.lexical import LexicalSearch
from context_proxy.recall.query import RecallQuery
from context_proxy.recall.semantic import EmbeddingRoute, SemanticSearch
from context_proxy.settings.schema import Recall
from context_proxy.store.cache import CachedConversation


class Retriever:
    def __init__(self, lexical: LexicalSearch, semantic: SemanticSearch, providers: Providers) -> None:
        self._lexical = lexical
        self._semantic = semantic
        self._providers = providers

    async def recall(
        self, query: RecallQuery, settings: Recall, caller: Caller, *, tokens: int, may_call_models: bool
    ) -> Recalled | None:
        hits = await self._lexical.search(query)
        if settings.embedding_route and may_call_models:
            route = EmbeddingRoute(self._providers.resolve(settings.embedding_route), caller)
            hits = ranking.fuse([hits, await self._semantic.search(query, route)])
        return ranking.select(hits, query.path, query.checkpoint, query.reader, tokens)

    def index_ahead(
        self, conversation: CachedConversation, path: Path, reader: MessageReader, settings: Recall, caller: Caller
    ) -> None:
        """Start on the indexes that are too slow to build while a question waits."""
        if settings.embedding_route:
            route = EmbeddingRoute(self._providers.resolve(settings.embedding_route), caller)
            self._semantic.index_ahead(conversation, path, reader, route)
