"""Which conversation a request belongs to, when it has no ID that was meant for the proxy.

Many clients already send an ID of their own. Failing that, the conversation is found by its content, through *anchors*
in the store. A request continues a conversation if it extends one of its branches, or if it holds a reply that was
relayed there, is long enough to be distinctive, and is in no other conversation.
"""

import re
import secrets
from collections.abc import Mapping
from functools import partial
from itertools import islice

from cachetools import LRUCache

from context_proxy.concurrency.threads import run_sized
from context_proxy.history.anchors import brought_anchor, is_distinctive, outline_anchor, relayed_anchor
from context_proxy.history.content import Role
from context_proxy.history.conversation import GENERATED_PREFIX, ConversationKey, anchor_id
from context_proxy.history.incoming import IncomingMessages
from context_proxy.history.matching import follow, identical_prefix
from context_proxy.history.messages import digest, message_id, root_id
from context_proxy.history.pruning import has_placeholder
from context_proxy.history.resolving import HistoryMode
from context_proxy.history.seams import superseded_in
from context_proxy.limits import is_name
from context_proxy.providers.upstream import Caller
from context_proxy.store.cache import ConversationCache
from context_proxy.store.sql import SqlStore
from context_proxy.store.writers import HASHED, User
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object, as_object, encode_text

# In order of precedence. `prompt_cache_key` and `user` are left out, since they may span conversations.
_ID_HEADERS = (
    *("x-openwebui-chat-id", "x-claude-code-session-id", "thread-id", "thread_id", "session-id", "session_id"),
    *("x-session-affinity", "x-session-id", "x-litellm-session-id", "x-litellm-trace-id", "helicone-session-id"),
)
_ID_FIELDS = ("session_id", "litellm_session_id")
_USER_HEADERS = ("x-user-id", "x-openwebui-user-id")
_USER_FIELDS = ("safety_identifier", "user")
_SUBAGENT_HEADER = "x-claude-code-agent-id"
_HASHED_USER = re.compile(HASHED + "[0-9a-f]{24}")
_LONGEST_SHOWN_USER = 4096  # characters; a longer ID would not fit in a URL either

_MOST_HINTS = 20_000
_MOST_NEW_MESSAGES = 64  # in a request that is found by a hint
_MOST_REPLIES = 32  # of a request, latest first, that are looked up
_MOST_OUTLINED = 4  # conversations with the same outline that are loaded and compared


def name_and_mode(
    given: str | None, mode: HistoryMode, headers: Mapping[str, str], body: Object
) -> tuple[str | None, HistoryMode]:
    """`given` is an ID that was meant for the proxy. Only a client that gives one can be expected to append."""
    if given:
        return given, mode
    return _implied_name(headers, body), HistoryMode.IMPLIED if mode is HistoryMode.AUTO else mode


def user_of(headers: Mapping[str, str], body: Object) -> User | None:
    """The end user on whose behalf the application calls."""
    in_headers = (_header_text(headers[name]) for name in _USER_HEADERS if name in headers)
    in_body = [*map(body.get, _USER_FIELDS), as_object(body.get("metadata")).get("user_id")]
    given = next(filter(None, [*in_headers, *map(_id_text, in_body)]), None)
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


def new_name() -> str:
    return GENERATED_PREFIX + secrets.token_hex(10)


def _implied_name(headers: Mapping[str, str], body: Object) -> str | None:
    candidates = [*map(headers.get, _ID_HEADERS), *map(body.get, _ID_FIELDS)]
    name: str | None = next(filter(is_name, candidates), None)
    subagent = headers.get(_SUBAGENT_HEADER)
    if name and is_name(subagent):
        return f"{name}:{subagent}"[-256:]
    return name


