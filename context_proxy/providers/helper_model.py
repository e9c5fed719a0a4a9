"""The one client for the calls that the proxy makes on its own account: summaries, notes, query words and embeddings.

A new kind of call needs a `Purpose`, a prompt, and a function that reads the reply:

    if model := helpers.available(_JUDGE, route_name, caller):
        verdict = await model.ask(prompt, read_verdict, max_tokens=100, seconds=30, span="judge")

The same rules hold for all of them:

- After a failure the model rests from that purpose. What a provider says of a credential, by a `Retry-After` or by
  refusing it, rests the model from every purpose with that credential.
- A timeout doubles the time allowed, up to the route's `timeout`, so that a slow model finishes and a hung call ends.
- A server may answer one call at a time and queue the rest. So a call's time starts again when one ahead of it is
  answered. A call that needed this, or timed out, halves the calls at once, and one that is on time adds one.
"""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from typing import NamedTuple, TypeVar

from cachetools import LRUCache
from msgspec import Struct

from context_proxy.concurrency.tasks import LONGEST_PAUSE, Backoff, FairSlots
from context_proxy.errors import ProxyError
from context_proxy.history.conversation import Spend
from context_proxy.history.message import MESSAGE_OVERHEAD, Kind
from context_proxy.immutable import replace
from context_proxy.planning.budget import Window, calibrate
from context_proxy.protocols import ADAPTERS, sse
from context_proxy.protocols.base import EventKind, ProtocolAdapter, Reply, StreamAssembler, Usage
from context_proxy.protocols.parts import parse_reply
from context_proxy.providers import catalog, upstream
from context_proxy.providers.discovery import ModelProfiles
from context_proxy.providers.model_profile import CallStyle, ModelProfile
from context_proxy.providers.refusals import Overflow, TooManyBytes, error_text, may_be_refusal, read_refusal
from context_proxy.providers.routes import Providers
from context_proxy.providers.upstream import Caller, Origin, Target, UpstreamResponse
from context_proxy.telemetry import tracing
from context_proxy.telemetry.logs import DegradedMode, Observer
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object, as_object
from context_proxy.text.plain import without_reasoning

T = TypeVar("T")
TextModel = Callable[[str, int], str]  # stands in for every provider: from a prompt and a limit in tokens to a text

_MOST_ACCOUNTS = 1024
_FIRST_SLOTS = 2  # at an address that is not a vendor's own, until it has shown that it keeps up
_LITELLM_LOADING_SECONDS = 30
_OVERTAKING_SECONDS = 1.0  # calls that are sent this close together may reach the server in any order
_REFUSABLE_FIELDS = ("guardrails", "provider", "inference_geo")  # they name something that may be missing or down
_TEXT_REFUSED = (400, 413, 422)
# A gateway such as OpenRouter answers 403 to a text that it filters, which says nothing of the key.
_FILTERED = re.compile(rb"moderation|flagged|guardrail|content.?(?:policy|filter)|prompt.injection", re.IGNORECASE)
_MOST_CALLS = 9  # for one text: enough for a model that has every need that a `CallStyle` can meet
_MOST_CHARACTERS_PER_TOKEN = 16
# No tokenizer counts this many times what ours does. So where the figures differ by more, the rest was reasoning.
_TOKENIZER_SPREAD = 3
_FRAMING_TOKENS = 64
_NO_USAGE = Usage()


class Purpose(Struct, frozen=True):
    """One kind of call."""

    trouble: DegradedMode
    warning: str  # with places for the `problem`, and for the `model` if it is to be named
    remedy: str  # the setting to change when a credential is refused
    slot_share: float = 0.5  # of server.summary_concurrency
    most_rejections: int = 1  # of replies in a row, at which it is the model that is at fault and not the text
    learns: bool = False  # what its calls show of the model's window and tokenizer outlasts the job


class Completion(NamedTuple):
    text: str
    usage: Usage = _NO_USAGE  # the last prompt's size, and the output of every attempt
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


class RestingError(ModelDownError):
    """The call was not made, because of a failure that has been reported."""


class BadReplyError(CompletionError):
    """Raised by whoever reads a reply."""


@dataclass(slots=True)
class _Health:
    """How one model has behaved at one purpose. One that is too slow for query words may still write notes."""

    backoff: Backoff = field(default_factory=Backoff)
    seconds: float = 0.0  # what its timeouts have raised the time allowed to
    rejections: int = 0  # of its replies, in a row
    scale: float | None = None  # its count over ours, as its last refusal or `usage` showed


