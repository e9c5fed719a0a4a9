"""What a protocol must do for *hidden tools*: those that the proxy offers and answers itself, unseen by the client.

The model may call them several times before it answers. Each of its replies is a *round*. The client gets one reply,
joined from all the rounds, without the hidden calls.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

from context_proxy.errors import ProxyError
from context_proxy.protocols import sse
from context_proxy.protocols.base import EventKind, Reply, Request, StreamAssembler, Usage
from context_proxy.protocols.functions import problem_with
from context_proxy.text.jsonio import Object, as_count, as_object, as_objects

T = TypeVar("T")


class Tool(NamedTuple):
    name: str
    description: str
    parameters: Object  # a JSON schema


class Result(NamedTuple):
    call_id: str
    text: str


class Hidden(NamedTuple):
    """Which calls of a reply the proxy answers."""

    names: frozenset[str] = frozenset()  # of its own tools
    # The schemas of the client's functions that the model was not shown. A call that does not fit its own is hidden.
    unloaded: Mapping[str, Any] = {}
    client_tools: Any = None  # the request's `tools`, if not all of them were forwarded
    is_every_call: bool = False

    def by_round(self, rounds: Sequence[T]) -> "list[tuple[T, Hidden]]":
        """A round that had a call for the client would have been the last."""
        return [(one, self if place == len(rounds) else EVERY_CALL) for place, one in enumerate(rounds, 1)]

    def has(self, name: Any, arguments: Any) -> bool:
        if self.is_every_call or not isinstance(name, str):
            return self.is_every_call
        return name in self.names or (name in self.unloaded and bool(problem_with(arguments, self.unloaded[name])))


EVERY_CALL = Hidden(is_every_call=True)


class HiddenTools(ABC):
    """Those of one protocol. It holds no state, and never changes what it is given."""

    no_call: ClassVar[Any] = "none"  # the `tool_choice` that allows none

    def __init__(self, hidden: Hidden | None = None) -> None:
        """`hidden` is needed only for a reply."""
        self.hidden = hidden or Hidden()

    # The request

    def can_offer(self, name: str, body: Object) -> bool:
        """Not where the client has a tool of this name. A protocol may have further reasons."""
        return has_room_for(name, body.get("tools"))

    @abstractmethod
    def definition(self, tool: Tool) -> Object:
        """The entry for the body's `tools`."""

    def forces_a_call(self, body: Object) -> bool:
        """Whether the body's `tool_choice` forbids a reply with no call."""
        choice = body.get("tool_choice")
        if not isinstance(choice, dict):
            return choice in ("required", "any")  # the second is Mistral's
        if choice.get("type") == "allowed_tools":
            return as_object(choice.get("allowed_tools", choice)).get("mode") == "required"
        return choice.get("type") not in ("auto", "none")

    def offered_in(self, body: Object, definitions: Sequence[Object], *, must_answer: bool) -> Object:
        """The body with these tools after the client's. With `must_answer`, the model cannot call them again."""
        if must_answer and self.forces_a_call(body):
            return body  # the client counts on a call, so its own tools are the only ones left
        offered = {**body, "tools": [*(body.get("tools") or ()), *definitions]}
        if must_answer:
            offered["tool_choice"] = self.no_call
        return offered

    @abstractmethod
    def result_items(self, results: Sequence[Result]) -> list[Object]:
        """The items that answer one round's calls."""

    def before_results(self, hidden: list[Object], item: Object) -> list[Object]:
        """The `hidden` result items, and then the client's `item`, which answers other calls of the same reply."""
        return [*hidden, item]

    # The reply

    @abstractmethod
    def joined_reply(self, rounds: Sequence[Reply]) -> Reply:
        """The reply as the client has it, and will send it back, whether it was streamed or not."""

    @abstractmethod
    def joined_body(self, rounds: Sequence[Object]) -> Object:
        """The same as a response's body, from those of the rounds."""

    @abstractmethod
    def assembler(self, request: Request, previous: Any) -> "RoundAssembler":
        """`previous` is the assembler of the round before, or None for the first."""


