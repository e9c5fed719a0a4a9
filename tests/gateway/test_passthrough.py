import sqlite3
from contextlib import closing

import pytest

from testbed import replies
from testbed.provider import Raw
from testbed.replies import Say
from tests.support.clients import PATHS, body_for, events, turns, user

LONG = [*turns(30), user("Go on.")]


def post(rig, protocol, messages, bypass="true", **fields):
    body = {"model": "chat", **body_for(protocol, messages, **fields)}
    return rig.http.post(PATHS[protocol], json=body, headers={"x-context-bypass": bypass, "x-conversation-id": "talk"})


@pytest.mark.parametrize("protocol", PATHS)
@pytest.mark.parametrize("stream", [False, True])
def test_a_request_over_the_limit_arrives_as_it_was_sent_and_leaves_no_row(start, provider, protocol, stream):
    provider.window = None
    rig = start()
    response = post(rig, protocol, LONG, stream=stream).raise_for_status()
    rig.settle()
    assert [seen.body for seen in provider.seen] == [{"model": "mock", **body_for(protocol, LONG, stream=stream)}]
    assert "Understood." in response.text and "x-conversation-id" not in response.headers
    with closing(sqlite3.connect(rig.path)) as store:
        assert store.execute("SELECT uid FROM cp_conversations").fetchall() == []


def test_the_providers_refusal_comes_back_and_a_stored_conversation_is_untouched(start, provider):
    rig = start()
    rig.client().say("Hello.")
    assert "maximum context length" in post(rig, "chat", LONG).json()["error"]["message"]
    post(rig, "chat", [user("Aside.")]).raise_for_status()
    assert provider.last.body["messages"] == [user("Aside.")]
    assert (len(rig.export()), len(provider.seen)) == (2, 3)


@pytest.mark.parametrize("protocol", PATHS)
def test_a_stream_that_breaks_ends_in_an_error_event(start, provider, protocol):
    provider.answer = lambda _: Say("One two three four.", stop_after=3, abort=True)
    assert "error" in events(post(start(), protocol, [user("Go.")], stream=True))[-1]


def test_false_changes_nothing_and_any_other_word_is_refused(start):
    rig = start()
    assert post(rig, "chat", LONG, bypass="False").headers["x-context-action"] == "compressed"
    assert "must be true or false" in post(rig, "chat", LONG, bypass="ture").json()["error"]["message"]


def test_a_history_that_only_the_proxy_holds_is_not_silently_dropped(start):
    refusal = post(start(protocols=["chat"]), "responses", [user("Go.")], previous_response_id="resp_1")
    assert refusal.json()["error"]["param"] == "previous_response_id"


@pytest.mark.parametrize("bypass", ["true", "false"])
def test_an_event_over_the_limit_ends_the_stream_in_an_error_event(start, provider, monkeypatch, bypass):
    monkeypatch.setattr("context_proxy.protocols.sse.MAX_EVENT_BYTES", 1000)
    opening = list(replies.events("chat", replies.whole("chat", Say("One two three."), 9)))[:2]
    provider.answer = lambda _: Raw(200, [*opening, b"data: " + b"x" * 300_000])
    response = post(start(), "chat", [user("Go.")], bypass=bypass, stream=True)
    assert "one event is over" in events(response)[-1]["error"]["message"]
