"""The first step of a turn: from a request to its conversation and whole history.

1. Whatever the request only names is filled in: stored items, and what its compaction item stands for (references.py).
2. Its conversation is found, by the response that it follows, by its name or by its content (identity.py).
3. If it may append, it waits for the conversation's lease. Then the snapshot is brought up to date.
4. Its messages are compared with the snapshot, which gives the whole history (history/appends_and_edits.py).
"""

import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from typing import NamedTuple

from context_proxy.concurrency import in_flight
from context_proxy.concurrency.tasks import run_sized
from context_proxy.engine.identity import ConversationFinder, Ownership, new_key, own_key
from context_proxy.engine.references import References
from context_proxy.errors import ProxyError, StoreError, invalid, lost_history, no_such_conversation
from context_proxy.history.appends_and_edits import HistoryMode, ResolvedHistory, resolve_after, resolve_history
from context_proxy.history.conversation import (
    MADE,
    OLD,
    ClientStyle,
    Conversation,
    ConversationKey,
    ConversationState,
    Spend,
    SystemPrompt,
)
from context_proxy.history.incoming import IncomingMessages, identical_prefix
from context_proxy.history.message import CountTokens, MessageReader, Path, starts_with
from context_proxy.immutable import replace
from context_proxy.prompt.draft import ResolvedTurn, TurnRequest
from context_proxy.store.cache import CachedConversation, ConversationCache
from context_proxy.store.conversations import read_unanswered_summaries
from context_proxy.store.driver import Store
from context_proxy.store.leases import Lease, Leases
from context_proxy.store.turns import read_system_prompt
from context_proxy.telemetry.logs import DegradedMode, Observer, store_optional
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object

_MOST_MESSAGES_TO_MEASURE = 64  # with more new messages than this, the whole body's size stands in for theirs
_RETRY_SECONDS = 3600  # so long after a first request has failed may a retry take its summaries
_MOST_FAILURES = 64  # of one tenant and user, latest first, that are looked at


class _Place(NamedTuple):
    key: ConversationKey
    mode: HistoryMode  # how the request is read there
    seen: ConversationState | None = None  # its state, if finding it has asked the store
    like: Sequence[ConversationKey] = ()  # of a new conversation: others that open as it does


