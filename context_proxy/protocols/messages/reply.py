"""Reads an Anthropic message, whether it came whole or was put together from a stream."""

from typing import Any

from context_proxy.protocols.base import Reply, Usage
from context_proxy.text.jsonio import Object, as_count, as_object, as_objects, as_text, without_nulls


def read_reply(content: Any, *, stop_reason: Any, usage: Object) -> Reply:
    # The API refuses an empty text block or an empty message when the reply is sent back, so neither is kept.
    blocks = [without_nulls(block) for block in as_objects(content) if not _is_empty_text(block)]
    items = [{"role": "assistant", "content": blocks}] if blocks else []
    return Reply(
        items=items,
        usage=_read_usage(usage, blocks),
        cut_off=stop_reason == "max_tokens",
        refused=stop_reason == "refusal",
    )


def _is_empty_text(block: Object) -> bool:
    return block.get("type") == "text" and not block.get("text")


def _read_usage(usage: Object, blocks: list[Object]) -> Usage:
    read = Usage(
        prompt=_prompt_tokens(usage),
        completion=as_count(usage.get("output_tokens")),
        cached=as_count(usage.get("cache_read_input_tokens")),
        cache_written=as_count(usage.get("cache_creation_input_tokens")),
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
    cache_fields = ("cache_read_input_tokens", "cache_creation_input_tokens")
    return uncached + sum(as_count(usage.get(field)) or 0 for field in cache_fields)
