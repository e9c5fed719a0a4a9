"""Whether a history that is imported is the one already stored under its ID, so that a file can be imported again."""

from collections.abc import Sequence
from enum import Enum, auto
from itertools import accumulate

from context_proxy.history.conversation import Conversation
from context_proxy.history.message import message_id, root_id
from context_proxy.protocols.base import ProtocolAdapter
from context_proxy.text.jsonio import Object


class Likeness(Enum):
    NEW = auto()  # nothing is stored
    STORED = auto()  # all of it is
    CHANGED = auto()  # it opens as an earlier import does, and that one has not been continued through the proxy
    OTHER = auto()


def likeness(stored: Conversation, adapter: ProtocolAdapter, items: Sequence[Object], users: Sequence[str]) -> Likeness:
    state = stored.state
    if not state.messages:
        return Likeness.NEW
    if state.user != next(iter(users), None):
        return Likeness.OTHER
    ids = list(accumulate(map(adapter.read, items), message_id, initial=root_id(adapter.name)))[1:]
    if ids[-1] in stored.messages or any(message.id == ids[-1] for message in stored.branch):  # it may be inside a run
        return Likeness.STORED
    if ids[0] in stored.messages and not state.requests and not state.is_managed:
        return Likeness.CHANGED
    return Likeness.OTHER
