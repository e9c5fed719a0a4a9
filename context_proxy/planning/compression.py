"""One compression: from a history that is over its limits to a checkpoint that is well under them.

1. Walk back from the newest message over the allowed cuts. On the way, old tool results are stubbed, and a message that
   is larger than the whole room is clipped.
2. Choose the cut that keeps most and still meets the target, but prefer one whose summaries are ready.
3. Give back the newest stubbed results that there is room for after all.
4. If even the last step is too large, clip its messages.
5. Share what is left between carried system messages and the summary.
"""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import NamedTuple

from context_proxy.history.content import RESULT_ROLES, Role
from context_proxy.history.messages import Path
from context_proxy.planning.budget import Limits
from context_proxy.planning.checkpoint import Checkpoint, Shortened, carried_tokens
from context_proxy.planning.cuts import Cut, safe_cuts

Measure = Callable[[int, int], int]
"""The tokens of the message at an index, once its texts are cut down to so many characters."""

BULKY_TOKENS = 200  # a smaller tool result is not worth a stub
STUB_CHARACTERS = 160
SMALLEST_SUMMARY = 24
_MOST_CHARACTERS_PER_TOKEN = 8

# How far past the target a cut may be, as a share of the way to the limit.
_SLACK_FOR_A_READY_SUMMARY = 0.6  # a smaller step is better than making the client wait
_SLACK_WHEN_FORESEEING = 0.25  # nobody is waiting yet
_SLACK_FOR_THE_LAST_REPLY = 0.5


class Growth(NamedTuple):
    tokens: int = 0
    messages: int = 0


class CannotFitError(Exception):
    def __init__(self, *, needed: int, allowed: int, unit: str) -> None:
        self.needed = needed
        self.allowed = allowed
        self.unit = unit


