"""Reads an Anthropic message, whether it came whole or was put together from a stream."""

from typing import Any

from context_proxy.protocols.adapter import Reply, Usage
from context_proxy.text.jsonio import Object, as_count, as_objects, without_nulls


def read_reply(content: Any, *, stop_reason: Any, usage: Object) -> Reply:
    # The API refuses an empty text block or an empty message when the reply is sent back, so neither is kept.
    blocks = [without_nulls(block) for block in as_objects(content) if not _is_empty_text(block)]
    items = [{"role": "assistant", "content": blocks}] if blocks else []
    return Reply(
        items=items,
        usage=_read_usage(usage),
        cut_off=stop_reason == "max_tokens",
        refused=stop_reason == "refusal",
    )


def _is_empty_text(block: Object) -> bool:
    return block.get("type") == "text" and not block.get("text")


def _read_usage(usage: Object) -> Usage:
    prompt = as_count(usage.get("input_tokens"))
    cache_read = as_count(usage.get("cache_read_input_tokens"))
    cache_written = as_count(usage.get("cache_creation_input_tokens"))
    # Unlike OpenAI's count, `input_tokens` leaves out what was read from the cache or written to it.
    if prompt is not None:
        prompt += (cache_read or 0) + (cache_written or 0)
    return Usage(prompt=prompt, completion=as_count(usage.get("output_tokens")), cached=cache_read)
