"""The last step of a turn: what it adds to its conversation.

A turn was planned on a snapshot, and other turns may have committed since. So its rows are worked out against the
latest snapshot, and again whenever another replica comes first. Message IDs make that easy: what is already stored is
left out.
"""

import secrets
from collections.abc import Mapping, Sequence
from itertools import islice
from operator import attrgetter

from msgspec import Struct

from context_proxy.errors import StoreError
from context_proxy.history.anchors import brought_anchor, is_distinctive, outline_anchor, relayed_anchor
from context_proxy.history.content import RESULT_ROLES, Role
from context_proxy.history.conversation import ClientStyle, Conversation, SystemPrompt, anchor_id
from context_proxy.history.messages import Message, MessageReader, Path, contains, message_id, starts_with, unknown_tail
from context_proxy.history.records import RequestRecord
from context_proxy.history.titles import title_of
from context_proxy.limits import is_name
from context_proxy.protocols.adapter import Reply
from context_proxy.protocols.responses.items import given_id, made_id
from context_proxy.store.cached import Update
from context_proxy.store.responses import split_response
from context_proxy.store.rows import Commit, ItemPlace, LeaseId, NewItem, ResponseRef

_MOST_BROUGHT = 256  # replies of a first request that are anchored; an app's examples come first


class Addition(Struct, frozen=True):
    """An answered turn, or messages with no reply: an import, added items, or a history that has been compacted."""

    reader: MessageReader
    path: Path  # the reply included
    system_prompt: SystemPrompt
    time: float
    found_by_content: bool
    user: str | None = None  # whose anchors these are
    client_style: ClientStyle = ClientStyle.UNKNOWN
    becomes_head: bool = True
    appended_at: int | None = None  # where its own messages start, if they belong at the end of the newest branch
    request: RequestRecord | None = None
    response_refs: Sequence[ResponseRef] = ()
    ended_lease: LeaseId | None = None
    reply_anchors: Sequence[bytes] = ()
    lookup_tokens: int = 0
    lookup_cached_tokens: int = 0
    title: str = ""  # an imported file's own
    message_times: Mapping[bytes, float] | None = None

    def update_for(self, conversation: Conversation) -> Update | None:
        """None if it is stored already, as when the store's answer to a commit was lost."""
        if self.request and any(stored.id == self.request.id for stored in conversation.recent_requests):
            return None
        before = conversation.state
        if not self.request and self.appended_at is not None and self.path[-1].id == before.head:
            return None
        path, new_messages = self._placed_in(conversation)
        after = before._replace(
            messages=before.messages + len(new_messages),
            requests=before.requests + (1 if self.request else 0),
            found_by_content=before.found_by_content or self.found_by_content,
        )
        new_branch = path if path and self._moves_head(conversation, path) else None
        if new_branch:
            after = after._replace(
                protocol=self.reader.protocol,
                head=new_branch[-1].id,
                system_id=self.system_prompt.id,
                client_style=self.client_style,
            )
        if conversation.has_lost_system_prompt:
            before = before._replace(system_id=b"")  # so that it is written again
        branch = new_branch or conversation.branch
        commit = Commit(
            before=before,
            after=after,
            time=self.time,
            title=self.title or title_of(branch),
            length=len(branch),
            messages=new_messages,
            system_prompt=self.system_prompt,
            request=self.request,
            new_anchors=[*self.end_anchors(path), *self.reply_anchors],
            old_anchors=self._passed_anchors(conversation, path),
            response_refs=self.response_refs,
            ended_lease=self.ended_lease,
            lookup_tokens=self.lookup_tokens,
            lookup_cached_tokens=self.lookup_cached_tokens,
            user=self.user,
            message_times=self.message_times,
            new_items=list(map(_new_item, branch[len(conversation.branch) :])) if before.is_managed else (),
        )
        return Update(commit, new_branch)

    def _moves_head(self, conversation: Conversation, path: Path) -> bool:
        """A managed conversation loses an item only when its client deletes it, so its branch can only grow here."""
        state, branch = conversation.state, conversation.branch
        if not state.is_managed:
            return self.becomes_head or not branch
        extends = not branch or contains(path, branch[-1])
        return self.becomes_head and extends and state.protocol == self.reader.protocol

    def _placed_in(self, conversation: Conversation) -> tuple[Path, list[Message]]:
        """Its path in that conversation, and the messages that are not stored yet."""
        new_messages = unknown_tail(self.path, conversation.messages)
        state, start = conversation.state, self.appended_at
        if start is None or state.protocol != self.reader.protocol:
            return self.path, new_messages
        if starts_with(self.path, start, state.head) or not (start or state.head):
            return self.path, new_messages

        # The lease was lost, with the database perhaps, and another turn came first. This one goes after it. The path
        # that the model saw is stored too, since the request's record names it.
        moved = self.reader.extended(conversation.branch, [message.item() for message in self.path[start:]])
        by_id = {message.id: message for message in [*new_messages, *unknown_tail(moved, conversation.messages)]}
        return moved, list(by_id.values())

    def end_anchors(self, path: Path) -> list[bytes]:
        if not self.found_by_content or not path:
            return []
        return [*(anchor_id(end, self.user) for end in self._ends_of(path)), *self._outline(path)]

    def _passed_anchors(self, conversation: Conversation, path: Path) -> list[bytes]:
        """Those of the old end of the newest branch, if the path runs on past it."""
        branch = conversation.branch
        if not self.found_by_content or not branch or not contains(path, branch[-1]):
            return []
        return [anchor_id(branch[-1].id, self.user), *self._outline(branch)]

    def _outline(self, path: Path) -> list[bytes]:
        """Only a path with tool results can come back pruned."""
        if set(RESULT_ROLES).isdisjoint(map(attrgetter("role"), path)):
            return []
        return [outline_anchor(path[0].id, path[-1].index, self.reader.content(path[-1]).normal_form(), self.user)]

    def _ends_of(self, path: Path) -> list[bytes]:
        """The ID of the last message, and the ID that it gets from a client which drops the reply's reasoning items."""
        reply = path[self.request.length :] if self.request else ()
        if len(reply) < 2:
            return [path[-1].id]
        bare_end = reply[0].parent
        for content in map(self.reader.content, reply):
            if not content.is_reasoning:
                bare_end = message_id(bare_end, content)
        return [path[-1].id, bare_end]


