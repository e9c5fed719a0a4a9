"""The hashes by which a conversation with no ID is found, besides the ID of a branch's last message.

That ID fixes every message before it, so it is lost on a client that changes what it sent. These depend on less. They
are part of the store's format.
"""

from context_proxy.history.content import Content, CountTokens, Kind, Role
from context_proxy.history.conversation import anchor_id
from context_proxy.history.messages import digest

# A shorter reply, such as a greeting, is said to many people.
_DISTINCTIVE_TOKENS = 20
_COUNTED_CHARACTERS = 1000  # enough to hold that many tokens


def is_distinctive(content: Content, count: CountTokens) -> bool:
    """Whether it is a reply that is long enough to identify a conversation, without the thinking that clients drop."""
    if content.role is not Role.ASSISTANT:
        return False
    said = [part for part in content.parts if part.kind in (Kind.TEXT, Kind.CALL)]
    text = " ".join(filter(None, (field.strip() for part in said for field in (part.id, part.name, part.text))))
    return count(text[:_COUNTED_CHARACTERS]) >= _DISTINCTIVE_TOKENS


def relayed_anchor(normal_form: bytes, user: str | None) -> bytes:
    """A reply that the proxy relayed in the conversation."""
    return anchor_id(digest(b"relayed" + normal_form), user)


def brought_anchor(normal_form: bytes, user: str | None) -> bytes:
    """A reply that the conversation's first request brought along, such as an example that an app gives everyone."""
    return anchor_id(digest(b"brought" + normal_form), user)


def outline_anchor(first_id: bytes, index: int, normal_form: bytes, user: str | None) -> bytes:
    """A branch by its first message and its last, which pruning leaves alone. What it finds has to be checked."""
    return anchor_id(digest(b"outline%b%d%b" % (first_id, index, normal_form)), user)
