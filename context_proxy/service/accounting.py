"""The ledger's entry for an answered turn, and what its `usage` says of our counting."""

import time
from dataclasses import replace

from context_proxy.engine import ledger
from context_proxy.engine.ledger import RequestRecord
from context_proxy.history.messages import digest, tip_id
from context_proxy.planning import budget
from context_proxy.protocols.adapter import Usage
from context_proxy.service.turn import Plan, Turn


def preamble_id(preamble: bytes) -> bytes:
    return digest(preamble) if preamble else b""


def is_text_only(turn: Turn, plan: Plan) -> bool:
    return not any(node.estimated for node in turn.path[plan.layout.cut :])


def is_truncated(turn: Turn, plan: Plan, usage: Usage) -> bool:
    if not usage.prompt or not budget.looks_truncated(plan.forwarded, usage.prompt, True):
        return False
    sample = b"".join(node.payload[:2000] for node in turn.path[-8:])
    latin = len(sample.decode("utf-8", "replace")) > 0.9 * len(sample)
    return is_text_only(turn, plan) and budget.looks_truncated(plan.forwarded, usage.prompt, latin)


def entry_for(turn: Turn, plan: Plan, usage: Usage, reply: bytes) -> RequestRecord:
    now, before, protocol = time.time(), plan.before, turn.call.adapter.name
    preamble, scale = preamble_id(turn.preamble), plan.knowledge.scale
    if usage.prompt and is_text_only(turn, plan):
        scale = budget.calibrate(scale, plan.forwarded, usage.prompt)
    layout = replace(plan.layout, scale=scale)
    turn.live.layout = layout.encode(), layout
    cached = would_be_cached = 0
    if before and before.preamble == preamble:
        prefix = ledger.unchanged_prefix(turn.path, plan.previous, plan.layout, before.forwarded, plan.fixed)
        cached = ledger.cache_hit(prefix, now - before.time)
        would_be_cached = ledger.cache_hit(before.original, now - before.time)
    saved = None
    if prices := plan.target.prices:
        trusted = Usage() if is_truncated(turn, plan, usage) else usage
        saved = ledger.saving(prices, plan.original, would_be_cached, plan.forwarded, cached, trusted)
    return RequestRecord(
        id=turn.call.trace.id,
        time=now,
        route=plan.target.name,
        protocol=protocol,
        action=plan.action,
        compression=plan.compression,
        node=tip_id(turn.path, protocol),
        length=len(turn.path),
        reply=reply,
        preamble=preamble,
        budget=plan.limits.tokens + plan.fixed if plan.limits.tokens < budget.UNLIMITED // 8 else None,
        original=plan.original,
        forwarded=plan.forwarded,
        cached=cached if usage.cached is None else usage.cached,
        saved=0.0 if prices and not plan.layout.altered else saved,
        checkpoint=turn.live.layout[0],
    )
