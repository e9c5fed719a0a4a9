"""Totals by day, tenant, route and user: by HTTP and on the command line."""

import csv
import io
import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from context_proxy.cli.main import main
from testbed.process import eventually
from testbed.provider import error
from tests.support.clients import turns, user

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
