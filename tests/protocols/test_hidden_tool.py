"""The rounds of a reply, joined into one stream and into one body."""

import copy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from context_proxy.errors import UpstreamError
from context_proxy.history.message import Kind
from context_proxy.protocols import ADAPTERS, sse
from context_proxy.protocols.base import Usage
from context_proxy.protocols.hidden_tool import Result
from testbed import replies
from testbed.replies import Say
from tests.protocols.rounds import (
    HIDDEN,
    TOOL,
    TOOLS,
    Relayed,
    accumulated,
    joiner_for,
    payloads,
    relay_round,
    relay_rounds,
    request_for,
    split,
)

DONE = b"data: [DONE]\n\n"
BROKEN = UpstreamError(502, "broken", "It broke.")
LOOK_UP = Say("Let me look.", [("hidden_1", HIDDEN, {"query": "x"})])
ANSWER = Say("Found it.")

every_protocol = pytest.mark.parametrize("protocol", ADAPTERS)
texts = st.sampled_from(["", " ", "One two.", "Ünï 😀\n\nthree", 'An error in "name": "x", [DONE] message_stop'])
client_names = st.sampled_from(["ls", "context", f"{HIDDEN[:-1]}x"])
cuts = st.none() | st.lists(st.integers(0, 10_000), max_size=30)  # None is one chunk for each event


def body_of(protocol, say, number=0):
    """Item IDs start afresh in each round, and the input grows."""
    body = {**replies.whole(protocol, say, 100 + number), "id": f"reply_{number}"}
    for index, item in enumerate(body.get("output", [])):
        item["id"] = f"item_{index}"
    return body


def events_of(protocol, say, number=0):
    return list(replies.events(protocol, body_of(protocol, say, number)))


def normal_forms(protocol, reply):
    return [ADAPTERS[protocol].read(item).normal_form() for item in reply.items]


def parts_of(protocol, reply, kind):
    return [part for item in reply.items for part in ADAPTERS[protocol].read(item).parts if part.kind is kind]


def stop_of(protocol, body):
    if protocol == "chat":
        return body["choices"][0]["finish_reason"]
    return body["stop_reason" if protocol == "messages" else "status"]


@st.composite
def says(draw, names):
    """Rounds that call only the proxy's tool, and then a last one that calls any of `names`."""
    rounds = [[HIDDEN] * count for count in draw(st.lists(st.integers(1, 2), max_size=3))]
    rounds.append(draw(st.lists(names, max_size=4)))
    drawn = []
    for number, called in enumerate(rounds):
        ids = [f"{'hidden' if name == HIDDEN else 'call'}_{number}_{at}" for at, name in enumerate(called)]
        calls = [(call_id, name, {"name": draw(texts)}) for call_id, name in zip(ids, called, strict=True)]
        drawn.append(Say(draw(texts), calls))
    drawn[-1].cut_off = draw(st.booleans())
    return drawn


@every_protocol
@settings(max_examples=60)
@given(rounds=says(st.just(HIDDEN) | client_names), cuts=cuts, line_end=st.sampled_from([b"\n", b"\r\n"]))
def test_the_client_gets_one_valid_reply_however_the_bytes_are_split(protocol, rounds, cuts, line_end):
    adapter, tool = ADAPTERS[protocol], TOOLS[protocol]
    bodies = [body_of(protocol, say, number) for number, say in enumerate(rounds)]
    originals = copy.deepcopy(bodies)
    streams = [[event.replace(b"\n", line_end) for event in replies.events(protocol, body)] for body in bodies]
    relayed = relay_rounds(protocol, *(each if cuts is None else split(b"".join(each), cuts) for each in streams))

    assert HIDDEN.encode() not in relayed.stream
    assert b"hidden_" not in relayed.stream
    for reply, body in zip(relayed.rounds, bodies, strict=True):
        assert normal_forms(protocol, reply) == normal_forms(protocol, adapter.reply(body, None))

    joined = tool.joined_reply(relayed.rounds)
    calls = [call for call in rounds[-1].calls if call[1] != HIDDEN]
    assert [part.id for part in parts_of(protocol, joined, Kind.CALL)] == [call[0] for call in calls]
    text = "\n\n".join(part.text for part in parts_of(protocol, joined, Kind.TEXT))
    assert text == "\n\n".join(say.text for say in rounds if say.text)
    assert joined.usage[:2] == (99 + len(rounds), sum(reply.usage.completion for reply in relayed.rounds))
    assert joined.cut_off == rounds[-1].cut_off

    expected_stop = stop_of(protocol, body_of(protocol, Say("", calls, cut_off=rounds[-1].cut_off)))
    for body in (accumulated(protocol, relayed.stream), tool.joined_body(bodies)):
        reply = adapter.reply(body, None)
        assert normal_forms(protocol, reply) == normal_forms(protocol, joined)
        assert (reply.usage, body["id"], stop_of(protocol, body)) == (joined.usage, "reply_0", expected_stop)
        assert body["usage"].get("total_tokens") in (None, sum(joined.usage[:2]))
    assert bodies == originals


