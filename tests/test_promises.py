"""The promises, and the kinds of fault that apply to every protocol: native, and bridged to a chat upstream."""

import json
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest

from testbed.process import eventually
from testbed.prompts import broken_pairs, lines_of
from testbed.provider import Raw, error, note_tags
from testbed.replies import Say
from tests.support.clients import MARKER, PATHS, assistant, call, events, prose, result, system, turns, user
from tests.support.programs import free_port

WAYS = ["chat", "responses", "messages", "chat bridged", "responses bridged", "messages bridged"]


class Way:
    def __init__(self, name, start):
        self.protocol, self.bridged, self._start = name.split()[0], "bridged" in name, start

    def start(self, routes=(), **route):
        transport = {"protocols": ["chat"], "transport": "litellm" if self.protocol == "chat" else "auto"}
        shared = transport if self.bridged else {}
        self.rig = self._start(routes=[{**shared, **other} for other in routes], **shared, **route)
        return self.client()

    def client(self, name="talk", **options):
        return self.rig.client(name, self.protocol, **options)

    def stored(self, name="talk", **headers):
        items = self.rig.export(name, **headers)
        return lines_of(self.protocol, {"messages": items, "input": items})


@pytest.fixture(params=WAYS)
def way(request, start):
    return Way(request.param, start)


