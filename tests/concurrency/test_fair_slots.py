"""Whose call gets the summariser next."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from context_proxy.concurrency.tasks import FairSlots
from testbed.process import eventually
from testbed.provider import Provider, note_tags
from tests.support.clients import turns, user


def order_of(claims, *, slots=1, cancel=()):
    """The order in which calls that come together get a slot."""
    served = []

    async def call(shared, name):
        async with shared.hold(*claims[name]):
            served.append(name)
            await asyncio.sleep(0.001)

    async def run():
        shared = FairSlots(slots)
        tasks = {name: asyncio.create_task(call(shared, name)) for name in claims}
        await asyncio.sleep(0)
        for name in cancel:
            tasks[name].cancel()
        await asyncio.wait(tasks.values(), timeout=10)

    asyncio.run(run())
    return " ".join(served)


def by_tenant(names):
    return {name: (name[0],) for name in names.split()}


def test_tenants_take_turns():
    assert order_of(by_tenant("a1 a2 a3 a4 b1 b2 c1")) == "a1 a2 b1 c1 a3 b2 a4"


def test_a_cancelled_call_leaves_its_slot_or_its_place_in_the_queue():
    assert order_of(by_tenant("a1 a2 a3 a4"), cancel=["a1", "a2"]) == "a1 a3 a4"


def test_an_awaited_call_goes_before_background_work_that_is_not_overdue(monkeypatch):
    claims = by_tenant("a1 b1") | {"a2": ("a", lambda: True)}
    assert order_of(claims) == "a1 a2 b1"
    monkeypatch.setattr("context_proxy.concurrency.tasks._OVERDUE_SECONDS", 0)
    assert order_of(claims) == "a1 b1 a2"


@pytest.fixture
def summariser():
    with Provider(window=2000) as provider:
        yield provider


def test_a_background_job_moves_up_when_a_request_starts_to_wait_for_it(summariser, start):
    gate, order = threading.Event(), []

    def held_back(seen):
        order.append("late" if "#late-" in seen.text else "other")
        gate.wait(10)
        return note_tags(seen)

    summariser.summarise = held_back
    routes = [
        {"name": "hasty", "context_window": 2000, "summary": {"route": "small", "wait_seconds": 0}},
        {"name": "small", "context_window": 2000, "api_base": summariser.url},
    ]
    rig = start({"server": {"summary_concurrency": 1}}, routes, summary={"route": "small"})
    late = [message | {"content": f"#late- {message['content']}"} for message in [*turns(30), user("Next.")]]

    def send(name, model, messages):
        body = {"model": model, "messages": messages}
        reply = rig.http.post("/v1/chat/completions", json=body, headers={"x-conversation-id": name})
        return reply.headers["x-context-action"]

    for number in range(3):
        assert send(f"other-{number}", "hasty", [*turns(30), user("Next.")]) == "degraded"
    assert send("late", "hasty", late) == "degraded"
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(send, "late", "chat", late)
        eventually(lambda: rig.engine._services.summaries._awaited)
        gate.set()
        assert waiting.result() == "compressed"
    assert order[:2] == ["other", "late"]
