"""One request, from the client's body to the last byte of its reply.

The turn is committed before that last byte is sent, so a client that has a whole reply can count on its being stored.
"""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from context_proxy.concurrency.tasks import run_sized
from context_proxy.engine.engine import EngineCore
from context_proxy.engine.identity import may_be_stored, name_and_mode, user_of
from context_proxy.engine.resent_bytes import parse_body
from context_proxy.engine.turn import InvalidReplyError, OpenTurn
from context_proxy.errors import ProxyError, UpstreamError, invalid, shutting_down
from context_proxy.gateway import passthrough
from context_proxy.gateway.attempts import Attempt, Forwarding
from context_proxy.gateway.compact import compact, for_relaying
from context_proxy.gateway.relay import ClientRequest, Relay, ResponseWriter, context_headers, send_whole, start_stream
from context_proxy.history.resolve import HistoryMode
from context_proxy.immutable import replace
from context_proxy.limits import check_name
from context_proxy.prompt.draft import Plan, TurnRequest
from context_proxy.protocols.base import Reply, StreamAssembler
from context_proxy.protocols.chat.reply import without_usage_chunk
from context_proxy.protocols.hidden_tool import StreamJoiner
from context_proxy.protocols.parts import parse_reply
from context_proxy.providers.routes import Providers
from context_proxy.providers.upstream import Headers, Origin, Target, UpstreamResponse
from context_proxy.recall_tool.definition import recall_tool
from context_proxy.recall_tool.markers import COPIED_MARKER, copied_marker
from context_proxy.store.users import Writer
from context_proxy.telemetry.logs import DegradedMode, Observer, RequestTrace
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object, as_object

# Gets a provider's answer to the client, and commits the turn before its last byte.
#
# A reply that calls only the recall tool is a round, and not the answer. Whatever else it holds is kept for the client,
# or streamed to it at once, and the provider is asked again. A `HiddenTool` joins the rounds into one reply.
#
# A round may also be *withdrawn*, so that the client gets none of it: one that has copied a marker into a call, or one
# with words before a JSON answer. Where that is likely, a stream is held back until its round is over.

_LONGEST_ERROR = 4000  # bytes of a provider's error that go into an error event
_KEEP_ALIVE = b": keep-alive\n\n"
_KEEP_ALIVE_SECONDS = 5.0


