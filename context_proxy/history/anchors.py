"""The hashes by which a conversation with no ID is found. They are part of the store's format.

Each reply that the proxy relays leaves up to three: the ID of its last message, which fixes the whole opening up to
there; a hash of the reply alone, if that is long; and a hash of the step from the reply before it.
"""

from collections.abc import Callable, Iterable

from context_proxy.history.content import Content, CountTokens, Kind, Role
from context_proxy.history.messages import digest
from context_proxy.text import jsonio

# A shorter reply, such as a greeting, is said to many people.
_DISTINCTIVE_TOKENS = 20
_COUNTED_CHARACTERS = 1000  # enough to hold that many tokens
_LONGEST_STEP = 64  # messages


def is_distinctive(content: Content, count: CountTokens) -> bool:
    """Whether it is a reply that is long enough to identify a conversation, without the thinking that clients drop."""
    if content.role is not Role.ASSISTANT:
        return False
    said = [part for part in content.parts if part.kind in (Kind.TEXT, Kind.CALL)]
    text = " ".join(filter(None, (field.strip() for part in said for field in (part.id, part.name, part.text))))
    return count(text[:_COUNTED_CHARACTERS]) >= _DISTINCTIVE_TOKENS


def relayed_anchor(normal_form: bytes) -> bytes:
    """A reply that the proxy relayed in the conversation."""
    return digest(b"relayed" + normal_form)


def brought_anchor(normal_form: bytes) -> bytes:
    """A reply that the conversation's first request brought along, such as an example that an app gives everyone."""
    return digest(b"brought" + normal_form)


def step_anchor(contents: Iterable[Content]) -> bytes:
    """Two replies in a row that the proxy relayed, with the messages between them."""
    return digest(b"step" + b"".join(content.normal_form() for content in contents if not content.is_reasoning))


def previous_reply(role_at: Callable[[int], Role], index: int) -> int | None:
    """The index of the last message of the reply before the one that has this index, if that is near."""
    earlier = range(index - 1, max(index - _LONGEST_STEP, -1), -1)
    return next((at for at in earlier if role_at(at) is Role.ASSISTANT and role_at(at + 1) is not Role.ASSISTANT), None)


def of_user(anchor: bytes, user: str | None) -> bytes:
    """As it is stored. Thousands of people may open with "hi", and a look-up then reads the rows of only one."""
    return digest(anchor + jsonio.encode_text(user)) if user else anchor
