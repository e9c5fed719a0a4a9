"""One compression: from a history that is over its limits to a checkpoint that is well under them.

1. Admit the pins that there is room for. They are forwarded wherever the cut falls.
2. Walk back from the newest message over the allowed cuts. On the way, old tool results are stubbed, and a message that
   is larger than the whole room is clipped.
3. Choose the cut that keeps most and still meets the target, but prefer one whose summaries are ready.
4. Give back the newest stubbed results that there is room for after all.
5. If even the last step is too large for the window, clip its messages.
6. Share what is left between carried system messages and the summary.
"""

from collections.abc import Collection, Iterator, Mapping
from itertools import dropwhile, takewhile
from typing import NamedTuple

from context_proxy.history.message import RESULT_ROLES, Path, Role, total_tokens
from context_proxy.immutable import replace
from context_proxy.planning.budget import Limits
from context_proxy.planning.checkpoint import (
    Checkpoint,
    Form,
    Pin,
    Reason,
    Recalled,
    Shortened,
    added_messages,
    carried_tokens,
    find_joins,
    gap_tokens,
)
from context_proxy.planning.pins import SMALLEST_SUMMARY, Admission, Claim, Measure, Sizes, Wanted, Wishes, in_force

# Where a history may be cut.
#
# Everything before a cut is folded. Providers refuse a tool result without its call, so a cut is allowed only where no
# kept message depends on a folded one. It falls before a user message, or between two steps of an agent's run.


def safe_cuts(history: Path, earliest: int) -> Iterator[int]:
    """Every allowed cut, from the one that keeps least back to `earliest`, which is the cut already made."""
    earliest_needed = len(history)
    for index in reversed(range(earliest + 1, len(history))):
        message = history[index]
        earliest_needed = min(earliest_needed, index - message.depends_on)
        opens_a_step = message.role is Role.ASSISTANT and history[index - 1].role is not Role.USER
        if earliest_needed == index and (message.role is Role.USER or opens_a_step):
            yield index
    yield earliest


BULKY_TOKENS = 200  # a smaller tool result is not worth a stub

# How far past the target a cut may be, as a share of the way to the limit.
_SLACK_FOR_A_READY_SUMMARY = 0.6  # a smaller step is better than making the client wait
_SLACK_WHEN_FORESEEING = 0.25  # nobody is waiting yet


class Growth(NamedTuple):
    tokens: int = 0
    messages: int = 0


class Compressed(NamedTuple):
    checkpoint: Checkpoint
    unpinned: Mapping[int, Reason]  # what should have stayed word for word, and found no room


class CannotFitError(Exception):
    def __init__(self, *, needed: int, allowed: int, unit: str) -> None:
        self.needed = needed
        self.allowed = allowed
        self.unit = unit


class _Cut(NamedTuple):
    """A cut, and the size of the prompt that it gives: the summary, the pins before it and all that follows it."""

    at: int
    tokens: int
    messages: int


