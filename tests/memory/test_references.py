"""The recall tool under `recall.scope: user`, whose results from other conversations are stored as references."""

import re
import sqlite3
import zlib
from contextlib import closing

import pytest

from context_proxy.history.exchange import TOOL_NAME
from testbed.prompts import broken_pairs
from testbed.replies import Say
from tests.memory.test_search import FACT, client, delete, edit
from tests.support.clients import PATHS, call, prose, result, user
from tests.support.sdks import CLIENT_KEY, TOOLS, SdkAgent

ROUTE = {"recall": {"scope": "user", "max_tokens": 0}}  # only the tool can bring anything back
AS_ANN = {"extra_headers": {"x-user-id": "ann"}}


def looks_up(provider, *calls):
    replies = [Say(calls=[(f"own{number}", TOOL_NAME, arguments)]) for number, arguments in enumerate(calls)]
    provider.answer = lambda _: replies.pop(0) if replies else Say("Found.")


def results(seen):
    return "\n".join(line.text for line in seen.lines if line.results)


def stored_exchanges(rig):
    with closing(sqlite3.connect(rig.path)) as database:
        rows = database.execute("SELECT exchange FROM cp_requests WHERE exchange IS NOT NULL").fetchall()
    return b"".join(zlib.decompress(data) for (data,) in rows).decode()


@pytest.mark.parametrize("protocol", PATHS)
@pytest.mark.parametrize("change", [delete, edit])
def test_a_result_is_replayed_until_its_source_goes(start, provider, protocol, change):
    rig = start(**ROUTE)
    client(rig, "old", key=CLIENT_KEY).say(FACT)
    agent = SdkAgent(rig, protocol, stream=change is edit, name="new")
    looks_up(provider, {"query": "dog"})
    assert agent.send(user("Name?"), **AS_ANN).text == "Found."
    fetched = results(provider.last)
    assert re.search(rf"<<< c\d+m1 USER, \d{{4}}-.* UTC, another conversation\n{FACT}", fetched)
    assert "END OF RECORD" in stored_exchanges(rig) and "Biscuit" not in stored_exchanges(rig)
    assert FACT in rig.http.get("/context/conversations/new/requests/1").text

    other_replica = start(**ROUTE)
    agent.sdk = SdkAgent(other_replica, protocol, stream=False, name="new").sdk
    agent.send(user("Go on."), **AS_ANN)
    assert results(provider.last) == fetched
    change(rig, key=CLIENT_KEY)
    agent.send(user("And on."), **AS_ANN)
    assert not results(provider.last) and "Biscuit" not in provider.last.text
    assert not any(broken_pairs(seen.lines) for seen in provider.seen)
    assert ("Biscuit" in rig.http.get("/context/conversations/new/requests/2").text) == (change is edit)


def test_the_tool_is_the_same_from_a_users_first_turn_on(start, provider):
    rig = start(**ROUTE)
    asking = client(rig, "first", tools=TOOLS["chat"])
    asking.say("Hello.")
    tools = provider.last.body["tools"]
    assert "other conversations" in tools[-1]["function"]["description"]
    client(rig, "second").say(FACT)
    assert "tools" not in provider.last.body
    asking.say("Again.")
    assert provider.last.body["tools"] == tools
    client(rig, "nameless", who=None, tools=TOOLS["chat"]).say("Hello.")
    assert provider.last.body["tools"] == TOOLS["chat"]


def test_a_ref_reads_on_in_the_users_own_conversations_alone(start, provider):
    provider.window = None
    rig = start(context_window=20_000, recall={**ROUTE["recall"], "tool_tokens": 300})
    log = f"{prose(1, 400)} the end of the log"
    client(rig, "old").send([user("Read it."), call("c1"), result("c1", log)])
    client(rig, "bobs", who="bob").say("My card number is 4111.")
    looks_up(provider, {"ref": "c1m3", "offset": len(log) - 50}, {"ref": "c2m1"}, {"query": "4111"}, {"ref": "c1m99"})
    client(rig, "new", tools=TOOLS["chat"]).say("Go.")
    read, foreign, search, beyond = (line.text for line in provider.last.lines if line.results)
    assert f"\n{log[-50:]}\n" in read and "c1m3 TOOL" in read
    assert foreign.startswith("There is no such message") and beyond.startswith("There is no such message")
    assert search.startswith("Nothing in other conversations")


def test_a_delete_between_two_rounds_reaches_the_next(start, provider):
    rig = start(**ROUTE)
    client(rig, "old").say(FACT)

    def answer(seen):
        if "Biscuit" in seen.text:
            with closing(sqlite3.connect(rig.path)) as database, database:
                database.execute("DELETE FROM cp_conversations WHERE name = 'old'")
        rounds = sum(bool(line.results) for line in seen.lines)
        return Say(calls=[(f"own{rounds}", TOOL_NAME, {"query": "dog"})]) if rounds < 2 else Say("Done.")

    provider.answer = answer
    client(rig, "new", tools=TOOLS["chat"]).say("Name?")
    assert ["Biscuit" in seen.text for seen in provider.chats[1:]] == [False, True, False]
