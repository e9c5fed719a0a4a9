"""From a model's window to the room that a history may take."""

import math
from dataclasses import dataclass
from typing import NamedTuple

UNLIMITED = 2**40
MARGIN = 0.10
CALIBRATED_MARGIN = 0.04
# Calibration may use up the margin and no more, so a server that truncates silently cannot talk us past its window.
SCALE_RANGE = (1 - CALIBRATED_MARGIN, 5.0)
CALIBRATION_MINIMUM = 400  # below this, a template's fixed overhead swamps the ratio


class Window(NamedTuple):
    tokens: int
    input_only: bool = False

    def reserve(self, max_tokens: int | None) -> int:
        if self.input_only:
            return 0
        return min(self.tokens // 8, 4096) if max_tokens is None else min(max_tokens, self.tokens // 2)


@dataclass(frozen=True, slots=True)
class Limits:
    """Room for the history, its summary and recall, in our own tokens. System messages and tools are taken off."""

    tokens: int
    ceiling: int  # the same with no counting margin
    messages: int = UNLIMITED
    system_messages: int = 0  # leading system messages, which count toward `messages`
    summary_is_message: bool = True
    compress_to: float = 0.5
    summary: int = 0
    recall: int = 0


def prompt_room(window: Window | None, max_tokens: int | None, cap: int | None, scale: float | None) -> tuple[int, int]:
    """The budget for the whole prompt, and the size past which it cannot fit."""
    budget = ceiling = UNLIMITED
    if window:
        ceiling = int((window.tokens - window.reserve(max_tokens)) / (scale or 1))
        budget = int(ceiling * (1 - _margin(scale)))
        if max_tokens is None and not window.input_only:
            # Nobody asked for the default reserve, so it is no reason to refuse a prompt.
            ceiling = int(window.tokens / (scale or 1)) - 1
    if cap:
        cap = int(cap / max(scale or 1, 1))
        budget, ceiling = min(budget, cap), min(ceiling, cap)
    return budget, ceiling


def summary_share(room: int) -> int:
    return max(min(room // 9, 2000), min(room // 4, 128), 0)


def recall_share(room: int, tool_traffic: bool) -> int:
    """An agent resends its prompt at every step, so there each recalled token is paid for many times."""
    return max(0, min(room // 5, 800) if tool_traffic else min(room * 3 // 5, 4000))


def reply_room(
    window: Window | None, max_tokens: int | None, implied: int | None, prompt: int, scale: float | None
) -> int | None:
    """A lower `max_tokens`, where more than the reserve is asked for and the prompt needs some of it."""
    if not window or window.input_only or (asked := max_tokens or implied or 0) <= window.reserve(max_tokens):
        return None
    left = window.tokens - math.ceil(prompt * (scale or 1) / (1 - _margin(scale))) - 32
    return max(left, window.reserve(max_tokens)) if left < asked else None


def calibrate(scale: float | None, counted: int, reported: int) -> float | None:
    """Rise at once, since an undercount gets a request refused. Fall by halves, so that one odd `usage` fades."""
    if counted < CALIBRATION_MINIMUM or reported < counted / 2:
        return scale
    ratio = min(max(reported / counted, SCALE_RANGE[0]), SCALE_RANGE[1])
    return round(ratio if scale is None or ratio > scale else (scale + ratio) / 2, 3)


def looks_truncated(counted: int, reported: int, plain_text: bool) -> bool:
    """Outside Latin script a newer vocabulary can need a third of our count, so the bar is lower there."""
    return counted >= 1000 and 0 < reported < counted * (0.65 if plain_text else 0.25)


def _margin(scale: float | None) -> float:
    return MARGIN if scale is None else CALIBRATED_MARGIN
