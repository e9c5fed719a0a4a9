"""Stored responses, and what each was an answer to."""

from context_proxy.concurrency.threads import run_heavy
from context_proxy.engine.managed import no_such_item
from context_proxy.errors import ProxyError
from context_proxy.history.conversation import Conversation, ConversationKey, SystemPrompt
from context_proxy.history.messages import contains, digest
from context_proxy.history.seams import superseded_in
from context_proxy.limits import MAX_NAME, is_name
from context_proxy.protocols.responses.adapter import without_instructions
from context_proxy.protocols.responses.items import given_id, in_full, item_list, made_id
from context_proxy.protocols.responses.reply import read_reply
from context_proxy.store.cache import ConversationCache
from context_proxy.store.items import Items
from context_proxy.store.rows import ResponseRef
from context_proxy.store.sql import SqlStore
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object


class StoredResponses:
    def __init__(self, store: SqlStore, cache: ConversationCache) -> None:
        self._store = store
        self._cache = cache

    async def body(self, tenant: str, response_id: str) -> bytes:
        body = await self._store.whole_response(tenant, response_id) if is_name(response_id) else None
        if body is None:
            raise _no_such_response(response_id)
        return body

    async def delete(self, tenant: str, response_id: str) -> None:
        await self.body(tenant, response_id)
        await self._store.delete_response(tenant, response_id)

    async def input_items(
        self, tenant: str, response_id: str, *, after: str | None, descending: bool, limit: int
    ) -> Object:
        """A page of its whole history, before any folding."""
        stored = await self._store.responses(tenant, [response_id]) if is_name(response_id) else {}
        found = stored.get(response_id)
        if found is None or found.ref.body is None:
            raise _no_such_response(response_id)
        conversation = await self._cache.open(ConversationKey(tenant, found.conversation))
        uid = conversation.snapshot.state.uid
        if uid is None:
            raise _no_such_response(response_id)
        system_prompt = await self._store.system_prompt(uid, found.ref.system_id)
        listed = await self._store.items_from(uid, 0)
        await conversation.refresh()  # those may be newer than the snapshot
        by_id = await run_heavy(lambda: _by_id(conversation.snapshot, found.ref, system_prompt, listed))

        ids = list(reversed(by_id) if descending else by_id)
        if after is not None and after not in by_id:
            raise no_such_item(after, param="after")
        start = 0 if after is None else ids.index(after) + 1
        shown = [in_full(by_id[item_id], item_id) for item_id in ids[start : start + limit]]
        return item_list(await conversation.filled(shown), has_more=start + limit < len(ids))


def _no_such_response(response_id: str) -> ProxyError:
    return ProxyError(404, "response_not_found", f"No stored response has the ID {response_id[:MAX_NAME]!r}.")


def _by_id(conversation: Conversation, ref: ResponseRef, system: SystemPrompt, listed: Items) -> dict[str, Object]:
    """In order. What is also an item of a managed conversation has the ID that is `listed` there."""
    path = conversation.path_to(ref.message)
    output = read_reply(jsonio.loads(ref.body or b"{}"), echo={}).items
    history = path[superseded_in(path, conversation.seams) : len(path) - len(output)]
    branch = conversation.path_to(listed.head)

    by_id: dict[str, Object] = {}

    def add(item: Object, known_id: str | None, unique: bytes) -> None:
        by_id[known_id if known_id and known_id not in by_id else made_id(item, unique)] = item

    for place, item in enumerate(without_instructions(system.messages())):
        add(item, given_id(item), digest(ref.system_id + place.to_bytes(4)))
    for message in history:
        item = message.item()
        add(item, listed.places[message.index].id if contains(branch, message) else given_id(item), message.id)
    return by_id
