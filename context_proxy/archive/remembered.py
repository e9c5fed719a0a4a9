"""What a stored request quoted from its user's other conversations, read again from those that are still there."""

from collections import Counter
from collections.abc import Iterable, Mapping
from functools import partial

from context_proxy.concurrency.tasks import run_heavy
from context_proxy.history.addresses import QuotedUpTo, conversation_of
from context_proxy.history.content import CountTokens
from context_proxy.history.conversation import Conversation
from context_proxy.history.exchange import decode_exchange
from context_proxy.history.message import MessageReader, root_id
from context_proxy.history.records import RequestRecord
from context_proxy.memory.references import JoinedPath, Pasts
from context_proxy.planning.checkpoint import Checkpoint, Remembered
from context_proxy.protocols.registry import READERS
from context_proxy.recall.memory.past import PastConversation, addressed
from context_proxy.recall.quotes import render_recalled
from context_proxy.store import recall
from context_proxy.store.cache import ConversationCache
from context_proxy.store.sql import SqlStore
from context_proxy.text.jsonio import Object


def sources_of(request: RequestRecord, checkpoint: Checkpoint, replayed: Mapping[str, bytes]) -> list[QuotedUpTo]:
    sources: list[QuotedUpTo] = []
    for recalled in checkpoint.recalled.values():
        sources += recalled.remembered.sources if recalled.remembered else ()
    for data in filter(None, (request.exchange, *replayed.values())):
        sources += decode_exchange(data).sources
    return sources


async def read_sources(
    store: SqlStore, cache: ConversationCache, tenant: str, sources: Iterable[QuotedUpTo], count: CountTokens
) -> Pasts:
    """Each as far as it was quoted, on the branch that was its newest then."""
    furthest = {conversation_of(source.address): source for source in sorted(sources)}
    pasts = {}
    for uid, key in (await recall.keys(store, tenant, list(furthest))).items():
        snapshot = (await cache.open(key)).snapshot
        read = partial(_up_to, furthest[uid], key.name, snapshot, count)
        past = await run_heavy(read) if snapshot.state.uid == uid else None
        if past:
            pasts[uid] = past
    return pasts


def _up_to(source: QuotedUpTo, name: str, snapshot: Conversation, count: CountTokens) -> PastConversation | None:
    branch, uid = snapshot.path_to(source.id), conversation_of(source.address)
    protocol = next((one for one in READERS if branch and branch[0].parent == root_id(one)), None)
    if protocol is None:
        return None
    return PastConversation(uid, name, MessageReader(protocol, READERS[protocol], count), addressed(uid, branch))


def remembered_text(remembered: Remembered, path: JoinedPath) -> str:
    """Without the passages of conversations that are gone."""
    passages = tuple(one for one in remembered.quoted.passages if conversation_of(one.message) in path.pasts)
    return render_recalled(remembered.quoted._replace(passages=passages), path, path.reader) if passages else ""


def describe_sources(remembered: Remembered, path: JoinedPath) -> list[Object]:
    """A conversation that has been deleted since, or is shared now, has no ID."""
    counts = Counter(conversation_of(passage.message) for passage in remembered.quoted.passages)
    return [
        {"conversation": path.pasts[uid].name if uid in path.pasts else None, "passages": passages}
        for uid, passages in counts.items()
    ]
