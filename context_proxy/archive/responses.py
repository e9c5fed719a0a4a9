"""Stored responses, and what each was an answer to."""

from collections.abc import AsyncIterator

from context_proxy.archive.responses_api import no_such_item
from context_proxy.concurrency import in_flight
from context_proxy.concurrency.tasks import run_heavy
from context_proxy.engine.references import References
from context_proxy.errors import ProxyError
from context_proxy.history.conversation import Conversation, SystemPrompt
from context_proxy.history.message import Path, contains, digest
from context_proxy.history.seams import seams_among, superseded_in
from context_proxy.limits import MAX_NAME
from context_proxy.protocols.responses.items import given_id, in_full, item_list, made_id
from context_proxy.protocols.responses.request import without_instructions
from context_proxy.providers.upstream import Caller
from context_proxy.store import media
from context_proxy.store.items import Items
from context_proxy.store.rows import FoundResponse
from context_proxy.store.sql import SqlStore
from context_proxy.text.jsonio import Object


class StoredResponses:
    def __init__(self, store: SqlStore, references: References) -> None:
        self._store = store
        self._references = references

    async def body(self, caller: Caller, response_id: str) -> bytes:
        uid = (await self._find(caller, response_id)).state.uid
        body = await self._store.whole_response(uid, response_id) if uid else None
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
        system_prompt = await self._store.system_prompt(uid, found.ref.system_id)
        listed = await self._store.items_from(uid, 0)
        await conversation.refresh()  # those may be newer than the snapshot
        snapshot, output = conversation.snapshot, await self._references.output(found)
        path = await self._references.history(snapshot, found.ref, but_last=len(output))
        size = sum(len(message.payload) for message in path) + len(system_prompt.payload)
        await in_flight.hold("text", size)
        by_id = await run_heavy(lambda: _by_id(snapshot, path, system_prompt, listed))

        ids = list(reversed(by_id) if descending else by_id)
        if after is not None and after not in by_id:
            raise no_such_item(after, param="after")
        start = 0 if after is None else ids.index(after) + 1
        shown = [in_full(by_id[item_id], item_id) for item_id in ids[start : start + limit]]
        return media.written(self._store, snapshot, item_list(shown, has_more=start + limit < len(ids)), size)

    async def _find(self, caller: Caller, response_id: str) -> FoundResponse:
        found = (await self._references.find(caller, [response_id], route=None)).get(response_id)
        if found is None or found.size is None:
            raise _no_such_response(response_id)
        return found


def _no_such_response(response_id: str) -> ProxyError:
    return ProxyError(404, "response_not_found", f"No stored response has the ID {response_id[:MAX_NAME]!r}.")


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
