"""What the /context endpoints and the `conversations` command do with the store."""

import time
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial

from context_proxy.archive.branches import describe_branches, read_branches
from context_proxy.archive.damage import damaged_parts, describe_damage
from context_proxy.archive.describing import describe_conversation, describe_request
from context_proxy.archive.explanation import Explanation
from context_proxy.archive.input_items import no_such_response
from context_proxy.archive.likeness import Likeness, likeness
from context_proxy.archive.outline import branch_path, list_branches, stored_messages
from context_proxy.archive.pages import Selection
from context_proxy.archive.remembered import read_sources, sources_of
from context_proxy.archive.usage import days_between, usage_report
from context_proxy.concurrency.threads import run_heavy
from context_proxy.engine.committing import Addition
from context_proxy.engine.identity import user_named
from context_proxy.errors import ProxyError, damaged, invalid
from context_proxy.history.content import CountTokens
from context_proxy.history.conversation import Conversation, ConversationKey, SystemPrompt
from context_proxy.history.damage import UNDECODABLE, Remains, remains
from context_proxy.history.exchange import decode_exchange
from context_proxy.limits import MAX_NAME, check_name, is_name
from context_proxy.planning.encoding import decode_checkpoint
from context_proxy.protocols.adapter import ProtocolAdapter, Request
from context_proxy.protocols.registry import ADAPTERS
from context_proxy.store import media
from context_proxy.store.cache import ConversationCache
from context_proxy.store.rows import Overview, Position
from context_proxy.store.sql import SqlStore
from context_proxy.store.usage import DAY_SECONDS
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object

_LARGEST_UID = 2**62


