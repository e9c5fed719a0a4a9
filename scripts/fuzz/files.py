"""Saved conversations, in every shape that `replay` and `conversations import` read."""

import json
import tempfile
from contextlib import suppress
from pathlib import Path

from context_proxy.cli.saved.files import read_saved
from context_proxy.errors import UsageError
from scripts.fuzz.damage import damaged

_TIME = "2026-05-05T12:00:00.000Z"
_CALL = {"type": "tool_use", "id": "c", "name": "f", "input": {"a": "b"}}
_RESULT = {"type": "tool_result", "tool_use_id": "c", "content": "Found."}
_TEXT = {"type": "text", "text": "Hi."}


def saved(data: bytes) -> None:
    """A file is refused with a UsageError, or every message in it can be read."""
    content = data[8:]
    with suppress(ValueError, RecursionError):
        content = json.dumps(damaged(json.loads(content), data[:8])).encode()
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(content)
        try:
            conversations = read_saved(Path(file.name)).conversations
        except UsageError:
            return
    for conversation in conversations:
        request = conversation.request
        assert len(conversation.times) in (0, len(request.items))
        for item in [*request.system_messages, *request.items]:
            conversation.adapter.read(item)


def seeds() -> list[bytes]:
    turns = [("user", [_TEXT]), ("assistant", [_CALL]), ("user", [_RESULT]), ("assistant", [_TEXT])]
    plain = {"protocol": "messages", "messages": [{"role": role, "content": parts} for role, parts in turns]}
    claude_code = [
        {"type": role, "uuid": str(number + 1), "parentUuid": str(number), "sessionId": "s", "timestamp": _TIME}
        | {"message": {"role": role, "content": parts, "id": f"m{number}"}}
        for number, (role, parts) in enumerate(turns)
    ]
    codex_items = [
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hi."}]},
        {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": "Found."},
    ]
    codex = [
        {"type": "session_meta", "timestamp": _TIME, "payload": {"id": "s", "base_instructions": {"text": "Be."}}},
        *({"type": "response_item", "timestamp": _TIME, "payload": item} for item in codex_items),
        {"type": "compacted", "timestamp": _TIME, "payload": {"message": "So far."}},
    ]
    nodes = {
        str(number + 1): {
            "parent": str(number),
            "message": {"author": {"role": role}, "create_time": 1e9, "recipient": "all"}
            | {"content": {"content_type": "text", "parts": ["Hi."]}, "metadata": {}},
        }
        for number, role in enumerate(["system", "user", "assistant", "tool"])
    }
    chatgpt = [{"conversation_id": "c", "title": "T", "current_node": "4", "mapping": nodes}]
    claude_messages = [
        {"uuid": "1", "sender": "human", "text": "Hi.", "attachments": [{"file_name": "a", "extracted_content": "b"}]},
        {"uuid": "2", "parent_message_uuid": "1", "sender": "assistant", "content": [_CALL, _RESULT, _TEXT]},
    ]
    claude = [{"uuid": "c", "name": "T", "created_at": _TIME, "chat_messages": claude_messages}]
    sharegpt = [{"id": "c", "conversations": [{"from": "human", "value": "Hi."}, {"from": "gpt", "value": "Hi."}]}]
    return [bytes(8) + json.dumps(one).encode() for one in (plain, claude_code, codex, chatgpt, claude, sharegpt)]
