"""Reads requests' bodies, and bounds the memory that they take together.

A body passes through two budgets. While it arrives, it is charged to the first for the bytes that have really come, so
a client that declares much and sends little holds little. Nothing waits for that budget: half-read bodies would wait
for each other. Once the body is whole, its cost is known, and it waits for room in the second. That one covers the
parsed body and every copy of it until the request ends, and no client can hold it by uploading slowly. What the request
brings back from the store is added to it: see concurrency/in_flight.py. A compressed body counts as what it decodes to.
"""

import asyncio
import random
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Mapping
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from context_proxy import limits
from context_proxy.concurrency.budget import ByteBudget, Claim
from context_proxy.concurrency.in_flight import LARGEST_IN_BUDGET, Room, room_for
from context_proxy.concurrency.tasks import run_heavy
from context_proxy.errors import ProxyError
from context_proxy.providers.upstream import Caller
from context_proxy.settings.schema import Server
from context_proxy.telemetry.observer import DegradedMode, Observer
from context_proxy.text import json_size
from context_proxy.web import encodings
from context_proxy.web.access import Access

SILENCE_SECONDS = 60.0  # before each part of a body
UPLOAD_SECONDS = 600.0  # for a whole body, which is 64 MB at under 1 Mbit/s
_BYTES_PER_MB = 2**20
_BYTES_PER_VALUE = 32  # a parsed value costs at worst as much memory as this many bytes of text
_UNWEIGHED_BYTES = 4096
# One character beyond U+FFFF, such as an emoji, makes Python use four bytes for each character of its string.
_WIDE_SIGNS = (b"\xf0", b"\xf1", b"\xf2", b"\xf3", b"\xf4", b"\\ud", b"\\uD")
_LONG_STRING_BYTES = 4 * 2**20
_MOST_FOR_WIDE = 1.4  # times the largest body: then there is room for one such, and not for two
_SAMPLE_STRIDES = (47, 53, 59, 61, 67, 71, 73, 79)  # primes, picked at random, so that no pattern evades the sample


class Bodies:
    """Lasts as long as the process, so that requests from before and after a reload share the budgets."""

    def __init__(self, observer: Observer) -> None:
        self.arriving = ByteBudget()
        self.working = ByteBudget()
        self.max_body_mb = 0.0
        self._observer = observer

    def configure(self, server: Server) -> None:
        self.max_body_mb = server.max_body_mb
        self.working.capacity = int(max(server.in_flight_mb, LARGEST_IN_BUDGET * server.max_body_mb) * _BYTES_PER_MB)
        self.arriving.capacity = 2 * self.working.capacity  # these bytes have no copies yet

    @asynccontextmanager
    async def read(self, caller: Caller, receive: Receive) -> AsyncIterator[bytes]:
        """A JSON body, which is charged for until the block ends."""
        with self.room(caller.tenant) as room:
            with self.upload(caller) as charge:
                data = await self._receive(caller.headers, receive, charge)
                await room.hold("body", await _cost_of(data, room.largest))
            yield data

    def room(self, tenant: str) -> AbstractContextManager[Room]:
        return room_for(self.working, tenant, self._overloaded)

    @contextmanager
    def upload(self, caller: Caller) -> Iterator[Callable[[int], None]]:
        """Gives a function to call with the number of bytes held so far. It raises if they find no room."""
        claim = Claim(caller.tenant)

        def charge(size: int) -> None:
            if not self.arriving.try_grow(claim, size):
                raise self._overloaded(caller.tenant)

        try:
            yield charge
        finally:
            self.arriving.release(claim)

    async def _receive(self, headers: Mapping[str, str], receive: Receive, charge: Callable[[int], None]) -> bytes:
        chunks = []
        size = 0
        async for chunk in body_chunks(headers, receive, self.max_body_mb, is_held=True):
            size += len(chunk)
            charge(size)
            chunks.append(chunk)
        return b"".join(chunks)

    def _overloaded(self, tenant: str) -> ProxyError:
        cause = "server.in_flight_mb has no room for it"
        self._observer.degraded(DegradedMode.OVERLOAD, "", f"A request of {tenant} is refused: {cause}.")
        return ProxyError(503, "overloaded", f"The proxy is too busy for this request: {cause}. Try again shortly.")


