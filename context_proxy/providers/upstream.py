"""What the rest of the proxy knows of a provider: where a request goes, who sends it, and what comes back."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import NamedTuple

from msgspec import Struct

from context_proxy.errors import ProxyError
from context_proxy.planning.budget import Window
from context_proxy.providers.addresses import Address
from context_proxy.providers.bundled import ModelFacts
from context_proxy.providers.catalog import Api, Family, Traits
from context_proxy.providers.prices import Prices
from context_proxy.settings.schema import Route
from context_proxy.text.jsonio import Object

Headers = list[tuple[str, str]]

# The two tenants that the settings do not name.
ADMIN = "(admin)"  # whoever holds auth.admin_key
ANONYMOUS = "(anonymous)"  # a caller with no key, where there is no auth

# The fields by which a request's text is masked, retained, routed and attributed.
GATEWAY_FIELDS = ("guardrails", "no-log", "provider")
_HANDLING_FIELDS = (*GATEWAY_FIELDS, "user", "safety_identifier", "store", "metadata", "inference_geo")
_REFUSABLE_FIELDS = ("guardrails", "provider", "inference_geo")  # they name something that may be missing or down


class Target(Struct, frozen=True):
    """A route, resolved for one model name."""

    name: str  # what the client called it
    route: Route
    litellm_model: str  # the route's LiteLLM model string for this name, with any `*` filled in
    provider: str
    model: str  # without the provider's prefix
    traits: Traits
    family: Family
    address: Address | None  # None where only LiteLLM knows it
    place: str  # where its requests go, spelled so that routes to one server agree
    api_key: str | None
    secrets: tuple[bytes, ...]  # every spelling of the operator's keys that its provider may be sent
    protocols: tuple[str, ...]  # those that the upstream speaks
    direct: bool  # whether its own protocols are relayed without LiteLLM
    window: Window | None
    has_own_window: bool  # the settings give it, and not the model table
    prices: Prices | None
    binds_thinking: bool  # it refuses thinking blocks once the turns before them have changed
    longest_reply: int | None  # by the model table, or by a refusal
    implied_max_tokens: int | None  # what LiteLLM asks for, where the provider demands a limit and the client gave none
    facts: ModelFacts | None = None  # from the model table
    refuses_reasoning: bool = False  # although LiteLLM may take it to reason

    def __repr__(self) -> str:
        """Without the key."""
        return f"<Target {self.name!r}>"

    @property
    def api_base(self) -> str | None:
        return self.address.base if self.address else None

    @property
    def takes_http(self) -> bool:
        """Whether the proxy can address and sign a request to it without LiteLLM."""
        if self.address is None or self.address.api is Api.CLOUD:
            return False
        return self.direct or self.traits.is_direct or self.traits.api is Api.AZURE

    @property
    def subject(self) -> str:
        """The key under which a learned window or quirk is kept. A change to the model or window starts afresh."""
        return f"{self.route.name} {self.provider}/{self.model} {self.route.context_window or ''}"

    def account(self, caller: "Caller") -> tuple[str, str]:
        """The key under which failures are counted. One caller's bad key or field must not stop others' calls."""
        fields = caller.origin.fields if caller.origin else {}
        refusable = {name: fields[name] for name in _REFUSABLE_FIELDS if name in fields}
        whose = caller.tenant if self.route.forward_key else ""
        return self.subject, f"{whose} {hash(repr(refusable))}" if refusable else whose

    def handling_fields(self, body: Object) -> Object:
        names = (*_HANDLING_FIELDS, *self.route.forward_fields)
        return {name: body[name] for name in names if body.get(name) is not None}

    def speaks(self, protocol: str) -> bool:
        """Whether a request needs no bridge. A compatible gateway gets Chat Completions even for Claude."""
        is_compatible = self.direct or self.traits.is_direct
        return protocol in self.protocols or (
            protocol == "messages" and self.family.speaks_messages and not is_compatible
        )

    def relays(self, protocol: str) -> bool:
        """Whether a request in this protocol goes straight to the upstream, without LiteLLM."""
        if protocol == "compact":
            return self.relays("responses")
        return self.direct and (protocol in self.protocols or protocol == "embeddings")


class Origin(NamedTuple):
    """The client's request, for the calls that the proxy makes on its behalf."""

    target: Target
    protocol: str
    fields: Object

    @classmethod
    def of(cls, target: Target, protocol: str, body: Object) -> "Origin":
        return cls(target, protocol, target.handling_fields(body))

    def may_be_answered_by(self, target: Target) -> bool:
        return target.name == self.target.name or target.name in self.target.route.fallbacks


class Caller(NamedTuple):
    tenant: str
    headers: Mapping[str, str] = {}
    provider_key: str | None = None  # for routes that pass the caller's own key on
    user: str | None = None  # the end user on whose behalf the tenant calls
    origin: Origin | None = None
    query: str = ""  # of its request, as it was sent


NOBODY = Caller(tenant="")  # for a call that no request has caused


class UpstreamResponse(Struct, frozen=True):
    status: int
    headers: Headers
    body: bytes = b""
    chunks: AsyncIterator[bytes] | None = None  # an event stream, in place of the body
    close: Callable[[], Awaitable[None]] | None = None
    error: ProxyError | None = None  # a refusal that is not yet in the shape of the caller's protocol
