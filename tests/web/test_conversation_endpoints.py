"""The Conversations API, `input_items` and `input_tokens`, through the OpenAI SDK."""

import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from openai.types.conversations import Conversation, ConversationDeletedResource, ConversationItemList
from openai.types.responses import ResponseItemList

from context_proxy.store import copy as transfer
from testbed.provider import Raw
from testbed.replies import Say, whole
from tests.support.clients import MARKER, assistant, body_for, call, events, result, system, turns, user
from tests.support.database import run_script


def sdk_for(rig, key="any"):
    return openai.OpenAI(base_url=f"{rig.url}/v1", api_key=key, max_retries=0)


def texts(items):
    return [item.content[0].text for item in items]


def listed(sdk, conversation, **options):
    return list(sdk.conversations.items.list(conversation, **{"order": "asc", **options}))


def test_a_conversation_from_start_to_end_across_replicas(start, provider, store_url):
    rigs = [start({"store": store_url}) for _ in range(2)]
    one, two = map(sdk_for, rigs)
    made = one.conversations.create(items=[system("Be brief."), user("One.")], metadata={"topic": "a"})
    assert Conversation.model_validate(made.to_dict()) == two.conversations.retrieve(made.id)
    assert two.conversations.update(made.id, metadata={"topic": "b"}).metadata == {"topic": "b"}

    steps = body_for("responses", [call("c1"), result("c1", "Seen."), assistant("Two.")])["input"]
    added = ConversationItemList.model_validate(two.conversations.items.create(made.id, items=steps).to_dict())
    assert [item.type for item in added.data] == ["function_call", "function_call_output", "message"]
    reply = one.responses.create(model="chat", conversation=made.id, input="Three.", instructions="Once.")
    assert reply.conversation.id == made.id
    assert "conversation" not in provider.last.body
    assert provider.last.body["input"] == [system("Be brief."), user("One."), *steps, user("Three.")]

    items = listed(two, made.id, limit=2)
    assert [item.id for item in items[2:5]] == [item.id for item in added.data]
    assert items[-1].id == reply.output[0].id
    assert list(one.conversations.items.list(made.id, limit=3)) == items[::-1]
    assert one.conversations.items.retrieve(items[1].id, conversation_id=made.id) == items[1]
    assert list(two.responses.input_items.list(reply.id, order="asc", limit=4))[-1].id == items[-2].id

    # Deleting the last item adds no row, and the other replica must see it all the same.
    for sdk, item in ((two, items[-1]), (one, items[1])):
        assert sdk.conversations.items.delete(item.id, conversation_id=made.id).metadata == {"topic": "b"}
        items.remove(item)
        assert listed(one, made.id) == listed(two, made.id) == items
    two.responses.create(model="chat", conversation={"id": made.id}, input="Four.")
    assert provider.last.body["input"] == [system("Be brief."), *steps, user("Three."), user("Four.")]
    assert "instructions" not in provider.last.body

    assert ConversationDeletedResource.model_validate(one.conversations.delete(made.id).to_dict()).deleted
    with pytest.raises(openai.NotFoundError):
        two.responses.create(model="chat", conversation=made.id, input="Five.")
    with pytest.raises(openai.NotFoundError):
        two.responses.retrieve(reply.id)


def test_concurrent_turns_and_items_are_stored_once_and_in_order(start, provider, store_url):
    sdks = [sdk_for(start({"store": store_url})) for _ in range(2)]
    provider.answer = lambda seen: Say(f"Re {seen.lines[-1].text}", delay=0.01)
    name = sdks[0].conversations.create().id

    def add(number):
        sdk = sdks[number % 2]
        if number % 3:
            sdk.responses.create(model="chat", conversation=name, input=f"q{number}")
        else:
            pair = [user(f"q{number}"), assistant(f"Re q{number}")]
            assert texts(sdk.conversations.items.create(name, items=pair).data) == [f"q{number}", f"Re q{number}"]

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(add, range(12)))
    stored = texts(listed(sdks[1], name))
    assert sorted(stored[::2]) == sorted(f"q{number}" for number in range(12))
    assert stored[1::2] == [f"Re {question}" for question in stored[::2]]


def test_it_is_folded_and_recalled_and_a_deleted_item_leaves_no_trace(start, provider):
    rig = start()
    sdk = sdk_for(rig)
    history = [*turns(2), user("#secret The locker code is zebra-4417."), assistant("Noted."), *turns(30, first=2)]
    name = sdk.conversations.create(items=history).id
    sdk.responses.create(model="chat", conversation=name, input="What is the locker code?")
    assert MARKER in provider.last.text
    assert "zebra-4417" in provider.last.text
    assert "#secret" in provider.last.lines[0].text

    before = listed(sdk, name, limit=100)
    sdk.conversations.items.delete(before.pop(4).id, conversation_id=name)
    assert listed(sdk, name, limit=100) == before
    rig.settle()
    provider.seen.clear()
    rig.restart()
    sdk = sdk_for(rig)
    sdk.responses.create(model="chat", conversation=name, input="Once more, the locker code?")
    assert MARKER in provider.last.text
    assert not [seen for seen in provider.seen if "zebra" in seen.text or "#secret" in seen.text]
    assert listed(sdk, name, limit=100)[:-2] == before
    assert [(row["id"], row["messages"]) for row in rig.conversations(authorization="Bearer any")] == [(name, 69)]


