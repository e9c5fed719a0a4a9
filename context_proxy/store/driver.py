"""How one query runs on both SQLite and PostgreSQL.

One driver is synchronous and the other is not, so an operation calls neither. It is written as a script: a generator
that yields each query, is sent that query's rows, and returns its result.

    @operation(Access.READ)
    def count() -> Script[int]:
        rows = yield Query("SELECT count(*) FROM cp_conversations")
        return rows[0][0]

The decorator makes that `await count(store)`, which hands the script to the store's driver. A script with no decorator
is a part of other operations. Every operation raises StoreError while the store is full, locked, gone or unreachable.

The SQL is what both databases read, but for a few words that each driver spells: `$NOW` is the store's own clock, and a
write that ends in `$COUNTED` gives one row for each that it changed. Some tables and columns have older names than the
code does: schema.py lists them.
"""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Generator, Iterator, Sequence
from enum import Enum
from functools import partial
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

from context_proxy.history.conversation import (
    ClientStyle,
    ConversationKey,
    ConversationState,
)

T = TypeVar("T")
P = ParamSpec("P")
LIGHT_ROWS = 16  # the most that a light script touches
# It follows a table that conversations own. SQLite keeps the order of a CROSS JOIN. Left to itself, it may walk all of
# a tenant's conversations first.
OF_TENANT = "CROSS JOIN cp_conversations c WHERE c.uid = conversation AND c.tenant = ?"
BY_KEY = "tenant = ? AND name = ? AND scope = ?"  # a condition on conversations, for a `ConversationKey`
STATE_COLUMNS = """uid, messages, requests, summaries, noted_spans, protocol, head, preamble, habit,
    metadata IS NOT NULL, end_user, shared, by_content, removals, head_route, space"""
_BATCH = 500  # values in one IN (...)
# A store that was full is ready again once it takes the commit that it last refused, up to a size, and this much more.
_SPARE_BYTES = 64_000
_LARGEST_TRIAL_BYTES = 1_000_000


class Query(NamedTuple):
    sql: str
    arguments: Sequence[Any] = ()
    many: bool = False  # `arguments` holds one sequence for each row


Script = Generator[Query, Sequence[Sequence[Any]], T]


class Access(Enum):
    READ = "read"
    LOAD = "load"  # reads a long conversation, which short reads must not wait for
    SCAN = "scan"  # reads across conversations, for a list or a report, which no turn must wait for
    SINGLE = "single"  # one writing statement, which needs no transaction around it
    WRITE = "write"
    ERASE = "erase"  # what it deletes must not stay behind in a log


READS = (Access.READ, Access.LOAD, Access.SCAN)


class Store(ABC):
    """A database, as one of the two drivers reaches it."""

    has_lacked_room = False  # a driver sets it when a write finds no room
    refused_bytes = 0  # of the last commit that found none

    @abstractmethod
    async def open(self) -> None:
        """Connect, and bring the format up to date. Raises UsageError for a store that cannot be used."""

    @abstractmethod
    async def close(self) -> None: ...

    async def ping(self) -> None:
        """Raises StoreError unless it can be written to. Even a full store may take a small row."""
        size = min(self.refused_bytes, _LARGEST_TRIAL_BYTES) + _SPARE_BYTES if self.has_lacked_room else 0
        await self.run(partial(_trial_write, size), Access.WRITE)
        if size:
            self.has_lacked_room = False

    @abstractmethod
    async def run(self, script: Callable[[], Script[T]], access: Access, light: bool = False) -> T:
        """Run a script, all or nothing.

        `script` makes the generator, because a driver may start it again after a failure. `light` promises that it
        touches only a few small rows, so that a driver may run it on the event loop.
        """


def operation(
    access: Access, light: bool = False
) -> Callable[[Callable[P, Script[T]]], Callable[Concatenate[Store, P], Coroutine[Any, Any, T]]]:
    """Turns a script into a coroutine function that takes the store, and then the script's own arguments."""

    def decorate(script: Callable[P, Script[T]]) -> Callable[Concatenate[Store, P], Coroutine[Any, Any, T]]:
        def run(store: Store, /, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, T]:
            return store.run(partial(script, *args, **kwargs), access, light=light)

        return run

    return decorate


def state_of(row: Sequence[Any]) -> ConversationState:
    """Of the `STATE_COLUMNS` of a conversation."""
    uid, messages, requests, summaries, noted_spans, protocol, head, system_id, client_style = row[:9]
    is_managed, user, is_shared, found_by_content, removals, head_route, space = row[9:]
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
        space=space,
    )


def marks(count: int) -> str:
    """Placeholders for `count` arguments, like `?, ?, ?`."""
    return ", ".join("?" * count)


def batches(values: Sequence[T]) -> Iterator[Sequence[T]]:
    for start in range(0, len(values), _BATCH):
        yield values[start : start + _BATCH]


def _trial_write(size: int) -> Script[None]:
    name, filler = secrets.token_hex(8), secrets.token_hex(size // 2)  # random, or it would be compressed
    yield Query("INSERT INTO cp_leases (name, holder, expires) VALUES (?, ?, 0)", (name, filler))
    yield Query("DELETE FROM cp_leases WHERE name = ?", (name,))


# It comes last in its transaction, since every other deletion waits for this row.
COUNT_DELETION = Query("UPDATE cp_deletions SET total = total + 1")


DELETED_KEYS = "RETURNING tenant, name, scope"


def delete_where(condition: str, arguments: Sequence[Any]) -> Script[list[ConversationKey]]:
    rows = yield Query(f"DELETE FROM cp_conversations WHERE {condition} {DELETED_KEYS}", arguments)
    if rows:
        yield COUNT_DELETION
    return [ConversationKey(*row) for row in rows]
