"""Readies a client's request for LiteLLM: which fields it may see, and what a bridge to another protocol needs.

LiteLLM takes a request's fields as keyword arguments, alongside its own, and some of its own can redirect a key or
forge a reply. So only the fields on an allowlist are passed. Any other field is sent in `extra_body` if the provider
takes the body as it is, is refused if the answer would be different without it, and is otherwise left out and named in
a response header. The fields that say how the text is to be handled reach any target that takes them.

A request is "native" when the upstream speaks its protocol. Otherwise LiteLLM bridges it to another, and less survives:
its tools and messages are readied where LiteLLM's translation falls short, and what the model cannot take is taken out.
"""

import threading
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from cachetools import TTLCache

from context_proxy.errors import ProxyError
from context_proxy.history.client_wordings import is_billing_line
from context_proxy.protocols import ADAPTERS
from context_proxy.protocols.cache_marks import Marks, with_marks
from context_proxy.protocols.parts import as_parts
from context_proxy.providers import upstream
from context_proxy.providers.refusals import Quirk
from context_proxy.providers.upstream import Target
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object, as_object, as_objects, as_text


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
_CLIENT_TOOL_TYPES = {"", "function", "custom", "namespace"}
_BRIDGED_ITEM_TYPES = {
    *("", "message", "reasoning", "additional_tools", "web_search_call", "tool_search_call", "tool_search_output"),
    *("function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output"),
}
_SETTING_ITEM_TYPE = "configuration_update"  # changes the reasoning effort from there on
_LIMIT_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_PAUSE = "[The user adds:]"  # stands between a tool's result and the user's words, where a provider demands a reply
_MAX_QUOTED = 60  # characters of a client's own text in an error

# Without one of these the answer would be wrong, unless it has one of the values that ask for nothing.
_ESSENTIAL_MODEL_FIELDS: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "tool_choice": ("auto",),
    "function_call": ("auto",),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "stop": ([], ""),
    "logit_bias": ({},),
    "tools": ([],),
    "functions": ([],),
    "audio": (),
    "web_search_options": (),
}
_ORDINARY = _names("""
    temperature top_p presence_penalty frequency_penalty seed prediction parallel_tool_calls reasoning_effort thinking
    verbosity user safety_identifier service_tier store prompt_cache_key prompt_cache_retention
""")
_REASONING = ("reasoning_effort", "thinking")
# These stand in for values that LiteLLM has yet to translate, or that are too large to be translated twice.
_ANY_TOOLS = [{"type": "function", "function": {"name": "any", "parameters": {"type": "object", "properties": {}}}}]
_ANY_SCHEMA = {"type": "json_schema", "json_schema": {"name": "any", "schema": {"type": "object", "properties": {}}}}
_ANY_EFFORT = "high"  # the one level that every reasoning model has
_OPTIONS_THAT_MATTER = ("allowed_openai_params", "base_model", "api_version")
_MOST_ANSWERS = 4096
_ANSWER_SECONDS = 600  # an answer may rest on what a server said, or on a table that a host program changes

Takes = Callable[[str, Any], bool]  # whether the model takes this value in this field of Chat Completions


class Arguments(NamedTuple):
    passed: Object
    ignored: list[str]


def arguments(target: Target, protocol: str, body: Object, *, reserved: Collection[str], takes: Takes) -> Arguments:
    """`reserved` are the names that LiteLLM takes for its own. The objects inside `body` may be changed."""
    native = target.speaks(protocol)
    _check_for_litellms_own_tools(target, protocol, body)
    handled = _handling_fields(target, protocol, body)
    rest = {name: value for name, value in body.items() if name not in handled}
    passed, ignored = _allowed_fields(target, protocol, rest, reserved, native=native)
    if handled:
        passed["extra_body"] = passed.get("extra_body", {}) | handled
    if not native or target.name != target.model:
        _lower_reply_limit(target, passed)
    if protocol == "embeddings" or (native and protocol != "chat"):
        return Arguments(passed, sorted(ignored))

    # LiteLLM takes Chat Completions for any provider, so even a native request may be translated.
    if protocol != "chat":
        ignored += _leave_out_hosted_tools(target, protocol, passed)
    if protocol == "responses":
        ignored += _leave_out_setting_items(target, passed)
        if not target.profile.family.needs_cache_marks:  # merging would lose the client's marks
            _merge_instructions(passed)
    if protocol == "messages":
        _drop_billing_line(passed)
        _spell_out_tool_references(passed)
        if target.traits.refuses_user_after_tool:
            _part_words_from_results(passed)
    else:
        _mark_for_cache(target, protocol, passed)
    ignored += _leave_out_unsupported(target, protocol, passed, takes)
    # Some fields are refused only together, such as a temperature beside reasoning. LiteLLM settles those.
    return Arguments(passed | {"drop_params": True}, sorted(set(ignored)))


