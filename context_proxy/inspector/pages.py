"""A message as people read it, with a mark on each stretch of text that reached the model.

A message is a list of blocks: a text, a call or a result. A block is a list of fields: a text part, or one argument of
a call with its real line breaks and quotes. Stored requests count their offsets in two other spellings, the plain text
(history/message.py) and the recall tool's sections (recall/passages.py), so each field knows its place in both.
"""

import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial
from itertools import accumulate
from typing import Any

from msgspec import Struct

from context_proxy.history.conversation import Span
from context_proxy.history.message import Content, Kind, Message, MessageReader, Part, Path
from context_proxy.prompt.render import Origin
from context_proxy.protocols.clip import WHOLE_ARGUMENTS, kept_stretches
from context_proxy.protocols.parts import arguments_of
from context_proxy.recall.passages import Calls, ToolCall, call_heading, in_brief, named_values, sections_of, spelt
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object

_MARKS = (None, *Origin)
_RUN = re.compile(b"|".join(re.escape(bytes([code])) + b"+" for code in range(len(_MARKS))))
_SHORT_STRETCH = 400  # characters; one that is no longer than this is always shown whole
_LEAD = 200  # characters shown before a match
# A keyboard or a model may write any of these for another. web/ui/text.js has them too.
_LOOKALIKES = ("'‘’ʼ`´", '"“”„«»', "-‐‑–—")
_PLAIN_MARKS = str.maketrans({mark: marks[0] for marks in _LOOKALIKES for mark in marks})

LONGEST_TEXT = 20_000
_EXCERPT_LEAD = 1000  # characters shown before a match that lies deep in a longer text
_WHERE_IT_IS = " The export has the whole text."


class _Field:
    def __init__(self, name: str, value: Any) -> None:
        self.name = name
        self.value = value
        self.text = spelt("", value)
        self.marks = bytearray(len(self.text))  # for each character, its place in `_MARKS`

    def mark(self, start: int, end: int, via: Origin) -> None:
        start, end = max(start, 0), min(end, len(self.text))
        if start < end:
            self.marks[start:end] = bytes([_MARKS.index(via)]) * (end - start)


@dataclass(slots=True)
class _Block:
    part: Part | None  # the call, or what opens the result; None for text
    fields: list[_Field] = field(default_factory=list)


