"""Dataclasses that are never changed once they are made."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar, dataclass_transform

T = TypeVar("T")


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def immutable(*, eq: bool = True, kw_only: bool = False, slots: bool = True) -> Callable[[type[T]], type[T]]:
    """Like `dataclass(frozen=True)`, but it is mypy that refuses an assignment.

    A frozen dataclass sets each field through a function call, and a turn makes so many that this took 4% of its time.
    """
    return dataclass(eq=eq, unsafe_hash=eq, kw_only=kw_only, slots=slots)