def spoken_protocol(target: Target, protocol: str) -> str:
    """The one in which LiteLLM calls a server that has OpenAI's or Anthropic's API."""
    if protocol in ("embeddings", "rerank"):
        return protocol
    if target.protocols == ("messages",):
        return "messages"
    if goes_to_responses(target, protocol) or (protocol == "responses" and protocol in target.protocols):
        return "responses"
    return "chat"


def goes_to_responses(target: Target, protocol: str) -> bool:
    """Whether the request has to be bridged to Responses, since the upstream speaks nothing else that would do."""
    is_foreign = protocol in ("chat", "messages") and protocol not in target.protocols
    return is_foreign and "responses" in target.protocols and "chat" not in target.protocols


def _handling_fields(target: Target, protocol: str, body: Object) -> Object:
    """Those that go past LiteLLM, which would drop them or take them for its own."""
    fields = {name: value for name, value in target.handling_fields(body).items() if name not in _STEERING}
    if protocol == "rerank" or not (target.direct or target.traits.takes_any_field):
        return {}
    spoken = spoken_protocol(target, protocol)
    carried = upstream.carried(fields, protocol, target, spoken)
    if upstream.is_for_gateway(fields, target):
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
            raise _cannot_bridge(target, protocol, param=name, what=f"The field '{name}'")
    # The proxy honours `store` itself, so it is not reported as ignored.
    return Arguments(passed, ignored=sorted(others.keys() - {"store"}))


def _check_for_litellms_own_tools(target: Target, protocol: str, body: Object) -> None:
    """LiteLLM would call such a tool itself, from inside the proxy's process."""
    for path, holder in _tool_holders(body).items():
        for index, tool in enumerate(as_objects(holder["tools"])):
            if tool.get("type") == "mcp" and as_text(tool.get("server_url")).startswith("litellm_proxy"):
                raise _hosted_tool_error(target, protocol, tool, f"{path}[{index}]")


def _cannot_bridge(target: Target, protocol: str, *, param: str, what: str) -> ProxyError:
    message = (
        f"{what} cannot be bridged to the route '{target.route.name}', which speaks {', '.join(target.protocols)}. "
        f"Leave it out, or add '{protocol}' to the route's protocols if its upstream speaks that."
    )
    return ProxyError(400, "cannot_bridge", message, param=param)


# Tools and messages. Each function changes the body that it is given, and returns the names of what it leaves out.


def _tool_holders(body: Object) -> dict[str, Object]:
    """The body, and each input item that brings tools of its own, by the path of their `tools`."""
    items = {f"input[{index}].tools": item for index, item in enumerate(as_objects(body.get("input")))}
    return {path: holder for path, holder in {"tools": body, **items}.items() if as_objects(holder.get("tools"))}


def _hosted_tool_error(target: Target, protocol: str, tool: Object, param: str) -> ProxyError:
    what = f"The hosted tool '{as_text(tool.get('type'))[:_MAX_QUOTED]}'"
    return _cannot_bridge(target, protocol, param=param, what=what)


def _leave_out_hosted_tools(target: Target, protocol: str, body: Object) -> list[str]:
    """A hosted tool runs at the provider, so it cannot follow a request into another protocol.

    Agents offer a web search beside their own tools in every request, and can work without it. A search for tools is
    not missed either, since deferred tools are bridged as plain ones. Any other hosted tool is refused.
    """
    holders = _tool_holders(body)
    has_own_tools = any(_runs_at_client(tool) for holder in holders.values() for tool in as_objects(holder["tools"]))
    choice = as_object(body.get("tool_choice"))
    left_out = []
    for path, holder in holders.items():
        kept = []
        for index, tool in enumerate(as_objects(holder["tools"])):
            kind = as_text(tool.get("type"))
            if _runs_at_client(tool) or (kind.startswith("web_search") and target.traits.has_web_search):
                kept.append(tool)
                continue
            is_forced = choice.get("type") == kind or ("name" in choice and choice["name"] == tool.get("name"))
            if is_forced or not has_own_tools or not kind.startswith(("web_search", "tool_search")):
                raise _hosted_tool_error(target, protocol, tool, f"{path}[{index}]")
            left_out.append(f"tools.{kind}")
        if len(kept) < len(as_objects(holder["tools"])):
            holder["tools"] = kept
    return left_out


