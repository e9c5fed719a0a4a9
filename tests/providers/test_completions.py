"""Summarisers that reason, only stream, or only speak Responses."""

import json

import pytest

from context_proxy.providers.helper_model import CallStyle
from context_proxy.providers.targets import resolve
from context_proxy.settings.schema import Route
from context_proxy.text.plain import without_reasoning
from testbed.provider import error
from testbed.replies import Say
from tests.support.clients import turns, user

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
    style = CallStyle.expected_of(resolve(Route(name=model), model, {}))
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
