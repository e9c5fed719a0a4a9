"""Ten providers, each serving one typical model.

The rules and their wordings come from the providers' documentation, their SDKs and servers, and public reports of
their errors. The figures in each `Counting` are rough: they only have to differ from the proxy's count, and from one
another, by about as much as real tokenizers do.
"""

from dataclasses import replace

from testbed.profiles import rules, shapes
from testbed.profiles.profile import Counting, Profile
from testbed.profiles.rules import Refusal, Rule, unknown_fields, value_at


def _only(protocol: str, *group: Rule) -> tuple[Rule, ...]:
    return tuple(replace(rule, protocol=protocol) for rule in group)


_CHAT_FIELDS = """
    model messages audio frequency_penalty function_call functions logit_bias logprobs max_completion_tokens max_tokens
    metadata modalities moderation n parallel_tool_calls prediction presence_penalty prompt_cache_key
    prompt_cache_options prompt_cache_retention response_format safety_identifier seed service_tier stop store stream
    stream_options temperature tool_choice tools top_logprobs top_p user verbosity web_search_options
"""  # and reasoning_effort, but only for a model that reasons
_RESPONSES_FIELDS = """
    model input background client_metadata context_management conversation include instructions max_output_tokens
    max_tool_calls metadata moderation parallel_tool_calls previous_response_id prompt prompt_cache_key
    prompt_cache_options prompt_cache_retention reasoning safety_identifier service_tier store stream stream_options
    temperature text tool_choice tools top_logprobs top_p truncation user
"""
_UNANSWERED_CALL = (
    "An assistant message with 'tool_calls' must be followed by tool messages responding to each 'tool_call_id'."
)

OPENAI = Profile(
    name="openai",
    prefix="openai",
    model="gpt-4o-mini",
    base_path="/v1",
    endpoints={
        "POST /v1/chat/completions": "chat",
        "POST /v1/responses": "responses",
        "POST /v1/embeddings": "embeddings",
        "GET /v1/models": "models",
    },
    # The proxy knows that OpenAI's own address has Responses. At the mock's address it has to be told.
    extra_settings=lambda key: {"api_key": key, "protocols": ["chat", "responses"]},
    error_body=shapes.openai_error,
    bad_key=Refusal("Incorrect API key provided.", "invalid_api_key", 401),
    unknown_model=Refusal("The model `{}` does not exist or you do not have access to it.", "model_not_found", 404),
    overflow={
        "chat": Refusal(
            "This model's maximum context length is {window} tokens. However, you requested {total} tokens ({prompt} "
            "in the messages, {reply} in the completion). Please reduce the length of the messages or completion.",
            "context_length_exceeded",
        ),
        "responses": Refusal(
            "Your input exceeds the context window of this model. Please adjust your input and try again.",
            "context_length_exceeded",
        ),
    },
    rules=(
        *_only(
            "chat",
            Rule(unknown_fields(_CHAT_FIELDS), "Unrecognized request argument supplied: {}"),
            Rule(
                rules.reply_limit_above(16384),
                "max_tokens is too large: {}. This model supports at most 16384 completion tokens.",
                "invalid_value",
            ),
            Rule(
                rules.without("stream_options", "stream"),
                "The 'stream_options' parameter is only allowed when 'stream' is enabled.",
            ),
            Rule(
                rules.without("tool_choice", "tools"),
                "Invalid value for 'tool_choice': 'tool_choice' is only allowed when 'tools' are specified.",
            ),
            Rule(
                value_at("messages.tool_calls", lambda calls: not calls),
                "Invalid 'messages.tool_calls': empty array. Expected an array with minimum length 1.",
                "empty_array",
            ),
            Rule(
                rules.call_id_unlike(".{1,40}"),
                "Invalid 'messages.tool_calls.id': string too long. Expected a string with maximum length 40.",
                "string_above_max_length",
            ),
            Rule(
                rules.result_without_call,
                "Invalid parameter: messages with role 'tool' must be a response to a preceeding message with "
                "'tool_calls'.",
            ),
            Rule(
                rules.call_without_result,
                _UNANSWERED_CALL + " The following tool_call_ids did not have response messages: {}",
            ),
        ),
        *_only(
            "responses",
            Rule(unknown_fields(_RESPONSES_FIELDS), "Unknown parameter: '{}'.", "unknown_parameter"),
            Rule(
                value_at("reasoning.effort"),
                "Unsupported parameter: 'reasoning.effort' is not supported with this model.",
                "unsupported_parameter",
            ),
            Rule(
                value_at("max_output_tokens", lambda limit: limit < 16),
                "Invalid 'max_output_tokens': integer below minimum value. Expected a value >= 16, but got {} instead.",
                "integer_below_min_value",
            ),
            Rule(
                rules.reasoning_without_its_output,
                "Item '{}' of type 'reasoning' was provided without its required following item.",
            ),
            Rule(rules.result_without_call, "No tool call found for function call output with call_id {}."),
            Rule(rules.call_without_result, "No tool output found for function call {}."),
        ),
    ),
    counting=Counting(scale=1.02, per_message=3, tool_preamble=12),
    usage={"chat": shapes.openai_usage, "responses": shapes.responses_usage},
)

