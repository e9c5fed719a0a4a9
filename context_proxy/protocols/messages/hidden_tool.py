"""Hidden tools in Anthropic Messages. The rounds' blocks follow one another, without the hidden calls.

From a call that its arguments may make a hidden one, a stream's blocks wait until the last of them is over.
"""

from collections.abc import Sequence
from typing import Any, ClassVar

from context_proxy.protocols import sse
from context_proxy.protocols.base import EventKind, Reply, Request
from context_proxy.protocols.hidden_tool import (
    Hidden,
    HiddenTools,
    Indexes,
    Result,
    RoundAssembler,
    Tool,
    joined_usage,
    joined_usage_object,
)
from context_proxy.protocols.messages.reply import CACHE_FIELDS, MessagesAssembler
from context_proxy.protocols.parts import as_parts
from context_proxy.text.jsonio import Object, as_count, as_object, as_objects, as_text


class MessagesTools(HiddenTools):
    no_call: ClassVar[Object] = {"type": "none"}

    def can_offer(self, name: str, body: Object) -> bool:
        # A thread would keep the hidden calls, and the client would continue it from the wrong round's ID.
        return not body.get("thread") and super().can_offer(name, body)

    def definition(self, tool: Tool) -> Object:
        return {"name": tool.name, "description": tool.description, "input_schema": tool.parameters}

    def forces_a_call(self, body: Object) -> bool:
        return as_object(body.get("tool_choice")).get("type") in ("any", "tool")

    def result_items(self, results: Sequence[Result]) -> list[Object]:
        blocks = [{"type": "tool_result", "tool_use_id": result.call_id, "content": result.text} for result in results]
        return [{"role": "user", "content": blocks}] if blocks else []

    def before_results(self, hidden: list[Object], item: Object) -> list[Object]:
        """The API wants all the results of one reply in one message, ahead of anything else in it."""
        blocks = [block for message in (*hidden, item) for block in as_parts(message.get("content"))]
        blocks.sort(key=lambda block: as_object(block).get("type") != "tool_result")
        return [{**item, "content": blocks}]

    def joined_reply(self, rounds: Sequence[Reply]) -> Reply:
        blocks = self._shown_blocks([reply.items[0] if reply.items else {} for reply in rounds])
        items = [{"role": "assistant", "content": blocks}] if blocks else []
        return rounds[-1]._replace(items=items, usage=joined_usage(rounds))

    def joined_body(self, rounds: Sequence[Object]) -> Object:
        first, last = rounds[0], rounds[-1]
        blocks = self._shown_blocks(rounds)
        if len(rounds) == 1 and len(blocks) == len(as_objects(first.get("content"))):
            return first
        has_calls = any(block.get("type") == "tool_use" for block in blocks)
        return {
            **last,
            "id": first.get("id"),
            "content": blocks,
            "stop_reason": _stop_reason_for(last.get("stop_reason"), has_calls=has_calls),
            "usage": _usage_of([body.get("usage") for body in rounds]),
        }

    def assembler(self, request: Request, previous: "_Assembler | None") -> RoundAssembler:
        return _Assembler(self.hidden, previous)

    def _shown_blocks(self, messages: Sequence[Object]) -> list[Object]:
        return [
            block
            for message, hidden in self.hidden.by_round(messages)
            for block in as_objects(message.get("content"))
            if not _is_hidden_call(block, hidden)
        ]


class _Assembler(RoundAssembler):
    plain: MessagesAssembler

    def __init__(self, hidden: Hidden, previous: "_Assembler | None") -> None:
        super().__init__(MessagesAssembler(), is_first=previous is None)
        self._hidden = hidden
        self._queue: list[tuple[Object, bytes]] = []
        self._message_delta: Object = {}
        self._indexes: Indexes = Indexes(previous._indexes if previous else None)
        self._has_calls: bool = previous._has_calls if previous else False  # of the client's
        self._earlier_usages: list[Object] = [*previous._earlier_usages, previous.plain.usage] if previous else []

    def may_change(self, chunk: bytes) -> bool:
        return not self._is_verbatim or bool(self._queue) or chunk.find(b"content_block_start") >= 0

    def _rewrite(self, kind: EventKind, payload: Object, raw: bytes) -> bytes:
        event_type = as_text(payload.get("type"))
        if kind is EventKind.END:
            return self._closing(raw)
        if event_type.startswith("content_block_"):
            if self._queue or as_text(as_object(payload.get("content_block")).get("name")) in self._hidden.unloaded:
                self._queue.append((payload, raw))
                return b""
            return self._block_event(payload, raw, as_object(payload.get("content_block")))
        if event_type == "message_start" and not self._is_first:
            return b""
        released = self._release() if event_type == "message_delta" else b""
        if event_type == "message_delta" and not self._is_verbatim:
            delta = {**as_object(self._message_delta.get("delta")), **as_object(payload.get("delta"))}
            self._message_delta = {**self._message_delta, **payload, "delta": delta}
            return released
        return released + raw

    def _release(self) -> bytes:
        if not self._queue:
            return b""
        queue, self._queue = self._queue, []
        whole = {block.get("id"): block for item in self.reply().items for block in as_objects(item.get("content"))}
        events = []
        for payload, raw in queue:
            block = as_object(payload.get("content_block"))
            is_call = block.get("type") == "tool_use"
            events.append(self._block_event(payload, raw, whole.get(block.get("id"), block) if is_call else block))
        return b"".join(events)

    def _block_event(self, payload: Object, raw: bytes, block: Object) -> bytes:
        """`block` is the one that the event starts, if any."""
        index = as_count(payload.get("index")) or 0
        if _is_hidden_call(block, self._hidden):
            self._indexes.hidden.add(index)
            self._is_verbatim = False
        if index in self._indexes.hidden:
            return b""
        if block.get("type") == "tool_use":
            self._has_calls = True
        shown = self._indexes.for_client(index)
        return raw if shown == index else sse.encode({**payload, "index": shown}, name=payload["type"])

    def _closing(self, last_event: bytes) -> bytes:
        released = self._release()
        if self._is_verbatim:
            return released + last_event
        stop_reason = _stop_reason_for(self.plain.stop_reason, has_calls=self._has_calls)
        message_delta = {
            "type": "message_delta",
            **self._message_delta,
            "delta": {"stop_sequence": None, **as_object(self._message_delta.get("delta")), "stop_reason": stop_reason},
            "usage": {"output_tokens": 0, **_usage_of([*self._earlier_usages, self.plain.usage])},
        }
        message_stop = last_event or sse.encode({"type": "message_stop"}, name="message_stop")
        return released + sse.encode(message_delta, name="message_delta") + message_stop


def _is_hidden_call(block: Object, hidden: Hidden) -> bool:
    return block.get("type") == "tool_use" and hidden.has(block.get("name"), block.get("input"))


def _stop_reason_for(given: Any, *, has_calls: bool) -> Any:
    """A stop reason that speaks of calls only if the client has some."""
    if given and given != "tool_use":
        return given
    return "tool_use" if has_calls else "end_turn"


def _usage_of(reported: Sequence[Any]) -> Object:
    usage = joined_usage_object(reported, output="output_tokens")
    # A streaming client keeps the first round's figure for any that the closing event leaves out.
    for field in CACHE_FIELDS:
        if as_object(reported[0]).get(field) and usage.get(field) is None:
            usage[field] = 0
    return usage
