"""Messages as an API takes them, and the proxy's own exports.

If every JSON value of the file is a message, they form one conversation. Otherwise each value is a conversation, or the
only value is a list of them. A conversation is a list of messages, or an object with `messages`. Its protocol is the
one it names, or else is inferred from its fields.
"""

from typing import Any

from context_proxy.cli.saved.conversation import Saved, one_line
from context_proxy.cli.saved.files import Value
from context_proxy.errors import ProxyError, UsageError
from context_proxy.immutable import replace
from context_proxy.protocols import ADAPTERS
from context_proxy.protocols.base import ProtocolAdapter
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object, as_object, as_objects, as_text

_SHAPES = (
    'It must be {"messages": [...]}, a list of messages, JSON Lines of either or of single messages, '
    "a session log of Claude Code or Codex, or an export of ChatGPT, Claude or ShareGPT."
)
# Formats that keep a message's text under these names would be read as a conversation of empty messages.
_FOREIGN_FIELDS = {"text", "parts", "message"}
_FIELDS_CHARACTERS = 120
_ANY_MESSAGE = {"role": "user", "content": "."}


def read(values: list[Value], name: str) -> list[Saved]:
    if not values:
        raise UsageError(f"{name} is empty. {_SHAPES}")
    return [_conversation(value.data, where=f"{name}:{value.line}") for value in _as_conversations(values)]


def _as_conversations(values: list[Value]) -> list[Value]:
    first = values[0]
    if all(_is_message(value.data) for value in values):
        return [Value(first.line, [value.data for value in values])]
    if len(values) == 1 and isinstance(as_object(first.data).get("conversations"), list) and "user" in first.data:
        return [Value(first.line, conversation) for conversation in first.data["conversations"]]  # a user's export
    if len(values) == 1 and _is_list_of_conversations(first.data):
        return [Value(first.line, conversation) for conversation in first.data]
    return values


def _is_list_of_conversations(value: Any) -> bool:
    return isinstance(value, list) and len(value) > 0 and not any(_is_message(entry) for entry in value)


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and "messages" not in value and ("role" in value or "type" in value)


def _conversation(value: Any, where: str) -> Saved:
    document = {"messages": value} if isinstance(value, list) else value
    if not isinstance(document, dict) or "messages" not in document:
        raise UsageError(f"{where}: this is not a conversation, as it has no 'messages'.{_fields(value)} {_SHAPES}")
    # The rows of any program's log have a `type`, as Responses items do.
    rows = as_objects(document["messages"])
    if rows and "protocol" not in document and not any(row.keys() & {"role", "call_id"} for row in rows):
        raise UsageError(f"{where}: this is not a conversation, as nothing has a 'role'.{_fields(rows[0])} {_SHAPES}")
    protocol = document.get("protocol") or _infer_protocol(document)
    adapter = ADAPTERS.get(str(protocol))
    if adapter is None:
        raise UsageError(f"{where}: 'protocol' must be one of {', '.join(ADAPTERS)}.")
    try:
        if "branches" in document and document["messages"] == []:  # all of its newest branch had been deleted
            request = replace(adapter.from_export({**document, "messages": [_ANY_MESSAGE]}), items=[])
        else:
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
    return Saved(adapter, request, document, id=as_text(document.get("id")) if "branches" in document else "")


def _fields(value: Any) -> str:
    """They help the user to tell which program wrote the file."""
    names = one_line(", ".join(as_object(value)), _FIELDS_CHARACTERS)
    return f" The fields here are: {names}." if names else ""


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
