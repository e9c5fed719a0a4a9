"""Anthropic and Gemini routes through LiteLLM, on those providers' own wire formats."""

import json

import httpx
import pytest
import respx

from testbed import replies
from testbed.replies import Say
from tests.support.clients import MARKER, assistant, call, events, result, system, turns, user

LONG = [system("Be brief."), *turns(30), user("Look."), call("toolu_1"), result("toolu_1", "Found.")]
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object", "properties": {}}}}]
HOSTED = {"api_base": None, "protocols": None, "transport": "litellm", "summary": {"wait_seconds": 120}}


@pytest.fixture
def hosts():
    with respx.mock(assert_all_called=False) as router:
        router.route(host="127.0.0.1").pass_through()
        yield router


def anthropic_reply(request):
    whole = replies.whole("messages", Say("From Claude."), 900)
    if not json.loads(request.content).get("stream"):
        return httpx.Response(200, json=whole, headers={"anthropic-ratelimit-tokens-remaining": "41"})
    stream = b"".join(replies.events("messages", whole))
    return httpx.Response(200, content=stream, headers={"content-type": "text/event-stream"})


def gemini_reply(request):
    candidate = {"content": {"role": "model", "parts": [{"text": "From Gemini."}]}, "finishReason": "STOP"}
    body = {"candidates": [candidate], "usageMetadata": {"promptTokenCount": 900, "candidatesTokenCount": 3}}
    if "streamGenerateContent" in request.url.path:
        return httpx.Response(
            200, text=f"data: {json.dumps(body)}\r\n\r\n", headers={"content-type": "text/event-stream"}
        )
    return httpx.Response(200, json=body)


@pytest.mark.parametrize("stream", [False, True])
def test_anthropic(start, hosts, stream):
    route = hosts.post("https://api.anthropic.com/v1/messages").mock(side_effect=anthropic_reply)
    rig = start(model="anthropic/claude-sonnet-4-5", **HOSTED)
    response = rig.client().send(LONG, tools=TOOLS, stream=stream, max_tokens=100)
    request = next(made.request for made in route.calls if b'"tools"' in made.request.content)
    body = json.loads(request.content)
    assert (request.headers["x-api-key"], body["model"]) == ("provider-secret", "claude-sonnet-4-5")
    assert [block["text"] for block in body["system"]][:1] == ["Be brief."]
    assert body["system"][1]["text"].startswith(f"{MARKER}From Claude.")
    assert [message["content"][-1]["type"] for message in body["messages"][-2:]] == ["tool_use", "tool_result"]
    assert b"cache_control" in request.content
    assert rig.export()[-1]["content"] == "From Claude."
    assert stream or response.headers["anthropic-ratelimit-tokens-remaining"] == "41"


@pytest.mark.parametrize("stream", [False, True])
def test_gemini(start, hosts, stream):
    route = hosts.post(host="generativelanguage.googleapis.com").mock(side_effect=gemini_reply)
    rig = start(model="gemini/gemini-2.5-flash", **HOSTED)
    rig.client().send(LONG, tools=TOOLS, stream=stream)
    body = next(json.loads(made.request.content) for made in route.calls if b'"tools"' in made.request.content)
    instruction = body.get("system_instruction") or body["systemInstruction"]
    assert f"Be brief.\n\n{MARKER}From Gemini." in instruction["parts"][-1]["text"]
    assert [content["role"] for content in body["contents"]][:2] == ["user", "model"]
    assert rig.export()[-1]["content"] == "From Gemini."


def test_anthropics_overflow_is_learned_through_litellm(start, hosts):
    def limited(request):
        if len(request.content) < 9000:
            return anthropic_reply(request)
        error = {"type": "invalid_request_error", "message": "prompt is too long: 3100 tokens > 1500 maximum"}
        return httpx.Response(400, json={"type": "error", "error": error})

    hosts.post("https://api.anthropic.com/v1/messages").mock(side_effect=limited)
    client = start(model="anthropic/claude-sonnet-4-5", context_window=None, **HOSTED).client()
    assert client.send([*turns(30), user("Next.")]).headers["x-context-action"] == "compressed"


@pytest.mark.parametrize("protocol", ["chat", "responses", "messages"])
def test_a_stream_that_anthropic_cuts_short_gets_no_invented_ending(start, provider, protocol):
    provider.answer = lambda _: Say("From Claude.", stop_after=3)
    rig = start(model="anthropic/claude-sonnet-4-5", protocols=None, transport="litellm")
    assert "error" in events(rig.client(protocol=protocol).send([user("Go.")], stream=True))[-1]
    assert rig.conversations() == []


def test_an_image_url_is_never_fetched(start, hosts, provider):
    picture = hosts.get(host="pictures.example").respond(200, content=b"png")
    hosts.post(host="generativelanguage.googleapis.com").mock(side_effect=gemini_reply)
    image = {"type": "image_url", "image_url": {"url": "http://pictures.example/cat"}}
    response = (
        start(model="gemini/gemini-2.5-flash", **HOSTED).client().post([user([image]), assistant("Hm."), user("So?")])
    )
    assert response.status_code == 400
    assert "MAX_IMAGE_URL_DOWNLOAD_SIZE_MB" in response.text
    assert not picture.called
