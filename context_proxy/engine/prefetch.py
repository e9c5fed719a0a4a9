"""Work for the next turns, started in the background once this one is stored, so that no client waits for it."""

from copy import copy
from functools import partial

from context_proxy.history.message import Kind, Path, total_tokens
from context_proxy.history.resolve import Case
from context_proxy.immutable import replace
from context_proxy.planning.budget import UNLIMITED
from context_proxy.planning.checkpoint import Checkpoint
from context_proxy.planning.focus import find_focus
from context_proxy.prompt.draft import Draft
from context_proxy.prompt.fold import planner_for, run_planner, summary_job
from context_proxy.store.cache import CachedConversation

_LONGEST_TURN = 64  # messages; what came before them says nothing of how fast the conversation grows


def work_ahead(answered: Draft, conversation: CachedConversation, reply: Path) -> None:
    checkpoint, limits, history = answered.checkpoint, answered.limits, answered.turn.history
    is_whole = not (checkpoint.can_recall or checkpoint.changes_prompt or answered.memory)
    if (
        is_whole
        and limits.messages == UNLIMITED
        and checkpoint.original_tokens + total_tokens(reply) < limits.tokens // 2
    ):
        return  # no turn is expected to add more than a quarter of the room

    draft = copy(answered)
    draft.focus, draft.rounds, draft.path = answered.focus, None, (*answered.path, *reply)
    draft.turn = replace(answered.turn, conversation=conversation)
    growth = _growth_of_last_turn(draft)
    is_near = planner_for(draft).is_near(checkpoint, growth)

    # A client that drops its oldest messages will not send this opening again.
    goes_on = history.becomes_head and history.case is not Case.SHORTENED
    can_fold = goes_on and len(draft.path) - checkpoint.start > 2
    if is_near and can_fold and not draft.services.summaries.is_busy(conversation):
        draft.services.background.start(_summarise_ahead(draft, growth))
    contents = map(draft.turn.reader.content, reply)
    if draft.memory and history.becomes_head and not any(content.ids(Kind.CALL) for content in contents):
        # It may be this user's last turn here, and another conversation will search all of it.
        _index_ahead(draft, replace(checkpoint, cut=len(draft.path)))
    elif is_near or checkpoint.can_recall:
        _index_ahead(draft, checkpoint)


def _index_ahead(draft: Draft, checkpoint: Checkpoint) -> None:
    if draft.limits.recall_tokens or draft.checkpoint.offers_tool:
        draft.services.recall.retriever.index_ahead(draft.recall_query(checkpoint))


async def _summarise_ahead(draft: Draft, growth: int) -> None:
    current, scheduler, conversation = draft.checkpoint, draft.services.summaries, draft.turn.conversation
    draft.focus = find_focus(draft.path, draft.turn.reader, current.start)
    async with scheduler.choosing_cut(conversation):
        prepared_cuts = scheduler.prepared_cuts(conversation, draft.unpruned_path(), current.cut)
        foresee = partial(planner_for(draft).foresee, current, prepared_cuts, growth)
        foreseen = await run_planner(foresee, draft.path, current)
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
