"""Reads requests' bodies, be they JSON, compressed or forms, and bounds the memory that they take together.

A body passes through two budgets. While it arrives, it is charged to the first for the bytes that have really come, so
a client that declares much and sends little holds little. Nothing waits for that budget: half-read bodies would wait
for each other. Once the body is whole, its cost is known, and it waits for room in the second. That one covers the
parsed body and every copy of it until the request ends, and no client can hold it by uploading slowly. What the request
brings back from the store is added to it: see concurrency/in_flight.py. A compressed body counts as what it decodes to.
"""

import asyncio
import random
import sys
import time
import zlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Protocol

from starlette.datastructures import Headers
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from context_proxy import size_limits
from context_proxy.concurrency import in_flight
from context_proxy.concurrency.in_flight import LARGEST_IN_BUDGET, ByteBudget, Claim, Room
from context_proxy.concurrency.tasks import run_heavy
from context_proxy.errors import ProxyError
from context_proxy.providers.http import Form, FormFile
from context_proxy.providers.upstream import Caller
from context_proxy.settings.schema import Server
from context_proxy.telemetry.logs import DegradedMode, Observer
from context_proxy.text import jsonio
from context_proxy.web.access import Access
from context_proxy.web.connection import peer_of

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd


SILENCE_SECONDS = 60.0  # before each part of a body
UPLOAD_SECONDS = 600.0  # for a whole body, which is 64 MB at under 1 Mbit/s
_MAX_FILES = 64  # each may hold a file descriptor
_BYTES_PER_MB = 2**20
_BYTES_PER_VALUE = 32  # a parsed value costs at worst as much memory as this many bytes of text
_UNWEIGHED_BYTES = 4096
# One character beyond U+FFFF, such as an emoji, makes Python use four bytes for each character of its string.
_WIDE_SIGNS = (b"\xf0", b"\xf1", b"\xf2", b"\xf3", b"\xf4", b"\\ud", b"\\uD")
_LONG_STRING_BYTES = 4 * 2**20
_MOST_FOR_WIDE = 1.4  # times the largest body: then there is room for one such, and not for two
_SAMPLE_STRIDES = (47, 53, 59, 61, 67, 71, 73, 79)  # primes, picked at random, so that no pattern evades the sample

_ENCODINGS = ("zstd", "gzip", "x-gzip", "deflate")
_PIECE_BYTES = 2**18
_ZSTD_WINDOW_LOG = 23  # 8 MB, the most that RFC 9659 allows in HTTP. The decoder reserves it for each body
_MOST_FRAMES = 1024  # each costs a new decoder, even if it is empty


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

    def room(self, tenant: str) -> Room:
        return Room(self.working, tenant, self._overloaded)

    async def read(self, caller: Caller, scope: Scope, receive: Receive) -> bytes:
        """A JSON body, which is charged to the room that the request is in."""
        claim = Claim(caller.tenant)
        try:
            data = await self._receive(caller.headers, scope, receive, claim)
            room = in_flight.current_room()
            assert room
            await room.hold("body", await _cost_of(data, room.largest))
            return data
        finally:
            self.arriving.release(claim)

    async def _receive(self, headers: Mapping[str, str], scope: Scope, receive: Receive, claim: Claim) -> bytes:
        if peer_of(scope).has_sent_all and "content-encoding" not in headers:  # as with most: it needs no deadline
            data = _body_of(await receive())
            _check_size(len(data), self.max_body_mb)
            self._charge(claim, len(data))
            return data
        chunks = []
        async for chunk in body_chunks(headers, receive, self.max_body_mb, is_held=True):
            self._charge(claim, claim.size + len(chunk))
            chunks.append(chunk)
        return b"".join(chunks)

    @asynccontextmanager
    async def read_form(self, caller: Caller, receive: Receive) -> AsyncIterator[Form]:
        """The whole form, since the field that says where it goes may be its last. Its files last for the block."""
        content_type = caller.headers["content-type"].encode("utf-8", "surrogateescape")
        chunks = body_chunks(caller.headers, receive, self.max_body_mb, is_held=True)
        parser = _FormParser(Headers(raw=[(b"content-type", content_type)]), chunks, max_files=_MAX_FILES)
        claim = Claim(caller.tenant)
        parser.charge = partial(self._charge, claim)
        async with AsyncExitStack() as held:
            held.callback(self.arriving.release, claim)
            try:
                parts = await parser.parse()
            except MultiPartException as error:
                raise _invalid_form(error.message) from None
            held.push_async_callback(parts.close)
            if not parser.is_complete:
                raise _invalid_form("It has no closing boundary.")
            form: Form = []
            for name, part in parts.multi_items():
                if isinstance(part, str):
                    form.append((name, part))
                else:
                    file_type = part.content_type or "application/octet-stream"
                    form.append((name, FormFile(part.file, part.filename or "", file_type)))
            yield form

    def _charge(self, claim: Claim, size: int) -> None:
        if not self.arriving.try_grow(claim, size):
            raise self._overloaded(claim.tenant)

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
    most = size_limits.MAX_VALUES
    if jsonio.may_exceed(data, most):
        values = await run_heavy(lambda: jsonio.count_values(data, most))
        if values > most:
            raise ProxyError(400, "too_many_values", f"The request body holds over {most:,} JSON values.")
    else:
        stride = random.choice(_SAMPLE_STRIDES)
        values = jsonio.estimate_values(data, start=random.randrange(stride), stride=stride)
    cost = min(max(len(data), values * _BYTES_PER_VALUE), largest)
    if len(data) > _LONG_STRING_BYTES and await run_heavy(lambda: _has_wide_characters(data)):
        return max(cost, min(2 * len(data), int(largest * _MOST_FOR_WIDE)))
    return cost


