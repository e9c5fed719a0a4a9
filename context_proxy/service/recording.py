"""Commits an answered turn: its new messages, its reply and its ledger entry, in one transaction."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from context_proxy.core import jsonio
from context_proxy.core.content import Kind, Role
from context_proxy.core.conversation import Changes, Conversation, Habit
from context_proxy.core.errors import StoreError
from context_proxy.core.jsonio import Object
from context_proxy.core.ledger import Entry
from context_proxy.core.limits import is_name
from context_proxy.core.nodes import Node, grow, holds, link, not_among, tip_id
from context_proxy.ports.dialect import Dialect, Reply
from context_proxy.ports.store import Commit, Handle
from context_proxy.service.accounting import entry_for, preamble_id
from context_proxy.service.background import HEAVY_BYTES, compute
from context_proxy.service.conversations import Conversations, Live
from context_proxy.service.leases import Lease
from context_proxy.service.means import Means
from context_proxy.service.turn import Plan, Turn

_MOST_CONFLICTS = 50
_TITLE_CHARACTERS = 120


@dataclass(slots=True)
class Record:
    dialect: Dialect
    path: list[Node]  # the reply included
    preamble: bytes
    habit: Habit
    becomes_head: bool = True
    appended_at: int | None = None  # where its own messages start, if they belong at the end of the newest branch
    entry: Entry | None = None
    handles: Sequence[Handle] = ()
    lease: Lease | None = None


class Recording:
    def __init__(self, means: Means, conversations: Conversations) -> None:
        self._means, self._conversations = means, conversations

    async def record(self, turn: Turn, plan: Plan, reply: Reply) -> list[Node]:
        """Returns the history with the reply in it."""
        dialect, reading = turn.call.dialect, turn.reading
        heavy = len(jsonio.dumps(reply.items)) > HEAVY_BYTES
        path = await compute(heavy, lambda: self.grown(dialect, turn.path, reply.items))
        entry = entry_for(turn, plan, reply.usage, tip_id(path, dialect.name))
        turn.call.trace.cached = entry.cached
        handles = _handles(reply, path[len(turn.path) :], entry) if turn.request.retrievable else ()
        appended_at = reading.restored if reading.appended else None
        record = Record(dialect, path, turn.preamble, reading.habit, reading.becomes_head, appended_at, entry, handles)
        record.lease = turn.lease
        await self.commit(turn.live, record)
        return path

    def grown(self, dialect: Dialect, front: Sequence[Node], items: Sequence[Object]) -> list[Node]:
        path = list(front)
        for item in items:
            grow(path, item, dialect.read(item), dialect.name, dialect.read, self._means.count)
        return path

    async def commit(self, live: Live, record: Record) -> None:
        """A conversation that was deleted meanwhile stays deleted."""
        conversation = live.conversation
        async with live.writing:
            for _ in range(_MOST_CONFLICTS):
                if live.deleted or (record.entry and any(e.id == record.entry.id for e in conversation.entries)):
                    return
                commit, branch = self._commit(live, record)
                if (uid := await self._means.store.commit(live.key, commit)) is not None:
                    entries, preamble = [record.entry] if record.entry else [], record.preamble if branch else None
                    conversation.apply(
                        Changes(commit.after._replace(uid=uid), commit.nodes, (), entries, preamble), branch
                    )
                    self._conversations.keep(live)
                    if record.lease:
                        record.lease.held = False
                    return
                await self._conversations.refresh(live)
        raise StoreError("other replicas keep writing to this conversation")

    def _commit(self, live: Live, record: Record) -> tuple[Commit, list[Node] | None]:
        conversation, dialect, path = live.conversation, record.dialect, record.path
        state, start = conversation.state, record.appended_at
        nodes = not_among(path, conversation.nodes)
        if start is not None and state.protocol == dialect.name and not holds(path, start, state.head):
            # The lease was lost, with the database perhaps, and another turn came first. This one goes after it.
            path = self.grown(dialect, conversation.branch, [node.item() for node in path[start:]])
            nodes += [node for node in not_among(path, conversation.nodes) if all(node.id != new.id for new in nodes)]
        after = state._replace(messages=state.messages + len(nodes), requests=state.requests + bool(record.entry))
        preamble = preamble_id(record.preamble)
        head = path if path and (record.becomes_head or not conversation.branch) else None
        if head:
            after = after._replace(protocol=dialect.name, head=head[-1].id, preamble=preamble, habit=record.habit)
        branch = head or conversation.branch
        anchors, passed = _anchors(conversation, record, path) if live.key.found_by_content and path else ([], [])
        commit = Commit(
            before=state,
            after=after,
            time=record.entry.time if record.entry else time.time(),
            title=_title(dialect, branch),
            length=len(branch),
            nodes=nodes,
            preamble=(preamble, record.preamble) if preamble and preamble != state.preamble else None,
            entry=record.entry,
            anchors=anchors,
            passed=passed,
            handles=record.handles,
            release=(record.lease.name, record.lease.holder) if record.lease and record.lease.held else None,
        )
        return commit, head


def _anchors(conversation: Conversation, record: Record, path: list[Node]) -> tuple[list[bytes], list[bytes]]:
    """The new end of the branch, also as a client that drops reasoning items will spell it; and the end it replaces."""
    anchors, head = [path[-1].id], conversation.branch[-1] if conversation.branch else None
    reply = path[record.entry.length :] if record.entry else []
    if len(reply) > 1:
        bare = reply[0].parent
        for content in (record.dialect.read(node.item()) for node in reply):
            bare = link(bare, content) if any(part.kind is not Kind.THINKING for part in content.parts) else bare
        anchors.append(bare)
    return anchors, [head.id] if head and holds(path, head.depth + 1, head.id) else []


def _handles(reply: Reply, nodes: Sequence[Node], entry: Entry) -> list[Handle]:
    named = zip((item.get("id") for item in reply.items), nodes, strict=True)
    handles = [Handle(str(name), node.id, b"", None) for name, node in named if is_name(name)]
    if reply.whole and is_name(reply.whole.get("id")):
        handles.append(Handle(reply.whole["id"], entry.reply, entry.preamble, jsonio.dumps(reply.whole)))
    return handles


def _title(dialect: Dialect, branch: Sequence[Node]) -> str:
    opener = next((node for node in branch[:8] if node.role is Role.USER and len(node.payload) < HEAVY_BYTES), None)
    text = " ".join(dialect.read(opener.item()).text()[: 4 * _TITLE_CHARACTERS].split()) if opener else ""
    text = text[:_TITLE_CHARACTERS]
    return text if text.isprintable() else "".join(filter(str.isprintable, text))
