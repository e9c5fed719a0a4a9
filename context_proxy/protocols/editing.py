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


def as_parts(content: Any) -> list[Any]:
    """Content as a list of parts. An empty string gives none, since Anthropic refuses an empty text part."""
    if isinstance(content, list):
        return content
    if not content:
        return []
    return [{"type": "text", "text": content}]
