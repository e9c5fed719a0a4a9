"""Stored conversations for the /context endpoints and the commands: finding, deleting, totals and damage."""

import calendar
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import date
from functools import partial
from typing import NamedTuple

from context_proxy.concurrency.tasks import run_heavy, run_sized
from context_proxy.engine.identity import user_named
from context_proxy.errors import ProxyError, invalid
from context_proxy.history.conversation import Conversation, RequestRecord
from context_proxy.history.exchange import Round, decode_exchange
from context_proxy.history.tree import UNDECODABLE, Remains, remains
from context_proxy.planning.checkpoint import decode_checkpoint
from context_proxy.providers.model_profile import Prices
from context_proxy.recall.dates import as_date
from context_proxy.size_limits import MAX_NAME, is_name
from context_proxy.store import usage
from context_proxy.store.cache import ConversationCache
from context_proxy.store.conversations import (
    Overview,
    Position,
    delete_conversation,
    erase_user,
    existing_uids,
    list_overviews,
    read_message_log,
    read_request_log,
)
from context_proxy.store.driver import Store
from context_proxy.store.usage import DAY_SECONDS, GROUPS, Group, Totals
from context_proxy.store.users import read_tenants
from context_proxy.text.jsonio import Object

LARGEST_UID = 2**62
_NAMESAKES = 8  # enough to show that a name is ambiguous
_MOST_NUMBERS = 20  # that one sentence lists
_EPOCH = as_date(0)
NOTHING_ERASED = (
    "Nothing was stored under this user. If they have had conversations, their requests named no user or another "
    "one, or came with another tenant's key."
)


class Choice(NamedTuple):
    """What an endpoint or a command was given to pick a conversation by."""

    name: str
    tenant: str | None  # None for any
    user: str | None = None  # None for any, and empty for requests that have none
    shared: bool = False  # a group chat, where the user also has one of their own by this name
    preferred_tenant: str = ""  # where several have the name


class Archive:
    """A tenant of None stands for every tenant."""

    def __init__(self, store: Store, cache: ConversationCache) -> None:
        self._store = store
        self._cache = cache

    async def page(self, tenant: str | None, *, search: str, after: str, limit: int, user: str = "") -> Object:
        """`after` is the `next` of the page before, or empty."""
        printable = "".join(filter(str.isprintable, search))
        found = await list_overviews(
            self._store,
            tenant=tenant,
            user=user_named(user).id if user else None,
            search=printable,
            before=_position(after),
            limit=limit + 1,
        )
        shown = found[:limit]
        has_more = len(found) > limit
        return {
            "object": "list",
            "data": [describe_conversation(overview) for overview in shown],
            "has_more": has_more,
            "next": f"{shown[-1].updated!r}_{shown[-1].uid}" if has_more else None,
        }

    async def costliest(self, tenant: str | None, *, first: str, limit: int) -> Object:
        """Of those that were used on the day `first` or later. Their totals are for all time."""
        since = _days_between(first, "").start * DAY_SECONDS
        found = await list_overviews(self._store, tenant=tenant, costliest_since=since, limit=limit)
        return {"object": "list", "data": [describe_conversation(overview) for overview in found]}

    async def usage(self, tenant: str | None, *, by: str, first: str, last: str) -> Object:
        return await usage_report(self._store, tenant, by=by, first=first, last=last)

    async def find(self, choice: Choice) -> Overview:
        return (await self._chosen(choice, with_empty=False))[0]

    async def delete(self, choice: Choice) -> int:
        """A conversation whose first request failed is not listed, but it may have summaries, so it can be deleted."""
        user = user_named(choice.user).id if choice.user else choice.user
        try:
            found = await self._chosen(choice, with_empty=True)
        except ProxyError as error:
            if error.status == 404 and self._cache.forget_unstored(choice.tenant, name=choice.name, user=user):
                return 1
            raise
        for overview in found:
            await delete_conversation(self._store, overview.key)
            self._cache.forget(overview.key)
        self._cache.forget_unstored(found[0].tenant, name=choice.name, user=user)
        return len(found)

    async def _chosen(self, choice: Choice, *, with_empty: bool) -> list[Overview]:
        """Latest first. One user has two only if the store was down when they came back to an older release's."""
        name, user = choice.name, user_named(choice.user).id if choice.user else choice.user
        search = partial(
            list_overviews,
            self._store,
            name=name,
            user=user,
            shared=choice.shared,
            limit=_NAMESAKES,
            with_empty=with_empty,
        )
        found = await search(tenant=choice.tenant) if is_name(name) else []
        if not found:
            whose = "" if user is None else f" of the user {choice.user!r:.{MAX_NAME}}" if user else " with no user"
            raise ProxyError(404, "conversation_not_found", f"There is no conversation {name[:MAX_NAME]!r}{whose}.")
        if choice.tenant is None and len(found) > 1:
            found = await search(tenant=choice.preferred_tenant) or found
        if len({overview.tenant for overview in found}) > 1:
            raise _ambiguous(f"Several tenants have a conversation {name!r}. Name the tenant.")
        if user is not None:
            return [overview for overview in found if not overview.is_shared] or found[:1]
        found = [overview for overview in found if overview.requests or overview.length] or found  # not failed ones
        if len({(overview.user, overview.is_shared) for overview in found}) > 1:
            raise _ambiguous(f"Several users have a conversation {name!r}. Name the user, or an empty one for none.")
        return found

    async def erase_user(self, tenant: str | None, user: str) -> int:
        """Returns how many conversations went. Erasing somebody of whom nothing is stored is no error."""
        user = user_named(user).id
        # Even if no tenant has them yet, their first request may be on its way in.
        erased = await erase_user(self._store, await tenant_of(self._store, tenant, user), user)
        self._cache.forget_unstored(tenant, user=user)
        for key in erased:
            self._cache.forget(key)
        return len(erased)