class Resolver:
    def __init__(
        self,
        store: Store,
        cache: ConversationCache,
        leases: Leases,
        ownership: Ownership,
        references: References,
        observer: Observer,
        count: CountTokens,
    ) -> None:
        self._store = store
        self._cache = cache
        self._leases = leases
        self._ownership = ownership
        self._references = references
        self._observer = observer
        self._count = count
        self._finder = ConversationFinder(store, cache, observer)

    @asynccontextmanager
    async def resolve(self, asked: TurnRequest) -> AsyncIterator[ResolvedTurn]:
        """A turn that may append holds its conversation's lease until it commits, so the next one sees its reply."""
        asked, compacted_in = await self._filled_in(asked)
        adapter, request = asked.adapter, asked.request
        reader = MessageReader(adapter.name, adapter.read, self._count)
        incoming = await run_sized(
            lambda: IncomingMessages(request.items, reader, field=adapter.field, offset=request.offset),
            parses=asked.body_bytes,
        )
        if request.follows:
            yield await self._after_response(asked, incoming, request.follows)
            return

        while True:  # again if the conversation was deleted meanwhile, or has gone to another user
            place = await self._locate(asked, incoming, compacted_in)
            as_read, compacted_in = replace(asked, mode=place.mode), None
            may_append = await self._may_append(as_read, incoming, place.key)
            async with self._lease(asked, place.key, may_append=may_append) as lease:
                turn = await self._in_conversation(as_read, incoming, place, lease, may_append=may_append)
                if turn is not None:
                    yield turn
                    return

    async def _filled_in(self, asked: TurnRequest) -> tuple[TurnRequest, ConversationKey | None]:
        """The request with what it names, and the conversation that its compaction item came from."""
        if not asked.stores:
            _check_is_whole(asked)
        if asked.request.continues_thread or not asked.stores:
            asked = replace(asked, mode=HistoryMode.FULL)  # in a thread, the model would read restored messages twice
        if asked.request.references:
            filled, size = await self._references.filled(
                asked.request, asked.body_bytes, asked.caller, asked.target.route, asked.adapter.field
            )
            asked = replace(asked, request=filled, body_bytes=size)
        if asked.request.conversation:
            return replace(asked, conversation=asked.request.conversation, mode=HistoryMode.APPEND), None
        if asked.request.compaction and asked.mode is not HistoryMode.APPEND and asked.stores:
            with store_optional(self._observer, f"Request {asked.id} cannot recall what it has compacted."):
                return await self._references.joined(asked, asked.request.compaction)
        return asked, None

    async def _locate(
        self, asked: TurnRequest, incoming: IncomingMessages, compacted_in: ConversationKey | None
    ) -> _Place:
        if asked.conversation:
            return await self._by_name(asked, incoming, asked.conversation)
        if compacted_in or asked.mode is HistoryMode.APPEND:
            return _Place(compacted_in or new_key(asked), asked.mode)
        return await self._by_content(asked, incoming)

    async def _by_name(self, asked: TurnRequest, incoming: IncomingMessages, name: str) -> _Place:
        tenant, user, route = asked.caller.tenant, asked.caller.user, asked.target.route
        if not asked.stores:
            return _Place(ConversationKey.volatile(tenant, name, user), asked.mode)
        try:
            found = await self._ownership.find(tenant, name, user, route)
        except StoreError as error:
            key = own_key(tenant, name, user, route)
            if await self._may_append(asked, incoming, key):
                raise
            self._observer.degraded(DegradedMode.STORE, "", f"{error.message} Request {asked.id} counts as new.")
            return _Place(key, asked.mode)
        return _Place(found.key, asked.mode, found.state)

    async def _by_content(self, asked: TurnRequest, incoming: IncomingMessages) -> _Place:
        """Content is too weak a sign to add any text on, unless the route asks for that."""
        found = None
        with store_optional(self._observer, f"Request {asked.id} counts as new."):
            found = await self._finder.find(asked, incoming)
        if found is None:
            return _Place(new_key(asked), HistoryMode.FULL)
        if found.rivals:
            return _Place(new_key(asked), HistoryMode.FULL, like=[found.key, *found.rivals])
        restores = found.by_two_replies and asked.mode is HistoryMode.WINDOW
        return _Place(found.key, HistoryMode.WINDOW if restores else HistoryMode.FULL, found.state)

    async def _may_append(self, asked: TurnRequest, incoming: IncomingMessages, key: ConversationKey) -> bool:
        """It must be known before the snapshot is taken, so it goes by what is in memory, and errs toward yes."""
        if asked.mode is not HistoryMode.AUTO:
            return asked.mode is HistoryMode.APPEND
        cached = self._cache.get(key)
        if cached and cached.snapshot.state.client_style is ClientStyle.RESENDS:
            return False
        return not await run_sized(incoming.has_reply, scans=incoming, parses=asked.body_bytes)

    def _lease(
        self, asked: TurnRequest, key: ConversationKey, *, may_append: bool
    ) -> AbstractAsyncContextManager[Lease | None]:
        """A user needs it too where they may be the first to claim a conversation from before there were scopes."""
        may_claim = key.scope == OLD and asked.writer and self._cache.peek(key).snapshot.state.user is None
        if (may_append or may_claim) and not asked.dry_run:
            return self._leases.hold("turn", key, asked.target.route.timeout)
        return nullcontext()

    async def _in_conversation(
        self, asked: TurnRequest, incoming: IncomingMessages, place: _Place, lease: Lease | None, *, may_append: bool
    ) -> ResolvedTurn | None:
        """None if that conversation turns out not to be the request's."""
        key, seen, failure = place.key, place.seen, None
        if lease:
            seen, failure = None, lease.failure  # the turn before may have ended since its state was seen
        try:
            conversation = await self._cache.open(key, seen)
            if not self._is_meant(conversation, asked):
                return None
            conversation = await self._for_turn(conversation, asked)
        except StoreError as error:
            if may_append:
                raise
            conversation, failure = self._cache.peek(key), error

        snapshot = conversation.snapshot
        identical = 0 if asked.mode is HistoryMode.APPEND else identical_prefix(snapshot, incoming)
        history = await run_sized(
            lambda: resolve_history(snapshot, incoming, asked.mode, identical, asked.replaced),
            analyses=(_new_bytes(asked, incoming, identical), range(identical, len(incoming))),
        )
        if failure and history.needs_store:
            raise failure
        if _needs_what_is_lost(asked, snapshot, history):
            raise lost_history()
        state = snapshot.state
        is_new = not (asked.conversation or state.messages)
        found_by_content = state.found_by_content or is_new or (key.scope == MADE and not state.is_managed)
        if found_by_content and not asked.dry_run:
            self._finder.remember(asked.caller, incoming, key)
        if is_new and asked.stores and not (asked.dry_run or failure) and len(history.path) > 1:
            with store_optional(self._observer, f"Request {asked.id} is summarised afresh."):
                await self._copy_summaries(conversation, history.path, asked.caller.user, place.like)

        system_messages = asked.request.system_messages
        if history.restored > history.superseded:  # a client that has only compacted sends all that it means to
            system_messages = await _inherited(asked, snapshot.system_prompt)
        if conversation.unstored.requests:
            snapshot = replace(snapshot, recent_requests=snapshot.recent_requests + conversation.unstored.requests)
        admits = self._admits(key, asked)
        return ResolvedTurn(
            asked, conversation, snapshot, incoming, history, system_messages, found_by_content, admits, lease, failure
        )

    def _is_meant(self, conversation: CachedConversation, asked: TurnRequest) -> bool:
        key, state = conversation.key, conversation.snapshot.state
        if state.uid is None and not conversation.unstored.requests:  # only the proxy begins one in these two scopes
            return key.scope != OLD and not (key.scope == MADE and asked.conversation)
        return self._admits(key, asked)(state)

    def _admits(self, key: ConversationKey, asked: TurnRequest) -> Callable[[ConversationState], bool]:
        user, route = asked.caller.user, asked.target.route
        if asked.conversation and not asked.request.follows:
            return lambda state: self._ownership.goes_on_in(key, state, user, route)
        return lambda state: self._ownership.admits(key, state, user, route)

    async def _for_turn(self, conversation: CachedConversation, asked: TurnRequest) -> CachedConversation:
        key, state = conversation.key, conversation.snapshot.state
        if asked.request.conversation and not state.is_managed:
            raise no_such_conversation(key.name, param="conversation")
        if state.uid is not None and not (state.messages or state.is_managed or asked.dry_run):
            # A first request failed and left its summaries. They must not expire under this retry.
            await conversation.reserve()
        return conversation if asked.dry_run else await conversation.for_writer(asked.writer)

    async def _copy_summaries(
        self, conversation: CachedConversation, path: Path, user: str | None, like: Sequence[ConversationKey]
    ) -> None:
        """Spare a new conversation with no ID the summaries of its history that were already paid for.

        Its request may retry a first one that failed, or open as the conversations `like` do. It cannot take one of
        those: somebody else may have sent the same text, and was told that conversation's name. A summary is copied
        only if its last message is on the request's own path. That ID fixes all that was summarised, so a copy tells
        nothing that the request did not send itself.
        """
        usable = {
            summary.span: summary
            for source in like or await self._failed_attempt(conversation.key.tenant, path, user)
            for summary in (await self._cache.open(source)).snapshot.summaries
            if starts_with(path, summary.end, summary.last_message)
        }
        if not usable:
            return
        await conversation.reserve()
        for summary in usable.values():
            await conversation.add_summary(summary, Spend(), route="")
        await conversation.refresh()

    async def _failed_attempt(self, tenant: str, path: Path, user: str | None) -> list[ConversationKey]:
        since = time.time() - _RETRY_SECONDS
        left = await read_unanswered_summaries(self._store, tenant, user, since=since, conversations=_MOST_FAILURES)
        usable = Counter(name for name, end, last_message in left if starts_with(path, end, last_message))
        return [ConversationKey(tenant, name, MADE) for name, _ in usable.most_common(1)]

    async def _after_response(self, asked: TurnRequest, incoming: IncomingMessages, response_id: str) -> ResolvedTurn:
        found = (await self._references.find(asked.caller, [response_id], asked.target.route)).get(response_id)
        if found is None or found.size is None:
            raise _no_such_response(response_id)
        conversation, admits = await self._references.open(found), self._admits(found.key, asked)
        if conversation is None or not admits(conversation.snapshot.state):
            raise _no_such_response(response_id)
        conversation = await self._for_turn(conversation, asked)
        snapshot = conversation.snapshot
        if snapshot.state.uid is None:
            raise _no_such_response(response_id)

        system_prompt = snapshot.system_prompt
        if found.ref.system_id != snapshot.state.system_id:
            system_prompt = await read_system_prompt(self._store, snapshot.state.uid, found.ref.system_id)
        system_messages = await _inherited(asked, system_prompt)
        stored = await self._references.history(snapshot, found.ref)
        history = await run_sized(
            lambda: resolve_after(snapshot, incoming, stored),
            analyses=(asked.body_bytes, range(len(incoming))),
        )
        if snapshot.losses.messages and not history.restored:
            raise lost_history()
        found_by_content = snapshot.state.found_by_content
        return ResolvedTurn(asked, conversation, snapshot, incoming, history, system_messages, found_by_content, admits)


