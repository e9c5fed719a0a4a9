"""What is believed of a model, and how a refusal changes that. A belief may make a prompt smaller, but only a window
that someone has named, and a count that the provider made of this very request, may get it refused."""

from typing import NamedTuple

from context_proxy.planning.budget import SCALE_RANGE, Window, prompt_room
from context_proxy.providers.refusals import Overflow, Quirk

SMALLEST_WINDOW = 64


class ModelProfile(NamedTuple):
    named: Window | None = None  # by the settings, the model table or the provider
    guess: int | None = None  # a smaller window, from refusals that had no numbers
    quirks: frozenset[Quirk] = frozenset()
    scale: float | None = None
    measured: bool = False  # the scale comes from the provider's count of this request

    @property
    def window(self) -> Window | None:
        return Window(self.guess) if self.guess and not (self.named and self.named.tokens < self.guess) else self.named

    def room(self, max_tokens: int | None, cap: int | None) -> tuple[int, int]:
        """The budget for the whole prompt, and the size past which it is refused."""
        budget, ceiling = prompt_room(self.window, max_tokens, cap, self.scale)
        if self.guess or not (self.measured or self.scale is None or self.scale <= 1):
            ceiling = prompt_room(self.named, max_tokens, cap, self.scale if self.measured else None)[1]
        return budget, ceiling

    def placement(self, configured: str) -> str:
        if Quirk.NO_SYSTEM in self.quirks:
            return "user"
        return "merged" if Quirk.ONE_SYSTEM in self.quirks and configured == "system" else configured

    def after_quirk(self, quirk: Quirk) -> "ModelProfile":
        """A template that also refuses the merged message takes no system message at all."""
        again = quirk is Quirk.ONE_SYSTEM and quirk in self.quirks
        return self._replace(quirks=self.quirks | {Quirk.NO_SYSTEM if again else quirk})

    def after_overflow(self, overflow: Overflow, forwarded: int, max_tokens: int | None) -> "ModelProfile":
        """Take the provider's numbers. Where they are missing, or explain nothing, aim well below what was refused."""
        known, size = self, overflow.window or 0
        named = Window(size, overflow.input_only) if size >= SMALLEST_WINDOW else None
        if named and (not self.named or named < self.named):
            known = known._replace(named=named)
        if overflow.prompt and overflow.prompt > forwarded * (self.scale or 1):
            scale = min(round(overflow.prompt / forwarded + 0.001, 3), SCALE_RANGE[1])
            known = known._replace(scale=scale, measured=True)
        if known != self and forwarded > known.room(max_tokens, None)[0]:
            return known
        reply_too_long = named and forwarded * (known.scale or 1) + (max_tokens or 0) > named.tokens and known != self
        if reply_too_long or (named and 0 < (overflow.prompt or 0) < named.tokens):
            return known  # the prompt fits, so it is max_tokens that was refused
        if named and (scale := (known.scale or 1) * 1.3) <= SCALE_RANGE[1]:
            at_least = (named.tokens - named.reserve(max_tokens)) / forwarded * 1.1
            return known._replace(scale=round(min(max(scale, at_least), SCALE_RANGE[1]), 3), measured=False)
        refused = forwarded * (known.scale or 1) + (max_tokens or 0)
        guess = int(refused * (0.55 if self.guess else 0.8))
        return known._replace(guess=guess) if guess >= SMALLEST_WINDOW else known
