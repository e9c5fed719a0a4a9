"""Which conversation an ID means to each user, and what may not be stored at all."""

import json
import logging

import pytest

from context_proxy.cli.main import main
from testbed.provider import error
from testbed.replies import Say
from tests.support.clients import PATHS, assistant, prose, turns, user
from tests.support.database import rows_of

SECRET = "My PIN is 7431."
LONG = [user(SECRET), assistant("Noted."), *turns(30), user("Go on.")]
GROUP = {"name": "group", "model": "openai/mock", "context_window": 2000, "shared_conversations": True}


def client_of(rig, who, name="1", protocol="chat", **options):
    client = rig.client(name, protocol, **options)
    client.headers |= {"x-user-id": who} if who else {}
    return client


def test_each_user_has_their_own_conversation_under_one_id(start, provider, store_url):
    rig, people = start({"store": store_url}), ("ann", "bob", "")
    for text in ("I am {}.", "Go on."):
        for who in people:
            client_of(rig, who).send([user(text.format(who))])
            assert {line.text for line in provider.last.lines} <= {f"I am {who}.", "Understood.", "Go on."}
    path = "/context/conversations/1"
    for method in ("GET", "DELETE"):
        assert rig.http.request(method, path).json()["error"]["code"] == "ambiguous_conversation"
    for who in people:
        export = rig.http.get(f"{path}/export", params={"user": who}).json()["messages"]
        assert export == [user(f"I am {who}."), assistant("Understood."), user("Go on."), assistant("Understood.")]
    assert rig.http.delete(path, params={"user": "cy"}).status_code == 404
    rig.http.delete(path, params={"user": ""}).raise_for_status()
    rig.http.delete(path, headers={"x-user-id": "bob"}).raise_for_status()
    assert rig.http.delete(path, headers={"x-user-id": "bob"}).status_code == 404
    assert rig.http.get(path).json()["user"] == "ann"


def test_a_group_chat_is_one_history_beside_its_members_own(start, provider, store_url):
    rig = start({"store": store_url}, routes=[GROUP])
    client_of(rig, "ann").send([user(SECRET)])
    for who in ("ann", "bob"):
        response = client_of(rig, who, model="group").send([user(f"I am {who}.")])
    assert [line.text for line in provider.last.lines] == ["I am ann.", "Understood.", "I am bob."]
    assert response.headers["x-context-restored"] == "2"
    shown = [
        rig.http.get(f"/context/conversations/1?{query}").json() for query in ("user=ann", "shared=true", "user=bob")
    ]
    assert [(one["messages"], one["shared"]) for one in shown] == [(2, False), (4, True), (4, True)]


@pytest.mark.parametrize("first", ["ann", "bob"])
def test_a_failed_request_does_not_make_a_member_of_a_group(start, provider, store_url, first):
    rig = start({"store": store_url}, routes=[GROUP])
    for who in sorted(("ann", "bob"), key=first.__ne__):
        provider.answer = lambda _, who=who: Say("Understood.") if who == "ann" else error(500, "Down.")
        client_of(rig, who, model="group").post(LONG if who == "bob" else [user("Keep this.")])
        rig.settle()
    assert any("7431" in seen.text for seen in provider.summaries)
    erased = rig.http.delete("/context/users/bob").json()
    assert (erased["deleted"], erased["conversations"], "Nothing was stored" in erased["message"]) == (False, 0, True)
    assert rig.export("1")[0] == user("Keep this.")
    assert rows_of(store_url, "SELECT count(*) FROM cp_summaries") == [(0,)]


def test_a_new_members_summaries_are_kept_once_they_are_answered(start, provider):
    rig = start(routes=[GROUP])
    client_of(rig, "ann", model="group").send(LONG)
    rig.settle()
    rig.restart()
    provider.seen.clear()
    response = client_of(rig, "bob", model="group").send([*LONG, assistant("Understood."), user("Me too.")])
    assert response.headers["x-context-action"] == "compressed"
    assert not any(SECRET in seen.text for seen in provider.summaries)
    assert (
        rig.conversations()[0]["summariser_input_tokens"]
        <= rig.http.get("/context/usage").json()["total"]["summariser_input_tokens"]
        > 0
    )


def test_an_id_that_the_proxy_made_is_refused_to_another_user(start, provider, store_url):
    rig = start({"store": store_url})
    response = client_of(rig, "ann", None, "responses").send([user(SECRET)])
    made, stored = response.headers["x-conversation-id"], response.json()
    managed = rig.http.post("/v1/conversations", json={"items": [user(SECRET)]}, headers={"x-user-id": "ann"}).json()[
        "id"
    ]
    item = {"type": "item_reference", "id": stored["output"][0]["id"]}

    def statuses(who):
        def post(**body):
            return rig.http.post(PATHS["responses"], json={"model": "chat", "input": "Hi.", **body}, headers=headers)

        headers = {"x-user-id": who}
        answers = [
            client_of(rig, who, made, "responses").post([user("Hi.")]),
            *(post(conversation=managed), post(previous_response_id=stored["id"]), post(input=[item, user("Hi.")])),
            *(
                rig.http.get(f"/v1/{path}", headers=headers)
                for path in (f"responses/{stored['id']}", f"conversations/{managed}/items")
            ),
        ]
        return [answer.status_code for answer in answers]

    provider.seen.clear()
    assert (statuses("bob"), provider.seen) == ([403, 403, 400, 400, 404, 404], [])
    assert statuses("ann") == [200] * 6
    assert rig.http.delete("/context/users/bob").json()["conversations"] == 0