class Readable:
    """A later mark replaces an earlier one."""

    def __init__(self, content: Content, protocol: str) -> None:
        self._content = content
        self._blocks: list[_Block] = []
        self._parts: list[tuple[Part, list[_Field]]] = []  # those that have text
        nests_results = protocol == "messages"  # in the others, the whole message is the result
        for part in content.parts:
            if part.kind is Kind.RESULT:
                self._blocks.append(_Block(part))
            elif part.kind is Kind.CALL:
                fields = [_Field(name, value) for name, value in named_values(arguments_of(part))]
                self._blocks.append(_Block(part, fields))
                self._parts.append((part, fields))
            elif text := part.plain_text():
                opener = self._blocks[-1].part if self._blocks else None
                if not (opener and opener.kind is Kind.RESULT and (part.in_result or not nests_results)):
                    self._blocks.append(_Block(None))
                self._blocks[-1].fields.append(_Field("", text))
                self._parts.append((part, self._blocks[-1].fields[-1:]))

    @property
    def is_all_marked(self) -> bool:
        return not any(0 in one.marks for one in self._fields())

    @property
    def has_marks(self) -> bool:
        return any(any(one.marks) for one in self._fields())

    def searched_text(self) -> str:
        """Its speaker's name, the names and IDs of its calls, and its text as it is shown."""
        names = [name for block in self._blocks if block.part for name in (block.part.name, block.part.id)]
        return "\n".join([self._content.name, *names, *(spelt(one.name, one.text) for one in self._fields())])

    def mark_all(self, via: Origin) -> None:
        for one in self._fields():
            one.mark(0, len(one.text), via)

    def mark_words(self, words: str, via: Origin) -> None:
        """Where they first stand, in one field."""
        for one in self._fields():
            start = one.text.find(words)
            if start >= 0:
                return one.mark(start, start + len(words), via)
        return None

    def mark_plain(self, start: int, end: int, via: Origin) -> None:
        """A stretch of the plain text."""
        offset = 0
        for part, fields in self._parts:
            length = len(part.plain_text())
            if part.kind is not Kind.CALL:
                fields[0].mark(start - offset, end - offset, via)
            elif start < offset + length and offset < end:
                arguments = offset + length - len(part.text) - 1  # they end before the closing bracket
                _mark_json(part.text, fields, range(start - arguments, end - arguments), via)
            offset += length + 1

    def mark_section(self, section: int, start: int, end: int, via: Origin) -> None:
        # A section is lines with a line break between them, and one with no text has none.
        earlier = sections_of(self._content, 0)[:section]
        offset = -sum(len(one.text) + 1 for one in earlier if one.text)
        for part, fields in self._parts:
            if part.kind is Kind.CALL:
                offset += len(call_heading(part)) + 1
            for one in fields:
                offset += len(spelt(one.name, one.text))
                text_start = offset - len(one.text)
                one.mark(start - text_start, end - text_start, via)
                offset += 1

    def mark_kept(self, forwarded: "Readable", via: Origin) -> None:
        """What another form of this message still has of it."""
        counterparts = forwarded._by_owner()
        for owner, fields in self._by_owner().items():
            others = counterparts.get(owner, [])
            names = [one.name for one in others]
            if names == [one.name for one in fields]:
                for one, other in zip(fields, others, strict=True):
                    for kept in kept_stretches(one.text, other.text):
                        one.mark(kept.start, kept.stop, via)
            elif names == [WHOLE_ARGUMENTS]:
                call = next(part for part, _ in self._parts if (part.kind, part.id) == owner)
                for kept in kept_stretches(call.text, others[0].text):
                    _mark_json(call.text, fields, kept, via)
            else:  # some parts are gone, and the rest are whole, perhaps as the paragraphs of one text
                paragraphs = "\n\n".join(["", *(other.text for other in others), ""])
                for one in fields:
                    if f"\n\n{one.text}\n\n" in paragraphs:
                        one.mark(0, len(one.text), via)

    def describe(self, search: str = "", call_of: Callable[[str], ToolCall | None] = lambda _: None) -> list[Object]:
        """`call_of` finds the call that a result answers. The long stretches of a very long message are cut."""
        sizes = [len(run[0]) for one in self._fields() for run in _RUN.finditer(one.marks)]
        most = LONGEST_TEXT
        if sum(sizes) > LONGEST_TEXT:
            most = max(LONGEST_TEXT // max(1, sum(size > _SHORT_STRETCH for size in sizes)), _SHORT_STRETCH)
        return [
            {
                **_heading(block, call_of),
                "fields": [
                    {"name": one.name, "stretches": list(_stretches(one, most, search))} for one in block.fields
                ],
            }
            for block in self._blocks
        ]

    def _fields(self) -> Iterator[_Field]:
        return (one for block in self._blocks for one in block.fields)

    def _by_owner(self) -> dict[tuple[Kind, str], list[_Field]]:
        """The fields of each call and each result, and all the others together."""
        owners: dict[tuple[Kind, str], list[_Field]] = defaultdict(list)
        for block in self._blocks:
            owners[(block.part.kind, block.part.id) if block.part else (Kind.TEXT, "")] += block.fields
        return owners


def _mark_json(arguments: str, fields: list[_Field], stretch: range, via: Origin) -> None:
    """`stretch` counts in the arguments as they are spelt, with their escapes."""
    if len(fields) == 1 and fields[0].text == arguments:
        fields[0].mark(stretch.start, stretch.stop, via)  # free text
        return
    position = 0
    for one in fields:
        spelling = jsonio.dumps(one.value).decode()
        place = _find_value(arguments, spelling, position)
        if place < 0:
            return
        position = place + len(spelling)
        start, end = stretch.start - place, stretch.stop - place
        if isinstance(one.value, str) and (0 < start < len(spelling) or 0 < end < len(spelling)):
            sizes = {character: len(jsonio.dumps(character).decode()) - 2 for character in set(one.text)}
            edges = list(accumulate(map(sizes.__getitem__, one.text), initial=1))  # after the opening quote
            start, end = bisect_left(edges, start), bisect_right(edges, end) - 1
        one.mark(start, end, via)


def _find_value(arguments: str, spelling: str, position: int) -> int:
    """In compact JSON, where a key may be spelt the same."""
    place = arguments.find(spelling, position)
    while place > 0 and (arguments[place - 1] not in ":,[" or arguments.startswith(":", place + len(spelling))):
        place = arguments.find(spelling, place + 1)
    return place


def _heading(block: _Block, call_of: Callable[[str], ToolCall | None]) -> Object:
    part = block.part
    if part is None:
        return {"type": "text"}
    if part.kind is Kind.CALL:
        return {"type": "call", "call_id": part.id, "name": part.name}
    call = call_of(part.id)
    return {
        "type": "result",
        "call_id": part.id,
        "call": {"message": call.message, "brief": in_brief(call.part)} if call else None,
        "failed": part.failed,
        "empty": not any(one.text.strip() for one in block.fields),
    }


def _stretches(one: _Field, most: int, search: str) -> Iterator[Object]:
    """Of a stretch that is longer than `most`, its opening or the part that matches, and a count of the rest."""
    match = find_text(one.text, search) if len(one.text) > most else None
    for run in _RUN.finditer(one.marks):
        mark = _MARKS[run[0][0]]
        via = mark.value if mark else None
        first, last = run.span()
        start = first
        if match and first + most < match.end() and match.start() < last:
            start = max(first, min(match.start() - _LEAD, last - most))
        end = min(start + most, last)
        if first < start:
            yield {"text": "", "via": via, "skipped": start - first}
        yield {"text": one.text[start:end], "via": via}
        if end < last:
            yield {"text": "", "via": via, "skipped": last - end}


def folded(text: str) -> str:
    """The same for any case, white space and kind of quote, and whether or not an accent is a character of its own."""
    return " ".join(unicodedata.normalize("NFC", text).casefold().translate(_PLAIN_MARKS).split())


def find_text(text: str, search: str) -> re.Match[str] | None:
    """The words in a row, or else the longest of them that is there."""
    words = list(map(re.escape, search.translate(_PLAIN_MARKS).split()))
    if not words:
        return None
    text = text.translate(_PLAIN_MARKS)
    patterns = (r"\s+".join(words), *sorted(words, key=len, reverse=True))
    return next(filter(None, (re.search(pattern, text, re.IGNORECASE) for pattern in patterns)), None)


def excerpt(text: str, search: str = "", *, is_exported: bool = True) -> str:
    """A very long text's opening, or the part that matches. The note differs from a shortened message's on purpose."""
    if len(text) <= LONGEST_TEXT:
        return text
    match = find_text(text, search)
    start = max(0, match.start() - _EXCERPT_LEAD) if match and match.end() > LONGEST_TEXT else 0
    end = start + LONGEST_TEXT
    note = "[{:,} more characters are not shown here.{}]"
    advice = _WHERE_IT_IS if is_exported else ""
    lines = [text[start:end]]
    if start:
        lines.insert(0, note.format(start, advice))
    if end < len(text):
        lines.append(note.format(len(text) - end, advice))
    return "\n".join(lines)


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


class _Match(IntEnum):
    """The best come first on a page."""

    NONE = 0
    WORDS = 1  # all of them, anywhere
    PHRASE = 2
    NUMBER = 3


class Pages:
    """A page of a branch's messages, as they are searched for and shown."""

    def __init__(self, path: Path, reader: MessageReader, selection: Selection) -> None:
        self._path = path
        self._reader = reader
        self._selection = selection
        self._calls = Calls(path, reader)
        self._phrase = folded(selection.search)
        self._words = set(self._phrase.split())

    def page(self, row: Callable[[Message], Object], passes: Callable[[int], bool] = lambda _: True) -> Object:
        selection = self._selection
        in_span = self._path[selection.span.start : selection.span.end]
        matches = {message: self._match(message) for message in in_span if passes(message.index)}
        chosen = sorted(filter(matches.__getitem__, matches), key=matches.__getitem__, reverse=True)
        start = max(0, len(chosen) + selection.start) if selection.start < 0 else selection.start
        return {"total": len(chosen), "start": start, "data": list(map(row, chosen[start : start + selection.limit]))}

    def readable(self, message: Message) -> Readable:
        return Readable(self._reader.content(message), self._reader.protocol)

    def blocks(self, message: Message, readable: Readable) -> list[Object]:
        return readable.describe(self._selection.search, partial(self._calls.answered_by, message))

    def system_prompt(self, system_messages: list[Object]) -> list[Readable]:
        """Those of its messages that match the search."""
        readables = (Readable(self._reader.read(item), self._reader.protocol) for item in system_messages)
        return [readable for readable in readables if self._match_in(readable.searched_text())]

    def _match(self, message: Message) -> _Match:
        if message.index == self._selection.numbered:
            return _Match.NUMBER
        if not self._phrase:
            return _Match.PHRASE
        return self._match_in(self._reader.simple_text(message) or self.readable(message).searched_text())

    def _match_in(self, text: str) -> _Match:
        text = folded(text)
        if self._phrase in text:
            return _Match.PHRASE
        return _Match.WORDS if all(word in text for word in self._words) else _Match.NONE
