"""New settings in a running application: what takes effect, and what goes on as it began."""

import gc
import threading
import weakref

import pytest

from context_proxy.providers import litellm
from context_proxy.settings.schema import Settings
from testbed.process import eventually
from testbed.provider import Provider, error
from testbed.replies import Say
from tests.support.clients import turns, user
from tests.support.rig import settings_for


def reload(rig, settings=None, routes=(), **route):
    rig.app.reload(Settings.model_validate(settings_for(rig.provider, rig.settings.store, settings, routes, **route)))


def reloading_first(change, behaviour):
    """A behaviour of the provider that reloads the proxy while it waits for its first answer."""
    pending = [change]

    def behave(seen):
        while pending:
            pending.pop()()
        return behaviour(seen)

    return behave


def test_the_servers_settings_take_effect_and_its_metrics_stay(start):
    rig = start()
    client = rig.client()
    client.say("Hello.")
    assert rig.http.get("/v1/files").json()["error"]["code"] == "passthrough_not_set"
    server = {"max_body_mb": 0.001, "cors_origins": ["https://app.example"]}
    reload(rig, {"server": server, "passthrough": "other"}, [{"name": "other", "api_key": None, "forward_key": True}])

    assert client.post([user("word " * 400)]).status_code == 413
    models = rig.http.get("/v1/models", headers={"origin": "https://app.example"})
    assert [model["id"] for model in models.json()["data"]] == ["chat", "other"]
    assert models.headers["access-control-allow-origin"] == "https://app.example"
    assert "'other'" in rig.http.get("/v1/files").json()["error"]["message"]  # it is asked for that route's key
    assert rig.metric('requests_total{protocol="chat",route="chat",status="200"}') == 1

    reload(rig, {"retention_days": 1e-9})
    rig.run(rig.engine.retention.sweep())
    assert rig.conversations() == []


def test_a_request_is_billed_at_the_prices_that_it_began_with(start, provider):
    rig = start(prices={"input": 1, "output": 0})
    provider.answer = reloading_first(
        lambda: reload(rig, prices={"input": 10, "output": 0}), lambda _: Say("Yes.", prompt_tokens=1000)
    )
    rig.client("before").say("Hello.")
    rig.client("after").say("Hello.")
    eventually(lambda: rig.metric("requests_total") == 2)
    assert rig.metric('cost_usd_total{kind="forwarded"') == pytest.approx(0.001 + 0.01)


def test_a_request_keeps_the_fallback_and_summariser_that_it_began_with(start, provider):
    others = [{"name": "spare", "context_window": 1000, "summary": {"route": "small"}}, {"name": "small"}]
    rig = start(routes=others, fallbacks=["spare"])
    provider.answer = reloading_first(
        lambda: reload(rig), lambda seen: Say("Here.") if seen.body["model"] == "spare" else error(503, "Down.")
    )
    response = rig.client().send([*turns(12), user("Go on.")])
    assert response.headers["x-context-action"] == "compressed"
    assert {seen.body["model"] for seen in provider.summaries} == {"small"}
    assert rig.client().post([user("Hello.")], model="spare").status_code == 404


def test_a_job_for_notes_uses_the_routes_of_each_request_that_gave_it_work(start, provider):
    rig = start(routes=[{"name": "old"}], recall={"notes_route": "old"})
    client, answered = rig.client(), threading.Event()
    client.messages = turns(30)
    with Provider() as slow:
        slow.write_notes = lambda _: answered.wait(20) and Say("none")
        reload(rig, routes=[{"name": "old", "api_base": slow.url}], recall={"notes_route": "old"})
        client.say("One.")
        reload(rig, routes=[{"name": "new"}], recall={"notes_route": "new"})
        client.messages += turns(30, first=30)
        client.say("Two.")
        answered.set()
        rig.settle()
    assert {seen.body["model"] for seen in slow.notes} == {"old"}
    assert {seen.body["model"] for seen in provider.notes} == {"new"}


def test_a_route_that_moves_to_another_server_asks_it_for_its_window(start, provider):
    provider.models = [{"id": "mock", "max_model_len": 2000}]
    rig = start(context_window=None)
    history = [*turns(12), user("Go on.")]
    assert rig.client("before").send(history).headers["x-context-action"] != "compressed"
    with Provider() as smaller:
        smaller.models = [{"id": "mock", "max_model_len": 1000}]
        reload(rig, context_window=None, api_base=smaller.url)
        assert rig.client("after").send(history).headers["x-context-action"] == "compressed"


def test_it_stays_ready_while_litellm_loads_for_a_new_route(start, monkeypatch):
    importing, imported = threading.Event(), threading.Event()
    monkeypatch.setattr(litellm, "_import_and_configure", lambda: (importing.set(), imported.wait(20)))
    rig = start()
    try:
        reload(rig, routes=[{"name": "bridged", "transport": "litellm"}])
        assert importing.wait(20)
        assert rig.http.get("/readyz").status_code == 200
        rig.client().say("Hello.")
    finally:
        imported.set()


def test_replaced_settings_are_freed(start):
    rig = start()
    reload(rig)
    rig.client().say("Hello.")
    site = weakref.ref(rig.app.site)
    reload(rig)
    rig.client().say("Hello.")
    gc.collect()
    assert site() is None
