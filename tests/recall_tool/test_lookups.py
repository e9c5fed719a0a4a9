"""The recall tool, between the real SDKs and a scripted model: in each protocol, streamed and not."""

import json
import re

import anthropic
import openai
import pytest

from testbed import replies
from testbed.process import eventually
from testbed.prompts import broken_pairs
from testbed.provider import Raw, error
from testbed.replies import Say
from tests.support.clients import MARKER, PATHS, assistant, call, prose, result, system, turns, user
from tests.support.sdks import TOOLS, SdkAgent

NAME = "context_recall"
WINDOW = 8000
SECRET = "The vault code is quokka-7391."
LOG = f"{prose(1, 1200)}\n{SECRET}\n{prose(2, 1200)}"
NONE_LEFT = "No look-ups are left"
STOPS = {"chat": ("stop", "tool_calls"), "responses": ("completed",) * 2, "messages": ("end_turn", "tool_use")}
FORCED = {"chat": "required", "responses": "required", "messages": {"type": "any"}}
SDK_ERRORS = (openai.APIError, anthropic.APIError, RuntimeError)

pytestmark = pytest.mark.parametrize("protocol", PATHS)
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def steps(first, last):
    return [message for n in range(first, last) for message in (call(f"c{n}"), result(f"c{n}", prose(n, 400)))]


RUN = [user("Audit the vault."), call("log"), result("log", LOG), *steps(0, 14)]


def lookup(call_id="own1", **arguments):
    return call_id, NAME, arguments or {"query": "vault code"}


def script(provider, *given):
    """The model gives these replies in order, and then repeats the last."""
    left = list(given)
    provider.answer = lambda _: left.pop(0) if len(left) > 1 else left[0]


def results(seen):
    return "\n".join(line.text for line in seen.lines if any(name.startswith("own") for name in line.results))


def items(seen):
    return seen.body.get("messages") or seen.body["input"]


def tool_names(seen):
    return [tool.get("name") or tool["function"]["name"] for tool in seen.body.get("tools", [])]


@pytest.fixture
def agent(start, provider, protocol):
    """Makes an agent. Automatic recall is off, so only the tool can bring the secret back."""
    provider.window = WINDOW

    def agent(stream=False, recall=None, **route):
        rig = start(context_window=WINDOW, recall={"max_tokens": 0, **(recall or {})}, **route)
        agent = SdkAgent(rig, protocol, stream)
        agent.rig = rig
        return agent

    yield agent
    assert not any(broken_pairs(seen.lines) for seen in provider.seen)


def assert_unseen(client, got):
    for text in (json.dumps(got.whole), json.dumps(client.rig.export())):
        assert not re.search(f'{NAME}|"own\\d', text)


@both_ways
def test_the_tool_is_offered_from_the_first_compression_and_stubs_name_it(agent, provider, stream):
    client = agent(stream)
    script(provider, Say("", [("c", "look", {})]), Say("Done."))
    client.send(*RUN[:3])
    assert tool_names(provider.last) == ["look"]
    got = client.send(result("c", "Fine."), *RUN[3:])
    assert (got.text, tool_names(provider.last)) == ("Done.", ["look", NAME])
    stub = next(line.text for line in provider.last.lines if "left out" in line.text)
    assert re.search(rf'This tool result had .*{NAME}\(ref="m\d+"\)\Z', stub)
    assert_unseen(client, got)


@both_ways
def test_one_look_up_is_answered_joined_and_replayed(agent, provider, protocol, stream):
    client = agent(stream)
    script(provider, Say("Let me check.", [lookup()]), Say("Found it.", [("c", "look", {"path": "a"})]), Say("Done."))
    got = client.send(*RUN)
    first, second = provider.chats
    assert SECRET not in first.text
    assert SECRET in results(second)
    assert items(second)[: len(items(first))] == items(first)
    assert re.fullmatch(r"Let me check\.\s*Found it\.", got.text)
    assert (got.calls, got.stop) == (["c"], STOPS[protocol][1])
    assert (got.input_tokens, got.output_tokens) == (second.tokens, 4 + 3)
    assert_unseen(client, got)

    for restart in (False, True):
        before = provider.last
        if restart:
            client.rig.restart()
            client = _continuing(client)
        client.send(user("Thanks.") if restart else result("c", "Fine."))
        assert json.dumps(items(provider.last)).startswith(json.dumps(items(before))[:-1])
        assert provider.last.body["tools"] == first.body["tools"]
        assert provider.last.text.count("Let me check.") == 1


