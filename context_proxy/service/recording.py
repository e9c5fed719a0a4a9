"""Commits an answered turn: its new messages, its reply and its ledger entry, in one transaction."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from context_proxy.concurrency.background import HEAVY_BYTES, compute
from context_proxy.engine.ledger import RequestRecord
from context_proxy.errors import StoreError
from context_proxy.history.content import Kind, Role
from context_proxy.history.conversation import Changes, ClientStyle, Conversation
from context_proxy.history.messages import Message, grow, holds, link, not_among, tip_id
from context_proxy.limits import is_name
from context_proxy.protocols.adapter import ProtocolAdapter, Reply
from context_proxy.service.accounting import entry_for, preamble_id
from context_proxy.service.conversations import Conversations, Live
from context_proxy.service.means import Means
from context_proxy.service.turn import Plan, Turn
from context_proxy.store.leases import Lease
from context_proxy.store.rows import Commit, ResponseRef
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object

_MOST_CONFLICTS = 50
_TITLE_CHARACTERS = 120


@dataclass(slots=True)
class Record:
    adapter: ProtocolAdapter
    path: list[Message]  # the reply included
    preamble: bytes
    habit: ClientStyle
    becomes_head: bool = True
    appended_at: int | None = None  # where its own messages start, if they belong at the end of the newest branch
    entry: RequestRecord | None = None
    handles: Sequence[ResponseRef] = ()
    lease: Lease | None = None


class Recording:
    def __init__(self, means: Means, conversations: Conversations) -> None:
        self._means, self._conversations = means, conversations

    async def record(self, turn: Turn, plan: Plan, reply: Reply) -> list[Message]:
        """Returns the history with the reply in it."""
        adapter, reading = turn.call.adapter, turn.reading
        heavy = len(jsonio.dumps(reply.items)) > HEAVY_BYTES
        path = await compute(heavy, lambda: self.grown(adapter, turn.path, reply.items))
        entry = entry_for(turn, plan, reply.usage, tip_id(path, adapter.name))
        turn.call.trace.cached = entry.cached
        handles = _handles(reply, path[len(turn.path) :], entry) if turn.request.retrievable else ()
        appended_at = reading.restored if reading.appended else None
        record = Record(adapter, path, turn.preamble, reading.habit, reading.becomes_head, appended_at, entry, handles)
        record.lease = turn.lease
        await self.commit(turn.live, record)
        return path

    def grown(self, adapter: ProtocolAdapter, front: Sequence[Message], items: Sequence[Object]) -> list[Message]:
        path = list(front)
        for item in items:
            grow(path, item, adapter.read(item), adapter.name, adapter.read, self._means.count)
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

    def _commit(self, live: Live, record: Record) -> tuple[Commit, list[Message] | None]:
        conversation, adapter, path = live.conversation, record.adapter, record.path
        state, start = conversation.state, record.appended_at
        nodes = not_among(path, conversation.nodes)
        if start is not None and state.protocol == adapter.name and not holds(path, start, state.head):
            # The lease was lost, with the database perhaps, and another turn came first. This one goes after it.
            path = self.grown(adapter, conversation.branch, [node.item() for node in path[start:]])
            nodes += [node for node in not_among(path, conversation.nodes) if all(node.id != new.id for new in nodes)]
        after = state._replace(messages=state.messages + len(nodes), requests=state.requests + bool(record.entry))
        preamble = preamble_id(record.preamble)
        head = path if path and (record.becomes_head or not conversation.branch) else None
        if head:
            after = after._replace(protocol=adapter.name, head=head[-1].id, preamble=preamble, habit=record.habit)
        branch = head or conversation.branch
        anchors, passed = _anchors(conversation, record, path) if live.key.found_by_content and path else ([], [])
        commit = Commit(
            before=state,
            after=after,
            time=record.entry.time if record.entry else time.time(),
            title=_title(adapter, branch),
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


def _anchors(conversation: Conversation, record: Record, path: list[Message]) -> tuple[list[bytes], list[bytes]]:
    """The new end of the branch, also as a client that drops reasoning items will spell it; and the end it replaces."""
    anchors, head = [path[-1].id], conversation.branch[-1] if conversation.branch else None
    reply = path[record.entry.length :] if record.entry else []
    if len(reply) > 1:
        bare = reply[0].parent
        for content in (record.adapter.read(node.item()) for node in reply):
            bare = link(bare, content) if any(part.kind is not Kind.THINKING for part in content.parts) else bare
        anchors.append(bare)
    return anchors, [head.id] if head and holds(path, head.depth + 1, head.id) else []


def _handles(reply: Reply, nodes: Sequence[Message], entry: RequestRecord) -> list[ResponseRef]:
    named = zip((item.get("id") for item in reply.items), nodes, strict=True)
    handles = [ResponseRef(str(name), node.id, b"", None) for name, node in named if is_name(name)]
    if reply.whole and is_name(reply.whole.get("id")):
        handles.append(ResponseRef(reply.whole["id"], entry.reply, entry.preamble, jsonio.dumps(reply.whole)))
    return handles


def _title(adapter: ProtocolAdapter, branch: Sequence[Message]) -> str:
    opener = next((node for node in branch[:8] if node.role is Role.USER and len(node.payload) < HEAVY_BYTES), None)
    text = " ".join(adapter.read(opener.item()).text()[: 4 * _TITLE_CHARACTERS].split()) if opener else ""
    text = text[:_TITLE_CHARACTERS]
    return text if text.isprintable() else "".join(filter(str.isprintable, text))
