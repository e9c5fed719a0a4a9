"""Exports of a conversation, and of all that is stored of a user."""

from collections.abc import AsyncIterator
from functools import partial

from context_proxy.archive.archive import LARGEST_UID, snapshot_of, tenant_of
from context_proxy.archive.branches import describe_branches
from context_proxy.archive.damage import damage_field, newest_remains
from context_proxy.concurrency.threads import run_heavy
from context_proxy.engine.identity import user_named
from context_proxy.history.conversation import Conversation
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

    async def export(self, overview: Overview, *, all_branches: bool = False) -> Object:
        return await self._export(overview, await snapshot_of(self._cache, overview), all_branches=all_branches)

    async def _export(self, overview: Overview, conversation: Conversation, *, all_branches: bool) -> Object:
        newest = await newest_remains(self._store, overview, conversation)
        items = await run_heavy(lambda: [message.item() for message in newest.messages])
        adapter = ADAPTERS[conversation.state.protocol or overview.protocol]
        document = adapter.export(conversation.system_prompt.messages(), items)
        document |= await damage_field(self._store, overview, conversation, newest)
        if not all_branches:
            return await media.filled(self._store, conversation, document)
        writers = await self._store.writers(overview.uid) if overview.is_shared else []
        whole = {
            "id": overview.name,
            "tenant": overview.tenant,
            "user": overview.user,
            "shared": bool(overview.is_shared),
            "other_users": [user for user in writers if user != overview.user],
            **document,
            "branches": await run_heavy(lambda: describe_branches(conversation)),
            "summaries": [summary.text for summary in conversation.summaries],
            "notes": [note.text for note in conversation.notes],
        }
        return await media.filled(self._store, conversation, whole)

    async def export_user(self, tenant: str | None, user: str) -> tuple[int, AsyncIterator[bytes]]:
        """The number of conversations, and one JSON document, a conversation at a time. Shared ones are only named."""
        stored_as = user_named(user).id
        tenant = await tenant_of(self._store, tenant, stored_as)
        found = await self._store.overviews(tenant=tenant, user=stored_as, limit=LARGEST_UID) if tenant else []

        async def chunks() -> AsyncIterator[bytes]:
            yield b'{"user":%b,"tenant":%b,"conversations":[' % (jsonio.dumps(user), jsonio.dumps(tenant))
            shared, comma = [], b""
            for overview in found:
                # A slow reader leaves time for a delete, or for a second user, so the snapshot decides.
                conversation = (await self._cache.open(overview.key)).snapshot
                if conversation.state.uid != overview.uid:
                    continue
                if conversation.state.is_shared or overview.is_shared:
                    shared.append(overview.name)
                elif conversation.state.messages:  # an empty one has nothing to give, and could not be imported
                    document = await self._export(overview, conversation, all_branches=True)
                    yield comma + await run_heavy(partial(jsonio.dumps, document))
                    comma = b","
            yield b'],"shared":%b}' % jsonio.dumps(shared)

        return sum(not overview.is_shared for overview in found), chunks()
