"""A message and its place in a conversation.

A message's ID is the hash of its parent's ID and its own normal form, so an ID fixes every message before it. An edit
gets new IDs from that point on, and a retry gets the same ones. Whatever is keyed by an ID, such as a summary, can
therefore never be used on a branch that it was not made for.

A *path* is a list of messages from a conversation's first to some later one.
"""

import re
import secrets
from collections.abc import Callable, Container, Iterable, Sequence
from enum import IntEnum, StrEnum
from functools import cache
from hashlib import blake2b
from operator import attrgetter
from typing import NamedTuple

from msgspec import Struct, field
from msgspec.json import Decoder

from context_proxy.history.client_wordings import (
    RESULT_AS_USER,
    is_aside,
    is_note,
    is_tagged,
    is_text_result,
    may_be_text_result,
)
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object

CountTokens = Callable[[str], int]

# Tokens that a chat template spends around the text.
MESSAGE_OVERHEAD = 4
_CALL_OVERHEAD = 16
_RESULT_OVERHEAD = 4
_TOOLS_OVERHEAD = 16

_LONGEST_NAME = 64

LARGE_PAYLOAD_BYTES = 16_000  # a smaller message keeps its media, since fetching it would cost more than holding it
_HANDLE_PREFIX = f"handle-{secrets.token_hex(12)}"
_HANDLE_PREFIX_BYTES = _HANDLE_PREFIX.encode()
_HANDLE_IN_JSON = re.compile(b'"(%b[^"]*)"' % _HANDLE_PREFIX_BYTES)

ID_BYTES = 12

# How far a result's call is looked for before its own step, which is the results in a row and the reply before them,
# however many those are. Beyond that, the result counts as having no call.
_CALL_SEARCH_MESSAGES = 256
_CALL_SEARCH_USER_MESSAGES = 2

_tokens_of, _detail_of, _estimate_of = map(attrgetter, ("tokens", "detail", "estimate"))


class Role(IntEnum):
    """The numbers are stored."""

    SYSTEM = 0
    USER = 1  # what a person wrote; a tool result is not one, even where the protocol sends it as the user's
    ASSISTANT = 2
    TOOL = 3
    MIXED = 4  # tool results, and after them what a person wrote: the Messages protocol allows both in one


USER_ROLES = (Role.USER, Role.MIXED)
RESULT_ROLES = (Role.TOOL, Role.MIXED)


class Message(Struct, frozen=True, eq=False):
    id: bytes
    parent: bytes
    index: int  # its place in any path that holds it
    role: Role  # as it acts: a tool's result is TOOL even where a client sends it as a user message
    tokens: int
    estimated_tokens: int  # the share of `tokens` that stands for media
    depends_on: int  # how many messages before it must be kept if it is
    payload: bytes  # its JSON as it was first sent; in a snapshot, with a `MediaHandle` for the data of its media
    fingerprint: int  # of the exact JSON that `tokens` was counted from

    def item(self) -> Object:
        """The message as its protocol spells it."""
        item: Object = jsonio.loads(self.payload)
        return item

    def unpruned(self) -> "Message":
        """The message as it is stored: see `PrunedMessage`."""
        return self


Path = Sequence[Message]


def digest(data: bytes) -> bytes:
    return blake2b(data, digest_size=ID_BYTES).digest()


@cache
def root_id(protocol: str) -> bytes:
    """The parent of a first message. Each protocol has its own, so a path never mixes message formats."""
    return digest(protocol.encode())


def message_id(parent: bytes, content: "Content") -> bytes:
    return digest(parent + content.normal_form())


def last_id(path: Path, protocol: str) -> bytes:
    return path[-1].id if path else root_id(protocol)


def starts_with(path: Path, length: int, last: bytes) -> bool:
    """Whether the first `length` messages of the path are the ones that end in the ID `last`."""
    return 0 < length <= len(path) and path[length - 1].id == last


def contains(path: Path, message: Message) -> bool:
    return starts_with(path, message.index + 1, message.id)


def total_tokens(messages: Iterable[Message]) -> int:
    return sum(map(_tokens_of, messages))


