"""Anthropic Messages."""

from typing import Any

from context_proxy.errors import ProxyError, invalid
from context_proxy.history.content import Content, Kind, Part, Role
from context_proxy.protocols import envelope, parts
from context_proxy.protocols.adapter import Prompt, Reply, Request, StreamAssembler
from context_proxy.protocols.messages.stream import MessagesAssembler, anthropic_error, read_reply
from context_proxy.text.jsonio import Object, as_object, as_objects, as_text

_ROLES = {"system": Role.SYSTEM, "assistant": Role.ASSISTANT}
_SMALLEST_THINKING_BUDGET = 1024


class Messages:
    name = "messages"
    field = "messages"
    summary_is_message = False

    def parse(self, body: Object) -> Request:
        items = envelope.items_of(body, "messages")
        if not isinstance(system := body.get("system"), str | list | None):
            raise invalid("system", "must be a string or a list of text blocks")
        system_messages = [{"role": "system", "content": system}] if system else []
        tools = envelope.tools_of(body, "tools", "output_config")
        options = envelope.max_tokens_of(body, "max_tokens"), envelope.stream_of(body)
        return Request(body, envelope.model_of(body), system_messages, items, 0, tools, *options)

    def read(self, item: Object) -> Content:
        if not (role_name := as_text(item.get("role"))):
            raise ValueError("it has no 'role'")
        role, content = _ROLES.get(role_name, Role.USER), item.get("content")
        if not isinstance(content, list):
            return Content(role, parts.read_content(content))
        found = [part for block in content for part in _read_block(block)]
        if role_name == "user" and any(part.kind is Kind.RESULT for part in found):
            role = Role.MIXED if any(map(_is_speech, content)) else Role.TOOL
        return Content(role, found)

    def count_messages(self, system_messages: list[Object]) -> int:
        return 0

    def inherit(self, system_messages: list[Object], stored: list[Object]) -> list[Object]:
        return system_messages or stored

    def shorten(self, item: Object, keep: int) -> Object:
        whole = item.get("content")
        content = parts.shorten_content(whole, keep, "text")
        if isinstance(whole, list):
            if any(_type(block) == "tool_result" for block in whole):
                content = [block if _is_speech(block) else short for block, short in zip(whole, content, strict=True)]
            share = keep // max(1, sum(_type(block) in ("tool_use", "tool_result") for block in content))
            content = [_shorten_block(block, share) for block in content]
        return {**item, "content": content}

    def prepend(self, item: Object, text: str) -> Object:
        """The API wants tool results first."""
        blocks = as_objects(item.get("content"))
        if not (results := [block for block in blocks if _type(block) == "tool_result"]):
            return parts.with_prefix(item, text)
        return {**item, "content": results + parts.with_prefix(self.without_results(item), text)["content"]}

    def without_results(self, item: Object) -> Object:
        if not isinstance(content := item.get("content"), list):
            return item
        return {**item, "content": [block for block in content if _type(block) != "tool_result"]}

    def unmarked(self, item: Object) -> Object:
        return parts.without_cache_marks(item)

    def without_thinking(self, item: Object) -> Object | None:
        if not isinstance(content := item.get("content"), list):
            return item
        kept = [block for block in content if _type(block) not in ("thinking", "redacted_thinking")]
        return {**item, "content": kept} if kept or not content else None

    def assemble(self, request: Request, prompt: Prompt) -> Object:
        body, items = dict(request.body), prompt.items
        if prompt.system_messages:
            body["system"] = prompt.system_messages[0]["content"]
        if prompt.summary and prompt.placement == "user":
            items = envelope.summary_as_user(prompt.summary, items, "text")
        elif prompt.summary and prompt.placement == "merged" and prompt.system_messages:
            body["system"] = parts.with_suffix(prompt.system_messages[0], prompt.summary)["content"]
        elif prompt.summary:
            body["system"] = [*parts.as_parts(body.get("system")), {"type": "text", "text": prompt.summary}]
        if "cache_control" not in body and len(items) == len(prompt.items):
            items = parts.with_cache_marks(items, prompt.cache_after, [body.get("system"), request.tools])
        body["messages"] = items
        if prompt.max_tokens:
            body["max_tokens"] = prompt.max_tokens
            thinking = as_object(body.get("thinking"))
            if isinstance(budget := thinking.get("budget_tokens"), int) and budget >= prompt.max_tokens:
                body["thinking"] = {**thinking, "budget_tokens": max(prompt.max_tokens // 2, _SMALLEST_THINKING_BUDGET)}
        return body

    def question(self, text: str, max_tokens: int) -> Object:
        return {"messages": [{"role": "user", "content": text}], "max_tokens": max_tokens}

    def reply(self, body: Object, request: Request | None) -> Reply:
        return read_reply(body.get("content"), body.get("stop_reason"), as_object(body.get("usage")))

    def assembler(self, request: Request) -> StreamAssembler:
        return MessagesAssembler()

    def error(self, error: ProxyError) -> Object:
        return anthropic_error(error)

    def export(self, system_messages: list[Object], items: list[Object]) -> Object:
        return {
            "protocol": self.name,
            **({"system": system_messages[0]["content"]} if system_messages else {}),
            "messages": items,
        }

    def from_export(self, document: Object) -> Request:
        return self.parse({"model": "none", **{key: document.get(key) for key in ("system", "messages", "tools")}})


def _type(block: Any) -> str:
    return as_text(as_object(block).get("type"))


def _is_speech(block: Any) -> bool:
    """Agents put notes of their own beside tool results, inside a tag such as <system-reminder>."""
    return _type(block) == "text" and as_text(block.get("text")).lstrip()[:1] not in ("", "<")


def _read_block(block: Any) -> list[Part]:
    if _type(block) == "tool_use":
        arguments = parts.call_arguments(block.get("input") or {})
        return [Part(Kind.CALL, arguments, as_text(block.get("id")), as_text(block.get("name")))]
    if _type(block) == "tool_result":
        nested = [part._replace(in_result=True) for part in parts.read_content(block.get("content"))]
        return [Part(Kind.RESULT, id=as_text(block.get("tool_use_id"))), *nested]
    return [parts.read_part(block)]


def _shorten_block(block: Any, keep: int) -> Any:
    if _type(block) == "tool_use" and "input" in block:
        return {**block, "input": parts.shorten_object(block["input"], keep)}
    if _type(block) == "tool_result" and "content" in block:
        return {**block, "content": parts.shorten_content(block["content"], keep, "text")}
    return block
