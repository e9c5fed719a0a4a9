"""Where a history may be cut.

Everything before a cut is folded. Providers refuse a tool result without its call, so a cut is allowed only where no
kept message depends on a folded one. It falls before a user message, or between two steps of an agent's run.
"""

from collections.abc import Iterator

from context_proxy.history.content import Role
from context_proxy.history.message import Path


def safe_cuts(history: Path, earliest: int) -> Iterator[int]:
    """Every allowed cut, from the one that keeps least back to `earliest`, which is the cut already made."""
    earliest_needed = len(history)
    for index in reversed(range(earliest + 1, len(history))):
        message = history[index]
        earliest_needed = min(earliest_needed, index - message.depends_on)
        opens_a_step = message.role is Role.ASSISTANT and history[index - 1].role is not Role.USER
        if earliest_needed == index and (message.role is Role.USER or opens_a_step):
            yield index
    yield earliest
