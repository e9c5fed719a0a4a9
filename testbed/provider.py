"""A provider on loopback that speaks all three protocols and refuses what a real one would.

With a profile, it is one real provider instead: that provider's paths, key, formats, rules and way of counting.
"""

import asyncio
import json
import re
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Self

from aiohttp import web

from testbed import replies
from testbed.profiles import formats
from testbed.profiles.profile import Profile
from testbed.profiles.rules import Refusal
from testbed.prompts import Object, broken_pairs, count, lines_of, tokens_of
from testbed.replies import Say
from testbed.seen import Seen

_PROTOCOLS = {"chat/completions": "chat", "responses": "responses", "messages": "messages"}


@dataclass
class Raw:
    """A reply as given: a JSON body, or the pieces of a stream."""

    status: int
    body: Object | list[bytes] | str
    headers: dict[str, str] = field(default_factory=dict)
    delay: float = 0


Behaviour = Callable[[Seen], Say | Raw]


def error(status: int, message: str, code: str | None = None, **headers: str) -> Raw:
    body = {"type": "error", "error": {"message": message, "type": "invalid_request_error", "code": code}}
    return Raw(status, body, {name.replace("_", "-"): value for name, value in headers.items()})


def note_tags(seen: Seen) -> Say | Raw:
    """A summary that keeps every #tag it was shown, so that a test can follow a message through the summaries."""
    return Say(f"Notes on {' '.join(dict.fromkeys(re.findall(r'#[a-z0-9-]+', seen.text))) or 'nothing much'}.")


class Provider:
    def __init__(self, window: int | None = None, profile: Profile | None = None) -> None:
        self.window = window
        self.profile = profile
        self.heard: list[str] = []  # with a profile: the path and headers of every request, whatever came of it
        self.turned_away: list[tuple[int, str]] = []  # the status and path of each request with a wrong path or key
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
        self.port = 0
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        application = web.Application(client_max_size=2**28)
        if profile:
            application.router.add_route("*", "/{path:.*}", partial(self._handle_as, profile))
        else:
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

    def route(self, **changes: object) -> Object:
        """The settings that a user of this profile's provider would write."""
        assert self.profile
        window = {"context_window": self.window} if self.window else {}
        return {"name": "chat", "api_base": self.url, **self.profile.settings(), **window, **changes}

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
        self.port = self._runner.addresses[0][1]
        self.url = f"http://127.0.0.1:{self.port}{self.profile.base_path if self.profile else '/v1'}"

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
        return await self._reply(request, seen, self._refusal(seen) or self._behaviour(seen)(seen))

    async def _handle_as(self, profile: Profile, request: web.Request) -> web.StreamResponse:
        headers = {name.lower(): value for name, value in request.headers.items()}
        self.heard.append(f"{request.method} {request.path_qs} {headers}")
        body = json.loads(await request.read() or "{}")
        endpoint = profile.endpoint(request.method, request.path_qs)
        if refusal := profile.turn_away(endpoint, headers, body):
            self.turned_away.append((refusal.status, request.path_qs))
            return web.json_response(profile.error_body(refusal), status=refusal.status)
        assert endpoint
        if endpoint == "embeddings":
            return await self._embeddings([body["input"]] if isinstance(body["input"], str) else body["input"])
        if endpoint in formats.LISTINGS:
            return web.json_response(profile.listing(endpoint, self.window))

        seen = profile.read(endpoint, request.path_qs, headers, body, self.window)
        refusal = profile.refusal(seen, self.window)
        return await self._reply(request, seen, _raw(profile, refusal) if refusal else self._behaviour(seen)(seen))

    async def _reply(self, request: web.Request, seen: Seen, reply: Say | Raw) -> web.StreamResponse:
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
        if self.profile:
            body = self.profile.reply(seen, reply, earlier=[other for other in self.seen if other is not seen])
            if not seen.is_stream:
                return web.json_response(body)
            content_type, pieces = self.profile.stream(seen, body)
            return await _stream(request, islice(pieces, reply.stop_after), reply, content_type)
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


def _raw(profile: Profile, refusal: Refusal) -> Raw:
    return Raw(refusal.status, profile.error_body(refusal), dict(profile.error_headers))


async def _stream(
    request: web.Request, pieces: Iterable[bytes], manner: Say, content_type: str = formats.SSE
) -> web.StreamResponse:
    response = web.StreamResponse(headers={"content-type": content_type})
    await response.prepare(request)
    for piece in pieces:
        await response.write(piece)
        if manner.pace:
            await asyncio.sleep(manner.pace)
    if manner.abort and request.transport:
        await asyncio.sleep(0.05)
        request.transport.abort()
    return response
