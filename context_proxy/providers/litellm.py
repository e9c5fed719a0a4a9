"""The LiteLLM transport: any provider, and the bridges between protocols.

A request's body becomes the keyword arguments of one LiteLLM function. `bridging` decides which of the client's fields
may be among them, and the route supplies the rest. What LiteLLM returns is written back as JSON or as server-sent
events, so that the caller cannot tell this transport from the direct one.

LiteLLM takes seconds to import, so that happens in a thread, and only once a route needs it.
"""

import asyncio
import importlib
import logging
import os
import re
from collections.abc import AsyncIterator
from datetime import datetime
from typing import Any
from uuid import uuid4

from context_proxy import limits
from context_proxy.concurrency.tasks import run_heavy
from context_proxy.errors import ProxyError, UpstreamError
from context_proxy.protocols import sse
from context_proxy.providers import bridge, upstream
from context_proxy.providers import bridge as model_fields
from context_proxy.providers.spans import traced
from context_proxy.providers.targets import KnownModels, route_options, spoken_protocol
from context_proxy.providers.upstream import Caller, Headers, Target, UpstreamResponse
from context_proxy.text import jsonio
from context_proxy.text import jsonio as json_size
from context_proxy.text.jsonio import Object, as_objects

# Turns what LiteLLM raises into the proxy's own errors, with any key removed.
#
# LiteLLM wraps the exceptions of several HTTP libraries, sometimes in a class that hides the cause. So the whole chain
# of causes is examined, and by class name, which needs none of those libraries to be imported.

_CONNECTION_ERRORS = ("ConnectError", "ClientConnectorError", "ServerDisconnectedError", "RemoteProtocolError")
_SECRET_VARIABLE = re.compile("_(KEY|TOKEN|SECRET)")
_MAX_CAUSES = 12  # a chain can be a loop
_MAX_MESSAGE_CHARACTERS = 4000


def translate(target: Target, error: Exception, key: str | None) -> ProxyError:
    """An UpstreamError if no reply came, and a plain ProxyError if the request was refused."""
    names = _class_names(error)
    if any("Timeout" in name for name in names):
        return upstream.timed_out(target)
    for name in names:
        if name in _CONNECTION_ERRORS:
            return upstream.unreachable(target, name)

    status = getattr(error, "status_code", None)
    if not (isinstance(status, int) and 400 <= status < 600):
        status = 502
    code = "context_length_exceeded" if "ContextWindowExceededError" in names else "provider_error"
    return ProxyError(status, code, _safe_message(target, error, key))


def _class_names(error: BaseException | None) -> list[str]:
    names: list[str] = []
    while error is not None and len(names) < _MAX_CAUSES:
        names.append(type(error).__name__)
        error = error.__cause__ or error.__context__
    return names


def _safe_message(target: Target, error: Exception, key: str | None) -> str:
    message = str(getattr(error, "message", None) or error)
    message = message.partition("Traceback (most recent")[0]
    # LiteLLM also finds keys in the environment by itself, so any of those could be quoted.
    from_environment = [value for name, value in os.environ.items() if _SECRET_VARIABLE.search(name)]
    from_settings = upstream.secrets_in(target.route.litellm_params)
    safe = upstream.redact(jsonio.encode_text(message), key, *from_settings, *from_environment)
    return jsonio.decode_text(safe)[:_MAX_MESSAGE_CHARACTERS]  # cut last, or half a key could be left


_FUNCTIONS = {
    "chat": "acompletion",
    "responses": "aresponses",
    "messages": "anthropic_messages",
    "embeddings": "aembedding",
    "rerank": "arerank",
}
# LiteLLM reads these while it is imported.
_ENVIRONMENT = {
    "LITELLM_MODE": "PRODUCTION",  # or it reads .env
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",  # or it downloads its tables
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "MAX_IMAGE_URL_DOWNLOAD_SIZE_MB": "0",  # or a client could have it fetch any address
}
# Attributes of LiteLLM's stream. One is set once the provider has sent a finish reason.
_FINISH_ATTRIBUTES = ("received_finish_reason", "intermittent_finish_reason", "received_any_finish_reason")
_LIMIT_HEADER = re.compile(r"retry-after.*|.*ratelimit.*|(x-)?request-id")
_FIELD_PATH = re.compile(r"[\w.]+", re.ASCII)
_MAX_IGNORED_HEADER_LENGTH = 1000


def _import() -> Any:
    litellm = importlib.import_module("litellm")
    litellm.utils.get_bundled_model_cost_map()  # or the first call to Claude parses these megabytes on the event loop
    return litellm


