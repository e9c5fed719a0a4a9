"""A conversation's totals and its ledger, as the API and the command line give them."""

from context_proxy.history.damage import UNDECODABLE
from context_proxy.history.exchange import Round, decode_exchange
from context_proxy.history.records import RequestRecord
from context_proxy.providers.prices import Prices
from context_proxy.store.rows import Overview
from context_proxy.text.jsonio import Object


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
        "model": bill.model if bill else None,
        "prices": dict(zip(Prices._fields, bill.prices, strict=True)) if bill and bill.prices else None,
        "estimated": request.is_estimate,
        "cached_tokens": request.cached_tokens,
        "output_tokens": bill.output_tokens if bill else None,
        **_figures(request, lookup_tokens=exchange.lookup_input_tokens if exchange else 0),
        "lookups": sum(len(one.lookups) for one in rounds),
        "rounds": [_round_figures(one) for one in rounds],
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
        **describe_dollars(totals.cost_dollars, totals.saved_dollars),
    }


def describe_dollars(cost: float | None, saved: float | None) -> Object:
    without_proxy = None if cost is None or saved is None else cost + saved
    return {"cost_usd": cost, "cost_without_proxy_usd": without_proxy, "saved_usd": saved}
