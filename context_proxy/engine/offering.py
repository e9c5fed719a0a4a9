"""Whether a request may be offered the recall tool, and what the tool takes of its window."""

from functools import cache

from context_proxy.history.content import CountTokens, tool_tokens
from context_proxy.history.exchange import TOOL_NAME
from context_proxy.prompt.draft import ResolvedTurn
from context_proxy.protocols.hidden_tool import OwnTool, Tool
from context_proxy.protocols.registry import OWN_TOOLS
from context_proxy.providers.model_profile import ModelProfile
from context_proxy.providers.refusals import Quirk
from context_proxy.recall_tool.definition import DESCRIPTION, DESCRIPTION_WITH_MEMORY, PARAMETERS
from context_proxy.settings.schema import Route


@cache
def recall_tool(protocol: str, with_memory: bool = False) -> OwnTool:
    """Only its definition depends on `with_memory`."""
    return OWN_TOOLS[protocol](Tool(TOOL_NAME, DESCRIPTION_WITH_MEMORY if with_memory else DESCRIPTION, PARAMETERS))


@cache
def definition_tokens(protocol: str, count: CountTokens, with_memory: bool) -> int:
    return tool_tokens(recall_tool(protocol, with_memory).definition(), count)


def may_offer(turn: ResolvedTurn, route: Route, profile: ModelProfile) -> bool:
    """It is then offered once the prompt lacks something, or at once to a turn that has a memory."""
    if not turn.asked.answers_tool or route.recall.tool == "never" or Quirk.NO_TOOLS in profile.quirks:
        return False
    tool, body = recall_tool(turn.adapter.name), turn.request.body
    return (route.recall.tool == "always" or tool.has_function_tools(body)) and tool.can_offer(body)