async def _inherited(asked: TurnRequest, stored: SystemPrompt) -> list[Object]:
    await in_flight.hold("system prompt", len(stored.payload))
    messages = await run_sized(stored.messages, parses=stored.payload)
    return asked.adapter.inherit(asked.request.system_messages, messages)


def _check_is_whole(asked: TurnRequest) -> None:
    request = asked.request
    needs = {
        "previous_response_id": request.follows,
        "conversation": request.conversation,
        "an item_reference": request.references,
        "history: append": asked.mode is HistoryMode.APPEND,
    }
    if what := next(filter(needs.get, needs), None):
        raise invalid("X-Context-Store", f"is false, so the request must hold its whole history. It cannot use {what}")


def _needs_what_is_lost(asked: TurnRequest, snapshot: Conversation, history: ResolvedHistory) -> bool:
    """A broken branch looks empty, so a turn that was meant to be appended would start the conversation over."""
    if not snapshot.is_broken:
        return history.needs_store and snapshot.has_lost_system_prompt and not asked.request.system_messages
    if asked.mode is HistoryMode.AUTO:
        return history.client_style is not ClientStyle.RESENDS
    return asked.mode is HistoryMode.APPEND


def _new_bytes(asked: TurnRequest, incoming: IncomingMessages, identical: int) -> int:
    """The size of the messages that have to be read and counted."""
    if not identical or len(incoming) - identical > _MOST_MESSAGES_TO_MEASURE:
        return asked.body_bytes
    return len(jsonio.dumps(incoming.items[identical:]))


def _no_such_response(response_id: str) -> ProxyError:
    return ProxyError(
        400,
        "previous_response_not_found",
        f"No stored response has the ID '{response_id}'. It was deleted, made with store: false, with another key or "
        "for another user, or not made here.",
        param="previous_response_id",
    )
