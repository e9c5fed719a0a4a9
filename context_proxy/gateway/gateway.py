"""One exchange, from a client's request to the last byte of its reply.

The turn is committed before that last byte is sent, so a client that has a whole reply can count on its being stored.
"""

import asyncio
import time
from dataclasses import replace
from typing import NamedTuple

from context_proxy.concurrency.threads import run_sized
from context_proxy.engine.core import EngineCore
from context_proxy.engine.identity import name_and_mode
from context_proxy.engine.open_turn import InvalidReplyError, OpenTurn
from context_proxy.engine.parsing import parse_body, parse_request
from context_proxy.engine.turn import Plan, TurnRequest
from context_proxy.errors import ProxyError, UpstreamError, invalid
from context_proxy.gateway.client import ClientRequest, ResponseWriter, context_headers, send_whole, start_stream
from context_proxy.gateway.forwarding import Attempt, Forwarding
from context_proxy.gateway.relay import Relay
from context_proxy.history.resolving import HistoryMode
from context_proxy.limits import check_name
from context_proxy.protocols.adapter import Reply
from context_proxy.providers.routes import Providers
from context_proxy.providers.upstream import Headers, Target, UpstreamResponse
from context_proxy.telemetry.observer import DegradedMode, Observer, RequestTrace
from context_proxy.text import jsonio
from context_proxy.text.jsonio import as_object

_HISTORY_MODES = {mode.value: mode for mode in (HistoryMode.AUTO, HistoryMode.FULL, HistoryMode.APPEND)}
_LONGEST_ERROR = 4000  # bytes of a provider's error that go into an error event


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
        asked, target = await self._read(client)
        async with self._engine.turn(asked) as turn:
            client.trace.conversation = turn.conversation_name
            try:
                await self._answer(turn, target, client.trace, writer)
            except ProxyError as error:
                if not writer.started:
                    raise
                client.trace.error = error.code
                await writer.write(asked.adapter.assembler(asked.request).failure(error), last=True)

    async def preview(self, client: ClientRequest) -> Preview:
        """What would be forwarded. It calls no provider and stores nothing."""
        asked, target = await self._read(client)
        async with self._engine.turn(replace(asked, dry_run=True)) as turn:
            plan = await turn.prepare(target)
            return Preview(plan, context_headers(plan, turn.warnings))

    async def embed(self, client: ClientRequest, writer: ResponseWriter) -> None:
        body = await run_sized(lambda: parse_body(client.body, messages_field=""), json_bytes=len(client.body))
        target = self._resolve(check_name("model", body.get("model")), client.trace)
        started = time.perf_counter()
        response = await self._providers.send(target, "embeddings", body, client.caller)
        client.trace.upstream_seconds = time.perf_counter() - started
        if response.close:
            await response.close()
        await send_whole(writer, client.adapter, response, [])

    async def _read(self, client: ClientRequest) -> tuple[TurnRequest, Target]:
        request = await parse_request(client.body, client.adapter)
        target = self._resolve(request.model, client.trace)
        headers = client.caller.headers
        mode = _HISTORY_MODES.get(headers.get("x-context-history", "").lower() or target.route.history)
        if mode is None:
            raise invalid("X-Context-History", "must be full or append")
        given = headers.get("x-conversation-id")
        if given:
            check_name("X-Conversation-Id", given)
        name, mode = name_and_mode(given, mode, headers, request.body)
        if name and not request.follows:
            client.trace.conversation = name  # so that an error names it too
        asked = TurnRequest(
            id=client.trace.id,
            adapter=client.adapter,
            request=request,
            body_bytes=len(client.body),
            caller=client.caller,
            conversation=name,
            mode=mode,
        )
        return asked, target

    def _resolve(self, model: str, trace: RequestTrace) -> Target:
        trace.model = model
        target = self._providers.resolve(model)
        trace.route = target.route.name
        return target

    async def _answer(self, turn: OpenTurn, target: Target, trace: RequestTrace, writer: ResponseWriter) -> None:
        forwarding = Forwarding(
            turn,
            writer,
            trace,
            providers=self._providers,
            learned_limits=self._engine.learned_limits,
            observer=self._observer,
        )
        attempt = await forwarding.forward(target)
        try:
            plan = attempt.plan
            trace.action = plan.action
            trace.compression = plan.is_compression
            trace.original = plan.original_tokens
            trace.forwarded = plan.forwarded_tokens
            if attempt.relay:
                await self._relay_stream(turn, attempt, attempt.relay, trace, writer)
            else:
                await self._relay_whole(turn, attempt, writer)
        finally:
            trace.cached = turn.record.cached_tokens if turn.record else 0
            await attempt.close()

    async def _relay_whole(self, turn: OpenTurn, attempt: Attempt, writer: ResponseWriter) -> None:
        response = attempt.response
        if writer.started:  # an earlier attempt's keep-alives have made this a stream
            text = response.body[:_LONGEST_ERROR].decode("utf-8", "replace")
            raise response.error or ProxyError(response.status, "provider_error", text)
        if response.status == 200:
            response = await self._commit_whole(turn, attempt.plan, response)
        await send_whole(writer, turn.resolved.adapter, response, context_headers(attempt.plan, turn.warnings))

    async def _commit_whole(self, turn: OpenTurn, plan: Plan, response: UpstreamResponse) -> UpstreamResponse:
        """Returns the response as the client should get it."""
        try:
            body = as_object(await run_sized(lambda: jsonio.loads(response.body), json_bytes=len(response.body)))
        except ValueError:
            problem = f"The provider of the route '{plan.target.route.name}' answered 200 with no JSON."
            raise UpstreamError(502, "upstream_invalid_reply", f"{problem} Check the route's api_base.") from None
        reply = turn.resolved.adapter.reply(body, turn.resolved.request)
        is_error = not reply.items and (not body or body.get("error"))  # some servers send those with 200
        if not is_error:
            await _commit(turn, plan, reply)
        if reply.whole is None or reply.whole is body:
            return response
        return replace(response, body=jsonio.dumps(reply.whole))

    async def _relay_stream(
        self, turn: OpenTurn, attempt: Attempt, relay: Relay, trace: RequestTrace, writer: ResponseWriter
    ) -> None:
        plan = attempt.plan
        await start_stream(writer, attempt.response, context_headers(plan, turn.warnings))
        try:
            await _pass_events_on(turn, plan, relay, writer)
            if relay.error:
                trace.error = "provider_error"
            else:
                await _commit(turn, plan, relay.assembled().reply())
            ending = relay.ending or b""
        except ProxyError as error:
            trace.error = error.code
            if isinstance(error, UpstreamError):
                self._observer.degraded(DegradedMode.BROKEN_STREAM, plan.target.route.name, error.code)
            ending = relay.assembled().failure(error)
        await writer.write(ending, last=True)


async def _pass_events_on(turn: OpenTurn, plan: Plan, relay: Relay, writer: ResponseWriter) -> None:
    try:
        while data := await relay.take():
            await writer.write(data, last=False)
    except asyncio.CancelledError:
        # Some clients hang up as soon as they have seen the model finish.
        if relay.assembled().finished and not relay.error:
            await _commit(turn, plan, relay.assembled().reply())
        raise


async def _commit(turn: OpenTurn, plan: Plan, reply: Reply) -> None:
    try:
        await turn.commit(plan, reply)
    except InvalidReplyError as error:
        raise UpstreamError(502, "upstream_invalid_reply", f"The provider's reply is not valid: {error}.") from None
