"""A store that an earlier release wrote opens whole, answers as it did, and can be continued."""

import json
import logging
import sqlite3

import pytest

from context_proxy.store import make_store, schema
from testbed.provider import error
from tests.formats.record import FOLDER, ROUTE, prepare
from tests.support.clients import assistant, body_for, turns, user
from tests.support.database import rows_of, run_script
from tests.support.rig import run_on_loop

RECORDED = sorted(path.name.removesuffix(".sqlite.sql") for path in FOLDER.glob("*.sqlite.sql"))


def test_every_format_that_has_been_released_has_a_recorded_store():
    """tests/formats holds dumps that each released version wrote. They are never made again."""
    assert {int(name.partition("-")[0]) for name in RECORDED} >= set(range(1, len(schema.MIGRATIONS)))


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


@pytest.fixture(params=[name for name in RECORDED if name.endswith("-rich")])
def recorded(request, start, provider, store_url):
    """A proxy on a recorded store, and what the release that wrote the store answered, by path."""
    return opened(request.param, start, provider, store_url)


@pytest.fixture
def people(start, provider, store_url):
    return opened("2-people", start, provider, store_url)


def opened(recording, start, provider, store_url):
    name = f"{recording}.{'sqlite' if store_url.startswith('sqlite:') else 'postgres'}"
    run_script(store_url, (FOLDER / f"{name}.sql").read_text())
    prepare(provider)
    group = {"name": "group", "model": "openai/mock", "context_window": 1000, "shared_conversations": True}
    return start({"store": store_url}, **ROUTE | {"routes": [*ROUTE["routes"], group]}), json.loads(
        (FOLDER / f"{name}.json").read_text()
    )


def without_new_fields(answer, expected):
    if isinstance(answer, dict) and isinstance(expected, dict):
        return {key: without_new_fields(value, expected[key]) for key, value in answer.items() if key in expected}
    if isinstance(answer, list) and isinstance(expected, list) and len(answer) == len(expected):
        return list(map(without_new_fields, answer, expected))
    return answer


@pytest.mark.parametrize("recording", RECORDED)
def test_a_recorded_store_is_answered_for_as_it_was(recording, start, provider, store_url, caplog):
    caplog.set_level(logging.INFO, "context_proxy")
    rig, answers = opened(recording, start, provider, store_url)
    assert f"audit migration: format {recording[0]} to {len(schema.MIGRATIONS)}" in caplog.text
    for path, expected in answers.items():
        assert without_new_fields(rig.http.get(path).raise_for_status().json(), expected) == expected, path


def test_recorded_requests_are_in_the_usage(recorded):
    rig, _ = recorded
    total = rig.http.get("/context/usage").json()["total"]
    rows = [row for conversation in rig.conversations() for row in rig.ledger(conversation["id"])]
    assert total["requests"] == len(rows) > 0
    assert total["estimated_requests"] == sum(row["estimated"] for row in rows)
    for name in ("original_tokens", "forwarded_tokens"):
        assert total[name] == sum(row[name] for row in rows)
    # A summary that was written ahead is in no request yet.
    assert total["summariser_input_tokens"] >= sum(row["summariser_input_tokens"] for row in rows) > 0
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


def texts(provider):
    return [line.text for line in provider.last.lines if not line.text.startswith("Understood")]


def test_a_users_chat_goes_on_and_others_with_its_id_get_their_own(people, provider):
    rig, _ = people
    for who, earlier in (("bob", []), (None, []), ("ann", ["I am ann, in anns."])):
        rig.client("anns", user=who).send([user("Go on.")])
        assert texts(provider) == [*earlier, "Go on."]
    rig.client("anns", user="bob", model="group").send([user("In a group.")])
    assert texts(provider) == ["In a group."]


def test_a_chat_with_no_user_goes_to_the_first_who_is_answered_in_it(people, provider):
    rig, _ = people
    answer, provider.answer = provider.answer, lambda _: error(500, "Down.")
    assert rig.client("nobodys", user="bob").post([user("Mine.")]).status_code == 500
    provider.answer = answer
    for who, earlier in (("ann", ["I am None, in nobodys."]), ("bob", []), (None, [])):
        rig.client("nobodys", user=who).send([user("Mine.")])
        assert texts(provider) == [*earlier, "Mine."]
    rig.http.delete("/context/users/ann").raise_for_status()
    assert "in nobodys" not in json.dumps(rig.conversations())


def test_a_shared_chat_goes_on_only_where_the_route_shares_conversations(people, provider):
    rig, _ = people
    rig.client("shared", user="ann").send([user("Alone.")])
    assert texts(provider) == ["Alone."]
    rig.client("shared", user="bob", model="group").send([user("Together.")])
    assert texts(provider) == ["I am ann, in shared.", "I am bob, in shared.", "Together."]
    assert rig.http.get("/context/conversations/shared?shared=true").json()["messages"] == 6


@pytest.mark.parametrize(("owner", "asker"), [("ann", "ann"), (None, None), (None, "cy")])
@pytest.mark.parametrize("kept", [2, 4], ids=["regenerated", "continued"])
def test_a_chat_with_no_id_goes_on_even_if_it_now_names_its_user(people, owner, asker, kept):
    rig, _ = people
    (name,) = (row["id"] for row in rig.conversations() if row["title"] == f"I am {owner}, with no ID.")
    history = [*rig.export(name)[:kept], user("Go on.")]
    assert rig.client(None, user=asker).send(history).headers["x-conversation-id"] == name
    assert rig.http.get(f"/context/conversations/{name}").json()["user"] == asker


def test_a_message_keeps_the_id_that_it_had_without_its_details(people, provider):
    rig, _ = people
    history = rig.export("failure")
    history[2]["content"][0]["cache_control"] = {"type": "ephemeral"}  # so that it has to be read
    body = {"model": "chat", "max_tokens": 200, "messages": [*history, user("Go on.")]}
    rig.http.post("/v1/messages", json=body, headers={"x-conversation-id": "failure"}).raise_for_status()
    assert len(rig.http.get("/context/conversations/failure/branches").json()["data"]) == 2
    assert not any("No such file." in seen.text for seen in provider.summaries)


def test_the_route_that_decides_on_memory_is_that_of_the_newest_branch(start, store_url):
    run_script(store_url, (FOLDER / f"2-people.{'sqlite' if 'sqlite:' in store_url else 'postgres'}.sql").read_text())
    run_script(store_url, "UPDATE cp_conversations SET route = 'titles'")
    start({"store": store_url})
    assert rows_of(store_url, "SELECT DISTINCT head_route FROM cp_conversations") == [("chat",)]


def test_a_number_that_a_deleted_conversation_had_is_not_used_again(start, tmp_path):
    url = f"sqlite:///{tmp_path}/store.db"
    run_script(url, (FOLDER / "2-people.sqlite.sql").read_text())
    run_script(url, "UPDATE sqlite_sequence SET seq = 500")
    start().client("new").send([user("Hi.")])
    assert rows_of(url, "SELECT max(uid) FROM cp_conversations") == [(501,)]
    assert rows_of(url, "PRAGMA foreign_key_check") == []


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
