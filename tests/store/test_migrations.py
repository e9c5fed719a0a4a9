"""A store that an earlier release wrote opens whole, answers as it did, and can be continued."""

import json
import sqlite3

import pytest

from context_proxy.store import migrations
from context_proxy.store.opening import make_store
from tests.formats.record import FOLDER, ROUTE, prepare
from tests.support.clients import assistant, body_for, turns, user
from tests.support.database import rows_of, run_script
from tests.support.rig import run_on_loop

RECORDED = sorted(path.name.removesuffix(".sqlite.sql") for path in FOLDER.glob("*.sqlite.sql"))


def test_every_format_that_has_been_released_has_a_recorded_store():
    """tests/formats holds dumps that each released version wrote. They are never made again."""
    assert {int(name.partition("-")[0]) for name in RECORDED} >= set(range(1, len(migrations.MIGRATIONS)))


def test_a_small_store_of_version_1_opens_whole(start, provider, tmp_path):
    with sqlite3.connect(tmp_path / "store.db") as database:
        database.executescript((FOLDER / "1.sql").read_text())
    database.close()
    rig = start(context_window=400)
    history = rig.export()
    assert (len(history), history[1]) == (23, user("The locker code is 90417."))
    explained = rig.http.get("/context/conversations/talk/requests/1").json()
    assert (explained["data"][0]["fate"], explained["summaries"][0]["text"][:8]) == ("recalled", "Notes on")
    assert rig.client(None).send([user("Hello."), assistant("Understood."), user("Thanks.")]).status_code == 200
    assert rig.client(None, "responses").send([user("Go on.")], previous_response_id="resp_stored").status_code == 200
    rig.client().send([*history, user("Thanks.")])
    assert len(rig.conversations()) == 3
    assert not any("#u0-" in seen.text for seen in provider.summaries)


@pytest.fixture(params=RECORDED)
def recorded(request, start, provider, store_url):
    """A proxy on a recorded store, and what the release that wrote the store answered, by path."""
    name = f"{request.param}.{'sqlite' if store_url.startswith('sqlite:') else 'postgres'}"
    run_script(store_url, (FOLDER / f"{name}.sql").read_text())
    prepare(provider)
    return start({"store": store_url}, **ROUTE), json.loads((FOLDER / f"{name}.json").read_text())


def without_new_fields(answer, expected):
    if isinstance(answer, dict) and isinstance(expected, dict):
        return {key: without_new_fields(value, expected[key]) for key, value in answer.items() if key in expected}
    if isinstance(answer, list) and isinstance(expected, list) and len(answer) == len(expected):
        return list(map(without_new_fields, answer, expected))
    return answer


def test_a_recorded_store_is_answered_for_as_it_was(recorded):
    rig, answers = recorded
    for path, expected in answers.items():
        assert without_new_fields(rig.http.get(path).raise_for_status().json(), expected) == expected, path


def test_recorded_requests_are_in_the_usage(recorded):
    rig, _ = recorded
    total = rig.http.get("/context/usage").json()["total"]
    rows = [row for conversation in rig.conversations() for row in rig.ledger(conversation["id"])]
    assert total["requests"] == total["estimated_requests"] == len(rows) > 0
    for name in ("original_tokens", "forwarded_tokens", "summariser_input_tokens"):
        assert total[name] == sum(row[name] for row in rows)
    assert total["cost_usd"] is None


def test_each_recorded_conversation_goes_on_with_nothing_summarised_or_embedded_again(recorded, provider):
    rig, answers = recorded
    listed = answers["/context/conversations"]["data"]
    stored_response = next(answer["id"] for path, answer in answers.items() if path.startswith("/v1/responses/"))
    for row in listed:
        path, protocol = f"/context/conversations/{row['id']}", row["protocol"]
        export, latest = answers[f"{path}/export"], answers[f"{path}/requests/{row['requests']}"]
        folded = [message["text"][:30] for message in latest["data"] if message["index"] < latest["folded"]]
        folded = [text for text in folded if text.startswith("#")]
        assert folded
        provider.seen.clear()
        provider.embedded.clear()

        client = rig.client(None if row["id"].startswith("auto-") else row["id"], protocol)
        added = [*turns(12, first=900, words=20), user("Thanks.")]
        if protocol == "responses":
            response = client.send(added, previous_response_id=stored_response)
        else:
            body = body_for(protocol, added)
            body["messages"] = [*export["messages"], *body["messages"]]
            if "system" in export:
                body["system"] = export["system"]
            request = {**client.request([]), "content": json.dumps({"model": "chat", **body})}
            response = rig.http.request(**request).raise_for_status()
        rig.settle()

        assert (response.headers["x-conversation-id"], response.headers["x-context-action"]) == (
            row["id"],
            "compressed",
        )
        assert any("#u900-" in seen.text for seen in provider.summaries)
        assert [text for text in folded if any(text in seen.text for seen in provider.summaries)] == []
        assert [text for text in folded if any(text in embedded for embedded in provider.embedded)] == []
        after = rig.http.get(path).json()
        assert (after["messages"], after["requests"]) == (row["messages"] + len(added) + 1, row["requests"] + 1)
    rig.client("new").send([user("Hello.")])
    assert len(rig.conversations()) == len(listed) + 1


@pytest.mark.parametrize("chosen", [None, "auto-repair", "auto-repair-shop-ticket-7"])
def test_version_1_keeps_only_the_anchors_at_the_ends_of_conversations_that_it_named(store_url, chosen):
    dialect = "sqlite" if store_url.startswith("sqlite:") else "postgres"
    run_script(store_url, (FOLDER / f"1-rich.{dialect}.sql").read_text())
    head = rows_of(store_url, "SELECT head FROM cp_conversations WHERE name LIKE 'auto-%'")
    assert set(head) < set(rows_of(store_url, "SELECT node FROM cp_anchors"))  # the others end its summaries
    if chosen:
        run_script(store_url, f"UPDATE cp_conversations SET name = '{chosen}' WHERE name LIKE 'auto-%'")
    store = make_store(store_url)
    run_on_loop(store.open())
    run_on_loop(store.close())
    assert rows_of(store_url, "SELECT node FROM cp_anchors") == ([] if chosen else head)
