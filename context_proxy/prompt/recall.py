"""When a request gets recalled passages, and how the room is shared between its conversation and its user's others."""

from context_proxy.immutable import replace
from context_proxy.planning.checkpoint import Checkpoint, Recalled
from context_proxy.prompt.fitting import Fitting
from context_proxy.recall.arrivals import Arrivals
from context_proxy.recall.keys.query_writer import QueryWriter
from context_proxy.recall.memory.relevance import best_match
from context_proxy.recall.query import RecallQuery
from context_proxy.recall.rank import Ranking
from context_proxy.recall.search import Retriever
from context_proxy.recall.selection import select
from context_proxy.telemetry import tracing

_SMALLEST_RECALL = 48


class Recaller:
    def __init__(self, retriever: Retriever, arrivals: Arrivals, query_writer: QueryWriter) -> None:
        self._retriever = retriever
        self._arrivals = arrivals
        self._query_writer = query_writer

    def ask_for_query_words(self, fitting: Fitting, previous: Checkpoint, checkpoint: Checkpoint) -> None:
        """So that a request waits for its words and its summary at once."""
        query = _query(fitting, previous, checkpoint)
        if query:
            self._query_writer.start(query)

    async def with_passages(self, fitting: Fitting, previous: Checkpoint, checkpoint: Checkpoint) -> Checkpoint:
        if fitting.turn.asked.compacts:
            return replace(checkpoint, recalled={})
        query = _query(fitting, previous, checkpoint)
        if query is None:
            return checkpoint
        with tracing.span("retrieval history") as span:
            recalled = await self._recall(fitting, query, _room(fitting, checkpoint))
            span.set(
                {
                    "gen_ai.operation.name": "retrieval",
                    "gen_ai.data_source.id": "history",
                    "context_proxy.recalled_tokens": recalled.tokens if recalled else 0,
                }
            )
        if recalled is None:
            return checkpoint
        return replace(checkpoint, recalled={**checkpoint.recalled, query.question_index: recalled})

    async def _recall(self, fitting: Fitting, query: RecallQuery, tokens: int) -> Recalled | None:
        memory = fitting.memory
        own = await self._retriever.search(query) if query.checkpoint.can_recall else []
        elsewhere = await memory.search(query) if memory else []
        remembered = memory.select(elsewhere, int(tokens * _share(elsewhere, own))) if memory and elsewhere else None
        taken = remembered.quoted.tokens if remembered else 0

        recalled = None
        if own:
            dating = await self._arrivals.dating(query)
            recalled = select(own, query.path, query.checkpoint, query.reader, tokens - taken, dating)
        if remembered is None:
            return recalled
        recalled = recalled or Recalled(passages=(), tokens=0)
        return recalled._replace(tokens=recalled.tokens + taken, remembered=remembered)


def _share(elsewhere: list[Ranking], own: list[Ranking]) -> float:
    """Of the room, for other conversations. The side with the better match gets most of it."""
    return best_match(elsewhere) ** 2 / (best_match(elsewhere) ** 2 + best_match(own) ** 2)


def _query(fitting: Fitting, previous: Checkpoint, checkpoint: Checkpoint) -> RecallQuery | None:
    """None if nothing is to be recalled for this request."""
    turn, question = fitting.turn, fitting.focus.question
    can_recall = checkpoint.can_recall or fitting.memory
    if turn.asked.compacts or question is None or not can_recall or question in checkpoint.recalled:
        return None
    if question < checkpoint.cut and question not in checkpoint.pins:
        return None
    # The model has seen an old question already. Adding passages to it would change the cached prefix for nothing.
    is_old_question = question < previous.length and previous.version == checkpoint.version
    if is_old_question and checkpoint.folds_as(previous) and not fitting.lost_passages:
        return None
    if _room(fitting, checkpoint) <= _SMALLEST_RECALL:
        return None
    return RecallQuery(
        conversation=fitting.conversation,
        path=fitting.unpruned_path(),
        reader=turn.reader,
        checkpoint=checkpoint,
        settings=fitting.target.route.recall,
        caller=turn.asked.caller,
        route=fitting.target.name,
        question_index=question,
        task_index=fitting.focus.task,
        may_call_models=not turn.asked.dry_run,
    )


def _room(fitting: Fitting, checkpoint: Checkpoint) -> int:
    limits = fitting.limits
    return min(limits.recall_tokens, limits.tokens - checkpoint.occupied_tokens(fitting.path))
