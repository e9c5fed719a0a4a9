"""One request, from the client's body to the last byte of its reply. `Gateway.converse` is its whole way.

The turn is committed before that last byte is sent, so a client that has a whole reply can count on its being stored.
"""

import asyncio
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple, Self

from context_proxy.concurrency.tasks import run_sized
from context_proxy.engine.engine import EngineCore, InvalidReplyError, OpenTurn
from context_proxy.engine.identity import may_be_stored, name_and_mode, user_of
from context_proxy.engine.resent_bytes import parse_body
from context_proxy.errors import ProxyError, UpstreamError, invalid, shutting_down
from context_proxy.gateway import passthrough
from context_proxy.gateway.attempts import Attempt, Attempts
from context_proxy.gateway.compact import compact, for_relaying, without_trigger
from context_proxy.gateway.relay import ClientRequest, Relay, ResponseWriter, context_headers, send_whole, start_stream
from context_proxy.history.appends_and_edits import HistoryMode
from context_proxy.immutable import replace
from context_proxy.prompt.draft import Draft, TurnRequest
from context_proxy.protocols.base import Reply, StreamAssembler
from context_proxy.protocols.chat.reply import without_usage_chunk
from context_proxy.protocols.hidden_tool import StreamJoiner
from context_proxy.protocols.parts import parse_reply
from context_proxy.providers.routes import Providers
from context_proxy.providers.upstream import Headers, Origin, Target, UpstreamResponse
from context_proxy.recall_tool.markers import COPIED_MARKER, copied_marker
from context_proxy.size_limits import check_name
from context_proxy.store.users import Writer
from context_proxy.telemetry.logs import DegradedMode, Observer, RequestTrace
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object, as_object

_HISTORY_MODES = {name: HistoryMode(name) for name in ("auto", "full", "append", "window")}
_LONGEST_ERROR = 4000  # bytes of a provider's error that go into an error event
_KEEP_ALIVE = b": keep-alive\n\n"
_KEEP_ALIVE_SECONDS = 5.0

_BYPASS_VALUES = {"": False, "false": False, "0": False, "true": True, "1": True}


class Preview(NamedTuple):
    draft: Draft
    headers: Headers


class Gateway:
    def __init__(self, engine: EngineCore, providers: Providers, observer: Observer) -> None:
        self._engine = engine
        self._providers = providers
        self._observer = observer

    async def converse(self, client: ClientRequest, writer: ResponseWriter) -> None:
        """Raises ProxyError only while nothing has been sent. After that, a failure is an error event."""
        if _asks_to_bypass(client.caller.headers):
            return await self._bypass(client.adapter.name, client, writer)
        asked, trace = await self._read(client), client.trace
        if asked.request.asks_to_compact and "responses" not in asked.target.protocols:
            return await self._compact(without_trigger(asked), trace, writer)

        async with (
            self._engine.turn(asked) as turn,  # find its conversation, and its whole history
            Delivery(turn, writer, trace, self._observer) as delivery,
            self._attempts(turn, asked.target, trace, writer, delivery.assembler_for) as attempts,
        ):
            while True:
                attempt = await attempts.send()  # prepare, retry and fall back
                reply = await delivery.receive(attempt)
                if reply is None or not await turn.look_up(attempt.draft, reply):
                    break
                await delivery.end_round()
            if reply:
                await turn.commit(attempt.draft, reply)
            return await delivery.finish(attempt, is_answered=reply is not None)

    async def preview(self, client: ClientRequest) -> Preview:
        """What would be forwarded. It calls no provider and stores nothing."""
        asked = await self._read(client)
        async with self._engine.turn(replace(asked, dry_run=True)) as turn:
            draft = await turn.prepare(asked.target)
            return Preview(draft, context_headers(draft, turn.warnings))

    async def compact(self, client: ClientRequest, writer: ResponseWriter) -> None:
        if _asks_to_bypass(client.caller.headers):
            await self._bypass("compact", client, writer)
            return
        asked = await self._read(client)
        if asked.request.stream:
            raise invalid("stream", "is not supported: a compaction is answered whole")
        if asked.request.asks_to_compact:
            raise invalid("input", "ends in a compaction_trigger, which is for /v1/responses")
        await self._compact(asked, client.trace, writer)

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
        await passthrough.bypass(self._providers, target, endpoint, body, client, writer)

    async def _read_plainly(self, client: ClientRequest, *, messages_field: str) -> tuple[Object, Target]:
        """For a request that takes no turn, and so needs only its model looked at."""
        body = await run_sized(lambda: parse_body(client.body, messages_field), parses=client.body)
        return body, self._resolve(check_name("model", body.get("model")), client)

    async def _read(self, client: ClientRequest) -> TurnRequest:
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
        user, space = user_of(headers, request.body), headers.get("x-context-space", "")
        origin = Origin.of(target, client.adapter.name, request.body)
        return TurnRequest(
            id=client.trace.id,
            adapter=client.adapter,
            request=request,
            body_bytes=len(client.body),
            caller=client.caller._replace(user=user.id if user else None, origin=origin),
            writer=Writer(user, client.trace.arrived) if user else None,
            conversation=name,
            mode=mode,
            target=target,
            space=space and check_name("X-Context-Space", space),
            is_proxied=True,
            stores=may_be_stored(headers),
        )

    def _resolve(self, model: str, client: ClientRequest) -> Target:
        client.trace.model = model
        target = self._providers.resolve(model)
        client.trace.route = target.route.name
        if client.limit_unread:
            client.limit_unread(target.route.timeout)  # the next turn waits no longer than that for this one
        return target

    async def _compact(self, asked: TurnRequest, trace: RequestTrace, writer: ResponseWriter) -> None:
        async with self._engine.turn(replace(asked, compacts=True, answers_tool=False)) as turn:
            target = for_relaying(asked.target)
            attempts = self._attempts(turn, target, trace, writer, lambda _: asked.adapter.assembler(asked.request))
            await compact(turn, attempts, writer, trace)

    def _attempts(
        self,
        turn: OpenTurn,
        target: Target,
        trace: RequestTrace,
        writer: ResponseWriter,
        assembler_for: Callable[[Draft], StreamAssembler],
    ) -> Attempts:
        trace.conversation = turn.conversation_name
        return Attempts(
            turn,
            target,
            writer,
            trace,
            assembler_for=assembler_for,
            providers=self._providers,
            profiles=self._engine.profiles,
            observer=self._observer,
        )


