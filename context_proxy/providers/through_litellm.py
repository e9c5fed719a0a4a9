"""The LiteLLM transport: any provider, and the bridges between protocols."""

import asyncio
import importlib
import logging
import os
import re
from collections.abc import AsyncIterator, Iterator
from typing import Any

from context_proxy.errors import ProxyError, UpstreamError
from context_proxy.protocols import sse
from context_proxy.providers import bridging, wire
from context_proxy.providers.targets import DIRECT
from context_proxy.providers.upstream import Caller, Headers, Target, UpstreamResponse
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object, as_objects

_FUNCTIONS = {
    "chat": "acompletion",
    "responses": "aresponses",
    "messages": "anthropic_messages",
    "embeddings": "aembedding",
}
_ENVIRONMENT = {
    "LITELLM_MODE": "PRODUCTION",  # or it reads .env
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",  # or it downloads its tables
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "MAX_IMAGE_URL_DOWNLOAD_SIZE_MB": "0",  # or a client could have it fetch any address
}
_CONNECTION_ERRORS = ("ConnectError", "ClientConnectorError", "ServerDisconnectedError", "RemoteProtocolError")
_LIMIT_HEADER = re.compile(r"retry-after.*|.*ratelimit.*|(x-)?request-id")


def _import() -> Any:
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    litellm: Any = importlib.import_module("litellm")
    litellm.suppress_debug_info = True
    litellm.use_chat_completions_url_for_anthropic_messages = True
    litellm.REPEATED_STREAMING_CHUNK_LIMIT = 2**31
    logging.getLogger("LiteLLM").setLevel(logging.CRITICAL)  # its warnings quote requests
    return litellm


class LiteLLMTransport:
    def __init__(self) -> None:
        self._module: asyncio.Future[Any] | None = None

    def load(self) -> asyncio.Future[Any]:
        self._module = self._module or asyncio.ensure_future(asyncio.to_thread(_import))
        return self._module

    async def send(self, target: Target, protocol: str, body: Object, caller: Caller) -> UpstreamResponse:
        key = wire.key_for(target, caller)
        litellm = await asyncio.shield(self.load())
        passed, ignored = bridging.arguments(target, protocol, body, litellm.all_litellm_params)
        headers = [("x-context-ignored", ", ".join(filter(str.isidentifier, ignored))[:1000])] if ignored else []
        options = _options(target, protocol, key, caller)
        if "extra_body" in passed:
            options["extra_body"] = {**passed["extra_body"], **options.get("extra_body", {})}
        try:
            async with asyncio.timeout(target.route.timeout):
                # LiteLLM changes messages in place, and the originals are still to be stored.
                result = await getattr(litellm, _FUNCTIONS[protocol])(
                    **{**jsonio.loads(jsonio.dumps(passed)), **options}
                )
        except Exception as error:  # noqa: BLE001 - LiteLLM raises plain Exception and ValueError too
            failure = _failure(target, error, key)
            if isinstance(failure, UpstreamError):
                raise failure from None
            return UpstreamResponse(
                failure.status, _error_headers(error), jsonio.encode_text(failure.message), error=failure
            )
        headers += _limit_headers((getattr(result, "_hidden_params", None) or {}).get("additional_headers"))
        if not hasattr(result, "__aiter__"):
            return UpstreamResponse(200, [("content-type", "application/json"), *headers], jsonio.dumps(_plain(result)))
        chunks = _chunks(target, protocol, result, key)
        return UpstreamResponse(
            200, [("content-type", "text/event-stream"), *headers], chunks=chunks, close=getattr(result, "aclose", None)
        )