class Archive:
    """A tenant of None stands for every tenant."""

    def __init__(self, store: SqlStore, cache: ConversationCache, count: CountTokens) -> None:
        self._store = store
        self._cache = cache
        self._count = count

    async def page(self, tenant: str | None, *, search: str, after: str, limit: int, user: str = "") -> Object:
        """`after` is the `next` of the page before, or empty."""
        printable = "".join(filter(str.isprintable, search))
        found = await self._store.overviews(
            tenant=tenant,
            user=user_named(user).id if user else None,
            search=printable,
            before=_position(after),
            limit=limit + 1,
        )
        shown = found[:limit]
        has_more = len(found) > limit
        return {
            "object": "list",
            "data": [describe_conversation(overview) for overview in shown],
            "has_more": has_more,
            "next": f"{shown[-1].updated!r}_{shown[-1].uid}" if has_more else None,
        }

    async def costliest(self, tenant: str | None, *, first: str, limit: int) -> Object:
        """Of those that were used on the day `first` or later. Their totals are for all time."""
        since = days_between(first, "").start * DAY_SECONDS
        found = await self._store.overviews(tenant=tenant, costliest_since=since, limit=limit)
        return {"object": "list", "data": [describe_conversation(overview) for overview in found]}

    async def usage(self, tenant: str | None, *, by: str, first: str, last: str) -> Object:
        return await usage_report(self._store, tenant, by=by, first=first, last=last)

    async def find(self, tenant: str | None, name: str, *, preferred: str = "", with_empty: bool = False) -> Overview:
        """Where several tenants use the name, the `preferred` one's is meant."""
        found = []
        if is_name(name):
            found = await self._store.overviews(tenant=tenant, name=name, limit=2, with_empty=with_empty)
        if not found:
            raise ProxyError(404, "conversation_not_found", f"There is no conversation {name[:MAX_NAME]!r}.")
        if len(found) > 1:
            found = await self._store.overviews(tenant=preferred, name=name, limit=1, with_empty=with_empty)
        if not found:
            problem = f"Several tenants have a conversation {name!r}. Name the tenant."
            raise ProxyError(409, "ambiguous_conversation", problem)
        return found[0]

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
        conversation = await self._snapshot(overview)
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
        conversation = await self._snapshot(overview)
        ends = await self._store.request_ends(overview.uid)
        listed = await run_heavy(lambda: list_branches(conversation, [reply for reply, _ in ends]))
        return listed | await self._damage(overview, conversation, await self._remains(overview, conversation))

    async def damage(self, overview: Overview) -> Object:
        """The field that names what is lost, if anything is."""
        conversation = await self._snapshot(overview)
        return await self._damage(overview, conversation, await self._remains(overview, conversation))

    async def messages(self, overview: Overview, branch: str, selection: Selection) -> Object:
        """With the system prompt of the request that ends the branch."""
        conversation = await self._snapshot(overview)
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

    async def export(self, overview: Overview, *, all_branches: bool = False) -> Object:
        return await self._export(overview, await self._snapshot(overview), all_branches=all_branches)

    async def _export(self, overview: Overview, conversation: Conversation, *, all_branches: bool) -> Object:
        newest = await self._remains(overview, conversation)
        items = await run_heavy(lambda: [message.item() for message in newest.messages])
        adapter = ADAPTERS[conversation.state.protocol or overview.protocol]
        document = adapter.export(conversation.system_prompt.messages(), items)
        document |= await self._damage(overview, conversation, newest)
        if not all_branches:
            return await media.filled(self._store, conversation, document)
        writers = await self._store.writers(overview.uid) if overview.is_shared else []
        whole = {
            "id": overview.name,
            "tenant": overview.tenant,
            "user": overview.user,
            "other_users": [user for user in writers if user != overview.user],
            **document,
            "branches": await run_heavy(lambda: describe_branches(conversation)),
            "summaries": [summary.text for summary in conversation.summaries],
            "notes": [note.text for note in conversation.notes],
        }
        return await media.filled(self._store, conversation, whole)

    async def export_user(self, tenant: str | None, user: str) -> AsyncIterator[bytes]:
        """One JSON document, a conversation at a time. One in which somebody else has written is only named."""
        stored_as = user_named(user).id
        tenant = await self._tenant_of(tenant, stored_as)
        found = await self._store.overviews(tenant=tenant, user=stored_as, limit=_LARGEST_UID) if tenant else []

        async def chunks() -> AsyncIterator[bytes]:
            yield b'{"user":%b,"tenant":%b,"conversations":[' % (jsonio.dumps(user), jsonio.dumps(tenant))
            shared, comma = [], b""
            for overview in found:
                # A slow reader leaves time for a delete, or for a second user, so the snapshot decides.
                conversation = (await self._cache.open(ConversationKey(overview.tenant, overview.name))).snapshot
                if conversation.state.uid != overview.uid:
                    continue
                if conversation.state.is_shared:
                    shared.append(overview.name)
                elif conversation.state.messages:  # an empty one has nothing to give, and could not be imported
                    document = await self._export(overview, conversation, all_branches=True)
                    yield comma + await run_heavy(partial(jsonio.dumps, document))
                    comma = b","
            yield b'],"shared":%b}' % jsonio.dumps(shared)

        return chunks()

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

    async def delete(self, tenant: str | None, name: str, *, preferred: str = "") -> None:
        """A conversation whose first request failed is not listed, but it may have summaries, so it can be deleted."""
        was_in_memory = self._cache.forget_unstored(tenant, name=name)
        if was_in_memory and not await self._store.overviews(tenant=tenant, name=name, limit=1, with_empty=True):
            return
        overview = await self.find(tenant, name, preferred=preferred, with_empty=True)
        key = ConversationKey(overview.tenant, overview.name)
        await self._store.delete(key)
        self._cache.forget(key)

    async def erase_user(self, tenant: str | None, user: str) -> int:
        """Returns how many conversations went. Erasing somebody of whom nothing is stored is no error."""
        user = user_named(user).id
        # Even if no tenant has them yet, their first request may be on its way in.
        erased = await self._store.erase_user(await self._tenant_of(tenant, user), user)
        self._cache.forget_unstored(tenant, user=user)
        for key in erased:
            self._cache.forget(key)
        return len(erased)

    async def response(self, tenant: str, response_id: str) -> bytes:
        body = await self._store.whole_response(tenant, response_id) if is_name(response_id) else None
        if body is None:
            raise no_such_response(response_id)
        return body

    async def delete_response(self, tenant: str, response_id: str) -> None:
        await self.response(tenant, response_id)
        await self._store.delete_response(tenant, response_id)

    async def _tenant_of(self, chosen: str | None, user: str) -> str | None:
        """None if none is chosen, and none has such a user."""
        tenants = [chosen] if chosen else await self._store.tenants_of(user)
        if len(tenants) > 1:
            raise ProxyError(409, "ambiguous_user", "Several tenants have a user with this ID. Name the tenant.")
        return tenants[0] if tenants else None

    async def _remains(self, overview: Overview, conversation: Conversation) -> Remains:
        """Of the newest branch."""
        if not conversation.is_broken:
            return Remains(conversation.branch, missing=[])
        log = await self._store.message_log(overview.uid, end=conversation.state.messages)
        return await run_heavy(lambda: remains(log, conversation.state.head, overview.length))

    async def _damage(self, overview: Overview, conversation: Conversation, newest: Remains) -> Object:
        requests = await self._store.request_log(overview.uid, start=0, end=conversation.state.requests)
        if None in requests and not await self._store.existing([overview.uid]):
            return {}  # it has just been deleted
        sentences = await run_heavy(lambda: describe_damage(conversation, requests, newest.missing))
        return {"damage": sentences} if sentences else {}

    async def _snapshot(self, overview: Overview) -> Conversation:
        snapshot = (await self._cache.open(ConversationKey(overview.tenant, overview.name))).snapshot
        if snapshot.state.uid != overview.uid:
            raise ProxyError(404, "conversation_not_found", "The conversation has just been deleted.")
        return snapshot


def _position(after: str) -> Position | None:
    if not after:
        return None
    updated, _, uid = after.partition("_")
    try:
        return Position(updated=float(updated), uid=min(abs(int(uid)), _LARGEST_UID))
    except ValueError:
        raise invalid("after", "must be the 'next' value of an earlier page") from None
