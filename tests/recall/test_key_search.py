"""Query words: when they are asked for, what they cost, and what follows when their model fails."""

import json

import pytest

from context_proxy.concurrency import tasks
from context_proxy.history.exchange import TOOL_NAME
from context_proxy.recall import key_search
from testbed.provider import error
from testbed.replies import Say
from tests.recall.test_notes import FACT, NOTE, chat, note_the_pet, previewing
from tests.recall.test_search import around, recalled
from tests.support.clients import user

KEYS = [{"name": "keys", "model": "openai/gpt-4o-mini"}]


def test_words_find_a_message_are_asked_for_once_and_never_reach_the_model(start, provider):
    provider.write_notes = note_the_pet
    provider.write_query_words = lambda _: Say("pet, slipper, wombat", prompt_tokens=1_000_000)
    rig = start(routes=KEYS, recall={"query_route": "keys", "notes_route": "chat"}, fallbacks=["chat"])
    rig.client("short").say("Nothing is folded yet.")
    assert not provider.queries
    client = chat(rig, around(*FACT), "Any weather news?")
    rig.http.post("/context/preview", **previewing(client, "Who else?")).raise_for_status()
    history = [*client.messages, user("What got damaged?")]
    answer, provider.answer = provider.answer, lambda _: error(503, "Busy.")
    assert client.post(history).status_code == 503
    provider.answer = answer
    for _ in range(2):
        client.send(history)
        assert "Biscuit" in recalled(provider)
    assert ["damaged" in seen.text for seen in provider.queries] == [False, True]
    assert not any(word in json.dumps(seen.body) for seen in provider.chats for word in ("wombat", NOTE))
    rig.settle()
    assert sum(row["summariser_input_tokens"] for row in rig.ledger()) // 1_000_000 == 2


def test_a_message_with_no_subject_costs_no_call(start, provider):
    chat(start(routes=KEYS, recall={"query_route": "keys"}), around(*FACT), "Thanks!")
    assert not provider.queries


def test_the_recall_tools_queries_get_no_words(start, provider):
    replies = iter([Say(calls=[("c", TOOL_NAME, {"query": "slipper"})]), Say("Biscuit did.")])
    provider.answer = lambda _: next(replies)
    chat(start(routes=KEYS, recall={"query_route": "keys", "tool": "always"}), around(*FACT), "Who did it?")
    assert (len(provider.chats), len(provider.queries)) == (2, 1)


def test_words_are_asked_for_while_the_request_waits_for_its_summary(start, provider):
    chat(start(routes=KEYS, recall={"query_route": "keys"}), around(*FACT), "What got damaged?")
    order = [seen.is_query for seen in provider.seen if not seen.is_chat]
    assert order.count(True) == 1
    assert not order[-1]


def test_a_model_that_reasons_gets_room_within_a_window_that_nobody_configured(start, provider):
    provider.write_query_words = lambda seen: Say("slipper") if seen.max_tokens > 400 else Say(cut_off=True)
    chat(start(routes=KEYS, recall={"query_route": "keys"}), around(*FACT), "What got damaged?")
    assert "my slipper" in provider.last.text


@pytest.mark.parametrize(
    "reply",
    [error(503, "Down."), Say("slipper", delay=30), Say("I'm sorry, but I can't help with that."), Say(cut_off=True)],
    ids=["down", "slow", "refusing", "reasoning"],
)
def test_a_model_that_fails_is_rested_and_recall_goes_on(start, provider, monkeypatch, reply):
    if reply.delay:
        monkeypatch.setattr(key_search, "_SECONDS", 0.3)
    monkeypatch.setattr(tasks, "FIRST_PAUSE", 30)
    provider.write_query_words = lambda _: reply
    rig = start(routes=KEYS, recall={"query_route": "keys"})
    chat(rig, around(*FACT), "Who is Biscuit?", "What did Biscuit chew?")
    assert all("my slipper" in seen.text for seen in provider.chats)
    assert rig.metric('troubles_total{kind="query_words_failure"') == 1
    assert len({seen.text for seen in provider.queries}) == 1
    was_answered = isinstance(reply, Say) and not reply.delay
    assert bool(rig.metric('tokens_total{kind="summariser_input",route="keys"')) == was_answered