async def snapshot_of(cache: ConversationCache, overview: Overview) -> Conversation:
    snapshot = (await cache.open(overview.key)).snapshot
    if snapshot.state.uid != overview.uid:
        raise ProxyError(404, "conversation_not_found", "The conversation has just been deleted.")
    return snapshot


async def tenant_of(store: Store, chosen: str | None, user: str) -> str | None:
    """None if none is chosen, and none has such a user."""
    tenants = [chosen] if chosen else await read_tenants(store, user)
    if len(tenants) > 1:
        raise ProxyError(409, "ambiguous_user", "Several tenants have a user with this ID. Name the tenant.")
    return tenants[0] if tenants else None


def _ambiguous(problem: str) -> ProxyError:
    return ProxyError(409, "ambiguous_conversation", problem)


def _position(after: str) -> Position | None:
    if not after:
        return None
    updated, _, uid = after.partition("_")
    try:
        return Position(updated=float(updated), uid=min(abs(int(uid)), LARGEST_UID))
    except ValueError:
        raise invalid("after", "must be the 'next' value of an earlier page") from None


# A conversation's totals and its ledger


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
        **_dollars(totals.cost_dollars, totals.saved_dollars),
    }


def _dollars(cost: float | None, saved: float | None) -> Object:
    without_proxy = None if cost is None or saved is None else cost + saved
    return {"cost_usd": cost, "cost_without_proxy_usd": without_proxy, "saved_usd": saved}


# Usage by day, tenant, route or user


async def usage_report(store: Store, tenant: str | None, *, by: str, first: str, last: str) -> Object:
    """`first` and `last` are days or months, both included; an empty one is no bound."""
    if by not in GROUPS:
        raise invalid("by", f"must be one of {', '.join(GROUPS)}")
    groups = await usage.totals(store, by, tenant=tenant, days=_days_between(first, last))

    def report() -> Object:
        groups.sort(key=(lambda group: group.key) if by == "day" else _costliest_first)
        total = Totals(*map(sum, zip(*(group.totals for group in groups), strict=True)))
        return {"object": "list", "by": by, "data": list(map(_usage_row, groups)), "total": _usage_figures(total)}

    return await run_sized(report, parses=groups)


def _days_between(first: str, last: str) -> range:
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


# What a conversation has lost


async def newest_remains(store: Store, overview: Overview, conversation: Conversation) -> Remains:
    if not conversation.is_broken:
        return Remains(conversation.branch, missing=[])
    log = await read_message_log(store, overview.uid, end=conversation.state.messages)
    return await run_heavy(lambda: remains(log, conversation.state.head, overview.length))


async def damage_field(store: Store, overview: Overview, conversation: Conversation, newest: Remains) -> Object:
    """The field that names what is lost, if anything is."""
    requests = await read_request_log(store, overview.uid, start=0, end=conversation.state.requests)
    if None in requests and not await existing_uids(store, [overview.uid]):
        return {}  # it has just been deleted
    sentences = await run_heavy(lambda: _sentences(conversation, requests, newest.missing))
    return {"damage": sentences} if sentences else {}


def damaged_parts(request: RequestRecord | None) -> list[str]:
    if request is None:
        return ["record"]
    is_damaged = {
        "checkpoint": not _decodes(decode_checkpoint, request.checkpoint),
        "look-ups": bool(request.exchange) and not _decodes(decode_exchange, request.exchange),
        "bill": request.has_lost_bill,
    }
    return [part for part in is_damaged if is_damaged[part]]


def _sentences(
    conversation: Conversation, requests: Sequence[RequestRecord | None], missing: Sequence[int]
) -> list[str]:
    """A sentence for each kind of loss. `requests` are all of them, and `missing` are indexes on the newest branch."""
    losses, sentences = conversation.losses, []
    if missing:
        sentences.append(f"Messages missing from the newest branch: {_listed([index + 1 for index in missing])}.")
    # A message that has been sent again is no loss, though its first row is still missing.
    replies = [request.reply for request in requests if request]
    if losses.messages and not conversation.is_broken and not all(one in conversation.messages for one in replies):
        sentences.append("An older branch has lost a message, and is given only up to there.")
    if conversation.has_lost_system_prompt:
        sentences.append("The system prompt is missing.")
    if losses.summaries:
        sentences.append(f"Summaries that cannot be read: {losses.summaries:,}.")
    if losses.noted_spans:
        sentences.append(f"Sets of index notes that cannot be read: {losses.noted_spans:,}.")
    by_part: dict[str, list[int]] = {}
    for number, request in enumerate(requests, 1):
        for part in damaged_parts(request):
            by_part.setdefault(part, []).append(number)
    return sentences + [f"Requests whose {part} cannot be read: {_listed(by_part[part])}." for part in by_part]


def _decodes(decode: Callable[[bytes], object], data: bytes) -> bool:
    try:
        decode(data)
    except UNDECODABLE:
        return False
    return True


def _listed(numbers: Sequence[int]) -> str:
    more = len(numbers) - _MOST_NUMBERS
    return ", ".join(f"#{number}" for number in numbers[:_MOST_NUMBERS]) + (f" and {more:,} more" if more > 0 else "")
