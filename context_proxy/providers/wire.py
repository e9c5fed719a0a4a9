"""What crosses the proxy besides the body: headers each way, and never a key."""

from collections.abc import Iterable, Mapping

from context_proxy.errors import ProxyError, UpstreamError
from context_proxy.providers.upstream import Caller, Headers, Target

_PASSED_ON = ("anthropic-", "openai-beta", "http-referer", "x-title", "traceparent", "tracestate")
_ACCOUNT = ("openai-organization", "openai-project")  # they go with the key that they belong to
_NOT_PASSED_BACK = (
    *("connection", "keep-alive", "transfer-encoding", "content-length", "content-encoding", "te", "trailer"),
    *("upgrade", "set-cookie", "date", "server", "alt-svc", "strict-transport-security", "vary", "x-conversation-id"),
)
_HOP = "1.1 context-proxy"
_MOST_HOPS = 3


def key_for(target: Target, caller: Caller) -> str | None:
    if not target.route.forward_key:
        return target.api_key
    if not caller.provider_key:
        problem = f"The route '{target.route.name}' passes the caller's own provider key on, and the request has none."
        raise ProxyError(401, "missing_provider_key", f"{problem} Where auth is set, send it in X-Provider-Key.")
    return caller.provider_key


def request_headers(target: Target, caller: Caller) -> dict[str, str]:
    passed = _PASSED_ON + _ACCOUNT if target.route.forward_key else _PASSED_ON
    headers = {name: value for name, value in caller.headers.items() if name.startswith(passed) and value.isascii()}
    hops = caller.headers.get("via", "").count(_HOP)
    if hops >= _MOST_HOPS:
        problem = (
            f"The route '{target.route.name}' leads back to this proxy. Check its api_base, and whether a variable"
        )
        raise ProxyError(508, "loop_detected", f"{problem} such as OPENAI_BASE_URL is set where the proxy runs.")
    return {**headers, "via": ", ".join([_HOP] * (hops + 1))}


def response_headers(headers: Iterable[tuple[str, str]]) -> Headers:
    named = ((name.lower(), value) for name, value in headers)
    return [
        ("x-provider-request-id" if name == "x-request-id" else name, value)
        for name, value in named
        if name not in _NOT_PASSED_BACK and not name.startswith(("access-control-", "x-context-", "proxy-"))
    ]


def redact(error: bytes, *keys: str | None) -> bytes:
    """Some providers quote the key that they refuse. A very short one is a placeholder, and may be a common word."""
    for key in keys:
        if key and len(key) >= 8:
            error = error.replace(key.encode(), b"[key removed]")
    return error


def secrets_in(params: Mapping[str, object]) -> list[str]:
    words = ("key", "token", "secret", "credential", "authorization")
    nested = [text for value in params.values() if isinstance(value, dict) for text in secrets_in(value)]
    return nested + [v for name, v in params.items() if isinstance(v, str) and any(w in name.lower() for w in words)]


def timed_out(target: Target) -> UpstreamError:
    problem = f"The provider of the route '{target.route.name}' sent nothing for {target.route.timeout:g} seconds."
    return UpstreamError(504, "upstream_timeout", f"{problem} The route's timeout sets that limit.")


def unreachable(target: Target, cause: str) -> UpstreamError:
    problem = f"The connection to the provider of the route '{target.route.name}' failed ({cause})."
    return UpstreamError(502, "upstream_unreachable", f"{problem} Check that it is up, and the route's api_base.")
