"""One prompt in and one text out: the calls that the proxy makes to a model on its own account.

A caller says how long the text may be. This client adds what the model needs besides, such as room to reason or a
stream, and asks again when a refusal or a reply shows that it needs more. The text comes back without any reasoning.
"""

import re
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import NamedTuple, Protocol

from cachetools import TTLCache

from context_proxy.errors import ProxyError
from context_proxy.history.content import Kind
from context_proxy.immutable import replace
from context_proxy.planning.budget import Window
from context_proxy.protocols import sse
from context_proxy.protocols.base import EventKind, ProtocolAdapter, Reply, StreamAssembler, Usage
from context_proxy.protocols.bounded_json import parse_reply
from context_proxy.protocols.registry import ADAPTERS
from context_proxy.providers import bundled, own_calls
from context_proxy.providers.call_style import CallStyle
from context_proxy.providers.learned import REMEMBERED_SECONDS
from context_proxy.providers.refusals import Overflow, TooManyBytes, error_text, may_be_refusal, read_refusal
from context_proxy.providers.routes import Providers
from context_proxy.providers.upstream import Caller, Target, UpstreamResponse
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object, as_object
from context_proxy.text.replies import without_reasoning

_TEXT_REFUSED = (400, 413, 422)
# A gateway such as OpenRouter answers 403 to a text that it filters, which says nothing of the key.
_FILTERED = re.compile(rb"moderation|flagged|guardrail|content.?(?:policy|filter)|prompt.injection", re.IGNORECASE)
_MOST_CALLS = 9  # for one text: enough for a model that has every need that a `CallStyle` can meet
_MOST_CHARACTERS_PER_TOKEN = 16
# No tokenizer counts this many times what ours does. So where the figures differ by more, the rest was reasoning.
_TOKENIZER_SPREAD = 3
_FRAMING_TOKENS = 64


class Completion(NamedTuple):
    text: str
    usage: Usage = Usage()  # the last prompt's size, and the output of every attempt
    cut_off: bool = False
    refused: bool = False
    starved: bool = False  # it was cut off with little written, since the limit went on reasoning
    calls: int = 1  # that were answered, and so paid for


class CompletionError(Exception):
    """The call gave no text. The message never quotes the provider's error, which may quote the prompt."""


class ModelDownError(CompletionError):
    """Other prompts would fail too."""

    def __init__(self, problem: str, *, status: int = 0, retry_after: float | None = None) -> None:
        super().__init__(problem)
        self.status = status
        self.retry_after = retry_after


class PromptTooLongError(CompletionError):
    def __init__(self, problem: str, overflow: Overflow) -> None:
        super().__init__(problem)
        self.overflow = overflow


class TextModel(Protocol):
    def reply_limit(self, target: Target, max_tokens: int, window: Window | None) -> int:
        """How much of the window to leave for a text of `max_tokens`."""

    async def complete(
        self, target: Target, caller: Caller, prompt: str, *, max_tokens: int, window: Window | None
    ) -> Completion:
        """Raises CompletionError."""


class ProviderTextModel:
    """Asks a route's provider, in a protocol that needs no bridge if it has one."""

    def __init__(self, providers: Providers) -> None:
        self._providers = providers
        self._styles: TTLCache[str, CallStyle] = TTLCache(1024, REMEMBERED_SECONDS)  # by model

    def reply_limit(self, target: Target, max_tokens: int, window: Window | None) -> int:
        return self._style_of(target).reply_limit(max_tokens, window)

    async def complete(
        self, target: Target, caller: Caller, prompt: str, *, max_tokens: int, window: Window | None
    ) -> Completion:
        messages = [{"role": "user", "content": prompt}]
        return await self.complete_chat(target, caller, messages, max_tokens=max_tokens, window=window)

    async def complete_chat(
        self, target: Target, caller: Caller, messages: list[Object], *, max_tokens: int, window: Window | None
    ) -> Completion:
        """Each message has a role and a string. Raises CompletionError."""
        style, window = self._style_of(target), window or target.window
        completion: Completion | None = None
        for _ in range(_MOST_CALLS):
            addressed = replace(target, protocols=("responses",)) if style.needs_responses else target
            adapter = _adapter_for(addressed, own_calls.preferred_protocol(self._providers, addressed, caller))
            limit = style.reply_limit(max_tokens, window)
            body = style.applied_to(adapter.question(messages, limit), adapter.name)
            outcome = await self._send(addressed, caller, adapter, body)
            if isinstance(outcome, UpstreamResponse):
                style = _style_after(outcome, style, body, messages, limit)
                continue

            latest, has_reasoned = _read_completion(adapter, outcome, max_tokens)
            completion = _with_cost_of(completion, latest) if completion else latest
            lacked_room = latest.starved or (latest.cut_off and has_reasoned and not style.room_step)
            learned = style
            if lacked_room:
                learned = style.with_more_room()
            elif has_reasoned:
                learned = style.seen_reasoning()
            # What a refusal suggested is kept only here, once a call that followed it has been answered.
            if learned != self._style_of(target):
                self._styles[target.subject] = learned
            is_same_call = (learned.effort, learned.reply_limit(max_tokens, window)) == (style.effort, limit)
            if not lacked_room or is_same_call:
                return completion
            style = learned
        raise CompletionError("it refused every way of asking")

    def _style_of(self, target: Target) -> CallStyle:
        return self._styles.get(target.subject) or CallStyle.expected_of(target)

    async def _send(
        self, target: Target, caller: Caller, adapter: ProtocolAdapter, body: Object
    ) -> Reply | UpstreamResponse:
        """The reply, or else the provider's error."""
        response = None
        try:
            response = await own_calls.send(self._providers, target, adapter.name, body, caller)
            if response.chunks is not None:
                assembler = adapter.assembler(adapter.parse({**body, "model": target.model}))
                return await _read_stream(response.chunks, assembler)
            if response.status != 200:
                return response
            return adapter.reply(as_object(parse_reply(response.body)), None)
        except ProxyError as error:
            raise ModelDownError(error.message.rstrip(".")) from None
        except ValueError:
            raise ModelDownError("its reply was not JSON") from None
        finally:
            if response and response.close:
                await response.close()