@every_protocol
@settings(max_examples=40)
@given(text=texts, names=st.lists(client_names, max_size=3), cuts=cuts)
def test_a_reply_that_does_not_call_the_tool_is_not_changed(protocol, text, names, cuts):
    body = body_of(protocol, Say(text, [(f"call_{at}", name, {"a": text}) for at, name in enumerate(names)]))
    events = list(replies.events(protocol, body))
    relayed = relay_rounds(protocol, events if cuts is None else split(b"".join(events), cuts))
    assert relayed.stream == b"".join(events)
    assert TOOLS[protocol].joined_body([body]) is body
    assert TOOLS[protocol].joined_reply(relayed.rounds) == relayed.rounds[0]


@every_protocol
def test_text_and_arguments_need_not_be_read_before_they_are_relayed(protocol):
    assembler = joiner_for(protocol).assembler()
    checked = 0
    for raw in events_of(protocol, Say("a word b", [("call_1", "ls", {"name": "a word b"})])):
        if b'" word"' in raw:
            assert not assembler.may_change(raw)
            assert not any(sign in raw for sign in assembler.signs)
            checked += 1
        assembler.feed(*sse.read(raw))
    assert checked == 2


@every_protocol
def test_each_piece_of_text_and_of_a_clients_call_goes_out_at_once_in_a_later_round(protocol):
    joiner = joiner_for(protocol)
    relay_round(joiner, events_of(protocol, LOOK_UP), Relayed())
    joiner.next_round()
    assembler = joiner.assembler()
    events = events_of(protocol, Say("a word b", [("hidden_2", HIDDEN, {}), ("call_1", "ls", {"a": "a word b"})]), 1)
    sent = {raw: assembler.feed(*sse.read(raw))[1] for raw in events}
    assert [b'" word"' in out for raw, out in sent.items() if b'" word"' in raw] == [True, True]


@pytest.mark.parametrize("protocol", ["chat", "messages"])
@pytest.mark.parametrize("has_blank_line", [True, False])
def test_a_stream_that_closes_without_its_last_event_still_gets_its_ending(protocol, has_blank_line):
    streams = [b"".join(events_of(protocol, say, number)[:-1]) for number, say in enumerate([LOOK_UP, ANSWER])]
    relayed = relay_rounds(protocol, *([data if has_blank_line else data.rstrip()] for data in streams))
    body = accumulated(protocol, relayed.stream)
    assert stop_of(protocol, body) in ("stop", "end_turn")
    assert ADAPTERS[protocol].reply(body, None).usage[:2] == (101, 7)


@every_protocol
def test_a_refused_attempt_leaves_no_mark(protocol):
    first, second = events_of(protocol, LOOK_UP), events_of(protocol, ANSWER, 1)
    prelude = events_of(protocol, ANSWER, 7)[:1] if protocol == "responses" else []
    refused = [*prelude, sse.encode({"type": "error", "error": {"message": "Too long."}, "sequence_number": 1})]
    joiner, relayed = joiner_for(protocol), Relayed()
    for chunks in (refused, first):
        relay_round(joiner, chunks, relayed)
    joiner.next_round()
    for chunks in (refused, second):
        relay_round(joiner, chunks, relayed)
    assert relayed == relay_rounds(protocol, first, second)


# Chat Completions


