"""The steps that bring a history within its limits: go on from the previous request, fold, and summarise.

The planner says what to fold, and the scheduler supplies the summaries. Most requests fold nothing new, and forward the
previous prompt with their own messages after it. Once a turn is stored, `work_ahead` starts on what the next fold will
need, so that no client waits for it.
"""

import dataclasses
import time
from collections import Counter
from collections.abc import Callable, Mapping
from copy import copy
from functools import lru_cache, partial
from typing import TypeVar

from context_proxy.concurrency.tasks import run_sized
from context_proxy.history import client_wordings
from context_proxy.history.appends_and_edits import Case
from context_proxy.history.conversation import RequestRecord
from context_proxy.history.incoming import placeholders_of
from context_proxy.history.message import Kind, Path, total_tokens
from context_proxy.history.tree import UNDECODABLE
from context_proxy.immutable import replace
from context_proxy.planning.budget import LEFT_ALONE, UNLIMITED, Limits
from context_proxy.planning.checkpoint import LAYOUT_VERSION, Cause, Checkpoint, Reason, RecallTool, decode_checkpoint
from context_proxy.planning.compression import BULKY_TOKENS, CannotFitError
from context_proxy.planning.focus import find_focus, for_compaction
from context_proxy.planning.pins import PinSettings
from context_proxy.planning.planner import Planner, measured_again, rewind, stale_measurements
from context_proxy.prompt import auto
from context_proxy.prompt.draft import Draft
from context_proxy.prompt.recall import ask_for_query_words
from context_proxy.prompt.render import ItemMeasure
from context_proxy.prompt.statements import Statements, with_room_for_statements
from context_proxy.prompt.window import limits_for, placement_for, too_large, wish_of
from context_proxy.settings.schema import searcher
from context_proxy.store.cache import CachedConversation
from context_proxy.summaries.jobs import SummaryJob
from context_proxy.summaries.message import MARKER, MARKER_TOKENS
from context_proxy.telemetry.logs import DegradedMode
from context_proxy.text.jsonio import Object

T = TypeVar("T")
_SMALLEST_JOB_LIMIT = 64  # tokens; summaries are stored, so they are worth writing even where there is no room for them

_LONGEST_TURN = 64  # messages; what came before them says nothing of how fast the conversation grows


def follow_previous(draft: Draft) -> None:
    draft.previous_request, draft.previous = _find_previous(draft)
    if draft.previous.scale and not draft.profile.scale:
        draft.profile = replace(draft.profile, scale=draft.previous.scale)


def _find_previous(draft: Draft) -> tuple[RequestRecord | None, Checkpoint]:
    turn, route, start = draft.turn, draft.target.name, draft.turn.history.superseded
    ancestor = turn.snapshot.previous_request(turn.path, route)
    checkpoint = _checkpoint_of(ancestor, draft) if ancestor else None
    if checkpoint is None:
        ancestor, checkpoint = None, Checkpoint()
    wants_tool = checkpoint.has_hidden_tools and bool(turn.request.tools)
    beyond = ancestor.length if ancestor else 0
    for request, shared in turn.snapshot.diverging_requests(turn.path, route, beyond=beyond):
        diverging = _checkpoint_of(request, draft)
        rewound = rewind(turn.path, diverging, shared, draft.focus) if diverging else None
        # A side request without tools has ended the replays, which this request's own line still has.
        if rewound and rewound.start == start and (rewound.has_hidden_tools or not wants_tool):
            return request, rewound

    if checkpoint.start != start:
        # The client has compacted its history, so nothing of the last prompt is sent again. Only its scale holds.
        return None, Checkpoint(length=start, start=start, cut=start, scale=checkpoint.scale)
    return ancestor, checkpoint


def _checkpoint_of(request: RequestRecord, draft: Draft) -> Checkpoint | None:
    try:
        return decode_checkpoint(request.checkpoint)
    except UNDECODABLE:
        problem = f"The checkpoint of request {request.id} cannot be read, so it is laid out afresh."
        draft.turn.conversation.report_damage(problem)
        return None


