"""Providers' refusals: read, learned from, and put right."""

import json

import pytest

from testbed.provider import Raw, error
from testbed.replies import Say
from tests.support.clients import MARKER, assistant, events, prose, system, turns, user

LONG = [*turns(40), user("Next.")]


def test_an_overflow_with_no_numbers_is_met_by_shrinking_until_it_fits(start, provider):
    provider.window = None
    answer, summarise = provider.answer, provider.summarise
    provider.answer = lambda seen: error(400, "Input is too long") if seen.tokens > 1200 else answer(seen)
    provider.summarise = lambda seen: error(400, "Input is too long") if seen.tokens > 1200 else summarise(seen)
    rig = start(context_window=None)
    assert rig.client().send(LONG).headers["x-context-action"] == "compressed"
    rig.settle()
    provider.seen.clear()
    rig.client("other").send(LONG)
    assert not any(seen.refused for seen in provider.chats)


def test_an_overflow_code_for_a_prompt_that_fits_is_passed_on(start, provider):
    text = "maximum context length is 2000 tokens. However, you requested 2100 tokens (12 in the messages)"
    provider.answer = lambda _: error(400, text, "context_length_exceeded")
    assert start().client().post([user("Hello.")]).json()["error"]["message"] == text
    assert len(provider.seen) == 1


def test_an_overflow_that_arrives_as_a_stream_event_is_retried_unseen(start, provider):
    provider.window = None
    opening = b'event: response.created\ndata: {"type": "response.created", "response": {}}\n\n'
    failure = b'event: error\ndata: {"type": "error", "code": "context_length_exceeded"}\n\n'
    provider.answer = lambda seen: Raw(200, [opening, failure]) if seen.tokens > 2500 else Say("Fits.")
    kinds = [
        event["type"]
        for event in events(start(context_window=9000).client(protocol="responses").send(LONG, stream=True))
    ]
    assert (kinds.count("response.created"), kinds.count("error"), kinds[-1]) == (1, 0, "response.completed")


@pytest.mark.parametrize("status", [400, 500])
def test_a_template_with_one_system_message_gets_the_summary_merged_from_then_on(start, provider, status):
    refusal = error(status, "System message must be at the beginning.")
    provider.answer = lambda seen: refusal if any(line.role == "system" for line in seen.lines[1:]) else Say("Fine.")
    rig = start(summary={"placement": "system"})
    rig.client().send([system("Be brief."), *LONG])
    rig.restart()
    rig.client("other").send([system("Be brief."), *LONG])
    assert provider.last.lines[0].text.startswith(f"Be brief.\n\n{MARKER}")
    assert sum(seen.refused for seen in provider.seen) == 1


def test_a_template_with_no_system_role_gets_the_summary_as_the_users(start, provider):
    refusal = error(400, "Conversation roles must alternate user/assistant")
    provider.answer = lambda seen: refusal if seen.lines[0].role != "user" else Say("Fine.")
    start().client().send(LONG)
    assert provider.last.lines[0].text.startswith(MARKER)


@pytest.mark.parametrize(
    "wording", ["System role not supported", "Developer instruction is not enabled for this model"]
)
def test_a_refused_system_role_is_retried_once_and_remembered(start, provider, wording):
    provider.answer = lambda seen: error(400, wording) if seen.lines[0].role == "system" else Say("Fine.")
    rig = start()
    rig.client().send(LONG)
    assert [seen.refused for seen in provider.chats] == [True, False]
    rig.restart()
    rig.client("other").send(LONG)
    assert [seen.refused for seen in provider.chats] == [True, False, False]
    assert (provider.last.lines[0].role, provider.last.lines[0].text[: len(MARKER)]) == ("user", MARKER)


def test_thinking_that_is_bound_to_its_history_is_dropped_from_folded_requests_from_then_on(start, provider):
    def answer(seen):
        if MARKER in seen.text and "SIGNED" in json.dumps(seen.body):
            return error(400, "messages.1.content.0: This thinking block is bound to a different conversation.")
        return Say("Fine.")

    provider.answer = answer
    thought = assistant(
        [{"type": "thinking", "thinking": "Hm.", "signature": "SIGNED"}, {"type": "text", "text": "So."}]
    )
    ending = [user("Again."), thought, user("Next.")]
    rig = start()
    rig.client(protocol="messages").send([*turns(40), *ending])
    assert [seen.refused for seen in provider.chats] == [True, False]
    rig.restart()
    rig.client("other", "messages").send([*turns(40), *ending])
    assert [seen.refused for seen in provider.chats] == [True, False, False]
    assert provider.last.body["messages"][-2] == assistant([{"type": "text", "text": "So."}])
    rig.client("short", "messages").send(ending)
    assert provider.last.body["messages"] == ending


def by_bytes(text):
    """About three times the proxy's count for English, and about the same as it for Thai and Chinese."""
    return len(text.encode()) // 2


def in_thai_and_chinese(number):
    return f"สวัสดีครับ 你好世界 🎉 {number} " * 4


def test_a_denser_tokenizer_is_calibrated_from_usage_and_never_refused(start, provider):
    provider.count = by_bytes
    client = start().client()
    for number in range(40):
        client.say(f"{prose(number, 20 + number % 3 * 10)} {in_thai_and_chinese(number)}")
    assert MARKER in provider.last.text
    assert not any(seen.refused for seen in provider.seen)


def test_calibration_follows_a_conversation_into_text_that_the_provider_counts_higher(start, provider):
    provider.count = by_bytes
    client = start(recall={"max_tokens": 0}).client()  # unused room for recall would hide an undercount
    for number in range(80):
        client.say(f"{in_thai_and_chinese(number)} {prose(number, max(number - 20, 0) // 2)}")
    assert not any(seen.refused for seen in provider.seen)
    assert max(seen.tokens for seen in provider.chats[-20:]) > 1400


