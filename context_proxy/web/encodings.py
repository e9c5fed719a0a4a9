"""Decodes a compressed request body in small pieces, so that its reader can stop long before memory is short."""

import asyncio
import sys
import zlib
from collections.abc import AsyncIterator
from typing import Protocol

from context_proxy.errors import ProxyError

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
