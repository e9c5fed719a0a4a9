"""The way back to the client: its headers, a whole reply, and relaying a provider's stream event by event.

A stream has three stages. Until the reply begins, events are held back, because the provider may still refuse the
request and it can then be sent again unseen. Once it has begun, each event is passed on as it comes, and nothing is
retried. The closing event is held back until the turn is stored, so a client that has seen it has lost nothing.

Keep-alives are not the start of a reply. If they go on for long, they are passed on, so that the client does not time
out, and the request can be sent again all the same.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Protocol

from msgspec import Struct

from context_proxy import size_limits
from context_proxy.errors import UpstreamError
from context_proxy.prompt.draft import Draft
from context_proxy.protocols import sse
from context_proxy.protocols.base import EventKind, ProtocolAdapter, StreamAssembler
from context_proxy.protocols.hidden_tool import RoundAssembler
from context_proxy.providers.upstream import Caller, Headers, UpstreamResponse
from context_proxy.telemetry.logs import RequestTrace
from context_proxy.text import jsonio

# Passing a keep-alive on fixes the response's headers, which a retry would change. Most refusals come sooner than this.
KEEP_ALIVE_HOLD_SECONDS = 2.0
_MOST_UNREAD_CHUNKS = 256
_LAST_KINDS = (EventKind.END, EventKind.ERROR)


class ClientRequest(Struct, frozen=True):
    caller: Caller
    adapter: ProtocolAdapter
    body: bytes
    trace: RequestTrace
    limit_unread: Callable[[float], None] | None = None  # sets the seconds for which it may leave its reply unread


class ResponseWriter(Protocol):
    @property
    def started(self) -> bool:
        """Whether the status and headers have gone out."""

    async def start(self, status: int, headers: Headers, length: int | None) -> None: ...

    async def write(self, data: bytes, last: bool) -> None: ...


def context_headers(draft: Draft, warnings: list[str]) -> Headers:
    history = draft.turn.history
    headers = [
        ("x-context-action", draft.action),
        ("x-context-original-tokens", str(draft.original_tokens)),
        ("x-context-forwarded-tokens", str(draft.forwarded_tokens)),
        ("x-context-restored", str(history.restored - history.superseded)),
    ]
    if warnings:
        headers.append(("x-context-warning", ", ".join(warnings)))
    return headers


async def start_stream(writer: ResponseWriter, response: UpstreamResponse, headers: Headers) -> None:
    """It has started already if keep-alives were passed on."""
    if writer.started:
        return
    if "x-accel-buffering" not in dict(response.headers):
        headers = [("x-accel-buffering", "no"), *headers]  # or nginx would hold the events back
    await writer.start(200, [*response.headers, *headers], None)


async def send_whole(
    writer: ResponseWriter, adapter: ProtocolAdapter, response: UpstreamResponse, headers: Headers
) -> None:
    body = response.body
    if response.error:
        body = jsonio.dumps(adapter.error(response.error))
        headers = [("content-type", "application/json"), *headers]
    await writer.start(response.status, [*response.headers, *headers], len(body))
    await writer.write(body, last=True)


class Relay:
    def __init__(self, chunks: AsyncIterator[bytes], assembler: StreamAssembler) -> None:
        self.ending: bytes | None = None  # the closing event, once the stream is over
        self.error: bytes | None = None  # the data of that event, if it is the provider's error
        self._chunks = chunks
        self._assembler = assembler
        self._round = (
            assembler if isinstance(assembler, RoundAssembler) else None
        )  # it may hold events back, or drop them
        self._reader = sse.Reader()
        self._has_begun = False
        self._size = 0
        self._held: list[tuple[EventKind, bytes]] = []  # read, but not yet passed on
        self._unread: list[bytes] = []  # passed on, but not yet read: doing that in one go costs a fraction

    @property
    def refusal(self) -> bytes | None:
        """An error that came before the reply began."""
        return None if self._has_begun else self.error

    def assembled(self) -> StreamAssembler:
        """The assembler, once it has seen all that was passed on."""
        if self._unread:
            plain = self._round.plain if self._round else self._assembler
            for event in self._reader.feed(b"".join(self._unread)):
                plain.feed(event)
            self._unread.clear()
        return self._assembler

    async def open(self, pass_on_keep_alives: Callable[[bytes], Awaitable[None]]) -> None:
        """Read until the reply begins or the stream ends."""
        hold_until = time.monotonic() + KEEP_ALIVE_HOLD_SECONDS
        while not self._has_begun and self.ending is None:
            if not any(kind is EventKind.KEEP_ALIVE for kind, _ in self._held):
                self._read(await self._next_chunk())
                continue
            reading = asyncio.ensure_future(self._next_chunk())
            try:
                await asyncio.wait([reading], timeout=max(0, hold_until - time.monotonic()))
                if time.monotonic() >= hold_until:
                    await pass_on_keep_alives(self._release_keep_alives())
                self._read(await reading)
            finally:
                reading.cancel()
                await asyncio.wait([reading])  # the stream cannot be closed while a read is pending

    async def take(self) -> bytes:
        """The next events; empty once only `ending` is left. Raises UpstreamError if the stream breaks."""
        while not self._held and self.ending is None:
            try:
                chunk = self._counted(await anext(self._chunks, None))
            except UpstreamError:
                self.assembled()  # the event that reports the failure has to follow on from all that was passed on
                raise
            if chunk and self._is_plain(chunk):
                self._unread.append(chunk)
                return chunk
            self._read(chunk)
        held, self._held = self._held, []
        return b"".join(raw for _, raw in held)

    async def _next_chunk(self) -> bytes | None:
        return self._counted(await anext(self._chunks, None))

    def _counted(self, chunk: bytes | None) -> bytes | None:
        """The reply is kept until it can be stored, so a stream that never ends would fill the memory."""
        self._size += len(chunk or b"")
        if self._size > size_limits.MAX_STREAM_BYTES:
            raise sse.broken_stream(f"it is over {size_limits.MAX_STREAM_BYTES / 2**20:g} MB")
        return chunk

    def _release_keep_alives(self) -> bytes:
        keep_alives = b"".join(raw for kind, raw in self._held if kind is EventKind.KEEP_ALIVE)
        self._held = [(kind, raw) for kind, raw in self._held if kind is not EventKind.KEEP_ALIVE]
        return keep_alives

    def _is_plain(self, chunk: bytes) -> bool:
        """Whether a chunk is whole events that cannot end the stream or be changed, and so need not be read yet."""
        is_whole = self._reader.is_empty and chunk.endswith(b"\n\n") and not chunk.endswith((b"\n\n\n", b"\r\n\n"))
        has_room = len(self._unread) < _MOST_UNREAD_CHUNKS
        if not is_whole or not has_room or any(map(chunk.__contains__, self._assembler.signs)):
            return False
        return not (self._round and self._round.may_change(chunk))

    def _read(self, chunk: bytes | None) -> None:
        """None is the end of the stream."""
        assembler = self.assembled()
        if chunk is None:
            self._finish()
            return
        for event in self._reader.feed(chunk):
            kind, raw = assembler.feed(event)
            if kind in _LAST_KINDS:
                self.ending = raw
                self.error = event.data if kind is EventKind.ERROR else None
                return
            if kind is EventKind.DATA and not self._has_begun and not sse.only_announces(event):
                self._has_begun = True
            if raw:
                self._held.append((kind, raw))

    def _finish(self) -> None:
        """Some servers close with no blank line, or no closing event. That is an end only if the model said so."""
        rest = self._reader.finish()
        if rest and rest.raw.strip():
            rest = rest._replace(raw=rest.raw + b"\n\n")
        kind, raw = self._assembler.feed(rest) if rest else (EventKind.DATA, b"")
        if kind not in _LAST_KINDS and not self._assembler.finished:
            raise sse.broken_stream("it ended before the model had finished")
        if kind not in _LAST_KINDS and self._round:
            raw += self._round.close()
        self.ending = raw
        self.error = rest.data if rest and kind is EventKind.ERROR else None
