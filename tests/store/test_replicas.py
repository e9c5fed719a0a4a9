"""Several processes on one store."""

import asyncio
import itertools
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from context_proxy.store import postgres as driver
from testbed.process import ProxyProcess, answers, eventually
from testbed.provider import note_tags
from testbed.replies import Say
from tests.support.clients import Client, assistant, prose, turns, user
from tests.support.database import query
from tests.support.rig import http_client, settings_for

LONG = [*turns(30), user("Next.")]


def test_racing_turns_survive_a_killed_replica_and_a_database_restart(provider, cluster, postgres, tmp_path):
    provider.answer = lambda seen: Say(f"Re {re.findall(r'q[0-9]+', seen.lines[-1].text)[-1]}", delay=0.01)
    settings, numbers, done = settings_for(provider, postgres), itertools.count(), threading.Event()
    answered = {"left": [], "right": []}

    def talk(name, urls):
        clients = itertools.cycle([Client(http_client(url), name, history="append") for url in urls])
        while not done.wait(0.02):
            question = f"q{next(numbers)}"
            try:
                status = next(clients).post([user(f"{prose(1, 60)} {question}")]).status_code
            except httpx.TransportError:
                continue
            assert status in (200, 503)
            answered[name] += [question] * (status == 200)

    def go_on():
        before = {name: len(questions) for name, questions in answered.items()}
        eventually(lambda: all(len(answered[name]) >= before[name] + 15 for name in answered), 60)

    with ProxyProcess(tmp_path / "a", settings) as a, ProxyProcess(tmp_path / "b", settings) as b:
        with ThreadPoolExecutor(4) as pool:
            talks = [pool.submit(talk, name, urls) for name in answered for urls in ((a.url, b.url), (b.url, a.url))]
            try:
                go_on()
                cluster.stop()
                down = not answers(a.port, "/readyz") and answers(a.port, "/healthz")
                cluster.start()
                go_on()
                b.kill()
                go_on()
            finally:
                done.set()
            assert [talk.result() for talk in talks] == [None] * 4
        assert down
        assert answers(a.port, "/readyz")
        for name, questions in answered.items():
            stored = http_client(a.url).get(f"/context/conversations/{name}/export").json()["messages"]
            asked = [message["content"].split()[-1] for message in stored[::2]]
            assert len(set(asked)) == len(asked)
            assert set(questions) <= set(asked)
            assert [message["content"] for message in stored[1::2]] == [f"Re {question}" for question in asked]
    assert "Traceback" not in a.log + b.log


def test_summaries_windows_and_deletes_are_shared(start, provider, store_url):
    one, two = (start({"store": store_url}, context_window=50_000) for _ in range(2))
    one.client("first").send([*turns(30, first=100), user("Next.")])
    provider.summarise = lambda seen: Say(note_tags(seen).text[:100], delay=0.1)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda rig: rig.client().send(LONG), (one, two)))
    assert sum(seen.refused for seen in provider.seen) == 1
    assert sum("USER: #u0-" in seen.text for seen in provider.summaries) == 1
    one.http.delete("/context/conversations/talk").raise_for_status()
    two.client().send([user("Who am I?")])
    assert len(provider.last.lines) == 1


def test_a_dead_holders_lease_runs_out_and_a_lost_lease_loses_no_turn(start, provider, store_url, monkeypatch):
    one, two = (start({"store": store_url}, history="append") for _ in range(2))
    one.client().send([user("One.")])
    monkeypatch.setattr("context_proxy.store.leases.LEASE_SECONDS", 0.1)
    monkeypatch.setattr("context_proxy.store.leases.Leases._renew", lambda *_: asyncio.sleep(0))
    provider.answer = lambda seen: Say("Late.", delay=1.5) if seen.lines[-1].text == "Slow." else Say("Quick.")
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(one.client().send, [user("Slow.")])
        eventually(lambda: len(provider.seen) == 2)
        two.client().send([user("Fast.")])
        slow.result()
    assert {(q["content"], a["content"]) for q, a in itertools.pairwise(two.export()[2:])} >= {
        ("Fast.", "Quick."),
        ("Slow.", "Late."),
    }


