"""Reads requests' bodies, and bounds the memory that they take together.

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
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from typing import Any, Protocol
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from context_proxy import limits
from context_proxy.concurrency.in_flight import LARGEST_IN_BUDGET, ByteBudget, Claim, Room
from context_proxy.concurrency.tasks import run_heavy
from context_proxy.errors import ProxyError, invalid
from context_proxy.protocols.base import ProtocolAdapter
from context_proxy.protocols.registry import ADAPTERS
from context_proxy.providers.http import Form, FormFile
from context_proxy.providers.upstream import Caller
from context_proxy.settings.schema import Server
from context_proxy.telemetry.logs import DegradedMode, Observer
from context_proxy.text import jsonio
from context_proxy.web.access import Access

# Decodes a compressed request body in small pieces, so that its reader can stop long before memory is short.

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

NAMES = ("zstd", "gzip", "x-gzip", "deflate")
_PIECE_BYTES = 2**18
_ZSTD_WINDOW_LOG = 23  # 8 MB, the most that RFC 9659 allows in HTTP. The decoder reserves it for each body
_MOST_FRAMES = 1024  # each costs a new decoder, even if it is empty


class _Decoder(Protocol):
    @property
    def eof(self) -> bool: ...

    @property
    def unused_data(self) -> bytes: ...

    def decompress(self, data: bytes, max_length: int, /) -> bytes: ...


async def decoded(chunks: AsyncIterator[bytes], encoding: str) -> AsyncIterator[bytes]:
    """Several frames in a row are one body."""
    decoder, frames = None, 0
    async for data in chunks:
        has_more = bool(data)
        while has_more:
            if decoder is None or decoder.eof:
                decoder, frames = _decoder(encoding, data[0]), frames + 1
            if frames > _MOST_FRAMES:
                raise _invalid(encoding, f"it has over {_MOST_FRAMES:,} frames")
            try:
                piece = decoder.decompress(data, _PIECE_BYTES)
            except (zlib.error, zstd.ZstdError) as error:
                raise _invalid(encoding, str(error)) from None
            # zlib hands back the input that it has not reached, and zstd keeps it.
            data = decoder.unused_data if decoder.eof else getattr(decoder, "unconsumed_tail", b"")
            has_more = bool(data) or (bool(piece) and not decoder.eof)
            yield piece
            await asyncio.sleep(0)  # a few bytes may decode to the largest body
    if decoder and not decoder.eof:
        raise _invalid(encoding, "it ends too early")


def _decoder(encoding: str, first_byte: int) -> _Decoder:
    if encoding == "zstd":
        return zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: _ZSTD_WINDOW_LOG})
    if encoding != "deflate":
        return zlib.decompressobj(16 + zlib.MAX_WBITS)
    has_header = first_byte & 0x0F == zlib.DEFLATED  # some clients leave zlib's header out
    return zlib.decompressobj(zlib.MAX_WBITS if has_header else -zlib.MAX_WBITS)


def _invalid(encoding: str, cause: str) -> ProxyError:
    return ProxyError(400, "invalid_encoding", f"The request body cannot be decoded as {encoding}: {cause}.")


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

    def room(self, tenant: str) -> Room:
        return Room(self.working, tenant, self._overloaded)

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
    if jsonio.may_exceed(data, most):
        values = await run_heavy(lambda: jsonio.count_values(data, most))
        if values > most:
            raise ProxyError(400, "too_many_values", f"The request body holds over {most:,} JSON values.")
    else:
        stride = random.choice(_SAMPLE_STRIDES)
        values = jsonio.estimate_values(data, start=random.randrange(stride), stride=stride)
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
    if encoding != "identity" and encoding not in NAMES:
        problem = f"The Content-Encoding {encoding[:20]!r} is not supported."
        raise ProxyError(415, "unsupported_encoding", f"{problem} Use zstd, gzip, deflate or none.")

    declared = headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > most_mb * _BYTES_PER_MB:
        raise _too_large(most_mb)
    chunks = _counted(_received(receive, time.monotonic() + UPLOAD_SECONDS if is_held else None), most_mb)
    return chunks if encoding == "identity" else _counted(decoded(chunks, encoding), most_mb)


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


# Reads a request's body without holding it in memory: as a stream, or as a form whose files wait on disk.

_MAX_FILES = 64  # each may hold a file descriptor


class SharedReceive:
    """ASGI has one channel for a request's body and for word that its client has left. This gives each its reader."""

    def __init__(self, receive: Receive) -> None:
        self._receive = receive
        self._body_ended = asyncio.Event()

    async def body(self) -> Message:
        message = await self._receive()
        if not message.get("more_body"):
            self._body_ended.set()
        return message

    async def after_body(self) -> Message:
        await self._body_ended.wait()
        return await self._receive()


