"""Work for the next turns, started in the background once this one is stored, so that no client waits for it."""

from functools import partial

from context_proxy.concurrency.tasks import Background
from context_proxy.history.message import Kind, Path, total_tokens
from context_proxy.history.resolve import Case
from context_proxy.immutable import replace
from context_proxy.planning.budget import UNLIMITED
from context_proxy.planning.checkpoint import Checkpoint
from context_proxy.planning.focus import find_focus
from context_proxy.prompt.draft import Plan, ResolvedTurn
from context_proxy.prompt.fitting import Fitting, run_planner, to_read
from context_proxy.recall.search import RecallQuery, Retriever
from context_proxy.store.cache import CachedConversation
from context_proxy.summaries.jobs import SummaryScheduler

_LONGEST_TURN = 64  # messages; what came before them says nothing of how fast the conversation grows


class Foresight:
    def __init__(self, scheduler: SummaryScheduler, retriever: Retriever, background: Background) -> None:
        self._scheduler = scheduler
        self._retriever = retriever
        self._background = background

    def work_ahead(self, turn: ResolvedTurn, conversation: CachedConversation, plan: Plan, path: Path) -> None:
        """`path` ends with this turn's reply."""
        if plan.path is not turn.path:
            path = (*plan.path, *path[len(plan.path) :])
        if _is_far_from_its_limits(plan, path):
            return
        fitting = Fitting(
            turn, conversation, plan.target, plan.profile, plan.limits, plan.focus, path, plan.checkpoint.offers_tool
        )
        last_turn_tokens = _growth_of_last_turn(plan, path)
        is_near = fitting.planner().is_near(plan.checkpoint, last_turn_tokens)

        # A client that drops its oldest messages will not send this opening again.
        goes_on = turn.history.becomes_head and turn.history.case is not Case.SHORTENED
        can_fold = goes_on and len(path) - plan.checkpoint.start > 2
        if is_near and can_fold and not self._scheduler.is_busy(conversation):
            self._background.start(self._summarise_ahead(fitting, plan, last_turn_tokens))
        if plan.memory and turn.history.becomes_head and _ends_in_an_answer(fitting):
            # It may be this user's last turn here, and another conversation will search all of it.
            self._index_ahead(fitting, replace(plan.checkpoint, cut=len(path)))
        elif is_near or plan.checkpoint.can_recall:
            self._index_ahead(fitting, plan.checkpoint)

    def _index_ahead(self, fitting: Fitting, checkpoint: Checkpoint) -> None:
        if fitting.limits.recall_tokens or fitting.offers_tool:
            query = RecallQuery(
                conversation=fitting.conversation,
                path=fitting.unpruned_path(),
                reader=fitting.turn.reader,
                checkpoint=checkpoint,
                settings=fitting.target.route.recall,
                caller=fitting.turn.asked.caller,
                route=fitting.target.name,
            )
            self._retriever.index_ahead(query)

    async def _summarise_ahead(self, fitting: Fitting, plan: Plan, last_turn_tokens: int) -> None:
        current = plan.checkpoint
        fitting = replace(fitting, focus=find_focus(fitting.path, fitting.turn.reader, current.start))
        async with self._scheduler.choosing_cut(fitting.conversation):
            prepared_cuts = self._scheduler.prepared_cuts(fitting.conversation, fitting.unpruned_path(), current.cut)
            foresee = partial(fitting.planner().foresee, current, prepared_cuts, last_turn_tokens)
            foreseen = await run_planner(foresee, to_read(fitting.path, current))
            # Such a client stays near the limit for many turns. A summary of each would cost more than it condenses.
            can_wait = _drops_its_ending(plan) and _adds_little(fitting, prepared_cuts, foreseen.cut)
            if foreseen.cut > current.cut and not can_wait:
                self._scheduler.start(fitting.summary_job(foreseen))
                self._index_ahead(fitting, foreseen)


def _is_far_from_its_limits(plan: Plan, path: Path) -> bool:
    """Most turns are, and this spares them a planner."""
    is_whole = not (plan.checkpoint.can_recall or plan.checkpoint.changes_prompt or plan.memory)
    return is_whole and plan.limits.messages == UNLIMITED and total_tokens(path) < plan.limits.tokens // 2


def _ends_in_an_answer(fitting: Fitting) -> bool:
    reply = fitting.path[len(fitting.turn.path) :]
    return not any(fitting.turn.reader.content(message).ids(Kind.CALL) for message in reply)


def _drops_its_ending(plan: Plan) -> bool:
    """Whether the client did not resend the end of its last request, such as retrieved documents."""
    return plan.previous_request is not None and plan.previous_request.length > plan.previous.length


def _adds_little(fitting: Fitting, prepared_cuts: set[int], cut: int) -> bool:
    prepared = max((other for other in prepared_cuts if other < cut), default=None)
    if prepared is None or cut in prepared_cuts or fitting.limits.compress_to >= 1:
        return False
    return total_tokens(fitting.path[prepared:cut]) < fitting.limits.tokens // 8


def _growth_of_last_turn(plan: Plan, path: Path) -> int:
    before = plan.previous_request
    turn_start = plan.previous.length if before else len(path) - 2
    tokens = total_tokens(path[max(turn_start, len(path) - _LONGEST_TURN, 0) :])
    if before and _drops_its_ending(plan):
        return max(0, min(tokens, plan.original_tokens - before.counted_original))
    return tokens