async def carry_over(draft: Draft) -> None:
    """A later round goes on from the round before, unless that went to another model."""
    start = draft.previous
    if start.shortened:
        start = draft.previous = await _measured_again(draft, start, stale_measurements(draft.path, start))
    if draft.rounds and draft.rounds.after.target.name == draft.target.name:
        start = draft.rounds.after.checkpoint
    draft.before_fold = start
    draft.checkpoint = start.keeping(lambda _, record: record.lasts) if start.records else start


async def fold(draft: Draft) -> None:
    """The recall tool is withdrawn if there is no room for it, or if the history fits whole again and lacks nothing."""
    start, had_tool = draft.checkpoint, draft.before_fold.offers_tool
    if start.offers_tool:
        try:
            await _fit(draft, had_tool)
            if draft.rounds or draft.memory or draft.checkpoint.can_recall:
                return
        except CannotFitError:
            draft.causes += (Cause.TOOL_HAS_NO_ROOM,)
        start = draft.checkpoint = start.with_records(RecallTool, {})
        draft.limits = limits_for(draft, start)
    if not start.has_hidden_tools:
        draft.checkpoint = start.keeping_replays(()) if start.replays else start
        draft.rounds = draft.rounds and draft.rounds.without_calls()
    try:
        await _fit(draft, had_tool)
    except CannotFitError as error:
        raise too_large(error, draft) from None


async def _fit(draft: Draft, had_tool: bool) -> None:
    start = draft.checkpoint
    if start.tokens_set_aside():
        draft.limits = limits_for(draft, start)  # the shares are those of the room that is left
    if start.offers_tool != had_tool:  # stubs name the tool only while it is offered
        start = await _measured_again(draft, start, [*start.shortened, *start.pins])
    draft.before_fold, draft.is_replanned = start, False
    if draft.is_as_last_round and _planner_for(draft).fits(start):
        return  # the next round may use up the room that was set aside for later

    checkpoint = await _plan(draft, start)
    if draft.limits.passes_wish and not (draft.turn.asked.dry_run or (start.length and checkpoint.folds_as(start))):
        _report_crowding(draft)
    draft.checkpoint = as_requested(checkpoint, draft)


async def _plan(draft: Draft, start: Checkpoint) -> Checkpoint:
    if draft.folds_all:
        _fold_an_earlier_summary(draft)
        return await _compress(draft, _planner_for(draft), start)
    held = hold(draft, start)
    if held and not (held.is_compressed or draft.saves_by_folding):
        return held
    limits = for_compaction(draft.limits, draft.path, draft.focus, draft.turn.reader)
    if limits and held and not held.is_compressed:
        return held
    if limits and len(draft.path) > start.length:
        return await _compress(draft, _planner_for(draft, limits), start.unfolded())
    if held and draft.saves_by_folding:
        return await _compress(draft, _planner_for(draft), start, otherwise=held)
    return held or await _compress(draft, _planner_for(draft), start)


def hold(draft: Draft, start: Checkpoint) -> Checkpoint | None:
    """The checkpoint carried on, or None if it is time to compress. A whole history that fits needs no planner."""
    path, limits = draft.path, draft.limits
    if not (start.can_recall or start.replays or draft.rounds or any(kind.lasts for kind in start.records)):
        tokens = draft.turn.history.totals.tokens_in(path, 0)
        if tokens <= limits.tokens and limits.message_count(len(path), folds=False) <= limits.messages:
            return replace(start, length=len(path), original_tokens=tokens, version=LAYOUT_VERSION)
    return _planner_for(draft).hold(start)


