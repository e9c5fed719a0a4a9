"""What clients and providers send: requests, resent histories and streams."""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress
from unittest import mock

from context_proxy.engine import resent_bytes
from context_proxy.engine.resent_bytes import parse_body, parse_request
from context_proxy.errors import ProxyError
from context_proxy.history.incoming import IncomingMessages
from context_proxy.history.message import Kind, MessageReader
from context_proxy.protocols import ADAPTERS, sse
from context_proxy.protocols.base import Prompt, Request
from context_proxy.protocols.clip import Clip
from context_proxy.providers.refusals import read_refusal
from context_proxy.text import jsonio
from scripts.fuzz.damage import damaged
from testbed import replies

_ADAPTERS = list(ADAPTERS.values())
_LOOP = asyncio.new_event_loop()


def request(data: bytes) -> None:
    """Anything is refused with a ProxyError, or can be stored, shortened and sent."""
    adapter = _ADAPTERS[sum(data[:1]) % 3]
    try:
        body = damaged(parse_body(data[9:], adapter.field), data[1:9])
        parsed = adapter.parse(body)
        reader = MessageReader(adapter.name, adapter.read, len)
        path = IncomingMessages(parsed.items, reader, field=adapter.field).complete(())
    except ProxyError:
        return
    try:
        for item in parsed.system_messages:
            adapter.read(item)
    except ValueError:
        return
    items = []
    for node in path:
        short = adapter.shorten(node.item(), Clip(40))
        assert adapter.read(short).ids(Kind.CALL) == adapter.read(node.item()).ids(Kind.CALL)
        items.append(adapter.prepend(adapter.without_thinking(short) or short, "Recalled."))
    for placement in ("system", "merged", "user"):
        jsonio.dumps(adapter.assemble(parsed, Prompt(parsed.system_messages, items, "Summary.", placement, 99)))


def resent(data: bytes) -> None:
    """A body is read the same way, whatever the same caller has sent before. Its first bytes say how the two differ."""
    adapter, earlier = _ADAPTERS[sum(data[:1]) % 3], data[9:]
    place, cut = int.from_bytes(data[1:3]) % (len(earlier) + 1), sum(data[3:4]) % 8
    later = earlier[:place] + data[4:9].strip(b"\0") + earlier[place + cut :]

    async def compare() -> None:
        recogniser = resent_bytes.Recogniser(cache_bytes=0)
        for body in (earlier, later, earlier):
            assert await _outcome(recogniser.parse(body, adapter, "")) == await _outcome(parse_request(body, adapter))

    with mock.patch.object(resent_bytes, "BLOCK_BYTES", 100):
        _LOOP.run_until_complete(compare())


async def _outcome(parsing: Awaitable[Request]) -> object:
    try:
        parsed = await parsing
    except ProxyError as refusal:
        return refusal.message
    # As JSON, since NaN is not equal to itself.
    return jsonio.dumps([list(parsed.items), parsed.system_messages]), parsed.offset, parsed.references


def stream(data: bytes) -> None:
    """No byte is lost, where the chunks end makes no difference, and nothing raises but ValueError."""
    adapter, size, raw = _ADAPTERS[sum(data[:1]) % 3], 1 + sum(data[1:2]) ** 2 // 16, data[9:]
    reader = sse.Reader()
    events = [event for start in range(0, len(raw), size) for event in reader.feed(raw[start : start + size])]
    events += filter(None, [reader.finish()])
    assert b"".join(event.raw for event in events) == raw
    whole = sse.Reader()
    assert [e.data for e in [*whole.feed(raw), whole.finish()] if e and e.data] == [e.data for e in events if e.data]
    parsed = adapter.parse({"model": "m", adapter.field: [{"role": "user"}], "previous_response_id": "r"})
    assembler = adapter.assembler(parsed)
    for number, event in enumerate(events):
        if event.data and number == sum(data[2:3]) % len(events):
            with suppress(ValueError):
                event = sse.Event(event.raw, jsonio.dumps(damaged(jsonio.loads(event.data), data[3:9])))
        assembler.feed(event)
    read_refusal(400, raw)
    for item in assembler.reply().items:
        jsonio.dumps(item)
        with suppress(ValueError):
            adapter.read(item).tokens(len)


def seeds(name: str) -> list[bytes]:
    say = replies.Say("Hi é.", [("c", "f", {"a": "b"})])
    samples = []
    for number, adapter in enumerate(_ADAPTERS):
        reply = replies.whole(adapter.name, say, 9)
        image = {"role": "user", "content": [{"type": "text", "text": "Look."}, {"type": "image_url", "image_url": {}}]}
        results = {
            "chat": {"role": "tool", "tool_call_id": "c", "content": "Found."},
            "responses": {"type": "function_call_output", "call_id": "c", "output": "Found."},
            "messages": {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "Found."}]},
        }
        items = [{"role": "system", "content": "Be."}, image, *adapter.reply(reply, None).items, results[adapter.name]]
        body = {"model": "m", adapter.field: items, "system": "Be.", "max_tokens": 9, "thinking": {"budget_tokens": 99}}
        sample = jsonio.dumps(body) if name != "stream" else b"".join(replies.events(adapter.name, reply))
        samples.append(bytes([number, 60, *[0] * 7]) + sample)
    return samples
