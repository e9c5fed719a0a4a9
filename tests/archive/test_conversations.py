"""The /context routes, the ledger and the metrics."""

import sqlite3
import time
from itertools import takewhile

import pytest

from context_proxy.store.driver import Access, Query
from testbed.process import eventually
from testbed.provider import error
from testbed.replies import Say
from tests.support.clients import MARKER, PATHS, assistant, body_for, prose, system, turns, user
from tests.support.database import run_script

HISTORY = [
    system("Be brief."),
    user("The locker code is 90417."),
    assistant("Noted."),
    *turns(30),
    user("Locker code?"),
]


def test_the_list_is_paged_and_searchable_and_ids_may_hold_slashes(start):
    rig = start()
    for number in range(5):
        rig.client(f"team/{number}").send([user(f"Topic {number}{'%' * (number == 3)}")])
    names, after = [], ""
    while after is not None:
        page = rig.http.get("/context/conversations", params={"limit": 2, "after": after}).json()
        names, after = names + [row["id"] for row in page["data"]], page["next"]
    assert names == [f"team/{number}" for number in reversed(range(5))]
    assert [row["id"] for row in rig.http.get("/context/conversations", params={"q": "%"}).json()["data"]] == ["team/3"]
    assert rig.export("team%2F2")[0] == user("Topic 2")
    assert {rig.http.get(f"/context/conversations?{query}").status_code for query in ("limit=0", "after=x")} == {400}


def test_each_message_of_a_request_is_accounted_for(start, provider):
    rig = start()
    rig.client().send(HISTORY)
    rig.restart()
    found = rig.http.get("/context/conversations/talk/requests/1").json()
    assert provider.last.lines[0].text.endswith("\n\n" + found["summary_message"])
    assert sum(found["fates"].values()) == len(found["data"]) == len(HISTORY) - 1
    assert [found["data"][index]["fate"] for index in (0, 20, -1)] == ["recalled", "summarised", "kept"]
    assert all((row["text"] in provider.last.text) == (row["fate"] != "summarised") for row in found["data"])


@pytest.mark.parametrize("protocol", PATHS)
def test_a_preview_is_what_would_be_forwarded_and_has_no_effect(start, provider, protocol):
    rig = start()
    body, headers = {"model": "chat", **body_for(protocol, HISTORY)}, {"x-conversation-id": "talk"}
    cold = rig.http.post(f"/context/preview?protocol={protocol}", json=body, headers=headers)
    assert MARKER in cold.text
    assert (provider.seen, rig.conversations()) == ([], [])
    rig.client(protocol=protocol).send(HISTORY)
    assert (
        rig.http.post(f"/context/preview?protocol={protocol}", json=body, headers=headers).json() == provider.last.body
    )
    assert len(rig.ledger()) == 1


@pytest.mark.parametrize("way", ["delete", "retention"])
def test_removal_takes_everything_that_was_derived(start, provider, way):
    provider.embed = lambda texts: [[1.0, len(text)] for text in texts]
    recall = {"embedding_route": "embedder", "notes_route": "chat"}
    rig = start({"retention_days": 1}, routes=[{"name": "embedder"}], recall=recall)
    name = rig.client(None, "responses", user="ann").send(HISTORY).headers["x-conversation-id"]
    managed = rig.http.post("/v1/conversations", json={"items": [user("It is 90417."), user("Or not.")]}).json()["id"]
    items = f"/v1/conversations/{managed}/items"
    rig.http.delete(f"{items}/{rig.http.get(items).json()['first_id']}").raise_for_status()
    rig.settle()
    database = sqlite3.connect(rig.path, isolation_level=None)
    database.execute("INSERT INTO cp_message_times SELECT conversation, id, 1 FROM cp_messages")  # as an import has
    tables = [row[0] for row in database.execute("SELECT name FROM sqlite_master WHERE sql LIKE '%CASCADE%'")]
    assert all(database.execute(f"SELECT count(*) FROM {table}").fetchone()[0] for table in tables)
    if way == "delete":
        assert all(rig.http.delete(f"/context/conversations/{one}").json()["deleted"] for one in (name, managed))
    else:
        rig.run(rig.engine.retention.sweep())
        assert len(rig.conversations()) == 2
        database.execute("UPDATE cp_conversations SET updated = ?", (time.time() - 86_500,))
        rig.restart()
        eventually(lambda: not rig.conversations())
    assert [database.execute(f"SELECT count(*) FROM {table}").fetchone()[0] for table in tables] == [0] * len(tables)
    database.close()
    rig.client(name).send([user("Who am I?")])
    assert len(provider.last.lines) == 1
    rig.stop()
    assert not any(b"90417" in path.read_bytes() for path in rig.path.parent.glob("store.db*"))


