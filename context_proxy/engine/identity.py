"""Whose a request is, and which conversation it belongs to.

A request may name its conversation, by an ID that was meant for the proxy or by one that its client sends anyway.
Failing that, the conversation is found by its content, through the *anchors* that each relayed reply leaves in the
store. A request joins a conversation only if no other has the same claim to it, since people do get the same replies.
"""

import re
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import groupby, islice
from typing import NamedTuple

from cachetools import LRUCache

from context_proxy.concurrency.tasks import run_sized
from context_proxy.errors import ProxyError, StoreError, invalid
from context_proxy.history import anchors
from context_proxy.history.anchors import is_same_reply, replies_as_relayed
from context_proxy.history.appends_and_edits import HistoryMode
from context_proxy.history.conversation import (
    GENERATED_PREFIX,
    GROUP,
    MADE,
    OLD,
    Conversation,
    ConversationKey,
    ConversationState,
)
from context_proxy.history.incoming import IncomingMessages
from context_proxy.history.message import Content, Message, Role, digest, root_id
from context_proxy.prompt.draft import TurnRequest
from context_proxy.providers.upstream import Caller
from context_proxy.settings.schema import Route, RouteTable
from context_proxy.size_limits import is_name
from context_proxy.store.cache import CachedConversation, ConversationCache
from context_proxy.store.conversations import MOST_ANCHORS, read_holders, read_states
from context_proxy.store.driver import Store
from context_proxy.store.users import HASHED, User
from context_proxy.telemetry.logs import DegradedMode, Observer, store_optional
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object, as_object, encode_text

# In order of precedence. `prompt_cache_key` and `user` are left out, since they may span conversations.
_ID_HEADERS = (
    *("x-openwebui-chat-id", "x-claude-code-session-id", "thread-id", "thread_id", "session-id", "session_id"),
    *("x-session-affinity", "x-session-id", "x-litellm-session-id", "x-litellm-trace-id", "helicone-session-id"),
)
_ID_FIELDS = ("session_id", "litellm_session_id")
_USER_HEADERS = ("x-user-id", "x-openwebui-user-id", "x-litellm-end-user-id", "x-litellm-customer-id")
_USER_FIELDS = ("safety_identifier", "user")
_SUBAGENT_HEADER = "x-claude-code-agent-id"
_HASHED_USER = re.compile(HASHED + "[0-9a-f]{24}")
# Claude Code's ID also names its session, its login and how it was started, any of which may change within one chat.
_CLAUDE_CODE_USER = re.compile(r'(?:\{"device_id":"|user_(?=.{64}_account_))([0-9a-f]{64})')
_LONGEST_SHOWN_USER = 4096  # characters; a longer ID would not fit in a URL either

_MOST_HINTS = 20_000
_MOST_NEW_MESSAGES = 64  # in a request that is found by a hint
_MOST_REPLIES = 32  # of a request, latest first, that are looked up
_LATEST_MESSAGES = 256  # of a branch, among which a reply is looked for


class Found(NamedTuple):
    key: ConversationKey
    state: ConversationState | None = None  # if the store has just given it
    by_two_replies: bool = False  # which is enough for `history: window` to restore messages
    rivals: frozenset[ConversationKey] = frozenset()  # with the same opening, so the request may only copy summaries


# What a request says of itself.


def name_and_mode(
    given: str | None, mode: HistoryMode, headers: Mapping[str, str], body: Object
) -> tuple[str | None, HistoryMode]:
    """`given` is an ID that was meant for the proxy. Only a client that gives one can be expected to append."""
    if given:
        return given, HistoryMode.AUTO if mode is HistoryMode.WINDOW else mode
    return _implied_name(headers, body), HistoryMode.IMPLIED if mode is HistoryMode.AUTO else mode


def _implied_name(headers: Mapping[str, str], body: Object) -> str | None:
    candidates = [*map(headers.get, _ID_HEADERS), *map(body.get, _ID_FIELDS)]
    name: str | None = next(filter(is_name, candidates), None)
    subagent = headers.get(_SUBAGENT_HEADER)
    if name and is_name(subagent):
        return f"{name}:{subagent}"[-256:]
    return name


def may_be_stored(headers: Mapping[str, str]) -> bool:
    """Open WebUI tells its user that a temporary chat is not saved, and marks it by its ID."""
    is_temporary = headers.get("x-openwebui-chat-id", "").startswith(("temporary:", "local:"))
    given = headers.get("x-context-store", "").lower() or ("false" if is_temporary else "true")
    if given not in ("true", "false"):
        raise invalid("X-Context-Store", "must be true or false")
    return given == "true"


