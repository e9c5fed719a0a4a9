"""`/v1/responses/compact`, and the requests that follow it."""

import json

import openai
import pytest
from openai.types.responses import CompactedResponse, Response

from testbed.provider import Raw, error
from tests.prompt.test_tools import many
from tests.support.clients import MARKER, assistant, body_for, call, prose, result, system, turns, user
from tests.support.compacting import CompactingProvider

FACT, QUESTION = "The locker code is zebra-4417.", user("What is the locker code?")
CHAT = [*turns(1), user(FACT), assistant("Noted."), *turns(5, first=1)]
LACKING = error(404, "Not found.")


@pytest.fixture
def provider():
    with CompactingProvider(window=2000) as provider:
        yield provider


def post(rig, path, **body):
    return rig.http.post(f"/v1/responses{path}", json={"model": "chat", **body}).raise_for_status().json()


def compacted(rig, history, **body):
    return post(rig, "/compact", input=body_for("responses", history)["input"], **body)["output"]


@pytest.mark.parametrize("reply", [LACKING, error(405, "No."), Raw(200, {"error": "Unexpected endpoint."})])
def test_without_the_endpoint_the_proxy_summarises_and_the_rest_can_be_recalled(start, provider, reply):
    rig, provider.compact_reply = start(), reply
    answer = post(rig, "/compact", input=[system("Be brief."), *CHAT], instructions="Not kept.")
    CompactedResponse.model_validate(answer)
    post(rig, "", input=[*answer["output"], user("Go on.")])
    sent = provider.last.body["input"]
    assert (sent[0], sent[-3:-1]) == (system("Be brief."), CHAT[-2:])
    assert sent[1]["content"].startswith(f"{MARKER}Notes on #u0- #a0-")
    assert "compaction" not in json.dumps(sent)
    assert provider.last.tokens < answer["usage"]["input_tokens"] / 2

    post(rig, "", input=[*answer["output"], user("Go on."), assistant("Understood."), QUESTION])
    assert FACT in provider.last.text
    assert [row["requests"] for row in rig.conversations()] == [2]


def test_tools_that_are_larger_than_the_window_do_not_stop_the_proxys_own(start):
    rig = start(protocols=["chat"])
    assert compacted(rig, CHAT, tools=many("responses"))[-1]["type"] == "compaction"


def test_the_item_works_after_a_delete_and_for_another_tenant_but_recalls_nothing(start, provider):
    rig, provider.compact_reply = start(), LACKING
    output = compacted(rig, CHAT)
    body = {"model": "chat", "input": [*output, QUESTION]}
    (conversation,) = rig.conversations()
    rig.http.post("/v1/responses", json=body, headers={"x-api-key": "other"}).raise_for_status()
    rig.http.delete(f"/context/conversations/{conversation['id']}").raise_for_status()
    post(rig, "", **body)
    assert [("#u0-" in seen.text, "zebra" in seen.text) for seen in provider.chats] == [(True, False)] * 2
    damaged = {**output[0], "encrypted_content": output[0]["encrypted_content"][:-9]}
    assert "damaged" in rig.http.post("/v1/responses", json={**body, "input": [damaged]}).json()["error"]["message"]


def test_an_agent_keeps_its_task_and_its_open_call_through_many_compactions(start, provider):
    rig, history = start(protocols=["responses"]), [user("Read every part.")]
    provider.compact_reply = LACKING
    for number in range(4):
        for step in range(4):
            history += [call(f"c{number}{step}"), result(f"c{number}{step}", f"#r{number}{step} {prose(step, 100)}")]
        items = [item for message in history for item in ([message] if "type" in message else as_items(message))]
        (item,) = post(rig, "/compact", input=[*items, *as_items(call(f"open{number}"))])["output"]
        # As Codex does, it drops the item's ID and puts its own context in front.
        opening = [user("<environment_context>here</environment_context>"), {**item, "id": None}]
        history = [*opening, *as_items(result(f"open{number}", "Done."))]
        post(rig, "", input=[system("Be brief."), *history])
        assert [line.text.startswith(MARKER) for line in provider.last.lines].count(True) == 1
        assert [line.text.endswith("Read every part.") for line in provider.last.lines].count(True) == 1
        assert "#r00" in provider.last.text
    (conversation,) = rig.conversations()
    assert sum("#r" in item.get("output", "") for item in rig.export(conversation["id"])) == 16


