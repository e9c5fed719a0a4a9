"""Reads conversations from a file, in the shapes that people save them in.

The file is a run of JSON values, which covers both one JSON document and JSON Lines. If every value is a message, they
form one conversation. Otherwise each value is a conversation, or the only value is a list of them. A conversation is a
list of messages, or an object with `messages`. Its protocol is the one it names, or else is inferred from its fields.
"""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from context_proxy.errors import ProxyError, UsageError
from context_proxy.protocols.adapter import ProtocolAdapter, Request
from context_proxy.protocols.registry import ADAPTERS
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object, as_object, as_objects

# Between two values there may be white space, and a byte order mark where files were joined with `cat`.
_VALUE_START = re.compile(r"[^\s\ufeff]")
_SHAPES = 'It must be {"messages": [...]}, a list of messages, or JSON Lines of either or of single messages.'
# Formats that keep a message's text under these names would be read as a conversation of empty messages.
_FOREIGN_FIELDS = {"text", "parts", "message"}
# Their rows have a `type`, so each would be taken for a message.
_AGENT_LOGS: dict[str, Callable[[Object], bool]] = {
    "Claude Code": lambda row: "parentUuid" in row,
    "Codex": lambda row: "payload" in row and "type" in row,
}


class Saved(NamedTuple):
    adapter: ProtocolAdapter
    request: Request
    document: Object  # as the file has it, with any fields of a whole export


class _Value(NamedTuple):
    line: int
    data: Any


def read(path: Path) -> list[Saved]:
    values = list(_json_values(_read_text(path), path))
    if not values:
        raise UsageError(f"{path} is empty. {_SHAPES}")
    for agent, is_row in _AGENT_LOGS.items():
        if any(is_row(as_object(value.data)) for value in values):
            raise UsageError(f"{path} is a log of {agent}, which cannot be read. {_SHAPES}")
    return [_conversation(value.data, where=f"{path}:{value.line}") for value in _as_conversations(values)]


def _read_text(path: Path) -> str:
    try:
        raw = path.read_bytes()
        return raw.decode(json.detect_encoding(raw))
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding).count("\n") + 1
        problem = f"the file's encoding is not {error.encoding.upper()}"
        raise UsageError(f"{path}:{line}: {problem}. Save it as UTF-8.") from None


def _json_values(text: str, path: Path) -> Iterator[_Value]:
    """Each JSON value with its line, whether they stand one to a line or are spread over many."""
    decoder = json.JSONDecoder()
    line = 1
    start = end = 0
    while found := _VALUE_START.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            data, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise UsageError(f"{path}:{error.lineno}: not valid JSON ({error.msg}: column {error.colno}).") from None
        except (RecursionError, ValueError):
            raise UsageError(f"{path}:{line}: the JSON is nested too deeply, or holds too long a number.") from None
        yield _Value(line, data)


def _as_conversations(values: list[_Value]) -> list[_Value]:
    first = values[0]
    if all(_is_message(value.data) for value in values):
        return [_Value(first.line, [value.data for value in values])]
    if len(values) == 1 and isinstance(as_object(first.data).get("conversations"), list) and "user" in first.data:
        return [_Value(first.line, conversation) for conversation in first.data["conversations"]]  # a user's export
    if len(values) == 1 and _is_list_of_conversations(first.data):
        return [_Value(first.line, conversation) for conversation in first.data]
    return values


def _is_list_of_conversations(value: Any) -> bool:
    return isinstance(value, list) and len(value) > 0 and not any(_is_message(entry) for entry in value)


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and "messages" not in value and ("role" in value or "type" in value)


def _conversation(value: Any, where: str) -> Saved:
    document = {"messages": value} if isinstance(value, list) else value
    if not isinstance(document, dict) or "messages" not in document:
        raise UsageError(f"{where}: this is not a conversation, as it has no 'messages'. {_SHAPES}")
    protocol = document.get("protocol") or _infer_protocol(document)
    adapter = ADAPTERS.get(str(protocol))
    if adapter is None:
        raise UsageError(f"{where}: 'protocol' must be one of {', '.join(ADAPTERS)}.")
    try:
        request = adapter.from_export(document)
    except ProxyError as error:
        raise UsageError(f"{where}: {error}") from None

    # Number the messages as the file does: some protocols keep the system prompt outside the list.
    first_number = 1 + request.offset - len(request.system_messages)
    for number, item in enumerate([*request.system_messages, *request.items], start=first_number):
        try:
            _check_message(adapter, item)
        except ValueError as error:
            raise UsageError(f"{where}: message {number} is not valid: {error}.") from None
    return Saved(adapter, request, document)


def _check_message(adapter: ProtocolAdapter, item: Object) -> None:
    jsonio.check_depth(item)
    adapter.read(item)
    other_fields = item.keys() - {"role"}
    if "role" in item and other_fields and other_fields <= _FOREIGN_FIELDS:
        raise ValueError("it has no 'content'")


def _infer_protocol(document: Object) -> str:
    items = as_objects(document["messages"])
    part_types = {str(part.get("type")) for item in items for part in as_objects(item.get("content"))}
    if "system" in document or part_types & {"tool_use", "tool_result"}:
        return "messages"
    if "instructions" in document or part_types & {"input_text", "output_text"}:
        return "responses"
    if any("type" in item and "role" not in item for item in items):  # a function call or a reasoning item
        return "responses"
    return "chat"
