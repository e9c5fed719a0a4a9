"""Reads a response object, whether it came whole or at the end of a stream."""

from context_proxy.protocols.base import Reply, Usage
from context_proxy.text.jsonio import Object, as_count, as_object, as_objects, as_text, without_nulls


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
