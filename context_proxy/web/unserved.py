"""Why a path is not served, in words that tell its caller what to do."""

from starlette.types import Scope

from context_proxy.errors import ProxyError
from context_proxy.web.replies import describe_call

# By the segment after /v1, for the paths of OpenAI's and Anthropic's SDKs.
_REASONS = {
    "It administers the provider's account, which no caller of the proxy may do.": (
        *("organization", "organizations", "projects", "api_keys", "usage", "dashboard", "compliance", "safety"),
        *("fine_tuning", "evals", "vaults", "webhook_endpoints", "webhook_event_types", "tunnels", "user_profiles"),
    ),
    "It keeps state at the provider, where the proxy can neither fold it nor keep tenants apart.": (
        *("assistants", "threads", "agents", "sessions", "chatkit", "containers", "environments", "skills"),
        *("videos", "memory_stores", "deployments", "deployment_runs", "dreams"),
    ),
    "The proxy carries no WebSocket or WebRTC session.": ("realtime", "live"),
}
_REASON_BY_SEGMENT = {segment: reason for reason, segments in _REASONS.items() for segment in segments}


def unserved(scope: Scope, status: int) -> ProxyError:
    """`status` is the router's: 404, or 405 for a path that takes other methods."""
    return ProxyError(status, "unknown_route", f"There is no route {describe_call(scope)}. {_why(scope, status)}")


def _why(scope: Scope, status: int) -> str:
    if status == 405:
        return f"The proxy does not serve that path with {scope['method']}."
    match scope["path"].split("/"):
        case ["", "v1", segment, *_] if segment in _REASON_BY_SEGMENT:
            return f"{_REASON_BY_SEGMENT[segment]} Call the provider itself."
        case ["", "v1", segment, *_] if segment != "v1":
            return "It is not among the endpoints that the proxy serves or passes on."
        case _:
            return "An OpenAI client's base URL ends in /v1, and an Anthropic client's does not."
