"""What goes between two forwarded messages that were not neighbours in the history.

Providers and chat templates refuse a prompt that does not start with a user message, that has one role twice in a row,
or that has a user message straight after a tool's result. Pinned messages would break those rules wherever they meet.
Anthropic also wants a system message to stand between a user's message and the reply.
"""

from collections.abc import Iterable
from enum import Enum

from context_proxy.history.content import RESULT_ROLES, Role
from context_proxy.history.message import Path

GAP_TEXT = "[Messages that stood here are left out.]"
GAP_TOKENS = 14  # of a message with that text


class Join(Enum):
    """The roles of the fixed messages that go between the two."""

    MERGE = ()  # none: the two user messages become one
    USER_GAP = ("user",)
    ASSISTANT_GAP = ("assistant",)
    TURN_GAP = ("assistant", "user")


def find_joins(history: Path, indexes: Iterable[int], start: int = 0) -> dict[int, Join]:
    """For messages that are forwarded in this order, the join in front of each one that needs any."""
    joins = {}
    before = start - 1
    role_before = None
    for index in indexes:
        role = history[index].role
        is_neighbour = index == before + 1
        if role is Role.MIXED and not is_neighbour:
            role = Role.USER  # its calls are folded, so only the person's words are sent

        if role is Role.USER and role_before is Role.USER:
            joins[index] = Join.MERGE
        elif role is Role.USER and role_before in (*RESULT_ROLES, Role.SYSTEM) and not is_neighbour:
            joins[index] = Join.ASSISTANT_GAP
        elif role in (Role.ASSISTANT, Role.SYSTEM) and role_before in (None, Role.ASSISTANT) and not is_neighbour:
            joins[index] = Join.USER_GAP
        elif role is Role.SYSTEM and role_before is Role.SYSTEM and not is_neighbour:
            joins[index] = Join.TURN_GAP
        before, role_before = index, role
    return joins


def gap_tokens(joins: dict[int, Join]) -> int:
    return GAP_TOKENS * sum(len(join.value) for join in joins.values())


def added_messages(joins: dict[int, Join]) -> int:
    """Those that fill the gaps, less one for each merge."""
    return sum(-1 if join is Join.MERGE else len(join.value) for join in joins.values())
