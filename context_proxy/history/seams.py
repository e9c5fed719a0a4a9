"""Where a client's own compaction joins the history that it replaced.

The new history is stored as a continuation of the old branch, so that the old messages can still be recalled. The join
is a *seam*. It is recorded in the ID of the message that quotes the summary: that ID ends in a tag, and in the number
of messages of the new history that come before it. Any copy of the messages therefore has the seams too, and they are
found without reading a message. This is part of the store's format.
"""

from collections.abc import Iterable
from typing import NamedTuple

from context_proxy.history.message import Message, Path, contains, digest
from context_proxy.history.tree import Entry

_TAG = b"\xffcmp"
_OFFSET_BYTES = 2
LARGEST_OFFSET = 256**_OFFSET_BYTES - 1
_SUFFIX_BYTES = len(_TAG) + _OFFSET_BYTES


class Seam(NamedTuple):
    start: int  # the index of the new history's first message
    summary: Message  # the one that quotes the summary


def summary_id(plain_id: bytes, offset: int) -> bytes:
    """The ID of a message that quotes the summary, and has `offset` messages of the new history before it."""
    return plain_id[:-_SUFFIX_BYTES] + _TAG + offset.to_bytes(_OFFSET_BYTES, "big")


def has_normal_form(message: Message, normal_form: bytes) -> bool:
    plain_id = digest(message.parent + normal_form)
    return plain_id == message.id or summary_id(plain_id, _offset(message)) == message.id


def seams_among(entries: Iterable[Entry]) -> tuple[Seam, ...]:
    """A run holds none: its IDs are worked out from the text alone."""
    messages = (entry for entry in entries if isinstance(entry, Message))
    tagged = (message for message in messages if message.id[-_SUFFIX_BYTES:-_OFFSET_BYTES] == _TAG)
    return tuple(Seam(one.index - _offset(one), one) for one in tagged if _offset(one) < one.index)


def superseded_in(path: Path, seams: Iterable[Seam]) -> int:
    """How many of the path's messages lie before its last seam."""
    return max((seam.start for seam in seams if contains(path, seam.summary)), default=0)


def _offset(message: Message) -> int:
    return int.from_bytes(message.id[-_OFFSET_BYTES:], "big")
