"""Reads and checks the fields of a request's body that the three protocols have in common.

Only the fields that the proxy itself relies on are checked. The rest is the provider's to judge.
"""

from typing import Any

from context_proxy.errors import invalid
from context_proxy.limits import MAX_MESSAGES, check_name
from context_proxy.text.jsonio import Object, as_object

_SYSTEM_ROLES = ("system", "developer")

# An export names no model, but it is parsed as a request, and a request must.
EXPORT_MODEL = "none"


def model_of(body: Object) -> str:
    return check_name("model", body.get("model"))


def items_of(body: Object, field: str, *, may_be_empty: bool = False) -> list[Object]:
    """The list of messages in `field`. Each is checked to be an object, and no more."""
    items = body.get(field)
    if items is None and not may_be_empty:
        raise invalid(field, "is required")
    if not isinstance(items, list) or (not items and not may_be_empty):
        raise invalid(field, "must be a list of at least one message")
    check_length(field, len(items))

    # Collecting the types takes no Python loop, which matters for a history of thousands of messages.
    if set(map(type, items)) - {dict}:
        index = next(index for index, item in enumerate(items) if not isinstance(item, dict))
        raise invalid(f"{field}[{index}]", "must be an object")
    return items


def check_length(field: str, messages: int) -> None:
    if messages > MAX_MESSAGES:
        raise invalid(field, f"holds {messages:,} messages, and the limit is {MAX_MESSAGES:,}")


def count_system_messages(items: list[Object]) -> int:
    """How many system messages the list starts with. Any later one is part of the conversation."""
    for index, item in enumerate(items):
        if item.get("role") not in _SYSTEM_ROLES:
            return index
    return len(items)


def max_tokens_of(body: Object, *fields: str) -> int | None:
    """The limit on the reply's length, from the first of these fields that sets one.

    Zero and negative values mean "no limit" to some local servers, so they are passed on and reserve nothing.
    """
    limit = None
    for field in fields:
        value = body.get(field)
        if value is None:
            continue
        if not _is_whole_number(value):
            raise invalid(field, "must be a whole number")
        if limit is None and value > 0:
            limit = int(value)
    return limit


def _is_whole_number(value: Any) -> bool:
    """100.0 is one. `true` is not, although Python takes it for an integer."""
    if isinstance(value, float):
        return value.is_integer()
    return isinstance(value, int) and not isinstance(value, bool)


def stream_of(body: Object) -> bool:
    stream = body.get("stream")
    if stream is not None and not isinstance(stream, bool):
        raise invalid("stream", "must be true or false")
    return bool(stream)


def tools_of(body: Object, *fields: str) -> list[Any]:
    """The values of those fields that are set. They are only measured, so their shape does not matter."""
    return [body[field] for field in fields if body.get(field)]


def is_json_mode(response_format: Any) -> bool:
    return isinstance(response_format, dict) and response_format.get("type") == "json_object"


def asks_for_one_value(body: Object) -> bool:
    """Whether the reply's text has to be JSON, with or without a schema, in any protocol."""
    formats = [body.get("response_format"), body.get("output_format")]
    formats += [as_object(body.get(field)).get("format") for field in ("text", "output_config")]
    return any(as_object(one).get("type") in ("json_object", "json_schema") for one in formats)
