"""Stored conversations for the /context endpoints and the commands: listing, finding and deleting them."""

from functools import partial
from typing import NamedTuple

from context_proxy.archive.usage import days_between, describe_conversation, usage_report
from context_proxy.engine.identity import user_named
from context_proxy.errors import ProxyError, invalid
from context_proxy.history.conversation import Conversation
from context_proxy.size_limits import MAX_NAME, is_name
from context_proxy.store.cache import ConversationCache
from context_proxy.store.conversations import (
    Overview,
    Position,
    delete_conversation,
    list_overviews,
)
from context_proxy.store.driver import Store
from context_proxy.store.usage import DAY_SECONDS
from context_proxy.store.users import erase_user, read_tenants
from context_proxy.text.jsonio import Object

LARGEST_UID = 2**62
_NAMESAKES = 8  # enough to show that a name is ambiguous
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
            **({"user_tenants": await self._tenants_with(user, tenant)} if user else {}),
        }

    async def _tenants_with(self, user: str, tenant: str | None) -> list[str]:
        return sorted(one for one in await read_tenants(self._store, user_named(user).id) if tenant in (None, one))

    async def costliest(self, tenant: str | None, *, first: str, last: str, limit: int) -> Object:
        """Of those that were used between these days. Their totals are for all time."""
        days = days_between(first, last)
        seconds = range(days.start * DAY_SECONDS, days.stop * DAY_SECONDS)
        found = await list_overviews(self._store, tenant=tenant, costliest_in=seconds, limit=limit)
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
