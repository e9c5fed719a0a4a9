"""Fuzzes the stream parser or the request parser: python -m scripts.fuzz stream|request [libFuzzer flags]."""

import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import atheris

with atheris.instrument_imports(include=["context_proxy"]):
    from context_proxy.engine.parsing import parse_body
    from context_proxy.errors import ProxyError
    from context_proxy.history.content import Kind
    from context_proxy.history.incoming import IncomingMessages
    from context_proxy.history.messages import MessageReader
    from context_proxy.protocols import sse
    from context_proxy.protocols.adapter import Prompt
    from context_proxy.protocols.registry import ADAPTERS
    from context_proxy.protocols.shortening import Clip
    from context_proxy.providers.refusals import read_refusal
    from context_proxy.text import jsonio

from testbed import replies

_ADAPTERS = list(ADAPTERS.values())
_SWAPS: list[Any] = [
    None,
    True,
    -1,
    2**70,
    1.5,
    "",
    "\ud83d",
    "x " * 400,
    [],
    [None],
    [[]],
    [{}],
    ["x"],
    {},
    {"type": []},
]
_WORDS = """role content type text tool_calls function arguments id name index delta choices finish_reason usage error
    thinking signature tool_use tool_result input output call_id reasoning reasoning_content thinking_blocks custom
    function_call item_reference image_url system developer user assistant tool source document citation summary"""


def _damaged(value: Any, choices: bytes) -> Any:
    """Random bytes are seldom JSON, so well-formed JSON is also damaged: values swapped, and keys renamed."""
    words = _WORDS.split()
    for place, action in zip(choices[::2], choices[1::2], strict=False):
        slots: list[tuple[Any, Any]] = []
        pending = [value]
        while pending and len(slots) < 256:
            parent = pending.pop()
            for key in parent if isinstance(parent, dict) else range(len(parent)) if isinstance(parent, list) else ():
                slots.append((parent, key))
                pending.append(parent[key])
        if slots and action:
            parent, key = slots[place % len(slots)]
            if action < 128:
                parent[key] = jsonio.loads(jsonio.dumps([*_SWAPS, *words][action % (len(_SWAPS) + len(words))]))
            elif isinstance(parent, dict):
                parent[words[action % len(words)]] = parent.pop(key)
    return value


def request(data: bytes) -> None:
    """Anything is refused with a ProxyError, or can be stored, shortened and sent."""
    adapter = _ADAPTERS[sum(data[:1]) % 3]
    try:
        body = _damaged(parse_body(data[9:], adapter.field), data[1:9])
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
        jsonio.dumps(
            adapter.assemble(
                parsed, Prompt(parsed.system_messages, items, "Summary.", placement, 99, [0][: len(items)])
            )
        )


def stream(data: bytes) -> None:
    """No byte is lost, where the chunks end makes no difference, and nothing raises but ValueError."""
    adapter, size, raw = _ADAPTERS[sum(data[:1]) % 3], 1 + sum(data[1:2]) ** 2 // 16, data[9:]
    splitter = sse.Splitter()
    events = [event for start in range(0, len(raw), size) for event in splitter.feed(raw[start : start + size])]
    events += filter(None, [splitter.finish()])
    assert b"".join(event.raw for event in events) == raw
    whole = sse.Splitter()
    assert [e.data for e in [*whole.feed(raw), whole.finish()] if e and e.data] == [e.data for e in events if e.data]
    parsed = adapter.parse({"model": "m", adapter.field: [{"role": "user"}], "previous_response_id": "r"})
    assembler = adapter.assembler(parsed)
    for number, event in enumerate(events):
        if event.data and number == sum(data[2:3]) % len(events):
            with suppress(ValueError):
                event = sse.Event(event.raw, jsonio.dumps(_damaged(jsonio.loads(event.data), data[3:9])))
        assembler.feed(event)
    read_refusal(400, raw)
    for item in assembler.reply().items:
        jsonio.dumps(item)
        with suppress(ValueError):
            adapter.read(item).tokens(len)


def _seeds(name: str) -> list[bytes]:
    say = replies.Say("Hi é.", [("c", "f", {"a": "b"})])
    seeds = []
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
        sample = jsonio.dumps(body) if name == "request" else b"".join(replies.events(adapter.name, reply))
        seeds.append(bytes([number, 60, *[0] * 7]) + sample)
    return seeds


def main() -> None:
    targets: dict[str, Callable[[bytes], None]] = {"request": request, "stream": stream}
    if (name := "".join(sys.argv[1:2])) not in targets:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(_seeds(name)):
            Path(corpus, str(number)).write_bytes(seed)
        atheris.Setup([sys.argv[0], corpus, "-max_total_time=600", *sys.argv[2:]], targets[name])
        atheris.Fuzz()


if __name__ == "__main__":
    main()
