"""Puts the summary of the folded history into a prompt.

Many chat templates show the model only one system message, and skip or refuse any other. So there are these placements,
whose names checkpoints store:

- "system", "developer": a message of its own in that role, after the client's.
- "joined": one message that holds the client's leading ones and then the summary.
- "merged": the end of the last system message.
- "user": the start of the first user message.
"""

from functools import partial, reduce

from context_proxy.protocols.base import Prompt
from context_proxy.protocols.editing import as_parts, merge_messages, with_prefix, with_suffix
from context_proxy.text.jsonio import Object, as_object, as_text

INSTRUCTIONS = "instructions"  # the type of the system message that stands for that field of Responses


def with_summary(prompt: Prompt, *, text_type: str = "text") -> tuple[list[Object], list[Object]]:
    """The prompt's system messages and its items, with the summary added to one or the other.

    This is for the protocols whose system prompt is made of messages.
    """
    system_messages = prompt.system_messages
    if prompt.summary is None:
        return system_messages, prompt.items
    if prompt.placement == "user":
        return system_messages, summary_as_user(prompt.summary, prompt.items, text_type=text_type)
    if prompt.placement == "joined":
        return _joined(system_messages, prompt.summary, text_type), prompt.items
    if prompt.placement == "merged" and system_messages:
        merged = with_suffix(system_messages[-1], prompt.summary, text_type=text_type)
        return [*system_messages[:-1], merged], prompt.items
    role = "developer" if prompt.placement == "developer" else "system"
    return [*system_messages, {"role": role, "content": prompt.summary}], prompt.items


def is_words(message: Object) -> bool:
    """Whether a leading item is a message. Responses also gives a role to a list of tools."""
    return message.get("type") in (None, "message", INSTRUCTIONS)


def _joined(system_messages: list[Object], summary: str, text_type: str) -> list[Object]:
    """The one message stands where the first did, and has its role."""
    messages = list(filter(is_words, system_messages))
    first = messages[0]
    content = reduce(partial(merge_messages, text_type=text_type), messages).get("content")
    joined = {**first, "content": content}
    joined = with_suffix(joined, summary, text_type=text_type) if summary else joined
    if first.get("type") == INSTRUCTIONS:  # which is a string
        texts = (as_text(as_object(part).get("text", part)) for part in as_parts(joined["content"]))
        joined["content"] = "\n\n".join(filter(None, texts))
    return [joined if one is first else one for one in system_messages if one is first or not is_words(one)]


def summary_as_user(summary: str, items: list[Object], *, text_type: str = "text") -> list[Object]:
    """The items with the summary in front of them, in the user's voice."""
    # Some chat templates insist that roles alternate, so two user messages in a row must be avoided.
    if items and items[0].get("role") == "user":
        return [with_prefix(items[0], summary + "\n\n", text_type=text_type), *items[1:]]
    return [{"role": "user", "content": summary}, *items]
