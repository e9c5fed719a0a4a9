"""Decides which of a client's fields LiteLLM may see.

LiteLLM takes a request's fields as keyword arguments, alongside its own, and some of its own can redirect a key or
forge a reply. So only the fields on an allowlist are passed. Any other field is sent in `extra_body` if the provider
takes the body as it is, is refused if the answer would be different without it, and is otherwise left out and named in
a response header. The fields that say how the text is to be handled reach any target that takes them: see `handling`.

A request is "native" when the upstream speaks its protocol. Otherwise LiteLLM bridges it to another, and less survives:
`bridged_prompt` readies its tools and messages, and `model_fields` takes out what the model cannot take.
"""

from collections.abc import Collection
from typing import NamedTuple

from context_proxy.providers import bridged_prompt, handling, model_fields
from context_proxy.providers.litellm_routing import spoken_protocol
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


class Arguments(NamedTuple):
    passed: Object
    ignored: list[str]


def arguments(
    target: Target, protocol: str, body: Object, *, reserved: Collection[str], takes: model_fields.Takes
) -> Arguments:
    """`reserved` are the names that LiteLLM takes for its own. The objects inside `body` may be changed."""
    native = target.speaks(protocol)
    _check_for_litellms_own_tools(target, protocol, body)
    handled = _handling_fields(target, protocol, body)
    rest = {name: value for name, value in body.items() if name not in handled}
    passed, ignored = _allowed_fields(target, protocol, rest, reserved, native=native)
    if handled:
        passed["extra_body"] = passed.get("extra_body", {}) | handled
    if not native or target.name != target.model:
        bridged_prompt.lower_reply_limit(target, passed)
    if protocol == "embeddings" or (native and protocol != "chat"):
        return Arguments(passed, sorted(ignored))

    # LiteLLM takes Chat Completions for any provider, so even a native request may be translated.
    if protocol != "chat":
        ignored += bridged_prompt.leave_out_hosted_tools(target, protocol, passed)
    if protocol == "responses":
        ignored += bridged_prompt.leave_out_setting_items(target, passed)
        if not target.family.needs_cache_marks:  # merging would lose the client's marks
            bridged_prompt.merge_instructions(passed)
    if protocol == "messages":
        bridged_prompt.drop_billing_line(passed)
        bridged_prompt.spell_out_tool_references(passed)
        if target.traits.refuses_user_after_tool:
            bridged_prompt.part_words_from_results(passed)
    else:
        bridged_prompt.mark_for_cache(target, protocol, passed)
    ignored += model_fields.leave_out_unsupported(target, protocol, passed, takes)
    # Some fields are refused only together, such as a temperature beside reasoning. LiteLLM settles those.
    return Arguments(passed | {"drop_params": True}, sorted(set(ignored)))


def _handling_fields(target: Target, protocol: str, body: Object) -> Object:
    """Those that go past LiteLLM, which would drop them or take them for its own."""
    fields = {name: value for name, value in target.handling_fields(body).items() if name not in _STEERING}
    if protocol == "rerank" or not (target.direct or target.traits.takes_any_field):
        return {}
    spoken = spoken_protocol(target, protocol)
    carried = handling.carried(fields, protocol, target, spoken)
    if handling.is_for_gateway(fields, target):
        return carried
    # LiteLLM knows which models take the fields that it knows, except `user`, which it keeps from all but OpenAI's.
    known = _ALLOWED[protocol] - {"user"} if spoken == protocol else _ALLOWED[protocol]
    return {name: value for name, value in carried.items() if name not in known and fields.get(name) == value}


def _allowed_fields(
    target: Target, protocol: str, body: Object, reserved: Collection[str], *, native: bool
) -> Arguments:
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
            raise bridged_prompt.cannot_bridge(target, protocol, param=name, what=f"The field '{name}'")
    # The proxy honours `store` itself, so it is not reported as ignored.
    return Arguments(passed, ignored=sorted(others.keys() - {"store"}))


def _check_for_litellms_own_tools(target: Target, protocol: str, body: Object) -> None:
    """LiteLLM would call such a tool itself, from inside the proxy's process."""
    for path, holder in bridged_prompt.tool_holders(body).items():
        for index, tool in enumerate(as_objects(holder["tools"])):
            if tool.get("type") == "mcp" and as_text(tool.get("server_url")).startswith("litellm_proxy"):
                raise bridged_prompt.hosted_tool_error(target, protocol, tool, f"{path}[{index}]")
