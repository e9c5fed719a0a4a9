"""The second step of a turn: make a prompt that fits one model.

Nothing here is stored, but for the summaries, which belong to the history and not to this plan. So a turn can be
prepared any number of times, for the same model or another.
"""

from functools import partial
from typing import NamedTuple

from context_proxy.concurrency import in_flight
from context_proxy.concurrency.tasks import run_sized
from context_proxy.immutable import replace
from context_proxy.memory.references import without_lost_passages
from context_proxy.memory.search import Memory, MemoryRecall
from context_proxy.planning.budget import Caps, lowered_max_tokens
from context_proxy.planning.checkpoint import Checkpoint
from context_proxy.planning.cut import CannotFitError
from context_proxy.planning.focus import Focus, find_focus
from context_proxy.prompt import limits as sizing
from context_proxy.prompt.carry_over import Baseline, find_baseline
from context_proxy.prompt.draft import Pending, Plan, ResolvedTurn
from context_proxy.prompt.fitting import Fitting
from context_proxy.prompt.fold import Fitter, Layout, measured_as_sent
from context_proxy.prompt.limits import Recounter, meter_for
from context_proxy.prompt.media_caps import lighten
from context_proxy.prompt.recall import RenderCache
from context_proxy.prompt.render import binds_thinking, build_body, pending_items
from context_proxy.prompt.thinking import with_stale_thinking
from context_proxy.protocols.chat.reply import asking_for_usage, lacks_usage
from context_proxy.providers.model_profile import ModelProfile
from context_proxy.providers.upstream import Target
from context_proxy.recall_tool.definition import definition_tokens, may_offer, recall_tool
from context_proxy.recall_tool.replay import Exchanges, Replayer, as_it_stands, with_orphans, without_calls
from context_proxy.settings.schema import has_memory
from context_proxy.store.cache import CachedConversation
from context_proxy.summaries.jobs import SummaryScheduler
from context_proxy.summaries.message import MARKER