def _options(target: Target, protocol: str, key: str | None, caller: Caller) -> Object:
    model, api_base = f"{target.provider}/{target.model}", target.api_base
    speaks_openai = target.direct and target.provider not in DIRECT
    if protocol != "embeddings" and target.protocols == ("messages",):
        model, api_base = f"anthropic/{target.model}", api_base and f"{api_base}/messages"
    elif protocol in ("chat", "messages") and not {"chat", protocol} & set(target.protocols):
        model = f"openai/responses/{target.model}"
    elif speaks_openai:
        model = f"openai/{target.model}"
    options: Object = {"model": model, "timeout": target.route.timeout, "max_retries": 0, "num_retries": 0}
    if api_base:
        options["api_base"] = api_base
    if key or (target.provider in DIRECT or speaks_openai):
        options["api_key"] = key or "none"  # with none at all, LiteLLM refuses or picks another provider's variable
    if protocol == "responses" and protocol not in target.protocols:
        options["use_chat_completions_api"] = True
    if beta := caller.headers.get("anthropic-beta") if "claude" in target.model else None:
        options["extra_headers"] = {"anthropic-beta": beta}
    return {**options, **target.route.litellm_params}


def _plain(result: Any) -> Any:
    return (
        result.model_dump(mode="json", exclude_none=False, warnings=False) if hasattr(result, "model_dump") else result
    )


async def _chunks(target: Target, protocol: str, stream: Any, key: str | None) -> AsyncIterator[bytes]:
    iterator = aiter(stream)
    try:
        while (chunk := await asyncio.wait_for(anext(iterator, None), target.route.timeout)) is not None:
            if isinstance(chunk, str | bytes):
                raw = chunk.encode() if isinstance(chunk, str) else chunk
                yield wire.redact(raw, key) if b'"error"' in raw else raw
                continue
            payload = (
                chunk if isinstance(chunk, dict) else chunk.model_dump(mode="json", exclude_none=True, warnings=False)
            )
            if protocol == "chat" and _invents_an_end(stream, payload):
                return
            yield sse.encode(payload, None if protocol == "chat" else payload.get("type"))
    except Exception as error:  # noqa: BLE001 - as above
        failure = _failure(target, error, key)
        raise UpstreamError(failure.status, failure.code, failure.message) from None
    if protocol == "chat":
        yield b"data: [DONE]\n\n"


def _invents_an_end(stream: Any, payload: Object) -> bool:
    """When a provider's stream just stops, LiteLLM adds a chunk that says the model finished."""
    names = ("received_finish_reason", "intermittent_finish_reason", "received_any_finish_reason")
    ends = any(choice.get("finish_reason") for choice in as_objects(payload.get("choices")))
    return ends and not any(getattr(stream, name, True) for name in names)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(12):
        if error is not None:
            yield error
            error = error.__cause__ or error.__context__


def _failure(target: Target, error: Exception, key: str | None) -> ProxyError:
    names = [type(cause).__name__ for cause in _causes(error)]
    if any("Timeout" in name for name in names):
        return wire.timed_out(target)
    if broken := next((name for name in names if name in _CONNECTION_ERRORS), None):
        return wire.unreachable(target, broken)
    status = getattr(error, "status_code", None)
    status = status if isinstance(status, int) and 400 <= status < 600 else 502
    text = str(getattr(error, "message", None) or error).partition("Traceback (most recent")[0][:4000]
    variables = [value for name, value in os.environ.items() if re.search("_(KEY|TOKEN|SECRET)", name)]
    text = jsonio.decode_text(
        wire.redact(jsonio.encode_text(text), key, *wire.secrets_in(target.route.litellm_params), *variables)
    )
    code = "context_length_exceeded" if "ContextWindowExceededError" in names else "provider_error"
    return ProxyError(status, code, text)


def _error_headers(error: Exception) -> Headers:
    response = getattr(error, "response", None)
    return _limit_headers(getattr(error, "litellm_response_headers", None) or getattr(response, "headers", None))


def _limit_headers(headers: Any) -> Headers:
    named = {str(name).lower().removeprefix("llm_provider-"): str(value) for name, value in dict(headers or {}).items()}
    return wire.response_headers((name, value) for name, value in named.items() if _LIMIT_HEADER.fullmatch(name))
