"""Reads a response object, whether it came whole or at the end of a stream."""

from context_proxy.errors import ProxyError
from context_proxy.protocols import sse
from context_proxy.protocols.base import EventKind, Reply, Usage, openai_error
from context_proxy.text.jsonio import Object, as_count, as_object, as_objects, as_text, without_nulls

# Every other type of event is data.
_EVENT_KINDS = {
    "response.created": EventKind.PRELUDE,
    "response.queued": EventKind.PRELUDE,
    "response.in_progress": EventKind.PRELUDE,
    "response.completed": EventKind.END,
    "response.incomplete": EventKind.END,
    "response.failed": EventKind.ERROR,
    "error": EventKind.ERROR,
    **dict.fromkeys(sse.KEEP_ALIVE_TYPES, EventKind.KEEP_ALIVE),
}


def read_reply(response: Object, *, echo: Object) -> Reply:
    """`echo` is the request's fields that the provider never saw, but that the client expects back."""
    if echo:
        response = {**response, **echo}

    status = response.get("status")
    items = []
    if status != "failed":
        items = [without_nulls(item) for item in as_objects(response.get("output"))]
    return Reply(
        items=items,
        usage=_read_usage(as_object(response.get("usage")))._replace(has_inner_calls=any(map(_is_hosted, items))),
        cut_off=status == "incomplete",
        refused=any(map(_is_refusal, items)),
        whole=response,
    )


class ResponsesAssembler:
    """A `StreamAssembler`. `echo` is as for `read_reply`.

    The last event holds the whole response, so the deltas before it need not be merged. Some servers leave its `output`
    empty, though, so each finished item is also collected as it goes by.
    """

    signs: tuple[bytes, ...] = (b'"response"', b"error")

    def __init__(self, echo: Object) -> None:
        self._echo = echo
        self._response: Object = {}  # from the latest event that had one
        self._items: list[Object] = []
        self.sequence_number = -1  # of the latest event, so that an error of the proxy's own can take the next
        self.finished = False

    def feed(self, event: sse.Event) -> tuple[EventKind, bytes]:
        # These payloads are stored and may be written out again, so they need the exact parser.
        payload = event.payload(exact=True)
        if payload is None:
            kind = EventKind.KEEP_ALIVE if event.is_keep_alive else EventKind.DATA
            return kind, event.raw

        event_type = as_text(payload.get("type"))
        if not event_type and payload.get("error"):
            event_type = "error"  # in the shape of Chat Completions, as a gateway may send it
        kind = _EVENT_KINDS.get(event_type, EventKind.DATA)
        if kind is EventKind.END:
            self.finished = True

        # Not every server numbers its events. Those that come without a number are counted.
        sequence_number = as_count(payload.get("sequence_number"))
        if sequence_number:
            self.sequence_number = sequence_number
        elif event_type:
            self.sequence_number += 1

        if event_type == "response.output_item.done":
            self._items.append(as_object(payload.get("item")))
            return kind, event.raw

        response = as_object(payload.get("response"))
        if response:
            self._response = response
            if self._echo:
                payload["response"] = {**response, **self._echo}
                return kind, sse.encode(payload, name=event_type)
        return kind, event.raw

    def reply(self) -> Reply:
        output = self._response.get("output") or self._items
        return read_reply({**self._response, "output": output}, echo=self._echo)

    def failure(self, error: ProxyError) -> bytes:
        return failure_event(error, self.sequence_number + 1)


def failure_event(error: ProxyError, sequence_number: int) -> bytes:
    # The details appear twice: at the top, as the API documents them, and under "error", where the SDKs look for them
    # before they raise.
    details = openai_error(error)["error"]
    payload = {**details, "error": details, "type": "error", "sequence_number": sequence_number}
    return sse.encode(payload, name="error")


def _is_refusal(item: Object) -> bool:
    return any(part.get("type") == "refusal" for part in as_objects(item.get("content")))


def _is_hosted(item: Object) -> bool:
    """Whether the provider did this itself. A call that the client is to answer has a `call_id`."""
    item_type = as_text(item.get("type"))
    if item_type.endswith("_call"):
        return not item.get("call_id")
    return item_type.endswith("_output") or item_type in ("mcp_list_tools", "compaction")


def _read_usage(usage: Object) -> Usage:
    details = as_object(usage.get("input_tokens_details"))
    return Usage(
        prompt=as_count(usage.get("input_tokens")),
        completion=as_count(usage.get("output_tokens")),
        cached=as_count(details.get("cached_tokens")),
        cache_written=as_count(details.get("cache_write_tokens")),
    )
