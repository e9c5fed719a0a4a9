"""The /context routes, the ledger, the metrics, and the totals of usage by HTTP and on the command line."""

import csv
import io
import json
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import takewhile

import pytest
import yaml

from context_proxy.cli.main import main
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

AUTH = {"keys": [{"name": "shop", "key": "shop-key"}, {"name": "desk", "key": "desk-key"}], "admin_key": "admin-key"}
PRICES = {"input": 2, "output": 8}
ROUTES = [{"name": "free", "model": "openai/home-made"}]
MAY_31 = 1_780_185_600


def usage(rig, key="admin-key", **query):
    return rig.http.get("/context/usage", params=query, headers={"authorization": f"Bearer {key}"})


def requests_by(rig, by, **query):
    return [(row["key"], row["requests"]) for row in usage(rig, by=by, **query).raise_for_status().json()["data"]]


@pytest.fixture
def used(start, store_url, monkeypatch):
    rig = start({"store": store_url, "auth": AUTH}, ROUTES, prices=PRICES)
    for day, name, key, who, model in [
        (0, "a", "shop-key", "ann", "chat"),
        (1, "a", "shop-key", "ann", "chat"),
        (1, "b", "shop-key", "line\nbreak", "free"),
        (1, "c", "desk-key", "ann", "chat"),
        (2, "d", "desk-key", None, "chat"),
    ]:
        monkeypatch.setattr(time, "time", lambda day=day: MAY_31 + day * 86400 + 60)
        rig.client(name, key=key).say(f"Hello on day {day}.", model=model, user=who)
    monkeypatch.undo()
    return rig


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
    database.execute("INSERT INTO cp_withdrawals SELECT conversation, '', 'ann', id, -1 FROM cp_messages")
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


def test_each_grouping(used):
    assert requests_by(used, "day") == [("2026-05-31", 1), ("2026-06-01", 3), ("2026-06-02", 1)]
    assert dict(requests_by(used, "tenant")) == {"shop": 3, "desk": 2}
    assert requests_by(used, "route") == [("chat", 4), ("free", 1)]
    users = usage(used, by="user").json()["data"]
    assert [(row["tenant"], row["key"]) for row in users] == [("shop", "ann"), ("desk", "ann"), ("shop", "line\nbreak")]
    priced, free = usage(used, by="route").json()["data"]
    assert priced["cost_usd"] == pytest.approx((2 * priced["forwarded_tokens"] + 8 * priced["output_tokens"]) / 1e6)
    assert (free["cost_usd"], free["saved_usd"], free["unpriced_requests"]) == (None, None, 1)

    assert requests_by(used, "day", **{"from": "2026-06-01", "to": "2026-06-01"}) == [("2026-06-01", 3)]
    assert requests_by(used, "user", to="2026-05") == [("ann", 1)]
    assert usage(used, **{"from": "2027-01"}).json()["total"]["requests"] == 0
    assert requests_by(used, "tenant", key="desk-key", tenant="shop") == [("desk", 2)]
    assert requests_by(used, "user", key="desk-key") == [("ann", 1)]
    assert requests_by(used, "tenant", tenant="shop") == [("shop", 3)]

    def get(path, key):
        return used.http.get(f"/context/{path}", headers={"x-api-key": key}).json()

    assert [row["id"] for row in get("usage/conversations?to=2026-05", "admin-key")["data"]] == ["a"]
    assert get("conversations?user=ann&limit=1", "admin-key")["user_tenants"] == ["desk", "shop"]
    assert get("conversations?user=ann", "desk-key")["user_tenants"] == ["desk"]


def test_only_the_totals_by_user_go_with_a_delete(used):
    before = usage(used).json()
    used.http.delete("/context/conversations/b", headers={"authorization": "Bearer shop-key"}).raise_for_status()
    used.http.delete("/context/users/ann", headers={"authorization": "Bearer desk-key"}).raise_for_status()
    assert usage(used).json() == before
    assert requests_by(used, "user") == [("ann", 2)]