class _OpenCall(Struct, frozen=True, eq=False):
    place: str
    sent: float
    seconds: float
    timeout: asyncio.Timeout


class HelperModels:
    """What lasts from one job to the next: each model's health, its slots, and the calls that are open."""

    def __init__(
        self,
        providers: Providers,
        profiles: ModelProfiles,
        observer: Observer,
        concurrency: int,
        stand_in: TextModel | None = None,
    ) -> None:
        self.providers = providers
        self.profiles = profiles
        self.observer = observer
        self.stand_in = stand_in
        self.open_calls: set[_OpenCall] = set()
        self._concurrency = concurrency
        self._health: LRUCache[object, _Health] = LRUCache(_MOST_ACCOUNTS)
        self._accounts: LRUCache[object, Backoff] = LRUCache(_MOST_ACCOUNTS)
        self._slots: dict[tuple[Purpose, str], FairSlots] = {}

    def available(self, purpose: Purpose, name: str | None, caller: Caller) -> "HelperModel | None":
        """The model of that name, unless there is none or it rests."""
        if not name:
            return None
        try:
            target = self.providers.resolve(name)
        except ProxyError as error:
            self.observer.degraded(purpose.trouble, name, error.message)
            return None
        model = self.get(purpose, target, caller, route=target.route.name)
        return None if model.is_resting else model

    def get(self, purpose: Purpose, target: Target, caller: Caller, *, route: str) -> "HelperModel":
        """Its warnings and metrics name `route`."""
        account, pool = _account_key(target, caller), (purpose, target.route.name)
        if pool not in self._slots:
            most = max(int(self._concurrency * purpose.slot_share), 1)
            is_vendors = target.api_base == target.traits.api_base and not target.traits.is_self_hosted
            self._slots[pool] = FairSlots(most, at_first=most if is_vendors else _FIRST_SLOTS)
        return HelperModel(
            self,
            purpose,
            target,
            caller,
            route,
            profile=target.profile,
            _health=self._health.setdefault((purpose, account), _Health()),
            _account_backoff=self._accounts.setdefault(account, Backoff()),
            _slots=self._slots[pool],
        )


