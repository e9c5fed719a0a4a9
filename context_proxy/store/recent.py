"""A bounded set of recently used things, in which a single large one cannot push out the rest."""

from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

from cachetools import TTLCache

IDLE_SECONDS = 900


class Sized(Protocol):
    @property
    def memory_bytes(self) -> int: ...


K = TypeVar("K")
V = TypeVar("V", bound=Sized)


class Recent(Generic[K, V]):
    """A value that takes more than half of the bound is held beside it, until the next such value takes its place.

    Holding it inside would evict most others, and not holding it would have it read again at every turn.
    `on_oversize` is told its size whenever one comes to that place.
    """

    def __init__(self, most_bytes: int, on_oversize: Callable[[int], None]) -> None:
        self._within: TTLCache[K, V] = TTLCache(most_bytes, IDLE_SECONDS, getsizeof=lambda value: value.memory_bytes)
        self._beside: TTLCache[K, V] = TTLCache(1, IDLE_SECONDS)
        self._on_oversize = on_oversize

    def get(self, key: K) -> V | None:
        return self._within.get(key) or self._beside.get(key)

    def values(self) -> list[V]:
        return [*self._within.values(), *self._beside.values()]

    def keep(self, key: K, value: V) -> None:
        """Note that it has been used, and measure it again."""
        size = value.memory_bytes
        if 2 * size <= self._within.maxsize:
            self._within[key] = value
            if key in self._beside:
                del self._beside[key]
            return
        if key not in self._beside:
            self._within.pop(key, None)
            self._on_oversize(size)
        self._beside[key] = value

    def drop(self, key: K) -> None:
        self._within.pop(key, None)
        self._beside.pop(key, None)

    def drop_idle(self) -> None:
        self._within.expire()
        self._beside.expire()
