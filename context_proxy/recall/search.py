"""Finds the folded passages that bear on a question, with every source that applies to it."""

import asyncio
from collections.abc import Sequence

from context_proxy.planning.checkpoint import Passage
from context_proxy.recall import rank
from context_proxy.recall.query import RecallQuery, Scope
from context_proxy.recall.rank import Ranking
from context_proxy.recall.source import Source

# The tool's hits are ranked as for this much room, whatever a result has, so that its pages follow one order.
_RANKING_TOKENS = 2000


class Retriever:
    def __init__(self, sources: Sequence[Source]) -> None:
        self._sources = sources

    async def search(self, query: RecallQuery) -> list[Ranking]:
        sources = [source for source in self._sources if source.applies(query)]
        if len(sources) == 1:
            return await sources[0].search(query)  # the usual case, which needs no task
        found = await asyncio.gather(*(source.search(query) for source in sources))
        return [one for rankings in found for one in rankings]

    async def look_up(self, query: RecallQuery) -> list[Passage]:
        """The passages for a call of the recall tool, best first. The model can read on around a hit by its ref."""
        return rank.rank(await self.search(query), query.path, query.checkpoint, _RANKING_TOKENS, with_topics=False)

    def index_ahead(self, scope: Scope) -> None:
        for source in self._sources:
            source.index_ahead(scope)
