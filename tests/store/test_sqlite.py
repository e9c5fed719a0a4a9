"""Which reads wait for which."""

import asyncio
import threading
from contextlib import contextmanager

from context_proxy.store.scripts import Access, Query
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
    monkeypatch.setattr("context_proxy.store.sql._LONG_LOAD_MESSAGES", 2)
    rig.restart()
    with held_up(rig, Access.READ, Access.SCAN):
        rig.client().send([user("Once more.")])
