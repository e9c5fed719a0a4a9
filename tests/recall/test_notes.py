"""Index notes: which messages get them, what they cost, and what follows when their model fails."""

import json
import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from context_proxy.concurrency import tasks
from context_proxy.errors import StoreError
from context_proxy.history.conversation import ConversationKey
from context_proxy.providers.upstream import ANONYMOUS
from context_proxy.store import copy as transfer
from testbed.process import eventually
from testbed.provider import error
from testbed.replies import Say
from tests.recall.test_search import around, recalled
from tests.support.clients import assistant, call, prose, result, turns, user
from tests.support.database import query

FACT = [user("Biscuit chewed my slipper."), assistant("Oh dear.")]
QUESTION = "Which pet is it?"  # it shares a word with the note alone
NOTE = "Xanthippe has a pet"


def note_the_pet(seen):
    return Say("\n".join(f"{number}: {NOTE}" for number, text in seen.entries.items() if "Biscuit" in text))


def tags(calls):
    return Counter(tag for seen in calls if not seen.refused for tag in re.findall(r"#[ua]\d+-", seen.lines[-1].text))


def stored_notes(rig):
    return rig.run(rig.engine.cache.open(ConversationKey.of_user(ANONYMOUS, "talk", None))).snapshot.notes


def chat(rig, history, *questions):
    client = rig.client()
    client.messages = list(history)
    for question in questions or ["Thanks."]:
        client.say(question)
        rig.settle()
    return client


@pytest.fixture
def noting(start, provider):
    provider.write_notes = note_the_pet

    def noting(settings=None, keys=None, **route):
        routes = [{"name": "keys", "context_window": 2000, **(keys or {})}]
        return start(settings, routes, recall={"notes_route": "keys"}, **route)

    return noting


@pytest.fixture
def no_rest(monkeypatch):
    monkeypatch.setattr(tasks, "FIRST_PAUSE", 0)


def test_replicas_write_notes_once_and_recall_by_them_and_the_model_never_sees_them(noting, provider, store_url):
    one, two = noting({"store": store_url}), noting({"store": store_url})
    provider.write_notes = lambda seen: Say(note_the_pet(seen).text, delay=0.1)
    client = one.client()
    client.messages = around(*FACT)
    client.say("Thanks.")
    client.http = two.http
    client.say("Again.")
    one.settle()
    two.settle()
    assert set(tags(provider.notes).values()) == {1}
    for rig in (one, two):
        client.http = rig.http
        client.send([*client.messages, user(QUESTION)])
        assert "Biscuit" in recalled(provider)
    assert not any("Xanthippe" in json.dumps(seen.body) for seen in provider.seen)


def test_notes_are_copied_with_their_store(noting, provider, postgres):
    source = noting()
    chat(source, around(*FACT))
    target = noting({"store": postgres})

    async def copy():
        return [outcome async for _, outcome in transfer.copy(source.store, target.store)]

    assert source.run(copy()) == [transfer.Outcome.COPIED]
    assert stored_notes(target) == [(NOTE, (10,))]


def test_an_old_conversation_is_caught_up_by_one_request_a_few_batches_at_a_time(start, noting, provider):
    client = chat(start(), [*FACT, *turns(300, words=8)])
    assert not provider.notes
    rig = noting({"server": {"summary_concurrency": 4}})
    arrivals = []

    def slow_at_first(seen):
        arrivals.append(time.monotonic())
        return Say(note_the_pet(seen).text, delay=0.3 if len(arrivals) <= 2 else 0)

    provider.write_notes = slow_at_first
    client.http = rig.http
    client.say("Again.")
    kept = {line.text.partition(" ")[0] for line in provider.last.lines}
    folded = {f"#{role}{n}-" for role in "ua" for n in range(300)} - kept
    rig.settle()
    assert arrivals[2] - arrivals[0] >= 0.3, "the third call waits for one of the two slots"
    assert len(folded) > 400
    assert [tags(provider.notes)[tag] for tag in folded] == [1] * len(folded)
    assert max(len(seen.entries) for seen in provider.notes) == 30
    calls = len(provider.notes)
    preview = rig.http.post("/context/preview", **previewing(client, QUESTION))
    assert "Biscuit chewed" in preview.text
    rig.settle()
    assert len(provider.notes) == calls


def previewing(client, question):
    request = client.request([*client.messages, user(question)])
    return {"content": request["content"], "headers": request["headers"]}


def test_notes_are_ready_for_the_request_that_folds_their_message(noting, provider):
    rig = noting()
    client = chat(rig, [*turns(2), *FACT])
    while not rig.ledger()[-1]["compression"]:
        ready = stored_notes(rig)
        client.say(prose(len(client.messages), 100))
        rig.settle()
    assert ready == [(NOTE, (4,))]


