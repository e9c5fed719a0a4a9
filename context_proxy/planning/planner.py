"""Decides what to forward, what to shorten and what to fold.

Changing a prompt's start empties the provider's cache, so the planner changes it seldom and then by a lot. For most
requests `hold` carries the previous checkpoint on. When a limit is passed, `compress` makes a new one that is well
under it. Shortly before that, `foresee` predicts the cut, so that its summaries can be written ahead of time.

These are pure functions of the history and the limits. They choose indexes, and never see a summary's text.
"""

from collections.abc import Collection
from dataclasses import replace

from context_proxy.history.content import RESULT_ROLES, Role
from context_proxy.history.messages import Path, total_tokens
from context_proxy.planning.budget import Limits
from context_proxy.planning.checkpoint import LAYOUT_VERSION, Checkpoint, Recalled, Shortened
from context_proxy.planning.compression import CannotFitError, Compression, Growth, Measure

# A compression is undone only when the whole history fits in this share of the limit. Otherwise a small change in
# calibration could flip it to and fro.
_UNDO_SHARE = 0.9
_NEAR_SHARE = 0.12  # of the limit: with less than this left, the next compression is prepared


def advance(history: Path, previous: Checkpoint) -> Checkpoint:
    """The previous checkpoint with this history's new messages counted in. The other functions start from this."""
    return replace(
        previous,
        length=len(history),
        original_tokens=total_tokens(history),
        recalled=_passages_to_keep(history, previous),
        version=LAYOUT_VERSION,
    )


def stale_measurements(history: Path, previous: Checkpoint) -> list[int]:
    """The shortened messages whose size may have changed, since a reply may be resent with or without its thinking."""
    replies = [index for index in previous.shortened if history[index].role is Role.ASSISTANT]
    if replies and total_tokens(history[: previous.length]) != previous.original_tokens:
        return replies
    return []


def measured_again(previous: Checkpoint, indexes: list[int], measure: Measure) -> Checkpoint:
    shortened = dict(previous.shortened)
    for index in indexes:
        keep = shortened[index].keep
        shortened[index] = Shortened(keep, measure(index, keep))
    return replace(previous, shortened=shortened)


def hold(history: Path, previous: Checkpoint, limits: Limits) -> Checkpoint | None:
    """The previous checkpoint carried on to this history, or None when a limit is passed and it is time to compress."""
    current = advance(history, previous)
    room = limits.tokens * _UNDO_SHARE if previous.is_compressed else limits.tokens
    if current.original_tokens <= room and limits.message_count(len(history), cut=0) <= limits.messages:
        return Checkpoint(length=len(history), original_tokens=current.original_tokens, scale=previous.scale)
    if _summary_is_squeezed(current, limits) and len(history) > previous.length:
        return None
    if current.is_compressed and min(_headroom(history, current, limits)) >= 0:
        return current
    return None


def compress(
    history: Path, previous: Checkpoint, limits: Limits, measure: Measure, prepared_cuts: Collection[int] = ()
) -> Checkpoint:
    """A checkpoint that reaches the target in one step. `prepared_cuts` have summaries, or soon will.

    The spans of the result still end at the previous cut. The caller fills in the rest.
    """
    current = advance(history, previous)
    if not history:
        if limits.ceiling < 0:
            raise CannotFitError(needed=0, allowed=limits.ceiling, unit="tokens")
        return current
    planned = Compression(history, current, limits, measure).run(prepared_cuts)

    # A plan that folds and shortens nothing more would only withdraw the recalled passages, and cool the cache.
    changes_something = (planned.cut, planned.shortened) != (current.cut, current.shortened)
    frees_summary = _summary_is_squeezed(current, limits) and planned.summary_limit > 2 * current.summary_limit
    if changes_something or frees_summary or current.occupied_tokens(history) > limits.tokens:
        return planned
    return current


def is_near(history: Path, current: Checkpoint, limits: Limits, last_turn_tokens: int) -> bool:
    """Whether the next compression is close enough to prepare."""
    return any(_expected_growth(history, current, limits, last_turn_tokens))


def foresee(
    history: Path,
    current: Checkpoint,
    limits: Limits,
    measure: Measure,
    prepared_cuts: Collection[int],
    last_turn_tokens: int,
) -> Checkpoint:
    """The checkpoint that the next compression is likely to want."""
    growth = _expected_growth(history, current, limits, last_turn_tokens)
    return Compression(history, advance(history, current), limits, measure, growth).run(prepared_cuts)


def _headroom(history: Path, checkpoint: Checkpoint, limits: Limits) -> Growth:
    """How much the history can grow before the next compression. Recall's reserve counts as taken."""
    tokens = limits.tokens - checkpoint.occupied_tokens(history)
    latest = checkpoint.latest_user_message(history) if checkpoint.is_compressed else None
    if latest is not None:
        recalled = checkpoint.recalled[latest].tokens if latest in checkpoint.recalled else 0
        question = checkpoint.tokens_of(history[latest]) - recalled
        tokens -= max(0, limits.recall_reserve(question) - recalled)
    kept = len(history) - checkpoint.cut
    if checkpoint.pinned is not None:
        kept += 1
    return Growth(tokens, limits.messages - limits.message_count(kept, checkpoint.cut))


def _expected_growth(history: Path, current: Checkpoint, limits: Limits, last_turn_tokens: int) -> Growth:
    """What the history will have gained when it passes a limit; zero for a limit that is still far off."""
    left = _headroom(history, current, limits)
    target = limits.compress_to * (limits.tokens - limits.recall_tokens)
    near_by_size = min(limits.tokens * _NEAR_SHARE, target / 3)
    near_by_pace = min(last_turn_tokens * 1.5, limits.tokens / 4)

    tokens = messages = 0
    if left.tokens < max(near_by_size, near_by_pace):
        tokens = max(left.tokens, 0) + last_turn_tokens // 2 + 1  # on average, a limit is passed by half a turn
    if left.messages < 2:
        messages = max(left.messages, 0) + 1
    return Growth(tokens, messages)


def _passages_to_keep(history: Path, previous: Checkpoint) -> dict[int, Recalled]:
    """At a new question, the passages of the one before are withdrawn, if that is the cheaper choice.

    Withdrawing rewrites the provider's cache from that point, so passages followed by a longer run of tool steps stay.
    """
    if previous.version != LAYOUT_VERSION:
        return {}  # they were measured in another wording
    recalled = dict(previous.recalled)
    latest = previous.latest_user_message(history) if recalled else None
    if not recalled or latest in recalled:
        return recalled
    last = max(recalled)
    steps = history[max(last + 1, previous.cut) : latest]
    has_tool_steps = any(message.role in RESULT_ROLES for message in steps)
    if not has_tool_steps or total_tokens(steps) <= recalled[last].tokens:
        del recalled[last]
    return recalled


def _summary_is_squeezed(checkpoint: Checkpoint, limits: Limits) -> bool:
    """Whether a large question took the summary's room, which it should get back at the first chance."""
    return checkpoint.cut > 0 and checkpoint.summary_limit < limits.summary_tokens // 2
