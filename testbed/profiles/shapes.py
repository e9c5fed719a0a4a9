"""The shape in which each provider reports an error, and what a request used."""

import json

from testbed.profiles.profile import Used
from testbed.profiles.rules import Refusal
from testbed.prompts import Object

_ANTHROPIC_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    404: "not_found_error",
    429: "rate_limit_error",
}
_GOOGLE_STATUSES = {400: "INVALID_ARGUMENT", 401: "UNAUTHENTICATED", 404: "NOT_FOUND"}
_VLLM_TYPES = {400: "BadRequestError", 404: "NotFoundError"}
_MISTRAL_TYPES = {"3230": "invalid_request_message_order", "3280": "invalid_function_call", "1500": "invalid_model"}
_AFTER_THE_LAST_MARK = 3  # tokens of a prompt that follow its last cache mark
FROM_UPSTREAM = "upstream"  # the code of a refusal that OpenRouter passes on from the model's own provider


def openai_error(refusal: Refusal) -> Object:
    return {"error": {"message": refusal.message, "type": "invalid_request_error", "param": None, "code": refusal.code}}


def chatgpt_error(refusal: Refusal) -> Object:
    return openai_error(refusal) if refusal.code else {"detail": refusal.message}


def anthropic_error(refusal: Refusal) -> Object:
    error = {"type": _ANTHROPIC_TYPES[refusal.status], "message": refusal.message}
    return {"type": "error", "error": error, "request_id": "req_0"}


def google_error(refusal: Refusal) -> Object:
    return {"error": {"code": refusal.status, "message": refusal.message, "status": _GOOGLE_STATUSES[refusal.status]}}


def bedrock_error(refusal: Refusal) -> Object:
    return {"message": refusal.message}


def mistral_error(refusal: Refusal) -> Object:
    if refusal.status == 401:
        return {"detail": refusal.message}
    message: Object | str = refusal.message
    if refusal.status == 422:
        fault = {"type": "extra_forbidden", "loc": ["body", refusal.message], "msg": "Extra inputs are not permitted"}
        message = {"detail": [fault]}
    kind = _MISTRAL_TYPES.get(refusal.code or "", "invalid_request_error")
    return {"object": "error", "message": message, "type": kind, "param": None, "code": refusal.code}


def openrouter_error(refusal: Refusal) -> Object:
    if refusal.code != FROM_UPSTREAM:
        return {"error": {"message": refusal.message, "code": refusal.status}}
    metadata = {"raw": json.dumps(anthropic_error(refusal)), "provider_name": "Anthropic"}
    return {"error": {"message": "Provider returned error", "code": refusal.status, "metadata": metadata}}


def vllm_error(refusal: Refusal) -> Object:
    if refusal.status == 401:
        return {"error": refusal.message}
    kind = _VLLM_TYPES[refusal.status]
    return {"error": {"message": refusal.message, "type": kind, "param": None, "code": refusal.status}}


def ollama_error(refusal: Refusal) -> Object:
    return {"error": refusal.message}


def plain_usage(used: Used, **more: object) -> Object:
    totals = {"prompt_tokens": used.prompt, "completion_tokens": used.reply, "total_tokens": used.prompt + used.reply}
    return {"usage": {**totals, **more}}


def openai_usage(used: Used) -> Object:
    details = {"reasoning_tokens": 0}
    return plain_usage(used, prompt_tokens_details={"cached_tokens": used.cached}, completion_tokens_details=details)


def responses_usage(used: Used) -> Object:
    totals = {"input_tokens": used.prompt, "output_tokens": used.reply, "total_tokens": used.prompt + used.reply}
    details = {"input_tokens_details": {"cached_tokens": used.cached}, "output_tokens_details": {"reasoning_tokens": 0}}
    return {"usage": {**totals, **details}}


def deepseek_usage(used: Used) -> Object:
    split = {"prompt_cache_hit_tokens": used.cached, "prompt_cache_miss_tokens": used.prompt - used.cached}
    return plain_usage(used, prompt_tokens_details={"cached_tokens": used.cached}, **split)


def deepseek_messages_usage(used: Used) -> Object:
    cache = {"cache_read_input_tokens": used.cached, "cache_creation_input_tokens": 0}
    return {"usage": {"input_tokens": used.prompt - used.cached, "output_tokens": used.reply, **cache}}


def vllm_usage(used: Used) -> Object:
    return plain_usage(used, prompt_tokens_details=None)


def _by_marks(used: Used) -> tuple[int, int, int]:
    """Claude's prompt tokens: neither read from the cache nor written to it, read, and written."""
    if not used.is_marked or used.prompt < 1024:
        return used.prompt, 0, 0
    return _AFTER_THE_LAST_MARK, used.cached, used.prompt - used.cached - _AFTER_THE_LAST_MARK


def openrouter_usage(used: Used) -> Object:
    _, read, written = _by_marks(used)
    details = {"cached_tokens": read, "cache_write_tokens": written}
    return plain_usage(used, prompt_tokens_details=details, cost=used.prompt * 3e-6, is_byok=False)


def anthropic_usage(used: Used) -> Object:
    plain, read, written = _by_marks(used)
    cache = {"cache_read_input_tokens": read, "cache_creation_input_tokens": written}
    return {"usage": {"input_tokens": plain, "output_tokens": used.reply, **cache}}


def converse_usage(used: Used) -> Object:
    plain, read, written = _by_marks(used)
    totals = {"inputTokens": plain, "outputTokens": used.reply, "totalTokens": used.prompt + used.reply}
    return {"usage": {**totals, "cacheReadInputTokens": read, "cacheWriteInputTokens": written}}


def gemini_usage(used: Used) -> Object:
    counts = {"promptTokenCount": used.prompt, "candidatesTokenCount": used.reply}
    cached = {"cachedContentTokenCount": used.cached} if used.cached else {}
    return {"usageMetadata": {**counts, "totalTokenCount": used.prompt + used.reply, **cached}}


def ollama_usage(used: Used) -> Object:
    return {"prompt_eval_count": used.prompt, "eval_count": used.reply}
