"""The three stream assemblers, fed event by event."""

import json

import pytest

from context_proxy.errors import ProxyError
from context_proxy.protocols import ADAPTERS, sse
from context_proxy.protocols.base import EventKind
from testbed import replies

FILTER_RESULTS = {"choices": [], "prompt_filter_results": [{"prompt_index": 0}]}
KEEP_ALIVES = [
    b": still here\n\n",
    b"event: heartbeat\n\n",
    b"data:\n\n",
    b"data:  \r\ndata:\r\n\r\n",
    b'event: ping\ndata: {"type": "ping"}\n\n',
    b'event: keepalive\ndata: {"type": "keepalive", "sequence_number": 3}\n\n',
]


def assembler_for(protocol):
    adapter = ADAPTERS[protocol]
    return adapter.assembler(adapter.parse({"model": "m", adapter.field: [{"role": "user", "content": "Go."}]}))


def event_of(raw):
    (event,) = sse.read(raw)
    return event


def feed(assembler, *payloads):
    return [assembler.feed(event_of(sse.encode(payload)))[0] for payload in payloads]


def chunk(**delta):
    return {"choices": [{"index": 0, "delta": delta}]}


def chat_message_from(*chunks):
    assembler = assembler_for("chat")
    feed(assembler, *chunks)
    return assembler.reply().items[0]


@pytest.mark.parametrize("protocol", ADAPTERS)
@pytest.mark.parametrize("raw", KEEP_ALIVES)
def test_a_keep_alive_is_recognised_anywhere_and_adds_nothing_to_the_reply(protocol, raw):
    whole = replies.whole(protocol, replies.Say("Hello there.", [("c", "f", {"a": 1})]), 9)
    assembler = assembler_for(protocol)
    for event in sse.read(b"".join(replies.events(protocol, whole))):
        assert assembler.feed(event_of(raw)) == (EventKind.KEEP_ALIVE, raw)
        assert assembler.feed(event)[0] is not EventKind.KEEP_ALIVE
    assert assembler.reply() == ADAPTERS[protocol].reply(whole, None)


@pytest.mark.parametrize("protocol", ADAPTERS)
@pytest.mark.parametrize("raw", [b"data: not json\n\n", b"data: [1]\n\n"])
def test_data_that_cannot_be_read_is_still_data(protocol, raw):
    assert assembler_for(protocol).feed(event_of(raw)) == (EventKind.DATA, raw)


def test_a_chat_chunk_with_no_choices_is_a_prelude_only_before_the_content():
    kinds = feed(assembler_for("chat"), FILTER_RESULTS, {}, chunk(content="Hi."), FILTER_RESULTS)
    assert kinds == [EventKind.PRELUDE, EventKind.PRELUDE, EventKind.DATA, EventKind.DATA]


@pytest.mark.parametrize(
    ("fields", "kind"),
    [({"usage": {"prompt_tokens": 9}}, EventKind.DATA), ({"error": {"message": "Too long."}}, EventKind.ERROR)],
)
def test_a_chat_chunk_with_usage_or_an_error_is_no_prelude(fields, kind):
    assert feed(assembler_for("chat"), {"choices": [], **fields}) == [kind]


def test_a_character_split_between_two_chunks_is_joined():
    assert chat_message_from(chunk(content="\ud83d"), chunk(content="\ude00"))["content"] == "😀"


def test_calls_with_no_index_are_told_apart_by_their_ids():
    message = chat_message_from(
        chunk(tool_calls=[{"id": "a", "function": {"name": "f", "arguments": "{"}}]),
        chunk(tool_calls=[{"id": "", "function": {"name": "f", "arguments": "}"}}]),
        chunk(tool_calls=[{"id": "b", "function": {"name": "g", "arguments": "[]"}}]),
    )
    assert [(call["id"], call["function"]) for call in message["tool_calls"]] == [
        ("a", {"name": "f", "arguments": "{}"}),
        ("b", {"name": "g", "arguments": "[]"}),
    ]


def test_a_signature_closes_a_thinking_block_without_doubling_its_text():
    pieces = [{"thinking": "One, "}, {"thinking": "two."}, {"thinking": "One, two.", "signature": "S"}]
    pieces.append({"thinking": "Three."})
    message = chat_message_from(*(chunk(thinking_blocks=[{"type": "thinking", **piece}]) for piece in pieces))
    assert message["thinking_blocks"] == [
        {"type": "thinking", "thinking": "One, two.", "signature": "S"},
        {"type": "thinking", "thinking": "Three."},
    ]


def test_a_call_cut_off_in_its_input_keeps_an_empty_one():
    assembler = assembler_for("messages")
    call = {"type": "tool_use", "id": "c", "name": "f", "input": {}}
    feed(
        assembler,
        {"type": "content_block_start", "index": 0, "content_block": call},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "input_json_delta", "partial_json": '{"a": '}},
        {"type": "message_delta", "delta": {"stop_reason": "max_tokens"}},
    )
    reply = assembler.reply()
    assert reply.items == [{"role": "assistant", "content": [call]}]
    assert reply.cut_off


def test_a_responses_failure_takes_the_next_sequence_number_even_after_a_keep_alive():
    assembler = assembler_for("responses")
    feed(assembler, {"type": "keepalive", "sequence_number": 7}, {"type": "response.output_text.delta"})
    failure = event_of(assembler.failure(ProxyError(502, "broken", "It broke.")))
    assert json.loads(failure.data)["sequence_number"] == 9
