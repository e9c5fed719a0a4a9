"""What the rest of the proxy needs from a client protocol.

The proxy does not translate messages into a format of its own. It stores and forwards each one as the JSON object that
the client sent, called an item, so that fields it has never heard of survive. Whenever it has to look inside an item or
change one, it asks the protocol's adapter.

A request passes through its adapter in this order:

1. `parse` checks the body and separates the system prompt from the other items.
2. `read` turns an item into `Content`, from which its ID, its size and its plain text are derived.
3. If the history has to be compressed, `shorten`, `prepend` and the `without_*` methods edit the items that stay.
4. `assemble` builds the body for the provider.
5. `reply`, or an `assembler` if the reply is streamed, turns the provider's answer into items to store.

Adapters hold no state and do no I/O. They never change an item in place: an edit returns a copy.
"""

from abc import ABC, abstractmethod
from collections.abc import Container, Sequence
from enum import Enum
from functools import partial, reduce
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from msgspec import Struct, field

from context_proxy.errors import ProxyError, invalid
from context_proxy.history.message import Content
from context_proxy.protocols.clip import Clip
from context_proxy.protocols.parts import as_parts, merge_messages, with_prefix, with_suffix
from context_proxy.protocols.sse import Event
from context_proxy.size_limits import MAX_MESSAGES, check_name
from context_proxy.text.jsonio import Object, as_object, as_text

if TYPE_CHECKING:
    from context_proxy.protocols.hidden_tool import HiddenTools


# The type of one of the proxy's own errors, by its status.
_OPENAI_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
}

_SYSTEM_ROLES = ("system", "developer")

# An export names no model, but it is parsed as a request, and a request must.
EXPORT_MODEL = "none"

INSTRUCTIONS = "instructions"  # the type of the system message that stands for that field of Responses


class CompactionItem(NamedTuple):
    """An item that stands for a history which was compacted."""

    place: int  # among the request's items. The proxy's own is unpacked, so this is where its summary stands
    key: str
    is_own: bool


class Request(Struct, frozen=True):
    """A client's request, checked and taken apart."""

    body: Object  # as the client sent it
    model: str
    system_messages: list[Object]  # the system prompt as messages, however the protocol carries it
    items: Sequence[Object]  # the messages after it
    offset: int  # where `items` starts in the body's list
    tools: list[Any]  # tool definitions, output schemas and whatever else takes room in the window
    max_tokens: int | None
    stream: bool
    follows: str | None = None  # the ID of a stored reply that the items come after
    conversation: str | None = None  # or that of a managed conversation which they are added to
    compaction: CompactionItem | None = None  # the last one, in a request that holds its whole history
    asks_to_compact: bool = False  # its last item asks for a compaction in the place of a reply
    echo: Object = field(default_factory=dict)  # fields that the provider never sees, and that the reply repeats
    references: dict[int, str] = field(default_factory=dict)  # for each item that only names a stored one, its ID
    retrievable: bool = False  # whether its reply can later be fetched and followed by ID
    json_mode: bool = False  # the provider then refuses a prompt that does not hold the word "JSON"
    continues_thread: bool = False  # the provider holds the earlier history, and puts it in front of the items


class Prompt(Struct, frozen=True):
    """What the provider is to be sent in place of the request's own messages."""

    system_messages: list[Object]
    items: list[Object]
    summary: str | None = None
    placement: str = "system"  # where the summary goes: see `place_summary`
    max_tokens: int | None = None  # replaces the client's


class Placed(NamedTuple):
    """A prompt's messages, with its summary among them."""

    system_messages: list[Object]
    items: list[Object]
    position: int = 0  # of the one that holds the summary, counted through both lists
    stands_alone: bool = False  # that one holds nothing else


