"""Decides what to forward, what to shorten and what to fold.

Changing a prompt's start empties the provider's cache, so the planner changes it seldom and then by a lot. For most
requests `hold` carries the previous checkpoint on. When a limit is passed, `compress` makes a new one that is well
under it. Shortly before that, `foresee` predicts the cut, so that its summaries can be written ahead of time.

It is a pure function of the history and the limits. It chooses indexes, and never sees a summary's text.
"""

from collections.abc import Collection

from msgspec import Struct, field

from context_proxy.history.conversation import PathTotals
from context_proxy.history.message import RESULT_ROLES, MessageReader, Path, Role, total_tokens
from context_proxy.immutable import replace
from context_proxy.planning.budget import LEFT_ALONE, Limits
from context_proxy.planning.checkpoint import LAYOUT_VERSION, Checkpoint, Form, Recalled, Shortened
from context_proxy.planning.compression import CannotFitError, Compressed, Compression, Growth, Measure
from context_proxy.planning.focus import Focus
from context_proxy.planning.pins import PinSettings, find_wishes

# A compression is undone only when the whole history fits in this share of the limit. Otherwise a small change in
# calibration could flip it to and fro.
UNDO_SHARE = 0.9
_NEAR_SHARE = 0.12  # of the limit: with less than this left, the next compression is prepared


class Planner(Struct, frozen=True):
    """For one history, under one set of limits."""

    history: Path
    focus: Focus
    limits: Limits
    pin_settings: PinSettings
    reader: MessageReader
    measure: Measure
    totals: PathTotals = field(default_factory=PathTotals)  # they spare a walk, if they are the history's

    def hold(self, previous: Checkpoint) -> Checkpoint | None:
        """The previous checkpoint carried on, or None when a limit is passed and it is time to compress."""
        current = self._advance(previous)
        most_whole = LEFT_ALONE * UNDO_SHARE if self.limits.keeps else self.limits.tokens
        if current.is_compressed and current.original_tokens <= most_whole and (whole := self._whole(current)):
            return whole
        if self._summary_is_squeezed(current) and len(self.history) > previous.length:
            return None
        if min(self._headroom(current)) >= 0:
            return current
        without_recall = current.with_records(Recalled, {})
        if not current.is_compressed and min(self._headroom(without_recall)) >= 0:
            return without_recall
        return None

    def compress(self, previous: Checkpoint, prepared_cuts: Collection[int] = ()) -> Compressed:
        """A checkpoint that reaches the target in one step. `prepared_cuts` have summaries, or soon will.

        The spans of the result still end at the previous cut. The caller fills in the rest.
        """
        current = self._advance(previous)
        if len(self.history) == current.start:
            if self.limits.ceiling < 0:
                raise CannotFitError(needed=0, allowed=self.limits.ceiling, unit="tokens")
            return Compressed(current, unpinned={})
        compressed = self._compression(current).run(prepared_cuts)
        planned = self._with_last_replay(compressed.checkpoint, current)

        # A plan that folds and shortens nothing more would only withdraw the recalled passages, and cool the cache.
        frees_summary = self._summary_is_squeezed(current) and planned.summary.limit > 2 * current.summary.limit
        is_over = not self.fits(current)
        if not planned.folds_as(current) or frees_summary or is_over or planned.replays != current.replays:
            return compressed._replace(checkpoint=planned)
        return Compressed(current, unpinned={})

    def fits(self, checkpoint: Checkpoint) -> bool:
        """Whether it is inside the limits as it stands, with no room set aside for later."""
        return min(self._unused(checkpoint)) >= 0

    def is_near(self, current: Checkpoint, last_turn_tokens: int) -> bool:
        """Whether the next compression is close enough to prepare."""
        return any(self._expected_growth(current, last_turn_tokens))

    def foresee(self, current: Checkpoint, prepared_cuts: Collection[int], last_turn_tokens: int) -> Checkpoint:
        """The checkpoint that the next compression is likely to want."""
        growth = self._expected_growth(current, last_turn_tokens)
        return self._compression(self._advance(current), growth).run(prepared_cuts).checkpoint

    def _whole(self, current: Checkpoint) -> Checkpoint | None:
        """The checkpoint with its compression undone, if the history fits well enough for that."""
        whole = current.unfolded()
        left = self._headroom(whole)
        return whole if left.tokens >= self.limits.tokens * (1 - UNDO_SHARE) and left.messages >= 0 else None

    def _compression(self, current: Checkpoint, growth: Growth | None = None) -> Compression:
        return Compression(
            self.history,
            current,
            self.limits,
            wishes=find_wishes(self.history, current, self.focus, self.pin_settings, self.reader),
            question=self.focus.question,
            measure=self.measure,
            growth=growth,
        )

    def _with_last_replay(self, planned: Checkpoint, before: Checkpoint) -> Checkpoint:
        """A compression ends every replay. That of a step which is still going on stays, if there is room.

        The model may not have read its results yet, and a provider checks the last reply's thinking most strictly.
        """
        first = max(before.replays, default=-1)
        if first < planned.cut:
            return planned
        replay = before.replays[first]
        reply = range(first, first + replay.length)
        roles = {message.role for message in self.history[reply.stop :]}
        if Role.ASSISTANT in roles or roles.isdisjoint(RESULT_ROLES) or any(map(planned.is_hidden, reply)):
            return planned
        kept = replace(planned, replays={first: replay}, orphans=planned.orphans.difference(reply))
        return kept if self.fits(kept) else planned

    def _advance(self, previous: Checkpoint) -> Checkpoint:
        """The previous checkpoint with this history's new messages counted in."""
        return replace(
            previous.with_records(Recalled, self._passages_to_keep(previous)),
            length=len(self.history),
            original_tokens=self.totals.tokens_in(self.history, previous.start),
            version=LAYOUT_VERSION,
        )

    def _unused(self, checkpoint: Checkpoint) -> Growth:
        limits = self.limits
        messages = limits.message_count(checkpoint.message_count(self.history), folds=checkpoint.has_folded)
        return Growth(limits.tokens - checkpoint.occupied_tokens(self.history), limits.messages - messages)

    def _headroom(self, checkpoint: Checkpoint) -> Growth:
        """How much the history can grow before the next compression. Recall's reserve counts as taken."""
        limits, question = self.limits, self.focus.question
        tokens, messages = self._unused(checkpoint)
        if checkpoint.is_compressed and question is not None:
            recalled = checkpoint.recalled[question].tokens if question in checkpoint.recalled else 0
            question_tokens = checkpoint.tokens_of(self.history[question]) - recalled
            tokens -= max(0, limits.recall_reserve(question_tokens) - recalled)
        return Growth(tokens, messages)

    def _expected_growth(self, current: Checkpoint, last_turn_tokens: int) -> Growth:
        """What the history will have gained when it passes a limit; zero for a limit that is still far off."""
        limits = self.limits
        left = self._headroom(current)
        target = limits.compress_to * (limits.tokens - limits.recall_tokens - limits.extra_summary_tokens)
        near_by_size = min(limits.tokens * _NEAR_SHARE, target / 3)
        near_by_pace = min(last_turn_tokens * 1.5, limits.tokens / 4)

        tokens = messages = 0
        if left.tokens < max(near_by_size, near_by_pace):
            tokens = max(left.tokens, 0) + last_turn_tokens // 2 + 1  # on average, a limit is passed by half a turn
        if left.messages < 2:
            messages = max(left.messages, 0) + 1
        return Growth(tokens, messages)

    def _passages_to_keep(self, previous: Checkpoint) -> dict[int, Recalled]:
        """At a new question, the passages of the one before are withdrawn, if that is the cheaper choice.

        Withdrawing rewrites the provider's cache from that point, so passages followed by a longer run of steps stay.
        """
        if previous.version != LAYOUT_VERSION:
            return {}  # they were measured in another wording
        recalled = dict(previous.recalled)
        if not recalled or self.focus.question in recalled:
            return recalled
        last = max(recalled)
        steps = self.history[max(last + 1, previous.cut) : self.focus.question]
        has_tool_steps = any(message.role in RESULT_ROLES for message in steps)
        if not has_tool_steps or total_tokens(steps) <= recalled[last].tokens:
            del recalled[last]
        return recalled

    def _summary_is_squeezed(self, checkpoint: Checkpoint) -> bool:
        """Whether a large question took the summary's room, which it should get back at the first chance."""
        return checkpoint.has_folded and checkpoint.summary.limit < self.limits.summary_tokens // 2


