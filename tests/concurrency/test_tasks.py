"""Heavy work leaves the event loop. The `start` fixture checks that in every test; these drive each heavy path."""

import asyncio
import base64
import json
import sqlite3
import threading
from contextlib import closing
from itertools import repeat
from typing import NamedTuple

import orjson
import pytest

from context_proxy.concurrency.tasks import run_sized
from testbed.prompts import count
from testbed.replies import Say
from tests.support import loop_guard
from tests.support.clients import PATHS, assistant, call, prose, result, system, turns, user

GIANT = prose(1, 90_000)  # 600,000 characters
LONG = [*turns(6000, words=4), user("Next.")]


@pytest.fixture(autouse=True)
def no_window(provider):
    provider.window = None


def assert_never_blocked(rig):
    rig.settle()
    assert loop_guard.take_blocks() == []


def picture(megabytes):
    data = base64.b64encode(bytes(megabytes * 750_000)).decode()
    return user([{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}])


def select_giant():
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute("SELECT length(?)", [GIANT])


@pytest.mark.parametrize(
    ("name", "work"),
    [
        ("counting tokens", lambda: count.__wrapped__(GIANT)),
        ("parsing JSON", lambda: [json.loads("1") for _ in range(20_000)]),
        ("writing JSON", lambda: orjson.dumps([GIANT] * 30)),
        ("SQLite", select_giant),
    ],
)
def test_the_guard_sees_work_on_the_loop_and_not_in_a_thread(start, name, work):
    async def on_the_loop():
        work()

    rig = start()
    rig.run(asyncio.to_thread(work))
    assert loop_guard.take_blocks() == []
    rig.run(on_the_loop())
    (block,) = loop_guard.take_blocks()
    assert name in block


@pytest.mark.parametrize("name", ["talk", None])
def test_a_long_history_that_is_new_and_then_read_from_the_store(start, name):
    rig = start(context_window=1_000_000)
    rig.client(name).send(LONG)
    rig.restart()
    rig.client(name).send([*LONG, assistant("Understood."), user("More.")])
    assert [row["requests"] for row in rig.conversations()] == [2]
    assert_never_blocked(rig)


def test_a_turn_appended_to_a_long_history(start, provider):
    rig = start(context_window=1_000_000, history="append")
    rig.client().send(LONG)
    rig.client().send([user("More.")])
    assert len(provider.last.lines) == len(LONG) + 2
    assert_never_blocked(rig)


@pytest.mark.parametrize("protocol", PATHS)
def test_a_giant_message(start, provider, protocol):
    rig = start(context_window=1_000_000)
    rig.client(protocol=protocol).send([user(GIANT)])
    assert provider.last.text == GIANT
    assert_never_blocked(rig)


@pytest.mark.parametrize("stream", [False, True])
def test_a_giant_reply(start, provider, stream):
    reply = GIANT.replace(" ", "-")  # the mock streams a word at a time
    provider.answer = lambda _: Say(reply)
    rig = start(context_window=1_000_000)
    rig.client().send([user("Go on at length.")], stream=stream)
    assert rig.export()[-1]["content"] == reply
    assert_never_blocked(rig)


def test_a_giant_system_prompt(start, provider):
    rig = start(context_window=1_000_000)
    rig.client().send([system(GIANT), user("Hello.")])
    assert provider.last.lines[0].text == GIANT
    assert_never_blocked(rig)


def test_giant_tools(start, provider):
    tools = [{"type": "function", "function": {"name": f"t{n}", "description": prose(n, 300)}} for n in range(300)]
    rig = start(context_window=1_000_000)
    rig.client().send([user("Hello.")], tools=tools)
    assert provider.last.body["tools"] == tools
    assert_never_blocked(rig)


def test_a_body_of_many_megabytes(start, provider):
    rig = start()
    rig.client().send([picture(12)])
    assert provider.last.lines[0].images == 1
    assert_never_blocked(rig)


def test_compressing_a_long_run_of_tool_steps(start):
    steps = [message for n in range(1200) for message in (call(f"c{n}"), result(f"c{n}", prose(n, 220)))]
    rig = start(context_window=200_000)
    assert rig.client().send([user("Run it."), *steps]).headers["x-context-action"] == "compressed"
    assert_never_blocked(rig)


def test_clipping_a_giant_tool_result(start, provider):
    rig = start(context_window=60_000)
    rig.client().send([user("Read it."), call("c"), result("c", GIANT)])
    assert 0 < len(provider.last.lines[-1].text) < len(GIANT)
    assert_never_blocked(rig)


def test_summarising_a_giant_message(start, provider):
    rig = start(context_window=30_000)
    rig.client().send([user(f"#giant- {GIANT}"), assistant("Read."), user("Thanks.")])
    assert "#giant-" in provider.last.lines[0].text
    assert_never_blocked(rig)


def test_folding_and_indexing_a_long_history(start, provider):
    rig = start(context_window=30_000)
    history = [user("The zeppelin departs at dawn."), assistant("Noted."), *LONG[:-1], user("Zeppelin time?")]
    assert rig.client().send(history).headers["x-context-action"] == "compressed"
    assert "departs at dawn" in provider.last.lines[-1].text
    assert_never_blocked(rig)


def test_export_and_explanation_of_a_long_history(start):
    rig = start(context_window=1_000_000)
    rig.client().send(LONG)
    rig.restart()
    assert len(rig.export()) == len(LONG) + 1
    assert rig.http.get("/context/conversations/talk/requests/1?q=u5999-").json()["total"] == 1
    assert_never_blocked(rig)


class Stored(NamedTuple):
    payload: bytes


SHORT, BULKY = Stored(b"x" * 100), Stored(b"x" * 3_000_000)


@pytest.mark.parametrize(
    ("depth", "light", "heavy"),
    [
        ("scans", [BULKY] * 1500, range(2500)),
        ("scans", BULKY.payload, 20_000_000),
        ("parses", GIANT, BULKY),
        ("parses", [SHORT] * 150, [SHORT] * 250),
        ("parses", (1_500_000, [SHORT]), (1_500_000, [GIANT, GIANT])),
        ("analyses", [user(GIANT)] * 40, (20_000, range(40))),
        ("analyses", {SHORT}, repeat(SHORT)),
        ("analyses", SHORT.payload, GIANT),
    ],
    ids=lambda value: value if value in ("scans", "parses", "analyses") else "",
)
def test_work_gets_a_thread_by_how_much_it_reads_and_how_closely(depth, light, heavy):
    def has_a_thread(data):
        return asyncio.run(run_sized(threading.get_ident, **{depth: data})) != threading.get_ident()

    assert (has_a_thread(light), has_a_thread(heavy)) == (False, True)


def test_huge_json_is_worked_on_one_piece_at_a_time():
    async def play():
        has_started, may_end = threading.Event(), threading.Event()
        first = asyncio.create_task(run_sized(may_end.wait, parses=2**25))
        second = asyncio.create_task(run_sized(has_started.set, parses=2**25))
        await asyncio.sleep(0)
        has_overtaken = await run_sized(lambda: has_started.wait(0.1), parses=2**22)
        may_end.set()
        await asyncio.gather(first, second)
        assert not has_overtaken

    asyncio.run(play())