def test_a_copy_of_the_store_has_them_once(used, start, tmp_path):
    copy = f"sqlite:///{tmp_path}/copy.db"
    main(["copy-store", used.settings.store, copy])
    used.client("e", key="desk-key").say("One more.")
    main(["copy-store", used.settings.store, copy])
    other = start({"store": copy, "auth": AUTH})
    for by in ("day", "user"):
        assert requests_by(other, by) == requests_by(used, by)


def test_turns_at_once_are_all_counted(start, store_url):
    rig = start({"store": store_url})
    with ThreadPoolExecutor(12) as pool:
        list(pool.map(lambda number: rig.client(f"talk-{number}").say("Hello."), range(36)))
    assert [row["requests"] for row in rig.http.get("/context/usage").json()["data"]] == [36]


def test_a_summary_is_on_the_bill_though_its_request_fails(start, provider):
    rig = start(prices=PRICES)
    provider.answer = lambda _: error(500, "down")
    assert rig.client().post([*turns(30), user("Go.")]).status_code == 500
    (row,) = rig.http.get("/context/usage?by=route").json()["data"]
    assert (row["key"], row["requests"]) == ("chat", 0)
    assert row["cost_usd"] == -row["saved_usd"] > 0


@pytest.mark.parametrize(
    "query", [{"by": "week"}, {"from": "31/05/2026"}, {"to": "2026-02-30"}, {"from": "2026-06", "to": "2026-05"}]
)
def test_a_bad_parameter_is_named(start, query):
    response = usage(start({"auth": AUTH}), **query)
    assert (response.status_code, response.json()["error"]["param"]) == (400, next(iter(query)))


def test_the_command_prints_the_same_and_keeps_text_as_text(start, tmp_path, capsys):
    rig = start(prices=PRICES)
    cells = {
        "=1+1": "'=1+1",
        " @SUM(A1)": "' @SUM(A1)",
        "a;-2": "a;'-2",
        "007": "'007",
        'b,"c"\x1b': 'b,"c"\x1b',
        "42": "42",
    }
    for number, name in enumerate(cells):
        rig.client(f"talk-{number}").say("Hello.", user=name)
    (tmp_path / "proxy.yaml").write_text(yaml.safe_dump({"store": rig.settings.store}))

    def printed(*flags):
        main(["usage", "--config", str(tmp_path / "proxy.yaml"), "--by", "user", *flags])
        return capsys.readouterr().out

    assert json.loads(printed("--json")) == rig.http.get("/context/usage?by=user").json()
    rows = list(csv.DictReader(io.StringIO(printed("--csv"), newline="")))
    assert {row["key"] for row in rows} == set(cells.values())
    assert all(float(row["cost_usd"]) > 0 for row in rows)
    assert "=1+1" in printed() and "\x1b" not in printed()


def test_the_log_line_names_the_tenant(start, caplog):
    caplog.set_level("INFO", "context_proxy")
    start({"auth": AUTH}).client(key="shop-key").say("Hello.")
    record = eventually(lambda: next((one for one in caplog.records if "tenant=shop" in one.getMessage()), None))
    assert record.fields["tenant"] == "shop"


def test_a_degraded_mode_shows_on_every_replica_while_it_lasts(start, provider, store_url, monkeypatch):
    monkeypatch.setattr("context_proxy.web.status.SHARE_SECONDS", 0.02)
    monkeypatch.setattr("context_proxy.web.status._IN_FORCE_SECONDS", 1)
    busy, idle = (start({"store": store_url}) for _ in range(2))

    def degraded(rig):
        return [(one["kind"], one["route"]) for one in rig.http.get("/context/status").json()["degraded"]]

    assert degraded(idle) == []
    provider.summarise = lambda _: error(500, "down")
    busy.client().send([*turns(30), user("Go.")])
    assert eventually(lambda: degraded(idle)) == [("summariser_failure", "chat")]
    eventually(lambda: not degraded(idle) and not degraded(busy))