@pytest.mark.parametrize("tools", [[], [{"type": "function", "name": "look"}]], ids=["plain", "recall tool"])
def test_every_response_object_of_a_stream_names_the_conversation(start, provider, tools):
    rig = start()
    name = rig.http.post("/v1/conversations", json={"items": turns(30)}).json()["id"]
    body = {"model": "chat", "conversation": name, "input": "Go on.", "stream": True, "tools": tools}
    responses = [
        event["response"] for event in events(rig.http.post("/v1/responses", json=body)) if "response" in event
    ]
    assert [response["conversation"] for response in responses] == [{"id": name}] * 2
    assert rig.http.get(f"/v1/responses/{responses[-1]['id']}").json()["conversation"] == {"id": name}
    assert len(provider.last.body["tools"]) == 2 * len(tools)


def test_equal_items_and_repeated_ids_are_told_apart_and_can_all_be_deleted_while_paging(start, provider):
    sdk = sdk_for(start())
    reply = whole("responses", Say("Same."), 10)
    provider.answer = lambda _: Raw(200, reply)
    name = sdk.conversations.create(items=[user("Same.")] * 2).id
    for _ in range(2):
        sdk.responses.create(model="chat", conversation=name, input="Same.")
    ids = [item.id for item in listed(sdk, name)]
    assert len(set(ids)) == 6
    for item in sdk.conversations.items.list(name, order="asc", limit=2):
        sdk.conversations.items.delete(item.id, conversation_id=name)
        assert item.id == ids.pop(0)
        assert [left.id for left in listed(sdk, name)] == ids
    assert ids == []
    (again,) = sdk.conversations.items.create(name, items=reply["output"]).data
    assert again.id == reply["output"][0]["id"]
    sdk.responses.create(model="chat", conversation=name, input="Anew.")
    assert [line.text for line in provider.last.lines] == ["Same.", "Anew."]


def test_listed_items_can_be_sent_or_named_and_the_provider_sees_no_id_of_the_proxy(start, provider):
    sdk = sdk_for(start())
    name = sdk.conversations.create(items=[user("One."), assistant("Two."), user("Three.")]).id
    first, *rest = listed(sdk, name)
    reference = {"type": "item_reference", "id": first.id}
    sdk.responses.create(model="chat", input=[reference, *(item.to_dict() for item in rest)])
    assert [line.text for line in provider.last.lines] == ["One.", "Two.", "Three."]
    assert not [item for item in provider.last.body["input"] if "id" in item]
    sdk.conversations.items.delete(first.id, conversation_id=name)
    with pytest.raises(openai.BadRequestError, match="not stored"):
        sdk.responses.create(model="chat", input=[reference])


def test_other_turns_under_its_id_take_no_item_away(start, provider):
    rig = start()
    sdk = sdk_for(rig)
    name = sdk.conversations.create().id
    reply = sdk.responses.create(model="chat", conversation=name, input="One.")
    items = listed(sdk, name)
    sdk.responses.create(model="chat", previous_response_id=reply.id, input="Aside.")
    headers = {"x-conversation-id": name, "x-context-history": "full"}
    sdk.responses.create(model="chat", input="Edited.", extra_headers=headers)
    sdk.chat.completions.create(model="chat", messages=[user("Other.")], extra_headers=headers)
    assert listed(sdk, name) == items


