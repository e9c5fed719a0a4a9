"""What refusals have shown of a model: its window, caps and quirks, shared by all replicas for an hour.

A refusal alone proves little, and what is learned here applies to every tenant. So it is kept only once a request that
acted on it has been answered.
"""

from cachetools import TTLCache

from context_proxy.errors import StoreError
from context_proxy.planning.budget import Caps, Window
from context_proxy.providers.model_profile import ModelProfile
from context_proxy.providers.refusals import Quirk
from context_proxy.providers.routes import Providers
from context_proxy.providers.upstream import Caller, Target
from context_proxy.store.driver import Store
from context_proxy.store.leases import read_limits, write_limit
from context_proxy.telemetry.logs import DegradedMode, Observer

REMEMBERED_SECONDS = 3600

# The stored names, besides those of the quirks.
_WINDOW = "window"  # a negative number where it caps the input alone
_GUESS = "guess"
_IMAGES = "images"
_BYTES = "bytes"
_LONGEST_REPLY = "longest_reply"


class LearnedLimits:
    def __init__(self, store: Store, providers: Providers, observer: Observer) -> None:
        self._store = store
        self._providers = providers
        self._observer = observer
        self._unshared: TTLCache[str, dict[str, int]] = TTLCache(1024, REMEMBERED_SECONDS)  # while the store was down

    async def profile(self, target: Target, caller: Caller, *, ask_upstream: bool = True) -> ModelProfile:
        """All that is known of a model before a request is sent."""
        window = await self._providers.window(target, ask_upstream, caller)
        learned = dict(self._unshared.get(target.subject, {}))
        try:
            learned |= await read_limits(self._store, target.subject)
        except StoreError as error:
            self._observer.degraded(DegradedMode.STORE, "", f"{error.message} Learned windows cannot be read.")
        if not learned:
            return ModelProfile(named_window=window)
        if _WINDOW in learned:
            learned_window = Window(abs(learned[_WINDOW]), input_only=learned[_WINDOW] < 0)
            window = min(window or learned_window, learned_window)
        quirks = frozenset(quirk for quirk in Quirk if quirk.value in learned)
        caps = Caps(images=learned.get(_IMAGES), size=learned.get(_BYTES))
        return ModelProfile(
            named_window=window,
            guessed_window=learned.get(_GUESS),
            quirks=quirks,
            caps=caps,
            longest_reply=learned.get(_LONGEST_REPLY),
        )

    async def confirm(self, target: Target, *, refused: ModelProfile, answered: ModelProfile, keep_guess: bool) -> None:
        """Keep what differs between the profile of a refused request and that of its answered retry."""
        if answered.from_echo:
            return
        route = target.route.name
        window = answered.named_window
        if window and window != refused.named_window:
            advice = "Set the route's context_window to spare it the refused call."
            self._observer.degraded(DegradedMode.OVERFLOW, route, f"it takes {window.tokens} tokens. {advice}")
            await self._remember(target, _WINDOW, -window.tokens if window.input_only else window.tokens)
        guess = answered.guessed_window
        if keep_guess and guess and guess != refused.guessed_window:
            problem = f"its refusal had no numbers, so prompts are folded for a window of {guess}."
            self._observer.degraded(DegradedMode.OVERFLOW, route, f"{problem} Set the route's context_window.")
            await self._remember(target, _GUESS, guess)
        for name, cap, before in zip((_IMAGES, _BYTES), answered.caps, refused.caps, strict=True):
            if cap is not None and cap != before:
                self._observer.degraded(DegradedMode.OVERFLOW, route, f"requests are kept to {cap} {name}.")
                await self._remember(target, name, cap)
        longest_reply = answered.longest_reply
        if longest_reply and longest_reply != refused.longest_reply:
            self._observer.degraded(DegradedMode.QUIRK, route, f"bridged replies are kept to {longest_reply} tokens.")
            await self._remember(target, _LONGEST_REPLY, longest_reply)
        for quirk in answered.quirks - refused.quirks:
            self._observer.degraded(DegradedMode.QUIRK, route, f"requests now follow the rule '{quirk.value}'.")
            await self._remember(target, quirk.value, 1)

    async def _remember(self, target: Target, name: str, value: int) -> None:
        try:
            await write_limit(self._store, target.subject, name, value, REMEMBERED_SECONDS)
        except StoreError as error:
            self._unshared[target.subject] = {**self._unshared.get(target.subject, {}), name: value}
            self._observer.degraded(DegradedMode.STORE, "", f"{error.message} A learned limit is not shared.")
