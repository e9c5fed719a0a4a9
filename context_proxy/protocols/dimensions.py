"""The size of an inline picture and the pages of an inline PDF. Nothing is fetched, and no picture is decoded."""

import binascii
import io
import re
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

import imagesize

from context_proxy.history.stubs import first_stub
from context_proxy.protocols.parts import is_prose, strings_in
from context_proxy.text.jsonio import Object

_PICTURE_SIGNATURES = (b"\x89PNG", b"\xff\xd8", b"GIF8", b"RIFF")  # the formats that providers take
_HEADER_CHARACTERS = 400_000  # a JPEG's size comes after its metadata, which may hold a thumbnail

_PAGE = re.compile(rb"/Type\s{0,8}/Page(?![A-Za-z])")
_OBJECT_STREAM = re.compile(rb"/ObjStm\b.{0,200}?stream\r?\n", re.DOTALL)
# Bounds on the work that one file can cause.
_MOST_OBJECT_STREAMS = 500
_LARGEST_OBJECT_STREAM = 128_000


def picture_size(part: Object) -> tuple[int, int] | None:
    """The width and the height in pixels."""
    stub = first_stub(strings_in(part))
    if stub:
        return (stub.width, stub.height) if stub.width else None
    header = _inline_data(part, _HEADER_CHARACTERS)
    if not header.startswith(_PICTURE_SIGNATURES):
        return None
    try:
        width, height = imagesize.get(io.BytesIO(header), exif_rotation=False)
    except (ValueError, struct.error):
        return None
    return (width, height) if width > 0 and height > 0 else None


def pdf_pages(part: Object) -> int:
    """Zero if they cannot be told, as in an encrypted file."""
    stub = first_stub(strings_in(part))
    if stub:
        return stub.pages
    data = _inline_data(part)
    if not data.startswith(b"%PDF"):
        return 0
    return sum(len(_PAGE.findall(objects)) for objects in _pdf_objects(data))


def _pdf_objects(data: bytes) -> Iterator[bytes]:
    """Since PDF 1.5, the objects that describe pages may lie in deflated streams."""
    yield data
    for match in islice(_OBJECT_STREAM.finditer(data), _MOST_OBJECT_STREAMS):
        deflated = data[match.end() : match.end() + _LARGEST_OBJECT_STREAM]
        with suppress(zlib.error):
            yield zlib.decompressobj().decompress(deflated, _LARGEST_OBJECT_STREAM)


def _inline_data(part: Object, most_characters: int | None = None) -> bytes:
    """Each protocol keeps the data in another field, bare or as a data URL. It is the longest string in all of them."""
    text = max((text for text in strings_in(part) if not is_prose(text)), key=len, default="")[:most_characters]
    encoded = "".join(text.rpartition(",")[2].split())
    try:
        return binascii.a2b_base64(encoded[: len(encoded) // 4 * 4])
    except ValueError:
        return b""
