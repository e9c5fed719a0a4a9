"""The second step of a turn: make a prompt that fits one model.

The planner says what to fold, the scheduler supplies the summaries, and the retriever fills the room that is left with
recalled passages. Nothing here is stored, but for the summaries, which belong to the history and not to this plan. So a
turn can be prepared any number of times, for the same model or another.
"""

import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from context_proxy.concurrency.background import Background
from context_proxy.concurrency.threads import run_sized
from context_proxy.engine import sizing
from context_proxy.engine.baseline import find_baseline
from context_proxy.engine.prompting import build_body
from context_proxy.engine.turn import Plan, ResolvedTurn
from context_proxy.history.messages import Path, total_tokens
from context_proxy.planning.budget import Limits, lowered_max_tokens
from context_proxy.planning.checkpoint import Checkpoint, Reason
from context_proxy.planning.compression import BULKY_TOKENS, CannotFitError
from context_proxy.planning.focus import Focus, find_focus, for_compaction
from context_proxy.planning.planner import Planner, measured_again, stale_measurements
from context_proxy.providers.profile import ModelProfile
from context_proxy.providers.upstream import Target
from context_proxy.recall.query import RecallQuery
from context_proxy.recall.retriever import Retriever
from context_proxy.store.cache import CachedConversation
from context_proxy.summaries.job import SummaryJob
from context_proxy.summaries.rendering import MARKER_TOKENS
from context_proxy.summaries.scheduler import SummaryScheduler
from context_proxy.telemetry.observer import DegradedMode, Observer

T = TypeVar("T")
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
    focus: Focus
    path: Path  # the turn's history; or that and its reply, when the next turn is being foreseen

    def planner(self) -> Planner:
        return Planner(
            history=self.path,
            focus=self.focus,
            limits=self.limits,
            pin_settings=sizing.pin_settings(self.target.route),
            reader=self.turn.reader,
            measure=sizing.measure_for(self.turn, self.path),
        )

    def unpruned_path(self) -> Path:
        """Summaries and recall read the real text of what the client has pruned."""
        history = self.turn.history
        return (*history.unpruned_path, *self.path[len(history.path) :]) if history.pruned else self.path

    def summary_job(self, checkpoint: Checkpoint) -> SummaryJob:
        limit = self.limits.summary_tokens - self.limits.trail_tokens - MARKER_TOKENS
        return SummaryJob(
            conversation=self.conversation,
            path=self.unpruned_path(),
            reader=self.turn.reader,
            checkpoint=checkpoint,
            limit=max(limit, _SMALLEST_JOB_LIMIT),
            target=self.target,
            profile=self.profile,
            caller=self.turn.asked.caller,
        )


