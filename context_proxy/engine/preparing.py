"""The second step of a turn: make a prompt that fits one model.

Nothing here is stored, but for the summaries, which belong to the history and not to this plan. So a turn can be
prepared any number of times, for the same model or another.
"""

from dataclasses import replace
from functools import partial

from context_proxy.concurrency.threads import run_sized
from context_proxy.engine import sizing
from context_proxy.engine.baseline import Baseline, find_baseline
from context_proxy.engine.bound_thinking import with_stale_thinking
from context_proxy.engine.fitting import Fitting
from context_proxy.engine.layout import Fitter, Layout, measured_as_sent
from context_proxy.engine.lightening import lighten
from context_proxy.engine.offering import definition_tokens, may_offer, recall_tool
from context_proxy.engine.prompting import binds_thinking, build_body, pending_items
from context_proxy.engine.recounting import Recounter, meter_for
from context_proxy.engine.replaying import Replayer, as_it_stands
from context_proxy.engine.turn import Pending, Plan, ResolvedTurn
from context_proxy.planning.budget import lowered_max_tokens
from context_proxy.planning.checkpoint import Checkpoint
from context_proxy.planning.compression import CannotFitError
from context_proxy.planning.focus import Focus, find_focus
from context_proxy.planning.media_caps import Caps
from context_proxy.protocols.chat.stream_usage import asking_for_usage, lacks_usage
from context_proxy.providers.profile import ModelProfile
from context_proxy.providers.upstream import Target
from context_proxy.recall.memory.quotations import without_lost_passages
from context_proxy.recall.memory.search import Memory, MemoryRecall
from context_proxy.recall.render_cache import RenderCache
from context_proxy.store.cache import CachedConversation
from context_proxy.summaries.rendering import MARKER
from context_proxy.summaries.scheduler import SummaryScheduler


