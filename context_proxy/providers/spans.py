"""The span of one call to a provider, by OpenTelemetry's conventions for generative AI.

The span is opened around the transport, so every attempt has one, whoever makes it. It reads a stream as that passes,
and ends with the stream's last event. Whoever holds the stream may close it much later, after a commit or a look-up.
"""

import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import Any, Self
from urllib.parse import urlsplit

from context_proxy.concurrency.tasks import run_sized
from context_proxy.errors import UpstreamError
from context_proxy.immutable import replace
from context_proxy.protocols import sse
from context_proxy.protocols.base import Usage
from context_proxy.protocols.chat import reply as chat
from context_proxy.protocols.messages import reply as messages
from context_proxy.protocols.responses import reply as responses
from context_proxy.providers.http import RawRequest
from context_proxy.providers.upstream import Caller, Target, UpstreamResponse
from context_proxy.telemetry import tracing
from context_proxy.telemetry.tracing import Attributes, Span
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object, as_count, as_object, as_objects, as_text

# The conventions' names, where they differ from the proxy's and LiteLLM's.
_OPERATIONS = {"messages": "chat", "responses": "chat", "completions": "text_completion"}
_PROVIDERS = {
    "azure": "azure.ai.openai",
    "azure_ai": "azure.ai.inference",
    "bedrock": "aws.bedrock",
    "bedrock_converse": "aws.bedrock",
    "cohere_chat": "cohere",
    "gemini": "gcp.gemini",
    "mistral": "mistral_ai",
    "vertex_ai": "gcp.vertex_ai",
    "watsonx": "ibm.watsonx.ai",
    "xai": "x_ai",
}
_REPLY_LIMITS = ("max_completion_tokens", "max_tokens", "max_output_tokens")

_NAME = re.compile(r"[\w.:/@+=-]{1,256}", re.ASCII)
_CLOSING_TYPES = ("message_stop", "response.completed", "response.incomplete")
_ERROR_TYPES = ("error", "response.failed")
_UNFINISHED_STATUSES = ("queued", "in_progress")

Send = Callable[[Target, str, Object, Caller], Awaitable[UpstreamResponse]]
_PassThrough = Callable[[Target, RawRequest, Caller], Awaitable[UpstreamResponse]]


async def send_in_span(send: Send, target: Target, protocol: str, body: Object, caller: Caller) -> UpstreamResponse:
    span = _open(target, protocol, names_model=True)
    limit = next(filter(None, map(body.get, _REPLY_LIMITS)), None)
    span.set({"gen_ai.request.max_tokens": as_count(limit), "gen_ai.request.stream": bool(body.get("stream"))})
    return await _TracedResponse(span, _ReplyFacts(protocol)).watch(send(target, protocol, body, _under(span, caller)))


async def pass_in_span(send: _PassThrough, target: Target, request: RawRequest, caller: Caller) -> UpstreamResponse:
    """The reply may be audio or a file, so it is not read."""
    if not tracing.current().is_recorded:
        return await send(target, request, caller)
    names_model = isinstance(request.body, dict | list)  # an account's request is not parsed
    operation = request.path if names_model else request.path.partition("/")[0]  # the rest of such a path holds IDs
    span = _open(target, operation, names_model=names_model)
    return await _TracedResponse(span, facts=None).watch(send(target, request, _under(span, caller)))


def _open(target: Target, endpoint: str, *, names_model: bool) -> Span:
    operation = _OPERATIONS.get(endpoint, endpoint)
    model = target.model if names_model else ""
    span = tracing.current().child(f"{operation} {model}".strip(), is_call=True)
    span.set(
        {
            "gen_ai.operation.name": operation,
            "gen_ai.provider.name": _PROVIDERS.get(target.provider, target.provider),
            "gen_ai.request.model": model,
            "context_proxy.route": target.route.name,
        }
    )
    if target.api_base:
        with suppress(ValueError):  # the call itself reports a bad address
            url = urlsplit(target.api_base)
            span.set({"server.address": url.hostname, "server.port": url.port or (80 if url.scheme == "http" else 443)})
    return span


def _under(span: Span, caller: Caller) -> Caller:
    """The caller's trace headers go on with this span as the parent. A caller that sent none has none added."""
    changed = {name: value for name, value in span.headers().items() if name in caller.headers}
    return caller._replace(headers={**caller.headers, **changed})


