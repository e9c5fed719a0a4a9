"""The sizes of messages during one compression, as it shortens them."""

from collections.abc import Mapping
from typing import Protocol

from context_proxy.history.message import Path
from context_proxy.planning.checkpoint import Pin, Shortened

STUB_CHARACTERS = 160
_MOST_CHARACTERS_PER_TOKEN = 8


class Measure(Protocol):
    """Counts a message as it would be forwarded. The planner itself knows no protocol."""

    def shortened(self, index: int, keep: int) -> int:
        """The tokens of the message at an index, once its texts are cut down to so many characters."""

    def pinned(self, index: int, pin: Pin) -> int:
        """Its tokens in that pin's form."""


class Sizes:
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
            self.shortened[index] = Shortened(keep, tokens)
        return is_smaller
