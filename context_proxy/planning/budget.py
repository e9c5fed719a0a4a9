"""From a model's window to the room that a history may take.

    window - reserve for the reply             = the ceiling: past it, a request is refused
    ceiling - counting margin                  = the budget: what the planner aims under
    budget - system messages and tools         = the room for the history, its summary and recall

A route's `compression.max_tokens` lowers the budget, to save money. It never lowers the ceiling.

All three are in the proxy's own tokens: every model's text is counted with one vocabulary. A conversation's *scale* is
the provider's count divided by ours, as its `usage` has shown. Until there is one, a wider margin stands in for it.
"""

import math
from typing import NamedTuple

from msgspec import Struct

from context_proxy.immutable import replace

UNLIMITED = 2**40
_LARGEST_DEFAULT_RESERVE = 4096
_TEMPLATE_TOKENS = 32  # left free when `max_tokens` is lowered, for what a template adds

# The default shares of the room. docs/settings.md states them.
_LARGEST_SUMMARY = 2000
_USEFUL_SUMMARY = 128
_HISTORY_PER_SUMMARY = 12
_LARGEST_TRAIL = 400
_LARGEST_RECALL = 4000
_LARGEST_AGENT_RECALL = 800
_LARGEST_TOOL_RESULT = 4000
SMALLEST_TOOL_RESULT = 100

# Under `compression.max_tokens: auto`, in tokens of history.
LEFT_ALONE = 16_000
AUTO_ROOM = 32_000  # the shares are those of so much room
AUTO_KEEPS = 8500  # after a compression, with the summary
AUTO_AGENT_SUMMARY = 1200  # it is read at every step, and made of stubs

TEXT_BYTES_PER_TOKEN = 6  # on the high side, with the JSON around it

MARGIN = 0.10
CALIBRATED_MARGIN = 0.04
# Calibration may use up the margin and no more, so a server that truncates silently cannot talk us past its window.
SMALLEST_SCALE = 1 - CALIBRATED_MARGIN
LARGEST_SCALE = 5.0
_FEWEST_TOKENS_TO_CALIBRATE = 400  # below this, a template's fixed overhead swamps the ratio

# A provider that reports less than this share of our count has dropped part of the prompt. Outside Latin script a newer
# vocabulary can need a third of our count, so the bar is lower there.
_TRUNCATED_LATIN_SHARE = 0.65
_TRUNCATED_OTHER_SHARE = 0.25
_FEWEST_TOKENS_TO_JUDGE = 1000


