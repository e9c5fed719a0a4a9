"""The last step of a turn: what it adds to its conversation.

A turn was planned on a snapshot, and other turns may have committed since. So its rows are worked out against the
latest snapshot, and again whenever another replica comes first. Message IDs make that easy: what is already stored is
left out.
"""

import secrets
import time
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct

from context_proxy.concurrency.tasks import run_sized
from context_proxy.errors import StoreError, lost_lease
from context_proxy.history import client_wordings
from context_proxy.history.anchors import of_user, reply_anchors
from context_proxy.history.appends_and_edits import Case
from context_proxy.history.conversation import ClientStyle, Conversation, RequestRecord, SystemPrompt
from context_proxy.history.exchange import Exchange
from context_proxy.history.message import (
    Content,
    Message,
    MessageReader,
    Path,
    Role,
    contains,
    starts_with,
    unknown_tail,
)
from context_proxy.history.tree import Removed, without
from context_proxy.immutable import replace
from context_proxy.prompt.draft import ResolvedTurn
from context_proxy.protocols.base import Reply
from context_proxy.protocols.responses.request import given_id, made_id
from context_proxy.size_limits import is_name
from context_proxy.store import usage
from context_proxy.store.cache import CachedConversation, Update
from context_proxy.store.leases import LeaseId
from context_proxy.store.responses import ItemPlace, NewItem, ResponseRef, split_response
from context_proxy.store.turns import Commit
from context_proxy.telemetry.logs import Observer, store_optional
from context_proxy.text import jsonio
from context_proxy.text.credentials import masked
from context_proxy.text.jsonio import as_objects, as_text

_TITLE_CHARACTERS = 120
_READ_CHARACTERS = 4096  # of each text; enough to know a credential that the title would cut
_TITLE_MESSAGES = 8  # how many are looked at for one
_LARGEST_SOURCE = 128_000  # bytes; it is parsed on the event loop, and an agent's rules may come in the same message