class Compression:
    """With a `growth`, it plans for the history as it will be once it has grown by that much, and never refuses."""

    def __init__(
        self, history: Path, previous: Checkpoint, limits: Limits, measure: Measure, growth: Growth | None = None
    ) -> None:
        self._history = history
        self._previous = previous
        self._limits = limits
        self._measure = measure
        self._growth = growth or Growth()
        self._foreseeing = any(self._growth)
        self._shortened = dict(previous.shortened)
        self._stubbed: list[int] = []  # newest first

        self._latest = previous.latest_user_message(history)
        self._protected_index = self._latest  # the message that may not be shortened
        self._question_tokens = 0 if self._latest is None else history[self._latest].tokens
        if self._latest is not None and history[self._latest].role is Role.MIXED:
            # Shortening a mixed message cuts only its tool results, and leaves the person's words.
            self._protected_index = None
            self._question_tokens = measure(self._latest, STUB_CHARACTERS)

        self._room = limits.tokens - limits.recall_reserve(self._question_tokens)
        self._target = int(self._room * limits.compress_to) - self._growth.tokens
        self._message_target = int(limits.messages * limits.compress_to) - self._growth.messages
        self._last_step = next(safe_cuts(history, previous, self._size))  # the least that can be kept
        carried = self._choose_carried(self._last_step.at, limits.tokens // 4)
        self._folding_cost = limits.summary_tokens + carried_tokens(history, carried)
        self._first_fresh = self._find_first_fresh()

    def run(self, prepared_cuts: Collection[int]) -> Checkpoint:
        limits = self._limits
        cut = self._choose_cut(prepared_cuts)
        messages = limits.message_count(cut.messages, cut.at)
        if messages > limits.messages and not self._foreseeing:
            raise CannotFitError(needed=messages, allowed=limits.messages, unit="messages")

        checkpoint = replace(self._previous, cut=cut.at, pinned=cut.pinned, recalled={})
        kept = checkpoint.kept(len(self._history))
        self._restore_stubs(cut, set(kept))
        tokens = self._squeeze(kept, self._summary_cost(cut))

        # What must be kept word for word comes first, then standing instructions, then the summary.
        left = limits.tokens - tokens
        if left < SMALLEST_SUMMARY:
            left = min(limits.ceiling - tokens, SMALLEST_SUMMARY)
        carried = self._choose_carried(cut.at, min(limits.tokens // 4, left - SMALLEST_SUMMARY))
        left -= carried_tokens(self._history, carried)
        summary_limit = 0
        if cut.at and left >= SMALLEST_SUMMARY:
            summary_limit = min(max(limits.summary_tokens, SMALLEST_SUMMARY), left)
        shortened = {index: self._shortened[index] for index in kept if index in self._shortened}
        return replace(checkpoint, shortened=shortened, carried=carried, summary_limit=summary_limit)

    # Choosing the cut.

    def _choose_cut(self, prepared_cuts: Collection[int]) -> Cut:
        cuts = self._candidate_cuts()  # from the one that keeps least
        on_target = [cut for cut in cuts if self._meets_target(cut)] or cuts[:1]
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

        if best.at == self._latest:
            # The reply that the question answers is worth overshooting the target for.
            earlier = [cut for cut in cuts if cut.at < best.at]
            if earlier and self._meets_target(earlier[0], _SLACK_FOR_THE_LAST_REPLY):
                return earlier[0]
            return best
        between_turns = [cut for cut in on_target if cut.pinned is None and cut.tokens >= best.tokens / 2]
        return between_turns[-1] if between_turns else best

    def _candidate_cuts(self) -> list[Cut]:
        cuts: list[Cut] = []
        for cut in safe_cuts(self._history, self._previous, self._size_after_trimming):
            # An earlier cut may no longer need the pin, so the pin is no reason to stop.
            pin_tokens = 0 if cut.pinned is None else self._size(cut.pinned)
            past_the_limits = cut.tokens - pin_tokens > self._room or cut.messages > self._limits.messages + 1
            if cuts and past_the_limits:
                break
            cuts.append(cut)
        return cuts

    def _meets_target(self, cut: Cut, slack: float = 0) -> bool:
        token_limit = self._room - self._growth.tokens
        message_limit = self._limits.messages - self._growth.messages
        tokens = self._target + slack * (token_limit - self._target)
        messages = self._message_target + slack * (message_limit - self._message_target)
        return (
            cut.tokens + self._summary_cost(cut) <= tokens
            and self._limits.message_count(cut.messages, cut.at) <= messages
        )

    def _summary_cost(self, cut: Cut) -> int:
        return self._folding_cost if cut.at else 0

    def _choose_carried(self, cut: int, allowance: int) -> tuple[int, ...]:
        """The folded system messages that are repeated word for word: each text once, the newest first."""
        folded = self._history[self._previous.cut : cut]
        candidates = [*self._previous.carried, *(message.index for message in folded if message.role is Role.SYSTEM)]
        by_payload: dict[bytes, int] = {}
        for index in reversed(candidates):
            payload = self._history[index].payload
            cost = carried_tokens(self._history, (index,))
            if payload not in by_payload and cost <= allowance:
                by_payload[payload] = index
                allowance -= cost
        return tuple(sorted(by_payload.values()))

    # Shortening messages.

    def _size(self, index: int) -> int:
        if index in self._shortened:
            return self._shortened[index].tokens
        return self._history[index].tokens

    def _find_first_fresh(self) -> int:
        """The newest messages, up to a third of the target, are too fresh to stub."""
        index, tokens = self._last_step.at, self._last_step.tokens
        while index > self._previous.cut:
            tokens += self._size(index - 1)
            if tokens >= self._target // 3:
                break
            index -= 1
        return index

    def _size_after_trimming(self, index: int) -> int:
        size = self._size(index)
        if index == self._protected_index or index >= self._last_step.at:
            return size
        if size > self._room - self._folding_cost:
            self._clip(index, (self._target - self._folding_cost - self._last_step.tokens) // 2)
        elif self._history[index].role in RESULT_ROLES and size > BULKY_TOKENS and index < self._first_fresh:
            self._shorten(index, STUB_CHARACTERS)
            if self._size(index) < size:
                self._stubbed.append(index)
        return self._size(index)

    def _restore_stubs(self, cut: Cut, kept: set[int]) -> None:
        spare = self._target - cut.tokens - self._summary_cost(cut)
        for index in self._stubbed:
            if index in kept and index not in self._previous.shortened:
                spare -= self._history[index].tokens - self._size(index)
                if spare < 0:
                    return
                del self._shortened[index]

    def _squeeze(self, kept: list[int], summary_cost: int) -> int:
        """When even the last step is too large, its messages share what the latest user message leaves."""
        if sum(map(self._size, kept)) + summary_cost > self._limits.tokens:
            smallest_first = sorted((index for index in kept if index != self._protected_index), key=self._size)
            left = (self._room - summary_cost - self._question_tokens) * 3 // 4  # a quarter is for the next step
            for place, index in enumerate(smallest_first):
                self._clip(index, left // (len(smallest_first) - place))
                left -= self._size(index)
        tokens = sum(map(self._size, kept))
        # The cost of media is a guess, and a guess is no ground for a refusal.
        guessed = sum(self._history[index].estimated_tokens for index in kept if index not in self._shortened)
        if tokens - guessed > self._limits.ceiling and not self._foreseeing:
            raise CannotFitError(needed=tokens, allowed=self._limits.ceiling, unit="tokens")
        return tokens

    def _clip(self, index: int, tokens: int) -> None:
        """Keep about as much of a message as fits in so many tokens, by bisection. Half a stub is always kept."""
        if self._size(index) <= tokens:
            return
        fits, too_long = STUB_CHARACTERS // 2, max(tokens, 0) * _MOST_CHARACTERS_PER_TOKEN
        while too_long - fits > max(16, fits // 16):
            middle = (fits + too_long) // 2
            if self._measure(index, middle) <= tokens:
                fits = middle
            else:
                too_long = middle
        self._shorten(index, fits)

    def _shorten(self, index: int, keep: int) -> None:
        tokens = self._measure(index, keep)
        if tokens < self._size(index):
            self._shortened[index] = Shortened(keep, tokens)
