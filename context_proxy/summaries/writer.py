"""Gets summaries from the summarising model, and copes with its failures.

`SummaryClient` lives as long as the process. For each job it opens a `SummarySession`, which fits texts to the model's
window, asks again after a bad reply, and adds up what was spent. A failure is reported here, and the job sees only
`NoSummaryError`.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import TypeVar

from context_proxy.concurrency.tasks import run_sized
from context_proxy.history.conversation import Spend
from context_proxy.history.message import CountTokens
from context_proxy.immutable import replace
from context_proxy.planning.budget import Window, calibrate
from context_proxy.protocols.base import Usage
from context_proxy.providers.call_policy import CallPolicy, Claim, Lane, RestingError
from context_proxy.providers.helper_model import Completion, CompletionError, PromptTooLongError, TextModel
from context_proxy.providers.learned import LearnedLimits
from context_proxy.providers.model_profile import ModelProfile
from context_proxy.providers.refusals import Overflow
from context_proxy.providers.routes import Providers
from context_proxy.providers.upstream import Caller, Target
from context_proxy.summaries import prompts
from context_proxy.summaries.prompts import BadSummaryError, Source, Task
from context_proxy.telemetry.logs import DegradedMode, Observer
from context_proxy.text.credentials import masked
from context_proxy.text.plain import split

T = TypeVar("T")

# Sizes, in tokens.
_LARGEST_TRANSCRIPT = 24_000  # past this, models leave out more than a second call costs
_SMALLEST_TRANSCRIPT = 48
_SMALLEST_SUMMARY = 16
_SMALLEST_SPAN_SUMMARY = 32
_ONE_SENTENCE = 70
_TEMPLATE_TOKENS = 24

_CALLS_PER_CONVERSATION = 4  # so that one cold conversation does not take every slot
_ATTEMPTS = 2
_SHORTEST_TIMEOUT = 5


class NoSummaryError(Exception):
    """It has been reported. The request goes out degraded, and a later one tries again."""


async def gather_all(work: Iterable[Awaitable[T]]) -> list[T]:
    """Every piece runs to its end before a failure is raised, so that what was paid for is kept."""
    results = []
    for result in await asyncio.gather(*work, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
        results.append(result)
    return results


def _text_limit(size: int) -> int:
    return size * 7 // 5 + 8  # room to finish the sentence


class SummaryClient:
    def __init__(
        self,
        *,
        model: TextModel,
        providers: Providers,
        learned_limits: LearnedLimits,
        observer: Observer,
        count: CountTokens,
        policy: CallPolicy,
    ) -> None:
        self._model = model
        self._providers = providers
        self._learned_limits = learned_limits
        self._observer = observer
        self._count = count
        self._policy = policy

    def is_resting(self, chat: Target, caller: Caller) -> bool:
        """Whether the summariser of this route is being left alone after a failure."""
        return self._summariser_of(chat, caller).is_resting

    async def open(
        self, chat: Target, chat_profile: ModelProfile, caller: Caller, size: int, is_awaited: Callable[[], bool]
    ) -> "SummarySession":
        """A session that writes summaries of up to `size` tokens for a conversation on the route `chat`."""
        summariser = self._summariser_of(chat, caller)
        profile = chat_profile
        if summariser.target is not chat:
            profile = await self._learned_limits.profile(summariser.target, caller)
        scales = [scale for scale in (profile.scale, summariser.health.scale) if scale]
        return SummarySession(
            summariser,
            chat=chat,
            claim=Claim(caller.tenant, is_awaited),
            profile=replace(profile, scale=max(scales, default=None)),
            size=size,
            model=self._model,
            learned_limits=self._learned_limits,
            observer=self._observer,
            count=self._count,
        )

    def _summariser_of(self, chat: Target, caller: Caller) -> Lane:
        name = chat.route.summary.route
        target = self._providers.resolve(name) if name and name != chat.name else chat
        return self._policy.lane(DegradedMode.SUMMARISER, target, caller)


class SummarySession:
    def __init__(
        self,
        summariser: Lane,
        *,
        chat: Target,
        claim: Claim,
        profile: ModelProfile,
        size: int,
        model: TextModel,
        learned_limits: LearnedLimits,
        observer: Observer,
        count: CountTokens,
    ) -> None:
        self._target = summariser.target
        self._health = summariser.health
        self._lane = summariser
        self._claim = claim
        self._own_slots = asyncio.Semaphore(_CALLS_PER_CONVERSATION)
        self._chat_route = chat.route
        self._caller = summariser.caller
        self._model = model
        self._learned_limits = learned_limits
        self._observer = observer
        self._count = count

        self._profile = profile
        self._confirmed_profile = profile
        self._size = size
        self._largest_transcript = _LARGEST_TRANSCRIPT
        self._instruction_tokens = count(prompts.prompt(Task.MERGE, "", size, chat.route.summary.prompt))
        self._spend = Spend()
        self._fit_size_to(profile.window)

    def limit_size(self, tokens: int) -> None:
        """From here on, ask for summaries of at most so many tokens."""
        self._size = min(self._size, tokens)

    def take_spend(self) -> Spend:
        """What has been spent since this was last called."""
        spend, self._spend = self._spend, Spend()
        return spend

    def room(self) -> int:
        """The largest transcript for one call, in tokens."""
        room = self._profile.room(self._max_tokens(self._size), self._target.route.compression.max_tokens)
        fitting = min(room.budget - self._instruction_tokens - _TEMPLATE_TOKENS, self._largest_transcript)
        return max(fitting, _SMALLEST_TRANSCRIPT, self._size * 3)  # with less, condensing would never come to an end

    async def condense(self, task: Task, parts: Sequence[str], tokens: int | None = None) -> str:
        """A text too large for one call is summarised in pieces, and those are merged. Nothing is skipped.

        `parts` is one transcript, or the summaries to merge. `tokens` is an upper bound on their size, where the caller
        has one. Only the conversation's own models read its credentials.
        """
        origin = self._caller.origin
        if origin and origin.may_be_answered_by(self._target):
            return await self._condense(task, parts, tokens)
        safe = await run_sized(lambda: list(map(masked, parts)), text_bytes=sum(map(len, parts)))
        return await self._condense(task, safe, tokens)

    async def _condense(self, task: Task, parts: Sequence[str], tokens: int | None = None) -> str:
        text = "\n\n".join(parts)
        if tokens is None or tokens > self.room():
            tokens = await run_sized(lambda: self._count(text), text_bytes=len(text))
        if tokens <= self.room():
            try:
                async with self._own_slots, self._lane.slots.hold(self._claim):
                    return await self._summarise(Source(task, text, tokens, parts))
            except PromptTooLongError as error:
                self._shrink_after(error.overflow, tokens)
                if tokens <= self.room():
                    raise self._report(str(error)) from None

        characters = max(len(text) * self.room() * 9 // 10 // tokens, 1)
        piece_task = Task.MERGE if task is Task.MERGE else Task.SPAN
        pieces = [text[start:end] for start, end in split(text, characters)]
        summaries = await gather_all(self._condense(piece_task, [piece]) for piece in pieces)
        if len("\n\n".join(summaries)) >= len(text):
            raise self._report("its summaries are no shorter than what it read")
        return await self._condense(Task.MERGE, summaries)

    async def _summarise(self, source: Source) -> str:
        wanted = _ONE_SENTENCE if source.task is Task.TURN else max(source.tokens // 2, _SMALLEST_SPAN_SUMMARY)
        size = min(self._size, wanted)
        prompt = prompts.prompt(source.task, source.text, size, self._chat_route.summary.prompt)
        problem = ""
        for _ in range(_ATTEMPTS):
            completion = await self._ask(prompt, size, source.tokens)
            if completion.refused:
                problem = "it was a refusal"
                continue
            if completion.cut_off and completion.text and source.task is Task.MERGE:
                return prompts.merge_by_rule(source, _text_limit(size), self._count)
            if completion.starved:
                raise self._report("it spent its limit on reasoning, even with room for that")
            try:
                # Models overshoot the length that they are asked for, and a little over is better than cut short.
                limit = self._size * 3 // 2
                return prompts.accept(
                    completion.text, source, cut_off=completion.cut_off, limit=limit, count=self._count
                )
            except BadSummaryError as error:
                problem = str(error)
        raise self._report(f"its reply was rejected: {problem}")

    async def _ask(self, prompt: str, size: int, source_tokens: int) -> Completion:
        health, profile = self._health, self._profile
        try:
            async with self._lane.call(max(3 * self._chat_route.summary.wait_seconds, _SHORTEST_TIMEOUT)):
                completion = await self._model.complete(
                    self._target, self._caller, prompt, max_tokens=_text_limit(size), window=profile.window
                )
        except PromptTooLongError:
            raise
        except RestingError:
            raise NoSummaryError from None
        except CompletionError as error:
            raise self._report(str(error)) from None

        health.backoff.succeed()
        counted = source_tokens + self._instruction_tokens
        health.scale = calibrate(health.scale, counted=counted, reported=completion.usage.prompt or 0)
        usage = completion.usage
        self._charge((usage.prompt or source_tokens) * completion.calls, usage.completion or size, usage)
        if profile is self._profile and profile is not self._confirmed_profile:
            refused, self._confirmed_profile = self._confirmed_profile, profile
            await self._learned_limits.confirm(self._target, refused=refused, answered=profile, keep_guess=False)
        return completion

    def _charge(self, input_tokens: int, output_tokens: int, usage: Usage) -> None:
        prices = self._target.prices
        dollars = prices.call(input_tokens, output_tokens, usage) if prices else 0.0
        self._spend = self._spend.plus(Spend(input_tokens, output_tokens, dollars))
        self._observer.summarised(self._chat_route.name, input_tokens, output_tokens, dollars)

    def _shrink_after(self, overflow: Overflow, source_tokens: int) -> None:
        forwarded = source_tokens + self._instruction_tokens + 8
        max_tokens = self._max_tokens(self._size)
        self._profile = self._profile.after_overflow(overflow, forwarded=forwarded, max_tokens=max_tokens)
        self._fit_size_to(self._profile.named_window)
        self._largest_transcript = min(self._largest_transcript, source_tokens * 4 // 5)
        if not self._profile.from_echo:
            self._health.scale = self._profile.scale

    def _fit_size_to(self, window: Window | None) -> None:
        """Several summaries must fit in the window at once, to be merged."""
        if window:
            self.limit_size(max(window.tokens // 10, _SMALLEST_SUMMARY))

    def _max_tokens(self, size: int) -> int:
        return self._model.reply_limit(self._target, _text_limit(size), self._profile.window)

    def _report(self, problem: str) -> NoSummaryError:
        self._observer.degraded(DegradedMode.SUMMARISER, self._chat_route.name, f"'{self._target.name}': {problem}.")
        return NoSummaryError()