def action(response):
    return response.headers["x-context-action"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_long_conversation_fits_and_every_message_is_forwarded_or_summarised(way, provider, stream):
    client = way.start(recall={"max_tokens": 0})
    client.messages = [system("Be brief.")]
    for number in range(24):
        response = client.say(f"#u{number}- {prose(number, 150)}", stream=stream)
        assert all(f"#u{earlier}-" in provider.last.text for earlier in range(number + 1))
    assert action(response) == "compressed"
    assert (
        int(response.headers["x-context-forwarded-tokens"]) < 2000 < int(response.headers["x-context-original-tokens"])
    )
    assert not any(seen.refused for seen in provider.seen)
    assert provider.last.text.count(MARKER) == 1
    assert provider.last.text.startswith("Be brief.")
    assert not any(seen.body.get("stream") for seen in provider.summaries)
    assert [line.text for line in way.stored() if line.role != "system"] == [m["content"] for m in client.messages[1:]]


def test_each_span_is_summarised_once_and_summaries_survive_a_restart(way, provider):
    client = way.start()
    client.messages = turns(30)
    client.say("First question.")
    way.rig.settle()
    leaves = "".join(seen.text for seen in provider.summaries if "USER:" in seen.text)
    assert [leaves.count(f"#u{number}-") for number in range(20)] == [1] * 20
    calls, summary = len(provider.summaries), provider.last.lines[0].text
    way.rig.restart()
    assert action(client.say("Second question.")) == "compressed"
    assert (len(provider.summaries), provider.last.lines[0].text) == (calls, summary)


def test_a_call_and_its_parallel_results_stay_together(way, provider):
    client, history = way.start(), []
    for number in range(12):
        ids = [f"c{number}_{part}" for part in range(3)]
        history += [user(f"Task {number}"), call(*ids), *(result(i, prose(i, 70)) for i in ids)]
        client.send(history)
        history.append(assistant("Understood."))
    assert MARKER in provider.last.text
    assert not any(seen.refused for seen in provider.seen)


def test_old_steps_of_one_long_turn_are_folded_and_its_question_stays(way, provider):
    steps = [message for n in range(200) for message in (call(f"c{n}"), result(f"c{n}", f"#r{n}- {prose(n, 10)}"))]
    way.start().send([user("Audit every file, carefully."), *steps])
    said = [line for line in provider.last.lines if line.role != "system"]
    assert said[0].role == "user"
    assert said[0].text.endswith("Audit every file, carefully.")
    assert said[-1].text.startswith("#r199-")
    assert any("#r0-" in seen.text for seen in provider.summaries)


@pytest.mark.parametrize("place", ["result", "arguments", "older message"])
def test_a_giant_is_clipped_around_a_note_and_stored_whole(way, provider, place):
    giant = f"OPENING {prose(1, 6000)} CLOSING"
    history = {
        "result": [user("Read it."), call("c"), result("c", giant)],
        "arguments": [user("Write it."), call("c", arguments={"text": giant}), result("c", "Done.")],
        "older message": [user(giant), assistant("Got it."), user("Thanks.")],
    }[place]
    way.start().send(history)
    assert all(piece in provider.last.text for piece in ("OPENING", "characters left out", "CLOSING"))
    assert all(json.loads(line.arguments) for line in provider.last.lines if line.calls)
    assert any(giant in line.text + line.arguments for line in way.stored())


def test_what_cannot_fit_gets_400_with_the_numbers_and_no_provider_call(way, provider):
    response = way.start().post([system(prose(1, 1200)), *turns(20), user(prose(2, 1200))])
    assert response.status_code == 400
    assert response.json()["error"]["code"] == "context_length_exceeded"
    assert "window of 2000 tokens" in response.json()["error"]["message"]
    assert (response.json().get("type") == "error") == (way.protocol == "messages")
    assert provider.seen == []


def test_the_prefix_changes_only_at_a_compression_and_those_are_rare(way, provider):
    client = way.start(recall={"max_tokens": 0})
    client.messages = turns(30)
    for number in range(30):
        client.say(prose(number, 60))
    changed = [old.lines != new.lines[: len(old.lines)] for old, new in pairwise(provider.chats)]
    assert changed == [row["compression"] for row in way.rig.ledger()][1:]
    assert 1 <= sum(changed) <= 3


def test_what_follows_the_summary_starts_with_a_user_and_alternates(way, provider):
    way.start().send([*turns(40), user("Next?")])
    roles = [line.role for line in provider.last.lines]
    assert roles == ["system", *["user", "assistant"] * (len(roles) // 2 - 1), "user"]


def test_a_fact_from_the_third_turn_is_recalled_many_compressions_later(way, provider):
    client = way.start()
    client.messages = [*turns(2), user("#key- The locker code is 90417."), assistant("Noted.")]
    for batch in range(6):
        client.messages += turns(15, first=100 * batch + 10)
        client.say("Go on.")
    client.say("Which code opens the locker?")
    assert "#key-" in provider.last.lines[0].text
    assert "<<< USER\n#key- The locker code is 90417." in provider.last.lines[-1].text
    assert provider.last.lines[-1].text.endswith("Which code opens the locker?")


@pytest.mark.parametrize("change", ["edit", "delete"])
def test_a_changed_message_leaves_no_trace(way, provider, change):
    client, secret = way.start(), [user("#secret- The vault word is tangerine."), assistant("Noted.")]
    client.send([*turns(2), *secret, *turns(30, first=2), user("What is the vault word?")])
    assert "tangerine" in provider.last.text
    instead = [user("The vault word is plum."), assistant("Noted.")] if change == "edit" else []
    client.send([*turns(2), *instead, *turns(30, first=2), user("What is the vault word?")])
    assert "tangerine" not in provider.last.text
    assert "#secret-" not in provider.last.text


def test_a_failing_summariser_degrades_the_request_and_it_heals(way, provider, monkeypatch):
    monkeypatch.setattr("context_proxy.concurrency.tasks.FIRST_PAUSE", 0.01)
    client = way.start()
    provider.summarise = lambda _: error(500, "boiler exploded")
    client.messages = turns(30)
    assert action(client.say("One.")) == "degraded"
    assert MARKER in provider.last.text
    assert "#u0-" in provider.last.text
    assert "boiler" not in provider.last.text
    provider.summarise = note_tags
    eventually(lambda: action(client.post([*client.messages, user("Two.")])) == "compressed")
    assert "Notes on #u0- #a0- #u1-" in provider.last.text


def test_a_smaller_real_window_is_learned_and_remembered(way, provider):
    client = way.start(context_window=50_000)
    assert action(client.send([*turns(40), user("Hello?")])) == "compressed"
    way.client("other").send([*turns(40, first=50), user("Hello?")], stream=True)
    assert sum(seen.refused for seen in provider.seen) == 1


def test_a_rate_limit_is_passed_on_and_is_no_overflow(way, provider):
    provider.answer = lambda _: error(429, "Request too large on tokens per min (TPM)", retry_after="7")
    response = way.start().post([*turns(3), user("Hello?")])
    assert (response.status_code, response.headers["retry-after"]) == (429, "7")
    assert "tokens per min" in response.json()["error"]["message"]
    assert len(provider.seen) == 1


def test_a_fallback_is_planned_again_for_its_own_window(way, provider):
    provider.window = None
    provider.answer = lambda seen: error(503, "down") if seen.body["model"] == "mock" else Say("Spare here.")
    client = way.start(routes=[{"name": "spare", "context_window": 900}], fallbacks=["spare"], context_window=9000)
    assert "Spare here." in client.send([*turns(20), user("Hello?")]).text
    first, second = provider.chats
    assert second.tokens < 900 < first.tokens


def test_max_tokens_as_large_as_the_window_is_lowered_and_not_refused(way, provider):
    client = way.start()
    client.send([user("hi")], max_tokens=2000)
    client.send([*turns(30), user("hi")], max_tokens=2000)
    assert all(1000 <= seen.max_tokens < 2000 and not seen.refused for seen in provider.chats)


def test_tool_definitions_come_out_of_the_budget(way, provider):
    schema = {"type": "object", "properties": {}}
    functions = [{"name": f"tool_{n}", "description": prose(n, 5), "parameters": schema} for n in range(40)]
    tools = {
        "chat": [{"type": "function", "function": function} for function in functions],
        "responses": [{"type": "function", **function} for function in functions],
        "messages": [{"name": f["name"], "description": f["description"], "input_schema": schema} for f in functions],
    }[way.protocol]
    provider.window = 3000
    client = way.start(context_window=3000, tools={"max_tokens": 3000})
    assert action(client.send([*turns(20), user("Go.")], tools=tools)) == "compressed"
    assert len(provider.last.body["tools"]) == 40 + 1  # the recall tool
    assert not any(seen.refused for seen in provider.seen)


def test_streamed_tool_calls_are_stored_whole(way, provider):
    provider.answer = lambda _: Say("Let me look.", [("c1", "look", {"at": "a b c"}), ("c2", "look", {"at": "é 😀"})])
    client = way.start()
    client.send([user("Look twice.")], stream=True)
    reply = way.stored()[-1]
    assert (reply.text, reply.calls) == ("Let me look.", ["c1", "c2"])
    provider.answer = lambda _: Say("Seen.")
    way.client(history="append").send([result("c1", "one"), result("c2", "two")])
    assert not broken_pairs(provider.last.lines)
    assert "a b c" in provider.last.text


def test_concurrent_appended_turns_are_stored_once_in_pairs(way, provider):
    provider.answer = lambda seen: Say(f"Re {seen.lines[-1].text}", delay=0.005)
    client = way.start()
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda number: client.send([user(f"q{number}")]), range(16)))
    texts = [line.text for line in way.stored()]
    assert sorted(texts[::2]) == sorted(f"q{number}" for number in range(16))
    assert texts[1::2] == [f"Re {question}" for question in texts[::2]]


def test_a_turn_retried_after_a_500_is_stored_once(way, provider):
    client = way.start()
    client.send([user("One.")])
    provider.answer = lambda _: error(500, "oops")
    assert client.post([user("Two.")]).status_code == 500
    provider.answer = lambda _: Say("Fine.")
    client.send([user("Two.")])
    assert [line.text for line in way.stored()] == ["One.", "Understood.", "Two.", "Fine."]


def test_a_client_that_leaves_mid_stream_closes_the_upstream_and_frees_the_conversation(way, provider):
    client = way.start()
    client.send([user("One.")])
    provider.answer = lambda _: Say("word " * 2000, pace=0.01)
    with client.http.stream(**client.request([user("Two.")], stream=True)) as response:
        next(line for line in response.iter_lines() if "word" in line)
    eventually(lambda: provider.last.abandoned)
    provider.answer = lambda _: Say("Fine.")
    client.send([user("Three.")])
    assert [line.text for line in way.stored()] == ["One.", "Understood.", "Three.", "Fine."]


@pytest.mark.parametrize("abort", [False, True])
def test_a_broken_stream_ends_in_an_error_event_with_no_retry(way, provider, abort):
    provider.answer = lambda _: Say("one two three four five six seven", stop_after=6, abort=abort, pace=0.005)
    response = way.start(routes=[{"name": "spare"}], fallbacks=["spare"]).send([user("Go.")], stream=True)
    assert "error" in events(response)[-1]
    assert not any(
        end in response.text for end in ('"stop"', "[DONE]", "message_stop", "end_turn", "response.completed")
    )
    assert len(provider.seen) == 1
    assert way.rig.conversations() == []


def test_odd_text_is_forwarded_stored_and_searched_as_text(way, provider):
    odd = 'zebra \0 NEAR("x" *) AND <|endoftext|> \u2028 ' + ("" if way.bridged else "\ud83d")
    way.start().send([user(odd), assistant("Noted."), *turns(30), user(f"Again: {odd}")])
    assert provider.last.lines[-1].text.count(odd) == 2
    assert way.stored()[0].text == odd


@pytest.mark.parametrize(
    ("body", "named"),
    [
        (b'{"model": "chat", ', "not valid JSON"),
        (b'{"model": "\xff"}', "UTF-8"),
        (b"[]", "JSON object"),
        (b'{"model": "chat"}', "'FIELD' is required"),
        (b'{"model": "chat", "FIELD": []}', "'FIELD' must be"),
        (b'{"model": "chat", "FIELD": [3]}', "'FIELD[0]' must be an object"),
        (b'{"model": "chat", "FIELD": [{"content": "x"}]}', "'FIELD[0]' is not a valid message"),
        (b'{"FIELD": [{"role": "user", "content": "x"}]}', "'model' is required"),
        (b'{"model": "chat", "FIELD": [{"role": "user", "content": %b}]}' % (b"[" * 300 + b"]" * 300), "nested"),
        (b'{"model": "chat", "x": ' + b"[" * 100_000, "nested"),
    ],
    ids=range(10),
)
@pytest.mark.parametrize("protocol", PATHS)
def test_a_bad_body_gets_400_that_names_the_cause(start, provider, protocol, body, named):
    field = "input" if protocol == "responses" else "messages"
    response = start().http.post(PATHS[protocol], content=body.replace(b"FIELD", field.encode()))
    assert response.status_code == 400
    assert named.replace("FIELD", field) in response.json()["error"]["message"]
    assert (response.json().get("type") == "error") == (protocol == "messages")
    assert provider.seen == []


def test_the_clients_json_never_steers_the_transport(way, provider):
    elsewhere = f"{provider.url}/elsewhere"
    steering = {"api_base": elsewhere, "base_url": elsewhere, "mock_response": "forged", "api_key": "mine"}
    steering |= {"extra_body": {"model": "dear"}, "extra_headers": {"x-evil": "1"}, "fallbacks": ["dear"]}
    response = way.start().send([user("Hello.")], **steering)
    assert "Understood." in response.text
    assert (provider.last.body["model"], provider.last.headers["authorization"]) == ("mock", "Bearer provider-secret")
    assert "x-evil" not in provider.last.headers
    assert ("mock_response" in response.headers.get("x-context-ignored", "")) == way.bridged


def test_a_key_that_the_provider_quotes_never_reaches_the_client(way, provider, caplog):
    provider.answer = lambda _: error(401, "Incorrect API key: provider-secret")
    response = way.start().post([user("Hello.")])
    assert response.status_code == 401
    assert "Incorrect API key" in response.text
    assert "provider-secret" not in response.text + caplog.text


def test_an_unreachable_or_silent_provider_gets_502_or_504(way, provider):
    provider.answer = lambda _: Raw(200, {}, delay=30)
    client = way.start(
        routes=[{"name": "gone", "api_base": f"http://127.0.0.1:{free_port()}/v1", "context_window": 900}], timeout=0.3
    )
    assert client.post([user("Hello.")]).status_code == 504
    assert way.client(model="gone").post([user("Hello.")]).status_code == 502
