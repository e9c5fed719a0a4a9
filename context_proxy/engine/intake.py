"""The first step of a turn: find its conversation, take a snapshot, and work out the request's whole history."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import NamedTuple

from context_proxy.concurrency.threads import run_sized
from context_proxy.engine.identity import ConversationFinder, new_name
from context_proxy.engine.references import References
from context_proxy.engine.retries import copy_summaries
from context_proxy.engine.turn import ResolvedTurn, TurnRequest
from context_proxy.errors import ProxyError, StoreError, lost_history, no_such_conversation
from context_proxy.history.content import CountTokens
from context_proxy.history.conversation import ClientStyle, Conversation, ConversationKey
from context_proxy.history.incoming import IncomingMessages
from context_proxy.history.matching import identical_prefix
from context_proxy.history.messages import MessageReader, Path
from context_proxy.history.resolving import HistoryMode, ResolvedHistory, resolve_after, resolve_history
from context_proxy.immutable import replace
from context_proxy.store.cache import ConversationCache
from context_proxy.store.cached import CachedConversation
from context_proxy.store.leases import Lease, Leases
from context_proxy.store.sql import SqlStore
from context_proxy.telemetry.observer import DegradedMode, Observer
from context_proxy.text import jsonio

_MOST_MESSAGES_TO_MEASURE = 64  # with more new messages than this, the whole body's size stands in for theirs


class Admitted(NamedTuple):
    turn: ResolvedTurn
    conversation: CachedConversation
    found_by_content: bool
    lease: Lease | None = None
    store_failure: StoreError | None = None  # the store is down, but the request holds its whole history


class Intake:
    def __init__(
        self,
        store: SqlStore,
        cache: ConversationCache,
        leases: Leases,
        references: References,
        observer: Observer,
        count: CountTokens,
    ) -> None:
        self._store = store
        self._cache = cache
        self._leases = leases
        self._references = references
        self._observer = observer
        self._count = count
        self._finder = ConversationFinder(store, cache)

    @asynccontextmanager
    async def admit(self, asked: TurnRequest) -> AsyncIterator[Admitted]:
        """A turn that may append holds its conversation's lease until it commits, so the next one sees its reply."""
        if asked.request.continues_thread:
            asked = replace(asked, mode=HistoryMode.FULL)  # whatever was restored, the model would read twice
        if asked.request.references:
            filled = await self._references.filled(asked.request, asked.caller.tenant, asked.adapter.field)
            asked = replace(asked, request=filled)
        if asked.request.conversation:
            asked = replace(asked, conversation=asked.request.conversation, mode=HistoryMode.APPEND)
        elif asked.mode is not HistoryMode.APPEND:
            asked = await self._references.joined(asked)
        adapter, request = asked.adapter, asked.request
        reader = MessageReader(adapter.name, adapter.read, self._count)
        incoming = await run_sized(
            lambda: IncomingMessages(request.items, reader, field=adapter.field, offset=request.offset),
            json_bytes=asked.body_bytes,
        )
        if request.follows:
            yield await self._after_response(asked, incoming, request.follows)
            return

        key = ConversationKey(asked.caller.tenant, asked.conversation or await self._find(asked, incoming))
        may_append = await self._may_append(asked, incoming, key)
        async with AsyncExitStack() as stack:
            lease = None
            if may_append and not asked.dry_run:
                lease = await stack.enter_async_context(self._leases.hold("turn", key))
            yield await self._in_conversation(asked, incoming, key, lease, may_append=may_append)

    async def _find(self, asked: TurnRequest, incoming: IncomingMessages) -> str:
        if asked.mode is HistoryMode.APPEND:
            return new_name()
        try:
            return await self._finder.find(asked.caller, incoming, asked.mode, asked.body_bytes) or new_name()
        except StoreError as error:
            self._observer.degraded(DegradedMode.STORE, "", f"{error.message} Request {asked.id} counts as new.")
            return new_name()

    async def _may_append(self, asked: TurnRequest, incoming: IncomingMessages, key: ConversationKey) -> bool:
        """It must be known before the snapshot is taken, so it goes by what is in memory, and errs toward yes."""
        if asked.mode is not HistoryMode.AUTO:
            return asked.mode is HistoryMode.APPEND
        if self._cache.peek(key).snapshot.state.client_style is ClientStyle.RESENDS:
            return False
        return not await run_sized(incoming.has_reply, messages_walked=len(incoming), json_bytes=asked.body_bytes)

    async def _in_conversation(
        self,
        asked: TurnRequest,
        incoming: IncomingMessages,
        key: ConversationKey,
        lease: Lease | None,
        *,
        may_append: bool,
    ) -> Admitted:
        failure = lease.failure if lease else None
        try:
            conversation = await self._open(key, asked)
        except StoreError as error:
            if may_append:
                raise
            conversation, failure = self._cache.peek(key), error

        snapshot = conversation.snapshot
        identical = 0 if asked.mode is HistoryMode.APPEND else identical_prefix(snapshot, incoming)
        history = await run_sized(
            lambda: resolve_history(snapshot, incoming, asked.mode, identical, asked.replaced),
            messages_read=len(incoming) - identical,
            text_bytes=_new_bytes(asked, incoming, identical),
        )
        if failure and history.needs_store:
            raise failure
        if _needs_what_is_lost(asked, snapshot, history):
            raise lost_history()
        found_by_content = snapshot.state.found_by_content or not asked.conversation
        if found_by_content and not asked.dry_run:
            self._finder.remember(asked.caller, incoming, key.name)
        if not (asked.conversation or snapshot.state.messages or asked.dry_run or failure) and len(history.path) > 1:
            await self._resume(asked, conversation, history.path)

        system_messages = asked.request.system_messages
        if history.restored > history.superseded:  # a client that has only compacted sends all that it means to
            system_messages = asked.adapter.inherit(system_messages, snapshot.system_prompt.messages())
        if conversation.unstored.requests:
            snapshot = replace(snapshot, recent_requests=snapshot.recent_requests + conversation.unstored.requests)
        turn = ResolvedTurn(asked, snapshot, incoming, history, system_messages)
        return Admitted(turn, conversation, found_by_content, lease=lease, store_failure=failure)

    async def _open(self, key: ConversationKey, asked: TurnRequest) -> CachedConversation:
        conversation = await self._cache.open(key)
        state = conversation.snapshot.state
        if asked.request.conversation and not state.is_managed:
            raise no_such_conversation(key.name, param="conversation")
        if state.uid is not None and not (state.messages or state.is_managed or asked.dry_run):
            # A first request failed and left its summaries. They must not expire under this retry.
            await conversation.reserve()
        return conversation if asked.dry_run else await conversation.for_writer(asked.writer)

    async def _resume(self, asked: TurnRequest, conversation: CachedConversation, path: Path) -> None:
        try:
            await copy_summaries(self._store, self._cache, conversation, path, asked.caller.user)
        except StoreError as error:
            self._observer.degraded(DegradedMode.STORE, "", f"{error.message} Request {asked.id} is summarised afresh.")

    async def _after_response(self, asked: TurnRequest, incoming: IncomingMessages, response_id: str) -> Admitted:
        tenant = asked.caller.tenant
        found = (await self._store.responses(tenant, [response_id])).get(response_id)
        if found is None or found.ref.body is None:
            raise _no_such_response(response_id)
        conversation = await self._open(ConversationKey(tenant, found.conversation), asked)
        snapshot = conversation.snapshot
        if snapshot.state.uid is None:
            raise _no_such_response(response_id)

        system_prompt = snapshot.system_prompt
        if found.ref.system_id != snapshot.state.system_id:
            system_prompt = await self._store.system_prompt(snapshot.state.uid, found.ref.system_id)
        system_messages = asked.adapter.inherit(asked.request.system_messages, system_prompt.messages())
        history = await run_sized(
            lambda: resolve_after(snapshot, incoming, found.ref.message),
            messages_read=len(incoming),
            text_bytes=_new_bytes(asked, incoming, 0),
        )
        if snapshot.losses.messages and not history.restored:
            raise lost_history()
        turn = ResolvedTurn(asked, snapshot, incoming, history, system_messages)
        return Admitted(turn, conversation, snapshot.state.found_by_content)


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
        f"No stored response has the ID '{response_id}'. It was deleted, made with store: false or another key, "
        "or not made here.",
        param="previous_response_id",
    )
