"""Stores a history that comes from a file, with no request to a model."""

import time
from collections.abc import Sequence

from context_proxy.archive.branches import read_branches
from context_proxy.archive.likeness import Likeness, likeness
from context_proxy.concurrency.threads import run_heavy
from context_proxy.engine.committing import Addition
from context_proxy.engine.identity import user_named
from context_proxy.errors import ProxyError, invalid
from context_proxy.history.content import CountTokens
from context_proxy.history.conversation import ConversationKey, SystemPrompt
from context_proxy.limits import check_name
from context_proxy.protocols.adapter import ProtocolAdapter, Request
from context_proxy.store.cache import ConversationCache


class Importer:
    def __init__(self, cache: ConversationCache, count: CountTokens) -> None:
        self._cache = cache
        self._count = count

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
        check_name("id", key.name)
        check_name("tenant", key.tenant)
        conversation = await self._cache.open(key)
        if conversation.snapshot.state.messages and not updates:
            raise ProxyError(409, "conversation_exists", f"There is already a conversation {key.name!r}.")
        if not request.items:
            raise invalid("messages", "holds only system messages")
        described = [{"protocol": adapter.name}] if branches is None else branches
        newest, *others = await run_heavy(lambda: read_branches(described, request, adapter.field, self._count))
        writers = [user_named(user) for user in users]
        writes = []
        for branch in (newest, *others):
            addition = Addition(
                reader=branch.reader,
                path=branch.path,
                system_prompt=SystemPrompt.of(request.system_messages),
                time=time.time(),
                found_by_content=key.looks_generated and branch is newest,
                user=writers[0].id if writers else None,
                becomes_head=branch is newest,
                title=title,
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
        check_name("id", key.name)
        check_name("tenant", key.tenant)
        stored = (await self._cache.open(key)).snapshot
        writers = [user_named(user).id for user in users]
        return await run_heavy(lambda: likeness(stored, adapter, request.items, writers))
