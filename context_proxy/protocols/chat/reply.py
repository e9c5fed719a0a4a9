"""Reads a chat completion, whether it came whole or was put together from a stream."""

from typing import Any

from context_proxy.protocols.base import Reply, Usage
from context_proxy.text.jsonio import Object, as_count, as_object

# Where a search model's usage shows that it searched: through LiteLLM or OpenRouter, at xAI, and at Perplexity.
_SEARCH_COUNTERS = ("web_search_requests", "num_sources_used", "num_search_queries", "search_context_size")
_SEARCH_FIELDS = ("annotations", "executed_tools")  # of a message: OpenAI's citations, and Groq's own tool calls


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
    counters = {**usage, **details, **as_object(usage.get("server_tool_use"))}
    return Usage(
        prompt=as_count(usage.get("prompt_tokens")),
        completion=as_count(usage.get("completion_tokens")),
        cached=as_count(cached),
        # OpenRouter's name, then LiteLLM's.
        cache_written=as_count(details.get("cache_write_tokens", usage.get("cache_creation_input_tokens"))),
        has_inner_calls=any(map(counters.get, _SEARCH_COUNTERS)),
    )
