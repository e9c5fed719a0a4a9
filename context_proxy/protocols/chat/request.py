"""The adapter for OpenAI Chat Completions.

The system prompt is the run of system messages at the start of `messages`. An assistant message carries its tool calls
in `tool_calls`, and each result is a message of its own. The older form, `function_call` with the role "function", has
no call IDs, so the function's name stands in for one. Reasoning is not part of OpenAI's protocol, and the providers
that add it do so under several names.
"""

from context_proxy.history.message import Content, Kind, Part, Role
from context_proxy.protocols import base
from context_proxy.protocols.base import Prompt, ProtocolAdapter, Reply, Request, StreamAssembler
from context_proxy.protocols.chat.hidden_tool import ChatTools
from context_proxy.protocols.chat.reply import ChatAssembler, read_reply, read_usage
from context_proxy.protocols.clip import Clip, shorten_arguments, shorten_content
from context_proxy.protocols.parts import read_call, read_content, read_part
from context_proxy.text import jsonio, plain
from context_proxy.text.jsonio import Object, as_object, as_objects, as_text

# Any other role is read as the user's.
_ROLES = {
    "system": Role.SYSTEM,
    "developer": Role.SYSTEM,
    "assistant": Role.ASSISTANT,
    "tool": Role.TOOL,
    "function": Role.TOOL,
}
_MAX_TOKENS_FIELDS = ("max_completion_tokens", "max_tokens")
_THINKING_FIELDS = ("thinking_blocks", "reasoning_details", "reasoning_content", "reasoning")

# A rough figure for the JSON of thinking blocks, which mixes text with signatures and encrypted data.
_THINKING_BYTES_PER_TOKEN = 6


class Chat(ProtocolAdapter):
    name = "chat"
    hidden_tools = ChatTools
    field = "messages"

    def parse(self, body: Object) -> Request:
        messages = base.items_of(body, "messages")
        offset = base.count_system_messages(messages)
        return Request(
            body=body,
            system_messages=messages[:offset],
            items=messages[offset:],
            offset=offset,
            tools=base.tools_of(body, "tools", "functions", "response_format"),
            max_tokens=base.max_tokens_of(body, *_MAX_TOKENS_FIELDS),
            stream=base.stream_of(body),
            json_mode=base.is_json_mode(body.get("response_format")),
            model=base.model_of(body),
        )

    def read(self, item: Object) -> Content:
        role_name = as_text(item.get("role"))
        if not role_name:
            raise ValueError("it has no 'role'")
        role = _ROLES.get(role_name, Role.USER)
        name = as_text(item.get("name"))
        parts = read_content(item.get("content"))

        if role is Role.TOOL:
            call_id = as_text(item.get("tool_call_id")) or name
            return Content(role, [Part(Kind.RESULT, id=call_id), *parts])
        # Most replies have a role, content and nothing else, which saves looking for each of the other fields.
        is_plain = len(item) == 2 and "content" in item
        if role is Role.ASSISTANT and not is_plain:
            if item.get("refusal"):
                parts.append(Part(Kind.TEXT, as_text(item["refusal"])))
            parts += _read_calls(item)
            parts += _read_thinking(item)
            if audio := as_text(as_object(item.get("audio")).get("id")):
                parts.append(Part(Kind.TEXT, detail=audio))  # the provider plays it to the model
        return Content(role, parts, name)

    def has_client_tools(self, body: Object) -> bool:
        return any(tool.get("function") or tool.get("custom") for tool in as_objects(body.get("tools")))

    def shorten(self, item: Object, clip: Clip) -> Object:
        short = dict(item)
        if "content" in item:
            short["content"] = shorten_content(item["content"], clip)

        calls = as_objects(item.get("tool_calls"))
        if calls:
            share = clip.shared_by(len(calls))
            short["tool_calls"] = [_shorten_call(call, share, field="function") for call in calls]

        # Thinking that comes in blocks is signed, and the provider refuses it once it has been changed.
        is_signed = item.get("thinking_blocks") or item.get("reasoning_details")
        if not is_signed:
            for field in _THINKING_FIELDS:
                if isinstance(item.get(field), str):
                    short[field] = plain.clip(item[field], clip.keep)  # it cannot be fetched

        # In the older form, the message itself holds its one call.
        return _shorten_call(short, clip, field="function_call")

    def without_thinking(self, item: Object) -> Object | None:
        bare = {key: value for key, value in item.items() if key not in _THINKING_FIELDS}
        content = item.get("content")
        if isinstance(content, list):
            kept = [part for part in content if read_part(part).kind is not Kind.THINKING]
            bare["content"] = kept or ""  # an empty list is not valid content
        return bare

    def assemble(self, request: Request, prompt: Prompt) -> Object:
        body = dict(request.body)
        system_messages, items, *_ = self.place_summary(prompt)
        body["messages"] = system_messages + items

        if prompt.max_tokens:
            # Some models accept only one of the two names, so the client's choice is kept.
            fields_in_use = [field for field in _MAX_TOKENS_FIELDS if body.get(field)]
            for field in fields_in_use or ["max_tokens"]:
                body[field] = prompt.max_tokens
        return body

    def reply(self, body: Object, request: Request | None) -> Reply:
        usage = read_usage(body.get("usage"))
        choices = as_objects(body.get("choices"))
        if not choices:
            return Reply(items=[], usage=usage)
        first = choices[0]
        return read_reply(as_object(first.get("message")), finish_reason=first.get("finish_reason"), usage=usage)

    def assembler(self, request: Request) -> StreamAssembler:
        return ChatAssembler()

    def export(self, system_messages: list[Object], items: list[Object]) -> Object:
        return {"messages": system_messages + items}


def _read_calls(message: Object) -> list[Part]:
    calls = message.get("tool_calls")
    if calls is not None and not isinstance(calls, list):
        raise ValueError("its 'tool_calls' must be a list")

    parts = []
    for call in as_objects(calls):
        # A custom tool takes free text as its `input`, where a function takes JSON as its `arguments`.
        tool = as_object(call.get("function") or call.get("custom"))
        arguments = tool.get("arguments", tool.get("input")) or "{}"
        parts.append(read_call(call_id=as_text(call.get("id")), name=as_text(tool.get("name")), arguments=arguments))

    function = as_object(message.get("function_call"))
    if function:
        name = as_text(function.get("name"))
        parts.append(read_call(call_id=name, name=name, arguments=function.get("arguments") or "{}"))
    return parts


def _read_thinking(message: Object) -> list[Part]:
    """A message often has the same thinking as text and as blocks. The text is preferred, since it can be counted."""
    text = as_text(message.get("reasoning_content") or message.get("reasoning"))
    if text:
        return [Part(Kind.THINKING, text)]
    blocks = message.get("thinking_blocks") or message.get("reasoning_details")
    if blocks:
        return [Part(Kind.THINKING, estimate=len(jsonio.dumps(blocks)) // _THINKING_BYTES_PER_TOKEN)]
    return []


def _shorten_call(call: Object, clip: Clip, *, field: str) -> Object:
    """Shorten the arguments of the function in `field`, or else the input of a custom tool."""
    function = call.get(field)
    if isinstance(function, dict) and "arguments" in function:
        return {**call, field: {**function, "arguments": shorten_arguments(function["arguments"], clip)}}
    custom = as_object(call.get("custom"))
    if custom:
        return {**call, "custom": {**custom, "input": clip.applied_to(as_text(custom.get("input")))}}
    return call
