"""A message and its place in a conversation.

A message's ID is the hash of its parent's ID and its own normal form, so an ID fixes every message before it. An edit
gets new IDs from that point on, and a retry gets the same ones. Whatever is keyed by an ID, such as a summary, can
therefore never be used on a branch that it was not made for.

A *path* is a list of messages from a conversation's first to some later one.
"""

from collections.abc import Callable, Container, Iterable, Sequence
from hashlib import blake2b
from operator import attrgetter

from msgspec import Struct, field

from context_proxy.history import voices
from context_proxy.history.content import RESULT_ROLES, Content, CountTokens, Kind, Role
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object

ID_BYTES = 12

# How far a result's call is looked for before its own step, which is the results in a row and the reply before them,
# however many those are. Beyond that, the result counts as having no call.
_CALL_SEARCH_MESSAGES = 256
_CALL_SEARCH_USER_MESSAGES = 2


class Message(Struct, frozen=True, eq=False):
    id: bytes
    parent: bytes
    index: int  # its place in any path that holds it
    role: Role  # as it acts: a tool's result is TOOL even where a client sends it as a user message
    tokens: int
    estimated_tokens: int  # the share of `tokens` that stands for media
    depends_on: int  # how many messages before it must be kept if it is
    payload: bytes  # its JSON as it was first sent; in a snapshot, with stubs for its media: see stubs.py
    fingerprint: int  # of the exact JSON that `tokens` was counted from

    def item(self) -> Object:
        """The message as its protocol spells it."""
        item: Object = jsonio.loads(self.payload)
        return item

    def unpruned(self) -> "Message":
        """The message as it is stored: see pruning.py."""
        return self


Path = Sequence[Message]


def digest(data: bytes) -> bytes:
    return blake2b(data, digest_size=ID_BYTES).digest()


def root_id(protocol: str) -> bytes:
    """The parent of a first message. Each protocol has its own, so a path never mixes message formats."""
    return digest(protocol.encode())


def message_id(parent: bytes, content: Content) -> bytes:
    return digest(parent + content.normal_form())


def last_id(path: Path, protocol: str) -> bytes:
    return path[-1].id if path else root_id(protocol)


def starts_with(path: Path, length: int, last: bytes) -> bool:
    """Whether the first `length` messages of the path are the ones that end in the ID `last`."""
    return 0 < length <= len(path) and path[length - 1].id == last


def contains(path: Path, message: Message) -> bool:
    return starts_with(path, message.index + 1, message.id)


def total_tokens(messages: Iterable[Message]) -> int:
    return sum(map(attrgetter("tokens"), messages))


def unknown_tail(path: Path, known_ids: Container[bytes], end: int | None = None) -> list[Message]:
    """The messages before `end` whose IDs are not known, with the real text of any that are pruned.

    A known one's ancestors are known too, so these come last.
    """
    end = len(path) if end is None else end
    start = end
    while start and path[start - 1].id not in known_ids:
        start -= 1
    return [message.unpruned() for message in path[start:end]]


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
        item = jsonio.loads_loosely(message.payload)
        text = item.get("content")
        return text if len(item) == 2 and isinstance(text, str) else None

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
        return voices.may_be_text_result(text, path[-1].payload) and voices.is_text_result(text, self.text(path[-1]))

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