def test_one_that_has_no_user_goes_to_the_first_who_is_answered_in_it(start, provider):
    rig = start()
    made = rig.client(None).say("Hi.").headers["x-conversation-id"]
    provider.answer = lambda _: error(500, "Down.")
    assert client_of(rig, "bob", made).post([user("Mine.")]).status_code == 500
    provider.answer = lambda _: Say("Understood.")
    client_of(rig, "ann", made).send([user("Mine.")])
    assert client_of(rig, "bob", made).post([user("Mine.")]).json()["error"]["code"] == "conversation_of_another_user"
    assert [(row["user"], row["shared"], row["messages"]) for row in rig.conversations()] == [("ann", False, 4)]


def test_a_turn_is_not_stored_in_a_conversation_that_went_to_another_user_meanwhile(start, provider):
    rig = start()
    name = rig.http.post("/v1/conversations").json()["id"]
    first = rig.client(None, "responses").send([user("Hi.")], conversation=name).json()["id"]

    def let_ann_claim_it(_):
        rig.http.post(f"/v1/conversations/{name}", json={"metadata": {}}, headers={"x-user-id": "ann"})
        return Say("Late.")

    provider.answer = let_ann_claim_it
    assert (
        client_of(rig, "bob", None, "responses").post([user("I am bob.")], previous_response_id=first).status_code
        == 503
    )
    assert "bob" not in rig.http.get("/context/users/ann/export").text


@pytest.mark.parametrize("header", [{"x-context-store": "false"}, {"x-openwebui-chat-id": "temporary:tab"}])
@pytest.mark.parametrize("name", ["1", None])
def test_a_request_that_may_not_be_stored_is_folded_and_recalled_from_memory(start, provider, tmp_path, header, name):
    rig = start(recall={"scope": "user", "notes_route": "chat"})
    client_of(rig, "ann", "old").say("My locker code is 5521.")
    rig.settle()
    client = client_of(rig, "ann", name)
    client.headers |= header
    client.messages = LONG[:-1]
    client.say("Go on.")
    rig.settle()
    provider.seen.clear()
    assert client.say("What is my PIN, and my locker code?").headers["x-context-action"] == "compressed"
    assert SECRET in provider.last.text and "5521" not in provider.last.text
    rig.settle()
    assert not any(SECRET in seen.text for seen in provider.summaries)
    assert [row["id"] for row in rig.conversations()] == ["old"]
    assert rig.http.get("/context/usage").json()["total"]["requests"] == 3
    client_of(rig, "ann", "new").say("What is my PIN?")
    assert "7431" not in provider.last.text
    rig.stop()
    for text in ("7431", prose(3, 8), "Notes on"):
        assert not any(text.encode() in path.read_bytes() for path in tmp_path.glob("store.db*"))


def test_a_request_that_may_not_be_stored_needs_its_whole_history(start):
    rig = start()
    client = rig.client(None, "responses")
    stored = client.send([user("Hi.")]).json()["id"]
    client.headers["x-context-store"] = "false"
    assert rig.http.get(f"/v1/responses/{client.send([user('Hi.')]).json()['id']}").status_code == 404
    assert "whole history" in client.post([user("Hi.")], previous_response_id=stored).json()["error"]["message"]
    client.headers["x-context-store"] = "no"
    assert client.post([user("Hi.")]).json()["error"]["param"] == "X-Context-Store"


def test_exports_deletes_erasures_and_imports_are_logged_without_text(start, tmp_path, caplog, capsys):
    caplog.set_level(logging.INFO, "context_proxy")
    rig = start()
    for name in "12":
        client_of(rig, "ann\tlee", name).say(SECRET)
    saved, config = tmp_path / "saved.json", tmp_path / "proxy.yaml"
    saved.write_text(rig.http.get("/context/conversations/1/export?branches=all").text)
    config.write_text(json.dumps({"store": rig.settings.store}))
    rig.http.delete("/context/conversations/1")
    main(["conversations", "import", str(saved), "--config", str(config)])
    rig.http.get("/context/users/ann%09lee/export")
    rig.http.delete("/context/users/ann%09lee")
    lines = [record for record in caplog.records if "audit" in getattr(record, "fields", ())]
    found = [(record.fields["audit"], record.fields["conversations"]) for record in lines]
    assert found == [("export", 1), ("delete", 1), ("import", 1), ("export", 2), ("erasure", 2)]
    assert lines[-1].getMessage() == "audit erasure: user 'ann\\tlee', by tenant '(anonymous)', conversations=2"
    assert "audit import" in capsys.readouterr().err and "7431" not in caplog.text
