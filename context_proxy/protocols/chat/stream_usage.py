"""A chat stream has no `usage` unless it is asked for. Under `stream_usage` the proxy asks, and keeps the answer."""

from context_proxy.protocols import sse
from context_proxy.text.jsonio import Object, as_object, as_objects


def lacks_usage(body: Object) -> bool:
    """Whether this is a request for a stream that would have none."""
    options = body.get("stream_options")
    is_valid = options is None or isinstance(options, dict)  # or else the provider should name the client's mistake
    return body.get("stream") is True and is_valid and not as_object(options).get("include_usage")


def asking_for_usage(body: Object) -> Object:
    return {**body, "stream_options": {**as_object(body.get("stream_options")), "include_usage": True}}


def without_usage_chunk(events: bytes) -> bytes:
    """`events` are whole. A client that did not ask may take the first choice of every chunk, and this one has none."""
    if b"prompt_tokens" not in events:
        return events
    splitter = sse.Splitter()
    split = [*splitter.feed(events), splitter.finish()]
    return b"".join(event.raw for event in split if event and not _is_only_usage(sse.payload_of(event) or {}))


def _is_only_usage(chunk: Object) -> bool:
    choices = as_objects(chunk.get("choices"))  # LiteLLM and some gateways send one, with nothing in it
    says_more = any(one.get("finish_reason") or any(as_object(one.get("delta")).values()) for one in choices)
    return bool(chunk.get("usage")) and not says_more and not chunk.get("error")
