"""The embeddings of passages."""

from collections.abc import Sequence

from context_proxy.store.driver import Access, Driver, Query, Script, batches, marks, operation
from context_proxy.store.rows import Vector


class VectorStore(Driver):
    @operation(Access.READ)
    def vectors(self, uid: int, model: str, message_ids: Sequence[bytes]) -> Script[list[Vector]]:
        found = []
        for batch in batches(message_ids):
            rows = yield Query(
                f"""SELECT node, start, data FROM cp_vectors
                WHERE conversation = ? AND model = ? AND node IN ({marks(len(batch))})""",
                (uid, model, *batch),
            )
            found += [Vector(message, start, data) for message, start, data in rows]
        return found

    @operation(Access.WRITE)
    def add_vectors(self, uid: int, model: str, vectors: Sequence[Vector]) -> Script[None]:
        # The update changes nothing. It locks the row, so that a delete comes wholly before or after the insert.
        exists = yield Query("UPDATE cp_conversations SET habit = habit WHERE uid = ? RETURNING uid", (uid,))
        if exists:
            yield Query(
                """INSERT INTO cp_vectors (conversation, model, node, start, data) VALUES (?, ?, ?, ?, ?)
                ON CONFLICT DO NOTHING""",
                [(uid, model, vector.message, vector.start, vector.data) for vector in vectors],
                many=True,
            )
