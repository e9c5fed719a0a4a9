"""The step that leaves out stale thinking, for a model that binds each block to the prompt before it.

A block holds while the tools, the system prompt and the earlier messages are forwarded as they were when it was
written. So a change to the prompt makes all the thinking after it stale, and what is written from then on holds until
the next change. Stale thinking is never put back: the blocks that were written without it are bound to its absence.
"""

from functools import partial

from context_proxy.history.client_wordings import is_billing_line
from context_proxy.history.conversation import Span
from context_proxy.history.message import Role, digest, starts_with
from context_proxy.immutable import replace
from context_proxy.planning.checkpoint import OPENING, Cause, Checkpoint, Record
from context_proxy.prompt.draft import Draft
from context_proxy.protocols.cache_marks import without_cache_marks
from context_proxy.protocols.parts import as_parts
from context_proxy.providers.refusals import Quirk
from context_proxy.text import jsonio
from context_proxy.text.jsonio import as_objects, as_text


class BoundThinking(Record, frozen=True):
    kind = "bound_thinking"
    lasts = True
    opening: str = ""  # a digest of the tools, the system prompt and the summary
    stale: tuple[Span, ...] = ()  # messages that are forwarded without their thinking


async def drop_stale_thinking(draft: Draft) -> None:
    was_refused = Quirk.BOUND_THINKING in draft.profile.quirks
    if draft.target.profile.binds_thinking:
        bound = BoundThinking(_opening(draft), _bound_in(draft.previous).stale)
        draft.checkpoint = draft.checkpoint.with_records(BoundThinking, {OPENING: _after_changes(bound, draft)})
    elif not was_refused:
        return

    checkpoint = draft.checkpoint
    has_stale = bool(_bound_in(checkpoint).stale)
    if was_refused and (checkpoint.changes_prompt or has_stale):
        draft.has_stale_thinking = lambda _: True  # none is trusted in a prompt that the proxy has had a hand in
        draft.causes += (Cause.THINKING_REFUSED,)
    elif has_stale or checkpoint.replays:
        draft.has_stale_thinking = partial(has_stale_thinking, checkpoint)
    if draft.rounds:
        last = draft.rounds.after
        is_same_model = (last.target.name, last.profile.quirks) == (draft.target.name, draft.profile.quirks)
        draft.bare_rounds = last.bare_rounds if is_same_model and draft.is_as_last_round else len(draft.rounds.rounds)


def has_stale_thinking(checkpoint: Checkpoint, index: int) -> bool:
    if index in checkpoint.replays and checkpoint.replays[index].is_rebound:
        return True
    return any(span.start <= index < span.end for span in _bound_in(checkpoint).stale)


def _bound_in(checkpoint: Checkpoint) -> BoundThinking:
    return checkpoint.of(BoundThinking).get(OPENING) or BoundThinking()


def _opening(draft: Draft) -> str:
    """A digest of what the model reads before the first message. A deferred tool is no part of that."""
    turn, summary = draft.turn, draft.summary.text if draft.summary else None
    parts = [part for message in turn.system_messages for part in as_objects(as_parts(message.get("content")))]
    parts = [part for part in parts if not is_billing_line(as_text(part.get("text")))]
    tools = [tool for group in turn.request.tools for tool in as_objects(group) if not tool.get("defer_loading")]
    return digest(jsonio.dumps([summary, *map(without_cache_marks, parts + tools)])).hex()


def _after_changes(bound: BoundThinking, draft: Draft) -> BoundThinking:
    if not bound.stale and not any(one.changes_prompt or one.offers_tool for one in (draft.previous, draft.checkpoint)):
        return bound  # the provider has seen only the client's own prompts
    start = _first_stale(draft) if bound.opening == _bound_in(draft.previous).opening else 0
    if all(message.role is not Role.ASSISTANT for message in draft.path[start:]):
        return bound
    earlier = [span for span in bound.stale if span.end < start]
    start = min([start, *(span.start for span in bound.stale if span.end >= start)])
    return replace(bound, stale=(*earlier, Span(start, len(draft.path))))


def _first_stale(draft: Draft) -> int:
    turn, checkpoint, request = draft.turn, draft.checkpoint, draft.previous_request
    changed = checkpoint.first_change(draft.previous)
    if request is None or changed < 0:
        return 0
    if changed < draft.previous.length:
        return changed

    # Of the new messages, only the reply to that very request is known to have been written after its prompt.
    end = changed
    while end < len(turn.path) and turn.path[end].role is Role.ASSISTANT:
        end += 1
    if request.exchange:
        is_as_written = request.length == changed and changed in checkpoint.replays
    else:
        is_as_written = starts_with(turn.path, end, request.reply)
    return end if is_as_written and checkpoint.shortened.keys().isdisjoint(range(changed, end)) else changed
