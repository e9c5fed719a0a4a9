"""A chat in ChatGPT's export.

Its `mapping` is a tree with a branch for each edit and retry, and `current_node` ends the one that was on the screen.
An assistant's message with a `recipient` is a tool call, and the messages of the role `tool` after it are its result.
"""

import re
from collections.abc import Iterator

from context_proxy.cli.saved import conversation
from context_proxy.cli.saved.conversation import Saved, Skipped, Turn, foreign, latest_leaf, of_type, path_to, read_time
from context_proxy.text.jsonio import Object, as_object, as_objects, as_text

_THINKING_TYPES = ("thoughts", "reasoning_recap")
# The app draws links and names from markers in private-use characters. Of these, only a name is part of the sentence.
_CITATION = re.compile("\ue200[a-z]*cite\ue202[^\ue200\ue201]*\ue201|[\ue203\ue204\ue206]")
_NAME = re.compile('\ue200entity\ue202\\["[^"]*", ?"([^"]*)"[^\ue200\ue201]*\ue201')


def is_chat(chat: Object) -> bool:
    nodes = as_object(chat.get("mapping")).values()
    return "mapping" in chat and ("current_node" in chat or any("message" in as_object(node) for node in nodes))


def read(chat: Object, skipped: Skipped) -> Saved | None:
    system = []
    said = []
    for message in _shown_branch(chat, skipped):
        if instructions := _custom_instructions(message):
            system += instructions
        elif as_object(message.get("metadata")).get("is_visually_hidden_from_conversation"):
            skipped["hidden messages"] += 1
        elif as_object(message.get("content")).get("content_type") in _THINKING_TYPES:
            skipped[conversation.THINKING] += 1
        elif not (text := _text(message, skipped)):
            continue
        elif _role(message) == "system":
            system.append(text)
        else:
            said.append((message, text))
    document, times = conversation.as_chat(system, _turns(said, skipped), skipped)
    own_id = chat.get("conversation_id") or chat.get("id")
    return foreign(document, times, own_id=own_id, title=chat.get("title"), began=read_time(chat.get("create_time")))


def _shown_branch(chat: Object, skipped: Skipped) -> list[Object]:
    nodes = {node_id: as_object(node) for node_id, node in as_object(chat["mapping"]).items()}
    messages = {node_id: as_object(node.get("message")) for node_id, node in nodes.items()}
    parents = {node_id: as_text(node.get("parent")) for node_id, node in nodes.items()}
    leaf = as_text(chat.get("current_node"))
    if leaf not in nodes:
        leaf = latest_leaf(parents, (read_time(message.get("create_time")) for message in messages.values()))
    branch = [messages.pop(node_id) for node_id in path_to(leaf, parents)]
    skipped.update(conversation.OTHER_BRANCHES for message in messages.values() if message)
    return [message for message in branch if message]


def _role(message: Object) -> object:
    return as_object(message.get("author")).get("role")


def _custom_instructions(message: Object) -> list[str]:
    content = as_object(message.get("content"))
    early_form = as_object(as_object(message.get("metadata")).get("user_context_message_data"))
    texts = [as_text(content.get(name)) for name in ("user_profile", "user_instructions")]
    return list(filter(None, texts)) or list(filter(None, map(as_text, early_form.values())))


def _turns(said: list[tuple[Object, str]], skipped: Skipped) -> Iterator[Turn]:
    call_id = ""
    result: Object = {}
    for number, (message, text) in enumerate(said):
        role, time = _role(message), read_time(message.get("create_time"))
        if role == "tool" and result:
            result["content"] += f"\n\n{text}"
        elif role == "tool":
            result = conversation.result_block(call_id, text)
            yield Turn("user", [result], time)
        elif role == "assistant" and message.get("recipient") not in (None, "all"):
            call_id, result = f"call_{number}", {}
            yield Turn("assistant", [conversation.call_block(call_id, message["recipient"], text)], time)
        elif role in ("user", "assistant"):
            call_id, result = "", {}
            yield Turn(str(role), conversation.text_blocks(text), time)
        else:
            skipped[of_type("messages", role)] += 1


def _text(message: Object, skipped: Skipped) -> str:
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
            texts.append(conversation.left_out(attachment.get("name"), skipped))
    text = _NAME.sub(r"\1", _CITATION.sub("", "\n".join(filter(None, texts))))
    if not text.strip():
        skipped[conversation.EMPTY_MESSAGES] += 1
        return ""
    return text


def _text_of_part(part: object, skipped: Skipped) -> str:
    if isinstance(part, str):
        return part
    fields = as_object(part)
    if "text" in fields:  # what was said aloud
        return as_text(fields["text"])
    if fields.get("content_type") == "image_asset_pointer":
        return conversation.left_out("image", skipped)
    skipped[of_type("parts", fields.get("content_type"))] += 1
    return ""
