"""Which of the wanted pins there is room for.

Room is judged on the smallest prompt that could be sent: the summary, the pins admitted so far, and the last step. Any
cut that keeps more is then optional, so the choice of a cut can never cost a pin.
"""

from collections.abc import Mapping, Sequence

from context_proxy.history.content import Role
from context_proxy.history.message import Path
from context_proxy.planning.budget import Limits
from context_proxy.planning.checkpoint import Form, Pin, Reason
from context_proxy.planning.joins import added_messages, find_joins, gap_tokens
from context_proxy.planning.pins import Claim, Wanted
from context_proxy.planning.sizes import Measure, Sizes

SMALLEST_SUMMARY = 24
_SMALLEST_EXCERPT = 64  # tokens; a message that cannot have so many is left to the summary


class Admission:
    def __init__(
        self, history: Path, limits: Limits, sizes: Sizes, measure: Measure, *, start: int, last_step: int
    ) -> None:
        self.pins: dict[int, Pin] = {}
        self.allowance_used = 0
        self.refused: dict[int, Reason] = {}  # what should have stayed whole, and cannot
        self._history = history
        self._limits = limits
        self._sizes = sizes
        self._measure = measure
        self._start = start
        self._last_step = last_step
        # The tokens of each message of the smallest prompt.
        self._costs = {index: sizes.as_stub(index) for index in range(last_step, len(history))}
        # The allowance must not leave the model with only a stub of the result that it has just asked for.
        unstubbed = sum(history[index].tokens - stub for index, stub in self._costs.items())
        self._last_step_reserve = min(unstubbed, limits.tokens // 4)

    def admit(self, wanted: Sequence[Wanted]) -> None:
        for claim, wished in wanted:
            if self._limits.clips_latest and self._last_step in wished:
                continue  # without a pin, it is clipped like any other message of the last step
            pins = {index: self._measured(index, pin) for index, pin in wished.items() if self._adds_to(index, pin)}
            costs = {index: pin.tokens or self._history[index].tokens for index, pin in pins.items()}
            added = sum(max(0, cost - self._costs.get(index, 0)) for index, cost in costs.items())
            if not pins:
                continue
            if claim is Claim.ALWAYS or added <= self._room_for(claim, pins):
                for index, pin in pins.items():
                    self._take(index, pin, costs[index])
                    self._sizes.restore(index)
                if claim not in (Claim.ALWAYS, Claim.BUDGET, Claim.WINDOW):
                    self.allowance_used += added
            elif claim in (Claim.BUDGET, Claim.WINDOW, Claim.ALLOWANCE):
                self.refused.update({index: pin.reason for index, pin in pins.items()})
                if claim is Claim.BUDGET:
                    self._admit_excerpt(pins)

    def _adds_to(self, index: int, pin: Pin) -> bool:
        """A message may be wanted for several reasons. The form that keeps most of it wins."""
        return index not in self.pins or pin.form < self.pins[index].form

    def _measured(self, index: int, pin: Pin) -> Pin:
        return pin if pin.form is Form.WHOLE else pin._replace(tokens=self._measure.pinned(index, pin))

    def _take(self, index: int, pin: Pin, cost: int) -> None:
        if index in self.pins:
            pin = pin._replace(reason=self.pins[index].reason)
        self.pins[index] = pin
        self._costs[index] = max(cost, self._costs.get(index, 0))

    def _room_for(self, claim: Claim, pins: Mapping[int, Pin]) -> int:
        """The tokens that these pins may add. It is negative if they would make too many messages."""
        limits = self._limits
        indexes = sorted({*self._costs, *pins})
        joins = find_joins(self._history, [index for index in indexes if index <= self._last_step], self._start)
        folds = self._last_step > self._start
        if limits.message_count(len(indexes) + added_messages(joins), folds=folds) > limits.messages:
            return -1
        room = limits.tokens - sum(self._costs.values()) - gap_tokens(joins)
        if claim is Claim.BUDGET:
            # The task comes even before the summary. The exchange stands beside it.
            is_exchange = any(pin.reason is Reason.EXCHANGE for pin in pins.values())
            summary = limits.summary_tokens if is_exchange else 0
            return room - max(summary, SMALLEST_SUMMARY) if folds else room
        room -= limits.summary_tokens + self._last_step_reserve
        if claim is Claim.WINDOW:
            return room + limits.leeway
        allowance = limits.pin_tokens // 4 if claim is Claim.FIRST_SHARE else limits.pin_tokens
        return min(room, allowance - self.allowance_used)

    def _admit_excerpt(self, pins: Mapping[int, Pin]) -> None:
        """The start and the end of a message are worth more than nothing: a long reply ends in its question."""
        if any(pin.form is not Form.WHOLE for pin in pins.values()):
            return
        if self._limits.leeway and min(pins) >= self._last_step:
            return  # the last step is clipped only to fit the window
        room = self._room_for(Claim.BUDGET, pins)
        share = min(room // 2, self._limits.tokens // 4) // len(pins)
        if share < _SMALLEST_EXCERPT:
            return
        for index in pins:
            self._sizes.clip(index, share)
        if sum(map(self._sizes.of, pins)) <= room:  # signed thinking, for one, cannot be clipped
            for index, pin in pins.items():
                self._take(index, pin, self._sizes.of(index))

    def keeps_whole(self, index: int) -> bool:
        """Whether a message must not be shortened while it is among the recent ones."""
        pin = self.pins.get(index)
        if pin is None or pin.form is Form.SEALED or (pin.form is Form.STUBS and not pin.parts):
            return False
        # Shortening a mixed message cuts only its tool results, and leaves the person's words.
        return self._history[index].role is not Role.MIXED or pin.form in (Form.WHOLE, Form.STUBS)
