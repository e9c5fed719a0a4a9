"""The proxy's own tool in Anthropic Messages."""

from collections.abc import Sequence
from functools import partial

from context_proxy.protocols.base import Reply, Request
from context_proxy.protocols.editing import as_parts
from context_proxy.protocols.hidden_tool import OwnTool, Result, StreamJoiner, has_room_for
from context_proxy.protocols.joining import Joiner, joined_usage
from context_proxy.protocols.messages.hidden_tool import MessagesRound, is_own_call, stop_reason_for, usage_of
from context_proxy.text.jsonio import Object, as_object, as_objects, as_text

# Besides the client's own tools, those that Anthropic defines and the client runs. Their types end in a date.
_CLIENT_TYPE_PREFIXES = ("custom", "bash_", "text_editor_", "computer_", "memory_")


class MessagesTool(OwnTool):
    def has_function_tools(self, body: Object) -> bool:
        types = [as_text(tool.get("type")) or "custom" for tool in as_objects(body.get("tools"))]
        return any(tool_type.startswith(_CLIENT_TYPE_PREFIXES) for tool_type in types)

    def can_offer(self, body: Object) -> bool:
        # A thread would keep the hidden calls, and the client would continue it from the wrong round's ID.
        return not body.get("thread") and has_room_for(self.tool.name, body.get("tools"))

    def definition(self) -> Object:
        return {"name": self.tool.name, "description": self.tool.description, "input_schema": self.tool.parameters}

    def forces_a_call(self, body: Object) -> bool:
        return as_object(body.get("tool_choice")).get("type") in ("any", "tool")

    def forbidding_calls(self, body: Object) -> Object:
        return {**body, "tool_choice": {"type": "none"}}

    def result_items(self, results: Sequence[Result]) -> list[Object]:
        blocks = [{"type": "tool_result", "tool_use_id": result.call_id, "content": result.text} for result in results]
        return [{"role": "user", "content": blocks}] if blocks else []

    def before_results(self, own: list[Object], item: Object) -> list[Object]:
        """The API wants all the results of one reply in one message, ahead of anything else in it."""
        blocks = [block for message in (*own, item) for block in as_parts(message.get("content"))]
        blocks.sort(key=lambda block: as_object(block).get("type") != "tool_result")
        return [{**item, "content": blocks}]

    def joined_reply(self, rounds: Sequence[Reply]) -> Reply:
        blocks = self._shown_blocks([item for reply in rounds for item in reply.items])
        items = [{"role": "assistant", "content": blocks}] if blocks else []
        return rounds[-1]._replace(items=items, usage=joined_usage(rounds))

    def joined_body(self, rounds: Sequence[Object]) -> Object:
        first, last = rounds[0], rounds[-1]
        blocks = self._shown_blocks(rounds)
        if len(rounds) == 1 and len(blocks) == len(as_objects(first.get("content"))):
            return first
        has_calls = any(block.get("type") == "tool_use" for block in blocks)
        return {
            **last,
            "id": first.get("id"),
            "content": blocks,
            "stop_reason": stop_reason_for(last.get("stop_reason"), has_calls=has_calls),
            "usage": usage_of([body.get("usage") for body in rounds]),
        }

    def joiner(self, request: Request) -> StreamJoiner:
        return Joiner(partial(MessagesRound, self.tool.name))

    def _shown_blocks(self, messages: Sequence[Object]) -> list[Object]:
        blocks = [block for message in messages for block in as_objects(message.get("content"))]
        return [block for block in blocks if not is_own_call(block, self.tool.name)]
