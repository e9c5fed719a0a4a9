"""What the calls for index notes and for query words share: their cost, their warnings, and rests after a failure."""

from dataclasses import dataclass, field
from typing import NamedTuple

from cachetools import LRUCache

from context_proxy.concurrency.backoff import Backoff
from context_proxy.errors import ProxyError
from context_proxy.history.content import MESSAGE_OVERHEAD, CountTokens
from context_proxy.history.records import Spend
from context_proxy.planning.budget import Window
from context_proxy.providers.completions import Completion, ProviderTextModel
from context_proxy.providers.routes import Providers
from context_proxy.providers.upstream import Caller, Target
from context_proxy.telemetry.observer import DegradedMode, Observer
from context_proxy.text.jsonio import Object


@dataclass(slots=True)
class Health:
    """How one model has behaved at one kind of call."""

    backoff: Backoff = field(default_factory=Backoff)
    patience: int = 1  # doubles with each timeout, where the caller can afford to wait
    rejections: int = 0  # in a row


class KeyRoute(NamedTuple):
    failure: DegradedMode
    target: Target
    caller: Caller
    health: Health


class KeyClient:
    def __init__(self, model: ProviderTextModel, providers: Providers, observer: Observer, count: CountTokens) -> None:
        self._model = model
        self._providers = providers
        self._observer = observer
        self._count = count
        # The two kinds are kept apart: a model that is too slow for query words may still write notes.
        self._health: LRUCache[tuple[DegradedMode, str, str], Health] = LRUCache(1024)

    def route(self, name: str, caller: Caller, failure: DegradedMode) -> KeyRoute | None:
        """None while it is being left alone after a failure, or if no model has that name."""
        try:
            target = self._providers.resolve(name)
        except ProxyError as error:
            self._observer.degraded(failure, name, error.message)
            return None
        health = self._health.setdefault((failure, *target.account(caller)), Health())
        return None if health.backoff.waiting else KeyRoute(failure, target, caller, health)

    def reply_limit(self, route: KeyRoute, max_tokens: int, window: Window | None) -> int:
        return self._model.reply_limit(route.target, max_tokens, window)

    async def ask(
        self, route: KeyRoute, prompt: list[Object], *, max_tokens: int, seconds: float, window: Window | None = None
    ) -> tuple[Completion, Spend]:
        """The reply and its cost, which is counted here if the provider gives no usage. Raises CompletionError."""
        target = route.target
        completion = await self._model.complete_chat(
            target, route.caller, prompt, max_tokens=max_tokens, seconds=seconds, window=window
        )
        read = (completion.usage.prompt or self.tokens_of(prompt)) * completion.calls
        written = completion.usage.completion or self._count(completion.text)
        dollars = target.prices.call(read, written, completion.usage) if target.prices else 0.0
        self._observer.summarised(target.route.name, read, written, dollars)
        return completion, Spend(read, written, dollars)

    def tokens_of(self, prompt: list[Object]) -> int:
        return sum(self._count(message["content"]) + MESSAGE_OVERHEAD for message in prompt)

    def report(self, route: KeyRoute, problem: str) -> None:
        self._observer.degraded(route.failure, route.target.route.name, f"{problem}. Recall goes on without it.")
