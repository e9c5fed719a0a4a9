"""PostgreSQL goes silent, or is only slow."""

import asyncio

import pytest

from context_proxy.errors import UsageError
from context_proxy.store.driver import Access, Query
from context_proxy.store.postgres import read_url
from testbed.process import eventually
from tests.support.clients import turns, user
from tests.support.relay import Relay


@pytest.fixture
def relay(cluster):
    with Relay(cluster.port) as relay:
        yield relay


@pytest.fixture
def rig(relay, start, postgres, cluster, monkeypatch):
    monkeypatch.setattr("context_proxy.store.postgres.CHECK_SECONDS", 0.05)
    url = postgres.replace(f":{cluster.port}/", f":{relay.port}/")
    return start({"store": f"{url}?connect_timeout=1&pool_size=1"})


def test_a_silent_database_is_not_waited_for_and_is_used_again_when_it_answers(rig, relay, monkeypatch):
    monkeypatch.setattr("context_proxy.store.postgres._QUERY_SECONDS", 3600)  # a request that waits for it never ends
    chat, appending = rig.client(), rig.client("appended", history="append")
    chat.messages = turns(30)
    appending.send([user("One.")])

    relay.silent = True
    for question in ("One.", "Two."):
        assert chat.say(question).headers["x-context-warning"] == "store_unavailable"
    refused = appending.post([user("Two.")])
    assert (refused.status_code, "stopped answering" in refused.text) == (503, True)
    assert rig.http.get("/readyz").status_code == 503
    assert rig.metric('troubles_total{kind="store_failure"') > 0

    relay.silent = False
    eventually(lambda: rig.http.get("/readyz").status_code == 200)
    assert "x-context-warning" not in chat.say("Three.").headers
    appending.send([user("Three.")])
    assert (rig.export(), len(rig.export("appended"))) == (chat.messages, 4)


def test_a_slow_query_that_takes_the_whole_pool_is_not_silence(rig, relay):
    def slow():
        yield Query("SELECT pg_sleep(0.5)")

    async def both():
        await asyncio.gather(rig.store.run(slow, Access.READ), rig.store.ping())

    before = relay.accepted
    rig.run(both())
    assert relay.accepted > before  # it was probed
    assert "x-context-warning" not in rig.client().say("One.").headers


@pytest.mark.parametrize(
    "options",
    [
        "sslmode=prefer&channel_binding=require&connect_timeout=10",
        "pgbouncer=true&connection_limit=2&schema=public",
        "ssl=false&keepalives=1&application_name=my%20proxy&options=-c%20lock_timeout%3D5s",
    ],
)
def test_a_url_works_as_a_hosting_service_or_another_framework_wrote_it(start, postgres, options):
    url = postgres.replace("postgresql://", "postgresql+psycopg://") + ("&" if "?" in postgres else "?") + options
    rig = start({"store": url})
    rig.client().send([user("Hi.")])
    assert rig.export()[0] == user("Hi.")


def test_the_timeout_and_the_pools_size_are_taken():
    assert read_url("postgres://u@h/d?connect_timeout=9&connection_limit=2") == ("postgresql://u@h/d", 2, 9)
    with pytest.raises(UsageError, match="connect_timeout"):
        read_url("postgres://u@h/d?connect_timeout=soon")