def _runs_at_client(tool: Object) -> bool:
    kind = as_text(tool.get("type"))
    return kind in _CLIENT_TOOL_TYPES or (kind == "tool_search" and tool.get("execution") == "client")


def _leave_out_setting_items(target: Target, body: Object) -> list[str]:
    """Raises ProxyError for any other item of Responses that has no counterpart."""
    kinds = [as_text(item.get("type")) for item in as_objects(body.get("input"))]
    for kind in kinds:
        if kind not in _BRIDGED_ITEM_TYPES and kind != _SETTING_ITEM_TYPE:
            raise _cannot_bridge(target, "responses", param="input", what=f"An item of type '{kind[:_MAX_QUOTED]}'")
    if _SETTING_ITEM_TYPE not in kinds:
        return []
    body["input"] = [item for item in as_objects(body["input"]) if item.get("type") != _SETTING_ITEM_TYPE]
    return [f"input.{_SETTING_ITEM_TYPE}"]


def _merge_instructions(body: Object) -> None:
    """Makes one text of the developer messages that open a Responses request.

    Codex sends several. Each would become a system message, and many models refuse a second one, or heed only the last.
    """
    items = as_objects(body.get("input"))
    texts = [as_text(body.get("instructions"))]
    kept = []
    for index, item in enumerate(items):
        parts = as_objects(as_parts(item.get("content")))
        if item.get("type") == "additional_tools":
            kept.append(item)
        elif item.get("role") == "developer" and all("text" in part for part in parts):
            texts += [as_text(part["text"]) for part in parts]
        else:
            if len(texts) > 1:
                body["instructions"], body["input"] = "\n\n".join(filter(None, texts)), kept + items[index:]
            return


def _drop_billing_line(body: Object) -> None:
    """Any other provider would take it for the start of the prompt, and never find that in its cache."""
    blocks = as_objects(body.get("system"))
    if blocks and is_billing_line(as_text(blocks[0].get("text"))):
        body["system"] = blocks[1:]


def _spell_out_tool_references(body: Object) -> None:
    """The result of a search for tools names them in blocks that LiteLLM drops, which would leave it empty."""
    for message in as_objects(body.get("messages")):
        for block in as_objects(message.get("content")):
            for part in as_objects(block.get("content")):
                if part.get("type") == "tool_reference":
                    name = as_text(part.pop("tool_name", None))
                    part.update(type="text", text=f"The tool {name} can be called.")


def _part_words_from_results(body: Object) -> None:
    """Messages allows a user's words beside tool results. Bridged, they would follow the results directly."""
    messages = []
    for message in as_objects(body.get("messages")):
        blocks = as_objects(message.get("content"))
        results = [block for block in blocks if block.get("type") == "tool_result"]
        others = [block for block in blocks if block.get("type") != "tool_result"]
        if results and others:
            pause = {"role": "assistant", "content": _PAUSE}
            messages += [message | {"content": results}, pause, message | {"content": others}]
        else:
            messages.append(message)
    body["messages"] = messages


def _lower_reply_limit(target: Target, body: Object) -> None:
    """A client sets its limit for the model that it has in mind, and a provider refuses one that is too high."""
    longest = target.profile.longest_reply
    for name in _LIMIT_FIELDS:
        if longest and isinstance(body.get(name), int):
            body[name] = min(body[name], longest)


def _mark_for_cache(target: Target, protocol: str, body: Object) -> None:
    """Clients of OpenAI's protocols count on a cache that needs no marks. A prompt that has some is left as it is."""
    is_refused = Quirk.NO_CACHE_MARKS in target.profile.quirks
    if not target.profile.family.needs_cache_marks or target.route.cache_breakpoints is False or is_refused:
        return
    field = "input" if protocol == "responses" else "messages"
    items = as_objects(body.get(field))
    # Writing to the cache costs extra, which a lone question never earns back.
    goes_on = _tool_holders(body) or any(item.get("role") == "assistant" for item in items)
    if items and goes_on and not Marks.ANTHROPIC.count_in(items):
        body[field] = with_marks(items, [len(items) - 1], Marks.ANTHROPIC, ADAPTERS[protocol], body)


# The fields that a model cannot take.


class UnsupportedFieldError(ProxyError):
    """The model cannot take a field that the answer depends on."""


