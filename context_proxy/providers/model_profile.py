"""All that is known of a model, and how a refusal changes that.

`catalog.py` makes a profile from the settings and the tables, and `discovery.py` adds what the provider has said.

Any belief may make a prompt smaller. But the proxy refuses a request only on firm ground: a window that the settings,
the model table or the provider has named, and a count that the provider made of this very request.
"""

import re
from operator import mul
from typing import NamedTuple

from msgspec import Struct

from context_proxy.immutable import replace
from context_proxy.planning.budget import (
    LARGEST_SCALE,
    TEXT_BYTES_PER_TOKEN,
    Caps,
    PromptRoom,
    Window,
    prompt_room,
)
from context_proxy.protocols.base import Usage
from context_proxy.protocols.media_tokens import Vision
from context_proxy.providers.refusals import (
    BrokenRule,
    Overflow,
    Quirk,
    RefusedFields,
    TooManyBytes,
    TooManyImages,
)
from context_proxy.text.jsonio import Object

CACHE_MINIMUM = 1024  # tokens; providers do not cache a shorter prefix
MILLION = 1_000_000
_HOUR_WRITE_RATIO = 2  # to the input price, at Anthropic and the clouds that serve Claude
LOW_EFFORTS = ("none", "minimal", "low")

_SMALLEST_WINDOW = 64

# With no numbers to go by, each refusal shrinks the prompt by a large step, so that a few attempts are enough.
_FIRST_GUESS_SHARE = 0.8
_LATER_GUESS_SHARE = 0.55
_SCALE_STEP = 1.3
# The real cap is below what was refused, so a guess at this share of that gives away a quarter of it at most.
_CAP_GUESS_SHARE = 0.75

# Room for reasoning, in steps: the tokens, and the largest share of the window that they may take.
_ROOMS = ((0, 0.0), (4096, 0.25), (16_384, 0.5))
_INVALID_REQUEST = (400, 422)

# What a refusal may say of the way in which a model was asked.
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


