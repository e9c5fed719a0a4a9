"""The second step of a turn: make a prompt that fits one model.

The planner says what to fold, the scheduler supplies the summaries, and the retriever fills the room that is left with
recalled passages. Nothing here is stored, but for the summaries, which belong to the history and not to this plan. So a
turn can be prepared any number of times, for the same model or another.
"""

import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

from context_proxy.concurrency.background import Background
from context_proxy.concurrency.threads import run_sized
from context_proxy.engine import sizing
from context_proxy.engine.baseline import Baseline, find_baseline
from context_proxy.engine.fitting import Fitting
from context_proxy.engine.offering import definition_tokens, may_offer
from context_proxy.engine.prompting import binds_thinking, build_body, pending_items
from context_proxy.engine.replaying import Replayer, with_rebound_replays
from context_proxy.engine.turn import Pending, Plan, ResolvedTurn
from context_proxy.history.messages import Path, total_tokens
from context_proxy.planning.budget import lowered_max_tokens
from context_proxy.planning.checkpoint import Checkpoint, Reason
from context_proxy.planning.compression import BULKY_TOKENS, CannotFitError
from context_proxy.planning.focus import find_focus, for_compaction
from context_proxy.planning.planner import measured_again, stale_measurements
from context_proxy.providers.profile import ModelProfile
from context_proxy.providers.upstream import Target
from context_proxy.recall.query import RecallQuery
from context_proxy.recall.retriever import Retriever
from context_proxy.store.cache import CachedConversation
from context_proxy.summaries.scheduler import SummaryScheduler
from context_proxy.telemetry.observer import DegradedMode, Observer

T = TypeVar("T")
_SMALLEST_RECALL = 48
_LONGEST_TURN = 64  # messages; what came before them says nothing of how fast the conversation grows


class _Layout(NamedTuple):
    fitting: Fitting
    checkpoint: Checkpoint
    waited_seconds: float = 0.0


