"""The fields around the messages, which the three protocols share."""

from collections.abc import Callable
from typing import Any

from context_proxy.errors import ProxyError, invalid
from context_proxy.limits import MAX_MESSAGES, check_name
from context_proxy.protocols.adapter import Prompt
from context_proxy.protocols.parts import with_prefix, with_suffix
from context_proxy.protocols.sse import Event
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object, as_object

SYSTEM_ROLES = ("system", "developer")


def model_of(body: Object) -> str:
    return check_name("model", body.get("model"))


def items_of(body: Object, field: str, may_be_empty: bool = False) -> list[Object]:
    items = body.get(field)
    if items is None and not may_be_empty:
        raise invalid(field, "is required")
    if not isinstance(items, list) or not (items or may_be_empty):
        raise invalid(field, "must be a list of at least one message")
    if len(items) > MAX_MESSAGES:
        raise invalid(field, f"holds {len(items):,} messages, and the limit is {MAX_MESSAGES:,}")
    if set(map(type, items)) - {dict}:
        index = next(index for index, item in enumerate(items) if not isinstance(item, dict))
        raise invalid(f"{field}[{index}]", "must be an object")
    return items


def count_leading(items: list[Object]) -> int:
    return next((index for index, item in enumerate(items) if item.get("role") not in SYSTEM_ROLES), len(items))


def max_tokens_of(body: Object, *fields: str) -> int | None:
    """Zero and negative values mean "no limit" to some local servers, so they are passed on and reserve nothing."""
    for field in fields:
        value = body.get(field)
        if value is not None and (isinstance(value, bool) or not isinstance(value, int | float) or value % 1):
            raise invalid(field, "must be a whole number")
    return next((int(body[field]) for field in fields if (body.get(field) or 0) > 0), None)


def stream_of(body: Object) -> bool:
    if not isinstance(body.get("stream"), bool | None):
        raise invalid("stream", "must be true or false")
    return bool(body.get("stream"))


def tools_of(body: Object, *fields: str) -> list[Any]:
    return [body[field] for field in fields if body.get(field)]


def with_summary(prompt: Prompt, system_messages: list[Object], text_type: str) -> tuple[list[Object], list[Object]]:
    """The system messages and the others, for a protocol whose system prompt is made of messages."""
    summary, items = prompt.summary, prompt.items
    if summary is None:
        return system_messages, items
    if prompt.placement == "user":
        return system_messages, summary_as_user(summary, items, text_type)
    if prompt.placement == "merged" and system_messages:
        return [with_suffix(system_messages[0], summary, text_type), *system_messages[1:]], items
    return [*system_messages, {"role": "system", "content": summary}], items


def summary_as_user(summary: str, items: list[Object], text_type: str) -> list[Object]:
    """It joins the first user message, because two in a row would break templates that demand alternation."""
    if items and items[0].get("role") == "user":
        return [with_prefix(items[0], summary + "\n\n", text_type), *items[1:]]
    return [{"role": "user", "content": summary}, *items]


def payload_of(event: Event, loads: Callable[[bytes], Any] = jsonio.loads_loosely) -> Object:
    """Within a delta, a call's arguments are text, so no large integer is at risk."""
    try:
        return as_object(loads(event.data)) if event.data else {}
    except ValueError:
        return {}


def openai_error(error: ProxyError) -> Object:
    kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
    kind = kinds.get(error.status, "invalid_request_error" if error.status < 500 else "server_error")
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}
