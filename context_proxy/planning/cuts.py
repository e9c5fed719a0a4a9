"""Where a history may be cut."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from context_proxy.history.content import SPEECH, Role
from context_proxy.history.messages import Message
from context_proxy.planning.checkpoint import Checkpoint


class Cut(NamedTuple):
    at: int
    pinned: int | None
    tokens: int  # of the messages that it keeps
    messages: int


def safe_cuts(history: Sequence[Message], previous: Checkpoint, size: Callable[[int], int]) -> Iterator[Cut]:
    """Every allowed cut, from the one that keeps least to the previous one. Only what is kept gets measured.

    No kept message may reach behind the cut, which keeps a call with its results. What is kept starts with a user
    message: a cut between two steps of a turn pins the message that opened the turn.
    """
    tokens, lowest = 0, len(history)
    opener: int | None = len(history)
    for index in range(len(history) - 1, previous.cut - 1, -1):
        node = history[index]
        tokens += size(index)
        lowest = min(lowest, index - node.depends_on)
        if opener is not None and opener >= index:
            earlier = (i for i in range(index - 1, previous.cut - 1, -1) if history[i].role in SPEECH)
            opener = next(earlier, previous.pinned)
        if index == previous.cut:
            pinned = previous.pinned
        elif lowest < index:
            continue
        elif node.role is Role.USER:
            pinned = None
        elif node.role is Role.ASSISTANT and history[index - 1].role is not Role.USER:
            pinned = opener
        else:
            continue
        extra = 0 if pinned is None else size(pinned)
        yield Cut(index, pinned, tokens + extra, len(history) - index + (pinned is not None))
