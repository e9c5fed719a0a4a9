"""A bounded set of recently used things, in which a single large one cannot push out the rest."""

from collections.abc import Callable
from operator import attrgetter
from typing import Generic, Protocol, TypeVar

from cachetools import TTLCache

IDLE_SECONDS = 900
LARGE_BYTES = 2 * 2**20  # a conversation of about 2,000 messages


class Sized(Protocol):
    @property
    def memory_bytes(self) -> int: ...


K = TypeVar("K")
V = TypeVar("V", bound=Sized)


class Recent(Generic[K, V]):
    """A value that takes more than half of the bound is held beside it, until the next such value takes its place.

    Holding it inside would evict most others, and not holding it would have it read again at every turn.
    `on_oversize` is told its size whenever one comes to that place.

    With `most_large_bytes`, values over `large_bytes` have a second bound to themselves. They take long to read again,
    and small ones come in such numbers that they would fill any bound. Small ones give up to half of their room to
    large ones, so a few of those do not add to the total.
    """

    def __init__(
        self,
        most_bytes: int,
        on_oversize: Callable[[int], None] = lambda _: None,
        *,
        most_large_bytes: int = 0,
        large_bytes: int = LARGE_BYTES,
    ) -> None:
        size_of = attrgetter("memory_bytes")
        self._within: TTLCache[K, V] = TTLCache(most_bytes, IDLE_SECONDS, getsizeof=size_of)
        self._large: TTLCache[K, V] = TTLCache(most_large_bytes, IDLE_SECONDS, getsizeof=size_of)
        self._beside: TTLCache[K, V] = TTLCache(1, IDLE_SECONDS)
        self._places = self._within, self._large, self._beside
        self._on_oversize = on_oversize
        self._large_bytes = large_bytes

    def get(self, key: K) -> V | None:
        return self._within.get(key) or self._large.get(key) or self._beside.get(key)

    def values(self) -> list[V]:
        return [value for place in self._places for value in place.values()]

    def keep(self, key: K, value: V) -> None:
        """Note that it has been used, and measure it again."""
        size = value.memory_bytes
        place = self._place_for(size)
        if key not in place:
            self.drop(key)
            if place is self._beside:
                self._on_oversize(size)
        place[key] = value
        room = max(self._within.maxsize - self._large.currsize, self._within.maxsize / 2)
        while self._within.currsize > room:
            self._within.popitem()

    def drop(self, key: K) -> None:
        for place in self._places:
            place.pop(key, None)

    def drop_idle(self) -> None:
        for place in self._places:
            place.expire()

    def _place_for(self, size: int) -> "TTLCache[K, V]":
        if self._large_bytes < size <= self._large.maxsize / 2:
            return self._large
        return self._within if size <= self._within.maxsize / 2 else self._beside
