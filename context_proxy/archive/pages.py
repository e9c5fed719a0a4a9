"""A page of a branch's messages, as they are searched for and shown."""

from collections.abc import Callable
from functools import partial

from msgspec import Struct

from context_proxy.archive.excerpts import folded
from context_proxy.history.content import Role
from context_proxy.history.message import Message, MessageReader, Path
from context_proxy.history.records import Span
from context_proxy.inspector.pages import Readable
from context_proxy.recall.calls import Calls
from context_proxy.text.jsonio import Object


class Selection(Struct, frozen=True):
    """Which messages to show: a page of those in `span` that pass the filters."""

    span: Span
    start: int  # a negative one counts from the end
    limit: int
    search: str = ""
    numbered: int | None = None  # the index of one that counts as a match of the search, and comes first
    # These are for the messages of a request.
    fate: str = ""
    status: str = ""
    pinned: bool = False  # only the pinned ones
    forwarded: bool = False  # only those that the model got as messages of their own


class Pages:
    def __init__(self, path: Path, reader: MessageReader, selection: Selection) -> None:
        self._path = path
        self._reader = reader
        self._selection = selection
        self._calls = Calls(path, reader)

    def page(self, row: Callable[[Message], Object], passes: Callable[[int], bool] = lambda _: True) -> Object:
        selection = self._selection
        in_span = self._path[selection.span.start : selection.span.end]
        chosen = [message for message in in_span if passes(message.index) and self._matches(message)]
        chosen.sort(key=lambda message: message.index != selection.numbered)
        start = max(0, len(chosen) + selection.start) if selection.start < 0 else selection.start
        return {"total": len(chosen), "start": start, "data": list(map(row, chosen[start : start + selection.limit]))}

    def readable(self, message: Message) -> Readable:
        return Readable(self._reader.content(message), self._reader.protocol)

    def blocks(self, message: Message, readable: Readable) -> list[Object]:
        return readable.describe(self._selection.search, partial(self._calls.answered_by, message))

    def system_prompt(self, system_messages: list[Object]) -> list[Readable]:
        """Those of its messages that match the search."""
        readables = (Readable(self._reader.read(item), self._reader.protocol) for item in system_messages)
        return [readable for readable in readables if readable.holds(self._selection.search)]

    def _matches(self, message: Message) -> bool:
        search = self._selection.search
        if not search or message.index == self._selection.numbered:
            return True
        text = self._reader.text(message)
        if folded(search) in folded(text):
            return True
        # The plain text has a call's arguments with their escapes, and lacks a passing message and a result's ID.
        is_plain = message.role in (Role.USER, Role.ASSISTANT) and "[calls " not in text
        return not is_plain and self.readable(message).holds(search)
