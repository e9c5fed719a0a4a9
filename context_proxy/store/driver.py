"""How one store operation runs on both SQLite and PostgreSQL.

One driver is synchronous and the other is not, so an operation calls neither. It is written as a script: a generator
that yields each query, is sent that query's rows, and returns its result.

    @operation(Access.READ)
    def count(self) -> Script[int]:
        rows = yield Query("SELECT count(*) FROM cp_conversations")
        return rows[0][0]

The decorator makes that a coroutine method, `await store.count()`, which hands the script to the store's driver.
"""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Generator, Iterator, Sequence
from enum import Enum
from functools import partial
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

from context_proxy.history.conversation import (
    ClientStyle,
    ConversationState,
)

T = TypeVar("T")
P = ParamSpec("P")
LIGHT_ROWS = 16  # the most that a light script touches
# It follows a table that conversations own. SQLite keeps the order of a CROSS JOIN. Left to itself, it may walk all of
# a tenant's conversations first.
OF_TENANT = "CROSS JOIN cp_conversations c WHERE c.uid = conversation AND c.tenant = ?"
BY_KEY = "tenant = ? AND name = ? AND scope = ?"  # a condition on conversations, for a `ConversationKey`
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


def _trial_write(size: int) -> Script[None]:
    name, filler = secrets.token_hex(8), secrets.token_hex(size // 2)  # random, or it would be compressed
    yield Query("INSERT INTO cp_leases (name, holder, expires) VALUES (?, ?, 0)", (name, filler))
    yield Query("DELETE FROM cp_leases WHERE name = ?", (name,))


def marks(count: int) -> str:
    """Placeholders for `count` arguments, like `?, ?, ?`."""
    return ", ".join("?" * count)


def batches(values: Sequence[T]) -> Iterator[Sequence[T]]:
    for start in range(0, len(values), _BATCH):
        yield values[start : start + _BATCH]


def insert(table: str, rows: Sequence[Sequence[Any]]) -> Script[None]:
    """Insert the rows whose keys are not there yet. `table` may be followed by a list of columns."""
    if rows:
        yield Query(f"INSERT INTO {table} VALUES ({marks(len(rows[0]))}) ON CONFLICT DO NOTHING", rows, many=True)


# What goes into the store and comes out of it, besides a conversation's own logs.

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


# A search in any case, in SQL that gives the same answer in both stores.
#
# SQLite's `lower` knows only ASCII, and PostgreSQL's knows what the database's locale does, which may be no more. So
# the other capitals are named, but only those that the search has need of.

_FINAL_SIGMA = {"\N{GREEK SMALL LETTER FINAL SIGMA}": "\N{GREEK SMALL LETTER SIGMA}"}


def condition(text: str, search: str) -> dict[str, Sequence[str]]:
    """That the SQL expression `text` holds the search; and the condition's arguments."""
    small = "".join(map(_small, search))
    escaped = small.replace("!", "!!").replace("%", "!%").replace("_", "!_")
    forms = {*search, *search.upper(), *_FINAL_SIGMA}
    others = "".join(sorted(one for one in forms if not one.isascii() and one != _small(one) and _small(one) in small))
    if not others:
        return {f"lower({text}) LIKE ? ESCAPE '!'": (f"%{escaped}%",)}
    return {f"lower(translate({text}, ?, ?)) LIKE ? ESCAPE '!'": (others, "".join(map(_small, others)), f"%{escaped}%")}


def translate(text: str, old: str, new: str) -> str:
    """PostgreSQL's function of this name, for SQLite."""
    for one, other in zip(old, new, strict=True):
        text = text.replace(one, other)
    return text


def _small(letter: str) -> str:
    return _FINAL_SIGMA.get(letter) or letter.lower()[0]
