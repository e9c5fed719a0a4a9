"""Totals by day, tenant, route or user, as the API and the command line give them."""

import calendar
from contextlib import suppress
from datetime import date

from context_proxy.archive.describing import describe_dollars
from context_proxy.concurrency.tasks import run_sized
from context_proxy.errors import invalid
from context_proxy.recall.dates import as_date
from context_proxy.store import usage
from context_proxy.store.driver import Driver
from context_proxy.store.usage import GROUPS, Group, Totals
from context_proxy.text.jsonio import Object

_EPOCH = as_date(0)


async def usage_report(store: Driver, tenant: str | None, *, by: str, first: str, last: str) -> Object:
    """`first` and `last` are days or months, both included; an empty one is no bound."""
    if by not in GROUPS:
        raise invalid("by", f"must be one of {', '.join(GROUPS)}")
    groups = await usage.totals(store, by, tenant=tenant, days=days_between(first, last))

    def report() -> Object:
        groups.sort(key=(lambda group: group.key) if by == "day" else _costliest_first)
        total = Totals(*map(sum, zip(*(group.totals for group in groups), strict=True)))
        return {"object": "list", "by": by, "data": list(map(_row, groups)), "total": _figures(total)}

    return await run_sized(report, messages_read=len(groups) // 8)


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


def _row(group: Group) -> Object:
    key = as_date(group.key).isoformat() if isinstance(group.key, int) else group.key
    tenant = {} if group.tenant is None else {"tenant": group.tenant}
    return {"key": key, **tenant, **_figures(group.totals)}


def _figures(totals: Totals) -> Object:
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
        **describe_dollars(cost, saved),
        "estimated_requests": totals.estimated,
        "unpriced_requests": totals.requests - totals.costed,
    }
