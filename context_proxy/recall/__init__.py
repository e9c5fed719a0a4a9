"""Finding folded text again, and putting it back beside a question.

To add a way of finding it, write a `Source` (search.py) in a file of its own, and add it to the list below. It then
serves questions and the recall tool, in a conversation and in its user's memory.
"""

from collections.abc import Awaitable, Callable

from context_proxy.concurrency.tasks import Background
from context_proxy.providers import catalog
from context_proxy.providers.call_policy import CallPolicy
from context_proxy.providers.helper_model import ProviderTextModel
from context_proxy.providers.learned import LearnedLimits
from context_proxy.providers.routes import Providers
from context_proxy.recall.day_search import Arrivals, DaySearch
from context_proxy.recall.definitions import DefinitionSearch
from context_proxy.recall.embeddings import Embedder, SemanticSearch
from context_proxy.recall.key_search import NoteSearch, QueryWordSearch, QueryWriter
from context_proxy.recall.notes import KeyClient, Notebook, NoteClient
from context_proxy.recall.search import Retriever
from context_proxy.recall.word_search import WordSearch
from context_proxy.store.driver import Store
from context_proxy.store.leases import Leases
from context_proxy.telemetry.logs import Observer


def build_retriever(
    store: Store,
    leases: Leases,
    providers: Providers,
    policy: CallPolicy,
    learned_limits: LearnedLimits,
    background: Background,
    observer: Observer,
    give_way: Callable[[], Awaitable[None]],
) -> Retriever:
    """`give_way` is awaited before each call for index notes."""
    arrivals = Arrivals(store, observer)
    keys = KeyClient(ProviderTextModel(providers), providers, policy, observer, catalog.count)
    notebook = Notebook(NoteClient(keys, learned_limits, give_way), arrivals, leases, background, observer)
    sources = [
        words := WordSearch(),
        DefinitionSearch(words),
        DaySearch(arrivals),
        notes := NoteSearch(notebook),
        QueryWordSearch(QueryWriter(keys, background, observer), words, notes),
        SemanticSearch(Embedder(providers, observer), providers, policy, store, background, observer),
    ]
    return Retriever(sources, arrivals)
