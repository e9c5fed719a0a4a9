"""How a model has to be asked for a short text, and how a refusal changes that.

A model that reasons spends its limit before it writes a word, so it gets room for that, and is asked for the least
effort that it takes. The model table knows some of this. The rest shows in replies and refusals.

A style holds for the proxy's own calls alone. What a client's bridged request may ask for is in `field_refusals.py`.
"""

import re

from msgspec import Struct

from context_proxy.immutable import replace
from context_proxy.planning.budget import Window
from context_proxy.providers.bundled import LOW_EFFORTS
from context_proxy.providers.refusals import NO_SYSTEM_ROLE
from context_proxy.providers.upstream import Target
from context_proxy.text.jsonio import Object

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
