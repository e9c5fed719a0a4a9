"""Splits a server-sent event stream into events, keeping each one's bytes so that it can be relayed unchanged."""

import re
from typing import Any, NamedTuple

from context_proxy.text import jsonio

MAX_EVENT_BYTES = 64 * 2**20
_BLANK_LINE = re.compile(rb"(?:\r\n|\n|\r(?!\n)){2}")


class Event(NamedTuple):
    raw: bytes
    data: bytes | None  # None for a comment


class Splitter:
    def __init__(self) -> None:
        self._pending = bytearray()

    @property
    def is_empty(self) -> bool:
        return not self._pending

    def feed(self, chunk: bytes) -> list[Event]:
        """The events that this chunk completes."""
        pending = self._pending
        if not pending and chunk.endswith(b"\n\n") and b"\r" not in chunk and not chunk.endswith(b"\n\n\n"):
            return [_parse(block + b"\n\n") for block in chunk[:-2].split(b"\n\n")]
        resume = max(0, len(pending) - 3)
        pending += chunk
        events, start = [], 0
        if pending.find(b"\r", resume) < 0:
            while (end := pending.find(b"\n\n", max(start, resume))) >= 0:
                events.append(_parse(bytes(pending[start : end + 2])))
                start = end + 2
        else:
            for match in _BLANK_LINE.finditer(pending, resume):
                if match.end() == len(pending) and match.group() == b"\r\n\r":
                    break  # its line feed is still to come
                events.append(_parse(bytes(pending[start : match.end()])))
                start = match.end()
        del pending[:start]
        if len(pending) > MAX_EVENT_BYTES:
            raise ValueError(f"one event is over {MAX_EVENT_BYTES >> 20} MB")
        return events

    def finish(self) -> Event | None:
        """What is left at the end of the stream: a last event with no blank line after it, or a broken one."""
        return _parse(bytes(self._pending)) if self._pending else None


def _parse(raw: bytes) -> Event:
    if raw.startswith(b"data: ") and raw.find(b"\n") == len(raw) - 2 and raw[-1] == 10 and b"\r" not in raw:
        return Event(raw, raw[6:-2])
    lines = raw.removeprefix(b"\xef\xbb\xbf").splitlines()
    data = [line[5:].removeprefix(b" ") for line in lines if line.startswith(b"data:")]
    return Event(raw, b"\n".join(data) if data else None)


def encode(payload: Any, name: str | None = None) -> bytes:
    return (f"event: {name}\n".encode() if name else b"") + b"data: " + jsonio.dumps(payload) + b"\n\n"
