"""Reads conversations from a file, in the shapes that people save them in."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from context_proxy.app import ADAPTERS
from context_proxy.errors import ProxyError, UsageError
from context_proxy.protocols.adapter import ProtocolAdapter, Request
from context_proxy.text import jsonio
from context_proxy.text.files import decode
from context_proxy.text.jsonio import Object, as_objects

_SPACE = re.compile(r"[\s\ufeff]*")
_SHAPES = 'It must be {"messages": [...]}, a list of messages, or JSON Lines of either or of single messages.'


class Saved(NamedTuple):
    adapter: ProtocolAdapter
    request: Request


def read(path: Path) -> list[Saved]:
    try:
        text = decode(path.read_bytes(), str(path))
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    values = list(_values(text, path))
    if not values:
        raise UsageError(f"{path} is empty. {_SHAPES}")
    if all(_is_message(value) for _, value in values):
        values = [(values[0][0], [value for _, value in values])]
    elif len(values) == 1 and isinstance(only := values[0][1], list) and only and not any(map(_is_message, only)):
        values = [(values[0][0], conversation) for conversation in only]
    return [_conversation(value, f"{path}:{line}") for line, value in values]


def _values(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    """Each JSON value with its line, whether they stand one to a line or are spread over many."""
    decoder, position, line = json.JSONDecoder(), 0, 1
    while (start := position + len((_SPACE.match(text, position) or [""])[0])) < len(text):
        line += text.count("\n", position, start)
        try:
            value, position = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            cut = error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated")
            hint = " The file seems to be cut off." if cut else ""
            hint = " JSON has no comments." if text.startswith(("#", "//", "/*"), error.pos) else hint
            hint = (
                " Remove the comma before it."
                if re.match(r",\s*[]}]", text[text.rfind(",", 0, error.pos + 1) :])
                else hint
            )
            raise UsageError(
                f"{path}:{error.lineno}: not valid JSON ({error.msg}, column {error.colno}).{hint}"
            ) from None
        except (RecursionError, ValueError):
            raise UsageError(f"{path}:{line}: the JSON is nested too deeply, or holds too long a number.") from None
        yield line, value
        line += text.count("\n", start, position)


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and "messages" not in value and ("role" in value or "type" in value)


def _conversation(value: Any, where: str) -> Saved:
    document = {"messages": value} if isinstance(value, list) else value
    if not isinstance(document, dict) or "messages" not in document:
        raise UsageError(f"{where}: this is not a conversation, as it has no 'messages'. {_SHAPES}")
    if (adapter := ADAPTERS.get(str(document.get("protocol") or _protocol(document)))) is None:
        raise UsageError(f"{where}: 'protocol' must be one of {', '.join(ADAPTERS)}.")
    try:
        request = adapter.from_export(document)
    except ProxyError as error:
        raise UsageError(f"{where}: {error}") from None
    for number, item in enumerate(
        [*request.system_messages, *request.items], 1 + request.offset - len(request.system_messages)
    ):
        try:
            jsonio.check_depth(item)
            adapter.read(item)
            if "role" in item and item.keys() <= {"role", "text", "parts", "message"} and len(item) > 1:
                raise ValueError("it has no 'content'")
        except ValueError as error:
            raise UsageError(f"{where}: message {number} is not valid: {error}.") from None
    return Saved(adapter, request)


def _protocol(document: Object) -> str:
    items = as_objects(document["messages"])
    kinds = {str(part.get("type")) for item in items for part in as_objects(item.get("content"))}
    if "system" in document or kinds & {"tool_use", "tool_result"}:
        return "messages"
    typed = any("type" in item and "role" not in item for item in items)
    return "responses" if typed or "instructions" in document or kinds & {"input_text", "output_text"} else "chat"
