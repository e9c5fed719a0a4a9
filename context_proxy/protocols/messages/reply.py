"""Reads an Anthropic message, whether it came whole or was put together from a stream."""

from contextlib import suppress
from typing import Any

from context_proxy.errors import ProxyError
from context_proxy.protocols import sse
from context_proxy.protocols.base import EventKind, Reply, Usage, anthropic_error
from context_proxy.protocols.parts import parse_reply
from context_proxy.protocols.sse import Fragments, joined
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object, as_count, as_object, as_objects, as_text, without_nulls

CACHE_FIELDS = ("cache_read_input_tokens", "cache_creation_input_tokens")

# Every other type of event is data.
_EVENT_KINDS = {
    "message_stop": EventKind.END,
    "error": EventKind.ERROR,
    **dict.fromkeys(sse.KEEP_ALIVE_TYPES, EventKind.KEEP_ALIVE),
}


def read_reply(content: Any, *, stop_reason: Any, usage: Object, context_management: Any = None) -> Reply:
    # The API refuses an empty text block or an empty message when the reply is sent back, so neither is kept.
    blocks = [without_nulls(block) for block in as_objects(content) if not _is_empty_text(block)]
    items = [{"role": "assistant", "content": blocks}] if blocks else []
    return Reply(
        items=items,
        usage=_read_usage(usage, blocks)._replace(was_cleared=bool(as_object(context_management).get("applied_edits"))),
        cut_off=stop_reason == "max_tokens",
        refused=stop_reason == "refusal",
    )


class MessagesAssembler:
    """A `StreamAssembler`.

    After `message_start`, each content block opens with `content_block_start` and grows by `content_block_delta`
    events, which name it by its index. `message_delta` brings the stop reason and the final usage, and `message_stop`
    closes the stream. A tool call's input arrives as pieces of JSON text, which can be parsed only once they are all
    there.
    """

    signs: tuple[bytes, ...] = (b"message_stop", b"error")

    def __init__(self) -> None:
        self._blocks: dict[int, Object] = {}  # by index
        self.usage: Object = {}
        self.stop_reason: Any = None
        self._context_management: Any = None

    @property
    def finished(self) -> bool:
        return self.stop_reason is not None

    def feed(self, event: sse.Event) -> tuple[EventKind, bytes]:
        payload = event.payload()
        if payload is None:
            kind = EventKind.KEEP_ALIVE if event.is_keep_alive else EventKind.DATA
            return kind, event.raw

        event_type = as_text(payload.get("type"))
        index = as_count(payload.get("index")) or 0
        if event_type == "content_block_delta":
            # A block that was never opened is taken to be text.
            block = self._blocks.setdefault(index, {"type": "text"})
            _add_delta(block, as_object(payload.get("delta")))
        elif event_type == "content_block_start":
            self._blocks[index] = as_object(payload.get("content_block"))
        elif event_type in ("message_start", "message_delta"):
            self._update_message(payload)
        return _EVENT_KINDS.get(event_type, EventKind.DATA), event.raw

    def reply(self) -> Reply:
        blocks = [_finished_block(self._blocks[index]) for index in sorted(self._blocks)]
        return read_reply(
            blocks, stop_reason=self.stop_reason, usage=self.usage, context_management=self._context_management
        )

    def failure(self, error: ProxyError) -> bytes:
        return sse.encode(anthropic_error(error), name="error")

    def _update_message(self, payload: Object) -> None:
        # `message_start` has the usage inside its message, and `message_delta` at the top.
        message = as_object(payload.get("message", payload))
        for key, count in as_object(message.get("usage")).items():
            # A later zero or null does not erase a count that an earlier event gave.
            if count or key not in self.usage:
                self.usage[key] = count
        self._context_management = message.get("context_management") or self._context_management
        self.stop_reason = as_object(payload.get("delta")).get("stop_reason") or self.stop_reason


def _is_empty_text(block: Object) -> bool:
    return block.get("type") == "text" and not block.get("text")


def _read_usage(usage: Object, blocks: list[Object]) -> Usage:
    read = Usage(
        prompt=_prompt_tokens(usage),
        completion=as_count(usage.get("output_tokens")),
        cached=as_count(usage.get("cache_read_input_tokens")),
        cache_written=as_count(usage.get("cache_creation_input_tokens")),
        written_for_an_hour=as_count(as_object(usage.get("cache_creation")).get("ephemeral_1h_input_tokens")) or 0,
    )
    iterations = as_objects(usage.get("iterations"))
    # Code execution and MCP tools have no counter in `server_tool_use`, and show only by their results.
    has_results = any(as_text(block.get("type")).endswith(("_tool_result", "compaction")) for block in blocks)
    if len(iterations) <= 1 and not has_results and not any(as_object(usage.get("server_tool_use")).values()):
        return read
    # Only the first call read the prompt as it was sent, and not even that one if a tool's result opens the reply.
    opens_with_result = bool(blocks) and as_text(blocks[0].get("type")).endswith("_tool_result")
    is_measured = bool(iterations) and iterations[0].get("type") == "message" and not opens_with_result
    return read._replace(has_inner_calls=True, first_prompt=_prompt_tokens(iterations[0]) if is_measured else None)


def _prompt_tokens(usage: Object) -> int | None:
    """Unlike OpenAI's count, `input_tokens` leaves out what was read from the cache or written to it."""
    uncached = as_count(usage.get("input_tokens"))
    if uncached is None:
        return None
    return uncached + sum(as_count(usage.get(field)) or 0 for field in CACHE_FIELDS)


def _add_delta(block: Object, delta: Object) -> None:
    """Each string in a delta continues the block's field of the same name: `text`, `thinking` and so on."""
    for key, value in delta.items():
        if key == "citation":
            block["citations"] = [*as_objects(block.get("citations")), value]
        elif key != "type" and isinstance(value, str):
            if not isinstance(block.get(key), Fragments):
                block[key] = Fragments([as_text(block.get(key))])
            block[key].append(value)


def _finished_block(streamed: Object) -> Object:
    block: Object = joined(streamed)
    input_json = as_text(block.pop("partial_json", ""))
    if input_json:
        # The JSON is incomplete if `max_tokens` cut it off. The call then keeps the empty input that it opened with.
        with suppress(ValueError):
            block["input"] = parse_reply(jsonio.encode_text(input_json))
    return block
