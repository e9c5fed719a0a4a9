"""Runs the planner for a turn, and fills its layout with summaries and recall."""

import time
from dataclasses import replace
from functools import partial

from context_proxy.concurrency.background import compute
from context_proxy.history.content import MESSAGE_OVERHEAD
from context_proxy.history.messages import Message
from context_proxy.planning import planner
from context_proxy.planning.budget import reply_room
from context_proxy.planning.checkpoint import Checkpoint
from context_proxy.providers.profile import ModelProfile
from context_proxy.providers.upstream import Target
from context_proxy.service import prompting
from context_proxy.service.embedding import Embedder
from context_proxy.service.folding import Fold, Folding, prepared_cuts
from context_proxy.service.means import Means
from context_proxy.service.recalling import Recaller
from context_proxy.service.sizing import Sizing, limits_for, too_large
from context_proxy.service.turn import Plan, Turn
from context_proxy.summaries import rendering as summary_message
from context_proxy.summaries.tree import Cover

_HEALING_SECONDS = 1.0
_MOST_UNMERGED = 10
_SMALLEST_FOLD = 64


class Planning:
    def __init__(self, means: Means, folding: Folding, embedder: Embedder) -> None:
        self._means, self._folding, self._embedder = means, folding, embedder
        self._sizing = Sizing(means.count)
        self._recaller = Recaller(means, embedder)

    async def plan(self, turn: Turn, target: Target, knowledge: ModelProfile) -> Plan:
        """Raises 400 context_length_exceeded, before any summariser call, for a request that cannot fit."""
        path = turn.path
        before = turn.live.conversation.nearest_entry(path, target.name)
        previous = turn.live.checkpoint(before.checkpoint) if before else Checkpoint()
        knowledge = knowledge._replace(scale=knowledge.scale or previous.scale)
        fixed = await self._sizing.fixed(turn)
        limits = limits_for(turn, target, knowledge, fixed)
        layout = planner.hold(path, previous, limits)
        plan = Plan(target, knowledge, limits, before, previous, layout or previous, {}, fixed, 0)
        if layout is None or layout.altered:
            await self._fill(turn, plan, layout is None)
        summary, summary_tokens = self._summary_message(turn, plan.layout)
        plan.forwarded = fixed + summary_tokens + plan.layout.kept_tokens(path)
        asked = turn.request.max_tokens, target.implied_max_tokens
        max_tokens = reply_room(knowledge.window, *asked, plan.forwarded, knowledge.scale)
        plan.max_tokens = max_tokens or turn.request.max_tokens
        heavy = turn.reading.restored > 0 and len(path) - plan.layout.cut > 2000
        plan.body = await compute(
            heavy, lambda: prompting.assemble(turn, target, knowledge, plan.layout, summary, max_tokens)
        )
        return plan

    def prepare(self, turn: Turn, plan: Plan, path: list[Message]) -> None:
        """Start on what the next turns will need. `path` ends with this turn's reply."""
        growth = sum(node.tokens for node in path[plan.before.length if plan.before else -2 :][-64:])
        near = planner.is_near(path, plan.layout, plan.limits, growth)
        if near and not turn.live.jobs and turn.reading.becomes_head and len(path) > 2:
            self._means.background.start(self._fold_ahead(turn, plan, path, growth))
        if (route := plan.target.route.recall.embedding_route) and plan.limits.recall and (near or plan.layout.altered):
            self._embedder.catch_up(turn, route, path)

    async def _fold_ahead(self, turn: Turn, plan: Plan, path: list[Message], growth: int) -> None:
        async with turn.live.planning:
            prepared, measure = prepared_cuts(turn.live, path, plan.layout.cut), self._sizing.measure(turn, path)
            work = partial(planner.foresee, path, plan.layout, plan.limits, measure, prepared, growth)
            ahead = await compute(_is_heavy(path, plan.layout), work)
            fold = self._fold(turn, plan, path, ahead)
            if ahead.cut > plan.layout.cut and not turn.live.deleted and not fold.cover().complete:
                self._folding.start(fold)

    async def _fill(self, turn: Turn, plan: Plan, compress: bool) -> None:
        path, previous, limits = turn.path, plan.previous, plan.limits
        if compress:
            await self._compress(turn, plan)
        else:
            await self._heal(turn, plan)
        layout = plan.layout
        latest = layout.latest_user(path)
        if latest is None or latest in layout.recalled or not layout.altered:
            return
        room = min(limits.recall, limits.tokens - planner.occupied(path, layout))
        if room > 48 and (latest >= previous.length or plan.compression):  # otherwise it is frozen
            plan.layout = await self._recaller.recall(turn, plan.target, layout, latest, room)

    async def _compress(self, turn: Turn, plan: Plan) -> None:
        path, live, wait = turn.path, turn.live, plan.target.route.summary.wait_seconds
        async with live.planning:  # so that turns which arrive together choose the same cut
            prepared, measure = prepared_cuts(live, path, plan.previous.cut), self._sizing.measure(turn, path)
            try:
                work = partial(planner.compress, path, plan.previous, plan.limits, measure, prepared)
                layout = await compute(_is_heavy(path, plan.previous), work)
            except planner.CannotFitError as error:
                turn.call.trace.original = plan.fixed + sum(node.tokens for node in path)
                raise too_large(error, turn, plan.target, plan.knowledge, plan.fixed) from None
            fold = self._fold(turn, plan, path, layout)
            job = None if turn.call.dry or fold.cover().complete else self._folding.start(fold)
        started = time.monotonic()
        await self._folding.wait(fold, job, wait - turn.waited)
        turn.waited += time.monotonic() - started
        plan.layout = _with_cover(layout, fold.cover())

    async def _heal(self, turn: Turn, plan: Plan) -> None:
        """Real summaries replace the extract all at once, so that the prefix changes a single time."""
        tree, layout = turn.live.conversation.summaries, plan.layout
        if not all(tree.get(turn.path, span) for span in layout.spans):  # they were made while the store was down
            layout = plan.layout = replace(layout, spans=tuple(s for s in layout.spans if tree.get(turn.path, s)))
        if not layout.degraded:
            return
        fold = self._fold(turn, plan, turn.path, layout)
        if not fold.cover().complete and not turn.call.dry and not turn.live.jobs:
            wait = min(_HEALING_SECONDS, plan.target.route.summary.wait_seconds)
            await self._folding.wait(fold, self._folding.start(fold), wait)
        cover = fold.cover()
        healed = _with_cover(layout, cover)
        # A span that the summariser will never take must not keep the others out.
        settled = not cover.pairs and not turn.live.jobs and healed.covered > layout.covered
        plan.layout = healed if cover.complete or settled else layout

    def _fold(self, turn: Turn, plan: Plan, path: list[Message], layout: Checkpoint) -> Fold:
        limit = max(plan.limits.summary - summary_message.MARKER_TOKENS, _SMALLEST_FOLD)
        return Fold(turn.live, path, layout, limit, turn.call.adapter, plan.target, plan.knowledge, turn.call.caller)

    def _summary_message(self, turn: Turn, layout: Checkpoint) -> tuple[str | None, int]:
        if not layout.cut or not layout.summary_limit:
            return None, 0
        live, path, count = turn.live, turn.path, self._means.count
        key = path[layout.cut - 1].id, layout.spans, layout.carried, layout.summary_limit
        if live.rendered[0] != key:
            summaries = [summary for span in layout.spans if (summary := live.conversation.summaries.get(path, span))]
            text = summary_message.render(path, layout, summaries, turn.read, count)
            live.rendered = key, text, count(text) + MESSAGE_OVERHEAD
        return live.rendered[1:]


def _is_heavy(path: list[Message], layout: Checkpoint) -> bool:
    """Only a large message may have to be shortened, and so be read and counted again."""
    return len(path) - layout.cut > 400 or any(node.tokens > planner.BULKY_TOKENS for node in path[layout.cut :])


def _with_cover(layout: Checkpoint, cover: Cover) -> Checkpoint:
    """Summaries that are not merged yet would each be cut to a stump, so an extract stands in for the newer ones."""
    summaries = cover.summaries[: max(_MOST_UNMERGED, len(layout.spans))] if cover.pairs else cover.summaries
    if cover.pairs and len(summaries) == len(cover.summaries):
        summaries = summaries[:-1]
    return replace(layout, spans=tuple(summary.span for summary in summaries))
