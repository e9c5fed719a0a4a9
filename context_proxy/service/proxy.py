"""The way of one request: parse, resolve history, plan, forward, record, reply."""

import asyncio
import time

from context_proxy.concurrency.background import HEAVY_BODY, compute
from context_proxy.errors import ProxyError, StoreError, UpstreamError
from context_proxy.limits import check_name
from context_proxy.protocols.adapter import Reply
from context_proxy.providers.upstream import Headers, UpstreamResponse
from context_proxy.service import accounting
from context_proxy.service.conversations import Conversations
from context_proxy.service.embedding import Embedder
from context_proxy.service.folding import Folding
from context_proxy.service.forwarding import Attempt, Forwarding
from context_proxy.service.intake import Intake, parse_body
from context_proxy.service.lessons import Lessons
from context_proxy.service.means import Means
from context_proxy.service.planning import Planning
from context_proxy.service.recording import Recording
from context_proxy.service.relay import Relay
from context_proxy.service.summariser import Summariser
from context_proxy.service.turn import Call, Plan, ResponseWriter, Turn
from context_proxy.store.leases import Leases
from context_proxy.telemetry.observer import DegradedMode
from context_proxy.text import jsonio
from context_proxy.text.jsonio import as_object


class Proxy:
    def __init__(self, means: Means, conversations: Conversations) -> None:
        self._means = means
        leases, self._lessons = Leases(means), Lessons(means)
        folding = Folding(means, conversations, leases, Summariser(means, self._lessons))
        self._intake = Intake(means, conversations, leases)
        self._planning = Planning(means, folding, Embedder(means, conversations))
        self._forwarding = Forwarding(means, self._lessons, self._planning)
        self._recording = Recording(means, conversations)

    async def converse(self, call: Call, sink: ResponseWriter) -> None:
        """Raises ProxyError only while nothing has been sent."""
        request, target = await self._intake.parse(call)
        async with self._intake.turn(call, request, target) as turn:
            attempt = await self._forwarding.forward(turn, target)
            try:
                _note(call, attempt.plan)
                if attempt.relay:
                    await self._stream(turn, attempt, attempt.relay, sink)
                else:
                    await self._reply(turn, attempt, sink)
            finally:
                await attempt.close()

    async def preview(self, call: Call) -> tuple[Plan, Headers]:
        request, target = await self._intake.parse(call)
        async with self._intake.turn(call, request, target) as turn:
            plan = await self._planning.plan(turn, target, await self._lessons.about(target, ask_upstream=False))
            _note(call, plan)
            return plan, _headers(turn, plan)

    async def embed(self, call: Call, sink: ResponseWriter) -> None:
        body = await compute(len(call.body) > HEAVY_BODY, lambda: parse_body(call.body, ""))
        call.trace.model = check_name("model", body.get("model"))
        target = self._means.upstreams.resolve(call.trace.model)
        call.trace.route, started = target.route.name, time.perf_counter()
        answer = await self._means.upstreams.send(target, "embeddings", body, call.caller)
        call.trace.upstream_seconds = time.perf_counter() - started
        if answer.close:
            await answer.close()
        await _send_whole(call, answer, [], sink)

    async def _reply(self, turn: Turn, attempt: Attempt, sink: ResponseWriter) -> None:
        answer = attempt.answer
        if answer.status == 200:
            try:
                body = as_object(jsonio.loads(answer.body))
            except ValueError:
                problem = f"The provider of the route '{attempt.plan.target.route.name}' answered 200 with no JSON."
                raise UpstreamError(502, "upstream_invalid_reply", f"{problem} Check the route's api_base.") from None
            reply = turn.call.adapter.reply(body, turn.request)
            if reply.items or (body and not body.get("error")):
                await self._record(turn, attempt.plan, reply)
            if reply.whole is not None and reply.whole is not body:
                answer.body = jsonio.dumps(reply.whole)
        await _send_whole(turn.call, answer, _headers(turn, attempt.plan), sink)

    async def _stream(self, turn: Turn, attempt: Attempt, relay: Relay, sink: ResponseWriter) -> None:
        unbuffered = [("x-accel-buffering", "no")] if "x-accel-buffering" not in dict(attempt.answer.headers) else []
        await sink.start(200, [*attempt.answer.headers, *unbuffered, *_headers(turn, attempt.plan)], None)
        try:
            try:
                while data := await relay.take():
                    await sink.write(data, last=False)
            except asyncio.CancelledError:
                # Some clients hang up as soon as they have seen the model finish.
                if relay.assembled().finished and not relay.error:
                    await self._record(turn, attempt.plan, relay.assembled().reply())
                raise
            if relay.error:
                turn.call.trace.error = "provider_error"
            else:
                await self._record(turn, attempt.plan, relay.assembled().reply())
            ending = relay.ending or b""
        except ProxyError as error:
            turn.call.trace.error = error.code
            if isinstance(error, UpstreamError):
                self._means.observer.degraded(DegradedMode.BROKEN_STREAM, attempt.plan.target.route.name, error.code)
            ending = relay.assembled().failure(error)
        await sink.write(ending, last=True)

    async def _record(self, turn: Turn, plan: Plan, reply: Reply) -> None:
        if accounting.is_truncated(turn, plan, reply.usage):
            turn.warnings.append("silent_truncation")
            problem = f"about {plan.forwarded} tokens were sent and the provider counted {reply.usage.prompt}, so it"
            advice = "Set the route's context_window to the server's real one (for Ollama, OLLAMA_CONTEXT_LENGTH)."
            self._means.observer.degraded(
                DegradedMode.TRUNCATION, plan.target.route.name, f"{problem} truncates. {advice}"
            )
        try:
            path = await self._means.background.finish(self._recording.record(turn, plan, reply))
        except StoreError as error:
            if turn.needs_store:
                raise
            self._intake.warn(turn, error)
        except ValueError as error:
            raise UpstreamError(502, "upstream_invalid_reply", f"The provider's reply is not valid: {error}.") from None
        else:
            self._planning.prepare(turn, plan, path)


def _note(call: Call, plan: Plan) -> None:
    trace = call.trace
    trace.action, trace.compression = plan.action, plan.compression
    trace.original, trace.forwarded = plan.original, plan.forwarded


def _headers(turn: Turn, plan: Plan) -> Headers:
    return [
        ("x-context-action", plan.action),
        ("x-context-original-tokens", str(plan.original)),
        ("x-context-forwarded-tokens", str(plan.forwarded)),
        *([("x-context-warning", ", ".join(turn.warnings))] if turn.warnings else []),
    ]


async def _send_whole(call: Call, answer: UpstreamResponse, headers: Headers, sink: ResponseWriter) -> None:
    body = answer.body
    if answer.error:
        body, headers = jsonio.dumps(call.adapter.error(answer.error)), [("content-type", "application/json"), *headers]
    await sink.start(answer.status, [*answer.headers, *headers], len(body))
    await sink.write(body, last=True)
