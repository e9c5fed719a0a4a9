"""Decides what to forward, what to shorten and what to fold. The proxy, preview and replay all plan here."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from context_proxy.history.content import RESULTS, Role
from context_proxy.history.messages import Message
from context_proxy.planning.budget import Limits
from context_proxy.planning.checkpoint import Checkpoint, Shortened
from context_proxy.planning.cuts import Cut, safe_cuts

Measure = Callable[[int, int], int]
"""The tokens of the message at an index, once its texts are cut down to so many characters."""

BULKY_TOKENS = 200
STUB_CHARACTERS = 160
SMALLEST_SUMMARY = 24
CARRIED_OVERHEAD = 12


class CannotFitError(Exception):
    def __init__(self, needed: int, allowed: int, unit: str) -> None:
        self.needed, self.allowed, self.unit = needed, allowed, unit


def hold(history: Sequence[Message], previous: Checkpoint, limits: Limits) -> Checkpoint | None:
    """The previous layout carried on to this history, or None when a limit is passed and it is time to compress."""
    current = _advance(history, previous)
    # A layout is given up only when the whole history fits with room to spare, or calibration could flip it to and fro.
    room = limits.tokens * 0.9 if previous.altered else limits.tokens
    if current.original <= room and len(history) + limits.system_messages <= limits.messages:
        return Checkpoint(len(history), current.original, scale=previous.scale)
    if _is_starved(current, limits) and len(history) > previous.length:
        return None
    return current if current.altered and min(headroom(history, current, limits)) >= 0 else None


def compress(
    history: Sequence[Message], previous: Checkpoint, limits: Limits, measure: Measure, prepared: Collection[int] = ()
) -> Checkpoint:
    """A layout that reaches the target in one step. `prepared` are cuts whose summaries exist or are on their way.

    The spans of the result still end at the previous cut: the summary tree covers the rest.
    """
    current = _advance(history, previous)
    if not history:
        if limits.ceiling < 0:
            raise CannotFitError(0, limits.ceiling, "tokens")
        return current
    planned = _Compression(history, current, limits, measure).run(prepared)
    same = (planned.cut, planned.shortened) == (current.cut, current.shortened)
    relieved = _is_starved(current, limits) and planned.summary_limit > 2 * current.summary_limit
    return current if same and not relieved and occupied(history, current) <= limits.tokens else planned


def is_near(history: Sequence[Message], current: Checkpoint, limits: Limits, growth: int) -> bool:
    """Whether the next compression is close enough to prepare. `growth` is the tokens that the last turn added."""
    return any(_expected_growth(history, current, limits, growth))


def foresee(
    history: Sequence[Message],
    current: Checkpoint,
    limits: Limits,
    measure: Measure,
    prepared: Collection[int],
    growth: int,
) -> Checkpoint:
    """The layout that the next compression is likely to want, so that its summaries can be made now."""
    ahead = _expected_growth(history, current, limits, growth)
    return _Compression(history, _advance(history, current), limits, measure, ahead).run(prepared)


def occupied(history: Sequence[Message], layout: Checkpoint) -> int:
    """The most tokens that a layout can take, however long its summary turns out."""
    return layout.kept_tokens(history) + layout.summary_limit + _carried_tokens(history, layout.carried)


def headroom(history: Sequence[Message], layout: Checkpoint, limits: Limits) -> tuple[int, int]:
    """Tokens and messages left before the next compression."""
    tokens = limits.tokens - occupied(history, layout)
    if layout.altered and (latest := layout.latest_user(history)) is not None:
        used = layout.recalled[latest].tokens if latest in layout.recalled else 0
        tokens -= max(0, _recall_reserve(layout.tokens_of(history[latest]) - used, limits) - used)
    kept = len(history) - layout.cut + (layout.pinned is not None)
    return tokens, limits.messages - _message_count(kept, layout.cut, limits)


def _expected_growth(history: Sequence[Message], current: Checkpoint, limits: Limits, growth: int) -> tuple[int, int]:
    """What the history will have gained when it passes a limit; zero for a limit that is still far off."""
    tokens, messages = headroom(history, current, limits)
    target = limits.compress_to * (limits.tokens - limits.recall)
    near = max(min(limits.tokens * 0.12, target / 3), min(growth * 1.5, limits.tokens / 4))
    return max(tokens, 0) + growth // 2 + 1 if tokens < near else 0, max(messages, 0) + 1 if messages < 2 else 0


def _advance(history: Sequence[Message], previous: Checkpoint) -> Checkpoint:
    """Count the new messages in, and withdraw the passages of earlier questions where that is the cheaper choice.

    Withdrawing rewrites the provider's cache from that point, so passages followed by a longer run of tool steps stay.
    """
    recalled = previous.recalled
    if recalled and (latest := previous.latest_user(history)) not in recalled:
        last = max(recalled)
        steps = history[max(last + 1, previous.cut) : latest]
        if sum(node.tokens for node in steps) <= recalled[last].tokens or all(n.role not in RESULTS for n in steps):
            recalled = {index: passages for index, passages in recalled.items() if index != last}
    original = previous.original + sum([node.tokens for node in history[previous.length :]])
    return replace(previous, length=len(history), original=original, recalled=recalled)


def _is_starved(layout: Checkpoint, limits: Limits) -> bool:
    """Whether a large question squeezed the summary, which should get its room back at the first chance."""
    return layout.cut > 0 and layout.summary_limit < limits.summary // 2


def _recall_reserve(question: int, limits: Limits) -> int:
    return max(0, min(limits.recall, (limits.tokens - limits.summary - question) * 2 // 3))


def _message_count(kept: int, cut: int, limits: Limits) -> int:
    return limits.system_messages + kept + (cut > 0 and limits.summary_is_message)


def _carried_tokens(history: Sequence[Message], carried: Sequence[int]) -> int:
    return sum(history[index].tokens + CARRIED_OVERHEAD for index in carried)


class _Compression:
    """One run of the planner: stub old tool results, clip giants, choose a cut, then squeeze if that was not enough."""

    def __init__(
        self,
        history: Sequence[Message],
        previous: Checkpoint,
        limits: Limits,
        measure: Measure,
        ahead: tuple[int, int] = (0, 0),
    ) -> None:
        self.history, self.previous, self.limits, self.measure = history, previous, limits, measure
        self.latest = previous.latest_user(history)
        self.question = 0 if self.latest is None else history[self.latest].tokens
        self.protected_index = self.latest  # the message that may not be shortened
        if self.latest is not None and history[self.latest].role is Role.MIXED:
            self.question, self.protected_index = (
                measure(self.latest, STUB_CHARACTERS),
                None,
            )  # only its results can be cut
        self.shortened = dict(previous.shortened)
        self.stubbed: list[int] = []
        self.room = limits.tokens - _recall_reserve(self.question, limits)
        self.target = int(self.room * limits.compress_to) - ahead[0]
        self.message_target = int(limits.messages * limits.compress_to) - ahead[1]
        self.ahead = ahead
        self.least = next(safe_cuts(history, previous, self._size))
        self.folding_cost = limits.summary + _carried_tokens(history, self._carried(self.least.at, limits.tokens // 4))
        self.recent = self._recent()

    def run(self, prepared: Collection[int]) -> Checkpoint:
        cut = self._choose(prepared)
        count = _message_count(cut.messages, cut.at, self.limits)
        if count > self.limits.messages and not any(self.ahead):
            raise CannotFitError(count, self.limits.messages, "messages")
        layout = replace(self.previous, cut=cut.at, pinned=cut.pinned, recalled={})
        kept = layout.kept(len(self.history))
        self._restore_stubs(cut, set(kept))
        tokens = self._squeeze(kept, self.folding_cost if cut.at else 0)
        # What must be kept word for word comes first, then standing instructions, then the summary.
        left = self.limits.tokens - tokens
        if left < SMALLEST_SUMMARY:
            left = min(self.limits.ceiling - tokens, SMALLEST_SUMMARY)
        carried = self._carried(cut.at, min(self.limits.tokens // 4, left - SMALLEST_SUMMARY))
        left -= _carried_tokens(self.history, carried)
        summary = min(max(self.limits.summary, SMALLEST_SUMMARY), left) if cut.at and left >= SMALLEST_SUMMARY else 0
        shortened = {index: self.shortened[index] for index in kept if index in self.shortened}
        return replace(layout, shortened=shortened, carried=carried, summary_limit=summary)

    def _choose(self, prepared: Collection[int]) -> Cut:
        cuts: list[Cut] = []
        for cut in safe_cuts(self.history, self.previous, self._trimmed_size):
            if cuts and (cut.tokens - self._pin_size(cut) > self.room or cut.messages > self.limits.messages + 1):
                break
            cuts.append(cut)
        fitting = [cut for cut in cuts if self._within(cut, 0)] or cuts[:1]
        best = fitting[-1]
        if best.at == self.previous.cut and self._within(best, 0):
            return best
        ready = [cut for cut in fitting if cut.at in prepared][-1:]
        slack = 0.25 if any(self.ahead) else 0.6  # a smaller step is better than making the client wait for a summary
        ready += [cut for cut in cuts if cut.at in prepared and self._within(cut, slack)]
        if ready:
            return ready[0]
        if best.at == self.latest:
            # The reply that the question answers is worth overshooting the target for.
            before = [cut for cut in cuts if cut.at < best.at][:1]
            return before[0] if before and self._within(before[0], 0.5) else best
        whole_turns = [cut for cut in fitting if cut.pinned is None and cut.tokens >= best.tokens / 2]
        return whole_turns[-1] if whole_turns else best

    def _within(self, cut: Cut, slack: float) -> bool:
        """Whether a cut meets the target, stretched by `slack` of the way to the limit."""
        tokens = self.target + slack * (self.room - self.ahead[0] - self.target)
        messages = self.message_target + slack * (self.limits.messages - self.ahead[1] - self.message_target)
        size = cut.tokens + (self.folding_cost if cut.at else 0)
        return size <= tokens and _message_count(cut.messages, cut.at, self.limits) <= messages

    def _size(self, index: int) -> int:
        return self.shortened[index].tokens if index in self.shortened else self.history[index].tokens

    def _pin_size(self, cut: Cut) -> int:
        return 0 if cut.pinned is None else self._size(cut.pinned)

    def _recent(self) -> int:
        """Tool results from this index on are too fresh to stub."""
        index, tokens = self.least.at, self.least.tokens
        while index > self.previous.cut and (tokens := tokens + self._size(index - 1)) < self.target // 3:
            index -= 1
        return index

    def _trimmed_size(self, index: int) -> int:
        size = self._size(index)
        if index == self.protected_index or index >= self.least.at:
            return size
        if size > self.room - self.folding_cost:
            self._clip(index, (self.target - self.folding_cost - self.least.tokens) // 2)
            return self._size(index)
        bulky = self.history[index].role in RESULTS and size > BULKY_TOKENS and index < self.recent
        if bulky and self._shorten(index, STUB_CHARACTERS):
            self.stubbed.append(index)
        return self._size(index)

    def _restore_stubs(self, cut: Cut, kept: set[int]) -> None:
        """Give back the newest results that the target has room for after all."""
        spare = self.target - cut.tokens - (self.folding_cost if cut.at else 0)
        for index in self.stubbed:
            if index in kept and index not in self.previous.shortened:
                spare -= self.history[index].tokens - self._size(index)
                if spare < 0:
                    return
                del self.shortened[index]

    def _squeeze(self, kept: list[int], folding_cost: int) -> int:
        """When even the last step is too large, its messages share what the latest user message leaves."""
        if sum(map(self._size, kept)) + folding_cost > self.limits.tokens:
            others = sorted((index for index in kept if index != self.protected_index), key=self._size)
            left = (self.room - folding_cost - self.question) * 3 // 4
            for place, index in enumerate(others):
                self._clip(index, left // (len(others) - place))
                left -= self._size(index)
        tokens = sum(map(self._size, kept))
        # The cost of media is a guess, and a guess is no ground for a refusal.
        guessed = sum(self.history[index].estimated for index in kept if index not in self.shortened)
        if tokens - guessed > self.limits.ceiling and not any(self.ahead):
            raise CannotFitError(tokens, self.limits.ceiling, "tokens")
        return tokens

    def _clip(self, index: int, tokens: int) -> None:
        """Keep about as much of a message as fits in so many tokens, and never less than a stub."""
        if self._size(index) <= tokens:
            return
        low, high = STUB_CHARACTERS // 2, max(tokens, 0) * 8
        while high - low > max(16, low // 16):
            middle = (low + high) // 2
            low, high = (middle, high) if self.measure(index, middle) <= tokens else (low, middle)
        self._shorten(index, low)

    def _shorten(self, index: int, keep: int) -> bool:
        tokens = self.measure(index, keep)
        if smaller := tokens < self._size(index):
            self.shortened[index] = Shortened(keep, tokens)
        return smaller

    def _carried(self, cut: int, allowance: int) -> tuple[int, ...]:
        """The folded system messages that are repeated word for word: each text once, the newest first."""
        folded = [node.depth for node in self.history[self.previous.cut : cut] if node.role is Role.SYSTEM]
        chosen: dict[bytes, int] = {}
        for index in reversed([*self.previous.carried, *folded]):
            cost = _carried_tokens(self.history, [index])
            if self.history[index].payload not in chosen and cost <= allowance:
                chosen[self.history[index].payload] = index
                allowance -= cost
        return tuple(sorted(chosen.values()))