def user_of(headers: Mapping[str, str], body: Object) -> User | None:
    """The end user on whose behalf the application calls."""
    in_headers = (_header_text(headers[name]) for name in _USER_HEADERS if name in headers)
    in_body = [*map(body.get, _USER_FIELDS), as_object(body.get("metadata")).get("user_id")]
    given = next(filter(None, [*in_headers, *map(_id_text, in_body)]), None)
    if given and (installation := _CLAUDE_CODE_USER.match(given)):
        given = installation[1]
    return user_named(given) if given else None


def user_named(given: str) -> User:
    """Providers take any text as a user's ID. One that cannot be a key goes by its hash, as does one that looks so."""
    if is_name(given) and not _HASHED_USER.fullmatch(given):
        return User(given)
    hashed = HASHED + digest(encode_text(given)).hex()
    return User(hashed, as_sent=given if len(given) <= _LONGEST_SHOWN_USER else None)


def _header_text(value: str) -> str:
    """Browsers and many HTTP libraries send a header in Latin-1, and the same ID in a URL as UTF-8."""
    data = value.encode("utf-8", "surrogateescape")
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("latin-1")


def _id_text(value: object) -> str:
    """Whatever may tell one person from another is an ID, since a request with no user cannot be erased with them."""
    if isinstance(value, dict) and "id" in value:
        value = value["id"]  # an account's other fields may change
    if isinstance(value, str):
        return value
    if isinstance(value, bool) or value in (None, [], {}):
        return ""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return jsonio.dumps(value, sort=True).decode()


# By name.


class Ownership:
    """Whose a conversation is, and which one a name means to a request.

    A name that a client chose lies in a scope: its user's, that of requests with no user, or that of a route's group
    chats. So two users' chats never meet, whatever they are called. Two kinds of name have no user in their scope, and
    there the conversation's own `user` decides: names that the proxy made, and those stored before there were scopes.
    If such a conversation has no user, it goes to the first one who is answered in it.
    """

    def __init__(self, store: Store, cache: ConversationCache, routes: RouteTable) -> None:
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

    async def find(self, tenant: str, name: str, user: str | None, route: Route) -> Found:
        """It may go by what is in memory, so check `goes_on_in` once the conversation is open. Raises StoreError."""
        own = own_key(tenant, name, user, route)
        keys = [own, ConversationKey(tenant, name, MADE), ConversationKey(tenant, name, OLD)]
        for cached in filter(None, map(self._cache.get, keys)):
            state = cached.snapshot.state
            if (state.messages or cached.unstored.requests) and self.goes_on_in(cached.key, state, user, route):
                return Found(cached.key)
        states = await read_states(self._store, keys)
        for key in filter(states.__contains__, keys):
            if self.goes_on_in(key, states[key], user, route):
                return Found(key, states[key])
            if _is_made(key, states[key]):
                raise _not_theirs(name, states[key])
        return Found(own, ConversationState())


def own_key(tenant: str, name: str, user: str | None, route: Route) -> ConversationKey:
    """That of a conversation which a request begins under this name."""
    if route.shared_conversations:
        return ConversationKey(tenant, name, GROUP)
    return ConversationKey.of_user(tenant, name, user)


def new_key(asked: TurnRequest) -> ConversationKey:
    name = GENERATED_PREFIX + secrets.token_hex(10)
    if asked.stores:
        return ConversationKey(asked.caller.tenant, name, MADE)
    return ConversationKey.volatile(asked.caller.tenant, name, asked.caller.user)


def _is_made(key: ConversationKey, state: ConversationState) -> bool:
    return key.scope == MADE or state.found_by_content or state.is_managed


def _not_theirs(name: str, state: ConversationState) -> ProxyError:
    problem = "is shared by several users" if state.is_shared else "is another user's"
    advice = "Several users can write in one only on a route with shared_conversations: true."
    return ProxyError(403, "conversation_of_another_user", f"The conversation {name!r} {problem}. {advice}")


# By content.