AZURE = replace(
    OPENAI,
    name="azure",
    prefix="azure",
    model="team-chat",  # a deployment of gpt-4o-mini, under a name that no model table has
    base_path="",
    endpoints={
        r"POST /openai/deployments/MODEL/chat/completions\?api-version=\d{4}-.+": "chat",
        r"POST /openai/deployments/[^/]+/embeddings\?api-version=\d{4}-.+": "embeddings",
        r"POST /openai/responses\?api-version=\d{4}-.+": "responses",
        r"POST /openai/v1/chat/completions(\?api-version=(v1|preview))?": "chat",
        r"POST /openai/v1/responses(\?api-version=(v1|preview))?": "responses",
    },
    key_headers={"api-key": "KEY", "authorization": "Bearer KEY"},
    extra_settings=lambda key: {"api_key": key, "litellm_params": {"api_version": "2025-04-01-preview"}},
    bad_key=Refusal("Access denied due to invalid subscription key or wrong API endpoint.", "401", 401),
    unknown_model=Refusal("The API deployment for this resource does not exist.", "DeploymentNotFound", 404),
    # The verdict of its content filter comes first, in a chunk with no ID and no choices.
    stream_opening=b'data: {"choices":[],"created":0,"id":"","model":"","object":"","prompt_filter_results":[]}\n\n',
)

_EXTRA_INPUT = "{}: Extra inputs are not permitted"
_CLAUDE_FIELDS = """
    messages max_tokens system metadata stop_sequences temperature top_k top_p thinking tool_choice tools output_config
    context_management
"""
_CLAUDE_PAIRS = (
    Rule(
        rules.result_without_call,
        "messages: unexpected `tool_use_id` found in `tool_result` blocks: {}. Each `tool_result` block must have a "
        "corresponding `tool_use` block in the previous message.",
    ),
    Rule(
        rules.call_without_result,
        "messages: `tool_use` ids were found without `tool_result` blocks immediately after: {}.",
    ),
    Rule(rules.repeated_call_id, "messages: `tool_use` ids must be unique"),
)
_CLAUDE_ANYWHERE = (
    Rule(rules.forged_thinking, "messages: Invalid `signature` in `thinking` block"),
    Rule(rules.thinking_fills_the_reply, "`max_tokens` must be greater than `thinking.budget_tokens`."),
    Rule(rules.too_many_cache_marks, "A maximum of 4 blocks with cache_control may be provided. Found {}."),
)
_CLAUDE_MESSAGES = (
    Rule(rules.missing("max_tokens"), "max_tokens: Field required"),
    Rule(unknown_fields("role content", "messages"), _EXTRA_INPUT),
    Rule(unknown_fields("type text citations cache_control", "messages.content", type="text"), _EXTRA_INPUT),
    Rule(unknown_fields("type id name input caller cache_control", "messages.content", type="tool_use"), _EXTRA_INPUT),
    Rule(
        value_at("messages.role", lambda role: role not in ("user", "assistant")),
        "messages: role '{}' is not supported on this model",
    ),
    Rule(
        rules.empty_message,
        "messages.{}: all messages must have non-empty content except for the optional final assistant message",
    ),
    Rule(rules.blank_text("messages.content.text"), "messages: text content blocks must be non-empty"),
    Rule(rules.blank_text("system.text"), "system: text content blocks must be non-empty"),
    Rule(rules.call_id_unlike(r"[a-zA-Z0-9_-]+"), "tool_use.id: String should match pattern '^[a-zA-Z0-9_-]+$'"),
    Rule(rules.text_before_result, "messages: Did not find `tool_result` block(s) at the beginning of this message."),
    Rule(
        rules.together("temperature", "top_p"),
        "`temperature` and `top_p` cannot both be specified for this model. Please use only one.",
    ),
    Rule(
        value_at("thinking.budget_tokens", lambda budget: budget < 1024),
        "thinking.enabled.budget_tokens: Input should be greater than or equal to 1024",
    ),
    *_CLAUDE_PAIRS,
)
_CLAUDE_COUNTING = Counting(scale=1.2, per_message=5, per_image=1600, tool_preamble=346)

