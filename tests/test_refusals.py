"""Providers' refusals: read, learned from, and put right."""

import json

import pytest

from context_proxy.providers.refusals import Overflow, read_refusal
from testbed.provider import Raw, error
from testbed.replies import Say
from tests.support.clients import MARKER, assistant, events, prose, system, turns, user

LONG = [*turns(40), user("Next.")]


@pytest.mark.parametrize(
    ("message", "window", "prompt"),
    [
        (
            "This model's maximum context length is 8192 tokens. However, your messages resulted in 9001 tokens.",
            8192,
            9001,
        ),
        (
            "Input tokens exceed the configured limit of 272,000 tokens. Your messages resulted in 280,123 tokens.",
            272000,
            280123,
        ),
        ("Your input exceeds the context window of this model.", None, None),
        ("prompt is too long: 210000 tokens > 200000 maximum", 200000, 210000),
        ("The input token count (1200000) exceeds the maximum number of tokens allowed (1048576).", 1048576, 1200000),
        ("The input token count exceeds the maximum number of tokens allowed (131072).", 131072, None),
        ("ValidationException: Input is too long for requested model.", None, None),
        ("maximum context length is 4096 tokens. Your prompt contains at least 3597 input tokens", 4096, None),
        ("The input (5000 tokens) is longer than the model's context length (4096 tokens).", 4096, 5000),
        ({"type": "exceed_context_size_error", "n_prompt_tokens": 2500, "n_ctx": 2048}, 2048, 2500),
        ("The number of tokens to keep is greater than the context length (n_keep: 5000 >= n_ctx: 4096).", 4096, None),
        ("the model is loaded with a context length of only 2048 tokens", 2048, None),
        (
            "This endpoint's maximum context length is 32768 tokens. However, you requested about 40000 tokens",
            32768,
            None,
        ),
        ("Please reduce the length of the messages or completion.", None, None),
        ("Prompt contains 40000 tokens, too large for model with 32768 maximum context length", 32768, 40000),
        (
            "maximum context length is 65536 tokens. You requested 70000 tokens (66000 in the messages, 4000 more)",
            65536,
            66000,
        ),
        ("This model's maximum prompt length is 131072 but the request contains 140000 tokens.", 131072, 140000),
        ("input length and `max_tokens` exceed context limit: 190000 + 20000 > 200000", 200000, 190000),
    ],
)
def test_an_overflow_is_read_with_its_numbers(message, window, prompt):
    found = read_refusal(400, json.dumps({"error": message}).encode())
    assert isinstance(found, Overflow)
    assert (found.window, found.prompt) == (window, prompt)


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (429, "Request too large for gpt-4o on tokens per min (TPM): Limit 30000"),
        (413, "rate_limit_exceeded: Request too large (TPM), please reduce the length of the messages"),
        (400, "Too many tokens, please wait before trying again."),
        (413, "request_too_large"),
        (400, "The maximum tokens you requested exceeds the model limit of 4096"),
        (400, "Invalid max_tokens value, the valid range of max_tokens is [1, 8192]"),
        (400, "max_tokens=9000 cannot be greater than max_model_len, the maximum context length"),
    ],
)
def test_other_refusals_are_not_overflows(status, message):
    assert read_refusal(status, message.encode()) is None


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
    rig = start()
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