def test_a_turn_that_outlasts_its_lease_renews_it_and_keeps_its_place(start, provider, store_url, monkeypatch):
    monkeypatch.setattr("context_proxy.store.leases.LEASE_SECONDS", 0.9)
    one, two = (start({"store": store_url}, history="append") for _ in range(2))
    provider.answer = lambda seen: Say("Late.", delay=2) if seen.lines[-1].text == "Slow." else Say("Quick.")
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(one.client().send, [user("Slow.")])
        eventually(lambda: provider.seen)
        two.client().send([user("Fast.")])
        slow.result()
    assert provider.last.body["messages"] == [user("Slow."), assistant("Late."), user("Fast.")]


@pytest.mark.parametrize(("history", "expected"), [("full", 5), ("append", 7)])
def test_a_steady_turn_makes_a_fixed_number_of_queries(start, provider, postgres, monkeypatch, history, expected):
    monkeypatch.setattr("context_proxy.store.retention.WATCH_SECONDS", 3600)  # its query belongs to no turn
    provider.window, spelt, queries = None, driver._spelt, []
    rig = start({"store": postgres}, history=history, context_window=8000, summary={"wait_seconds": 60})
    monkeypatch.setattr(driver, "_spelt", lambda sql: queries.append(sql) or spelt(sql))
    for length in (2, 2000):
        client = rig.client(f"talk-{length}")
        client.messages = turns(length, words=5)
        client.say("Warm up.")
        rig.settle()
        client.messages = client.messages if history == "full" else []
        client.say("Pay for the summaries.")
        eventually(lambda: not query(postgres, "SELECT 1 FROM cp_leases"))
        queries.clear()
        client.send([*(client.messages if history == "full" else []), user("Steady.")])
        eventually(lambda: len(queries) >= expected)
        rig.settle()
        assert len(queries) == expected


def test_it_works_behind_a_transaction_pooler(start, provider, cluster, postgres):
    provider.answer = lambda _: Say("Understood.", delay=0.05)
    with cluster.pooled(postgres) as url:
        rig = start({"store": url})
        with ThreadPoolExecutor(12) as pool:
            list(
                pool.map(
                    lambda n: rig.client(f"talk-{n % 6}", history="append").send([*turns(20), user(f"q{n}")]), range(12)
                )
            )
        assert [row["messages"] for row in rig.conversations()] == [84] * 6
        rig.stop()


def test_workers_share_conversations_and_metrics(provider, store_url, tmp_path):
    with ProxyProcess(tmp_path, settings_for(provider, store_url), "--workers", "2") as proxy:

        def talk(number):
            with http_client(proxy.url) as http:
                Client(http, history="append").send([user(f"q{number}")])

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(talk, range(40)))
        assert len(http_client(proxy.url).get("/context/conversations/talk/export").json()["messages"]) == 80
        total = 'context_proxy_requests_total{protocol="chat",route="chat",status="200"} 40.0'
        eventually(lambda: all(total in http_client(proxy.url).get("/metrics").text for _ in range(6)))
    assert "Traceback" not in proxy.log


def test_a_sqlite_store_is_copied_whole_and_the_copy_can_be_run_again(start, provider, postgres):
    def copy():
        command = [sys.executable, "-m", "context_proxy", "copy-store", f"sqlite:///{old.path}", postgres]
        return subprocess.run(command, capture_output=True, text=True)

    old = start()
    old.client().send([user("nul \0 half \ud83d"), assistant("Odd."), *LONG])
    response_id = old.client("chained", "responses").send([user("One.")]).json()["id"]
    old.settle()
    assert "2 copied, 0 already there" in copy().stdout
    old.client("chained", "responses").send([user("Two.")])
    old.client("third").send([user("Old.")])
    new = start({"store": postgres})
    new.client("third").send([user("New.")])
    again = copy()
    assert (again.returncode, "1 copied, 1 already there, 1 in conflict" in again.stdout) == (1, True)
    for path in ("talk", "talk/export", "talk/requests/1", "chained/export", "chained/requests"):
        assert (
            new.http.get(f"/context/conversations/{path}").json()
            == old.http.get(f"/context/conversations/{path}").json()
        )
    assert new.http.get(f"/v1/responses/{response_id}").status_code == 200
    assert new.export("third")[0] == user("New.")