def _continuing(client):
    again = SdkAgent(client.rig, client.protocol, client.stream)
    again.rig, again.history = client.rig, client.history
    return again


@both_ways
def test_it_works_where_litellm_bridges_to_chat_completions(agent, provider, protocol, stream):
    client = agent(stream, transport="litellm", protocols=["chat"], summary={"wait_seconds": 120})
    script(provider, Say("Wait.", [lookup()]), Say("Found.", [lookup("own2"), ("c", "look", {})]), Say("Done."))
    got = client.send(*RUN)
    assert (re.sub(r"\s", "", got.text), got.calls) == ("Wait.Found.", ["c"])
    assert_unseen(client, got)
    assert client.send(result("c", "Fine.")).text == "Done."
    assert [name for line in provider.last.lines for name in line.results][-3:] == ["own1", "own2", "c"]
    assert (provider.last.protocol, SECRET in results(provider.last)) == ("chat", True)


@both_ways
def test_a_stubs_ref_reads_the_whole_result_page_by_page(agent, provider, stream):
    def follow_the_way_back(seen):
        source = seen.lines[-1].text if results(seen) else seen.text
        way = re.search(rf'{NAME}\(ref="(m[\d.]+)"(?:, offset=(\d+))?\)', source)
        if SECRET in results(seen):
            return Say("Got it.")
        return Say("", [lookup(f"own{len(provider.seen)}", ref=way[1], offset=int(way[2] or 0))])

    provider.answer = follow_the_way_back
    got = agent(stream, {"tool_tokens": 700}).send(*RUN)
    assert (got.text, len(provider.chats) > 2) == ("Got it.", True)


@both_ways
def test_parallel_look_ups_and_bad_arguments_each_get_a_result(agent, provider, stream):
    client = agent(stream)
    calls = [lookup(), lookup("own2", query="zebra-crossing"), lookup("own3", ref="m9999"), lookup("own4", other=1)]
    script(provider, Say("", calls), Say("Done."))
    got = client.send(*RUN)
    assert (got.text, got.calls) == ("Done.", [])
    assert [name for line in provider.last.lines for name in line.results][-4:] == ["own1", "own2", "own3", "own4"]
    outcomes = {name: f'lookups_total{{outcome="{name}"' for name in ("found", "miss", "error")}
    eventually(lambda: [client.rig.metric(start) for start in outcomes.values()] == [1, 1, 2])


@both_ways
def test_in_a_mixed_reply_the_proxys_result_joins_the_clients(agent, provider, protocol, stream):
    client = agent(stream)
    script(provider, Say("Both.", [lookup(), ("c", "look", {"path": "a"})]), Say("Done."))
    got = client.send(*RUN)
    assert (got.calls, got.stop, len(provider.chats)) == (["c"], STOPS[protocol][1], 1)
    assert_unseen(client, got)
    client.send(result("c", "Fine."))
    assert SECRET in results(provider.last)
    assert [name for line in provider.last.lines for name in line.results][-2:] == ["own1", "c"]
    assert not provider.last.refused


def test_a_mixed_replys_result_outlives_a_compression_but_not_a_mismatch(agent, provider):
    client = agent()
    script(provider, Say("Both.", [lookup(), ("c", "look", {})]), Say("Done."))
    client.send(*RUN)
    sent = list(client.history)
    client.send(result("c", prose(5, 4500)))
    assert client.rig.ledger()[-1]["compression"]
    assert SECRET in results(provider.last)

    client.history = json.loads(json.dumps(sent).replace("Both.", "Edited."))
    client.send(result("c", "Fine."))
    assert not results(provider.last)


