"""Spares the retry of a failed first request, if it has no ID, the summaries that were already paid for.

The retry cannot take the failed request's conversation: somebody else may have sent the same text, and the first sender
was told that conversation's name. So it gets a new one, with copies. A summary is copied only if its last message is on
the retry's own path. That ID fixes all that was summarised, so a copy tells nothing that the retry did not send itself.
"""

import time
from collections import Counter

from context_proxy.history.conversation import MADE, ConversationKey
from context_proxy.history.messages import Path, starts_with
from context_proxy.history.records import Spend
from context_proxy.store.cache import ConversationCache
from context_proxy.store.cached import CachedConversation
from context_proxy.store.sql import SqlStore

_RETRY_SECONDS = 3600
_MOST_FAILURES = 64  # of one tenant and user, latest first, that are looked at


async def copy_summaries(
    store: SqlStore, cache: ConversationCache, conversation: CachedConversation, path: Path, user: str | None
) -> None:
    """`conversation` is new. Raises StoreError."""
    tenant = conversation.key.tenant
    since = time.time() - _RETRY_SECONDS
    left_behind = await store.unanswered_summaries(tenant, user, since=since, conversations=_MOST_FAILURES)
    usable = Counter(name for name, end, last_message in left_behind if starts_with(path, end, last_message))
    if not usable:
        return
    [(name, _)] = usable.most_common(1)
    failed = (await cache.open(ConversationKey(tenant, name, MADE))).snapshot
    await conversation.reserve()
    for summary in failed.summaries:
        if starts_with(path, summary.end, summary.last_message):
            await conversation.add_summary(summary, Spend(), route="")
    await conversation.refresh()