def unknown_tail(path: Path, known_ids: Container[bytes], end: int | None = None) -> list[Message]:
    """The messages before `end` whose IDs are not known, with the real text of any that are pruned.

    A known one's ancestors are known too, so these come last.
    """
    end = len(path) if end is None else end
    start = end
    while start and path[start - 1].id not in known_ids:
        start -= 1
    return [message.unpruned() for message in path[start:end]]


# What a message says


class Kind(StrEnum):
    """The values are part of the normal form, and so of every stored ID."""

    TEXT = "text"
    CALL = "call"
    RESULT = "result"  # names the call that the parts after it answer
    MEDIA = "media"
    THINKING = "thinking"


class Part(NamedTuple):
    kind: Kind
    text: str = ""
    id: str = ""  # of a call; or whatever identifies media, or thinking that is an item of its own
    name: str = ""
    estimate: int = 0  # tokens that cannot be counted as text
    in_result: bool = False  # it is nested in a tool result, in a message that may also hold a person's words
    failed: bool = False  # of a result
    sealed: bool = False  # it is for the provider, as it stands: it is never edited, summarised or recalled
    source: Object | None = None  # of an opaque part, its JSON, from which a model's own count is worked out
    detail: str = ""  # whatever else of it the model is shown, such as a document's title
    report: str = ""  # of the use of a provider's own tool: its plain text, which is no part of the normal form

    @property
    def is_significant(self) -> bool:
        """Clients add empty parts and drop thinking when they send a message again, so those say nothing of which
        message it is. Thinking with an ID is an item of its own, and counts by that ID."""
        if self.kind is Kind.TEXT:
            return bool(self.id or self.detail) or (self.text != "" and not self.text.isspace())
        return bool(self.id) or self.kind is not Kind.THINKING

    def plain_text(self) -> str:
        """No thinking and no signatures, and a placeholder for media."""
        if self.sealed:
            return f"[{self.name}]"
        if self.report:
            return self.report
        if self.kind is Kind.TEXT:
            return self.text
        if self.kind is Kind.CALL:
            return f"[calls {self.name} with {self.text}]"
        if self.kind is Kind.MEDIA:
            return f"[{self.name}] {self.text}".rstrip()
        return ""


class Speech(NamedTuple):
    """A stretch of a message's plain text that has one speaker."""

    speaker: str
    start: int
    end: int
    call_id: str | None = None  # of the result that it is, where results are told apart


class Effect(NamedTuple):
    """A setting that a message changes for the rest of the conversation, until a later one changes it again."""

    key: str
    needs: str = ""  # the key of an earlier effect that it refers to, or the start of several up to a slash
    resets: bool = False  # it also ends every effect whose key starts with its own


