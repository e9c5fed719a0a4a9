"""One compression: from a history that is over its limits to a checkpoint that is well under them.

1. Admit the pins that there is room for. They are forwarded wherever the cut falls.
2. Walk back from the newest message over the allowed cuts. On the way, old tool results are stubbed, and a message that
   is larger than the whole room is clipped.
3. Choose the cut that keeps most and still meets the target, but prefer one whose summaries are ready.
4. Give back the newest stubbed results that there is room for after all.
5. If even the last step is too large for the window, clip its messages.
6. Share what is left between carried system messages and the summary.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import dropwhile, takewhile
from typing import NamedTuple, Protocol

from context_proxy.history.message import RESULT_ROLES, Path, Role, total_tokens
from context_proxy.immutable import replace
from context_proxy.planning.budget import Limits
from context_proxy.planning.checkpoint import (
    OPENING,
    Bound,
    Checkpoint,
    Form,
    Pin,
    Reason,
    Recalled,
    Shortened,
    Unpinned,
    added_messages,
    carried_tokens,
    find_joins,
    gap_tokens,
)
from context_proxy.planning.pins import Claim, Wanted, Wishes, in_force

BULKY_TOKENS = 200  # a smaller tool result is not worth a stub

# How far past the target a cut may be, as a share of the way to the limit.
_SLACK_FOR_A_READY_SUMMARY = 0.6  # a smaller step is better than making the client wait
_SLACK_WHEN_FORESEEING = 0.25  # nobody is waiting yet

STUB_CHARACTERS = 160

_MOST_CHARACTERS_PER_TOKEN = 8

_SMALLEST_SUMMARY = 24

_SMALLEST_EXCERPT = 64  # tokens; a message that cannot have so many is left to the summary
_LARGEST_ENDS = 4000  # tokens, of a message that is larger than the window. Its passages need the room more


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


class Measure(Protocol):
    """Counts a message as it would be forwarded. The planner itself knows no protocol."""

    def shortened(self, index: int, keep: int) -> int:
        """The tokens of the message at an index, once its texts are cut down to so many characters."""

    def pinned(self, index: int, pin: Pin) -> int:
        """Its tokens in that pin's form."""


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
        self._sizes = _Sizes(history, previous.shortened, measure)
        self._last_step = self._find_last_step()  # from here on is the least that can be kept
        self._admission = _Admission(
            history, limits, self._sizes, measure, start=previous.start, last_step=self._last_step
        )
        self._effect_pins = {index: self._effect_pin(index, measure) for index in wishes.carriers}
        effects = {index: self._effect_pins[index] for index in in_force(wishes.carriers, self._last_step)}
        self._admission.admit([Wanted(Claim.ALWAYS, effects), *wishes.wanted])
        self._pins = dict(sorted(self._admission.pins.items()))

        question_tokens = self._pin_tokens(question) if question in self._pins else 0
        self._extra_summary = limits.extra_summary_reserve(question_tokens)
        self._room = limits.tokens - limits.recall_reserve(question_tokens) - self._extra_summary
        # Rules and state stay through every compression, so it is the rest of the room that is brought down.
        effect_tokens = sum(self._pin_tokens(index) for index, pin in self._pins.items() if pin.reason is Reason.EFFECT)
        standing_tokens = min(self._admission.allowance_used + effect_tokens, max(self._room, 0))
        rest = min(int((self._room - standing_tokens) * limits.compress_to), limits.keeps or self._room)
        self._target = standing_tokens + rest - self._growth.tokens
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
        if left < _SMALLEST_SUMMARY:
            left = min(limits.ceiling - tokens, _SMALLEST_SUMMARY)
        carried = self._choose_carried(cut.at, min(limits.tokens // 4, left - _SMALLEST_SUMMARY))
        left -= carried_tokens(self._history, carried)
        summary_limit = 0
        if checkpoint.has_folded and left >= _SMALLEST_SUMMARY:
            summary_limit = min(max(limits.summary_tokens + self._extra_summary, _SMALLEST_SUMMARY), left)
        trail_limit = min(limits.trail_tokens, summary_limit // 3)
        summary = replace(checkpoint.summary, carried=carried, limit=summary_limit, trail_limit=trail_limit)
        checkpoint = replace(checkpoint, summary=summary)
        refused = tuple((index, *why) for index, why in self._admission.refused.items() if checkpoint.is_hidden(index))
        checkpoint = checkpoint.with_records(Unpinned, {OPENING: Unpinned(refused)} if refused else {})
        return Compressed(checkpoint, unpinned={index: reason for index, reason, _ in refused})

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
        is_for_money = limits.leeway or limits.keeps
        earlier = next((cut for cut in cuts if cut < first), last) if is_for_money and first < last else last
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
        if self._limits.keeps:  # the room may be a hundred times the target
            token_limit = min(token_limit, 2 * self._target)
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


def safe_cuts(history: Path, earliest: int) -> Iterator[int]:
    """Every allowed cut, from the one that keeps least back to `earliest`, which is the cut already made.

    Providers refuse a tool result without its call, so a cut is allowed only where no kept message depends on a folded
    one. It falls before a user message, or between two steps of an agent's run.
    """
    earliest_needed = len(history)
    for index in reversed(range(earliest + 1, len(history))):
        message = history[index]
        earliest_needed = min(earliest_needed, index - message.depends_on)
        opens_a_step = message.role is Role.ASSISTANT and history[index - 1].role is not Role.USER
        if earliest_needed == index and (message.role is Role.USER or opens_a_step):
            yield index
    yield earliest


def check_fits(history: Path, checkpoint: Checkpoint, kept_tokens: int, limits: Limits) -> None:
    """The cost of media is a guess, and a guess is no ground for a refusal."""
    shortened = checkpoint.shortened
    guessed = sum(history[index].estimated_tokens for index in checkpoint.kept(len(history)) if index not in shortened)
    if kept_tokens - guessed > limits.ceiling:
        raise CannotFitError(needed=kept_tokens, allowed=limits.ceiling, unit="tokens")


class _Sizes:
    """The sizes of messages during one compression, as it stubs and clips them."""

    def __init__(self, history: Path, shortened: Mapping[int, Shortened], measure: Measure) -> None:
        self.shortened = dict(shortened)
        self._history = history
        self._measure = measure

    def of(self, index: int) -> int:
        whole = self._history[index].tokens
        return min(self.shortened[index].tokens, whole) if index in self.shortened else whole

    def as_stub(self, index: int) -> int:
        return min(self.of(index), self._measure.shortened(index, STUB_CHARACTERS))

    def stub(self, index: int) -> bool:
        """Whether that made it smaller."""
        return self._shorten(index, STUB_CHARACTERS)

    def restore(self, index: int) -> None:
        self.shortened.pop(index, None)

    def clip(self, index: int, tokens: int) -> None:
        """Keep about as much of a message as fits in so many tokens, by bisection. Half a stub is always kept."""
        if self.of(index) <= tokens:
            return
        fits, too_long = STUB_CHARACTERS // 2, max(tokens, 0) * _MOST_CHARACTERS_PER_TOKEN
        while too_long - fits > max(16, fits // 16):
            middle = (fits + too_long) // 2
            if self._measure.shortened(index, middle) <= tokens:
                fits = middle
            else:
                too_long = middle
        self._shorten(index, fits)

    def _shorten(self, index: int, keep: int) -> bool:
        tokens = self._measure.shortened(index, keep)
        is_smaller = tokens < self.of(index)
        if is_smaller:
            self.shortened[index] = Shortened(keep, tokens=tokens)
        return is_smaller


class _Admission:
    """Which of the wanted pins there is room for.

    Room is judged on the smallest prompt that could be sent: the summary, the pins admitted so far, and the last step.
    Any cut that keeps more is then optional, so the choice of a cut can never cost a pin.
    """

    def __init__(
        self, history: Path, limits: Limits, sizes: _Sizes, measure: Measure, *, start: int, last_step: int
    ) -> None:
        self.pins: dict[int, Pin] = {}
        self.allowance_used = 0
        self.refused: dict[int, tuple[Reason, Bound]] = {}  # what should have stayed whole, and cannot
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
            for index in self._limits.excerpted.intersection(wished) - self.pins.keys():
                self._sizes.clip(index, min(self._limits.tokens // 6, _LARGEST_ENDS))
                self._take(index, wished[index], self._sizes.of(index))
            pins = {index: self._measured(index, pin) for index, pin in wished.items() if self._adds_to(index, pin)}
            costs = {index: pin.tokens or self._history[index].tokens for index, pin in pins.items()}
            added = sum(max(0, cost - self._costs.get(index, 0)) for index, cost in costs.items())
            if not pins:
                continue
            room, bound = (added, Bound.WINDOW) if claim is Claim.ALWAYS else self._room_for(claim, pins)
            if added <= room:
                for index, pin in pins.items():
                    self._take(index, pin, costs[index])
                    self._sizes.restore(index)
                if claim not in (Claim.ALWAYS, Claim.BUDGET, Claim.WINDOW):
                    self.allowance_used += added
            elif claim in (Claim.BUDGET, Claim.WINDOW, Claim.ALLOWANCE):
                self.refused.update({index: (pin.reason, bound) for index, pin in pins.items()})
                if claim is Claim.BUDGET:
                    self._admit_excerpt(pins, room)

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

    def _room_for(self, claim: Claim, pins: Mapping[int, Pin]) -> tuple[int, Bound]:
        """The tokens that these pins may add, and what limits them. Negative if they would make too many messages."""
        limits = self._limits
        indexes = sorted({*self._costs, *pins})
        joins = find_joins(self._history, [index for index in indexes if index <= self._last_step], self._start)
        folds = self._last_step > self._start
        if limits.message_count(len(indexes) + added_messages(joins), folds=folds) > limits.messages:
            return -1, Bound.MESSAGES
        room = limits.tokens - sum(self._costs.values()) - gap_tokens(joins)
        if claim is Claim.BUDGET:
            # The task comes even before the summary. The exchange stands beside it.
            is_exchange = any(pin.reason is Reason.EXCHANGE for pin in pins.values())
            summary = limits.summary_tokens if is_exchange else 0
            return room - (max(summary, _SMALLEST_SUMMARY) if folds else 0), Bound.BUDGET
        room -= limits.summary_tokens + self._last_step_reserve
        if claim is Claim.WINDOW:
            return room + limits.leeway, Bound.WINDOW
        allowance = limits.pin_tokens // 4 if claim is Claim.FIRST_SHARE else limits.pin_tokens
        return min((room, Bound.BUDGET), (allowance - self.allowance_used, Bound.ALLOWANCE))

    def _admit_excerpt(self, pins: Mapping[int, Pin], room: int) -> None:
        """The start and the end of a message are worth more than nothing: a long reply ends in its question."""
        if any(pin.form is not Form.WHOLE for pin in pins.values()):
            return
        if self._limits.leeway and min(pins) >= self._last_step:
            return  # the last step is clipped only to fit the window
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
