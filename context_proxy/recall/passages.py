"""What recall reads: a corpus of messages, the passages that they split into, and the calls that results answer."""

import re
import sys
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple, Protocol

from msgspec import Struct

from context_proxy.history.exchange import Ref
from context_proxy.history.message import (
    RESULT_ROLES,
    Content,
    Kind,
    Message,
    MessageReader,
    Part,
    Path,
    Role,
    unknown_tail,
)
from context_proxy.planning.checkpoint import Checkpoint, Passage
from context_proxy.protocols.parts import arguments_of
from context_proxy.recall.words import fold, term_starts
from context_proxy.text import jsonio
from context_proxy.text.credentials import masked
from context_proxy.text.plain import split

# Stored vectors are keyed by a passage's start, so these sizes are part of the store's format.
_PASSAGE_BYTES = {Role.USER: 3000, Role.SYSTEM: 3000, Role.ASSISTANT: 1600, Role.TOOL: 900, Role.MIXED: 900}
_ASSISTANT = Role.ASSISTANT  # an enum is slow to give a member, and a ranking asks of hundreds of messages

Scores = dict[Passage, float]

# Memory.
_ROW_BYTES = 80
_PARTIAL_ROW_BYTES = 200

# A call in brief.
_LONGEST_NAME = 40
_NOT_IN_A_NAME = re.compile(r"[^\w.-]+")
_LONGEST_SUBJECT = 100  # characters
_MOST_SUBJECTS = 2  # a search has both a pattern and a place
_SUBJECT_ARGUMENT = re.compile(r"(?:path|file|file_?name|cmd|command|pattern|query|url)s?\Z", re.IGNORECASE)
_FENCE = re.compile("<{3,}")

_MANY_MESSAGES = 64  # between a call and its result


class Messages(Protocol):
    """Messages by address (see history/conversation.py). A path is such, since its addresses are its indexes."""

    def __getitem__(self, address: int, /) -> Message: ...


class Corpus(ABC):
    """What a search looks through: one conversation, or a user's others."""

    is_memory: bool
    messages: Messages
    reader: MessageReader
    is_hidden: Callable[[int], bool]  # whether there is a message at this address whose full text the model lacks

    @abstractmethod
    def following(self, message: Message) -> Message | None:
        """The next one in its conversation."""

    def is_call(self, message: Message) -> bool:
        """Whether it is a reply with a tool's result after it."""
        after = self.following(message) if message.role is _ASSISTANT else None
        return after is not None and after.role in RESULT_ROLES

    @abstractmethod
    def around(self, address: int, distance: int) -> Path:
        """A message, and so many on either side of it in its conversation."""

    @abstractmethod
    def later_than(self, message: Message, most: int) -> Iterable[Message]:
        """The latest first."""

    def is_elsewhere(self, message: Message) -> bool:
        """Whether it was said under another system prompt than the request's."""
        return False

    @abstractmethod
    def branches(self) -> Iterable[Path]:
        """One for each conversation, from its start. Together they have every hidden message."""


class ConversationCorpus(Corpus):
    is_memory = False

    def __init__(self, path: Path, reader: MessageReader, checkpoint: Checkpoint, end: int = sys.maxsize) -> None:
        """Nothing from `end` on is found."""
        self.messages = self._path = path
        self.reader = reader
        is_hidden = checkpoint.hidden_test()
        self.is_hidden = is_hidden if end >= checkpoint.hidden_end else lambda index: index < end and is_hidden(index)
        self._checkpoint = checkpoint
        self._last = len(path) - 1

    def following(self, message: Message) -> Message | None:
        return self._path[message.index + 1] if message.index < self._last else None

    def is_call(self, message: Message) -> bool:
        index = message.index
        return message.role is _ASSISTANT and index < self._last and self._path[index + 1].role in RESULT_ROLES

    def around(self, address: int, distance: int) -> Path:
        return self._path[max(address - distance, 0) : address + distance + 1]

    def later_than(self, message: Message, most: int) -> Iterable[Message]:
        return self._path[: max(message.index, self._last - most) : -1]

    def branches(self) -> Iterable[Path]:
        return [self._path[: self._checkpoint.hidden_end]]


class PassageText(NamedTuple):
    message: Message
    passage: Passage
    text: str
    name: str = ""  # of the speaker, if the message gives one
    has_calls: bool = False
    answers: tuple[str, ...] = ()  # the IDs of the calls whose results start in it