@dataclass(slots=True)
class HelperModel:
    """One model at one purpose, for one job of one caller. `ask` is the whole of a call, and the rest are its parts."""

    _helpers: HelperModels
    _purpose: Purpose
    target: Target
    caller: Caller
    _route: str
    profile: ModelProfile
    _health: _Health
    _account_backoff: Backoff
    _slots: FairSlots
    _refused_profile: ModelProfile | None = None  # under which it overflowed, until a call has been answered since
    _spend: Spend = field(default_factory=Spend)

    @property
    def is_resting(self) -> bool:
        return self._health.backoff.waiting or self._account_backoff.waiting

    async def ask(
        self,
        prompt: list[Object],
        read: Callable[[Completion], T],
        *,
        max_tokens: int,
        seconds: float,
        span: str,
        is_urgent: bool = False,
    ) -> T | None:
        """What `read` makes of the reply. None after any failure, which has been reported."""
        try:
            async with nullcontext() if is_urgent else self.slot():
                with tracing.span(span):
                    completion = await self.complete(
                        prompt, max_tokens=max_tokens, seconds=seconds, is_urgent=is_urgent
                    )
            answer = read(completion)
        except CompletionError as error:
            if isinstance(error, BadReplyError):
                self.judge(is_good=False)
            self.report(error)
            return None
        self.judge(is_good=True)
        return answer

    def judge(self, *, is_good: bool) -> None:
        """Only whoever reads a reply can tell whether it is good."""
        health = self._health
        if is_good:
            health.rejections = 0
            health.backoff.succeed()
            return
        health.rejections += 1
        if health.rejections >= self._purpose.most_rejections:
            health.backoff.fail()

    def report(self, problem: Exception | str) -> None:
        """Warn of a failure, in the words of the purpose."""
        if not isinstance(problem, RestingError):
            self.warn(self._purpose.warning.format(model=self.target.name, problem=str(problem).rstrip(".")))

    def warn(self, warning: str) -> None:
        self._helpers.observer.degraded(self._purpose.trouble, self._route, warning)

    def take_spend(self) -> Spend:
        """What has been spent since this was last called."""
        spend, self._spend = self._spend, Spend()
        return spend

    # How much it can read, for a job that fits its texts to the window.

    async def find_profile(self, known: ModelProfile | None = None) -> None:
        """Until this is called, `profile` has only what the settings and the catalog say."""
        profile = known or await self._helpers.profiles.of(self.target, self.caller)
        self.profile = replace(profile, scale=max(filter(None, (profile.scale, self._health.scale)), default=None))

    def reply_limit(self, max_tokens: int) -> int:
        """How much of the window a text of `max_tokens` takes, with any room to reason."""
        if self._helpers.stand_in:
            return max_tokens
        return self._helpers.profiles.call_style(self.target).reply_limit(max_tokens, self.profile.window)

    def heed_overflow(self, error: PromptTooLongError, *, forwarded: int, reply_limit: int) -> None:
        self._refused_profile = self._refused_profile or self.profile
        self.profile = self.profile.after_overflow(error.overflow, forwarded=forwarded, max_tokens=reply_limit)
        if self._purpose.learns and not self.profile.from_echo:
            self._health.scale = self.profile.scale

    # When a call is made, and for how long.

    def slot(self, is_awaited: Callable[[], bool] = lambda: False) -> AbstractAsyncContextManager[None]:
        """A call that is not urgent holds one."""
        return self._slots.hold(self.caller.tenant, is_awaited)

    @asynccontextmanager
    async def timed(self, seconds: float, *, is_urgent: bool = False) -> AsyncIterator[None]:
        """Around one call. An urgent one holds up a request, so it gets no more than `seconds`, whatever happens.

        Raises ModelDownError.
        """
        if self.is_resting:
            raise RestingError("it is being left alone")
        if not is_urgent:
            seconds = max(seconds, min(self._health.seconds, self.target.route.timeout))
        try:
            async with asyncio.timeout(seconds) if is_urgent else self._in_turn(seconds):
                yield
        except TimeoutError:
            self._health.backoff.fail()
            raise ModelDownError(f"no reply in {seconds:g} seconds") from None
        except ModelDownError as error:
            self._health.backoff.fail()
            if self._refuses_credential(error):
                self._account_backoff.wait(LONGEST_PAUSE)
                advice = f"It is not asked with this credential for an hour. Set {self._purpose.remedy}"
                raise ModelDownError(f"{error}. {advice}") from None
            self._account_backoff.wait(error.retry_after or 0)
            raise

    @asynccontextmanager
    async def _in_turn(self, seconds: float) -> AsyncIterator[None]:
        allowed = seconds if self.target.direct else seconds + _LITELLM_LOADING_SECONDS
        now = asyncio.get_running_loop().time
        own = _OpenCall(self.target.place, now(), allowed, asyncio.timeout(allowed))
        self._helpers.open_calls.add(own)
        try:
            async with own.timeout:
                yield
        except TimeoutError:
            self._health.seconds = max(self._health.seconds, seconds * 2)
            self._slots.narrow()
            raise
        finally:
            self._helpers.open_calls.remove(own)

        for other in self._helpers.open_calls:
            is_behind = other.place == own.place and other.sent > own.sent - _OVERTAKING_SECONDS
            if is_behind and not other.timeout.expired():
                other.timeout.reschedule(now() + other.seconds)
        if now() - own.sent > allowed:
            self._slots.narrow()
        else:
            self._slots.widen()

    def _refuses_credential(self, error: ModelDownError) -> bool:
        """A subscription is for its own program's prompts. Anthropic refuses others with a bare 429."""
        if error.status != 429:
            return error.status in (401, 403)
        key = upstream.credential(self.target, self.caller) or ""
        is_chatgpt = self.target.route.forward_key and "chatgpt-account-id" in self.caller.headers
        return error.retry_after is None and (key.startswith("sk-ant-oat") or is_chatgpt)

    # What is sent, and what it costs.

    async def complete(
        self,
        prompt: list[Object],
        *,
        max_tokens: int,
        seconds: float,
        is_urgent: bool = False,
        counted: int = 0,
        assumed: Usage = _NO_USAGE,
    ) -> Completion:
        """A text of up to `max_tokens`, without any reasoning. Raises CompletionError.

        Each message has a role and a string. A caller that has `counted` their tokens calibrates the count. Where the
        provider gives no usage, the call is charged as `assumed`, or else counted here.
        """
        helpers, profile = self._helpers, self.profile
        async with self.timed(seconds, is_urgent=is_urgent):
            if helpers.stand_in:
                completion = Completion(helpers.stand_in(prompt[-1]["content"], max_tokens))
            else:
                completion = await self._in_its_style(prompt, max_tokens)

        usage, prices = completion.usage, profile.prices
        read = (usage.prompt or assumed.prompt or tokens_of(prompt)) * completion.calls
        written = usage.completion or assumed.completion or catalog.count(completion.text)
        spend = Spend(read, written, prices.call(read, written, usage) if prices else 0.0)
        self._spend = self._spend.plus(spend)
        helpers.observer.summarised(self._route, *spend)

        if counted:
            self._health.scale = calibrate(self._health.scale, counted=counted, reported=usage.prompt or 0)
        if self._purpose.learns and self._refused_profile and profile is self.profile:
            refused, self._refused_profile = self._refused_profile, None
            await helpers.profiles.confirm(self.target, refused=refused, answered=profile, keep_guess=False)
        return completion

    async def send(self, protocol: str, body: Object, target: Target | None = None) -> UpstreamResponse:
        """As `Providers.send`, on the caller's behalf.

        A gateway or provider masks, retains, routes and attributes a request by some of its fields and headers. This
        call holds the same text, so to the same address it carries them too. A job reads only the history of the
        request that started it, so a request that joins the job sends nothing of its own under another's fields.
        """
        target, origin = target or self.target, self._origin()
        if origin:
            own, asked = target.route, origin.target.route
            forwarded = {
                "forward_headers": own.forward_headers + asked.forward_headers,
                "forward_fields": asked.forward_fields,
            }
            target = replace(target, route=own.model_copy(update=forwarded))
            body = body | upstream.carried(origin.fields, origin.protocol, target, protocol)
        return await self._helpers.providers.send(target, protocol, body, upstream.for_own_call(target, self.caller))

    def _origin(self) -> Origin | None:
        """The caller's request, if it may go to the same address as this model's calls."""
        origin = self.caller.origin
        if origin is None:
            return None
        answering = (origin.target, *map(self._helpers.providers.resolve, origin.target.route.fallbacks))
        return origin if any(self.target.place == other.place for other in answering) else None

    async def _in_its_style(self, messages: list[Object], max_tokens: int) -> Completion:
        """Asks again while a refusal or a reply shows that the model needs more, such as room to reason or a stream."""
        target, profiles = self.target, self._helpers.profiles
        style, window = profiles.call_style(target), self.profile.window
        completion: Completion | None = None
        for _ in range(_MOST_CALLS):
            addressed = replace(target, protocols=("responses",)) if style.needs_responses else target
            adapter = _adapter_for(addressed, self._origin())
            limit = style.reply_limit(max_tokens, window)
            body = style.applied_to(adapter.question(messages, limit), adapter.name)
            outcome = await self._exchange(addressed, adapter, body)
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
            profiles.confirm_style(target, learned)
            is_same_call = (learned.effort, learned.reply_limit(max_tokens, window)) == (style.effort, limit)
            if not lacked_room or is_same_call:
                return completion
            style = learned
        raise CompletionError("it refused every way of asking")

    async def _exchange(self, target: Target, adapter: ProtocolAdapter, body: Object) -> Reply | UpstreamResponse:
        """The reply, or else the provider's error."""
        response = None
        try:
            response = await self.send(adapter.name, body, target)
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


