"""Listing, finding and deleting conversations, for the /context endpoints and the `conversations` command."""

from context_proxy.archive.describing import describe_conversation
from context_proxy.archive.usage import days_between, usage_report
from context_proxy.engine.identity import user_named
from context_proxy.errors import ProxyError, invalid
from context_proxy.history.conversation import Conversation, ConversationKey
from context_proxy.limits import MAX_NAME, is_name
from context_proxy.store.cache import ConversationCache
from context_proxy.store.rows import Overview, Position
from context_proxy.store.sql import SqlStore
from context_proxy.store.usage import DAY_SECONDS
from context_proxy.text.jsonio import Object

LARGEST_UID = 2**62


class Archive:
    """A tenant of None stands for every tenant."""

    def __init__(self, store: SqlStore, cache: ConversationCache) -> None:
        self._store = store
        self._cache = cache

    async def page(self, tenant: str | None, *, search: str, after: str, limit: int, user: str = "") -> Object:
        """`after` is the `next` of the page before, or empty."""
        printable = "".join(filter(str.isprintable, search))
        found = await self._store.overviews(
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
        since = days_between(first, "").start * DAY_SECONDS
        found = await self._store.overviews(tenant=tenant, costliest_since=since, limit=limit)
        return {"object": "list", "data": [describe_conversation(overview) for overview in found]}

    async def usage(self, tenant: str | None, *, by: str, first: str, last: str) -> Object:
        return await usage_report(self._store, tenant, by=by, first=first, last=last)

    async def find(self, tenant: str | None, name: str, *, preferred: str = "", with_empty: bool = False) -> Overview:
        """Where several tenants use the name, the `preferred` one's is meant."""
        found = []
        if is_name(name):
            found = await self._store.overviews(tenant=tenant, name=name, limit=2, with_empty=with_empty)
        if not found:
            raise ProxyError(404, "conversation_not_found", f"There is no conversation {name[:MAX_NAME]!r}.")
        if len(found) > 1:
            found = await self._store.overviews(tenant=preferred, name=name, limit=1, with_empty=with_empty)
        if not found:
            problem = f"Several tenants have a conversation {name!r}. Name the tenant."
            raise ProxyError(409, "ambiguous_conversation", problem)
        return found[0]

    async def delete(self, tenant: str | None, name: str, *, preferred: str = "") -> None:
        """A conversation whose first request failed is not listed, but it may have summaries, so it can be deleted."""
        was_in_memory = self._cache.forget_unstored(tenant, name=name)
        if was_in_memory and not await self._store.overviews(tenant=tenant, name=name, limit=1, with_empty=True):
            return
        overview = await self.find(tenant, name, preferred=preferred, with_empty=True)
        key = ConversationKey(overview.tenant, overview.name)
        await self._store.delete(key)
        self._cache.forget(key)

    async def erase_user(self, tenant: str | None, user: str) -> int:
        """Returns how many conversations went. Erasing somebody of whom nothing is stored is no error."""
        user = user_named(user).id
        # Even if no tenant has them yet, their first request may be on its way in.
        erased = await self._store.erase_user(await tenant_of(self._store, tenant, user), user)
        self._cache.forget_unstored(tenant, user=user)
        for key in erased:
            self._cache.forget(key)
        return len(erased)


async def snapshot_of(cache: ConversationCache, overview: Overview) -> Conversation:
    snapshot = (await cache.open(ConversationKey(overview.tenant, overview.name))).snapshot
    if snapshot.state.uid != overview.uid:
        raise ProxyError(404, "conversation_not_found", "The conversation has just been deleted.")
    return snapshot


async def tenant_of(store: SqlStore, chosen: str | None, user: str) -> str | None:
    """None if none is chosen, and none has such a user."""
    tenants = [chosen] if chosen else await store.tenants_of(user)
    if len(tenants) > 1:
        raise ProxyError(409, "ambiguous_user", "Several tenants have a user with this ID. Name the tenant.")
    return tenants[0] if tenants else None


def _position(after: str) -> Position | None:
    if not after:
        return None
    updated, _, uid = after.partition("_")
    try:
        return Position(updated=float(updated), uid=min(abs(int(uid)), LARGEST_UID))
    except ValueError:
        raise invalid("after", "must be the 'next' value of an earlier page") from None
