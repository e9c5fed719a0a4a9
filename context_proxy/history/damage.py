"""A conversation of which some stored rows are missing or cannot be read.

The tree relies on every message's ancestors being there. So a message that is lost takes all that follow it out of the
tree: they are *cut off*. To a request, none of these was ever stored, and a client that resends its history stores them
again. Runs name entries by their position, so each keeps its place in the log, under an ID that nothing refers to.

What was cut off never reaches a prompt. An export gives it, by `remains`.
"""

import zlib
from collections.abc import Container, Sequence
from typing import NamedTuple

from context_proxy.history.content import Role
from context_proxy.history.message import Message
from context_proxy.history.runs import Run, unpack_positions
from context_proxy.history.tree import Entry
from context_proxy.immutable import replace

# What decoding a stored value raises, if it is not what was written.
UNDECODABLE = (ValueError, TypeError, LookupError, AttributeError, zlib.error)

_NOBODY = b"lost"
_GAP = Message(
    _NOBODY, _NOBODY, index=0, role=Role.USER, tokens=0, estimated_tokens=0, depends_on=0, payload=b"", fingerprint=0
)


class Losses(NamedTuple):
    """The rows that could not be read."""

    messages: frozenset[int] = frozenset()  # their positions in the log
    summaries: int = 0
    noted_spans: int = 0
    requests: int = 0  # of the recent ones, wholly or in part

    def plus(self, other: "Losses") -> "Losses":
        return Losses(
            self.messages | other.messages,
            self.summaries + other.summaries,
            self.noted_spans + other.noted_spans,
            self.requests + other.requests,
        )


class Remains(NamedTuple):
    messages: Sequence[Message]  # only their text and role can be relied on
    missing: list[int]  # the indexes that the others had


def salvaged(entries: Sequence[Entry | None], known: Container[bytes], lost: Container[int]) -> list[Entry]:
    """New entries as the tree can take them. `known` has the IDs before them, and `lost` all positions with no text."""
    whole: set[bytes] = set()
    kept: list[Entry] = []
    for entry in entries:
        if entry is None:
            kept.append(_GAP)
            continue
        has_ancestors = _first_index(entry) == 0 or entry.parent in whole or entry.parent in known
        if isinstance(entry, Message):
            kept.append(entry if has_ancestors else replace(entry, id=_NOBODY, parent=_NOBODY))
            whole.update([entry.id] if has_ancestors else ())
        elif has_ancestors and not any(source in lost for source in unpack_positions(entry.sources)):
            kept.append(entry)
            whole.update((entry.first, entry.last))
        else:
            kept.append(_GAP)
    return kept


def remains(log: Sequence[Entry | None], head: bytes, length: int) -> Remains:
    """What is left of the branch of this length that ends in `head`.

    Only a lost message named its parent. That is taken to be the latest earlier entry that comes closest to the gap.
    """
    ends: dict[bytes, tuple[int, int]] = {}  # by ID: the entry's position, and the message's index
    for position, entry in enumerate(log):
        if isinstance(entry, Message):
            ends.setdefault(entry.id, (position, entry.index))
        elif entry:
            ends.setdefault(entry.first, (position, entry.start))
            ends.setdefault(entry.last, (position, entry.start + len(unpack_positions(entry.sources)) - 1))

    found: dict[int, Message] = {}
    wanted, position, start = head, len(log), length
    while start > 0:
        if wanted in ends:
            position, last = ends[wanted]
        else:
            earlier = [(index, place) for place, index in ends.values() if place < position and index < start - 1]
            if not earlier:
                break
            last, position = max(earlier)
        entry = log[position]
        if entry is None or last >= start:
            break
        wanted, start = entry.parent, _first_index(entry)
        texts = [entry] if isinstance(entry, Message) else [log[one] for one in unpack_positions(entry.sources)]
        for index, text in zip(range(start, last + 1), texts, strict=False):
            if isinstance(text, Message):
                found[index] = text
    return Remains([found[index] for index in sorted(found)], [index for index in range(length) if index not in found])


def _first_index(entry: Entry) -> int:
    return entry.start if isinstance(entry, Run) else entry.index
