"""The allowlist of a client's fields that LiteLLM may see. Its other arguments can redirect a key or forge a reply."""

from collections.abc import Collection
from typing import NamedTuple

from context_proxy.errors import ProxyError
from context_proxy.providers.targets import DIRECT
from context_proxy.providers.upstream import Target
from context_proxy.text.jsonio import Object, as_objects, as_text

_SAMPLING = "stream temperature top_p tools tool_choice"
_ALLOWED = {
    "chat": f"""{_SAMPLING} messages functions function_call n stream_options stop max_tokens max_completion_tokens
        modalities prediction audio presence_penalty frequency_penalty logit_bias user response_format seed top_k
        parallel_tool_calls logprobs top_logprobs reasoning_effort verbosity safety_identifier service_tier store
        prompt_cache_key prompt_cache_retention thinking web_search_options""".split(),
    "responses": f"{_SAMPLING} input instructions max_output_tokens parallel_tool_calls reasoning text user".split(),
    "messages": f"""{_SAMPLING} messages system max_tokens stop_sequences top_k thinking output_config
        output_format""".split(),
    "embeddings": ["input", "dimensions", "encoding_format", "user", "input_type"],
}
_NATIVE_ONLY = {
    "responses": ["include", "store", "truncation", "service_tier", "prompt_cache_key", "safety_identifier", "prompt"],
    "messages": ["context_management", "service_tier", "cache_control", "container", "mcp_servers"],
}
# Leaving one of these out would change the answer, so a request that has one is refused.
_ESSENTIAL = ("prompt", "mcp_servers", "container", "max_tool_calls", "top_logprobs")
_STEERING = ("api_base", "base_url", "api_key", "fallbacks", "mock_response", "extra_headers", "extra_body")
_CLIENT_TOOLS = ("", "function", "custom", "namespace")
_BRIDGED_ITEMS = (
    *("", "message", "reasoning", "function_call", "function_call_output"),
    *("custom_tool_call", "custom_tool_call_output", "web_search_call"),
)


class Arguments(NamedTuple):
    passed: Object
    ignored: list[str]


def arguments(target: Target, protocol: str, body: Object, reserved: Collection[str]) -> Arguments:
    """`reserved` are the names that LiteLLM takes for its own."""
    native = protocol in target.protocols or (protocol == "messages" and "claude" in target.model)
    allowed = _ALLOWED[protocol] + (_NATIVE_ONLY.get(protocol, []) if native else [])
    passed = {name: value for name, value in body.items() if name in allowed and value is not None}
    rest = {
        name: value for name, value in body.items() if name not in allowed and name != "model" and value is not None
    }
    _check_tools(target, protocol, body, native)
    if protocol == "chat" and native and (target.provider in DIRECT or target.provider == "azure"):
        # These providers take the body as it is, so unknown fields can ride along without LiteLLM reading them.
        extra = {name: value for name, value in rest.items() if name not in reserved and name not in _STEERING}
        return Arguments({**passed, "extra_body": extra} if extra else passed, sorted(rest.keys() - extra.keys()))
    if essential := next((name for name in _ESSENTIAL if rest.get(name)), None):
        raise _cannot_bridge(target, protocol, essential, f"The field '{essential}'")
    return Arguments(passed, sorted(rest.keys() - {"store"}))


def _check_tools(target: Target, protocol: str, body: Object, native: bool) -> None:
    searches = target.provider in ("anthropic", "gemini", "vertex_ai")
    for index, tool in enumerate(as_objects(body.get("tools"))):
        kind = as_text(tool.get("type"))
        runs_in_litellm = kind == "mcp" and as_text(tool.get("server_url")).startswith("litellm_proxy")
        hosted = kind not in _CLIENT_TOOLS and not (searches and kind.startswith("web_search"))
        if runs_in_litellm or (hosted and not native and protocol != "chat"):
            raise _cannot_bridge(target, protocol, f"tools[{index}]", f"The hosted tool '{kind[:60]}'")
    if protocol == "responses" and not native:
        for item in as_objects(body.get("input")):
            if (kind := as_text(item.get("type"))) not in _BRIDGED_ITEMS:
                raise _cannot_bridge(target, protocol, "input", f"An item of type '{kind[:60]}'")


def _cannot_bridge(target: Target, protocol: str, param: str, what: str) -> ProxyError:
    problem = (
        f"{what} cannot be bridged to the route '{target.route.name}', which speaks {', '.join(target.protocols)}."
    )
    fix = f"Leave it out, or add '{protocol}' to the route's protocols if its upstream speaks that."
    return ProxyError(400, "cannot_bridge", f"{problem} {fix}", param)
