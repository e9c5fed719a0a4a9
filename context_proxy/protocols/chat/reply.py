"""Reads a chat completion, whether it came whole or was put together from a stream."""

from typing import Any

from context_proxy.errors import ProxyError
from context_proxy.protocols import sse
from context_proxy.protocols.base import EventKind, Reply, Usage, openai_error
from context_proxy.protocols.sse import Fragments, joined
from context_proxy.text.jsonio import Object, as_count, as_object, as_objects, as_text

# Where a search model's usage shows that it searched: through LiteLLM or OpenRouter, at xAI, and at Perplexity.
_SEARCH_COUNTERS = ("web_search_requests", "num_sources_used", "num_search_queries", "search_context_size")
_SEARCH_FIELDS = ("annotations", "executed_tools")  # of a message: OpenAI's citations, and Groq's own tool calls

_DONE = b"[DONE]"

_STREAMED_FIELDS = {
    # The reply
    "content",
    "refusal",
    "text",
    # Tool calls
    "arguments",
    "input",
    # Audio
    "data",
    "transcript",
    # Thinking
    "reasoning",
    "reasoning_content",
    "signature",
    "summary",
    "thinking",
}
_STREAMED_BLOCK_TYPES = ("thinking", "text", "reasoning.text", "reasoning.summary")

# A guard against runaway recursion. Whatever a delta nests deeper than this is relayed, but not stored.
_MAX_DEPTH = 8


def read_reply(message: Object, *, finish_reason: Any, usage: Usage) -> Reply:
    # Null and empty fields are left out, since strict providers refuse them when the reply is sent back.
    item: Object = {"role": "assistant"}
    for key, value in message.items():
        if value not in (None, [], {}):
            item[key] = value

    # Content is the exception. It has to be there, and may be null only beside a call.
    if not item.get("content"):
        has_calls = "tool_calls" in item or "function_call" in item
        item["content"] = None if has_calls else ""

    if any(field in item for field in _SEARCH_FIELDS):
        usage = usage._replace(has_inner_calls=True)
    return Reply(
        items=[item],
        usage=usage,
        cut_off=finish_reason == "length",
        refused=finish_reason == "content_filter" or bool(item.get("refusal")),
    )


def read_usage(reported: Any) -> Usage:
    usage = as_object(reported)
    details = as_object(usage.get("prompt_tokens_details"))
    cached = details.get("cached_tokens", usage.get("prompt_cache_hit_tokens"))  # OpenAI's name, then DeepSeek's
    lifetimes = as_object(details.get("cache_creation_token_details"))  # LiteLLM's name
    counters = {**usage, **details, **as_object(usage.get("server_tool_use"))}
    return Usage(
        prompt=as_count(usage.get("prompt_tokens")),
        completion=as_count(usage.get("completion_tokens")),
        cached=as_count(cached),
        # OpenRouter's name, then LiteLLM's.
        cache_written=as_count(details.get("cache_write_tokens", usage.get("cache_creation_input_tokens"))),
        written_for_an_hour=as_count(lifetimes.get("ephemeral_1h_input_tokens")) or 0,
        has_inner_calls=any(map(counters.get, _SEARCH_COUNTERS)),
    )


