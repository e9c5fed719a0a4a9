"""Recognises a resent history by its bytes, so that only what is new in a request is parsed.

A request's messages are cut into blocks of a few kilobytes, and the proxy keeps each block's digest and its messages'
fingerprints. It keeps no text. When the same bytes come again, a stand-in message takes their place and the rest is
parsed. If the stand-in turns out to be the first message, the bytes stood where messages do, and they are the same
messages as before. In every other case, errors included, the whole body is parsed as if nothing were known.

A history is looked up by a few of its bytes, at a set distance from its first user message. So it needs no ID, and
neither a changing system prompt nor the order of the body's fields hides it.
"""

import re
import secrets
from array import array
from collections.abc import Iterator, Sequence
from functools import cache
from operator import is_
from typing import Any, NamedTuple

import msgspec
from xxhash import xxh3_128_intdigest

from context_proxy.concurrency.tasks import run_sized
from context_proxy.errors import ProxyError
from context_proxy.immutable import replace
from context_proxy.protocols.base import ProtocolAdapter, Request
from context_proxy.size_limits import MAX_MESSAGES
from context_proxy.store.cache import Recent
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Block, Object, ResentItems

BLOCK_BYTES = 8192  # a block ends with the message that reaches this. What follows the last one is parsed every time
_SAMPLE_BYTES = 64
# Memory. Most histories have two keys, and are counted twice.
_CACHED_FOR_EACH_KNOWN = 32  # bytes
_LEAST_BYTES = 2 * 2**20
_LARGE_BYTES = 20_000  # about that of a conversation which the cache counts as large
_ENTRY_BYTES, _BLOCK_ENTRY_BYTES = 500, 220

_ANCHOR = re.compile(rb'"role"\s*:\s*"user"')  # inside a string, its quotes would be escaped
_SEED = secrets.randbits(64)
_STAND_IN = {"role": "user", "content": secrets.token_hex(16)}
_STAND_IN_JSON = jsonio.dumps(_STAND_IN)


class _History(NamedTuple):
    lead: int  # bytes from the start of its first message to its anchor
    blocks: Sequence[Block]
    fingerprints: "array[int]"  # of the blocks' messages

    @property
    def memory_bytes(self) -> int:
        return (
            _ENTRY_BYTES + _BLOCK_ENTRY_BYTES * len(self.blocks) + self.fingerprints.itemsize * len(self.fingerprints)
        )


class _Parsed(NamedTuple):
    request: Request
    history: _History | None  # what is known now, if that is more than before


