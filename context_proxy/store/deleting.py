"""Deleting conversations: by name, by user or by age. A count of deletions lets other processes notice."""

from collections.abc import Sequence
from typing import Any

from context_proxy.history.conversation import ConversationKey
from context_proxy.store import users
from context_proxy.store.conversations import UNUSED
from context_proxy.store.driver import BY_KEY, Access, Driver, Query, Script, batches, marks, operation
from context_proxy.store.users import WRITTEN_BY

# It comes last in its transaction, since every other deletion waits for this row.
_COUNT_DELETION = Query("UPDATE cp_deletions SET total = total + 1")
_KEYS = "RETURNING tenant, name, scope"


class DeletionStore(Driver):
    @operation(Access.ERASE)
    def delete(self, key: ConversationKey) -> Script[bool]:
        """The rows of every other table go with it, by their foreign keys."""
        return bool((yield from delete_where(BY_KEY, key)))

    @operation(Access.ERASE)
    def erase_user(self, tenant: str | None, user: str) -> Script[list[ConversationKey]]:
        """Delete every conversation in which the user has written, or has begun to. With no tenant, in every one."""
        yield from users.record_erasure(tenant, user)
        return (yield from delete_where(f"tenant = COALESCE(?, tenant) AND {WRITTEN_BY}", (tenant, user)))

    @operation(Access.ERASE)
    def expire(self, *, used_before: float, empty_before: float, limit: int) -> Script[list[ConversationKey]]:
        """Delete some of the conversations that were last used before a time, and what else has run out."""
        yield Query("DELETE FROM cp_leases WHERE expires < $NOW")
        yield Query("DELETE FROM cp_lessons WHERE expires < $NOW")
        yield from users.expire_erasures()
        deleted = []
        # An import counts as a use, however old its messages are.
        old = "updated < ? AND imported < ?"
        for condition, time in ((old, used_before), (f"{UNUSED} AND {old}", empty_before)):
            # The condition stands twice, so that PostgreSQL checks it again on a row that a turn has just updated.
            rows = yield Query(
                f"""DELETE FROM cp_conversations WHERE {condition}
                AND uid IN (SELECT uid FROM cp_conversations WHERE {condition} LIMIT ?) {_KEYS}""",
                (time, time, time, time, limit),
            )
            deleted += [ConversationKey(*row) for row in rows]
        if deleted:
            yield _COUNT_DELETION
        return deleted

    @operation(Access.READ, light=True)
    def deletions(self) -> Script[int]:
        """A number that changes whenever a conversation is deleted."""
        [(total,)] = yield Query("SELECT total FROM cp_deletions")
        return int(total)

    @operation(Access.READ)
    def existing(self, uids: Sequence[int]) -> Script[set[int]]:
        found: set[int] = set()
        for batch in batches(uids):
            rows = yield Query(f"SELECT uid FROM cp_conversations WHERE uid IN ({marks(len(batch))})", batch)
            found.update(uid for (uid,) in rows)
        return found


def delete_where(condition: str, arguments: Sequence[Any]) -> Script[list[ConversationKey]]:
    rows = yield Query(f"DELETE FROM cp_conversations WHERE {condition} {_KEYS}", arguments)
    if rows:
        yield _COUNT_DELETION
    return [ConversationKey(*row) for row in rows]
