"""The steps that put folded passages, and those of the user's other conversations, in front of the question."""

import sys
from heapq import nlargest

from context_proxy.concurrency.tasks import run_sized
from context_proxy.history.conversation import conversation_of
from context_proxy.immutable import replace
from context_proxy.memory.references import JoinedHistory, without_lost_passages
from context_proxy.planning.checkpoint import Checkpoint, Recalled
from context_proxy.prompt.draft import Draft
from context_proxy.prompt.render import Sources, words_of
from context_proxy.recall.quotes import render_recalled
from context_proxy.recall.search import RecallQuery
from context_proxy.settings.schema import has_memory
from context_proxy.store.cache import PerConversation
from context_proxy.telemetry import tracing

_SMALLEST_RECALL = 48  # tokens
_LONGEST_WRAPPED = 2000  # tokens of a message that is read for its wrapping
_COMPARED_CONVERSATIONS = 3
_PASSAGE_BYTES = 120  # of memory


async def open_memory(draft: Draft) -> None:
    turn, asked = draft.turn, draft.turn.asked
    if has_memory(draft.target.route) and asked.stores and not (asked.compacts or asked.shares):
        draft.memory = await draft.services.recall.open_memory(
            asked.caller,
            turn.snapshot.state,
            turn.history.unpruned_path,
            turn.reader,
            space=asked.space,
            system=turn.system_prompt,
        )


async def check_passages(draft: Draft) -> None:
    """Those whose source has been deleted, edited or withdrawn since are taken out, as if memory is off now."""
    carried = draft.checkpoint
    if any(recalled.remembered for recalled in carried.recalled.values()):
        question = draft.focus.question
        draft.checkpoint = without_lost_passages(carried, draft.memory, question)
        draft.lost_passages = question in carried.recalled and question not in draft.checkpoint.recalled


async def recall(draft: Draft) -> None:
    if draft.turn.asked.compacts:
        draft.checkpoint = draft.checkpoint.with_records(Recalled, {})
    elif (query := _query(draft)) and (room := _room(draft)):
        with tracing.span("retrieval history") as span:
            recalled = await draft.services.recall.retriever.recall(query, room, draft.memory)
            span.set(
                {
                    "gen_ai.operation.name": "retrieval",
                    "gen_ai.data_source.id": "history",
                    "context_proxy.recalled_tokens": recalled.tokens if recalled else 0,
                }
            )
        if recalled:
            draft.insert(recalled, query.question_index)
    if draft.checkpoint.recalled:
        await _word_passages(draft)


def ask_for_query_words(draft: Draft) -> None:
    """So that a request waits for its words and its summary at once."""
    if not draft.turn.asked.compacts and (query := _query(draft)) and _room(draft):
        draft.services.recall.retriever.start(query)


def _query(draft: Draft) -> RecallQuery | None:
    """None if nothing is to be recalled for this request."""
    turn, checkpoint, before = draft.turn, draft.checkpoint, draft.before_fold
    if not checkpoint.can_recall and not draft.memory:
        return None
    question = draft.focus.question
    if question is None or question in checkpoint.recalled:
        return None
    if question < checkpoint.cut and question not in checkpoint.pins:
        return None
    # The model has seen an old question already. Adding passages to it would change the cached prefix for nothing.
    is_old_question = question < before.length and before.version == checkpoint.version
    if is_old_question and checkpoint.folds_as(before) and not draft.lost_passages:
        return None
    return replace(
        draft.recall_query(checkpoint),
        question_index=question,
        task_index=draft.focus.task,
        others=_sent_elsewhere(draft, question),
        may_call_models=not turn.asked.dry_run,
    )


def _sent_elsewhere(draft: Draft, question: int) -> list[str]:
    """The end of the last request, if it was not resent; and for a first message, the user's latest ones."""
    before, reader, texts = draft.previous_request, draft.turn.reader, []
    if before and before.length > draft.previous.length:
        texts += [
            reader.text(one)
            for one in draft.turn.snapshot.path_to(before.last_message)[-1:]
            if one.tokens < _LONGEST_WRAPPED
        ]
    if draft.memory and question < 2 and b"\\n" in draft.path[question].payload:
        pasts = nlargest(_COMPARED_CONVERSATIONS, draft.memory.pasts.values(), key=lambda past: past.times[-1])
        firsts = (one for past in pasts for one in past.messages[:1] if one.tokens < _LONGEST_WRAPPED)
        texts += map(draft.memory.reader.text, firsts)
    return texts


def _room(draft: Draft) -> int:
    """None of it, if it is too little to be worth a search."""
    tokens = min(draft.limits.recall_tokens, draft.room)
    return tokens if tokens > _SMALLEST_RECALL else 0


@words_of.register
def _quotes(recalled: Recalled, checkpoint: Checkpoint, sources: Sources) -> str:
    own = render_recalled(recalled, sources.path, sources.reader, checkpoint.version) if recalled.passages else ""
    return _from_elsewhere(recalled, sources.memory) + own


def _from_elsewhere(recalled: Recalled, memory: JoinedHistory | None) -> str:
    """Without the passages of conversations that are gone."""
    if not recalled.remembered or not memory:
        return ""
    quoted = recalled.remembered.quoted
    passages = tuple(one for one in quoted.passages if conversation_of(one.message) in memory.pasts)
    return render_recalled(replace(quoted, passages=passages), memory.messages, memory.reader) if passages else ""


class _Worded:
    """The passages of a conversation's latest request, which each step of an agent's run would otherwise word again.

    Those of other conversations are not kept here, where deleting them would not reach.
    """

    def __init__(self) -> None:
        self.texts: dict[tuple[Recalled, bytes], str] = {}  # the ID is the last quoted message's, which fixes them all

    @property
    def memory_bytes(self) -> int:
        return sum(sys.getsizeof(text) + _PASSAGE_BYTES * len(key[0].passages) for key, text in self.texts.items())


_worded = PerConversation(_Worded)


async def _word_passages(draft: Draft) -> None:
    conversation, path, reader = draft.turn.conversation, draft.turn.history.unpruned_path, draft.turn.reader
    keys = {
        index: (one, path[one.passages[-1].message].id)
        for index, one in draft.checkpoint.recalled.items()
        if one.passages
    }
    known = _worded[conversation].texts
    unread = [path[one.message].payload for key in keys.values() if key not in known for one in key[0].passages]
    texts = _worded[conversation].texts = await run_sized(
        lambda: {key: known.get(key) or render_recalled(key[0], path, reader) for key in keys.values()},
        parses=sum(map(len, unread)),
    )
    _worded.measure(conversation)
    for index, key in keys.items():
        draft.words[Recalled, index] = _from_elsewhere(key[0], draft.memory) + texts[key]
