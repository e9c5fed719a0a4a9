"""Counts a message as one model does.

A message's stored count is shared by all routes, so it has round figures for whatever depends on the model or on the
request. A `Meter` replaces those: for pictures, PDFs, deferred tools, and parts that define tools.
"""

import binascii
import io
import math
import re
import struct
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

import imagesize
from msgspec import Struct, field

from context_proxy.history.message import Content, CountTokens, Part, first_handle, tool_tokens
from context_proxy.protocols.parts import BLOB_CHARS_PER_TOKEN, is_prose, strings_in
from context_proxy.text.jsonio import Object, as_object, as_objects, as_text

_PICTURE_SIGNATURES = (b"\x89PNG", b"\xff\xd8", b"GIF8", b"RIFF")  # the formats that providers take
_HEADER_CHARACTERS = 400_000  # a JPEG's size comes after its metadata, which may hold a thumbnail

_PAGE = re.compile(rb"/Type\s{0,8}/Page(?![A-Za-z])")
_OBJECT_STREAM = re.compile(rb"/ObjStm\b.{0,200}?stream\r?\n", re.DOTALL)
# Bounds on the work that one file can cause.
_MOST_OBJECT_STREAMS = 500
_LARGEST_OBJECT_STREAM = 128_000

_UNSEEN_SIZE = (1920, 1080)  # for a picture that is given by URL or file ID: a common screen

_DEFINING_TYPES = ("tool_search_output", "mcp_list_tools", "tool_addition", "configuration_update")


class Grid(Struct, frozen=True):
    """What a picture takes of a model's window. The model scales it down to its limits, and covers it with a grid."""

    cell: int  # pixels along each side
    cell_tokens: float = 1
    base_tokens: int = 0
    long_edge: float = math.inf
    short_edge: float = math.inf
    most_cells: float = math.inf

    def tokens(self, size: tuple[int, int] | None) -> int:
        short, long = sorted(size or _UNSEEN_SIZE)
        scale = min(1, self.long_edge / long, self.short_edge / short)
        across, down = (math.ceil(max(1, round(edge * scale)) / self.cell) for edge in (long, short))
        return self.base_tokens + math.ceil(min(across * down, self.most_cells) * self.cell_tokens)


class Vision(Struct, frozen=True):
    """One model's rules."""

    usual: Grid
    page_tokens: int  # for a page of a PDF, with its text. A round figure, since that text is not read
    # For a picture with that `detail`, where the model heeds it.
    low: Grid | None = None
    high: Grid | None = None
    original: Grid | None = None

    def picture_tokens(self, size: tuple[int, int] | None, detail: str) -> int:
        grid = {"low": self.low, "high": self.high, "original": self.original}.get(detail) or self.usual
        return grid.tokens(size)


class Meter(Struct, frozen=True):
    count: CountTokens
    vision: Vision | None = None
    defers_tools: bool = False  # the upstream keeps a tool with `defer_loading` from the model until it is loaded
    deferred: Mapping[str, Object] = field(default_factory=dict)  # the request's tools of that kind, by name

    def measured(self, content: Content) -> Content:
        parts = [
            part._replace(estimate=self._estimate(part, part.source)) if part.source else part for part in content.parts
        ]
        return content._replace(parts=parts, tools=tuple(self.shown(list(content.tools))))

    def tokens(self, content: Content) -> int:
        return self.measured(content).tokens(self.count)

    def shown(self, tools: Any) -> Any:
        """A list of tools as the model first sees it. OpenAI shows a deferred function's name and description."""
        if not self.defers_tools or not isinstance(tools, list):
            return tools
        shown = []
        for tool in as_objects(tools):
            if isinstance(tool.get("tools"), list):  # a namespace
                shown.append({**tool, "tools": [one for one in as_objects(tool["tools"]) if not _is_deferred(one)]})
            elif not _is_deferred(tool):
                shown.append(tool)
            elif tool.get("type") == "function":
                shown.append({"name": tool.get("name"), "description": tool.get("description")})
        return shown

    def _estimate(self, part: Part, source: Object) -> int:
        if self.vision and part.name == "image":
            detail = source.get("detail") or as_object(source.get("image_url")).get("detail")
            return self.vision.picture_tokens(picture_size(source), as_text(detail))
        if self.vision and part.name in ("file", "web_fetch_tool_result"):
            return pdf_pages(source) * self.vision.page_tokens or part.estimate
        if part.name == "compaction" and not part.text:
            return max(part.estimate, len(as_text(source.get("encrypted_content"))) // BLOB_CHARS_PER_TOKEN)

        # The provider puts a deferred tool's definition in the place of each reference to it.
        loaded = [self.deferred[name] for name in _referenced(source) if name in self.deferred]
        estimate = part.estimate
        if part.name in _DEFINING_TYPES:
            estimate = max(estimate, tool_tokens(source, self.count) - self.count(part.text))
        return estimate + (tool_tokens(loaded, self.count) if loaded else 0)


def deferred_tools(tools: Any) -> dict[str, Object]:
    return {as_text(tool.get("name")): tool for tool in as_objects(tools) if _is_deferred(tool)}


def _is_deferred(tool: Object) -> bool:
    return tool.get("defer_loading") is True


def _referenced(block: Object) -> Iterator[str]:
    """A reference stands alone in a client's tool result, in a list in a search result, or in a `tool_addition`."""
    references = [block, *as_objects(as_object(block.get("content")).get("tool_references"))]
    if block.get("type") == "tool_addition":
        references.append(as_object(block.get("tool")))
    for reference in references:
        if reference.get("type") == "tool_reference":
            yield as_text(reference.get("tool_name") or reference.get("name"))


# The size of an inline picture and the pages of an inline PDF. Nothing is fetched, and no picture is decoded


def picture_size(part: Object) -> tuple[int, int] | None:
    """The width and the height in pixels."""
    handle = first_handle(strings_in(part))
    if handle:
        return (handle.width, handle.height) if handle.width else None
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
    handle = first_handle(strings_in(part))
    if handle:
        return handle.pages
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