class ChatAssembler:
    """A `StreamAssembler`. With `n` above one, the first choice is the one that is kept.

    Each chunk carries a delta, which has the shape of the message and holds a little more of it. The stream closes with
    `data: [DONE]`. Providers add fields of their own, and some need those sent back on the next turn, so deltas are
    merged by the type of each value and not against a schema:

    - A string in one of the fields known to be streamed is appended to what came before.
    - An object is merged into the one that came before.
    - A list is extended. Pieces of one thinking block are merged, and tool calls are matched by their index.
    - Anything else replaces what came before.
    """

    signs: tuple[bytes, ...] = (_DONE, b"error")

    def __init__(self) -> None:
        self._message: Object = {}
        self._text: Fragments | None = None  # the message's content, once that has begun to arrive as text
        self._calls: list[Object] = []
        self._latest_call_at: dict[int | None, Object] = {}  # by the index that the provider gave it
        self._has_begun = False  # whether any chunk has had a choice in it
        self._finish_reason: Any = None
        self._usage: Any = None

    @property
    def finished(self) -> bool:
        return self._finish_reason is not None

    def feed(self, event: sse.Event) -> tuple[EventKind, bytes]:
        if event.data == _DONE:
            return EventKind.END, event.raw
        chunk = event.payload()
        if chunk is None:
            return _kind_without_payload(event), event.raw
        if chunk.get("error"):
            return EventKind.ERROR, event.raw
        self._usage = chunk.get("usage") or self._usage

        # Nearly every chunk only adds some text to the first choice, which needs none of the general merging.
        choices = chunk.get("choices")
        match choices:
            case [{"index": 0, "delta": {"content": str(text)} as delta} as choice]:
                if self._text is not None and len(delta) == 1 and not choice.get("finish_reason"):
                    self._text.append(text)
                    return EventKind.DATA, event.raw

        if choices:
            self._has_begun = True
        for choice in as_objects(choices):
            if not choice.get("index"):
                self._add_choice(choice)
        return self._kind_of(chunk), event.raw

    def reply(self) -> Reply:
        message = joined({**self._message, "tool_calls": self._calls})
        return read_reply(message, finish_reason=self._finish_reason, usage=read_usage(self._usage))

    def failure(self, error: ProxyError) -> bytes:
        return sse.encode(openai_error(error))

    def _kind_of(self, chunk: Object) -> EventKind:
        if self._finish_reason == "error":
            return EventKind.ERROR
        if chunk.get("choices") or chunk.get("usage"):
            return EventKind.DATA
        if chunk.get("type") in sse.KEEP_ALIVE_TYPES:
            return EventKind.KEEP_ALIVE
        # Azure opens its streams with a chunk that holds only `prompt_filter_results`.
        return EventKind.DATA if self._has_begun else EventKind.PRELUDE

    def _add_choice(self, choice: Object) -> None:
        delta = as_object(choice.get("delta"))
        _merge(self._message, delta)
        if "tool_calls" in delta:
            for piece in as_objects(delta["tool_calls"]):
                self._add_to_call(piece)

        content = self._message.get("content")
        self._text = content if isinstance(content, Fragments) else None
        self._finish_reason = choice.get("finish_reason") or self._finish_reason

    def _add_to_call(self, piece: Object) -> None:
        index = as_count(piece.pop("index", None))
        call = self._latest_call_at.get(index)
        # Some providers send no index, or the same one for every call. Then only a new ID shows that a new call begins.
        if call is None or (piece.get("id") and call.get("id") not in (None, piece["id"])):
            call = {"type": "function"}
            self._calls.append(call)
            self._latest_call_at[index] = call
        _merge(call, piece)


def _kind_without_payload(event: sse.Event) -> EventKind:
    if event.is_keep_alive:
        return EventKind.KEEP_ALIVE
    if event.data and event.data.strip() == _DONE:
        return EventKind.END
    return EventKind.DATA


def _merge(whole: Object, delta: Object, depth: int = 0) -> None:
    """Add a delta to `whole`, in place, by the rules of `ChatAssembler`."""
    if depth > _MAX_DEPTH:
        return
    for key, value in delta.items():
        if value is None or key == "tool_calls":
            continue
        known = whole.get(key)

        # A function's name may come in pieces, but some providers repeat the whole of it in every chunk.
        is_streamed = key in _STREAMED_FIELDS or (key == "name" and known != [value])
        if is_streamed and isinstance(value, str):
            if not isinstance(known, Fragments):
                known = whole[key] = Fragments()
            known.append(value)
        elif isinstance(value, dict):
            if not isinstance(known, dict):
                known = whole[key] = {}
            _merge(known, value, depth + 1)
        elif isinstance(value, list):
            if not isinstance(known, list) or isinstance(known, Fragments):
                known = whole[key] = []
            _extend(known, value, depth + 1)
        elif key != "name" and (value != "" or known is None):
            # An empty string does not replace a value: later chunks may say `"id": ""` where they mean no change.
            whole[key] = value


def _extend(blocks: list[Any], pieces: list[Any], depth: int) -> None:
    """Add to a list, in place. A piece of text or thinking joins the last block if it continues that block."""
    for piece in pieces:
        if as_text(as_object(piece).get("type")) not in _STREAMED_BLOCK_TYPES:
            blocks.append(piece)
            continue
        if not blocks or not _continues(as_object(blocks[-1]), piece):
            blocks.append({})
        elif piece.get("signature") and piece.get("thinking") == joined(blocks[-1].get("thinking")):
            piece = {**piece, "thinking": ""}  # LiteLLM repeats the whole text beside the signature
        _merge(blocks[-1], piece, depth)


def _continues(block: Object, piece: Object) -> bool:
    if block.get("type") != piece["type"] or block.get("index") != piece.get("index"):
        return False
    # The signature comes last, so whatever follows it belongs to another block.
    return not joined(block.get("signature"))


# A stream has no `usage` unless it is asked for. Under `stream_usage` the proxy asks, and keeps the answer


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
    return b"".join(event.raw for event in sse.read(events) if not _is_only_usage(event.payload() or {}))


def _is_only_usage(chunk: Object) -> bool:
    choices = as_objects(chunk.get("choices"))  # LiteLLM and some gateways send one, with nothing in it
    says_more = any(one.get("finish_reason") or any(as_object(one.get("delta")).values()) for one in choices)
    return bool(chunk.get("usage")) and not says_more and not chunk.get("error")