def read_passages(messages: Iterable[Message], reader: MessageReader) -> list[PassageText]:
    found: list[PassageText] = []
    for message in messages:
        text = reader.simple_text(message)
        if text is None:
            found += _with_parts(message, reader.content(message))
        else:
            found += [PassageText(message, one, text_of(one, text)) for one in split_passages(message, text)]
    return found


def _with_parts(message: Message, content: Content) -> Iterator[PassageText]:
    text, has_calls = content.text(), bool(content.ids(Kind.CALL))
    speeches = deque(content.speeches(by_result=True))
    for passage in split_passages(message, text):
        answers = []
        while speeches and (passage.is_whole or speeches[0].start < passage.end):
            answers.append(speeches.popleft().call_id)
        yield PassageText(
            message, passage, text_of(passage, text), content.name, has_calls, tuple(filter(None, answers))
        )


def split_passages(message: Message, text: str) -> list[Passage]:
    # Where a character takes several bytes it also takes more tokens, so passages hold fewer of them.
    size_in_bytes = max(len(text.encode("utf-8", "replace")), 1)
    characters = _PASSAGE_BYTES[message.role] * len(text) // size_in_bytes
    if len(text) > characters:
        return [Passage(message.index, start, end) for start, end in split(text, characters)]
    return [Passage(message.index)] if text.strip() else []


def may_be_split(message: Message) -> bool:
    return len(message.payload) > _PASSAGE_BYTES[message.role]


def text_of(passage: Passage, message_text: str) -> str:
    return message_text if passage.is_whole else message_text[passage.start : passage.end]


def masked_texts(passages: Sequence[PassageText], reader: MessageReader) -> list[str]:
    """Each message is masked as a whole, since a credential may reach over several of its passages."""
    texts = {message: masked(reader.text(message)) for message in {found.message for found in passages}}
    return [text_of(found.passage, texts[found.message]) for found in passages]


def closest_passage(message: Message, text: str, words: str) -> Passage:
    """The passage that has the most of these words, whatever their endings."""
    starts = term_starts(words)

    def matches(passage: Passage) -> int:
        folded = fold(text_of(passage, text))
        return sum(start in folded for start in starts)

    return max(split_passages(message, text), key=matches, default=Passage(message.index))


class PassageIndex:
    """Which passage each row of a search engine stands for. Rows count from zero, in the order of adding.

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

    def hidden_hits(self, rows: Mapping[int, float], corpus: Corpus) -> Scores:
        """The hits whose message is still at its address, and that the model does not already have."""
        is_hidden, messages, partial = corpus.is_hidden, corpus.messages, self._partial
        hits = {}
        for row, score in rows.items():
            index = self._indexes[row]
            if is_hidden(index) and messages[index].id == self._ids[row]:
                hits[partial[row] if row in partial else Passage(index)] = score
        return hits


# Calls.


class ToolCall(NamedTuple):
    message: int
    part: Part


class Calls:
    """Which call a tool result answers. A message that makes several is read only once."""

    def __init__(self, messages: Messages, reader: MessageReader) -> None:
        self._messages = messages
        self._reader = reader
        self._by_message: dict[int, dict[str, Part]] = {}

    def answered_by(self, result: Message, call_id: str) -> ToolCall | None:
        """None if the call is not on the path."""
        earliest = result.index - result.depends_on
        # Among very many results each is a message of its own, whose call is the earliest that it depends on.
        likeliest = [earliest] if result.depends_on > _MANY_MESSAGES else []
        for index in chain(likeliest, reversed(range(earliest, result.index))):
            part = self._made_in(index).get(call_id)
            if part:
                return ToolCall(index, part)
        return None

    def answered_at(self, message: Message, content: Content, offset: int) -> ToolCall | None:
        """The call whose result holds this place in the message's plain text."""
        for speech in content.speeches(by_result=True):
            if speech.call_id is not None and speech.start <= offset < speech.end:
                return self.answered_by(message, speech.call_id)
        return None

    def answers(self, result: Message, index: int) -> bool:
        """Whether it holds a result of any call that the message at `index` makes."""
        if result.role not in RESULT_ROLES or result.index - result.depends_on > index:
            return False
        return not self._reader.content(result).ids(Kind.RESULT).isdisjoint(self._made_in(index))

    def _made_in(self, index: int) -> dict[str, Part]:
        if index not in self._by_message:
            message = self._messages[index]
            parts = self._reader.content(message).parts if message.role is Role.ASSISTANT else []
            self._by_message[index] = {part.id: part for part in parts if part.kind is Kind.CALL}
        return self._by_message[index]


