"""What OpenAI's Responses API keeps, served from the proxy's store: `/v1/conversations`, and stored responses.

Answers are in the API's own shapes, and those with items come as chunks of JSON.
"""

import secrets
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from operator import itemgetter

from context_proxy.concurrency import in_flight
from context_proxy.concurrency.tasks import run_heavy, run_sized
from context_proxy.engine.commit import Addition, remove
from context_proxy.engine.identity import Ownership
from context_proxy.engine.references import References
from context_proxy.errors import ProxyError, lost_history, lost_lease, no_such_conversation
from context_proxy.history.conversation import MADE, Conversation, ConversationKey, SystemPrompt
from context_proxy.history.incoming import IncomingMessages
from context_proxy.history.message import CountTokens, MessageReader, Path, contains, digest
from context_proxy.history.tree import Removed, seams_among, superseded_in
from context_proxy.protocols import ADAPTERS, base
from context_proxy.protocols.responses.request import given_id, in_full, item_list, made_id, without_instructions
from context_proxy.providers.upstream import Caller
from context_proxy.size_limits import MAX_NAME, is_name
from context_proxy.store import media
from context_proxy.store.cache import CachedConversation, ConversationCache
from context_proxy.store.conversations import delete_conversation
from context_proxy.store.driver import Store
from context_proxy.store.leases import CHANGE_WAIT_SECONDS, Leases
from context_proxy.store.responses import (
    FoundResponse,
    Items,
    Managed,
    create_managed,
    find_managed,
    read_item,
    read_item_page,
    read_items_from,
    read_response,
    set_metadata,
)
from context_proxy.store.turns import read_system_prompt
from context_proxy.store.users import Writer
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object

_ADAPTER = ADAPTERS["responses"]