class Recogniser:
    def __init__(self, cache_bytes: int, large_cache_bytes: int = 0) -> None:
        """It knows about as many histories as a cache with these bounds holds conversations, and fills as soon."""
        self._histories: Recent[int, _History] = Recent(
            max(cache_bytes // _CACHED_FOR_EACH_KNOWN, _LEAST_BYTES),
            most_large_bytes=large_cache_bytes // _CACHED_FOR_EACH_KNOWN,
            large_bytes=_LARGE_BYTES,
        )

    async def parse(self, data: bytes, adapter: ProtocolAdapter, tenant: str) -> Request:
        """Gives what `parse_request` would, but its `items` may be lazy and its `body` then lacks the known ones."""
        found = _ANCHOR.search(data) if len(data) > BLOCK_BYTES else None
        if found is None:
            return await parse_request(data, adapter)
        anchor, owner = found.start(), hash((tenant, adapter.name))
        keys = (_key(owner, data, anchor, distance) for distance in _distances_up_to(len(data) - anchor))
        known = next(filter(None, map(self._histories.get, keys)), None)

        parsed = await _read_rest(data, adapter, anchor, known) if known else None
        if parsed is None:
            request = await parse_request(data, adapter)
            parsed = await run_sized(lambda: _read_all(data, adapter, anchor, request), parses=data)
        if parsed.history:
            for key in _keys_of(known, owner, data, anchor) if known else ():
                if self._histories.get(key) is known:
                    self._histories.drop(key)
            for key in _keys_of(parsed.history, owner, data, anchor):
                self._histories.keep(key, parsed.history)
        return parsed.request


async def parse_request(data: bytes, adapter: ProtocolAdapter) -> Request:
    return await run_sized(lambda: adapter.parse(parse_body(data, adapter.field)), parses=data)


def parse_body(data: bytes, messages_field: str) -> Object:
    try:
        body = jsonio.loads(data)
        if isinstance(body, dict):
            # Messages and tools are resent at every turn, so each is checked only when it is first read.
            jsonio.check_depth([value for key, value in body.items() if key not in (messages_field, "tools")])
    except ValueError as error:
        cause = "it is not UTF-8" if isinstance(error, UnicodeDecodeError) else error
        raise ProxyError(400, "invalid_json", f"The request body is not valid JSON: {cause}.") from None
    if not isinstance(body, dict):
        raise ProxyError(400, "invalid_json", "The request body must be a JSON object.")
    return body


async def _read_rest(data: bytes, adapter: ProtocolAdapter, anchor: int, known: _History) -> _Parsed | None:
    """None if the request does not open with any of that history."""
    start = anchor - known.lead
    if start < 0:
        return None
    view = memoryview(data)[start:]
    blocks = await run_sized(lambda: _same_blocks(view, known.blocks), scans=data)
    if not blocks:
        return None
    end, length = blocks[-1].end, blocks[-1].messages_end
    rest = b"".join((data[:start], _STAND_IN_JSON, view[end:]))

    def read() -> _Parsed | None:
        try:
            request = adapter.parse(parse_body(rest, adapter.field))
        except ProxyError:
            return None  # its text would name the wrong place
        if not _is_plain(request, adapter) or request.items[0] != _STAND_IN:
            return None
        if request.offset + length + len(request.items) > MAX_MESSAGES:
            return None
        new = list(request.items[1:])
        fingerprints = known.fingerprints[:length] + jsonio.fingerprints(new)
        body = {**request.body, adapter.field: [*request.body[adapter.field][: request.offset], *new]}
        items = ResentItems(view[:end], blocks, new, fingerprints)
        may_fill_a_block = len(view) - end >= BLOCK_BYTES
        spellings = _spellings(rest, request, adapter)[1:] if may_fill_a_block else []
        more = _blocks(data, start, spellings, after=blocks[-1])
        history = _History(known.lead, [*blocks, *more], fingerprints[: more[-1].messages_end]) if more else None
        return _Parsed(replace(request, body=body, items=items), history)

    return await run_sized(read, parses=rest)


def _read_all(data: bytes, adapter: ProtocolAdapter, anchor: int, request: Request) -> _Parsed:
    spellings = _spellings(data, request, adapter) if _is_plain(request, adapter) else []
    # The first message is seldom far from the anchor. If these bytes stand elsewhere too, the next request shows that.
    start = data.find(spellings[0], max(anchor - len(spellings[0]), 0)) if spellings else -1
    if spellings and start < 0:
        start = data.find(spellings[0])
    blocks = _blocks(data, start, spellings, after=None) if start >= 0 else []
    if not blocks:
        return _Parsed(request, None)
    fingerprints = jsonio.fingerprints(request.items)
    items = ResentItems(memoryview(b""), (), list(request.items), fingerprints)
    history = _History(anchor - start, blocks, fingerprints[: blocks[-1].messages_end])
    return _Parsed(replace(request, items=items), history)


def _is_plain(request: Request, adapter: ProtocolAdapter) -> bool:
    """Whether its items are simply the body's messages, and none has a meaning that depends on its place."""
    listed = request.body.get(adapter.field)
    if request.follows or request.conversation or request.compaction or request.references or request.asks_to_compact:
        return False
    if not isinstance(listed, list) or not request.items or len(listed) - request.offset != len(request.items):
        return False
    return all(map(is_, listed[request.offset :], request.items))


def _same_blocks(view: memoryview, blocks: Sequence[Block]) -> Sequence[Block]:
    start = 0
    for place, block in enumerate(blocks):
        if xxh3_128_intdigest(view[start : block.end], _SEED) != block.digest:
            return blocks[:place]
        start = block.end
    return blocks


def _blocks(data: bytes, origin: int, spellings: Sequence[memoryview], after: Block | None) -> list[Block]:
    """Of messages that follow one another in the data, from `origin` or from the end of a block."""
    view, blocks = memoryview(data)[origin:], []
    covered = end = after.end if after else 0
    length = after.messages_end if after else 0
    first: int | None = None
    for place, spelling in enumerate(spellings):
        start = data.find(b"{", origin + end) - origin
        if not data.startswith(spelling, origin + start) or (end and bytes(view[end:start]).strip() != b","):
            break
        first = start if first is None else first
        end, length = start + len(spelling), length + 1
        # A large message gets a block of its own, so that reading its neighbour does not parse it.
        is_next_large = place + 1 < len(spellings) and len(spellings[place + 1]) > 16 * BLOCK_BYTES
        if end - first >= BLOCK_BYTES or is_next_large:
            blocks.append(Block(first, end, length, xxh3_128_intdigest(view[covered:end], _SEED)))
            covered, first = end, None
    return blocks


def _spellings(data: bytes, request: Request, adapter: ProtocolAdapter) -> list[memoryview]:
    """The bytes of each of the request's items. Empty for JSON that only a more lenient parser reads.

    They end before any item that defines tools, since those are looked for in the body.
    """
    try:
        raw = getattr(_splitter(adapter.field).decode(data), adapter.field)[request.offset :]
    except (msgspec.DecodeError, RecursionError):
        return []
    end = next((place for place, item in enumerate(request.items) if "tools" in item), len(raw))
    return [memoryview(one) for one in raw[:end]]


@cache
def _splitter(field: str) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(msgspec.defstruct("Body", [(field, list[msgspec.Raw])]))


def _distances_up_to(length: int) -> Iterator[int]:
    """The numbers with at most four significant bits, downward: few, and yet never an eighth apart."""
    while length >= _SAMPLE_BYTES:
        spare_bits = length.bit_length() - 4
        length = length >> spare_bits << spare_bits
        yield length
        length -= 1


def _keys_of(history: _History, owner: int, data: bytes, anchor: int) -> list[int]:
    """One near its end, where it differs from histories that open alike, and one halfway, which outlasts an edit."""
    length = history.blocks[-1].end - history.lead
    distances = (next(_distances_up_to(reach), None) for reach in (length, length // 2))
    return [_key(owner, data, anchor, distance) for distance in distances if distance]


def _key(owner: int, data: bytes, anchor: int, distance: int) -> int:
    return hash((owner, distance, data[anchor + distance - _SAMPLE_BYTES : anchor + distance]))
