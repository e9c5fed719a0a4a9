"""A conversation's totals and its ledger, as the API and the command line give them."""

from context_proxy.history.records import RequestRecord
from context_proxy.store.rows import Overview
from context_proxy.text.jsonio import Object


def describe_conversation(overview: Overview) -> Object:
    return {
        "id": overview.name,
        "tenant": overview.tenant,
        "title": overview.title,
        "route": overview.route,
        "protocol": overview.protocol,
        "created": overview.created,
        "updated": overview.updated,
        "messages": overview.length,
        "requests": overview.requests,
        "compressions": overview.compressions,
        **_figures(overview),
    }


def describe_request(number: int, request: RequestRecord) -> Object:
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
        "cached_tokens": request.cached_tokens,
        **_figures(request),
    }


def _figures(totals: Overview | RequestRecord) -> Object:
    summariser_tokens = totals.summariser_input_tokens + totals.summariser_output_tokens
    return {
        "original_tokens": totals.original_tokens,
        "forwarded_tokens": totals.forwarded_tokens,
        "summariser_input_tokens": totals.summariser_input_tokens,
        "summariser_output_tokens": totals.summariser_output_tokens,
        "saved_tokens": totals.original_tokens - totals.forwarded_tokens - summariser_tokens,
        "saved_usd": totals.saved_dollars,
    }