class _Draft(NamedTuple):
    layout: Layout
    exchanges: Exchanges  # of the earlier look-ups that it replays
    pending: Pending | None  # this turn's own
    media_tokens: int  # of the media that it leaves out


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
        limits = sizing.limits_for(turn, target, profile, fixed_tokens, previous, path)
        if folds_all:
            limits, focus = replace(limits, folds_all=True, compress_to=0), _without_a_summary(focus, turn)
        memory = await self._memory_for(turn, target)
        fitting = Fitting(turn, conversation, target, profile, limits, focus, path, memory=memory)
        baseline = Baseline(previous_request, await measured_as_sent(fitting, previous))
        draft = await self._draft(fitting, baseline.checkpoint, pending, fixed_tokens, wait_seconds)
        return await self._write_out(draft, fitting, baseline, fixed_tokens)

    async def _draft(
        self, fitting: Fitting, previous: Checkpoint, pending: Pending | None, fixed_tokens: int, wait_seconds: float
    ) -> _Draft:
        """Decide what goes into the prompt."""
        turn, route, profile = fitting.turn, fitting.target.route, fitting.profile
        memory, question = fitting.memory.path if fitting.memory else None, fitting.focus.question
        if pending:
            pending = as_it_stands(pending, memory, recall_tool(turn.adapter.name))
        carried = pending.after.checkpoint if pending and pending.after.target.name == fitting.target.name else previous
        start = without_lost_passages(carried, memory, question)
        if question in carried.recalled and question not in start.recalled:
            fitting = replace(fitting, lost_passages=True)
        start, exchanges = await self._replayer.carry_on(turn, fitting.conversation, start, memory)

        layout = await self._fit_with_tool(fitting, start, pending, fixed_tokens, wait_seconds)
        if pending and not layout:
            pending = without_calls(pending)
        try:
            layout = layout or await self._fit(fitting, start, pending, wait_seconds)
        except CannotFitError as error:
            raise sizing.too_large(error, turn, route, profile, fixed_tokens) from None
        checkpoint, media_tokens = layout.checkpoint, 0
        if start.media_left_out or turn.caps(profile) != Caps():
            checkpoint, media_tokens = await lighten(layout.fitting, checkpoint, start, fixed_tokens)
        placement = sizing.placement_for(turn, fitting.target, profile) if checkpoint.has_folded else "system"
        if placement != checkpoint.placement:
            checkpoint = replace(checkpoint, placement=placement)
        checkpoint = await with_orphans(checkpoint, previous, turn)
        return _Draft(layout._replace(checkpoint=checkpoint), exchanges, pending, media_tokens)

    async def _write_out(self, draft: _Draft, fitting: Fitting, baseline: Baseline, fixed_tokens: int) -> Plan:
        """Render the summary and the recalled passages, and build the body."""
        turn, conversation, target, memory = fitting.turn, fitting.conversation, fitting.target, fitting.memory
        checkpoint, pending = draft.layout.checkpoint, draft.pending
        summary = await self._scheduler.message(conversation, fitting.unpruned_path(), checkpoint, turn.reader)
        summary_text = summary.text if summary else None
        if target.binds_thinking:
            checkpoint = with_stale_thinking(checkpoint, baseline, turn, summary_text)
        forwarded_tokens = fixed_tokens + _history_tokens(draft, fitting) + (summary.tokens if summary else 0)
        max_tokens = lowered_max_tokens(
            fitting.profile.window,
            asked=turn.request.max_tokens or target.implied_max_tokens or 0,
            reserved=sizing.reserved_for_reply(turn, target.route, fitting.profile),
            prompt_tokens=forwarded_tokens,
            scale=fitting.profile.scale,
        )
        bare_rounds = _bare_rounds(pending, fitting, checkpoint) if pending else 0
        build = partial(
            build_body,
            turn,
            checkpoint,
            target=target,
            profile=fitting.profile,
            summary=None if fitting.limits.folds_all else summary_text,
            recalled=await self._render_cache.texts(
                conversation, turn.history.unpruned_path, checkpoint, turn.reader, memory.path if memory else None
            ),
            max_tokens=max_tokens,
            exchanges=draft.exchanges,
            ending=pending_items(pending, bare_rounds, turn) if pending else [],
            must_answer=bool(pending and pending.must_answer),
            has_memory=bool(memory),
        )
        restored = max(0, turn.history.restored - checkpoint.cut)
        restored_bytes = turn.restored_bytes(checkpoint)
        await in_flight.hold("text", restored_bytes)
        body = await run_sized(build, messages_walked=restored, json_bytes=turn.asked.body_bytes // 2 + restored_bytes)
        if turn.history.restored:
            body = await conversation.filled(body)
        hides_usage = target.route.stream_usage and turn.adapter.name == "chat" and lacks_usage(body)
        return Plan(
            target=target,
            profile=fitting.profile,
            limits=draft.layout.fitting.limits,
            path=fitting.path,
            focus=fitting.focus,
            previous_request=baseline.request,
            previous=baseline.checkpoint,
            checkpoint=checkpoint,
            body=asking_for_usage(body) if hides_usage else body,
            fixed_tokens=fixed_tokens,
            budget=fitting.limits.tokens + fixed_tokens,
            forwarded_tokens=forwarded_tokens,
            max_tokens=max_tokens or turn.request.max_tokens,
            restored=turn.history.restored - turn.history.superseded,
            waited_seconds=draft.layout.waited_seconds,
            bare_rounds=bare_rounds,
            summary=summary_text,
            memory=memory,
            hides_usage=hides_usage,
        )

    async def _memory_for(self, turn: ResolvedTurn, target: Target) -> Memory | None:
        asked = turn.asked
        if not has_memory(target.route) or asked.compacts or asked.shares or not asked.stores:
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
        limits = sizing.limits_for(turn, fitting.target, fitting.profile, fixed_tokens, start, fitting.path)
        try:
            layout = await self._fit(replace(fitting, limits=limits, offers_tool=True), start, pending, wait_seconds)
        except CannotFitError:
            return None
        # A history that fits whole again lacks nothing.
        return layout if is_needed or layout.checkpoint.can_recall else None

    async def _fit(self, fitting: Fitting, start: Checkpoint, pending: Pending | None, wait_seconds: float) -> Layout:
        """With room for this turn's rounds. Raises CannotFitError."""
        if not pending:
            return await self._fitter.fit(fitting, start, wait_seconds)
        narrowed = replace(fitting, limits=fitting.limits.less(tokens=pending.tokens, messages=pending.messages))
        is_unchanged = pending.after.checkpoint == start and start.offers_tool == fitting.offers_tool
        if is_unchanged and narrowed.planner().fits(start):
            return Layout(fitting, start)  # the next round may use up the room that was set aside for later
        return (await self._fitter.fit(narrowed, start, wait_seconds))._replace(fitting=fitting)


def _without_a_summary(focus: Focus, turn: ResolvedTurn) -> Focus:
    """An earlier compaction's summary looks like the exchange before the task, but has to be folded into the next."""
    if focus.answered is None or not turn.reader.text(turn.path[focus.answered]).startswith(MARKER):
        return focus
    return replace(focus, last_reply=(), answered=None, beside_answered=())


def _history_tokens(draft: _Draft, fitting: Fitting) -> int:
    """Those of the kept messages, and of the recall tool with this turn's rounds."""
    checkpoint, turn = draft.layout.checkpoint, fitting.turn
    tokens = checkpoint.kept_tokens(fitting.path) - draft.media_tokens
    if checkpoint.offers_tool:
        tokens += definition_tokens(turn.adapter.name, turn.reader.count, bool(fitting.memory))
    return tokens + (draft.pending.tokens if draft.pending else 0)


def _bare_rounds(pending: Pending, fitting: Fitting, checkpoint: Checkpoint) -> int:
    """Where thinking is bound to the prompt before it, it holds only while that prompt is unchanged."""
    before = pending.after
    is_same_model = (before.target.name, before.profile.quirks) == (fitting.target.name, fitting.profile.quirks)
    if is_same_model and before.checkpoint == checkpoint:
        return before.bare_rounds
    return len(pending.rounds) if binds_thinking(fitting.target, fitting.profile) else 0