class ConversationFinder:
    """Asking the store may mean hashing the whole history. Hints from recent requests spare a steady turn that."""

    def __init__(self, store: Store, cache: ConversationCache, observer: Observer) -> None:
        self._store = store
        self._cache = cache
        self._observer = observer
        self._hints: LRUCache[int, ConversationKey] = LRUCache(_MOST_HINTS)

    async def find(self, asked: TurnRequest, incoming: IncomingMessages) -> Found | None:
        """The cheap ways come first. Raises StoreError."""
        found = await self._hinted(asked, incoming)
        if found or len(incoming) < 2:  # a lone message holds no reply, and nothing that could have been folded
            return found

        last_reply = await run_sized(lambda: _replies(incoming, most=1), parses=asked.body_bytes)
        if not last_reply:
            return None
        found, is_common = await self._by_reply(asked, incoming, last_reply[0])
        if found:
            return found

        def read_all() -> tuple[dict[int, list[bytes]], list[int]]:
            replies = _replies(incoming, most=len(incoming))
            return _openings(incoming, replies), replies[1:_MOST_REPLIES]

        openings, earlier = await run_sized(read_all, analyses=(asked.body_bytes, range(len(incoming))))
        end, holders = await self._by_opening(asked, openings)
        for index in earlier:  # the replies after that opening, in case the client has changed the last
            if found or is_common or index <= end:
                break
            found, is_common = await self._by_reply(asked, incoming, index)
        return found or (Found(holders.pop(), rivals=frozenset(holders)) if holders else None)

    def remember(self, caller: Caller, incoming: IncomingMessages, key: ConversationKey) -> None:
        if incoming and not key.is_volatile:
            self._hints[_hint(caller, incoming, len(incoming))] = key

    async def _hinted(self, asked: TurnRequest, incoming: IncomingMessages) -> Found | None:
        if not asked.stores:
            return None
        for length in range(len(incoming) - 1, max(0, len(incoming) - _MOST_NEW_MESSAGES), -1):
            key = self._hints.get(_hint(asked.caller, incoming, length))
            cached = self._cache.get(key) if key else None
            if cached and _extends(incoming, cached.snapshot, length):
                return await self._if_alone(asked, incoming, cached)
        return None

    async def _if_alone(
        self, asked: TurnRequest, incoming: IncomingMessages, cached: CachedConversation
    ) -> Found | None:
        """The conversation whose newest branch the request extends, unless another has the same."""
        key, branch, user = cached.key, cached.snapshot.branch, asked.caller.user
        others = _other_ids(incoming, len(branch) - 1, lambda at: branch[at].role, lambda at: branch[at].parent)
        ends = [anchors.of_user(end, user) for end in (branch[-1].id, *others)]
        with store_optional(self._observer, f"Request {asked.id} goes by what is in memory."):
            states = {holder.key: holder.state for holder in await read_holders(self._store, key.tenant, user, ends)}
            return Found(key, states[key]) if states.keys() == {key} else None
        return Found(key)

    async def _by_opening(
        self, asked: TurnRequest, openings: dict[int, list[bytes]]
    ) -> tuple[int, set[ConversationKey]]:
        """Where the longest opening ends that any conversation has, and those that have it. The longest come first."""
        ends, size = iter(openings), MOST_ANCHORS // 2 // max(map(len, openings.values()))
        while batch := list(islice(ends, size)):
            for end, holders in zip(batch, await self._holders(asked, [openings[end] for end in batch]), strict=True):
                if holders:
                    return end, holders
        return -1, set()

    async def _by_reply(self, asked: TurnRequest, incoming: IncomingMessages, index: int) -> tuple[Found | None, bool]:
        """The conversation that alone has this reply, and whether several have it."""

        def anchors_of_reply() -> list[list[bytes]]:
            role_at = partial(_role_at, incoming)
            start, replies = _as_relayed(incoming, index, role_at)
            before = anchors.previous_reply(role_at, index)
            steps = []
            if before is not None:
                steps = [anchors.step_anchor([*map(incoming.content, range(before, start)), *one]) for one in replies]
            count = incoming.reader.count
            forms = [one[-1].normal_form() for one in replies if anchors.is_distinctive(one[-1], count)]
            return [steps, list(map(anchors.relayed_anchor, forms)), list(map(anchors.brought_anchor, forms))]

        wanted = await run_sized(anchors_of_reply, parses=asked.body_bytes)
        step, relayed, brought = await self._holders(asked, wanted)
        if len(step) == 1:
            return Found(step.pop(), by_two_replies=True), False
        if step or len(relayed) != 1 or brought:
            return None, bool(step or relayed)
        key = relayed.pop()
        snapshot = (await self._cache.open(key)).snapshot
        found = await run_sized(
            lambda: _by_place(key, snapshot, incoming, index), parses=asked.body_bytes, analyses=range(len(incoming))
        )
        return found, False

    async def _holders(self, asked: TurnRequest, wanted: Sequence[list[bytes]]) -> list[set[ConversationKey]]:
        """For each list, those with any of its anchors. One stored with no user counts for a user who has none."""
        tenant, user = asked.caller.tenant, asked.caller.user
        own = [[anchors.of_user(anchor, user) for anchor in alike] for alike in wanted]
        stored = list({anchor for alike in (*own, *wanted) for anchor in alike})
        rows = [
            (anchor, cached.key)
            for anchor in stored
            for cached in self._cache.unstored_holders.get((tenant, anchor), ())
            if not cached.deleted and cached.key.is_volatile != asked.stores and cached.unstored.user == user
        ]
        try:
            if asked.stores and stored:
                rows += [(one.anchor, one.key) for one in await read_holders(self._store, tenant, user, stored)]
        except StoreError as error:
            if not self._cache.unstored_holders:
                raise
            consequence = f"Request {asked.id} goes by what is in memory."
            self._observer.degraded(DegradedMode.STORE, "", f"{error.message} {consequence}")
        holders: dict[bytes, set[ConversationKey]] = {}
        for anchor, key in rows:
            holders.setdefault(anchor, set()).add(key)

        def holding(alike: list[bytes]) -> set[ConversationKey]:
            return {key for anchor in alike for key in holders.get(anchor, ())}

        return [holding(users) or holding(anyones) for users, anyones in zip(own, wanted, strict=True)]


