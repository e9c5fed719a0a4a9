"""Whose a conversation is, and which one a name means to a request.

A name that a client chose lies in a scope: its user's, that of requests with no user, or that of a route's group chats.
So two users' chats never meet, whatever they are called. Two kinds of name have no user in their scope, and there the
conversation's own `user` decides: names that the proxy made, and those stored before there were scopes. If such a
conversation has no user, it goes to the first one who is answered in it.
"""

from context_proxy.errors import ProxyError
from context_proxy.history.conversation import GROUP, MADE, OLD, ConversationKey, ConversationState
from context_proxy.settings.routing import RouteTable
from context_proxy.settings.schema import Route
from context_proxy.store.cache import ConversationCache
from context_proxy.store.sql import SqlStore


class Ownership:
    def __init__(self, store: SqlStore, cache: ConversationCache, routes: RouteTable) -> None:
        self._store = store
        self._cache = cache
        self._routes = routes

    def admits(self, key: ConversationKey, state: ConversationState, user: str | None, route: Route | None) -> bool:
        """Whether a request may use a conversation that it has named by an ID which the proxy made or relayed.

        A request that calls no model has no route.
        """
        shares = route is None or route.shared_conversations
        if key.scope == GROUP or state.is_shared:
            return shares
        if user is None or user == state.user:
            return True
        if state.user is None:
            return key.scope in (OLD, MADE) or key.user == user or route is None
        has_had_no_route = state.is_managed and not state.requests
        return shares and (self._routes.is_shared(state.head_route) or (route is not None and has_had_no_route))

    def goes_on_in(self, key: ConversationKey, state: ConversationState, user: str | None, route: Route) -> bool:
        """Whether this is the conversation that its name means to a request."""
        if key.scope not in (OLD, MADE):
            return True
        if key.scope == OLD and not (state.messages or state.is_managed):
            return False
        is_a_users_own = not _is_made(key, state) and state.user is not None and not route.shared_conversations
        return self.admits(key, state, user, route) and not (is_a_users_own and user is None)

    async def key_of(self, tenant: str, name: str, user: str | None, route: Route) -> ConversationKey:
        """It may go by what is in memory, so check `goes_on_in` once the conversation is open. Raises StoreError."""
        own = own_key(tenant, name, user, route)
        keys = [own, ConversationKey(tenant, name, MADE), ConversationKey(tenant, name, OLD)]
        for cached in filter(None, map(self._cache.get, keys)):
            state = cached.snapshot.state
            if (state.messages or cached.unstored.requests) and self.goes_on_in(cached.key, state, user, route):
                return cached.key
        states = await self._store.states(tenant, name, [key.scope for key in keys])
        for key in keys:
            if key.scope not in states:
                continue
            if self.goes_on_in(key, states[key.scope], user, route):
                return key
            if _is_made(key, states[key.scope]):
                raise _not_theirs(name, states[key.scope])
        return own


def own_key(tenant: str, name: str, user: str | None, route: Route) -> ConversationKey:
    """That of a conversation which a request begins under this name."""
    if route.shared_conversations:
        return ConversationKey(tenant, name, GROUP)
    return ConversationKey.of_user(tenant, name, user)


def _is_made(key: ConversationKey, state: ConversationState) -> bool:
    return key.scope == MADE or state.found_by_content or state.is_managed


def _not_theirs(name: str, state: ConversationState) -> ProxyError:
    problem = "is shared by several users" if state.is_shared else "is another user's"
    advice = "Several users can write in one only on a route with shared_conversations: true."
    return ProxyError(403, "conversation_of_another_user", f"The conversation {name!r} {problem}. {advice}")
