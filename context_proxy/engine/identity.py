"""Which conversation a request belongs to, when it has no ID that was meant for the proxy.

Many clients already send an ID of their own. Failing that, the conversation is found by its content: the store keeps an
*anchor* for the last message of each branch, and a request that holds an anchored message continues that conversation.
"""

import secrets
from collections.abc import Mapping

from cachetools import LRUCache

from context_proxy.concurrency.threads import run_sized
from context_proxy.history.conversation import GENERATED_PREFIX, ConversationKey, anchor_id
from context_proxy.history.incoming import IncomingMessages
from context_proxy.history.resolving import HistoryMode
from context_proxy.limits import is_name
from context_proxy.providers.upstream import Caller
from context_proxy.store.cache import ConversationCache
from context_proxy.store.sql import SqlStore
from context_proxy.text.jsonio import Object

# In order of precedence. `prompt_cache_key` and `user` are left out, since they may span conversations.
_ID_HEADERS = (
    *("x-openwebui-chat-id", "x-claude-code-session-id", "thread-id", "thread_id", "session-id", "session_id"),
    *("x-session-affinity", "x-session-id", "x-litellm-session-id", "x-litellm-trace-id", "helicone-session-id"),
)
_ID_FIELDS = ("session_id", "litellm_session_id")
_SUBAGENT_HEADER = "x-claude-code-agent-id"

_MOST_HINTS = 20_000
_MOST_NEW_MESSAGES = 64  # in a request that is found by a hint


def name_and_mode(
    given: str | None, mode: HistoryMode, headers: Mapping[str, str], body: Object
) -> tuple[str | None, HistoryMode]:
    """`given` is an ID that was meant for the proxy. Only a client that gives one can be expected to append."""
    if given:
        return given, mode
    return _implied_name(headers, body), HistoryMode.IMPLIED if mode is HistoryMode.AUTO else mode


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

    async def find(self, caller: Caller, incoming: IncomingMessages, body_bytes: int) -> str | None:
        hinted = self._hinted(caller, incoming)
        if hinted or len(incoming) < 2:  # a lone message holds no reply, and nothing that could have been folded
            return hinted

        def anchors_latest_first() -> list[bytes]:
            return [anchor_id(message_id, caller.user) for message_id in reversed(incoming.ids())]

        anchors = await run_sized(anchors_latest_first, messages_read=len(incoming), text_bytes=body_bytes)
        return await self._store.find(caller.tenant, anchors)

    def remember(self, caller: Caller, incoming: IncomingMessages, name: str) -> None:
        if incoming:
            self._hints[_hint(caller, incoming, len(incoming))] = name

    def _hinted(self, caller: Caller, incoming: IncomingMessages) -> str | None:
        for length in range(len(incoming) - 1, max(0, len(incoming) - _MOST_NEW_MESSAGES), -1):
            name = self._hints.get(_hint(caller, incoming, length))
            if name and self._extends(ConversationKey(caller.tenant, name), incoming, length):
                return name
        return None

    def _extends(self, key: ConversationKey, incoming: IncomingMessages, hinted_length: int) -> bool:
        """Whether the request holds all of that conversation's newest branch."""
        branch = self._cache.peek(key).snapshot.branch_as_sent
        if not hinted_length <= len(branch) <= len(incoming):
            return False
        respelt = range(incoming.identical_prefix(branch), len(branch))
        return len(respelt) <= _MOST_NEW_MESSAGES and all(incoming.match(index, branch[index]) for index in respelt)


def _hint(caller: Caller, incoming: IncomingMessages, length: int) -> int:
    """Stands for the request's first `length` messages, by three of them. A hint that is found is then checked."""
    samples = (incoming.fingerprints[index] for index in (0, length // 2, length - 1))
    return hash((caller.tenant, caller.user, incoming.reader.protocol, length, *samples))
