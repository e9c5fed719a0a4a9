"""The demo's provider, which is no model at all. It answers with the recalled quote that is closest to the question."""

import re
import secrets
import time
from collections.abc import AsyncIterator

from context_proxy.errors import ProxyError
from context_proxy.protocols import sse
from context_proxy.protocols.registry import ADAPTERS
from context_proxy.providers.routes import Providers
from context_proxy.providers.upstream import Caller, Target, UpstreamResponse
from context_proxy.recall.keywords import plain_terms
from context_proxy.recall.quotes import CLOSING, OPENING
from context_proxy.text import jsonio
from context_proxy.text.fences import SHORT_FENCE
from context_proxy.text.jsonio import Object

_STEM_CHARACTERS = 5


class StandIn(Providers):
    def start(self) -> None:
        """There is no transport to load."""

    async def send(self, target: Target, protocol: str, body: Object, caller: Caller) -> UpstreamResponse:
        if protocol != "chat":
            raise ProxyError(400, "demo_only", "The demo's stand-in answers /v1/chat/completions alone.")
        message = {"role": "assistant", "content": _answer(body["messages"])}
        if body.get("stream"):
            return UpstreamResponse(200, [("content-type", "text/event-stream")], chunks=_stream(message))
        completion = _envelope("chat.completion", {"message": message, "finish_reason": "stop"})
        return UpstreamResponse(200, [("content-type", "application/json")], body=jsonio.dumps(completion))


def _answer(messages: list[Object]) -> str:
    noun = "message" if len(messages) == 1 else "messages"
    opening = f"[Stand-in, not a language model] I was given {len(messages)} {noun}."
    latest = ADAPTERS["chat"].read(messages[-1]).text()
    record, _, question = latest.partition(CLOSING)
    quotes = re.split(rf"\n{SHORT_FENCE}\w* ", record)[1:]
    if not latest.startswith(OPENING) or not quotes:
        return f"{opening} Nothing was recalled for the last one."
    stems = [term[:_STEM_CHARACTERS] for term in plain_terms(question)]
    closest = max(quotes, key=lambda quote: sum(stem in quote.lower() for stem in stems))
    speaker, _, text = closest.partition("\n")
    return f"{opening} The recalled quote closest to the question is: {speaker}: {text}"


def _envelope(kind: str, choice: Object) -> Object:
    identity = {"id": f"chatcmpl-{secrets.token_hex(6)}", "created": int(time.time()), "model": "stand-in"}
    return {**identity, "object": kind, "choices": [{"index": 0, **choice}]}


async def _stream(message: Object) -> AsyncIterator[bytes]:
    yield sse.encode(_envelope("chat.completion.chunk", {"delta": message, "finish_reason": None}))
    yield sse.encode(_envelope("chat.completion.chunk", {"delta": {}, "finish_reason": "stop"}))
    yield b"data: [DONE]\n\n"
