"""Other programs' exports, through `conversations import` and `replay`."""

import json
import time

import pytest

from context_proxy.cli.main import main
from context_proxy.store.cache import ConversationCache
from context_proxy.store.retention import Retention
from context_proxy.telemetry.logs import LogObserver
from tests.recall.test_search import recalled
from tests.support.clients import prose, user
from tests.support.saved import chatgpt_chat, may, node, sharegpt_chat

FACT = "The side gate opens with 4817."
OPENING = [node("user", "The ferry leaves at dawn.", day=4), node("assistant", "Noted.", day=4), node("user", FACT)]
LONG = [*OPENING, *(node(("assistant", "user")[number % 2], prose(number, 150), day=6) for number in range(31))]
DAY = 86_400


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    real, began = time.time, time.time()
    monkeypatch.setattr(time, "time", lambda: may(8) + real() - began)

    def run(command, chats, *flags, **settings):
        (tmp_path / "saved.json").write_text(json.dumps(chats))
        (tmp_path / "proxy.yaml").write_text(json.dumps({"store": f"sqlite:///{tmp_path}/store.db", **settings}))
        main([*command.split(), "saved.json", *flags])
        return capsys.readouterr().out

    return run


def test_imported_messages_are_recalled_with_the_files_dates(run, start, provider, store_url):
    rig = start({"store": store_url})
    run("conversations import", [chatgpt_chat("talk", *LONG)], "--user", "ann", store=store_url)
    (listed,) = rig.conversations()
    assert [listed[name] for name in ("title", "user", "created", "updated")] == ["Gates", "ann", may(4), may(6)]
    for question in ("What opens the side gate?", "What did I tell you last Tuesday?"):
        rig.client(history="append", user="ann").send([user(question)])
        assert f"<<< Tuesday 2026-05-05, 3 days ago\n<<< USER\n{FACT}" in recalled(provider)
        rig.restart()


def test_an_export_becomes_its_users_memory(run, start, provider):
    rig = start(recall={"scope": "user"})
    run("conversations import", [chatgpt_chat("old", *LONG)], "--user", "ann")
    rig.client("ann", user="ann").send([user("What opens the side gate?")])
    prompt = "\n".join(line.text for line in provider.last.lines)
    assert prompt.index("2026-05-05") < prompt.index(FACT)
    rig.client("bob", user="bob").send([user("What opens the side gate?")])
    assert FACT not in json.dumps(provider.last.body)


def test_retention_counts_from_the_import(run, start, store_url, monkeypatch):
    rig = start({"store": store_url})
    printed = run("conversations import", [chatgpt_chat("talk", *OPENING)], store=store_url, retention_days=1)
    assert "retention_days is 1" in printed
    retention = Retention(rig.store, ConversationCache(rig.store, 1000, {}), LogObserver(), days=1)
    rig.run(retention.sweep())
    assert len(rig.conversations()) == 1
    monkeypatch.setattr(time, "time", lambda: may(8) + 2 * DAY)
    rig.run(retention.sweep())
    assert rig.conversations() == []


def test_a_later_export_adds_only_what_is_new(run, start):
    rig = start()
    same, grown = chatgpt_chat("same", *OPENING), chatgpt_chat("grown", *OPENING, node("assistant", "Thanks.", day=7))
    printed = run("conversations import", [same, chatgpt_chat("grown", *OPENING), chatgpt_chat("empty")])
    assert printed.endswith("Conversations: 2 imported.\nSkipped:\n        1  empty conversations\n")
    later = [chatgpt_chat("new", *OPENING[:2]), grown, same]
    assert "Conversations: 1 imported, 1 updated, 1 already there." in run("conversations import", later)
    assert run("conversations import", later) == "Conversations: 3 already there.\n"
    assert [(row["id"], row["messages"]) for row in rig.conversations()] == [("grown", 4), ("same", 3), ("new", 2)]


@pytest.mark.parametrize(
    "other",
    [
        chatgpt_chat("talk", *OPENING[2:]),
        sharegpt_chat("talk", ("human", "The ferry leaves at dawn."), ("gpt", "No.")),
        chatgpt_chat("continued", *OPENING),
    ],
)
def test_an_id_that_another_conversation_has_is_named_and_the_rest_is_imported(run, start, other):
    rig = start()
    run("conversations import", [chatgpt_chat("talk", *OPENING), chatgpt_chat("continued", *OPENING[:2])])
    rig.client("continued", history="append").send([user("And back?")])
    before = rig.export(), rig.export("continued")
    with pytest.raises(SystemExit, match=r"already a conversation.* under: (talk|continued)\. .*--id"):
        run("conversations import", [other, chatgpt_chat("next", *OPENING)])
    assert (rig.export(), rig.export("continued")) == before
    assert len(rig.export("next")) == 3


def test_replay_totals_an_export_or_plays_one_of_its_conversations(run):
    chats = [chatgpt_chat("short", *OPENING, title="Ferry"), chatgpt_chat("long", *LONG), chatgpt_chat("empty")]
    printed = run("replay", chats, "--window", "2k")
    assert "2 conversations, 37 messages, 19 requests" in printed
    assert printed.index("Gates") < printed.index("Ferry") < printed.index("1  empty conversations")
    report = json.loads(run("replay", chats, "--window", "2k", "--id", "short", "--json"))
    assert [(one["id"], one["title"], one["requests"]) for one in report["conversations"]] == [("short", "Ferry", 2)]
    assert report["skipped"] == {"empty conversations": 1}
    with pytest.raises(SystemExit, match="no conversation with the ID 'other'"):
        run("replay", chats, "--window", "2k", "--id", "other")