ANTHROPIC = Profile(
    name="anthropic",
    prefix="anthropic",
    model="claude-sonnet-4-5",
    base_path="",
    endpoints={r"POST /v1/messages(\?beta=true)?": "messages", r"GET /v1/models(\?.*)?": "models"},
    key_headers={"x-api-key": "KEY"},
    error_body=shapes.anthropic_error,
    bad_key=Refusal("invalid x-api-key", status=401),
    unknown_model=Refusal("model: {}", status=404),
    overflow={"*": Refusal("prompt is too long: {prompt} tokens > {window} maximum")},
    reply_shares_window=False,
    rules=(
        Rule(rules.missing_header("anthropic-version"), "anthropic-version: header is required"),
        Rule(
            unknown_fields(f"{_CLAUDE_FIELDS} model stream cache_control container inference_geo service_tier"),
            _EXTRA_INPUT,
        ),
        Rule(
            rules.missing_header("anthropic-beta", if_body_has="context_management"),
            "context_management: Extra inputs are not permitted",
        ),
        Rule(
            rules.reply_limit_above(64000),
            "max_tokens: {} > 64000, which is the maximum allowed number of output tokens for claude-sonnet-4-5",
        ),
        *_CLAUDE_MESSAGES,
        *_CLAUDE_ANYWHERE,
    ),
    counting=_CLAUDE_COUNTING,
    usage={"messages": shapes.anthropic_usage},
    call_id=("toolu_", 24),
    window_field="max_input_tokens",
)

_BEDROCK_EXTRA_INPUT = f"The model returned the following errors: {_EXTRA_INPUT}"

BEDROCK = Profile(
    name="bedrock",
    prefix="bedrock",
    model="us.anthropic.claude-sonnet-4-5-20250929-v1:0",
    base_path="",
    endpoints={
        "POST /model/MODEL/converse(-stream)?": "converse",
        "POST /model/MODEL/invoke(-with-response-stream)?": "messages",
    },
    # The signature's form and its key ID are checked, but it is not computed again.
    key_headers={
        "authorization": r"Bearer KEY|AWS4-HMAC-SHA256 Credential=KEY/\d{8}/us-east-1/bedrock/aws4_request, .+"
    },
    extra_settings=lambda key: {
        "litellm_params": {"aws_access_key_id": key, "aws_secret_access_key": "dummy", "aws_region_name": "us-east-1"}
    },
    error_body=shapes.bedrock_error,
    error_headers={"x-amzn-errortype": "ValidationException"},
    bad_key=Refusal("The security token included in the request is invalid.", status=403),
    unknown_model=Refusal("The provided model identifier is invalid."),
    overflow={"*": Refusal("Input is too long for requested model.")},
    reply_shares_window=False,
    rules=(
        Rule(
            rules.reply_limit_above(64000),
            "The maximum tokens you requested exceeds the model limit of 64000. Try again with a maximum tokens value "
            "that is lower than 64000.",
        ),
        *_only(
            "converse",
            Rule(
                unknown_fields(f"{_CLAUDE_FIELDS} anthropic_beta", "additionalModelRequestFields"), _BEDROCK_EXTRA_INPUT
            ),
            Rule(rules.assistant_first, "A conversation must start with a user message."),
            Rule(rules.same_role_twice, "A conversation must alternate between user and assistant roles."),
            Rule(rules.empty_message, "The content field in the Message object at messages.{} is empty."),
            Rule(rules.blank_text("messages.content.text"), "The text field in the ContentBlock object is blank."),
            Rule(
                rules.calls_without_tool_config,
                "The toolConfig field must be defined when using toolUse and toolResult content blocks.",
            ),
            Rule(
                rules.call_id_unlike(r"[a-zA-Z0-9_.:-]{1,64}"),
                "1 validation error detected: Value '{}' at 'toolUse.toolUseId' failed to satisfy constraint",
            ),
            Rule(
                rules.result_without_call,
                "The number of toolResult blocks exceeds the number of toolUse blocks of previous turn.",
            ),
            Rule(rules.call_without_result, "Expected toolResult blocks for the following Ids: {}"),
        ),
        *_only(
            "messages",
            Rule(rules.missing("anthropic_version"), "anthropic_version: Field required"),
            Rule(unknown_fields(f"{_CLAUDE_FIELDS} anthropic_version anthropic_beta"), _EXTRA_INPUT),
            *_CLAUDE_MESSAGES,
        ),
        *_CLAUDE_ANYWHERE,
    ),
    counting=_CLAUDE_COUNTING,
    usage={"converse": shapes.converse_usage, "messages": shapes.anthropic_usage},
    call_id=("tooluse_", 22),
)

