"""What the inspector shows of one conversation: its requests, their prompts, its branches and their messages."""

from collections.abc import Callable
from functools import partial

from context_proxy.archive.conversations import snapshot_of
from context_proxy.archive.damage import damage_field, damaged_parts, newest_remains
from context_proxy.archive.describing import describe_request
from context_proxy.archive.outline import branch_path, list_branches, stored_messages
from context_proxy.archive.pages import Selection
from context_proxy.archive.remembered import read_sources, sources_of
from context_proxy.concurrency.tasks import run_heavy
from context_proxy.errors import ProxyError, damaged
from context_proxy.history.content import CountTokens
from context_proxy.history.conversation import Conversation
from context_proxy.history.damage import UNDECODABLE
from context_proxy.history.exchange import decode_exchange
from context_proxy.inspector.reasons import Explanation
from context_proxy.planning.encoding import decode_checkpoint
from context_proxy.store.cache import ConversationCache
from context_proxy.store.rows import Overview
from context_proxy.store.sql import SqlStore
from context_proxy.text.jsonio import Object


class Inspection:
    def __init__(self, store: SqlStore, cache: ConversationCache, count: CountTokens) -> None:
        self._store = store
        self._cache = cache
        self._count = count

    async def ledger(self, overview: Overview, *, start: int, limit: int) -> Object:
        end = min(start + limit, overview.requests)
        requests = await self._store.request_log(overview.uid, start=start, end=end)
        numbered = [(number, request) for number, request in enumerate(requests, start + 1) if request]
        rows = await run_heavy(lambda: [describe_request(number, request) for number, request in numbered])
        return {"object": "list", "data": rows, "has_more": end < overview.requests}

    async def explain(self, overview: Overview, number: int, selection: Selection) -> Object:
        return await self._explain(overview, number, lambda explanation: explanation.describe(selection))

    async def prompt(self, overview: Overview, number: int, *, start: int, limit: int, outline: bool) -> Object:
        describe = partial(Explanation.describe_prompt, start=start, limit=limit, outline=outline)
        return await self._explain(overview, number, describe)

    async def _explain(self, overview: Overview, number: int, describe: Callable[[Explanation], Object]) -> Object:
        if not 0 < number <= overview.requests:
            raise ProxyError(404, "request_not_found", f"This conversation's requests are 1 to {overview.requests}.")
        (request,) = await self._store.request_log(overview.uid, start=number - 1, end=number)
        conversation = await snapshot_of(self._cache, overview)
        lost = [part for part in await run_heavy(lambda: damaged_parts(request)) if part != "bill"]
        if request is None or lost:
            raise damaged(f"This request's {' and '.join(lost)} cannot be read.")
        if conversation.losses.messages and not await run_heavy(lambda: conversation.path_to(request.reply)):
            raise damaged("A message of this request is lost.")
        system_prompt = await self._store.system_prompt(overview.uid, request.system_id)
        checkpoint = await run_heavy(lambda: decode_checkpoint(request.checkpoint))
        replayed = [replay.request for replay in checkpoint.replays.values()]
        exchanges = await self._store.exchanges(overview.uid, replayed) if replayed else {}
        try:
            await run_heavy(lambda: list(map(decode_exchange, exchanges.values())))
        except UNDECODABLE:
            raise damaged("The earlier look-ups that this request held cannot be read.") from None
        sources = [] if overview.is_shared else await run_heavy(lambda: sources_of(request, checkpoint, exchanges))
        pasts = await read_sources(self._store, self._cache, overview.tenant, sources, self._count)

        def explain() -> Object:
            system_messages = system_prompt.messages()
            explanation = Explanation(conversation, request, checkpoint, system_messages, exchanges, pasts, self._count)
            return {"request": describe_request(number, request), **describe(explanation)}

        return await run_heavy(explain)

    async def branches(self, overview: Overview) -> Object:
        conversation = await snapshot_of(self._cache, overview)
        ends = await self._store.request_ends(overview.uid)
        listed = await run_heavy(lambda: list_branches(conversation, [reply for reply, _ in ends], self._count))
        return listed | await self._damage(overview, conversation)

    async def damage(self, overview: Overview) -> Object:
        return await self._damage(overview, await snapshot_of(self._cache, overview))

    async def _damage(self, overview: Overview, conversation: Conversation) -> Object:
        newest = await newest_remains(self._store, overview, conversation)
        return await damage_field(self._store, overview, conversation, newest)

    async def messages(self, overview: Overview, branch: str, selection: Selection) -> Object:
        """With the system prompt of the request that ends the branch."""
        conversation = await snapshot_of(self._cache, overview)
        path = await run_heavy(lambda: branch_path(conversation, branch))
        system_prompt = conversation.system_prompt
        if path is conversation.branch and conversation.is_broken:
            raise damaged("This branch has lost a message. The export has the others.")
        if path is not conversation.branch:
            system_id = dict(await self._store.request_ends(overview.uid)).get(path[-1].id, b"")
            system_prompt = await self._store.system_prompt(overview.uid, system_id)
        return await run_heavy(
            lambda: stored_messages(conversation, path, system_prompt.messages(), selection, self._count)
        )
