"""Every branch of a conversation as JSON, and back.

A whole export is the plain one, whose `messages` are the newest branch, with more fields. In `branches`, the first
entry stands for that branch. Each other one begins with the first `start` messages of the earlier entry `parent`, and
has only its own `messages`. `compactions` are the places where a client's own summary replaced what came before.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from context_proxy.errors import invalid
from context_proxy.history.content import CountTokens
from context_proxy.history.conversation import Conversation
from context_proxy.history.message import Message, MessageReader, Path, contains, root_id
from context_proxy.history.seams import LARGEST_OFFSET, summary_id
from context_proxy.immutable import replace
from context_proxy.protocols.base import Request
from context_proxy.protocols.registry import ADAPTERS
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object, as_count, as_objects, as_text

_PROTOCOL_BY_ROOT = {root_id(protocol): protocol for protocol in ADAPTERS}


class Branch(NamedTuple):
    reader: MessageReader
    path: Path


class _Own(NamedTuple):
    """A branch's own messages, and where they stand in the document."""

    items: object
    field: str
    offset: int


def protocol_of(path: Path, conversation: Conversation) -> str:
    return _PROTOCOL_BY_ROOT[path[0].parent] if path else conversation.state.protocol


def branch_ends(conversation: Conversation) -> list[bytes]:
    """That of the newest branch, and then the others, oldest first."""
    head = conversation.state.head
    return [head, *(end for end in conversation.messages.ends() if end != head)]


def describe_branches(conversation: Conversation) -> Iterator[tuple[Object, Path]]:
    """Each with the messages that it has to list. Those of the newest are elsewhere in an export."""
    first_held_by: dict[bytes, int] = {}  # by message
    for number, end in enumerate(branch_ends(conversation)):
        path = conversation.path_to(end)
        own = [message for message in path if message.id not in first_held_by]
        start = len(path) - len(own)
        branch: Object = {"protocol": protocol_of(path, conversation)}
        if start:
            branch |= {"parent": first_held_by[path[start - 1].id], "start": start}
        seams = [seam for seam in conversation.seams if seam.summary.index >= start and contains(path, seam.summary)]
        if seams:
            branch["compactions"] = [{"start": seam.start, "summary": seam.summary.index} for seam in seams]
        first_held_by.update((message.id, number) for message in own)
        yield branch, own if number else ()


def read_branches(described: object, newest: Request, field: str, count: CountTokens) -> list[Branch]:
    """The newest comes first, and has its messages in `field`. Raises ProxyError, naming what is at fault."""
    entries = as_objects(described)
    if not entries or entries != described:
        raise invalid("branches", "must be a list of objects")
    branches: list[Branch] = []
    for number, entry in enumerate(entries):
        own = _Own(entry.get("messages"), f"branches[{number}].messages", offset=0)
        if number == 0:
            own = _Own(newest.items, field, newest.offset)
        try:
            branches.append(_read_branch(entry, own, branches, count))
        except ValueError as error:
            raise invalid(f"branches[{number}]", f"is not valid: {error}") from None
    return branches


def _read_branch(entry: Object, own: _Own, earlier: list[Branch], count: CountTokens) -> Branch:
    adapter = ADAPTERS.get(as_text(entry.get("protocol")))
    if adapter is None:
        raise ValueError(f"its protocol must be one of {', '.join(ADAPTERS)}")
    if as_objects(own.items) != own.items:
        raise ValueError("its messages must be a list of objects")
    reader = MessageReader(adapter.name, adapter.read, count)
    path = _shared_start(entry, reader, earlier)
    starts = {as_count(one.get("summary")): as_count(one.get("start")) for one in as_objects(entry.get("compactions"))}
    for place, item in enumerate(as_objects(own.items), own.offset):
        try:
            jsonio.check_depth(item)
            message = reader.new_message(path, item, reader.read(item))
        except ValueError as error:
            raise invalid(f"{own.field}[{place}]", f"is not a valid message: {error}") from None
        path.append(_at_any_seam(message, starts))
    return Branch(reader, tuple(path))


def _shared_start(entry: Object, reader: MessageReader, earlier: list[Branch]) -> list[Message]:
    if "parent" not in entry:
        return []
    parent, start = as_count(entry["parent"]), as_count(entry.get("start"))
    if parent is None or parent >= len(earlier) or earlier[parent].reader.protocol != reader.protocol:
        raise ValueError("its parent must be an earlier branch of the same protocol")
    if start is None or start > len(earlier[parent].path):
        raise ValueError("its start must lie within its parent")
    return list(earlier[parent].path[:start])


def _at_any_seam(message: Message, starts: Mapping[int | None, int | None]) -> Message:
    start = starts.get(message.index)
    if start is None:
        return message
    if not 0 <= message.index - start <= LARGEST_OFFSET:
        raise ValueError("a compaction must start shortly before its summary")
    return replace(message, id=summary_id(message.id, message.index - start))