def test_the_ledger_is_net_of_the_summariser_and_shows_a_loss_as_a_loss(start, provider):
    rig = start(model="openai/gpt-4o")
    client = rig.client()
    client.messages = turns(17)
    client.say(prose(1, 300))
    (first,) = rig.ledger()
    assert (
        first["summariser_input_tokens"]
        == sum(seen.tokens for seen in takewhile(lambda seen: seen.is_summary, provider.seen))
        > 0
    )
    prompt_saving = (first["original_tokens"] - provider.last.tokens) * 2.5e-6
    spent = first["summariser_input_tokens"] * 2.5e-6 + first["summariser_output_tokens"] * 1e-5
    assert first["saved_usd"] == pytest.approx(prompt_saving - spent, abs=2.5e-6)
    assert first["saved_usd"] < 0
    client.messages += turns(1, first=40)
    for _ in range(12):
        client.say("Go on.")
    assert rig.conversations()[0]["saved_usd"] == pytest.approx(sum(row["saved_usd"] for row in rig.ledger()))


def test_a_model_with_no_known_price_has_no_saving_in_money(start):
    rig = start()
    rig.client().send(HISTORY)
    assert rig.ledger()[0]["saved_usd"] is rig.conversations()[0]["saved_usd"] is None


def test_metrics_count_by_route_and_never_by_what_a_client_chose(start, provider):
    rig = start(routes=[{"name": "any-*", "context_window": 2000}])
    rig.client("private-id", model="any-thing").send(HISTORY)
    rig.client(model="unknown-model").post([user("Hello.")])
    eventually(lambda: rig.metric("requests_total") == 2)
    assert rig.metric('tokens_total{kind="forwarded",route="any-*"') == provider.last.tokens
    assert rig.metric("compressions_total") == rig.metric("added_latency_seconds_count") == 1
    assert not any(word in rig.http.get("/metrics").text for word in ("private-id", "any-thing", "unknown-model"))


def test_models_are_listed_and_embeddings_pass_through(start, provider):
    provider.embed, provider.answer = (lambda texts: [[0.5, 0.25]] * len(texts)), (lambda _: Say())
    rig = start(routes=[{"name": "gpt-*"}, {"name": "slow", "transport": "litellm"}])
    assert [model["id"] for model in rig.http.get("/v1/models").json()["data"]] == ["chat", "slow"]
    for model in ("chat", "slow"):
        reply = rig.http.post("/v1/embeddings", json={"model": model, "input": ["a", "b"]}).json()
        assert [row["embedding"] for row in reply["data"]] == [[0.5, 0.25]] * 2
    assert "ends in /v1" in rig.http.post("/chat/completions").json()["error"]["message"]


@pytest.mark.parametrize("way", ["delete", "expiry"])
def test_the_summaries_of_a_first_request_that_failed_can_be_deleted_and_expire(start, provider, store_url, way):
    def summaries():
        return rig.run(rig.store.run(lambda: (yield Query("SELECT 1 FROM cp_summaries")), Access.READ))

    provider.answer, rig = lambda _: error(500, "down"), start({"store": store_url})
    name = rig.client(None).post(HISTORY).headers["x-conversation-id"]
    rig.run(rig.engine.retention.sweep())
    assert summaries()
    assert rig.conversations() == []
    if way == "delete":
        assert rig.http.delete(f"/context/conversations/{name}").json()["deleted"]
    else:
        run_script(store_url, "UPDATE cp_conversations SET updated = updated - 86500")
        rig.run(rig.engine.retention.sweep())
    assert not summaries()


def test_an_empty_conversation_does_not_expire_under_its_retry(start, provider):
    def answer_after_a_sweep(_):
        rig.run(rig.engine.retention.sweep())
        return Say("At last.")

    provider.answer, rig = lambda _: error(500, "down"), start()
    rig.client().post(HISTORY)
    run_script(rig.settings.store, "UPDATE cp_conversations SET updated = updated - 86500")
    provider.answer = answer_after_a_sweep
    rig.client().send(HISTORY)
    assert rig.export()[-1] == assistant("At last.")
