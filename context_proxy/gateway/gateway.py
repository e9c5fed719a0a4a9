"""One request, from the client's body to the last byte of its reply.

The turn is committed before that last byte is sent, so a client that has a whole reply can count on its being stored.
"""

import asyncio
import time
from collections.abc import Callable
from typing import NamedTuple

from context_proxy.concurrency.tasks import run_sized
from context_proxy.engine.engine import EngineCore
from context_proxy.engine.identity import may_be_stored, name_and_mode, user_of
from context_proxy.engine.parsing import parse_body
from context_proxy.engine.turn import OpenTurn
from context_proxy.errors import ProxyError, invalid, shutting_down
from context_proxy.gateway import bypass
from context_proxy.gateway.attempts import Forwarding
from context_proxy.gateway.client import ClientRequest, ResponseWriter, context_headers, send_whole
from context_proxy.gateway.compact import compact, for_relaying
from context_proxy.gateway.delivery import Delivery
from context_proxy.history.resolve import HistoryMode
from context_proxy.immutable import replace
from context_proxy.limits import check_name
from context_proxy.prompt.draft import Plan, TurnRequest
from context_proxy.protocols.base import StreamAssembler
from context_proxy.providers.routes import Providers
from context_proxy.providers.upstream import Headers, Origin, Target
from context_proxy.store.users import Writer
from context_proxy.telemetry.observer import Observer, RequestTrace
from context_proxy.text.jsonio import Object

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
        if bypass.is_asked_for(client.caller.headers):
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
        if bypass.is_asked_for(client.caller.headers):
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
        await bypass.relay(self._providers, target, endpoint, body, client, writer)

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
