"""Calls to the summarising model: how many at once, how long to wait, and what to do with a bad reply."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import TypeVar

from cachetools import LRUCache

from context_proxy.concurrency.background import HEAVY_BYTES, compute
from context_proxy.concurrency.backoff import Backoff
from context_proxy.engine.ledger import Spend
from context_proxy.errors import ProxyError
from context_proxy.planning.budget import calibrate
from context_proxy.protocols.adapter import Reply
from context_proxy.providers.profile import ModelProfile
from context_proxy.providers.refusals import Overflow, read_refusal
from context_proxy.providers.upstream import Caller, Target, UpstreamResponse
from context_proxy.service.lessons import Lessons
from context_proxy.service.means import Means
from context_proxy.summaries import prompts as summary_prompts
from context_proxy.summaries.prompts import BadSummaryError, Task
from context_proxy.telemetry.observer import DegradedMode
from context_proxy.text import jsonio
from context_proxy.text.clipping import split
from context_proxy.text.jsonio import Object, as_object

T = TypeVar("T")
_LARGEST_TRANSCRIPT = 24_000  # past this, models leave out more than a second call costs
_SMALLEST_TRANSCRIPT = 48
_SIDE_BY_SIDE = 4  # for one conversation, so that a cold one does not take every slot
_REASONING_ROOM = 4096


class NoSummaryError(Exception):
    """It has been reported. The request goes out degraded, and a later one tries again."""


@dataclass(slots=True)
class _Health:
    backoff: Backoff = field(default_factory=Backoff)
    patience: float = 1.0  # doubles with each timeout, so that a slow model finishes and a hung call is given up
    reasons: bool = False  # it spends tokens on thinking before it writes
    limit_field: str = "max_tokens"
    scale: float | None = None  # its count over ours, as its last refusal or `usage` showed


@dataclass(slots=True)
class Desk:
    """The summariser as one job sees it."""

    route: Target  # whose conversation it is
    target: Target
    caller: Caller
    health: _Health
    knowledge: ModelProfile
    size: int  # of a summary, in tokens
    slots: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_SIDE_BY_SIDE))
    ceiling: int = _LARGEST_TRANSCRIPT
    spent: list[Spend] = field(default_factory=list)

    def take_spend(self) -> Spend:
        spent, self.spent = self.spent, []
        return Spend(sum(s.input for s in spent), sum(s.output for s in spent), sum(s.cost for s in spent))


async def all_of(work: Iterable[Awaitable[T]]) -> list[T]:
    """Every piece runs to its end before a failure is raised, so that what was paid for is kept."""
    results = await asyncio.gather(*work, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return [result for result in results if not isinstance(result, BaseException)]


class Summariser:
    def __init__(self, means: Means, lessons: Lessons) -> None:
        self._means, self._lessons = means, lessons
        self._health: LRUCache[tuple[str, str], _Health] = LRUCache(1024)
        self._frame = cache(lambda template: means.count(summary_prompts.prompt(Task.MERGE, "", 999, template)))
        concurrency = means.settings.server.summary_concurrency
        self._slots: defaultdict[str, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(concurrency))

    def is_resting(self, route: Target, caller: Caller) -> bool:
        return self._health_of(self._target(route), caller).backoff.waiting

    async def desk(self, route: Target, caller: Caller, known: ModelProfile, size: int) -> Desk:
        target = self._target(route)
        knowledge = known if target is route else await self._lessons.about(target)
        caller = Caller(caller.tenant, {"via": caller.headers.get("via", "")}, caller.provider_key)
        if knowledge.window:
            size = min(size, max(knowledge.window.tokens // 10, 16))
        health = self._health_of(target, caller)
        scale = max(filter(None, (knowledge.scale, health.scale)), default=None)
        return Desk(route, target, caller, health, knowledge._replace(scale=scale), size)

    def room(self, desk: Desk) -> int:
        """The largest transcript for one call, in tokens."""
        budget, _ = desk.knowledge.room(self._max_tokens(desk, desk.size), desk.target.route.compression.max_tokens)
        frame = self._frame(desk.route.route.summary.prompt)
        return max(min(budget - frame - 24, desk.ceiling), _SMALLEST_TRANSCRIPT, desk.size * 3)

    async def condense(self, desk: Desk, task: Task, text: str, tokens: int | None = None) -> str:
        """A text too large for one call is summarised in pieces, and those are merged. Nothing is skipped."""
        if tokens is None or tokens > self.room(desk):
            tokens = await compute(len(text) > HEAVY_BYTES, lambda: self._means.count(text))
        while tokens <= self.room(desk):
            async with desk.slots, self._slots[desk.target.route.name]:
                if (summary := await self._summary(desk, task, text, tokens)) is not None:
                    return summary
        characters = max(len(text) * self.room(desk) * 9 // 10 // tokens, 1)
        piece = Task.MERGE if task is Task.MERGE else Task.SPAN
        parts = "\n".join(await all_of(self.condense(desk, piece, text[a:b]) for a, b in split(text, characters)))
        if len(parts) >= len(text):
            raise self._rejected(desk, "its summaries are no shorter than what it read")
        return await self.condense(desk, Task.MERGE, parts)

    async def _summary(self, desk: Desk, task: Task, text: str, tokens: int) -> str | None:
        """None if the text turned out too large for the model."""
        size = min(desk.size, 70) if task is Task.TURN else min(desk.size, max(tokens // 2, 32))
        prompt = summary_prompts.prompt(task, text, size, desk.route.route.summary.prompt)
        problem = ""
        for _ in range(2):
            if (reply := await self._ask(desk, prompt, size, tokens)) is None:
                return None
            adapter = self._means.adapters[_protocol(desk.target)]
            try:
                written = "\n".join(adapter.read(item).text() for item in reply.items)
                if reply.refused:
                    raise BadSummaryError("it was a refusal")
                return summary_prompts.accept(
                    written, reply.cut_off, task, (text, tokens), desk.size * 3 // 2, self._means.count
                )
            except (BadSummaryError, ValueError) as error:
                desk.health.reasons |= reply.cut_off and "cut off" in str(error)
                problem = f"its reply was rejected: {error}"
        raise self._rejected(desk, problem)

    async def _ask(self, desk: Desk, prompt: str, size: int, tokens: int) -> Reply | None:
        if desk.health.backoff.waiting:
            raise NoSummaryError
        target, adapter = desk.target, self._means.adapters[_protocol(desk.target)]
        body = adapter.question(prompt, self._max_tokens(desk, size))
        if adapter.name == "chat":
            body[desk.health.limit_field] = body.pop("max_tokens")
        answer = await self._send(desk, adapter.name, body)
        if answer.status != 200:
            renamed = adapter.name == "chat" and "max_tokens" in body and b"max_completion_tokens" in answer.body
            if renamed and not read_refusal(answer.status, answer.body):
                desk.health.limit_field = "max_completion_tokens"  # OpenAI's reasoning models take no other
                return await self._ask(desk, prompt, size, tokens)
            await self._shrink_or_fail(desk, answer, tokens)
            return None
        try:
            reply = adapter.reply(as_object(jsonio.loads(answer.body)), None)
        except ValueError:
            raise self._failed(desk, "its reply was not JSON") from None
        desk.health.backoff.succeed()
        used = reply.usage.prompt or tokens, reply.usage.completion or size
        sent = tokens + self._frame(desk.route.route.summary.prompt)
        desk.health.scale = calibrate(desk.health.scale, sent, reply.usage.prompt or 0)
        prices = target.prices
        desk.spent.append(Spend(*used, used[0] * prices.input + used[1] * prices.output if prices else 0.0))
        self._means.observer.summarised(desk.route.route.name, *used)
        return reply

    async def _send(self, desk: Desk, protocol: str, body: Object) -> UpstreamResponse:
        seconds = max(3 * desk.route.route.summary.wait_seconds, 5) * desk.health.patience
        if not desk.target.relays(protocol):
            seconds += 30  # LiteLLM may still be loading
        try:
            async with asyncio.timeout(seconds):
                answer = await self._means.upstreams.send(desk.target, protocol, body, desk.caller)
        except TimeoutError:
            desk.health.patience *= 1 if desk.health.backoff.waiting else 2
            raise self._failed(desk, f"no reply in {seconds:g} seconds") from None
        except ProxyError as error:
            raise self._failed(desk, error.message.rstrip(".")) from None
        if answer.close:
            await answer.close()
        return answer

    async def _shrink_or_fail(self, desk: Desk, answer: UpstreamResponse, tokens: int) -> None:
        refusal = read_refusal(answer.status, answer.body)
        if isinstance(refusal, Overflow):
            known = desk.knowledge
            desk.knowledge = known.after_overflow(
                refusal, tokens + self._frame(desk.route.route.summary.prompt) + 8, self._max_tokens(desk, desk.size)
            )
            if (named := desk.knowledge.named) and named != known.named:
                desk.size = min(desk.size, max(named.tokens // 10, 16))
                await self._lessons.remember_window(desk.target, named)
            desk.ceiling = min(desk.ceiling, tokens * 4 // 5)
            desk.health.scale = desk.knowledge.scale
            if self.room(desk) < tokens:
                return
        if answer.status in (400, 413, 422):  # it is this text that is refused, so other conversations go on
            raise self._rejected(desk, f"it answered {answer.status}")
        pause = 0.0
        with suppress(ValueError):
            pause = float(dict(answer.headers).get("retry-after", 0))
        raise self._failed(desk, f"it answered {answer.status}", pause)  # the body may quote the transcript

    def _failed(self, desk: Desk, problem: str, pause: float = 0) -> NoSummaryError:
        desk.health.backoff.fail(pause)
        return self._rejected(desk, problem)

    def _rejected(self, desk: Desk, problem: str) -> NoSummaryError:
        self._means.observer.degraded(
            DegradedMode.SUMMARISER, desk.route.route.name, f"'{desk.target.name}': {problem}."
        )
        return NoSummaryError()

    def _max_tokens(self, desk: Desk, size: int) -> int:
        window = desk.knowledge.window
        thinking = min(_REASONING_ROOM, window.tokens // 4 if window else _REASONING_ROOM) if desk.health.reasons else 0
        return size * 7 // 5 + 8 + thinking

    def _target(self, route: Target) -> Target:
        name = route.route.summary.route
        return self._means.upstreams.resolve(name) if name and name != route.name else route

    def _health_of(self, target: Target, caller: Caller) -> _Health:
        """One caller's bad key must not stop the summaries of others."""
        return self._health.setdefault((target.subject, caller.tenant if target.route.forward_key else ""), _Health())


def _protocol(target: Target) -> str:
    return next((protocol for protocol in ("chat", *target.protocols) if target.relays(protocol)), "chat")