def test_bad_requests_and_other_tenants_are_refused(start, provider):
    rig = start()
    name = rig.http.post("/v1/conversations", json={"items": [user("One.")]}).json()["id"]
    rig.client("plain", "responses").send([user("Hi.")])
    one, turn = f"/v1/conversations/{name}", {"model": "chat", "input": "Hi.", "conversation": name}
    item = f"{one}/items/{rig.http.get(f'{one}/items').json()['first_id']}"
    for status, method, path, body in [
        (400, "POST", "/v1/responses", {**turn, "previous_response_id": "resp_1"}),
        (400, "POST", "/v1/responses", {**turn, "conversation": {"id": 7}}),
        (404, "POST", "/v1/responses", {**turn, "conversation": "plain"}),
        (404, "DELETE", "/v1/conversations/plain", None),
        (404, "GET", "/v1/conversations/a%00b", None),
        (400, "POST", "/v1/conversations", {"items": [user("Fine."), {"content": "No role."}]}),
        (400, "POST", "/v1/conversations", {"metadata": {"a": 1}}),
        (400, "POST", one, {}),
        (400, "POST", one, {"metadata": dict.fromkeys("abcdefghijklmnopq", "")}),
        (400, "POST", f"{one}/items", {"items": []}),
        (400, "GET", f"{one}/items?limit=101", None),
        (400, "GET", f"{one}/items?order=up", None),
        (404, "GET", f"{one}/items?after=msg_none", None),
        (404, "DELETE", f"{one}/items/msg_none", None),
        (404, "GET", "/v1/responses/resp_none/input_items", None),
    ]:
        assert rig.http.request(method, path, json=body).status_code == status, (method, path, body)
    body = {**turn, "metadata": {}, "items": [user("Mine.")]}
    calls = [(method, one) for method in ("GET", "POST", "DELETE")] + [("GET", item), ("DELETE", item)]
    for method, path in [*calls, ("GET", f"{one}/items"), ("POST", f"{one}/items"), ("POST", "/v1/responses")]:
        assert rig.http.request(method, path, json=body, headers={"x-api-key": "other"}).status_code == 404
    assert {row["id"]: row["messages"] for row in rig.conversations()} == {name: 1, "plain": 2}
    assert len(provider.seen) == 1


def test_an_empty_one_is_listed_and_lasts_until_retention_ends(start, store_url):
    rig = start({"store": store_url, "retention_days": 7})
    name = rig.http.post("/v1/conversations").json()["id"]
    assert rig.export(name) == []
    for days, left in ((2, [name]), (8, [])):
        run_script(store_url, f"UPDATE cp_conversations SET updated = {time.time() - days * 86_400}")
        rig.run(rig.engine.retention.sweep())
        assert [row["id"] for row in rig.conversations()] == left


def test_a_second_copy_of_the_store_brings_a_deletion_along(start, tmp_path):
    old, new = start(), start({"store": f"sqlite:///{tmp_path}/new.db"})
    sdk = sdk_for(old)
    name = sdk.conversations.create(items=turns(1), metadata={"a": "b"}).id

    async def copy():
        return [outcome async for _, outcome in transfer.copy(old.store, new.store)]

    old.run(copy())
    kept, gone = listed(sdk, name)
    sdk.conversations.items.delete(gone.id, conversation_id=name)
    assert old.run(copy()) == [transfer.Outcome.COPIED]
    assert listed(sdk_for(new), name) == [kept]


def test_a_long_conversation_is_changed_and_listed_without_blocking_other_requests(start):
    rig = start()
    one = "/v1/conversations/" + rig.http.post("/v1/conversations", json={"items": turns(1500)}).json()["id"]
    first, second = rig.http.get(f"{one}/items?order=asc&limit=2").json()["data"]
    rig.http.delete(f"{one}/items/{first['id']}").raise_for_status()
    added = rig.http.post(f"{one}/items", json={"items": turns(500)}).json()["data"]
    assert rig.http.get(f"{one}/items?order=asc&limit=1").json()["data"] == [second]
    assert rig.http.get(f"{one}/items?limit=100").json()["data"] == added[:-101:-1]


def test_input_items_are_the_whole_history_as_it_was_sent(start, provider):
    sdk = sdk_for(start())
    history = [system("Be brief."), *turns(30), user("One.")]
    first = sdk.responses.create(model="chat", input=history, instructions="Not an item.")
    second = sdk.responses.create(model="chat", input="Two.", previous_response_id=first.id)
    assert MARKER in provider.last.text
    items = list(sdk.responses.input_items.list(second.id, order="asc"))
    assert texts(items) == [*(message["content"] for message in history), "Understood.", "Two."]
    page = ResponseItemList.model_validate(
        sdk.responses.input_items.with_raw_response.list(first.id).http_response.json()
    )
    assert (page.has_more, [item.id for item in page.data]) == (True, [item.id for item in items[-3:-23:-1]])


def test_input_tokens_counts_what_would_be_forwarded_and_stores_nothing(start, provider):
    sdk = sdk_for(start())
    name = sdk.conversations.create(items=turns(2)).id
    counted = sdk.responses.input_tokens.count(conversation=name, input="Go on.")
    assert (counted.object, provider.seen, len(listed(sdk, name))) == ("response.input_tokens", [], 4)
    sdk.responses.create(model="chat", conversation=name, input="Go on.")
    assert counted.input_tokens == provider.last.tokens
    assert sdk.responses.input_tokens.count(model="chat", input=[*turns(60), user("Go on.")]).input_tokens < 2000
    assert sdk.responses.input_tokens.count(instructions="word " * 3000).input_tokens > 3000
