"""What a request cost, against what it would have cost with no proxy.

Both sides are priced with a prompt cache. Without the proxy, the whole of the previous request would be cached. With
it, only the start that this prompt shares with the previous one is, unless the provider reports its own figure.
"""

from dataclasses import replace

from context_proxy.engine.turn import Plan, ResolvedTurn
from context_proxy.history.messages import last_id
from context_proxy.history.records import RequestRecord
from context_proxy.planning.budget import UNLIMITED
from context_proxy.planning.calibration import calibrate, looks_truncated
from context_proxy.planning.checkpoint import Checkpoint
from context_proxy.planning.encoding import encode_checkpoint
from context_proxy.protocols.adapter import Usage
from context_proxy.providers.prices import CACHE_MINIMUM, Prices

CACHE_SECONDS = 600

# The script of a prompt is judged from the openings of its last messages.
_SAMPLE_MESSAGES = 8
_SAMPLE_BYTES = 2000


def is_truncated(turn: ResolvedTurn, plan: Plan, usage: Usage) -> bool:
    """Whether the provider counted so few tokens that it must have dropped part of the prompt."""
    counted, reported = plan.forwarded_tokens, usage.prompt or 0
    if not looks_truncated(counted=counted, reported=reported, latin_script=True):
        return False  # not even by the stricter test
    sample = b"".join(message.payload[:_SAMPLE_BYTES] for message in turn.path[-_SAMPLE_MESSAGES:])
    mostly_one_byte_characters = len(sample.decode("utf-8", "replace")) > 0.9 * len(sample)
    return _is_text_only(turn, plan) and looks_truncated(
        counted=counted, reported=reported, latin_script=mostly_one_byte_characters
    )


def request_record(
    turn: ResolvedTurn, plan: Plan, usage: Usage, *, reply_id: bytes, system_id: bytes, now: float, truncated: bool
) -> RequestRecord:
    scale = plan.profile.scale
    if usage.prompt and _is_text_only(turn, plan):
        scale = calibrate(scale, counted=plan.forwarded_tokens, reported=usage.prompt)

    cached = cached_without_proxy = 0
    before = plan.previous_request
    if before and before.system_id == system_id and now - before.time < CACHE_SECONDS:
        cached = _cacheable(min(_unchanged_prefix(turn, plan), before.forwarded_tokens))
        cached_without_proxy = _cacheable(
            min(plan.fixed_tokens + plan.previous.original_tokens, before.original_tokens)
        )
    saved = None
    if plan.target.prices:
        saved = _saving(plan.target.prices, plan, Usage() if truncated else usage, cached, cached_without_proxy)

    is_limited = plan.limits.tokens < UNLIMITED // 8  # scaling and margins make an unlimited budget somewhat smaller
    return RequestRecord(
        id=turn.asked.id,
        time=now,
        route=plan.target.name,
        protocol=turn.adapter.name,
        action=plan.action,
        compression=plan.is_compression,
        last_message=last_id(turn.path, turn.adapter.name),
        length=len(turn.path),
        reply=reply_id,
        system_id=system_id,
        budget=plan.limits.tokens + plan.fixed_tokens if is_limited else None,
        original_tokens=plan.original_tokens,
        forwarded_tokens=plan.forwarded_tokens,
        cached_tokens=cached if usage.cached is None else usage.cached,
        saved_dollars=saved,
        checkpoint=encode_checkpoint(replace(plan.checkpoint, scale=scale)),
    )


def _is_text_only(turn: ResolvedTurn, plan: Plan) -> bool:
    pinned = (turn.path[index] for index in plan.checkpoint.pins)
    return not any(message.estimated_tokens for message in (*pinned, *turn.path[plan.checkpoint.cut :]))


def _cacheable(prefix_tokens: int) -> int:
    return prefix_tokens if prefix_tokens >= CACHE_MINIMUM else 0


def _unchanged_prefix(turn: ResolvedTurn, plan: Plan) -> int:
    """How many of the forwarded tokens also opened the previous request."""
    before, after = plan.previous, plan.checkpoint
    if _summary_of(before) != _summary_of(after):
        return plan.fixed_tokens
    changed = {before.length, *(before.pruned ^ after.pruned)}
    for name in ("pins", "shortened", "recalled"):
        changed.update(index for index, _ in getattr(before, name).items() ^ getattr(after, name).items())
    first_change = min(changed)
    later = [index for index in after.pins if index >= first_change]
    later += range(max(first_change, after.cut), len(turn.path))
    return plan.forwarded_tokens - sum(after.tokens_of(turn.path[index]) for index in later)


def _summary_of(checkpoint: Checkpoint) -> object:
    return checkpoint.cut, checkpoint.spans, checkpoint.carried, checkpoint.summary_limit


def _saving(prices: Prices, plan: Plan, usage: Usage, cached: int, cached_without_proxy: int) -> float:
    """In dollars, before the summariser is paid. A loss is negative."""
    if not plan.checkpoint.changes_prompt:
        return 0.0
    scale = usage.prompt / plan.forwarded_tokens if usage.prompt else 1.0
    with_proxy = prices.prompt(plan.forwarded_tokens * scale, cached * scale if usage.cached is None else usage.cached)
    return prices.prompt(plan.original_tokens * scale, cached_without_proxy * scale) - with_proxy