class Usage(NamedTuple):
    """Token counts as the provider reported them. `prompt` includes the cached tokens."""

    prompt: int | None = None
    completion: int | None = None
    cached: int | None = None
    has_inner_calls: bool = False  # the provider ran tools itself, so `prompt` takes in their results and later calls
    first_prompt: int | None = None  # of the first of those calls, where the provider lists them
    cache_written: int | None = None  # of `prompt`, where the provider charges for that and says so
    written_for_an_hour: int = 0  # of those; the rest is kept for five minutes
    was_cleared: bool = False  # the provider has left out some of the prompt, as the client asked, and counts the rest

    @property
    def prompt_size(self) -> int | None:
        """The provider's count of the prompt as it was sent, if the usage shows it."""
        return self.first_prompt if self.has_inner_calls else self.prompt


class Reply(NamedTuple):
    """A provider's answer."""

    items: list[Object]  # in the form in which a client would send them back
    usage: Usage
    cut_off: bool = False  # the model was stopped before it had finished, usually by the token limit
    refused: bool = False
    whole: Object | None = None  # the reply as an object with an `id`, where the protocol can fetch one again


class EventKind(Enum):
    """What an event means for the stream."""

    KEEP_ALIVE = "keep_alive"  # says nothing at all, and may come at any point
    PRELUDE = "prelude"  # comes before the reply itself, so the request may still be refused
    DATA = "data"
    END = "end"
    ERROR = "error"


class StreamAssembler(Protocol):
    """Follows one streamed reply, event by event, and puts it back together."""

    # An event that contains none of these byte strings cannot end the stream and needs no rewriting, so it can be
    # relayed at once and fed in later.
    signs: tuple[bytes, ...]

    @property
    def finished(self) -> bool:
        """Whether the model has said that its reply is over, even if the closing event has not come."""

    def feed(self, event: Event) -> tuple[EventKind, bytes]:
        """Take in the next event. Return its kind, and the bytes to relay for it."""

    def reply(self) -> Reply:
        """The reply that the events so far add up to."""

    def failure(self, error: ProxyError) -> bytes:
        """The event that ends this stream in an error."""


