"""Calls for summaries, notes, query words and embeddings are handled as the request that they serve."""

import json
import threading
from dataclasses import replace

import pytest
from pydantic import ValidationError

from context_proxy.providers import upstream
from context_proxy.providers.helper_model import BadReplyError, HelperModels, Purpose
from context_proxy.providers.routes import Providers, resolve
from context_proxy.providers.upstream import Caller
from context_proxy.settings.schema import Route
from context_proxy.telemetry.logs import DegradedMode, LogObserver
from context_proxy.text.plain import without_reasoning
from testbed.process import eventually
from testbed.profiles.table import PROFILES
from testbed.provider import Provider, error, note_tags
from testbed.replies import Say
from tests.support.clients import PATHS, body_for, system, turns, user
from tests.support.recorder import Recorder

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:pydantic")  # about LiteLLM's own models

GATEWAY = {"guardrails": ["mask-pii"], "no-log": True, "provider": {"zdr": True}}
OPENAI = {"user": "ann", "safety_identifier": "hash", "store": True, "metadata": {"team": "red"}}
ANTHROPIC = {"metadata": {"user_id": "ann"}, "inference_geo": "us"}
FIELDS = {"chat": OPENAI, "responses": OPENAI, "messages": ANTHROPIC}
VECTOR = {"data": [{"embedding": [1.0, 0.5], "index": 0}], "usage": {"prompt_tokens": 1, "total_tokens": 1}}
LONG_CHAT = [system("You are Ann's own agent."), *turns(30), user("What about the river?")]


def post(rig, protocol, fields, headers=None, messages=LONG_CHAT):
    body = {"model": "chat", **body_for(protocol, messages), **fields}
    response = rig.http.post(PATHS[protocol], json=body, headers=headers).raise_for_status()
    rig.settle()
    return response


def of(body, fields):
    return {name: body[name] for name in fields if name in body}


@pytest.mark.parametrize("transport", ["direct", "litellm"])
@pytest.mark.parametrize("upstream", PATHS)
@pytest.mark.parametrize("protocol", PATHS)
def test_every_call_to_a_gateway_has_the_requests_fields_and_headers(start, protocol, upstream, transport):
    fields = {**GATEWAY, **FIELDS[protocol], "cost_centre": 7}
    with Recorder({"/v1/embeddings": VECTOR}) as gateway:
        shared = {"api_base": f"{gateway.url}/v1", "protocols": [upstream], "transport": transport}
        others = [{"name": name, "model": f"openai/{name}", **shared} for name in ("notes", "words", "vectors")]
        recall = {"notes_route": "notes", "query_route": "words", "embedding_route": "vectors"}
        listed = {"forward_fields": "cost_centre", "forward_headers": ["x-team", "user-*"]}
        rig = start(routes=others, recall=recall, **listed, **shared)
        post(rig, protocol, {}, messages=[user("Hi.")])  # query words do not wait for LiteLLM to load
        gateway.received.clear()
        post(rig, protocol, fields, {"x-team": "red", "user-agent": "agent/1"})
    assert {one.body["model"] for one in gateway.posts} == {"mock", "notes", "words", "vectors"}
    for one in gateway.posts:
        is_own = "SUMMARIZED CONTEXT" not in str(one.body)
        assert fields["metadata"].items() <= one.body["metadata"].items()
        assert of(one.body, fields) | {"metadata": None} == fields | {"metadata": None}
        assert one.headers["x-team"] == "red"
        assert not is_own or ("agent/1" not in str(one.headers) and "Ann's own agent" not in str(one.body))


@pytest.mark.parametrize("upstream", PATHS)
@pytest.mark.parametrize("protocol", PATHS)
def test_a_bridged_stream_keeps_the_gateways_fields(start, provider, protocol, upstream):
    provider.window = None
    rig = start(protocols=[upstream], transport="litellm")
    assert "stood" in post(rig, protocol, {**GATEWAY, "stream": True}, messages=[user("Hi.")]).text
    assert of(provider.last.body, GATEWAY) == GATEWAY


@pytest.mark.parametrize("transport", ["direct", "litellm"])
@pytest.mark.parametrize("protocol", PATHS)
def test_the_summariser_is_asked_with_the_fields_of_the_requests_protocol(start, provider, protocol, transport):
    post(
        start(transport=transport, protocols=[protocol] if transport == "litellm" else list(PATHS)),
        protocol,
        FIELDS[protocol],
    )
    assert provider.summaries
    for seen in provider.summaries:
        assert (seen.protocol, of(seen.body, FIELDS[protocol])) == (protocol, FIELDS[protocol])


@pytest.mark.parametrize("vendor", ["openai", "anthropic", "mistral", "gemini"])
@pytest.mark.parametrize("protocol", PATHS)
def test_a_strict_vendor_refuses_none_of_the_calls(start, protocol, vendor):
    with Provider(8000, PROFILES[vendor]) as strict:
        response = post(start({"routes": [strict.route(context_window=2000)]}), protocol, FIELDS[protocol])
    assert response.headers["x-context-action"] == "compressed"
    assert [seen.body.keys() for seen in strict.seen if seen.refused] == []


