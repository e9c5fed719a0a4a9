"""The `compaction` item that the proxy makes, the answers that carry it, and reading one that comes back.

Clients keep such an item as it is, where they would drop or rewrite other kinds. So the whole compacted history goes
inside it: the system messages, the summary, the pins and the last step. It is encoded, not encrypted, and holds nothing
that the client could not have sent as plain input. No provider can read it, so it is unpacked as a request is parsed,
which needs no store.
"""

import base64

from context_proxy import size_limits
from context_proxy.errors import ProxyError, invalid
from context_proxy.history.message import digest
from context_proxy.protocols import base, sse
from context_proxy.protocols.base import CompactionItem, Request
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object, as_object, as_text

_PREFIX = "context-proxy.1."


def pack(item_id: str, system_messages: list[Object], items: list[Object]) -> Object:
    # The ID is inside as well, since clients drop it, and two compactions with equal text must still differ.
    data = jsonio.dumps({"id": item_id, "system": system_messages, "items": items})
    return {"type": "compaction", "id": item_id, "encrypted_content": _PREFIX + base64.b64encode(data).decode()}


def compacted_response(item: Object, *, response_id: str, time: int, input_tokens: int, output_tokens: int) -> Object:
    """The answer of `/responses/compact`."""
    usage = {
        "input_tokens": input_tokens,
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens": output_tokens,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": input_tokens + output_tokens,
    }
    return {"id": response_id, "object": "response.compaction", "created_at": time, "output": [item], "usage": usage}


def as_response(compacted: Object, request: Request) -> Object:
    """The same answer, for a request to `/responses` that ended in a `compaction_trigger`."""
    options = {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
    return {**compacted, "object": "response", "status": "completed", "model": request.model, **options}


def as_stream(response: Object) -> bytes:
    (item,) = response["output"]
    events: list[Object] = [
        {"type": "response.created", "response": {**response, "status": "in_progress", "output": [], "usage": None}},
        {"type": "response.output_item.added", "output_index": 0, "item": item},
        {"type": "response.output_item.done", "output_index": 0, "item": item},
        {"type": "response.completed", "response": response},
    ]
    numbered = ({**event, "sequence_number": number} for number, event in enumerate(events))
    return b"".join(sse.encode(event, name=event["type"]) for event in numbered)


def is_compaction(item: Object) -> bool:
    return item.get("type") == "compaction"


def key_of(item: Object) -> str:
    """The name under which the store knows what a compaction item replaced."""
    return "compaction " + digest(jsonio.encode_text(as_text(item.get("encrypted_content")))).hex()


def unpack(items: list[Object]) -> tuple[list[Object], CompactionItem | None]:
    """The items, with its contents in the place of each compaction item that the proxy made, and the last of any."""
    if not any("encrypted_content" in item and is_compaction(item) for item in items):
        return items, None
    system_messages: list[Object] = []
    unpacked: list[Object] = []
    values = 0  # the body's own count took each item's contents for one string
    for index, item in enumerate(items):
        if not is_compaction(item):
            unpacked.append(item)
            continue
        content = as_text(item.get("encrypted_content"))
        last = CompactionItem(len(unpacked), key_of(item), is_own=content.startswith(_PREFIX))
        if last.is_own:
            data = _decoded(content)
            values += jsonio.count_values(data, size_limits.MAX_VALUES)
            if values > size_limits.MAX_VALUES:
                problem = f"The request's compaction items hold over {size_limits.MAX_VALUES:,} JSON values."
                raise ProxyError(400, "too_many_values", problem)
            system_messages, contents = _contents_of(data, f"input[{index}]")
            unpacked += contents
        else:
            unpacked.append(item)
    if base.count_system_messages(items):
        system_messages = []  # an agent sends its own afresh
    base.check_length("input", len(system_messages) + len(unpacked))
    return system_messages + unpacked, last._replace(place=len(system_messages) + last.place)


def _decoded(content: str) -> bytes:
    """Empty if it is not base64."""
    try:
        return base64.b64decode(content.removeprefix(_PREFIX), validate=True)
    except ValueError:
        return b""


def _contents_of(data: bytes, place: str) -> tuple[list[Object], list[Object]]:
    try:
        packed = as_object(jsonio.loads(data))
    except ValueError:
        packed = {}
    system_messages, items = jsonio.as_objects(packed.get("system")), jsonio.as_objects(packed.get("items"))
    if not (system_messages or items) or any(map(_is_own, [*system_messages, *items])):
        raise invalid(place, "is a compaction item that has been damaged. Send it back as it was given")
    return system_messages, items


def _is_own(item: Object) -> bool:
    return is_compaction(item) and as_text(item.get("encrypted_content")).startswith(_PREFIX)