def as_items(message):
    return body_for("responses", [message])["input"]


def test_a_history_that_is_small_beside_the_window_is_summarised_too(start, provider):
    rig, provider.compact_reply = start(context_window=200_000), LACKING
    post(rig, "", input=[*compacted(rig, turns(3, words=100)), user("Go on.")])
    assert [line.text[:4] for line in provider.last.lines] == ["[SUM", "[Mes", "#u2-", "#a2-", "Go o"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_trigger_is_answered_by_the_proxy_where_the_upstream_speaks_no_responses(start, provider, stream):
    rig = start(routes=[{"name": "bridged", "model": "openai/mock", "protocols": ["chat"], "context_window": 2000}])
    sdk = openai.OpenAI(base_url=f"{rig.url}/v1", api_key="any", max_retries=0)
    options = {"model": "bridged", "input": [*CHAT, {"type": "compaction_trigger"}]}
    if stream:
        with sdk.responses.stream(**options) as events:
            (item,) = [event.item for event in events if event.type == "response.output_item.done"]
    else:
        (item,) = Response.model_validate(sdk.responses.create(**options).to_dict()).output
    assert provider.chats == []
    sdk.responses.create(model="chat", input=[item.to_dict(), QUESTION])
    assert provider.last.text.startswith(f"{MARKER}Notes on #u0-")
    assert FACT in provider.last.text


def test_with_no_summary_the_client_loses_nothing(start, provider):
    rig, provider.compact_reply = start(), LACKING
    provider.summarise = lambda _: error(500, "Down.")
    post(rig, "", input=[*compacted(rig, CHAT), QUESTION])
    assert provider.last.body["input"] == [*CHAT, QUESTION]


def test_it_is_relayed_as_sent_and_so_is_a_refusal(start, provider):
    rig = start()
    answer = post(rig, "/compact", input=CHAT, prompt_cache_key="k")
    assert provider.compacted == [{"model": "mock", "input": CHAT, "prompt_cache_key": "k"}]
    post(rig, "", input=[*answer["output"], QUESTION])
    assert provider.last.body["input"][:2] == answer["output"]
    assert FACT in provider.last.text

    provider.compact_reply = error(429, "Slow down.")
    assert rig.http.post("/v1/responses/compact", json={"model": "chat", "input": CHAT}).status_code == 429
    assert provider.summaries == []


def test_a_stored_history_is_made_to_fit_even_a_window_that_was_not_known(start, provider):
    rig, provider.window = start(context_window=50_000), 50_000
    reply = post(rig, "", input=[*CHAT, *turns(30, first=9), QUESTION])
    provider.window = 2000
    post(rig, "/compact", previous_response_id=reply["id"])
    _, sent = provider.compacted
    assert sent.keys() == {"model", "input"}
    assert (sent["input"][0]["role"], sent["input"][-2]) == ("user", QUESTION)
    assert sent["input"][0]["content"].startswith(f"{MARKER}Notes on #u0-")


def test_another_provider_gets_the_history_in_the_place_of_an_item_that_it_cannot_read(start, provider):
    with CompactingProvider(window=2000) as other:
        rig = start(routes=[{"name": "other", "model": "openai/mock", "api_base": other.url}])
        first = compacted(rig, CHAT)
        second = post(rig, "/compact", input=[*first, *turns(1, first=9)])["output"]
        assert provider.compacted[-1]["input"][:2] == first
        post(rig, "", model="other", input=[*second, QUESTION])
        assert other.last.body["input"] == [*CHAT, *turns(1, first=9), QUESTION]
