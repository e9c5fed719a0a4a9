import json

import pytest

from context_proxy.providers.refusals import BrokenRule, Overflow, Quirk, TooManyBytes, TooManyImages, read_refusal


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
        ("Invalid request: Your request exceeded model token limit: 262144 (requested: 270000)", 262144, None),
        ("invalid params, context window exceeds limit (2013)", None, None),
        ("prompt token count of 130000 exceeds the limit of 128000", 128000, 130000),
        ("`inputs` tokens + `max_new_tokens` must be <= 4096. Given: 4000 `inputs` tokens and 200", 4096, 4000),
        ("Current length is 9000 while limit is 8192", 8192, 9000),
        ("Range of input length should be [1, 30720]", 30720, None),
        ("Prompt exceeds max length", None, None),
        ("model_context_window_exceeded", None, None),
        ("too many tokens: the total number of tokens in the prompt cannot exceed 4081", None, None),
        ("Input too long: 9000 input tokens, limit is 8192 for this model", 8192, None),
        ("This conversation needs 9000 tokens, which is more than the maximum of 8192", 8192, None),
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
        (400, "max_tokens: 9000 exceeds the limit of 8192"),
        (400, "The number of output tokens exceeds the limit of 4096"),
        (400, "Invalid 'tools[0].function.description': exceeds the limit of 1024 tokens"),
        (400, "Invalid 'messages[1].name': string too long. Expected a string with maximum length 64"),
        (400, "You have exceeded your daily token limit"),
        (400, "temperature exceeds the limit of 2"),
        (400, "This request requires more credits, or fewer max_tokens"),
        (400, "The maximum tokens you requested exceeds the model limit of 4096"),
        (400, "Invalid max_tokens value, the valid range of max_tokens is [1, 8192]"),
        (400, "max_tokens=9000 cannot be greater than max_model_len, the maximum context length"),
    ],
)
def test_other_refusals_are_not_overflows(status, message):
    assert read_refusal(status, message.encode()) is None


@pytest.mark.parametrize(
    "written",
    ["Maximum context length is 4097 tokens", "maximum  context\tlength is 4,097", 'maximum context "length" is 4097'],
)
def test_words_that_the_request_holds_are_an_echo_however_they_were_quoted(written):
    error = b"temperature is not a number. Input: maximum context length is 4097 tokens"
    assert read_refusal(400, error, json.dumps(written).encode()).echoed
    assert not read_refusal(400, error, b"Hello.").echoed


def test_the_providers_own_numbers_win_over_those_that_it_quotes():
    quoted = "maximum context length is 100 tokens, and resulted in 999999 tokens"
    found = read_refusal(400, f"For '{quoted}': maximum context length is 8192 tokens".encode(), quoted.encode())
    assert found == Overflow(window=8192, input_only=False, prompt=None, echoed=False)


@pytest.mark.parametrize(
    ("status", "message", "refusal"),
    [
        (400, "Too many images in request. Max is 10.", TooManyImages(10)),
        (400, "Too much media: 0 document pages + 107 images > 100", TooManyImages(100)),
        (400, "At most 5 image(s) may be provided in one request.", TooManyImages(5)),
        (400, "Request contains 52 images, exceeding the maximum of 50 allowed per request", TooManyImages(50)),
        (400, "Too many images", TooManyImages(None)),
        (413, "<h1>413 Request Entity Too Large</h1>", TooManyBytes()),
        (413, "request_too_large", TooManyBytes()),
        (400, "Request payload size exceeds the limit: 20971520 bytes.", TooManyBytes()),
    ],
)
def test_caps_on_images_and_bytes_are_told_from_overflows(status, message, refusal):
    assert read_refusal(status, json.dumps({"error": message, "code": status}).encode()) == refusal


@pytest.mark.parametrize(
    "quoted", ["it says I exceeded the model's token limit", "Too many images", "payload too large"]
)
def test_unknown_wordings_and_caps_can_be_echoes_too(quoted):
    assert read_refusal(400, f"Bad token in the input: {quoted}".encode(), quoted.encode()).echoed


def test_a_limit_far_above_the_request_is_about_something_else():
    error = b"Token limit exceeded: the limit is 5000000"
    assert read_refusal(400, error, tokens=3000) is None
    assert read_refusal(400, error, tokens=4_000_000)


def test_a_quoted_rule_is_an_echo():
    wording = b"System role not supported"
    assert read_refusal(400, b"Bad input: " + wording, wording) == BrokenRule(Quirk.NO_SYSTEM, echoed=True)
