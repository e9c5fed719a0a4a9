"""What a protocol must do for a tool that the proxy offers and answers itself, unseen by the client.

The model may call that tool several times before it answers. Each of its replies is a *round*. The client gets one
reply, joined from all the rounds, without the calls to that tool.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from context_proxy.errors import ProxyError
from context_proxy.protocols.base import Reply, Request, StreamAssembler
from context_proxy.text.jsonio import Object, as_object, as_objects


class Tool(NamedTuple):
    name: str
    description: str
    parameters: Object  # a JSON schema


class Result(NamedTuple):
    call_id: str
    text: str


class StreamJoiner(Protocol):
    """Makes one stream for the client out of the streams of several rounds."""

    def assembler(self) -> StreamAssembler:
        """For an attempt at the current round. An attempt that is refused is dropped, and leaves no mark.

        Its `reply` is the round's own, as the provider gave it. Its `feed` returns the bytes for the client, which may
        be none. For the last event they are all the closing events, as they should be if this round is the last.
        """

    def next_round(self) -> None:
        """The latest assembler's stream is over, and its closing events will not be sent."""

    def failure(self, error: ProxyError) -> bytes:
        """The event that ends the client's stream in an error, during a round or between two."""


class OwnTool(ABC):
    """One tool, in one protocol. It holds no state, and never changes what it is given."""

    def __init__(self, tool: Tool) -> None:
        self.tool = tool

    # The request

    @abstractmethod
    def has_function_tools(self, body: Object) -> bool:
        """Whether the client offers any tool that it runs itself."""

    @abstractmethod
    def can_offer(self, body: Object) -> bool:
        """Not where several replies are asked for, or where the client has a tool of this name."""

    @abstractmethod
    def definition(self) -> Object:
        """The entry for the body's `tools`."""

    @abstractmethod
    def forces_a_call(self, body: Object) -> bool:
        """Whether the body's `tool_choice` forbids a reply with no call."""

    @abstractmethod
    def forbidding_calls(self, body: Object) -> Object:
        """The body with a `tool_choice` that allows no call."""

    @abstractmethod
    def result_items(self, results: Sequence[Result]) -> list[Object]:
        """The items that answer one round's calls."""

    def before_results(self, own: list[Object], item: Object) -> list[Object]:
        """`own` result items, and then the client's `item`, which answers other calls of the same reply."""
        return [*own, item]

    # The reply

    @abstractmethod
    def joined_reply(self, rounds: Sequence[Reply]) -> Reply:
        """The reply as the client has it, and will send it back, whether it was streamed or not."""

    @abstractmethod
    def joined_body(self, rounds: Sequence[Object]) -> Object:
        """The same as a response's body, from those of the rounds."""

    @abstractmethod
    def joiner(self, request: Request) -> StreamJoiner: ...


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
