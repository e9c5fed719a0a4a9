"""Relays a provider's stream event by event, holding back only its last one until the turn is stored."""

from collections.abc import AsyncIterator

from context_proxy.core import sse
from context_proxy.core.errors import UpstreamError
from context_proxy.ports.dialect import Assembler, Step


class Relay:
    def __init__(self, chunks: AsyncIterator[bytes], assembler: Assembler) -> None:
        self.assembler = assembler
        self.ending: bytes | None = None  # the closing event, once the stream is over
        self.error: bytes | None = None  # the data of that event, if it is the provider's error
        self._chunks = chunks
        self._splitter = sse.Splitter()
        self._unsent: list[bytes] = []
        self._begun = False

    @property
    def refusal(self) -> bytes | None:
        """An error that came before any content, when the request can still be tried again."""
        return None if self._begun else self.error

    async def open(self) -> None:
        while not self._begun and self.ending is None:
            await self._read()

    async def take(self) -> bytes:
        """The next events; empty once only `ending` is left. Raises UpstreamError if the stream breaks."""
        while not self._unsent and self.ending is None:
            await self._read()
        data = b"".join(self._unsent)
        self._unsent.clear()
        return data

    async def _read(self) -> None:
        try:
            chunk = await anext(self._chunks, None)
            events = [] if chunk is None else self._splitter.feed(chunk)
        except ValueError as error:
            raise _broken(str(error)) from None
        for event in events:
            step, raw = self.assembler.feed(event)
            if step is Step.END or step is Step.ERROR:
                self.ending, self.error = raw, event.data if step is Step.ERROR else None
                return
            self._begun |= step is Step.DATA
            self._unsent.append(raw)
        if chunk is None:
            self._finish()

    def _finish(self) -> None:
        """Some servers close with no blank line, or no closing event. That is an end only if the model said so."""
        rest = self._splitter.finish()
        step, raw = self.assembler.feed(rest) if rest else (Step.DATA, b"")
        if step in (Step.DATA, Step.PRELUDE) and not self.assembler.finished:
            raise _broken("it ended before the model had finished")
        self.ending = raw + b"\n\n" if raw else b""
        self.error = rest.data if rest and step is Step.ERROR else None


def _broken(cause: str) -> UpstreamError:
    return UpstreamError(502, "upstream_stream_broken", f"The provider's stream broke: {cause}.")