class ProtocolAdapter(ABC):
    """One client protocol. A method has a body here when most protocols agree on it."""

    name: str
    field: str  # the body's field that holds the list of messages
    system_field: str | None = None  # one that may hold the first system message, outside that list
    summary_is_message = True  # whether a summary in the system prompt adds an entry to that list
    text_type = "text"  # of a part of the user's text
    hidden_tools: "type[HiddenTools]"

    # Reading a request

    @abstractmethod
    def parse(self, body: Object) -> Request:
        """Take a request's body apart, or raise a ProxyError that names the field at fault.

        The messages are not looked into, since most of a resent history is stored already and need not be read again.
        """

    @abstractmethod
    def read(self, item: Object) -> Content:
        """What an item says. Raises ValueError for one that is not a message.

        Stored message IDs are hashes of the result. If it changes, resent histories stop matching the stored ones.
        """

    @abstractmethod
    def has_client_tools(self, body: Object) -> bool:
        """Whether the client offers any tool that it runs itself."""

    def count_messages(self, system_messages: list[Object]) -> int:
        """How many of these go into the body's list of messages, and so count towards a limit on its length."""
        return len(system_messages)

    def inherit(self, system_messages: list[Object], stored: list[Object]) -> list[Object]:
        """The system prompt of a request whose history came from the store: its own, or else the stored one."""
        return system_messages or stored

    # Editing an item

    @abstractmethod
    def shorten(self, item: Object, clip: Clip) -> Object:
        """The item with its long texts clipped. Its tool calls keep their IDs."""

    def shorten_other_results(self, item: Object, clip: Clip, spared: Container[str]) -> Object:
        """The item with its tool results shortened, but for those that answer the `spared` calls.

        Where each result is a message of its own, the caller passes only those that are not spared.
        """
        return self.shorten(item, clip)

    def merged(self, first: Object, second: Object) -> Object:
        """Two user messages as one."""
        return merge_messages(first, second, text_type=self.text_type)

    def without_results(self, item: Object) -> Object:
        """What the person wrote, out of a message that also answers tool calls which have been folded.

        There is nothing to remove in a protocol where a tool result is always a message of its own.
        """
        return item

    def with_placeholders(self, item: Object, placeholders: Sequence[str]) -> Object:
        """The item as a client sent it that had pruned its results. An empty placeholder leaves its result alone."""
        return {**item, "output" if "output" in item else "content": placeholders[0]}

    def only_sealed(self, item: Object) -> Object:
        """The sealed parts of a reply, without the rest. In most protocols each is an item of its own."""
        return item

    def relinked(self, items: list[Object]) -> list[Object]:
        """The items of a compressed prompt, without the parts that point at something which it lacks."""
        return items

    def prepend(self, item: Object, text: str) -> Object:
        """The user message with `text` in front of what the person wrote."""
        return with_prefix(item, text, text_type=self.text_type)

    @abstractmethod
    def without_thinking(self, item: Object) -> Object | None:
        """The item without the model's reasoning, or None if the whole item has to be left out."""

    # Calling the provider

    def place_summary(self, prompt: Prompt) -> Placed:
        """Add the summary to the prompt's system messages, or to its items.

        Many chat templates show the model only one system message, and skip or refuse any other. So there are these
        placements, whose names checkpoints store:

        - "system", "developer": a message of its own in that role, after the client's.
        - "joined": one message that holds the client's leading ones and then the summary.
        - "merged": the end of the last system message.
        - "user": the start of the first user message.
        """
        system_messages, items, summary = prompt.system_messages, prompt.items, prompt.summary
        if summary is None:
            return Placed(system_messages, items)
        end = len(system_messages)
        if prompt.placement == "user":
            # Some chat templates insist that roles alternate, so two user messages in a row must be avoided.
            if items and items[0].get("role") == "user":
                first = with_prefix(items[0], summary + "\n\n", text_type=self.text_type)
                return Placed(system_messages, [first, *items[1:]], end)
            return Placed(system_messages, [{"role": "user", "content": summary}, *items], end, stands_alone=True)
        if prompt.placement == "joined":
            position = list(map(is_words, system_messages)).index(True)
            return Placed(_joined(system_messages, summary, self.text_type), items, position)
        if prompt.placement == "merged" and system_messages:
            last = with_suffix(system_messages[-1], summary, text_type=self.text_type)
            return Placed([*system_messages[:-1], last], items, end - 1)
        role = "developer" if prompt.placement == "developer" else "system"
        return Placed([*system_messages, {"role": role, "content": summary}], items, end, stands_alone=True)

    @abstractmethod
    def assemble(self, request: Request, prompt: Prompt) -> Object:
        """The body for the provider: the client's own, with the prompt in place of its messages."""

    def question(self, messages: list[Object], max_tokens: int) -> Object:
        """The body of a request whose messages each have a role and a string. The caller adds the model."""
        return {"messages": messages, "max_tokens": max_tokens}

    @abstractmethod
    def reply(self, body: Object, request: Request | None) -> Reply:
        """Read an answer that was not streamed. `request` is None when the proxy itself asked."""

    @abstractmethod
    def assembler(self, request: Request) -> StreamAssembler:
        """A new assembler for the streamed answer to this request."""

    def error(self, error: ProxyError) -> Object:
        """The body of an error response, in the shape that this protocol's SDKs expect."""
        return openai_error(error)

    # Exporting and importing

    def export(self, system_messages: list[Object], items: list[Object]) -> Object:
        """A conversation as a JSON document, with its items under "messages"."""
        document: Object = {"protocol": self.name}
        unlisted = len(system_messages) - self.count_messages(system_messages)
        if self.system_field and unlisted:
            document[self.system_field] = system_messages[0]["content"]
        return {**document, "messages": system_messages[unlisted:] + items}

    def from_export(self, document: Object) -> Request:
        """Read a document in the form that `export` writes, with the same checks as a request."""
        body = {"model": EXPORT_MODEL, self.field: document.get("messages"), "tools": document.get("tools")}
        if self.system_field:
            body[self.system_field] = document.get(self.system_field)
        return self.parse(body)


def is_words(message: Object) -> bool:
    """Whether a leading item is a message. Responses also gives a role to a list of tools."""
    return message.get("type") in (None, "message", INSTRUCTIONS)


