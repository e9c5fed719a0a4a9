"""A proxy with no server and a store of its own, through which the checks send their requests as a client would."""

import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from context_proxy.engine.engine import EngineCore
from context_proxy.errors import ProxyError
from context_proxy.gateway.client import ClientRequest
from context_proxy.gateway.gateway import Gateway
from context_proxy.prompt.draft import new_request_id
from context_proxy.protocols import sse
from context_proxy.protocols.base import EventKind, Reply
from context_proxy.protocols.registry import ADAPTERS
from context_proxy.providers.routes import Providers
from context_proxy.providers.upstream import Caller, Headers
from context_proxy.settings.schema import Settings
from context_proxy.store.opening import make_store
from context_proxy.telemetry.observer import DegradedMode, RequestTrace
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object, as_object, as_text

_CHAT = ADAPTERS["chat"]
_LONGEST_ERROR = 300


class RefusedError(Exception):
    def __init__(self, status: int, message: str) -> None:
        printable = "".join(character if character.isprintable() else " " for character in message[:_LONGEST_ERROR])
        super().__init__(f"{status}: {' '.join(printable.split())}")
        self.status = status


class Answer(NamedTuple):
    reply: Reply
    headers: dict[str, str]

    @property
    def text(self) -> str:
        return "".join(as_text(item.get("content")) for item in self.reply.items)


@dataclass(slots=True)
class Findings:
    """An observer that keeps the warnings, which a running proxy would log."""

    warnings: list[tuple[DegradedMode, str]] = field(default_factory=list)

    def request(self, trace: RequestTrace) -> None:
        pass

    def summarised(self, route: str, input_tokens: int, output_tokens: int, dollars: float) -> None:
        pass

    def degraded(self, kind: DegradedMode, route: str, message: str) -> None:
        self.warnings.append((kind, f"{route}: {message}" if route else message))

    def take(self) -> list[tuple[DegradedMode, str]]:
        taken, self.warnings = list(dict.fromkeys(self.warnings)), []
        return taken


class _Collector:
    """A ResponseWriter."""

    def __init__(self) -> None:
        self.started = False
        self.status = 0
        self.headers: dict[str, str] = {}
        self.pieces: list[bytes] = []

    async def start(self, status: int, headers: Headers, length: int | None) -> None:
        self.started, self.status, self.headers = True, status, dict(headers)

    async def write(self, data: bytes, last: bool) -> None:
        self.pieces.append(data)


class Session:
    """Its requests raise RefusedError."""

    def __init__(self, engine: EngineCore, providers: Providers, findings: Findings, caller: Caller) -> None:
        self.engine = engine
        self.findings = findings
        self._gateway = Gateway(engine, providers, findings)
        self._caller = caller

    async def chat(self, body: Object, conversation: str) -> Answer:
        collector = _Collector()
        with _as_refusal():
            await self._gateway.converse(self._request(body, conversation), collector)
        _raise_for_status(collector)
        reply = _read_stream(body, collector.pieces) if body.get("stream") else _CHAT.reply(_json(collector), None)
        return Answer(reply, collector.headers)

    async def forwarded(self, body: Object, conversation: str) -> Object:
        """The body that the provider would get."""
        with _as_refusal():
            return (await self._gateway.preview(self._request(body, conversation))).plan.body

    async def embed(self, body: Object) -> Object:
        collector = _Collector()
        with _as_refusal():
            await self._gateway.embed(self._request(body, ""), collector)
        _raise_for_status(collector)
        return _json(collector)

    def _request(self, body: Object, conversation: str) -> ClientRequest:
        caller = self._caller._replace(headers={"x-conversation-id": conversation, "x-context-history": "full"})
        return ClientRequest(caller, _CHAT, jsonio.dumps(body), RequestTrace(new_request_id(), _CHAT.name))


@asynccontextmanager
async def open_session(settings: Settings, providers: Providers, caller: Caller) -> AsyncIterator[Session]:
    """It closes `providers` at its end."""
    with tempfile.TemporaryDirectory(prefix="context-proxy-check-") as folder:
        findings = Findings()
        store = make_store(f"sqlite:///{folder}/store.db")
        engine = EngineCore(settings, store=store, providers=providers, observer=findings)
        async with engine.running():
            yield Session(engine, providers, findings, caller)


@contextmanager
def _as_refusal() -> Iterator[None]:
    try:
        yield
    except ProxyError as error:
        raise RefusedError(error.status, error.message) from None


def _raise_for_status(collector: _Collector) -> None:
    if collector.status != 200:
        raise RefusedError(collector.status, _message_of(b"".join(collector.pieces)))


def _json(collector: _Collector) -> Object:
    try:
        return as_object(jsonio.loads(b"".join(collector.pieces)))
    except ValueError:
        raise RefusedError(200, "The reply is not JSON.") from None


def _read_stream(body: Object, pieces: list[bytes]) -> Reply:
    assembler, splitter = _CHAT.assembler(_CHAT.parse(body)), sse.Splitter()
    for event in splitter.feed(b"".join(pieces)):
        kind, _ = assembler.feed(event)
        if kind is EventKind.ERROR:
            raise RefusedError(200, f"The stream broke: {_message_of(jsonio.dumps(sse.payload_of(event)))}")
    if not assembler.finished:
        raise RefusedError(200, "The reply is not a whole stream of events.")
    return assembler.reply()


def _message_of(error: bytes) -> str:
    try:
        message = as_text(as_object(as_object(jsonio.loads(error)).get("error")).get("message"))
    except ValueError:
        message = ""
    return message or error.decode("utf-8", "replace")