def _import_and_configure() -> Any:
    """These changes affect every user of LiteLLM in the process, so only the process's owner may make them."""
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    litellm = _import()
    litellm.suppress_debug_info = True
    litellm.use_chat_completions_url_for_anthropic_messages = True  # most compatible servers have no /responses
    litellm.REPEATED_STREAMING_CHUNK_LIMIT = 2**31  # or it breaks off a reply that repeats itself
    logging.getLogger("LiteLLM").setLevel(logging.CRITICAL)  # its warnings quote requests
    return litellm


class LiteLLMTransport:
    def __init__(self, *, owns_process: bool = True) -> None:
        self._importer = _import_and_configure if owns_process else _import
        self._module: asyncio.Future[Any] | None = None
        self._known_models = KnownModels()
        self._field_support = model_fields.FieldSupport()

    def load(self) -> asyncio.Future[Any]:
        if self._module is None:
            self._module = asyncio.ensure_future(run_heavy(self._importer))
        return self._module

    @traced
    async def send(self, target: Target, protocol: str, body: Object, caller: Caller) -> UpstreamResponse:
        key = upstream.key_for(target, caller)
        litellm = await asyncio.shield(self.load())  # a client that leaves must not cancel the import for the others
        self._known_models.enter(litellm, target)
        options = route_options(litellm, target, protocol, caller)
        takes = self._field_support.of(litellm, options)
        try:
            passed, ignored = await run_heavy(lambda: _arguments(litellm, target, protocol, body, takes))
        except model_fields.UnsupportedFieldError as error:
            return _refusal(error, headers=[])  # like a provider's own, so that the proxy can learn from it
        if "extra_body" in passed:
            options["extra_body"] = {**passed["extra_body"], **options.get("extra_body", {})}
            spoken, is_stream = spoken_protocol(target, protocol), bool(body.get("stream"))
            options |= _options_adding(litellm, options["extra_body"], protocol, spoken, is_stream=is_stream)

        try:
            async with asyncio.timeout(target.route.timeout):
                result = await getattr(litellm, _FUNCTIONS[protocol])(**passed | options)
                opened = await _open(result) if hasattr(result, "__aiter__") else None
        except Exception as error:  # noqa: BLE001 - LiteLLM raises plain Exception and ValueError too
            failure = translate(target, error, key)
            if isinstance(failure, UpstreamError):
                raise failure from None
            return _refusal(failure, _error_headers(error))

        headers = _ignored_header(ignored) + _result_headers(result)
        if opened:
            return UpstreamResponse(
                status=200,
                headers=[("content-type", "text/event-stream"), *headers],
                chunks=_chunks(target, protocol, result, opened, key),
                close=getattr(result, "aclose", None),
            )
        if hasattr(result, "model_dump"):
            result = result.model_dump(mode="json", exclude_none=False, warnings=False)
        return UpstreamResponse(200, [("content-type", "application/json"), *headers], body=jsonio.dumps(result))


def _arguments(
    litellm: Any, target: Target, protocol: str, body: Object, takes: model_fields.Takes
) -> bridge.Arguments:
    data = jsonio.dumps(body)
    # LiteLLM parses the JSON in calls' arguments and in tools' results, so what strings hold counts too.
    if json_size.estimate_values(data, start=0, stride=1) > limits.MAX_VALUES:
        message = (
            f"The prompt holds over {limits.MAX_VALUES:,} JSON values, counting those inside strings, which is too "
            f"many for LiteLLM. With a context_window, the route '{target.route.name}' would shorten it."
        )
        raise ProxyError(400, "too_many_values", message)
    # The bridge and LiteLLM change messages in place, and the originals are still to be stored.
    copy = jsonio.loads(data)
    return bridge.arguments(target, protocol, copy, reserved=litellm.all_litellm_params, takes=takes)


def _options_adding(litellm: Any, fields: Object, protocol: str, spoken: str, *, is_stream: bool) -> Object:
    """LiteLLM ignores `extra_body` in native Messages, and in the bridges to Responses."""
    if spoken == protocol == "messages":
        return {"client": _client_adding(litellm, fields)}
    if spoken == "responses" and protocol != spoken:
        return {"litellm_logging_obj": _log_adding(litellm, fields, _FUNCTIONS[protocol], is_stream=is_stream)}
    return {}


def _log_adding(litellm: Any, fields: Object, function: str, *, is_stream: bool) -> Any:
    """The bridges take no client either. But a call's log is handed the body just before that is sent."""

    class Log(litellm.Logging):  # type: ignore[misc]
        def pre_call(self, *arguments: Any, **named: Any) -> Any:
            named["additional_args"]["complete_input_dict"].update(fields)
            return super().pre_call(*arguments, **named)

    return Log("", [], is_stream, function, datetime.now(), litellm_call_id=str(uuid4()), function_id="")


