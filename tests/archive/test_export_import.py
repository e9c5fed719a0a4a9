import json

import pytest

from context_proxy.archive.export_import import Exporter, Importer
from context_proxy.cli.main import main
from context_proxy.errors import ProxyError
from context_proxy.history.conversation import ConversationKey
from context_proxy.protocols import ADAPTERS
from context_proxy.providers import catalog
from testbed.replies import Say
from tests.support.clients import assistant, prose, system, turns, user
from tests.support.database import rows_of, run_script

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
    rig = start({"store": store_url}, shared_conversations=True)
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
    assert whole(rig, "copy") == before | {"id": "copy", "user": "eve", "shared": False, "other_users": []}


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


def test_a_faulty_message_of_a_plain_import_is_named(start):
    rig, adapter = start(), ADAPTERS["chat"]
    request = adapter.parse({"model": "chat", "messages": [system("Be brief."), user("Hi."), {"content": "No role."}]})
    with pytest.raises(ProxyError, match=r"'messages\[2\]' is not a valid message"):
        rig.run(
            Importer(rig.store, rig.engine.cache, catalog.count).add(
                ConversationKey.of_user("a", "b", None), adapter, request
            )
        )


def test_an_import_that_the_store_refuses_halfway_leaves_nothing(start, restore, store_url):
    rig = start({"store": store_url})
    run_script(store_url, "ALTER TABLE cp_messages ADD COLUMN room INTEGER CHECK (seq < 2)")
    edit = {"protocol": "chat", "parent": 0, "start": 1, "messages": [assistant("Otherwise.")]}
    with pytest.raises(SystemExit, match="store is unavailable"):
        restore(rig, {"messages": turns(1), "user": "ann", "branches": [{"protocol": "chat"}, edit]})
    assert rows_of(store_url, "SELECT name FROM cp_conversations") == []


def test_a_users_export_reads_each_conversation_only_when_its_turn_comes(start, store_url):
    rig = start({"store": store_url}, routes=[{"name": "group", "model": "openai/mock", "shared_conversations": True}])
    for name in ("kept", "joined", "deleted", "latest"):
        rig.client(name, user="ann", model="group" if name == "joined" else "chat").say("Hi.")

    async def read(chunks, until):
        data = b""
        while until not in data:
            data += await anext(chunks)
        return data

    _, chunks = rig.run(Exporter(rig.store, rig.engine.cache).export_user(None, "ann"))
    start_of_it = rig.run(read(chunks, b'"latest"'))
    rig.http.delete("/context/conversations/deleted").raise_for_status()
    export = json.loads(start_of_it + rig.run(read(chunks, b'"shared":[')))
    assert ([one["id"] for one in export["conversations"]], export["shared"]) == (["latest", "kept"], ["joined"])
