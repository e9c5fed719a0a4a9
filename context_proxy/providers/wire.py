"""What both transports share: which key is sent, which headers cross the proxy, and how a failure is worded."""

from collections.abc import Iterable, Mapping

from context_proxy.errors import ProxyError, UpstreamError
from context_proxy.providers.upstream import Caller, Headers, Target

# Prefixes of the client's headers that go to the provider.
_PASSED_ON = ("anthropic-", "openai-beta", "http-referer", "x-title", "traceparent", "tracestate")
# These name an account, so they go only with the caller's own key.
_ACCOUNT_HEADERS = ("openai-organization", "openai-project", "chatgpt-account-id")
_ANTHROPIC_KEY_PREFIX = "sk-ant-api"
_KEY_HEADERS = ("authorization", "x-api-key")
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


def request_headers(target: Target, caller: Caller) -> dict[str, str]:
    hops = caller.headers.get("via", "").count(_HOP)
    if hops >= _MAX_HOPS:
        message = (
            f"The route '{target.route.name}' leads back to this proxy. "
            "Check its api_base, and whether a variable such as OPENAI_BASE_URL is set where the proxy runs."
        )
        raise ProxyError(508, "loop_detected", message)

    prefixes: tuple[str, ...] = _PASSED_ON
    if target.route.forward_key:
        prefixes += _ACCOUNT_HEADERS
    headers = {name: value for name, value in caller.headers.items() if name.startswith(prefixes) and value.isascii()}
    headers["via"] = ", ".join([_HOP] * (hops + 1))
    return headers


def own_key_headers(caller: Caller) -> dict[str, str]:
    """The headers that the caller's provider key came in, unless that was X-Provider-Key.

    Anthropic takes an OAuth token only as a bearer token, and a gateway may want both headers, with different values.
    """
    if "x-provider-key" in caller.headers:
        return {}
    if "anthropic-version" not in caller.headers and (caller.provider_key or "").startswith(_ANTHROPIC_KEY_PREFIX):
        return {}  # an OpenAI client sends every key as a bearer token, but this one belongs in x-api-key
    sent = {name: caller.headers.get(name, "") for name in _KEY_HEADERS}
    return {name: value for name, value in sent.items() if value and value.isascii() and value.isprintable()}


def for_own_call(caller: Caller) -> Caller:
    """The caller of a call that the proxy makes for itself.

    The client's headers were meant for its own request. What stays is `via`, which is how a loop is noticed, and
    whatever its key needs in order to be accepted.
    """
    kept = ("via", "anthropic-version", "x-provider-key", *_KEY_HEADERS, *_ACCOUNT_HEADERS)
    headers = {name: value for name, value in caller.headers.items() if name in kept}
    betas = [beta.strip() for beta in caller.headers.get("anthropic-beta", "").split(",")]
    oauth_betas = [beta for beta in betas if beta.startswith("oauth-")]
    if oauth_betas:
        headers["anthropic-beta"] = ",".join(oauth_betas)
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
    """Some providers quote the key that they refuse."""
    for key in keys:
        if key and len(key) >= _MIN_KEY_LENGTH:
            error = error.replace(key.encode(), b"[key removed]")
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
