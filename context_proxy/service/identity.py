"""Which conversation a request belongs to, when it has no X-Conversation-Id."""

import secrets
from collections.abc import Mapping

from cachetools import LRUCache

from context_proxy.concurrency.background import compute
from context_proxy.history.conversation import GENERATED_PREFIX, ConversationKey
from context_proxy.history.resolving import IncomingMessages
from context_proxy.limits import is_name
from context_proxy.service.conversations import Conversations
from context_proxy.store.rows import Store
from context_proxy.text.jsonio import Object

# Not here: prompt_cache_key and user, which may span conversations.
_HEADERS = (
    *("x-openwebui-chat-id", "x-claude-code-session-id", "thread-id", "thread_id", "session-id", "session_id"),
    *("x-session-affinity", "x-session-id", "x-litellm-session-id", "x-litellm-trace-id", "helicone-session-id"),
)
_FIELDS = ("session_id", "litellm_session_id")
_SUBAGENT = "x-claude-code-agent-id"
_MOST_NEW_MESSAGES = 64


def implied_name(headers: Mapping[str, str], body: Object) -> str | None:
    """An ID that the client already sends for reasons of its own."""
    name = next(filter(is_name, [*map(headers.get, _HEADERS), *map(body.get, _FIELDS)]), None)
    return f"{name}:{headers[_SUBAGENT]}"[-256:] if name and is_name(headers.get(_SUBAGENT)) else name


def new_name() -> str:
    return GENERATED_PREFIX + secrets.token_hex(10)


class Finder:
    """Finds a conversation by its content. Hints from recent requests spare a steady turn the hash of its history."""

    def __init__(self, store: Store, conversations: Conversations) -> None:
        self._store, self._conversations = store, conversations
        self._hints: LRUCache[int, str] = LRUCache(20_000)

    def note(self, key: ConversationKey, sent: IncomingMessages) -> None:
        if sent.marks:
            self._hints[_hint(key.tenant, sent, len(sent))] = key.name

    def hinted(self, tenant: str, sent: IncomingMessages) -> str | None:
        for length in range(len(sent) - 1, max(0, len(sent) - _MOST_NEW_MESSAGES), -1):
            if name := self._hints.get(_hint(tenant, sent, length)):
                branch = self._conversations.cached(ConversationKey(tenant, name)).conversation.branch
                rest = range(sent.known(branch), len(branch))
                near = length <= len(branch) <= len(sent) and len(rest) <= _MOST_NEW_MESSAGES
                if near and all(sent.matches(index, branch[index]) for index in rest):
                    return name
        return None

    async def stored(self, tenant: str, sent: IncomingMessages, heavy: bool) -> str | None:
        if len(sent) < 2:
            return None  # it holds no reply, and nothing that could have been folded
        return await self._store.find(tenant, (await compute(heavy or len(sent) > 64, sent.ids))[::-1])


def _hint(tenant: str, sent: IncomingMessages, length: int) -> int:
    return hash((tenant, sent.protocol, length, sent.marks[0], sent.marks[length // 2], sent.marks[length - 1]))
