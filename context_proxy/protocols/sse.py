"""Reads and writes server-sent events. Each keeps its bytes, so that it can be relayed unchanged.

An event is a run of lines that ends in a blank one. A line may end in LF, CR LF or a lone CR, and a network chunk may
end anywhere, even between a CR and its LF. A `Reader` therefore buffers whatever follows the last complete event.

Providers nearly always send whole events that consist of one `data:` line with LF endings. This code runs for every
token of every reply, so both the splitting and the parsing try that case first.
"""

import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from typing import Any, NamedTuple

from context_proxy.errors import UpstreamError
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object, as_count, as_object, as_objects, as_text

# This bounds the memory that a stream with no blank line can take. It is generous because one event may hold images.
MAX_EVENT_BYTES = 64 * 2**20

_BLANK_LINE = re.compile(rb"(?:\r\n|\n|\r(?!\n)){2}")
# The longest ending of an event, CR LF CR LF, may have left this many of its bytes in the previous chunk.
_OVERLAP = 3
_LINE_FEED = ord("\n")

# The `type` of the events that only hold a connection open: Anthropic's, and that of the Responses API.
KEEP_ALIVE_TYPES = ("ping", "keepalive")
_EMPTY_TYPES = (*KEEP_ALIVE_TYPES, "response.queued", "response.in_progress")

# A guard against runaway recursion. The assemblers never put Fragments anywhere near this deep.
_MAX_DEPTH = 24

# An event with none of these adds nothing to a call.
CALL_SIGNS = (b"_call", b'"call_id"', b"tool_use", b"partial_json")

_Piece = tuple[int | None, str]  # the index of a call or block, and more of its text


class Event(NamedTuple):
    raw: bytes  # as it arrived, with its blank line
    data: bytes | None  # its `data:` lines, joined; None for a comment, or any other event that has none

    @property
    def is_keep_alive(self) -> bool:
        """Whether it only holds the connection open: a comment, an event with no data, or one named `ping`."""
        return not self.data or self.data.isspace() or self.raw.startswith((b"event: ping", b"event:ping"))

    def payload(self, *, exact: bool = False) -> Object | None:
        """Its data if that is a JSON object, and otherwise None. Each caller gets its own, and may change it.

        Unless it is `exact`, a huge integer may be rounded. That is harmless in a delta, where arguments are text.
        """
        if not self.data:
            return None
        try:
            payload = jsonio.loads(self.data) if exact else jsonio.loads_loosely(self.data)
        except ValueError:
            return None
        return payload if isinstance(payload, dict) else None


class Reader:
    """Turns the chunks of one stream into events."""

    def __init__(self) -> None:
        self._pending = bytearray()

    @property
    def is_empty(self) -> bool:
        """Whether the chunks so far ended exactly at the end of an event."""
        return not self._pending

    def feed(self, chunk: bytes) -> list[Event]:
        """The events that this chunk completes. Raises UpstreamError if an unfinished one grows too large."""
        # The usual case needs no buffering: whole events, LF endings, and no stray blank line at the end.
        if not self._pending and chunk.endswith(b"\n\n") and b"\r" not in chunk and not chunk.endswith(b"\n\n\n"):
            return [_parse(block + b"\n\n") for block in chunk[:-2].split(b"\n\n")]

        # What was buffered has been searched before. Searching it again would make a large event take quadratic time.
        search_from = max(0, len(self._pending) - _OVERLAP)
        pending = self._pending
        pending += chunk
        if pending.find(b"\r", search_from) < 0:
            ends = _ends_with_line_feeds(pending, search_from)
        else:
            ends = _ends_with_any_line_ending(pending, search_from)

        events = []
        start = 0
        for end in ends:
            events.append(_parse(bytes(pending[start:end])))
            start = end
        del pending[:start]
        if len(pending) > MAX_EVENT_BYTES:
            raise broken_stream(f"one event is over {MAX_EVENT_BYTES // 2**20} MB")
        return events

    def finish(self) -> Event | None:
        """What is left at the end of the stream: a last event with no blank line after it, or a broken one."""
        if not self._pending:
            return None
        return _parse(bytes(self._pending))


def read(data: bytes) -> list[Event]:
    """The events of a whole stream, or of a part that starts with an event. The last may lack its blank line."""
    reader = Reader()
    events = reader.feed(data)
    if rest := reader.finish():
        events.append(rest)
    return events


def encode(payload: Any, name: str | None = None) -> bytes:
    """An event with this JSON value as its data, and an `event:` line if it has a name."""
    data = b"data: " + jsonio.dumps(payload) + b"\n\n"
    if name:
        return f"event: {name}\n".encode() + data
    return data


def broken_stream(cause: str) -> UpstreamError:
    return UpstreamError(502, "upstream_stream_broken", f"The provider's stream broke: {cause}.")