class RoundAssembler(ABC):
    """A `StreamAssembler` for one attempt at a round, whose `feed` returns the bytes of the joined stream.

    Those may be none. For the last event they are all the closing events, as they should be if this round is the last.
    The protocol's `plain` assembler sees every event as the provider sent it, so `reply` is the round's own.

    The first round starts out *verbatim*: its events go to the client as they came, and only the few that could begin a
    call are looked into. That ends at the first hidden call. From there on, and in every later round, each event is
    rewritten, and the closing events are held back, since another round may follow.

    An assembler starts from where that of the round before stopped, and never changes that one. So an attempt can be
    dropped.
    """

    def __init__(self, plain: StreamAssembler, *, is_first: bool) -> None:
        self.plain = plain
        self.signs = plain.signs
        self._is_first = is_first
        self._is_verbatim = is_first

    @property
    def finished(self) -> bool:
        return self.plain.finished

    def reply(self) -> Reply:
        return self.plain.reply()

    def failure(self, error: ProxyError) -> bytes:
        return self.plain.failure(error)

    def feed(self, event: sse.Event) -> tuple[EventKind, bytes]:
        kind, raw = self.plain.feed(event)
        if kind is EventKind.DATA and not self.may_change(raw):
            return kind, raw
        payload = event.payload(exact=True)
        if payload is not None:
            return kind, self._rewrite(kind, payload, raw)
        if kind is EventKind.END:
            return kind, self._closing(raw)
        # Data that cannot be read may be a part of a hidden call.
        return kind, raw if self._is_verbatim or kind is EventKind.KEEP_ALIVE else b""

    def close(self) -> bytes:
        """The closing events of a stream that stopped without its last event, after the model had finished."""
        return self._closing(b"")

    @abstractmethod
    def may_change(self, chunk: bytes) -> bool:
        """If not, and if they have none of the `signs`, these events can be relayed at once and fed to `plain`."""

    @abstractmethod
    def _rewrite(self, kind: EventKind, payload: Object, raw: bytes) -> bytes:
        """The client's bytes for one event. `payload` may be changed in place."""

    def _closing(self, last_event: bytes) -> bytes:
        """Whatever was held back, and then the stream's last event."""
        return last_event


class StreamJoiner:
    """Makes one stream for the client out of the streams of several rounds."""

    def __init__(self, request: Request, tools: HiddenTools) -> None:
        self.tools = tools  # those of the current round
        self._request = request
        self._previous: RoundAssembler | None = None
        self._latest = tools.assembler(request, None)

    def assembler(self) -> StreamAssembler:
        """For an attempt at the current round. An attempt that is refused is dropped, and leaves no mark."""
        self._latest = self.tools.assembler(self._request, self._previous)
        return self._latest

    def next_round(self) -> None:
        """The latest assembler's stream is over, and its closing events will not be sent."""
        self._previous = self._latest

    def failure(self, error: ProxyError) -> bytes:
        """The event that ends the client's stream in an error, during a round or between two."""
        return self._latest.failure(error)


class Indexes:
    """Renumbers one round's blocks or items, so that they follow the earlier rounds' and skip the hidden ones."""

    def __init__(self, previous: "Indexes | None") -> None:
        self.hidden: set[int] = set()
        self._start: int = previous._end if previous else 0
        self._end: int = self._start

    def for_client(self, index: int) -> int:
        shown = self._start + index - sum(hidden < index for hidden in self.hidden)
        self._end = max(self._end, shown + 1)
        return shown


def has_room_for(name: str, tools: Any) -> bool:
    """Whether a tool of this name can be added to a body's `tools`: a list without that name at any depth, or null."""
    if not isinstance(tools, list | None):
        return False
    unseen = as_objects(tools)
    while unseen:
        tool = unseen.pop()
        if as_object(tool.get("function") or tool.get("custom") or tool).get("name") == name:
            return False
        unseen += as_objects(tool.get("tools"))  # those of a namespace
    return True


def joined_usage(rounds: Sequence[Reply]) -> Usage:
    """The last round's input, since agents size their context from it, and the output of all."""
    usages = [reply.usage for reply in rounds if reply.usage != Usage()]
    if not usages:
        return Usage()
    return usages[-1]._replace(completion=_sum([usage.completion for usage in usages]))


def joined_usage_object(reported: Sequence[Any], *, output: str) -> Object:
    """The same for the provider's own `usage` objects. `output` is their field for the output tokens."""
    usages = [usage for usage in map(as_object, reported) if usage]
    if not usages:
        return {}
    last = usages[-1]
    usage = dict(last)
    for field in (output, f"{output}_details", "reasoning_tokens", "server_tool_use", "cost", "cost_details"):
        total = _sum([each.get(field) for each in usages])
        if total is not None:
            usage[field] = total
    if as_count(last.get("total_tokens")) is not None:
        usage["total_tokens"] += sum(as_count(each.get(output)) or 0 for each in usages[:-1])
    return usage


def _sum(values: list[Any], *, depth: int = 1) -> Any:
    """Of numbers, or of objects of numbers field by field. Of anything else, the last that is not null."""
    given = [value for value in values if value is not None]
    if not given:
        return None
    if all(type(value) in (int, float) for value in given):
        return sum(given)
    if depth and all(isinstance(value, dict) for value in given):
        fields = dict.fromkeys(field for value in given for field in value)
        return {field: _sum([value.get(field) for value in given], depth=depth - 1) for field in fields}
    return given[-1]
