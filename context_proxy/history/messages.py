"""A message's place in the history tree. Its ID is the hash of its parent's ID and its normal form."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from hashlib import blake2b

from context_proxy.history.content import RESULTS, Content, Count, Kind, Role
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object

Read = Callable[[Object], Content]
ID_BYTES = 12
_CALL_SEARCH = 256  # messages; beyond that a result counts as having no call


@dataclass(slots=True, eq=False)
class Message:
    id: bytes
    parent: bytes
    depth: int  # its index in any branch that holds it
    role: Role
    tokens: int
    estimated: int  # the part of `tokens` that stands for media
    depends_on: int  # how many messages before it must be kept if it is
    payload: bytes  # the JSON as it was first sent
    seen: int = 0  # the fingerprint of the JSON as it was last sent

    def item(self) -> Object:
        item: Object = jsonio.loads(self.payload)
        return item

    def plain_text(self) -> str | None:
        """The text of a message that has only a role and a string, which most have. It is the same in any protocol."""
        item = jsonio.loads_loosely(self.payload)
        content = item.get("content") if len(item) == 2 and self.role <= Role.ASSISTANT else None
        return content if isinstance(content, str) else None


def digest(data: bytes) -> bytes:
    return blake2b(data, digest_size=ID_BYTES).digest()


def root_id(protocol: str) -> bytes:
    """Each protocol has its own tree, so a branch never mixes message formats."""
    return digest(protocol.encode())


def link(parent: bytes, content: Content) -> bytes:
    return digest(parent + content.normal_form())


def tip_id(path: Sequence[Message], protocol: str) -> bytes:
    return path[-1].id if path else root_id(protocol)


def holds(path: Sequence[Message], length: int, node_id: bytes) -> bool:
    """Whether the first `length` messages of the path are the ones that end in this ID."""
    return 0 < length <= len(path) and path[length - 1].id == node_id


def not_among(path: Sequence[Message], known: Container[bytes], end: int | None = None) -> list[Message]:
    """The messages before `end` whose IDs are not known. A known one's ancestors are known too, so these come last."""
    start = end = len(path) if end is None else end
    while start and path[start - 1].id not in known:
        start -= 1
    return list(path[start:end])


def grow(path: list[Message], item: Object, content: Content, protocol: str, read: Read, count: Count) -> None:
    parent = tip_id(path, protocol)
    payload = jsonio.compact(item)
    sizes = content.tokens(count), content.estimated(), _reach(path, content, read)
    path.append(Message(link(parent, content), parent, len(path), content.role, *sizes, payload, hash(payload)))


def _reach(path: list[Message], content: Content, read: Read) -> int:
    """A result reaches back to the nearest call with its ID. One with no call holds on to its neighbour."""
    if not path:
        return 0
    if content.role not in RESULTS:
        return int(content.continues and path[-1].role is Role.ASSISTANT)
    wanted, depends_on, users = content.ids(Kind.RESULT), 1, 0
    for node in reversed(path[-_CALL_SEARCH:]):
        users += node.role is Role.USER
        if not wanted or users > 2:
            break
        if node.role is Role.ASSISTANT and (found := wanted & read(node.item()).ids(Kind.CALL)):
            wanted -= found
            depends_on = len(path) - node.depth
    return depends_on