def tokens_of(prompt: list[Object]) -> int:
    return sum(catalog.count(message["content"]) + MESSAGE_OVERHEAD for message in prompt)


def failure_of(response: UpstreamResponse) -> CompletionError:
    """A ModelDownError, unless it is the text that was refused."""
    problem = f"it answered {response.status}"
    if response.status in _TEXT_REFUSED or (response.status == 403 and _FILTERED.search(response.body)):
        return CompletionError(problem)
    return ModelDownError(problem, status=response.status, retry_after=_retry_after(response))


def _account_key(target: Target, caller: Caller) -> tuple[object, ...]:
    """The key under which failures are counted. One caller's bad key or field must not stop others' calls."""
    fields = caller.origin.fields if caller.origin else {}
    refusable = repr([fields.get(name) for name in _REFUSABLE_FIELDS])
    tenant = caller.tenant if target.route.forward_key else ""
    key = upstream.credential(target, caller)
    return target.subject, target.place, tenant, hash((refusable, key, target.secrets))


def _adapter_for(target: Target, origin: Origin | None) -> ProtocolAdapter:
    """The request's own protocol, if the call has fields to carry: another may have no place for them."""
    if origin and origin.fields and target.speaks(origin.protocol):
        return ADAPTERS[origin.protocol]
    return ADAPTERS[next(filter(target.relays, ("chat", *target.protocols)), "chat")]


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
