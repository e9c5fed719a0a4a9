"""Relays a provider's stream event by event, holding back only its last one until the turn is stored."""

from collections.abc import AsyncIterator

from context_proxy.errors import UpstreamError
from context_proxy.protocols import sse
from context_proxy.protocols.adapter import EventKind, StreamAssembler

_MOST_UNREAD = 256


class Relay:
    def __init__(self, chunks: AsyncIterator[bytes], assembler: StreamAssembler) -> None:
        self.ending: bytes | None = None  # the closing event, once the stream is over
        self.error: bytes | None = None  # the data of that event, if it is the provider's error
        self._chunks, self._assembler = chunks, assembler
        self._splitter = sse.Splitter()
        self._opening = b""
        self._unread: list[bytes] = []  # already relayed. Reading them in one go costs a fraction of one by one
        self._begun = False

    @property
    def refusal(self) -> bytes | None:
        """An error that came before any content, when the request can still be tried again."""
        return None if self._begun else self.error

    def assembled(self) -> StreamAssembler:
        for event in self._splitter.feed(b"".join(self._unread)) if self._unread else ():
            self._assembler.feed(event)
        self._unread.clear()
        return self._assembler

    async def open(self) -> None:
        while not self._begun and self.ending is None:
            self._opening += self._read(await anext(self._chunks, None))

    async def take(self) -> bytes:
        """The next events; empty once only `ending` is left. Raises UpstreamError if the stream breaks."""
        data, self._opening = self._opening, b""
        while not data and self.ending is None:
            chunk = await anext(self._chunks, None)
            if chunk and self._is_plain(chunk):
                self._unread.append(chunk)
                return chunk
            data = self._read(chunk)
        return data

    def _is_plain(self, chunk: bytes) -> bool:
        whole = self._splitter.is_empty and chunk.endswith(b"\n\n") and not chunk.endswith((b"\n\n\n", b"\r\n\n"))
        return whole and len(self._unread) < _MOST_UNREAD and not any(map(chunk.__contains__, self._assembler.signs))

    def _read(self, chunk: bytes | None) -> bytes:
        assembler, relayed = self.assembled(), []
        try:
            events = [] if chunk is None else self._splitter.feed(chunk)
        except ValueError as error:
            raise _broken(str(error)) from None
        for event in events:
            step, raw = assembler.feed(event)
            if step is EventKind.END or step is EventKind.ERROR:
                self.ending, self.error = raw, event.data if step is EventKind.ERROR else None
                break
            self._begun |= step is EventKind.DATA
            relayed.append(raw)
        if chunk is None:
            self._finish()
        return b"".join(relayed)

    def _finish(self) -> None:
        """Some servers close with no blank line, or no closing event. That is an end only if the model said so."""
        rest = self._splitter.finish()
        step, raw = self._assembler.feed(rest) if rest else (EventKind.DATA, b"")
        if step in (EventKind.DATA, EventKind.PRELUDE) and not self._assembler.finished:
            raise _broken("it ended before the model had finished")
        self.ending = raw + b"\n\n" if raw.strip() else raw
        self.error = rest.data if rest and step is EventKind.ERROR else None


def _broken(cause: str) -> UpstreamError:
    return UpstreamError(502, "upstream_stream_broken", f"The provider's stream broke: {cause}.")
