"""What is believed of a model, and how a refusal changes that.

Any belief may make a prompt smaller. But the proxy refuses a request only on firm ground: a window that the settings,
the model table or the provider has named, and a count that the provider made of this very request.
"""

from msgspec import Struct

from context_proxy.immutable import replace
from context_proxy.planning.budget import LARGEST_SCALE, TEXT_BYTES_PER_TOKEN, Caps, PromptRoom, Window, prompt_room
from context_proxy.providers.refusals import BrokenRule, Overflow, Quirk, RefusedFields, TooManyBytes, TooManyImages

SMALLEST_WINDOW = 64

# With no numbers to go by, each refusal shrinks the prompt by a large step, so that a few attempts are enough.
_FIRST_GUESS_SHARE = 0.8
_LATER_GUESS_SHARE = 0.55
_SCALE_STEP = 1.3
# The real cap is below what was refused, so a guess at this share of that gives away a quarter of it at most.
_CAP_GUESS_SHARE = 0.75


class ModelProfile(Struct, frozen=True):
    named_window: Window | None = None
    guessed_window: int | None = None  # a smaller one, from refusals that had no numbers
    quirks: frozenset[Quirk] = frozenset()
    caps: Caps = Caps()
    longest_reply: int | None = None  # from a refusal of a bridged request
    scale: float | None = None  # the provider's count over ours
    scale_is_measured: bool = False  # it comes from the provider's count of this request
    from_echo: bool = False  # some of this rests on words that the request itself held, so it must not be kept

    @property
    def window(self) -> Window | None:
        """The window to plan for."""
        named, guessed = self.named_window, self.guessed_window
        if guessed and (named is None or guessed <= named.tokens):
            return Window(guessed)
        return named

    @property
    def measured_scale(self) -> float | None:
        return self.scale if self.scale_is_measured else None

    def room(self, max_tokens: int | None, cap: int | None) -> PromptRoom:
        room = prompt_room(self.window, max_tokens, cap, self.scale)
        scale_is_a_belief = not self.scale_is_measured and (self.scale or 1) > 1
        if self.guessed_window or scale_is_a_belief:
            firm = prompt_room(self.named_window, max_tokens, cap, self.measured_scale)
            room = PromptRoom(budget=room.budget, ceiling=firm.ceiling)
        if self.caps.size:  # text alone can pass a cap on bytes, and only folding makes that smaller
            room = room._replace(budget=min(room.budget, self.caps.size // TEXT_BYTES_PER_TOKEN))
        return room

    def after_broken_rule(self, refusal: BrokenRule) -> "ModelProfile":
        quirk = refusal.quirk
        if quirk is Quirk.ONE_SYSTEM and quirk in self.quirks:
            quirk = Quirk.NO_SYSTEM  # it refused the merged message too
        return replace(self, quirks=self.quirks | {quirk}, from_echo=self.from_echo or refusal.echoed)

    def after_refused_fields(self, refusal: RefusedFields) -> "ModelProfile":
        """This very profile if it allows for the refusal already."""
        quirks = self.quirks | {Quirk.NO_REASONING} if refusal.reasoning else self.quirks
        longest_reply = refusal.longest_reply or self.longest_reply
        if (quirks, longest_reply) == (self.quirks, self.longest_reply):
            return self
        return replace(self, quirks=quirks, longest_reply=longest_reply, from_echo=self.from_echo or refusal.echoed)

    def after_too_many_images(self, refusal: TooManyImages, *, sent: int) -> "ModelProfile":
        most, is_doubtful = refusal.most, refusal.echoed
        if most is None or most >= sent:
            # A stated cap that was not reached counts something else too, such as the pages of documents.
            is_doubtful = is_doubtful or most is not None
            most = int(sent * _CAP_GUESS_SHARE)
        return replace(self, caps=self.caps._replace(images=most), from_echo=self.from_echo or is_doubtful)

    def after_too_many_bytes(self, refusal: TooManyBytes, *, sent: int) -> "ModelProfile":
        most = int(min(sent, self.caps.size or sent) * _CAP_GUESS_SHARE)
        return replace(self, caps=self.caps._replace(size=most), from_echo=self.from_echo or refusal.echoed)

    def after_overflow(self, overflow: Overflow, *, forwarded: int, max_tokens: int | None) -> "ModelProfile":
        """Take the provider's numbers. Where they are missing, or explain nothing, aim well below what was refused."""
        stated = None
        if overflow.window and overflow.window >= SMALLEST_WINDOW:
            stated = Window(overflow.window, overflow.input_only)
        informed = self._with_numbers(stated, overflow.prompt, forwarded)
        if informed != self and informed._explains(stated, forwarded, max_tokens):
            result = informed
        elif stated and overflow.prompt and overflow.prompt < stated.tokens:
            result = informed  # the prompt fits, so it is max_tokens that was refused
        else:
            result = informed._aiming_lower(stated, forwarded, max_tokens)
        return replace(result, from_echo=self.from_echo or overflow.echoed)

    def _with_numbers(self, stated: Window | None, prompt: int | None, forwarded: int) -> "ModelProfile":
        profile = self
        if stated and (self.named_window is None or stated < self.named_window):
            profile = replace(profile, named_window=stated)
        if prompt and prompt > forwarded * (self.scale or 1):
            scale = min(round(prompt / forwarded + 0.001, 3), LARGEST_SCALE)  # rounded up
            profile = replace(profile, scale=scale, scale_is_measured=True)
        return profile

    def _explains(self, stated: Window | None, forwarded: int, max_tokens: int | None) -> bool:
        """Whether the refused request would not have been sent like that under this profile."""
        if forwarded > self.room(max_tokens, None).budget:
            return True
        return stated is not None and self._with_reply(forwarded, max_tokens) > stated.tokens

    def _aiming_lower(self, stated: Window | None, forwarded: int, max_tokens: int | None) -> "ModelProfile":
        scale = (self.scale or 1) * _SCALE_STEP
        if stated and scale <= LARGEST_SCALE:
            # The window is right, so it is our count that is too low.
            overflowing_scale = (stated.tokens - stated.reserve(max_tokens)) / forwarded
            scale = min(max(scale, overflowing_scale * 1.1), LARGEST_SCALE)
            return replace(self, scale=round(scale, 3), scale_is_measured=False)
        share = _LATER_GUESS_SHARE if self.guessed_window else _FIRST_GUESS_SHARE
        guess = int(self._with_reply(forwarded, max_tokens) * share)
        return replace(self, guessed_window=guess) if guess >= SMALLEST_WINDOW else self

    def _with_reply(self, forwarded: int, max_tokens: int | None) -> float:
        return forwarded * (self.scale or 1) + (max_tokens or 0)
