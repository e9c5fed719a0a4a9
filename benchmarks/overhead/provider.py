"""A provider that answers at once. It parses no long request, so that it is never the bottleneck.

A request's `seed`, which every contender passes on, is the pause between its stream's chunks in milliseconds.
"""

import asyncio
import re
from collections import Counter

import orjson
from aiohttp import web

from benchmarks.overhead import text
from benchmarks.overhead.serving import listen
from context_proxy.recall.quotes import OPENING
from context_proxy.summaries.message import MARKER

MODEL = "gpt-4o-mini"
ROOMY_MODEL = "gpt-4o"
RETAKE = "top_p"  # a request with this field gets another reply to the same question
SUMMARISER = "gpt-4.1-nano"
_EDGE = 400  # a body's other fields stand before or after its messages
_OPENING_BYTES = 80_000  # the summary comes after any tools and instructions
_STREAM = re.compile(rb'"stream": ?true')
_PAUSE = re.compile(rb'"seed": ?(\d+)')
_HEAD = {"id": "chatcmpl-benchmark", "created": 1_700_000_000, "model": MODEL}


def _event(**fields: object) -> bytes:
    return b"data: %b\n\n" % orjson.dumps({**_HEAD, "object": "chat.completion.chunk", **fields})


def _delta(finish: str | None = None, **delta: str) -> bytes:
    return _event(choices=[{"index": 0, "delta": delta, "finish_reason": finish}])


_OPENING, _WORD, _STOP = _delta(role="assistant", content=""), _delta(content="%b"), _delta("stop")


class Provider:
    def __init__(self) -> None:
        self._seen: Counter[str] = Counter()
        self._summaries: set[int] = set()
        self._sender = ""
        self._streams = 0

    async def report(self, request: web.Request) -> web.Response:
        """What has arrived since the last report. Whoever asks is the one that sends next."""
        self._sender = request.query["sender"]
        seen, self._seen = self._seen, Counter()
        return web.json_response(seen)

    async def complete(self, request: web.Request) -> web.StreamResponse:
        body = await request.read()
        edges = body[:_EDGE] + body[-_EDGE:]
        if SUMMARISER.encode() in edges:
            self._seen["summariser_calls"] += 1
            return _whole(body, text.summary(orjson.loads(body)["messages"][-1]["content"]))
        self._seen["chats"] += 1
        if MARKER.encode() in body[:_OPENING_BYTES]:
            self._note_compressed(orjson.loads(body)["messages"])
        end, streamed = body.rindex(b'?"') + 1, bool(_STREAM.search(edges))
        reply = text.reply(body[max(end - 100, 0) : end], streamed, is_retake=RETAKE.encode() in edges)
        if not streamed:
            return _whole(body, reply)
        usage = _event(choices=[], usage=_usage(body, reply)) if b"include_usage" in edges else b""
        pause = _PAUSE.search(edges)
        return await self._stream(request, reply, usage, int(pause[1]) / 1000 if pause else 0)

    def _note_compressed(self, messages: list[dict[str, str]]) -> None:
        summary = hash((self._sender, *(one["content"] for one in messages[:2] if one["role"] == "system")))
        self._seen["compressed"] += 1
        self._seen["compressions"] += summary not in self._summaries
        self._seen["recalled"] += messages[-1]["content"].startswith(OPENING)
        self._summaries.add(summary)

    async def _stream(self, request: web.Request, reply: str, usage: bytes, pause: float) -> web.StreamResponse:
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        self._streams += 1
        self._seen["most_streams"] = max(self._seen["most_streams"], self._streams)
        try:
            await response.prepare(request)
            await response.write(_OPENING)
            for word in re.findall(rb" ?\S+", reply.encode()):
                await response.write(_WORD % word)
                if pause:
                    await asyncio.sleep(pause)
            await response.write_eof(_STOP + usage + b"data: [DONE]\n\n")
        except ConnectionError:
            self._seen["abandoned"] += 1
        finally:
            self._streams -= 1
        return response


def _usage(body: bytes, reply: str) -> dict[str, int]:
    prompt, completion = round(len(body) / text.BYTES_PER_TOKEN), reply.count(" ") + 1
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


def _whole(body: bytes, reply: str) -> web.Response:
    choice = {"index": 0, "message": {"role": "assistant", "content": reply}, "finish_reason": "stop"}
    answer = {**_HEAD, "object": "chat.completion", "choices": [choice], "usage": _usage(body, reply)}
    return web.Response(body=orjson.dumps(answer), content_type="application/json")


if __name__ == "__main__":
    provider = Provider()
    text.reply(b"", streamed=False)  # load the vocabulary before the first request
    listen(provider.complete, web.get("/seen", provider.report))