class InFlight:
    """Middleware that gives a request a room even if it has no body, and keeps that until its reply has left."""

    def __init__(self, app: ASGIApp, bodies: Bodies, access: Access) -> None:
        self._app = app
        self._bodies = bodies
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            caller = self._access.admit(scope).caller if scope["type"] == "http" else None
        except ProxyError:
            caller = None  # its endpoint refuses it, or needs no key
        if caller is None:
            await self._app(scope, receive, send)
            return

        async def send_and_drain(message: Message) -> None:
            """The server takes a body of any size at once, but waits for the client before it takes more."""
            if len(message.get("body", b"")) > _UNWEIGHED_BYTES and not message.get("more_body"):
                await send({**message, "more_body": True})
                message = {"type": "http.response.body"}
            await send(message)

        with self._bodies.room(caller.tenant):
            await self._app(scope, receive, send_and_drain)


async def _cost_of(data: bytes, largest: int) -> int:
    """A body's length, or more if it takes more once parsed. Raises ProxyError if it has too many values."""
    if len(data) <= _UNWEIGHED_BYTES:
        return len(data)
    most = limits.MAX_VALUES
    if json_size.may_exceed(data, most):
        values = await run_heavy(lambda: json_size.count_values(data, most))
        if values > most:
            raise ProxyError(400, "too_many_values", f"The request body holds over {most:,} JSON values.")
    else:
        stride = random.choice(_SAMPLE_STRIDES)
        values = json_size.estimate_values(data, start=random.randrange(stride), stride=stride)
    cost = min(max(len(data), values * _BYTES_PER_VALUE), largest)
    if len(data) > _LONG_STRING_BYTES and await run_heavy(lambda: any(map(data.__contains__, _WIDE_SIGNS))):
        return max(cost, min(2 * len(data), int(largest * _MOST_FOR_WIDE)))
    return cost


def body_chunks(
    headers: Mapping[str, str], receive: Receive, most_mb: float, *, is_held: bool
) -> AsyncGenerator[bytes, None]:
    """What the headers show to be wrong is raised at once, before any of the body is asked for.

    A body that is held has to arrive in time. One that is passed on as it comes has the route's timeout for that.
    """
    encoding = headers.get("content-encoding", "").strip().lower() or "identity"
    if encoding != "identity" and encoding not in encodings.NAMES:
        problem = f"The Content-Encoding {encoding[:20]!r} is not supported."
        raise ProxyError(415, "unsupported_encoding", f"{problem} Use zstd, gzip, deflate or none.")

    declared = headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > most_mb * _BYTES_PER_MB:
        raise _too_large(most_mb)
    chunks = _counted(_received(receive, time.monotonic() + UPLOAD_SECONDS if is_held else None), most_mb)
    return chunks if encoding == "identity" else _counted(encodings.decoded(chunks, encoding), most_mb)


async def _received(receive: Receive, deadline: float | None) -> AsyncGenerator[bytes, None]:
    while True:
        try:
            async with asyncio.timeout(deadline and min(SILENCE_SECONDS, deadline - time.monotonic())):
                message = await receive()
        except TimeoutError:
            raise ProxyError(408, "request_timeout", "The request body did not arrive in time.") from None
        if message["type"] != "http.request":
            raise ProxyError(499, "client_left", "The client closed the connection.")
        yield message.get("body", b"")
        if not message.get("more_body"):
            return


async def _counted(chunks: AsyncIterator[bytes], most_mb: float) -> AsyncGenerator[bytes, None]:
    """Neither a chunked body nor a compressed one declares its length."""
    size = 0
    async for chunk in chunks:
        size += len(chunk)
        if size > most_mb * _BYTES_PER_MB:
            raise _too_large(most_mb)
        yield chunk


def _too_large(most_mb: float) -> ProxyError:
    return ProxyError(413, "request_too_large", f"The request body is over {most_mb:g} MB, set by server.max_body_mb.")
