"""context-proxy demo"""

import asyncio
import re
import secrets
import signal
import socket
import sys
import tempfile
import threading
import time
import webbrowser
from argparse import Namespace
from collections.abc import AsyncIterator
from pathlib import Path

from context_proxy.cli import serve
from context_proxy.cli.replay import Player, keyword_summary, offline_settings
from context_proxy.cli.saved.conversation import Saved
from context_proxy.cli.saved.files import read_saved
from context_proxy.errors import ProxyError, UsageError
from context_proxy.history.conversation import ConversationKey, RequestRecord
from context_proxy.history.exchange import TOOL_NAME
from context_proxy.protocols import ADAPTERS, sse
from context_proxy.providers.routes import Providers
from context_proxy.providers.upstream import ANONYMOUS, Caller, Target, UpstreamResponse
from context_proxy.recall.quotes import CLOSING, OPENING
from context_proxy.recall.words import plain_terms
from context_proxy.settings.schema import Settings
from context_proxy.telemetry import logs
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object
from context_proxy.text.plain import SHORT_FENCE
from context_proxy.web.app import Application

_STEM_CHARACTERS = 5
_WINDOW = 1500
_USUAL_PORT = 8000
_KEY = ConversationKey.of_user(ANONYMOUS, "demo", None)
# In the middle of the sample's last run, an invoice names a supplier whose quote was folded long before.
_LOOKUP = {
    "role": "assistant",
    "content": None,
    "tool_calls": [
        {
            "id": "call_recall",
            "type": "function",
            "function": {"name": TOOL_NAME, "arguments": '{"query": "Northside Event Hire"}'},
        }
    ],
}
_REQUEST = """\
  curl {address}/v1/chat/completions -H 'X-Conversation-Id: demo' -H 'X-Context-History: append' \\
    -d '{{"model": "demo", "messages": [{{"role": "user", "content": "Who is allergic to what?"}}]}}'"""


def run(options: Namespace) -> None:
    listener = _listen(options.port)
    address = f"http://127.0.0.1:{listener.getsockname()[1]}"
    inspector = f"{address}/ui/#/c/{_KEY.name}"
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # so that the folder is removed
    _stop_on_hangup()
    logs.configure("text")
    with tempfile.TemporaryDirectory(prefix="context-proxy-demo-") as folder:
        settings = offline_settings(Path(folder), route="demo", model="gpt-4o", window=_WINDOW, tool="always")
        (sample,) = read_saved(Path(__file__).with_name("demo.jsonl")).conversations
        compressions = sum(request.compression for request in asyncio.run(_play(settings, sample)))
        messages = len(sample.request.items)
        print(f"A sample conversation of {messages} messages went through a window of {_WINDOW:,} tokens,")
        print(f"with {compressions} compressions. The model is a built-in stand-in that only quotes.")
        print("In the last request, it fetches a folded price with the recall tool.")
        print(f"\nInspector: {inspector}\n\nAsk about something that was folded:\n{_REQUEST.format(address=address)}")
        print("\nCtrl-C stops the demo, and nothing is kept.", flush=True)
        if not options.no_browser and sys.stdout.isatty():
            threading.Thread(target=webbrowser.open, args=(inspector,), daemon=True).start()
        stand_in = _StandIn(settings.routes, environment={})
        serve.serve(Application(settings, providers=stand_in, summary_model=keyword_summary), settings, listener)


def _listen(port: int | None) -> socket.socket:
    if port is not None:
        return serve.listen("127.0.0.1", port)
    try:
        return serve.listen("127.0.0.1", _USUAL_PORT)
    except UsageError:
        return serve.listen("127.0.0.1", 0)


def _stop_on_hangup() -> None:
    """It has nothing to reload, so it stops as it does for SIGTERM, unless it runs under nohup."""
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))


async def _play(settings: Settings, sample: Saved) -> list[RequestRecord]:
    async with Player(settings).running() as player:
        async for refusal in player.play(sample, _KEY, lookups={len(sample.request.items) - 1: _LOOKUP}):
            if refusal:
                raise refusal
        return await player.requests(_KEY)


class _StandIn(Providers):
    """The demo's provider, which is no model. It answers with the recalled quote that is closest to the question."""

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