_UNKNOWN_NAME = 'Invalid JSON payload received. Unknown name "{}": Cannot find field.'
_GEMINI_FIELDS = """
    model contents tools toolConfig tool_config safetySettings safety_settings systemInstruction system_instruction
    generationConfig generation_config cachedContent cached_content serviceTier service_tier store
"""

GEMINI = Profile(
    name="gemini",
    prefix="gemini",
    model="gemini-3-flash-preview",
    base_path="/v1beta",
    endpoints={r"POST /v1beta/models/MODEL:(generateContent|streamGenerateContent\?alt=sse)": "gemini"},
    key_headers={"x-goog-api-key": "KEY"},
    error_body=shapes.google_error,
    bad_key=Refusal("API key not valid. Please pass a valid API key."),
    unknown_model=Refusal("models/{} is not found for API version v1beta", status=404),
    overflow={
        "*": Refusal("The input token count ({prompt}) exceeds the maximum number of tokens allowed ({window}).")
    },
    reply_shares_window=False,
    rules=(
        Rule(unknown_fields(_GEMINI_FIELDS), _UNKNOWN_NAME),
        Rule(rules.schema_keywords("$schema", "additionalProperties", "const", "exclusiveMinimum"), _UNKNOWN_NAME),
        Rule(
            rules.reply_limit_above(65536),
            "Unable to submit request because it has a maxOutputTokens value of {} but the supported range is from 1 "
            "(inclusive) to 65537 (exclusive).",
        ),
        Rule(
            value_at("contents.role", lambda role: role not in ("user", "model")),
            "Please use a valid role: user, model.",
        ),
        Rule(value_at("contents.parts", lambda parts: not parts), "contents.parts must not be empty."),
        Rule(
            rules.call_not_after_user_or_result,
            "Please ensure that function call turn comes immediately after a user turn or after a function response "
            "turn.",
        ),
        Rule(
            rules.result_without_call,
            "Please ensure that function response turn comes immediately after a function call turn.",
        ),
        Rule(
            rules.call_without_result,
            "Please ensure that the number of function response parts is equal to the number of function call parts "
            "of the function call turn.",
        ),
        Rule(
            rules.unsigned_call,
            "Function call is missing a thought_signature in functionCall parts. This is required for tools to work "
            "correctly. Additional data, function call `default_api:{}`.",
        ),
        Rule(rules.forged_signature, "Corrupted thought signature."),
    ),
    counting=Counting(scale=0.92, digits=1, per_message=1, per_image=1120),
    usage={"gemini": shapes.gemini_usage},
)

_MISTRAL_FIELDS = """
    model messages temperature top_p max_tokens stream stop random_seed metadata response_format tools tool_choice
    presence_penalty frequency_penalty n prediction parallel_tool_calls prompt_mode reasoning_effort safe_prompt
    guardrails prompt_cache_key
"""

