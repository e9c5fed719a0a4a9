"""A snapshot of one conversation.

In the store, a conversation is four append-only logs (messages, summaries, notes and requests) and one row of state
that says how long each log is. A `Conversation` is an immutable copy of that at one moment. A turn takes one snapshot
and reads nothing else, so it may hand its work to a thread while other turns commit.
"""

import re
import zlib
from array import array
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from enum import IntEnum
from itertools import compress, count
from operator import attrgetter, ne
from typing import Any, NamedTuple

from msgspec import Struct, field

from context_proxy.history.message import Message, Path, Role, contains, digest, starts_with, total_tokens
from context_proxy.history.tree import Entry, Losses, MessageTree, Seam, seams_among
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object

_CHANGING_END = 64  # messages; a client that changes anything mostly does so among its last few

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

# The arms of `observe`, which are stored too. Whatever is not observed is in the second, even if it lacks nothing.
OBSERVED, COMPRESSED = "observed", "compressed"

_INDEX_BITS = 24


class ConversationKey(NamedTuple):
    """A name means one conversation within a tenant and a scope. engine/identity.py picks a request's scope."""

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
    removals: int = 0  # the length of that log too: see `Removed`
    # The route that the newest branch was sent to, as the client named it, which decides whether the user's memory
    # holds that branch. It is empty for an import, and None while no memory may.
    head_route: str | None = None
    space: str = ""  # of its user's memory: the latest that a request has named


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


# What the logs hold besides messages


class Span(NamedTuple):
    """Message indexes, from `start` up to but not including `end`."""

    start: int
    end: int


class Summary(NamedTuple):
    start: int
    end: int
    last_message: bytes  # this ID fixes every message that it covers, so no summary outlives an edit
    depth: int  # how many times its oldest fact has been rewritten
    tokens: int
    text: str
    content_key: bytes = b""  # finds it on other branches with the same messages in its span; version 1 stored none

    @property
    def span(self) -> Span:
        return Span(self.start, self.end)


class Note(NamedTuple):
    """A fact, as a model worded it for search. It is never shown to the conversation's own model."""

    text: str
    messages: tuple[int, ...]  # the indexes of those that it cites

    @property
    def key(self) -> str:
        """Tells it from the other notes on the same message. Checkpoints store this."""
        return f"{zlib.crc32(jsonio.encode_text(self.text)) & 0xFFFF:x}"


class NotedSpan(NamedTuple):
    """A span that a model was asked for notes on. It may have found nothing to note."""

    start: int
    end: int
    last_message: bytes
    digests: bytes  # of each message's normal form, end to end: the notes hold on any branch with the same ones
    notes: tuple[Note, ...]
    failed_on: str = ""  # the model, if it refused or talked nonsense; these are counted, so that its attempts end


def noted_bytes(span: NotedSpan) -> int:
    """The memory that it takes."""
    return _NOTE_BYTES + len(span.digests) + sum(_NOTE_BYTES + len(note.text) for note in span.notes)


class Spend(NamedTuple):
    """What the proxy's own calls have cost: those for summaries, index notes and query words."""

    input_tokens: int = 0
    output_tokens: int = 0
    dollars: float = 0.0

    def plus(self, other: "Spend") -> "Spend":
        return Spend(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.dollars + other.dollars,
        )


class Bill(NamedTuple):
    """What a request cost, and how that is known. It is stored as a list, in this order."""

    model: str
    prices: Sequence[float] | None  # for a million tokens: input, output, cache read and cache write
    dollars: float | None  # every round's input and output, and the summariser's since the request before
    output_tokens: int  # of every round
    is_estimate: bool  # the provider reported no count of the prompt
    caches_history: bool  # the provider was seen to, when that could last be seen
    counted_original: int  # in the proxy's own tokens
    counted_forwarded: int
    priced_as: str = ""  # another version of the model, whose prices stand in for its own
    lacks_a_price: bool = False  # of a model that the proxy called for it, so `dollars` are too few
    shadow: Sequence[Any] = ()  # of an observed request: see prompt/observe.py
    would_save: float = 0  # the dollars that the shadow would have saved


class RequestRecord(Struct, frozen=True):
    """One answered request: a row of the ledger, and all that is needed to build its prompt again."""

    id: str
    time: float
    route: str
    protocol: str
    action: str
    compression: bool  # whether this request folded or shortened anything more
    last_message: bytes  # of its history
    length: int  # of its history, in messages
    reply: bytes  # the ID of the last message of its reply
    system_id: bytes  # the hash of its system messages
    budget: int | None
    original_tokens: int  # these three are in the provider's tokens, as far as those are known
    forwarded_tokens: int
    cached_tokens: int
    saved_dollars: float | None  # None where the model has no known price
    checkpoint: bytes
    summariser_input_tokens: int = 0  # spent since the request before, and taken off the saving
    summariser_output_tokens: int = 0
    exchange: bytes = b""  # its rounds with the hidden tools, if it had any: see exchange.py
    bill: Bill | None = None  # version 1 stored none
    has_lost_bill: bool = False  # one was stored, and cannot be read

    @property
    def cost_dollars(self) -> float | None:
        return self.bill.dollars if self.bill else None

    @property
    def arm(self) -> str:
        return OBSERVED if self.bill and self.bill.shadow else COMPRESSED

    @property
    def is_estimate(self) -> bool:
        return self.bill is None or self.bill.is_estimate

    @property
    def counted_original(self) -> int:
        return self.bill.counted_original if self.bill else self.original_tokens

    @property
    def counted_forwarded(self) -> int:
        return self.bill.counted_forwarded if self.bill else self.forwarded_tokens


