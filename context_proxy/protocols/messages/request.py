"""The adapter for Anthropic Messages.

The system prompt is a field of the body, which is handed to the rest of the proxy as one system message. Tool calls,
tool results and thinking are all blocks in a message's content. Results are sent under the role "user", so that role
does not show that a person spoke: `read` looks at the blocks to tell results, speech and a mix of both apart.
"""

from collections.abc import Container, Sequence
from itertools import accumulate
from typing import Any

from context_proxy.errors import ProxyError, invalid
from context_proxy.history.content import Content, Kind, Part, Role
from context_proxy.protocols import envelope
from context_proxy.protocols.base import Prompt, ProtocolAdapter, Reply, Request, StreamAssembler
from context_proxy.protocols.cache_marks import with_cache_marks
from context_proxy.protocols.editing import as_parts, with_prefix, with_suffix
from context_proxy.protocols.effects import effects_of_message
from context_proxy.protocols.errors import anthropic_error
from context_proxy.protocols.messages import links
from context_proxy.protocols.messages.reply import read_reply
from context_proxy.protocols.messages.stream import MessagesAssembler
from context_proxy.protocols.parts import SEALED_TYPES, THINKING_TYPES, read_call, read_content, read_part
from context_proxy.protocols.placement import summary_as_user
from context_proxy.protocols.shortening import TOOL_BLOCK_TYPES, Clip, shorten_content, shorten_parsed_arguments
from context_proxy.text.jsonio import Object, as_object, as_objects, as_text

# Any other role is read as the user's.
_ROLES = {"system": Role.SYSTEM, "assistant": Role.ASSISTANT}

_LEADING_TYPES = ("tool_result", "compaction")  # the API wants these first in their message

_MIN_THINKING_BUDGET = 1024  # the smallest `budget_tokens` that the API accepts


class Messages(ProtocolAdapter):
    name = "messages"
    field = "messages"
    summary_is_message = False

    def parse(self, body: Object) -> Request:
        items = envelope.items_of(body, "messages")
        system = body.get("system")
        if not isinstance(system, str | list | None):
            raise invalid("system", "must be a string or a list of text blocks")
        system_messages = [{"role": "system", "content": system}] if system else []
        return Request(
            body=body,
            system_messages=system_messages,
            items=items,
            offset=0,
            tools=envelope.tools_of(body, "tools", "output_config"),
            max_tokens=envelope.max_tokens_of(body, "max_tokens"),
            stream=envelope.stream_of(body),
            model=envelope.model_of(body),
            continues_thread=as_object(body.get("thread")).get("type") == "continue",
        )

    def read(self, item: Object) -> Content:
        role_name = as_text(item.get("role"))
        if not role_name:
            raise ValueError("it has no 'role'")
        role = _ROLES.get(role_name, Role.USER)
        content = item.get("content")
        effects = effects_of_message(item)
        is_passing = role is Role.SYSTEM and item.get("clear_at") == "next_user_message"
        settings = {field: item[field] for field in ("output_config", "clear_at") if item.get(field)} or None
        if not isinstance(content, list):
            return Content(role, read_content(content), settings=settings, effects=effects, is_passing=is_passing)

        parts = []
        for block in content:
            parts += _read_block(block)
        if role_name == "user" and any(part.kind is Kind.RESULT for part in parts):
            role = Role.MIXED if any(map(_is_speech, content)) else Role.TOOL
        opens, resumes = links.open_ends(as_objects(content) if role is Role.ASSISTANT else [])
        return Content(
            role, parts, settings=settings, effects=effects, is_passing=is_passing, opens=opens, resumes=resumes
        )

    def count_messages(self, system_messages: list[Object]) -> int:
        return 0

    def shorten(self, item: Object, clip: Clip) -> Object:
        content = item.get("content")
        if not content:
            return item
        shortened = shorten_content(content, clip)
        if not isinstance(content, list):
            return {**item, "content": shortened}

        # That has left the calls and results as they were. They divide the characters among themselves.
        tool_types = [block_type for block_type in map(_type_of, content) if block_type in TOOL_BLOCK_TYPES]
        share = clip.shared_by(len(tool_types))
        has_results = "tool_result" in tool_types

        blocks = []
        for original, short, own_clip in zip(content, shortened, _clips_of(content, share), strict=True):
            if has_results and _is_speech(original):
                # The results are what makes such a message large. What the person wrote beside them stays whole.
                blocks.append(original)
            else:
                blocks.append(_shorten_tool_block(short, own_clip))
        return {**item, "content": blocks}

    def shorten_other_results(self, item: Object, clip: Clip, spared: Container[str]) -> Object:
        content = as_parts(item.get("content"))
        blocks = [
            _shorten_tool_block(block, own_clip)
            if _type_of(block) == "tool_result" and as_text(block.get("tool_use_id")) not in spared
            else block
            for block, own_clip in zip(content, _clips_of(content, clip), strict=True)
        ]
        return {**item, "content": blocks}

    def without_results(self, item: Object) -> Object:
        content = item.get("content")
        if not isinstance(content, list):
            return item
        return {**item, "content": [block for block in content if _type_of(block) != "tool_result"]}

    def with_placeholders(self, item: Object, placeholders: Sequence[str]) -> Object:
        blocks = list(item["content"])
        results = [place for place, block in enumerate(blocks) if _type_of(block) == "tool_result"]
        for place, placeholder in zip(results, placeholders, strict=True):
            if placeholder:
                blocks[place] = {**blocks[place], "content": placeholder}
        return {**item, "content": blocks}

    def only_sealed(self, item: Object) -> Object:
        return {**item, "content": [block for block in item["content"] if _type_of(block) in SEALED_TYPES]}

    def relinked(self, items: list[Object]) -> list[Object]:
        return links.relinked(items)

    def prepend(self, item: Object, text: str) -> Object:
        leading = [block for block in as_objects(item.get("content")) if _type_of(block) in _LEADING_TYPES]
        if not leading:
            return with_prefix(item, text)
        rest = [block for block in item["content"] if _type_of(block) not in _LEADING_TYPES]
        return {**item, "content": [*leading, {"type": "text", "text": text}, *rest]}

    def without_thinking(self, item: Object) -> Object | None:
        content = item.get("content")
        if not isinstance(content, list):
            return item
        kept = [block for block in content if _type_of(block) not in THINKING_TYPES]
        if content and not kept:
            return None  # it held only thinking, and the API refuses an empty message
        return {**item, "content": kept}

    def place_summary(self, prompt: Prompt) -> tuple[list[Object], list[Object]]:
        system_messages, items = prompt.system_messages, prompt.items
        if not prompt.summary:
            return system_messages, items
        # The model reads no message that comes before a compaction block.
        if prompt.placement == "user" and not any(map(_has_compaction, items)):
            return system_messages, summary_as_user(prompt.summary, items)
        if prompt.placement in ("merged", "joined") and system_messages:
            return [with_suffix(system_messages[0], prompt.summary)], items
        blocks = as_parts(system_messages[0]["content"]) if system_messages else []
        return [{"role": "system", "content": [*blocks, {"type": "text", "text": prompt.summary}]}], items

    def assemble(self, request: Request, prompt: Prompt) -> Object:
        body = dict(request.body)
        system_messages, items = self.place_summary(prompt)
        if system_messages:
            body["system"] = system_messages[0]["content"]

        # A top-level `cache_control` leaves the breakpoints to the provider. And if the summary has become an item of
        # its own, the indexes in `cache_after` are off by one.
        if "cache_control" not in body and len(items) == len(prompt.items):
            items = with_cache_marks(items, prompt.cache_after, rest_of_prompt=[body.get("system"), request.tools])
        body["messages"] = items

        if prompt.max_tokens:
            _set_max_tokens(body, prompt.max_tokens)
        return body

    def reply(self, body: Object, request: Request | None) -> Reply:
        return read_reply(body.get("content"), stop_reason=body.get("stop_reason"), usage=as_object(body.get("usage")))

    def assembler(self, request: Request) -> StreamAssembler:
        return MessagesAssembler()

    def error(self, error: ProxyError) -> Object:
        return anthropic_error(error)

    def export(self, system_messages: list[Object], items: list[Object]) -> Object:
        document: Object = {"protocol": self.name}
        if system_messages:
            document["system"] = system_messages[0]["content"]
        document["messages"] = items
        return document

    def from_export(self, document: Object) -> Request:
        body = {
            "model": envelope.EXPORT_MODEL,
            "system": document.get("system"),
            "messages": document.get("messages"),
            "tools": document.get("tools"),
        }
        return self.parse(body)


