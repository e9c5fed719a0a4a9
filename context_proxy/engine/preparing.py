"""The second step of a turn: make a prompt that fits one model.

The planner says what to fold, the scheduler supplies the summaries, and the retriever fills the room that is left with
recalled passages. Nothing here is stored, but for the summaries, which belong to the history and not to this plan. So a
turn can be prepared any number of times, for the same model or another.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from context_proxy.concurrency.background import Background
from context_proxy.concurrency.threads import run_sized
from context_proxy.engine.prompting import build_body
from context_proxy.engine.sizing import FixedTokens, limits_for, measure_for, too_large
from context_proxy.engine.turn import Plan, ResolvedTurn
from context_proxy.history.messages import Path, total_tokens
from context_proxy.planning import planner
from context_proxy.planning.budget import Limits, lowered_max_tokens
from context_proxy.planning.checkpoint import Checkpoint
from context_proxy.planning.compression import BULKY_TOKENS, CannotFitError
from context_proxy.planning.encoding import decode_checkpoint
from context_proxy.providers.profile import ModelProfile
from context_proxy.providers.upstream import Target
from context_proxy.recall.query import RecallQuery
from context_proxy.recall.retriever import Retriever
from context_proxy.store.cache import CachedConversation
from context_proxy.summaries.job import SummaryJob
from context_proxy.summaries.rendering import MARKER_TOKENS
from context_proxy.summaries.scheduler import SummaryScheduler

_SMALLEST_JOB_LIMIT = 64  # tokens; summaries are stored, so they are worth writing even where there is no room for them
_SMALLEST_RECALL = 48
_LONGEST_TURN = 64  # messages; what came before them says nothing of how fast the conversation grows


@dataclass(frozen=True, slots=True)
class _Fitting:
    """A turn, and the model that it is being fitted to."""

    turn: ResolvedTurn
    conversation: CachedConversation
    target: Target
    profile: ModelProfile
    limits: Limits

    def summary_job(self, path: Path, checkpoint: Checkpoint) -> SummaryJob:
        return SummaryJob(
            conversation=self.conversation,
            path=path,
            reader=self.turn.reader,
            checkpoint=checkpoint,
            limit=max(self.limits.summary_tokens - MARKER_TOKENS, _SMALLEST_JOB_LIMIT),
            target=self.target,
            profile=self.profile,
            caller=self.turn.asked.caller,
        )


class Preparer:
    def __init__(self, scheduler: SummaryScheduler, retriever: Retriever, background: Background) -> None:
        self._scheduler = scheduler
        self._retriever = retriever
        self._background = background
        self._fixed_tokens = FixedTokens()

    async def prepare(
        self,
        turn: ResolvedTurn,
        conversation: CachedConversation,
        *,
        target: Target,
        profile: ModelProfile,
        wait_seconds: float,
    ) -> Plan:
        """Raises ContextLengthError, before any summariser call, for a request that cannot fit."""
        previous_request = turn.snapshot.previous_request(turn.path, target.name)
        previous = Checkpoint()
        if previous_request:
            previous = await _measured_as_sent(turn, decode_checkpoint(previous_request.checkpoint))
        if previous.scale and not profile.scale:
            profile = replace(profile, scale=previous.scale)
        fixed_tokens = await self._fixed_tokens.of(turn)
        limits = limits_for(turn, target.route, profile, fixed_tokens)
        fitting = _Fitting(turn, conversation, target, profile, limits)

        started = time.monotonic()
        try:
            checkpoint = await self._lay_out(fitting, previous, wait_seconds)
        except CannotFitError as error:
            raise too_large(error, turn, target.route, profile, fixed_tokens) from None
        waited_seconds = time.monotonic() - started
        checkpoint = await self._with_recall(fitting, previous, checkpoint)

        summary = self._scheduler.message(conversation, turn.path, checkpoint, turn.reader)
        forwarded_tokens = fixed_tokens + checkpoint.kept_tokens(turn.path) + (summary.tokens if summary else 0)
        max_tokens = lowered_max_tokens(
            profile.window,
            max_tokens=turn.request.max_tokens,
            implied=target.implied_max_tokens,
            prompt_tokens=forwarded_tokens,
            scale=profile.scale,
        )
        summary_text = summary.text if summary else None
        body = await run_sized(
            partial(
                build_body,
                turn,
                checkpoint,
                target=target,
                profile=profile,
                summary=summary_text,
                max_tokens=max_tokens,
            ),
            messages_walked=max(0, turn.history.restored - checkpoint.cut),
        )
        return Plan(
            target=target,
            profile=profile,
            limits=limits,
            previous_request=previous_request,
            previous=previous,
            checkpoint=checkpoint,
            body=body,
            fixed_tokens=fixed_tokens,
            forwarded_tokens=forwarded_tokens,
            max_tokens=max_tokens or turn.request.max_tokens,
            waited_seconds=waited_seconds,
        )

    def work_ahead(self, turn: ResolvedTurn, conversation: CachedConversation, plan: Plan, path: Path) -> None:
        """Start on what the next turns will need. `path` ends with this turn's reply."""
        turn_start = plan.previous_request.length if plan.previous_request else len(path) - 2
        last_turn_tokens = total_tokens(path[max(turn_start, len(path) - _LONGEST_TURN, 0) :])
        is_near = planner.is_near(path, plan.checkpoint, plan.limits, last_turn_tokens)

        can_fold = turn.history.becomes_head and len(path) > 2
        if is_near and can_fold and not self._scheduler.is_busy(conversation):
            fitting = _Fitting(turn, conversation, plan.target, plan.profile, plan.limits)
            self._background.start(self._summarise_ahead(fitting, path, plan.checkpoint, last_turn_tokens))
        if plan.limits.recall_tokens and (is_near or plan.checkpoint.is_compressed):
            self._retriever.index_ahead(conversation, path, turn.reader, plan.target.route.recall, turn.asked.caller)

    async def _lay_out(self, fitting: _Fitting, previous: Checkpoint, wait_seconds: float) -> Checkpoint:
        """The checkpoint for this request, with its summaries but not yet its recalled passages."""
        turn, path = fitting.turn, fitting.turn.path
        may_call_models = not turn.asked.dry_run
        held = planner.hold(path, previous, fitting.limits)
        if held and not held.cut:
            return held
        if held:
            return await self._scheduler.heal(fitting.summary_job(path, held), may_start=may_call_models)

        async with self._scheduler.choosing_cut(fitting.conversation):
            prepared_cuts = self._scheduler.prepared_cuts(fitting.conversation, path, previous.cut)
            plan = partial(planner.compress, path, previous, fitting.limits, measure_for(turn, path), prepared_cuts)
            job = fitting.summary_job(path, await _run_planner(plan, path[previous.cut :]))
            task = self._scheduler.start(job) if may_call_models else None
        return await self._scheduler.wait(job, task, wait_seconds)

    async def _with_recall(self, fitting: _Fitting, previous: Checkpoint, checkpoint: Checkpoint) -> Checkpoint:
        turn, limits = fitting.turn, fitting.limits
        question_index = checkpoint.latest_user_message(turn.path) if checkpoint.is_compressed else None
        if question_index is None or question_index in checkpoint.recalled:
            return checkpoint
        # The model has seen an old question already. Adding passages to it would change the cached prefix for nothing.
        is_old_question = question_index < previous.length and previous.version == checkpoint.version
        if is_old_question and checkpoint.folds_as(previous):
            return checkpoint
        tokens = min(limits.recall_tokens, limits.tokens - checkpoint.occupied_tokens(turn.path))
        if tokens <= _SMALLEST_RECALL:
            return checkpoint

        recalled = await self._retriever.recall(
            RecallQuery(fitting.conversation, turn.path, turn.reader, checkpoint, question_index),
            fitting.target.route.recall,
            turn.asked.caller,
            tokens=tokens,
            may_call_models=not turn.asked.dry_run,
        )
        if recalled is None:
            return checkpoint
        return replace(checkpoint, recalled={**checkpoint.recalled, question_index: recalled})

    async def _summarise_ahead(self, fitting: _Fitting, path: Path, current: Checkpoint, last_turn_tokens: int) -> None:
        async with self._scheduler.choosing_cut(fitting.conversation):
            prepared_cuts = self._scheduler.prepared_cuts(fitting.conversation, path, current.cut)
            measure = measure_for(fitting.turn, path)
            plan = partial(planner.foresee, path, current, fitting.limits, measure, prepared_cuts, last_turn_tokens)
            foreseen = await _run_planner(plan, path[current.cut :])
            if foreseen.cut > current.cut:
                self._scheduler.start(fitting.summary_job(path, foreseen))


async def _measured_as_sent(turn: ResolvedTurn, previous: Checkpoint) -> Checkpoint:
    stale = planner.stale_measurements(turn.path, previous)
    if not stale:
        return previous
    measure_again = partial(planner.measured_again, previous, stale, measure_for(turn, turn.path))
    return await _run_planner(measure_again, [turn.path[index] for index in stale])


async def _run_planner(plan: Callable[[], Checkpoint], messages: Path) -> Checkpoint:
    """The planner looks at each of these messages, and may shorten and count the bulky ones."""
    bulky_bytes = sum(len(message.payload) for message in messages if message.tokens > BULKY_TOKENS)
    return await run_sized(plan, messages_walked=len(messages), text_bytes=bulky_bytes)
