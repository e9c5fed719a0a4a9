"""The profiles themselves: a suite that passes on them means something only if each of their rules can refuse."""

import json

import pytest
from botocore.eventstream import EventStreamBuffer

from context_proxy.providers import catalog
from testbed.profiles import PROFILES
from testbed.profiles.agents import CHATGPT, CLAUDE_SUBSCRIPTION
from testbed.profiles.formats import LISTINGS, thought_signature
from testbed.provider import Provider
from tests.support.clients import assistant, body_for, call, prose, result, system, turns, user
from tests.support.rig import http_client

ID = "abcDEF123"
HI = user("hi")
HEADERS = {"anthropic-version": "2023-06-01"}
MARKED = {"type": "text", "text": "hi", "cache_control": {"type": "ephemeral"}}
USE = {"type": "tool_use", "id": ID, "name": "look", "input": {}}
USED = {"type": "tool_result", "tool_use_id": ID, "content": "ok"}
THOUGHT = {"type": "thinking", "thinking": "hm", "signature": "signed:hm"}


def chat(*messages, **fields):
    return {"messages": list(messages or [HI]), **fields}


def claude(*messages, **fields):
    return chat(*messages, **{"max_tokens": 2000, **fields})


def gemini(*contents, **fields):
    return {"contents": [{"role": role, "parts": parts} for role, *parts in contents or [ASKS]], **fields}


def converse(*messages, **fields):
    return {"messages": [{"role": role, "content": blocks} for role, *blocks in messages or [ASKS]], **fields}


def converse_pair(id_):
    use = {"toolUse": {"toolUseId": id_, "name": "look", "input": {}}}
    return ("assistant", use), ("user", {"toolResult": {"toolUseId": id_, "content": [{"text": "ok"}]}})


ASKS = ("user", {"text": "hi"})
CALL = {"functionCall": {"name": "look", "args": {}}}
SIGNED = ("model", {**CALL, "thoughtSignature": thought_signature({})})
ANSWERS = ("user", {"functionResponse": {"name": "look", "response": {}}})
TOOL_CONFIG = {"toolConfig": {"tools": []}}
BUDGET = {"thinking": {"type": "enabled", "budget_tokens": 2000}}

