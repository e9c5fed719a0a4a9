"""One conversation in memory: a copy of its append-only rows in the store, brought up to date before each use."""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from context_proxy.engine.ledger import RequestRecord
from context_proxy.history.messages import Message, holds
from context_proxy.summaries.tree import Summary, SummaryTree

RECENT_ENTRIES = 16
GENERATED_PREFIX = "auto-"
_NODE_BYTES = 360
_BASE_BYTES = 4000 + RECENT_ENTRIES * 700


class ConversationKey(NamedTuple):
    tenant: str
    name: str

    @property
    def found_by_content(self) -> bool:
        return self.name.startswith(GENERATED_PREFIX)


class ClientStyle(IntEnum):
    """What the client has shown of how it sends history. The numbers are stored."""

    UNKNOWN = 0
    GUESSED = 1  # the last turn was appended on a guess, and may have been an edit of the first message
    RESENDS = 2


class ConversationState(NamedTuple):
    """The part of a conversation that changes. The order of the fields is the order of the stored columns."""

    uid: int | None = None  # None until it is stored; never used again after a delete
    messages: int = 0  # how many rows of each kind it has
    requests: int = 0
    summaries: int = 0
    protocol: str = ""
    head: bytes = b""  # the last message of the newest branch
    preamble: bytes = b""  # the ID of that branch's system messages
    habit: ClientStyle = ClientStyle.UNKNOWN


@dataclass(slots=True)
class Changes:
    """The rows that a copy lacks."""

    state: ConversationState
    nodes: Sequence[Message] = ()
    summaries: Sequence[Summary] = ()
    entries: Sequence[RequestRecord] = ()
    preamble: bytes | None = None


@dataclass(slots=True)
class Conversation:
    state: ConversationState = field(default_factory=ConversationState)
    preamble: bytes = b""
    nodes: dict[bytes, Message] = field(default_factory=dict)
    branch: list[Message] = field(default_factory=list)  # the newest; replaced, never changed, so a thread may read it
    summaries: SummaryTree = field(default_factory=SummaryTree)
    entries: deque[RequestRecord] = field(default_factory=lambda: deque(maxlen=RECENT_ENTRIES))
    head_entry: RequestRecord | None = None  # kept however many side requests follow it
    _bytes: int = _BASE_BYTES

    @property
    def size(self) -> int:
        """Roughly the bytes of memory that it takes."""
        return self._bytes + len(self.preamble) + self.summaries.size

    def apply(self, changes: Changes, branch: list[Message] | None = None) -> None:
        """Take in new rows. `branch` is the path to the new head, where the caller has it at hand."""
        for node in changes.nodes:
            self.nodes[node.id] = node
            self._bytes += _NODE_BYTES + len(node.payload)
        for summary in changes.summaries:
            self.summaries.add(summary)
        self.entries.extend(changes.entries)
        if changes.preamble is not None:
            self.preamble = changes.preamble
        if changes.state.head != self.state.head:
            self.branch = self.path(changes.state.head) if branch is None else branch
        self.state = changes.state
        self.head_entry = next((e for e in reversed(changes.entries) if e.reply == self.state.head), self.head_entry)

    def path(self, node_id: bytes) -> list[Message]:
        """The messages from the first to this one."""
        branch = self.branch
        off_branch = []
        node = self.nodes.get(node_id)
        while node and not holds(branch, node.depth + 1, node.id):
            off_branch.append(node)
            node = self.nodes.get(node.parent)
        path = branch[: node.depth + 1] if node else []
        path += reversed(off_branch)
        return path

    def other_branches(self) -> Iterable[list[Message]]:
        """Recently used branches besides the newest, latest first."""
        seen = [self.branch]
        for entry in reversed(list(self.entries)):
            tip = self.nodes.get(entry.reply)
            if tip and not any(holds(path, tip.depth + 1, tip.id) for path in seen):
                seen.append(self.path(tip.id))
                yield seen[-1]

    def nearest_entry(self, path: Sequence[Message], route: str) -> RequestRecord | None:
        """The latest of the longest requests that this path extends or repeats."""
        entries = [*reversed(self.entries), *filter(None, [self.head_entry])]
        ancestors = [e for e in entries if e.route == route and holds(path, e.length, e.node)]
        return max(ancestors, key=lambda entry: entry.length, default=None)
