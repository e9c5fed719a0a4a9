"""What the retriever asks of each way of finding passages."""

from abc import ABC, abstractmethod

from context_proxy.recall.query import RecallQuery, Scope
from context_proxy.recall.rank import Ranking


class Source(ABC):
    @abstractmethod
    def applies(self, query: RecallQuery) -> bool:
        """Whether it is turned on and has anything to search for. Every question asks this, so it must be quick."""

    @abstractmethod
    async def search(self, query: RecallQuery) -> list[Ranking]:
        """A source that fails reports that itself and finds nothing, so that recall goes on with the others."""

    def index_ahead(self, scope: Scope) -> None:  # noqa: B027
        """Start on whatever is too slow to build while a question waits. Most sources have nothing."""
