"""A snapshot of one conversation.

In the store, a conversation is four append-only logs (messages, summaries, notes and requests) and one row of state
that says how long each log is. A `Conversation` is an immutable copy of that at one moment. A turn takes one snapshot
and reads nothing else, so it may hand its work to a thread while other turns commit.
"""

import re
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

from msgspec import Struct, field

from context_proxy.history.damage import Losses
from context_proxy.history.message import Message, Path, contains, digest, starts_with
from context_proxy.history.records import Note, NotedSpan, RequestRecord, Summary
from context_proxy.history.seams import Seam, seams_among
from context_proxy.history.totals import PathTotals
from context_proxy.history.tree import Entry, MessageTree
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object

RECENT_REQUESTS = 16  # how many a snapshot holds; older ones stay in the store
GENERATED_PREFIX = "auto-"
_GENERATED_NAME = re.compile(GENERATED_PREFIX + "[0-9a-f]{20}")
_LONGEST_DIVERGENCE = 500  # messages; a history that parts from a request before that is planned afresh

# Memory, besides the text itself.
_BASE_BYTES = 4000 + RECENT_REQUESTS * 700
_SUMMARY_BYTES = 300
_NOTE_BYTES = 250


# The scopes of names that are not one user's. They are stored.
OLD = ""  # the conversation was stored in a format before version 3, which had no scopes
MADE = "!"  # the proxy made the name up
GROUP = "*"  # on a route with `shared_conversations`


class ConversationKey(NamedTuple):
    """A name means one conversation within a tenant and a scope. engine/ownership.py picks a request's scope."""

    tenant: str
    name: str
    scope: str

    @classmethod
    def of_user(cls, tenant: str, name: str, user: str | None) -> "ConversationKey":
        return cls(tenant, name, f"@{user or ''}")

    @classmethod
    def volatile(cls, tenant: str, name: str, user: str | None) -> "ConversationKey":
        """For requests that may not be stored. No row has such a key."""
        return cls(tenant, name, f"~{user or ''}")

    @property
    def user(self) -> str | None:
        """The one in whose scope it is."""
        return self.scope[1:] or None

    @property
    def is_volatile(self) -> bool:
        return self.scope.startswith("~")


def looks_generated(name: str) -> bool:
    """Whether it is like the names that the proxy makes up. A client may choose such a name too."""
    return bool(_GENERATED_NAME.fullmatch(name))


class ClientStyle(IntEnum):
    """What the client has shown of how it sends its history. The numbers are stored."""

    UNKNOWN = 0
    GUESSED = 1  # the last turn was appended on a guess, and may have been an edit of the first message
    RESENDS = 2


class ConversationState(NamedTuple):
    """The part of a conversation that changes. Two copies with equal states are equal."""

    uid: int | None = None  # None until it is stored; never used again after a delete
    messages: int = 0  # the length of each log
    requests: int = 0
    summaries: int = 0
    noted_spans: int = 0
    protocol: str = ""  # of the newest branch
    head: bytes = b""  # the ID of that branch's last message
    system_id: bytes = b""  # the hash of that branch's system messages
    client_style: ClientStyle = ClientStyle.UNKNOWN
    is_managed: bool = False  # it was made by `/v1/conversations`, where the newest branch is its list of items
    user: str | None = None  # the end user whose it is; the first of them, if it is shared
    is_shared: bool = False
    found_by_content: bool = False  # the proxy made its name up, so its client's next request may not carry it
    removals: int = 0  # the length of that log too: see removals.py
    # The route that the newest branch was sent to, as the client named it, which decides whether the user's memory
    # holds that branch. It is empty for an import, and None while no memory may.
    head_route: str | None = None


class SystemPrompt(NamedTuple):
    """A request's leading system messages. They may change at every turn, so they are stored outside the tree."""

    payload: bytes = b""

    @classmethod
    def of(cls, messages: list[Object]) -> "SystemPrompt":
        return cls(jsonio.dumps(messages) if messages else b"")

    @property
    def id(self) -> bytes:
        return digest(self.payload) if self.payload else b""

    def messages(self) -> list[Object]:
        messages: list[Object] = jsonio.loads(self.payload or b"[]")
        return messages


class Changes(Struct, frozen=True):
    """The rows that a snapshot lacks."""

    state: ConversationState
    messages: Sequence[Entry] = ()
    summaries: Sequence[Summary] = ()
    noted_spans: Sequence[NotedSpan] = ()
    requests: Sequence[RequestRecord] = ()
    system_prompt: SystemPrompt | None = None  # None if it is as it was
    losses: Losses | None = None  # among these rows


