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
from msgspec import Struct

from context_proxy.errors import ProxyError
from context_proxy.history.message import Kind
from context_proxy.immutable import replace
from context_proxy.planning.budget import Window
from context_proxy.protocols import ADAPTERS, sse
from context_proxy.protocols.base import EventKind, ProtocolAdapter, Reply, StreamAssembler, Usage
from context_proxy.protocols.parts import parse_reply
from context_proxy.providers import catalog, targets, upstream
from context_proxy.providers.catalog import LOW_EFFORTS
from context_proxy.providers.learned import REMEMBERED_SECONDS
from context_proxy.providers.refusals import (
    NO_SYSTEM_ROLE,
    Overflow,
    TooManyBytes,
    error_text,
    may_be_refusal,
    read_refusal,
)
from context_proxy.providers.routes import Providers
from context_proxy.providers.upstream import Caller, Origin, Target, UpstreamResponse
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object, as_object
from context_proxy.text.plain import without_reasoning

# How a model has to be asked for a short text, and how a refusal changes that.
#
# A model that reasons spends its limit before it writes a word, so it gets room for that, and is asked for the least
# effort that it takes. The model table knows some of this. The rest shows in replies and refusals.
#
# A style holds for the proxy's own calls alone. What a client's bridged request may ask for is in `field_refusals.py`.

# Room for reasoning, in steps: the tokens, and the largest share of the window that they may take.
_ROOMS = ((0, 0.0), (4096, 0.25), (16_384, 0.5))
_INVALID_REQUEST = (400, 422)

_WANTS_RESPONSES = re.compile(r"v1/responses|responses (?:api|endpoint)")
_ABOUT_STREAMING = re.compile(r"(?<![a-z])stream")  # and not "upstream"
_ABOUT_EFFORT = re.compile("effort|reasoning|think")
_OTHER_LIMIT_FIELD = re.compile("max_completion_tokens")
_UNSUPPORTED = re.compile("support|instead")
_ABOUT_THE_LIMIT = re.compile(r"max(?:imum)?[_ ]?(?:completion|output|new)?[_ ]?tokens")
_NO_LIMIT = re.compile(
    r"(?:unsupported|unknown|unrecognized) (?:parameter|field|request argument supplied)\W{1,5}max_\w{0,11}tokens"
    r"|max_output_tokens\W{0,3} is not (?:supported|allowed|permitted)"
)
_WANTS_INSTRUCTIONS = re.compile(r"instructions\W{0,3} (?:are|is) required|required parameter\W{1,5}instructions")
_ANY_INSTRUCTIONS = "Do what the message asks."
_TOO_SMALL = re.compile(r"higher|increase|at least|minimum|must be (?:greater|larger)|too (?:small|low)|was reached")
_NUMBER = re.compile(r"(?<![\w-])\d{4,7}(?![\w-])")


