"""One request's checkpoint, from the one before.

The planner says what to fold, the scheduler supplies the summaries, and recalling.py fills the room that is left with
recalled passages.
"""

import time
from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from context_proxy.history.pruning import placeholders_of
from context_proxy.immutable import replace
from context_proxy.planning.checkpoint import Checkpoint, Reason
from context_proxy.planning.focus import for_compaction
from context_proxy.planning.planner import measured_again, stale_measurements
from context_proxy.prompt import limits as sizing
from context_proxy.prompt.fitting import Fitting, run_planner, to_read
from context_proxy.prompt.recall import Recaller
from context_proxy.providers.upstream import Target
from context_proxy.summaries.jobs import SummaryScheduler
from context_proxy.telemetry.logs import DegradedMode, Observer


class Layout(NamedTuple):
    fitting: Fitting
    checkpoint: Checkpoint
    waited_seconds: float = 0.0


class Fitter:
    def __init__(self, scheduler: SummaryScheduler, recaller: Recaller, observer: Observer) -> None:
        self._scheduler = scheduler
        self._recaller = recaller
        self._observer = observer

    async def fit(self, fitting: Fitting, start: Checkpoint, wait_seconds: float) -> Layout:
        """Raises CannotFitError, before any summariser call."""
        start = await _as_offered(fitting, start)
        started = time.monotonic()
        checkpoint = await self._lay_out(fitting, start, wait_seconds)
        waited_seconds = time.monotonic() - started
        if fitting.limits.passes_wish and not (
            fitting.turn.asked.dry_run or (start.length and checkpoint.folds_as(start))
        ):
            self._report_crowding(fitting)
        checkpoint = await self._recaller.with_passages(fitting, start, _as_requested(checkpoint, fitting))
        return Layout(fitting, checkpoint, waited_seconds)

    async def _lay_out(self, fitting: Fitting, previous: Checkpoint, wait_seconds: float) -> Checkpoint:
        """The checkpoint for this request, with its summaries but not yet its recalled passages."""
        if fitting.limits.folds_all:
            return await self._compress(fitting, previous, wait_seconds)
        held = fitting.planner().hold(previous)
        if held and not held.is_compressed:
            return held
        limits = for_compaction(fitting.limits, fitting.path, fitting.focus, fitting.turn.reader)
        if limits and len(fitting.path) > previous.length:
            orphans = previous.keeping_replays(()).orphans
            fresh = Checkpoint(start=previous.start, cut=previous.start, orphans=orphans, scale=previous.scale)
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
            checkpoint, unpinned = await run_planner(plan, to_read(fitting.path, previous))
            job = fitting.summary_job(checkpoint)
            task = self._scheduler.start(job) if is_real else None
        if unpinned and is_real:
            self._report_unpinned(fitting.target, unpinned)
        if task:
            self._recaller.ask_for_query_words(fitting, previous, checkpoint)
        return await self._scheduler.wait(job, task, wait_seconds)

    def _report_crowding(self, fitting: Fitting) -> None:
        route = fitting.target.route
        problem = f"instructions and tools leave under half of compression.max_tokens: {route.compression.max_tokens}."
        advice = f"The history gets {fitting.limits.tokens} tokens beside them. Raise the limit, or offer fewer tools."
        self._observer.degraded(DegradedMode.CROWDED, route.name, f"{problem} {advice}")

    def _report_unpinned(self, target: Target, unpinned: Mapping[int, Reason]) -> None:
        counts = ", ".join(f"{reason.name.lower()}: {count}" for reason, count in Counter(unpinned.values()).items())
        problem = f"there is no room to keep some messages word for word ({counts})."
        advice = "Raise pin.max_tokens or the route's limits."
        self._observer.degraded(DegradedMode.PIN, target.route.name, f"{problem} {advice}")


def _as_requested(checkpoint: Checkpoint, fitting: Fitting) -> Checkpoint:
    """The checkpoint with what this request has said of itself."""
    turn, offers_tool = fitting.turn, fitting.offers_tool
    kept = [index for index in turn.history.pruned if index >= checkpoint.cut or index in checkpoint.pins]
    pruned = {index: placeholders_of(turn.path[index]) for index in kept}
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


async def measured_as_sent(fitting: Fitting, previous: Checkpoint) -> Checkpoint:
    return await _measured_again(fitting, previous, stale_measurements(fitting.path, previous))


async def _measured_again(fitting: Fitting, checkpoint: Checkpoint, indexes: list[int]) -> Checkpoint:
    if not indexes:
        return checkpoint
    measure = sizing.measure_for(fitting.turn, fitting.target, fitting.path, offers_tool=checkpoint.offers_tool)
    messages = [fitting.path[index] for index in indexes]
    return await run_planner(partial(measured_again, checkpoint, indexes, measure), messages)
