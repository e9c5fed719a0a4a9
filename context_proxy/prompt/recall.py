"""When a request gets recalled passages, and how the room is shared between its conversation and its user's others."""

import sys
from typing import NamedTuple

from context_proxy.concurrency.tasks import run_sized
from context_proxy.history.message import MessageReader, Path
from context_proxy.immutable import replace
from context_proxy.memory.references import JoinedHistory
from context_proxy.planning.checkpoint import Checkpoint, Recalled
from context_proxy.prompt.fitting import Fitting
from context_proxy.recall.quotes import render_recalled
from context_proxy.recall.search import RecallQuery, Retriever
from context_proxy.store.cache import CachedConversation, PerConversation
from context_proxy.telemetry import tracing

_SMALLEST_RECALL = 48


class Recaller:
    def __init__(self, retriever: Retriever) -> None:
        self._retriever = retriever

    def ask_for_query_words(self, fitting: Fitting, previous: Checkpoint, checkpoint: Checkpoint) -> None:
        """So that a request waits for its words and its summary at once."""
        query = _query(fitting, previous, checkpoint)
        if query:
            self._retriever.start(query)

    async def with_passages(self, fitting: Fitting, previous: Checkpoint, checkpoint: Checkpoint) -> Checkpoint:
        if fitting.turn.asked.compacts:
            return replace(checkpoint, recalled={})
        query = _query(fitting, previous, checkpoint)
        if query is None:
            return checkpoint
        with tracing.span("retrieval history") as span:
            recalled = await self._retriever.recall(query, _room(fitting, checkpoint), fitting.memory)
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


# Keeps the text of recalled passages, which each step of an agent's run would otherwise read and word again.

_PASSAGE_BYTES = 120


class _Key(NamedTuple):
    recalled: Recalled
    last_quoted: bytes  # this ID fixes every message that is quoted, and their calls


class _Latest:
    """Those of a conversation's latest request."""

    def __init__(self) -> None:
        self.texts: dict[_Key, str] = {}

    @property
    def memory_bytes(self) -> int:
        return sum(
            sys.getsizeof(text) + _PASSAGE_BYTES * len(key.recalled.passages) for key, text in self.texts.items()
        )


class RenderCache:
    def __init__(self) -> None:
        self._latest = PerConversation(_Latest)

    async def texts(
        self,
        conversation: CachedConversation,
        path: Path,
        checkpoint: Checkpoint,
        reader: MessageReader,
        memory: JoinedHistory | None,
    ) -> dict[int, str]:
        """The text to put in front of each user message that has any.

        That of other conversations is not kept here, where deleting them would not reach it.
        """
        if not checkpoint.recalled:
            return {}
        latest = self._latest[conversation]
        own = {index: one for index, one in checkpoint.recalled.items() if one.passages}
        keys = {index: _Key(one, path[one.passages[-1].message].id) for index, one in own.items()}
        known = latest.texts
        unread = (passage for key in keys.values() if key not in known for passage in key.recalled.passages)
        latest.texts = await run_sized(
            lambda: {key: known.get(key) or render_recalled(key.recalled, path, reader) for key in keys.values()},
            json_bytes=sum(len(path[passage.message].payload) for passage in unread),
        )
        self._latest.measure(conversation)
        texts = {index: latest.texts[key] for index, key in keys.items()}
        for index, one in checkpoint.recalled.items():
            if one.remembered and memory:
                texts[index] = render_recalled(one.remembered.quoted, memory.messages, memory.reader) + texts.get(
                    index, ""
                )
        return texts
