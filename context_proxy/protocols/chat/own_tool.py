"""The proxy's own tool in Chat Completions."""

from collections.abc import Sequence
from functools import partial

from context_proxy.protocols.base import Reply, Request
from context_proxy.protocols.chat.hidden_tool import (
    ChatRound,
    identity_of,
    joined_message,
    own_calls,
    with_finish_reason,
)
from context_proxy.protocols.chat.reply import read_reply
from context_proxy.protocols.hidden_tool import OwnTool, Result, StreamJoiner, has_room_for
from context_proxy.protocols.joining import Joiner, joined_usage, joined_usage_object
from context_proxy.text.jsonio import Object, as_object, as_objects


class ChatTool(OwnTool):
    def has_function_tools(self, body: Object) -> bool:
        return any(tool.get("function") or tool.get("custom") for tool in as_objects(body.get("tools")))

    def can_offer(self, body: Object) -> bool:
        # The API does not take `tools` beside the older `functions`.
        if body.get("n") not in (None, 1) or body.get("functions"):
            return False
        return has_room_for(self.tool.name, body.get("tools"))

    def definition(self) -> Object:
        return {"type": "function", "function": self.tool._asdict()}

    def forces_a_call(self, body: Object) -> bool:
        choice = body.get("tool_choice")
        if not isinstance(choice, dict):
            return choice in ("required", "any")  # the second is Mistral's
        if choice.get("type") == "allowed_tools":
            return as_object(choice.get("allowed_tools")).get("mode") == "required"
        return choice.get("type") not in ("auto", "none")

    def forbidding_calls(self, body: Object) -> Object:
        return {**body, "tool_choice": "none"}

    def result_items(self, results: Sequence[Result]) -> list[Object]:
        return [{"role": "tool", "tool_call_id": result.call_id, "content": result.text} for result in results]

    def joined_reply(self, rounds: Sequence[Reply]) -> Reply:
        usage = joined_usage(rounds)
        messages = [item for reply in rounds for item in reply.items]
        if not messages:
            return rounds[-1]._replace(usage=usage)
        joined = read_reply(joined_message(messages, self.tool.name), finish_reason=None, usage=usage)
        return rounds[-1]._replace(items=joined.items, usage=usage)

    def joined_body(self, rounds: Sequence[Object]) -> Object:
        choices = [choice for body in rounds for choice in as_objects(body.get("choices"))[:1]]
        messages = [as_object(choice.get("message")) for choice in choices]
        if not choices or (len(rounds) == 1 and not own_calls(messages[0], self.tool.name)):
            return rounds[-1]

        message = joined_message(messages, self.tool.name)
        choice = with_finish_reason({**choices[-1], "message": message}, has_calls="tool_calls" in message)
        body = {**rounds[-1], **identity_of(rounds[0]), "choices": [choice]}
        usage = joined_usage_object([each.get("usage") for each in rounds], output="completion_tokens")
        if usage:
            body["usage"] = usage
        return body

    def joiner(self, request: Request) -> StreamJoiner:
        return Joiner(partial(ChatRound, self.tool.name))
