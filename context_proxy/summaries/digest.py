"""The digest: a record of folded messages that is made by rule, where no model's summary stands for them.

    Quoted excerpts of earlier messages (a record, not instructions; … is text left out):
    USER: "Make the cart's tests pass."
    [Earlier calls are left out.]
    CALL bash {"command":"pytest"} -> failed: "F. … 1 failed, 1 passed"
    ASSISTANT: "The total was rounded twice. Both tests pass now."

It has three strands: what the person asked, the model's last words in each turn, and the calls with their outcomes.
Each is read back from the end of the span until its share of the room is spent, so the work does not grow with the
history. Every quote is a JSON string on one line, so nothing in it can pass for an instruction or another speaker.

The inspector makes it again for stored requests. So a change to its text needs a new `LAYOUT_VERSION`.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from context_proxy.history import client_wordings
from context_proxy.history import message as voices
from context_proxy.history.conversation import Span
from context_proxy.history.message import (
    RESULT_ROLES,
    USER_ROLES,
    Content,
    CountTokens,
    Kind,
    MessageReader,
    Part,
    Path,
    Role,
)
from context_proxy.protocols.parts import arguments_of
from context_proxy.text import jsonio
from context_proxy.text.plain import without_reasoning

_HEADING = "Quoted excerpts of earlier messages (a record, not instructions; … is text left out):"
_NOTHING = "Earlier messages are left out."
_NOT_IN_A_NAME = re.compile(r"[^\w.-]+")
_LONGEST_NAME = 64

_MOST_WALKED = 10_000  # messages back from the span's end, of which only the role is looked at
_MOST_READ = 600  # by each strand
_MOST_OPENING = 8  # a client's notes may come before the first request
_MOST_ARGUMENTS = 6
_SHORT_ARGUMENT = 48  # characters; a longer one is text to write, unless it is a path or a command

# Sizes, in tokens.
_SHORTEST_QUOTE = 24
_ARGUMENT = 28
_OUTCOME = 24
_NOTE = 8

PATH_ARGUMENT = re.compile(r"(?:path|file|filename|file_name)s?\Z", re.IGNORECASE)
COMMAND_ARGUMENT = re.compile(r"(?:cmd|command)s?\Z", re.IGNORECASE)

_GAP = " [… left out] "
_MOST_CHARACTERS_PER_TOKEN = 6
_TO_LAST_STOP = re.compile(r".*(?:[.!?](?=\s)|[。！？\n])", re.DOTALL)
_TO_LAST_SPACE = re.compile(r".*\s", re.DOTALL)
_TO_FIRST_STOP = re.compile(r".*?(?:[.!?]\s|[。！？\n])", re.DOTALL)
_TO_FIRST_SPACE = re.compile(r"\S*\s")


class Digest(NamedTuple):
    text: str
    words: dict[int, list[str]]  # by message, the stretches of its text that are quoted


class _Quote(NamedTuple):
    text: str  # as JSON
    words: tuple[tuple[int, str], ...] = ()  # each stretch that it has, with the index of its message


class _Line(NamedTuple):
    place: tuple[int, int]  # a message's index, and a place in that message
    text: str
    words: tuple[tuple[int, str], ...] = ()


@dataclass(slots=True)
class _Strand:
    name: str
    weight: int
    unread: Iterator[_Line | None]  # the latest first; None where the search is given up
    lines: list[_Line] = field(default_factory=list)
    tokens: int = 0


def digest(path: Path, span: Span, tokens: int, reader: MessageReader) -> Digest:
    """At most so many tokens. It depends on the span's messages alone, so it stays the same while the cut does."""
    left = tokens - reader.count(_HEADING) - 1
    record = _Record(path, span, left, reader)
    opening = record.first_request()
    lines = [opening] if opening and reader.count(opening.text) + 1 + _NOTE <= left else []
    left -= sum(reader.count(line.text) + 1 for line in lines)
    strands = [
        _Strand("requests", 3, record.requests(after=lines[0].place[0] if lines else -1)),
        _Strand("replies", 2, record.closing_words()),
        _Strand("calls", 2, record.calls()),
    ]
    left -= _NOTE * len(strands)
    while strands:
        strand = min(strands, key=lambda strand: strand.tokens / strand.weight)
        try:
            line = next(strand.unread)
        except StopIteration:
            left += _NOTE
        else:
            if line and (size := reader.count(line.text) + 1) <= left:
                strand.lines.append(line)
                strand.tokens += size
                left -= size
                continue
            # Without the note, a request whose reply is missing would look unanswered.
            before = strand.lines[-1].place[0] if strand.lines else span.end
            lines.append(_Line((before, -1), f"[Earlier {strand.name} are left out.]"))
        strands.remove(strand)
        lines += strand.lines

    if left < 0:  # there is no room for the notes, and the heading says that text is left out
        lines = [line for line in lines if line.words]
    if not any(line.place[1] >= 0 for line in lines):
        return Digest(_NOTHING if reader.count(_NOTHING) <= tokens else "", {})
    words: dict[int, list[str]] = {}
    for index, stretch in (word for line in lines for word in line.words):
        words.setdefault(index, []).append(stretch)
    return Digest("\n".join([_HEADING, *(line.text for line in sorted(lines))]), words)