class ManagedConversations:
    """Conversations whose client adds and deletes single items. Any other conversation is not found here.

    The items are the newest branch of an ordinary conversation. Deleting one makes a new branch without it, as an edit
    does, so no summary or recalled passage of it reaches a later prompt. Every change takes the lease that an appended
    turn takes, and so waits for a reply that is under way.
    """

    def __init__(
        self,
        store: Store,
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
        if not await create_managed(self._store, key, _ADAPTER.name, jsonio.dumps(metadata), time.time(), writer):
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
        await set_metadata(self._store, found.uid, jsonio.dumps(metadata), time.time())
        return await self.describe(caller, name)

    async def delete(self, caller: Caller, name: str) -> Object:
        key = (await self._find(caller, name)).key
        await delete_conversation(self._store, key)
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
            added = await read_items_from(
                self._store, found.uid, len(conversation.snapshot.branch) - len(path) + len(branch)
            )
        return await self._written(found.key, added, partial(item_list, has_more=False))

    async def page(
        self, caller: Caller, name: str, *, after: str | None, descending: bool, limit: int
    ) -> AsyncIterator[bytes]:
        found = await self._find(caller, name)
        items = await read_item_page(self._store, found.uid, after=after, descending=descending, limit=limit + 1)
        if items is None:
            raise _no_such_item(after or "", param="after")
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
        found = await find_managed(self._store, caller.tenant, name) if is_name(name) else None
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
        found = await read_item(self._store, uid, item_id) if is_name(item_id) else None
        if found is None or not found.places:
            raise _no_such_item(item_id)
        return found

    async def _extended(
        self, branch: Path, caller: Caller, key: ConversationKey, items: list[Object], body_bytes: int
    ) -> Path:
        """They are read as the input of a turn in that conversation would be."""
        body = {"model": base.EXPORT_MODEL, "conversation": key.name, "input": items}
        parsed = await run_sized(lambda: _ADAPTER.parse(body), parses=body_bytes, scans=items)
        request, size = await self._references.filled(parsed, body_bytes, caller, None, "items")
        return await run_sized(
            lambda: IncomingMessages(request.items, self._reader, field="items").complete(branch, len(branch)),
            analyses=(size, request.items),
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
            parses=size,
            scans=items.places,
        )
        return media.written(self._store, snapshot, answer_with(shown), size)


class StoredResponses:
    """Stored responses, and what each was an answer to."""

    def __init__(self, store: Store, references: References) -> None:
        self._store = store
        self._references = references

    async def body(self, caller: Caller, response_id: str) -> bytes:
        uid = (await self._find(caller, response_id)).state.uid
        body = await read_response(self._store, uid, response_id) if uid else None
        if body is None:
            raise _no_such_response(response_id)
        return body

    async def delete(self, caller: Caller, response_id: str) -> None:
        await self._references.delete_response(await self._find(caller, response_id))

    async def input_items(
        self, caller: Caller, response_id: str, *, after: str | None, descending: bool, limit: int
    ) -> AsyncIterator[bytes]:
        """The JSON of a page of its whole history, before any folding."""
        found = await self._find(caller, response_id)
        conversation, uid = await self._references.open(found), found.state.uid
        if conversation is None or uid is None:
            raise _no_such_response(response_id)
        system_prompt = await read_system_prompt(self._store, uid, found.ref.system_id)
        listed = await read_items_from(self._store, uid, 0)
        await conversation.refresh()  # those may be newer than the snapshot
        snapshot, output = conversation.snapshot, await self._references.output(found)
        path = await self._references.history(snapshot, found.ref, but_last=len(output))
        size = sum(len(message.payload) for message in path) + len(system_prompt.payload)
        await in_flight.hold("text", size)
        by_id = await run_heavy(lambda: _by_id(snapshot, path, system_prompt, listed))

        ids = list(reversed(by_id) if descending else by_id)
        if after is not None and after not in by_id:
            raise _no_such_item(after, param="after")
        start = 0 if after is None else ids.index(after) + 1
        shown = [in_full(by_id[item_id], item_id) for item_id in ids[start : start + limit]]
        return media.written(self._store, snapshot, item_list(shown, has_more=start + limit < len(ids)), size)

    async def _find(self, caller: Caller, response_id: str) -> FoundResponse:
        found = (await self._references.find(caller, [response_id], route=None)).get(response_id)
        if found is None or found.size is None:
            raise _no_such_response(response_id)
        return found


async def _enter(conversation: CachedConversation, found: Managed, writer: Writer | None) -> None:
    if await conversation.entered(writer, shares=found.state.user is not None) is not conversation:
        is_taken = conversation.snapshot.state.user != found.state.user
        raise no_such_conversation(conversation.key.name) if conversation.deleted or is_taken else _erased()


def _by_id(conversation: Conversation, path: Path, system: SystemPrompt, listed: Items) -> dict[str, Object]:
    """In order. What is also an item of a managed conversation has the ID that is `listed` there."""
    history = path[superseded_in(path, seams_among(path)) :]
    branch = conversation.path_to(listed.head)

    by_id: dict[str, Object] = {}

    def add(item: Object, known_id: str | None, unique: bytes) -> None:
        by_id[known_id if known_id and known_id not in by_id else made_id(item, unique)] = item

    for place, item in enumerate(without_instructions(system.messages())):
        add(item, given_id(item), digest(system.id + place.to_bytes(4)))
    for message in history:
        item = message.item()
        add(item, listed.places[message.index].id if contains(branch, message) else given_id(item), message.id)
    return by_id


def _erased() -> ProxyError:
    return ProxyError(409, "user_erased", "This request's user was erased while it waited, so it was not stored.")


def _no_such_item(item_id: str, param: str | None = None) -> ProxyError:
    return ProxyError(404, "item_not_found", f"No item here has the ID {item_id[:MAX_NAME]!r}.", param)


def _no_such_response(response_id: str) -> ProxyError:
    return ProxyError(404, "response_not_found", f"No stored response has the ID {response_id[:MAX_NAME]!r}.")
