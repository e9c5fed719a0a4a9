"""What one event of a stream adds to the reply's calls, or to its words. The protocols' events share no field."""

from collections.abc import Iterator
from typing import Any

from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object, as_count, as_object, as_objects, as_text

# An event with none of these adds nothing to a call.
CALL_SIGNS = (b"_call", b'"call_id"', b"tool_use", b"partial_json")

Piece = tuple[int | None, str]  # the index of a call or block, and more of its text


class CallDeltas:
    """Follows the calls that the client is to run. Those of the provider's own tools are passed over."""

    def __init__(self) -> None:
        self._hosted: set[int | None] = set()

    def pieces(self, event: Object) -> Iterator[Piece]:
        for delta in _chat_deltas(event):
            for call in [*as_objects(delta.get("tool_calls")), {"function": delta.get("function_call")}]:
                tool = as_object(call.get("function") or call.get("custom"))
                yield as_count(call.get("index")), _spelt(tool.get("arguments") or tool.get("input"))

        index = as_count(event.get("index", event.get("output_index")))
        if opened := as_object(event.get("content_block") or event.get("item")):
            if opened.get("type") == "tool_use" or opened.get("call_id"):
                yield index, _spelt(opened)
            else:
                self._hosted.add(index)
        elif index not in self._hosted:
            yield index, as_text(as_object(event.get("delta")).get("partial_json"))
            if "_call" in as_text(event.get("type")):
                yield index, _spelt(event.get("delta") or event.get("arguments") or event.get("input"))


def text_pieces(event: Object) -> Iterator[Piece]:
    yield from ((-1, as_text(delta.get("content"))) for delta in _chat_deltas(event))
    is_responses = event.get("type") == "response.output_text.delta"
    yield -1, as_text(event.get("delta") if is_responses else as_object(event.get("delta")).get("text"))


def _chat_deltas(event: Object) -> list[Object]:
    return [as_object(choice.get("delta")) for choice in as_objects(event.get("choices"))]


def _spelt(value: Any) -> str:
    return as_text(value) if isinstance(value, str | None) else jsonio.dumps(value).decode()