async def _compress(
    draft: Draft, planner: Planner, start: Checkpoint, otherwise: Checkpoint | None = None
) -> Checkpoint:
    """With `otherwise`, the plan is taken only if it pays."""
    scheduler, conversation, is_real = draft.services.summaries, draft.turn.conversation, not draft.turn.asked.dry_run
    async with scheduler.choosing_cut(conversation):
        path = draft.unpruned_path()
        planner, start = await _beside_statements(draft, planner, start)
        await scheduler.read_ahead(conversation, path)
        prepared_cuts: set[int] = set()
        if planner.limits.stubs_results:  # otherwise the most text matters more than a ready summary
            prepared_cuts = scheduler.prepared_cuts(conversation, path, start.cut) | draft.assumed_cuts
        checkpoint, unpinned = await _run_planner(partial(planner.compress, start, prepared_cuts), draft.path, start)
        if otherwise:
            checkpoint = auto.cheaper_of(draft, held=otherwise, plan=checkpoint)
            if checkpoint.folds_as(otherwise):
                return checkpoint
        draft.is_replanned = True
        draft.summary_task = scheduler.start(summary_job(draft, checkpoint)) if is_real else None
    if unpinned and is_real:
        _report_unpinned(draft, unpinned)
    return checkpoint


async def _beside_statements(draft: Draft, planner: Planner, start: Checkpoint) -> tuple[Planner, Checkpoint]:
    """They are chosen again once the cut is known."""
    limits = await with_room_for_statements(draft, planner.limits)
    return replace(planner, limits=limits), start.with_records(Statements, {})


def _fold_an_earlier_summary(draft: Draft) -> None:
    """An earlier compaction's summary looks like the exchange before the task, but has to be folded into the next."""
    answered = draft.focus.answered
    if answered is not None and draft.turn.reader.text(draft.path[answered]).startswith(MARKER):
        draft.focus = replace(draft.focus, last_reply=(), answered=None, beside_answered=())


def as_requested(checkpoint: Checkpoint, draft: Draft) -> Checkpoint:
    """The checkpoint with what this request has said of itself."""
    turn = draft.turn
    if turn.history.pruned or checkpoint.pruned:
        kept = [index for index in turn.history.pruned if index >= checkpoint.cut or index in checkpoint.pins]
        checkpoint = replace(checkpoint, pruned={index: placeholders_of(turn.path[index]) for index in kept})
    # The word may have stood only in a message that is now folded or shortened.
    asks_for_json = turn.request.json_mode and checkpoint.is_compressed
    if asks_for_json != checkpoint.summary.asks_for_json:
        checkpoint = replace(checkpoint, summary=replace(checkpoint.summary, asks_for_json=asks_for_json))
    return checkpoint


async def summarise(draft: Draft) -> None:
    """Wait for a new fold's summaries, or else see whether those that were missing have come."""
    checkpoint, scheduler, turn = draft.checkpoint, draft.services.summaries, draft.turn
    if not checkpoint.has_folded:
        return
    started, layout = time.monotonic(), checkpoint.summary
    if draft.is_replanned:
        if draft.summary_task:
            ask_for_query_words(draft)
        layout = await scheduler.wait(summary_job(draft, checkpoint), draft.summary_task, draft.wait_seconds)
    elif not draft.is_as_last_round:
        layout = await scheduler.heal(summary_job(draft, checkpoint), may_start=not turn.asked.dry_run)
    draft.wait_seconds -= time.monotonic() - started
    draft.checkpoint = replace(checkpoint, summary=replace(layout, placement=placement_for(draft)))
    draft.summary = await scheduler.message(turn.conversation, draft.unpruned_path(), draft.checkpoint, turn.reader)


def _planner_for(draft: Draft, limits: Limits | None = None) -> Planner:
    """With room set aside for this turn's rounds."""
    limits, pin = limits or draft.limits, draft.target.route.pin
    if draft.rounds:
        limits = limits.less(tokens=draft.rounds.tokens, messages=draft.rounds.messages)
    pin_settings = _pin_settings(pin.tools, pin.patterns, pin.max_tokens != 0)
    measure = _measure(draft, draft.checkpoint)
    return Planner(draft.path, draft.focus, limits, pin_settings, draft.turn.reader, measure, draft.turn.history.totals)


