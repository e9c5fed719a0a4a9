"""Tools on demand, between the real SDKs and a scripted model."""

import json
import random
from itertools import pairwise

import pytest

from context_proxy.protocols.functions import functions_in, problem_with
from testbed import caches
from testbed.billing import Books
from testbed.prompts import count
from testbed.replies import Say
from tests.support.clients import PATHS, assistant, call, prose, result, system, turns, user
from tests.support.sdks import SdkAgent

LOADER, WINDOW = "context_tools", 8000
HARBOUR = {"type": "object", "properties": {"harbour": {"type": "string"}}, "required": ["harbour"]}
USEFUL = {
    "book_ferry": "Books a crossing to an island.",
    "get_weather": "The forecast for a town: rain, wind and temperature.",
    "send_invoice": "Bills a customer by email.",
}

every_protocol = pytest.mark.parametrize("protocol", PATHS)
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def function(protocol, name, description, schema=HARBOUR):
    if protocol == "messages":
        return {"name": name, "description": description, "input_schema": schema}
    fields = {"name": name, "description": description, "parameters": schema}
    return {"type": "function", **({"function": fields} if protocol == "chat" else fields)}


def many(protocol="chat", number=120):
    tools = [function(protocol, f"tracker_{n}", prose(n, 60)) for n in range(number)]
    for place, (name, description) in enumerate(USEFUL.items(), 1):
        tools.insert(place * number // 4, function(protocol, name, description))
    return tools


def names(seen):
    return [one.name for one in functions_in(seen.body["tools"])]


def script(provider, *given):
    left = list(given)
    provider.answer = lambda _: left.pop(0) if len(left) > 1 else left[0]


def ask_for(query, call_id="own1"):
    return call_id, LOADER, {"query": query}


FERRY = "c1", "book_ferry", {"harbour": "Oban"}


@pytest.fixture
def rig(start, provider):
    provider.window = WINDOW
    return start(context_window=WINDOW)


@every_protocol
@both_ways
@pytest.mark.parametrize("query", ["book_ferry", "a crossing by boat", "get_weather, book_ferry"])
def test_the_model_loads_a_tool_and_the_client_sees_only_its_own(rig, provider, protocol, stream, query):
    agent, tools = SdkAgent(rig, protocol, stream), many(protocol)
    script(provider, Say("One moment.", [ask_for(query)]), Say(calls=[FERRY]), Say("Booked."))
    got = agent.send(user("Take me there."), tools=tools)
    first, second = provider.chats
    assert names(first) == [LOADER] and "book_ferry" in json.dumps(first.body["tools"])
    assert "book_ferry" in names(second) and "Now defined" in second.lines[-1].text
    assert second.body["tools"][:-1] == [tool for tool in tools if tool in second.body["tools"]]  # whole, and in order
    assert (got.text, got.calls) == ("One moment.", ["c1"]) and LOADER not in json.dumps(got.whole)

    assert agent.send(result("c1", "Done."), tools=tools).text == "Booked."
    assert provider.last.body["tools"] == second.body["tools"]
    assert provider.last.lines[: len(second.lines)] == second.lines
    assert LOADER not in json.dumps(rig.export())


@every_protocol
@both_ways
def test_a_guessed_call_goes_to_the_client_only_if_it_fits(rig, provider, protocol, stream):
    agent, tools = SdkAgent(rig, protocol, stream), many(protocol)
    guess = "own1", "book_ferry", {"port": "Oban"}
    script(provider, Say("Booking.", [guess]), Say(calls=[FERRY]))
    got = agent.send(user("Take me there."), tools=tools)
    assert (got.text, got.calls) == ("Booking.", ["c1"]) and "own1" not in json.dumps(got.whole)
    assert "'harbour' is a required property" in provider.last.text and "book_ferry" in names(provider.last)

    script(provider, Say(calls=[("c2", "send_invoice", {"harbour": "Oban"})]), Say("Sent."))
    assert agent.send(result("c1", "Done."), tools=tools).calls == ["c2"]
    assert len(provider.chats) == 3 and "send_invoice" not in names(provider.last)
    agent.send(result("c2", "Done."), tools=tools)
    assert {"book_ferry", "send_invoice"} <= set(names(provider.last))


@every_protocol
@both_ways
def test_a_load_beside_a_call_of_the_clients_holds_from_the_next_request(rig, provider, protocol, stream):
    agent, tools = SdkAgent(rig, protocol, stream), many(protocol)
    script(provider, Say(calls=[("own2", "get_weather", {}), FERRY, ask_for("send_invoice")]), Say("Done."))
    assert agent.send(user("Take me there."), tools=tools).calls == ["c1"]
    rig.restart()
    agent.sdk.base_url = rig.url if protocol == "messages" else f"{rig.url}/v1"
    agent.send(result("c1", "Booked."), tools=tools)
    assert names(provider.last) == [*USEFUL, LOADER] and "Now defined" in provider.last.text


def test_a_loaded_tool_is_the_clients_business_however_it_is_called(rig, provider):
    script(provider, Say(calls=[("c1", "book_ferry", {})]))
    reply = rig.client().send([user("Book a ferry crossing.")], tools=many()).json()
    assert reply["choices"][0]["message"]["tool_calls"][0]["id"] == "c1" and len(provider.chats) == 1


def test_the_set_changes_only_for_a_question_that_clearly_needs_another_tool(rig, provider):
    client = rig.client(tools=many())
    client.say("Will there be rain in Oban?")
    first = provider.last.body["tools"]
    assert names(provider.last) == ["get_weather", LOADER]
    for text in "Thanks!", "My aunt once lost her hat on an island, in the summer of her wedding.", "A customer?":
        client.say(text)
        assert provider.last.body["tools"] == first
    client.say("Please book the ferry.")
    assert names(provider.last) == ["book_ferry", "get_weather", LOADER]


def test_the_tools_that_the_instructions_name_are_there_from_the_start(rig, provider):
    rig.client().send([system("Bill with `send_invoice`."), user("hi")], tools=many())
    assert names(provider.last) == ["send_invoice", LOADER]


@pytest.mark.parametrize(
    ("protocol", "choice"),
    [
        ("chat", {"type": "function", "function": {"name": "book_ferry"}}),
        ("chat", {"type": "allowed_tools", "allowed_tools": {"tools": [{"function": {"name": "book_ferry"}}]}}),
        ("responses", {"type": "function", "name": "book_ferry"}),
        ("responses", {"type": "allowed_tools", "mode": "auto", "tools": [{"name": "book_ferry"}]}),
        ("messages", {"type": "tool", "name": "book_ferry"}),
    ],
)
def test_a_tool_that_the_client_chooses_is_defined(rig, provider, protocol, choice):
    client = rig.client(protocol=protocol, tools=many(protocol))
    client.say("hi")
    client.say("hi", tool_choice=choice)
    assert "book_ferry" in names(provider.last) and provider.last.body["tool_choice"] == choice


def test_a_client_that_requires_a_call_leaves_the_model_one_to_make(rig, provider):
    provider.answer = lambda seen: Say(calls=[ask_for("zz", f"o{seen.tokens}") if LOADER in names(seen) else FERRY])
    rig.client().send([user("hi")], tools=many(), tool_choice="required")
    assert names(provider.last) == ["tracker_0"]


@every_protocol
def test_other_tools_and_the_clients_cache_mark_stay(rig, provider, protocol):
    own, mark = {"type": "web_search", "name": "web_search"}, {"type": "ephemeral"}
    *tools, last = many(protocol)
    rig.client(protocol=protocol).send([user("hi")], tools=[own, *tools, {**last, "cache_control": mark}])
    kept, loader = provider.last.body["tools"]
    assert kept == own and loader["cache_control"] == mark


@both_ways
def test_a_namespace_keeps_its_loaded_tools_and_a_response_repeats_them_all(rig, provider, stream):
    tools = [{"type": "namespace", "name": "travel", "description": "Trips.", "tools": many("responses")}]
    script(provider, Say(calls=[("own1", *FERRY[1:])]), Say(calls=[FERRY]))
    assert SdkAgent(rig, "responses", stream).send(user("Take me there."), tools=tools).calls == ["c1"]
    assert provider.last.body["tools"][0] == {**tools[0], "tools": [tools[0]["tools"][30]]}


@pytest.mark.parametrize(
    ("route", "extra"),
    [
        ({"context_window": 60_000}, {}),
        ({"context_window": 30_000, "tools": {"max_tokens": "1m"}}, {}),
        ({"context_window": 30_000}, {"n": 2}),
        ({"context_window": 30_000}, {"tools": [*many(), {**function("chat", "later", ""), "defer_loading": True}]}),
        ({"context_window": 30_000}, {"tools": [*many(), function("chat", LOADER, "The client's own.")]}),
    ],
    ids=["within", "turned off", "several choices", "deferred", "name taken"],
)
def test_a_request_is_left_alone(start, provider, route, extra):
    provider.window, rig = None, start(**route)
    request = rig.client().request([user("hi")], **{"tools": many(), **extra})
    answer = rig.http.request(**request)
    assert answer.headers["x-context-action"] == "none"
    assert provider.last.body == {**json.loads(request["content"]), "model": "mock"}


def test_a_limit_applies_in_a_window_that_has_room(start, provider):
    provider.window, rig = None, start(context_window=200_000, tools={"max_tokens": 2000})
    answer = rig.client().send([user(prose(1, 30))], tools=many())
    assert 1000 < count(json.dumps(provider.last.body["tools"], separators=(",", ":"))) <= 2000
    assert answer.headers["x-context-action"] == "compressed"
    assert int(answer.headers["x-context-original-tokens"]) > 10_000 > int(answer.headers["x-context-forwarded-tokens"])


def test_loading_does_not_use_up_the_rounds_but_searching_in_vain_does(rig, provider):
    wanted = [f"tracker_{n}" for n in range(8)]
    script(provider, *(Say(calls=[ask_for(name, f"own{name}")]) for name in wanted), Say("Ready."))
    rig.client().send([user("hi")], tools=many())
    assert names(provider.last) == [*wanted, LOADER]

    provider.seen.clear()
    provider.answer = lambda seen: Say("No.", [] if "tool_choice" in seen.body else [ask_for("zz", f"o{seen.tokens}")])
    rig.client("other").send([user("hi")], tools=many())
    assert len(provider.chats) == 6 and "No tool matches" in provider.last.text


def test_embeddings_and_query_words_find_a_tool_that_shares_no_word(start, provider):
    provider.embed = lambda texts: [[1.0, 5.0 * ("crossing" in text or "boat" in text)] for text in texts]
    provider.write_query_words = lambda _: Say("forecast, drizzle")
    recall = {"embedding_route": "helper", "query_route": "helper"}
    rig = start(routes=[{"name": "helper"}], context_window=WINDOW, recall=recall)
    for name in "one", "two":
        rig.client(name).send([user("Is a boat wise, or do I need an umbrella?")], tools=many())
        assert names(provider.last) == ["book_ferry", "get_weather", LOADER]
    assert len(provider.embedded) == len(many()) + 2  # each tool once


@pytest.mark.parametrize("seed", range(4))
def test_a_long_run_always_fits_and_gets_each_tool_that_it_asks_for(rig, provider, seed):
    chance, tools, protocol = random.Random(seed), many(list(PATHS)[seed % 3]), list(PATHS)[seed % 3]
    agent, new, sets = SdkAgent(rig, protocol, stream=seed % 2), [user(prose(seed, 30))], []
    for step in range(30):
        wanted = f"tracker_{chance.randrange(120)}"

        def answer(seen, wanted=wanted, step=step):
            if wanted in names(seen):
                return Say(calls=[(f"c{step}", wanted, {"harbour": "Oban"})])
            return Say(calls=[ask_for(wanted, f"own{step}")])

        provider.answer, asked = answer, len(provider.chats)
        assert agent.send(*new, tools=tools).calls == [f"c{step}"]
        assert len(provider.chats) - asked <= 2
        sets.append([[one for one in names(seen) if one != "context_recall"] for seen in provider.chats[asked:]])
        new = [result(f"c{step}", prose(step, chance.choice([20, 300, 1500])))]
    assert not any(seen.refused for seen in provider.chats) and "context_recall" in names(provider.last)
    assert all(after[0] == before[-1] for before, after in pairwise(sets))


def test_tools_give_way_to_a_long_question_and_a_resent_history_keeps_its_own(rig, provider):
    history = [*turns(2), user("Bill them."), call("c1", name="send_invoice"), result("c1", "Sent."), assistant("Yes.")]
    rig.client().send([*history, user(prose(1, 4500))], tools=many())
    assert "send_invoice" in names(provider.last) and prose(1, 4500) in provider.last.text


def test_the_inspector_says_which_tools_a_request_had_and_why(rig, provider):
    script(provider, Say(calls=[ask_for("book_ferry")]), Say("Done."))
    rig.client().send([user("Will there be rain?")], tools=many())
    shown = rig.http.get("/context/conversations/talk/requests/1/prompt").raise_for_status().json()
    assert shown["tools"]["total"] == 123 and shown["request"]["tools_left_out"] == 121
    assert [(one["name"], one["need"]) for one in shown["tools"]["loaded"]] == [
        ("book_ferry", "asked"),
        ("get_weather", "matched"),
    ]
    assert shown["total"] == len(provider.last.lines) == 3
    assert [lookup["tool"] for one in shown["rounds"] for lookup in one["lookups"]] == [LOADER]


def test_the_saving_is_net_of_the_rounds_and_of_the_lost_cache(start, provider):
    def bill(**route):
        books, steps, provider.window = Books(rules=caches.ANTHROPIC), iter(range(100)), None
        rig = start(context_window=200_000, prices=books.prices, **route)

        def answer(seen):
            is_asked = seen.lines[-1].role == "user" and (step := next(steps)) % 3 == 2 and LOADER in names(seen)
            return books.bill(seen, Say(calls=[ask_for(f"tracker_{step}", f"own{step}")]) if is_asked else Say("Yes."))

        provider.answer = answer
        client = rig.client(
            f"with{len(route)}", "messages", tools=many("messages"), cache_control={"type": "ephemeral"}
        )
        for turn in range(12):
            client.say(f"Nothing new. {'Hm. ' * 300} {turn}", "Yes.")
        return books.dollars, rig.conversations()[0]

    direct, _ = bill()
    proxied, row = bill(tools={"max_tokens": 3000})
    assert row["cost_usd"] == pytest.approx(proxied, rel=0.01)
    assert row["saved_usd"] == pytest.approx(direct - proxied, abs=0.05 * direct)


SLOW = {"$schema": "http://json-schema.org/draft-07/schema#", "pattern": "(a+)+$"}


def nested(depth):
    levels = {f"d{n}": {"anyOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(depth)}
    return {"$ref": "#/$defs/d0", "$defs": {**levels, f"d{depth}": {"required": ["a"]}}}


@pytest.mark.parametrize(
    ("arguments", "schema", "fits"),
    [
        ("", None, True),
        ('{"harbour": 3}', HARBOUR, False),
        ('{"harbour": "Ob', HARBOUR, False),
        ({"a": 1}, nested(3), True),
        ({}, nested(60), False),
        ({}, {"$ref": "http://127.0.0.1:1/schema.json"}, False),
        ({}, {"type": 7}, False),
        (
            {"a": "a" * 60 + "!"},
            {"properties": {"a": SLOW}},
            True,
        ),
    ],
)
def test_a_schema_can_neither_stall_the_check_nor_send_it_anywhere(arguments, schema, fits):
    assert (problem_with(arguments, schema) is None) is fits
