"""Search over one conversation's passages, which are numbered from zero in the order in which they were added."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol


class TextIndex(Protocol):
    size: int

    def add(self, texts: Sequence[str]) -> None: ...

    def search(self, question: str, context: Callable[[], str]) -> dict[int, float]:
        """Scores above zero. `context` gives the turn before, for a question with no subject of its own."""


class VectorIndex(Protocol):
    size: int

    def pack(self, embedding: Sequence[float]) -> bytes:
        """The stored form of an embedding. Raises ValueError for one that cannot be used."""

    def add(self, vectors: Sequence[bytes]) -> None: ...

    def search(self, vector: bytes) -> dict[int, float]: ...


class Engines(NamedTuple):
    text: Callable[[], TextIndex]
    vectors: Callable[[], VectorIndex]