def test_a_route_that_folds_at_every_turn_does_not_pay_at_every_turn(noting, provider):
    rig = noting(compression={"max_messages": 6, "compress_to": 1.0})
    chat(rig, turns(3, words=3), *(f"#u{n}- Go on." for n in range(3, 15)))
    assert 0 < len(provider.notes) <= 4
    assert all(tags(provider.notes)[f"#u{n}-"] == 1 for n in range(10))


def test_only_what_people_and_the_assistant_said_is_noted(noting, provider):
    reminder = user("<system-reminder>Todo list is empty.</system-reminder>")
    history = [user("Fetch it."), call("c"), result("c", "RESULT"), reminder, assistant("Fetched."), *turns(30)]
    rig = noting()
    client = rig.client(protocol="messages")
    body = json.loads(client.request([*history, user("Thanks.")])["content"])
    body["messages"][2]["content"].append({"type": "text", "text": "Be quick."})
    rig.http.post("/v1/messages", json=body).raise_for_status()
    rig.settle()
    (first,) = [seen for seen in provider.notes if "Fetch it." in seen.text]
    assert list(first.entries.values())[:3] == ["user: Fetch it.", "user: Be quick.", "assistant: Fetched."]


@pytest.mark.parametrize("protocol", ["responses", "messages"])
def test_notes_are_asked_for_in_the_routes_protocol_with_the_callers_key(noting, provider, protocol):
    forwarding = {"api_key": None, "forward_key": True}
    rig = noting(keys={"protocols": [protocol], **forwarding}, **forwarding)
    client = rig.client(key="callers-key")
    client.messages = around(*FACT)
    client.say("Thanks.")
    rig.settle()
    client.say(QUESTION)
    assert {(seen.protocol, "callers-key" in str(seen.headers)) for seen in provider.notes} == {(protocol, True)}
    assert "Biscuit" in recalled(provider)


def test_a_note_does_not_outlive_an_edit_of_its_span(noting, provider):
    rig = noting()
    client = chat(rig, around(*FACT))
    client.send([*around(user("Rusty chewed my slipper."), FACT[1]), user(QUESTION)])
    assert "Rusty" not in recalled(provider)
    client.send([*client.messages, user(QUESTION)])
    assert "Biscuit" in recalled(provider)


def test_a_client_that_rewrites_its_first_message_at_every_turn_soon_costs_no_more_notes(noting, provider):
    rig = noting()
    client = chat(rig, [user("It is 0 o'clock."), assistant("So it is."), *turns(15), *FACT, *turns(30, first=15)])
    calls = []
    for hour in range(1, 5):
        client.messages[0] = user(f"It is {hour} o'clock.")
        client.say(QUESTION)
        assert "Biscuit" in recalled(provider)
        rig.settle()
        calls.append(sum("o'clock" in seen.text for seen in provider.notes))
    assert calls == [2, 3, 3, 3]
    assert (tags(provider.notes)["#u0-"], tags(provider.notes)["#u16-"]) == (2, 1)


def test_a_long_message_is_read_in_parts_that_fit_a_window_which_was_overstated(noting, provider):
    long = " ".join(f"#u{n}- {prose(n, 60)}." for n in range(100, 160))
    rig = noting(keys={"context_window": 100_000})
    chat(rig, around(user(f"{long} Biscuit barks."), FACT[1]))
    assert any(seen.refused for seen in provider.notes)
    assert all(tags(provider.notes)[f"#u{n}-"] == 1 for n in (*range(10), *range(100, 160)))
    assert stored_notes(rig) == [(NOTE, (10,))]
    assert not rig.metric('troubles_total{kind="notes_failure"')


def test_a_reply_that_is_cut_off_keeps_its_whole_lines_and_the_rest_is_asked_for_again(noting, provider):
    def cut_off(seen):
        if "#u0-" not in seen.text:
            return note_the_pet(seen)
        if seen.max_tokens <= 500:
            return Say("<think>Let me see", cut_off=True)
        return Say("1: Talk of rivers\n2: Talk of sto", cut_off=True)

    provider.write_notes = cut_off
    rig = noting()
    chat(rig, around(*FACT))
    assert sorted(stored_notes(rig)) == [("Talk of rivers", (0,)), (NOTE, (10,))]


