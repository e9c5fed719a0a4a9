"""Which passage each row of a search engine stands for."""

from collections.abc import Iterable, Mapping, Sequence

from context_proxy.history.message import Message, Path, unknown_tail
from context_proxy.planning.checkpoint import Checkpoint, Passage
from context_proxy.recall.passages import PassageText

Scores = dict[Passage, float]

# Memory.
_ROW_BYTES = 80
_PARTIAL_ROW_BYTES = 200


class PassageIndex:
    """Rows are numbered from zero, in the order in which they were added to the engine.

    All the branches of a conversation share one index, and a search keeps only the hits on its own.
    """

    def __init__(self) -> None:
        # By row. The messages themselves would keep their media in memory.
        self._indexes: list[int] = []
        self._ids: list[bytes] = []
        self._partial: dict[int, Passage] = {}  # by row, for those that are not a whole message
        self._message_ids: set[bytes] = set()

    def __len__(self) -> int:
        return len(self._ids)

    @property
    def message_count(self) -> int:
        return len(self._message_ids)

    @property
    def memory_bytes(self) -> int:
        return _ROW_BYTES * len(self._ids) + _PARTIAL_ROW_BYTES * len(self._partial)

    def message_index(self, row: int) -> int:
        return self._indexes[row]

    def has(self, message: Message) -> bool:
        return message.id in self._message_ids

    def unknown_tail(self, path: Path, end: int) -> list[Message]:
        """The messages before `end` that are still to be added, in an index that is filled in order."""
        return unknown_tail(path, self._message_ids, end)

    def add(self, messages: Iterable[Message], passages: Sequence[PassageText]) -> None:
        """Call it after adding the same passages to the engine. A message with no text has none."""
        for found in passages:
            if not found.passage.is_whole:
                self._partial[len(self._ids)] = found.passage
            self._indexes.append(found.message.index)
            self._ids.append(found.message.id)
        self._message_ids.update(message.id for message in messages)

    def hidden_hits(self, rows: Mapping[int, float], path: Path, checkpoint: Checkpoint) -> Scores:
        """The hits that are on this path, and that the model does not already have."""
        hits = {}
        for row, score in rows.items():
            index = self._indexes[row]
            if checkpoint.is_hidden(index) and path[index].id == self._ids[row]:
                hits[self._partial.get(row) or Passage(index)] = score
        return hits