class CallStyle(Struct, frozen=True):
    efforts: tuple[str, ...] = LOW_EFFORTS  # that it has not refused, the least first
    names_effort: bool = False  # not before it is known to reason: an effort makes some models start to
    room_step: int = 0
    longest_reply: int | None = None
    window: Window | None = None  # from a refusal of the room, where the caller took it to be larger
    limit_field: str = "max_tokens"  # in Chat Completions
    has_limit: bool = True  # ChatGPT's backend takes none
    has_instructions: bool = False  # it demands that field of Responses, and takes no system message
    streams: bool = False
    needs_responses: bool = False

    @classmethod
    def expected_of(cls, target: Target) -> "CallStyle":
        facts = target.facts
        if facts is None:
            return cls()
        reasoning = facts.reasoning
        if reasoning is None or (target.family.reasons_on_request and not reasoning.is_default):
            return cls(longest_reply=facts.longest_reply)
        return cls(
            efforts=reasoning.efforts,
            names_effort=reasoning.lists_efforts,
            room_step=1,
            longest_reply=facts.longest_reply,
        )

    @property
    def effort(self) -> str | None:
        return self.efforts[0] if self.names_effort and self.efforts else None

    def reply_limit(self, text_tokens: int, window: Window | None) -> int:
        room, share = _ROOMS[self.room_step]
        limit = text_tokens + room
        window = min(filter(None, (window, self.window)), default=None)
        if window:
            limit = min(limit, text_tokens + int(window.tokens * share), window.tokens // 2)
        return max(text_tokens, min(limit, self.longest_reply or limit))

    def applied_to(self, body: Object, protocol: str) -> Object:
        body = body | (_effort_fields(protocol, self.effort) if self.effort else {})
        if protocol == "chat":
            body[self.limit_field] = body.pop("max_tokens")
        if not self.has_limit:
            body = {name: value for name, value in body.items() if name not in (self.limit_field, "max_output_tokens")}
        if self.has_instructions and protocol == "responses":
            system = "\n\n".join(one["content"] for one in body["input"] if one["role"] == "system")
            said = [one for one in body["input"] if one["role"] != "system"]
            body |= {"instructions": system or _ANY_INSTRUCTIONS, "input": said}
        return body | {"stream": True} if self.streams else body

    def seen_reasoning(self) -> "CallStyle":
        return replace(self, names_effort=True, room_step=max(self.room_step, 1))

    def with_more_room(self) -> "CallStyle":
        return replace(self, names_effort=True, room_step=min(self.room_step + 1, len(_ROOMS) - 1))

    def after_refusal(self, status: int, error: str, *, prompt: str, limit: int) -> "CallStyle":
        """The style to try next, which is this one if the refusal suggests none. `error` is in lower case."""
        # An error that is longer than the prompt may quote it, and the prompt's words are not the provider's.
        quotable = prompt.lower() if len(error) > len(prompt) else ""

        def says(wording: re.Pattern[str]) -> bool:
            return len(wording.findall(error)) > len(wording.findall(quotable))

        if says(_WANTS_RESPONSES) and not self.needs_responses:
            return replace(self, needs_responses=True)
        if says(_OTHER_LIMIT_FIELD) and says(_UNSUPPORTED) and self.limit_field == "max_tokens":
            return replace(self, limit_field="max_completion_tokens")
        if says(_ABOUT_STREAMING) and not self.streams:
            return replace(self, streams=True)
        if (says(_WANTS_INSTRUCTIONS) or says(NO_SYSTEM_ROLE)) and not self.has_instructions:
            return replace(self, has_instructions=True)
        if says(_NO_LIMIT) and self.has_limit:
            return replace(self, has_limit=False)
        if says(_ABOUT_THE_LIMIT):
            if says(_TOO_SMALL):
                return self.with_more_room()
            smaller = [number for number in map(int, _NUMBER.findall(error)) if number < limit]
            if smaller and self.room_step:
                return replace(self, longest_reply=max(smaller))
        if self.effort and says(_ABOUT_EFFORT):
            return replace(self, efforts=self.efforts[1:])
        if says(_OTHER_LIMIT_FIELD) and self.limit_field == "max_tokens":
            return replace(self, limit_field="max_completion_tokens")
        if self.effort and status in _INVALID_REQUEST:
            return replace(self, efforts=())  # a strict server may refuse a field without naming it
        return self


def _effort_fields(protocol: str, effort: str) -> Object:
    if protocol == "chat":
        return {"reasoning_effort": effort}
    if protocol == "responses":
        return {"reasoning": {"effort": effort}}
    if effort == "none":
        return {"thinking": {"type": "disabled"}}
    return {"output_config": {"effort": "low" if effort == "minimal" else effort}}


# What the proxy's own calls take over from the request that they serve.
#
# A gateway or provider masks, retains, routes and attributes a request by some of its fields and headers. A call for a
# summary, notes, query words or embeddings holds the same text, so to the same address it carries them too.
#
# A job has the caller of the request that started it, and reads only that request's history. So a request that joins
# the job sends nothing of its own under another's fields.


def preferred_protocol(providers: Providers, target: Target, caller: Caller) -> str | None:
    """The request's own, if the call has fields to carry: another protocol may have no place for them."""
    origin = _origin_at(providers, target, caller)
    return origin.protocol if origin and origin.fields and target.speaks(origin.protocol) else None


async def send(providers: Providers, target: Target, protocol: str, body: Object, caller: Caller) -> UpstreamResponse:
    """As `Providers.send`, for a call on the caller's behalf."""
    origin = _origin_at(providers, target, caller)
    if origin:
        own, asked = target.route, origin.target.route
        forwarded = {
            "forward_headers": own.forward_headers + asked.forward_headers,
            "forward_fields": asked.forward_fields,
        }
        target = replace(target, route=own.model_copy(update=forwarded))
        body = body | targets.carried(origin.fields, origin.protocol, target, protocol)
    return await providers.send(target, protocol, body, upstream.for_own_call(target, caller))


def _origin_at(providers: Providers, target: Target, caller: Caller) -> Origin | None:
    """The request, if it may go to the same address as a call to this target."""
    origin = caller.origin
    if origin is None:
        return None
    answering = (origin.target, *map(providers.resolve, origin.target.route.fallbacks))
    return origin if any(target.place == other.place for other in answering) else None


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
            adapter = _adapter_for(addressed, preferred_protocol(self._providers, addressed, caller))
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
            response = await send(self._providers, target, adapter.name, body, caller)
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
    reader = sse.Reader()
    async for chunk in chunks:
        for event in reader.feed(chunk):
            kind, _ = assembler.feed(event)
            if kind is EventKind.ERROR:
                return UpstreamResponse(500, [], body=event.data or b"")
            if kind is EventKind.END:
                return assembler.reply()
    rest = reader.finish()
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
    written = catalog.count(text[: max_tokens * _MOST_CHARACTERS_PER_TOKEN])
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
