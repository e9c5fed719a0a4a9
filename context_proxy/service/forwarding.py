"""Gets an answer for a turn: plans it, sends it, learns from a refusal, and moves on to the fallbacks."""

import time
from dataclasses import dataclass

from context_proxy.errors import ProxyError
from context_proxy.providers.profile import ModelProfile
from context_proxy.providers.refusals import Overflow, Quirk, read_refusal
from context_proxy.providers.upstream import Target, UpstreamResponse
from context_proxy.service.lessons import Lessons
from context_proxy.service.means import Means
from context_proxy.service.planning import Planning
from context_proxy.service.relay import Relay
from context_proxy.service.turn import Plan, Turn
from context_proxy.telemetry.observer import DegradedMode

_MOST_ATTEMPTS = 7
_WORTH_A_FALLBACK = (401, 402, 403, 404, 408, 429)


@dataclass(slots=True)
class Attempt:
    plan: Plan
    answer: UpstreamResponse
    relay: Relay | None = None

    @property
    def failed(self) -> bool:
        return self.answer.status != 200 or bool(self.relay and self.relay.refusal)

    def refusal(self) -> Overflow | Quirk | None:
        if self.relay and self.relay.refusal:
            return read_refusal(400, self.relay.refusal)
        return read_refusal(self.answer.status, self.answer.body)

    async def close(self) -> None:
        if self.answer.close:
            await self.answer.close()


class Forwarding:
    def __init__(self, means: Means, lessons: Lessons, planning: Planning) -> None:
        self._means, self._lessons, self._planning = means, lessons, planning

    async def forward(self, turn: Turn, target: Target) -> Attempt:
        """The last attempt, answered or not. Nothing has reached the client yet, and the caller closes it."""
        for name in target.route.fallbacks:
            try:
                attempt = await self._try(turn, target)
                status = attempt.answer.status
                refused = isinstance(attempt.refusal(), Overflow) or (attempt.failed and status == 200)
                if not (refused or status >= 500 or status in _WORTH_A_FALLBACK):
                    return attempt
                await attempt.close()
                problem = f"it answered {status}" if status != 200 else "its stream opened with an error"
            except ProxyError as error:
                if error.code == "invalid_request":
                    raise
                problem = error.code
            self._means.observer.degraded(DegradedMode.FALLBACK, target.route.name, f"{problem}, so '{name}' is tried.")
            target = self._means.upstreams.resolve(name)
            turn.call.trace.route = target.route.name
        return await self._try(turn, target)

    async def _try(self, turn: Turn, target: Target) -> Attempt:
        first = await self._lessons.about(target)
        attempt = await self._send(turn, await self._planning.plan(turn, target, first))
        for _ in range(_MOST_ATTEMPTS - 1):
            if not attempt.failed or (plan := await self._replan(turn, attempt)) is None:
                break
            await attempt.close()
            attempt = await self._send(turn, plan)
        if not attempt.failed and attempt.plan.knowledge[:3] != first[:3]:
            await self._confirm(turn, attempt.plan, first)
        return attempt

    async def _replan(self, turn: Turn, attempt: Attempt) -> Plan | None:
        """A plan that answers the refusal, if there is one."""
        plan, refusal = attempt.plan, attempt.refusal()
        if isinstance(refusal, Overflow):
            knowledge = plan.knowledge.after_overflow(refusal, plan.forwarded, plan.max_tokens)
            if knowledge.named and knowledge.named != plan.knowledge.named:
                await self._lessons.remember_window(plan.target, knowledge.named)
        elif refusal and plan.layout.altered:  # otherwise the client's own request broke the rule
            knowledge = plan.knowledge.after_quirk(refusal)
        else:
            return None
        try:
            again = await self._planning.plan(turn, plan.target, knowledge)
            if again.body == plan.body and isinstance(refusal, Quirk):
                again = await self._planning.plan(turn, plan.target, knowledge.after_quirk(refusal))
        except ProxyError:
            await attempt.close()
            raise
        return None if again.body == plan.body else again

    async def _confirm(self, turn: Turn, plan: Plan, first: ModelProfile) -> None:
        """A guess is kept once it has worked, unless media, whose size is itself a guess, may have caused it."""
        known = plan.knowledge
        for quirk in known.quirks - first.quirks:
            await self._lessons.remember_quirk(plan.target, quirk)
        if known.guess and known.guess != first.guess and not any(node.estimated for node in turn.path):
            await self._lessons.remember_guess(plan.target, known.guess)

    async def _send(self, turn: Turn, plan: Plan) -> Attempt:
        call, started = turn.call, time.perf_counter()
        try:
            attempt = Attempt(
                plan, await self._means.upstreams.send(plan.target, call.adapter.name, plan.body, call.caller)
            )
            if attempt.answer.chunks:
                attempt.relay = Relay(attempt.answer.chunks, call.adapter.assembler(turn.request))
                try:
                    await attempt.relay.open()
                except BaseException:
                    await attempt.close()
                    raise
            return attempt
        finally:
            call.trace.upstream_seconds += time.perf_counter() - started