class Preparer:
    def __init__(
        self,
        scheduler: SummaryScheduler,
        retriever: Retriever,
        replayer: Replayer,
        background: Background,
        observer: Observer,
    ) -> None:
        self._scheduler = scheduler
        self._retriever = retriever
        self._replayer = replayer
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
        pending: Pending | None,
    ) -> Plan:
        """Raises ContextLengthError, before any summariser call, for a request that cannot fit."""
        focus = find_focus(turn.path, turn.reader, turn.history.superseded)
        previous_request, previous = find_baseline(turn, target.name, focus)
        if previous.scale and not profile.scale:
            profile = replace(profile, scale=previous.scale)
        fixed_tokens = await self._fixed_tokens.of(turn)
        limits = sizing.limits_for(turn, target.route, profile, fixed_tokens)
        fitting = Fitting(turn, conversation, target, profile, limits, focus, turn.path)
        previous = await _measured_as_sent(fitting, previous)
        start = pending.after.checkpoint if pending and pending.after.target.name == target.name else previous
        start, exchanges = await self._replayer.carry_on(turn, conversation, start)

        layout = await self._fit_with_tool(fitting, start, pending, fixed_tokens, wait_seconds)
        try:
            layout = layout or await self._fit(fitting, start, wait_seconds)
        except CannotFitError as error:
            raise sizing.too_large(error, turn, target.route, profile, fixed_tokens) from None
        if target.binds_thinking:
            rebound = with_rebound_replays(layout.checkpoint, Baseline(previous_request, previous), turn)
            layout = layout._replace(checkpoint=rebound)
        checkpoint = layout.checkpoint
        if not checkpoint.offers_tool:
            pending = None

        summary = self._scheduler.message(conversation, fitting.unpruned_path(), checkpoint, turn.reader)
        forwarded_tokens = fixed_tokens + checkpoint.kept_tokens(turn.path) + (summary.tokens if summary else 0)
        if checkpoint.offers_tool:
            forwarded_tokens += definition_tokens(turn.adapter.name, turn.reader.count)
            forwarded_tokens += pending.tokens if pending else 0
        max_tokens = lowered_max_tokens(
            profile.window,
            asked=turn.request.max_tokens or target.implied_max_tokens or 0,
            reserved=sizing.reserved_for_reply(turn, target.route, profile),
            prompt_tokens=forwarded_tokens,
            scale=profile.scale,
        )
        bare_rounds = _bare_rounds(pending, layout) if pending else 0
        build = partial(
            build_body,
            turn,
            checkpoint,
            target=target,
            profile=profile,
            summary=summary.text if summary else None,
            max_tokens=max_tokens,
            exchanges=exchanges,
            ending=pending_items(pending, bare_rounds, turn) if pending else [],
            must_answer=bool(pending and pending.must_answer),
        )
        return Plan(
            target=target,
            profile=profile,
            limits=layout.fitting.limits,
            focus=focus,
            previous_request=previous_request,
            previous=previous,
            checkpoint=checkpoint,
            body=await run_sized(build, messages_walked=max(0, turn.history.restored - checkpoint.cut)),
            fixed_tokens=fixed_tokens,
            budget=limits.tokens + fixed_tokens,
            forwarded_tokens=forwarded_tokens,
            max_tokens=max_tokens or turn.request.max_tokens,
            waited_seconds=layout.waited_seconds,
            bare_rounds=bare_rounds,
        )

    def work_ahead(self, turn: ResolvedTurn, conversation: CachedConversation, plan: Plan, path: Path) -> None:
        """Start on what the next turns will need. `path` ends with this turn's reply."""
        fitting = Fitting(
            turn, conversation, plan.target, plan.profile, plan.limits, plan.focus, path, plan.checkpoint.offers_tool
        )
        last_turn_tokens = _growth_of_last_turn(plan, path)
        is_near = fitting.planner().is_near(plan.checkpoint, last_turn_tokens)

        can_fold = turn.history.becomes_head and len(path) - plan.checkpoint.start > 2
        if is_near and can_fold and not self._scheduler.is_busy(conversation):
            self._background.start(self._summarise_ahead(fitting, plan.checkpoint, last_turn_tokens))
        if plan.limits.recall_tokens and (is_near or plan.checkpoint.can_recall):
            settings, caller = plan.target.route.recall, turn.asked.caller
            self._retriever.index_ahead(conversation, fitting.unpruned_path(), turn.reader, settings, caller)

    async def _fit_with_tool(
        self, fitting: Fitting, start: Checkpoint, pending: Pending | None, fixed_tokens: int, wait_seconds: float
    ) -> _Layout | None:
        """None if the recall tool is not to be offered, or there is no room for it."""
        turn, route = fitting.turn, fitting.target.route
        if not may_offer(turn, route, fitting.profile):
            return None
        if not pending and not start.can_recall and fitting.planner().hold(start):
            return None
        fixed_tokens += definition_tokens(turn.adapter.name, turn.reader.count)
        limits = sizing.limits_for(turn, route, fitting.profile, fixed_tokens)
        fitting = narrowed = replace(fitting, limits=limits, offers_tool=True)
        if pending:
            narrowed = replace(fitting, limits=limits.less(tokens=pending.tokens, messages=pending.messages))
            if pending.after.checkpoint == start and narrowed.planner().fits(start):
                return _Layout(fitting, start)  # the next round may use up the room that was set aside for later
        try:
            layout = await self._fit(narrowed, start, wait_seconds)
        except CannotFitError:
            return None
        # A history that fits whole again lacks nothing.
        return layout._replace(fitting=fitting) if pending or layout.checkpoint.can_recall else None

    async def _fit(self, fitting: Fitting, start: Checkpoint, wait_seconds: float) -> _Layout:
        start = await _as_offered(fitting, start)
        started = time.monotonic()
        checkpoint = await self._lay_out(fitting, start, wait_seconds)
        waited_seconds = time.monotonic() - started
        checkpoint = await self._with_recall(fitting, start, _as_requested(checkpoint, fitting))
        return _Layout(fitting, checkpoint, waited_seconds)

    async def _lay_out(self, fitting: Fitting, previous: Checkpoint, wait_seconds: float) -> Checkpoint:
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

    async def _compress(self, fitting: Fitting, previous: Checkpoint, wait_seconds: float) -> Checkpoint:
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

    async def _with_recall(self, fitting: Fitting, previous: Checkpoint, checkpoint: Checkpoint) -> Checkpoint:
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

    async def _summarise_ahead(self, fitting: Fitting, current: Checkpoint, last_turn_tokens: int) -> None:
        fitting = replace(fitting, focus=find_focus(fitting.path, fitting.turn.reader, current.start))
        async with self._scheduler.choosing_cut(fitting.conversation):
            prepared_cuts = self._scheduler.prepared_cuts(fitting.conversation, fitting.unpruned_path(), current.cut)
            plan = partial(fitting.planner().foresee, current, prepared_cuts, last_turn_tokens)
            foreseen = await _run_planner(plan, _to_read(fitting.path, current))
            if foreseen.cut > current.cut and not _adds_little(fitting, prepared_cuts, foreseen.cut):
                self._scheduler.start(fitting.summary_job(foreseen))


