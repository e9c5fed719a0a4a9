"""What a request may belong to: a conversation with its name or its anchors, or the summaries of a failed attempt."""

from collections.abc import Sequence
from functools import partial

from context_proxy.history.conversation import MADE, OLD, ConversationKey, ConversationState
from context_proxy.store.driver import LIGHT_ROWS, OF_TENANT, Access, Driver, Query, Script, marks, operation
from context_proxy.store.rows import STATE_COLUMNS, state_of

MOST_ANCHORS = 200  # in one call of `holders`
# Two are enough to show that an anchor is not one conversation's alone. One with no user from before there were scopes
# may be any user's.
_HOLDERS = f"""SELECT * FROM (SELECT node, name, scope FROM cp_anchors {OF_TENANT} AND node = ? AND shared = 0
    AND (COALESCE(end_user, '') = ? OR (end_user IS NULL AND scope = '{OLD}')) LIMIT 2) h"""


class FindingStore(Driver):
    @operation(Access.READ, light=True)
    def states(self, tenant: str, name: str, scopes: Sequence[str]) -> Script[dict[str, ConversationState]]:
        """By scope, of those that have this name."""
        rows = yield Query(
            f"""SELECT scope, {STATE_COLUMNS} FROM cp_conversations
            WHERE tenant = ? AND name = ? AND scope IN ({marks(len(scopes))})""",
            (tenant, name, *scopes),
        )
        return {scope: state_of(row) for scope, *row in rows}

    async def holders(
        self, tenant: str, user: str | None, anchors: Sequence[bytes]
    ) -> list[tuple[bytes, ConversationKey]]:
        """For each anchor, up to two conversations that have it and may be this user's."""
        return await self.run(partial(_holders, tenant, user, anchors), Access.READ, light=len(anchors) <= LIGHT_ROWS)

    @operation(Access.READ)
    def unanswered_summaries(
        self, tenant: str, user: str | None, *, since: float, conversations: int
    ) -> Script[list[tuple[str, int, bytes]]]:
        """Each one's conversation, end and last message, in the latest conversations that have nothing else."""
        rows = yield Query(
            f"""SELECT name, span_end, node FROM (
                SELECT uid, name FROM cp_conversations WHERE messages = 0 AND summaries > 0 AND scope = '{MADE}'
                AND tenant || '' = ? AND COALESCE(end_user, '') = ? AND updated > ? ORDER BY updated DESC LIMIT ?
            ) c CROSS JOIN cp_summaries WHERE conversation = uid""",  # `|| ''` keeps it to the index of empty ones
            (tenant, user or "", since, conversations),
        )
        return [(name, end, last_message) for name, end, last_message in rows]


def _holders(tenant: str, user: str | None, anchors: Sequence[bytes]) -> Script[list[tuple[bytes, ConversationKey]]]:
    arguments = [value for anchor in anchors for value in (tenant, anchor, user or "")]
    rows = yield Query(" UNION ALL ".join([_HOLDERS] * len(anchors)), arguments)
    return [(bytes(anchor), ConversationKey(tenant, name, scope)) for anchor, name, scope in rows]
