"""The LiteLLM transport: any provider, and the bridges between protocols.

A request's body becomes the keyword arguments of one LiteLLM function. `bridge.py` decides which of the client's fields
may be among them, and the route supplies the rest. What LiteLLM returns is written back as JSON or as server-sent
events, so that the caller cannot tell this transport from the direct one.

LiteLLM takes seconds to import, so that happens in a thread, and only once a route needs it.
"""

import asyncio
import importlib
import logging
import os
import re
from collections import deque
from collections.abc import AsyncIterator
from contextlib import suppress
from datetime import datetime
from typing import Any
from uuid import uuid4

from context_proxy import size_limits
from context_proxy.concurrency.tasks import run_heavy
from context_proxy.errors import ProxyError, UpstreamError
from context_proxy.protocols import sse
from context_proxy.providers import bridge, upstream
from context_proxy.providers.bridge import goes_to_responses, spoken_protocol
from context_proxy.providers.catalog import Api
from context_proxy.providers.upstream import PATHS, Address, Caller, Headers, Target, UpstreamResponse, given_base
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object, as_objects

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

_NO_KEY = "none"  # with no key at all, LiteLLM refuses, or takes another vendor's variable
_PLAIN_HTTP_PREFIX = "hosted_vllm"  # OpenAI-compatible, and not called through OpenAI's SDK, which garbles a query
_OPENAIS_FINE_TUNE = re.compile("ft:(gpt|davinci|babbage)")  # LiteLLM calls it as OpenAI, whatever its provider
_MOST_ENTERED_MODELS = 1024  # on a glob route, clients choose the names

_CONNECTION_ERRORS = ("ConnectError", "ClientConnectorError", "ServerDisconnectedError", "RemoteProtocolError")
_SECRET_VARIABLE = re.compile("_(KEY|TOKEN|SECRET)")
_MAX_CAUSES = 12  # a chain can be a loop
_MAX_MESSAGE_CHARACTERS = 4000


class LiteLLMTransport:
    def __init__(self, *, owns_process: bool = True) -> None:
        self._importer = _import_and_configure if owns_process else _import
        self._module: asyncio.Future[Any] | None = None
        self._known_models = _KnownModels()
        self._field_support = bridge.FieldSupport()

    def load(self) -> asyncio.Future[Any]:
        if self._module is None:
            self._module = asyncio.ensure_future(run_heavy(self._importer))
        return self._module

    async def send(self, target: Target, protocol: str, body: Object, caller: Caller) -> UpstreamResponse:
        key = upstream.key_for(target, caller)
        litellm = await asyncio.shield(self.load())  # a client that leaves must not cancel the import for the others
        self._known_models.enter(litellm, target)
        options = _route_options(litellm, target, protocol, caller)
        takes = self._field_support.of(litellm, options)
        try:
            passed, ignored = await run_heavy(lambda: _arguments(litellm, target, protocol, body, takes))
        except bridge.UnsupportedFieldError as error:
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
            failure = _translate(target, error, key)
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


class _KnownModels:
    """Enters models in LiteLLM's table, so that it does not ask a server about them.

    It would ask on the event loop, and at the provider's usual address instead of the route's.
    """

    def __init__(self) -> None:
        self._entered: deque[str] = deque()

    def enter(self, litellm: Any, target: Target) -> None:
        name = f"{target.provider}/{target.model}"
        if not target.traits.is_looked_up or name in litellm.model_cost:
            return
        if len(self._entered) == _MOST_ENTERED_MODELS:
            litellm.model_cost.pop(self._entered.popleft(), None)
        self._entered.append(name)
        litellm.model_cost[name] = {"litellm_provider": target.provider, "mode": "chat"}


# Where a request goes.


def _route_options(litellm: Any, target: Target, protocol: str, caller: Caller) -> Object:
    """The arguments that tell LiteLLM where a request goes. None of them is taken from the client's body.

    The prefix of LiteLLM's model string picks two things at once: the protocol that it speaks, and the vendor whose
    address and key it falls back on. So a route's prefix is replaced, to get another protocol, only when the call has
    an address and a key of its own. Otherwise an Azure route's prompt and key could end up at OpenAI.

    Raises ProxyError if the route does not say where its provider is.
    """
    options: Object = {
        "model": f"{target.provider}/{target.model}",
        "timeout": target.route.timeout,
        "max_retries": 0,
        "num_retries": 0,
    }
    key = upstream.key_for(target, caller)
    if key:
        options["api_key"] = key
    if target.address:
        options |= _at(target.address, target, protocol, key)
    elif target.traits.needs_address and "api_base" not in target.route.litellm_params:
        raise _no_address(target)
    if target.traits.api is Api.AZURE and options["model"].startswith("azure/") and goes_to_responses(target, protocol):
        options["model"] = options["model"].replace("/", "/responses/", 1)

    if protocol == "responses" and protocol not in target.protocols:
        options["use_chat_completions_api"] = True
    if protocol == "messages" and not litellm.use_chat_completions_url_for_anthropic_messages:
        options["model"] = _through_chat_completions(target, options["model"])
    options |= target.route.litellm_params
    if not options.get("api_key") and _falls_back_on_a_vendors_key(litellm, target):
        options["api_key"] = _own_key(litellm, options, target) or _NO_KEY
    headers = upstream.headers_for_litellm(target, caller) | options.get("extra_headers", {})
    return options | {"extra_headers": headers} if headers else options


