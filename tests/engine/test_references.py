"""A deleted response or item is in no later prompt, whichever response that prompt follows."""

import json
import random

import pytest

from context_proxy.cli.main import main
from testbed.replies import Say
from tests.support.clients import PATHS, result, user


def respond(rig, provider, text, reply=None, **body):
    provider.answer = lambda _: reply or Say(f"re {text}")
    sent = [user(text)] if isinstance(text, str) else text
    return rig.client(None, "responses").send(sent, **body).json()


def said(provider):
    return [line.text for line in provider.last.lines]


@pytest.mark.parametrize("seed", range(3))
def test_a_tree_of_responses_loses_exactly_those_that_are_deleted(start, provider, store_url, seed):
    replicas, chance = [start({"store": store_url}) for _ in range(2)], random.Random(seed)
    chains, deleted = {}, set()  # by response: the questions that led to it, its own included
    for number in range(30):
        rig, live = chance.choice(replicas), [one for one in chains if chains[one][-1] not in deleted]
        if len(live) > 1 and chance.random() < 0.35:
            gone = chance.choice(live)
            rig.http.delete(f"/v1/responses/{gone}").raise_for_status()
            deleted.add(chains[gone][-1])
            assert not any(f'"{one}"' in json.dumps(rig.export(rig.conversations()[0]["id"])) for one in deleted)
            continue
        follows = chance.choice(live[-3:]) if live else None
        made = respond(rig, provider, f"q{number}", **({"previous_response_id": follows} if follows else {}))["id"]
        chains[made] = [*chains.get(follows, ()), f"q{number}"]
        kept = [text for one in chains[made] if one not in deleted for text in (one, f"re {one}")][:-1]
        assert said(provider) == kept
        assert len(rig.http.get(f"/v1/responses/{made}/input_items?limit=100").json()["data"]) == len(kept)
    assert len(deleted) > 3


@pytest.mark.parametrize("deleted", [1, 2])
def test_a_call_and_its_result_go_together(start, provider, deleted):
    rig = start()
    ids = [respond(rig, provider, "Hello.")["id"]]
    for sent, reply in (
        ("Look.", Say("", [("c", "look", {})])),
        ([result("c", "Found.")], Say("Seen.")),
        ("On.", None),
    ):
        ids.append(respond(rig, provider, sent, reply, previous_response_id=ids[-1])["id"])
    rig.http.delete(f"/v1/responses/{ids[deleted]}").raise_for_status()
    respond(rig, provider, "More.", previous_response_id=ids[-1])
    assert "function_call" not in json.dumps(provider.last.body)
    assert "".join(said(provider)) == f"Hello.re Hello.{('Seen.', 'Look.')[deleted - 1]}On.re On.More."


def test_a_response_that_is_deleted_while_the_model_answers_does_not_come_back(start, provider):
    rig = start()
    first = respond(rig, provider, "My PIN is 7431.")["id"]
    provider.answer = lambda _: rig.http.delete(f"/v1/responses/{first}") and Say("Late.")
    late = rig.client(None, "responses").send([user("Go on.")], previous_response_id=first)
    assert "7431" not in rig.http.get(f"/context/conversations/{late.headers['x-conversation-id']}/export").text
    respond(rig, provider, "More.", previous_response_id=late.json()["id"])
    assert said(provider) == ["Go on.", "Late.", "More."]


def test_the_items_of_a_deleted_response_cannot_be_named(start, provider):
    rig = start()
    made = respond(rig, provider, "Make up a PIN.")
    rig.http.delete(f"/v1/responses/{made['id']}").raise_for_status()
    reference = {"type": "item_reference", "id": made["output"][0]["id"]}
    assert (
        rig.http.post(PATHS["responses"], json={"model": "chat", "input": [reference, user("Hi.")]}).status_code == 400
    )


def test_deleted_items_leave_the_history_of_earlier_responses(start, provider, store_url):
    rig = start({"store": store_url})
    name = rig.http.post("/v1/conversations", json={"items": [user("One."), user("Two."), user("Three.")]}).json()["id"]
    earlier = respond(rig, provider, "Four.", conversation=name)["id"]
    items = f"/v1/conversations/{name}/items"
    for item in rig.http.get(f"{items}?order=asc").json()["data"][0:3:2]:
        rig.http.delete(f"{items}/{item['id']}").raise_for_status()
    respond(rig, provider, "Five.", previous_response_id=earlier)
    assert said(provider) == ["Two.", "Four.", "re Four.", "Five."]
    assert "Three." not in rig.http.get(f"/v1/responses/{earlier}/input_items").text


def test_a_conversation_whose_newest_branch_was_deleted_can_be_exported_and_imported(start, provider, tmp_path):
    rig = start()
    rig.http.delete(f"/v1/responses/{respond(rig, provider, 'Only this.')['id']}").raise_for_status()
    path = f"/context/conversations/{rig.conversations()[0]['id']}"
    before = rig.http.get(f"{path}/export?branches=all").json()
    (tmp_path / "saved.json").write_text(json.dumps(before))
    (tmp_path / "proxy.yaml").write_text(json.dumps({"store": rig.settings.store}))
    rig.http.delete(path).raise_for_status()
    main(["conversations", "import", str(tmp_path / "saved.json"), "--config", str(tmp_path / "proxy.yaml")])
    assert rig.http.get(f"{path}/export?branches=all").json() == before


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_a_call_and_its_result_may_be_deleted_in_either_order(start, provider, order):
    rig = start()
    ids = [respond(rig, provider, "My PIN is 7431.", Say("", [("c", "look", {})]))["id"]]
    for sent, reply in (([result("c", "Found.")], Say("Seen.")), ("On.", None)):
        ids.append(respond(rig, provider, sent, reply, previous_response_id=ids[-1])["id"])
    for number in order:
        rig.http.delete(f"/v1/responses/{ids[number]}").raise_for_status()
    respond(rig, provider, "More.", previous_response_id=ids[-1])
    assert said(provider) == ["On.", "re On.", "More."]


def test_deleting_a_retry_leaves_the_response_that_it_repeated(start, provider):
    rig = start()
    first = respond(rig, provider, "One.")["id"]
    kept, retry = (respond(rig, provider, "Two.", previous_response_id=first)["id"] for _ in range(2))
    rig.http.delete(f"/v1/responses/{retry}").raise_for_status()
    respond(rig, provider, "Three.", previous_response_id=kept)
    assert said(provider) == ["One.", "re One.", "Two.", "re Two.", "Three."]