def test_another_address_gets_none_of_them_but_a_fallbacks_does(start, provider):
    with Recorder() as elsewhere, Recorder() as spare:
        routes = [
            {"name": "notes", "model": "openai/m", "api_base": f"{elsewhere.url}/v1"},
            {"name": "spare", "model": "openai/m", "api_base": f"{spare.url}/v1"},
            {"name": "small", "model": "openai/m", "api_base": f"{spare.url}/v1/chat/completions"},
        ]
        own = {"summary": {"route": "small"}, "recall": {"notes_route": "notes"}, "forward_headers": "x-team"}
        post(start(routes=routes, fallbacks="spare", **own), "chat", GATEWAY | OPENAI, {"x-team": "red"})
    assert {str((of(one.body, GATEWAY | OPENAI), one.headers.get("x-team"))) for one in elsewhere.posts} == {
        "({}, None)"
    }
    assert spare.posts
    assert all(of(one.body, GATEWAY) == GATEWAY and one.headers["x-team"] == "red" for one in spare.posts)


@pytest.mark.parametrize(
    ("model", "written_in", "protocol", "fields", "expected"),
    [
        ("openai/m", "chat", "embeddings", OPENAI | GATEWAY, {"user": "ann"}),
        ("openai/m", "chat", "responses", OPENAI | GATEWAY, OPENAI),
        (
            "openai/m",
            "chat",
            "chat",
            OPENAI | {"store": False},
            {"user": "ann", "safety_identifier": "hash", "store": False},
        ),
        ("openai/m", "messages", "chat", ANTHROPIC | GATEWAY, {"user": "ann"}),
        ("openai/m", "messages", "responses", {"metadata": {"user_id": "a" * 65}}, {"metadata": {"user_id": "a" * 65}}),
        ("anthropic/m", "chat", "messages", OPENAI | GATEWAY, {"metadata": {"user_id": "ann"}}),
        ("anthropic/m", "chat", "messages", {"user": "ann@example.com"}, {}),
        ("openrouter/a/m", "messages", "chat", GATEWAY, GATEWAY),
    ],
)
def test_a_vendors_own_address_gets_only_what_is_valid_there(model, written_in, protocol, fields, expected):
    """Nothing is called."""
    target = resolve(Route(name="chat", model=model), "chat", {})
    assert upstream.carried(fields, written_in, target, protocol) == expected


def test_a_request_that_meets_anothers_job_sends_its_own_text_under_its_own_fields(start, provider):
    provider.summarise = lambda seen: replace(note_tags(seen), delay=0.3)
    rig, chat = start(summary={"wait_seconds": 0}), {"x-conversation-id": "talk"}
    lax = threading.Thread(target=post, args=(rig, "chat", {}, chat, [*turns(30), user("Go on.")]))
    lax.start()
    eventually(lambda: provider.summaries)
    post(rig, "chat", GATEWAY, chat, [*turns(30), *turns(30, first=100), user("Go on.")])
    lax.join()
    later = [seen for seen in provider.summaries if "#u100-" in seen.text or "#u110-" in seen.text]
    assert later
    assert all(of(seen.body, GATEWAY) == GATEWAY for seen in later)


def test_a_field_that_the_gateway_fails_on_does_not_rest_the_summariser_for_others(start, provider):
    provider.summarise = lambda seen: error(404, "No endpoints.") if "provider" in seen.body else note_tags(seen)
    rig = start()
    assert post(rig, "chat", GATEWAY, {"x-conversation-id": "one"}).headers["x-context-action"] == "degraded"
    assert post(rig, "chat", {}, {"x-conversation-id": "two"}).headers["x-context-action"] == "compressed"


def test_the_prompt_cannot_be_named_as_a_field_to_carry():
    with pytest.raises(ValidationError, match="part of the prompt"):
        Route(name="chat", forward_fields="system")


# Summarisers that reason, only stream, or only speak Responses.

LONG = [*turns(40), user("Next.")]
GIST = Say("The gist.")
STARVED = Say("The user began a plan. They then dec", cut_off=True)
PROTOCOLS = ["chat", "responses", "messages"]


def effort_of(seen):
    body = seen.body
    if body.get("thinking") == {"type": "disabled"}:
        return "none"
    return body.get("reasoning_effort") or body.get("reasoning", body.get("output_config", {})).get("effort")


def assert_summarised(rig, provider, protocol="chat", name="talk"):
    assert rig.client(name, protocol).send(LONG).headers["x-context-action"] == "compressed"
    assert "The gist." in provider.last.text
    assert "began a plan" not in provider.last.text


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_reasoner_gets_room_and_the_least_effort_that_it_takes(start, provider, protocol):
    def reasoner(seen):
        if effort_of(seen) in ("none", "minimal"):
            return error(400, "This reasoning effort is not supported.")
        return GIST if effort_of(seen) == "low" and seen.max_tokens > 500 else STARVED

    provider.summarise = reasoner
    rig = start(protocols=[protocol])
    assert_summarised(rig, provider, protocol)
    rig.settle()
    provider.seen.clear()
    assert_summarised(rig, provider, protocol, "other")
    assert {effort_of(seen) for seen in provider.summaries} == {"low"}


