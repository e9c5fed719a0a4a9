"""IDs that stand for something in the store: a response, one of its items, and a compaction that passed through here.

`/responses/compact` stores the history that it replaced, under a key made from the item that it returned. A request
that holds that item is therefore joined to the history, which can still be recalled. A provider's item is encrypted for
that provider. A request for any other gets the stored history in its place, and is folded as usual.
"""

from collections.abc import Sequence

from context_proxy.concurrency import in_flight
from context_proxy.concurrency.tasks import run_heavy, run_sized
from context_proxy.engine.commit import remove
from context_proxy.engine.identity import Ownership
from context_proxy.errors import ProxyError, invalid
from context_proxy.history.appends_and_edits import Replaced
from context_proxy.history.conversation import Conversation, ConversationKey
from context_proxy.history.message import CountTokens, Message, MessageReader, Path, Role, contains, whole_size
from context_proxy.history.tree import Removed, seams_among, without
from context_proxy.immutable import replace
from context_proxy.prompt.draft import TurnRequest
from context_proxy.protocols import READERS
from context_proxy.protocols.base import CompactionItem, Request
from context_proxy.protocols.responses.compaction import is_compaction
from context_proxy.protocols.responses.reply import read_reply
from context_proxy.providers.upstream import Caller, Target
from context_proxy.settings.schema import Route
from context_proxy.size_limits import is_name
from context_proxy.store import media
from context_proxy.store.cache import CachedConversation, ConversationCache
from context_proxy.store.driver import Store
from context_proxy.store.leases import CHANGE_WAIT_SECONDS, Leases
from context_proxy.store.responses import (
    FoundResponse,
    ResponseRef,
    delete_refs,
    find_responses,
    has_twin,
    read_removals,
    read_response,
)
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object


def key_at(key: str, target: Target) -> str:
    """The second key of a provider's compaction item, which says where it was made."""
    return f"{key} {target.provider} {target.api_base} {'responses' in target.protocols}"


