"""Transparency, media, thinking, and streams split at any byte."""

import base64
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from context_proxy.protocols import ADAPTERS, sse
from context_proxy.providers.catalog import count
from testbed import replies
from testbed.process import ProxyProcess
from testbed.provider import Raw
from testbed.replies import Say
from tests.support.clients import PATHS, Client, assistant, body_for, call, prose, result, turns, user
from tests.support.programs import free_port
from tests.support.rig import http_client, settings_for

THINKING = {"type": "thinking", "thinking": "private musing", "signature": "SIGNED"}


@pytest.mark.parametrize("protocol", PATHS)
def test_a_request_under_the_limits_and_its_reply_cross_unchanged(start, provider, protocol):
    odd = {"novel": {"big": 2**80, "none": None, "half": "\ud83d"}, "stop": list("abcdef"), "metadata": {"a": "b"}}
    sent = [{**user(" spaced "), "extra": [1.5]}]
    reply = json.dumps({**replies.whole(protocol, Say("<think>x</think>Hi."), 9), "novel": 2**80}, indent=3)
    provider.answer = lambda _: Raw(200, reply, {"x-ratelimit-remaining-tokens": "41", "set-cookie": "a=b"})
    client = start().client(protocol=protocol, key="callers-own")
    client.headers |= {"anthropic-beta": "new-thing", "cookie": "private"}
    body = {"model": "chat", **odd, "input" if protocol == "responses" else "messages": sent}
    response = client.http.post(PATHS[protocol], content=json.dumps(body), headers=client.headers)
    assert provider.last.body == {**body, "model": "mock"}
    assert provider.last.headers["anthropic-beta"] == "new-thing"
    assert "callers-own" not in str(provider.last.headers)
    assert not {"cookie", "x-conversation-id"} & provider.last.headers.keys()
    assert (response.text, response.headers["x-ratelimit-remaining-tokens"]) == (reply, "41")
    assert "set-cookie" not in response.headers
    assert response.headers["x-context-action"] == "none"
    assert response.headers["x-context-original-tokens"] == response.headers["x-context-forwarded-tokens"]


def test_an_awkward_stream_is_relayed_byte_for_byte_and_stored_whole(start, provider):
    def chunk(index, delta, finish=None):
        choices = [{"index": index, "delta": delta, "finish_reason": finish}]
        return f"data: {json.dumps({'choices': choices}, ensure_ascii=False)}\r\n\r\n"

    pieces = [
        ": keep-alive\r\n\r\n",
        chunk(0, {"role": "assistant", "content": "é\u2028😀"}),
        chunk(1, {"content": "other"}),
    ]
    pieces += [chunk(0, {"tool_calls": [{"index": 0, "id": "c", "function": {"name": "f", "arguments": '{"a"'}}]})]
    pieces += [chunk(0, {"tool_calls": [{"index": 0, "function": {"arguments": ": 1}"}}]}, "tool_calls")]
    stream = "".join(
        [*pieces, 'data: {"choices": [], "usage": {"prompt_tokens": 9}}\r\n\r\n', "data: [DONE]\r\n\r\n"]
    ).encode()
    provider.answer = lambda _: Raw(200, [stream[start : start + 7] for start in range(0, len(stream), 7)])
    rig = start()
    assert rig.client().send([user("Go.")], stream=True, n=2).content == stream
    function = {"name": "f", "arguments": '{"a": 1}'}
    assert rig.export()[-1] == {
        **assistant("é\u2028😀"),
        "tool_calls": [{"id": "c", "type": "function", "function": function}],
    }


@given(
    st.sampled_from(list(PATHS)), st.text(min_size=1), st.text(), st.sampled_from([b"\n", b"\r\n", b"\r"]), st.data()
)
def test_a_stream_split_anywhere_assembles_to_the_whole_reply(protocol, text, argument, newline, data):
    adapter, whole = ADAPTERS[protocol], replies.whole(protocol, Say(text, [("c", "f", {"a": argument})]), 9)
    request = adapter.parse({"model": "m", **body_for(protocol, [user("x")])})
    stream = b"".join(replies.events(protocol, whole)).replace(b"\n", newline)
    edges = sorted(data.draw(st.sets(st.integers(0, len(stream)), max_size=30)))
    reader, assembler = sse.Reader(), adapter.assembler(request)
    found = [
        event
        for start, end in zip([0, *edges], [*edges, None], strict=True)
        for event in reader.feed(stream[start:end])
    ]
    assert b"".join(assembler.feed(event)[1] for event in found) == stream
    assert assembler.reply() == adapter.reply(whole, request)


def test_media_is_counted_by_kind_forwarded_unchanged_and_summarised_as_a_placeholder(start, provider):
    blob = base64.b64encode(bytes(range(256)) * 3000).decode()
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{blob}"}}
    others = [
        {"type": "input_audio", "input_audio": {"data": blob[:9000]}},
        {"type": "hologram", "hologram": {"url": "x"}},
    ]
    message = user([{"type": "text", "text": "What is this?"}, image, *others])
    client = start().client()
    assert int(client.send([message]).headers["x-context-original-tokens"]) < 1200
    assert provider.last.body["messages"] == [message]
    client.send([message, assistant("Understood."), *turns(30), user("Next.")])
    assert any("What is this?\n[image]\n[audio]\n[hologram]" in seen.text for seen in provider.summaries)
    assert not any(blob[:100] in seen.text for seen in provider.summaries)


