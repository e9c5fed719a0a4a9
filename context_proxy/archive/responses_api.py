"""Conversations whose client adds and deletes single items, through `/v1/conversations`.

The items are the newest branch of an ordinary conversation. Deleting one makes a new branch without it, as an edit
does, so no summary or recalled passage of it reaches a later prompt. Every change takes the lease that an appended turn
takes, and so waits for a reply that is under way.
"""

import secrets
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from operator import itemgetter

from context_proxy.concurrency import in_flight
from context_proxy.concurrency.tasks import run_sized
from context_proxy.engine.commit import Addition, remove
from context_proxy.engine.ownership import Ownership
from context_proxy.engine.references import References
from context_proxy.errors import ProxyError, lost_history, lost_lease, no_such_conversation
from context_proxy.history.content import CountTokens
from context_proxy.history.conversation import MADE, ConversationKey
from context_proxy.history.incoming import IncomingMessages
from context_proxy.history.message import MessageReader, Path
from context_proxy.history.removals import Removed
from context_proxy.limits import MAX_NAME, is_name
from context_proxy.protocols import envelope
from context_proxy.protocols.registry import ADAPTERS
from context_proxy.protocols.responses.items import in_full, item_list
from context_proxy.providers.upstream import Caller
from context_proxy.store import media
from context_proxy.store.cache import ConversationCache
from context_proxy.store.cached import CachedConversation
from context_proxy.store.items import Items, Managed
from context_proxy.store.leases import CHANGE_WAIT_SECONDS, Leases
from context_proxy.store.sql import SqlStore
from context_proxy.store.users import Writer
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object

_ADAPTER = ADAPTERS["responses"]


