"""Items as the API lists them.

A client may send an item in short: a message with no type, a string for its content, and no ID. A list gives the full
form. An item that came with no ID gets one from the proxy, and loses it again on its way to a provider, which would
look it up and not find it.
"""

import re
from collections.abc import Sequence

from context_proxy.limits import is_name
from context_proxy.text.jsonio import Object, as_objects, as_text

_MADE_ID = re.compile(r"(?:msg|item)_cp[0-9a-f]+")
# The types whose status is optional in a request, and required in a list.
_WITH_STATUS = (
    *("message", "function_call", "function_call_output"),
    *("custom_tool_call", "custom_tool_call_output", "computer_call_output"),
)


def given_id(item: Object) -> str | None:
    return item["id"] if is_name(item.get("id")) else None


def made_id(item: Object, unique: bytes) -> str:
    return f"{'msg' if 'role' in item else 'item'}_cp{unique.hex()}"


def without_made_ids(items: list[Object]) -> list[Object]:
    return [_without_id(item) if "id" in item and _has_made_id(item) else item for item in items]


def is_reference(item: Object) -> bool:
    """Whether it only names a stored item. The API lets a reference leave its type out."""
    if "role" in item:
        return False
    return item["type"] == "item_reference" if "type" in item else "id" in item


def in_full(item: Object, item_id: str) -> Object:
    full = {**item, "id": item_id}
    if "role" in item:
        full |= {"type": "message", "content": _parts_of(item)}
    if full.get("type") in _WITH_STATUS and not full.get("status"):
        full["status"] = "completed"
    return full


def item_list(items: Sequence[Object], *, has_more: bool) -> Object:
    return {
        "object": "list",
        "data": items,
        "first_id": items[0]["id"] if items else None,
        "last_id": items[-1]["id"] if items else None,
        "has_more": has_more,
    }


def _has_made_id(item: Object) -> bool:
    return _MADE_ID.fullmatch(as_text(item["id"])) is not None and not is_reference(item)


def _without_id(item: Object) -> Object:
    return {field: value for field, value in item.items() if field != "id"}


def _parts_of(message: Object) -> list[Object]:
    content = message.get("content")
    if isinstance(content, str):
        content = [{"type": "output_text" if message["role"] == "assistant" else "input_text", "text": content}]
    return [_part_in_full(part) for part in as_objects(content)]


def _part_in_full(part: Object) -> Object:
    if part.get("type") == "output_text":
        return {"annotations": [], **part}
    return {"detail": "auto", **part} if part.get("type") == "input_image" else part
