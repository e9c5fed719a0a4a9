"""What a request with no ID may belong to: a conversation with its anchors, or the summaries of a failed attempt."""

from collections.abc import Sequence
from functools import partial

from context_proxy.store.scripts import LIGHT_ROWS, OF_TENANT, Access, Driver, Query, Script, batches, marks, operation


class FindingStore(Driver):
    async def find(self, tenant: str, anchors: Sequence[bytes]) -> str | None:
        """The name of the oldest conversation that has the first of these anchors that any has."""
        return await self.run(partial(_find, tenant, anchors), Access.READ, light=len(anchors) <= LIGHT_ROWS)

    @operation(Access.READ, light=True)
    def anchored(self, tenant: str, anchor: bytes, *, limit: int) -> Script[list[str]]:
        """The names of some conversations that have this anchor."""
        rows = yield Query(f"SELECT c.name FROM cp_anchors {OF_TENANT} AND node = ? LIMIT ?", (tenant, anchor, limit))
        return [str(name) for (name,) in rows]

    @operation(Access.READ)
    def unanswered_summaries(
        self, tenant: str, user: str | None, *, since: float, conversations: int
    ) -> Script[list[tuple[str, int, bytes]]]:
        """Each one's conversation, end and last message, in the latest conversations that have nothing else."""
        rows = yield Query(
            """SELECT name, span_end, node FROM (
                SELECT uid, name FROM cp_conversations WHERE messages = 0 AND summaries > 0 AND shared = 0
                AND tenant || '' = ? AND COALESCE(end_user, '') = ? AND updated > ? ORDER BY updated DESC LIMIT ?
            ) c CROSS JOIN cp_summaries WHERE conversation = uid""",  # `|| ''` keeps it to the index of empty ones
            (tenant, user or "", since, conversations),
        )
        return [(name, end, last_message) for name, end, last_message in rows]


def _find(tenant: str, anchors: Sequence[bytes]) -> Script[str | None]:
    for batch in batches(anchors):
        rows = yield Query(
            f"SELECT node, c.name, c.uid FROM cp_anchors {OF_TENANT} AND node IN ({marks(len(batch))})",
            (tenant, *batch),
        )
        if rows:
            _, _, name = min((batch.index(anchor), uid, name) for anchor, name, uid in rows)
            return str(name)
    return None
