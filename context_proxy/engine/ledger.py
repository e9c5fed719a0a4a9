"""What a request cost, against what it would have cost with no proxy.

Both sides are priced with a prompt cache. Without the proxy, the whole of the previous request would be cached. With
it, only the start that this prompt shares with the previous one is, unless the provider reports its own figure.
"""

import time
from collections.abc import Sequence
from dataclasses import replace

from context_proxy.engine.turn import Answered, Plan, ResolvedTurn
from context_proxy.history.exchange import Exchange, encode_exchange
from context_proxy.history.messages import last_id
from context_proxy.history.records import RequestRecord
from context_proxy.planning.budget import UNLIMITED
from context_proxy.planning.calibration import calibrate, looks_truncated
from context_proxy.planning.encoding import encode_checkpoint
from context_proxy.protocols.adapter import Usage
from context_proxy.providers.prices import CACHE_MINIMUM, Prices

CACHE_SECONDS = 600

# The script of a prompt is judged from the openings of its last messages.
_SAMPLE_MESSAGES = 8
_SAMPLE_BYTES = 2000


def is_truncated(turn: ResolvedTurn, plan: Plan, usage: Usage) -> bool:
    """Whether the provider counted so few tokens that it must have dropped part of the prompt."""
    counted, reported = plan.forwarded_tokens, _prompt_size(turn, usage) or 0
    if not looks_truncated(counted=counted, reported=reported, latin_script=True):
        return False  # not even by the stricter test
    sample = b"".join(message.payload[:_SAMPLE_BYTES] for message in turn.path[-_SAMPLE_MESSAGES:])
    mostly_one_byte_characters = len(sample.decode("utf-8", "replace")) > 0.9 * len(sample)
    return _is_text_only(turn, plan) and looks_truncated(
        counted=counted, reported=reported, latin_script=mostly_one_byte_characters
    )


def request_record(
    turn: ResolvedTurn,
    rounds: Sequence[Answered],
    exchange: Exchange | None,
    *,
    reply_id: bytes,
    system_id: bytes,
    now: float,
    truncated: bool,
) -> RequestRecord:
    """Most requests have one round. The record shows the last one's prompt, and its saving counts them all."""
    first, (plan, reply) = rounds[0], rounds[-1]
    scale = plan.profile.scale
    reported = _prompt_size(turn, first.reply.usage)
    if reported and first.plan.target is plan.target and _is_text_only(turn, first.plan):
        scale = calibrate(scale, counted=first.plan.forwarded_tokens, reported=reported)

    cached, cached_without_proxy = _expected_cache(turn, first.plan, system_id, now)
    saved = None
    if plan.target.prices:
        is_of_the_prompt = not truncated and reported == first.reply.usage.prompt
        usage = first.reply.usage if is_of_the_prompt else Usage()
        saved = _saving(plan.target.prices, first.plan, usage, cached, cached_without_proxy)
        saved -= _cost_of_lookups(plan.target.prices, rounds, exchange) if exchange else 0
    if exchange:
        cached = exchange.rounds[-1].cached_tokens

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
        # Scaling and margins make an unlimited budget somewhat smaller.
        budget=plan.budget if plan.budget < UNLIMITED // 8 else None,
        original_tokens=plan.original_tokens,
        forwarded_tokens=plan.forwarded_tokens,
        cached_tokens=cached if reply.usage.cached is None else reply.usage.cached,
        saved_dollars=saved,
        checkpoint=encode_checkpoint(replace(plan.checkpoint, scale=scale)),
        exchange=encode_exchange(exchange) if exchange else b"",
    )


def cached_in_round(turn: ResolvedTurn, plan: Plan, usage: Usage, plan_before: Plan | None) -> int:
    """The provider's figure, or an estimate. `plan_before` is that of the same turn's round before."""
    if usage.cached is not None:
        return usage.cached
    if plan_before is None:
        return _expected_cache(turn, plan, turn.system_prompt().id, time.time())[0]
    return _cacheable(plan_before.forwarded_tokens if plan.checkpoint == plan_before.checkpoint else plan.fixed_tokens)


def _expected_cache(turn: ResolvedTurn, plan: Plan, system_id: bytes, now: float) -> tuple[int, int]:
    """The tokens that the request before has left in the cache: with the proxy, and without it."""
    before = plan.previous_request
    if not before or before.system_id != system_id or now - before.time >= CACHE_SECONDS:
        return 0, 0
    return (
        _cacheable(min(_unchanged_prefix(turn, plan), before.forwarded_tokens)),
        _cacheable(min(plan.fixed_tokens + plan.previous.original_tokens, before.original_tokens)),
    )


def _cost_of_lookups(prices: Prices, rounds: Sequence[Answered], exchange: Exchange) -> float:
    """Each prompt but the first, and each reply but the last. With no proxy there would have been none of these."""
    prompts = sum(
        prices.prompt(reply.usage.prompt or one.input_tokens, one.cached_tokens)
        for (_, reply), one in zip(rounds[1:], exchange.rounds[1:], strict=True)
    )
    return prompts + prices.output * sum(one.output_tokens for one in exchange.rounds[:-1])


def _prompt_size(turn: ResolvedTurn, usage: Usage) -> int | None:
    """The provider's count of what was forwarded. None if it has counted text of its own with it."""
    if turn.request.continues_thread or "web_search_options" in turn.request.body:
        return None
    return usage.prompt_size


def _is_text_only(turn: ResolvedTurn, plan: Plan) -> bool:
    pinned = (turn.path[index] for index in plan.checkpoint.pins)
    return not any(message.estimated_tokens for message in (*pinned, *turn.path[plan.checkpoint.cut :]))


def _cacheable(prefix_tokens: int) -> int:
    return prefix_tokens if prefix_tokens >= CACHE_MINIMUM else 0


def _unchanged_prefix(turn: ResolvedTurn, plan: Plan) -> int:
    """How many of the forwarded tokens also opened the previous request."""
    after = plan.checkpoint
    first_change = after.first_change(plan.previous)
    if first_change is None:
        return plan.fixed_tokens if after.offers_tool == plan.previous.offers_tool else 0  # tools come first of all
    later = [index for index in after.pins if index >= first_change]
    later += range(max(first_change, after.cut), len(turn.path))
    return plan.forwarded_tokens - sum(after.tokens_of(plan.path[index]) for index in later)


def _saving(prices: Prices, plan: Plan, usage: Usage, cached: int, cached_without_proxy: int) -> float:
    """In dollars, before the summariser is paid. A loss is negative."""
    if not plan.checkpoint.changes_prompt and not plan.checkpoint.offers_tool:
        return 0.0
    scale = usage.prompt / plan.forwarded_tokens if usage.prompt else 1.0
    with_proxy = prices.prompt(plan.forwarded_tokens * scale, cached * scale if usage.cached is None else usage.cached)
    return prices.prompt(plan.original_tokens * scale, cached_without_proxy * scale) - with_proxy