class Preparer:
    def __init__(
        self, scheduler: SummaryScheduler, retriever: Retriever, background: Background, observer: Observer
    ) -> None:
        self._scheduler = scheduler
        self._retriever = retriever
        self._background = background
        self._observer = observer
        self._fixed_tokens = sizing.FixedTokens()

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
        focus = find_focus(turn.path, turn.reader, turn.history.superseded)
        previous_request, previous = find_baseline(turn, target.name, focus)
        previous = await _measured_as_sent(turn, previous)
        if previous.scale and not profile.scale:
            profile = replace(profile, scale=previous.scale)
        fixed_tokens = await self._fixed_tokens.of(turn)
        limits = sizing.limits_for(turn, target.route, profile, fixed_tokens)
        fitting = _Fitting(turn, conversation, target, profile, limits, focus, turn.path)

        started = time.monotonic()
        try:
            checkpoint = await self._lay_out(fitting, previous, wait_seconds)
        except CannotFitError as error:
            raise sizing.too_large(error, turn, target.route, profile, fixed_tokens) from None
        waited_seconds = time.monotonic() - started
        checkpoint = await self._with_recall(fitting, previous, _as_requested(checkpoint, turn))

        summary = self._scheduler.message(conversation, fitting.unpruned_path(), checkpoint, turn.reader)
        forwarded_tokens = fixed_tokens + checkpoint.kept_tokens(turn.path) + (summary.tokens if summary else 0)
        max_tokens = lowered_max_tokens(
            profile.window,
            asked=turn.request.max_tokens or target.implied_max_tokens or 0,
            reserved=sizing.reserved_for_reply(turn, target.route, profile),
            prompt_tokens=forwarded_tokens,
            scale=profile.scale,
        )
        build = partial(build_body, turn, checkpoint, target=target, profile=profile, max_tokens=max_tokens)
        body = await run_sized(
            partial(build, summary=summary.text if summary else None),
            messages_walked=max(0, turn.history.restored - checkpoint.cut),
        )
        return Plan(
            target=target,
            profile=profile,
            limits=limits,
            focus=focus,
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
        fitting = _Fitting(turn, conversation, plan.target, plan.profile, plan.limits, plan.focus, path)
        last_turn_tokens = _growth_of_last_turn(plan, path)
        is_near = fitting.planner().is_near(plan.checkpoint, last_turn_tokens)

        can_fold = turn.history.becomes_head and len(path) - plan.checkpoint.start > 2
        if is_near and can_fold and not self._scheduler.is_busy(conversation):
            self._background.start(self._summarise_ahead(fitting, plan.checkpoint, last_turn_tokens))
        if plan.limits.recall_tokens and (is_near or plan.checkpoint.can_recall):
            settings, caller = plan.target.route.recall, turn.asked.caller
            self._retriever.index_ahead(conversation, fitting.unpruned_path(), turn.reader, settings, caller)

    async def _lay_out(self, fitting: _Fitting, previous: Checkpoint, wait_seconds: float) -> Checkpoint:
        """The checkpoint for this request, with its summaries but not yet its recalled passages."""
        held = fitting.planner().hold(previous)
        if held and not held.is_compressed:
            return held
        limits = for_compaction(fitting.limits, fitting.path, fitting.focus, fitting.turn.reader)
        if limits and len(fitting.path) > previous.length:
            fresh = Checkpoint(start=previous.start, cut=previous.start, scale=previous.scale)
            return await self._compress(replace(fitting, limits=limits), fresh, wait_seconds)
        if held is None:
            return await self._compress(fitting, previous, wait_seconds)
        return await self._scheduler.heal(fitting.summary_job(held), may_start=not fitting.turn.asked.dry_run)

    async def _compress(self, fitting: _Fitting, previous: Checkpoint, wait_seconds: float) -> Checkpoint:
        is_real = not fitting.turn.asked.dry_run
        async with self._scheduler.choosing_cut(fitting.conversation):
            path = fitting.unpruned_path()
            await self._scheduler.read_ahead(fitting.conversation, path)
            prepared_cuts: set[int] = set()
            if fitting.limits.stubs_results:  # otherwise the most text matters more than a ready summary
                prepared_cuts = self._scheduler.prepared_cuts(fitting.conversation, path, previous.cut)
            plan = partial(fitting.planner().compress, previous, prepared_cuts)
            checkpoint, unpinned = await _run_planner(plan, _to_read(fitting.path, previous))
            job = fitting.summary_job(checkpoint)
            task = self._scheduler.start(job) if is_real else None
        if unpinned and is_real:
            self._report_unpinned(fitting.target, unpinned)
        return await self._scheduler.wait(job, task, wait_seconds)

    def _report_unpinned(self, target: Target, unpinned: Mapping[int, Reason]) -> None:
        counts = ", ".join(f"{reason.name.lower()}: {count}" for reason, count in Counter(unpinned.values()).items())
        problem = f"there is no room to keep some messages word for word ({counts})."
        advice = "Raise pin.max_tokens or the route's limits."
        self._observer.degraded(DegradedMode.PIN, target.route.name, f"{problem} {advice}")

    async def _with_recall(self, fitting: _Fitting, previous: Checkpoint, checkpoint: Checkpoint) -> Checkpoint:
        turn, limits, question = fitting.turn, fitting.limits, fitting.focus.question
        if question is None or not checkpoint.can_recall or question in checkpoint.recalled:
            return checkpoint
        if question < checkpoint.cut and question not in checkpoint.pins:
            return checkpoint
        # The model has seen an old question already. Adding passages to it would change the cached prefix for nothing.
        is_old_question = question < previous.length and previous.version == checkpoint.version
        if is_old_question and checkpoint.folds_as(previous):
            return checkpoint
        tokens = min(limits.recall_tokens, limits.tokens - checkpoint.occupied_tokens(turn.path))
        if tokens <= _SMALLEST_RECALL:
            return checkpoint

        query = RecallQuery(
            conversation=fitting.conversation,
            path=fitting.unpruned_path(),
            reader=turn.reader,
            checkpoint=checkpoint,
            question_index=question,
            task_index=fitting.focus.task,
        )
        recalled = await self._retriever.recall(
            query, fitting.target.route.recall, turn.asked.caller, tokens=tokens, may_call_models=not turn.asked.dry_run
        )
        if recalled is None:
            return checkpoint
        return replace(checkpoint, recalled={**checkpoint.recalled, question: recalled})

    async def _summarise_ahead(self, fitting: _Fitting, current: Checkpoint, last_turn_tokens: int) -> None:
        fitting = replace(fitting, focus=find_focus(fitting.path, fitting.turn.reader, current.start))
        async with self._scheduler.choosing_cut(fitting.conversation):
            prepared_cuts = self._scheduler.prepared_cuts(fitting.conversation, fitting.unpruned_path(), current.cut)
            plan = partial(fitting.planner().foresee, current, prepared_cuts, last_turn_tokens)
            foreseen = await _run_planner(plan, _to_read(fitting.path, current))
            if foreseen.cut > current.cut and not _adds_little(fitting, prepared_cuts, foreseen.cut):
                self._scheduler.start(fitting.summary_job(foreseen))


def _adds_little(fitting: _Fitting, prepared_cuts: set[int], cut: int) -> bool:
    """A compression may be near for many turns. A summary of each by itself would cost more than it condenses."""
    prepared = max((other for other in prepared_cuts if other < cut), default=None)
    if prepared is None or cut in prepared_cuts or fitting.limits.compress_to >= 1:
        return False
    return total_tokens(fitting.path[prepared:cut]) < fitting.limits.tokens // 8


def _growth_of_last_turn(plan: Plan, path: Path) -> int:
    before = plan.previous_request
    turn_start = plan.previous.length if before else len(path) - 2
    tokens = total_tokens(path[max(turn_start, len(path) - _LONGEST_TURN, 0) :])
    if before and before.length > plan.previous.length:
        # The client did not resend the end of that request, such as retrieved documents. It will drop this one's too.
        return max(0, min(tokens, plan.original_tokens - before.original_tokens))
    return tokens


def _as_requested(checkpoint: Checkpoint, turn: ResolvedTurn) -> Checkpoint:
    """The checkpoint with what this request has said of itself."""
    pruned = frozenset(index for index in turn.history.pruned if index >= checkpoint.cut or index in checkpoint.pins)
    # The word may have stood only in a message that is now folded or shortened.
    asks_for_json = turn.request.json_mode and checkpoint.is_compressed
    if (pruned, asks_for_json) == (checkpoint.pruned, checkpoint.asks_for_json):
        return checkpoint
    return replace(checkpoint, pruned=pruned, asks_for_json=asks_for_json)


async def _measured_as_sent(turn: ResolvedTurn, previous: Checkpoint) -> Checkpoint:
    stale = stale_measurements(turn.path, previous)
    if not stale:
        return previous
    measure_again = partial(measured_again, previous, stale, sizing.measure_for(turn, turn.path))
    return await _run_planner(measure_again, [turn.path[index] for index in stale])


def _to_read(path: Path, previous: Checkpoint) -> Path:
    """The messages that a compression looks at."""
    first = previous.cut if previous.knows_standing else previous.start
    return [*(path[index] for index in {*previous.standing, *previous.pins}), *path[first:]]


async def _run_planner(plan: Callable[[], T], messages: Path) -> T:
    """The planner reads these messages, and may shorten and count the bulky ones."""
    bulky_bytes = sum(len(message.payload) for message in messages if message.tokens > BULKY_TOKENS)
    return await run_sized(plan, messages_read=len(messages) // 4, text_bytes=bulky_bytes)  # it hashes none of them