def rewind(history: Path, checkpoint: Checkpoint, shared: int, focus: Focus) -> Checkpoint | None:
    """A checkpoint of another request, cut back to the first `shared` messages, which this history has too.

    Some clients never resend the end of a request: retrieved documents, or a reminder. What was folded is the same for
    them, so the layout holds. None if it does not.
    """
    if shared <= checkpoint.cut:
        return None
    rewound = replace(
        checkpoint.keeping(lambda place, _: place < shared),
        length=shared,
        original_tokens=total_tokens(history[checkpoint.start : shared]),
        pruned={},
        orphans=frozenset(index for index in checkpoint.orphans if index < shared),
        replays={index: replay for index, replay in checkpoint.replays.items() if index + replay.length <= shared},
    )
    # After an edit further back, the model needs what that request could do without.
    return None if any(map(rewound.is_hidden, focus.essentials())) else rewound


def stale_measurements(history: Path, previous: Checkpoint) -> list[int]:
    """The shortened messages whose size may have changed, since a reply may be resent with or without its thinking."""
    replies = [index for index in previous.shortened if history[index].role is Role.ASSISTANT]
    if replies and total_tokens(history[previous.start : previous.length]) != previous.original_tokens:
        return replies
    return []


def measured_again(previous: Checkpoint, indexes: list[int], measure: Measure) -> Checkpoint:
    shortened, pins = dict(previous.shortened), dict(previous.pins)
    for index in indexes:
        if index in shortened:
            keep = shortened[index].keep
            shortened[index] = Shortened(keep, tokens=measure.shortened(index, keep))
        elif pins[index].form is Form.STUBS:
            pins[index] = pins[index]._replace(tokens=measure.pinned(index, pins[index]))
    return replace(previous, pins=pins).with_records(Shortened, shortened)
