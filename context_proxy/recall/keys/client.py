"""What the calls for index notes and for query words share: their cost and their warnings."""

from context_proxy.errors import ProxyError
from context_proxy.history.content import MESSAGE_OVERHEAD, CountTokens
from context_proxy.history.records import Spend
from context_proxy.planning.budget import Window
from context_proxy.providers.call_policy import CallPolicy, Lane
from context_proxy.providers.helper_model import Completion, ProviderTextModel
from context_proxy.providers.routes import Providers
from context_proxy.providers.upstream import Caller
from context_proxy.telemetry.observer import DegradedMode, Observer
from context_proxy.text.jsonio import Object


class KeyClient:
    def __init__(
        self, model: ProviderTextModel, providers: Providers, policy: CallPolicy, observer: Observer, count: CountTokens
    ) -> None:
        self._model = model
        self._providers = providers
        self._observer = observer
        self._count = count
        self._policy = policy

    def route(self, name: str, caller: Caller, failure: DegradedMode) -> Lane | None:
        """None while it is being left alone after a failure, or if no model has that name."""
        try:
            target = self._providers.resolve(name)
        except ProxyError as error:
            self._observer.degraded(failure, name, error.message)
            return None
        lane = self._policy.lane(failure, target, caller)
        return None if lane.is_resting else lane

    def reply_limit(self, route: Lane, max_tokens: int, window: Window | None) -> int:
        return self._model.reply_limit(route.target, max_tokens, window)

    async def ask(
        self, route: Lane, prompt: list[Object], *, max_tokens: int, window: Window | None = None
    ) -> tuple[Completion, Spend]:
        """The reply and its cost, which is counted here if the provider gives no usage. Raises CompletionError."""
        target = route.target
        completion = await self._model.complete_chat(target, route.caller, prompt, max_tokens=max_tokens, window=window)
        read = (completion.usage.prompt or self.tokens_of(prompt)) * completion.calls
        written = completion.usage.completion or self._count(completion.text)
        dollars = target.prices.call(read, written, completion.usage) if target.prices else 0.0
        self._observer.summarised(target.route.name, read, written, dollars)
        return completion, Spend(read, written, dollars)

    def tokens_of(self, prompt: list[Object]) -> int:
        return sum(self._count(message["content"]) + MESSAGE_OVERHEAD for message in prompt)

    def report(self, route: Lane, problem: str) -> None:
        self._observer.degraded(route.failure, route.target.route.name, f"{problem}. Recall goes on without it.")