# By protocol: a sound request, and then requests that some provider refuses.
REQUESTS = {
    "chat": [
        chat(system("Rules."), HI, assistant("Yes?"), HI),
        chat(unheard_of=1),
        chat(max_tokens=10**6),
        chat(max_tokens=2000, **BUDGET),
        chat(stream_options={"include_usage": True}),
        chat(tool_choice="auto"),
        chat({**HI, "unheard_of": 1}),
        chat({**HI, "role": "developer"}),
        chat(user([{"type": "image_url", "image_url": {"url": "data:,"}}])),
        chat(user([MARKED] * 5)),
        chat(system("Rules.")),
        chat(HI, assistant("")),
        chat(HI, assistant(""), HI),
        chat(HI, {**assistant("Yes?"), "tool_calls": []}, HI),
        chat(HI, {**assistant("Yes?"), "reasoning_details": [{"text": "hm", "signature": "no"}]}, HI),
        chat(HI, assistant("Yes?"), system("Rules."), HI),
        chat(HI, result(ID, "ok")),
        chat(HI, call(ID), HI),
        chat(HI, call("x" * 41), result("x" * 41, "ok")),
        chat(HI, call(ID), result(ID, "ok"), HI),
        chat(HI, call(ID), result(ID, "ok"), system("Rules."), HI),
        chat(HI, call(ID), result(ID, "ok"), call(ID), result(ID, "ok")),
    ],
    "responses": [
        body_for("responses", [HI, call(ID), result(ID, "ok")]),
        {"input": "hi", "unheard_of": 1},
        {"input": "hi", "reasoning": {"effort": "low"}},
        {"input": "hi", "max_output_tokens": 1},
        {"input": [HI, {"type": "reasoning", "id": "rs_1", "summary": []}, HI]},
        body_for("responses", [HI, result(ID, "ok")]),
        body_for("responses", [HI, call(ID), HI]),
    ],
    "messages": [
        claude(HI, assistant([THOUGHT, USE]), user([USED])),
        chat(),
        claude(unheard_of=1),
        claude(context_management={"edits": []}),
        claude(max_tokens=10**6),
        claude(temperature=1, top_p=1),
        claude(**BUDGET),
        claude(thinking={"type": "enabled", "budget_tokens": 1}),
        claude(system=[{"type": "text", "text": ""}]),
        claude({**HI, "name": "Ann"}),
        claude(system("Rules."), HI),
        claude(user("")),
        claude(user([{"type": "text", "text": " "}])),
        claude(user([{**MARKED, "annotations": []}])),
        claude(user([MARKED] * 5)),
        claude(user([USED])),
        claude(HI, assistant([USE]), HI),
        claude(HI, assistant([USE]), user([MARKED, USED])),
        claude(HI, assistant([USE]), user([USED]), assistant([USE]), user([USED])),
        claude(HI, assistant([{**USE, "index": 0}]), user([USED])),
        claude(HI, assistant([{**USE, "id": "a:1"}]), user([{**USED, "tool_use_id": "a:1"}])),
        claude(HI, assistant([{**THOUGHT, "thinking": "edited"}, USE]), user([USED])),
    ],
    "gemini": [
        gemini(ASKS, ("model", CALL), ANSWERS, ASKS, SIGNED, ANSWERS),  # an earlier turn needs no signature
        gemini(unheard_of=1),
        gemini(tools=[{"functionDeclarations": [{"parameters": {"properties": {"a": {"const": 1}}}}]}]),
        gemini(generationConfig={"maxOutputTokens": 10**6}),
        gemini(("assistant", {"text": "Yes?"})),
        gemini(("user",)),
        gemini(SIGNED, ANSWERS),
        gemini(ASKS, ANSWERS),
        gemini(ASKS, (*SIGNED, CALL), ANSWERS),
        gemini(ASKS, ("model", CALL), ANSWERS),
        gemini(ASKS, ("model", {**CALL, "thoughtSignature": "bm8="}), ANSWERS),
    ],
    "converse": [
        converse(ASKS, *converse_pair(ID), **TOOL_CONFIG),
        converse(inferenceConfig={"maxTokens": 10**6}),
        converse(additionalModelRequestFields={"store": False}),
        converse(("assistant", {"text": "Yes?"}), ASKS),
        converse(ASKS, ASKS),
        converse(("user",)),
        converse(("user", {"text": ""})),
        converse(ASKS, *converse_pair(ID)),
        converse(ASKS, *converse_pair("a b"), **TOOL_CONFIG),
        converse(converse_pair(ID)[1], **TOOL_CONFIG),
        converse(ASKS, converse_pair(ID)[0], ASKS, **TOOL_CONFIG),
    ],
    "ollama": [chat(), chat(user([MARKED])), chat(HI, call(ID)), chat(think=True)],
}
# A path, the protocol there, and the header that holds the key.
ENTRANCES = {
    "openai": ("/v1/chat/completions", "chat", "authorization"),
    "azure": ("/openai/deployments/{}/chat/completions?api-version=2024-10-21", "chat", "api-key"),
    "anthropic": ("/v1/messages", "messages", "x-api-key"),
    "gemini": ("/v1beta/models/{}:generateContent", "gemini", "x-goog-api-key"),
    "bedrock": ("/model/{}/converse", "converse", "authorization"),
    "mistral": ("/v1/chat/completions", "chat", "authorization"),
    "deepseek": ("/chat/completions", "chat", "authorization"),
    "openrouter": ("/api/v1/chat/completions", "chat", "authorization"),
    "vllm": ("/v1/chat/completions", "chat", "authorization"),
}


def read(profile, protocol, body, headers=HEADERS, window=None):
    if profile.name == "bedrock" and protocol == "messages" and headers:
        body = {**body, "anthropic_version": "bedrock-2023-05-31"}  # it takes the version in the body
    return profile.read(protocol, "", headers, body, window)


@pytest.mark.parametrize("profile", PROFILES.values(), ids=PROFILES)
def test_each_rule_is_the_first_to_refuse_some_request(profile):
    refusing = []
    for protocol in set(profile.endpoints.values()) - {"embeddings", *LISTINGS}:
        sound, *faulty = REQUESTS[protocol]
        assert profile.refusal(read(profile, protocol, sound), window=None) is None
        for seen in (*(read(profile, protocol, body) for body in faulty), read(profile, protocol, sound, headers={})):
            refusing.append(next((rule for rule in profile.rules if rule.broken_by(seen)), None))
    assert [rule.message for rule in profile.rules if rule not in refusing] == []


