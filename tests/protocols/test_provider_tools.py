"""What the summariser, recall and the inspector get of the tools that a provider defines."""

import pytest

from context_proxy.history.conversation import ConversationKey
from context_proxy.history.message import message_id
from context_proxy.immutable import replace
from context_proxy.planning.checkpoint import Passage, decode_checkpoint, encode_checkpoint
from context_proxy.protocols import ADAPTERS
from context_proxy.providers.upstream import ANONYMOUS
from context_proxy.recall.quotes import Quoter
from tests.support.clients import assistant, turns, user
from tests.support.database import run_script
from tests.support.paths import path_of, reader_for

ROWS = '{"rows":[' + ",".join(map(str, range(300))) + "]}"
MCP = {"type": "mcp_call", "id": "m1", "status": "completed", "output": "4C", "name": "thermometer", "arguments": "{}"}
SEARCH = {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {"query": "ferries"}}
HIT = {"type": "web_search_result", "url": "https://a.example", "title": "Times", "encrypted_content": "Eq0B"}
SHELL = {"stdout": "", "stderr": "denied", "outcome": {"type": "exit", "exit_code": 2}}

# Each has the ID that stores already hold for it.
CASES = [
    (MCP, "52cb132e455bdf0951430e7b", "[mcp_call]\nname: thermometer\narguments: {}\noutput: 4C\nstatus: completed"),
    ({"type": "mcp_call", "output": ROWS}, "6922f9368a041ff010ba5116", f"[mcp_call]\noutput: {ROWS}"),
    (
        {"type": "web_search_call", "status": "failed", "action": {"type": "open_page", "url": "https://a.example"}},
        "dfaef799ac388244bea71373",
        "[web_search_call]\ntype: open_page\nurl: https://a.example\nstatus: failed",
    ),
    (
        {
            "type": "code_interpreter_call",
            "container_id": "c",
            "code": "6*7",
            "outputs": [{"type": "logs", "logs": "42"}],
        },
        "bc797f810946cca64e35f96c",
        "[code_interpreter_call]\ncode: 6*7\nlogs: 42",
    ),
    (
        {"type": "image_generation_call", "result": "QUJD" * 200, "size": "9x9"},
        "3fd1bf28def8ed79465dd3f9",
        "[image_generation_call]\nsize: 9x9",
    ),
    (
        {"type": "shell_call_output", "call_id": "c", "output": [SHELL]},
        "ddb1e85a2ee68026db10c60f",
        "type: exit\nexit_code: 2\nstderr: denied",
    ),
    (
        {"type": "program", "call_id": "c", "code": "run()"},
        "eba8559fa97593a533294e92",
        "[calls program with {}]\ncode: run()",
    ),
    (
        assistant([SEARCH, {"type": "web_search_tool_result", "tool_use_id": "s1", "content": [HIT]}]),
        "6dd34b0e5ef0ac929bb2f9f4",
        "[server_tool_use]\nname: web_search\nquery: ferries\n[web_search_tool_result]\ntitle: Times\nurl: https://a.example",
    ),
]


@pytest.mark.parametrize(("item", "stored_id", "text"), CASES, ids=range(len(CASES)))
def test_the_text_has_all_that_was_said_and_the_id_stays(item, stored_id, text):
    protocol = "messages" if "role" in item else "responses"
    content = ADAPTERS[protocol].read(item)
    assert message_id(b"", content).hex() == stored_id
    assert content.text() == text
    assert any(part.failed for part in content.parts) == ("exit_code" in text)
    reader = reader_for(protocol)
    assert Quoter(path_of([item], protocol), reader).tokens(Passage(0), 0, 10_000) > reader.count(text)


def test_it_is_summarised_and_recalled_and_an_older_request_is_shown_as_it_went(start, provider):
    rig = start()
    items = [user("How warm is it?"), MCP, assistant("Cold."), *turns(30), user("What did the thermometer say?")]
    rig.http.post("/v1/responses", json={"model": "chat", "input": items}, headers={"x-conversation-id": "talk"})
    report = CASES[0][2]
    assert report in provider.last.text
    assert any(report in seen.text for seen in provider.summaries)

    def recalled():
        return rig.http.get("/context/conversations/talk/requests/1?start=-1").json()["data"][0]["recalled_text"]

    assert report in recalled()
    rig.settle()
    conversation = rig.run(rig.engine.cache.open(ConversationKey.of_user(ANONYMOUS, "talk", None)))
    older = encode_checkpoint(replace(decode_checkpoint(conversation.snapshot.head_request.checkpoint), version=4))
    run_script(rig.settings.store, f"UPDATE cp_requests SET checkpoint = x'{older.hex()}'")
    assert "[mcp_call]" in recalled() and "4C" not in recalled()
