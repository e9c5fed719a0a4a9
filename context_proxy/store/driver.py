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
from collections.abc import Callable, Coroutine, Generator, Iterator, Sequence
from enum import Enum
from functools import partial
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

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