CODEX = {"input": [{"role": "developer", "content": "Rules."}, HI], "store": False, "stream": True}
CLAUDE_CODE = claude(HI, system("A note."), system="You are Claude Code, Anthropic's official CLI for Claude.")
REFERENCE = {**USED, "content": [{"type": "tool_reference", "tool_name": "look"}]}


@pytest.mark.parametrize(
    ("profile", "change", "wording"),
    [
        (CHATGPT, {"input": "hi"}, "must be a list"),
        (CHATGPT, {"store": None}, "Store must"),
        (CHATGPT, {"stream": False}, "Stream must"),
        (CHATGPT, {"input": [system("Rules."), HI]}, "System messages"),
        (CHATGPT, {"input": [HI]}, "Instructions"),
        (CHATGPT, {"max_output_tokens": 100}, "Unsupported parameter: max_output_tokens"),
        (CLAUDE_SUBSCRIPTION, {"system": "Rules."}, "Error"),
        (CLAUDE_SUBSCRIPTION, {"system": CLAUDE_CODE["system"] + "\nRules."}, "Error"),
        (CLAUDE_SUBSCRIPTION, {"messages": [system("Rules."), HI]}, "must follow a user"),
        (CLAUDE_SUBSCRIPTION, {"messages": [HI, assistant([USE]), user([REFERENCE])]}, "Tool reference 'look'"),
    ],
)
def test_a_subscription_takes_its_agents_request_and_no_other(profile, change, wording):
    protocol, sound = ("responses", CODEX) if profile is CHATGPT else ("messages", CLAUDE_CODE)
    headers = {**HEADERS, "anthropic-beta": "oauth-2025-04-20"}
    assert profile.refusal(read(profile, protocol, sound, headers), window=None) is None
    assert wording in profile.refusal(read(profile, protocol, sound | change, headers), window=None).message


@pytest.mark.parametrize("name", ENTRANCES)
def test_a_request_needs_the_path_the_key_and_room(name):
    profile, (path, protocol, header) = PROFILES[name], ENTRANCES[name]
    path, sound = path.format(profile.model), REQUESTS[protocol][0]
    scheme = "Bearer " if header == "authorization" else ""
    headers = {**HEADERS, header: scheme + profile.key}
    with Provider(4000, profile) as provider, http_client(f"http://127.0.0.1:{provider.port}") as http:
        assert http.post(path, json=sound, headers=headers).status_code == 200
        assert http.post(f"/other{path}", json=sound, headers=headers).status_code == 404
        for wrong in ({}, {header: f"{scheme}wrong"}):
            reply = http.post(path, json=sound, headers=wrong)
            assert reply.status_code == {"gemini": 400, "bedrock": 403}.get(name, 401)
            assert profile.bad_key.message in reply.text

        provider.window = 10
        reply = http.post(path, json=sound, headers=headers)
        assert reply.status_code == 400
        assert any(refusal.message.partition("{")[0] in reply.text for refusal in profile.overflow.values())


def test_ollama_drops_the_oldest_messages_and_says_nothing():
    profile = PROFILES["ollama"]
    seen = read(profile, "ollama", chat(system("Rules."), *turns(10), HI), window=200)
    assert profile.refusal(seen, 200) is None
    assert seen.tokens <= 200
    assert ("Rules." in seen.text, "#u0-" in seen.text, "#a9-" in seen.text) == (True, False, True)


def test_bedrocks_stream_is_one_that_the_aws_sdk_can_read():
    profile = PROFILES["bedrock"]
    with Provider(profile=profile) as provider, http_client(provider.url) as http:
        path = f"/model/{profile.model}/converse-stream"
        reply = http.post(path, json=converse(), headers={"authorization": f"Bearer {profile.key}"})
    buffer = EventStreamBuffer()
    buffer.add_data(reply.content)
    events = {event.headers[":event-type"]: json.loads(event.payload) for event in buffer}
    assert events["contentBlockDelta"]["delta"] == {"text": "Understood."}
    assert events["metadata"]["usage"]["inputTokens"] == provider.last.tokens


@pytest.mark.parametrize("profile", PROFILES.values(), ids=PROFILES)
def test_its_count_is_not_the_proxys_but_is_near_it(profile):
    text = prose(1, 200)
    assert 0.01 < abs(profile.counting.text(text) / catalog.count(text) - 1) < 0.35
