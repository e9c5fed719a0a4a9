"""Finding folded text again, and putting it back beside a question.

To add a way of finding it, write a `Source` (search.py) in a file of its own, and add it to the list below. It then
serves questions and the recall tool, in a conversation and in its user's memory.
"""

from collections.abc import Awaitable, Callable

from context_proxy.concurrency.tasks import Background
from context_proxy.providers.helper_model import HelperModels
from context_proxy.recall.day_search import Arrivals, DaySearch
from context_proxy.recall.definitions import DefinitionSearch
from context_proxy.recall.embeddings import SemanticSearch
from context_proxy.recall.key_search import NoteSearch, QueryWordSearch
from context_proxy.recall.notes import Notebook
from context_proxy.recall.positions import PositionSearch
from context_proxy.recall.search import Retriever
from context_proxy.recall.word_search import WordSearch
from context_proxy.store.driver import Store
from context_proxy.store.leases import Leases
from context_proxy.telemetry.logs import Observer


def build_retriever(
    store: Store,
    leases: Leases,
    helpers: HelperModels,
    background: Background,
    observer: Observer,
    give_way: Callable[[], Awaitable[None]],
) -> Retriever:
    """`give_way` is awaited before each call for index notes."""
    arrivals = Arrivals(store, observer)
    notebook = Notebook(helpers, give_way, arrivals, leases, background, observer)
    sources = [
        words := WordSearch(),
        DefinitionSearch(words),
        DaySearch(arrivals),
        PositionSearch(),
        notes := NoteSearch(notebook),
        QueryWordSearch(words, notes, helpers, background, observer),
        SemanticSearch(helpers, store, background, observer),
    ]
    return Retriever(sources, arrivals)
