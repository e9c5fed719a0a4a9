"""A chat in the export of Claude's app.

`chat_messages` holds every branch, linked by `parent_message_uuid`; early exports have no links. One reply holds
a whole run of calls, results and text, which the API wants as several messages.
"""

from collections.abc import Iterator

from context_proxy.cli.saved import conversation
from context_proxy.cli.saved.conversation import Saved, Skipped, Turn, foreign, latest_leaf, of_type, path_to, read_time
from context_proxy.text.jsonio import Object, as_objects, as_text

_ROLES = {"human": "user", "user": "user", "assistant": "assistant"}
_TEXT_TYPES = ("text", "voice_note")


def is_chat(chat: Object) -> bool:
    return "chat_messages" in chat


def read(chat: Object, skipped: Skipped) -> Saved | None:
    said = []
    for number, message in enumerate(_shown_branch(chat, skipped)):
        role = _ROLES.get(as_text(message.get("sender")))
        if role is None:
            skipped[of_type("messages", message.get("sender"))] += 1
            continue
        blocks = [*_attachments(message, skipped), *_content(message, number, skipped)]
        if not blocks:
            skipped[conversation.EMPTY_MESSAGES] += 1
        time = read_time(message.get("created_at"))
        said += [Turn("user" if block["type"] == "tool_result" else role, [block], time) for block in blocks]
    document, times = conversation.as_messages(said, skipped)
    began = read_time(chat.get("created_at"))
    return foreign(document, times, own_id=chat.get("uuid"), title=chat.get("name"), began=began)


def _shown_branch(chat: Object, skipped: Skipped) -> list[Object]:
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
    skipped.update(conversation.OTHER_BRANCHES for _ in messages)
    return branch


def _attachments(message: Object, skipped: Skipped) -> Iterator[Object]:
    """The export has the text of documents and of long pastes, and only the names of other files."""
    names = set()
    for attachment in as_objects(message.get("attachments")):
        name, text = as_text(attachment.get("file_name")), as_text(attachment.get("extracted_content"))
        names.add(name)
        if text.strip():
            yield from conversation.text_blocks(f"[attached: {name or 'pasted text'}]\n{text}")
        else:
            yield from conversation.text_blocks(conversation.left_out(name, skipped))
    for file in as_objects(message.get("files")):
        if as_text(file.get("file_name")) not in names:
            yield from conversation.text_blocks(conversation.left_out(file.get("file_name"), skipped))


def _content(message: Object, number: int, skipped: Skipped) -> list[Object]:
    """`text` repeats the blocks, with the thinking mixed in and a notice for each tool, so it is the second choice."""
    given = as_objects(message.get("content"))
    blocks: list[Object] = []
    unanswered: list[str] = []
    for place, block in enumerate(given):
        kind = block.get("type")
        if kind in _TEXT_TYPES:
            blocks += conversation.text_blocks(block.get("text"))
        elif kind == "tool_use":
            call_id = as_text(block.get("id")) or f"toolu_{number}_{place}"  # many exports have no IDs
            unanswered.append(call_id)
            blocks.append(conversation.call_block(call_id, block.get("name"), block.get("input")))
        elif kind == "tool_result":
            call_id = as_text(block.get("tool_use_id")) or next(iter(unanswered), "")
            unanswered = [other for other in unanswered if other != call_id]
            result = conversation.result_block(call_id, _result_text(block.get("content"), skipped))
            blocks.append({**result, "is_error": True} if block.get("is_error") else result)
        else:
            skipped[conversation.THINKING if kind == "thinking" else of_type("parts", kind)] += 1
    if blocks or any(block.get("type") == "thinking" for block in given):
        return blocks
    return conversation.text_blocks(message.get("text"))


def _result_text(content: object, skipped: Skipped) -> str:
    texts = [as_text(content)]
    for part in as_objects(content):
        found = [as_text(part.get(name)) for name in ("title", "url", "text")]  # a page from the web has all three
        if not any(found):
            skipped[of_type("parts", part.get("type"))] += 1
        texts += found
    return "\n".join(filter(None, texts))