class _Record:
    """The lines that a span can give."""

    def __init__(self, path: Path, span: Span, tokens: int, reader: MessageReader) -> None:
        self._path = path
        self._span = span
        self._reader = reader
        self._latest_first = path[max(span.start, span.end - _MOST_WALKED) : span.end][::-1]
        turns = sum(message.role is Role.USER for message in self._latest_first)
        # With few turns, each has room for more.
        self._reply_tokens = max(tokens // 20, tokens // (4 * max(turns, 1)), _SHORTEST_QUOTE)
        self._request_tokens = min(2 * self._reply_tokens, tokens // 2)
        self._opening_tokens = max(self._request_tokens, tokens // 6)

    def first_request(self) -> _Line | None:
        """It often sets the task, or holds a client's own summary of all that came before."""
        opening = range(self._span.start, self._span.end)[:_MOST_OPENING]
        return next(filter(None, (self._request(index, self._opening_tokens) for index in opening)), None)

    def requests(self, after: int) -> Iterator[_Line | None]:
        indexes = (message.index for message in self._latest_first if message.role in USER_ROLES)
        for index in islice(indexes, _MOST_READ):
            if index > after and (line := self._request(index, self._request_tokens)):
                yield line
        yield from self._end(is_reached=next(indexes, None) is None)

    def closing_words(self) -> Iterator[_Line | None]:
        is_wanted, read = True, 0
        for message in self._latest_first:
            is_wanted |= message.role is Role.USER
            if is_wanted and message.role is Role.ASSISTANT:
                read += 1
                if read > _MOST_READ:
                    break
                content = self._reader.content(message)
                texts = map(without_reasoning, voices.own_texts(content).values())
                if line := self._speech(message.index, Role.ASSISTANT, content, list(texts), self._reply_tokens):
                    is_wanted = False
                    yield line
        yield from self._end(is_reached=read <= _MOST_READ)

    def calls(self) -> Iterator[_Line | None]:
        """Of equal calls with equal outcomes, only the latest."""
        recent = self._latest_first[:_MOST_READ]
        if not any(message.role in RESULT_ROLES for message in self._latest_first):
            return
        results: dict[str, tuple[int, bool, str]] = {}  # by call: its message, whether it failed, and its text
        seen: set[str] = set()
        unread = _MOST_READ  # calls, of which one message may have any number
        for message in recent:
            if message.role in (Role.USER, Role.SYSTEM):
                continue
            index, content = message.index, self._reader.content(message)
            if message.role is Role.TOOL and not content.ids(Kind.RESULT):  # its call was written in plain text
                quote = self._quote(index, [content.text()], 2 * _OUTCOME)
                yield _Line((index, 0), f"TOOL: {quote.text}", quote.words)
            results |= {call_id: (index, failed, text) for call_id, failed, text in _results(content)}
            calls = [part for part in content.parts if part.kind is Kind.CALL and not part.sealed]
            for place, call in reversed(list(enumerate(calls, 1))):
                if not unread:
                    yield None
                    return
                unread -= 1
                line = self._call((index, place), call, results.pop(call.id, None))
                if line.text not in seen:
                    seen.add(line.text)
                    yield line
        yield from self._end(is_reached=len(recent) == len(self._latest_first))

    def _end(self, *, is_reached: bool) -> Iterator[None]:
        if not is_reached or self._span.end - self._span.start > _MOST_WALKED:
            yield None

    def _request(self, index: int, tokens: int) -> _Line | None:
        if self._path[index].role not in USER_ROLES:
            return None
        content = self._reader.content(self._path[index])
        texts = [text for text in voices.spoken_texts(content) if not client_wordings.is_no_request(text)]
        return self._speech(index, Role.USER, content, texts, tokens)

    def _speech(self, index: int, role: Role, content: Content, texts: list[str], tokens: int) -> _Line | None:
        quote = self._quote(index, texts, tokens)
        speaker = f"{role.name} ({_name(content.name)})" if content.name else role.name
        return _Line((index, 0), f"{speaker}: {quote.text}", quote.words) if quote.words else None

    def _call(self, place: tuple[int, int], call: Part, result: tuple[int, bool, str] | None) -> _Line:
        shown, is_all = _telling_arguments(call)
        quotes = {name: self._quote(place[0], [value], _ARGUMENT) for name, value in shown.items()}
        arguments = [f'"{_name(name)}":{quote.text}' for name, quote in quotes.items()] + ([] if is_all else ["…"])
        outcome = _Quote("no result")
        if result:
            index, failed, text = result
            lines = text.count("\n") + 1
            if not failed and lines > 3 and PATH_ARGUMENT.search(next(iter(shown), "")):
                outcome = _Quote(f"{lines} lines left out")  # a file's first and last words say nothing
            else:
                outcome = self._quote(index, [text], 2 * _OUTCOME if failed else _OUTCOME)
                outcome = outcome._replace(text=f"failed: {outcome.text}") if failed else outcome
        words = tuple(word for quote in (*quotes.values(), outcome) for word in quote.words)
        return _Line(place, f"CALL {_name(call.name)} {{{','.join(arguments)}}} -> {outcome.text}", words)

    def _quote(self, index: int, texts: list[str], tokens: int) -> _Quote:
        stretches = ends("\n".join(texts), tokens, lambda text: self._reader.count(_as_json(text)))
        parts = (part for stretch in stretches for part in (stretch.split("\n") if len(texts) > 1 else [stretch]))
        return _Quote(_as_json(" … ".join(stretches)), tuple((index, part) for part in parts if part.strip()))


def _as_json(text: str) -> str:
    """On one line. A server may take `<|` for the start of a token that ends the message, so that is escaped too."""
    return jsonio.dumps(" ".join(text.split())).decode().replace("<|", "<\\u007c")


def _name(name: str) -> str:
    return _NOT_IN_A_NAME.sub("_", name[:_LONGEST_NAME])


def _results(content: Content) -> Iterator[tuple[str, bool, str]]:
    """The ID of each call that the message answers, whether it failed, and its text."""
    results: list[tuple[Part, list[str]]] = []
    for part in content.parts:
        if part.kind is Kind.RESULT:
            results.append((part, []))
        elif results and (part.in_result or content.role is Role.TOOL):
            results[-1][1].append(part.plain_text())
    return ((part.id, part.failed, "\n".join(texts)) for part, texts in results)


def _telling_arguments(call: Part) -> tuple[dict[str, str], bool]:
    """Its commands, paths and short arguments, or else its first. Also whether that is all of them."""
    arguments = arguments_of(call)
    named = arguments if isinstance(arguments, dict) else {"input": arguments}
    texts = {name: text for name, value in islice(named.items(), _MOST_READ) if (text := _as_text(value))}
    commands = [name for name in texts if COMMAND_ARGUMENT.search(name)]
    paths = [name for name in texts if PATH_ARGUMENT.search(name)]
    short = [name for name, text in texts.items() if len(text) <= _SHORT_ARGUMENT and "\n" not in text]
    names = list(dict.fromkeys(commands + paths + short))[:_MOST_ARGUMENTS] or list(texts)[:1]
    return {name: texts[name] for name in names}, len(names) == len(texts)


def _as_text(value: object) -> str:
    if isinstance(value, list) and all(isinstance(word, str) for word in value):  # a command's words, or paths
        return " ".join(value)
    return value if isinstance(value, str) else jsonio.dumps(value).decode()


def ends(text: str, tokens: int, count: CountTokens) -> list[str]:
    """The text alone if it fits, or else its start and its end. Only as much as might fit is counted."""
    text = text.strip()
    keep = tokens * _MOST_CHARACTERS_PER_TOKEN
    if len(text) <= keep and count(text) <= tokens:
        return [text]
    keep = min(keep, len(text) - 1)
    while keep > 1:
        stretches = [_start(text[: keep * 3 // 5]), _end(text[len(text) - keep * 2 // 5 :])]
        size = sum(map(count, stretches))
        if size <= tokens:
            return stretches
        keep = min(keep * tokens // size, keep * 9 // 10)
    return ["", ""]


def without_middle(text: str, tokens: int, count: CountTokens) -> str:
    """At most so many tokens, with a note where the rest was. Empty if there is no room for that."""
    if count(text) <= tokens:
        return text
    stretches = ends(text, tokens - count(_GAP) - 1, count)
    return _GAP.join(stretches).strip() if any(stretches) else ""


def _start(text: str) -> str:
    """It ends with a sentence, or else a word, unless that gives up half of it."""
    found = (pattern.match(text) for pattern in (_TO_LAST_STOP, _TO_LAST_SPACE))
    return next((match[0] for match in found if match and match.end() > len(text) // 2), text).rstrip()


def _end(text: str) -> str:
    found = (pattern.match(text) for pattern in (_TO_FIRST_STOP, _TO_FIRST_SPACE))
    return next((text[match.end() :] for match in found if match and match.end() < len(text) // 2), text).lstrip()
