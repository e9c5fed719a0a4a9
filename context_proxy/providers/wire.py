"""What both transports share: which key is sent, which headers cross the proxy, and how a failure is worded."""

import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

from context_proxy.errors import ProxyError, UpstreamError
from context_proxy.providers.catalog import Api
from context_proxy.providers.upstream import Caller, Headers, Target
from context_proxy.settings.schema import NEVER_FORWARDED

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


def key_for(target: Target, caller: Caller) -> str | None:
    if not target.route.forward_key:
        return target.api_key
    if not caller.provider_key:
        message = (
            f"The route '{target.route.name}' passes the caller's own provider key on, and the request has none. "
            "Where auth is set, send it in X-Provider-Key."
        )
        raise ProxyError(401, "missing_provider_key", message)
    return caller.provider_key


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

    key = caller.provider_key if target.route.forward_key else target.api_key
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
        if name != "anthropic-version" and (target.family.speaks_messages or not name.startswith("anthropic-"))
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
    return {
        name: value
        for name, value in caller.headers.items()
        if (name.startswith(prefixes) or _is_listed(name, target)) and value.isascii()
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
    """For a message of the proxy's own. A provider's reply is in `redaction.py`."""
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


def timed_out(target: Target) -> UpstreamError:
    problem = f"The provider of the route '{target.route.name}' sent nothing for {target.route.timeout:g} seconds."
    return UpstreamError(504, "upstream_timeout", f"{problem} The route's timeout sets that limit.")


def unreachable(target: Target, cause: str) -> UpstreamError:
    problem = f"The connection to the provider of the route '{target.route.name}' failed ({cause})."
    return UpstreamError(502, "upstream_unreachable", f"{problem} Check that it is up, and the route's api_base.")


def redirected(target: Target, status: int) -> UpstreamError:
    return unreachable(target, f"it redirects with {status}, and a key is never sent elsewhere")