def _joined(system_messages: list[Object], summary: str, text_type: str) -> list[Object]:
    """The one message stands where the first did, and has its role."""
    messages = list(filter(is_words, system_messages))
    first = messages[0]
    content = reduce(partial(merge_messages, text_type=text_type), messages).get("content")
    joined = with_suffix({**first, "content": content}, summary, text_type=text_type)
    if first.get("type") == INSTRUCTIONS:  # which is a string
        texts = (as_text(as_object(part).get("text", part)) for part in as_parts(joined["content"]))
        joined["content"] = "\n\n".join(filter(None, texts))
    return [joined if one is first else one for one in system_messages if one is first or not is_words(one)]


# The proxy's own errors, in the shapes that OpenAI's and Anthropic's SDKs expect


def openai_error(error: ProxyError) -> Object:
    general_type = "invalid_request_error" if error.status < 500 else "server_error"
    error_type = _OPENAI_TYPES.get(error.status, general_type)
    return {"error": {"message": error.message, "type": error_type, "param": error.param, "code": error.code}}


def anthropic_error(error: ProxyError) -> Object:
    general_type = "invalid_request_error" if error.status < 500 else "api_error"
    error_type = _ANTHROPIC_TYPES.get(error.status, general_type)
    return {"type": "error", "error": {"type": error_type, "message": error.message, "code": error.code}}


# The fields of a body that the protocols share. Only what the proxy itself relies on is checked


def model_of(body: Object) -> str:
    return check_name("model", body.get("model"))


def items_of(body: Object, field: str, *, may_be_empty: bool = False) -> list[Object]:
    """The list of messages in `field`. Each is checked to be an object, and no more."""
    items = body.get(field)
    if items is None and not may_be_empty:
        raise invalid(field, "is required")
    if not isinstance(items, list) or (not items and not may_be_empty):
        raise invalid(field, "must be a list of at least one message")
    check_length(field, len(items))

    # Collecting the types takes no Python loop, which matters for a history of thousands of messages.
    if set(map(type, items)) - {dict}:
        index = next(index for index, item in enumerate(items) if not isinstance(item, dict))
        raise invalid(f"{field}[{index}]", "must be an object")
    return items


def check_length(field: str, messages: int) -> None:
    if messages > MAX_MESSAGES:
        raise invalid(field, f"holds {messages:,} messages, and the limit is {MAX_MESSAGES:,}")


def count_system_messages(items: list[Object]) -> int:
    """How many system messages the list starts with. Any later one is part of the conversation."""
    for index, item in enumerate(items):
        if item.get("role") not in _SYSTEM_ROLES:
            return index
    return len(items)


def max_tokens_of(body: Object, *fields: str) -> int | None:
    """The limit on the reply's length, from the first of these fields that sets one.

    Zero and negative values mean "no limit" to some local servers, so they are passed on and reserve nothing.
    """
    limit = None
    for name in fields:
        value = body.get(name)
        if value is None:
            continue
        if not _is_whole_number(value):
            raise invalid(name, "must be a whole number")
        if limit is None and value > 0:
            limit = int(value)
    return limit


def _is_whole_number(value: Any) -> bool:
    """100.0 is one. `true` is not, although Python takes it for an integer."""
    if isinstance(value, float):
        return value.is_integer()
    return isinstance(value, int) and not isinstance(value, bool)


def stream_of(body: Object) -> bool:
    stream = body.get("stream")
    if stream is not None and not isinstance(stream, bool):
        raise invalid("stream", "must be true or false")
    return bool(stream)


def tools_of(body: Object, *fields: str) -> list[Any]:
    """The values of those fields that are set. They are only measured, so their shape does not matter."""
    return [body[field] for field in fields if body.get(field)]


def is_json_mode(response_format: Any) -> bool:
    return isinstance(response_format, dict) and response_format.get("type") == "json_object"


def asks_for_one_value(body: Object) -> bool:
    """Whether the reply's text has to be JSON, with or without a schema, in any protocol."""
    formats = [body.get("response_format"), body.get("output_format")]
    formats += [as_object(body.get(field)).get("format") for field in ("text", "output_config")]
    return any(as_object(one).get("type") in ("json_object", "json_schema") for one in formats)
