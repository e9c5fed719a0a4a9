import json

import pytest

from context_proxy.cli.main import main
from testbed.replies import Say
from tests.support.clients import assistant, prose, turns, user

KEY = {"authorization": "Bearer app"}


@pytest.fixture
def restore(tmp_path):
    def restore(rig, document, *flags):
        (tmp_path / "saved.json").write_text(json.dumps(document))
        (tmp_path / "proxy.yaml").write_text(json.dumps({"store": rig.settings.store}))
        main(
            ["conversations", "import", str(tmp_path / "saved.json"), "--config", str(tmp_path / "proxy.yaml"), *flags]
        )

    return restore


def whole(rig, name="talk"):
    document = rig.http.get(f"/context/conversations/{name}/export?branches=all", headers=KEY).raise_for_status().json()
    return {field: value for field, value in document.items() if field not in ("summaries", "notes")}


def test_an_edited_and_shared_conversation_comes_back_whole(start, restore, store_url):
    rig = start({"store": store_url})
    history = [*turns(30), user("Go on.")]
    rig.client(key="app", user="ann").send(history)
    rig.client(key="app", user="ann", history="full").send([user("Rewritten."), *history[1:]])
    rig.client(protocol="messages", key="app", user="bob", history="full").send([user("In another protocol.")])
    rig.client(key="app", user="ann", history="full").send([*history[:2], user("Edited.")])
    before = whole(rig)
    assert (before["user"], before["other_users"], len(before["messages"])) == ("ann", ["bob"], 4)
    assert [(branch.get("start"), len(branch["messages"])) for branch in before["branches"][1:]] == [
        (2, 60),
        (None, 62),
        (None, 2),
    ]
    rig.http.delete("/context/conversations/talk", headers=KEY).raise_for_status()
    restore(rig, before)
    assert whole(rig) == before

    restore(rig, before, "--id", "copy", "--user", "eve")
    assert whole(rig, "copy") == before | {"id": "copy", "user": "eve", "other_users": []}


def test_a_users_export_is_imported_and_what_their_client_compacted_can_still_be_recalled(start, provider, restore):
    rig, summary = start(), prose(7, 60)
    client = rig.client(key="app", user="ann")
    provider.answer = lambda _: Say(summary)
    client.send([user("The zeppelin leaves at dawn."), assistant("Noted."), user("Summarise this conversation.")])
    provider.answer = lambda _: Say("Understood.")
    client.say(f"So far: {summary}")
    export = rig.http.get("/context/users/ann/export", headers=KEY).json()
    assert rig.http.delete("/context/users/ann", headers=KEY).json()["conversations"] == 1
    restore(rig, export)
    client.say("When does the zeppelin leave?")
    assert "<<< USER\nThe zeppelin leaves at dawn." in provider.last.text


@pytest.mark.parametrize(
    ("branch", "cause"),
    [
        ({"protocol": "chat", "parent": 1, "start": 0, "messages": []}, "earlier branch"),
        ({"protocol": "chat", "parent": 0, "start": 9, "messages": []}, "within its parent"),
        ({"protocol": "chat", "messages": [{"content": "No role."}]}, "role"),
    ],
)
def test_a_faulty_branch_is_named_and_nothing_is_stored(start, restore, branch, cause):
    rig = start()
    with pytest.raises(SystemExit, match=rf"branches\[1\].*{cause}"):
        restore(rig, {"messages": turns(1), "branches": [{"protocol": "chat"}, branch]})
    assert rig.conversations() == []
