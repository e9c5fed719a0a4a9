"""What the proxy's own tool makes of a request, in each protocol."""

import pytest

from context_proxy.history.message import Kind
from context_proxy.protocols.hidden_tool import Result
from context_proxy.protocols.registry import ADAPTERS
from tests.protocols.rounds import OWN, TOOLS


@pytest.mark.parametrize(
    ("protocol", "tool", "expected"),
    [
        ("chat", {"type": "function", "function": {"name": "ls"}}, True),
        ("chat", {"type": "custom", "custom": {"name": "patch"}}, True),
        ("chat", {"type": "web_search"}, False),
        ("messages", {"name": "ls", "input_schema": {}}, True),
        ("messages", {"type": "bash_20250124", "name": "bash"}, True),
        ("messages", {"type": "web_search_20250305", "name": "web_search"}, False),
        ("responses", {"type": "custom", "name": "patch"}, True),
        ("responses", {"type": "shell"}, True),
        ("responses", {"type": "shell", "environment": {"type": "container_auto"}}, False),
        ("responses", {"type": "web_search"}, False),
        ("responses", {"type": ["function"]}, False),
    ],
)
def test_only_tools_that_the_client_runs_count(protocol, tool, expected):
    assert TOOLS[protocol].has_function_tools({"tools": [tool]}) is expected


@pytest.mark.parametrize("protocol", TOOLS)
def test_the_tool_is_not_offered_twice_or_beside_what_is_no_list(protocol):
    tool = TOOLS[protocol]
    assert tool.can_offer({})
    assert tool.can_offer({"tools": [{"name": "ls", "parameters": {"name": OWN}}]})
    assert not tool.can_offer({"tools": [tool.definition()]})
    assert not tool.can_offer({"tools": [{"type": "namespace", "name": "n", "tools": [tool.definition()]}]})
    assert not tool.can_offer({"tools": {}})


@pytest.mark.parametrize(
    ("protocol", "body"),
    [
        ("chat", {"n": 2}),
        ("chat", {"functions": [{"name": "ls"}]}),
        ("responses", {"input": [{"type": "tool_search_output", "tools": [{"type": "function", "name": OWN}]}]}),
    ],
)
def test_the_tool_is_not_offered_where_it_cannot_be_kept_apart(protocol, body):
    assert not TOOLS[protocol].can_offer(body)


@pytest.mark.parametrize(
    ("protocol", "choice", "expected"),
    [
        ("chat", "auto", False),
        ("chat", "required", True),
        ("chat", {"type": "function", "function": {"name": "ls"}}, True),
        ("chat", {"type": "allowed_tools", "allowed_tools": {"mode": "auto"}}, False),
        ("chat", {"type": "allowed_tools", "allowed_tools": {"mode": "required"}}, True),
        ("messages", {"type": "auto"}, False),
        ("messages", {"type": "any"}, True),
        ("messages", {"type": "tool", "name": "ls"}, True),
        ("responses", None, False),
        ("responses", "required", True),
        ("responses", {"type": "function", "name": "ls"}, True),
        ("responses", {"type": "allowed_tools", "mode": "auto"}, False),
    ],
)
def test_a_forced_call_is_recognised_and_can_be_forbidden(protocol, choice, expected):
    tool, body = TOOLS[protocol], {"tool_choice": choice}
    assert not tool.forces_a_call(tool.forbidding_calls(body))
    assert tool.forces_a_call(body) is expected


@pytest.mark.parametrize("protocol", TOOLS)
def test_results_are_read_as_answers_to_their_calls(protocol):
    items = TOOLS[protocol].result_items([Result("a", "One."), Result("b", "Two.")])
    parts = [part for item in items for part in ADAPTERS[protocol].read(item).parts]
    assert [part.id if part.kind is Kind.RESULT else part.text for part in parts] == ["a", "One.", "b", "Two."]


def test_messages_results_share_one_message_and_come_first():
    tool = TOOLS["messages"]
    item = {"role": "user", "content": [{"type": "text", "text": "Go."}, {"type": "tool_result", "tool_use_id": "b"}]}
    (merged,) = tool.before_results(tool.result_items([Result("a", "One.")]), item)
    assert [block.get("tool_use_id") for block in merged["content"]] == ["a", "b", None]
