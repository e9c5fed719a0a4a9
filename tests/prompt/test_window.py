"""`compression.max_tokens` only saves money, and what an agent has loaded or not yet read stays."""

import base64
import json
import random

import pytest

from tests.support.clients import MARKER, PATHS, assistant, call, prose, result, system, turns, user

WIDE = {"context_window": 60_000, "compression": {"max_tokens": 3000}}


@pytest.fixture(autouse=True)
def wide(provider):
    provider.window = 60_000


def steps(count, words=120, first=0):
    return [one for n in range(first, first + count) for one in (call(f"c{n}"), result(f"c{n}", prose(n, words)))]


@pytest.mark.parametrize("rules", [100, 2200, 9000])
def test_the_history_gets_half_of_the_limit_whatever_the_instructions_take(start, provider, rules):
    rig = start(**WIDE, recall={"max_tokens": 0})
    client, forwarded = rig.client(), []
    client.messages = [system(prose(0, rules))]
    for number in range(30):
        forwarded.append(int(client.say(prose(number, 100)).headers["x-context-forwarded-tokens"]))
    most = max(3000, forwarded[0] - 100 + 1500)
    assert most - 350 < max(forwarded) <= most and MARKER in provider.last.text
    assert client.say("Thanks.").headers.get("x-context-warning") == (None if rules == 100 else "limit_passed")
    warnings = rig.metric('troubles_total{kind="limit_passed"')
    assert (warnings == 0) if rules == 100 else (0 < warnings < 10)


def test_a_message_above_the_limit_is_refused_only_by_the_window(start, provider):
    rig = start(**WIDE)
    rig.client().send([*turns(10), user(prose(1, 20_000))])
    assert prose(1, 20_000) in provider.last.text and "#u0-" in provider.last.text
    refusal = rig.client().post([user(prose(1, 70_000))]).json()["error"]
    assert refusal["code"] == "context_length_exceeded" and "a window of 60000" in refusal["message"]


@pytest.mark.parametrize("protocol", PATHS)
def test_no_result_is_cut_before_the_model_has_read_it(start, provider, protocol):
    chance, client = random.Random(protocol), start(**WIDE).client(protocol=protocol)
    history = [system(prose(0, 2000)), user("Mend the bridge.")]
    for step in range(16):
        fresh = [prose(step * 10 + n, chance.choice([50, 1200, 5000])) for n in range(chance.randint(1, 2))]
        ids = [f"c{step}x{n}" for n in range(len(fresh))]
        history += [call(*ids), *map(result, ids, fresh)]
        history += chance.choice([[], [user("Skip the docs.")], [system("It is noon.")]])
        response = client.send(history)
        assert all(text in provider.last.text for text in fresh) and "Mend the bridge." in provider.last.text
        assert int(response.headers["x-context-forwarded-tokens"]) < 4000 + sum(len(text.split()) for text in fresh)
        assert step < 6 or "Notes on" in provider.last.text


def test_a_result_above_the_window_is_cut_to_the_window_and_not_to_the_limit(start, provider):
    response = start(**WIDE).client().send([user("Read it."), call("c"), result("c", prose(1, 80_000))])
    assert 20_000 < int(response.headers["x-context-forwarded-tokens"]) < 60_000 and "left out" in provider.last.text


def tool(name, words=300):
    return {"name": name, "description": prose(name, words), "input_schema": {"type": "object"}, "defer_loading": True}


def loaded_by_a_client(name):
    reference = {"type": "tool_reference", "tool_name": name}
    search = {"type": "tool_use", "id": f"s-{name}", "name": "ToolSearch", "input": {"query": name}}
    return [assistant([search]), user([{"type": "tool_result", "tool_use_id": f"s-{name}", "content": [reference]}])]


def loaded_by_the_provider(name):
    found = {
        "type": "tool_search_tool_search_result",
        "tool_references": [{"type": "tool_reference", "tool_name": name}],
    }
    search = {"type": "server_tool_use", "id": f"srvtoolu_{name}", "name": "tool_search_tool_regex", "input": {}}
    outcome = {"type": "tool_search_tool_result", "tool_use_id": f"srvtoolu_{name}", "content": found}
    return [assistant([search, outcome, {"type": "text", "text": "Found."}]), user("Use it.")]


def loaded_in_responses(name):
    output = {"type": "tool_search_output", "call_id": f"s-{name}", "tools": [{**tool(name), "type": "function"}]}
    return [{"type": "tool_search_call", "call_id": f"s-{name}", "execution": "client", "arguments": {}}, output]


@pytest.mark.parametrize("pin", [{}, {"max_tokens": 0}])
@pytest.mark.parametrize(
    ("protocol", "load"),
    [("messages", loaded_by_a_client), ("messages", loaded_by_the_provider), ("responses", loaded_in_responses)],
)
def test_a_loaded_tool_stays_loaded_even_past_the_limit(start, provider, protocol, load, pin):
    provider.checks_pairs = protocol == "messages"  # it does not know a search's output for a result
    rig, field = start(**WIDE, pin=pin), "input" if protocol == "responses" else "messages"
    client, names = rig.client(protocol=protocol), [f"tracker_{n}" for n in range(8)]
    body = json.loads(client.request([user("Fix issue 7.")])["content"])
    body |= {"tools": list(map(tool, names))} if protocol == "messages" else {}
    for step in range(30):
        body[field] += load(names[step]) if step < len(names) else []
        body[field] += json.loads(client.request(steps(1, first=step))["content"])[field]
        rig.http.post(PATHS[protocol], json=body, headers=client.headers).raise_for_status()
        assert all(f'"{name}"' in json.dumps(provider.last.body[field]) for name in names[: step + 1])
    assert MARKER in provider.last.text
    assert sum(row["compression"] for row in rig.ledger()[12:]) < 12  # of 18 requests


@pytest.mark.parametrize(
    ("note", "lasts"),
    [
        ("[Truncated: showing lines 1-800 of 2400.]", False),
        ("Only a part of /app/stock.csv was shown. Read on from line 801.", False),
        ("From here on, never push to main.", True),
    ],
)
def test_a_note_on_one_step_goes_with_it(start, provider, note, lasts):
    reading = [call("r", arguments={"path": "/app/stock.csv"}), result("r", "Rows."), system(note)]
    start(**WIDE).client().send([user("Tidy the importer."), *reading, *steps(60)])
    assert (note in provider.last.text) is lasts


def test_recall_leaves_room_for_a_picture_as_the_model_counts_it(start, provider):
    size = (3000).to_bytes(4) + (2000).to_bytes(4)
    data = base64.b64encode(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + size + bytes(9)).decode()
    photo = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}
    client = start(model="openai/claude-opus-5", context_window=8192).client()
    response = client.send([*turns(150), user([{"type": "text", "text": "Which river and garden?"}, photo])])
    assert 4784 < int(response.headers["x-context-forwarded-tokens"]) <= 8192 - 1024