class Window(NamedTuple):
    tokens: int
    input_only: bool = False  # the reply does not come out of it

    def reserve(self, max_tokens: int | None) -> int:
        """The tokens that are kept free for the reply."""
        if self.input_only:
            return 0
        if max_tokens is None:
            return min(self.tokens // 8, _LARGEST_DEFAULT_RESERVE)
        return min(max_tokens, self.tokens // 2)


class PromptRoom(NamedTuple):
    budget: int
    ceiling: int


class Limits(Struct, frozen=True):
    """What the planner must keep to. System messages and tools are already taken off the tokens."""

    tokens: int
    ceiling: int  # what the window takes, with no counting margin
    leeway: int = 0  # how far the window's own budget lies above `tokens`, where `compression.max_tokens` sets those
    passes_wish: bool = False  # instructions and tools leave so little of that setting that `tokens` go beyond it
    messages: int = UNLIMITED
    system_messages: int = 0  # how many of `messages` the leading system messages take
    summary_is_message: bool = True  # or else it is merged into another one
    compress_to: float = 0.5
    keeps: int | None = None  # under `auto`: what a compression leaves, however much room there is
    summary_tokens: int = 0
    extra_summary_tokens: int = 0  # recall's room, where recall is off. Like recall, it gives way to pins
    trail_tokens: int = 0  # the part of the summary's that may go to the list of files
    recall_tokens: int = 0
    pin_tokens: int = 0  # for rules, state and the user messages inside a run
    stubs_results: bool = True
    clips_latest: bool = False  # rather than refuse a request whose latest user message cannot fit
    excerpted: frozenset[int] = frozenset()  # user messages that keep only their start and end
    folds_all: bool = False  # compress even what fits, and keep only the pins and the last step

    def message_count(self, kept: int, *, folds: bool) -> int:
        """How many messages are forwarded when so many of the history are kept."""
        summary_messages = 1 if folds and self.summary_is_message else 0
        return self.system_messages + summary_messages + kept

    def less(self, *, tokens: int, messages: int = 0) -> "Limits":
        """With room set aside. The shares stay as they are."""
        return replace(
            self, tokens=self.tokens - tokens, ceiling=self.ceiling - tokens, messages=self.messages - messages
        )

    def recall_reserve(self, question_tokens: int) -> int:
        """The room that is set aside for recall. A long question leaves less."""
        return self._reserve(self.recall_tokens, question_tokens)

    def extra_summary_reserve(self, question_tokens: int) -> int:
        return self._reserve(self.extra_summary_tokens, question_tokens)

    def _reserve(self, tokens: int, question_tokens: int) -> int:
        return max(0, min(tokens, (self.tokens - self.summary_tokens - question_tokens) * 2 // 3))


def prompt_room(window: Window | None, max_tokens: int | None, cap: int | None, scale: float | None) -> PromptRoom:
    """`max_tokens` is the request's limit on its reply, and `cap` is the route's `compression.max_tokens`."""
    ratio = scale or 1
    budget = ceiling = UNLIMITED
    if window:
        ceiling = int((window.tokens - window.reserve(max_tokens)) / ratio)
        budget = int(ceiling * (1 - _margin_for(scale)))
        if max_tokens is None and not window.input_only:
            # Nobody asked for the default reserve, so it is no reason to refuse a prompt.
            ceiling = int(window.tokens / ratio) - 1
    if cap:
        budget = min(budget, int(cap / max(ratio, 1)))
    return PromptRoom(budget, ceiling)


def summary_share(room: int) -> int:
    """A ninth of the room; or up to a quarter, where a ninth is too little to say anything."""
    return max(min(room // 9, _LARGEST_SUMMARY), min(room // 4, _USEFUL_SUMMARY), 0)


def extra_summary_share(room: int, history_tokens: int) -> int:
    """With no recall, the summary is all that is left of a chat. It grows with the history, into recall's room."""
    most = min(history_tokens // _HISTORY_PER_SUMMARY, _LARGEST_SUMMARY)
    return max(min(most - summary_share(room), recall_share(room, tool_traffic=False)), 0)


def trail_share(summary_tokens: int) -> int:
    return min(summary_tokens // 3, _LARGEST_TRAIL)


def reserved_for_reply(window: Window | None, max_tokens: int | None, reply_tokens: int | None) -> int | None:
    """The request's `max_tokens` as the budget takes it, under the route's `compression.reply_tokens`."""
    if window and reply_tokens and reply_tokens < window.reserve(max_tokens):
        return reply_tokens
    return max_tokens


def recall_share(room: int, tool_traffic: bool) -> int:
    """An agent resends its prompt at every step, so there each recalled token is paid for many times."""
    if tool_traffic:
        return max(0, min(room // 5, _LARGEST_AGENT_RECALL))
    return max(0, min(room * 3 // 5, _LARGEST_RECALL))


def agent_compress_to(room: int, usual: float) -> float:
    """Under a limit that is there to save money, an agent's run is compressed deep: each step pays for the rest."""
    return min(max(AUTO_KEEPS / max(room, 1), usual / 2), usual)


def affordable_recall(history_tokens: int, *, read_price: float, write_price: float) -> int:
    """Under `auto`, a question's passages cost no more than the fold saves at each request, or else very little."""
    return max(int((history_tokens - AUTO_KEEPS) * read_price / write_price), _LARGEST_AGENT_RECALL)


def tool_result_share(budget: int) -> int:
    return max(min(budget // 5, _LARGEST_TOOL_RESULT), SMALLEST_TOOL_RESULT)


def lowered_max_tokens(
    window: Window | None, *, asked: int, reserved: int | None, prompt_tokens: int, scale: float | None
) -> int | None:
    """A lower limit on the reply, where more than the reserve is asked for and the prompt needs some of it.

    `reserved` is the `max_tokens` that the budget was worked out with. None means that nothing has to change.
    """
    if not window or window.input_only:
        return None
    reserve = window.reserve(reserved)
    if asked <= reserve:
        return None
    most_prompt_tokens = math.ceil(prompt_tokens * (scale or 1) / (1 - _margin_for(scale)))
    left = window.tokens - most_prompt_tokens - _TEMPLATE_TOKENS
    return max(left, reserve) if left < asked else None


class Caps(NamedTuple):
    images: int | None = None
    size: int | None = None  # bytes


def _margin_for(scale: float | None) -> float:
    return MARGIN if scale is None else CALIBRATED_MARGIN


def calibrate(scale: float | None, *, counted: int, reported: int) -> float | None:
    """Rise at once, since an undercount gets a request refused. Fall by halves, so that one odd `usage` fades."""
    if counted < _FEWEST_TOKENS_TO_CALIBRATE or reported < counted / 2:
        return scale
    ratio = min(max(reported / counted, SMALLEST_SCALE), LARGEST_SCALE)
    if scale is not None and ratio < scale:
        ratio = (scale + ratio) / 2
    return round(ratio, 3)


def looks_truncated(*, counted: int, reported: int, latin_script: bool) -> bool:
    share = _TRUNCATED_LATIN_SHARE if latin_script else _TRUNCATED_OTHER_SHARE
    return counted >= _FEWEST_TOKENS_TO_JUDGE and 0 < reported < counted * share
