"""Items that stand for something in the store: a reference to another item, and a compaction that passed through here.

`/responses/compact` stores the history that it replaced, under a key made from the item that it returned. A request
that holds that item is therefore joined to the history, which can still be recalled. A provider's item is encrypted for
that provider. A request for any other gets the stored history in its place, and is folded as usual.
"""

from context_proxy.concurrency.threads import run_heavy, run_sized
from context_proxy.engine.turn import TurnRequest
from context_proxy.errors import StoreError, invalid
from context_proxy.history.conversation import Conversation, ConversationKey
from context_proxy.history.messages import Path, contains
from context_proxy.history.resolving import Replaced
from context_proxy.immutable import replace
from context_proxy.protocols.adapter import CompactionItem, Request
from context_proxy.protocols.responses.compacted import is_compaction
from context_proxy.providers.upstream import Target
from context_proxy.store import media
from context_proxy.store.cache import ConversationCache
from context_proxy.store.sql import SqlStore
from context_proxy.telemetry.observer import DegradedMode, Observer
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object


def key_at(key: str, target: Target) -> str:
    """The second key of a provider's compaction item, which says where it was made."""
    return f"{key} {target.provider} {target.api_base} {'responses' in target.protocols}"


class References:
    def __init__(self, store: SqlStore, cache: ConversationCache, observer: Observer) -> None:
        self._store = store
        self._cache = cache
        self._observer = observer

    async def filled(self, request: Request, tenant: str, field: str) -> Request:
        """The request with the stored item in the place of each one that only names it."""
        if not request.references:
            return request
        found = await self._store.responses(tenant, list(set(request.references.values())))
        names = {response.conversation for response in found.values()}
        snapshots = {name: (await self._cache.open(ConversationKey(tenant, name))).snapshot for name in names}
        items = list(request.items)
        for index, item_id in request.references.items():
            response = found.get(item_id)
            message = snapshots[response.conversation].messages.get(response.ref.message) if response else None
            if response is None or message is None:
                raise invalid(f"{field}[{index + request.offset}]", "names an item that is not stored here")
            items[index] = await media.filled(self._store, snapshots[response.conversation], message.item())
        return replace(request, items=items)

    async def joined(self, asked: TurnRequest) -> TurnRequest:
        """The request as part of the history that its compaction item replaced, if that is stored."""
        if asked.request.compaction is None:
            return asked
        try:
            return await self._joined(asked, asked.request.compaction)
        except StoreError as error:
            problem = f"Request {asked.id} cannot recall what it has compacted."
            self._observer.degraded(DegradedMode.STORE, "", f"{error.message} {problem}")
            return asked

    async def _joined(self, asked: TurnRequest, item: CompactionItem) -> TurnRequest:
        tenant, request = asked.caller.tenant, asked.request
        readable = key_at(item.key, asked.target) if asked.target and not item.is_own else item.key
        found = await self._store.responses(tenant, list({item.key, readable}))
        if item.key not in found:
            return asked
        name, last_message = found[item.key].conversation, found[item.key].ref.message
        if readable in found:
            return replace(asked, conversation=asked.conversation or name, replaced=Replaced(item.place, last_message))

        snapshot = (await self._cache.open(ConversationKey(tenant, name))).snapshot
        history = await run_sized(lambda: snapshot.path_to(last_message), messages_walked=snapshot.state.messages)
        if not history:
            return asked
        restored = await run_sized(lambda: _uncompacted(history, snapshot), messages_read=len(history))
        restored = await media.filled(self._store, snapshot, restored)
        return replace(
            asked,
            request=replace(request, items=[*restored, *request.items[item.place + 1 :]]),
            body_bytes=asked.body_bytes + await run_heavy(lambda: len(jsonio.dumps(restored))),
            conversation=asked.conversation or name,
        )


def _uncompacted(history: Path, conversation: Conversation) -> list[Object]:
    """The history without a provider's earlier compactions, since what they replaced stands before them."""
    seams = [seam for seam in conversation.seams if contains(history, seam.summary)]
    openings = [range(seam.start, seam.summary.index + 1) for seam in seams if is_compaction(seam.summary.item())]
    left_out = {index for opening in openings for index in opening}
    return [message.item() for message in history if message.index not in left_out]