class Content(NamedTuple):
    """What a message says, whatever protocol carried it.

    Each protocol's adapter reads its JSON into this: a role and a flat list of parts. A message's identity, its size
    and its plain text all derive from that one form, so nothing else needs to know the protocols.
    """

    role: Role
    parts: list[Part]
    name: str = ""
    continues: bool = False  # one of several items that make up a single reply
    tools: tuple[Object, ...] = ()  # definitions that it adds beside its parts
    settings: Object | None = None  # those that it changes for the model
    # The rest is no part of the normal form.
    effects: tuple[Effect, ...] = ()
    is_passing: bool = False  # the model is shown it only until the next user message
    opens: frozenset[str] = frozenset()  # the IDs of the provider's own calls that it leaves unanswered
    resumes: frozenset[str] = frozenset()  # those of earlier messages that it answers, or acts for

    @property
    def is_reasoning(self) -> bool:
        """Whether it holds nothing but thinking. A client may leave such an item out when it resends a reply."""
        return all(part.kind is Kind.THINKING for part in self.parts)

    @property
    def is_reply(self) -> bool:
        """A `configuration_update` is the client's, but has the assistant's role in stored IDs."""
        is_update = bool(self.parts) and self.parts[0].sealed and self.parts[0].name == "configuration_update"
        return self.role is Role.ASSISTANT and not is_update

    def significant_parts(self) -> list[Part]:
        return [part for part in self.parts if part.is_significant]

    def normal_form(self) -> bytes:
        """Bytes that are equal for two sendings of one message. This is part of the store's format."""
        if not (self.tools or self.settings or any(map(_detail_of, self.parts))):
            return self.form_without_details()
        details = [part.detail for part in self.parts if part.detail]
        places = [place for place, part in enumerate(self.significant_parts()) if part.detail]
        return self.form_without_details() + jsonio.dumps([places, details, self.tools, self.settings], sort=True)

    def form_without_details(self) -> bytes:
        """The normal form of most messages, and of all in stores before version 3."""
        parts = [
            (part.kind, part.id, part.name, "" if part.kind is Kind.THINKING else part.text.strip())
            for part in self.parts
            if part.is_significant
        ]
        return jsonio.dumps([self.role, self.name, parts])

    def tokens(self, count: CountTokens) -> int:
        total = MESSAGE_OVERHEAD
        if self.name:
            total += count(self.name) + 1
        if self.tools:
            total += tool_tokens(self.tools, count)
        for part in self.parts:
            total += part.estimate
            if part.detail:
                total += count(part.detail)
            if part.kind is Kind.CALL:
                # Templates differ in how they spell a call; its escaped JSON is the longest spelling.
                total += _CALL_OVERHEAD + count(jsonio.dumps([part.id, part.name, part.text]).decode())
            elif part.kind is Kind.RESULT:
                total += _RESULT_OVERHEAD + count(part.id)
            elif part.text:
                total += count(part.text)
        return total

    def estimated_tokens(self) -> int:
        """The share of `tokens` that is a guess, because it stands for media or sealed thinking."""
        return sum(map(_estimate_of, self.parts))

    def ids(self, kind: Kind) -> set[str]:
        return {part.id for part in self.parts if part.kind is kind}

    def text(self) -> str:
        """The plain text that the summariser, recall and people read. Stored passages are offsets into it."""
        if self.is_passing:
            return ""
        return "\n".join(filter(None, map(Part.plain_text, self.parts)))

    def speeches(self, *, by_result: bool = False) -> list[Speech]:
        """Who said which stretch of `text()`. A failed result has a speech of its own, even if it is empty."""
        speeches: list[Speech] = []
        start = 0
        failed = False
        result_id = None
        for part in () if self.is_passing else self.parts:
            if part.kind is Kind.RESULT:
                failed, result_id = part.failed, part.id
            length = len(part.plain_text())
            if not length and not part.failed:
                continue
            speaker = self._speaker_of(part, failed)
            call_id = result_id if by_result and speaker.startswith(Role.TOOL.name) else None
            if speeches and speeches[-1].speaker == speaker and speeches[-1].call_id == call_id:
                speeches[-1] = speeches[-1]._replace(end=start + length)
            else:
                speeches.append(Speech(speaker, start, start + length, call_id))
            if length:
                start += length + 1  # the line break between two parts
        return speeches

    def _speaker_of(self, part: Part, failed: bool) -> str:
        role = self.role
        if role is Role.MIXED:
            role = Role.TOOL if part.in_result or part.kind is Kind.RESULT else Role.USER
        if role is Role.TOOL and failed:
            return "TOOL (failed)"
        if not self.name:
            return role.name
        name_on_one_line = " ".join(self.name[:_LONGEST_NAME].split())
        return f"{role.name} ({name_on_one_line})"


def tool_tokens(definitions: object, count: CountTokens) -> int:
    """Providers spell tools out at more length than compact JSON takes."""
    return count(jsonio.dumps(definitions).decode()) * 6 // 5 + _TOOLS_OVERHEAD


# Who is really speaking in the user's role: a person, the client itself, or a tool


def own_texts(content: Content) -> dict[int, str]:
    """The text parts of a user's message that are not inside a tool result, by their place among its parts."""
    return {
        place: part.text
        for place, part in enumerate(content.significant_parts())
        if part.kind is Kind.TEXT and not part.in_result
    }


def is_known_note(content: Content) -> bool:
    """Whether all of its text is in the words of a client's note."""
    texts = own_texts(content).values()
    return bool(texts) and all(map(is_note, texts))