class _Field(NamedTuple):
    path: str  # in the client's body, such as text.verbosity
    chat_name: str
    chat_value: Any


class FieldSupport:
    """Asks LiteLLM what a model takes. Each answer costs most of a millisecond, so it is kept.

    That depends on values too: some models take a temperature, but only of 1. So each field is put to LiteLLM by
    itself, in the form that it has in Chat Completions, through which every bridge leads.
    """

    def __init__(self) -> None:
        self._answers: TTLCache[int, bool] = TTLCache(_MOST_ANSWERS, _ANSWER_SECONDS)
        self._lock = threading.Lock()

    def of(self, litellm: Any, options: Object) -> Takes:
        """`options` are those of the call. The function may block, as LiteLLM asks some servers about their models."""
        provider, _, model = options["model"].partition("/")
        about = {name: value for name, value in options.items() if name in _OPTIONS_THAT_MATTER}
        about |= {"model": model.removeprefix("responses/"), "custom_llm_provider": provider, "drop_params": False}

        def takes(name: str, value: Any) -> bool:
            key = hash(jsonio.dumps([about, name, value], default=str))  # a client's value may be large
            with self._lock:
                answer = self._answers.get(key)
            if answer is None:
                answer = _is_accepted(litellm, {**about, name: value})
                with self._lock:
                    self._answers[key] = answer
            return answer

        return takes


def _is_accepted(litellm: Any, arguments: Object) -> bool:
    try:
        litellm.get_optional_params(**arguments)
    except Exception as error:  # noqa: BLE001 - the call itself reports a malformed value
        return not isinstance(error, litellm.UnsupportedParamsError)
    return True


def _leave_out_unsupported(target: Target, protocol: str, body: Object, takes: Takes) -> list[str]:
    """Changes `body`, and returns the paths of the fields that it has lost. Refuses it if it needs one of them."""
    left_out = []
    for field in list(_fields(protocol, body)):
        is_refused = Quirk.NO_REASONING in target.profile.quirks and field.chat_name in _REASONING
        if not is_refused and takes(field.chat_name, field.chat_value):
            continue
        is_essential = (
            field.chat_name in _ESSENTIAL_MODEL_FIELDS
            and field.chat_value not in _ESSENTIAL_MODEL_FIELDS[field.chat_name]
        )
        if is_essential and not target.route.litellm_params.get("drop_params"):
            message = (
                f"The model of the route '{target.route.name}' does not support {field.path} as it was sent, and the "
                "answer would be wrong without it. Leave it out, or use another route."
            )
            raise UnsupportedFieldError(400, "cannot_bridge", message, param=field.path)
        _remove(body, field.path)
        left_out.append(field.path)
    return left_out


def _fields(protocol: str, body: Object) -> Iterator[_Field]:
    for name, value in body.items():
        if name == "tools" and value:
            yield _Field(name, name, _ANY_TOOLS)
        elif protocol == "chat":
            if name in _ORDINARY or name in _ESSENTIAL_MODEL_FIELDS:
                yield _Field(name, name, value)
        elif name == "tool_choice":
            yield _Field(name, name, _choice_in_chat(value))
        elif name == "stop_sequences":
            yield _Field(name, "stop", value)
        elif name == "output_format":
            yield _Field(name, "response_format", _ANY_SCHEMA)
        elif name in ("thinking", "reasoning"):
            yield _Field(name, "reasoning_effort", as_object(value).get("effort") or _ANY_EFFORT)
        elif name in ("text", "output_config"):
            yield from _output_fields(name, as_object(value))
        elif name in _ORDINARY:
            yield _Field(name, name, value)


def _output_fields(name: str, settings: Object) -> Iterator[_Field]:
    if settings.get("verbosity"):
        yield _Field(f"{name}.verbosity", "verbosity", settings["verbosity"])
    if settings.get("effort"):
        yield _Field(f"{name}.effort", "reasoning_effort", _ANY_EFFORT)
    kind = as_text(as_object(settings.get("format")).get("type"))
    if kind:
        yield _Field(f"{name}.format", "response_format", _ANY_SCHEMA if kind == "json_schema" else {"type": kind})


def _choice_in_chat(choice: Any) -> str:
    kind = as_text(as_object(choice).get("type") or choice)
    return kind if kind in ("auto", "none") else "required"


def _remove(body: Object, path: str) -> None:
    name, _, inner = path.partition(".")
    if inner:
        del body[name][inner]
    if not inner or not body[name]:
        del body[name]
