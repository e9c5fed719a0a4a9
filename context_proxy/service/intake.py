"""From a call to a turn: parse it, find its conversation, and work out its whole history."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from copy import copy

from context_proxy.concurrency.background import HEAVY_BODY, HEAVY_BYTES, compute
from context_proxy.errors import ProxyError, StoreError, invalid
from context_proxy.history.conversation import ClientStyle, ConversationKey
from context_proxy.history.resolving import IncomingMessages, Mode, read_after, read_history
from context_proxy.limits import check_name
from context_proxy.protocols.adapter import Request
from context_proxy.providers.upstream import Target
from context_proxy.service import identity
from context_proxy.service.conversations import Conversations
from context_proxy.service.means import Means
from context_proxy.service.turn import Call, Turn
from context_proxy.store.leases import Leases
from context_proxy.telemetry.observer import DegradedMode
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object

_MANY_MESSAGES = 48
_MODES = {mode.value: mode for mode in (Mode.AUTO, Mode.FULL, Mode.APPEND)}


def parse_body(data: bytes, messages_field: str) -> Object:
    try:
        body = jsonio.loads(data)
        if isinstance(body, dict):  # each message is checked when it is first read
            jsonio.check_depth([value for key, value in body.items() if key not in (messages_field, "tools")])
    except ValueError as error:
        cause = "it is not UTF-8" if isinstance(error, UnicodeDecodeError) else error
        raise ProxyError(400, "invalid_json", f"The request body is not valid JSON: {cause}.") from None
    if not isinstance(body, dict):
        raise ProxyError(400, "invalid_json", "The request body must be a JSON object.")
    return body


class Intake:
    def __init__(self, means: Means, conversations: Conversations, leases: Leases) -> None:
        self._means, self._conversations, self._leases = means, conversations, leases
        self._finder = identity.Finder(means.store, conversations)

    async def parse(self, call: Call) -> tuple[Request, Target]:
        adapter = call.adapter
        request = await compute(
            len(call.body) > HEAVY_BODY, lambda: adapter.parse(parse_body(call.body, adapter.field))
        )
        call.trace.model = request.model
        target = self._means.upstreams.resolve(request.model)
        call.trace.route = target.route.name
        return request, target

    @asynccontextmanager
    async def turn(self, call: Call, request: Request, target: Target) -> AsyncIterator[Turn]:
        """A turn that may append holds its conversation's lease until the block ends."""
        if request.references:
            await self._fill_references(call, request)
        adapter = call.adapter
        arguments = request.items, adapter.name, adapter.read, self._means.count, adapter.field, request.offset
        sent = await compute(len(call.body) > HEAVY_BODY, lambda: IncomingMessages(*arguments))
        async with AsyncExitStack() as stack:
            if request.follows:
                turn = await self._follow(call, request, sent, request.follows)
            else:
                turn = await self._read(call, request, target, sent, stack)
            call.trace.conversation = turn.live.key.name
            yield turn

    async def _read(
        self, call: Call, request: Request, target: Target, sent: IncomingMessages, stack: AsyncExitStack
    ) -> Turn:
        name, mode = _name_and_mode(call, request, target)
        key = ConversationKey(call.caller.tenant, name or await self._find(call, sent, mode))
        call.trace.conversation = key.name
        live = self._conversations.cached(key)
        may_append = mode is Mode.APPEND or (
            mode is Mode.AUTO
            and live.conversation.state.habit is not ClientStyle.RESENDS
            and not await compute(len(sent) > 1000 and not live.conversation.branch, sent.has_reply)
        )
        lease = await stack.enter_async_context(self._leases.hold("turn", key)) if may_append and not call.dry else None
        failure = lease.failure if lease else None
        try:
            live = await self._conversations.open(key)
        except StoreError as error:
            if may_append:
                raise
            failure = error
        conversation = copy(live.conversation)  # a thread must not see it change halfway
        known = sent.known(conversation.branch if conversation.state.protocol == sent.protocol else [])
        heavy = _is_heavy(call, sent, 0 if mode is Mode.APPEND else known)
        reading = await compute(heavy, lambda: read_history(conversation, sent, mode, known))
        if failure and reading.appended:
            raise failure
        system_messages = request.system_messages
        if reading.restored and conversation.preamble:
            system_messages = call.adapter.inherit(system_messages, jsonio.loads(conversation.preamble))
        turn = Turn(call, request, live, sent, reading, system_messages, reading.appended, lease)
        if failure:
            self.warn(turn, failure)
        if key.found_by_content and not call.dry:
            self._finder.note(key, sent)
        return turn

    def warn(self, turn: Turn, failure: StoreError) -> None:
        if "store_unavailable" not in turn.warnings:
            turn.warnings.append("store_unavailable")
            self._means.observer.degraded(
                DegradedMode.STORE, "", f"{failure.message} Request {turn.call.trace.id} goes on."
            )

    async def _find(self, call: Call, sent: IncomingMessages, mode: Mode) -> str:
        if mode is Mode.APPEND:
            return identity.new_name()
        tenant = call.caller.tenant
        try:
            found = self._finder.hinted(tenant, sent)
            return found or await self._finder.stored(tenant, sent, len(call.body) > HEAVY_BYTES) or identity.new_name()
        except StoreError:
            return identity.new_name()

    async def _follow(self, call: Call, request: Request, sent: IncomingMessages, handle_id: str) -> Turn:
        store, tenant = self._means.store, call.caller.tenant
        if found := (await store.handles(tenant, [handle_id])).get(handle_id):
            name, handle = found
            live = await self._conversations.open(ConversationKey(tenant, name))
            conversation = copy(live.conversation)
            if handle.body is not None and (uid := conversation.state.uid):
                current = handle.preamble == conversation.state.preamble
                preamble = conversation.preamble if current else await store.preamble(uid, handle.preamble)
                system_messages = call.adapter.inherit(request.system_messages, jsonio.loads(preamble or b"[]"))
                reading = await compute(_is_heavy(call, sent, 0), lambda: read_after(conversation, sent, handle.node))
                return Turn(call, request, live, sent, reading, system_messages, needs_store=True)
        problem = f"No stored response has the ID '{handle_id}'. It was deleted, made with store: false or another key,"
        raise ProxyError(400, "previous_response_not_found", f"{problem} or not made here.", "previous_response_id")

    async def _fill_references(self, call: Call, request: Request) -> None:
        tenant = call.caller.tenant
        handles = await self._means.store.handles(tenant, list(set(request.references.values())))
        names = {name for name, _ in handles.values()}
        opened = {name: (await self._conversations.open(ConversationKey(tenant, name))).conversation for name in names}
        for index, handle_id in request.references.items():
            name, handle = handles.get(handle_id, ("", None))
            if not (handle and (node := opened[name].nodes.get(handle.node))):
                raise invalid(
                    f"{call.adapter.field}[{index + request.offset}]", "names an item that is not stored here"
                )
            request.items[index] = node.item()


def _name_and_mode(call: Call, request: Request, target: Target) -> tuple[str | None, Mode]:
    headers = call.caller.headers
    if (mode := _MODES.get(headers.get("x-context-history", "").lower() or target.route.history)) is None:
        raise invalid("X-Context-History", "must be full or append")
    if name := headers.get("x-conversation-id"):
        return check_name("X-Conversation-Id", name), mode
    return identity.implied_name(headers, request.body), Mode.IMPLIED if mode is Mode.AUTO else mode


def _is_heavy(call: Call, sent: IncomingMessages, known: int) -> bool:
    if len(sent) - known > _MANY_MESSAGES:
        return True
    return len(call.body) > HEAVY_BYTES and len(jsonio.dumps(sent.items[known:])) > HEAVY_BYTES
