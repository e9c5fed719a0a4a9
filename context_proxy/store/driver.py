"""How one store operation runs on both SQLite and PostgreSQL.

One driver is synchronous and the other is not, so an operation calls neither. It is written as a script: a generator
that yields each query, is sent that query's rows, and returns its result.

    @operation(Access.READ)
    def count(self) -> Script[int]:
        rows = yield Query("SELECT count(*) FROM cp_conversations")
        return rows[0][0]

The decorator makes that a coroutine method, `await store.count()`, which hands the script to the store's driver.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Generator, Iterator, Mapping, Sequence
from enum import Enum
from functools import partial
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

from msgspec import Struct

from context_proxy.history.conversation import (
    ClientStyle,
    ConversationKey,
    ConversationState,
    RequestRecord,
    SystemPrompt,
)
from context_proxy.history.removals import Removed
from context_proxy.history.tree import Entry

T = TypeVar("T")
P = ParamSpec("P")
D = TypeVar("D", bound="Driver")
LIGHT_ROWS = 16  # the most that a light script touches
# It follows a table that conversations own. SQLite keeps the order of a CROSS JOIN. Left to itself, it may walk all of
# a tenant's conversations first.
OF_TENANT = "CROSS JOIN cp_conversations c WHERE c.uid = conversation AND c.tenant = ?"
BY_KEY = "tenant = ? AND name = ? AND scope = ?"  # a condition on conversations, for a `ConversationKey`
_BATCH = 500  # values in one IN (...)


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


class Driver(ABC):
    @abstractmethod
    async def run(self, script: Callable[[], Script[T]], access: Access, light: bool = False) -> T:
        """Run a script, all or nothing.

        `script` makes the generator, because a driver may start it again after a failure. `light` promises that it
        touches only a few small rows, so that a driver may run it on the event loop.
        """


def operation(
    access: Access, light: bool = False
) -> Callable[[Callable[Concatenate[D, P], Script[T]]], Callable[Concatenate[D, P], Coroutine[Any, Any, T]]]:
    """Turns a script method of a Driver into a coroutine method with the same arguments."""

    def decorate(script: Callable[Concatenate[D, P], Script[T]]) -> Callable[Concatenate[D, P], Coroutine[Any, Any, T]]:
        def method(self: D, /, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, T]:
            return self.run(partial(script, self, *args, **kwargs), access, light=light)

        return method

    return decorate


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
