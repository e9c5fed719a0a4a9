"""Adds and removes the breakpoints of a provider's prompt cache. prompt/render.py says where they are wanted.

Claude, and GPT from 5.6 on, write their cache only at a breakpoint, and read only what was written. A *mark* is the
field on a content part that sets one.
"""

import re
from collections.abc import Iterable
from enum import Enum
from typing import Any

from context_proxy.protocols.base import INSTRUCTIONS, ProtocolAdapter
from context_proxy.protocols.parts import as_parts
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object, as_objects, as_text

HOUR = 3600
_LOOKED_BACK = 8  # messages, for one that can take a mark
_FOR_AN_HOUR = re.compile(rb'"cache_control":\{[^{}]*"ttl":"1h"')


class Marks(Enum):
    """The name of the field, and how many of them a request can use."""

    # Gateways accept it in Chat Completions, and LiteLLM on an item of Responses that it bridges.
    ANTHROPIC = "cache_control", 4
    OPENAI = "prompt_cache_breakpoint", 3  # the provider sets a fourth itself, at the latest message

    def __init__(self, field: str, most: int) -> None:
        self.field = field
        self.most = most

    def count_in(self, value: Any) -> int:
        """At any depth. The same characters inside a string do not count, because their quotes are escaped there."""
        return jsonio.dumps(value).count(f'"{self.field}":'.encode())


_FIELDS = frozenset(marks.field for marks in Marks)


def with_marks(
    messages: list[Object], ends: Iterable[int], marks: Marks, adapter: ProtocolAdapter, body: Object
) -> list[Object]:
    """With a breakpoint at each of these places, or just before it, for as many as the client's own marks leave room.

    `ends` are indexes, the most wanted first. `body` is the request's, whose tools and top level may have marks too.
    """
    top_level = {marks.field: body[marks.field]} if body.get(marks.field) else {}
    spare = marks.most - marks.count_in([messages, body.get("tools"), top_level])
    marked = list(messages)
    for end in ends:
        if spare <= 0:
            break
        for index in range(end, max(end - _LOOKED_BACK, -1), -1):
            if marks.count_in(marked[index]):
                break
            if marks is Marks.OPENAI:
                message = _with_breakpoint(marked[index], adapter)
            else:
                message = _with_control(marked[index], adapter, later=[marked[index:], top_level])
            if message:
                marked[index], spare = message, spare - 1
                break
    return marked


def with_tools_marked(body: Object) -> Object:
    """With one of Anthropic's marks on the last tool, if the client uses marks and has one to spare."""
    tools, marks = as_objects(body.get("tools")), Marks.ANTHROPIC
    # A deferred tool is no part of the prefix, and takes no mark.
    last = max((place for place, tool in enumerate(tools) if not tool.get("defer_loading")), default=None)
    if last is None or tools != body["tools"] or marks.count_in(tools) or not 0 < marks.count_in(body) < marks.most:
        return body
    return {**body, "tools": [*tools[:last], {**tools[last], marks.field: _control_before(body)}, *tools[last + 1 :]]}


def asked_lifetime(body: Object, latest: list[Object]) -> int | None:
    """The seconds for which a request asks that its history be cached, if that is longer than usual."""
    if body.get("prompt_cache_retention") == "24h":
        return 24 * HOUR
    return HOUR if _FOR_AN_HOUR.search(jsonio.dumps([latest, {"cache_control": body.get("cache_control")}])) else None


def without_cache_marks(item: Object) -> Object:
    """The message with no mark on itself, on its parts, or on the parts inside those."""
    if not _FIELDS.isdisjoint(item):
        item = {key: value for key, value in item.items() if key not in _FIELDS}
    content = item.get("content")
    if not isinstance(content, list):
        return item
    return {**item, "content": [without_cache_marks(part) if isinstance(part, dict) else part for part in content]}


def _control_before(later: Any) -> Object:
    """Anthropic refuses a mark for five minutes before one for an hour."""
    return {"type": "ephemeral"} | ({"ttl": "1h"} if _FOR_AN_HOUR.search(jsonio.dumps(later)) else {})


def _with_control(message: Object, adapter: ProtocolAdapter, later: Any) -> Object | None:
    """Anthropic refuses a mark on thinking."""
    control = _control_before(later)
    if adapter.name != "responses":
        return _on_last_part(message, {"cache_control": control}, adapter)
    is_markable = message.get("type") not in (INSTRUCTIONS, "reasoning")
    return {**message, "cache_control": control} if is_markable else None  # a call or its output has no parts


def _with_breakpoint(message: Object, adapter: ProtocolAdapter) -> Object | None:
    """OpenAI takes one only on what the model is given, and not on what it wrote."""
    if message.get("role") not in ("system", "developer", "user", "tool") or message.get("type") == INSTRUCTIONS:
        return None
    return _on_last_part(message, {"prompt_cache_breakpoint": {"mode": "explicit"}}, adapter)


def _on_last_part(message: Object, mark: Object, adapter: ProtocolAdapter) -> Object | None:
    parts = as_parts(message.get("content"), text_type=adapter.text_type)
    if not parts or not isinstance(parts[-1], dict) or "thinking" in as_text(parts[-1].get("type")):
        return None
    return {**message, "content": [*parts[:-1], {**parts[-1], **mark}]}