class Delivery:
    """The reply of one turn."""

    def __init__(self, turn: OpenTurn, writer: ResponseWriter, trace: RequestTrace, observer: Observer) -> None:
        self.is_over = False  # otherwise the provider is to be asked, for the first time or again
        self._turn = turn
        self._writer = writer
        self._trace = trace
        self._observer = observer
        self._adapter = turn.resolved.adapter
        self._request = turn.resolved.request
        self._tool = recall_tool(self._adapter.name)
        self._bodies: list[Object] = []  # of the rounds so far, if they are not streamed
        self._joiner: StreamJoiner | None = None
        self._relay: Relay | None = None  # while its events are passed on
        self._held: list[bytes] | None = None  # the events of a round that may be withdrawn

    def assembler_for(self, plan: Plan) -> StreamAssembler:
        if not self._turn.may_hold_lookups(plan):
            self._joiner = None
            return self._adapter.assembler(self._request)
        self._joiner = self._joiner or self._tool.joiner(self._request)
        return self._joiner.assembler()

    def failure(self, error: ProxyError) -> bytes:
        """The event that ends the stream in an error, and follows on from what the client has had."""
        if self._relay:
            return self._relay.assembled().failure(error)
        return (self._joiner or self._adapter.assembler(self._request)).failure(error)

    async def take(self, attempt: Attempt) -> None:
        self.is_over = True
        if attempt.relay:
            await self._take_stream(attempt, attempt.relay)
        else:
            await self._take_whole(attempt.plan, attempt.response)

    async def _take_whole(self, plan: Plan, response: UpstreamResponse) -> None:
        if self._writer.started:  # keep-alives or an earlier round have made this a stream
            text = response.body[:_LONGEST_ERROR].decode("utf-8", "replace")
            raise response.error or ProxyError(response.status, "provider_error", text)
        if response.status == 200:
            response = await self._finish_whole(plan, response)
        if self.is_over:
            await send_whole(self._writer, self._adapter, response, context_headers(plan, self._turn.warnings))

    async def _finish_whole(self, plan: Plan, response: UpstreamResponse) -> UpstreamResponse:
        """Returns the response as the client should get it."""
        try:
            body = as_object(await run_sized(lambda: parse_reply(response.body), json_bytes=len(response.body)))
        except ValueError:
            problem = f"The provider of the route '{plan.target.route.name}' answered 200 with no JSON."
            raise UpstreamError(502, "upstream_invalid_reply", f"{problem} Check the route's api_base.") from None
        reply = self._adapter.reply(body, self._request)
        own = reply.whole or body
        is_error = not reply.items and (not body or body.get("error"))  # some servers send those with 200
        if not is_error:
            own = await self._turn.citations.renumbered(own, plan)
            if await self._finish_round(plan, reply):
                self._bodies.append(own)
            if self.is_over and self._turn.may_hold_lookups(plan):
                own = self._tool.joined_body(self._bodies)
        return response if own is body else replace(response, body=jsonio.dumps(own))

    async def _take_stream(self, attempt: Attempt, relay: Relay) -> None:
        plan = attempt.plan
        await start_stream(self._writer, attempt.response, context_headers(plan, self._turn.warnings))
        self._relay, self._held = relay, [] if self._turn.may_withdraw(plan) else None
        is_shown = True
        try:
            is_clean = await self._pass_events_on(plan, relay)
            if relay.error:
                self._trace.error = "provider_error"
                is_shown = is_clean
            else:
                is_shown = await self._finish_stream(plan, relay.assembled().reply(), is_clean=is_clean)
            ending = await self._for_client(relay.ending or b"", plan)
        except ProxyError as error:
            self._trace.error = error.code
            if isinstance(error, UpstreamError) and error.code != COPIED_MARKER:
                self._observer.degraded(DegradedMode.BROKEN_STREAM, plan.target.route.name, error.code)
            ending, is_shown = self.failure(error), False
        self._relay = None
        if self._held and is_shown:
            await self._writer.write(b"".join(self._held), last=False)
        if self.is_over:
            await self._writer.write(ending, last=True)
        elif self._joiner and is_shown:
            self._joiner.next_round()

    async def _for_client(self, events: bytes, plan: Plan) -> bytes:
        events = await self._turn.citations.renumbered_events(events, plan)
        return without_usage_chunk(events) if plan.hides_usage else events

    async def _pass_events_on(self, plan: Plan, relay: Relay) -> bool:
        """Returns whether no call has a marker. Raises UpstreamError if one has, and the client has seen its start."""
        watch = self._turn.markers.watch(plan)
        is_clean, has_written, last_write = True, False, time.monotonic()
        try:
            while data := await relay.take():
                if is_clean and watch and await watch.finds_one(data):
                    if has_written:
                        raise copied_marker()
                    is_clean, self._held = False, self._held or []
                data = await self._for_client(data, plan)
                if self._held is None:
                    has_written = True
                    await self._writer.write(data, last=False)
                    continue
                self._held.append(data)
                if time.monotonic() - last_write >= _KEEP_ALIVE_SECONDS:
                    last_write = time.monotonic()
                    await self._writer.write(_KEEP_ALIVE, last=False)
        except asyncio.CancelledError:
            # Some clients hang up as soon as they have seen the model finish.
            if relay.assembled().finished and not relay.error and self._held is None:
                reply = relay.assembled().reply()
                with _as_upstream_error():
                    if await self._turn.is_answer(plan, reply):
                        await self._turn.commit(plan, reply)
            raise
        return is_clean

    async def _finish_stream(self, plan: Plan, reply: Reply, *, is_clean: bool) -> bool:
        with _as_upstream_error():
            is_copy = bool(await self._turn.markers.copied_into(reply, plan))
        # A marker that is not in the reply was in another choice, or in a call whose JSON is broken.
        if (is_copy and self._held is None) or not (is_copy or is_clean):
            raise copied_marker()
        return await self._finish_round(plan, reply)

    async def _finish_round(self, plan: Plan, reply: Reply) -> bool:
        """Returns whether the client is to get it."""
        with _as_upstream_error():
            if await self._turn.is_answer(plan, reply):
                await self._turn.commit(plan, reply)
                return True
            is_shown = await self._turn.look_up(plan, reply)
        self.is_over = False
        return is_shown