def chunk(finish_reason=None, usage=None, **delta):
    choices = [{"index": 0, "delta": delta, "finish_reason": finish_reason}] if delta or finish_reason else []
    return sse.encode({"id": "c", "object": "chat.completion.chunk", "choices": choices, "usage": usage})


def piece(index=None, call_id=None, name=None, arguments=None):
    fields = {"index": index, "id": call_id, "function": {"name": name, "arguments": arguments}}
    return {key: value for key, value in {**fields, "type": "function"}.items() if value is not None}


def in_pieces(*pieces):
    calls = [chunk(tool_calls=[each]) for each in pieces]
    return [chunk(role="assistant"), *calls, chunk(finish_reason="tool_calls"), DONE]


MIXED_REPLIES = {
    "names in pieces": in_pieces(
        piece(0, "hidden_1", "context_"), piece(0, name="recall"), piece(0, arguments="{}"),
        piece(1, "call_1", "l"), piece(1, name="s"), piece(1, arguments="{}"),
    ),
    "names after the IDs": in_pieces(
        piece(0, "hidden_1"), piece(1, "call_1"), piece(1, name="ls", arguments="{}"), piece(0, name=HIDDEN)
    ),
    "no index": in_pieces(
        piece(None, "hidden_1", HIDDEN, "{"), piece(arguments="}"), piece(None, "call_1", "ls", "{}")
    ),
    "one index for all": in_pieces(
        piece(0, "call_1", "ls", "{}"), piece(0, "hidden_1", HIDDEN), piece(0, arguments="{}")
    ),
    "repeated IDs and names": in_pieces(
        piece(0, "hidden_1", HIDDEN, "{"), piece(0, "hidden_1", HIDDEN, "}"),
        piece(1, "call_1", "ls", "{"), piece(1, "call_1", "ls", "}"),
    ),
    "all in one chunk": [
        chunk(
            role="assistant",
            content="Both.",
            tool_calls=[piece(0, "hidden_1", HIDDEN, "{}"), piece(1, "call_1", "ls", "{}")],
            reasoning_details=[{"type": "reasoning.encrypted", "id": "hidden_1", "index": 0, "data": "x"}],
            finish_reason="tool_calls",
        ),
        DONE,
    ],
}  # fmt: skip


@pytest.mark.parametrize("case", MIXED_REPLIES)
def test_chat_calls_are_told_apart_however_they_are_sent(case):
    relayed = relay_rounds("chat", MIXED_REPLIES[case])
    assert b"hidden_" not in relayed.stream
    assert b"context" not in relayed.stream
    body = accumulated("chat", relayed.stream)
    reply, joined = ADAPTERS["chat"].reply(body, None), TOOLS["chat"].joined_reply(relayed.rounds)
    assert [(call.id, call.name, call.text) for call in parts_of("chat", reply, Kind.CALL)] == [("call_1", "ls", "{}")]
    assert normal_forms("chat", reply) == normal_forms("chat", joined)
    assert "hidden_" not in str(joined.items)
    assert stop_of("chat", body) == "tool_calls"


def test_the_closing_chunks_are_not_modelled_on_one_with_filter_results():
    filter_results = sse.encode({"id": "", "object": "", "choices": [{"index": 0, "content_filter_results": {}}]})
    *chunks, done = in_pieces(piece(0, "hidden_1", HIDDEN, "{}"))
    (closing,) = payloads(relay_rounds("chat", [*chunks, filter_results, done]).ending)
    assert closing["object"] == "chat.completion.chunk"


def test_a_chat_call_is_found_behind_other_events_in_one_chunk():
    role, opening, *rest = in_pieces(
        piece(0, "call_1", "ls", "{"),
        piece(0, arguments="}"),
        piece(1, "hidden_1"),
        piece(1, name=HIDDEN, arguments="{}"),
    )
    assert b"hidden_" not in relay_rounds("chat", [role, opening, rest[0] + rest[1], *rest[2:]]).stream


def test_a_clients_call_whose_name_begins_as_the_tools_does_is_not_changed():
    chunks = in_pieces(piece(0, "call_1"), piece(0, name=HIDDEN), piece(0, name="_all"), piece(0, arguments="{}"))
    assert relay_rounds("chat", chunks).stream == b"".join(chunks)


