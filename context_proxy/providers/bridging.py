"""Decides which of a client's fields LiteLLM may see.

LiteLLM takes a request's fields as keyword arguments, alongside its own, and some of its own can redirect a key or
forge a reply. So only the fields on an allowlist are passed. Any other field is sent in `extra_body` if the provider
takes the body as it is, is refused if the answer would be different without it, and is otherwise left out and named in
a response header.

A request is "native" when the upstream speaks its protocol. Otherwise LiteLLM bridges it to another, and less survives.
"""

from collections.abc import Collection
from typing import NamedTuple

from context_proxy.errors import ProxyError
from context_proxy.providers.upstream import Target
from context_proxy.text.jsonio import Object, as_objects, as_text


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_COMMON = _names("stream temperature top_p tools tool_choice")
_ALLOWED = {
    "chat": _COMMON
    | _names("""
        messages functions function_call n stream_options stop max_tokens max_completion_tokens modalities prediction
        audio presence_penalty frequency_penalty logit_bias user response_format seed top_k parallel_tool_calls logprobs
        top_logprobs reasoning_effort verbosity safety_identifier service_tier store prompt_cache_key
        prompt_cache_retention thinking web_search_options
    """),
    "responses": _COMMON | _names("input instructions max_output_tokens parallel_tool_calls reasoning text user"),
    "messages": _COMMON
    | _names("messages system max_tokens stop_sequences top_k thinking output_config output_format"),
    "embeddings": _names("input dimensions encoding_format user input_type"),
    "rerank": _names("query documents top_n rank_fields return_documents max_chunks_per_doc max_tokens_per_doc"),
}
_ALLOWED_IF_NATIVE = {
    "responses": _names("include store truncation service_tier prompt_cache_key safety_identifier prompt"),
    "messages": _names("context_management service_tier cache_control container mcp_servers"),
}
# Leaving one of these out would change the answer, so a request that has one is refused.
_ESSENTIAL = ("prompt", "mcp_servers", "container", "max_tool_calls", "top_logprobs")
# These tell LiteLLM where to send a request or what to answer, so they may not even go in `extra_body`.
_STEERING = _names("api_base base_url api_key fallbacks mock_response extra_headers extra_body")

# In both of these, "" stands for an entry with no type.
_CLIENT_TOOL_TYPES = _names("function custom namespace") | {""}
_BRIDGED_ITEM_TYPES = _names("""
    message reasoning function_call function_call_output custom_tool_call custom_tool_call_output web_search_call
""") | {""}
_MAX_QUOTED = 60  # characters of a client's own text in an error


class Arguments(NamedTuple):
    passed: Object
    ignored: list[str]


def arguments(target: Target, protocol: str, body: Object, reserved: Collection[str]) -> Arguments:
    """`reserved` are the names that LiteLLM takes for its own."""
    native = protocol in target.protocols or (protocol == "messages" and target.family.speaks_messages)
    _check_tools(target, protocol, body, native=native)
    if protocol == "responses" and not native:
        _check_items(target, body)

    allowed = _ALLOWED[protocol]
    if native and protocol in _ALLOWED_IF_NATIVE:
        allowed |= _ALLOWED_IF_NATIVE[protocol]
    passed: Object = {}
    others: Object = {}
    for name, value in body.items():
        if value is None or name == "model":
            continue
        if name in allowed:
            passed[name] = value
        else:
            others[name] = value

    if protocol == "chat" and native and target.traits.takes_any_field:
        # These providers take the body as it is, so unknown fields can reach them without LiteLLM reading them.
        extra = {name: value for name, value in others.items() if name not in reserved and name not in _STEERING}
        if extra:
            passed["extra_body"] = extra
        return Arguments(passed, ignored=sorted(others.keys() - extra.keys()))

    for name in _ESSENTIAL:
        if others.get(name):
            raise _cannot_bridge(target, protocol, param=name, what=f"The field '{name}'")
    # The proxy honours `store` itself, so it is not reported as ignored.
    return Arguments(passed, ignored=sorted(others.keys() - {"store"}))


def _check_tools(target: Target, protocol: str, body: Object, *, native: bool) -> None:
    """A hosted tool runs at the provider, so it cannot follow a request into another protocol."""
    bridged = not native and protocol != "chat"
    for index, tool in enumerate(as_objects(body.get("tools"))):
        kind = as_text(tool.get("type"))
        translatable_search = kind.startswith("web_search") and target.traits.has_web_search
        hosted = kind not in _CLIENT_TOOL_TYPES and not translatable_search
        # LiteLLM would call this one itself, from inside the proxy's process.
        runs_in_litellm = kind == "mcp" and as_text(tool.get("server_url")).startswith("litellm_proxy")
        if runs_in_litellm or (hosted and bridged):
            what = f"The hosted tool '{kind[:_MAX_QUOTED]}'"
            raise _cannot_bridge(target, protocol, param=f"tools[{index}]", what=what)


def _check_items(target: Target, body: Object) -> None:
    for item in as_objects(body.get("input")):
        kind = as_text(item.get("type"))
        if kind not in _BRIDGED_ITEM_TYPES:
            raise _cannot_bridge(target, "responses", param="input", what=f"An item of type '{kind[:_MAX_QUOTED]}'")


def _cannot_bridge(target: Target, protocol: str, *, param: str, what: str) -> ProxyError:
    message = (
        f"{what} cannot be bridged to the route '{target.route.name}', which speaks {', '.join(target.protocols)}. "
        f"Leave it out, or add '{protocol}' to the route's protocols if its upstream speaks that."
    )
    return ProxyError(400, "cannot_bridge", message, param=param)
