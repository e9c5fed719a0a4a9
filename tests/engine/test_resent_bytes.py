"""Recognising a history by its bytes changes nothing but the work that is done."""

import asyncio
import json
import random
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from context_proxy.engine import resent_bytes
from context_proxy.engine.resent_bytes import Recogniser, parse_request
from context_proxy.errors import ProxyError
from context_proxy.protocols import ADAPTERS
from context_proxy.text import jsonio
from testbed.provider import error
from testbed.replies import Say
from tests.support.clients import PATHS, assistant, body_for, call, prose, result, system, turns, user
from tests.support.sdks import TOOLS

AWKWARD = ['"role":"user"', '"},{"role":"user","content":"', "\ud83d", "é\u2028\\", "1" * 25, "]}", ""]
STYLES = [{}, {"separators": (",", ":")}, {"indent": 1}, {"sort_keys": True}]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(resent_bytes, "BLOCK_BYTES", 300)


def histories(chance, steps):
    """What a client sends, step by step: it goes on, calls tools, regenerates, edits, and drops its oldest turns."""
    history = turns(3, first=chance.randrange(1000))
    for step in range(steps):
        kind = chance.choice(["go on"] * 5 + ["tool", "again", "edit", "drop"])
        text = f"#s{step}- {prose(step, chance.choice([3, 60]))} {chance.choice(AWKWARD)}"
        if kind == "tool":
            history += [user("Look."), call(f"c{step}"), result(f"c{step}", text)]
        elif kind == "again":
            history.pop()
        elif kind == "edit":
            place = chance.choice([place for place, message in enumerate(history) if message["role"] == "user"])
            history[place:] = [user(text)]
        else:
            if kind == "drop" and [message["role"] for message in history[:3]] == ["user", "assistant", "user"]:
                del history[:2]
            history += [user(text)]
        if history[-1]["role"] == "assistant":
            history.append(user("Go on."))
        yield [system(f"It is minute {step // 3}."), *history]
        history = [*history, assistant("Understood.")]


def spelt(protocol, messages, style, **extra):
    return json.dumps({**body_for(protocol, messages, **extra), "model": "chat"}, **style).encode()


@pytest.mark.parametrize("protocol", PATHS)
@pytest.mark.parametrize("window", [1500, 100_000], ids=["folded", "whole"])
def test_both_ways_give_the_same_prompt(start, provider, tmp_path, protocol, window):
    provider.window = None
    route = {"context_window": window, "recall": {"tool": "never"}}
    quick, full = (start({"store": f"sqlite:///{tmp_path}/{name}.db"}, **route) for name in ("quick", "full"))
    full.engine.recogniser.parse = lambda data, adapter, _: parse_request(data, adapter)
    parse, seen = quick.engine.recogniser.parse, Counter()

    async def counting(*arguments):
        request = await parse(*arguments)
        seen["recognised"] += len(getattr(request.items, "new", request.items)) < len(request.items)
        return request

    quick.engine.recogniser.parse = counting
    for seed in range(2):
        chance = random.Random(f"{protocol}{window}{seed}")
        style, headers = chance.choice(STYLES), {"x-conversation-id": "talk"} if seed else {}
        for messages in histories(chance, 14):
            got = []
            for rig in (quick, full):
                data = spelt(protocol, messages, style, tools=TOOLS[protocol])
                response = rig.http.post(PATHS[protocol], content=data, headers=headers).raise_for_status()
                got.append((provider.last.body, response.headers["x-context-original-tokens"]))
                rig.settle()
            assert got[0] == got[1]
    assert seen["recognised"] >= 7
    assert quick.export() != [] and len(quick.conversations()) == len(full.conversations())


def outcome(parsing):
    try:
        request = asyncio.run(parsing)
    except ProxyError as refusal:
        return refusal.message
    items = request.items
    fingerprints = getattr(items, "fingerprints", None) or jsonio.fingerprints(items)
    rest = {name: value for name, value in request.body.items() if name not in ("messages", "input")}
    return list(items), fingerprints, request.system_messages, request.offset, request.references, rest