def _ends_with_line_feeds(buffer: bytearray, search_from: int) -> list[int]:
    """The offset just past each event, in a buffer with no CR. This is much quicker than the regular expression."""
    ends = []
    position = buffer.find(b"\n\n", search_from)
    while position >= 0:
        ends.append(position + 2)
        position = buffer.find(b"\n\n", position + 2)
    return ends


def _ends_with_any_line_ending(buffer: bytearray, search_from: int) -> list[int]:
    """The offset just past each event."""
    ends = []
    for match in _BLANK_LINE.finditer(buffer, search_from):
        if match.end() == len(buffer) and match.group() == b"\r\n\r":
            break  # the last LF is still to come, and belongs to this event
        ends.append(match.end())
    return ends


def _parse(raw: bytes) -> Event:
    # The usual case: "data: ", one line, and two LFs.
    if raw.startswith(b"data: ") and raw.find(b"\n") == len(raw) - 2 and raw[-1] == _LINE_FEED and b"\r" not in raw:
        return Event(raw, raw[6:-2])

    values = []
    for line in raw.removeprefix(BOM_UTF8).splitlines():
        if line.startswith(b"data:"):
            values.append(line.removeprefix(b"data:").removeprefix(b" "))
    if not values:
        return Event(raw, None)
    return Event(raw, b"\n".join(values))


# What an event says, in any protocol. Their events share no field


def says_nothing(event: Event) -> bool:
    """Whether it is a keep-alive, or one of the empty events that some servers send as such."""
    if event.is_keep_alive:
        return True
    payload = event.payload() or {}
    if "choices" not in payload:
        return payload.get("type") in _EMPTY_TYPES
    said = [payload.get("usage"), payload.get("error")]
    for choice in as_objects(payload["choices"]):
        said += [choice.get("finish_reason"), choice.get("text")]
        said += [value for name, value in as_object(choice.get("delta")).items() if name != "role"]
    return not any(said)


def only_announces(event: Event) -> bool:
    """Anthropic's `message_start`, or a chat chunk with just a role. Gateways send these before they call the model."""
    payload = event.payload() or {}
    if payload.get("type") == "message_start":
        return True
    choices = as_objects(payload.get("choices"))
    if len(choices) != 1 or choices[0].get("finish_reason"):
        return False
    return {name for name, value in as_object(choices[0].get("delta")).items() if value} == {"role"}


class CallDeltas:
    """Follows the calls that the client is to run. Those of the provider's own tools are passed over."""

    def __init__(self) -> None:
        self._hosted: set[int | None] = set()

    def pieces(self, event: Object) -> Iterator[_Piece]:
        for delta in _chat_deltas(event):
            for call in [*as_objects(delta.get("tool_calls")), {"function": delta.get("function_call")}]:
                tool = as_object(call.get("function") or call.get("custom"))
                yield as_count(call.get("index")), _spelt(tool.get("arguments") or tool.get("input"))

        index = as_count(event.get("index", event.get("output_index")))
        if opened := as_object(event.get("content_block") or event.get("item")):
            if opened.get("type") == "tool_use" or opened.get("call_id"):
                yield index, _spelt(opened)
            else:
                self._hosted.add(index)
        elif index not in self._hosted:
            yield index, as_text(as_object(event.get("delta")).get("partial_json"))
            if "_call" in as_text(event.get("type")):
                yield index, _spelt(event.get("delta") or event.get("arguments") or event.get("input"))


def text_pieces(event: Object) -> Iterator[_Piece]:
    yield from ((-1, as_text(delta.get("content"))) for delta in _chat_deltas(event))
    is_responses = event.get("type") == "response.output_text.delta"
    yield -1, as_text(event.get("delta") if is_responses else as_object(event.get("delta")).get("text"))


def _chat_deltas(event: Object) -> list[Object]:
    return [as_object(choice.get("delta")) for choice in as_objects(event.get("choices"))]


def _spelt(value: Any) -> str:
    return as_text(value) if isinstance(value, str | None) else jsonio.dumps(value).decode()


# Text that arrives in pieces


class Fragments(list[str]):
    """The pieces of one string, joined at the end so that a long reply takes linear time. This is no JSON array."""


def joined(value: Any, depth: int = 0) -> Any:
    """A copy of a JSON value in which every Fragments has become a string."""
    if isinstance(value, Fragments):
        # A surrogate pair may have been split between two pieces. The trip through UTF-16 makes it one character.
        return "".join(value).encode("utf-16-le", "surrogatepass").decode("utf-16-le", "surrogatepass")
    if isinstance(value, dict) and depth < _MAX_DEPTH:
        return {key: joined(child, depth + 1) for key, child in value.items()}
    if isinstance(value, list) and depth < _MAX_DEPTH:
        return [joined(child, depth + 1) for child in value]
    return value
