"""`observe`, against the books of a provider that gets the same conversation observed, compressed and directly."""

import csv
import io
import json
import re
from dataclasses import replace

import pytest

from context_proxy.cli.main import main
from context_proxy.history.conversation import ConversationKey
from context_proxy.prompt.observe import is_chosen
from testbed.billing import PRICES
from testbed.replies import Say
from tests.prompt.test_auto import AUTO, OPENING, PROVIDERS, tools_for
from tests.support.clients import MARKER, assistant, call, prose, result, turns, user
from tests.support.database import rows_of

TRIAL = {"observe": 1, "compression": {"max_tokens": 500}, "prices": PRICES}


def arms(rig):
    observed, compressed = rig.http.get("/context/usage?by=arm").raise_for_status().json()["data"]
    assert (observed["key"], compressed["key"]) == ("observed", "compressed")
    return observed, compressed


@pytest.mark.parametrize(
    ("kind", "is_agent", "limit", "words", "steps"),
    [
        ("any prefix", False, {"max_tokens": 12_000}, 1200, 15),
        ("claude", True, AUTO, 4000, 18),
        ("claude with no marks", False, {"max_tokens": 12_000}, 1500, 14),
    ],
)
def test_the_estimate_is_near_the_real_saving(start, provider, kind, is_agent, limit, words, steps):
    protocol, model, books, fields = PROVIDERS[kind]
    fields = fields | ({"tools": tools_for(protocol)} if is_agent else {})
    route = {"model": model, "context_window": 1_000_000, "compression": limit, "prices": books.prices}
    rig = start(routes=[{"name": "trial", "observe": 1, "protocols": [protocol], **route}], **route)
    accounts = {"trial": replace(books), "chat": replace(books)}
    provider.window, history = None, list(OPENING)

    def summarise(seen):
        allowed = int(re.findall(r"(\d+) words", seen.text)[-1])
        return accounts["chat"].bill(seen, Say(f"They checked {prose(seen.tokens, allowed)}."))

    provider.summarise = summarise
    for step in range(steps):
        name = f"c{step}"
        say = Say(prose(name, 200), [(name, "look", {"at": "it"})]) if is_agent else Say(prose(name, words // 2))
        for route_name, account in accounts.items():
            provider.answer = lambda seen, account=account, say=say: account.bill(seen, say)
            rig.client(route_name, protocol).send(history, model=route_name, **fields)
        rig.settle()
        if is_agent:
            history += [call(name) | {"content": say.text}, result(name, f"{name} {prose(-step, words)}")]
        else:
            history += [assistant(say.text), user(prose(-step, words // 2))]

    observed, _ = arms(rig)
    whole, saved = accounts["trial"].dollars, accounts["trial"].dollars - accounts["chat"].dollars
    assert any(row["compression"] for row in rig.ledger("chat"))
    assert (observed["requests"], observed["saved_usd"], observed["cost_usd"]) == (steps, 0, pytest.approx(whole))
    assert observed["would_save_usd"] == pytest.approx(saved, rel=0.15, abs=0.05 * whole)


def test_an_observed_request_goes_as_it_came_and_no_other_model_is_called(start, provider):
    provider.window = None
    helpers = {"embedding_route": "chat", "notes_route": "chat", "query_route": "chat"}
    rig = start(
        **TRIAL,
        context_window=8000,
        recall={"scope": "user", "tool": "always", **helpers},
        tools={"max_tokens": 200},
        cache_breakpoints=True,
    )
    tool = {"description": prose("tool", 100), "input_schema": {"type": "object"}}
    fields = {"tools": [{"name": f"look{n}", **tool} for n in range(5)], "metadata": {"user_id": "ann"}}
    history = [user("I am vegan."), assistant("Noted."), *turns(20), user("What am I?")]
    for name in ("first", "second"):
        request = rig.client(name, "messages").request(history, **fields)
        rig.http.request(**request).raise_for_status()
        rig.settle()
        assert provider.last.body == json.loads(request["content"]) | {"model": "mock"}
    assert len(provider.seen) == 2
    assert rig.ledger("second")[0]["would_save_usd"] != 0


def test_a_history_is_restored_and_goes_whole_until_the_window_is_full(start, provider):
    rig = start(**TRIAL)
    client = rig.client(history="append")
    for number in range(12):
        client.send([user(prose(number, 200))])
    ledger = rig.ledger()
    whole = [row for row in ledger if row["arm"] == "observed"]
    assert ledger[: len(whole)] == whole
    assert 1400 < whole[-1]["forwarded_tokens"] == whole[-1]["original_tokens"] < 2000
    assert all(row["forwarded_tokens"] <= 500 and row["would_save_usd"] is None for row in ledger[len(whole) :])
    assert MARKER in provider.last.text
    observed, compressed = arms(rig)
    assert (observed["summariser_input_tokens"], observed["requests"] + compressed["requests"]) == (0, 12)


def test_a_request_that_the_limits_would_refuse_is_answered(start):
    rig = start(**TRIAL | {"compression": {"max_messages": 2}})
    rig.client().send([user("Look."), call("a", "b", "c"), *(result(name, "Seen.") for name in "abc")])
    assert (rig.ledger()[0]["arm"], arms(rig)[0]["would_save_usd"]) == ("observed", 0)


def test_a_share_is_chosen_and_grows_without_changing_its_members():
    keys = [ConversationKey.of_user("web", f"chat-{number}", None) for number in range(2000)]
    tenth, half = ({key for key in keys if is_chosen(key, share)} for share in (0.1, 0.5))
    assert tenth < half
    assert (len(tenth), len(half)) == pytest.approx((200, 1000), rel=0.15)


def test_plans_and_totals_outlast_a_restart_a_copy_and_an_erasure(start, provider, store_url, tmp_path, capsys):
    rig = start({"store": store_url}, **TRIAL)
    history = turns(8, words=60)
    for name in ("steady", "restarted"):
        for end in range(1, len(history), 2):
            if name == "restarted" and end == 13:
                rig.restart()
            rig.client(name).send(history[:end], user="ann")
    savings = [[row["would_save_usd"] for row in rig.ledger(name)] for name in ("steady", "restarted")]
    assert savings[0] == savings[1]
    assert all(savings[0][3:])
    rig.client("unstored").send(history[:1], store=False)

    rig.http.delete("/context/users/ann").raise_for_status()
    observed, compressed = arms(rig)
    assert (observed["requests"], compressed["requests"]) == (17, 0)
    assert observed["would_save_usd"] == pytest.approx(2 * sum(savings[0]))
    assert rows_of(store_url, "SELECT count(*) FROM cp_user_usage") == [(0,)]

    copied, settings = f"sqlite:///{tmp_path}/copy.db", tmp_path / "copy.yaml"
    settings.write_text(f"store: {copied}")
    main(["copy-store", store_url, copied])
    main(["usage", "--by", "arm", "--config", str(settings)])
    assert f"{abs(observed['would_save_usd']):.4f}" in capsys.readouterr().out.splitlines()[-1]
    main(["usage", "--by", "arm", "--config", str(settings), "--csv"])
    rows = csv.DictReader(io.StringIO(capsys.readouterr().out))
    assert [row["would_save_usd"] for row in rows] == [f"{observed['would_save_usd']:.6f}", ""]
