from unittest.mock import patch

import pytest

from context_proxy.history.incoming import IncomingMessages
from context_proxy.history.message import MessageReader
from context_proxy.protocols import READERS
from tests.support.clients import call, result, user

IDS = [f"c{number}" for number in range(200)]
CALLS = {"role": "assistant", "tool_calls": [call(one)["tool_calls"][0] for one in IDS]}


@pytest.mark.parametrize("edited", [None, 150])
def test_parallel_pruned_results_keep_their_text_after_an_edit_and_each_is_compared_a_few_times(edited):
    reader = MessageReader("chat", READERS["chat"], len)
    stored = reader.extended((), [user("Go."), CALLS, *(result(one, f"Text of {one}.") for one in IDS)])
    results = [result(one, "[Old tool result content cleared]") for one in IDS]
    if edited:
        results[edited] = result(IDS[edited], "Another text.")
    incoming = IncomingMessages([user("Go on."), CALLS, *results], reader, field="messages")
    with patch.object(incoming, "match", wraps=incoming.match) as match:
        path = incoming.complete((), before_edit=stored)
    kept = [message.unpruned().item()["content"].startswith("Text of") for message in path[2:]]
    assert kept == [edited is None or place < edited for place in range(len(IDS))]
    assert match.call_count < 3 * len(path)
