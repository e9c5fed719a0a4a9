"""Reads requests' bodies, and bounds the memory that they take together.

A body passes through two budgets. While it arrives, it is charged to the first for the bytes that have really come, so
a client that declares much and sends little holds little. Nothing waits for that budget: half-read bodies would wait
for each other. Once the body is whole, its cost is known, and it waits for room in the second. That one covers the
parsed body and every copy of it until the request ends, and no client can hold it by uploading slowly.
"""

import asyncio
import random
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager

from starlette.types import Receive

from context_proxy import limits
from context_proxy.concurrency.budget import ByteBudget, Claim
from context_proxy.concurrency.threads import run_heavy
from context_proxy.errors import ProxyError
from context_proxy.providers.upstream import Caller
from context_proxy.settings.schema import Server
from context_proxy.telemetry.observer import DegradedMode, Observer
from context_proxy.text import json_size

WAIT_SECONDS = 30.0  # for room to work on a body
SILENCE_SECONDS = 60.0  # between two parts of a body
UPLOAD_SECONDS = 600.0  # for a whole body, which is 64 MB at under 1 Mbit/s
_BYTES_PER_MB = 2**20
_LARGEST_IN_BUDGET = 4  # a budget holds at least this many of the largest body, so that one always fits
_BYTES_PER_VALUE = 32  # a parsed value costs at worst as much memory as this many bytes of text
_UNWEIGHED_BYTES = 4096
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
        self.working.capacity = int(max(server.in_flight_mb, _LARGEST_IN_BUDGET * server.max_body_mb) * _BYTES_PER_MB)
        self.arriving.capacity = 2 * self.working.capacity  # these bytes have no copies yet

    @asynccontextmanager
    async def read(self, caller: Caller, receive: Receive) -> AsyncIterator[bytes]:
        """A JSON body, which is charged for until the block ends."""
        claim = Claim(caller.tenant)
        try:
            with self.upload(caller) as charge:
                data = await self._receive(caller.headers, receive, charge)
                cost = min(await _cost_of(data), self.working.capacity // _LARGEST_IN_BUDGET)
                if not self.working.try_grow(claim, cost):
                    await self._wait_for_room(claim, cost)
            yield data
        finally:
            self.working.release(claim)

    @contextmanager
    def upload(self, caller: Caller) -> Iterator[Callable[[int], None]]:
        """Gives a function to call with the number of bytes held so far. It raises if they find no room."""
        claim = Claim(caller.tenant)

        def charge(size: int) -> None:
            if not self.arriving.try_grow(claim, size):
                raise self._overloaded(claim)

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

    async def _wait_for_room(self, claim: Claim, cost: int) -> None:
        try:
            async with asyncio.timeout(WAIT_SECONDS):
                await self.working.wait_to_grow(claim, cost)
        except TimeoutError:
            raise self._overloaded(claim) from None

    def _overloaded(self, claim: Claim) -> ProxyError:
        cause = "server.in_flight_mb has no room for its body"
        self._observer.degraded(DegradedMode.OVERLOAD, "", f"A request of {claim.tenant} is refused: {cause}.")
        return ProxyError(503, "overloaded", f"The proxy is too busy for this request: {cause}. Try again shortly.")


async def _cost_of(data: bytes) -> int:
    """A body's length, or more if it is dense with values. Raises ProxyError if it has too many."""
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
    return max(len(data), values * _BYTES_PER_VALUE)


def body_chunks(
    headers: Mapping[str, str], receive: Receive, most_mb: float, *, is_held: bool
) -> AsyncGenerator[bytes, None]:
    """What the headers show to be wrong is raised at once, before any of the body is asked for.

    A body that is held, and not passed on as it comes, has to arrive in time.
    """
    encoding = headers.get("content-encoding", "identity")
    if encoding != "identity":
        raise ProxyError(415, "unsupported_encoding", f"The Content-Encoding {encoding[:20]!r} is not supported.")

    declared = headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > most_mb * _BYTES_PER_MB:
        raise _too_large(most_mb)
    return _counted_chunks(receive, most_mb, time.monotonic() + UPLOAD_SECONDS if is_held else None)


async def _counted_chunks(receive: Receive, most_mb: float, deadline: float | None) -> AsyncGenerator[bytes, None]:
    """A chunked body declares no length, so the bytes are counted as well."""
    size = 0
    message = await receive()  # with no timer, since most bodies come whole and nothing is held yet
    while True:
        if message["type"] != "http.request":
            raise ProxyError(499, "client_left", "The client closed the connection.")
        chunk = message.get("body", b"")
        size += len(chunk)
        if size > most_mb * _BYTES_PER_MB:
            raise _too_large(most_mb)
        yield chunk
        if not message.get("more_body"):
            return
        try:
            async with asyncio.timeout(deadline and min(SILENCE_SECONDS, deadline - time.monotonic())):
                message = await receive()
        except TimeoutError:
            raise ProxyError(408, "request_timeout", "The request body did not arrive in time.") from None


def _too_large(most_mb: float) -> ProxyError:
    return ProxyError(413, "request_too_large", f"The request body is over {most_mb:g} MB, set by server.max_body_mb.")