class ManagedConversations:
    """Its answers are in the API's own shapes, and those with items come as chunks of JSON.

    Any other conversation is not found here.
    """

    def __init__(
        self,
        store: SqlStore,
        cache: ConversationCache,
        leases: Leases,
        ownership: Ownership,
        references: References,
        count: CountTokens,
    ) -> None:
        self._store = store
        self._cache = cache
        self._leases = leases
        self._ownership = ownership
        self._references = references
        self._reader = MessageReader(_ADAPTER.name, _ADAPTER.read, count)

    async def create(
        self, caller: Caller, metadata: Object, items: list[Object], body_bytes: int, writer: Writer | None
    ) -> Object:
        key = ConversationKey(caller.tenant, f"conv_{secrets.token_hex(16)}", MADE)
        path = await self._extended((), caller, key, items, body_bytes)  # a bad item must leave no conversation behind
        if not await self._store.create_managed(key, _ADAPTER.name, jsonio.dumps(metadata), time.time(), writer):
            raise _erased()
        if path:
            await self._append(await self._open(key), path, start=0)
        return await self.describe(caller, key.name)

    async def describe(self, caller: Caller, name: str) -> Object:
        found = await self._find(caller, name)
        metadata = jsonio.loads(found.metadata)
        return {"id": name, "object": "conversation", "created_at": int(found.created), "metadata": metadata}

    async def update(self, caller: Caller, name: str, metadata: Object, writer: Writer | None) -> Object:
        found = await self._find(caller, name)
        if writer:
            await _enter(await self._open(found.key), found, writer)
        await self._store.set_metadata(found.uid, jsonio.dumps(metadata), time.time())
        return await self.describe(caller, name)

    async def delete(self, caller: Caller, name: str) -> Object:
        key = (await self._find(caller, name)).key
        await self._store.delete(key)
        self._cache.forget(key)
        return {"id": name, "object": "conversation.deleted", "deleted": True}

    async def add_items(
        self, caller: Caller, name: str, items: list[Object], body_bytes: int, writer: Writer | None
    ) -> AsyncIterator[bytes]:
        async with self._changing(caller, name) as (found, conversation):
            branch = conversation.snapshot.branch
            path = await self._extended(branch, caller, found.key, items, body_bytes)
            # The answer lists them. A refusal for lack of room must come now, or its retry would add them twice.
            sizes = [len(message.payload) for message in path[len(branch) :]]
            await in_flight.hold("text", sum(sizes))
            await in_flight.hold("media", max(sizes, default=0))
            await _enter(conversation, found, writer)
            await self._append(conversation, path, start=len(branch))
            added = await self._store.items_from(found.uid, len(conversation.snapshot.branch) - len(path) + len(branch))
        return await self._written(found.key, added, partial(item_list, has_more=False))

    async def page(
        self, caller: Caller, name: str, *, after: str | None, descending: bool, limit: int
    ) -> AsyncIterator[bytes]:
        found = await self._find(caller, name)
        items = await self._store.item_page(found.uid, after=after, descending=descending, limit=limit + 1)
        if items is None:
            raise no_such_item(after or "", param="after")
        shown = items._replace(places=items.places[:limit])
        return await self._written(found.key, shown, partial(item_list, has_more=len(items.places) > limit))

    async def item(self, caller: Caller, name: str, item_id: str) -> AsyncIterator[bytes]:
        found = await self._find(caller, name)
        return await self._written(found.key, await self._find_item(found.uid, item_id), itemgetter(0))

    async def delete_item(self, caller: Caller, name: str, item_id: str) -> Object:
        async with self._changing(caller, name) as (found, conversation):
            items = await self._find_item(found.uid, item_id)
            if items.head != conversation.snapshot.state.head:
                raise lost_lease()
            (item,) = items.places
            removed = Removed(item.place, item.place + 1, conversation.snapshot.branch[item.place].id)
            await remove(conversation, self._reader, removed, item)
        return await self.describe(caller, name)

    @asynccontextmanager
    async def _changing(self, caller: Caller, name: str) -> AsyncIterator[tuple[Managed, CachedConversation]]:
        found = await self._find(caller, name)
        async with self._leases.hold("turn", found.key, CHANGE_WAIT_SECONDS):
            yield found, await self._open(found.key)

    async def _find(self, caller: Caller, name: str) -> Managed:
        found = await self._store.managed(caller.tenant, name) if is_name(name) else None
        if found is None or not self._ownership.admits(found.key, found.state, caller.user, route=None):
            raise no_such_conversation(name[:MAX_NAME])
        return found

    async def _open(self, key: ConversationKey) -> CachedConversation:
        conversation = await self._cache.open(key)
        if not conversation.snapshot.state.is_managed:  # it has just been deleted
            raise no_such_conversation(key.name)
        if conversation.snapshot.is_broken:
            raise lost_history()
        return conversation

    async def _find_item(self, uid: int, item_id: str) -> Items:
        found = await self._store.item(uid, item_id) if is_name(item_id) else None
        if found is None or not found.places:
            raise no_such_item(item_id)
        return found

    async def _extended(
        self, branch: Path, caller: Caller, key: ConversationKey, items: list[Object], body_bytes: int
    ) -> Path:
        """They are read as the input of a turn in that conversation would be."""
        body = {"model": envelope.EXPORT_MODEL, "conversation": key.name, "input": items}
        parsed = await run_sized(lambda: _ADAPTER.parse(body), json_bytes=body_bytes, messages_walked=len(items))
        request, size = await self._references.filled(parsed, body_bytes, caller, None, "items")
        return await run_sized(
            lambda: IncomingMessages(request.items, self._reader, field="items").complete(branch, len(branch)),
            messages_read=len(request.items),
            text_bytes=size,
        )

    async def _append(self, conversation: CachedConversation, path: Path, *, start: int) -> None:
        addition = Addition(
            reader=self._reader,
            path=path,
            system_prompt=conversation.snapshot.system_prompt,
            time=time.time(),
            found_by_content=False,
            route=conversation.snapshot.state.head_route,
            appended_at=start,
        )
        await conversation.commit(addition.update_for)

    async def _written(
        self, key: ConversationKey, items: Items, answer_with: Callable[[list[Object]], Object]
    ) -> AsyncIterator[bytes]:
        snapshot = (await self._open(key)).snapshot
        branch = snapshot.path_to(items.head)
        size = sum(len(branch[item.place].payload) for item in items.places)
        await in_flight.hold("text", size)
        shown = await run_sized(
            lambda: [in_full(branch[item.place].item(), item.id) for item in items.places],
            json_bytes=size,
            messages_walked=len(items.places),
        )
        return media.written(self._store, snapshot, answer_with(shown), size)


async def _enter(conversation: CachedConversation, found: Managed, writer: Writer | None) -> None:
    if await conversation.entered(writer, shares=found.state.user is not None) is not conversation:
        is_taken = conversation.snapshot.state.user != found.state.user
        raise no_such_conversation(conversation.key.name) if conversation.deleted or is_taken else _erased()


def _erased() -> ProxyError:
    return ProxyError(409, "user_erased", "This request's user was erased while it waited, so it was not stored.")


def no_such_item(item_id: str, param: str | None = None) -> ProxyError:
    return ProxyError(404, "item_not_found", f"No item here has the ID {item_id[:MAX_NAME]!r}.", param)