class _ReplyFacts:
    """What a reply says of itself: its ID, its model, why it ended and its usage. Nothing of its content is kept.

    It takes in a whole body, or the events of a stream. It needs no request, and accepts a reply of any shape.
    """

    def __init__(self, protocol: str) -> None:
        self.id: str | None = None
        self.model: str | None = None
        self.finish_reasons: dict[int, str] = {}  # by choice
        self.is_error = False
        self.is_closed = False  # the stream's last event has come
        self._protocol = protocol
        self._usage: Object = {}

    @property
    def usage(self) -> Usage:
        if self._protocol == "messages":
            return messages.read_reply([], stop_reason=None, usage=self._usage).usage
        if self._protocol in ("responses", "compact"):
            return responses.read_reply({"usage": self._usage}, echo={}).usage
        return chat.read_usage(self._usage)

    def feed(self, event: sse.Event) -> None:
        payload = event.payload() or {}
        self.read(payload)
        if self.is_error or payload.get("type") in _CLOSING_TYPES or (event.data or b"").strip() == b"[DONE]":
            self.is_closed = True

    def read(self, payload: Object) -> None:
        # An event of Responses, and the first of Messages, hold the reply in a field.
        reply = as_object(payload.get("response")) or as_object(payload.get("message")) or payload
        self.id = self.id or _name(reply.get("id"))
        self.model = self.model or _name(reply.get("model"))
        for field, count in as_object(reply.get("usage")).items():
            self._usage[field] = count or self._usage.get(field, count)  # a later zero erases no count
        for index, given in _finish_reasons(reply):
            if reason := _name(given):
                self.finish_reasons[index] = reason
        if reply.get("error") or payload.get("type") in _ERROR_TYPES or "error" in self.finish_reasons.values():
            self.is_error = True


def _finish_reasons(reply: Object) -> list[tuple[int, Any]]:
    """In the provider's own words. Responses has a status in their place."""
    if "choices" in reply:
        choices = as_objects(reply["choices"])
        return [(as_count(choice.get("index")) or 0, choice.get("finish_reason")) for choice in choices]
    if "output" in reply and reply.get("status") not in _UNFINISHED_STATUSES:
        return [(0, as_object(reply.get("incomplete_details")).get("reason") or reply.get("status"))]
    return [(0, reply.get("stop_reason") or as_object(reply.get("delta")).get("stop_reason"))]


def _name(value: Any) -> str | None:
    """None for anything else, such as a sentence that a provider put where a name belongs."""
    text = as_text(value)
    return text if _NAME.fullmatch(text) else None


class _TracedResponse:
    """Follows a call to its end. For a stream, it stands in for the response's `chunks`."""

    _response: UpstreamResponse
    _chunks: AsyncIterator[bytes]

    def __init__(self, span: Span, facts: _ReplyFacts | None) -> None:
        self._span = span
        self._facts = facts
        self._reader = sse.Reader()
        self._started = time.perf_counter()
        self._first_chunk_seconds: float | None = None

    async def watch(self, sending: Awaitable[UpstreamResponse]) -> UpstreamResponse:
        try:
            self._response = response = await sending
            self._span.set({"http.response.status_code": response.status})
            if response.chunks is not None:
                self._chunks = response.chunks
                return replace(response, chunks=self, close=self._close)
            if response.status >= 400:
                self._span.fail(str(response.status))
            elif self._facts:
                await self._read_whole(self._facts, response.body)
        except BaseException as error:
            self._end(error)
            raise
        self._end()
        return response

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        try:
            chunk = await anext(self._chunks)
        except StopAsyncIteration:
            self._end_stream(self._facts)
            raise
        except BaseException as error:
            self._end(error)
            raise
        if self._facts and not self._facts.is_closed:
            self._read_chunk(self._facts, chunk)
        return chunk

    async def _close(self) -> None:
        self._span.fail("cancelled")  # which changes nothing if the stream was read to its end
        self._end()
        if self._response.close:
            await self._response.close()

    async def _read_whole(self, facts: _ReplyFacts, body: bytes) -> None:
        try:
            facts.read(as_object(await run_sized(lambda: jsonio.loads_loosely(body), parses=body)))
        except ValueError:
            self._span.fail("upstream_invalid_reply")

    def _read_chunk(self, facts: _ReplyFacts, chunk: bytes) -> None:
        if self._first_chunk_seconds is None:
            self._first_chunk_seconds = time.perf_counter() - self._started
        try:
            for event in self._reader.feed(chunk):
                facts.feed(event)
        except UpstreamError:  # an event is too large, which the stream's reader finds too
            facts.is_closed = True
            self._span.fail("upstream_stream_broken")
        if facts.is_closed:
            self._end()

    def _end_stream(self, facts: _ReplyFacts | None) -> None:
        """Some servers close with no blank line, or no closing event. That is an end only if the model said so."""
        if facts and not facts.is_closed:
            if rest := self._reader.finish():
                facts.feed(rest)
            if not facts.is_closed and not facts.finish_reasons:
                self._span.fail("upstream_stream_broken")
        self._end()

    def _end(self, error: BaseException | None = None) -> None:
        if self._facts:
            self._span.set(
                {**_attributes(self._facts), "gen_ai.response.time_to_first_chunk": self._first_chunk_seconds}
            )
            if self._facts.is_error:
                self._span.fail("provider_error")
        self._span.end(error)


def _attributes(facts: _ReplyFacts) -> Attributes:
    usage = facts.usage
    return {
        "gen_ai.response.id": facts.id,
        "gen_ai.response.model": facts.model,
        "gen_ai.response.finish_reasons": [reason for _, reason in sorted(facts.finish_reasons.items())] or None,
        "gen_ai.usage.input_tokens": usage.prompt,
        "gen_ai.usage.output_tokens": usage.completion,
        "gen_ai.usage.cache_read.input_tokens": usage.cached,
        "gen_ai.usage.cache_write.input_tokens": usage.cache_written,
    }
