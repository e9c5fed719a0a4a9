"""The list of conversations, with the totals of each."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from context_proxy.history.conversation import GROUP
from context_proxy.store import searching
from context_proxy.store.driver import Access, Driver, Query, Script
from context_proxy.store.rows import Overview, Position
from context_proxy.store.users import WRITTEN_BY
from context_proxy.text.credentials import masked
from context_proxy.text.jsonio import decode_text

# By the field of `Overview` that each fills.
_OVERVIEW_COLUMNS = {
    **{name: name for name in ("uid", "tenant", "name", "scope", "title", "route", "protocol", "created", "updated")},
    **{name: name for name in ("length", "requests", "compressions")},
    "user": "end_user",
    "is_shared": f"shared = 1 OR scope = '{GROUP}'",
    "original_tokens": "original",
    "forwarded_tokens": "forwarded",
    "summariser_input_tokens": "summariser_input",
    "summariser_output_tokens": "summariser_output",
    "saved_dollars": "CASE WHEN priced > 0 THEN saved END",
    "cost_dollars": "CASE WHEN priced > 1 THEN cost END",  # version 1 kept no cost
    "estimated_requests": "estimated",
}
_USER_AS_SENT = "(SELECT as_sent FROM cp_writers w WHERE conversation = uid AND w.end_user = cp_conversations.end_user)"
# What a first request leaves if it fails. A conversation that a client has created is in use even while it is empty.
UNUSED = "messages = 0 AND metadata IS NULL"


class OverviewStore(Driver):
    async def overviews(
        self,
        *,
        tenant: str | None,
        limit: int,
        name: str | None = None,
        user: str | None = None,
        shared: bool = False,
        search: str = "",
        before: Position | None = None,
        with_empty: bool = False,
        costliest_since: float | None = None,
    ) -> list[Overview]:
        """Latest first. With no tenant, those of every tenant. An empty `user` stands for those that have none.

        With `costliest_since`, those that were used since then, by their cost and then their tokens.
        """
        order = "updated DESC" if costliest_since is None else "cost DESC, forwarded DESC"
        conditions: dict[str, Sequence[Any]] = {"TRUE" if with_empty else f"NOT ({UNUSED})": ()}
        if tenant is not None:
            conditions["tenant = ?"] = (tenant,)
        if name is not None:
            conditions["name = ?"] = (name,)
        if user:
            conditions[WRITTEN_BY] = (user,)
        elif user is not None:
            conditions["end_user IS NULL"] = ()
        if shared:
            conditions[f"({_OVERVIEW_COLUMNS['is_shared']})"] = ()
        if search:
            conditions |= searching.condition("name || ' ' || route || ' ' || title", search)
        if costliest_since is not None:
            conditions["requests > 0 AND updated >= ?"] = (costliest_since,)
        if before:
            conditions["(updated, uid) < (?, ?)"] = (before.updated, before.uid)
        query = Query(
            f"""SELECT {", ".join(_OVERVIEW_COLUMNS.values())}, {_USER_AS_SENT} FROM cp_conversations
            WHERE {" AND ".join(conditions)} ORDER BY {order}, uid DESC LIMIT ?""",
            (*(value for values in conditions.values() for value in values), limit),
        )
        rows = await self.run(partial(_rows, query), Access.SCAN if name is None else Access.READ)
        found = [(Overview(**dict(zip(_OVERVIEW_COLUMNS, row, strict=True))), as_sent) for *row, as_sent in rows]
        # An earlier release may have stored a title with a credential in it.
        return [
            one._replace(title=masked(one.title), user=decode_text(sent) if sent else one.user) for one, sent in found
        ]


def _rows(query: Query) -> Script[Sequence[Sequence[Any]]]:
    return (yield query)