class Preparer:
    def __init__(self, fitter: Fitter, scheduler: SummaryScheduler, replayer: Replayer, memory: MemoryRecall) -> None:
        self._fitter = fitter
        self._scheduler = scheduler
        self._replayer = replayer
        self._memory = memory
        self._fixed_tokens = sizing.FixedTokens()
        self._recounter = Recounter()
        self._render_cache = RenderCache()

    async def prepare(
        self,
        turn: ResolvedTurn,
        conversation: CachedConversation,
        *,
        target: Target,
        profile: ModelProfile,
        wait_seconds: float,
        pending: Pending | None,
        folds_all: bool = False,
    ) -> Plan:
        """Raises ContextLengthError, before any summariser call, for a request that cannot fit.

        With `folds_all`, the body holds as little as can be kept, and the summary is not put into it.
        """
        focus = find_focus(turn.path, turn.reader, turn.history.superseded)
        previous_request, previous = find_baseline(turn, conversation, target.name, focus)
        if previous.scale and not profile.scale:
            profile = replace(profile, scale=previous.scale)
        meter = meter_for(turn, target)
        fixed_tokens = await self._fixed_tokens.of(turn, meter)
        path = await self._recounter.path(turn, meter, previous)
        limits = sizing.limits_for(turn, target.route, profile, fixed_tokens)
        if folds_all:
            limits, focus = replace(limits, folds_all=True, compress_to=0), _without_a_summary(focus, turn)
        memory = await self._memory_for(turn, target)
        joined_path = memory.path if memory else None
        if pending:
            pending = as_it_stands(pending, joined_path, recall_tool(turn.adapter.name))
        fitting = Fitting(turn, conversation, target, profile, limits, focus, path, memory=memory)
        previous = await measured_as_sent(fitting, previous)
        carried = pending.after.checkpoint if pending and pending.after.target.name == target.name else previous
        start = without_lost_passages(carried, joined_path, focus.question)
        if focus.question in carried.recalled and focus.question not in start.recalled:
            fitting = replace(fitting, lost_passages=True)
        start, exchanges = await self._replayer.carry_on(turn, conversation, start, joined_path)

        layout = await self._fit_with_tool(fitting, start, pending, fixed_tokens, wait_seconds)
        try:
            layout = layout or await self._fitter.fit(fitting, start, wait_seconds)
        except CannotFitError as error:
            raise sizing.too_large(error, turn, target.route, profile, fixed_tokens) from None
        media_tokens = 0
        if start.media_left_out or profile.caps != Caps():
            lightened, media_tokens = await lighten(layout.fitting, layout.checkpoint, start, fixed_tokens)
            layout = layout._replace(checkpoint=lightened)
        placement = profile.placement(target.route.summary.placement)
        if placement != layout.checkpoint.placement:
            layout = layout._replace(checkpoint=replace(layout.checkpoint, placement=placement))
        checkpoint = layout.checkpoint
        if not checkpoint.offers_tool:
            pending = None

        summary = self._scheduler.message(conversation, fitting.unpruned_path(), checkpoint, turn.reader)
        if target.binds_thinking:
            baseline = Baseline(previous_request, previous)
            checkpoint = with_stale_thinking(checkpoint, baseline, turn, summary.text if summary else None)
            layout = layout._replace(checkpoint=checkpoint)
        forwarded_tokens = fixed_tokens + checkpoint.kept_tokens(path) + (summary.tokens if summary else 0)
        forwarded_tokens -= media_tokens
        if checkpoint.offers_tool:
            forwarded_tokens += definition_tokens(turn.adapter.name, turn.reader.count, bool(memory))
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
            summary=summary.text if summary and not folds_all else None,
            recalled=await self._render_cache.texts(
                conversation, turn.history.unpruned_path, checkpoint, turn.reader, joined_path
            ),
            max_tokens=max_tokens,
            exchanges=exchanges,
            ending=pending_items(pending, bare_rounds, turn) if pending else [],
            must_answer=bool(pending and pending.must_answer),
            has_memory=bool(memory),
        )
        restored = max(0, turn.history.restored - checkpoint.cut)
        body = await run_sized(build, messages_walked=restored, json_bytes=turn.asked.body_bytes // 2)
        if turn.history.restored:
            body = await conversation.filled(body)
        hides_usage = target.route.stream_usage and turn.adapter.name == "chat" and lacks_usage(body)
        return Plan(
            target=target,
            profile=profile,
            limits=layout.fitting.limits,
            path=path,
            focus=focus,
            previous_request=previous_request,
            previous=previous,
            checkpoint=checkpoint,
            body=asking_for_usage(body) if hides_usage else body,
            fixed_tokens=fixed_tokens,
            budget=limits.tokens + fixed_tokens,
            forwarded_tokens=forwarded_tokens,
            max_tokens=max_tokens or turn.request.max_tokens,
            waited_seconds=layout.waited_seconds,
            bare_rounds=bare_rounds,
            summary=summary.text if summary else None,
            memory=memory,
            hides_usage=hides_usage,
        )

    async def _memory_for(self, turn: ResolvedTurn, target: Target) -> Memory | None:
        if target.route.recall.scope != "user" or turn.asked.compacts:
            return None
        return await self._memory.open(turn.asked.caller, turn.snapshot.state, turn.history.unpruned_path, turn.reader)

    async def _fit_with_tool(
        self, fitting: Fitting, start: Checkpoint, pending: Pending | None, fixed_tokens: int, wait_seconds: float
    ) -> Layout | None:
        """None if the recall tool is not to be offered, or there is no room for it."""
        turn, route = fitting.turn, fitting.target.route
        if not may_offer(turn, route, fitting.profile):
            return None
        is_needed = pending or fitting.memory
        if not is_needed and not start.can_recall and fitting.planner().hold(start):
            return None
        fixed_tokens += definition_tokens(turn.adapter.name, turn.reader.count, bool(fitting.memory))
        limits = sizing.limits_for(turn, route, fitting.profile, fixed_tokens)
        fitting = narrowed = replace(fitting, limits=limits, offers_tool=True)
        if pending:
            narrowed = replace(fitting, limits=limits.less(tokens=pending.tokens, messages=pending.messages))
            if pending.after.checkpoint == start and narrowed.planner().fits(start):
                return Layout(fitting, start)  # the next round may use up the room that was set aside for later
        try:
            layout = await self._fitter.fit(narrowed, start, wait_seconds)
        except CannotFitError:
            return None
        # A history that fits whole again lacks nothing.
        return layout._replace(fitting=fitting) if is_needed or layout.checkpoint.can_recall else None


def _without_a_summary(focus: Focus, turn: ResolvedTurn) -> Focus:
    """An earlier compaction's summary looks like the exchange before the task, but has to be folded into the next."""
    if focus.answered is None or not turn.reader.text(turn.path[focus.answered]).startswith(MARKER):
        return focus
    return replace(focus, last_reply=(), answered=None, beside_answered=())


def _bare_rounds(pending: Pending, layout: Layout) -> int:
    """Where thinking is bound to the prompt before it, it holds only while that prompt is unchanged."""
    before, fitting = pending.after, layout.fitting
    is_same_model = (before.target.name, before.profile.quirks) == (fitting.target.name, fitting.profile.quirks)
    if is_same_model and before.checkpoint == layout.checkpoint:
        return before.bare_rounds
    return len(pending.rounds) if binds_thinking(fitting.target, fitting.profile) else 0