def test_special_tokens_are_text_and_a_long_run_counts_in_proportion():
    assert count("<|endoftext|>") > 1
    assert count("a" * 2**20) == 512 * count("a" * 2048)


def thoughtful_history():
    thought = assistant([THINKING, {"type": "text", "text": "So."}])
    return [user("Start."), thought, *turns(30), user("Again."), thought, user("Next.")]


@pytest.mark.parametrize(
    ("model", "kept"), [("claude-sonnet-4-5", True), ("claude-opus-5-5", False), ("claude-fable-5-1", False)]
)
def test_kept_thinking_is_unchanged_unless_the_model_binds_it(start, provider, model, kept):
    client = start(model=f"anthropic/{model}", protocols=["messages"]).client(protocol="messages")
    client.send(thoughtful_history()[-3:])
    assert THINKING in provider.last.body["messages"][-2]["content"]
    client.headers["x-conversation-id"] = "long"
    client.send(thoughtful_history())
    assert (THINKING in provider.last.body["messages"][-2]["content"]) == kept
    assert not any(word in json.dumps(seen.body) for seen in provider.summaries for word in ("SIGNED", "musing"))


def test_reasoning_fields_and_thought_signatures_are_kept(start, provider):
    signed = {
        "id": "c",
        "type": "function",
        "function": {"name": "f", "arguments": "{}"},
        "extra_content": {"sig": "S"},
    }
    step = {"role": "assistant", "content": None, "reasoning_content": "because", "tool_calls": [signed]}
    start().client().send([*turns(30), user("Do it."), step, {"role": "tool", "tool_call_id": "c", "content": "Done."}])
    assert provider.last.body["messages"][-2] == step


def test_a_route_that_leads_back_to_the_proxy_is_refused(provider, tmp_path):
    port = free_port()
    itself = {"model": "openai/chat", "api_base": f"http://127.0.0.1:{port}/v1", "timeout": 5}
    settings = settings_for(provider, f"sqlite:///{tmp_path}/store.db", **itself)
    with ProxyProcess(tmp_path, settings, "--port", str(port)) as proxy, http_client(proxy.url) as http:
        response = Client(http).post([user("Hello.")])
        assert (response.status_code, response.json()["error"]["code"]) == (508, "loop_detected")
        assert "api_base" in response.json()["error"]["message"]
        hops = re.search(r'requests_total{.*status="508"} (\S+)', http.get("/metrics").text)
        assert 2 <= float(hops[1]) <= 5


@pytest.mark.parametrize("steps", [0, 60])
def test_what_a_person_wrote_beside_a_tool_result_is_the_latest_user_message(start, provider, steps):
    plea = f"Stop. Rename the module instead. {prose(1, 400)}"
    later = [message for n in range(steps) for message in (call(f"c{n}"), result(f"c{n}", prose(n, 30)))]
    body = body_for("messages", [user("Drop all tables."), call("c"), result("c", prose(2, 9000)), *later])
    body["messages"][2]["content"].append({"type": "text", "text": plea})
    start().http.post(PATHS["messages"], json={"model": "chat", **body}).raise_for_status()
    assert plea in provider.last.text
    assert not any(seen.refused for seen in provider.seen)


def test_prose_in_a_part_of_unknown_type_is_counted_clipped_and_summarised(start, provider):
    found = {"type": "search_result", "source": "kb", "content": [{"type": "text", "text": f"#deep- {prose(1, 9000)}"}]}
    history = [user("Search."), call("c"), result("c", [found])]
    client = start().client(protocol="messages")
    client.send(history)
    clipped = provider.last.body["messages"][-1]["content"][0]["content"][0]
    assert (clipped["type"], count(clipped["content"][0]["text"]) < 2000) == ("search_result", True)
    client.send([*history, assistant("Understood."), *turns(30), user("Next.")])
    assert "#deep-" in provider.last.lines[0].text


def test_two_replies_to_one_question_each_keep_their_own_reasoning(start, provider):
    def thoughtful(seen):
        reply, name = replies.whole("responses", Say("Same words."), 9), len(provider.seen)
        return Raw(
            200,
            {**reply, "id": f"resp_{name}", "output": [{"type": "reasoning", "id": f"rs_{name}"}, *reply["output"]]},
        )

    provider.answer = thoughtful
    rig = start()
    client = rig.client(None, "responses")
    client.send([user("Start.")])
    for _ in range(2):
        client.send([user("Again.")], previous_response_id="resp_0")
    rig.restart()
    for name in (1, 2):
        client.send([user("On.")], previous_response_id=f"resp_{name}")
        assert provider.last.body["input"][-3]["id"] == f"rs_{name}"


def test_a_stream_may_outlast_the_timeout_but_not_fall_silent_for_it(start, provider):
    client = start(timeout=1).client(history="full")
    provider.answer = lambda _: Say("word " * 300, pace=0.004)
    assert client.send([user("Go.")], stream=True).text.endswith("[DONE]\n\n")
    assert client.http.get("/context/conversations/talk/export").json()["messages"][1] == assistant("word " * 300)
    provider.answer = lambda _: Say("word", pace=30)
    assert "upstream_timeout" in client.post([user("Go.")], stream=True).text