@both_ways
def test_signed_thinking_goes_back_with_its_own_round(agent, provider, stream):
    client = agent(stream)
    script(provider, Say("", [lookup()], thinking="one"), Say("", [("c", "look", {})], thinking="two"), Say("Done."))
    client.send(*RUN)
    client.send(result("c", "Fine."))
    marks = r'signed:\w+|"own1"|"c"'
    assert re.findall(marks, json.dumps(items(provider.chats[1])))[-3:] in _orders(["signed:one", '"own1"', '"own1"'])
    found = re.findall(marks, json.dumps(items(provider.last)))
    assert found[:3] in _orders(["signed:one", '"own1"', '"own1"'])
    assert found[3:] in _orders(["signed:two", '"c"', '"c"'])


def _orders(marks):
    """In Chat Completions the thinking is a field of the message, which may stand after the call."""
    return marks, [marks[1], marks[0], marks[2]]


def test_a_compression_ends_a_replay_and_leaves_no_reasoning_without_its_call(agent, provider, protocol):
    client = agent()
    script(provider, Say("", [lookup()], thinking="one"), Say("Found.", thinking="two"), Say("Done."))
    client.send(*RUN)
    client.send(user("Go on."), call("big"), result("big", prose(5, 3500)), *steps(20, 21))
    assert client.rig.ledger()[-1]["compression"]
    assert (results(provider.last), "Found." in provider.last.text) == ("", True)
    assert ("signed:one" in json.dumps(provider.last.body)) == (protocol != "responses")


@both_ways
@pytest.mark.parametrize("gives_in", [True, False])
def test_at_the_round_limit_the_model_is_told_and_then_made_to_answer(agent, provider, protocol, stream, gives_in):
    client = agent(stream, {"tool_rounds": 2, "tool_tokens": 300})
    calling = [Say("", [lookup(f"own{number}")]) for number in range(4)]
    script(provider, *calling[:3], Say("Done.") if gives_in else calling[3])
    got = client.send(*RUN)
    assert [NONE_LEFT in seen.lines[-1].text for seen in provider.chats] == [False, False, True, True]
    assert ["none" in str(seen.body.get("tool_choice")) for seen in provider.chats] == [False, False, False, True]
    assert (got.text, got.calls, got.stop) == ("Done." if gives_in else "", [], STOPS[protocol][0])
    assert_unseen(client, got)


@both_ways
def test_a_forced_tool_choice_ends_in_one_of_the_clients_calls(agent, provider, protocol, stream):
    def first_tool_it_likes(seen):
        own = lookup(f"own{len(provider.seen)}")
        return Say("", [own if NAME in tool_names(seen) else ("c", "look", {})])

    provider.answer = first_tool_it_likes
    got = agent(stream, {"tool_rounds": 1}).send(*RUN, tool_choice=FORCED[protocol])
    assert got.calls == ["c"]
    assert [seen.body["tool_choice"] for seen in provider.chats] == [FORCED[protocol]] * 3


@both_ways
def test_a_call_that_was_cut_off_ends_the_reply(agent, provider, stream):
    client = agent(stream)
    script(provider, Say("Let me", [lookup()], cut_off=True))
    response = client.rig.client(protocol=client.protocol).send(RUN, tools=TOOLS[client.protocol], stream=stream)
    assert (NAME in response.text, len(provider.chats)) == (False, 1)
    assert re.search('"length"|"max_tokens"|"incomplete"', response.text)


@both_ways
def test_every_round_fits_though_the_prompt_was_full(agent, provider, stream):
    client = agent(stream)
    script(provider, Say("Ready."))
    client.send(*RUN)
    room = client.rig.ledger()[-1]["budget"] - client.rig.ledger()[-1]["forwarded_tokens"]
    script(provider, *(Say("", [lookup(f"own{n}", ref="m3", offset=n * 3000)]) for n in range(4)), Say("Done."))
    got = client.send(
        user("Go on."), call("big"), result("big", prose(5, room - 600)), *steps(20, 21)[:1], result("c20", "Ok.")
    )
    assert got.text == "Done."
    assert all("Go on." in seen.text and not seen.refused for seen in provider.chats[1:])
    assert SECRET in results(provider.last)


@both_ways
def test_an_overflow_in_a_later_round_is_recovered(agent, provider, stream):
    def shrinking(seen):
        provider.window = provider.window if results(seen) else seen.tokens + 300
        return Say("Done.") if results(seen) else Say("Wait.", [lookup()])

    provider.answer = shrinking
    got = agent(stream).send(*RUN)
    assert (re.sub(r"\s", "", got.text), any(seen.refused for seen in provider.chats)) == ("Wait.Done.", True)
    assert SECRET in results(provider.last)


