"""No answered turn is lost: when an operation fails, the store is down, or the process is killed."""

import asyncio
import itertools
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest

from context_proxy.errors import StoreError
from context_proxy.store.driver import Access, Query
from context_proxy.store.turns import write_commit
from testbed import replies
from testbed.process import ProxyProcess, eventually
from testbed.provider import Raw, error, note_tags
from testbed.replies import Say
from tests.support.clients import Client, assistant, events, prose, turns, user
from tests.support.database import back_up
from tests.support.rig import http_client, settings_for

LONG = [*turns(30), user("Next.")]


class Saboteur:
    """Counts every store and upstream operation, and fails the Nth."""

    def __init__(self):
        self.left, self.struck = -1, False

    def due(self):
        self.left -= 1
        self.struck |= self.left == 0
        return self.left == 0

    def wrap(self, store):
        run = store.run

        async def failing(*arguments, **options):
            if self.due():
                raise StoreError("the disk is on fire")
            return await run(*arguments, **options)

        store.run = failing
        return store


@pytest.mark.parametrize("history", ["full", "append"])
def test_whichever_operation_fails_every_answered_turn_is_kept(start, provider, monkeypatch, history):
    monkeypatch.setattr("context_proxy.concurrency.tasks.FIRST_PAUSE", 0)
    saboteur = Saboteur()
    provider.answer = lambda _: error(500, "down") if saboteur.due() else Say("Understood.")
    provider.summarise = lambda seen: error(500, "down") if saboteur.due() else note_tags(seen)
    rig = start(wrap=saboteur.wrap, history=history, context_window=600)
    for nth in itertools.count(1):
        client, said = rig.client(f"talk-{nth}"), []
        saboteur.left, saboteur.struck = nth, False
        for number in range(4):
            question = user(f"#q{number}- {prose(number, 180)}")
            response = client.post([*(said if history == "full" else []), question], stream=number % 2 == 1)
            answered = response.status_code == 200 and not any("error" in event for event in events(response))
            assert answered or response.status_code in ((500,) if history == "full" else (200, 500, 503))
            said += [question, assistant("Understood.")] if answered else []
            rig.settle()
        saboteur.left = -1
        client.send([*(said if history == "full" else []), user("Last.")])
        assert rig.export(f"talk-{nth}") == [*said, user("Last."), assistant("Understood.")]
        assert not any(seen.tokens > 600 for seen in provider.seen)
        if not saboteur.struck:
            break
    assert nth > 20


def lock(rig):
    database = sqlite3.connect(rig.path, isolation_level=None)
    database.execute("BEGIN EXCLUSIVE")
    return database.close


def remove(rig):
    moved = rig.path.rename(rig.path.with_name("moved"))
    return lambda: moved.rename(rig.path)


def fill(rig):
    def limit(pages):
        def script():
            yield Query(f"PRAGMA max_page_count = {pages}")

        rig.run(rig.store.run(script, Access.WRITE))

    limit(1)
    return lambda: limit(2**30)


@pytest.mark.parametrize("break_store", [lock, remove, fill])
def test_with_the_store_down_a_whole_history_is_served_and_an_appended_turn_gets_503(start, monkeypatch, break_store):
    monkeypatch.setattr("context_proxy.store.sqlite._BUSY_MS", 100)
    rig = start()
    rig.client("appended").send([user("One.")])
    mend = break_store(rig)
    response = rig.client().send(LONG)
    assert (response.headers["x-context-action"], response.headers["x-context-warning"]) == (
        "compressed",
        "store_unavailable",
    )
    refused = rig.client("appended").post([user(prose(2, 1000))])
    assert (refused.status_code, refused.json()["error"]["code"]) == (503, "store_unavailable")
    mend()
    rig.client("appended").send([user("Three.")])
    rig.client().send([*LONG, assistant("Understood."), user("More.")])
    rig.restart()
    assert (len(rig.export("appended")), len(rig.export())) == (4, len(LONG) + 3)


def test_a_streamed_turn_is_committed_before_its_last_event(start, monkeypatch):
    committing, go_on = threading.Event(), threading.Event()

    async def held(*arguments):
        committing.set()
        await asyncio.to_thread(go_on.wait)
        return await write_commit(*arguments)

    monkeypatch.setattr("context_proxy.store.turns.write_commit", held)
    client, received = start().client(), []
    with ThreadPoolExecutor(1) as pool, client.http.stream(**client.request([user("Hello.")], stream=True)) as response:
        reading = pool.submit(lambda: [received.append(line) for line in response.iter_lines()])
        eventually(lambda: committing.is_set() and any('"stop"' in line for line in received))
        early = "data: [DONE]" in received
        go_on.set()
        reading.result()
    assert (early, "data: [DONE]" in received) == (False, True)


