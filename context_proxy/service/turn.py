"""A request on its way through the service."""

from dataclasses import dataclass, field
from typing import Protocol

from context_proxy.engine.ledger import RequestRecord
from context_proxy.history.content import Content
from context_proxy.history.messages import Message
from context_proxy.history.resolving import IncomingMessages, ResolvedHistory
from context_proxy.planning.budget import Limits
from context_proxy.planning.checkpoint import Checkpoint
from context_proxy.protocols.adapter import ProtocolAdapter, Request
from context_proxy.providers.profile import ModelProfile
from context_proxy.providers.upstream import Caller, Headers, Target
from context_proxy.service.conversations import Live
from context_proxy.store.leases import Lease
from context_proxy.telemetry.observer import RequestTrace
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object


class ResponseWriter(Protocol):
    """The way back to the client."""

    async def start(self, status: int, headers: Headers, length: int | None) -> None: ...

    async def write(self, data: bytes, last: bool) -> None: ...


@dataclass(slots=True)
class Call:
    caller: Caller
    adapter: ProtocolAdapter
    body: bytes
    trace: RequestTrace
    dry: bool = False  # call no provider and store nothing


@dataclass(slots=True)
class Turn:
    """A call whose history is known."""

    call: Call
    request: Request
    live: Live
    sent: IncomingMessages
    reading: ResolvedHistory
    system_messages: list[Object]
    needs_store: bool  # the client has no copy of this history, so a turn that is not stored is lost
    lease: Lease | None = None
    warnings: list[str] = field(default_factory=list)
    waited: float = 0.0  # seconds spent on summaries so far

    @property
    def path(self) -> list[Message]:
        return self.reading.path

    @property
    def preamble(self) -> bytes:
        return jsonio.dumps(self.system_messages) if self.system_messages else b""

    def item(self, index: int) -> Object:
        """The message as this request spelt it. A restored one loses its cache marks: only four may be sent."""
        restored = self.reading.restored
        return (
            self.sent.items[index - restored]
            if index >= restored
            else self.call.adapter.unmarked(self.path[index].item())
        )

    def read(self, node: Message) -> Content:
        return self.call.adapter.read(node.item())


@dataclass(slots=True)
class Plan:
    """A turn laid out for one target."""

    target: Target
    knowledge: ModelProfile
    limits: Limits
    before: RequestRecord | None  # the request that this one follows
    previous: Checkpoint
    layout: Checkpoint
    body: Object
    fixed: int  # tokens of the system messages and tools
    forwarded: int
    max_tokens: int | None = None  # as it was sent

    @property
    def original(self) -> int:
        return self.fixed + self.layout.original

    @property
    def action(self) -> str:
        return "degraded" if self.layout.degraded else "compressed" if self.layout.altered else "none"

    @property
    def compression(self) -> bool:
        now, then = self.layout, self.previous
        return now.altered and (now.cut, now.shortened, now.spans) != (then.cut, then.shortened, then.spans)
