"""The real SDKs, with their stream helpers, in tool-calling conversations past the window."""

import itertools

import anthropic
import openai
import pytest

from testbed.replies import Say
from tests.support.clients import MARKER, assistant, prose, turns, user

SCHEMA = {"type": "object", "properties": {"at": {"type": "string"}}}
UPSTREAMS = pytest.mark.parametrize(
    "protocols", [["chat", "responses", "messages"], ["chat"]], ids=["native", "bridged"]
)


@pytest.fixture
def agent(provider):
    """It answers each question with a tool call, and each result in words."""
    numbers = itertools.count()
    provider.answer = lambda seen: (
        Say("Looking.", [(f"call_{next(numbers)}", "look", {"at": "it"})])
        if seen.lines[-1].role == "user"
        else Say("Seen.")
    )
    yield
    assert MARKER in provider.last.text
    assert not any(seen.refused for seen in provider.seen)


def openai_client(rig, key="any"):
    return openai.OpenAI(base_url=f"{rig.url}/v1", api_key=key, max_retries=0)


def test_chat_completions(start, agent):
    rig, messages = start(), []
    client, tools = openai_client(rig), [{"type": "function", "function": {"name": "look", "parameters": SCHEMA}}]
    for number in range(12):
        messages.append(user(prose(number, 100)))
        with client.chat.completions.stream(model="chat", messages=messages, tools=tools) as stream:
            reply = stream.get_final_completion().choices[0].message
        messages += [reply, {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": prose(number, 100)}]
        messages.append(client.chat.completions.create(model="chat", messages=messages, tools=tools).choices[0].message)
    assert [(row["messages"], row["requests"]) for row in rig.conversations()] == [(48, 24)]


@UPSTREAMS
@pytest.mark.parametrize("chained", [True, False])
def test_responses(start, provider, agent, protocols, chained):
    rig, items, last = start(protocols=protocols), [], openai.omit
    client = openai_client(rig)
    options = {
        "model": "chat",
        "instructions": "Be brief.",
        "tools": [{"type": "function", "name": "look", "parameters": SCHEMA}],
    }
    for number in range(12):
        items = [*([] if chained else items), user(prose(number, 100))]
        with client.responses.stream(input=items, previous_response_id=last, **options) as stream:
            reply = stream.get_final_response()
        output = {"type": "function_call_output", "call_id": reply.output[-1].call_id, "output": prose(number, 100)}
        items, last = ([output], reply.id) if chained else ([*items, *reply.output, output], last)
        reply = client.responses.create(input=items, previous_response_id=last, **options)
        assert (reply.output_text, reply.previous_response_id) == ("Seen.", last or None)
        items, last = ([], reply.id) if chained else ([*items, *reply.output], last)
    assert "previous_response_id" not in provider.last.body
    assert [(row["messages"], row["requests"]) for row in rig.conversations()] == [(60, 24)]


@UPSTREAMS
def test_messages(start, provider, agent, protocols):
    rig, messages = start(protocols=protocols), []
    client = anthropic.Anthropic(base_url=rig.url, api_key="any", max_retries=0)
    options = {"model": "chat", "system": "Be brief.", "tools": [{"name": "look", "input_schema": SCHEMA}]}
    for number in range(12):
        messages.append(user(prose(number, 100)))
        with client.messages.stream(messages=messages, max_tokens=200, **options) as stream:
            reply = stream.get_final_message()
        output = {"type": "tool_result", "tool_use_id": reply.content[-1].id, "content": prose(number, 100)}
        messages += [assistant(reply.content), user([output])]
        messages.append(assistant(client.messages.create(messages=messages, max_tokens=200, **options).content))
    if "messages" in protocols:
        assert provider.last.body["system"].startswith(f"Be brief.\n\n{MARKER}")
    assert 100 < client.messages.count_tokens(messages=[*messages, user("More.")], **options).input_tokens < 2000
    assert [(row["messages"], row["requests"]) for row in rig.conversations()] == [(48, 24)]


@UPSTREAMS
def test_a_stored_response_is_followed_retrieved_and_deleted_by_its_tenant_alone(start, provider, protocols):
    rig = start(protocols=protocols)
    ann, bob = openai_client(rig, "ann"), openai_client(rig, "bob")
    first = ann.responses.create(
        model="chat", input=[{"role": "developer", "content": "Lasting."}, user("One.")], instructions="Once."
    )
    unstored = ann.responses.create(model="chat", input="Aside.", store=False)
    rig.restart()
    ann, bob = openai_client(rig, "ann"), openai_client(rig, "bob")
    for branch in ("Left.", "Right."):
        ann.responses.create(model="chat", input=branch, previous_response_id=first.id)
        assert [line.text for line in provider.last.lines] == ["Lasting.", "One.", "Understood.", branch]
    ann.responses.create(
        model="chat", input=[user("One."), {"type": "item_reference", "id": first.output[0].id}, user("Two.")]
    )
    assert provider.last.lines[1].text == "Understood."
    assert ann.responses.retrieve(first.id).output_text == "Understood."
    for refused in (bob.responses.retrieve, bob.responses.delete):
        with pytest.raises(openai.NotFoundError):
            refused(first.id)
    with pytest.raises(openai.BadRequestError, match="No stored response"):
        bob.responses.create(model="chat", input="Mine?", previous_response_id=first.id)
    ann.responses.delete(first.id)
    for gone in (first.id, unstored.id):
        with pytest.raises(openai.BadRequestError, match="No stored response"):
            ann.responses.create(model="chat", input="More.", previous_response_id=gone)


def test_a_reasoning_item_is_kept_or_folded_with_what_it_belongs_to(start, provider):
    items = [user("Work.")]
    for n in range(60):
        items += [
            {"type": "reasoning", "id": f"rs_{n}", "summary": [], "encrypted_content": "SEALED"},
            {"type": "function_call", "call_id": f"c{n}", "name": "look", "arguments": "{}"},
            {"type": "function_call_output", "call_id": f"c{n}", "output": prose(n, 20)},
        ]
    openai_client(start()).responses.create(model="chat", input=items)
    kept = provider.last.body["input"][2:]
    assert kept == items[-len(kept) :]
    assert kept[0]["type"] == "reasoning"
    assert not any("SEALED" in seen.text for seen in provider.summaries)


@pytest.mark.parametrize(
    ("protocol", "extra", "named"),
    [
        ("responses", {"tools": [{"type": "file_search", "vector_store_ids": ["v"]}]}, "file_search"),
        ("responses", {"prompt": {"id": "pmpt_1"}}, "prompt"),
        ("responses", {"background": True}, "background"),
        ("messages", {"tools": [{"type": "code_execution_20250825", "name": "code_execution"}]}, "code_execution"),
        ("messages", {"mcp_servers": [{"name": "x"}]}, "mcp_servers"),
    ],
)
def test_what_cannot_be_bridged_gets_a_clear_error(start, provider, protocol, extra, named):
    response = start(protocols=["chat"]).client(protocol=protocol).post([user("Hello.")], **extra)
    assert response.status_code == 400
    assert named in response.json()["error"]["message"]
    assert provider.seen == []


@pytest.mark.parametrize(("protocol", "spoken"), list(itertools.permutations(["chat", "responses", "messages"], 2)))
def test_any_protocol_is_bridged_to_an_upstream_that_speaks_one_other(start, provider, protocol, spoken):
    response = start(protocols=[spoken]).client(protocol=protocol).send([*turns(30), user("Next.")], max_tokens=100)
    assert "Understood." in response.text
    assert response.headers["x-context-action"] == "compressed"
    assert {seen.protocol for seen in provider.seen} == {spoken}
