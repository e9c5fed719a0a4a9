"""Whose history is it? Reads a request's messages against what is stored. docs/conversations.md has the rules."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import compress
from operator import attrgetter, ne

from context_proxy.errors import ProxyError, invalid
from context_proxy.history.content import SPEECH, Content, Count, Role
from context_proxy.history.conversation import ClientStyle, Conversation
from context_proxy.history.messages import Message, Read, digest, grow, holds, link, root_id, tip_id
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object

_RECOUNT_BYTES = 80
_MOST_RUNS = 64
_MOST_EDITS = 4  # more lone messages than this were turns, and not takes of the first message


class Mode(Enum):
    AUTO = "auto"
    FULL = "full"
    APPEND = "append"
    IMPLIED = "implied"  # full, because the client gave no X-Conversation-Id; it may still send side requests


class IncomingMessages:
    """A request's messages after its leading system ones. Each is read only if its fingerprint is not known."""

    def __init__(self, items: list[Object], protocol: str, read: Read, count: Count, field: str, skip: int = 0) -> None:
        self.items, self.protocol, self.read, self.count = items, protocol, read, count
        self.marks = jsonio.fingerprints(items)
        self._field, self._skip = field, skip
        self._contents: dict[int, Content] = {}

    def __len__(self) -> int:
        return len(self.items)

    def content(self, index: int) -> Content:
        if index not in self._contents:
            try:
                jsonio.check_depth(self.items[index])
                self._contents[index] = self.read(self.items[index])
            except ValueError as error:
                raise invalid(f"{self._field}[{index + self._skip}]", f"is not a valid message: {error}") from None
        return self._contents[index]

    def has_reply(self) -> bool:
        return any(self.content(index).role is Role.ASSISTANT for index in range(len(self)))

    def ids(self) -> list[bytes]:
        ids = [root_id(self.protocol)]
        for index in range(len(self)):
            ids.append(link(ids[-1], self.content(index)))
        return ids[1:]

    def known(self, path: Sequence[Message]) -> int:
        """How many messages are byte for byte those of the path. This is all that a steady turn pays for."""
        differing = compress(range(len(self)), map(ne, self.marks, map(attrgetter("seen"), path)))
        return next(differing, min(len(self), len(path)))

    def matches(self, index: int, node: Message) -> bool:
        if self.marks[index] == node.seen:
            return True
        if link(node.parent, self.content(index)) != node.id:
            return False
        node.seen = self.marks[index]
        if abs(len(jsonio.dumps(self.items[index])) - len(node.payload)) > _RECOUNT_BYTES:
            node.tokens = self.content(index).tokens(self.count)  # thinking was dropped or added
        return True


@dataclass(slots=True)
class ResolvedHistory:
    path: list[Message]  # the whole history of this request
    restored: int  # how many of those messages came from the store and not from the client
    habit: ClientStyle
    becomes_head: bool = True
    appended: bool = False


def read_history(conversation: Conversation, sent: IncomingMessages, mode: Mode, known: int) -> ResolvedHistory:
    """`known` is `sent.known(conversation.branch)`."""
    state = conversation.state
    branch = conversation.branch if state.protocol == sent.protocol else []
    if mode is Mode.APPEND:
        return _append(conversation, sent, state.habit)
    stored = _follow(conversation, sent, branch[:known], 0)
    replied = any(node.role is Role.ASSISTANT for node in stored) or sent.has_reply()
    if not replied:
        only_turn = len(stored) == len(sent) and _is_first_turn(stored, branch)
        if only_turn or not conversation.branch or mode is Mode.FULL:
            return ResolvedHistory(extend(stored, sent, 0), 0, state.habit)
        if mode is Mode.AUTO and state.habit is not ClientStyle.RESENDS:
            return _append(conversation, sent, ClientStyle.GUESSED)
        return ResolvedHistory(extend(stored, sent, 0), 0, state.habit, becomes_head=False)
    if not conversation.branch:
        asked = (index for index in range(len(sent) - 1) if sent.content(index).role is Role.USER)
        greeting_only = next(asked, None) is None
        return ResolvedHistory(extend(stored, sent, 0), 0, state.habit if greeting_only else ClientStyle.RESENDS)
    same_start = bool(stored) and holds(branch, 1, stored[0].id)
    if mode is Mode.FULL or (same_start and holds(stored, len(branch), state.head)):
        return ResolvedHistory(extend(stored, sent, 0), 0, ClientStyle.RESENDS)
    extends_stored = any(node.role is Role.ASSISTANT for node in stored)
    if mode is Mode.AUTO and (same_start or not extends_stored) and (dropped := _find_run(conversation, sent)):
        front, run = dropped
        # A window may open on the words of the first message. It is told from an edit by running on to the last reply.
        if not same_start or (run[-1].id == state.head and len(run) > len(stored)):
            return _restore(conversation, sent, stored, front, run)
    if same_start:
        return ResolvedHistory(extend(stored, sent, 0), 0, ClientStyle.RESENDS)
    # A branch of its own. It becomes the newest only once a person goes on with it, which a side task never shows.
    spoken = sent.content(len(sent) - 1).role in SPEECH
    goes_on = extends_stored and spoken and (mode is Mode.IMPLIED or state.habit is ClientStyle.RESENDS)
    return ResolvedHistory(extend(stored, sent, 0), 0, state.habit, becomes_head=goes_on or _quotes_head(branch, sent))