def test_chat_reasoning_and_usage_in_a_chunk_of_its_own_are_joined():
    def thinking(text, prompt, finish_reason, **delta):
        usage = {"prompt_tokens": prompt, "completion_tokens": 5, "total_tokens": prompt + 5}
        usage |= {"completion_tokens_details": {"reasoning_tokens": 2}, "prompt_tokens_details": {"cached_tokens": 8}}
        details = [{"type": "reasoning.text", "index": 0, "text": text, "signature": "S"}]
        opening = chunk(role="assistant", reasoning_content=text, reasoning_details=details)
        return [opening, chunk(finish_reason, **delta), chunk(usage=usage), DONE]

    first = thinking("Hm.", 10, "tool_calls", tool_calls=[piece(0, "hidden_1", HIDDEN, "{}")])
    relayed = relay_rounds("chat", first, thinking("Ah.", 20, "stop", content="Yes."))
    body, joined = accumulated("chat", relayed.stream), TOOLS["chat"].joined_reply(relayed.rounds)
    for message in (body["choices"][0]["message"], joined.items[0]):
        assert (message["content"], message["reasoning_content"]) == ("Yes.", "Hm.\n\nAh.")
        assert [(each["index"], each["text"]) for each in message["reasoning_details"]] == [(0, "Hm."), (1, "Ah.")]
    assert joined.usage == ADAPTERS["chat"].reply(body, None).usage == Usage(prompt=20, completion=10, cached=8)
    assert (body["usage"]["total_tokens"], body["usage"]["completion_tokens_details"]) == (30, {"reasoning_tokens": 4})
    assert payloads(relayed.ending)[-1]["choices"] == []


def test_a_chat_chunk_that_ends_in_an_error_shows_no_hidden_call():
    failing = chunk("error", tool_calls=[piece(0, "hidden_1", HIDDEN, "{")])
    relayed = relay_rounds("chat", [chunk(role="assistant", content="So."), failing])
    assert payloads(relayed.ending)[0]["choices"] == [{"index": 0, "delta": {}, "finish_reason": "error"}]


# Messages


def test_signed_thinking_keeps_its_blocks_and_the_cache_figures_are_the_last_rounds():
    def thinking(say, signature, **usage):
        start, *rest = payloads(b"".join(events_of("messages", say)))
        start["message"]["usage"] |= usage
        block = [
            {"type": "content_block_start", "content_block": {"type": "thinking", "thinking": "", "signature": ""}},
            {"type": "content_block_delta", "delta": {"type": "thinking_delta", "thinking": "Hm."}},
            {"type": "content_block_delta", "delta": {"type": "signature_delta", "signature": signature}},
            {"type": "content_block_stop"},
        ]
        rest = [{**event, "index": event["index"] + 1} if "index" in event else event for event in rest]
        return [sse.encode(event) for event in (start, *({**event, "index": 0} for event in block), *rest)]

    first = thinking(LOOK_UP, "S1", cache_creation_input_tokens=50)
    relayed = relay_rounds("messages", first, thinking(ANSWER, "S2", cache_read_input_tokens=60))
    body, joined = accumulated("messages", relayed.stream), TOOLS["messages"].joined_reply(relayed.rounds)
    for message in (body, joined.items[0]):
        assert [block.get("signature") for block in message["content"]] == ["S1", None, "S2", None]
    for usage in (joined.usage, ADAPTERS["messages"].reply(body, None).usage):
        assert (usage.prompt, usage.completion, usage.cached, usage.cache_written or 0) == (160, 7, 60, 0)


# Responses

CLIENT_TOOL = {"type": "function", "name": "ls"}


def echoing(say, number, tool_choice):
    tools = [CLIENT_TOOL, TOOLS["responses"].definition(TOOL)]
    return {**body_of("responses", say, number), "tools": tools, "tool_choice": tool_choice}


