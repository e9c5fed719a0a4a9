"""Running totals for each day, which are added to as money is spent, so that no report has to read the ledger.

Those by tenant, route and arm belong to no conversation, and outlive a delete. Those by user go with their own.
"""

import secrets
from collections.abc import Sequence
from time import time as now
from typing import Any, NamedTuple

from context_proxy.history.conversation import COMPRESSED, RequestRecord, Spend
from context_proxy.store.driver import Access, Query, Script, batches, marks, operation
from context_proxy.store.users import HASHED
from context_proxy.text.jsonio import decode_text

DAY_SECONDS = 86_400
GROUPS = ("day", "tenant", "route", "user", "arm")


class Totals(NamedTuple):
    """Each field is a column."""

    requests: int = 0
    estimated: int = 0  # requests with no count from the provider, or with another version's prices
    priced: int = 0  # requests whose saving is known
    costed: int = 0  # requests whose cost is known too, and in full; version 1 kept none
    original: int = 0
    forwarded: int = 0
    cached: int = 0
    output: int = 0
    summariser_input: int = 0
    summariser_output: int = 0
    cost: float = 0.0
    saved: float = 0.0
    would_save: float = 0.0  # of observed requests


class Account(NamedTuple):
    uid: int
    tenant: str
    user: str | None
    route: str
    arm: str = COMPRESSED


class Group(NamedTuple):
    key: int | str  # a day is counted from 1970-01-01, in UTC
    tenant: str | None  # of a user
    totals: Totals


COLUMNS = ", ".join(Totals._fields)
_MARKS = marks(len(Totals._fields))
# In PostgreSQL, a row that another transaction is adding to is passed over, and a day gets one more row instead. So the
# turns of one tenant never wait for each other's commits.
_ADD = f"""UPDATE cp_usage SET {", ".join(f"{name} = {name} + ?" for name in Totals._fields)} WHERE id = (
    SELECT id FROM cp_usage WHERE tenant = ? AND day = ? AND route = ? AND arm = ? LIMIT 1 $SKIP_LOCKED) $COUNTED"""
_BEGIN = f"INSERT INTO cp_usage (id, tenant, day, route, arm, {COLUMNS}) VALUES (?, ?, ?, ?, ?, {_MARKS})"
_ADD_FOR_USER = f"""INSERT INTO cp_user_usage (conversation, day, tenant, end_user, {COLUMNS})
    VALUES (?, ?, ?, ?, {_MARKS}) ON CONFLICT (conversation, day, end_user)
    DO UPDATE SET {", ".join(f"{name} = cp_user_usage.{name} + excluded.{name}" for name in Totals._fields)}"""
# PostgreSQL sums whole numbers as decimals, which are slow to fetch.
_SUMS = ", ".join(
    f"CAST(sum({name}) AS BIGINT)" if isinstance(zero, int) else f"sum({name})"
    for name, zero in Totals()._asdict().items()
)


def of_request(request: RequestRecord, lookup_tokens: int, lookup_cached_tokens: int) -> Totals:
    """Without the summariser, whose calls are added as they are made."""
    return Totals(
        requests=1,
        estimated=int(request.is_estimate or bool(request.bill and request.bill.priced_as)),
        priced=int(request.saved_dollars is not None),
        costed=int(request.cost_dollars is not None and not (request.bill and request.bill.lacks_a_price)),
        original=request.original_tokens,
        forwarded=request.forwarded_tokens + lookup_tokens,
        cached=request.cached_tokens + lookup_cached_tokens,
        output=request.bill.output_tokens if request.bill else 0,
        cost=request.cost_dollars or 0.0,
        saved=request.saved_dollars or 0.0,
        would_save=request.bill.would_save if request.bill else 0.0,
    )


def of_spend(spend: Spend) -> Totals:
    return Totals(
        summariser_input=spend.input_tokens,
        summariser_output=spend.output_tokens,
        cost=spend.dollars,
        saved=-spend.dollars,
    )


def add(account: Account, time: float, totals: Totals) -> Script[None]:
    day = int(time // DAY_SECONDS)
    row = (account.tenant, day, account.route, account.arm)
    if not (yield Query(_ADD, (*totals, *row))):
        yield Query(_BEGIN, (secrets.token_hex(8), *row, *totals))
    if account.user is not None:
        yield Query(_ADD_FOR_USER, (account.uid, day, account.tenant, account.user, *totals))


@operation(Access.WRITE, light=True)
def add_usage(tenant: str, route: str, totals: Totals, arm: str) -> Script[None]:
    """For what was spent on no stored conversation."""
    yield from add(Account(0, tenant, None, route, arm), now(), totals)


@operation(Access.SCAN)
def totals(by: str, *, tenant: str | None, days: range) -> Script[list[Group]]:
    """`by` is one of `GROUPS`. With no tenant, those of every tenant."""
    condition = "day >= ? AND day < ?"
    arguments: list[Any] = [days.start, days.stop]
    if tenant is not None:
        condition += " AND tenant = ?"
        arguments.append(tenant)
    if by != "user":
        rows = yield Query(f"SELECT {by}, {_SUMS} FROM cp_usage WHERE {condition} GROUP BY {by}", arguments)
        return [Group(key, None, Totals(*sums)) for key, *sums in rows]

    sql = f"SELECT tenant, end_user, {_SUMS} FROM cp_user_usage WHERE {condition} GROUP BY tenant, end_user"
    rows = yield Query(sql, arguments)
    as_sent = yield from _as_sent([user for _, user, *_ in rows if user.startswith(HASHED)])
    return [Group(as_sent.get(user) or user, owner, Totals(*sums)) for owner, user, *sums in rows]


def _as_sent(hashed: Sequence[str]) -> Script[dict[str, str]]:
    found: dict[str, str] = {}
    for batch in batches(hashed):
        sql = f"SELECT DISTINCT end_user, as_sent FROM cp_writers WHERE end_user IN ({marks(len(batch))})"
        found.update((user, decode_text(as_sent)) for user, as_sent in (yield Query(sql, batch)) if as_sent)
    return found