def safe_name(name: str) -> str:
    """A name with nothing in it that could end a label."""
    return _NOT_IN_A_NAME.sub(" ", name[:_LONGEST_NAME]).strip()


def in_brief(call: Part, gap: str = "…") -> str:
    """Such as `read "src/app.py"`. A model wrote the arguments, so each is cut to one line and quoted as JSON."""
    subjects = _subjects(arguments_of(call))[:_MOST_SUBJECTS]
    return " ".join([safe_name(call.name), *(_quoted(subject, gap) for subject in subjects)]).strip()


def _subjects(arguments: Any) -> list[str]:
    """The arguments that name a file, a command or a search. Failing those, the first that is text or a number."""
    named = arguments if isinstance(arguments, dict) else {"": arguments}
    texts = {name: text for name, value in named.items() if (text := _as_text(value))}
    return [text for name, text in texts.items() if _SUBJECT_ARGUMENT.search(name)] or list(texts.values())[:1]


def _as_text(value: Any) -> str:
    if isinstance(value, list):  # a command's words, or several paths
        return " ".join(word for word in value if isinstance(word, str))
    return str(value) if type(value) in (str, int, float) else ""


def _quoted(text: str, gap: str) -> str:
    if len(text) > _LONGEST_SUBJECT:  # a command is known by its start, and a path by its end
        text = f"{text[: _LONGEST_SUBJECT // 2]}{gap}{text[-_LONGEST_SUBJECT // 2 :]}"
    if not text.isprintable():
        text = "".join(character if character.isprintable() else " " for character in text)
    return jsonio.dumps(_FENCE.sub("<<", " ".join(text.split()))).decode()


# Sections.


class Section(Struct, frozen=True, eq=False):
    """A message as the recall tool searches and shows it is in sections, each with one speaker.

    Each tool result is a section, and so is what stands between or around them. A call's arguments are decoded, so that
    code has its real line breaks and quotes:

        [calls edit]
        path:
        src/app.py
        edits[0].old:
        print("hello")

    That is why the tool's offsets are not those of `Content.text()`. They count through the sections, one by one.
    """

    ref: Ref  # the narrowest one that reads it
    offset: int  # where it starts in the text that this ref reads
    text: str
    role: Role
    name: str  # of the speaker, if the message gives one
    result: Part | None  # the part that opens it, if it is a tool result


def sections_of(content: Content, index: int) -> list[Section]:
    """A result has a section even if it is empty, so that results keep their numbers."""
    groups = _grouped(content)
    has_one_section = len(groups) == 1
    sections = []
    offset = results = 0
    for result, texts in groups:
        text = "\n".join(texts)
        role = content.role
        if role is Role.MIXED:
            role = Role.TOOL if result else Role.USER
        if result and not has_one_section:
            results += 1
            sections.append(Section(Ref(index, results), 0, text, role, content.name, result))
        else:
            sections.append(Section(Ref(index), offset, text, role, content.name, result))
        offset += len(text)
    return sections


def _grouped(content: Content) -> list[tuple[Part | None, list[str]]]:
    # Only the Messages protocol nests a result's parts. In the others, the whole message is the result.
    nests = content.role is Role.MIXED or any(part.in_result for part in content.parts)
    groups: list[tuple[Part | None, list[str]]] = []
    for part in content.parts:
        if part.kind is Kind.RESULT:
            groups.append((part, []))
            continue
        text = _call_text(part) if part.kind is Kind.CALL else part.plain_text()
        if not text:
            continue
        if not groups or (nests and groups[-1][0] and not part.in_result):
            groups.append((None, []))
        groups[-1][1].append(text)
    return groups


def _call_text(call: Part) -> str:
    values = (spelt(name, value) for name, value in named_values(arguments_of(call)))
    return "\n".join([call_heading(call), *values])


def call_heading(call: Part) -> str:
    return f"[calls {call.name}]"


def named_values(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves of a call's arguments, in order. A list that holds no text is one leaf."""
    if isinstance(value, dict) and value:
        for key, child in value.items():
            yield from named_values(child, f"{name}.{key}" if name else key)
    elif isinstance(value, list) and any(isinstance(child, str | dict | list) for child in value):
        for place, child in enumerate(value):
            yield from named_values(child, f"{name}[{place}]")
    else:
        yield name, value


def spelt(name: str, value: Any) -> str:
    text = value if isinstance(value, str) else jsonio.dumps(value).decode()
    return f"{name}:\n{text}" if name else text
