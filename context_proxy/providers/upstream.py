"""What the rest of the proxy knows of a provider: where a request goes, who sends it, and what comes back.

Both transports share what is here: the URL of each endpoint, the key, and the headers and fields that cross the proxy.
"""

import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple
from urllib.parse import parse_qs, quote, urlsplit

from msgspec import Struct

from context_proxy.errors import ProxyError, UpstreamError
from context_proxy.providers.catalog import VENDOR_HOSTS, Api, Traits
from context_proxy.providers.model_profile import ModelProfile
from context_proxy.settings.schema import NEVER_FORWARDED, Route
from context_proxy.text.jsonio import Object, as_object, as_text

Headers = list[tuple[str, str]]

# The two tenants that the settings do not name.
ADMIN = "(admin)"  # whoever holds auth.admin_key
ANONYMOUS = "(anonymous)"  # a caller with no key, where there is no auth

PATHS = {
    "chat": "chat/completions",
    "responses": "responses",
    "compact": "responses/compact",
    "messages": "messages",
    "embeddings": "embeddings",
}
_ENDPOINT = re.compile(r"/(?:chat/completions|responses|messages|embeddings)\Z")
_LOOPBACK = re.compile(r"\A127\.0\.0\.1(?=:|\Z)")
_VERSIONED = re.compile(r"/(?:v1|openai|openapi)\Z")
_AZURE_SUFFIX = re.compile(r"/openai(?:/deployments/(?P<deployment>[^/]+))?\Z")
_AZURE_UNDATED_VERSIONS = ("v1", "preview", "latest")
# In Azure's dated API these belong to a deployment. The others, such as files and responses, belong to the resource.
_AZURE_DEPLOYMENT_PATHS = ("chat/", "completions", "embeddings", "audio/", "images/")

# The fields by which a request's text is masked, retained, routed and attributed.
_GATEWAY_FIELDS = ("guardrails", "no-log", "provider")
_HANDLING_FIELDS = (*_GATEWAY_FIELDS, "user", "safety_identifier", "store", "metadata", "inference_geo")
# What a protocol takes from another. Many servers of Chat Completions refuse `store`, and none stores unless asked.
_TAKEN_OVER = {"responses": ("safety_identifier", "store", "metadata"), "messages": ("inference_geo",)}
_LONGEST_USER = {"responses": 64, "messages": 256}

