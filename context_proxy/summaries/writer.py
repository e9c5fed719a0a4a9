"""Gets a job's summaries from the summarising model.

A `SummaryWriter` fits texts to the model's window, and asks again after a bad reply. A failure is reported here, and
the job sees only `NoSummaryError`.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Self, TypeVar

from context_proxy.concurrency.tasks import run_sized
from context_proxy.history.conversation import Spend
from context_proxy.planning.budget import Window
from context_proxy.protocols.base import Usage
from context_proxy.providers.catalog import count
from context_proxy.providers.helper_model import (
    Completion,
    CompletionError,
    HelperModel,
    HelperModels,
    PromptTooLongError,
    Purpose,
)
from context_proxy.providers.model_profile import ModelProfile
from context_proxy.providers.upstream import Caller, Target
from context_proxy.settings.schema import Summary
from context_proxy.summaries import prompts
from context_proxy.summaries.prompts import Source, Task
from context_proxy.summaries.rejections import BadSummaryError, accept
from context_proxy.telemetry.logs import DegradedMode
from context_proxy.text.credentials import masked
from context_proxy.text.plain import split

T = TypeVar("T")

_SUMMARIES = Purpose(
    DegradedMode.SUMMARISER,
    warning="'{model}': {problem}.",
    remedy="summary.route to a route with an API key that is accepted, or to none",
    slot_share=1,
    learns=True,
)

# Sizes, in tokens.
LARGEST_TRANSCRIPT = 24_000  # past this, models leave out more than a second call costs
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


def summariser_of(helpers: HelperModels, chat: Target, caller: Caller) -> HelperModel:
    name = chat.route.summary.route
    target = helpers.providers.resolve(name) if name and name != chat.name else chat
    return helpers.get(_SUMMARIES, target, caller, route=chat.route.name)


class SummaryWriter:
    def __init__(self, model: HelperModel, settings: Summary, size: int, is_awaited: Callable[[], bool]) -> None:
        self._model = model
        self._settings = settings
        self._size = size
        self._is_awaited = is_awaited
        self._own_slots = asyncio.Semaphore(_CALLS_PER_CONVERSATION)
        self._largest_transcript = LARGEST_TRANSCRIPT
        self._instruction_tokens = count(prompts.prompt(Task.MERGE, "", size, settings.prompt))
        self._fit_size_to(model.profile.window)

    @classmethod
    async def open(
        cls,
        helpers: HelperModels,
        chat: Target,
        chat_profile: ModelProfile,
        caller: Caller,
        size: int,
        is_awaited: Callable[[], bool],
    ) -> Self:
        """For summaries of up to `size` tokens, of a conversation on the route `chat`."""
        model = summariser_of(helpers, chat, caller)
        await model.find_profile(chat_profile if model.target is chat else None)
        return cls(model, chat.route.summary, size, is_awaited)

    def limit_size(self, tokens: int) -> None:
        """From here on, ask for summaries of at most so many tokens."""
        self._size = min(self._size, tokens)

    def take_spend(self) -> Spend:
        return self._model.take_spend()

    def room(self) -> int:
        """The largest transcript for one call, in tokens."""
        room = self._model.profile.room(self._reply_limit(), self._model.target.route.compression.fixed_limit)
        fitting = min(room.budget - self._instruction_tokens - _TEMPLATE_TOKENS, self._largest_transcript)
        return max(fitting, _SMALLEST_TRANSCRIPT, self._size * 3)  # with less, condensing would never come to an end

    async def condense(self, task: Task, parts: Sequence[str], tokens: int | None = None) -> str:
        """A text too large for one call is summarised in pieces, and those are merged. Nothing is skipped.

        `parts` is one transcript, or the summaries to merge. `tokens` is an upper bound on their size, where the caller
        has one. Only the conversation's own models read its credentials.
        """
        origin = self._model.caller.origin
        if origin and origin.may_be_answered_by(self._model.target):
            return await self._condense(task, parts, tokens)
        safe = await run_sized(lambda: list(map(masked, parts)), analyses=parts)
        return await self._condense(task, safe, tokens)

    async def _condense(self, task: Task, parts: Sequence[str], tokens: int | None = None) -> str:
        text = "\n\n".join(parts)
        if tokens is None or tokens > self.room():
            tokens = await run_sized(lambda: count(text), analyses=text)
        if tokens <= self.room():
            try:
                async with self._own_slots, self._model.slot(self._is_awaited):
                    return await self._summarise(Source(task, text, tokens, parts))
            except PromptTooLongError as error:
                self._shrink_after(error, tokens)
                if tokens <= self.room():
                    raise self._report(error) from None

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
        prompt = prompts.prompt(source.task, source.text, size, self._settings.prompt)
        problem = ""
        for _ in range(_ATTEMPTS):
            completion = await self._ask(prompt, size, source.tokens)
            if completion.refused:
                problem = "it was a refusal"
                continue
            if completion.cut_off and completion.text and source.task is Task.MERGE:
                return prompts.merge_by_rule(source, _text_limit(size), count)
            if completion.starved:
                raise self._report("it spent its limit on reasoning, even with room for that")
            try:
                # Models overshoot the length that they are asked for, and a little over is better than cut short.
                limit = self._size * 3 // 2
                return accept(completion.text, source, cut_off=completion.cut_off, limit=limit, count=count)
            except BadSummaryError as error:
                problem = str(error)
        raise self._report(f"its reply was rejected: {problem}")

    async def _ask(self, prompt: str, size: int, source_tokens: int) -> Completion:
        try:
            completion = await self._model.complete(
                [{"role": "user", "content": prompt}],
                max_tokens=_text_limit(size),
                seconds=max(3 * self._settings.wait_seconds, _SHORTEST_TIMEOUT),
                counted=source_tokens + self._instruction_tokens,
                assumed=Usage(prompt=source_tokens, completion=size),
            )
        except PromptTooLongError:
            raise
        except CompletionError as error:
            raise self._report(error) from None
        self._model.judge(is_good=True)  # a bad summary rests its own conversation alone
        return completion

    def _shrink_after(self, error: PromptTooLongError, source_tokens: int) -> None:
        self._model.heed_overflow(
            error, forwarded=source_tokens + self._instruction_tokens + 8, reply_limit=self._reply_limit()
        )
        self._fit_size_to(self._model.profile.named_window)
        self._largest_transcript = min(self._largest_transcript, source_tokens * 4 // 5)

    def _fit_size_to(self, window: Window | None) -> None:
        """Several summaries must fit in the window at once, to be merged."""
        if window:
            self.limit_size(max(window.tokens // 10, _SMALLEST_SUMMARY))

    def _reply_limit(self) -> int:
        return self._model.reply_limit(_text_limit(self._size))

    def _report(self, problem: Exception | str) -> NoSummaryError:
        self._model.report(problem)
        return NoSummaryError()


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
