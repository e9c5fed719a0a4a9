"""Durable state. Every method raises StoreError while the store is full, locked, gone or unreachable."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from context_proxy.engine.ledger import RequestRecord, Spend
from context_proxy.history.conversation import Changes, ConversationKey, ConversationState
from context_proxy.history.messages import Message
from context_proxy.summaries.tree import Summary


class ResponseRef(NamedTuple):
    """A provider's ID for a reply or one of its items, by which a later request may name it."""

    id: str
    node: bytes
    preamble: bytes
    body: bytes | None  # the whole reply; None for an item


class Vector(NamedTuple):
    node: bytes
    start: int
    data: bytes


@dataclass(frozen=True, slots=True)
class Commit:
    before: ConversationState
    after: ConversationState
    time: float
    title: str
    length: int  # of the newest branch
    nodes: Sequence[Message]
    preamble: tuple[bytes, bytes] | None  # its ID and JSON, unless it is known to be stored
    entry: RequestRecord | None  # None for an import
    anchors: Sequence[bytes] = ()  # ends of branches, by which a conversation with no ID is found
    passed: Sequence[bytes] = ()  # anchors that are no longer ends
    handles: Sequence[ResponseRef] = ()
    release: tuple[str, str] | None = None  # the name and holder of a lease that ends with this turn


class Overview(NamedTuple):
    uid: int
    tenant: str
    name: str
    title: str
    route: str
    protocol: str
    created: float
    updated: float
    length: int
    requests: int
    compressions: int
    original: int
    forwarded: int
    summariser_input: int
    summariser_output: int
    saved: float | None


class Store(Protocol):
    async def open(self) -> None:
        """Connect, and bring the format up to date. Raises UsageError for a store that cannot be used."""

    async def close(self) -> None: ...

    async def ping(self) -> None: ...

    async def changes(self, key: ConversationKey, known: ConversationState) -> Changes | None:
        """What a copy in this state lacks, if anything. A state with no `uid` means that the copy is void."""

    async def create(self, key: ConversationKey, time: float) -> None:
        """Make an empty conversation if there is none. It is not listed until it has a message."""

    async def commit(self, key: ConversationKey, commit: Commit) -> int | None:
        """All or nothing. Returns the `uid`, or None if the conversation is no longer in the state `before`."""

    async def add_summary(self, uid: int, summary: Summary | None, spend: Spend, anchor: bool) -> bool:
        """Charge a summariser call and keep its result. False if the conversation was deleted."""

    async def find(self, tenant: str, nodes: Sequence[bytes]) -> str | None:
        """The conversation anchored at the earliest of these messages that has one."""

    async def overviews(
        self, tenant: str | None, name: str | None, search: str, before: tuple[float, int] | None, limit: int
    ) -> list[Overview]:
        """Latest first. With no tenant, those of every tenant."""

    async def entries(self, uid: int, start: int, limit: int) -> list[RequestRecord]: ...

    async def preamble(self, uid: int, preamble_id: bytes) -> bytes: ...

    async def delete(self, key: ConversationKey) -> bool: ...

    async def expire(self, before: float, limit: int) -> list[ConversationKey]:
        """Delete conversations last used before this time, and leases and lessons that have run out."""

    async def handles(self, tenant: str, ids: Sequence[str]) -> dict[str, tuple[str, ResponseRef]]:
        """By ID, each with the name of its conversation."""

    async def delete_handle(self, tenant: str, handle_id: str) -> bool: ...

    async def vectors(self, uid: int, model: str) -> list[Vector]: ...

    async def add_vectors(self, uid: int, model: str, vectors: Sequence[Vector]) -> None: ...

    async def lease(self, name: str, holder: str, seconds: float) -> bool:
        """Take or renew a lease, by the store's clock."""

    async def release(self, name: str, holder: str) -> None: ...

    async def lessons(self, subject: str) -> dict[str, int]: ...

    async def learn(self, subject: str, name: str, value: int, seconds: float) -> None: ...