@pytest.mark.parametrize(("protocol", "finish"), [("chat", '"stop"'), ("messages", '"end_turn"')])
def test_a_turn_is_stored_when_the_client_hangs_up_after_the_model_finished(start, provider, protocol, finish):
    *all_but_the_closing_event, _ = replies.events(protocol, replies.whole(protocol, Say("All done."), 9))
    provider.answer = lambda _: Raw(200, [*all_but_the_closing_event, *[b": waiting\n\n"] * 30_000])
    rig = start()
    client = rig.client(protocol=protocol)
    with client.http.stream(**client.request([user("Hello.")], stream=True)) as response:
        assert any(finish in line for line in response.iter_lines())
    eventually(lambda: provider.last.abandoned)
    rig.settle()
    question, reply = rig.export()
    assert (question, "All done." in str(reply["content"])) == (user("Hello."), True)


def test_a_backup_restored_under_a_running_proxy_replaces_what_it_remembers(start, provider, store_url):
    rig = start({"store": store_url}, history="append")
    rig.client().send([user("One.")])
    restore = back_up(store_url)
    rig.client().send([user("Two.")])
    restore()
    rig.client().send([user("Two.")])  # the same words, which the proxy has in memory and the store has lost
    expected = [user("One."), assistant("Understood."), user("Two.")]
    assert provider.last.body["messages"] == expected
    rig.restart()
    assert rig.export() == [*expected, assistant("Understood.")]
    assert [row["messages"] for row in rig.ledger()] == [1, 3]


def test_sigkill_under_load_loses_no_answered_turn(provider, tmp_path):
    settings, answered = settings_for(provider, f"sqlite:///{tmp_path}/store.db"), [[] for _ in range(8)]

    def talk(url, number):
        client = Client(http_client(url), f"talk-{number}", history="append", stream=number % 2 == 1)
        with suppress(httpx.TransportError):
            for turn in itertools.count():
                client.send([question := user(f"{turn} {prose(turn, 100)}")])
                answered[number] += [question, assistant("Understood.")]

    with ProxyProcess(tmp_path, settings) as proxy, ThreadPoolExecutor(8) as pool:
        talks = [pool.submit(talk, proxy.url, number) for number in range(8)]
        try:
            eventually(lambda: min(map(len, answered)) >= 40, 60)
        finally:
            proxy.kill()
        assert [talk.result() for talk in talks] == [None] * 8
    with ProxyProcess(tmp_path, settings) as proxy:
        for number, expected in enumerate(answered):
            stored = http_client(proxy.url).get(f"/context/conversations/talk-{number}/export").json()["messages"]
            assert stored[: len(expected)] == expected
            assert len(stored) - len(expected) in (0, 2)


def test_sigterm_drains_a_stream_and_stores_it(provider, tmp_path):
    provider.answer = lambda _: Say("word " * 50, pace=0.02)
    with ProxyProcess(tmp_path, settings_for(provider, f"sqlite:///{tmp_path}/store.db")) as proxy:
        client = Client(http_client(proxy.url))
        with client.http.stream(**client.request([user("Go.")], stream=True)) as response:
            proxy.process.terminate()
            assert response.read().endswith(b"data: [DONE]\n\n")
        proxy.process.wait(20)
    assert (b"word " * 50) in (tmp_path / "store.db").read_bytes()
    assert "Traceback" not in proxy.log


def test_no_failure_of_the_store_goes_without_a_warning_and_a_counter(start, provider, caplog):
    provider.embed, saboteur = lambda texts: [[1.0, len(text)] for text in texts], Saboteur()
    routes, recall = [{"name": "embedder"}], {"embedding_route": "embedder"}
    rig = start(wrap=saboteur.wrap, routes=routes, recall=recall, context_window=1200)
    for nth in itertools.count(1):
        caplog.clear()
        counted = rig.metric('troubles_total{kind="store_failure"')
        saboteur.left, saboteur.struck = nth, False
        client = rig.client(None)
        client.messages = turns(12, first=100 * nth)
        for question in ("One.", "Which river?"):
            client.say(question)
            rig.settle()
        if not saboteur.struck:
            break
        assert "the disk is on fire" in caplog.text, nth
        assert rig.metric('troubles_total{kind="store_failure"') > counted
    assert nth > 15
