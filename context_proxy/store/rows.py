"""What goes into the store and comes out of it, besides a conversation's own logs."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from msgspec import Struct

from context_proxy.history.conversation import ClientStyle, ConversationKey, ConversationState, SystemPrompt
from context_proxy.history.records import RequestRecord
from context_proxy.history.removals import Removed
from context_proxy.history.tree import Entry

STATE_COLUMNS = """uid, messages, requests, summaries, noted_spans, protocol, head, preamble, habit,
    metadata IS NOT NULL, end_user, shared, by_content, removals, head_route"""


def state_of(row: Sequence[Any]) -> ConversationState:
    uid, messages, requests, summaries, noted_spans, protocol, head, system_id, client_style = row[:9]
    is_managed, user, is_shared, found_by_content, removals, head_route = row[9:]
    return ConversationState(
        uid=uid,
        messages=messages,
        requests=requests,
        summaries=summaries,
        noted_spans=noted_spans,
        protocol=protocol,
        head=head or b"",
        system_id=system_id or b"",
        client_style=ClientStyle(client_style),
        is_managed=bool(is_managed),
        user=user,
        is_shared=bool(is_shared),
        found_by_content=bool(found_by_content),
        removals=removals,
        head_route=head_route,
    )


class ResponseRef(NamedTuple):
    """A provider's ID for a response or one of its items, by which a later request may name it."""

    id: str
    message: bytes
    system_id: bytes = b""
    body: bytes | None = None  # the response, with null for each of its `echoes`; None for an item
    echoes: Sequence[tuple[str, bytes]] = ()  # each a field's name and JSON; given only when it is written
    removals: int = 0  # how many of the conversation's deletes its path had been through
    added: int | None = None  # the messages of a response's own input and output; version 2 stored no count


class FoundResponse(NamedTuple):
    key: ConversationKey
    state: ConversationState
    ref: ResponseRef  # without its body
    size: int | None  # of that body; None for an item


class Vector(NamedTuple):
    """The embedding of the passage that starts at this offset in a message."""

    message: bytes
    start: int
    data: bytes


class NewItem(NamedTuple):
    """A message that a managed conversation gains."""

    place: int  # its index on the newest branch
    message: bytes
    given_id: str | None
    made_id: str  # in case it has none, or that one is taken


class ItemPlace(NamedTuple):
    id: str
    place: int


class LeaseId(NamedTuple):
    name: str
    holder: str


class Commit(Struct, frozen=True):
    """One turn's rows. They are written only if the conversation is still in the state `before`."""

    before: ConversationState
    after: ConversationState
    time: float
    title: str
    length: int  # of the newest branch
    messages: Sequence[Entry]
    system_prompt: SystemPrompt
    request: RequestRecord | None  # None for an import
    new_anchors: Sequence[bytes] = ()  # by which a conversation with no ID is found
    response_refs: Sequence[ResponseRef] = ()
    lookup_tokens: int = 0  # the input of the request's rounds before its last, which count as forwarded too
    lookup_cached_tokens: int = 0
    user: str | None = None  # whose request it is
    ended_lease: LeaseId | None = None  # given back in the same transaction, which saves one
    new_items: Sequence[NewItem] = ()
    message_times: Mapping[bytes, float] | None = None  # by ID, where an imported file gives them
    removed: Removed | None = None
    removed_item: ItemPlace | None = None


class Overview(NamedTuple):
    """A conversation's totals."""

    uid: int
    tenant: str
    name: str
    scope: str
    title: str
    route: str
    protocol: str
    created: float
    updated: float
    length: int
    requests: int
    compressions: int
    user: str | None  # as the application sent it
    is_shared: bool
    original_tokens: int
    forwarded_tokens: int
    summariser_input_tokens: int
    summariser_output_tokens: int
    saved_dollars: float | None
    cost_dollars: float | None
    estimated_requests: int

    @property
    def key(self) -> ConversationKey:
        return ConversationKey(self.tenant, self.name, self.scope)


class Position(NamedTuple):
    """A place in the list of conversations, which is ordered by these two, latest first."""

    updated: float
    uid: int
