"""A conversation's passages in a search index. All branches share it; a search keeps only the hits on its own."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Generic, TypeVar

from context_proxy.history.messages import Message, not_among
from context_proxy.planning.checkpoint import Checkpoint, Passage
from context_proxy.recall.passages import is_hidden
from context_proxy.recall.search import TextIndex, VectorIndex

Index = TypeVar("Index", TextIndex, VectorIndex)
_ROW_BYTES = 70
_PART_BYTES = 200


class Shelf(Generic[Index]):
    def __init__(self, index: Index) -> None:
        self.index: Index = index
        self.lock = asyncio.Lock()
        self._rows: list[Message] = []
        self._parts: dict[int, Passage] = {}  # by row, for those that are not a whole message
        self._nodes: set[bytes] = set()

    @property
    def size(self) -> int:
        return self.index.size + _ROW_BYTES * len(self._rows) + _PART_BYTES * len(self._parts)

    def missing(self, path: Sequence[Message], end: int) -> Sequence[Message]:
        return not_among(path, self._nodes, end)

    def note(self, nodes: Sequence[Message], passages: Sequence[tuple[Message, Passage]]) -> None:
        """Call it after adding the same passages to the index."""
        self._parts.update({row: part for row, (_, part) in enumerate(passages, len(self._rows)) if part.end})
        self._rows += [node for node, _ in passages]
        self._nodes.update(node.id for node in nodes)

    def hidden(self, hits: Mapping[int, float], path: Sequence[Message], layout: Checkpoint) -> dict[Passage, float]:
        found = {}
        for row, score in hits.items():
            node = self._rows[row]
            if is_hidden(layout, node.depth) and path[node.depth].id == node.id:
                found[self._parts.get(row) or Passage(node.depth)] = score
        return found
