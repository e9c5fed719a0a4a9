"""A client's connection: its deadlines, a client that leaves, and a shutdown that cuts its request short.

uvicorn has no deadline for a request's head, nor for reading its reply. A connection that misses one is broken off. To
its request, that is a client that has left.
"""

import asyncio
import math
from collections.abc import Callable, Mapping
from typing import Any, cast

from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from context_proxy.errors import ProxyError, shutting_down
from context_proxy.telemetry.logs import DegradedMode, Observer
from context_proxy.web.replies import error_response

UNREAD_SECONDS = 60.0  # in which a client takes none of what waits for it
_LOOK_SECONDS = 0.5
_LAST_WORDS_SECONDS = 2  # a client that has stopped reading must not keep the process alive
_SMALL_REPLY_BYTES = 2**16
_PEER_KEY = "context_proxy.peer"


class Peer:
    """What a request knows of its client. Through ASGI alone, it would take a task and a timer to find that out."""

    has_sent_all = False  # so one `receive` gives the rest of the body at once
    has_left = False
    unread_seconds = math.inf
    cycle: RequestResponseCycle | None = None
    _on_leaving: Callable[[], None] | None = None

    def __init__(self, keep_reading: Callable[[], None]) -> None:
        self._keep_reading = keep_reading

    def limit_unread(self, seconds: float) -> None:
        """Shorten the time for which it may leave its reply unread."""
        self.unread_seconds = seconds

    def send_head_with_body(self, length: int) -> None:
        """For a whole reply. Each write is a packet of its own, and wakes the client."""
        if self.cycle and self.cycle.scope["method"] == "POST" and 0 < length <= _SMALL_REPLY_BYTES:
            self.cycle.transport = cast(asyncio.Transport, _HeldHead(self.cycle))

    def watch(self, on_leaving: Callable[[], None] | None) -> None:
        """Call this function if it leaves, in place of any earlier one."""
        self._on_leaving = on_leaving
        if on_leaving and self.has_left:
            asyncio.get_running_loop().call_soon(self.note_leaving)
        elif on_leaving:
            self._keep_reading()  # a large body pauses the reading, and then nothing would notice

    def note_end_of_request(self) -> None:
        self.has_sent_all = True
        self.watch(self._on_leaving)

    def note_leaving(self) -> None:
        self.has_left = True
        if self._on_leaving:
            self._on_leaving()


class _HeldHead:
    """Stands in for a reply's transport until uvicorn has written its head, and then the start of its body."""

    def __init__(self, cycle: RequestResponseCycle) -> None:
        self.close, self.is_closing = cycle.transport.close, cycle.transport.is_closing
        self._cycle, self._transport = cycle, cycle.transport
        self._head = b""

    def write(self, data: bytes) -> None:
        if not self._head:
            self._head = data
            return
        self._cycle.transport = self._transport
        self._transport.write(self._head + data)


def peer_of(scope: Mapping[str, Any]) -> Peer:
    return scope.get(_PEER_KEY) or Peer(keep_reading=lambda: None)


class Connection(HttpToolsProtocol):
    _peer: Peer | None = None  # of the latest request
    _head_timer: asyncio.TimerHandle | None = None
    _reading_timer: asyncio.TimerHandle | None = None
    _unread_bytes = math.inf  # at the last look
    _last_read = 0.0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect_head()

    def data_received(self, data: bytes) -> None:
        """Any byte stops uvicorn's idle timer: one of half a head too, or of a body that has been refused."""
        super().data_received(data)
        if self.cycle is None or self.cycle.response_complete:
            self._expect_head()

    def on_headers_complete(self) -> None:
        if self._head_timer:
            self._head_timer.cancel()
            self._head_timer = None
        self._peer = cast(Scope, self.scope)[_PEER_KEY] = Peer(self.flow.resume_reading)
        super().on_headers_complete()
        self._peer.cycle = self.cycle

    def on_message_complete(self) -> None:
        super().on_message_complete()
        if self._peer:
            self._peer.note_end_of_request()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._expect_reading()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._unread_bytes = math.inf

    def on_response_complete(self) -> None:
        """Closing a connection would wait for the end of its reply to be read."""
        if self.transport.get_write_buffer_size():
            self._expect_reading()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        for timer in filter(None, (self._head_timer, self._reading_timer)):
            timer.cancel()
        super().connection_lost(exc)
        if self._peer:
            self._peer.note_leaving()

    def _expect_head(self) -> None:
        if not self._head_timer:
            self._head_timer = self.loop.call_later(self.timeout_keep_alive, self.transport.close)

    def _expect_reading(self) -> None:
        if not self._reading_timer:
            self._unread_bytes = math.inf
            self._reading_timer = self.loop.call_later(_LOOK_SECONDS, self._look)

    def _look(self) -> None:
        self._reading_timer = None
        unread, now = self.transport.get_write_buffer_size(), self.loop.time()
        if not unread:
            return
        if unread < self._unread_bytes:
            self._last_read = now
        self._unread_bytes = unread
        if now - self._last_read >= min(peer_of(self.scope or {}).unread_seconds, UNREAD_SECONDS):
            self.transport.abort()
        else:
            self._reading_timer = self.loop.call_later(_LOOK_SECONDS, self._look)


# Shutdown


def report_cut_short(observer: Observer, route: str = "") -> ProxyError:
    observer.degraded(DegradedMode.CUT_SHORT, route, "A request outlasted server.drain_seconds.")
    return shutting_down()


async def wait_for_cancelled() -> None:
    """Gives the cancelled requests time to send their errors and to let go of the store."""
    cancelled = [task for task in asyncio.all_tasks() if task.cancelling()]
    if cancelled:
        await asyncio.wait(cancelled, timeout=_LAST_WORDS_SECONDS)


class RefuseCancelled:
    """Middleware for the endpoints that do not answer for their own failures.

    The server cancels the requests that outlast `server.drain_seconds`, and shuts the application down straight after.
    One that has had no reply gets a 503, which its client can retry on another replica. A model's stream gets an error
    event, from the gateway.
    """

    def __init__(self, app: ASGIApp, observer: Observer) -> None:
        self._app = app
        self._observer = observer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_started = False

        async def note(message: Message) -> None:
            nonlocal has_started
            has_started = True
            await send(message)

        try:
            await self._app(scope, receive, note)
        except asyncio.CancelledError:
            if has_started or scope["type"] != "http":
                raise
            await error_response(scope, report_cut_short(self._observer))(scope, receive, send)