def _restore(
    conversation: Conversation, sent: IncomingMessages, stored: list[Message], front: list[Message], run: list[Message]
) -> ResolvedHistory:
    habit = conversation.state.habit
    questions = [node.depth for node in conversation.branch[: _MOST_EDITS * 8] if node.role is Role.USER]
    if habit is ClientStyle.GUESSED and len(questions) <= _MOST_EDITS and questions[-1:] == [run[0].depth]:
        return ResolvedHistory(
            extend(stored, sent, 0), 0, ClientStyle.RESENDS
        )  # that turn was an edit of the first message
    path = _follow(conversation, sent, front + run, len(front))
    # A client that appends may repeat the last reply's tool calls beside their results. That is no resent history.
    resends = any(node.role is Role.USER for node in run)
    return ResolvedHistory(extend(path, sent, len(front)), len(front), ClientStyle.RESENDS if resends else habit)


def read_after(conversation: Conversation, sent: IncomingMessages, node_id: bytes) -> ResolvedHistory:
    """New messages that name the one they follow."""
    front = conversation.path(node_id)
    restored = len(front)
    return ResolvedHistory(extend(front, sent, restored), restored, conversation.state.habit)


def extend(path: list[Message], sent: IncomingMessages, restored: int) -> list[Message]:
    for index in range(len(path) - restored, len(sent)):
        grow(path, sent.items[index], sent.content(index), sent.protocol, sent.read, sent.count)
    return path


def _append(conversation: Conversation, sent: IncomingMessages, habit: ClientStyle) -> ResolvedHistory:
    branch, protocol = conversation.branch, conversation.state.protocol
    if branch and protocol != sent.protocol:
        problem = f"This conversation is held in the '{protocol}' protocol, so '{sent.protocol}' messages cannot be"
        raise ProxyError(400, "protocol_mismatch", f"{problem} appended. Send the whole history, or use a new ID.")
    return ResolvedHistory(extend(list(branch), sent, len(branch)), len(branch), habit, appended=True)


def _follow(conversation: Conversation, sent: IncomingMessages, path: list[Message], restored: int) -> list[Message]:
    """Extend the path along stored messages for as long as they are the request's."""
    branch = conversation.branch
    for index in range(len(path) - restored, len(sent)):
        parent = tip_id(path, sent.protocol)
        node = branch[len(path)] if len(path) < len(branch) else None
        if not (node and node.parent == parent and sent.matches(index, node)):
            node = conversation.nodes.get(link(parent, sent.content(index)))
            if not (node and sent.matches(index, node)):
                break
        path.append(node)
    return path


def _is_first_turn(stored: list[Message], branch: list[Message]) -> bool:
    asked = not stored or holds(branch, len(stored), stored[-1].id)
    return asked and all(node.role is Role.ASSISTANT for node in branch[len(stored) :])


def _find_run(conversation: Conversation, sent: IncomingMessages) -> tuple[list[Message], list[Message]] | None:
    """The longest stored run, with a reply in it, that the request opens with; and the messages before that run."""
    first, role = sent.content(0).normal_form(), sent.content(0).role
    for branch in _branches(conversation, sent.protocol):
        best: list[Message] = []
        starts = [node for node in branch[1:] if node.role is role and digest(node.parent + first) == node.id]
        likeliest = len(branch) + 1 - len(sent)  # where it would start if it held one new message
        for start in sorted(starts, key=lambda node: (abs(node.depth - likeliest), -node.depth))[:_MOST_RUNS]:
            run = []
            for index, node in enumerate(branch[start.depth : start.depth + len(sent)]):
                if not sent.matches(index, node):
                    break
                run.append(node)
            if len(run) > len(best) and any(node.role is Role.ASSISTANT for node in run):
                best = run
            if len(best) >= len(sent) - 1 > 0:
                break
        if best:
            return branch[: best[0].depth], best
    return None


def _branches(conversation: Conversation, protocol: str) -> list[list[Message]]:
    root = root_id(protocol)
    return [path for path in (conversation.branch, *conversation.other_branches()) if path and path[0].parent == root]


def _quotes_head(branch: list[Message], sent: IncomingMessages) -> bool:
    """Whether the request's latest reply is the newest branch's: the same chat, with its start rewritten."""
    replies = (index for index in reversed(range(len(sent))) if sent.content(index).role is Role.ASSISTANT)
    return bool(branch) and sent.matches(next(replies), branch[-1])
