"""A chat in the export of ChatGPT or of Claude's app, or in the ShareGPT format."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from context_proxy.cli.saved.conversation import (
    EMPTY_MESSAGES,
    OTHER_BRANCHES,
    THINKING,
    Saved,
    Skipped,
    Turn,
    as_chat,
    as_messages,
    call_block,
    foreign,
    latest_leaf,
    left_out,
    of_type,
    parsed,
    path_to,
    read_time,
    result_block,
    text_blocks,
)
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object, as_object, as_objects, as_text

_CHATGPT_THINKING_TYPES = ("thoughts", "reasoning_recap")
# The app draws links and names from markers in private-use characters. Of these, only a name is part of the sentence.
_CITATION = re.compile("\ue200[a-z]*cite\ue202[^\ue200\ue201]*\ue201|[\ue203\ue204\ue206]")
_NAME = re.compile('\ue200entity\ue202\\["[^"]*", ?"([^"]*)"[^\ue200\ue201]*\ue201')

_CLAUDE_ROLES = {"human": "user", "user": "user", "assistant": "assistant"}
_CLAUDE_TEXT_TYPES = ("text", "voice_note")
_SHAREGPT_ROLES = {
    **dict.fromkeys(("human", "user", "prompter"), "user"),
    **dict.fromkeys(("gpt", "assistant", "chatgpt", "bard", "bing", "claude", "model", "bot", "ai"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
    **dict.fromkeys(("observation", "tool", "function", "function_response", "tool_response"), "result"),
    "system": "system",
}


def reader_of(entry: Any) -> Callable[[Object, Skipped], Saved | None] | None:
    """None if it is no chat."""
    chat = as_object(entry)
    if _is_chatgpt(chat):
        return _read_chatgpt
    if "chat_messages" in chat:
        return _read_claude
    return read_sharegpt if _is_sharegpt(chat) else None


# ChatGPT


def _is_chatgpt(chat: Object) -> bool:
    nodes = as_object(chat.get("mapping")).values()
    return "mapping" in chat and ("current_node" in chat or any("message" in as_object(node) for node in nodes))


def _read_chatgpt(chat: Object, skipped: Skipped) -> Saved | None:
    """Its `mapping` is a tree with a branch for each edit and retry, and `current_node` ends the one that was on the
    screen. An assistant's message with a `recipient` is a tool call, and the messages of the role `tool` after it are
    its result.
    """
    system = []
    said = []
    for message in _chatgpt_branch(chat, skipped):
        if instructions := _custom_instructions(message):
            system += instructions
        elif as_object(message.get("metadata")).get("is_visually_hidden_from_conversation"):
            skipped["hidden messages"] += 1
        elif as_object(message.get("content")).get("content_type") in _CHATGPT_THINKING_TYPES:
            skipped[THINKING] += 1
        elif not (text := _chatgpt_text(message, skipped)):
            continue
        elif _author(message) == "system":
            system.append(text)
        else:
            said.append((message, text))
    document, times = as_chat(system, _chatgpt_turns(said, skipped), skipped)
    own_id = chat.get("conversation_id") or chat.get("id")
    return foreign(document, times, own_id=own_id, title=chat.get("title"), began=read_time(chat.get("create_time")))


def _chatgpt_branch(chat: Object, skipped: Skipped) -> list[Object]:
    nodes = {node_id: as_object(node) for node_id, node in as_object(chat["mapping"]).items()}
    messages = {node_id: as_object(node.get("message")) for node_id, node in nodes.items()}
    parents = {node_id: as_text(node.get("parent")) for node_id, node in nodes.items()}
    leaf = as_text(chat.get("current_node"))
    if leaf not in nodes:
        leaf = latest_leaf(parents, (read_time(message.get("create_time")) for message in messages.values()))
    branch = [messages.pop(node_id) for node_id in path_to(leaf, parents)]
    skipped.update(OTHER_BRANCHES for message in messages.values() if message)
    return [message for message in branch if message]


def _author(message: Object) -> object:
    return as_object(message.get("author")).get("role")


def _custom_instructions(message: Object) -> list[str]:
    content = as_object(message.get("content"))
    early_form = as_object(as_object(message.get("metadata")).get("user_context_message_data"))
    texts = [as_text(content.get(name)) for name in ("user_profile", "user_instructions")]
    return list(filter(None, texts)) or list(filter(None, map(as_text, early_form.values())))


def _chatgpt_turns(said: list[tuple[Object, str]], skipped: Skipped) -> Iterator[Turn]:
    call_id = ""
    result: Object = {}
    for number, (message, text) in enumerate(said):
        role, time = _author(message), read_time(message.get("create_time"))
        if role == "tool" and result:
            result["content"] += f"\n\n{text}"
        elif role == "tool":
            result = result_block(call_id, text)
            yield Turn("user", [result], time)
        elif role == "assistant" and message.get("recipient") not in (None, "all"):
            call_id, result = f"call_{number}", {}
            yield Turn("assistant", [call_block(call_id, message["recipient"], text)], time)
        elif role in ("user", "assistant"):
            call_id, result = "", {}
            yield Turn(str(role), text_blocks(text), time)
        else:
            skipped[of_type("messages", role)] += 1


def _chatgpt_text(message: Object, skipped: Skipped) -> str:
    """Empty, and counted as skipped, if it has none."""
    content = as_object(message.get("content"))
    parts = content.get("parts")
    if isinstance(parts, list):
        texts = [_text_of_part(part, skipped) for part in parts]
    elif content.keys() & {"text", "result"}:  # code, its output, and what was read on the web
        texts = [as_text(content.get("text") or content.get("result"))]
    else:
        skipped[of_type("messages", content.get("content_type"))] += 1
        return ""
    for attachment in as_objects(as_object(message.get("metadata")).get("attachments")):
        is_among_parts = "width" in attachment or as_text(attachment.get("mime_type")).startswith("image/")
        if not is_among_parts:
            texts.append(left_out(attachment.get("name"), skipped))
    text = _NAME.sub(r"\1", _CITATION.sub("", "\n".join(filter(None, texts))))
    if not text.strip():
        skipped[EMPTY_MESSAGES] += 1
        return ""
    return text


def _text_of_part(part: object, skipped: Skipped) -> str:
    if isinstance(part, str):
        return part
    fields = as_object(part)
    if "text" in fields:  # what was said aloud
        return as_text(fields["text"])
    if fields.get("content_type") == "image_asset_pointer":
        return left_out("image", skipped)
    skipped[of_type("parts", fields.get("content_type"))] += 1
    return ""


# Claude's app


def _read_claude(chat: Object, skipped: Skipped) -> Saved | None:
    """`chat_messages` holds every branch, linked by `parent_message_uuid`; early exports have no links. One reply holds
    a whole run of calls, results and text, which the API wants as several messages.
    """
    said = []
    for number, message in enumerate(_claude_branch(chat, skipped)):
        role = _CLAUDE_ROLES.get(as_text(message.get("sender")))
        if role is None:
            skipped[of_type("messages", message.get("sender"))] += 1
            continue
        blocks = [*_attachments(message, skipped), *_claude_blocks(message, number, skipped)]
        if not blocks:
            skipped[EMPTY_MESSAGES] += 1
        time = read_time(message.get("created_at"))
        said += [Turn("user" if block["type"] == "tool_result" else role, [block], time) for block in blocks]
    document, times = as_messages(said, skipped)
    began = read_time(chat.get("created_at"))
    return foreign(document, times, own_id=chat.get("uuid"), title=chat.get("name"), began=began)


def _claude_branch(chat: Object, skipped: Skipped) -> list[Object]:
    """The export itself does not say which branch was shown, so that is the latest."""
    listed = as_objects(chat["chat_messages"])
    messages = {as_text(message.get("uuid")): message for message in listed}
    parents = {}
    previous = ""
    for uuid, message in messages.items():
        parents[uuid] = as_text(message.get("parent_message_uuid")) or previous
        previous = uuid
    if len(messages) < len(listed) or messages.keys().isdisjoint(parents.values()):
        return listed
    leaf = as_text(chat.get("current_leaf_message_uuid"))
    if not leaf or leaf not in messages:
        leaf = latest_leaf(parents, (read_time(message.get("created_at")) for message in listed))
    branch = [messages.pop(uuid) for uuid in path_to(leaf, parents)]
    skipped.update(OTHER_BRANCHES for _ in messages)
    return branch


def _attachments(message: Object, skipped: Skipped) -> Iterator[Object]:
    """The export has the text of documents and of long pastes, and only the names of other files."""
    names = set()
    for attachment in as_objects(message.get("attachments")):
        name, text = as_text(attachment.get("file_name")), as_text(attachment.get("extracted_content"))
        names.add(name)
        if text.strip():
            yield from text_blocks(f"[attached: {name or 'pasted text'}]\n{text}")
        else:
            yield from text_blocks(left_out(name, skipped))
    for file in as_objects(message.get("files")):
        if as_text(file.get("file_name")) not in names:
            yield from text_blocks(left_out(file.get("file_name"), skipped))


def _claude_blocks(message: Object, number: int, skipped: Skipped) -> list[Object]:
    """`text` repeats the blocks, with the thinking mixed in and a notice for each tool, so it is the second choice."""
    given = as_objects(message.get("content"))
    blocks: list[Object] = []
    unanswered: list[str] = []
    for place, block in enumerate(given):
        kind = block.get("type")
        if kind in _CLAUDE_TEXT_TYPES:
            blocks += text_blocks(block.get("text"))
        elif kind == "tool_use":
            call_id = as_text(block.get("id")) or f"toolu_{number}_{place}"  # many exports have no IDs
            unanswered.append(call_id)
            blocks.append(call_block(call_id, block.get("name"), block.get("input")))
        elif kind == "tool_result":
            call_id = as_text(block.get("tool_use_id")) or next(iter(unanswered), "")
            unanswered = [other for other in unanswered if other != call_id]
            result = result_block(call_id, _result_text(block.get("content"), skipped))
            blocks.append({**result, "is_error": True} if block.get("is_error") else result)
        else:
            skipped[THINKING if kind == "thinking" else of_type("parts", kind)] += 1
    if blocks or any(block.get("type") == "thinking" for block in given):
        return blocks
    return text_blocks(message.get("text"))


def _result_text(content: object, skipped: Skipped) -> str:
    texts = [as_text(content)]
    for part in as_objects(content):
        found = [as_text(part.get(name)) for name in ("title", "url", "text")]  # a page from the web has all three
        if not any(found):
            skipped[of_type("parts", part.get("type"))] += 1
        texts += found
    return "\n".join(filter(None, texts))


# ShareGPT


def is_sharegpt_turn(entry: Any) -> bool:
    return isinstance(entry, dict) and "from" in entry and ("value" in entry or "text" in entry)


def _is_sharegpt(chat: Object) -> bool:
    is_empty = chat.get("conversations") == [] and not chat.keys() & {"user", "messages"}  # not the proxy's export
    return is_empty or bool(_sharegpt_entries(chat))


def read_sharegpt(chat: Object, skipped: Skipped) -> Saved | None:
    """A list of `{from, value}`, which each data set spells in its own way."""
    system = [as_text(chat.get("system") or chat.get("system_prompt"))]
    said: list[Turn] = []
    unanswered: list[str] = []
    for number, entry in enumerate(_sharegpt_entries(chat)):
        speaker = as_text(entry.get("from") or entry.get("role"))
        role, text = _SHAREGPT_ROLES.get(speaker.strip().lower()), _sharegpt_text(entry)
        if role is None:
            skipped[of_type("messages", speaker)] += 1
        elif not text.strip():
            skipped[EMPTY_MESSAGES] += 1
        elif role == "system":
            system.append(text)
        elif role == "call" and "name" in (call := as_object(parsed(text))):
            unanswered.append(f"call_{number}")
            said.append(Turn("assistant", [call_block(unanswered[-1], call["name"], call.get("arguments"))]))
        elif role == "result" and unanswered:
            said.append(Turn("user", [result_block(unanswered.pop(0), text)]))
        else:
            # Where a call is written in the reply's text, its result is a user's message, as such agents send it.
            unanswered = []
            said.append(Turn("user" if role in ("user", "result") else "assistant", text_blocks(text)))
    document, times = as_chat(system, said, skipped)
    return foreign(document, times, own_id=chat.get("id", chat.get("conversation_id")), title=chat.get("title"))


def _sharegpt_entries(chat: Object) -> list[Object]:
    for name in ("conversations", "conversation", "items", "messages"):
        entries = as_objects(chat.get(name))
        has_roles = name.startswith("conversation") and any({"role", "content"} <= entry.keys() for entry in entries)
        if has_roles or any(map(is_sharegpt_turn, entries)):
            return entries
    return []


def _sharegpt_text(entry: Object) -> str:
    value = entry.get("value") or entry.get("text") or entry.get("content") or ""
    if isinstance(value, str):
        return value
    parts = [as_text(part.get("text")) for part in as_objects(value)]
    return "\n".join(filter(None, parts)) or jsonio.dumps(value).decode()
