"""Readies a request's tools and messages for another protocol, where LiteLLM's own translation falls short.

Each function changes the body that it is given. Those that leave something out return its name.
"""

from context_proxy.errors import ProxyError
from context_proxy.history.client_wordings import is_billing_line
from context_proxy.protocols.cache_marks import with_cache_marks, with_item_marks
from context_proxy.protocols.editing import as_parts
from context_proxy.providers.upstream import Target
from context_proxy.text.jsonio import Object, as_object, as_objects, as_text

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


def cannot_bridge(target: Target, protocol: str, *, param: str, what: str) -> ProxyError:
    message = (
        f"{what} cannot be bridged to the route '{target.route.name}', which speaks {', '.join(target.protocols)}. "
        f"Leave it out, or add '{protocol}' to the route's protocols if its upstream speaks that."
    )
    return ProxyError(400, "cannot_bridge", message, param=param)


def tool_holders(body: Object) -> dict[str, Object]:
    """The body, and each input item that brings tools of its own, by the path of their `tools`."""
    items = {f"input[{index}].tools": item for index, item in enumerate(as_objects(body.get("input")))}
    return {path: holder for path, holder in {"tools": body, **items}.items() if as_objects(holder.get("tools"))}


def hosted_tool_error(target: Target, protocol: str, tool: Object, param: str) -> ProxyError:
    what = f"The hosted tool '{as_text(tool.get('type'))[:_MAX_QUOTED]}'"
    return cannot_bridge(target, protocol, param=param, what=what)


def leave_out_hosted_tools(target: Target, protocol: str, body: Object) -> list[str]:
    """A hosted tool runs at the provider, so it cannot follow a request into another protocol.

    Agents offer a web search beside their own tools in every request, and can work without it. A search for tools is
    not missed either, since deferred tools are bridged as plain ones. Any other hosted tool is refused.
    """
    holders = tool_holders(body)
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
                raise hosted_tool_error(target, protocol, tool, f"{path}[{index}]")
            left_out.append(f"tools.{kind}")
        if len(kept) < len(as_objects(holder["tools"])):
            holder["tools"] = kept
    return left_out


def _runs_at_client(tool: Object) -> bool:
    kind = as_text(tool.get("type"))
    return kind in _CLIENT_TOOL_TYPES or (kind == "tool_search" and tool.get("execution") == "client")


def leave_out_setting_items(target: Target, body: Object) -> list[str]:
    """Raises ProxyError for any other item of Responses that has no counterpart."""
    kinds = [as_text(item.get("type")) for item in as_objects(body.get("input"))]
    for kind in kinds:
        if kind not in _BRIDGED_ITEM_TYPES and kind != _SETTING_ITEM_TYPE:
            raise cannot_bridge(target, "responses", param="input", what=f"An item of type '{kind[:_MAX_QUOTED]}'")
    if _SETTING_ITEM_TYPE not in kinds:
        return []
    body["input"] = [item for item in as_objects(body["input"]) if item.get("type") != _SETTING_ITEM_TYPE]
    return [f"input.{_SETTING_ITEM_TYPE}"]


def merge_instructions(body: Object) -> None:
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


def drop_billing_line(body: Object) -> None:
    """Any other provider would take it for the start of the prompt, and never find that in its cache."""
    blocks = as_objects(body.get("system"))
    if blocks and is_billing_line(as_text(blocks[0].get("text"))):
        body["system"] = blocks[1:]


def spell_out_tool_references(body: Object) -> None:
    """The result of a search for tools names them in blocks that LiteLLM drops, which would leave it empty."""
    for message in as_objects(body.get("messages")):
        for block in as_objects(message.get("content")):
            for part in as_objects(block.get("content")):
                if part.get("type") == "tool_reference":
                    name = as_text(part.pop("tool_name", None))
                    part.update(type="text", text=f"The tool {name} can be called.")


def part_words_from_results(body: Object) -> None:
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


def lower_reply_limit(target: Target, body: Object) -> None:
    """A client sets its limit for the model that it has in mind, and a provider refuses one that is too high."""
    for name in _LIMIT_FIELDS:
        if target.longest_reply and isinstance(body.get(name), int):
            body[name] = min(body[name], target.longest_reply)


def mark_for_cache(target: Target, protocol: str, body: Object) -> None:
    """Clients of OpenAI's protocols count on a cache that needs no marks. A prompt that has some is left as it is."""
    if not target.family.needs_cache_marks or target.route.cache_breakpoints is False:
        return
    field = "input" if protocol == "responses" else "messages"
    items = as_objects(body.get(field))
    # Writing to the cache costs extra, which a lone question never earns back.
    goes_on = tool_holders(body) or any(item.get("role") == "assistant" for item in items)
    if items and goes_on:
        mark = with_item_marks if protocol == "responses" else with_cache_marks
        body[field] = mark(items, [len(items) - 1], rest_of_prompt=body.get("tools"))