MISTRAL = Profile(
    name="mistral",
    prefix="mistral",
    model="mistral-large-latest",
    base_path="/v1",
    endpoints={"POST /v1/chat/completions": "chat", "POST /v1/embeddings": "embeddings", "GET /v1/models": "models"},
    error_body=shapes.mistral_error,
    bad_key=Refusal("Unauthorized", status=401),
    unknown_model=Refusal("Invalid model: {}", "1500"),
    overflow={
        "*": Refusal(
            "Prompt contains {prompt} tokens and 0 draft tokens, too large for model with {window} maximum context "
            "length",
            "3051",
        )
    },
    reply_shares_window=False,
    rules=(
        Rule(unknown_fields(_MISTRAL_FIELDS), "{}", status=422),
        Rule(unknown_fields("role content", "messages", role="user"), "{}", status=422),
        Rule(unknown_fields("role content tool_calls prefix", "messages", role="assistant"), "{}", status=422),
        Rule(rules.role_after("user", "tool"), "Unexpected role 'user' after role 'tool'", "3230"),
        Rule(rules.role_after("system", "tool"), "Unexpected role 'system' after role 'tool'", "3230"),
        Rule(rules.role_after("system", "assistant"), "Unexpected role 'system' after role 'assistant'", "3230"),
        Rule(
            rules.last_not_user_or_tool,
            "Expected last role User or Tool (or Assistant with prefix True) for serving but got {}",
            "3230",
        ),
        Rule(
            rules.empty_assistant_message,
            "Assistant message must have either content or tool_calls, but not none.",
            "3240",
        ),
        Rule(
            rules.call_id_unlike("[a-zA-Z0-9]{9}"),
            "Tool call id was {} but must be a-z, A-Z, 0-9, with a length of 9.",
            "3280",
        ),
        Rule(rules.result_without_call, "Unexpected tool call id {} in tool results", "3230"),
        Rule(rules.call_without_result, "Not the same number of function calls and responses", "3230"),
    ),
    counting=Counting(scale=1.12, digits=1, per_message=2),
    usage={"chat": shapes.plain_usage},
    call_id=("", 9),
    window_field="max_context_length",
    always_streams_usage=True,
)

DEEPSEEK = Profile(
    name="deepseek",
    prefix="deepseek",
    model="deepseek-reasoner",
    base_path="/v1",
    endpoints={
        "POST (/v1|/beta)?/chat/completions": "chat",
        "POST /anthropic/v1/messages": "messages",
        "GET (/v1)?/models": "models",
    },
    key_headers={"authorization": "Bearer KEY", "x-api-key": "KEY"},
    error_body=shapes.openai_error,
    bad_key=Refusal("Authentication Fails, Your api key is invalid", "invalid_request_error", 401),
    unknown_model=Refusal("Model Not Exist", "invalid_request_error"),
    overflow={"*": OPENAI.overflow["chat"]._replace(code="invalid_request_error")},
    rules=tuple(
        replace(rule, code="invalid_request_error")
        for rule in (
            Rule(
                value_at("messages.role", lambda role: role not in ("system", "user", "assistant", "tool")),
                "Failed to deserialize the JSON body into the target type: messages.role: unknown variant `{}`",
            ),
            Rule(
                value_at("messages.content.type", lambda kind: kind != "text"),
                "Failed to deserialize the JSON body into the target type: unknown variant `{}`, expected `text`",
                protocol="chat",
            ),
            Rule(
                rules.reply_limit_above(65536), "Invalid max_tokens value, the valid range of max_tokens is [1, 65536]"
            ),
            Rule(
                rules.result_without_call,
                "Messages with role 'tool' must be a response to a preceding message with 'tool_calls'",
            ),
            Rule(rules.call_without_result, _UNANSWERED_CALL),
            Rule(
                rules.call_without_reasoning,
                "The `reasoning_content` in the thinking mode must be passed back to the API.",
                protocol="chat",
            ),
            Rule(
                rules.call_without_reasoning,
                "The `content[].thinking` in the thinking mode must be passed back to the API.",
                protocol="messages",
            ),
        )
    ),
    counting=Counting(scale=1.06, per_message=2, tool_preamble=200),
    usage={"chat": shapes.deepseek_usage, "messages": shapes.deepseek_messages_usage},
    call_id=("call_00_", 24),
    least_cached=64,
    reasoning_field="reasoning_content",
    always_thinks=True,
    always_streams_usage=True,
    stream_opening=b": keep-alive\n\n",
)

