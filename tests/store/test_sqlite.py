"""What waits for what."""

import asyncio
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

from context_proxy.store.driver import Access, Query
from testbed.process import eventually
from tests.support.clients import user


@contextmanager
def held_up(rig, *kinds):
    """Each of these kinds of read is busy meanwhile."""
    gate, released = threading.Event(), []

    def slow():
        released.append(gate.wait(10))
        yield Query("SELECT 1")

    async def begin():
        return asyncio.gather(*(rig.store.run(slow, access) for access in kinds))

    reads = rig.run(begin())
    yield
    gate.set()
    rig.run(asyncio.wait_for(reads, 10))
    assert all(released)


def test_turns_reports_and_long_loads_do_not_wait_for_each_other(start, monkeypatch):
    rig = start(history="append")
    rig.client().send([user("Hello.")])
    rig.restart()
    with held_up(rig, Access.SCAN, Access.LOAD):
        rig.client().send([user("Again.")])
    with held_up(rig, Access.READ, Access.LOAD):
        assert len(rig.http.get("/context/conversations?search=hello").json()["data"]) == 1
        rig.http.get("/context/usage").raise_for_status()
    monkeypatch.setattr("context_proxy.store.turns._LONG_LOAD_MESSAGES", 2)
    rig.restart()
    # A turn's small reads go to their thread whenever a write is queued, so that one cannot be held up here.
    kinds, run = [], rig.store.run
    monkeypatch.setattr(rig.store, "run", lambda work, kind, **how: kinds.append(kind) or run(work, kind, **how))
    with held_up(rig, Access.SCAN):
        rig.client().send([user("Once more.")])
    assert Access.LOAD in kinds


@contextmanager
def long_read(rig):
    """It keeps the state in which it began, so the log cannot be emptied meanwhile."""
    with closing(sqlite3.connect(rig.path)) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT count(*) FROM cp_messages").fetchall()
        yield


def holds_the_secret(rig):
    return any(b"The secret." in file.read_bytes() for file in rig.path.parent.glob(f"{rig.path.name}*"))


def test_a_delete_waits_for_a_long_read_and_turns_do_not(start, monkeypatch):
    monkeypatch.setattr("context_proxy.store.sqlite._BUSY_MS", 20_000)
    rig = start()
    rig.client("gone").say("The secret.")
    with ThreadPoolExecutor(1) as pool:
        with long_read(rig):
            deleting = pool.submit(rig.http.delete, "/context/conversations/gone")
            eventually(lambda: not rig.conversations())
            assert "x-context-warning" not in rig.client().say("Meanwhile.").headers
            assert not deleting.done()
        assert deleting.result().status_code == 200
    assert not holds_the_secret(rig)


def test_deleted_text_leaves_the_files_after_a_read_that_the_delete_could_not_wait_for(start, monkeypatch):
    rig = start()
    monkeypatch.setattr("context_proxy.store.sqlite._BUSY_MS", 10)
    rig.client("gone").say("The secret.")
    with long_read(rig):
        rig.http.delete("/context/conversations/gone").raise_for_status()
    eventually(lambda: not holds_the_secret(rig))


@pytest.mark.parametrize(
    ("name", "history", "first", "steady"), [("talk", "full", 2, 2), (None, "full", 2, 2), ("talk", "append", 4, 3)]
)
def test_a_turn_makes_one_read_and_its_commit_unless_it_takes_a_lease(start, monkeypatch, name, history, first, steady):
    monkeypatch.setattr("context_proxy.store.retention.WATCH_SECONDS", 3600)  # its query belongs to no turn
    rig, operations = start(history=history), []
    rig.client("warm-up").say("Hello.")
    run, client = rig.store.run, rig.client(name)
    monkeypatch.setattr(rig.store, "run", lambda *job, **options: operations.append(job) or run(*job, **options))
    for text, expected in (("One.", first), ("Two.", steady)):
        operations.clear()
        client.say(text)
        assert sum(script.func.__name__ != "read_limits" for script, *_ in operations) == expected
