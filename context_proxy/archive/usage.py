"""Tokens and dollars, as the API and the commands give them: of a request, a conversation, a day or a user."""

import calendar
from contextlib import suppress
from datetime import date

from context_proxy.concurrency.tasks import run_sized
from context_proxy.errors import invalid
from context_proxy.history.conversation import COMPRESSED, OBSERVED, RequestRecord
from context_proxy.history.dates import as_date
from context_proxy.history.exchange import Round, decode_exchange
from context_proxy.history.tree import UNDECODABLE
from context_proxy.planning.checkpoint import Checkpoint, decode_checkpoint
from context_proxy.prompt.auto import Weighing
from context_proxy.providers.model_profile import Prices
from context_proxy.store import usage
from context_proxy.store.conversations import (
    Overview,
)
from context_proxy.store.driver import Store
from context_proxy.store.usage import GROUPS, Group, Totals
from context_proxy.text.jsonio import Object

_EPOCH = as_date(0)


def describe_conversation(overview: Overview) -> Object:
    return {
        "id": overview.name,
        "tenant": overview.tenant,
        "user": overview.user,
        "shared": bool(overview.is_shared),
        "title": overview.title,
        "route": overview.route,
        "protocol": overview.protocol,
        "created": overview.created,
        "updated": overview.updated,
        "messages": overview.length,
        "requests": overview.requests,
        "compressions": overview.compressions,
        "estimated_requests": overview.estimated_requests,
        **_figures(overview),
    }


def describe_request(number: int, request: RequestRecord) -> Object:
    """It decodes the request's exchange, which can be large."""
    try:
        exchange = decode_exchange(request.exchange) if request.exchange else None
    except UNDECODABLE:
        exchange = None
    rounds = exchange.rounds if exchange else ()
    bill = request.bill
    return {
        "number": number,
        "id": request.id,
        "time": request.time,
        "route": request.route,
        "protocol": request.protocol,
        "action": request.action,
        "compression": request.compression,
        "messages": request.length,
        "budget": request.budget,
        **_choices(request),
        "model": bill.model if bill else None,
        "prices": dict(zip(Prices._fields, bill.prices, strict=True)) if bill and bill.prices else None,
        "priced_as": (bill and bill.priced_as) or None,
        "lacks_a_price": bool(bill and bill.lacks_a_price),
        "estimated": request.is_estimate,
        "cached_tokens": request.cached_tokens,
        "output_tokens": bill.output_tokens if bill else None,
        **_figures(request, lookup_tokens=exchange.lookup_input_tokens if exchange else 0),
        "arm": request.arm,
        "would_save_usd": bill.would_save if bill and bill.shadow and bill.prices else None,
        "lookups": sum(len(one.lookups) for one in rounds),
        "rounds": [_round_figures(one) for one in rounds],
    }


def _choices(request: RequestRecord) -> Object:
    checkpoint = Checkpoint()
    with suppress(*UNDECODABLE):
        checkpoint = decode_checkpoint(request.checkpoint)
    tools = checkpoint.tool_set
    return {
        "auto": next((one.reason() for one in checkpoint.of(Weighing).values()), None),
        "tools_left_out": tools.total - len(tools.loaded) if tools else 0,
    }


def _round_figures(one: Round) -> Object:
    return {
        "input_tokens": one.input_tokens,
        "cached_tokens": one.cached_tokens,
        "output_tokens": one.output_tokens,
        "lookups": len(one.lookups),
    }


def _figures(totals: Overview | RequestRecord, *, lookup_tokens: int = 0) -> Object:
    """A conversation's forwarded tokens include every round. A request's leave out `lookup_tokens`."""
    summariser_tokens = totals.summariser_input_tokens + totals.summariser_output_tokens
    return {
        "original_tokens": totals.original_tokens,
        "forwarded_tokens": totals.forwarded_tokens,
        "summariser_input_tokens": totals.summariser_input_tokens,
        "summariser_output_tokens": totals.summariser_output_tokens,
        "saved_tokens": totals.original_tokens - totals.forwarded_tokens - lookup_tokens - summariser_tokens,
        **_dollars(totals.cost_dollars, totals.saved_dollars),
    }


def _dollars(cost: float | None, saved: float | None) -> Object:
    without_proxy = None if cost is None or saved is None else cost + saved
    return {"cost_usd": cost, "cost_without_proxy_usd": without_proxy, "saved_usd": saved}


async def usage_report(store: Store, tenant: str | None, *, by: str, first: str, last: str) -> Object:
    """`first` and `last` are days or months, both included; an empty one is no bound."""
    if by not in GROUPS:
        raise invalid("by", f"must be one of {', '.join(GROUPS)}")
    groups = await usage.totals(store, by, tenant=tenant, days=days_between(first, last))

    def report() -> Object:
        groups.sort(key=(lambda group: group.key) if by == "day" else _costliest_first)
        total = Totals(*map(sum, zip(*(group.totals for group in groups), strict=True)))
        rows = _arm_rows(groups) if by == "arm" else list(map(_usage_row, groups))
        return {"object": "list", "by": by, "data": rows, "total": _usage_figures(total)}

    return await run_sized(report, parses=groups)


def days_between(first: str, last: str) -> range:
    """Counted from 1970-01-01."""
    start = _period(first, "from")[0] if first else date.min
    end = _period(last, "to")[1] if last else date.max
    if start > end:
        raise invalid("from", "must not be later than 'to'")
    return range((start - _EPOCH).days, (end - _EPOCH).days + 1)


def _period(text: str, field: str) -> tuple[date, date]:
    """Its first and its last day."""
    with suppress(ValueError):
        day = date.fromisoformat(text)
        return day, day
    with suppress(ValueError):
        day = date.fromisoformat(f"{text}-01")
        return day, day.replace(day=calendar.monthrange(day.year, day.month)[1])
    raise invalid(field, "must be a day like 2026-05-31, or a month like 2026-05")


def _costliest_first(group: Group) -> tuple[float, int, str]:
    return -group.totals.cost, -group.totals.forwarded, str(group.key)


def _arm_rows(groups: list[Group]) -> list[Object]:
    """Always both, the observed one first."""
    found = {group.key: group.totals for group in groups}
    observed, compressed = found.get(OBSERVED, Totals()), found.get(COMPRESSED, Totals())
    would_save = observed.would_save if observed.priced or not observed.requests else None
    return [
        {"key": OBSERVED, **_usage_figures(observed), "would_save_usd": would_save},
        {"key": COMPRESSED, **_usage_figures(compressed)},
    ]


def _usage_row(group: Group) -> Object:
    key = as_date(group.key).isoformat() if isinstance(group.key, int) else group.key
    tenant = {} if group.tenant is None else {"tenant": group.tenant}
    return {"key": key, **tenant, **_usage_figures(group.totals)}


def _usage_figures(totals: Totals) -> Object:
    """Where no request had a price, a sum of dollars is unknown, and not zero."""
    cost = totals.cost if totals.costed or not totals.requests else None
    saved = totals.saved if totals.priced or not totals.requests else None
    return {
        "requests": totals.requests,
        "original_tokens": totals.original,
        "forwarded_tokens": totals.forwarded,
        "cached_tokens": totals.cached,
        "output_tokens": totals.output,
        "summariser_input_tokens": totals.summariser_input,
        "summariser_output_tokens": totals.summariser_output,
        **_dollars(cost, saved),
        "estimated_requests": totals.estimated,
        "unpriced_requests": totals.requests - totals.costed,
    }