class Addition(Struct, frozen=True):
    """An answered turn, or messages with no reply: an import, added items, or a history that has been compacted."""

    reader: MessageReader
    path: Path  # the reply included
    system_prompt: SystemPrompt
    time: float
    found_by_content: bool
    route: str | None  # see `ConversationState.head_route`
    user: str | None = None
    space: str = ""
    client_style: ClientStyle = ClientStyle.UNKNOWN
    becomes_head: bool = True
    may_replace_head: bool = False  # the newest branch then leaves its user's memory, until it is sent again
    removals: int | None = None  # how many deletes its restored messages have been through, if it has any
    appended_at: int | None = None  # where its own messages start, if they belong at the end of the newest branch
    request: RequestRecord | None = None
    response_refs: Sequence[ResponseRef] = ()
    ended_lease: LeaseId | None = None
    anchors: Sequence[bytes] = ()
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
            requests=before.requests + bool(self.request),
            protocol=before.protocol or self.reader.protocol,
            found_by_content=before.found_by_content or self.found_by_content,
            space=self.space or before.space,
        )
        new_branch = path if path and self._moves_head(conversation, path) else None
        if new_branch:
            after = after._replace(
                protocol=self.reader.protocol,
                head=new_branch[-1].id,
                system_id=self.system_prompt.id,
                client_style=self.client_style,
                head_route=self.route if self.becomes_head else None,
            )
        elif self.may_replace_head:
            after = after._replace(head_route=None)
        if conversation.has_lost_system_prompt:
            before = before._replace(system_id=b"")  # so that it is written again
        branch = new_branch or conversation.branch
        commit = Commit(
            before=before,
            after=after,
            time=self.time,
            title=self.title or _title_after(conversation, branch),
            length=len(branch),
            messages=new_messages,
            system_prompt=self.system_prompt,
            request=self.request,
            new_anchors=self.anchors,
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
        if self.appended_at is None and self.removals not in (None, state.removals):
            return False  # it may hold what was deleted while the model answered
        if not state.is_managed:
            # A side request that comes first stands in for the chat until that comes.
            return self.becomes_head or (not branch and bool(self.request or self.response_refs))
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


async def store_turn(
    turn: ResolvedTurn, record: RequestRecord, exchange: Exchange | None, reply: Reply, path: Path, observer: Observer
) -> CachedConversation:
    """`path` ends with the reply. Returns the conversation that it went into. Raises StoreError."""
    history, state, conversation = turn.history, turn.snapshot.state, turn.conversation
    refs = []
    if turn.request.retrievable and turn.asked.stores:
        refs = _response_refs(reply, path, record, restored=history.restored, removals=state.removals)
    # A turn that goes on from a managed conversation's response, or its compaction, adds no item to it.
    leaves_the_items = state.is_managed and history.case in (Case.FOLLOWS_RESPONSE, Case.COMPACTED)
    addition = replace(
        _addition(turn, path, record.time, refs, becomes_head=not leaves_the_items),
        may_replace_head=history.may_replace_head,
        appended_at=history.restored if history.case is Case.APPENDED else None,
        request=record,
        ended_lease=turn.lease.id if turn.lease and turn.lease.held else None,
        anchors=await _anchors(turn, path) if turn.found_by_content else (),
        lookup_tokens=exchange.lookup_input_tokens if exchange else 0,
        lookup_cached_tokens=exchange.lookup_cached_tokens if exchange else 0,
    )
    if not turn.asked.stores:
        conversation.keep_unstored(record, addition.anchors, addition.user)
        totals = usage.of_request(record, addition.lookup_tokens, addition.lookup_cached_tokens)
        await conversation.charge(record.route, totals, record.arm)
        return conversation
    try:
        conversation = await _entered(turn)
        is_written = await _write(turn, conversation, addition)
    except StoreError:
        if not history.needs_store:
            conversation.keep_unstored(record, addition.anchors, addition.user)
        raise
    if is_written and turn.lease:
        turn.lease.let_go()
    with store_optional(observer, "Summaries stay in memory."):
        await conversation.store_unstored(path)
    return conversation


async def store_compacted(turn: ResolvedTurn, keys: Sequence[str]) -> None:
    state, last = turn.snapshot.state, turn.path[-1]
    refs = [ResponseRef(key, last.id, removals=state.removals) for key in keys]
    becomes_head = not contains(turn.snapshot.branch, last) and not state.is_managed
    await _write(turn, await _entered(turn), _addition(turn, turn.path, time.time(), refs, becomes_head=becomes_head))


def _addition(turn: ResolvedTurn, path: Path, now: float, refs: list[ResponseRef], *, becomes_head: bool) -> Addition:
    return Addition(
        reader=turn.reader,
        path=path,
        system_prompt=turn.system_prompt,
        time=now,
        found_by_content=turn.found_by_content,
        route=turn.asked.target.name,
        user=turn.asked.caller.user,
        space=turn.asked.space,
        client_style=turn.history.client_style,
        becomes_head=becomes_head and turn.history.becomes_head,
        removals=turn.snapshot.state.removals if turn.history.restored else None,
        response_refs=refs,
    )


async def _entered(turn: ResolvedTurn) -> CachedConversation:
    """This costs nothing, unless the user is new to the conversation or the store was down when the turn began."""
    return await turn.conversation.entered(turn.asked.writer, shares=turn.asked.shares)


async def _write(turn: ResolvedTurn, conversation: CachedConversation, addition: Addition) -> bool:
    def check_owner(latest: Conversation) -> None:
        if not turn.admits(latest.state):
            raise StoreError("this conversation had no user, and went to another one while the model answered")

    def update_for(latest: Conversation) -> Update | None:
        check_owner(latest)
        return addition.update_for(latest)

    check_owner(conversation.snapshot)
    return await conversation.commit(update_for)


async def _anchors(turn: ResolvedTurn, path: Path) -> list[bytes]:
    start, restored = len(turn.path), turn.history.restored
    is_first = not (turn.snapshot.branch or turn.snapshot.recent_requests)

    def content_at(index: int) -> Content:
        is_sent = restored <= index < start  # so it has been read already, if it is new
        return turn.incoming.content(index - restored) if is_sent else turn.reader.content(path[index])

    found = await run_sized(
        lambda: reply_anchors(path, start, content_at, turn.reader.count, is_first=is_first),
        parses=(path[start:], turn.asked.body_bytes if is_first else path[start - 1]),
        analyses=range(start if is_first else 0),
    )
    return [of_user(anchor, turn.asked.caller.user) for anchor in found]


async def remove(
    conversation: CachedConversation, reader: MessageReader, removed: Removed, item: ItemPlace | None = None
) -> None:
    """Log a delete, and take it out of the newest branch. Call it with the conversation's lease."""
    planned = conversation.snapshot
    later = planned.branch[removed.end :]
    kept = await run_sized(lambda: without(planned.branch, [removed], reader, planned.messages), analyses=later)

    def update_for(latest: Conversation) -> Update | None:
        before = latest.state
        # A turn that follows a response takes no lease, so it may have moved the head.
        path = kept if before.head == planned.state.head else without(latest.branch, [removed], reader, latest.messages)
        head = path[-1].id if path else b""
        if latest.is_broken:
            head = before.head
        if before.removals != planned.state.removals and before.head == head:
            return None  # it is stored already, and the store's answer was lost
        if before.removals != planned.state.removals or (item and before.head != planned.state.head):
            raise lost_lease()
        messages = unknown_tail(path, latest.messages) if head != before.head else []
        commit = Commit(
            before=before,
            after=before._replace(messages=before.messages + len(messages), head=head, removals=before.removals + 1),
            time=time.time(),
            title=title_of(path),
            length=len(path),
            messages=messages,
            system_prompt=latest.system_prompt,
            request=None,
            removed=removed,
            removed_item=item,
        )
        return Update(commit, path if head != before.head else None)

    await conversation.commit(update_for)


def _response_refs(
    reply: Reply, path: Path, request: RequestRecord, *, restored: int, removals: int
) -> list[ResponseRef]:
    """The provider's IDs for a reply and its items, with which the path ends."""
    refs = [
        ResponseRef(item["id"], message.id)
        for item, message in zip(reply.items, path[request.length :], strict=True)
        if is_name(item.get("id"))
    ]
    if reply.whole and is_name(reply.whole.get("id")):
        body, echoes = split_response(reply.whole)
        added = len(path) - restored
        refs.append(ResponseRef(reply.whole["id"], request.reply, request.system_id, body, echoes, removals, added))
    return refs


def _new_item(message: Message) -> NewItem:
    item = message.item()
    return NewItem(message.index, message.id, given_id(item), made_id(item, secrets.token_bytes(12)))


def title_of(messages: Path) -> str:
    """The first words that a person wrote, without what their client put around them."""
    for message in messages[:_TITLE_MESSAGES]:
        if message.role is Role.USER and len(message.payload) < _LARGEST_SOURCE:
            spoken = (masked(_spoken(text)[:_READ_CHARACTERS])[: 4 * _TITLE_CHARACTERS] for text in _texts(message))
            title = " ".join(" ".join(spoken).split())[:_TITLE_CHARACTERS]
            if title:
                return title if title.isprintable() else "".join(filter(str.isprintable, title))
    return ""


def _title_after(conversation: Conversation, branch: Path) -> str:
    """Finding credentials is slow, so a turn takes the last one's title if it has the same opening."""
    old = conversation.branch
    if conversation.title and len(old) >= _TITLE_MESSAGES and contains(branch, old[_TITLE_MESSAGES - 1]):
        return conversation.title
    return title_of(branch)


def _texts(message: Message) -> Iterator[str]:
    """Straight from the JSON, since reading the message would hash its media."""
    content = jsonio.loads_loosely(message.payload).get("content")
    if isinstance(content, str):
        yield content
    for part in as_objects(content):
        yield as_text(part.get("text"))


def _spoken(text: str) -> str:
    text = text.lstrip()
    while opening := client_wordings.NOTE_TAG.match(text):
        text = text.partition(f"</{opening[1]}>")[2].lstrip()
    if opening := client_wordings.PERSON_TAG.match(text):
        return text[opening.end() :].partition(f"</{opening[0][1:]}")[0]
    if client_wordings.NOTE.match(text) or client_wordings.is_no_request(text):
        return ""
    note = client_wordings.NOTE_TAG.search(text, 0, 4 * _TITLE_CHARACTERS)
    return text[: note.start()] if note else text