# The snapshot


class PathTotals(Struct, frozen=True, eq=False):
    """What every turn asks of its whole path, kept in arrays so that only new messages have to be looked at.

    Thousands of messages lie all over memory, and each walk over them costs a twentieth of a turn.
    """

    path: Path = ()
    fingerprints: "array[int]" = field(default_factory=lambda: array("q"))
    tokens_before: "array[int]" = field(default_factory=lambda: array("q", [0]))  # each message, and the end
    pruned: tuple[int, ...] = ()  # the indexes of results that the client has replaced with a placeholder
    metered: tuple[int, ...] = ()  # of messages whose count depends on the model: system ones, and those with media

    def of(self, path: Path) -> "PathTotals":
        """Those of another path. As far as it has the same messages, these are used."""
        if path is self.path:
            return self
        same = _common_length(path, self.path)
        fingerprints, tokens_before = self.fingerprints[:same], self.tokens_before[: same + 1]
        pruned = list(self.pruned[: bisect_left(self.pruned, same)])
        metered = list(self.metered[: bisect_left(self.metered, same)])
        for message in path[same:]:
            fingerprints.append(message.fingerprint)
            tokens_before.append(tokens_before[-1] + message.tokens)
            if message.unpruned() is not message:
                pruned.append(message.index)
            if message.estimated_tokens or message.role is Role.SYSTEM:
                metered.append(message.index)
        return PathTotals(path, fingerprints, tokens_before, tuple(pruned), tuple(metered))

    def tokens_in(self, path: Path, start: int) -> int:
        """From `start` to the end. A path that has been counted again, or made longer, is added up."""
        if path is not self.path:
            return total_tokens(path[start:])
        return self.tokens_before[-1] - self.tokens_before[min(start, len(path))]

    def identical_to(self, fingerprints: "array[int]", start: int) -> int:
        """How many of these fingerprints are those of the messages from `start` on."""
        return _common_length(fingerprints, self.fingerprints[start:])


class Changes(Struct, frozen=True):
    """The rows that a snapshot lacks."""

    state: ConversationState
    messages: Sequence[Entry] = ()
    summaries: Sequence[Summary] = ()
    noted_spans: Sequence[NotedSpan] = ()
    requests: Sequence[RequestRecord] = ()
    system_prompt: SystemPrompt | None = None  # None if it is as it was
    losses: Losses | None = None  # among these rows
    title: str = ""  # if they are a turn of this process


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
    title: str = ""  # if its last change was a turn of this process
    _exchange_bytes: int = 0  # of the recent requests
    _summary_and_note_bytes: int = 0

    @property
    def memory_bytes(self) -> int:
        texts = len(self.system_prompt.payload) + self._exchange_bytes + self._summary_and_note_bytes
        return _BASE_BYTES + self.messages.memory_bytes + texts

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
        branch_as_sent = tuple(messages.with_handles(branch_as_sent))
        head_requests = [request for request in changes.requests if request.reply == head]
        recent_requests = (*self.recent_requests, *changes.requests)[-RECENT_REQUESTS:]
        new_bytes = sum(map(noted_bytes, changes.noted_spans))
        new_bytes += sum(_SUMMARY_BYTES + len(summary.text) for summary in changes.summaries)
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
            recent_requests=recent_requests,
            head_request=head_requests[-1] if head_requests else self.head_request,
            losses=self.losses.plus(changes.losses) if changes.losses else self.losses,
            title=changes.title,
            _exchange_bytes=sum(map(len, map(attrgetter("exchange"), recent_requests))),
            _summary_and_note_bytes=self._summary_and_note_bytes + new_bytes,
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


def _common_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Of their starts. Comparing slices is several times quicker than a loop, so that is tried first.

    Mostly one of them only adds to the other. A tuple's slice of its whole length is not even a copy.
    """
    length = min(len(first), len(second))
    if first[:length] == second[:length]:
        return length
    settled = max(length - _CHANGING_END, 0)
    if first[:settled] != second[:settled]:
        settled = 0
    return next(compress(count(settled), map(ne, first[settled:length], second[settled:length])), length)


# Messages of a user's other conversations


class QuotedUpTo(NamedTuple):
    """The last message that is quoted from another conversation. Its ID fixes all those before it."""

    address: int
    id: bytes


def address(uid: int, index: int) -> int:
    """One number for a message of any of a user's conversations.

    A message of the turn's own conversation is addressed by its index. One of another conversation has that
    conversation's `uid` in the bits above. So neighbours stay neighbours, and whatever works with indexes works with
    addresses. Checkpoints and exchanges store them, which makes the layout part of the store's format.
    """
    return uid << _INDEX_BITS | index


def conversation_of(message: int) -> int:
    """Its `uid`, or 0 for the turn's own conversation."""
    return message >> _INDEX_BITS


def index_of(message: int) -> int:
    return message & (1 << _INDEX_BITS) - 1
