"""A request on its way through the service."""

from dataclasses import dataclass, field
from typing import Protocol

from context_proxy.core import jsonio
from context_proxy.core.budget import Limits
from context_proxy.core.checkpoint import Checkpoint
from context_proxy.core.content import Content
from context_proxy.core.history import Reading, Sent
from context_proxy.core.jsonio import Object
from context_proxy.core.knowledge import Knowledge
from context_proxy.core.ledger import Entry
from context_proxy.core.nodes import Node
from context_proxy.ports.dialect import Dialect, Request
from context_proxy.ports.observer import Trace
from context_proxy.ports.upstream import Caller, Headers, Target
from context_proxy.service.conversations import Live
from context_proxy.service.leases import Lease


class Sink(Protocol):
    """The way back to the client."""

    async def start(self, status: int, headers: Headers, length: int | None) -> None: ...

    async def write(self, data: bytes, last: bool) -> None: ...


@dataclass(slots=True)
class Call:
    caller: Caller
    dialect: Dialect
    body: bytes
    trace: Trace
    dry: bool = False  # call no provider and store nothing


@dataclass(slots=True)
class Turn:
    """A call whose history is known."""

    call: Call
    request: Request
    live: Live
    sent: Sent
    reading: Reading
    leading: list[Object]
    needs_store: bool  # the client has no copy of this history, so a turn that is not stored is lost
    lease: Lease | None = None
    warnings: list[str] = field(default_factory=list)
    waited: float = 0.0  # seconds spent on summaries so far

    @property
    def path(self) -> list[Node]:
        return self.reading.path

    @property
    def preamble(self) -> bytes:
        return jsonio.dumps(self.leading) if self.leading else b""

    def item(self, index: int) -> Object:
        """The message as this request spelt it. A restored one loses its cache marks: only four may be sent."""
        restored = self.reading.restored
        return (
            self.sent.items[index - restored]
            if index >= restored
            else self.call.dialect.unmarked(self.path[index].item())
        )

    def read(self, node: Node) -> Content:
        return self.call.dialect.read(node.item())


@dataclass(slots=True)
class Plan:
    """A turn laid out for one target."""

    target: Target
    knowledge: Knowledge
    limits: Limits
    before: Entry | None  # the request that this one follows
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