class ModelProfile(Struct, frozen=True, kw_only=True):
    # From the settings and the catalog.
    family: "Family"
    vision: Vision | None
    prices: "Prices | None"
    tier: "Tier | None" = None
    priced_as: str = ""  # another version, whose prices stand in for those that the table lacks
    cache_seconds: int  # for which the provider keeps a prompt that is not used
    binds_thinking: bool  # it refuses thinking blocks once the turns before them have changed
    takes_breakpoints: bool = False  # OpenAI's: see protocols/cache_marks.py
    implied_max_tokens: int | None  # what LiteLLM asks for, where the provider demands a limit and the client gave none
    first_style: "CallStyle"  # of the proxy's own calls, until their replies show more
    # From those, or else from the provider.
    named_window: Window | None
    longest_reply: int | None
    # From refusals and replies.
    guessed_window: int | None = None  # a smaller one, from refusals that had no numbers
    quirks: frozenset[Quirk] = frozenset()
    caps: Caps = Caps()
    scale: float | None = None  # the provider's count over ours
    scale_is_measured: bool = False  # it comes from the provider's count of this request
    from_echo: bool = False  # some of this rests on words that the request itself held, so it must not be kept

    @property
    def window(self) -> Window | None:
        """The window to plan for."""
        named, guessed = self.named_window, self.guessed_window
        if guessed and (named is None or guessed <= named.tokens):
            return Window(guessed)
        return named

    @property
    def measured_scale(self) -> float | None:
        return self.scale if self.scale_is_measured else None

    def prices_at(self, prompt_tokens: float) -> "Prices | None":
        if self.prices and self.tier and prompt_tokens > self.tier.above:
            return Prices(*map(mul, self.prices, self.tier.factors))
        return self.prices

    def room(self, max_tokens: int | None, cap: int | None) -> PromptRoom:
        room = prompt_room(self.window, max_tokens, cap, self.scale)
        scale_is_a_belief = not self.scale_is_measured and (self.scale or 1) > 1
        if self.guessed_window or scale_is_a_belief:
            firm = prompt_room(self.named_window, max_tokens, cap, self.measured_scale)
            room = PromptRoom(budget=room.budget, ceiling=firm.ceiling)
        if self.caps.size:  # text alone can pass a cap on bytes, and only folding makes that smaller
            room = room._replace(budget=min(room.budget, self.caps.size // TEXT_BYTES_PER_TOKEN))
        return room

    def after_broken_rule(self, refusal: BrokenRule) -> "ModelProfile":
        quirk = refusal.quirk
        if quirk is Quirk.ONE_SYSTEM and quirk in self.quirks:
            quirk = Quirk.NO_SYSTEM  # it refused the merged message too
        return replace(self, quirks=self.quirks | {quirk}, from_echo=self.from_echo or refusal.echoed)

    def after_refused_fields(self, refusal: RefusedFields) -> "ModelProfile":
        """This very profile if it allows for the refusal already."""
        quirks = self.quirks | {Quirk.NO_REASONING} if refusal.reasoning else self.quirks
        longest_reply = refusal.longest_reply or self.longest_reply
        if (quirks, longest_reply) == (self.quirks, self.longest_reply):
            return self
        return replace(self, quirks=quirks, longest_reply=longest_reply, from_echo=self.from_echo or refusal.echoed)

    def after_too_many_images(self, refusal: TooManyImages, *, sent: int) -> "ModelProfile":
        most, is_doubtful = refusal.most, refusal.echoed
        if most is None or most >= sent:
            # A stated cap that was not reached counts something else too, such as the pages of documents.
            is_doubtful = is_doubtful or most is not None
            most = int(sent * _CAP_GUESS_SHARE)
        return replace(self, caps=self.caps._replace(images=most), from_echo=self.from_echo or is_doubtful)

    def after_too_many_bytes(self, refusal: TooManyBytes, *, sent: int) -> "ModelProfile":
        most = int(min(sent, self.caps.size or sent) * _CAP_GUESS_SHARE)
        return replace(self, caps=self.caps._replace(size=most), from_echo=self.from_echo or refusal.echoed)

    def after_overflow(self, overflow: Overflow, *, forwarded: int, max_tokens: int | None) -> "ModelProfile":
        """Take the provider's numbers. Where they are missing, or explain nothing, aim well below what was refused."""
        stated = None
        if overflow.window and overflow.window >= _SMALLEST_WINDOW:
            stated = Window(overflow.window, overflow.input_only)
        informed = self._with_numbers(stated, overflow.prompt, forwarded)
        if informed != self and informed._explains(stated, forwarded, max_tokens):
            result = informed
        elif stated and overflow.prompt and overflow.prompt < stated.tokens:
            result = informed  # the prompt fits, so it is max_tokens that was refused
        else:
            result = informed._aiming_lower(stated, forwarded, max_tokens)
        return replace(result, from_echo=self.from_echo or overflow.echoed)

    def _with_numbers(self, stated: Window | None, prompt: int | None, forwarded: int) -> "ModelProfile":
        profile = self
        if stated and (self.named_window is None or stated < self.named_window):
            profile = replace(profile, named_window=stated)
        if prompt and prompt > forwarded * (self.scale or 1):
            scale = min(round(prompt / forwarded + 0.001, 3), LARGEST_SCALE)  # rounded up
            profile = replace(profile, scale=scale, scale_is_measured=True)
        return profile

    def _explains(self, stated: Window | None, forwarded: int, max_tokens: int | None) -> bool:
        """Whether the refused request would not have been sent like that under this profile."""
        if forwarded > self.room(max_tokens, None).budget:
            return True
        return stated is not None and self._with_reply(forwarded, max_tokens) > stated.tokens

    def _aiming_lower(self, stated: Window | None, forwarded: int, max_tokens: int | None) -> "ModelProfile":
        scale = (self.scale or 1) * _SCALE_STEP
        if stated and scale <= LARGEST_SCALE:
            # The window is right, so it is our count that is too low.
            overflowing_scale = (stated.tokens - stated.reserve(max_tokens)) / forwarded
            scale = min(max(scale, overflowing_scale * 1.1), LARGEST_SCALE)
            return replace(self, scale=round(scale, 3), scale_is_measured=False)
        share = _LATER_GUESS_SHARE if self.guessed_window else _FIRST_GUESS_SHARE
        guess = int(self._with_reply(forwarded, max_tokens) * share)
        return replace(self, guessed_window=guess) if guess >= _SMALLEST_WINDOW else self

    def _with_reply(self, forwarded: int, max_tokens: int | None) -> float:
        return forwarded * (self.scale or 1) + (max_tokens or 0)


class Family(Struct, frozen=True):
    """What holds for the models of one maker, whoever serves them."""

    pattern: str = ""  # found anywhere in the names of its models
    input_only_window: str = ""  # the same, for those whose window in the model table does not include the reply
    needs_cache_marks: bool = False
    cache_seconds: int = 600
    demands_max_tokens: bool = False
    speaks_messages: bool = False  # LiteLLM passes Messages on as it is, whichever provider serves the model
    reasons_on_request: bool = False  # and not otherwise, unless the model table says so


class Prices(NamedTuple):
    """US dollars per token. With no cache discount, reads and writes cost what input does."""

    input: float
    output: float
    cache_read: float
    cache_write: float

    def prompt(self, tokens: float, *, cached: float = 0, written: float = 0) -> float:
        """The cost of a prompt of `tokens`, of which some are read from the provider's cache and some written to it."""
        cached = min(cached, tokens)
        written = min(written, tokens - cached)
        return cached * self.cache_read + written * self.cache_write + (tokens - cached - written) * self.input

    def charged_for(self, usage: Usage) -> "Prices":
        """With the mean price of that request's cache writes, some of which may be kept for an hour."""
        if not usage.written_for_an_hour or not usage.cache_written:
            return self
        return self.for_an_hour(min(usage.written_for_an_hour / usage.cache_written, 1))

    def for_an_hour(self, share: float = 1) -> "Prices":
        return self._replace(cache_write=(1 - share) * self.cache_write + share * _HOUR_WRITE_RATIO * self.input)

    def call(self, input_tokens: int, output_tokens: int, usage: Usage) -> float:
        """The cost of one of the proxy's own calls. `usage` says how much of its input the cache had a part in."""
        prompt = self.charged_for(usage).prompt(
            input_tokens, cached=usage.cached or 0, written=usage.cache_written or 0
        )
        return prompt + output_tokens * self.output

    def per_million(self) -> tuple[float, ...]:
        return tuple(round(price * MILLION, 6) for price in self)


class Tier(NamedTuple):
    """All of a request costs more once its prompt is longer than `above`."""

    above: int
    factors: tuple[float, ...]  # of each of the prices


class CallStyle(Struct, frozen=True):
    """How a model has to be asked for a short text, in the proxy's own calls.

    A model that reasons spends its limit before it writes a word, so it gets room for that, and is asked for the least
    effort that it takes. The model table knows some of this. The rest shows in replies and refusals.
    """

    efforts: tuple[str, ...] = LOW_EFFORTS  # that it has not refused, the least first
    names_effort: bool = False  # not before it is known to reason: an effort makes some models start to
    room_step: int = 0
    longest_reply: int | None = None
    window: Window | None = None  # from a refusal of the room, where the caller took it to be larger
    limit_field: str = "max_tokens"  # in Chat Completions
    has_limit: bool = True  # ChatGPT's backend takes none
    has_instructions: bool = False  # it demands that field of Responses
    streams: bool = False
    needs_responses: bool = False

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
            body["instructions"] = _ANY_INSTRUCTIONS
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
        if says(_WANTS_INSTRUCTIONS) and not self.has_instructions:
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