def _has_wide_characters(data: bytes) -> bool:
    """A search for one byte is far quicker than one for three, and a picture's data has no sign's first byte."""
    for start in range(0, len(data), _PIECE_BYTES):
        end = start + _PIECE_BYTES + 2  # a sign may reach into the next piece
        if any(data.find(sign[0], start, end) >= 0 and data.find(sign, start, end) >= 0 for sign in _WIDE_SIGNS):
            return True
    return False


class _FormParser(MultiPartParser):
    spool_max_size = 2**18  # a larger file goes to disk
    is_complete = False
    charge: Callable[[int], None]
    _in_memory = 0
    _part_bytes = 0

    def on_part_begin(self) -> None:
        super().on_part_begin()
        self._part_bytes = 0

    def on_part_data(self, data: bytes, start: int, end: int) -> None:
        if self._current_part.file is None or self._part_bytes < self.spool_max_size:
            self._part_bytes += end - start
            self._in_memory += end - start
            self.charge(self._in_memory)
        super().on_part_data(data, start, end)

    def on_end(self) -> None:
        self.is_complete = True


def _invalid_form(cause: str) -> ProxyError:
    return ProxyError(400, "invalid_form", f"The request body cannot be read as multipart/form-data. {cause}")


# A body as it arrives


def body_chunks(
    headers: Mapping[str, str], receive: Receive, most_mb: float, *, is_held: bool
) -> AsyncGenerator[bytes, None]:
    """What the headers show to be wrong is raised at once, before any of the body is asked for.

    A body that is held has to arrive in time. One that is passed on as it comes has the route's timeout for that.
    """
    encoding = headers.get("content-encoding", "").strip().lower() or "identity"
    if encoding != "identity" and encoding not in _ENCODINGS:
        problem = f"The Content-Encoding {encoding[:20]!r} is not supported."
        raise ProxyError(415, "unsupported_encoding", f"{problem} Use zstd, gzip, deflate or none.")

    declared = headers.get("content-length", "")
    if declared.isdecimal():
        _check_size(int(declared), most_mb)
    chunks = _counted(_received(receive, time.monotonic() + UPLOAD_SECONDS if is_held else None), most_mb)
    return chunks if encoding == "identity" else _counted(decoded(chunks, encoding), most_mb)


async def _received(receive: Receive, deadline: float | None) -> AsyncGenerator[bytes, None]:
    while True:
        try:
            async with asyncio.timeout(deadline and min(SILENCE_SECONDS, deadline - time.monotonic())):
                message = await receive()
        except TimeoutError:
            raise ProxyError(408, "request_timeout", "The request body did not arrive in time.") from None
        yield _body_of(message)
        if not message.get("more_body"):
            return


async def _counted(chunks: AsyncIterator[bytes], most_mb: float) -> AsyncGenerator[bytes, None]:
    """Neither a chunked body nor a compressed one declares its length."""
    size = 0
    async for chunk in chunks:
        size += len(chunk)
        _check_size(size, most_mb)
        yield chunk


def _body_of(message: Message) -> bytes:
    if message["type"] != "http.request":
        raise ProxyError(499, "client_left", "The client closed the connection.")
    body: bytes = message.get("body", b"")
    return body


def _check_size(size: int, most_mb: float) -> None:
    if size > most_mb * _BYTES_PER_MB:
        problem = f"The request body is over {most_mb:g} MB, set by server.max_body_mb."
        raise ProxyError(413, "request_too_large", problem)


# Compressed bodies


async def decoded(chunks: AsyncIterator[bytes], encoding: str) -> AsyncIterator[bytes]:
    """In small pieces, so that the reader can stop before memory is short. Several frames in a row are one body."""
    decoder, frames = None, 0
    async for data in chunks:
        has_more = bool(data)
        while has_more:
            if decoder is None or decoder.eof:
                decoder, frames = _decoder(encoding, data[0]), frames + 1
            if frames > _MOST_FRAMES:
                raise _invalid_encoding(encoding, f"it has over {_MOST_FRAMES:,} frames")
            try:
                piece = decoder.decompress(data, _PIECE_BYTES)
            except (zlib.error, zstd.ZstdError) as error:
                raise _invalid_encoding(encoding, str(error)) from None
            # zlib hands back the input that it has not reached, and zstd keeps it.
            data = decoder.unused_data if decoder.eof else getattr(decoder, "unconsumed_tail", b"")
            has_more = bool(data) or (bool(piece) and not decoder.eof)
            yield piece
            await asyncio.sleep(0)  # a few bytes may decode to the largest body
    if decoder and not decoder.eof:
        raise _invalid_encoding(encoding, "it ends too early")


class _Decoder(Protocol):
    @property
    def eof(self) -> bool: ...

    @property
    def unused_data(self) -> bytes: ...

    def decompress(self, data: bytes, max_length: int, /) -> bytes: ...


def _decoder(encoding: str, first_byte: int) -> _Decoder:
    if encoding == "zstd":
        return zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: _ZSTD_WINDOW_LOG})
    if encoding != "deflate":
        return zlib.decompressobj(16 + zlib.MAX_WBITS)
    has_header = first_byte & 0x0F == zlib.DEFLATED  # some clients leave zlib's header out
    return zlib.decompressobj(zlib.MAX_WBITS if has_header else -zlib.MAX_WBITS)


def _invalid_encoding(encoding: str, cause: str) -> ProxyError:
    return ProxyError(400, "invalid_encoding", f"The request body cannot be decoded as {encoding}: {cause}.")
