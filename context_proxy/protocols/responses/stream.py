"""Follows a streamed response to its last event, which holds the whole of it."""

from context_proxy.errors import ProxyError
from context_proxy.protocols import sse
from context_proxy.protocols.adapter import EventKind, Reply, Usage
from context_proxy.protocols.envelope import openai_error, payload_of
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object, as_count, as_object, as_objects, as_text

_STEPS = {
    "response.created": EventKind.PRELUDE,
    "response.queued": EventKind.PRELUDE,
    "response.in_progress": EventKind.PRELUDE,
    "response.completed": EventKind.END,
    "response.incomplete": EventKind.END,
    "response.failed": EventKind.ERROR,
    "error": EventKind.ERROR,
}


def read_reply(response: Object, follows: str | None) -> Reply:
    output = [] if response.get("status") == "failed" else as_objects(response.get("output"))
    items = [{key: value for key, value in item.items() if value is not None} for item in output]
    usage = as_object(response.get("usage"))
    cached = as_object(usage.get("input_tokens_details")).get("cached_tokens")
    counts = Usage(as_count(usage.get("input_tokens")), as_count(usage.get("output_tokens")), as_count(cached))
    refused = any(part.get("type") == "refusal" for item in items for part in as_objects(item.get("content")))
    whole = {**response, "previous_response_id": follows} if follows else response
    return Reply(items, counts, response.get("status") == "incomplete", refused, whole)


class ResponsesAssembler:
    signs: tuple[bytes, ...] = (b'"response"', b"error")

    def __init__(self, follows: str | None) -> None:
        self._follows = follows
        self._response: Object = {}
        self._items: list[Object] = []
        self._sequence = -1
        self.finished = False

    def feed(self, event: sse.Event) -> tuple[EventKind, bytes]:
        payload = payload_of(event, jsonio.loads)
        kind = as_text(payload.get("type")) or ("error" if payload.get("error") else "")
        step, raw = _STEPS.get(kind, EventKind.DATA), event.raw
        self._sequence = as_count(payload.get("sequence_number")) or self._sequence + bool(kind)
        self.finished |= step is EventKind.END
        if kind == "response.output_item.done":
            self._items.append(as_object(payload.get("item")))
        elif response := as_object(payload.get("response")):
            self._response = response
            if self._follows:  # the provider never saw that field, and the client expects it back
                raw = sse.encode({**payload, "response": {**response, "previous_response_id": self._follows}}, kind)
        return step, raw

    def reply(self) -> Reply:
        return read_reply({**self._response, "output": self._response.get("output") or self._items}, self._follows)

    def failure(self, error: ProxyError) -> bytes:
        """The fields stand twice: flat as the API documents them, and nested where the SDKs look before they raise."""
        nested = openai_error(error)
        return sse.encode(
            {**nested["error"], **nested, "type": "error", "sequence_number": self._sequence + 1}, "error"
        )
