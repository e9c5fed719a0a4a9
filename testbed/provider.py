"""A provider on loopback that speaks all three protocols and refuses what a real one would."""

import asyncio
import json
import re
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import islice
from typing import Self

from aiohttp import web

from testbed import replies
from testbed.prompts import Line, Object, broken_pairs, count, lines_of, tokens_of
from testbed.replies import Say

_PROTOCOLS = {"chat/completions": "chat", "responses": "responses", "messages": "messages"}


@dataclass
class Raw:
    """A reply as given: a JSON body, or the pieces of a stream."""

    status: int
    body: Object | list[bytes] | str
    headers: dict[str, str] = field(default_factory=dict)
    delay: float = 0


@dataclass
class Seen:
    protocol: str
    body: Object
    headers: dict[str, str]
    lines: list[Line]
    tokens: int
    refused: bool = False
    abandoned: bool = False  # the caller left before the reply ended

    @property
    def text(self) -> str:
        return "\n".join(line.text + line.arguments for line in self.lines)

    @property
    def max_tokens(self) -> int:
        limits = (self.body.get(name) for name in ("max_tokens", "max_completion_tokens", "max_output_tokens"))
        return next(filter(None, limits), 0)

    @property
    def is_notes(self) -> bool:
        return bool(self.lines) and self.lines[0].text.startswith("Write index notes")

    @property
    def is_query(self) -> bool:
        return bool(self.lines) and self.lines[0].text.startswith("Write search words")

    @property
    def is_summary(self) -> bool:
        if self.is_notes or self.is_query:
            return False
        return self.body.get("model") == "summariser" or (len(self.lines) == 1 and "<transcript" in self.text)

    @property
    def is_chat(self) -> bool:
        return not (self.is_summary or self.is_notes or self.is_query)

    @property
    def entries(self) -> dict[int, str]:
        """Each message of a notes prompt by its number, as `speaker: text`."""
        found = re.findall(r"^#(\d+) (.*(?:\n> .*)*)", self.lines[-1].text, re.MULTILINE)
        return {int(number): text.replace("\n> ", "\n") for number, text in found}


Behaviour = Callable[[Seen], Say | Raw]


def error(status: int, message: str, code: str | None = None, **headers: str) -> Raw:
    body = {"type": "error", "error": {"message": message, "type": "invalid_request_error", "code": code}}
    return Raw(status, body, {name.replace("_", "-"): value for name, value in headers.items()})


def note_tags(seen: Seen) -> Say | Raw:
    """A summary that keeps every #tag it was shown, so that a test can follow a message through the summaries."""
    return Say(f"Notes on {' '.join(dict.fromkeys(re.findall(r'#[a-z0-9-]+', seen.text))) or 'nothing much'}.")


class Provider:
    def __init__(self, window: int | None = None) -> None:
        self.window = window
        self.count: Callable[[str], int] = count  # its tokenizer, which is the proxy's until a test sets another
        self.checks_pairs = True
        self.answer: Behaviour = lambda _: Say("Understood.")
        self.summarise: Behaviour = note_tags
        self.write_notes: Behaviour = lambda _: Say("none")
        self.write_query_words: Behaviour = lambda _: Say("none")
        self.embed: Callable[[list[str]], list[list[float]]] | None = None
        self.models: list[Object] = []
        self.seen: list[Seen] = []
        self.embedded: list[str] = []
        self.url = ""
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        application = web.Application(client_max_size=2**28)
        application.router.add_route("*", "/v1/{path:.*}", self._handle)
        self._runner = web.AppRunner(application, handler_cancellation=True, shutdown_timeout=0.05, access_log=None)

    @property
    def chats(self) -> list[Seen]:
        return [seen for seen in self.seen if seen.is_chat]

    @property
    def summaries(self) -> list[Seen]:
        return [seen for seen in self.seen if seen.is_summary]

    @property
    def notes(self) -> list[Seen]:
        return [seen for seen in self.seen if seen.is_notes]

    @property
    def queries(self) -> list[Seen]:
        return [seen for seen in self.seen if seen.is_query]

    @property
    def last(self) -> Seen:
        return next(seen for seen in reversed(self.seen) if seen.is_chat)

    def __enter__(self) -> Self:
        self._thread.start()
        asyncio.run_coroutine_threadsafe(self._listen(), self._loop).result()
        return self

    def __exit__(self, *_: object) -> None:
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _listen(self) -> None:
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=2048).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}/v1"

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        path = request.match_info["path"]
        if path == "models":
            return web.json_response({"data": self.models})
        body = json.loads(await request.read())
        if path == "embeddings":
            return await self._embeddings([body["input"]] if isinstance(body["input"], str) else body["input"])
        lines = lines_of(_PROTOCOLS[path], body)
        headers = {name.lower(): value for name, value in request.headers.items()}
        seen = Seen(_PROTOCOLS[path], body, headers, lines, tokens_of(lines, body, self.count))
        reply = self._refusal(seen) or self._behaviour(seen)(seen)
        seen.refused = isinstance(reply, Raw) and reply.status >= 400
        self.seen.append(seen)
        try:
            await asyncio.sleep(reply.delay)
            return await self._send(request, seen, reply)
        except (asyncio.CancelledError, ConnectionError):
            seen.abandoned = True
            raise asyncio.CancelledError from None

    def _behaviour(self, seen: Seen) -> Behaviour:
        if seen.is_notes:
            return self.write_notes
        if seen.is_query:
            return self.write_query_words
        return self.summarise if seen.is_summary else self.answer

    def _refusal(self, seen: Seen) -> Raw | None:
        if self.window and seen.tokens + seen.max_tokens > self.window:
            text = f"This model's maximum context length is {self.window} tokens. However, your messages resulted in"
            return error(400, f"{text} {seen.tokens} tokens.", "context_length_exceeded")
        if self.checks_pairs and (broken := broken_pairs(seen.lines)):
            return error(400, f"Tool calls and results do not pair up: {sorted(broken)}")
        return None

    async def _send(self, request: web.Request, seen: Seen, reply: Say | Raw) -> web.StreamResponse:
        if isinstance(reply, Raw):
            if isinstance(reply.body, list):
                return await _stream(request, reply.body, Say(pace=0.002))
            text = reply.body if isinstance(reply.body, str) else json.dumps(reply.body)
            return web.json_response(text=text, status=reply.status, headers=reply.headers)
        body = replies.whole(seen.protocol, reply, reply.prompt_tokens or seen.tokens)
        if seen.body.get("stream"):
            return await _stream(request, islice(replies.events(seen.protocol, body), reply.stop_after), reply)
        return web.json_response(body)

    async def _embeddings(self, texts: list[str]) -> web.Response:
        if self.embed is None:
            return web.json_response({"error": {"message": "down"}}, status=500)
        self.embedded += texts
        vectors = await asyncio.to_thread(self.embed, texts)
        data = [{"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(vectors)]
        usage = {"prompt_tokens": 1, "total_tokens": 1}
        return web.json_response({"object": "list", "model": "mock", "data": data, "usage": usage})


async def _stream(request: web.Request, pieces: Iterable[bytes], manner: Say) -> web.StreamResponse:
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(request)
    for piece in pieces:
        await response.write(piece)
        if manner.pace:
            await asyncio.sleep(manner.pace)
    if manner.abort and request.transport:
        await asyncio.sleep(0.05)
        request.transport.abort()
    return response
