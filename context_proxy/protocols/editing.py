"""Adds text to a message, whether its content is a string or a list of parts.

`text_type` is the protocol's name for a text part: "input_text" in Responses, and "text" in the other two.
"""

from typing import Any

from context_proxy.text.jsonio import Object, as_text


def with_prefix(message: Object, text: str, *, text_type: str = "text") -> Object:
    """The message with `text` before its content. Any separator must be part of `text`."""
    content = message.get("content")
    if isinstance(content, list):
        return {**message, "content": [{"type": text_type, "text": text}, *content]}
    return {**message, "content": text + as_text(content)}


def with_suffix(message: Object, text: str, *, text_type: str = "text") -> Object:
    """The message with `text` after its content, as a new part or a new paragraph."""
    content = message.get("content")
    if isinstance(content, list):
        return {**message, "content": [*content, {"type": text_type, "text": text}]}
    return {**message, "content": f"{as_text(content)}\n\n{text}"}


def merge_messages(first: Object, second: Object, *, text_type: str = "text") -> Object:
    """The second message, with the content of the first in front of its own."""
    before, after = first.get("content"), second.get("content")
    if isinstance(before, str) and isinstance(after, str):
        return {**second, "content": f"{before}\n\n{after}"}
    return {**second, "content": as_parts(before, text_type=text_type) + as_parts(after, text_type=text_type)}


def as_parts(content: Any, *, text_type: str = "text") -> list[Any]:
    """Content as a list of parts. An empty string gives none, since Anthropic refuses an empty text part."""
    if isinstance(content, list):
        return content
    if not content:
        return []
    return [{"type": text_type, "text": content}]
