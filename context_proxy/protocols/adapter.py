"""A client protocol. Everything that differs between Chat Completions, Responses and Messages is behind this port."""

from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple, Protocol

from context_proxy.errors import ProxyError
from context_proxy.history.content import Content
from context_proxy.protocols.sse import Event
from context_proxy.text.jsonio import Object


@dataclass(slots=True)
class Request:
    body: Object
    model: str
    system_messages: list[Object]  # the system prompt as messages, however the protocol carries it
    items: list[Object]  # the messages after it
    offset: int  # where `items` starts in the body's list
    tools: list[Any]  # whatever else takes room in the window
    max_tokens: int | None
    stream: bool
    follows: str | None = None  # the ID of a stored reply that the items come after
    references: dict[int, str] = field(default_factory=dict)  # items that only name a stored one, by index
    retrievable: bool = False  # whether its reply can later be fetched and followed by ID


@dataclass(slots=True)
class Prompt:
    system_messages: list[Object]
    items: list[Object]
    summary: str | None = None
    placement: str = "system"
    max_tokens: int | None = None  # replaces the client's
    cache_after: list[int] = field(default_factory=list)  # items that end a prefix worth caching


class Usage(NamedTuple):
    """As the provider reported it. `prompt` includes the cached tokens."""

    prompt: int | None = None
    completion: int | None = None
    cached: int | None = None


class Reply(NamedTuple):
    items: list[Object]
    usage: Usage
    cut_off: bool = False
    refused: bool = False
    whole: Object | None = None  # the reply as an object with an `id`, where the protocol can fetch one again


class EventKind(Enum):
    """What an event means for the stream."""

    PRELUDE = "prelude"  # says nothing yet: the request may still be refused
    DATA = "data"
    END = "end"
    ERROR = "error"


class StreamAssembler(Protocol):
    signs: tuple[bytes, ...]  # an event with none of these is plain data, so it can be relayed before it is read

    @property
    def finished(self) -> bool:
        """Whether the model has said that its reply is over, even if the closing event has not come."""

    def feed(self, event: Event) -> tuple[EventKind, bytes]:
        """Takes in an event, and gives the bytes to relay for it."""

    def reply(self) -> Reply: ...

    def failure(self, error: ProxyError) -> bytes:
        """The event that ends this stream in an error."""


class ProtocolAdapter(Protocol):
    name: str
    field: str  # the body's list of messages
    summary_is_message: bool

    def parse(self, body: Object) -> Request: ...

    def read(self, item: Object) -> Content:
        """Raises ValueError for what is not a message."""

    def count_messages(self, system_messages: list[Object]) -> int:
        """How many of these go into the body's list of messages."""

    def inherit(self, system_messages: list[Object], stored: list[Object]) -> list[Object]:
        """The system prompt of a request whose history came from the store."""

    def shorten(self, item: Object, keep: int) -> Object: ...

    def without_results(self, item: Object) -> Object:
        """What the person wrote, out of a message whose tool calls are folded."""

    def unmarked(self, item: Object) -> Object:
        """Without its cache breakpoints."""

    def prepend(self, item: Object, text: str) -> Object: ...

    def without_thinking(self, item: Object) -> Object | None: ...

    def assemble(self, request: Request, prompt: Prompt) -> Object: ...

    def question(self, text: str, max_tokens: int) -> Object:
        """The body of a request with one user message."""

    def reply(self, body: Object, request: Request | None) -> Reply: ...

    def assembler(self, request: Request) -> StreamAssembler: ...

    def error(self, error: ProxyError) -> Object: ...

    def export(self, system_messages: list[Object], items: list[Object]) -> Object: ...

    def from_export(self, document: Object) -> Request: ...