class Delivery:
    """Gets the provider's replies to the client, and turns a failure after the first byte into an error event.

    A reply that has only hidden calls is a round, and not the answer. Whatever else it holds is kept for the
    client, or streamed to it at once. The protocol's `HiddenTools` join the rounds into one reply.

    A round may also be *withdrawn*, so that the client gets none of it: one that has copied a marker into a call, or
    one with words before a JSON answer. Where that is likely, a stream is held back until its round is over.
    """

    def __init__(self, turn: OpenTurn, writer: ResponseWriter, trace: RequestTrace, observer: Observer) -> None:
        self._turn = turn
        self._writer = writer
        self._trace = trace
        self._observer = observer
        self._adapter = turn.resolved.adapter
        self._request = turn.resolved.request
        self._bodies: list[Object] = []  # of the rounds so far, if they are not streamed
        self._is_rewritten = False  # the latest of those is not as the provider wrote it
        self._joiner: StreamJoiner | None = None
        self._streaming: Attempt | None = None  # from its first event until its round is over
        self._held: list[bytes] | None = None  # the events of a round that may be withdrawn

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        _trace_commit(self._turn, self._trace)
        if isinstance(error, InvalidReplyError):
            error = UpstreamError(502, "upstream_invalid_reply", f"The provider's reply is not valid: {error}.")
            if not self._writer.started:
                raise error from None
        if isinstance(error, asyncio.CancelledError) and self._writer.started:
            await self._fail(shutting_down())  # a client that is still there has outlasted a shutdown
        if not isinstance(error, ProxyError) or not self._writer.started:
            return False
        self._trace.error = error.code
        if self._streaming and isinstance(error, UpstreamError) and error.code != COPIED_MARKER:
            self._observer.degraded(DegradedMode.BROKEN_STREAM, self._streaming.draft.target.route.name, error.code)
        await self._fail(error)
        return True

    async def _fail(self, error: ProxyError) -> None:
        """The event follows on from what the client has had."""
        relay = self._streaming.relay if self._streaming else None
        events = relay.assembled() if relay else self._joiner or self._adapter.assembler(self._request)
        await self._writer.write(events.failure(error), last=True)

    def assembler_for(self, draft: Draft) -> StreamAssembler:
        tools = self._turn.lookups.tools_of(draft)
        if tools is None:
            self._joiner = None
            return self._adapter.assembler(self._request)
        self._joiner = self._joiner or StreamJoiner(self._request, tools)
        self._joiner.tools = tools
        return self._joiner.assembler()

    async def receive(self, attempt: Attempt) -> Reply | None:
        """None if the provider has answered with an error. A stream is relayed, but for its closing event."""
        trace, draft = self._trace, attempt.draft
        trace.action, trace.compression, trace.original = draft.action, draft.is_compression, draft.original_tokens
        trace.forwarded += draft.forwarded_tokens
        if attempt.relay:
            return await self._receive_stream(attempt, attempt.relay)
        return await self._receive_whole(draft, attempt.response)

    async def end_round(self) -> None:
        """The model is to be asked again."""
        was_streamed, self._streaming = self._streaming, None
        if self._turn.lookups.is_withdrawn:
            del self._bodies[-1:]
        elif was_streamed:
            await self._release_held()
            if self._joiner:
                self._joiner.next_round()

    async def finish(self, attempt: Attempt, *, is_answered: bool) -> None:
        """Send what is left, down to the last byte."""
        draft, response = attempt.draft, attempt.response
        if attempt.relay:
            ending = await self._for_client(attempt.relay.ending or b"", draft)
            self._streaming = None
            await self._release_held()
            await self._writer.write(ending, last=True)
            return
        if is_answered:
            body = self._bodies[-1]
            if tools := self._turn.lookups.tools_of(draft):
                body = tools.joined_body(self._bodies)
            if self._is_rewritten or body is not self._bodies[-1]:
                response = replace(response, body=jsonio.dumps(body))
        await send_whole(self._writer, self._adapter, response, context_headers(draft, self._turn.warnings))

    async def _receive_whole(self, draft: Draft, response: UpstreamResponse) -> Reply | None:
        if self._writer.started:  # keep-alives or an earlier round have made this a stream
            text = response.body[:_LONGEST_ERROR].decode("utf-8", "replace")
            raise response.error or ProxyError(response.status, "provider_error", text)
        if response.status != 200:
            return None
        try:
            body = as_object(await run_sized(lambda: parse_reply(response.body), parses=response.body))
        except ValueError:
            problem = f"The provider of the route '{draft.target.route.name}' answered 200 with no JSON."
            raise UpstreamError(502, "upstream_invalid_reply", f"{problem} Check the route's api_base.") from None
        reply = self._adapter.reply(body, self._request)
        if not reply.items and (not body or body.get("error")):
            return None  # some servers send their errors with 200
        own, citations = reply.whole or body, self._turn.citations
        self._bodies.append(await citations.renumbered(own) if citations else own)
        self._is_rewritten = self._bodies[-1] is not body
        return reply

    async def _receive_stream(self, attempt: Attempt, relay: Relay) -> Reply | None:
        draft, lookups = attempt.draft, self._turn.lookups
        await start_stream(self._writer, attempt.response, context_headers(draft, self._turn.warnings))
        self._streaming, self._held = attempt, [] if lookups.may_withdraw(draft) else None
        is_clean = await self._pass_events_on(draft, relay)
        if relay.error:
            self._trace.error = "provider_error"
            if not is_clean:
                self._held = None
            return None
        reply = relay.assembled().reply()
        is_copy = await self._turn.has_marker(draft, reply)
        # A marker that is not in the reply was in another choice, or in a call whose JSON is broken.
        if (is_copy and self._held is None) or not (is_copy or is_clean):
            raise copied_marker()
        return reply

    async def _release_held(self) -> None:
        if self._held:
            await self._writer.write(b"".join(self._held), last=False)

    async def _for_client(self, events: bytes, draft: Draft) -> bytes:
        if self._turn.citations:
            events = await self._turn.citations.renumbered_events(events)
        return without_usage_chunk(events) if draft.hides_usage else events

    async def _pass_events_on(self, draft: Draft, relay: Relay) -> bool:
        """Returns whether no call has a marker. Raises UpstreamError if one has, and the client has seen its start."""
        watch = self._turn.lookups.markers.watch(draft)
        is_clean, has_written, last_write = True, False, time.monotonic()
        try:
            while data := await relay.take():
                if is_clean and watch and await watch.finds_one(data):
                    if has_written:
                        raise copied_marker()
                    is_clean, self._held = False, self._held or []
                data = await self._for_client(data, draft)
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
                if await self._turn.is_answer(draft, reply):
                    await self._turn.commit(draft, reply)
            raise
        return is_clean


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


def _asks_to_bypass(headers: Mapping[str, str]) -> bool:
    """A misspelt value is refused, since its sender counts on nothing being stored."""
    value = _BYPASS_VALUES.get(headers.get("x-context-bypass", "").strip().lower())
    if value is None:
        raise invalid("X-Context-Bypass", "must be true or false")
    return value