@pytest.mark.parametrize("rounds", [[ANSWER], [LOOK_UP, ANSWER]])
def test_a_response_repeats_the_clients_own_request(rounds):
    tool, fields = TOOLS["responses"], {"previous_response_id": "resp_before"}
    bodies = [echoing(say, number, "none" if number else "required") for number, say in enumerate(rounds)]
    relayed = relay_rounds("responses", *(replies.events("responses", body) for body in bodies), **fields)
    assert HIDDEN.encode() not in relayed.stream
    responses = [event["response"] for event in payloads(relayed.stream) if "response" in event]
    responses.append(tool.joined_reply(relayed.rounds).whole)
    responses.append(ADAPTERS["responses"].reply(tool.joined_body(bodies), request_for("responses", **fields)).whole)
    echoes = [(each["id"], each["tools"], each["tool_choice"], each["previous_response_id"]) for each in responses]
    assert echoes == [("reply_0", [CLIENT_TOOL], "required", "resp_before")] * 4


def test_a_call_that_is_announced_without_its_name_is_told_apart_once_it_is_done():
    def nameless(*calls):
        events = payloads(b"".join(events_of("responses", Say("Both.", list(calls)))))
        for event in events:
            if event["type"] == "response.output_item.added" and "name" in event["item"]:
                event["item"]["name"] = ""
        return [sse.encode(event) for event in events]

    chunks = nameless(("call_1", "ls", {}))
    assert relay_rounds("responses", chunks).stream == b"".join(chunks)
    stream = relay_rounds("responses", nameless(("hidden_1", HIDDEN, {}), ("call_1", "ls", {}))).stream
    assert b"hidden_" not in stream
    assert [item.get("name") for item in accumulated("responses", stream)["output"]] == [None, "ls"]


def test_keep_alives_leave_no_holes_in_the_sequence_numbers():
    def with_keep_alives(say, number):
        events = [each for event in payloads(b"".join(events_of("responses", say, number))) for each in (event, None)]
        return [sse.encode({**(each or {"type": "keepalive"}), "sequence_number": n}) for n, each in enumerate(events)]

    events = payloads(relay_rounds("responses", with_keep_alives(LOOK_UP, 0), with_keep_alives(ANSWER, 1)).stream)
    numbers = [event["sequence_number"] for event in events if "sequence_number" in event]
    assert numbers == list(range(len(events) - 1))  # all but the one before the second round began


def test_an_output_that_the_server_leaves_empty_is_filled_in():
    def emptied(say, number):
        *events, last = payloads(b"".join(events_of("responses", say, number)))
        return [*map(sse.encode, events), sse.encode({**last, "response": {**last["response"], "output": []}})]

    relayed = relay_rounds("responses", emptied(LOOK_UP, 0), emptied(ANSWER, 1))
    output = accumulated("responses", relayed.stream)["output"]
    assert [item["content"][0]["text"] for item in output] == [LOOK_UP.text, ANSWER.text]


@pytest.mark.parametrize(("earlier", "events_sent"), [([], 5), ([], 9), ([LOOK_UP], 0), ([LOOK_UP], 5)])
def test_a_failure_takes_the_next_sequence_number(earlier, events_sent):
    joiner, relayed = joiner_for("responses"), Relayed()
    for say in earlier:
        relay_round(joiner, events_of("responses", say), relayed)
        joiner.next_round()
    with pytest.raises(UpstreamError):
        relay_round(joiner, [*events_of("responses", LOOK_UP, 1)[:events_sent], BROKEN], relayed)
    events = payloads(relayed.live + joiner.failure(BROKEN))
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert events[-1]["type"] == "error"


def test_a_later_rounds_citation_of_a_page_keeps_its_characters():
    cited = [{"type": "url_citation", "url_citation": {"url": "u", "title": "t", "start_index": 0, "end_index": 5}}]
    body, events = body_of("chat", ANSWER), events_of("chat", ANSWER)
    body["choices"][0]["message"]["annotations"] = cited
    events.insert(2, sse.encode({"id": "reply_0", "choices": [{"index": 0, "delta": {"annotations": cited}}]}))
    whole = TOOLS["chat"].joined_body([body_of("chat", LOOK_UP), body])
    for joined in (whole, accumulated("chat", relay_rounds("chat", events_of("chat", LOOK_UP), events).stream)):
        message = joined["choices"][0]["message"]
        span = message["annotations"][0]["url_citation"]
        assert message["content"][span["start_index"] : span["end_index"]] == "Found"


