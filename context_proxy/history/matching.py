"""Finding a request's messages among the stored ones."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from context_proxy.history.content import Content, Role
from context_proxy.history.conversation import Conversation
from context_proxy.history.incoming import IncomingMessages
from context_proxy.history.message import Message, Path, contains, last_id, message_id, root_id
from context_proxy.history.pruning import has_placeholder
from context_proxy.history.seams import Seam, superseded_in
from context_proxy.history.voices import without_known_notes

# A message such as "Continue." may occur thousands of times. Only so many are tried as the start of a window.
_MOST_STARTS = 64
_MOST_SEAMS = 32
_MOST_NEW_NOTES = 8  # messages that an opening may have gained


class Window(NamedTuple):
    """A stored run of messages that a request opens with, though it is not the start of its branch."""

    dropped: Path  # the messages before the run, as they are stored
    run: Path  # as the request sends them


def identical_prefix(conversation: Conversation, incoming: IncomingMessages) -> int:
    """How many of the request's messages are byte for byte what the client last had of the newest branch."""
    branch = conversation.branch_as_sent
    return incoming.identical_prefix(conversation.totals, superseded_in(branch, conversation.seams))


def follow(
    conversation: Conversation, incoming: IncomingMessages, start: Path, restored: int = 0, *, allow_pruned: bool = True
) -> list[Message]:
    """Extend a path along stored messages, for as long as they are the request's.

    The first `restored` messages of `start` are not in the request.
    """
    path = list(start)
    likeliest: Path = conversation.branch_as_sent
    for index in range(len(path) - restored, len(incoming)):
        parent = last_id(path, incoming.reader.protocol)
        found = None
        if len(path) < len(likeliest) and likeliest[len(path)].parent == parent:
            found = incoming.match(index, likeliest[len(path)], allow_pruned=allow_pruned)
        if found is None:
            on_another_branch = conversation.messages.get(message_id(parent, incoming.content(index)))
            found = incoming.match(index, on_another_branch) if on_another_branch else None
        if found is None and allow_pruned and has_placeholder(incoming.content(index)):
            # The ID of a pruned message cannot be worked out from it, so the branches in use are tried in turn.
            for likeliest in conversation.recent_branches():
                if len(path) < len(likeliest) and likeliest[len(path)].parent == parent:
                    found = incoming.match(index, likeliest[len(path)])
                if found:
                    break
        if found is None:
            break
        path.append(found)
    return path


def follow_seam(
    conversation: Conversation, incoming: IncomingMessages, identical: int
) -> tuple[Seam, list[Message]] | None:
    """The stored compaction that the request opens with, and the stored path through it that the request follows."""
    newest = conversation.branch
    latest_first = conversation.seams[::-1]
    likeliest_first = sorted(latest_first, key=lambda seam: not contains(newest, seam.summary))
    for seam in likeliest_first[:_MOST_SEAMS]:
        length = seam.summary.index + 1 - seam.start
        if length > len(incoming) or not incoming.match(length - 1, conversation.as_last_sent(seam.summary)):
            continue
        branch = conversation.path_to(seam.summary.id)
        if branch[0].parent != root_id(incoming.reader.protocol):
            continue
        if seam is likeliest_first[0] and contains(newest, seam.summary) and identical >= length:
            run = list(conversation.branch_as_sent[seam.start : seam.start + identical])
        else:
            run = _run_from(conversation, branch, seam.start, incoming)
        if len(run) >= length:
            return seam, follow(conversation, incoming, [*branch[: seam.start], *run], seam.start)
    return None


def find_reopened_seam(conversation: Conversation, incoming: IncomingMessages) -> tuple[Seam, int] | None:
    """The compaction that the request opens with but for the client's notes, and the index of its summary there.

    A client may take a reminder out of that opening, or bring a note up to date. Any other change is an edit.
    """
    reader = incoming.reader
    in_force = [seam for seam in conversation.seams if contains(conversation.branch, seam.summary)]
    for seam in dict.fromkeys([*in_force[-1:], *conversation.seams[-1:]]):
        branch = conversation.path_to(seam.summary.id)
        if branch[0].parent != root_id(reader.protocol):
            continue
        opening = branch[seam.start :]
        stored = list(_apart_from_notes(map(reader.content, opening)))
        if not stored or stored[-1][0] != len(opening) - 1:
            continue  # the summary is itself in a note, so nothing is left to know it by
        contents = map(incoming.content, range(min(len(incoming), len(opening) + _MOST_NEW_NOTES)))
        sent = list(islice(_apart_from_notes(contents), len(stored)))
        if [form for _, form in sent] == [form for _, form in stored]:
            return seam, sent[-1][0]
    return None


def find_window(conversation: Conversation, incoming: IncomingMessages, *, longer_than: int) -> Window | None:
    """The longest stored run that the request opens with. It must hold a reply, or it could be a coincidence."""
    root = root_id(incoming.reader.protocol)
    for branch in conversation.recent_branches(longer_than=longer_than + 1):  # a window drops a message or more
        if not branch or branch[0].parent != root:
            continue
        best: list[Message] = []
        for start in _possible_starts(branch, incoming, len(branch) - longer_than):
            run = _run_from(conversation, branch, start, incoming)
            if len(run) > len(best) and any(message.role is Role.ASSISTANT for message in run):
                best = run
            if best and len(best) >= len(incoming) - 1:
                break  # all but the new message
        if best:
            return Window(dropped=branch[: best[0].index], run=best)
    return None


def _possible_starts(branch: Path, incoming: IncomingMessages, end: int) -> Iterator[int]:
    """The places before `end` where the branch has the request's first message, the likeliest first."""
    likeliest = min(max(1, len(branch) + 1 - len(incoming)), end)  # where it starts if the request has one new message
    outward = (likeliest + sign * step for step in range(end) for sign in ((1, -1) if step else (1,)))
    starts = (start for start in outward if 0 < start < end and incoming.match(0, branch[start]))
    return islice(starts, _MOST_STARTS)


def _run_from(conversation: Conversation, branch: Path, start: int, incoming: IncomingMessages) -> list[Message]:
    run = []
    for index, stored in enumerate(branch[start : start + len(incoming)]):
        found = incoming.match(index, conversation.as_last_sent(stored))
        if found is None:
            break
        run.append(found)
    return run


def _apart_from_notes(contents: Iterable[Content]) -> Iterator[tuple[int, bytes]]:
    """The index of each message that is more than a client's notes, and the normal form of the rest of it."""
    for index, content in enumerate(map(without_known_notes, contents)):
        if content.parts:
            yield index, content.normal_form()
