"""Puts a streamed Anthropic message back together."""

from contextlib import suppress
from typing import Any

from context_proxy.errors import ProxyError
from context_proxy.protocols import sse
from context_proxy.protocols.adapter import EventKind, Reply, Usage
from context_proxy.protocols.envelope import payload_of
from context_proxy.protocols.fragments import Fragments, joined
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object, as_count, as_object, as_objects, as_text

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
}
_STEPS = {"message_stop": EventKind.END, "error": EventKind.ERROR}


def anthropic_error(error: ProxyError) -> Object:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": error.message, "code": error.code}}


def read_reply(content: Any, stop: Any, usage: Object) -> Reply:
    """Empty text blocks are left out, since the API refuses them when the reply is sent back."""
    blocks = [{key: value for key, value in block.items() if value is not None} for block in as_objects(content)]
    blocks = [block for block in blocks if block.get("type") != "text" or block.get("text")]
    fresh, cached = as_count(usage.get("input_tokens")), as_count(usage.get("cache_read_input_tokens"))
    written = as_count(usage.get("cache_creation_input_tokens"))
    prompt = None if fresh is None else fresh + (cached or 0) + (written or 0)
    counts = Usage(prompt, as_count(usage.get("output_tokens")), cached)
    items = [{"role": "assistant", "content": blocks}] if blocks else []
    return Reply(items, counts, stop == "max_tokens", stop == "refusal")


class MessagesAssembler:
    signs: tuple[bytes, ...] = (b"message_stop", b"error")

    def __init__(self) -> None:
        self._blocks: dict[int, Object] = {}
        self._usage: Object = {}
        self._stop: Any = None

    @property
    def finished(self) -> bool:
        return self._stop is not None

    def feed(self, event: sse.Event) -> tuple[EventKind, bytes]:
        payload = payload_of(event)
        kind, index = as_text(payload.get("type")), as_count(payload.get("index")) or 0
        if kind == "content_block_delta":
            self._add(self._blocks.setdefault(index, {"type": "text"}), as_object(payload.get("delta")))
        elif kind == "content_block_start":
            self._blocks[index] = as_object(payload.get("content_block"))
        elif kind in ("message_start", "message_delta"):
            usage = as_object(as_object(payload.get("message", payload)).get("usage"))
            self._usage.update({key: value for key, value in usage.items() if value or key not in self._usage})
            self._stop = as_object(payload.get("delta")).get("stop_reason") or self._stop
        return _STEPS.get(kind, EventKind.DATA), event.raw

    def reply(self) -> Reply:
        blocks = [joined(block) for _, block in sorted(self._blocks.items())]
        for block in blocks:
            if text := as_text(block.pop("partial_json", "")):
                with suppress(ValueError):  # cut off by max_tokens: the call keeps its empty input
                    block["input"] = jsonio.loads(jsonio.encode_text(text))
        return read_reply(blocks, self._stop, self._usage)

    def failure(self, error: ProxyError) -> bytes:
        return sse.encode(anthropic_error(error), "error")

    def _add(self, block: Object, delta: Object) -> None:
        for key, value in delta.items():
            if key == "citation":
                block["citations"] = [*as_objects(block.get("citations")), value]
            elif key != "type" and isinstance(value, str):
                if not isinstance(block.get(key), Fragments):
                    block[key] = Fragments([as_text(block.get(key))])
                block[key].append(value)
