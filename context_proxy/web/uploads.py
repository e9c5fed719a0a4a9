"""Reads a request's body without holding it in memory: as a stream, or as a form whose files wait on disk."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from starlette.datastructures import Headers
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.types import Message, Receive

from context_proxy.errors import ProxyError
from context_proxy.providers.passthrough import Form, FormFile
from context_proxy.providers.upstream import Caller
from context_proxy.web.bodies import Bodies, body_chunks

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