def _adapter_for(target: Target, preferred: str | None) -> ProtocolAdapter:
    direct = [protocol for protocol in ("chat", *target.protocols) if target.relays(protocol)]
    return ADAPTERS[preferred or next(iter(direct), "chat")]


async def _read_stream(chunks: AsyncIterator[bytes], assembler: StreamAssembler) -> Reply | UpstreamResponse:
    splitter = sse.Splitter()
    async for chunk in chunks:
        for event in splitter.feed(chunk):
            kind, _ = assembler.feed(event)
            if kind is EventKind.ERROR:
                return UpstreamResponse(500, [], body=event.data or b"")
            if kind is EventKind.END:
                return assembler.reply()
    rest = splitter.finish()
    if rest:
        assembler.feed(rest)
    if not assembler.finished:
        raise ModelDownError("its stream ended before the model had finished")
    return assembler.reply()


def _style_after(
    response: UpstreamResponse, style: CallStyle, body: Object, messages: list[Object], limit: int
) -> CallStyle:
    """Raises CompletionError unless asking in another way may help."""
    problem = f"it answered {response.status}"
    refusal = read_refusal(response.status, response.body, jsonio.dumps(body))
    if isinstance(refusal, Overflow):
        may_shrink_room = style.room_step and style.window is None and not refusal.echoed
        if may_shrink_room and refusal.window and limit > refusal.window // 2:
            return replace(style, window=Window(refusal.window, refusal.input_only))
        raise PromptTooLongError(problem, refusal)
    if isinstance(refusal, TooManyBytes):  # the prompt is all text, so it has to be split just the same
        raise PromptTooLongError(problem, Overflow(window=None, input_only=False, prompt=None, echoed=refusal.echoed))
    if may_be_refusal(response.status):
        prompt = "".join(message["content"] for message in messages)
        changed = style.after_refusal(response.status, error_text(response.body), prompt=prompt, limit=limit)
        if changed != style:
            return changed
    raise failure_of(response)


def failure_of(response: UpstreamResponse) -> CompletionError:
    """A ModelDownError, unless it is the text that was refused."""
    problem = f"it answered {response.status}"
    if response.status in _TEXT_REFUSED or (response.status == 403 and _FILTERED.search(response.body)):
        return CompletionError(problem)
    return ModelDownError(problem, status=response.status, retry_after=_retry_after(response))


def _read_completion(adapter: ProtocolAdapter, reply: Reply, max_tokens: int) -> tuple[Completion, bool]:
    """Also whether the model reasoned."""
    try:
        contents = [adapter.read(item) for item in reply.items]
    except ValueError as error:
        raise CompletionError(f"its reply was not a message: {error}") from None
    whole = "\n".join(filter(None, (content.text() for content in contents)))
    text = without_reasoning(whole)
    written = bundled.count(text[: max_tokens * _MOST_CHARACTERS_PER_TOKEN])
    has_reasoned = (
        text != whole
        or any(part.kind is Kind.THINKING for content in contents for part in content.parts)
        or (reply.usage.completion or 0) > written * _TOKENIZER_SPREAD + _FRAMING_TOKENS
    )
    starved = reply.cut_off and not reply.refused and written * _TOKENIZER_SPREAD < max_tokens
    return Completion(text, reply.usage, cut_off=reply.cut_off, refused=reply.refused, starved=starved), has_reasoned


def _with_cost_of(earlier: Completion, latest: Completion) -> Completion:
    written = (earlier.usage.completion or 0) + (latest.usage.completion or 0)
    return latest._replace(usage=latest.usage._replace(completion=written), calls=earlier.calls + 1)


def _retry_after(response: UpstreamResponse) -> float | None:
    """The header holds seconds or a date."""
    value = dict(response.headers).get("retry-after", "")
    with suppress(ValueError):
        return max(0.0, float(value))
    with suppress(ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(value).timestamp() - time.time())
    return None
