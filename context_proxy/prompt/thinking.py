"""Which thinking still holds, for a model that binds each block to the prompt before it.

A block holds while the tools, the system prompt and the earlier messages are forwarded as they were when it was
written. So a change to the prompt makes all the thinking after it stale, and what is written from then on holds until
the next change. Stale thinking is never put back: the blocks that were written without it are bound to its absence.
"""

from context_proxy.history.client_wordings import is_billing_line
from context_proxy.history.conversation import Span
from context_proxy.history.message import Role, digest, starts_with
from context_proxy.immutable import replace
from context_proxy.planning.checkpoint import Checkpoint
from context_proxy.prompt.carry_over import Baseline
from context_proxy.prompt.draft import ResolvedTurn
from context_proxy.protocols.parts import as_parts, without_cache_marks
from context_proxy.text import jsonio
from context_proxy.text.jsonio import as_objects, as_text


def with_stale_thinking(
    checkpoint: Checkpoint, baseline: Baseline, turn: ResolvedTurn, summary: str | None
) -> Checkpoint:
    previous = baseline.checkpoint
    checkpoint = replace(checkpoint, opening=_opening(turn, summary), stale_thinking=previous.stale_thinking)
    if not previous.stale_thinking and not any(one.changes_prompt or one.offers_tool for one in (previous, checkpoint)):
        return checkpoint  # the provider has seen only the client's own prompts

    start = _first_stale(checkpoint, baseline, turn)
    if all(message.role is not Role.ASSISTANT for message in turn.path[start:]):
        return checkpoint
    earlier = [span for span in previous.stale_thinking if span.end < start]
    start = min([start, *(span.start for span in previous.stale_thinking if span.end >= start)])
    return replace(checkpoint, stale_thinking=(*earlier, Span(start, len(turn.path))))


def _opening(turn: ResolvedTurn, summary: str | None) -> str:
    """A digest of what the model reads before the first message. A deferred tool is no part of that."""
    parts = [part for message in turn.system_messages for part in as_objects(as_parts(message.get("content")))]
    parts = [part for part in parts if not is_billing_line(as_text(part.get("text")))]
    tools = [tool for group in turn.request.tools for tool in as_objects(group) if not tool.get("defer_loading")]
    return digest(jsonio.dumps([summary, *map(without_cache_marks, parts + tools)])).hex()


def _first_stale(checkpoint: Checkpoint, baseline: Baseline, turn: ResolvedTurn) -> int:
    request, previous = baseline
    changed = checkpoint.first_change(previous)
    if request is None or changed is None or checkpoint.opening != previous.opening:
        return 0
    if changed < previous.length:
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
