"""OpenAI Chat Completions."""

from typing import Any

from context_proxy.errors import ProxyError
from context_proxy.history.content import Content, Kind, Part, Role
from context_proxy.protocols import envelope, parts
from context_proxy.protocols.adapter import Prompt, Reply, Request, StreamAssembler
from context_proxy.protocols.chat.stream import ChatAssembler, read_reply
from context_proxy.text import jsonio
from context_proxy.text.clipping import clip
from context_proxy.text.jsonio import Object, as_object, as_objects, as_text

_ROLES = {
    "system": Role.SYSTEM,
    "developer": Role.SYSTEM,
    "assistant": Role.ASSISTANT,
    "tool": Role.TOOL,
    "function": Role.TOOL,
}
_MAX_TOKENS = ("max_completion_tokens", "max_tokens")
_THINKING = ("thinking_blocks", "reasoning_details", "reasoning_content", "reasoning")


class Chat:
    name = "chat"
    field = "messages"
    summary_is_message = True

    def parse(self, body: Object) -> Request:
        messages = envelope.items_of(body, "messages")
        skip = envelope.count_leading(messages)
        tools = envelope.tools_of(body, "tools", "functions", "response_format")
        options = envelope.max_tokens_of(body, *_MAX_TOKENS), envelope.stream_of(body)
        return Request(body, envelope.model_of(body), messages[:skip], messages[skip:], skip, tools, *options)

    def read(self, item: Object) -> Content:
        if not (role_name := as_text(item.get("role"))):
            raise ValueError("it has no 'role'")
        role, name = _ROLES.get(role_name, Role.USER), as_text(item.get("name"))
        found = parts.read_content(item.get("content"))
        if role is Role.TOOL:
            return Content(role, [Part(Kind.RESULT, id=as_text(item.get("tool_call_id")) or name), *found])
        if role is Role.ASSISTANT and len(item) > 2 - ("content" not in item):
            found += _assistant_parts(item)
        return Content(role, found, name)

    def count_messages(self, system_messages: list[Object]) -> int:
        return len(system_messages)

    def inherit(self, system_messages: list[Object], stored: list[Object]) -> list[Object]:
        return system_messages or stored

    def shorten(self, item: Object, keep: int) -> Object:
        short = dict(item)
        if "content" in item:
            short["content"] = parts.shorten_content(item["content"], keep, "text")
        if calls := as_objects(item.get("tool_calls")):
            short["tool_calls"] = [_shorten_call(call, keep // len(calls)) for call in calls]
        if not item.get("thinking_blocks") and not item.get("reasoning_details"):  # signed thinking may not be touched
            short.update({key: clip(item[key], keep) for key in _THINKING if isinstance(item.get(key), str)})
        return _shorten_call(short, keep, "function_call")

    def without_results(self, item: Object) -> Object:
        return item

    def unmarked(self, item: Object) -> Object:
        return parts.without_cache_marks(item)

    def prepend(self, item: Object, text: str) -> Object:
        return parts.with_prefix(item, text)

    def without_thinking(self, item: Object) -> Object | None:
        bare = {key: value for key, value in item.items() if key not in _THINKING}
        if isinstance(content := item.get("content"), list):
            bare["content"] = [part for part in content if parts.read_part(part).kind is not Kind.THINKING] or ""
        return bare

    def assemble(self, request: Request, prompt: Prompt) -> Object:
        body = dict(request.body)
        system_messages, items = envelope.with_summary(prompt, prompt.system_messages, "text")
        if "cache_control" not in body and len(items) == len(prompt.items):
            items = parts.with_cache_marks(items, prompt.cache_after, [system_messages, request.tools])
        body["messages"] = system_messages + items
        if prompt.max_tokens:
            body.update(
                dict.fromkeys([name for name in _MAX_TOKENS if body.get(name)] or ["max_tokens"], prompt.max_tokens)
            )
        return body

    def question(self, text: str, max_tokens: int) -> Object:
        return {"messages": [{"role": "user", "content": text}], "max_tokens": max_tokens}

    def reply(self, body: Object, request: Request | None) -> Reply:
        choices = as_objects(body.get("choices"))
        if not choices:
            return Reply([], read_reply({}, None, body.get("usage")).usage)
        return read_reply(as_object(choices[0].get("message")), choices[0].get("finish_reason"), body.get("usage"))

    def assembler(self, request: Request) -> StreamAssembler:
        return ChatAssembler()

    def error(self, error: ProxyError) -> Object:
        return envelope.openai_error(error)

    def export(self, system_messages: list[Object], items: list[Object]) -> Object:
        return {"messages": system_messages + items}

    def from_export(self, document: Object) -> Request:
        return self.parse({"model": "none", "messages": document.get("messages"), "tools": document.get("tools")})


def _assistant_parts(item: Object) -> list[Part]:
    found = [Part(Kind.TEXT, as_text(item.get("refusal")))] if item.get("refusal") else []
    if not isinstance(item.get("tool_calls"), list | None):
        raise ValueError("its 'tool_calls' must be a list")
    for call in as_objects(item.get("tool_calls")):
        function = as_object(call.get("function") or call.get("custom"))
        arguments = parts.call_arguments(function.get("arguments", function.get("input")) or "{}")
        found.append(Part(Kind.CALL, arguments, as_text(call.get("id")), as_text(function.get("name"))))
    if function := as_object(item.get("function_call")):
        name = as_text(function.get("name"))
        found.append(Part(Kind.CALL, parts.call_arguments(function.get("arguments") or "{}"), name, name))
    thinking = as_text(item.get("reasoning_content") or item.get("reasoning"))
    if not thinking and (blocks := item.get("thinking_blocks") or item.get("reasoning_details")):
        return [*found, Part(Kind.THINKING, estimate=len(jsonio.dumps(blocks)) // 6)]
    return [*found, Part(Kind.THINKING, thinking)] if thinking else found


def _shorten_call(call: Object, keep: int, field: str = "function") -> Object:
    function: Any = call.get(field)
    if isinstance(function, dict) and "arguments" in function:
        return {**call, field: {**function, "arguments": parts.shorten_arguments(function["arguments"], keep)}}
    if custom := as_object(call.get("custom")):
        return {**call, "custom": {**custom, "input": clip(as_text(custom.get("input")), keep)}}
    return call
