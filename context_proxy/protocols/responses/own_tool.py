"""The proxy's own tool in OpenAI Responses."""

from collections.abc import Sequence
from functools import partial

from context_proxy.protocols.base import Reply, Request
from context_proxy.protocols.hidden_tool import OwnTool, Result, StreamJoiner, has_room_for
from context_proxy.protocols.joining import Joiner
from context_proxy.protocols.responses.hidden_tool import ResponsesRound, joined_response
from context_proxy.protocols.responses.reply import read_reply
from context_proxy.text.jsonio import Object, as_object, as_objects, as_text

_CLIENT_TYPES = ("function", "custom", "namespace", "local_shell", "apply_patch", "computer", "computer_use_preview")
_ITEMS_WITH_TOOLS = ("additional_tools", "tool_search_output")


class ResponsesTool(OwnTool):
    def has_function_tools(self, body: Object) -> bool:
        return any(map(_is_run_by_client, as_objects(body.get("tools")) + _tools_in_input(body)))

    def can_offer(self, body: Object) -> bool:
        return has_room_for(self.tool.name, body.get("tools")) and has_room_for(self.tool.name, _tools_in_input(body))

    def definition(self) -> Object:
        # This API is strict by default, which would make every parameter a required one.
        return {"type": "function", **self.tool._asdict(), "strict": False}

    def forces_a_call(self, body: Object) -> bool:
        choice = body.get("tool_choice")
        if not isinstance(choice, dict):
            return choice == "required"
        if choice.get("type") == "allowed_tools":
            return choice.get("mode") == "required"
        return choice.get("type") not in ("auto", "none")

    def forbidding_calls(self, body: Object) -> Object:
        return {**body, "tool_choice": "none"}

    def result_items(self, results: Sequence[Result]) -> list[Object]:
        return [{"type": "function_call_output", "call_id": each.call_id, "output": each.text} for each in results]

    def joined_reply(self, rounds: Sequence[Reply]) -> Reply:
        # Each round's `whole` has the request's echo already.
        return read_reply(self.joined_body([reply.whole or {} for reply in rounds]), echo={})

    def joined_body(self, rounds: Sequence[Object]) -> Object:
        return joined_response(rounds, self.tool.name)

    def joiner(self, request: Request) -> StreamJoiner:
        return Joiner(partial(ResponsesRound, self.tool.name, request.echo))


def _tools_in_input(body: Object) -> list[Object]:
    holders = [item for item in as_objects(body.get("input")) if item.get("type") in _ITEMS_WITH_TOOLS]
    return [tool for item in holders for tool in as_objects(item.get("tools"))]


def _is_run_by_client(tool: Object) -> bool:
    if tool.get("type") == "shell":
        return not as_text(as_object(tool.get("environment")).get("type")).startswith("container")
    return tool.get("type") in _CLIENT_TYPES or tool.get("execution") == "client"
