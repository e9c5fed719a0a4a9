"""What is believed of a model, and how a refusal changes that."""

from typing import NamedTuple

from context_proxy.core.budget import SCALE_RANGE, Window, prompt_room
from context_proxy.core.refusals import Overflow, Quirk

SMALLEST_WINDOW = 64


class Knowledge(NamedTuple):
    window: Window | None = None
    quirks: frozenset[Quirk] = frozenset()
    scale: float | None = None
    guessed: bool = False  # no provider has named this window

    def placement(self, configured: str) -> str:
        if Quirk.NO_SYSTEM in self.quirks:
            return "user"
        return "merged" if Quirk.ONE_SYSTEM in self.quirks and configured == "system" else configured

    def after_quirk(self, quirk: Quirk) -> "Knowledge":
        """A template that also refuses the merged message takes no system message at all."""
        again = quirk is Quirk.ONE_SYSTEM and quirk in self.quirks
        return self._replace(quirks=self.quirks | {Quirk.NO_SYSTEM if again else quirk})

    def after_overflow(self, overflow: Overflow, forwarded: int, max_tokens: int | None) -> "Knowledge":
        """Take the provider's numbers. Where they are missing, or explain nothing, aim well below what was refused."""
        known = self
        size = overflow.window or 0
        named = Window(size, overflow.input_only) if size >= SMALLEST_WINDOW else None
        if named and (not self.window or self.guessed or named < self.window):
            known = known._replace(window=named, guessed=False)
        if overflow.prompt and overflow.prompt > forwarded * (self.scale or 1):
            known = known._replace(scale=min(round(overflow.prompt / forwarded + 0.001, 3), SCALE_RANGE[1]))
        if forwarded > prompt_room(known.window, max_tokens, None, known.scale)[0] and known != self:
            return known
        if named and overflow.prompt and overflow.prompt < named.tokens:
            return known  # the prompt fits, so it is max_tokens that was refused
        if named and (scale := (known.scale or 1) * 1.3) <= SCALE_RANGE[1]:
            at_least = (named.tokens - named.reserve(max_tokens)) / forwarded * 1.1
            return known._replace(scale=round(min(max(scale, at_least), SCALE_RANGE[1]), 3))
        guess = int(forwarded * (known.scale or 1) * (0.5 if self.guessed else 0.7))
        return known._replace(window=Window(guess, True), guessed=True) if guess >= SMALLEST_WINDOW else known