class Conversation(Struct, frozen=True):
    state: ConversationState = field(default_factory=ConversationState)
    system_prompt: SystemPrompt = field(default_factory=SystemPrompt)
    messages: MessageTree = field(default_factory=MessageTree)
    branch: tuple[Message, ...] = ()  # the newest one, as it is stored
    # The same messages, with the fingerprints and counts of their latest sending. A client that spells a message in its
    # own way goes on doing so, and this spares the next turn from reading that message again.
    branch_as_sent: tuple[Message, ...] = ()
    totals: PathTotals = field(default_factory=PathTotals)  # of that
    seams: tuple[Seam, ...] = ()  # of the client's own compactions, on every branch
    summaries: tuple[Summary, ...] = ()
    noted_spans: tuple[NotedSpan, ...] = ()  # of every branch
    recent_requests: tuple[RequestRecord, ...] = ()
    head_request: RequestRecord | None = None  # the one that ends the newest branch, however many side requests follow
    losses: Losses = field(default_factory=Losses)
    _summary_bytes: int = 0
    _note_bytes: int = 0

    @property
    def memory_bytes(self) -> int:
        texts = len(self.system_prompt.payload) + sum(len(request.exchange) for request in self.recent_requests)
        return _BASE_BYTES + self.messages.memory_bytes + texts + self._summary_bytes + self._note_bytes

    @property
    def is_broken(self) -> bool:
        """Whether the newest branch has lost a message. `branch` is then empty."""
        return bool(self.state.head) and not self.branch

    @property
    def has_lost_system_prompt(self) -> bool:
        return bool(self.state.system_id) and not self.system_prompt.payload

    @property
    def notes(self) -> list[Note]:
        """Those of every branch."""
        return [note for span in self.noted_spans for note in span.notes]

    def updated(self, changes: Changes, branch_as_sent: Path | None = None) -> "Conversation":
        """The snapshot with the new rows in it. A turn that made the new head passes its own path."""
        head = changes.state.head
        messages = self.messages.with_messages(changes.messages)
        if branch_as_sent is None:
            branch_as_sent = messages.path_to(head, along=self.branch_as_sent)
        branch_as_sent = tuple(messages.with_stubs(branch_as_sent))
        head_requests = [request for request in changes.requests if request.reply == head]
        return Conversation(
            state=changes.state,
            system_prompt=self.system_prompt if changes.system_prompt is None else changes.system_prompt,
            messages=messages,
            branch=messages.path_to(head, along=self.branch),
            branch_as_sent=branch_as_sent,
            totals=self.totals.of(branch_as_sent),
            seams=self.seams + seams_among(changes.messages),
            summaries=self.summaries + tuple(changes.summaries),
            noted_spans=self.noted_spans + tuple(changes.noted_spans),
            recent_requests=(*self.recent_requests, *changes.requests)[-RECENT_REQUESTS:],
            head_request=head_requests[-1] if head_requests else self.head_request,
            losses=self.losses.plus(changes.losses) if changes.losses else self.losses,
            _summary_bytes=self._summary_bytes + sum(_SUMMARY_BYTES + len(new.text) for new in changes.summaries),
            _note_bytes=self._note_bytes + sum(map(noted_bytes, changes.noted_spans)),
        )

    def path_to(self, message_id: bytes) -> tuple[Message, ...]:
        return self.messages.path_to(message_id, along=self.branch)

    def as_last_sent(self, message: Message) -> Message:
        return self.branch_as_sent[message.index] if contains(self.branch_as_sent, message) else message

    def recent_branches(self, *, longer_than: int = 0) -> Iterator[Path]:
        """The newest branch, and then the others of such a length that were used lately, latest first."""
        branches = [self.branch]
        yield self.branch
        for request in reversed(self.recent_requests):
            end = self.messages.get(request.reply)
            if end and end.index >= longer_than and not any(contains(branch, end) for branch in branches):
                branches.append(self.path_to(end.id))
                yield branches[-1]

    def previous_request(self, path: Path, route: str) -> RequestRecord | None:
        """The request that this path follows: the latest of the longest ones that it extends or repeats."""
        candidates = list(reversed(self.recent_requests))
        if self.head_request:
            candidates.append(self.head_request)
        ancestors = [
            request
            for request in candidates
            if request.route == route and starts_with(path, request.length, request.last_message)
        ]
        return max(ancestors, key=lambda request: request.length, default=None)

    def diverging_requests(self, path: Path, route: str, *, beyond: int) -> Iterator[tuple[RequestRecord, int]]:
        """The latest requests whose history parts from this path after more than `beyond` messages, and where."""
        latest = [*self.recent_requests[-1:], self.head_request]
        for request in {request.id: request for request in latest if request}.values():
            if request.route != route or request.length <= beyond:
                continue
            message = self.messages.get(request.last_message)
            while message and message.index >= max(beyond, request.length - _LONGEST_DIVERGENCE):
                if contains(path, message):
                    yield request, message.index + 1
                    break
                message = self.messages.get(message.parent)


def noted_bytes(span: NotedSpan) -> int:
    """The memory that it takes."""
    return _NOTE_BYTES + len(span.digests) + sum(_NOTE_BYTES + len(note.text) for note in span.notes)