def _adds_little(fitting: Fitting, prepared_cuts: set[int], cut: int) -> bool:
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


def _as_requested(checkpoint: Checkpoint, fitting: Fitting) -> Checkpoint:
    """The checkpoint with what this request has said of itself."""
    turn, offers_tool = fitting.turn, fitting.offers_tool
    pruned = frozenset(index for index in turn.history.pruned if index >= checkpoint.cut or index in checkpoint.pins)
    # The word may have stood only in a message that is now folded or shortened.
    asks_for_json = turn.request.json_mode and checkpoint.is_compressed
    if (pruned, asks_for_json, offers_tool) == (checkpoint.pruned, checkpoint.asks_for_json, checkpoint.offers_tool):
        return checkpoint
    return replace(checkpoint, pruned=pruned, asks_for_json=asks_for_json, offers_tool=offers_tool)


async def _as_offered(fitting: Fitting, start: Checkpoint) -> Checkpoint:
    """Stubs name the tool only while it is offered, so their sizes change with it. Without it, nothing is replayed."""
    if start.replays and not fitting.offers_tool:
        start = start.keeping_replays(())
    if start.offers_tool == fitting.offers_tool:
        return start
    start = replace(start, offers_tool=fitting.offers_tool)
    return await _measured_again(fitting, start, [*start.shortened, *start.pins])


async def _measured_as_sent(fitting: Fitting, previous: Checkpoint) -> Checkpoint:
    return await _measured_again(fitting, previous, stale_measurements(fitting.path, previous))


async def _measured_again(fitting: Fitting, checkpoint: Checkpoint, indexes: list[int]) -> Checkpoint:
    if not indexes:
        return checkpoint
    measure = sizing.measure_for(fitting.turn, fitting.path, offers_tool=checkpoint.offers_tool)
    messages = [fitting.path[index] for index in indexes]
    return await _run_planner(partial(measured_again, checkpoint, indexes, measure), messages)


def _bare_rounds(pending: Pending, layout: _Layout) -> int:
    """Where thinking is bound to the prompt before it, it holds only while that prompt is unchanged."""
    before, fitting = pending.after, layout.fitting
    is_same_model = (before.target.name, before.profile.quirks) == (fitting.target.name, fitting.profile.quirks)
    if is_same_model and before.checkpoint == layout.checkpoint:
        return before.bare_rounds
    return len(pending.rounds) if binds_thinking(fitting.target, fitting.profile) else 0


def _to_read(path: Path, previous: Checkpoint) -> Path:
    """The messages that a compression looks at."""
    first = previous.cut if previous.knows_standing else previous.start
    return [*(path[index] for index in {*previous.standing, *previous.pins}), *path[first:]]


async def _run_planner(plan: Callable[[], T], messages: Path) -> T:
    """The planner reads these messages, and may shorten and count the bulky ones."""
    bulky_bytes = sum(len(message.payload) for message in messages if message.tokens > BULKY_TOKENS)
    return await run_sized(plan, messages_read=len(messages) // 4, text_bytes=bulky_bytes)  # it hashes none of them