@contextmanager
def _as_upstream_error() -> Iterator[None]:
    try:
        yield
    except InvalidReplyError as error:
        raise UpstreamError(502, "upstream_invalid_reply", f"The provider's reply is not valid: {error}.") from None


_HISTORY_MODES = {name: HistoryMode(name) for name in ("auto", "full", "append", "window")}


class Preview(NamedTuple):
    plan: Plan
    headers: Headers


class Gateway:
    def __init__(self, engine: EngineCore, providers: Providers, observer: Observer) -> None:
        self._engine = engine
        self._providers = providers
        self._observer = observer

    async def converse(self, client: ClientRequest, writer: ResponseWriter) -> None:
        """Raises ProxyError only while nothing has been sent. After that, a failure is an error event."""
        if passthrough.is_asked_for(client.caller.headers):
            await self._bypass(client.adapter.name, client, writer)
            return
        asked, target = await self._read(client)
        request = asked.request
        if request.asks_to_compact and "responses" not in target.protocols:
            if len(request.items) == 1 or request.echo:
                problem = "ends in a compaction_trigger, which on this route needs the whole history before it"
                raise invalid("input", f"{problem}. Send that, or use /v1/responses/compact")
            without_trigger = replace(asked, request=replace(request, items=request.items[:-1]))
            await self._compact(without_trigger, target, client.trace, writer)
            return
        async with self._engine.turn(asked) as turn:
            client.trace.conversation = turn.conversation_name
            delivery = Delivery(turn, writer, client.trace, self._observer)
            try:
                await self._answer(turn, target, client.trace, writer, delivery)
            except ProxyError as error:
                if not writer.started:
                    raise
                client.trace.error = error.code
                await writer.write(delivery.failure(error), last=True)
            except asyncio.CancelledError:
                if writer.started:  # a client that is still there has outlasted a shutdown
                    await writer.write(delivery.failure(shutting_down()), last=True)
                raise

    async def preview(self, client: ClientRequest) -> Preview:
        """What would be forwarded. It calls no provider and stores nothing."""
        asked, target = await self._read(client)
        async with self._engine.turn(replace(asked, dry_run=True)) as turn:
            plan = await turn.prepare(target)
            return Preview(plan, context_headers(plan, turn.warnings))

    async def compact(self, client: ClientRequest, writer: ResponseWriter) -> None:
        if passthrough.is_asked_for(client.caller.headers):
            await self._bypass("compact", client, writer)
            return
        asked, target = await self._read(client)
        if asked.request.stream:
            raise invalid("stream", "is not supported: a compaction is answered whole")
        if asked.request.asks_to_compact:
            raise invalid("input", "ends in a compaction_trigger, which is for /v1/responses")
        await self._compact(asked, target, client.trace, writer)

    async def embed(self, client: ClientRequest, writer: ResponseWriter) -> None:
        body, target = await self._read_plainly(client, messages_field="")
        started = time.perf_counter()
        response = await self._providers.send(target, "embeddings", body, client.caller)
        client.trace.upstream_seconds = time.perf_counter() - started
        if response.close:
            await response.close()
        await send_whole(writer, client.adapter, response, [])

    async def _bypass(self, endpoint: str, client: ClientRequest, writer: ResponseWriter) -> None:
        body, target = await self._read_plainly(client, messages_field=client.adapter.field)
        await passthrough.relay(self._providers, target, endpoint, body, client, writer)

    async def _read_plainly(self, client: ClientRequest, *, messages_field: str) -> tuple[Object, Target]:
        """For a request that takes no turn, and so needs only its model looked at."""
        body = await run_sized(lambda: parse_body(client.body, messages_field), json_bytes=len(client.body))
        return body, self._resolve(check_name("model", body.get("model")), client)

    async def _read(self, client: ClientRequest) -> tuple[TurnRequest, Target]:
        request = await self._engine.recogniser.parse(client.body, client.adapter, client.caller.tenant)
        target = self._resolve(request.model, client)
        headers = client.caller.headers
        mode = _HISTORY_MODES.get(headers.get("x-context-history", "").lower() or target.route.history)
        if mode is None:
            raise invalid("X-Context-History", "must be full, append or window")
        given = headers.get("x-conversation-id")
        if given:
            check_name("X-Conversation-Id", given)
        name, mode = name_and_mode(given, mode, headers, request.body)
        if name and not (request.follows or request.conversation):
            client.trace.conversation = name  # so that an error names it too
        user = user_of(headers, request.body)
        origin = Origin.of(target, client.adapter.name, request.body)
        asked = TurnRequest(
            id=client.trace.id,
            adapter=client.adapter,
            request=request,
            body_bytes=len(client.body),
            caller=client.caller._replace(user=user.id if user else None, origin=origin),
            writer=Writer(user, client.trace.arrived) if user else None,
            conversation=name,
            mode=mode,
            target=target,
            stores=may_be_stored(headers),
        )
        return asked, target

    def _resolve(self, model: str, client: ClientRequest) -> Target:
        client.trace.model = model
        target = self._providers.resolve(model)
        client.trace.route = target.route.name
        if client.limit_unread:
            client.limit_unread(target.route.timeout)  # the next turn waits no longer than that for this one
        return target

    async def _compact(self, asked: TurnRequest, target: Target, trace: RequestTrace, writer: ResponseWriter) -> None:
        async with self._engine.turn(replace(asked, compacts=True, answers_tool=False)) as turn:
            trace.conversation = turn.conversation_name
            forwarding = self._forwarding(
                turn, for_relaying(target), trace, writer, lambda _: asked.adapter.assembler(asked.request)
            )
            await compact(turn, target, forwarding, writer, trace)

    def _forwarding(
        self,
        turn: OpenTurn,
        target: Target,
        trace: RequestTrace,
        writer: ResponseWriter,
        assembler_for: Callable[[Plan], StreamAssembler],
    ) -> Forwarding:
        return Forwarding(
            turn,
            target,
            writer,
            trace,
            assembler_for=assembler_for,
            providers=self._providers,
            learned_limits=self._engine.learned_limits,
            observer=self._observer,
        )

    async def _answer(
        self, turn: OpenTurn, target: Target, trace: RequestTrace, writer: ResponseWriter, delivery: Delivery
    ) -> None:
        """One round, or several if the model uses the recall tool."""
        forwarding = self._forwarding(turn, target, trace, writer, delivery.assembler_for)
        while not delivery.is_over:
            attempt = await forwarding.forward()
            try:
                plan = attempt.plan
                trace.action = plan.action
                trace.compression = plan.is_compression
                trace.original = plan.original_tokens
                trace.forwarded += plan.forwarded_tokens
                await delivery.take(attempt)
            finally:
                _trace_commit(turn, trace)
                await attempt.close()


def _trace_commit(turn: OpenTurn, trace: RequestTrace) -> None:
    """The ledger's figures, which are the provider's where it gave any, take the place of the proxy's own."""
    record, exchange = turn.record, turn.exchange
    if record is None:
        return
    trace.original = record.original_tokens
    trace.forwarded = record.forwarded_tokens
    trace.cached = record.cached_tokens
    if record.cost_dollars is not None and record.saved_dollars is not None:
        trace.dollars = record.cost_dollars
        trace.dollars_without_proxy = max(record.cost_dollars + record.saved_dollars, 0)
    if exchange:
        trace.forwarded += exchange.lookup_input_tokens
        trace.cached += exchange.lookup_cached_tokens
        trace.lookups = [lookup.outcome for one in exchange.rounds for lookup in one.lookups]
