"""Stores a history that comes from a file, with no request to a model."""

import time
from collections.abc import Sequence

from context_proxy.archive.branches import read_branches
from context_proxy.archive.likeness import Likeness, likeness
from context_proxy.concurrency.tasks import run_heavy
from context_proxy.engine.commit import Addition
from context_proxy.engine.identity import user_named
from context_proxy.engine.ownership import Ownership
from context_proxy.errors import ProxyError, invalid
from context_proxy.history.anchors import of_user
from context_proxy.history.content import CountTokens, Role
from context_proxy.history.conversation import MADE, ConversationKey, SystemPrompt, looks_generated
from context_proxy.limits import check_name
from context_proxy.protocols.base import ProtocolAdapter, Request
from context_proxy.settings.routing import RouteTable
from context_proxy.settings.schema import Route
from context_proxy.store.cache import ConversationCache
from context_proxy.store.sql import SqlStore
from context_proxy.text.credentials import masked


class Importer:
    def __init__(self, store: SqlStore, cache: ConversationCache, count: CountTokens) -> None:
        self._cache = cache
        self._count = count
        self._ownership = Ownership(store, cache, RouteTable(()))

    async def key_of(self, tenant: str, name: str, users: Sequence[str], *, shared: bool) -> ConversationKey:
        """Where those users' requests will look for it."""
        check_name("id", name)
        check_name("tenant", tenant)
        user, route = user_named(users[0]).id if users else None, Route(name="import", shared_conversations=shared)
        key = await self._ownership.key_of(tenant, name, user, route)
        is_new = not (await self._cache.open(key)).snapshot.state.messages
        return ConversationKey(tenant, name, MADE) if is_new and looks_generated(name) else key

    async def add(
        self,
        key: ConversationKey,
        adapter: ProtocolAdapter,
        request: Request,
        *,
        users: Sequence[str] = (),
        branches: object = None,
        title: str = "",
        times: Sequence[float] = (),
        updates: bool = False,
    ) -> int:
        """Import a history as a new conversation, with any other `branches` of a whole export. Returns their number.

        `times` are those of its items. If it `updates` an earlier import, it becomes the newest branch of that.
        """
        conversation = await self._cache.open(key)
        if conversation.snapshot.state.messages and not updates:
            raise ProxyError(409, "conversation_exists", f"There is already a conversation {key.name!r}.")
        if not request.items and not branches:
            raise invalid("messages", "holds only system messages")
        described = [{"protocol": adapter.name}] if branches is None else branches
        newest, *others = await run_heavy(lambda: read_branches(described, request, adapter.field, self._count))
        writers = [user_named(user) for user in users]
        user = writers[0].id if writers else None
        is_made = key.scope == MADE
        replies = [message.id for message in newest.path if is_made and message.role is Role.ASSISTANT]
        writes = []
        for branch in (newest, *others):
            addition = Addition(
                reader=branch.reader,
                path=branch.path,
                system_prompt=SystemPrompt.of(request.system_messages),
                time=time.time(),
                found_by_content=is_made,
                route="",
                user=user,
                anchors=[of_user(reply, user) for reply in replies] if branch is newest else (),
                becomes_head=branch is newest,
                title=masked(title),
                message_times={message.id: said for message, said in zip(newest.path, times, strict=False)},
            )
            writes.append(addition.update_for)
        if not await conversation.commit_all(writes, writers):
            raise ProxyError(409, "conversation_exists", f"The conversation {key.name!r} has just been written to.")
        return len(others)

    async def compare(
        self, key: ConversationKey, adapter: ProtocolAdapter, request: Request, users: Sequence[str]
    ) -> Likeness:
        """How a history that is about to be imported stands to what is stored under its ID."""
        stored = (await self._cache.open(key)).snapshot
        writers = [user_named(user).id for user in users]
        return await run_heavy(lambda: likeness(stored, adapter, request.items, writers))