def _hint(caller: Caller, incoming: IncomingMessages, length: int) -> int:
    """Stands for the request's first `length` messages, by three of them. A hint that is found is then checked."""
    samples = (incoming.fingerprints[index] for index in (0, length // 2, length - 1))
    return hash((caller.tenant, caller.user, incoming.reader.protocol, length, *samples))


def _extends(incoming: IncomingMessages, snapshot: Conversation, hinted_length: int) -> bool:
    """Whether the request holds all of the newest branch."""
    branch = snapshot.branch_as_sent
    if not snapshot.state.found_by_content or not hinted_length <= len(branch) <= len(incoming):
        return False
    respelt = range(incoming.identical_prefix(snapshot.totals), len(branch))
    return len(respelt) <= _MOST_NEW_MESSAGES and all(incoming.match(index, branch[index]) for index in respelt)


def _replies(incoming: IncomingMessages, *, most: int) -> list[int]:
    """The indexes of the request's last replies, latest first."""
    recent = islice(reversed(range(len(incoming))), most * _MOST_NEW_MESSAGES)
    return list(islice((index for index in recent if incoming.content(index).role is Role.ASSISTANT), most))


def _openings(incoming: IncomingMessages, replies: list[int]) -> dict[int, list[bytes]]:
    """For each reply, the IDs that it may have been stored under."""
    parents = [root_id(incoming.reader.protocol), *incoming.ids()]
    openings = {index: [parents[index + 1]] for index in replies}
    for index in replies:
        if index + 1 not in openings:
            openings[index] += _other_ids(incoming, index, partial(_role_at, incoming), parents.__getitem__)
    return openings


def _as_relayed(
    incoming: IncomingMessages, index: int, role_at: Callable[[int], Role]
) -> tuple[int, list[list[Content]]]:
    """Where the reply starts that ends at this index, and what it may have been."""
    start = anchors.run_start(lambda at: role_at(at) is Role.ASSISTANT, index)
    return start, replies_as_relayed(list(map(incoming.content, range(start, index + 1))))


def _other_ids(
    incoming: IncomingMessages, index: int, role_at: Callable[[int], Role], parent_at: Callable[[int], bytes]
) -> list[bytes]:
    """The IDs that a reply may have been stored under, if the client has changed it."""
    if role_at(index) is not Role.ASSISTANT:
        return []
    start, (_, *others) = _as_relayed(incoming, index, role_at)
    return [anchors.opening_anchor(parent_at(start), one) for one in others]


def _by_place(key: ConversationKey, snapshot: Conversation, incoming: IncomingMessages, index: int) -> Found | None:
    """Whether a reply stands in the conversation where the request has it: after the same reply, or after as many."""
    for branch in snapshot.recent_branches():
        if not branch or branch[0].parent != root_id(incoming.reader.protocol):
            continue
        stored = next((one for one in reversed(branch[-_LATEST_MESSAGES:]) if _is_resent(incoming, index, one)), None)
        if stored is None:
            continue
        roles = [message.role for message in branch[: stored.index + 1]]
        sent_before = anchors.previous_reply(partial(_role_at, incoming), index)
        stored_before = anchors.previous_reply(roles.__getitem__, stored.index)
        if (
            sent_before is not None
            and stored_before is not None
            and snapshot.state.requests > 1  # or the earlier one was not relayed here
            and incoming.match(sent_before, branch[stored_before])
        ):
            return Found(key, snapshot.state, by_two_replies=True)
        sent_roles = (incoming.content(at).role for at in range(index + 1))
        is_in_place = stored.index == index or _count_replies(roles) == _count_replies(sent_roles)
        return Found(key, snapshot.state) if is_in_place else None
    return None


def _is_resent(incoming: IncomingMessages, index: int, stored: Message) -> bool:
    if stored.role is not Role.ASSISTANT:
        return False
    if incoming.match(index, stored):
        return True
    return is_same_reply([incoming.reader.content(stored)], [incoming.content(index)])


def _role_at(incoming: IncomingMessages, index: int) -> Role:
    return incoming.content(index).role


def _count_replies(roles: Iterable[Role]) -> int:
    return sum(role is Role.ASSISTANT for role, _ in groupby(roles))