def _at(address: Address, target: Target, protocol: str, key: str | None) -> Object:
    if address.api is Api.AZURE:
        options = {"api_base": address.base, "model": f"{target.provider}/{address.deployment or target.model}"}
        return options | ({"api_version": address.api_version} if address.api_version else {})
    if address.api is Api.CLOUD or not (target.route.api_base or target.traits.key_variable):
        return dict.fromkeys(filter(None, ("api_base", target.traits.address_parameter)), address.given)

    if spoken_protocol(target, protocol) == "messages":
        prefix, spoken = "anthropic", "messages"
    elif goes_to_responses(target, protocol):
        prefix, spoken = "openai/responses", "responses"
    elif target.direct or target.traits.is_direct:
        # With `protocols`, the settings say that it speaks OpenAI's, whatever LiteLLM takes its provider to speak.
        prefix = target.provider if target.traits.is_direct else "openai"
        spoken = protocol if protocol in ("embeddings", *target.protocols) else "chat"
    else:
        return {"api_base": address.given}  # LiteLLM knows this provider's URLs, and the variable for its key

    api_base = address.base
    if address.query or prefix == "anthropic":
        # LiteLLM would add its own path after this whole URL. After a #, that path is never sent.
        api_base = address.url(PATHS[spoken], model=target.model) + "#"
        if spoken in ("chat", "embeddings"):
            prefix = _PLAIN_HTTP_PREFIX
    return {"model": f"{prefix}/{target.model}", "api_base": api_base, "api_key": key or _NO_KEY}


def _falls_back_on_a_vendors_key(litellm: Any, target: Target) -> bool:
    """LiteLLM calls these as it does OpenAI or Anthropic, and takes that vendor's variable if their own is unset."""
    traits = target.traits
    if traits.is_alias:
        return given_base(target.route) is not None
    is_listed = target.provider in litellm.openai_compatible_providers
    return is_listed or traits.borrows_key or traits.is_direct or bool(_OPENAIS_FINE_TUNE.search(target.model))


def _own_key(litellm: Any, options: Object, target: Target) -> str | None:
    if target.traits.key_stays_home or target.traits.is_alias:
        return target.api_key
    key: str | None = None
    with suppress(Exception):  # LiteLLM raises plain Exception too. The call will meet the same fault, and report it
        _, _, key, _ = litellm.get_llm_provider(options["model"], api_base=options.get("api_base"))
    return key or os.environ.get(f"{target.provider.upper()}_API_KEY")


def _through_chat_completions(target: Target, model: str) -> str:
    """Unless a global setting says otherwise, LiteLLM bridges Messages to /responses for every `openai/` model.

    A library may not change that setting. So for a server with no /responses, it uses LiteLLM's other name for an
    OpenAI-compatible provider, which is always bridged to Chat Completions.
    """
    if model.startswith("openai/") and "responses" not in target.protocols:
        return f"custom_{model}"
    return model


def _no_address(target: Target) -> ProxyError:
    problem = f"The route '{target.route.name}' does not say where its {target.provider} server is."
    return ProxyError(400, "bad_route", f"{problem} Give it an api_base.")


# What it holds.


def _arguments(litellm: Any, target: Target, protocol: str, body: Object, takes: bridge.Takes) -> bridge.Arguments:
    data = jsonio.dumps(body)
    # LiteLLM parses the JSON in calls' arguments and in tools' results, so what strings hold counts too.
    if jsonio.estimate_values(data, start=0, stride=1) > size_limits.MAX_VALUES:
        message = (
            f"The prompt holds over {size_limits.MAX_VALUES:,} JSON values, counting those inside strings, which is "
            f"too many for LiteLLM. With a context_window, the route '{target.route.name}' would shorten it."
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


# What comes back.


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
        failure = _translate(target, error, key)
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


def _translate(target: Target, error: Exception, key: str | None) -> ProxyError:
    """An UpstreamError if no reply came, and a plain ProxyError if the request was refused. It holds no key.

    LiteLLM wraps the exceptions of several HTTP libraries, sometimes in a class that hides the cause. So the whole
    chain of causes is examined, and by class name, which needs none of those libraries to be imported.
    """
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
    from_settings = map(jsonio.decode_text, target.secrets)
    safe = upstream.redact(jsonio.encode_text(message), key, *from_settings, *from_environment)
    return jsonio.decode_text(safe)[:_MAX_MESSAGE_CHARACTERS]  # cut last, or half a key could be left
