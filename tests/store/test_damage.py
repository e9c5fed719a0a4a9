"""Rows that are missing, or cannot be decoded."""

import json

import pytest

from context_proxy.cli.main import main
from tests.support.clients import assistant, system, turns, user
from tests.support.database import run_script

GARBAGE = "X'ff00'"
DAMAGED = 'troubles_total{kind="store_damage"'


def harm(rig, sql):
    rig.settle()
    run_script(rig.settings.store, sql)
    rig.restart()


def export(rig, name="talk"):
    return rig.http.get(f"/context/conversations/{name}/export?branches=all").raise_for_status().json()


def look_at_everything(rig):
    """Each view either works or names the damage."""
    views = ["", "/requests", "/branches", "/branches/newest/messages", "/requests/1", "/requests/2/prompt"]
    for response in (rig.http.get(f"/context/conversations/talk{view}") for view in views):
        assert response.status_code == 200 or response.json()["error"]["code"] == "conversation_damaged"


@pytest.mark.parametrize(("store_url", "lost"), [("postgres", 3), ("sqlite", 7)], indirect=["store_url"])
def test_a_lost_message_is_named_and_a_whole_history_mends_it(start, store_url, lost):
    rig = start({"store": store_url})
    chat = rig.client()
    for number in range(4):
        chat.say(f"Question {number}.")
    harm(rig, f"DELETE FROM cp_messages WHERE seq = {lost}")

    exported = export(rig)
    assert exported["messages"] == chat.messages[:lost] + chat.messages[lost + 1 :]
    assert exported["damage"] == [f"Messages missing from the newest branch: #{lost + 1}."]
    assert rig.metric(DAMAGED) == 1
    look_at_everything(rig)
    refused = rig.client(history="append").post([user("More.")])
    assert (refused.status_code, refused.json()["error"]["code"]) == (410, "conversation_damaged")

    chat.say("Again.")
    rig.restart()
    rig.client(history="append").send([user("More.")])
    exported = export(rig)
    assert exported["messages"] == [*chat.messages, user("More."), assistant("Understood.")]
    assert ("damage" in exported, len(exported["branches"])) == (False, 1)


def test_a_branch_that_repeats_a_lost_message_keeps_its_others(start):
    rig = start()
    rig.client().send([*turns(3), user("Last.")])
    edited = [turns(1)[0], assistant("Edited."), *turns(3)[2:], user("Last.")]
    rig.client().send(edited)
    harm(rig, "DELETE FROM cp_messages WHERE seq = 3")
    assert rig.export() == [*edited[:3], *edited[4:], assistant("Understood.")]
    rig.client().send(edited)
    assert export(rig)["damage"] == ["An older branch has lost a message, and is given only up to there."]
    look_at_everything(rig)


@pytest.mark.parametrize(
    "harms",
    [
        {"checkpoint cannot be read: #1, #2": f"UPDATE cp_requests SET checkpoint = {GARBAGE}"},
        {
            "look-ups cannot be read: #2": f"UPDATE cp_requests SET exchange = {GARBAGE}",
            "bill cannot be read: #2": f"UPDATE cp_requests SET bill = {GARBAGE}",
            "record cannot be read: #1": "DELETE FROM cp_requests WHERE seq = 0",
            "Summaries that cannot": f"UPDATE cp_summaries SET text = {GARBAGE}",
            "notes that cannot": "UPDATE cp_conversations SET noted_spans = 1",
        },
        {
            "newest branch: #6": f"UPDATE cp_messages SET payload = {GARBAGE} WHERE seq = 5",
            "system prompt": f"UPDATE cp_preambles SET payload = {GARBAGE}",
        },
    ],
)
def test_rows_that_cannot_be_read_are_named_and_the_chat_goes_on(start, harms):
    rig = start()
    chat = rig.client(tools=[{"type": "function", "function": {"name": "look"}}])
    chat.messages = [system("Be brief."), *turns(25)]
    chat.say("One.")
    chat.say("Two.")
    harm(rig, ";".join(harms.values()))
    damage = export(rig)["damage"]
    assert [named for named in harms if named not in " ".join(damage)] == []
    assert rig.http.get("/context/conversations/talk/branches").json()["damage"] == damage
    look_at_everything(rig)

    assert chat.say("Three.").headers["x-context-action"] == "compressed"
    counted = rig.metric(DAMAGED)
    chat.say("Four.")
    assert rig.metric(DAMAGED) == counted > 0
    rig.restart()
    assert rig.export() == chat.messages


def test_a_turn_that_leans_on_a_lost_message_does_not_start_over(start):
    rig = start()
    rig.client().send([user("One.")])
    responses = rig.client(None, "responses")
    previous = responses.send([user("One.")]).json()["id"]
    managed = rig.http.post("/v1/conversations", json={"items": turns(1)}).json()["id"]
    harm(rig, "DELETE FROM cp_messages WHERE seq = 0")
    refused = [
        rig.client().post([user("Two.")]),
        responses.post([user("Two.")], previous_response_id=previous),
        responses.post([user("Two.")], conversation=managed),
        rig.http.get(f"/v1/conversations/{managed}/items"),
    ]
    assert [response.status_code for response in refused] == [410] * 4
    assert rig.http.delete(f"/v1/conversations/{managed}").status_code == 200


def test_a_damaged_conversation_spoils_nothing_around_it(start, provider, tmp_path, capsys):
    rig = start(recall={"scope": "user"})
    rig.client(user="ann").send([*turns(2), user("Last.")])
    rig.client("whole", user="ann").say("My tortoise is called Hector.")
    harm(rig, "DELETE FROM cp_messages WHERE seq = 3")

    asking = rig.client("new", user="ann")
    asking.say("What is my tortoise called?")
    assert "Hector" in json.dumps(provider.last.body)
    asking.say("Thanks.")
    assert rig.metric(DAMAGED) == 1  # it is not read again at each turn
    exported = rig.http.get("/context/users/ann/export").json()["conversations"]
    assert {one["id"]: "damage" in one for one in exported} == {"talk": True, "whole": False, "new": False}

    copy, config = f"sqlite:///{tmp_path}/copy.db", tmp_path / "proxy.yaml"
    config.write_text(json.dumps({"store": copy, "routes": [{"name": "chat", "model": "openai/mock"}]}))
    main(["copy-store", rig.settings.store, copy])
    main(["conversations", "show", "talk", "--config", str(config)])
    assert "Damaged. Messages missing from the newest branch: #4." in capsys.readouterr().out
    assert rig.http.delete("/context/conversations/talk").status_code == 200
    assert len(rig.conversations()) == 2