class _Parser(MultiPartParser):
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


@asynccontextmanager
async def read_form(caller: Caller, receive: Receive, bodies: Bodies) -> AsyncIterator[Form]:
    """The whole form, since the field that says where it goes may be its last. Its files last until the block ends."""
    content_type = caller.headers["content-type"].encode("utf-8", "surrogateescape")
    chunks = body_chunks(caller.headers, receive, bodies.max_body_mb, is_held=True)
    parser = _Parser(Headers(raw=[(b"content-type", content_type)]), chunks, max_files=_MAX_FILES)
    with bodies.upload(caller) as charge:
        parser.charge = charge
        try:
            parts = await parser.parse()
        except MultiPartException as error:
            raise _invalid_form(error.message) from None
        try:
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
        finally:
            await parts.close()


def _invalid_form(cause: str) -> ProxyError:
    return ProxyError(400, "invalid_form", f"The request body cannot be read as multipart/form-data. {cause}")


# Reading a request's path and query, and writing JSON.

_JSON_HEADERS = {"cache-control": "no-store", "x-content-type-options": "nosniff"}
_MAX_PATH_CHARACTERS = 200
LARGEST_NUMBER = 10**9


def json_response(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    all_headers = {**_JSON_HEADERS, **(headers or {})}
    return Response(jsonio.dumps(value), status_code=status, headers=all_headers, media_type="application/json")


def error_response(scope: Scope, error: ProxyError) -> Response:
    headers = {"retry-after": "1"} if error.status == 503 else None
    return json_response(adapter_for(scope).error(error), error.status, headers)


class JsonStream(Response):
    """A failure after the first chunk breaks the connection, which no client takes for a proper end.

    Starlette's StreamingResponse would read the chunks in another task, where they would not count as in flight.
    """

    def __init__(self, first: bytes, rest: AsyncIterator[bytes]) -> None:
        self.status_code, self.media_type, self.background = 200, "application/json", None
        self.init_headers(_JSON_HEADERS)
        self._first, self._rest = first, rest

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        chunk: bytes | None = self._first
        del self._first
        while chunk is not None and not await request.is_disconnected():
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
            chunk = await anext(self._rest, None)
        await send({"type": "http.response.body"})


async def json_stream(chunks: AsyncIterator[bytes]) -> Response:
    """A failure to make the first chunk, as for lack of room, is still an ordinary error."""
    return JsonStream(await anext(chunks), chunks)


def adapter_for(scope: Scope) -> ProtocolAdapter:
    """The protocol whose errors the caller can read. Some paths, such as /v1/files, belong to both providers."""
    is_anthropic = any(name == b"anthropic-version" for name, _ in scope["headers"])
    return ADAPTERS["messages" if is_anthropic or scope["path"].startswith("/v1/messages") else "chat"]


def describe_call(scope: Scope) -> str:
    """The method and path, quoted so that they cannot break a line of the log. A query may hold a key."""
    return f"{scope['method']} {quote(scope['path'], errors='replace')}"[:_MAX_PATH_CHARACTERS]


def query_number(request: Request, name: str, *, default: int, lowest: int = 0, highest: int = LARGEST_NUMBER) -> int:
    text = request.query_params.get(name, str(default))
    is_number = text.removeprefix("-").isdecimal() and len(text) < 12
    if not is_number or not lowest <= int(text) <= highest:
        raise invalid(name, f"must be a whole number from {lowest} to {highest}")
    return int(text)
