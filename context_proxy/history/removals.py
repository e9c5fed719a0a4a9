"""What a client has deleted by its ID: an item of `/v1/conversations`, or a response.

A delete makes a new newest branch at once. But stored responses name the messages that they ended in, on branches that
still hold the deleted text. So each delete is also logged, and a path that is reached through an older response goes
through the deletes since, in their order. That gives it the same IDs as the newest branch got, so summaries are shared.
"""

from collections.abc import Iterable
from typing import NamedTuple

from context_proxy.history.message import Message, MessageReader, Path, starts_with
from context_proxy.history.tree import MessageTree, seams_among, summary_id
from context_proxy.immutable import replace


class Removed(NamedTuple):
    """Messages `start` to `end`, of any path that has the ID `last_message` at the end of them."""

    start: int
    end: int
    last_message: bytes
    takes_results: bool = False  # so do the results of its calls, which no provider takes alone


def without(path: Path, removals: Iterable[Removed], reader: MessageReader, tree: MessageTree) -> tuple[Message, ...]:
    rest = _Remainder(path, reader, tree)
    for removed in removals:
        if rest.reaches(removed.end) and starts_with(rest.placed, removed.end, removed.last_message):
            end = removed.end
            while removed.takes_results and rest.reaches(end + 1) and end - rest.placed[end].depends_on < removed.end:
                end += 1
            rest.remove(removed.start, end)
    rest.reaches(len(path))
    return tuple(rest.placed)


class _Remainder:
    """A path from which messages are removed. Those after a gap get their new IDs only once these are asked for.

    So many deletes in a row, in either direction, cost no more than one. A message is read and counted again only if
    it leans on what has gone.
    """

    def __init__(self, path: Path, reader: MessageReader, tree: MessageTree) -> None:
        self.placed = list(path)
        self._reader = reader
        self._tree = tree
        self._since_gap = len(path)  # how many of the messages before the next are those that it had there
        self._unplaced: list[Message | int] = []  # the next one last. A number is the most for `_since_gap` there

    def remove(self, start: int, end: int) -> None:
        self._unplaced += [self._since_gap, *reversed(self.placed[end:])]
        del self.placed[start:]
        self._since_gap = 0

    def reaches(self, length: int) -> bool:
        """Place so many messages, if there are."""
        while len(self.placed) < length and self._unplaced:
            entry = self._unplaced.pop()
            if isinstance(entry, int):
                self._since_gap = min(self._since_gap, entry)
            else:
                self.placed.append(self._moved(entry))
                self._since_gap += 1
        return len(self.placed) >= length

    def _moved(self, old: Message) -> Message:
        reader, is_clear = self._reader, max(1, old.depends_on) <= self._since_gap
        if is_clear and (moved := self._tree.moved(old, self.placed[-1], reader.protocol)):
            return moved
        item = old.item()
        message = reader.new_message(self.placed, item, reader.read(item))
        for seam in seams_among([old]):
            if old.index - seam.start <= self._since_gap:
                return replace(message, id=summary_id(message.id, old.index - seam.start))
        return message
