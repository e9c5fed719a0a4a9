"""A turn's history as one model counts it. The planner works on this copy, and the store never sees it."""

from collections.abc import Hashable
from typing import NamedTuple

from cachetools import LRUCache

from context_proxy.concurrency.tasks import run_sized
from context_proxy.history.content import MESSAGE_OVERHEAD, Role
from context_proxy.history.message import Message, Path
from context_proxy.immutable import replace
from context_proxy.planning.checkpoint import Checkpoint
from context_proxy.prompt.draft import ResolvedTurn
from context_proxy.protocols.tokens import Meter, deferred_tools
from context_proxy.providers.catalog import vision_of
from context_proxy.providers.upstream import Target

# Folded messages are recounted too, since they may be unfolded. In a very long history, only so many are.
_RECENT_MESSAGES = 2048


def meter_for(turn: ResolvedTurn, target: Target) -> Meter:
    """Chat Completions has no deferred tools, and a bridge to another protocol sends them in full."""
    protocol = turn.adapter.name
    defers = target.speaks(protocol) and protocol != "chat"
    deferred = deferred_tools(turn.request.body.get("tools")) if defers else {}
    return Meter(turn.reader.count, vision_of(target.model), defers, deferred)


class _Count(NamedTuple):
    tokens: int
    estimated_tokens: int
    is_passing: bool


class Recounter:
    """An agent sends the same pictures at every step, so counts are kept."""

    def __init__(self) -> None:
        self._counts: LRUCache[Hashable, _Count] = LRUCache(65_536)

    async def path(self, turn: ResolvedTurn, meter: Meter, previous: Checkpoint) -> Path:
        path = turn.path
        first = max(previous.start, min(previous.cut, len(path) - _RECENT_MESSAGES))
        messages = [path[index] for index in turn.history.totals.metered if index >= first or index in previous.pins]
        if not messages:
            return path

        rules = hash((turn.asked.caller.tenant, turn.adapter.name, meter.vision, meter.defers_tools, *meter.deferred))
        counts = {message: self._counts.get((rules, message.fingerprint)) for message in messages}
        unknown = [message for message, count in counts.items() if count is None]
        if unknown:
            fresh = await run_sized(
                lambda: [_count(turn, message, meter) for message in unknown],
                messages_read=len(unknown),
                text_bytes=sum(len(message.payload) for message in unknown),
            )
            for message, counted in zip(unknown, fresh, strict=True):
                counts[message] = self._counts[rules, message.fingerprint] = counted

        # A tool's result is a user message to the provider, and clears a passing system message like any other.
        clearing = (one.index for one in reversed(path) if one.role not in (Role.SYSTEM, Role.ASSISTANT))
        cleared_before = next(clearing, 0)
        recounted = list(path)
        for message, count in counts.items():
            if count and count.is_passing and message.index < cleared_before:
                recounted[message.index] = replace(message, tokens=MESSAGE_OVERHEAD)
            elif count and count.tokens != message.tokens:
                recounted[message.index] = replace(
                    message, tokens=count.tokens, estimated_tokens=count.estimated_tokens
                )
        return tuple(recounted)


def _count(turn: ResolvedTurn, message: Message, meter: Meter) -> _Count:
    content = turn.adapter.read(turn.item(message.index))
    measured = meter.measured(content)
    if message.role is Role.SYSTEM:
        return _Count(measured.tokens(meter.count), measured.estimated_tokens(), content.is_passing)
    # Only the estimates differ, so its text need not be counted again.
    estimated = measured.estimated_tokens()
    return _Count(message.tokens - message.estimated_tokens + estimated, estimated, is_passing=False)