def without_known_notes(content: Content) -> Content:
    notes = {place for place, text in own_texts(content).items() if is_note(text)}
    return content._replace(
        parts=[part for place, part in enumerate(content.significant_parts()) if place not in notes]
    )


def has_result_label(content: Content) -> bool:
    """Whether it opens as a tool's result does. It may still hold a person's words, such as an answer to the tool."""
    label = RESULT_AS_USER.match(next(iter(own_texts(content).values()), "").lstrip())
    return label is not None and not label["plain"]


def looks_like_note(content: Content) -> bool:
    """Clients wrap their notes in a tag. But so do some applications with a person's words, so this is only a hint."""
    texts = own_texts(content).values()
    return bool(texts) and all(is_note(text) or is_tagged(text) or is_aside(text) for text in texts)


def spoken_texts(content: Content) -> list[str]:
    """Its own texts without the notes among them. A text in an unknown tag counts only if there is no other."""
    texts = [text for text in own_texts(content).values() if not is_note(text)]
    return [text for text in texts if not is_tagged(text)] or texts


# From a protocol's JSON to a message


class _Simple(Struct, forbid_unknown_fields=True, gc=False):
    role: str
    content: str


_decode_simple = Decoder(_Simple).decode


class MessageReader(Struct, frozen=True, eq=False):
    """Reads and counts the messages of one protocol."""

    protocol: str
    read: Callable[[Object], Content]  # raises ValueError for what is not a message
    count: CountTokens
    # That of the latest result, by its ID. Whoever goes on with it takes it out, so threads never share one.
    _call_search: dict[bytes, "_CallSearch"] = field(default_factory=dict)

    def content(self, message: Message) -> Content:
        content = self.read(message.item())
        return content if content.role is message.role else content._replace(role=message.role)

    def text(self, message: Message) -> str:
        return self.simple_text(message) or self.content(message).text()

    def simple_text(self, message: Message) -> str | None:
        """The text of a message that has only a role and a string. Most do, and this is quicker than reading it."""
        if message.role in RESULT_ROLES:
            return None
        try:
            return _decode_simple(message.payload).content
        except ValueError:  # it has other fields or parts, or a lone surrogate
            return None

    def new_message(self, path: Path, item: Object, content: Content) -> Message:
        """The message that follows the path."""
        parent = last_id(path, self.protocol)
        payload = jsonio.dumps(item)
        own_id = message_id(parent, content)
        if self._is_text_result(path, content):
            content = content._replace(role=Role.TOOL)
        return Message(
            id=own_id,
            parent=parent,
            index=len(path),
            role=content.role,
            tokens=content.tokens(self.count),
            estimated_tokens=content.estimated_tokens(),
            depends_on=max(self._depends_on(path, content, own_id), self._distance_to_server_call(path, content)),
            payload=payload,
            fingerprint=hash(payload),
        )

    def extended(self, path: Path, items: Iterable[Object]) -> tuple[Message, ...]:
        longer = list(path)
        for item in items:
            longer.append(self.new_message(longer, item, self.read(item)))
        return tuple(longer)

    def _is_text_result(self, path: Path, content: Content) -> bool:
        if content.role is not Role.USER or not path or path[-1].role is not Role.ASSISTANT:
            return False
        text = content.text()
        return may_be_text_result(text, path[-1].payload) and is_text_result(text, self.text(path[-1]))

    def _distance_to_server_call(self, path: Path, content: Content) -> int:
        """A tool that the provider runs may answer some messages after its call.

        If the message with the call resumes an earlier one in its turn, a whole run could hang together and never be
        cut. Such a link is left to break, and the adapter then leaves out the result as well.
        """
        if not content.resumes:
            return 0
        for message in reversed(path[-_CALL_SEARCH_MESSAGES:]):
            if message.role is Role.ASSISTANT:
                earlier = self.content(message)
                if earlier.opens & content.resumes:
                    return 0 if earlier.resumes else len(path) - message.index
        return 0

    def _depends_on(self, path: Path, content: Content, own_id: bytes) -> int:
        """A result depends on all that lies between it and its call, and an item of a reply on the item before."""
        if not path:
            return 0
        if content.role not in RESULT_ROLES:
            return 1 if content.continues and path[-1].role is Role.ASSISTANT else 0

        search = self._call_search.pop(path[-1].id, None) or _CallSearch(len(path))
        earliest = search.earliest(content.ids(Kind.RESULT), path, self)
        self._call_search.clear()
        self._call_search[own_id] = search
        # A result with no call holds on to its neighbour, so that no cut makes it the first message.
        return 1 if earliest is None else len(path) - earliest