@pytest.mark.parametrize("reply", [Say("Lovely weather we are having!"), error(400, "Not this text.")])
def test_a_batch_that_always_fails_is_given_up_until_the_model_changes(noting, provider, no_rest, reply):
    provider.write_notes = lambda seen: reply if "#u0-" in seen.text else note_the_pet(seen)
    rig = noting()
    client = chat(rig, around(*FACT), *["Thanks."] * 5)
    assert sum("#u0-" in seen.text for seen in provider.notes) == 3
    assert rig.metric('troubles_total{kind="notes_failure"') == 3
    assert stored_notes(rig) == [(NOTE, (10,))]
    chat(noting(keys={"model": "openai/better"}), client.messages)
    assert sum("#u0-" in seen.text for seen in provider.notes) == 4


@pytest.mark.parametrize("reply", [error(503, "Down."), Say("Lovely weather we are having!")])
def test_a_model_that_fails_at_everything_is_rested_and_later_catches_up(noting, provider, monkeypatch, caplog, reply):
    provider.write_notes = lambda _: reply
    monkeypatch.setattr(tasks, "FIRST_PAUSE", 30)
    rig = noting()
    client = chat(rig, [*turns(2), *FACT, *turns(200, first=2, words=5)], "Thanks.", "Again.")
    assert 0 < len(provider.notes) < 8
    assert "notes_failure on route 'keys'" in caplog.text
    provider.write_notes = note_the_pet
    rig.restart()
    chat(rig, client.messages)
    assert stored_notes(rig) == [(NOTE, (4,))]


def test_a_batch_that_crashes_the_provider_does_not_hold_up_the_others(noting, provider, monkeypatch):
    monkeypatch.setattr(tasks, "FIRST_PAUSE", 0.05)
    provider.write_notes = lambda seen: error(500, "Crashed.") if "#u0-" in seen.text else note_the_pet(seen)
    rig = noting({"server": {"summary_concurrency": 1}})
    client = chat(rig, [*turns(15), *FACT, *turns(20, first=15)])
    assert not stored_notes(rig)
    time.sleep(0.06)
    chat(rig, client.messages)
    assert stored_notes(rig) == [(NOTE, (30,))]


def test_every_reply_is_charged_even_if_it_is_rejected(noting, provider):
    provider.write_notes = lambda _: Say("Lovely weather we are having!", prompt_tokens=1_000_000)
    rig = noting(keys={"model": "openai/gpt-4o-mini"}, model="openai/gpt-4o-mini")
    chat(rig, around(*FACT), "Thanks.")
    paid = len(provider.notes)
    provider.write_notes = lambda _: error(503, "Down.")
    chat(rig, around(*FACT), "Again.")
    row = rig.ledger()[-1]
    assert row["summariser_input_tokens"] // 1_000_000 == paid > 0
    assert row["saved_usd"] == pytest.approx(-0.15 * paid, abs=0.01)
    assert rig.metric('tokens_total{kind="summariser_input",route="keys"') == 1_000_000 * paid


def test_a_delete_stops_the_job_and_leaves_no_note(noting, provider, postgres):
    provider.write_notes = lambda seen: Say(f"1: {NOTE}", delay=0.3)
    rig = noting({"store": postgres})
    rig.client().send([*turns(200, words=5), user("Thanks.")])
    eventually(lambda: provider.notes)
    rig.http.delete("/context/conversations/talk").raise_for_status()
    rig.settle()
    assert len(provider.notes) <= 4
    counts = [query(postgres, f"SELECT count(*) FROM {table}") for table in ("cp_notes", "cp_conversations")]
    assert counts == [[(0,)], [(0,)]]


def test_notes_that_cannot_be_stored_are_used_and_not_paid_for_again(noting, provider, monkeypatch):
    async def refuse(*_):
        raise StoreError("the disk is full")

    rig = noting()
    monkeypatch.setattr("context_proxy.store.turns.add_notes", refuse)
    chat(rig, around(*FACT), "Thanks.", QUESTION)
    assert "Biscuit" in recalled(provider)
    assert (stored_notes(rig), set(tags(provider.notes).values())) == ([], {1})
    assert rig.metric('troubles_total{kind="store_failure"')


def test_notes_wait_for_a_summary_that_a_request_is_waiting_for(noting, provider):
    rig = noting()
    summarise = provider.summarise
    provider.summarise = lambda seen: Say(summarise(seen).text, delay=0.6 if "#u900-" in seen.text else 0)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(rig.client("other").send, [*turns(24, first=900), user("Thanks.")])
        eventually(lambda: provider.summaries)
        rig.client().send([*around(*FACT), user("Thanks.")])
        time.sleep(0.15)
        assert waiting.done() or not provider.notes
    rig.settle()
    assert provider.notes


def test_the_writer_is_told_the_day_of_a_clients_stamp(noting, provider):
    chat(noting(), [user("[3 July, 2023] Hi."), assistant("Hi."), *turns(30)])
    assert provider.notes and all("3 July 2023" in seen.text for seen in provider.notes)
