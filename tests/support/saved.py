"""Builds the logs and exports of other programs, and shows what was read from one."""

import json
from datetime import UTC, datetime

from context_proxy.cli.saved.files import read_saved
from testbed.prompts import broken_pairs, lines_of


def may(day):
    return datetime(2026, 5, day, 12, tzinfo=UTC).timestamp()


def iso(day):
    return f"2026-05-{day:02}T12:00:00.000Z"


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def read(folder, content, name=None):
    """The conversations, each checked for calls and results that do not pair up, and what was skipped."""
    if not isinstance(content, str | bytes):
        content = json.dumps(content)
    (folder / "saved").write_bytes(content if isinstance(content, bytes) else content.encode())
    conversations, skipped = read_saved(folder / "saved", name)
    for one in conversations:
        assert not broken_pairs(lines_of(one.adapter.name, one.request.body))
    return conversations, dict(skipped)


def outline(conversation):
    """Each message as its role, and the text or the call's ID of each part."""
    contents = map(conversation.adapter.read, [*conversation.request.system_messages, *conversation.request.items])
    return [
        f"{content.role.name.lower()}: " + " | ".join(part.id or part.text for part in content.parts)
        for content in contents
    ]


def node(role, content, day=5, **fields):
    content = {"content_type": "text", "parts": [content]} if isinstance(content, str) else content
    return {"author": {"role": role}, "create_time": day and may(day), "content": content, **fields}


def chatgpt_chat(chat_id, *messages, title="Gates"):
    mapping = {"0": {"message": None, "parent": None}}
    mapping |= {str(place): {"message": one, "parent": str(place - 1)} for place, one in enumerate(messages, 1)}
    return {"conversation_id": chat_id, "title": title, "mapping": mapping, "current_node": str(len(messages))}


def code_row(uuid, parent, role, content, reply=None, **fields):
    message = {"role": role, "content": content, "id": reply or f"msg_{uuid}"}
    linked = {"uuid": uuid, "parentUuid": parent, "sessionId": "s1", "timestamp": iso(5)}
    return {"type": role, **linked, "message": message, **fields}


def sharegpt_chat(chat_id, *said):
    return {"id": chat_id, "conversations": [{"from": speaker, "value": text} for speaker, text in said]}