def _type_of(block: Any) -> str:
    return as_text(as_object(block).get("type"))


def _has_compaction(item: Object) -> bool:
    return any(_type_of(block) == "compaction" for block in as_objects(item.get("content")))


def _is_speech(block: Any) -> bool:
    """Whether a block beside tool results was written by a person.

    Agents put notes of their own there too, but inside a tag such as <system-reminder>.
    """
    if _type_of(block) != "text":
        return False
    text = as_text(block.get("text")).lstrip()
    return text != "" and not text.startswith("<")


def _read_block(block: Any) -> list[Part]:
    block_type = _type_of(block)
    if block_type == "tool_use":
        call_id = as_text(block.get("id"))
        return [read_call(call_id=call_id, name=as_text(block.get("name")), arguments=block.get("input") or {})]
    if block_type == "tool_result":
        nested = [part._replace(in_result=True) for part in read_content(block.get("content"))]
        call_id, failed = as_text(block.get("tool_use_id")), block.get("is_error") is True
        return [Part(Kind.RESULT, id=call_id, failed=failed, detail="error" if failed else ""), *nested]
    return [read_part(block)]


def _clips_of(blocks: list[Any], clip: Clip) -> list[Clip]:
    """One for each block. Where a message has several results, each can be fetched by itself."""
    numbers = list(accumulate(int(_type_of(block) == "tool_result") for block in blocks))
    has_several = max(numbers, default=0) > 1
    return [clip.of_result(number) if has_several else clip for number in numbers]


def _shorten_tool_block(block: Any, clip: Clip) -> Any:
    """Shorten a call or a result. Any other block is returned as it is."""
    block_type = _type_of(block)
    if block_type == "tool_use" and "input" in block:
        return {**block, "input": shorten_parsed_arguments(block["input"], clip)}
    if block_type == "tool_result" and "content" in block:
        return {**block, "content": shorten_content(block["content"], clip)}
    return block


def _set_max_tokens(body: Object, max_tokens: int) -> None:
    body["max_tokens"] = max_tokens
    # The API wants the thinking budget below `max_tokens`. One that no longer is gets half, to leave room for a reply.
    thinking = as_object(body.get("thinking"))
    budget = thinking.get("budget_tokens")
    if isinstance(budget, int) and budget >= max_tokens:
        body["thinking"] = {**thinking, "budget_tokens": max(max_tokens // 2, _MIN_THINKING_BUDGET)}