# Prefixes of the client's headers that go to the provider.
_PASSED_ON = ("anthropic-", "openai-beta", "http-referer", "x-title", "traceparent", "tracestate")
# These name an account, so they go only with the caller's own key.
_ACCOUNT_HEADERS = ("openai-organization", "openai-project", "chatgpt-account-id")
_ANTHROPIC_KEY_PREFIX = "sk-ant-api"
_ANTHROPIC_TOKEN_PREFIX = "sk-ant-oat"  # OAuth
_JWT_START = "eyJ"
_ANTHROPIC_VERSION = "2023-06-01"
_LARGER_WINDOW_BETA = "context-1m"
_KEY_HEADERS = ("authorization", "x-api-key")
# All that a transparent route holds back: they describe the connection or the body on it, or are meant for the proxy.
_HELD_BACK = {
    *("host", "connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "http2-settings"),
    *("expect", "accept-encoding", "x-conversation-id"),
}
_PREFIXES_HELD_BACK = ("content-", "proxy-", "x-context-")
# With these, a call of the proxy's own would pass for the client, or for its request.
_NOT_IN_OWN_CALLS = ("user-agent", "originator", "x-app", "idempotency-key")
# These describe the client, its session or the form of its request. A gateway may attribute a call by one of them.
_ABOUT_THE_CLIENT = re.compile(
    r"accept|version|(?:x-)?(?:session|thread)[-_].*|x-client-request-id"
    r"|x-(?:stainless|claude|codex|oai|opencode)-.*|x-openai-(?!.*(?:residency|fedramp)).*"
)
_NOT_PASSED_BACK = {
    # They describe the connection to the provider, or how the body was framed on it.
    "connection",
    "content-encoding",
    "content-length",
    "keep-alive",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
    # A client would take them to describe the proxy.
    "alt-svc",
    "date",
    "server",
    "set-cookie",
    "strict-transport-security",
    "vary",
    "x-conversation-id",
}
_PREFIXES_NOT_PASSED_BACK = ("access-control-", "x-context-", "proxy-")

# Each pass through a context-proxy adds this to Via. One proxy may stand behind another, but a longer chain is a loop.
_HOP = "1.1 context-proxy"
_MAX_HOPS = 3

_SECRET_WORDS = ("key", "token", "secret", "credential", "authorization")
KEY_REMOVED = b"[key removed]"
_MIN_KEY_LENGTH = 8  # a shorter key is a placeholder, and may be a common word


class Target(Struct, frozen=True):
    """A route, resolved for one model name."""

    name: str  # what the client called it
    route: Route
    subject: str  # what is learned of its model is kept under this, so a change to the model or window starts afresh
    litellm_model: str  # the route's LiteLLM model string for this name, with any `*` filled in
    provider: str
    model: str  # without the provider's prefix
    traits: Traits
    profile: ModelProfile  # by the settings and the catalog; `ModelProfiles.of` knows more
    has_own_window: bool  # the settings give it, and not the model table
    address: "Address | None"  # None where only LiteLLM knows it
    place: str  # where its requests go, spelled so that routes to one server agree
    api_key: str | None
    secrets: tuple[bytes, ...]  # every spelling of the operator's keys that its provider may be sent
    protocols: tuple[str, ...]  # those that the upstream speaks
    direct: bool  # whether its own protocols are relayed without LiteLLM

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

    def handling_fields(self, body: Object) -> Object:
        names = (*_HANDLING_FIELDS, *self.route.forward_fields)
        return {name: body[name] for name in names if body.get(name) is not None}

    def speaks(self, protocol: str) -> bool:
        """Whether a request needs no bridge. A compatible gateway gets Chat Completions even for Claude."""
        is_compatible = self.direct or self.traits.is_direct
        return protocol in self.protocols or (
            protocol == "messages" and self.profile.family.speaks_messages and not is_compatible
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


class Address(NamedTuple):
    """An `api_base` as people paste it, read so that it gives the URL of each endpoint."""

    given: str
    base: str  # with no query, endpoint or final slash
    query: str = ""  # goes with every request
    api: Api = Api.OPENAI
    deployment: str = ""  # if an Azure URL names one

    @property
    def origin(self) -> str:
        url = urlsplit(self.base)
        return f"{url.scheme}://{url.netloc}"

    @property
    def api_version(self) -> str | None:
        return parse_qs(self.query).get("api-version", [None])[0]

    def url(self, path: str, *, model: str, query: str = "") -> str:
        """`path` is relative to the base, as in "chat/completions", or with a leading slash to the origin."""
        if path.startswith("/"):
            return self.origin + path + (f"?{query}" if query else "")
        folder = self._azure_folder(path, model) if self.api is Api.AZURE else ""
        url = f"{self.base}{folder}/{path}"
        if self.query or query:
            url += "?" + "&".join(filter(None, (self.query, query)))
        return url

    def _azure_folder(self, path: str, model: str) -> str:
        if self.api_version is None or self.api_version in _AZURE_UNDATED_VERSIONS:
            return "/openai/v1"
        if path.startswith(_AZURE_DEPLOYMENT_PATHS):
            return f"/openai/deployments/{self.deployment or quote(model, safe='')}"
        return "/openai"


def place_of(url: str) -> str:
    """The host and path of an `api_base`, without what may differ between two spellings of it."""
    parts = urlsplit(url)
    host = parts.netloc.lower().removesuffix(":443" if parts.scheme == "https" else ":80")
    return _LOOPBACK.sub("localhost", host) + _ENDPOINT.sub("", parts.path.rstrip("/")).removesuffix("/v1")


def read_address(url: str, api: Api, *, has_own_key: bool, api_version: str | None = None) -> Address:
    """`has_own_key` says that the route settles its key itself. `api_version` is Azure's, if the URL has none."""
    address, _, query = url.partition("#")[0].partition("?")
    base = _ENDPOINT.sub("", address.rstrip("/"))
    if api is Api.ANTHROPIC:
        # Anthropic's SDK adds the /v1 itself, so people write the address with it or without.
        return Address(url, base.removesuffix("/v1") + "/v1", query, api)
    if api is Api.CLOUD:
        # The clouds also have compatible endpoints that take a plain key.
        return Address(url, base, query, Api.OPENAI if has_own_key and _VERSIONED.search(base) else api)
    if api is not Api.AZURE or base.endswith("/v1"):
        return Address(url, base, query)

    if api_version and "api-version=" not in query:
        query = "&".join(filter(None, (query, f"api-version={quote(api_version)}")))
    suffix = _AZURE_SUFFIX.search(base)
    if suffix:
        return Address(url, base[: suffix.start()], query, api, suffix["deployment"] or "")
    return Address(url, base, query, api)


def given_base(route: Route) -> str | None:
    """The address that the route gives. One in `litellm_params` wins, since LiteLLM is handed those last."""
    parameters = route.litellm_params
    return as_text(parameters.get("base_url") or parameters.get("api_base")) or route.api_base


# Keys and headers.


def credential(target: Target, caller: Caller) -> str | None:
    return caller.provider_key if target.route.forward_key else target.api_key


def key_for(target: Target, caller: Caller) -> str | None:
    if target.route.forward_key and not caller.provider_key:
        message = (
            f"The route '{target.route.name}' passes the caller's own provider key on, and the request has none. "
            "Where auth is set, send it in X-Provider-Key."
        )
        raise ProxyError(401, "missing_provider_key", message)
    return credential(target, caller)


def demand_key(target: Target, caller: Caller) -> None:
    """Refuses a caller who lacks one. A program's own provider may need none, or take it in any header."""
    if not target.route.is_transparent:
        key_for(target, caller)


def direct_headers(target: Target, path: str, caller: Caller) -> dict[str, str]:
    """`path` is the endpoint's, as in "messages"."""
    is_transparent = target.route.is_transparent and "x-provider-key" not in caller.headers
    headers = _as_sent(caller) if is_transparent else _passed_on(target, caller)
    headers["via"] = _via(target, caller)
    api = target.address.api if target.address else Api.OPENAI
    is_messages = api is Api.ANTHROPIC or path.startswith("messages")
    if is_messages:
        headers.setdefault("anthropic-version", _ANTHROPIC_VERSION)
    if is_transparent:
        return headers
    if is_messages and target.route.forward_key and (as_sent := _own_key_headers(caller)):
        return headers | as_sent

    key = credential(target, caller)
    if not key:
        return headers
    if api is Api.AZURE and not key.startswith(_JWT_START):  # an Entra ID token is a bearer token there too
        return headers | {"api-key": key}
    if api is Api.ANTHROPIC and not key.startswith(_ANTHROPIC_TOKEN_PREFIX):
        return headers | {"x-api-key": key}
    # Another server that speaks Messages may read either header, so gets both.
    both = {"x-api-key": key} if is_messages and api is not Api.ANTHROPIC else {}
    return headers | both | {"authorization": f"Bearer {key}"}


def headers_for_litellm(target: Target, caller: Caller) -> dict[str, str]:
    """LiteLLM sets the key and the protocol's version itself."""
    headers = {
        name: value
        for name, value in _passed_on(target, caller).items()
        if name != "anthropic-version" and (target.profile.family.speaks_messages or not name.startswith("anthropic-"))
    }
    return headers | {"via": _via(target, caller)} if target.traits.is_direct else headers


def _via(target: Target, caller: Caller) -> str:
    hops = caller.headers.get("via", "").count(_HOP)
    if hops >= _MAX_HOPS:
        message = (
            f"The route '{target.route.name}' leads back to this proxy. "
            "Check its api_base, and whether a variable such as OPENAI_BASE_URL is set where the proxy runs."
        )
        raise ProxyError(508, "loop_detected", message)
    return ", ".join([_HOP] * (hops + 1))


def _as_sent(caller: Caller) -> dict[str, str]:
    return {
        name: value
        for name, value in caller.headers.items()
        if name not in _HELD_BACK and not name.startswith(_PREFIXES_HELD_BACK) and value.isprintable()
    }


def _passed_on(target: Target, caller: Caller) -> dict[str, str]:
    prefixes: tuple[str, ...] = _PASSED_ON
    if target.route.forward_key:
        prefixes += _ACCOUNT_HEADERS
    lists_any = bool(target.route.forward_headers)
    return {
        name: value
        for name, value in caller.headers.items()
        if (name.startswith(prefixes) or (lists_any and _is_listed(name, target))) and value.isascii()
    }


def _is_listed(name: str, target: Target) -> bool:
    patterns = target.route.forward_headers
    return any(fnmatchcase(name, pattern) for pattern in patterns) and name not in NEVER_FORWARDED


def _own_key_headers(caller: Caller) -> dict[str, str]:
    """The headers that the caller's provider key came in, unless that was X-Provider-Key.

    Anthropic takes an OAuth token only as a bearer token, and a gateway may want both headers, with different values.
    """
    if "x-provider-key" in caller.headers:
        return {}
    if "anthropic-version" not in caller.headers and (caller.provider_key or "").startswith(_ANTHROPIC_KEY_PREFIX):
        return {}  # an OpenAI client sends every key as a bearer token, but this one belongs in x-api-key
    sent = {name: caller.headers.get(name, "") for name in _KEY_HEADERS}
    return {name: value for name, value in sent.items() if value and value.isascii() and value.isprintable()}


def for_own_call(target: Target, caller: Caller) -> Caller:
    """The caller of a call that the proxy makes for itself.

    A key may be accepted only with the headers that it came with, so all stay but those that speak of the client,
    and the beta for a larger window, which the smaller model that writes the summaries may refuse.
    """
    headers = {
        name: value
        for name, value in caller.headers.items()
        if name not in _NOT_IN_OWN_CALLS and (not _ABOUT_THE_CLIENT.fullmatch(name) or _is_listed(name, target))
    }
    betas = [beta.strip() for beta in headers.pop("anthropic-beta", "").split(",")]
    kept = [beta for beta in betas if beta and not beta.startswith(_LARGER_WINDOW_BETA)]
    if kept:
        headers["anthropic-beta"] = ",".join(kept)
    return caller._replace(headers=headers)


def response_headers(headers: Iterable[tuple[str, str]]) -> Headers:
    passed = []
    for name, value in headers:
        name = name.lower()
        if name == "x-request-id":  # the proxy sends its own under that name
            passed.append(("x-provider-request-id", value))
        elif name not in _NOT_PASSED_BACK and not name.startswith(_PREFIXES_NOT_PASSED_BACK):
            passed.append((name, value))
    return passed


def redact(error: bytes, *keys: str | None) -> bytes:
    """For a message of the proxy's own. A provider's reply goes through redaction.py."""
    for key in keys:
        if key and len(key) >= _MIN_KEY_LENGTH:
            error = error.replace(key.encode(), KEY_REMOVED)
    return error


def secrets_in(params: Mapping[str, object]) -> list[str]:
    """The values, at any depth, whose names suggest a credential."""
    secrets = []
    for name, value in params.items():
        if isinstance(value, dict):
            secrets += secrets_in(value)
        elif isinstance(value, str) and any(word in str(name).lower() for word in _SECRET_WORDS):
            secrets.append(value)
    return secrets


# The fields that tell a gateway or provider how to handle a request's text.


def carried(fields: Object, written_in: str, target: Target, protocol: str) -> Object:
    """For a call to the target in `protocol`. The fields are those of a request that was `written_in` any.

    A vendor refuses a field that its protocol lacks, so from one protocol to another only what is valid there is
    carried. A gateway takes them all. It is known by the request's having a field that only gateways read.
    """
    if protocol == written_in:
        return _without_refused(fields, protocol) if _is_vendor(target) else fields
    kept = _only(fields, _TAKEN_OVER.get(protocol, ())) | _user_in(protocol, fields)
    if is_for_gateway(fields, target):
        metadata = as_object(kept.get("metadata")) | as_object(fields.get("metadata"))
        return kept | fields | ({"metadata": metadata} if metadata else {})
    return kept if _is_vendor(target) else kept | _only(fields, target.route.forward_fields)


def is_for_gateway(fields: Object, target: Target) -> bool:
    return any(name in fields for name in _GATEWAY_FIELDS) and not _is_vendor(target)


def _is_vendor(target: Target) -> bool:
    """At any address but a vendor's own, a server with OpenAI's or Anthropic's API may be a gateway."""
    if not (target.direct or target.traits.takes_any_field) or target.traits.api is Api.AZURE:
        return True
    return target.place.partition("/")[0] in VENDOR_HOSTS


def _without_refused(fields: Object, protocol: str) -> Object:
    refused = {*_GATEWAY_FIELDS}
    if protocol == "chat" and not fields.get("store"):
        refused.add("metadata")
    return _only(fields, fields.keys() - refused)


def _user_in(protocol: str, fields: Object) -> Object:
    names = (fields.get("user"), fields.get("safety_identifier"), as_object(fields.get("metadata")).get("user_id"))
    user = next(filter(None, map(as_text, names)), "")
    if not user or len(user) > _LONGEST_USER.get(protocol, len(user)):
        return {}
    if protocol == "messages":
        return {} if "@" in user else {"metadata": {"user_id": user}}  # Anthropic refuses an email address
    return {"user": user}


def _only(fields: Object, names: Iterable[str]) -> Object:
    return {name: fields[name] for name in names if name in fields}


# Failures of a transport.


def timed_out(target: Target) -> UpstreamError:
    problem = f"The provider of the route '{target.route.name}' sent nothing for {target.route.timeout:g} seconds."
    return UpstreamError(504, "upstream_timeout", f"{problem} The route's timeout sets that limit.")


def unreachable(target: Target, cause: str) -> UpstreamError:
    problem = f"The connection to the provider of the route '{target.route.name}' failed ({cause})."
    return UpstreamError(502, "upstream_unreachable", f"{problem} Check that it is up, and the route's api_base.")


def redirected(target: Target, status: int) -> UpstreamError:
    return unreachable(target, f"it redirects with {status}, and a key is never sent elsewhere")