def test_a_small_limit_is_raised_and_an_effort_that_is_refused_in_any_words_is_withdrawn(start, provider):
    def strict(seen):
        if effort_of(seen):
            return error(400, "Extra inputs are not permitted")
        return GIST if seen.max_tokens > 500 else error(400, "Please try again with higher max_tokens.")

    provider.summarise = strict
    assert_summarised(start(), provider)


def test_room_for_reasoning_stays_within_the_longest_reply(start, provider):
    def capped(seen):
        if seen.max_tokens > 2048:
            return error(400, f"max_tokens is too large: {seen.max_tokens}. This model supports at most 2048.")
        return GIST if seen.max_tokens > 2000 else STARVED

    provider.window, provider.summarise = None, capped
    assert_summarised(start(context_window=100_000, compression={"max_tokens": 2000}), provider)


def test_a_sentence_that_reasoning_left_room_for_never_stands_for_the_span(start, provider):
    provider.summarise = lambda _: STARVED
    assert start().client().send(LONG).headers["x-context-action"] == "degraded"
    assert "began a plan" not in provider.last.text


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_model_that_only_streams_is_streamed(start, provider, protocol):
    provider.summarise = lambda seen: GIST if seen.body.get("stream") else error(400, "Stream must be set to true")
    assert_summarised(start(protocols=[protocol]), provider, protocol)


def test_a_model_that_asks_for_responses_gets_them(start, provider):
    refusal = error(404, "This model is only supported in v1/responses and not in v1/chat/completions.")
    provider.summarise = lambda seen: GIST if seen.protocol == "responses" else refusal
    assert_summarised(start(protocols=["chat"]), provider)


def test_a_model_that_the_table_lists_for_responses_alone_serves_chat_clients_and_summarises(start, provider):
    provider.summarise = lambda _: GIST
    assert_summarised(start(model="openai/gpt-5-codex", protocols=None), provider)
    assert {seen.protocol for seen in provider.seen} == {"responses"}


def test_a_reasoner_that_only_streams_is_asked_through_litellm(start, provider):
    def reasoner(seen):
        if not seen.body.get("stream"):
            return error(400, "This model only supports stream mode.")
        return GIST if seen.max_tokens > 500 else STARVED

    provider.summarise = reasoner
    assert_summarised(start(transport="litellm", protocols=["chat"]), provider)


def test_a_model_that_does_not_reason_is_asked_plainly(start, provider):
    start().client().send(LONG)
    assert {json.dumps(sorted(seen.body)) for seen in provider.summaries} == {'["max_tokens", "messages", "model"]'}


@pytest.mark.parametrize(
    ("model", "effort", "has_room"),
    [("gpt-5-mini", "minimal", True), ("gpt-4o", None, False), ("claude-haiku-4-5", None, False)],
)
def test_the_model_table_says_how_to_start(model, effort, has_room):
    style = resolve(Route(name=model), model, {}).profile.first_style
    assert (style.effort, style.reply_limit(100, None) > 100) == (effort, has_room)


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>So.<|return|>", "So."),
        ("<|start|>assistant<|channel|>analysis<|message|>Hm. And", ""),
        ("analysisWe need a summary.assistantfinalSo.", "So."),
        ("[THINK]Hm.[/THINK]So.", "So."),
        ("<|channel>thought\nHm.<channel|>So.", "So."),
        ("<think>Hm.</think><answer>So.</answer>", "So."),
        ("Analysis of the thought was final.", "Analysis of the thought was final."),
    ],
)
def test_reasoning_is_taken_out_of_any_markup(reply, answer):
    assert without_reasoning(reply) == answer


@pytest.mark.parametrize(("reply", "verdict"), [("yes", True), ("Perhaps.", None)])
def test_a_new_kind_of_call_needs_only_a_prompt_and_a_reader(start, provider, caplog, monkeypatch, reply, verdict):
    monkeypatch.setattr("context_proxy.concurrency.tasks.FIRST_PAUSE", 30)
    provider.answer = provider.summarise = lambda _: Say(reply)
    rig = start()
    purpose = Purpose(DegradedMode.NOTES, warning="{problem}. Nothing is judged.", remedy="judge_route")

    def read(completion):
        if completion.text not in ("yes", "no"):
            raise BadReplyError("its reply was no verdict")
        return completion.text == "yes"

    async def ask():
        providers = Providers(rig.settings.routes, {})
        helpers = HelperModels(providers, rig.engine.profiles, LogObserver(), concurrency=2)
        model = helpers.available(purpose, "chat", Caller("team"))
        answer = await model.ask([user("Is it so?")], read, max_tokens=5, seconds=30, span="judge")
        await providers.close()
        return answer, model.take_spend(), helpers.available(purpose, "chat", Caller("team")) is None

    answer, spend, rests = rig.run(ask())
    assert answer is verdict
    assert spend.input_tokens and spend.output_tokens
    assert rests == ("its reply was no verdict. Nothing is judged." in caplog.text) == (verdict is None)
