"""The newest branch of one of a user's other conversations, as their memory holds it."""

import re
from collections.abc import Sequence

from msgspec import Struct

from context_proxy.history.addresses import address
from context_proxy.history.message import Message, MessageReader, Path
from context_proxy.history.records import Note, NotedSpan
from context_proxy.recall.dates import Times
from context_proxy.recall.note_spans import Digests, find_coverage
from context_proxy.text.credentials import masked, masked_json

_MEDIA_DATA = re.compile(rb"[A-Za-z0-9+/]{1000,}")


class PastConversation(Struct, frozen=True, eq=False):
    uid: int
    name: str
    reader: MessageReader
    messages: tuple[Message, ...]  # each has its address for an index
    times: Sequence[float] = ()  # for each message, when it was saved
    notes: tuple[Note, ...] = ()  # they cite addresses
    lacks_notes: bool = False  # on its last message
    text_bytes: int = 0


def read_past(
    uid: int,
    name: str,
    reader: MessageReader,
    branch: Path,
    *,
    noted_spans: Sequence[NotedSpan],
    times: Times,
    updated: float,
    before: PastConversation | None,
) -> PastConversation:
    """What has not changed since `before` is taken from there."""
    kept = before.messages[: common_length(before.messages, branch)] if before else ()
    messages = kept + addressed(uid, branch[len(kept) :])
    known_times = before.times[: len(kept)] if before else ()
    holding = find_coverage(noted_spans, branch, Digests(), reader).holding
    notes = dict.fromkeys(note for span in holding for note in span.notes)
    return PastConversation(
        uid=uid,
        name=name,
        reader=reader,
        messages=messages,
        times=(*known_times, *_saved(branch[len(kept) :], times, updated)),
        notes=tuple(Note(masked(note.text), tuple(address(uid, index) for index in note.messages)) for note in notes),
        lacks_notes=all(span.end < len(branch) or span.failed_on for span in holding),
        text_bytes=sum(len(message.payload) for message in messages),
    )


def addressed(uid: int, messages: Path) -> tuple[Message, ...]:
    """Only text is ever quoted, so the data of pictures and files is not kept. Nor are credentials."""
    return tuple(
        Message(
            id=message.id,
            parent=message.parent,
            index=address(uid, message.index),
            role=message.role,
            tokens=message.tokens,
            estimated_tokens=message.estimated_tokens,
            depends_on=message.depends_on,
            payload=masked_json(_MEDIA_DATA.sub(b"", message.payload) if message.estimated_tokens else message.payload),
            fingerprint=message.fingerprint,
        )
        for message in messages
    )


def common_length(one: Path, other: Path) -> int:
    """How many messages two paths have in common. An ID fixes all before it, so the search starts at the end."""
    length = min(len(one), len(other))
    while length and one[length - 1].id != other[length - 1].id:
        length -= 1
    return length


def _saved(messages: Path, times: Times, updated: float) -> list[float]:
    """A message that came in bulk has no time of its own. It was saved with the next one that has."""
    saved = []
    for message in reversed(messages):
        updated = times.get(message.id) or updated
        saved.append(updated)
    return saved[::-1]