class Compression:
    """With a `growth`, it plans for the history as it will be once it has grown by that much, and never refuses."""

    def __init__(
        self,
        history: Path,
        previous: Checkpoint,
        limits: Limits,
        *,
        wishes: Wishes,
        question: int | None,
        measure: Measure,
        growth: Growth | None = None,
    ) -> None:
        self._history = history
        self._previous = previous
        self._limits = limits
        self._wishes = wishes
        self._growth = growth or Growth()
        self._foreseeing = any(self._growth)
        self._stubbed: list[int] = []  # newest first
        self._sizes = Sizes(history, previous.shortened, measure)
        self._last_step = self._find_last_step()  # from here on is the least that can be kept
        self._admission = Admission(
            history, limits, self._sizes, measure, start=previous.start, last_step=self._last_step
        )
        self._effect_pins = {index: self._effect_pin(index, measure) for index in wishes.carriers}
        effects = {index: self._effect_pins[index] for index in in_force(wishes.carriers, self._last_step)}
        self._admission.admit([Wanted(Claim.ALWAYS, effects), *wishes.wanted])
        self._pins = dict(sorted(self._admission.pins.items()))

        question_tokens = self._pin_tokens(question) if question in self._pins else 0
        self._room = limits.tokens - limits.recall_reserve(question_tokens)
        # Rules and state stay through every compression, so it is the rest of the room that is brought down.
        effect_tokens = sum(self._pin_tokens(index) for index, pin in self._pins.items() if pin.reason is Reason.EFFECT)
        standing_tokens = min(self._admission.allowance_used + effect_tokens, max(self._room, 0))
        self._target = standing_tokens + int((self._room - standing_tokens) * limits.compress_to) - self._growth.tokens
        self._message_target = int(limits.messages * limits.compress_to) - self._growth.messages
        carried = self._choose_carried(self._last_step, limits.tokens // 4)
        self._folding_cost = limits.summary_tokens + carried_tokens(history, carried)
        self._last_step_tokens = sum(map(self._sizes.of, range(self._last_step, len(history))))
        self._first_fresh = self._find_first_fresh()

    def run(self, prepared_cuts: Collection[int]) -> Compressed:
        limits = self._limits
        cut = self._choose_cut(prepared_cuts)
        if cut.messages > limits.messages and not self._foreseeing:
            raise CannotFitError(needed=cut.messages, allowed=limits.messages, unit="messages")
        self._restore_stubs(cut)
        self._squeeze(cut.at)
        checkpoint = self._checkpoint_at(cut.at)
        tokens = checkpoint.kept_tokens(self._history)
        if not self._foreseeing:
            check_fits(self._history, checkpoint, tokens, limits)

        # What must be kept word for word comes first, then standing instructions, then the summary.
        left = max(limits.tokens - tokens, min(self._folding_cost, limits.tokens + limits.leeway - tokens))
        if left < SMALLEST_SUMMARY:
            left = min(limits.ceiling - tokens, SMALLEST_SUMMARY)
        carried = self._choose_carried(cut.at, min(limits.tokens // 4, left - SMALLEST_SUMMARY))
        left -= carried_tokens(self._history, carried)
        summary_limit = 0
        if checkpoint.has_folded and left >= SMALLEST_SUMMARY:
            summary_limit = min(max(limits.summary_tokens, SMALLEST_SUMMARY), left)
        trail_limit = min(limits.trail_tokens, summary_limit // 3)
        summary = replace(checkpoint.summary, carried=carried, limit=summary_limit, trail_limit=trail_limit)
        checkpoint = replace(checkpoint, summary=summary)
        unpinned = {index: reason for index, reason in self._admission.refused.items() if checkpoint.is_hidden(index)}
        return Compressed(checkpoint, unpinned)

    def _checkpoint_at(self, cut: int) -> Checkpoint:
        pins = self._pins_before(cut)
        shortened = {
            index: short
            for index, short in sorted(self._sizes.shortened.items())
            if index >= cut or (index in pins and pins[index].form is Form.WHOLE)
        }
        checkpoint = replace(
            self._previous,
            cut=cut,
            pins=pins,
            standing=tuple(index for index in self._wishes.standing if index < cut),
            knows_standing=self._limits.pin_tokens > 0,
        )
        checkpoint = checkpoint.keeping(lambda place, _: not 0 <= place < cut or place in pins).keeping_replays(())
        return checkpoint.with_records(Shortened, shortened).with_records(Recalled, {})

    # Choosing the cut.

    def _find_last_step(self) -> int:
        """A note may follow results that the model has yet to read. Those are not given up merely to save money."""
        history, limits = self._history, self._limits
        cuts = safe_cuts(history, self._previous.cut)
        last = next(cuts)
        unread = list(takewhile(lambda message: message.role is not Role.ASSISTANT, reversed(history)))
        first = min((message.index for message in unread if message.role in RESULT_ROLES), default=last)
        earlier = next((cut for cut in cuts if cut < first), last) if limits.leeway and first < last else last
        fits = total_tokens(history[earlier:]) <= limits.leeway + limits.tokens // 2
        return (
            earlier
            if fits and limits.message_count(len(history) - earlier + 1, folds=True) <= limits.messages
            else last
        )

    def _choose_cut(self, prepared_cuts: Collection[int]) -> _Cut:
        cuts = self._candidate_cuts()  # from the one that keeps least
        if self._limits.folds_all:
            return min(cuts, key=lambda cut: (cut.tokens - self._summary_cost(cut.at), cut.at))
        on_target = [cut for cut in cuts if self._meets_target(cut)] or [self._smallest(cuts)]
        best = on_target[-1]
        if best.at == self._previous.cut and self._meets_target(best):
            return best  # stubs were enough

        ready = [cut for cut in on_target if cut.at in prepared_cuts]
        if ready:
            return ready[-1]
        slack = _SLACK_WHEN_FORESEEING if self._foreseeing else _SLACK_FOR_A_READY_SUMMARY
        for cut in cuts:
            if cut.at in prepared_cuts and self._meets_target(cut, slack):
                return cut

        # A cut between two turns is better than one inside a turn, unless it gives up more than half.
        enough = (best.tokens + self._summary_cost(best.at)) / 2
        between_turns = [cut for cut in on_target if self._history[cut.at].role is Role.USER and cut.tokens >= enough]
        return between_turns[-1] if between_turns and self._limits.stubs_results else best

    def _candidate_cuts(self) -> list[_Cut]:
        history, limits = self._history, self._limits
        cuts: list[_Cut] = []
        recent_tokens = 0
        measured_from = len(history)
        for at in dropwhile(lambda at: at > self._last_step, safe_cuts(history, self._previous.cut)):
            recent_tokens += sum(map(self._size_after_trimming, reversed(range(at, measured_from))))
            measured_from = at
            if cuts and (recent_tokens > limits.tokens or len(history) - at > limits.messages):
                break
            pins = self._pins_before(at)
            folds = at > self._previous.start
            joins = find_joins(history, [*pins, at], self._previous.start) if folds else {}
            tokens = self._summary_cost(at) + sum(map(self._pin_tokens, pins)) + gap_tokens(joins) + recent_tokens
            messages = len(pins) + added_messages(joins) + len(history) - at
            cuts.append(_Cut(at, tokens, limits.message_count(messages, folds=folds)))
        return cuts

    def _smallest(self, cuts: list[_Cut]) -> _Cut:
        """Folding a pinned message saves nothing, so of the cuts that give the smallest prompt, the earliest."""
        allowed = [cut for cut in cuts if cut.messages <= self._limits.messages] or cuts[:1]
        return min(allowed, key=lambda cut: (cut.tokens, cut.at))

    def _meets_target(self, cut: _Cut, slack: float = 0) -> bool:
        token_limit = self._room - self._growth.tokens
        message_limit = self._limits.messages - self._growth.messages
        tokens = self._target + slack * (token_limit - self._target)
        messages = self._message_target + slack * (message_limit - self._message_target)
        return cut.tokens <= tokens and cut.messages <= messages

    def _summary_cost(self, cut: int) -> int:
        return self._folding_cost if cut > self._previous.start else 0

    def _pins_before(self, cut: int) -> dict[int, Pin]:
        pins = {index: pin for index, pin in self._pins.items() if index < cut}
        effects = {index: self._effect_pins[index] for index in in_force(self._wishes.carriers, cut)}
        return dict(sorted((effects | pins).items())) if effects else pins

    def _effect_pin(self, index: int, measure: Measure) -> Pin:
        pin = Pin(Reason.EFFECT, self._wishes.carriers[index].form)
        return pin if pin.form is Form.WHOLE else pin._replace(tokens=measure.pinned(index, pin))

    def _pin_tokens(self, index: int) -> int:
        pin = self._pins.get(index) or self._effect_pins[index]
        return pin.tokens or self._sizes.of(index)

    def _choose_carried(self, cut: int, allowance: int) -> tuple[int, ...]:
        """The folded system messages that are repeated word for word: each text once, the newest first."""
        by_payload: dict[bytes, int] = {}
        pins = self._pins_before(cut)
        for index in self._wishes.system_messages:
            payload = self._history[index].payload
            cost = carried_tokens(self._history, (index,))
            if index < cut and index not in pins and payload not in by_payload and cost <= allowance:
                by_payload[payload] = index
                allowance -= cost
        return tuple(sorted(by_payload.values()))

    # Shortening messages.

    def _find_first_fresh(self) -> int:
        """The newest messages, up to a third of the target, are too fresh to stub."""
        index, tokens = self._last_step, self._last_step_tokens
        while index > self._previous.cut:
            tokens += self._sizes.of(index - 1)
            if tokens >= self._target // 3:
                break
            index -= 1
        return index

    def _size_after_trimming(self, index: int) -> int:
        size = self._sizes.of(index)
        if index >= self._last_step or self._admission.keeps_whole(index):
            return size
        is_old_result = self._history[index].role in RESULT_ROLES and index < self._first_fresh
        if size > self._room - self._folding_cost:
            self._sizes.clip(index, (self._target - self._folding_cost - self._last_step_tokens) // 2)
        elif self._limits.stubs_results and is_old_result and size > BULKY_TOKENS and self._sizes.stub(index):
            self._stubbed.append(index)
        return self._sizes.of(index)

    def _restore_stubs(self, cut: _Cut) -> None:
        spare = self._target - cut.tokens
        for index in self._stubbed:
            if index >= cut.at and index not in self._previous.shortened:
                spare -= self._history[index].tokens - self._sizes.of(index)
                if spare < 0:
                    return
                self._sizes.restore(index)

    def _squeeze(self, cut: int) -> None:
        """When even the last step is too large, its messages share what the pins and the summary leave."""
        tokens = self._checkpoint_at(cut).kept_tokens(self._history) + self._summary_cost(cut)
        leeway = self._limits.leeway
        if tokens <= self._limits.tokens + leeway:
            return
        loose = [index for index in range(cut, len(self._history)) if not self._is_fixed(index)]
        smallest_first = sorted(loose, key=self._sizes.of)
        fixed_tokens = tokens - sum(map(self._sizes.of, loose)) - leeway
        # A quarter is left for the next step. Recall's reserve is left too, unless that would take more than half.
        left = max((self._room - fixed_tokens) * 3 // 4, (self._limits.tokens - fixed_tokens) // 2)
        if not self._limits.stubs_results:
            left = self._limits.tokens - fixed_tokens  # there will be no next step
        for place, index in enumerate(smallest_first):
            self._sizes.clip(index, left // (len(smallest_first) - place))
            left -= self._sizes.of(index)

    def _is_fixed(self, index: int) -> bool:
        return index in self._pins and self._pins[index].form is Form.WHOLE


def check_fits(history: Path, checkpoint: Checkpoint, kept_tokens: int, limits: Limits) -> None:
    """The cost of media is a guess, and a guess is no ground for a refusal."""
    shortened = checkpoint.shortened
    guessed = sum(history[index].estimated_tokens for index in checkpoint.kept(len(history)) if index not in shortened)
    if kept_tokens - guessed > limits.ceiling:
        raise CannotFitError(needed=kept_tokens, allowed=limits.ceiling, unit="tokens")