class ConversationFinder:
    """Asking the store means hashing the whole history. Hints from recent requests spare a steady turn that."""

    def __init__(self, store: SqlStore, cache: ConversationCache) -> None:
        self._store = store
        self._cache = cache
        self._hints: LRUCache[int, str] = LRUCache(_MOST_HINTS)

    async def find(self, caller: Caller, incoming: IncomingMessages, mode: HistoryMode, body_bytes: int) -> str | None:
        """The cheap ways come first: those after the second read the whole history."""
        hinted = self._hinted(caller, incoming, mode)
        if hinted or len(incoming) < 2:  # a lone message holds no reply, and nothing that could have been folded
            return hinted

        if self._cache.unstored_ends and (name := await self._unstored(caller, incoming, body_bytes)):
            return name

        last_reply = await run_sized(lambda: _replies(incoming, most=1), json_bytes=body_bytes)
        name = await self._by_reply(caller, incoming, last_reply, body_bytes)
        if name:
            return name

        def read_all() -> tuple[list[bytes], list[int], bool]:
            ends = [anchor_id(end, caller.user) for end in reversed(incoming.ids())]
            is_pruned = any(map(has_placeholder, map(incoming.content, range(len(incoming)))))
            return ends, _replies(incoming, most=_MOST_REPLIES), is_pruned

        ends, replies, is_pruned = await run_sized(read_all, messages_read=len(incoming), text_bytes=body_bytes)
        if is_pruned and mode is not HistoryMode.FULL:
            name = await self._by_outline(caller, incoming, replies, body_bytes)
        name = name or await self._store.find(caller.tenant, ends)
        return name or await self._by_reply(caller, incoming, replies[1:], body_bytes)

    def remember(self, caller: Caller, incoming: IncomingMessages, name: str) -> None:
        if incoming:
            self._hints[_hint(caller, incoming, len(incoming))] = name

    def _hinted(self, caller: Caller, incoming: IncomingMessages, mode: HistoryMode) -> str | None:
        for length in range(len(incoming) - 1, max(0, len(incoming) - _MOST_NEW_MESSAGES), -1):
            name = self._hints.get(_hint(caller, incoming, length))
            if name and self._extends(ConversationKey(caller.tenant, name), incoming, mode, length):
                return name
        return None

    def _extends(self, key: ConversationKey, incoming: IncomingMessages, mode: HistoryMode, hinted_length: int) -> bool:
        """Whether the request holds all of that conversation's newest branch."""
        snapshot = self._cache.peek(key).snapshot
        branch = snapshot.branch_as_sent[superseded_in(snapshot.branch, snapshot.seams) :]
        if not snapshot.state.found_by_content or not hinted_length <= len(branch) <= len(incoming):
            return False
        respelt = range(identical_prefix(snapshot, incoming), len(branch))
        matches = (incoming.match(index, branch[index], allow_pruned=mode is not HistoryMode.FULL) for index in respelt)
        return len(respelt) <= _MOST_NEW_MESSAGES and all(matches)

    async def _unstored(self, caller: Caller, incoming: IncomingMessages, body_bytes: int) -> str | None:
        """The conversation whose latest turn the request extends, if the store could not take that turn."""
        ids = await run_sized(incoming.ids, messages_read=len(incoming), text_bytes=body_bytes)
        for end in reversed(ids[-_MOST_NEW_MESSAGES:]):
            cached = self._cache.unstored_ends.get((caller.tenant, anchor_id(end, caller.user)))
            if cached and not cached.deleted:
                return cached.key.name
        return None

    async def _by_reply(
        self, caller: Caller, incoming: IncomingMessages, replies: list[int], body_bytes: int
    ) -> str | None:
        """The conversation of the first of these replies that was relayed in one, and is in no other."""

        def anchor_pairs() -> list[tuple[bytes, bytes]]:
            distinctive = (index for index in replies if is_distinctive(incoming.content(index), incoming.reader.count))
            forms = map(incoming.normal_form, distinctive)
            return [(relayed_anchor(form, caller.user), brought_anchor(form, caller.user)) for form in forms]

        pairs = await run_sized(anchor_pairs, messages_read=len(replies), json_bytes=body_bytes)
        for relayed, brought in pairs:
            names = await self._store.anchored(caller.tenant, relayed, limit=2)
            if len(names) == 1 and not await self._store.anchored(caller.tenant, brought, limit=1):
                return names[0]
        return None

    async def _by_outline(
        self, caller: Caller, incoming: IncomingMessages, replies: list[int], body_bytes: int
    ) -> str | None:
        """The conversation with a branch that the request extends, but for the results that it has pruned."""
        first_id = message_id(root_id(incoming.reader.protocol), incoming.content(0))
        for index in replies:
            anchor = outline_anchor(first_id, index, incoming.normal_form(index), caller.user)
            for name in await self._store.anchored(caller.tenant, anchor, limit=_MOST_OUTLINED):
                snapshot = (await self._cache.open(ConversationKey(caller.tenant, name))).snapshot
                follow_request = partial(follow, snapshot, incoming, ())
                if len(await run_sized(follow_request, messages_read=len(incoming), text_bytes=body_bytes)) > index:
                    return name
        return None


def _replies(incoming: IncomingMessages, *, most: int) -> list[int]:
    """The indexes of the request's last replies, latest first."""
    recent = islice(reversed(range(len(incoming))), most * _MOST_NEW_MESSAGES)
    return list(islice((index for index in recent if incoming.content(index).role is Role.ASSISTANT), most))


def _hint(caller: Caller, incoming: IncomingMessages, length: int) -> int:
    """Stands for the request's first `length` messages, by three of them. A hint that is found is then checked."""
    samples = (incoming.fingerprints[index] for index in (0, length // 2, length - 1))
    return hash((caller.tenant, caller.user, incoming.reader.protocol, length, *samples))