@lru_cache(maxsize=64)
def _pin_settings(tools: tuple[str, ...] | None, patterns: tuple[str, ...] | None, enabled: bool) -> PinSettings:
    return PinSettings(
        tools=client_wordings.STATE_TOOLS if tools is None else tools,
        patterns=tuple(map(searcher, client_wordings.RULES if patterns is None else patterns)),
        enabled=enabled,
    )


def summary_job(draft: Draft, checkpoint: Checkpoint) -> SummaryJob:
    limits = draft.limits
    limit = limits.summary_tokens + limits.extra_summary_tokens - limits.trail_tokens - MARKER_TOKENS
    path = draft.unpruned_path()
    return SummaryJob(
        conversation=draft.turn.conversation,
        path=path,
        reader=draft.turn.reader,
        checkpoint=checkpoint,
        limit=max(limit, _SMALLEST_JOB_LIMIT),
        least_room=limits.summary_tokens,
        target=draft.target,
        profile=draft.profile,
        caller=draft.turn.asked.caller,
        dating=partial(draft.services.recall.retriever.arrivals.dating_of, draft.turn.conversation, path),
    )


async def _run_planner(compress: Callable[[], T], path: Path, start: Checkpoint) -> T:
    """A compression reads the pins and what is not folded yet."""
    first = start.cut if start.knows_standing else start.start
    return await _reading(compress, [*(path[index] for index in {*start.standing, *start.pins}), *path[first:]])


async def _reading(work: Callable[[], T], messages: Path) -> T:
    """The planner may parse any of these messages, and shorten and count the bulky ones."""
    bulky = [message for message in messages if message.tokens > BULKY_TOKENS]
    return await run_sized(work, parses=messages, analyses=bulky)


def _measure(draft: Draft, checkpoint: Checkpoint) -> ItemMeasure:
    turn, path = draft.turn, draft.path

    def item_at(index: int) -> Object:  # when the next turn is foreseen, the path ends with this one's reply
        return turn.item(index) if index < len(turn.path) else path[index].item()

    return ItemMeasure(path, item_at, turn.adapter, draft.meter, offers_tool=checkpoint.offers_tool)


async def _measured_again(draft: Draft, checkpoint: Checkpoint, indexes: list[int]) -> Checkpoint:
    if not indexes:
        return checkpoint
    work = partial(measured_again, checkpoint, indexes, _measure(draft, checkpoint))
    return await _reading(work, [draft.path[index] for index in indexes])


def _report_crowding(draft: Draft) -> None:
    route = draft.target.route
    problem = f"instructions and tools leave under half of compression.max_tokens: {wish_of(route, draft.profile)}."
    advice = f"The history gets {draft.limits.tokens} tokens beside them. Raise the limit, or offer fewer tools."
    draft.services.observer.degraded(DegradedMode.CROWDED, route.name, f"{problem} {advice}")


def _report_unpinned(draft: Draft, unpinned: Mapping[int, Reason]) -> None:
    counts = ", ".join(f"{reason.name.lower()}: {count}" for reason, count in Counter(unpinned.values()).items())
    problem = f"there is no room to keep some messages word for word ({counts})."
    advice = "Raise pin.max_tokens or the route's limits."
    draft.services.observer.degraded(DegradedMode.PIN, draft.target.route.name, f"{problem} {advice}")


