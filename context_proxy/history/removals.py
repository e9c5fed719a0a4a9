"""What a client has deleted by its ID: an item of `/v1/conversations`, or a response.

A delete makes a new newest branch at once. But stored responses name the messages that they ended in, on branches that
still hold the deleted text. So each delete is also logged, and a path that is reached through an older response goes
through the deletes since, in their order. That gives it the same IDs as the newest branch got, so summaries are shared.
"""

from collections.abc import Iterable
from typing import NamedTuple

from context_proxy.history.messages import Message, MessageReader, Path, starts_with
from context_proxy.history.seams import seams_among, summary_id
from context_proxy.immutable import replace


class Removed(NamedTuple):
    """Messages `start` to `end`, of any path that has the ID `last_message` at the end of them."""

    start: int
    end: int
    last_message: bytes
    takes_results: bool = False  # so do the results of its calls, which no provider takes alone


def without(path: Path, removals: Iterable[Removed], reader: MessageReader) -> tuple[Message, ...]:
    for removed in removals:
        if starts_with(path, removed.end, removed.last_message):
            path = _without(path, removed, reader)
    return tuple(path)


def _without(path: Path, removed: Removed, reader: MessageReader) -> list[Message]:
    end = removed.end
    while removed.takes_results and end < len(path) and end - path[end].depends_on < removed.end:
        end += 1
    seams = {seam.summary.index: seam for seam in seams_among(path[end:]) if seam.start >= end}
    kept = list(path[: removed.start])
    for old in path[end:]:
        item = old.item()
        message = reader.new_message(kept, item, reader.read(item))
        if seam := seams.get(old.index):
            message = replace(message, id=summary_id(message.id, old.index - seam.start))
        kept.append(message)
    return kept