def _client_adding(litellm: Any, fields: Object) -> Any:
    """An HTTP client for one call. It adds fields to the body, and sends that over LiteLLM's shared connections."""
    shared = litellm.module_level_aclient

    class Client(type(shared)):  # type: ignore[misc]  # LiteLLM ignores a client of any other class
        def __init__(self) -> None:
            pass

        def __del__(self) -> None:
            pass

        async def post(self, url: str, data: str | bytes | None = None, json: Any = None, **options: Any) -> Any:
            def with_fields() -> bytes:
                body = json or jsonio.loads(jsonio.encode_text(data) if isinstance(data, str) else data or b"{}")
                return jsonio.dumps(body | fields)

            headers = {name.lower(): value for name, value in options.pop("headers", {}).items()}
            headers["content-type"] = "application/json"
            return await shared.post(url, data=await run_heavy(with_fields), headers=headers, **options)

    return Client()


def _refusal(error: ProxyError, headers: Headers) -> UpstreamResponse:
    return UpstreamResponse(error.status, headers, body=jsonio.encode_text(error.message), error=error)


async def _open(stream: Any) -> AsyncIterator[Any]:
    """All of a stream's chunks, once the first has come.

    LiteLLM calls some providers, such as Gemini, only when the stream is first read. A refusal is raised then, and has
    to become the response's status. The bridges from Messages give an error event instead, which the relay reads.
    """
    rest = aiter(stream)
    try:
        first = await anext(rest, None)
    except BaseException:
        if hasattr(stream, "aclose"):
            await stream.aclose()
        raise

    async def chunks() -> AsyncIterator[Any]:
        yield first
        async for chunk in rest:
            yield chunk

    return chunks()


async def _chunks(
    target: Target, protocol: str, stream: Any, iterator: AsyncIterator[Any], key: str | None
) -> AsyncIterator[bytes]:
    """LiteLLM yields ready-made events on some paths, and dicts or pydantic models on others."""
    try:
        while True:
            # Not `wait_for`: before Python 3.12 it loses a cancellation that comes together with a chunk.
            async with asyncio.timeout(target.route.timeout):
                chunk = await anext(iterator, None)
            if chunk is None:
                break
            if isinstance(chunk, str):
                chunk = chunk.encode()
            if isinstance(chunk, bytes):
                yield chunk
                continue
            if not isinstance(chunk, dict):
                chunk = chunk.model_dump(mode="json", exclude_none=True, warnings=False)
            if protocol != "chat":
                yield sse.encode(chunk, chunk.get("type"))
            elif _is_invented_ending(stream, chunk):
                return  # with no [DONE], so that the reply is seen to be broken
            else:
                yield sse.encode(chunk, None)
    except Exception as error:  # noqa: BLE001 - LiteLLM raises plain Exception and ValueError too
        failure = translate(target, error, key)
        raise UpstreamError(failure.status, failure.code, failure.message) from None
    if protocol == "chat":
        yield b"data: [DONE]\n\n"


def _is_invented_ending(stream: Any, chunk: Object) -> bool:
    """When a provider's stream just stops, LiteLLM adds a chunk that says the model finished."""
    if not any(choice.get("finish_reason") for choice in as_objects(chunk.get("choices"))):
        return False
    return not any(getattr(stream, name, True) for name in _FINISH_ATTRIBUTES)


def _ignored_header(ignored: list[str]) -> Headers:
    if not ignored:
        return []
    names = ", ".join(filter(_FIELD_PATH.fullmatch, ignored))  # the client chose them, so they may be anything
    return [("x-context-ignored", names[:_MAX_IGNORED_HEADER_LENGTH])]


def _result_headers(result: Any) -> Headers:
    hidden = getattr(result, "_hidden_params", None) or {}
    return _limit_headers(hidden.get("additional_headers"))


def _error_headers(error: Exception) -> Headers:
    response = getattr(error, "response", None)
    return _limit_headers(getattr(error, "litellm_response_headers", None) or getattr(response, "headers", None))


def _limit_headers(headers: Any) -> Headers:
    """The provider's rate limits and request ID. LiteLLM gives some headers twice, once under a prefix."""
    kept = {}
    for name, value in dict(headers or {}).items():
        plain_name = str(name).lower().removeprefix("llm_provider-")
        if _LIMIT_HEADER.fullmatch(plain_name):
            kept[plain_name] = str(value)
    return upstream.response_headers(kept.items())