@both_ways
def test_a_later_round_goes_to_a_fallback(agent, provider, stream):
    client = agent(stream, fallbacks=["spare"], routes=[{"name": "spare", "model": "openai/spare"}])
    script(provider, Say("", [lookup()]), error(503, "Down."), Say("Done."))
    assert client.send(*RUN).text == "Done."
    assert (provider.last.body["model"], SECRET in results(provider.last)) == ("spare", True)


@both_ways
@pytest.mark.parametrize("failure", [error(500, "Down."), Say("Half a reply", stop_after=3, abort=True)])
def test_a_failure_in_round_two_is_an_error_and_stores_nothing(agent, provider, stream, failure):
    if isinstance(failure, Say) and not stream:
        failure = error(429, "Slow down.")
    client = agent(stream)
    script(provider, Say("Wait.", [lookup()]), failure, Say("Done."))
    with pytest.raises(SDK_ERRORS, match=r"Down|Slow down|connection to the provider"):
        client.send(*RUN)
    assert client.rig.conversations() == []
    assert client.send(*RUN).text == "Done."
    assert not results(provider.last)


def test_a_client_that_leaves_in_round_two_closes_the_call_and_stores_nothing(agent, provider, protocol):
    rig = agent().rig
    script(provider, Say("Wait.", [lookup()]), Say("Second " * 500, pace=0.02))
    with rig.http.stream(**rig.client(protocol=protocol).request(RUN, tools=TOOLS[protocol], stream=True)) as response:
        assert any("Second" in line for line in response.iter_lines())
    eventually(lambda: provider.last.abandoned)
    assert rig.conversations() == []


@both_ways
@pytest.mark.parametrize("words", ["mock does not support tools", "Field `tools` is off for this deployment."])
def test_a_provider_that_refuses_tools_is_asked_without_and_that_is_remembered(
    agent, provider, protocol, stream, words
):
    rig = agent(recall={"tool": "always"}).rig
    provider.answer = lambda seen: error(400, words) if seen.body.get("tools") else Say("Done.")
    for name in ("one", "two"):
        assert "Done." in rig.client(name, protocol).send(RUN, stream=stream).text
    assert [seen.refused for seen in provider.chats] == [True, False, False]
    assert NAME not in provider.last.text


def test_a_replay_that_the_provider_refuses_is_left_out_and_teaches_nothing(agent, provider):
    client = agent()
    script(provider, Say("", [lookup()]), Say("Found."))
    client.send(*RUN)
    provider.answer = lambda seen: error(400, "Bad signature.") if results(seen) else Say("Done.")
    assert [client.send(user(text)).text for text in ("Go on.", "And on.")] == ["Done.", "Done."]
    assert NAME in tool_names(provider.last)


@pytest.mark.parametrize(("setting", "has_tools"), [("never", True), ("auto", False)])
def test_where_it_is_not_offered_no_stub_names_it(agent, provider, protocol, setting, has_tools):
    client = agent(recall={"tool": setting}).rig.client(protocol=protocol)
    client.send(RUN, **({"tools": TOOLS[protocol]} if has_tools else {}))
    assert "left out" in provider.last.text
    assert NAME not in json.dumps(provider.last.body)


def test_a_clients_own_tool_of_that_name_is_the_clients(agent, provider, protocol):
    script(provider, Say("", [lookup()]))
    got = agent().send(*RUN, tools=json.loads(json.dumps(TOOLS[protocol]).replace("look", NAME)))
    assert (got.calls, tool_names(provider.last)) == (["own1"], [NAME])


def test_nothing_comes_from_another_branch_or_conversation(agent, provider, protocol):
    client = agent()
    client.send(*RUN)
    edited = [*RUN[:2], result("log", LOG.replace(SECRET, "")), *RUN[3:]]
    for name in ("talk", "other"):
        script(provider, Say("", [lookup(query="quokka"), lookup("own2", ref="m3", offset=7000)]), Say("Done."))
        SdkAgent(client.rig, protocol, False, name).send(*edited)
        assert results(provider.last)
        assert "7391" not in provider.last.text


