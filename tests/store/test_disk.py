"""The store has no room."""

import resource
import sys

import pytest

from context_proxy.errors import StoreFullError
from context_proxy.store.driver import Access
from context_proxy.store.sqlite import SqliteStore
from testbed.process import ProxyProcess
from testbed.replies import Say
from tests.store.test_durability import fill
from tests.support.clients import Client, assistant, prose, turns, user
from tests.support.database import rows_of
from tests.support.rig import http_client, settings_for

LIMIT = 1_000_000


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_a_delete_makes_room_and_readiness_follows(provider, tmp_path):
    provider.window, url = 10**6, f"sqlite:///{tmp_path}/store.db"
    with ProxyProcess(tmp_path, settings_for(provider, url, context_window=10**6)) as proxy:
        http = http_client(proxy.url)

        def stores(name, exchanges):
            history = [*turns(exchanges, words=1000), user(f"The secret of {name}.")]
            return "x-context-warning" not in Client(http, name, user="bob").send(history).headers

        resource.prlimit(proxy.process.pid, resource.RLIMIT_FSIZE, (LIMIT, LIMIT))
        assert not all(stores(f"late-{number}", 10) for number in range(20))
        assert http.get("/readyz").status_code == 503
        assert http.delete("/context/conversations/late-0").status_code == 200
        assert stores("late-again", 5)

        assert http.delete("/context/users/bob").status_code == 200
        assert http.get("/readyz").status_code == 200
        assert stores("next", 10)
        assert rows_of(url, "PRAGMA foreign_key_check") == []
        assert not any(b"secret of late" in file.read_bytes() for file in tmp_path.glob("store.db*"))


def test_an_erasure_that_the_log_cannot_hold_is_made_in_steps(start, provider, monkeypatch):
    rig = start()
    for name, person in (("gone", "bob"), ("kept", "ann")):
        rig.client(name, user=person).send([*turns(3), user(f"The secret of {person}.")])
    transact, refusals = SqliteStore._transact, [[StoreFullError("no room")]]

    def refuse_once(store, connection, jobs):
        is_refused = refusals and [job.access for job in jobs] == [Access.ERASE]
        return refusals.pop() if is_refused else transact(store, connection, jobs)

    monkeypatch.setattr(SqliteStore, "_transact", refuse_once)
    assert rig.http.delete("/context/users/bob").json()["conversations"] == 1
    assert (refusals, rows_of(rig.settings.store, "PRAGMA foreign_key_check")) == ([], [])
    assert len(rig.export("kept")) == 8
    rig.restart()
    assert b"secret of bob" not in rig.path.read_bytes()


def outage(start, provider, **options):
    """A chat with no ID that has folded, and of which nothing could be stored."""
    rig = start()
    mend, chat = fill(rig), rig.client(None, **options)
    chat.messages = turns(30)
    first = chat.say("One.")
    rig.settle()
    assert first.headers["x-context-warning"] == "store_unavailable"
    return rig, chat, first.headers["x-conversation-id"], mend


@pytest.mark.parametrize("options", [{}, {"user": "ann"}])
def test_a_chat_with_no_id_keeps_its_summaries_and_is_stored_whole_later(start, provider, options):
    rig, chat, name, mend = outage(start, provider, **options)
    prompt, calls = provider.last.body["messages"], len(provider.seen)
    assert rig.http.get("/readyz").status_code == 503
    assert [chat.say(question).headers["x-conversation-id"] for question in ("Two.", "Three.")] == [name, name]
    mend()
    assert rig.http.get("/readyz").status_code == 200
    chat.say("Four.")
    rig.restart()
    chat.say("Five.")
    assert len(provider.seen) == calls + 4  # none for a summary
    assert provider.last.body["messages"][: len(prompt)] == prompt
    assert ([row["id"] for row in rig.conversations()], rig.export(name)) == ([name], chat.messages)
    assert rig.conversations()[0]["summariser_input_tokens"] > 0


def test_an_unstored_chat_is_joined_only_by_its_own_user_with_its_own_reply(start, provider):
    rig, chat, name, _ = outage(start, provider, user="ann")
    provider.answer = lambda _: Say(prose(7, 5))
    others = [
        rig.client(None, user="bob").send([*chat.messages, user("Two.")]),
        rig.client(None, user="ann", key="another").send([*chat.messages, user("Two.")]),
        rig.client(None, user="ann").send(chat.messages[:-1]),
        rig.client(None, user="ann").send([*chat.messages[:-1], assistant("Something else."), user("Two.")]),
    ]
    assert name not in [response.headers["x-conversation-id"] for response in others]
    assert chat.say("Two.").headers["x-conversation-id"] == name


@pytest.mark.parametrize("path", ["/context/users/ann", "/context/conversations/{}"])
def test_a_delete_takes_an_unstored_chat_out_of_memory(start, provider, path):
    rig, chat, name, _ = outage(start, provider, user="ann")
    assert rig.http.delete(path.format(name)).status_code == 200
    assert chat.say("Two.").headers["x-conversation-id"] != name


def test_an_unstored_chat_that_is_deleted_during_a_turn_stores_nothing(start, provider):
    rig, chat, name, mend = outage(start, provider)

    def delete_and_answer(_):
        mend()
        rig.http.delete(f"/context/conversations/{name}").raise_for_status()
        return Say("Understood.")

    provider.answer = delete_and_answer
    chat.say("Two.")
    assert rows_of(rig.settings.store, "SELECT count(*) FROM cp_summaries") == [(0,)]
    assert rig.conversations() == []