OPENROUTER = Profile(
    name="openrouter",
    prefix="openrouter",
    model="anthropic/claude-sonnet-4.5",
    base_path="/api/v1",
    endpoints={
        "POST /api/v1/chat/completions": "chat",
        "POST /api/v1/embeddings": "embeddings",
        "GET /api/v1/models": "models",
    },
    error_body=shapes.openrouter_error,
    bad_key=Refusal("No auth credentials found", status=401),
    unknown_model=Refusal("{} is not a valid model ID"),
    overflow={
        "*": Refusal(
            "This endpoint's maximum context length is {window} tokens. However, you requested about {total} tokens "
            "({prompt} of text input, {reply} in the output). Please reduce the length of either one."
        )
    },
    rules=tuple(replace(rule, code=shapes.FROM_UPSTREAM) for rule in (*_CLAUDE_PAIRS, *_CLAUDE_ANYWHERE)),
    counting=_CLAUDE_COUNTING,
    usage={"chat": shapes.openrouter_usage},
    call_id=("toolu_", 24),
    window_field="context_length",
    reasoning_field="reasoning_details",
    always_streams_usage=True,
    stream_opening=b": OPENROUTER PROCESSING\n\n",
)

VLLM = Profile(
    name="vllm",
    prefix="hosted_vllm",
    model="Qwen/Qwen3.5-9B",
    base_path="/v1",
    endpoints={"POST /v1/chat/completions": "chat", "POST /v1/embeddings": "embeddings", "GET /v1/models": "models"},
    error_body=shapes.vllm_error,
    bad_key=Refusal("Unauthorized", status=401),
    unknown_model=Refusal("The model `{}` does not exist.", status=404),
    overflow={
        "*": Refusal(
            "This model's maximum context length is {window} tokens. However, you requested {reply} output tokens and "
            "your prompt contains {prompt} input tokens, for a total of {total} tokens. Please reduce the length of "
            "the input prompt or the number of requested output tokens."
        )
    },
    rules=(
        Rule(rules.without("stream_options", "stream"), "Stream options can only be defined when `stream=True`."),
        Rule(rules.without("tool_choice", "tools"), "When using `tool_choice`, `tools` must be set."),
        # These two are raised by the model's chat template.
        Rule(rules.late_system_message, "System message must be at the beginning."),
        Rule(rules.no_user_message, "No user query found in messages."),
    ),
    counting=Counting(scale=1.05, digits=1, per_message=5, tool_preamble=120),
    usage={"chat": shapes.vllm_usage},
    call_id=("chatcmpl-tool-", 16),
    window_field="max_model_len",
    reasoning_field="reasoning",
)

OLLAMA = Profile(
    name="ollama",
    prefix="ollama_chat",
    model="llama3.1:8b",
    base_path="",
    endpoints={
        "POST /api/chat": "ollama",
        "POST /api/show": "show",
        "GET /api/ps": "running",
        "POST /v1/chat/completions": "chat",
        "GET /v1/models": "models",
    },
    extra_settings=lambda _: {},
    error_body=shapes.ollama_error,
    bad_key=None,
    unknown_model=Refusal("model '{}' not found", status=404),
    overflow={},
    rules=_only(
        "ollama",
        Rule(
            value_at("messages.content", lambda content: not isinstance(content, str)),
            "json: cannot unmarshal array into Go struct field ChatRequest.messages.content of type string",
        ),
        Rule(
            value_at("messages.tool_calls.function.arguments", lambda given: not isinstance(given, dict)),
            "json: cannot unmarshal string into Go struct field ChatRequest.messages.tool_calls.function.arguments",
        ),
        Rule(value_at("think", bool), '"llama3.1:8b" does not support thinking'),
    ),
    counting=Counting(scale=1.04, per_message=5, tool_preamble=90),
    usage={"ollama": shapes.ollama_usage, "chat": shapes.plain_usage},
    call_id=("call_", 8),
)

PROFILES = {
    profile.name: profile
    for profile in (OPENAI, AZURE, ANTHROPIC, GEMINI, BEDROCK, MISTRAL, DEEPSEEK, OPENROUTER, VLLM, OLLAMA)
}
