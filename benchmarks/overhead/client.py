"""Takes turns against a server, times them, and checks every reply against what the provider said."""

import resource
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import pairwise
from typing import NamedTuple

import aiohttp
import orjson

from benchmarks.overhead.chat import Chat
from benchmarks.overhead.servers import KEY, Server
from benchmarks.overhead.serving import CHAT_PATH


class BenchmarkError(Exception):
    """The run did not do the work that its figures would claim."""


FAILURES = (BenchmarkError, aiohttp.ClientError, TimeoutError)


class Timing(NamedTuple):
    seconds: float
    first_token: float
    longest_gap: float  # between two reads, or before the first
    action: str
    original_tokens: int


class Client:
    def __init__(self, session: aiohttp.ClientSession, server: Server, provider: Server) -> None:
        self.pid = server.pid
        self._session, self._url, self._provider = session, server.url + CHAT_PATH, provider

    async def turn(self, chat: Chat, streamed: bool = False, pause_ms: int = 0) -> Timing:
        question, body = chat.ask(streamed, pause_ms)
        times, pieces = [time.perf_counter()], []
        async with self._session.post(self._url, data=body, headers=chat.headers) as response:
            async for piece in response.content.iter_any():
                times.append(time.perf_counter())
                pieces.append(piece)
        if response.status != 200 or "x-context-warning" in response.headers:
            warning = response.headers.get("x-context-warning", "")
            raise BenchmarkError(f"{self._url} answered {response.status} {warning}: {b''.join(pieces)[:300]!r}")
        reply, first = _read_stream(pieces) if streamed else (_read_whole(pieces), 0)
        if reply != chat.expected_reply(question, streamed):
            raise BenchmarkError(f"{self._url} did not return the provider's reply: {reply[:300]!r}")
        chat.note(question, reply)
        return Timing(
            times[-1] - times[0],
            times[first + 1] - times[0],
            max(later - earlier for earlier, later in pairwise(times)),
            response.headers.get("x-context-action", ""),
            int(response.headers.get("x-context-original-tokens", 0)),
        )

    async def hang_up(self, chat: Chat, pause_ms: int) -> None:
        """Leave a stream as soon as it has begun."""
        async with self._session.post(self._url, data=chat.ask(True, pause_ms)[1], headers=chat.headers) as response:
            response.raise_for_status()
            await response.content.readany()
            response.close()

    async def seen(self) -> Counter[str]:
        """What has reached the provider since this was last asked."""
        async with self._session.get(f"{self._provider.url}/seen?sender={self.pid}") as response:
            return Counter(await response.json())


@asynccontextmanager
async def connect(server: Server, provider: Server) -> AsyncIterator[Client]:
    # Idle connections are dropped before any contender would close them under a request.
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
    headers = {"content-type": "application/json", "authorization": f"Bearer {KEY}"}
    async with aiohttp.ClientSession(
        connector=connector, headers=headers, timeout=aiohttp.ClientTimeout(180)
    ) as session:
        yield Client(session, server, provider)


def allow_many_sockets() -> None:
    """Call it before starting the servers, which inherit the limit."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _read_whole(pieces: list[bytes]) -> str:
    return str(orjson.loads(b"".join(pieces))["choices"][0]["message"]["content"])


def _read_stream(pieces: list[bytes]) -> tuple[str, int]:
    """The reply, and the piece that completed its first token."""
    if not b"".join(pieces).rstrip().endswith(b"data: [DONE]"):
        raise BenchmarkError(f"A stream did not end with [DONE]: {b''.join(pieces)[-300:]!r}")
    tokens: list[tuple[int, str]] = []
    rest = b""
    for index, piece in enumerate(pieces):
        *events, rest = (rest + piece).split(b"\n\n")
        chunks = [orjson.loads(event[6:]) for event in events if event.startswith(b"data: {")]
        deltas = [choice["delta"] for chunk in chunks for choice in chunk.get("choices", [])]
        tokens += [(index, delta["content"]) for delta in deltas if delta.get("content")]
    return "".join(token for _, token in tokens), tokens[0][0] if tokens else 0