class References:
    def __init__(
        self,
        store: Store,
        cache: ConversationCache,
        leases: Leases,
        ownership: Ownership,
        count: CountTokens,
    ) -> None:
        self._store = store
        self._cache = cache
        self._leases = leases
        self._ownership = ownership
        self._reader = MessageReader("responses", READERS["responses"], count)

    async def find(self, caller: Caller, ids: Sequence[str], route: Route | None) -> dict[str, FoundResponse]:
        """Those that the caller may use. Of two with one ID, it is the user's own, and then the one used last."""
        stored = await find_responses(self._store, caller.tenant, list(filter(is_name, ids)))
        usable = [one for one in stored if self._ownership.admits(one.key, one.state, caller.user, route)]
        return {one.ref.id: one for one in sorted(usable, key=lambda one: one.state.user == caller.user)}

    async def open(self, found: FoundResponse) -> CachedConversation | None:
        """None if it has just been deleted."""
        conversation = await self._cache.open(found.key)
        return conversation if conversation.snapshot.state.uid == found.state.uid else None

    async def output(self, found: FoundResponse) -> list[Object]:
        body = await read_response(self._store, found.state.uid or 0, found.ref.id) or b"{}"
        return await run_sized(lambda: read_reply(jsonio.loads(body), echo={}).items, parses=body)

    async def history(self, conversation: Conversation, ref: ResponseRef, *, but_last: int = 0) -> Path:
        """The messages that it ends, without what has been deleted since."""
        path, state = conversation.path_to(ref.message), conversation.state
        path = path[: max(0, len(path) - but_last)]
        if state.uid is None or ref.removals >= state.removals:
            return path
        removals = await read_removals(self._store, state.uid, start=ref.removals, end=state.removals)
        return await run_heavy(lambda: without(path, removals, self._reader, conversation.messages))

    async def delete_response(self, found: FoundResponse) -> None:
        """Its own input and output leave every later prompt, unless they are items of a managed conversation."""
        output = await self.output(found)
        async with self._leases.hold("turn", found.key, CHANGE_WAIT_SECONDS):
            conversation = await self.open(found)
            if conversation is None or found.state.uid is None:
                return
            snapshot = conversation.snapshot
            for removed in await self._removals_for(found.state.uid, snapshot, found.ref, len(output)):
                await remove(conversation, self._reader, removed)
            item_ids = [item["id"] for item in output if is_name(item.get("id"))]
            await delete_refs(self._store, found.state.uid, [found.ref.id, *item_ids])

    async def _removals_for(self, uid: int, snapshot: Conversation, ref: ResponseRef, output: int) -> list[Removed]:
        """There is always one, so that `copy-store` sees a change."""
        added = ref.added or _last_exchange(snapshot.path_to(ref.message), output)
        path = await self.history(snapshot, ref)
        start = len(await self.history(snapshot, ref, but_last=added))
        items = snapshot.branch if snapshot.state.is_managed else ()
        if start >= len(path) or contains(items, path[-1]) or await has_twin(self._store, uid, ref):
            return [Removed(0, 0, b"")]
        start, last_step = _step_start(path, start), _step_start(path, len(path) - 1)
        removals = [Removed(start, len(path), path[-1].id, takes_results=True)]
        earlier = await read_removals(self._store, uid, start=ref.removals, end=snapshot.state.removals)
        if start < last_step and any(one.start == last_step for one in earlier):
            # Its calls have gone with their results, so later responses hold only what came before those.
            removals.append(Removed(start, last_step, path[last_step - 1].id))
        return removals

    async def filled(
        self, request: Request, body_bytes: int, caller: Caller, route: Route | None, field: str
    ) -> tuple[Request, int]:
        """The request with the stored item in the place of each one that only names it, and its size then."""
        if not request.references:
            return request, body_bytes
        found = await self.find(caller, list(set(request.references.values())), route)
        by_conversation: dict[ConversationKey, dict[int, bytes]] = {}
        for index, item_id in request.references.items():
            if item_id not in found:
                raise _not_stored(field, index + request.offset)
            by_conversation.setdefault(found[item_id].key, {})[index] = found[item_id].ref.message
        items, size = list(request.items), body_bytes
        for key, named in by_conversation.items():  # one at a time, so that the cache may let go of each
            snapshot, messages = (await self._cache.open(key)).snapshot, []
            for index, message_id in named.items():
                message = snapshot.messages.get(message_id)
                if message is None:
                    raise _not_stored(field, index + request.offset)
                messages.append(message)
            whole, size = await self._taken_in(snapshot, messages, size, "the stored items that it names")
            for index, item in zip(named, whole, strict=True):
                items[index] = item
        return replace(request, items=items), size

    async def joined(self, asked: TurnRequest, item: CompactionItem) -> tuple[TurnRequest, ConversationKey | None]:
        """The request as part of the history that its compaction item replaced, and where that is stored."""
        request = asked.request
        readable = item.key if item.is_own else key_at(item.key, asked.target)
        found = await self.find(asked.caller, list({item.key, readable}), asked.target.route)
        conversation = await self.open(found[item.key]) if item.key in found else None
        if conversation is None:
            return asked, None
        snapshot, ref = conversation.snapshot, found[item.key].ref
        if readable in found:
            if ref.removals < snapshot.state.removals:
                kept = await self.history(snapshot, ref)
                if not kept or kept[-1].id != ref.message:
                    return asked, None  # some of what it replaced has been deleted, and must not be recalled
            return replace(asked, replaced=Replaced(item.place, ref.message)), conversation.key

        history = await self.history(snapshot, ref)
        if not history:
            return asked, None
        messages = await run_sized(lambda: _uncompacted(history), scans=history)
        what = "the history that its compaction item stands for"
        restored, size = await self._taken_in(snapshot, messages, asked.body_bytes, what)
        with_history = replace(request, items=[*restored, *request.items[item.place + 1 :]])
        return replace(asked, request=with_history, body_bytes=size), conversation.key

    async def _taken_in(
        self, snapshot: Conversation, messages: Path, body_bytes: int, what: str
    ) -> tuple[list[Object], int]:
        """The items of messages that become part of a request, and its size then. They count as if it had held them."""

        def measure() -> int:
            sizes = {payload: whole_size(payload) for payload in {message.payload for message in messages}}
            return sum(sizes[message.payload] for message in messages)

        size = body_bytes + await run_sized(measure, scans=messages)
        in_flight.check_size(size, what)
        await in_flight.hold("body", size)
        items = await run_sized(lambda: list(map(Message.item, messages)), parses=size, scans=messages)
        return await media.filled(self._store, snapshot, items, is_held=True), size


def _not_stored(field: str, index: int) -> ProxyError:
    return invalid(f"{field}[{index}]", "names an item that is not stored here")


def _last_exchange(path: Path, output: int) -> int:
    """How many messages the output is, with those since the reply before it."""
    start = max(0, len(path) - output)
    while start and path[start - 1].role is not Role.ASSISTANT:
        start -= 1
    return len(path) - start


def _step_start(path: Path, index: int) -> int:
    """No provider takes a call without its result, or one item of a reply without those before it."""
    while index and path[index].depends_on:
        index = max(0, index - path[index].depends_on)
    return index


def _uncompacted(history: Path) -> Path:
    """The history without a provider's earlier compactions, since what they replaced stands before them."""
    seams = [seam for seam in seams_among(history) if is_compaction(seam.summary.item())]
    left_out = {index for seam in seams for index in range(seam.start, seam.summary.index + 1)}
    return [message for message in history if message.index not in left_out]
