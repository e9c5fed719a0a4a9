"""Exports of a conversation, and of all that is stored of a user."""

from collections.abc import AsyncIterator, Sequence
from functools import partial

from context_proxy.archive.branches import describe_branches
from context_proxy.archive.conversations import LARGEST_UID, snapshot_of, tenant_of
from context_proxy.archive.damage import damage_field, newest_remains
from context_proxy.concurrency import in_flight
from context_proxy.concurrency.tasks import run_heavy
from context_proxy.engine.identity import user_named
from context_proxy.history.conversation import Conversation
from context_proxy.history.message import Message
from context_proxy.protocols.registry import ADAPTERS
from context_proxy.store import media
from context_proxy.store.cache import ConversationCache
from context_proxy.store.rows import Overview
from context_proxy.store.sql import SqlStore
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object


class Exporter:
    def __init__(self, store: SqlStore, cache: ConversationCache) -> None:
        self._store = store
        self._cache = cache

    async def export(self, overview: Overview, *, all_branches: bool = False) -> tuple[list[str], AsyncIterator[bytes]]:
        """What it has lost, and one JSON document."""
        return await self._export(overview, await snapshot_of(self._cache, overview), all_branches=all_branches)

    async def _export(
        self, overview: Overview, conversation: Conversation, *, all_branches: bool
    ) -> tuple[list[str], AsyncIterator[bytes]]:
        newest = await newest_remains(self._store, overview, conversation)
        items, size = await _parsed(newest.messages, besides=len(conversation.system_prompt.payload))
        adapter = ADAPTERS[conversation.state.protocol or overview.protocol]
        document = adapter.export(await run_heavy(conversation.system_prompt.messages), items)
        document |= await damage_field(self._store, overview, conversation, newest)
        damage = document.get("damage", [])
        if not all_branches:
            return damage, media.written(self._store, conversation, document, size)
        writers = await self._store.writers(overview.uid) if overview.is_shared else []
        whole = {
            "id": overview.name,
            "tenant": overview.tenant,
            "user": overview.user,
            "shared": bool(overview.is_shared),
            "other_users": [user for user in writers if user != overview.user],
            **document,
            "summaries": [summary.text for summary in conversation.summaries],
            "notes": [note.text for note in conversation.notes],
        }
        return damage, self._with_branches(conversation, media.written(self._store, conversation, whole, size))

    async def _with_branches(self, conversation: Conversation, document: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        """A branch at a time, since a text that is stored once may be on any number of them."""
        last = await anext(document)
        async for chunk in document:
            yield last
            last = chunk
        yield last.removesuffix(b"}") + b',"branches":['
        branches, comma = describe_branches(conversation), b""
        while described := await run_heavy(partial(next, branches, None)):
            branch, own = described
            items, size = await _parsed(own)
            if comma:
                branch["messages"] = items
                yield comma
            async for chunk in media.written(self._store, conversation, branch, size):
                yield chunk
            comma = b","
        yield b"]}"

    async def export_user(self, tenant: str | None, user: str) -> tuple[int, AsyncIterator[bytes]]:
        """The number of conversations, and one JSON document, a conversation at a time. Shared ones are only named."""
        stored_as = user_named(user).id
        tenant = await tenant_of(self._store, tenant, stored_as)
        found = await self._store.overviews(tenant=tenant, user=stored_as, limit=LARGEST_UID) if tenant else []

        async def chunks() -> AsyncIterator[bytes]:
            # It goes with the first conversation, so that a lack of room for that is an error with a status.
            opening = b'{"user":%b,"tenant":%b,"conversations":[' % (jsonio.dumps(user), jsonio.dumps(tenant))
            shared, comma = [], b""
            for overview in found:
                # A slow reader leaves time for a delete, or for a second user, so the snapshot decides.
                conversation = (await self._cache.open(overview.key)).snapshot
                if conversation.state.uid != overview.uid:
                    continue
                if conversation.state.is_shared or overview.is_shared:
                    shared.append(overview.name)
                elif conversation.state.messages:  # an empty one has nothing to give, and could not be imported
                    _, document = await self._export(overview, conversation, all_branches=True)
                    yield opening + comma + await anext(document)
                    opening, comma = b"", b","
                    async for chunk in document:
                        yield chunk
            yield opening + b'],"shared":%b}' % jsonio.dumps(shared)

        return sum(not overview.is_shared for overview in found), chunks()


async def _parsed(messages: Sequence[Message], besides: int = 0) -> tuple[list[Object], int]:
    """Their items, and the bytes that now count as in flight."""
    size = besides + sum(len(message.payload) for message in messages)
    await in_flight.hold("text", size)
    return await run_heavy(lambda: [message.item() for message in messages]), size
