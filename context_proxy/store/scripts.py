"""A store operation is a generator that yields queries and is sent their rows, so that both drivers can run it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Generator, Sequence
from enum import Enum
from functools import partial
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

T = TypeVar("T")
P = ParamSpec("P")
D = TypeVar("D", bound="Driver")


class Query(NamedTuple):
    sql: str
    arguments: Sequence[Any] = ()
    many: bool = False  # `arguments` holds one sequence for each row


Script = Generator[Query, Sequence[Sequence[Any]], T]


class Access(Enum):
    READ = "read"
    SINGLE = "single"  # one writing statement, which needs no transaction around it
    WRITE = "write"
    ERASE = "erase"  # what it deletes must not stay behind in a log


class Driver(ABC):
    @abstractmethod
    async def run(self, script: Callable[[], Script[T]], access: Access, light: bool = False) -> T:
        """All or nothing, and the script may be started again. A light one touches a few small rows."""


def operation(
    access: Access, light: bool = False
) -> Callable[[Callable[Concatenate[D, P], Script[T]]], Callable[Concatenate[D, P], Coroutine[Any, Any, T]]]:
    def decorate(script: Callable[Concatenate[D, P], Script[T]]) -> Callable[Concatenate[D, P], Coroutine[Any, Any, T]]:
        def method(self: D, /, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, T]:
            return self.run(partial(script, self, *args, **kwargs), access, light)

        return method

    return decorate


def marks(count: int) -> str:
    return ", ".join("?" * count)


def insert(table: str, rows: Sequence[Sequence[Any]]) -> Script[None]:
    if rows:
        yield Query(f"INSERT INTO {table} VALUES ({marks(len(rows[0]))}) ON CONFLICT DO NOTHING", rows, many=True)
