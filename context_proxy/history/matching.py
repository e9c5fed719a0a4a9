"""Finding a request's messages among the stored ones."""

from typing import NamedTuple

from context_proxy.history.content import Role
from context_proxy.history.conversation import Conversation
from context_proxy.history.incoming import IncomingMessages
from context_proxy.history.messages import Message, Path, digest, last_id, message_id, root_id

# A message such as "Continue." may occur thousands of times. Only so many are tried as the start of a window.
_MOST_STARTS = 64


class Window(NamedTuple):
    """A stored run of messages that a request opens with, though it is not the start of its branch."""

    dropped: Path  # the messages before the run, as they are stored
    run: Path  # as the request sends them


def follow(conversation: Conversation, incoming: IncomingMessages, start: Path, restored: int = 0) -> list[Message]:
    """Extend a path along stored messages, for as long as they are the request's.

    The first `restored` messages of `start` are not in the request.
    """
    path = list(start)
    newest = conversation.branch_as_sent
    for index in range(len(path) - restored, len(incoming)):
        parent = last_id(path, incoming.reader.protocol)
        found = None
        if len(path) < len(newest) and newest[len(path)].parent == parent:
            found = incoming.match(index, newest[len(path)])
        if found is None:
            on_another_branch = conversation.messages.get(message_id(parent, incoming.content(index)))
            if on_another_branch is None:
                break
            found = incoming.match(index, on_another_branch)
        assert found, "a message that was looked up by its ID has that ID"
        path.append(found)
    return path


def find_window(conversation: Conversation, incoming: IncomingMessages) -> Window | None:
    """The longest stored run that the request opens with. It must hold a reply, or it could be a coincidence."""
    root = root_id(incoming.reader.protocol)
    for branch in conversation.recent_branches():
        if not branch or branch[0].parent != root:
            continue
        best: list[Message] = []
        for start in _possible_starts(branch, incoming):
            run = _run_from(conversation, branch, start, incoming)
            if len(run) > len(best) and any(message.role is Role.ASSISTANT for message in run):
                best = run
            if best and len(best) >= len(incoming) - 1:
                break  # all but the new message
        if best:
            return Window(dropped=branch[: best[0].index], run=best)
    return None


def _possible_starts(branch: Path, incoming: IncomingMessages) -> list[int]:
    """The places where the branch has the request's first message, the likeliest first."""
    first = incoming.content(0)
    normal_form = first.normal_form()
    starts = [
        message.index
        for message in branch[1:]
        if message.role is first.role and digest(message.parent + normal_form) == message.id
    ]
    likeliest = len(branch) + 1 - len(incoming)  # where it starts if the request holds one new message
    return sorted(starts, key=lambda start: (abs(start - likeliest), -start))[:_MOST_STARTS]


def _run_from(conversation: Conversation, branch: Path, start: int, incoming: IncomingMessages) -> list[Message]:
    run = []
    for index, stored in enumerate(branch[start : start + len(incoming)]):
        found = incoming.match(index, conversation.as_last_sent(stored))
        if found is None:
            break
        run.append(found)
    return run
