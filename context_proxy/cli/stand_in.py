"""A provider that is no model at all, for replay and the demo. It says so in everything that it writes."""

import re
import secrets
import time
from collections import Counter
from collections.abc import AsyncIterator, Sequence

from context_proxy.app import ADAPTERS
from context_proxy.errors import ProxyError
from context_proxy.planning.budget import Window
from context_proxy.protocols import sse
from context_proxy.providers.bundled import count
from context_proxy.providers.routes import Providers
from context_proxy.providers.upstream import Caller, Target, UpstreamResponse
from context_proxy.recall.passages import CLOSING, OPENING
from context_proxy.recall.terms import subject_terms
from context_proxy.settings.schema import Route
from context_proxy.text import jsonio
from context_proxy.text.clipping import trim
from context_proxy.text.jsonio import Object

SUMMARISER = "stand-in-summariser"
_LABEL = "Stand-in summary (keywords, no model):"
_JSON = [("content-type", "application/json")]


class StandIn(Providers):
    def __init__(self, routes: Sequence[Route]) -> None:
        super().__init__(routes, {})
        self.scripted: list[Object] | None = None  # the items of the next reply

    def start(self) -> None:
        """There is no transport to load."""

    async def window(self, target: Target, ask: bool = True) -> Window | None:
        return target.window

    async def send(self, target: Target, protocol: str, body: Object, caller: Caller) -> UpstreamResponse:
        if target.name == SUMMARISER:
            text = _keywords(body["messages"][0]["content"], body["max_tokens"] * 5 // 7)
            return UpstreamResponse(200, _JSON, jsonio.dumps(_completion({"role": "assistant", "content": text})))
        if self.scripted is not None:
            return UpstreamResponse(200, _JSON, jsonio.dumps(_scripted(protocol, self.scripted)))
        if protocol != "chat":
            raise ProxyError(400, "demo_only", "The demo's stand-in answers /v1/chat/completions alone.")
        message = {"role": "assistant", "content": _answer(body["messages"])}
        if body.get("stream"):
            return UpstreamResponse(200, [("content-type", "text/event-stream")], chunks=_stream(message))
        return UpstreamResponse(200, _JSON, jsonio.dumps(_completion(message)))


def _keywords(prompt: str, tokens: int) -> str:
    text = prompt.rpartition("</transcript")[0].partition("\n<transcript")[2].replace(_LABEL, "")
    words = Counter(re.findall(r"\b[^\W_]{4,}\b", re.sub(r"^(TOOL: [\[{].*|[A-Z]+:)", "", text, flags=re.MULTILINE)))
    ranked = sorted(filter(subject_terms, words), key=lambda word: -words[word] * len(word))
    text = trim(f"{_LABEL} {', '.join(ranked[:tokens]) or 'none'}.", tokens, count)
    return (text.rpartition(",")[0] or text) + "." if text.endswith("…") else text


def _answer(messages: list[Object]) -> str:
    latest = ADAPTERS["chat"].read(messages[-1]).text()
    opening = f"[Stand-in, not a language model] I was given {len(messages)} message{'s' * (len(messages) > 1)}."
    if not latest.startswith(OPENING):
        return f"{opening} Nothing was recalled for the last one."
    recalled, _, question = latest.removeprefix(OPENING).partition(CLOSING)
    stems = [term[:5] for term in subject_terms(question)]
    best = max(recalled.splitlines(), key=lambda line: sum(stem in line.lower() for stem in stems))
    return f"{opening} The recalled line closest to the question is: {best}"


def _completion(message: Object, kind: str = "chat.completion", key: str = "message", done: bool = True) -> Object:
    choice = {"index": 0, key: message, "finish_reason": "stop" if done else None}
    identity = {"id": f"chatcmpl-{secrets.token_hex(6)}", "created": int(time.time()), "model": "stand-in"}
    return {**identity, "object": kind, "choices": [choice]}


async def _stream(message: Object) -> AsyncIterator[bytes]:
    yield sse.encode(_completion(message, "chat.completion.chunk", "delta", done=False))
    yield sse.encode(_completion({}, "chat.completion.chunk", "delta")) + b"data: [DONE]\n\n"


def _scripted(protocol: str, items: list[Object]) -> Object:
    if protocol == "responses":
        return {"status": "completed", "output": items}
    if protocol == "chat":
        return _completion(items[0]) if items else {"choices": []}
    content = items[0].get("content") if items else []
    return {"content": [{"type": "text", "text": content}] if isinstance(content, str) else content}
