"""Where a history may be cut.

Everything before a cut is folded. Providers refuse a tool result without its call, and many templates refuse a history
that does not start with a user message. So a cut is allowed only where no kept message depends on a folded one, and:

- before a user message; or
- between two steps of an agent's turn. The user message that opened the turn is then pinned in front of the rest.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from context_proxy.history.content import USER_ROLES, Role
from context_proxy.history.messages import Path
from context_proxy.planning.checkpoint import Checkpoint


class Cut(NamedTuple):
    at: int
    pinned: int | None
    tokens: int  # of the messages that it keeps, the pinned one included
    messages: int


def safe_cuts(history: Path, previous: Checkpoint, size_of: Callable[[int], int]) -> Iterator[Cut]:
    """Every allowed cut, from the one that keeps least to the previous one. Only what is kept gets measured."""
    tokens = 0
    earliest_needed = len(history)
    opener: int | None = len(history)
    for index in reversed(range(previous.cut, len(history))):
        message = history[index]
        tokens += size_of(index)
        earliest_needed = min(earliest_needed, index - message.depends_on)
        if opener is not None and opener >= index:
            opener = _user_message_before(history, index, previous)

        if index == previous.cut:
            pinned = previous.pinned
        elif earliest_needed < index:
            continue
        elif message.role is Role.USER:
            pinned = None
        elif message.role is Role.ASSISTANT and history[index - 1].role is not Role.USER:
            pinned = opener
        else:
            continue

        kept = len(history) - index
        if pinned is None:
            yield Cut(index, None, tokens, kept)
        else:
            yield Cut(index, pinned, tokens + size_of(pinned), kept + 1)


def _user_message_before(history: Path, end: int, previous: Checkpoint) -> int | None:
    for index in reversed(range(previous.cut, end)):
        if history[index].role in USER_ROLES:
            return index
    return previous.pinned