@settings(max_examples=250)
@given(st.sampled_from(list(PATHS)), st.sampled_from(STYLES), st.data())
def test_a_body_that_is_changed_anywhere_is_read_as_if_nothing_were_known(protocol, style, data):
    adapter, recogniser = ADAPTERS[protocol], Recogniser(cache_bytes=0)
    messages = [system("Be brief."), *turns(5, words=20), user("Go on.")]
    known = spelt(protocol, messages, style)
    asyncio.run(recogniser.parse(known, adapter, "tenant"))
    place, cut = data.draw(st.integers(0, len(known))), data.draw(st.integers(0, 3))
    inserted = data.draw(st.sampled_from([b"", b" ", b"x", b'"', b",", b"]", b"{}", b",1", b"\xff", b'{"id":"a"},']))
    changed = known[:place] + inserted + known[place + cut :]
    assert outcome(recogniser.parse(changed, adapter, "tenant")) == outcome(parse_request(changed, adapter))


@pytest.mark.parametrize(
    "around",
    [
        b'{"model":"chat","metadata":[%b],"messages":[{"role":"user","content":"Other."}]}',
        b'{"model":"chat","messages":[%b],"messages":[{"role":"user","content":"Other."}]}',
        b'{"model":"chat","messages":[{"role":"assistant","content":"First."},%b]}',
        b'{"model":"chat","messages":[{"content":[%b],"role":"user"}]}',
        b'{"model":"chat","messages":[%b,7]}',
    ],
)
def test_known_bytes_in_another_place_are_not_taken_for_the_history(around):
    adapter, recogniser = ADAPTERS["chat"], Recogniser(cache_bytes=0)
    history = jsonio.dumps(turns(6))[1:-1]
    asyncio.run(recogniser.parse(b'{"model":"chat","messages":[%b]}' % history, adapter, "tenant"))
    data = around % history
    assert outcome(recogniser.parse(data, adapter, "tenant")) == outcome(parse_request(data, adapter))


def test_short_histories_neither_push_out_a_long_one_nor_take_its_room():
    recogniser = Recogniser(cache_bytes=0, large_cache_bytes=2**28)
    long = spelt("chat", turns(200), {})
    short = [spelt("chat", [user(f"{number} " * 200), user("Go on.")], {}) for number in range(2000)]

    async def are_known(bodies):
        requests = [await recogniser.parse(body, ADAPTERS["chat"], "tenant") for body in bodies]
        return [bool(request.items.known.data) for request in requests]

    asyncio.run(are_known([long, *short]))
    assert asyncio.run(are_known([long, short[-1], short[0]])) == [True, True, False]


def test_only_what_is_new_or_kept_is_parsed(start, provider, monkeypatch):
    provider.window = None
    client = start(context_window=1500, recall={"max_tokens": 0}).client()
    client.messages = [user([{"type": "image_url", "image_url": {"url": "data:," + "A" * 50_000}}]), *turns(200)[1:]]
    client.say("One.")
    sizes, loads = [], jsonio.loads
    monkeypatch.setattr(jsonio, "loads", lambda data: sizes.append(len(data)) or loads(data))
    client.say("Two.")
    assert 0 < sum(sizes) < 20_000 < len(json.dumps(client.messages)) // 5


def test_a_refusal_of_a_recognised_history_is_met(start, provider):
    provider.window = None
    client = start(context_window=100_000).client()
    picture = {"type": "image_url", "image_url": {"url": "data:," + "A" * 400}}
    client.messages = [one for _ in range(6) for one in (user([picture]), assistant("Seen."))]
    client.say("One.")
    provider.answer = lambda seen: (
        error(400, "Too many images in request: 6, maximum allowed: 4.")
        if json.dumps(seen.body).count("data:,") > 4
        else Say("Fine.")
    )
    client.say("Two.")
    assert [seen.refused for seen in provider.chats] == [False, True, False]


def test_tools_that_a_resent_item_defines_still_count(start, provider):
    provider.window = None
    rig = start(context_window=1500)
    history = body_for("responses", turns(30))["input"]
    history.insert(20, {"type": "additional_tools", "role": "developer", "tools": TOOLS["responses"]})
    for _ in range(2):
        history += [user("Go on.")]
        rig.http.post(PATHS["responses"], json={"model": "chat", "input": history}).raise_for_status()
        assert provider.last.body["tools"][-1]["name"] == "context_recall"
        history += [assistant("Understood.")]