def work_ahead(answered: Draft, conversation: CachedConversation, reply: Path) -> None:
    """Start the next fold's summaries if it is near, and the indexes that recall will search."""
    checkpoint, limits, history = answered.checkpoint, answered.limits, answered.turn.history
    is_whole = answered.action == "none" and not (checkpoint.can_recall or answered.memory)
    far_off = min(limits.tokens // 2, LEFT_ALONE if limits.keeps else UNLIMITED)
    if is_whole and limits.messages == UNLIMITED and checkpoint.original_tokens + total_tokens(reply) < far_off:
        return  # no turn is expected to add more than a quarter of the room

    draft = _with_reply(answered, reply)
    if conversation is not draft.turn.conversation:
        draft.turn = dataclasses.replace(draft.turn, conversation=conversation)
    growth = _growth_of_last_turn(draft)
    is_near = _is_near(draft, growth)

    if is_near and _may_fold_later(draft) and not draft.services.summaries.is_busy(conversation):
        draft.services.background.start(_summarise_ahead(draft, growth))
    contents = map(draft.turn.reader.content, reply)
    if draft.memory and history.becomes_head and not any(content.ids(Kind.CALL) for content in contents):
        # It may be this user's last turn here, and another conversation will search all of it.
        _index_ahead(draft, replace(checkpoint, cut=len(draft.path)))
    elif is_near or checkpoint.can_recall:
        _index_ahead(draft, checkpoint)


async def foreseen_cut(shadow: Draft, reply: Path) -> int:
    """Up to where `work_ahead` would have summaries written."""
    draft = _with_reply(shadow, reply)
    growth = _growth_of_last_turn(draft)
    if _is_near(draft, growth) and _may_fold_later(draft):
        return (await _foresee(draft, draft.assumed_cuts, growth)).cut
    return draft.checkpoint.cut


def _may_fold_later(draft: Draft) -> bool:
    """A client that drops its oldest messages will not send this opening again."""
    history = draft.turn.history
    return history.becomes_head and history.case is not Case.SHORTENED and len(draft.path) - draft.checkpoint.start > 2


def _with_reply(answered: Draft, reply: Path) -> Draft:
    draft = copy(answered)
    draft.focus, draft.rounds, draft.path = answered.focus, None, (*answered.path, *reply)
    return draft


def _is_near(draft: Draft, growth: int) -> bool:
    return _planner_for(draft).is_near(draft.checkpoint, growth) or auto.is_due(draft.checkpoint)


async def _foresee(draft: Draft, prepared_cuts: set[int], growth: int) -> Checkpoint:
    current = draft.checkpoint
    draft.focus = find_focus(draft.path, draft.turn.reader, current.start)
    planner, start = await _beside_statements(draft, _planner_for(draft), current)
    return await _run_planner(partial(planner.foresee, start, prepared_cuts, growth), draft.path, current)


def _index_ahead(draft: Draft, checkpoint: Checkpoint) -> None:
    if draft.limits.recall_tokens or draft.checkpoint.offers_tool:
        draft.services.recall.retriever.index_ahead(draft.recall_query(checkpoint))


async def _summarise_ahead(draft: Draft, growth: int) -> None:
    current, scheduler, conversation = draft.checkpoint, draft.services.summaries, draft.turn.conversation
    async with scheduler.choosing_cut(conversation):
        prepared_cuts = scheduler.prepared_cuts(conversation, draft.unpruned_path(), current.cut)
        foreseen = await _foresee(draft, prepared_cuts, growth)
        # Such a client stays near the limit for many turns. A summary of each would cost more than it condenses.
        can_wait = _drops_its_ending(draft) and _adds_little(draft, prepared_cuts, foreseen.cut)
        if foreseen.cut > current.cut and not can_wait:
            scheduler.start(summary_job(draft, foreseen))
            _index_ahead(draft, foreseen)


def _drops_its_ending(draft: Draft) -> bool:
    """Whether the client did not resend the end of its last request, such as retrieved documents."""
    return draft.previous_request is not None and draft.previous_request.length > draft.previous.length


def _adds_little(draft: Draft, prepared_cuts: set[int], cut: int) -> bool:
    prepared = max((other for other in prepared_cuts if other < cut), default=None)
    if prepared is None or cut in prepared_cuts or draft.limits.compress_to >= 1:
        return False
    return total_tokens(draft.path[prepared:cut]) < draft.limits.tokens // 8


def _growth_of_last_turn(draft: Draft) -> int:
    before, path = draft.previous_request, draft.path
    turn_start = draft.previous.length if before else len(path) - 2
    tokens = total_tokens(path[max(turn_start, len(path) - _LONGEST_TURN, 0) :])
    if before and _drops_its_ending(draft):
        return max(0, min(tokens, draft.original_tokens - before.counted_original))
    return tokens
