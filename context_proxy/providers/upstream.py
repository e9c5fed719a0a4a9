"""Model providers."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from context_proxy.errors import ProxyError
from context_proxy.planning.budget import Window
from context_proxy.providers.prices import Prices
from context_proxy.settings.schema import Route
from context_proxy.text.jsonio import Object

Headers = list[tuple[str, str]]


@dataclass(frozen=True, slots=True)
class Target:
    """A route, resolved for one model name."""

    name: str  # what the client called it
    route: Route
    provider: str
    model: str  # without the provider's prefix
    api_base: str | None
    api_key: str | None = field(repr=False)
    protocols: tuple[str, ...]
    direct: bool  # whether its own protocols are relayed without LiteLLM
    window: Window | None
    prices: Prices | None
    needs_breakpoints: bool  # its prompt cache works only where the request marks it
    binds_thinking: bool
    implied_max_tokens: int | None  # what LiteLLM asks for, where the provider demands a limit and the client gave none

    @property
    def subject(self) -> str:
        """What a learned window or quirk belongs to."""
        return f"{self.route.name} {self.provider}/{self.model} {self.route.context_window or ''}"

    def relays(self, protocol: str) -> bool:
        return self.direct and protocol in (*self.protocols, "embeddings")


class Caller(NamedTuple):
    tenant: str
    headers: Mapping[str, str] = {}
    provider_key: str | None = None  # for routes that pass the caller's own key on


@dataclass(slots=True)
class UpstreamResponse:
    status: int
    headers: Headers
    body: bytes = b""
    chunks: AsyncIterator[bytes] | None = None  # an event stream, in place of the body
    close: Callable[[], Awaitable[None]] | None = None
    error: ProxyError | None = None  # a refusal that is not yet in the shape of the caller's protocol


class Upstreams(Protocol):
    @property
    def ready(self) -> bool: ...

    def resolve(self, name: str) -> Target:
        """Raises ProxyError for a model that no route serves."""

    async def window(self, target: Target, ask: bool = True) -> Window | None:
        """The configured window, or the model table's, or the one that the upstream lists or last listed."""

    async def send(self, target: Target, protocol: str, body: Object, caller: Caller) -> UpstreamResponse:
        """Any HTTP reply is an Answer. With none, this call or its chunks raise UpstreamError."""
