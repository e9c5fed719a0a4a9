"""What reaches a provider when LiteLLM bridges the client's protocol to another."""

import json

import pytest

from context_proxy.providers import bridge
from testbed.provider import error
from testbed.replies import Say
from tests.support.clients import MARKER, assistant, call, result, system, turns, user

MINI = {"model": "openai/gpt-4o-mini", "protocols": ["chat"]}
CLAUDE = {"model": "anthropic/claude-sonnet-4-5", "protocols": ["messages"]}
SCHEMA = {"type": "object", "properties": {}}
LOOK = {"type": "function", "name": "look", "parameters": SCHEMA}
TOOLS = {
    "chat": [{"type": "function", "function": {"name": "look", "parameters": SCHEMA}}],
    "responses": [LOOK],
    "messages": [{"name": "look", "input_schema": SCHEMA}],
}
RUN = [user("Look."), call("c1"), result("c1", "Found.")]
HELLO = [user("Hello.")]


@pytest.fixture(autouse=True)
def no_window(provider):
    provider.window = None


def ignored(response):
    return response.headers.get("x-context-ignored", "").split(", ")


def tool_names(seen):
    return [tool.get("function", tool)["name"] for tool in seen.body["tools"]]


@pytest.mark.parametrize(
    ("protocol", "route", "fields", "left_out"),
    [
        (
            "chat",
            CLAUDE,
            {"store": False, "seed": 1, "presence_penalty": 0, "prompt_cache_key": "k", "logprobs": False, "n": 1},
            ["logprobs", "presence_penalty", "prompt_cache_key", "seed", "store"],
        ),
        (
            "responses",
            MINI,
            {"reasoning": {"effort": "low"}, "text": {"verbosity": "low"}},
            ["reasoning", "text.verbosity"],
        ),
        (
            "messages",
            MINI,
            {"thinking": {"type": "adaptive"}, "output_config": {"effort": "medium"}, "metadata": {"user_id": "u"}},
            ["metadata", "output_config.effort", "thinking"],
        ),
        ("messages", {**MINI, "model": "openai/o3"}, {"temperature": 0.2}, ["temperature"]),
    ],
)
def test_a_field_that_the_model_cannot_take_is_left_out_and_named(start, provider, protocol, route, fields, left_out):
    response = start(**route).client(protocol=protocol).send(HELLO, **fields)
    assert ignored(response) == left_out
    assert not provider.last.body.keys() & {*left_out, "reasoning_effort", "verbosity"}


def test_a_field_that_the_model_takes_is_kept(start, provider):
    client = start(**{**MINI, "model": "openai/gpt-5"}).client(protocol="responses")
    response = client.send(HELLO, reasoning={"effort": "low"}, text={"verbosity": "low"})
    assert "x-context-ignored" not in response.headers
    assert (provider.last.body["reasoning_effort"], provider.last.body["verbosity"]) == ("low", "low")


def test_a_schema_is_kept_when_the_field_beside_it_is_left_out(start, provider):
    text = {"verbosity": "low", "format": {"type": "json_schema", "name": "answer", "schema": SCHEMA}}
    start(**MINI).client(protocol="responses").send(HELLO, text=text)
    assert provider.last.body["response_format"]["json_schema"]["name"] == "answer"


@pytest.mark.parametrize(
    ("protocol", "route", "fields"),
    [
        ("chat", CLAUDE, {"n": 2}),
        ("chat", CLAUDE, {"logprobs": True}),
        ("messages", {**MINI, "model": "openai/gpt-5"}, {"stop_sequences": ["END"]}),
        ("responses", {"model": "perplexity/sonar", "protocols": None}, {"tools": [LOOK]}),
    ],
)
def test_a_field_that_the_answer_depends_on_is_refused(start, provider, protocol, route, fields):
    response = start(**route).client(protocol=protocol).post(HELLO, **fields)
    assert response.status_code == 400
    assert f"does not support {next(iter(fields))}" in response.json()["error"]["message"]
    assert provider.seen == []


@pytest.mark.parametrize("model", ["openai/gpt-4o-mini", "openai/claude-sonnet-4-5"])
def test_claude_codes_request_reaches_a_chat_upstream(start, provider, model):
    billing = {"type": "text", "text": "x-anthropic-billing-header: cc_version=2.1.358.79a;"}
    found = result("c1", [{"type": "tool_reference", "tool_name": "fetch"}])
    deferred = {"name": "fetch", "input_schema": SCHEMA, "defer_loading": True}
    search = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    client = start(**{**MINI, "model": model}, context_window=None).client(protocol="messages")
    response = client.send(
        [system([billing, {"type": "text", "text": "Be brief."}]), *HELLO, system("On Linux."), call("c1"), found],
        tools=[*TOOLS["messages"], deferred, search],
        max_tokens=128_000,
        thinking={"type": "adaptive"},
    )
    seen = provider.last
    assert seen.max_tokens == (16_384 if "mini" in model else 64_000)
    assert (seen.lines[0].text, "On Linux." in seen.text) == ("Be brief.", True)
    assert "fetch" in seen.lines[-1].text
    assert tool_names(seen) == ["look", "fetch"]
    assert f"tools.{search['type']}" in ignored(response)


