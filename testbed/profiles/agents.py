"""What the coding agents call by default: their makers' newest models, with a key or with a subscription's token.

The subscriptions' rules are not documented, and follow public reports of their errors.
"""

import base64
import json
from dataclasses import replace

from testbed.profiles import rules, shapes
from testbed.profiles.rules import Refusal, Rule, unknown_fields, value_at
from testbed.profiles.table import ANTHROPIC, OPENAI


def _unsigned_token(claims: object) -> str:
    parts = (json.dumps(part).encode() for part in ({"alg": "none"}, claims, "unsigned"))
    return ".".join(base64.urlsafe_b64encode(part).decode().rstrip("=") for part in parts)


def _except(group: tuple[Rule, ...], *wordings: str) -> tuple[Rule, ...]:
    return tuple(rule for rule in group if not any(wording in rule.message for wording in wordings))


GPT = replace(
    OPENAI,
    name="gpt",
    model="gpt-6.3-astra",
    other_models="gpt-.+",
    endpoints={"POST /v1/responses": "responses", r"GET /v1/models(\?.*)?": "models"},
    extra_settings=lambda key: {"api_key": key, "protocols": ["responses"]},
    reply_shares_window=False,
    rules=_except(tuple(rule for rule in OPENAI.rules if rule.protocol == "responses"), "reasoning.effort"),
)

_CHATGPT_FIELDS = """
    model input instructions client_metadata include parallel_tool_calls prompt_cache_key reasoning service_tier store
    stream text tool_choice tools
"""
_ACCOUNT = {"chatgpt_plan_type": "pro", "chatgpt_account_id": "account", "chatgpt_user_id": "user"}

CHATGPT = replace(
    GPT,
    name="chatgpt",
    token=_unsigned_token({"email": "ann@example.com", "exp": 2**32, "https://api.openai.com/auth": _ACCOUNT}),
    base_path="/backend-api/codex",
    endpoints={
        "POST /backend-api/codex/responses": "responses",
        r"GET /backend-api/codex/models\?client_version=[\d.]+": "catalogue",
    },
    error_body=shapes.chatgpt_error,
    bad_key=Refusal("Unauthorized", status=401),
    unknown_model=Refusal("The '{}' model is not supported when using Codex with a ChatGPT account."),
    rules=(
        Rule(value_at("input", lambda items: not isinstance(items, list)), "Input must be a list"),
        Rule(rules.other_than("store", False), "Store must be set to false"),
        Rule(rules.other_than("stream", True), "Stream must be set to true"),
        Rule(value_at("input.role", lambda role: role == "system"), "System messages are not allowed"),
        Rule(rules.no_instructions, "Instructions are required"),
        Rule(unknown_fields(_CHATGPT_FIELDS), "Unsupported parameter: {}"),
        *_except(GPT.rules, "Unknown parameter", "max_output_tokens"),
    ),
    window_field="context_window",
    ends_stream_empty=True,
)

CLAUDE = replace(
    ANTHROPIC,
    name="claude",
    model="claude-sonnet-5-6",
    other_models="claude-.+",
    rules=(
        *_except(ANTHROPIC.rules, "> 64000", "is not supported on this model", "Extra inputs"),
        Rule(rules.reply_limit_above(128000), "max_tokens: {} > 128000, which is the maximum allowed"),
        Rule(rules.misplaced_system_message, "messages.{}: role 'system' must follow a user message"),
        Rule(rules.reference_to_no_tool, "Tool reference '{}' not found in available tools"),
    ),
)

_CLAUDE_CODE = r"You are (Claude Code, Anthropic's official CLI|a Claude agent, built on Anthropic's)[^\n]*"

CLAUDE_SUBSCRIPTION = replace(
    CLAUDE,
    name="claude-subscription",
    token="sk-ant-oat01-token-of-a-subscription",
    key_headers={"authorization": "Bearer KEY"},
    rules=(
        Rule(rules.missing_header("anthropic-beta"), "OAuth authentication is currently not supported.", status=401),
        # The token is for the agent's own prompts. Any other gets this, with no Retry-After.
        Rule(rules.system_prompt_without(_CLAUDE_CODE), "Error", status=429),
        *CLAUDE.rules,
    ),
)
