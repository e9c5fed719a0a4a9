"""Adds and removes the breakpoints of a provider's prompt cache. prompt/render.py says where they are wanted."""

from collections.abc import Callable
from typing import Any

from context_proxy.protocols.parts import as_parts
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object, as_text

_MAX_MARKS = 4  # Anthropic's limit for one request

# A mark as it appears in serialised JSON, where it is found at any depth. The same characters inside a string do not
# match, because their quotes are escaped there.
_MARK = b'"cache_control":'


def with_cache_marks(items: list[Object], indexes: list[int], *, rest_of_prompt: Any) -> list[Object]:
    """The items with a mark on those at `indexes`, or on the last few of them if the limit allows no more.

    A mark is a `cache_control` field on a content part, and asks Anthropic to cache the prompt up to and including
    that part. Gateways accept it in Chat Completions, and LiteLLM on an item of Responses that it bridges.

    `rest_of_prompt` holds the system prompt and the tools, where the client's marks count towards the limit.
    """
    return _marked(items, indexes, rest_of_prompt, _with_mark)


def with_item_marks(items: list[Object], indexes: list[int], *, rest_of_prompt: Any) -> list[Object]:
    """The same for Responses, where a call or its output has no parts."""
    return _marked(items, indexes, rest_of_prompt, lambda item: {**item, "cache_control": {"type": "ephemeral"}})


def without_cache_marks(item: Object) -> Object:
    """The message with no mark on itself, on its parts, or on the parts inside those."""
    if "cache_control" in item:
        item = {key: value for key, value in item.items() if key != "cache_control"}
    content = item.get("content")
    if not isinstance(content, list):
        return item
    return {**item, "content": [without_cache_marks(part) if isinstance(part, dict) else part for part in content]}


def _marked(
    items: list[Object], indexes: list[int], rest_of_prompt: Any, with_mark: Callable[[Object], Object]
) -> list[Object]:
    if not indexes:
        return items
    spare = _MAX_MARKS - jsonio.dumps(rest_of_prompt).count(_MARK)
    client_marks_its_messages = _MARK in jsonio.dumps(items)
    if spare <= 0 or client_marks_its_messages:
        return items

    marked = list(items)
    for index in indexes[-spare:]:
        marked[index] = with_mark(marked[index])
    return marked


def _with_mark(item: Object) -> Object:
    parts = as_parts(item.get("content"))
    if not parts or not _can_be_marked(parts[-1]):
        return item
    # This mark has the default, short lifetime, and such a mark may not come before a long-lived one. That cannot
    # happen here: the client's marks are all on the tools or the system prompt, which precede the messages.
    last = {**parts[-1], "cache_control": {"type": "ephemeral"}}
    return {**item, "content": [*parts[:-1], last]}


def _can_be_marked(part: Any) -> bool:
    """The API refuses a mark on a thinking block, redacted or not."""
    return isinstance(part, dict) and "thinking" not in as_text(part.get("type"))