def test_an_unknown_models_refusals_are_learned(start, provider):
    def answer(seen):
        if seen.max_tokens > 500:
            return error(400, "max_tokens is too large: 900. This model supports at most 500 completion tokens.")
        return error(400, '"mock" does not support thinking') if "reasoning_effort" in seen.body else Say("Hello.")

    provider.answer = answer
    rig = start(protocols=["chat"])
    for _ in range(2):
        response = rig.client(protocol="responses").send(HELLO, max_tokens=900, reasoning={"effort": "low"})
        assert ignored(response) == ["reasoning"]
        rig.restart()  # what was learned is in the store
    assert [seen.refused for seen in provider.seen] == [True, True, False, False]
    assert provider.last.max_tokens == 500


def codex_request(rig, **extra):
    namespace = {"type": "namespace", "name": "clock", "description": "Time.", "tools": [{**LOOK, "name": "sleep"}]}
    tools = [namespace, {"type": "custom", "name": "patch"}, {"type": "web_search"}]
    items = [
        {"type": "additional_tools", "role": "developer", "tools": tools},
        {"role": "developer", "content": [{"type": "input_text", "text": "One."}]},
        {"role": "developer", "content": "Two."},
        *HELLO,
    ]
    return rig.http.post("/v1/responses", json={"model": "chat", "input": items, **extra})


def test_codexs_tools_are_bridged_but_for_its_web_search(start, provider):
    search = {"type": "tool_search", "execution": "client", "description": "Finds tools.", "parameters": SCHEMA}
    response = codex_request(start(**MINI), tools=[search], include=["reasoning.encrypted_content"])
    assert ignored(response) == ["include", "tools.web_search"]
    assert sorted(tool_names(provider.last)) == ["clock__sleep", "patch", "tool_search"]
    assert "web_search_options" not in provider.last.body


def test_a_search_that_the_request_is_for_is_refused(start, provider):
    rig = start(**MINI)
    alone = rig.client(protocol="messages").post(HELLO, tools=[{"type": "web_search_20250305", "name": "web_search"}])
    for response in (alone, codex_request(rig, tool_choice={"type": "web_search"})):
        assert (response.status_code, "web_search" in response.text) == (400, True)
    assert provider.seen == []


def test_codexs_developer_messages_become_one_system_message(start, provider):
    codex_request(start(**MINI), instructions="Zero.").raise_for_status()
    assert [line.text for line in provider.last.lines] == ["Zero.\n\nOne.\n\nTwo.", "Hello."]
    assert "patch" in tool_names(provider.last)


def marks(seen):
    return [index for index, message in enumerate(seen.body["messages"]) if "cache_control" in json.dumps(message)]


@pytest.mark.parametrize("protocol", ["chat", "responses"])
def test_a_conversation_that_is_bridged_to_claude_is_marked_for_its_cache(start, provider, protocol):
    rig = start(**CLAUDE, recall={"max_tokens": 300})
    rig.client("lone", protocol).send(HELLO)
    assert marks(provider.last) == []
    rig.client("agent", protocol).send(RUN, tools=TOOLS[protocol])
    assert marks(provider.last) == [2]
    assert "cache_control" not in json.dumps(rig.export("agent"))

    # The question loses its recalled passages in the next request, so the message before it has a mark as well.
    rig.client("long", protocol).send([user("The code is quokka."), assistant("Ok."), *turns(30), user("Which code?")])
    last = len(provider.last.body["messages"]) - 1
    assert MARKER in provider.last.text
    assert marks(provider.last) == [last - 1, last]


@pytest.mark.parametrize(
    "route", [{**CLAUDE, "cache_breakpoints": False}, {"model": "openai/claude-sonnet-4-5"}], ids=["off", "native"]
)
def test_responses_gets_no_marks(start, provider, route):
    start(**route).client(protocol="responses").send([*turns(30), *RUN], tools=[LOOK])
    assert "cache_control" not in json.dumps(provider.last.body)


def test_a_refusal_that_quotes_the_client_teaches_nothing(start, provider):
    def answer(seen):
        effort = seen.body.get("reasoning_effort", "low")
        return Say("Hello.") if effort == "low" else error(400, f"Invalid value: '{effort}'.")

    provider.answer = answer
    rig = start(**{**MINI, "model": "openai/gpt-5"})
    effort = "supports at most 20 completion tokens, and does not support thinking"
    rig.client("one", "responses").post(HELLO, max_tokens=900, reasoning={"effort": effort})
    assert provider.seen[0].body["reasoning_effort"] == effort
    rig.client("other", "responses").send(HELLO, max_tokens=900, reasoning={"effort": "low"})
    assert (provider.last.max_tokens, provider.last.body.get("reasoning_effort")) == (900, "low")


def test_litellm_is_not_given_strings_that_it_would_parse_into_too_many_values(start, provider, monkeypatch):
    monkeypatch.setattr("context_proxy.size_limits.MAX_VALUES", 300)
    response = start(**CLAUDE).client().post([*RUN[:2], result("c1", json.dumps([0] * 300))])
    assert (response.json()["error"]["code"], provider.seen) == ("too_many_values", [])


def test_litellm_is_asked_once_about_each_model_and_value(start, provider, monkeypatch):
    asked, is_accepted = [], bridge._is_accepted
    monkeypatch.setattr(bridge, "_is_accepted", lambda *given: asked.append(given) or is_accepted(*given))
    rig = start(routes=[{"name": "o3", **MINI, "model": "openai/o3"}], **MINI)
    kept = []
    for model, temperature in [("chat", 0.2), ("o3", 0.2), ("o3", 1)] * 2:
        body = {"model": model, "input": "Hello.", "temperature": temperature}
        rig.http.post("/v1/responses", json=body).raise_for_status()
        kept.append(provider.last.body.get("temperature"))
    assert (kept, len(asked)) == ([0.2, None, 1] * 2, 3)
