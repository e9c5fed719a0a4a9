"""Spares a request with no ID that begins a conversation the summaries of its history that were already paid for.

It may retry a first request that failed, or open as several conversations do. It cannot take one of those: somebody
else may have sent the same text, and was told that conversation's name. So it gets a new one, with copies.
A summary is copied only if its last message is on the request's own path. That ID fixes all that was summarised, so a
copy tells nothing that the request did not send itself.
"""

import time
from collections import Counter
from collections.abc import Sequence

from context_proxy.history.conversation import MADE, ConversationKey
from context_proxy.history.message import Path, starts_with
from context_proxy.history.records import Spend
from context_proxy.store.cache import ConversationCache
from context_proxy.store.cached import CachedConversation
from context_proxy.store.sql import SqlStore

_RETRY_SECONDS = 3600
_MOST_FAILURES = 64  # of one tenant and user, latest first, that are looked at


async def copy_summaries(
    store: SqlStore,
    cache: ConversationCache,
    conversation: CachedConversation,
    path: Path,
    user: str | None,
    like: Sequence[ConversationKey],
) -> None:
    """`conversation` is new, and `like` are those with the same opening. Raises StoreError."""
    sources = like or await _failed_attempt(store, conversation.key.tenant, path, user)
    summaries = [summary for source in sources for summary in (await cache.open(source)).snapshot.summaries]
    usable = {summary.span: summary for summary in summaries if starts_with(path, summary.end, summary.last_message)}
    if not usable:
        return
    await conversation.reserve()
    for summary in usable.values():
        await conversation.add_summary(summary, Spend(), route="")
    await conversation.refresh()


async def _failed_attempt(store: SqlStore, tenant: str, path: Path, user: str | None) -> list[ConversationKey]:
    since = time.time() - _RETRY_SECONDS
    left_behind = await store.unanswered_summaries(tenant, user, since=since, conversations=_MOST_FAILURES)
    usable = Counter(name for name, end, last_message in left_behind if starts_with(path, end, last_message))
    return [ConversationKey(tenant, name, MADE) for name, _ in usable.most_common(1)]