class Removal(Struct, frozen=True):
    """An item that is deleted from a managed conversation."""

    reader: MessageReader
    item: ItemPlace
    old_head: bytes
    path: Path  # the newest branch without it
    time: float

    def update_for(self, conversation: Conversation) -> Update | None:
        """None if it is gone already, as when the store's answer to a commit was lost."""
        before, head = conversation.state, self.path[-1].id if self.path else b""
        if before.head == head:
            return None
        if before.head != self.old_head:
            raise StoreError("a lease was lost, and another replica has changed this conversation")
        messages = unknown_tail(self.path, conversation.messages)
        commit = Commit(
            before=before,
            after=before._replace(messages=before.messages + len(messages), head=head),
            time=self.time,
            title=title_of(self.path),
            length=len(self.path),
            messages=messages,
            system_prompt=conversation.system_prompt,
            request=None,
            removed_item=self.item,
        )
        return Update(commit, self.path)


def response_refs(reply: Reply, messages: Path, request: RequestRecord) -> list[ResponseRef]:
    """The provider's IDs for a reply and its items. `messages` are those items."""
    refs = [
        ResponseRef(item["id"], message.id)
        for item, message in zip(reply.items, messages, strict=True)
        if is_name(item.get("id"))
    ]
    if reply.whole and is_name(reply.whole.get("id")):
        body, echoes = split_response(reply.whole)
        refs.append(ResponseRef(reply.whole["id"], request.reply, request.system_id, body=body, echoes=echoes))
    return refs


def reply_anchors(reader: MessageReader, reply: Path, *, brought: Path, user: str | None) -> list[bytes]:
    """`reply` was relayed in this turn. `brought` is the history, if it is the conversation's first."""

    def distinctive(messages: Path) -> list[bytes]:
        replies = islice((message for message in messages if message.role is Role.ASSISTANT), _MOST_BROUGHT)
        contents = map(reader.content, replies)
        return [content.normal_form() for content in contents if is_distinctive(content, reader.count)]

    return [
        *(relayed_anchor(form, user) for form in distinctive(reply)),
        *(brought_anchor(form, user) for form in distinctive(brought)),
    ]


def _new_item(message: Message) -> NewItem:
    item = message.item()
    return NewItem(message.index, message.id, given_id(item), made_id(item, secrets.token_bytes(12)))
