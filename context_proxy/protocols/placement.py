"""Puts the summary of the folded history into a prompt.

Models differ in what they accept, so there are three placements:

- "system": a system message of its own, after the client's.
- "merged": the end of the last system message, for models that allow only one or obey only the last.
- "user": the start of the first user message.
"""

from context_proxy.protocols.adapter import Prompt
from context_proxy.protocols.editing import with_prefix, with_suffix
from context_proxy.text.jsonio import Object


def with_summary(prompt: Prompt, *, text_type: str = "text") -> tuple[list[Object], list[Object]]:
    """The prompt's system messages and its items, with the summary added to one or the other.

    This is for the protocols whose system prompt is made of messages.
    """
    system_messages = prompt.system_messages
    if prompt.summary is None:
        return system_messages, prompt.items
    if prompt.placement == "user":
        return system_messages, summary_as_user(prompt.summary, prompt.items, text_type=text_type)
    if prompt.placement == "merged" and system_messages:
        merged = with_suffix(system_messages[-1], prompt.summary, text_type=text_type)
        return [*system_messages[:-1], merged], prompt.items
    return [*system_messages, {"role": "system", "content": prompt.summary}], prompt.items


def summary_as_user(summary: str, items: list[Object], *, text_type: str = "text") -> list[Object]:
    """The items with the summary in front of them, in the user's voice."""
    # Some chat templates insist that roles alternate, so two user messages in a row must be avoided.
    if items and items[0].get("role") == "user":
        return [with_prefix(items[0], summary + "\n\n", text_type=text_type), *items[1:]]
    return [{"role": "user", "content": summary}, *items]
