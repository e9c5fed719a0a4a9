"""What providers have shown of their models: windows and quirks, shared through the store for an hour."""

from contextlib import suppress

from cachetools import TTLCache

from context_proxy.errors import StoreError
from context_proxy.planning.budget import Window
from context_proxy.providers.profile import ModelProfile
from context_proxy.providers.refusals import Quirk
from context_proxy.providers.upstream import Target
from context_proxy.service.means import Means
from context_proxy.telemetry.observer import DegradedMode

LESSON_SECONDS = 3600
_WINDOW = "window"  # stored as a negative number where it caps the input alone
_GUESS = "guess"


class Lessons:
    def __init__(self, means: Means) -> None:
        self._means = means
        self._unshared: TTLCache[str, dict[str, int]] = TTLCache(1024, LESSON_SECONDS)  # learned with the store down

    async def about(self, target: Target, ask_upstream: bool = True) -> ModelProfile:
        window = await self._means.upstreams.window(target, ask_upstream)
        lessons = self._unshared.get(target.subject, {})
        with suppress(StoreError):
            lessons = {**lessons, **await self._means.store.lessons(target.subject)}
        if size := lessons.get(_WINDOW):
            learned = Window(abs(size), size < 0)
            window = min(window or learned, learned)
        return ModelProfile(window, lessons.get(_GUESS), frozenset(quirk for quirk in Quirk if quirk.value in lessons))

    async def remember_window(self, target: Target, window: Window) -> None:
        advice = "Set the route's context_window to spare it the refused call."
        self._means.observer.degraded(
            DegradedMode.OVERFLOW, target.route.name, f"it takes {window.tokens} tokens. {advice}"
        )
        await self._remember(target, _WINDOW, -window.tokens if window.input_only else window.tokens)

    async def remember_guess(self, target: Target, tokens: int) -> None:
        problem = f"its refusal had no numbers, so prompts are folded for a window of {tokens}."
        self._means.observer.degraded(
            DegradedMode.OVERFLOW, target.route.name, f"{problem} Set the route's context_window."
        )
        await self._remember(target, _GUESS, tokens)

    async def remember_quirk(self, target: Target, quirk: Quirk) -> None:
        self._means.observer.degraded(
            DegradedMode.QUIRK, target.route.name, f"requests now follow the rule '{quirk.value}'."
        )
        await self._remember(target, quirk.value, 1)

    async def _remember(self, target: Target, name: str, value: int) -> None:
        try:
            await self._means.store.learn(target.subject, name, value, LESSON_SECONDS)
        except StoreError:
            self._unshared[target.subject] = {**self._unshared.get(target.subject, {}), name: value}