def test_an_edit_before_a_look_up_takes_it_out_of_the_prompt(agent, provider):
    client = agent()
    script(provider, Say("", [lookup()]), Say("Found."))
    client.send(*RUN)
    client.history = json.loads(json.dumps(client.history).replace("quokka-7391", "hidden"))
    client.send(user("Go on."))
    assert "7391" not in provider.last.text


def test_a_replay_outlasts_the_requests_that_a_snapshot_holds_on_another_replica(start, provider, protocol, store_url):
    provider.window = WINDOW
    rigs = [start({"store": store_url}, context_window=WINDOW, recall={"max_tokens": 0}) for _ in range(2)]
    client = SdkAgent(rigs[0], protocol, False)
    script(provider, Say("", [lookup()]), Say("Ok."))
    client.send(*RUN)
    for _ in range(20):
        client.send(user("On."))
    before, client.rig = provider.last, rigs[1]
    _continuing(client).send(user("On."))
    assert SECRET in results(before)
    assert items(provider.last)[: len(items(before))] == items(before)


def test_the_saving_is_net_of_every_round(agent, provider, protocol):
    rig = agent(model="openai/gpt-4o").rig
    for name, given in {"plain": [Say("Done.")], "looked": [Say("", [lookup()]), Say("Done.")]}.items():
        script(provider, *given)
        SdkAgent(rig, protocol, False, name).send(*RUN)
    (plain,), (looked,) = rig.ledger("plain"), rig.ledger("looked")
    assert looked["saved_usd"] < plain["saved_usd"] - provider.last.tokens * 1e-6
    totals = {row["id"]: row["forwarded_tokens"] for row in rig.conversations()}
    assert totals["looked"] == plain["forwarded_tokens"] + looked["forwarded_tokens"]


@pytest.mark.parametrize("change", ["system prompt", "recalled passages"])
def test_thinking_that_is_bound_to_the_prompt_stays_while_that_is_unchanged(agent, provider, protocol, change):
    client = agent(recall={"max_tokens": 300}, model="openai/claude-fable-5-1")
    opening = [user(SECRET), assistant("Kept."), *turns(100), user("Which vault code?")]
    script(
        provider, Say("", [lookup(ref="m3")], thinking="one"), Say("", [("c", "look", {})], thinking="two"), Say("Ok.")
    )
    client.send(*opening)
    assert SECRET in provider.last.text
    assert "signed:one" in json.dumps(provider.last.body)
    client.send(result("c", "Fine."))
    assert re.findall(r"signed:\w+", json.dumps(provider.last.body)) == ["signed:one", "signed:two"]

    if change == "recalled passages":
        client.send(user("Thanks."))
    elif protocol == "chat":
        client.history = [system("Be brief."), *client.history[:-1]]
        client.send()
    else:
        client.history.pop()
        client.send(**{"system" if protocol == "messages" else "instructions": "Be brief."})
    assert (bool(results(provider.last)), "signed:" in json.dumps(provider.last.body)) == (True, False)


def test_look_ups_count_toward_max_messages(agent, provider):
    client = agent(compression={"max_messages": 12, "compress_to": 1.0})
    script(provider, Say("", [lookup()]), Say("", [lookup("own2")]), Say("Ok."))
    client.send(user(SECRET), assistant("Kept."), *turns(10), user("Which code?"))
    assert SECRET in results(provider.last)
    client.send(user("Thanks."))
    assert MARKER in provider.last.text
    assert max(len(items(seen)) for seen in provider.chats) <= 12


@pytest.mark.parametrize("limit", ["tokens", "messages"])
def test_a_round_with_no_room_does_not_push_out_what_was_fetched(agent, provider, limit):
    def insatiable(seen):
        if "none" in str(seen.body.get("tool_choice")):
            return Say("Done.")
        query = prose(9, 7500) if limit == "tokens" and results(seen) else "vault code"
        return Say("", [lookup(f"own{len(provider.seen)}", query=query)])

    provider.answer = insatiable
    client = agent(recall={"tool_tokens": 300}, compression={"max_messages": 10 if limit == "messages" else None})
    assert client.send(*RUN).text == "Done."
    assert SECRET in results(provider.last)


