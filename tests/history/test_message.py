"""What a message depends on."""

import pytest

from context_proxy.history.message import MessageReader
from context_proxy.protocols import READERS
from context_proxy.recall.passages import Calls
from tests.support.clients import assistant, call, result, user

IDS = [f"c{number}" for number in range(600)]
CHAT = [
    {"role": "assistant", "tool_calls": [call(one)["tool_calls"][0] for one in IDS]},
    *(result(one, "ok") for one in IDS),
]
RESPONSES = [
    *({"type": "function_call", "call_id": one, "name": "read", "arguments": "{}"} for one in IDS),
    *({"type": "function_call_output", "call_id": one, "output": "ok"} for one in IDS),
]


@pytest.mark.parametrize(("protocol", "step"), [("chat", CHAT), ("responses", RESPONSES)])
def test_each_of_many_parallel_results_finds_its_call_and_each_message_is_read_a_few_times(protocol, step):
    reads = []
    reader = MessageReader(protocol, lambda item: reads.append(1) or READERS[protocol](item), len)
    path = reader.extended((), [user("Go."), *step])
    assert len(reads) < 2 * len(path)
    calls = Calls(path, reader)
    assert [calls.answered_by(message, one).part.id for message, one in zip(path[-600:], IDS, strict=True)] == IDS
    (*_, appended) = MessageReader(protocol, READERS[protocol], len).extended(path[:-1], step[-1:])
    assert appended.depends_on == path[-1].depends_on == 600


@pytest.mark.parametrize(("between", "depends_on"), [(2, 5), (3, 1)])
def test_a_call_is_not_looked_for_past_a_third_user_message(between, depends_on):
    items = [user("Go."), call("c"), *[user("Well?"), assistant("Soon.")] * between, result("c", "ok")]
    assert MessageReader("chat", READERS["chat"], len).extended((), items)[-1].depends_on == depends_on