class _CallSearch:
    """A walk back along a path for calls. Results in a row share one, so that each call is read only once."""

    def __init__(self, length: int) -> None:
        self._position = length  # of the last message that was looked at
        self._calls: dict[str, int] = {}  # by ID: the index of the latest message that makes it
        self._has_met_a_reply = False
        self._beyond_the_step = 0
        self._user_messages = 0

    def earliest(self, call_ids: set[str], path: Path, reader: MessageReader) -> int | None:
        """The index of the first message that makes any of these calls."""
        missing = {call_id for call_id in call_ids if call_id not in self._calls}
        while missing and self._may_go_on():
            self._position -= 1
            message = path[self._position]
            self._count(message.role)
            if message.role is Role.ASSISTANT:
                for call_id in reader.content(message).ids(Kind.CALL):
                    self._calls.setdefault(call_id, self._position)
                    missing.discard(call_id)
        return min((self._calls[call_id] for call_id in call_ids - missing), default=None)

    def _may_go_on(self) -> bool:
        is_near = self._beyond_the_step < _CALL_SEARCH_MESSAGES and self._user_messages <= _CALL_SEARCH_USER_MESSAGES
        return is_near and self._position > 0

    def _count(self, role: Role) -> None:
        is_in_step = role is Role.ASSISTANT or (role in RESULT_ROLES and not self._has_met_a_reply)
        if self._beyond_the_step or not is_in_step:
            self._beyond_the_step += 1
        self._has_met_a_reply |= role is Role.ASSISTANT
        self._user_messages += role is Role.USER


# Media that stays in the store


class MediaHandle(NamedTuple):
    """What stands for the data of a picture, recording or file in a message that is kept in memory.

    The data stays in the store. Its handle holds all that planning needs to know of it, so a message with handles has
    the same ID, text and token counts as the whole one. Whatever leaves the process, or is stored, has its handles
    filled first: see store/media.py. A handle starts with a secret of this process, so no client can write one.
    """

    payload_hash: int  # of the whole message, by which the tree finds its row
    place: int  # of the data among that message's strings
    length: int  # of the data
    identity: int  # this field and the rest describe the part that holds the data
    estimate: int
    width: int  # zero where it is not known
    height: int
    pages: int

    def text(self) -> str:
        return ":".join(map(str, (_HANDLE_PREFIX, *self)))


def read_handle(text: str) -> MediaHandle | None:
    return MediaHandle(*map(int, text.split(":")[1:])) if text.startswith(_HANDLE_PREFIX) else None


def first_handle(strings: Iterable[str]) -> MediaHandle | None:
    return next(filter(None, map(read_handle, strings)), None)


def whole_hash(payload: bytes) -> int | None:
    """The hash of the payload that this one stands for. None if it has no handle."""
    start = payload.find(_HANDLE_PREFIX_BYTES)
    if start < 0:
        return None
    return MediaHandle(*map(int, payload[start : payload.index(b'"', start)].split(b":")[1:])).payload_hash


def split_at_handles(data: bytes) -> tuple[list[bytes], list[MediaHandle]]:
    """The handles in some JSON, and the text before, between and after their strings."""
    pieces = _HANDLE_IN_JSON.split(data)
    return pieces[::2], list(filter(None, (read_handle(piece.decode()) for piece in pieces[1::2])))


def whole_size(payload: bytes) -> int:
    """About the length that it has once it is filled."""
    return len(payload) + sum(handle.length for handle in split_at_handles(payload)[1])