def test_look_ups_do_not_clip_the_result_that_has_just_come(agent, provider):
    client, fresh = agent(), prose(5, 4000)
    client.send(*RUN)
    script(provider, Say("", [lookup(ref="m3")]), Say("", [lookup("own2", ref="m3", offset=5000)]), Say("Done."))
    client.send(user("Go on."), call("big"), result("big", fresh))
    assert (fresh in provider.last.text, bool(results(provider.last))) == (True, True)


def test_a_side_request_without_tools_does_not_end_a_replay(agent, provider):
    client = agent()
    script(provider, Say("", [lookup()]), Say("Ok."))
    client.send(*RUN)
    before, history = provider.last, client.history
    client.send(user("Give this talk a title."), tools=[])
    assert not results(provider.last)
    client.history = history
    client.send(user("Next."))
    assert items(provider.last)[: len(items(before))] == items(before)


def test_ending_the_replays_alone_counts_as_a_compression(agent, provider):
    client = agent()
    client.send(user(prose(1, 4000)), assistant("Kept."), user(prose(2, 4000)), assistant("Kept."), user("Hi."))
    script(provider, *(Say("", [lookup(f"own{n}", ref="m1", offset=n * 5000)]) for n in range(4)), Say("Ok."))
    client.send(user("Quote it."))
    while results(provider.last):
        client.send(user(prose(len(provider.seen), 100)))
    assert client.rig.ledger()[-1]["compression"]


@both_ways
@pytest.mark.parametrize("words", [10, 7500], ids=["words that fit", "words that do not"])
def test_a_round_with_no_room_keeps_its_words(agent, provider, stream, words):
    client, said = agent(stream), f"I have booked flight QX7431. {prose(9, words).replace(' ', '-')}"
    script(provider, Say(said, [lookup(f"own{n}") for n in range(200)], thinking="one"), Say("Done."))
    assert "QX7431" in client.send(*RUN).text
    before = provider.last
    assert ("QX7431" in before.text, "signed:one" in json.dumps(before.body)) == (words == 10, False)
    client.send(user("Go on."))
    assert provider.last.text.count("QX7431") == 1
    assert words != 10 or items(provider.last)[: len(items(before))] == items(before)


@both_ways
@pytest.mark.parametrize("kind", ["json_object", "json_schema"])
def test_a_json_reply_is_one_value(agent, provider, protocol, stream, kind):
    client, wanted = agent(stream), {"type": kind}
    fields = {
        "chat": {"response_format": wanted},
        "responses": {"text": {"format": wanted}},
        "messages": {"output_config": {"format": wanted}},
    }
    guesses = [Say('{"code": null}', [lookup()]), Say("", [lookup("own2")]), Say('{"code": 0}', [lookup("own3")])]
    script(provider, *guesses, Say('{"code": 7391}'))
    assert json.loads(client.send(*RUN, extra_body=fields[protocol]).text) == {"code": 7391}
    assert "null" not in json.dumps(client.rig.export()[-1].get("content"))
    client.send(user("Go on."), extra_body=fields[protocol])
    assert SECRET in results(provider.last)


@pytest.mark.parametrize("name", ["talk", ""], ids=["same conversation", "no ID"])
def test_an_edit_leaves_no_reasoning_without_its_call(agent, provider, protocol, name):
    client = SdkAgent(agent().rig, protocol, False, name)
    script(provider, Say("", [lookup()], thinking="one"), Say("Found.", thinking="two"), Say("Done."))
    client.send(*RUN)
    client.history = json.loads(json.dumps(client.history).replace("Audit the", "Check the"))
    for _ in range(2):
        client.send(user("Go on."))
        thinking = re.findall(r"signed:(\w+)", json.dumps(provider.last.body))
        assert thinking == (["two"] if protocol == "responses" else ["one", "two"])


def test_a_model_that_reasons_twice_in_a_row_keeps_both(agent, provider, protocol):
    def reasoning_twice(seen):
        body = replies.whole(protocol, Say("Found.", thinking="two"), seen.tokens)
        body.get("output", [])[:0] = replies.whole("responses", Say(thinking="one"), 0)["output"]
        return Raw(200, body)

    client, provider.answer = agent(), reasoning_twice
    client.send(*RUN)
    client.send(user("Go on."))
    assert ("signed:one" in json.dumps(provider.last.body)) == (protocol == "responses")
