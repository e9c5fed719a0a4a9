"""A chat in the ShareGPT format: a list of `{from, value}`, which each data set spells in its own way."""

from typing import Any

from context_proxy.cli.saved import conversation
from context_proxy.cli.saved.conversation import Saved, Skipped, Turn, foreign, of_type
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object, as_object, as_objects, as_text

_ROLES = {
    **dict.fromkeys(("human", "user", "prompter"), "user"),
    **dict.fromkeys(("gpt", "assistant", "chatgpt", "bard", "bing", "claude", "model", "bot", "ai"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
    **dict.fromkeys(("observation", "tool", "function", "function_response", "tool_response"), "result"),
    "system": "system",
}


def is_turn(entry: Any) -> bool:
    return isinstance(entry, dict) and "from" in entry and ("value" in entry or "text" in entry)


def is_chat(chat: Object) -> bool:
    is_empty = chat.get("conversations") == [] and not chat.keys() & {"user", "messages"}  # not the proxy's export
    return is_empty or bool(_entries(chat))


def read(chat: Object, skipped: Skipped) -> Saved | None:
    system = [as_text(chat.get("system") or chat.get("system_prompt"))]
    said: list[Turn] = []
    unanswered: list[str] = []
    for number, entry in enumerate(_entries(chat)):
        speaker = as_text(entry.get("from") or entry.get("role"))
        role, text = _ROLES.get(speaker.strip().lower()), _text(entry)
        if role is None:
            skipped[of_type("messages", speaker)] += 1
        elif not text.strip():
            skipped[conversation.EMPTY_MESSAGES] += 1
        elif role == "system":
            system.append(text)
        elif role == "call" and "name" in (call := as_object(conversation.parsed(text))):
            unanswered.append(f"call_{number}")
            said.append(
                Turn("assistant", [conversation.call_block(unanswered[-1], call["name"], call.get("arguments"))])
            )
        elif role == "result" and unanswered:
            said.append(Turn("user", [conversation.result_block(unanswered.pop(0), text)]))
        else:
            # Where a call is written in the reply's text, its result is a user's message, as such agents send it.
            unanswered = []
            said.append(Turn("user" if role in ("user", "result") else "assistant", conversation.text_blocks(text)))
    document, times = conversation.as_chat(system, said, skipped)
    return foreign(document, times, own_id=chat.get("id", chat.get("conversation_id")), title=chat.get("title"))


def _entries(chat: Object) -> list[Object]:
    for name in ("conversations", "conversation", "items", "messages"):
        entries = as_objects(chat.get(name))
        has_roles = name.startswith("conversation") and any({"role", "content"} <= entry.keys() for entry in entries)
        if has_roles or any(map(is_turn, entries)):
            return entries
    return []


def _text(entry: Object) -> str:
    value = entry.get("value") or entry.get("text") or entry.get("content") or ""
    if isinstance(value, str):
        return value
    parts = [as_text(part.get("text")) for part in as_objects(value)]
    return "\n".join(filter(None, parts)) or jsonio.dumps(value).decode()