def test_silent_truncation_is_named_and_does_not_poison_the_count(start, provider, caplog):
    provider.answer = lambda seen: Say("Understood.", prompt_tokens=min(seen.tokens, 500))
    client = start().client()
    client.messages = turns(13)
    assert client.say("One.").headers["x-context-warning"] == "silent_truncation"
    assert "OLLAMA_CONTEXT_LENGTH" in caplog.text
    client.messages += turns(10, first=20)
    assert client.say("Two.").headers["x-context-action"] == "compressed"
    assert not any(seen.refused for seen in provider.seen)


def test_a_request_over_only_by_the_margin_is_left_to_the_provider(start, provider):
    start().client().send([user("word " * 1750)], max_tokens=200)
    assert provider.last.tokens > 1800 * 0.9


@pytest.mark.parametrize("listing", [{"meta": {"n_ctx": 2000}}, {"max_model_len": 2000}, {"context_length": 2000}])
def test_the_window_is_read_from_the_upstreams_listing(start, provider, listing):
    provider.models = [{"id": "other", "context_length": 99_999}, {"id": "mock", **listing}]
    rig = start(context_window=None)
    rig.client().send([*turns(30), user("Hi."), assistant("Hi."), user("Next.")])
    assert MARKER in rig.http.post("/context/preview", json={"model": "chat", "messages": LONG}).text
    assert not any(seen.refused for seen in provider.seen)


def test_a_guessed_window_lowers_max_tokens_and_never_gets_a_request_refused(start, provider):
    provider.window, refusal = None, error(400, "Please reduce the length of the messages or completion.")
    provider.answer = lambda seen: refusal if seen.tokens + seen.max_tokens > 8000 else Say("Fine.")
    rig = start(context_window=None)
    assert rig.client().send([*turns(12), user("Next.")], max_tokens=7400).headers["x-context-action"] == "none"
    rig.client("other").send([user("word " * 7800)])


def test_one_inflated_usage_gets_no_request_refused(start, provider):
    client = start().client()
    provider.answer = lambda seen: Say("Understood.", prompt_tokens=seen.tokens * 8)
    client.say("word " * 500)
    provider.answer = lambda _: Say("Understood.")
    client.say("word " * 1200)
    assert provider.last.lines[-1].text.endswith("word " * 1200)


def test_max_completion_tokens_comes_out_of_the_budget(start, provider):
    rig, history = start(), [*turns(13), user("Next.")]
    assert rig.client().send(history, max_completion_tokens=100).headers["x-context-action"] == "none"
    assert rig.client("other").send(history, max_completion_tokens=900).headers["x-context-action"] == "compressed"
    assert provider.last.body["max_completion_tokens"] == 900
    assert not any(seen.refused for seen in provider.seen)


def test_max_completion_tokens_is_the_field_that_gets_lowered(start, provider):
    start().client().send([*turns(5), user("Next.")], max_completion_tokens=1900)
    assert 1000 <= provider.last.body["max_completion_tokens"] < 1900
    assert "max_tokens" not in provider.last.body
    assert not any(seen.refused for seen in provider.seen)


QUOTED_REFUSALS = ["This model's maximum context length is 900 tokens.", "System role not supported"]


@pytest.mark.parametrize("quoted", QUOTED_REFUSALS)
def test_an_error_that_echoes_the_caller_is_passed_on_and_teaches_nothing(start, provider, quoted):
    provider.answer = lambda seen: error(400, f"Bad temperature, for the input: {seen.lines[-1].text}")
    rig = start()
    refused = rig.client().post([*turns(40), user(f"Why do I get: {quoted} {prose(1, 1000)}")])
    assert refused.json()["error"]["message"].startswith("Bad temperature")
    assert len(provider.chats) <= 2
    assert_nothing_was_learned(rig, provider)


@pytest.mark.parametrize("quoted", QUOTED_REFUSALS)
def test_an_echo_teaches_nothing_even_if_its_retry_is_answered(start, provider, quoted):
    replies = iter([error(400, f"Bad message: {quoted}"), Say("Fine.")])
    provider.answer = lambda _: next(replies)
    rig = start()
    rig.client().send([*turns(40), user(quoted)])
    assert_nothing_was_learned(rig, provider)


def assert_nothing_was_learned(rig, provider):
    provider.answer = lambda _: Say("Fine.")
    rig.client(key="another-tenant").send([*turns(40), user(prose(2, 1000))])
    assert provider.last.lines[0].role == "system"
    assert rig.metric('troubles_total{kind="overflow"') == rig.metric('troubles_total{kind="quirk"') == 0


def test_a_real_overflow_is_put_right_for_a_caller_who_quotes_the_same_error(start, provider):
    question = user("Why do I get: This model's maximum context length is 2000 tokens (context_length_exceeded)?")
    assert start(context_window=50_000).client().send([*turns(40), question]).headers["x-context-action"] != "none"


def test_a_window_is_kept_only_once_a_smaller_retry_has_been_answered(start, provider):
    overflow = error(400, "This model's maximum context length is 900 tokens.")
    provider.answer = lambda seen: overflow if seen.tokens > 900 else error(500, "down")
    rig = start()
    assert rig.client().post([*turns(12), user("Next.")]).status_code == 500
    assert_nothing_was_learned(rig, provider)


def test_the_summarisers_echo_teaches_nothing(start, provider):
    provider.summarise = lambda seen: error(400, seen.text) if "900 tokens" in seen.text else Say("The gist.")
    rig = start()
    rig.client().send([user(QUOTED_REFUSALS[0]), assistant("Hm."), *LONG])
    rig.settle()
    assert_nothing_was_learned(rig, provider)