# The request, in each protocol


@pytest.mark.parametrize(
    ("protocol", "tool", "expected"),
    [
        ("chat", {"type": "function", "function": {"name": "ls"}}, True),
        ("chat", {"type": "custom", "custom": {"name": "patch"}}, True),
        ("chat", {"type": "web_search"}, False),
        ("messages", {"name": "ls", "input_schema": {}}, True),
        ("messages", {"type": "bash_20250124", "name": "bash"}, True),
        ("messages", {"type": "web_search_20250305", "name": "web_search"}, False),
        ("responses", {"type": "custom", "name": "patch"}, True),
        ("responses", {"type": "shell"}, True),
        ("responses", {"type": "shell", "environment": {"type": "container_auto"}}, False),
        ("responses", {"type": "web_search"}, False),
        ("responses", {"type": ["function"]}, False),
    ],
)
def test_only_tools_that_the_client_runs_count(protocol, tool, expected):
    assert ADAPTERS[protocol].has_client_tools({"tools": [tool]}) is expected


@pytest.mark.parametrize("protocol", TOOLS)
def test_the_tool_is_not_offered_twice_or_beside_what_is_no_list(protocol):
    tool = TOOLS[protocol]
    assert tool.can_offer(HIDDEN, {})
    assert tool.can_offer(HIDDEN, {"tools": [{"name": "ls", "parameters": {"name": HIDDEN}}]})
    assert not tool.can_offer(HIDDEN, {"tools": [tool.definition(TOOL)]})
    assert not tool.can_offer(HIDDEN, {"tools": [{"type": "namespace", "name": "n", "tools": [tool.definition(TOOL)]}]})
    assert not tool.can_offer(HIDDEN, {"tools": {}})


@pytest.mark.parametrize(
    ("protocol", "body"),
    [
        ("chat", {"n": 2}),
        ("chat", {"functions": [{"name": "ls"}]}),
        ("responses", {"input": [{"type": "tool_search_output", "tools": [{"type": "function", "name": HIDDEN}]}]}),
    ],
)
def test_the_tool_is_not_offered_where_it_cannot_be_kept_apart(protocol, body):
    assert not TOOLS[protocol].can_offer(HIDDEN, body)


@pytest.mark.parametrize(
    ("protocol", "choice", "expected"),
    [
        ("chat", "auto", False),
        ("chat", "required", True),
        ("chat", {"type": "function", "function": {"name": "ls"}}, True),
        ("chat", {"type": "allowed_tools", "allowed_tools": {"mode": "auto"}}, False),
        ("chat", {"type": "allowed_tools", "allowed_tools": {"mode": "required"}}, True),
        ("messages", {"type": "auto"}, False),
        ("messages", {"type": "any"}, True),
        ("messages", {"type": "tool", "name": "ls"}, True),
        ("responses", None, False),
        ("responses", "required", True),
        ("responses", {"type": "function", "name": "ls"}, True),
        ("responses", {"type": "allowed_tools", "mode": "auto"}, False),
    ],
)
def test_a_forced_call_is_recognised_and_can_be_forbidden(protocol, choice, expected):
    tool, body = TOOLS[protocol], {"tool_choice": choice}
    assert not tool.forces_a_call({**body, "tool_choice": tool.no_call})
    assert tool.forces_a_call(body) is expected


@pytest.mark.parametrize("protocol", TOOLS)
def test_results_are_read_as_answers_to_their_calls(protocol):
    items = TOOLS[protocol].result_items([Result("a", "One."), Result("b", "Two.")])
    parts = [part for item in items for part in ADAPTERS[protocol].read(item).parts]
    assert [part.id if part.kind is Kind.RESULT else part.text for part in parts] == ["a", "One.", "b", "Two."]


def test_messages_results_share_one_message_and_come_first():
    tool = TOOLS["messages"]
    item = {"role": "user", "content": [{"type": "text", "text": "Go."}, {"type": "tool_result", "tool_use_id": "b"}]}
    (merged,) = tool.before_results(tool.result_items([Result("a", "One.")]), item)
    assert [block.get("tool_use_id") for block in merged["content"]] == ["a", "b", None]
