"""Cosine similarity over one conversation's embeddings, by brute force."""

from collections.abc import Sequence

import numpy as np

_MOST_HITS = 100
_FEWEST_TO_JUDGE = 8
# Models differ in what counts as close, so a passage has to stand out from the others, in standard deviations.
_NOTEWORTHY = 1.0
_RELEVANT = 2.0


class CosineIndex:
    def __init__(self) -> None:
        self._blocks: list[np.ndarray] = []
        self.size = 0

    def pack(self, embedding: Sequence[float]) -> bytes:
        try:
            vector = np.asarray(embedding, dtype=np.float32)
        except TypeError:
            raise ValueError("an embedding is not a list of numbers") from None
        if vector.ndim != 1 or not 0 < (norm := float(np.linalg.norm(vector))) < np.inf:
            raise ValueError("an embedding is empty, zero or not finite")
        return bytes((vector / norm).astype("<f2").tobytes())

    def add(self, vectors: Sequence[bytes]) -> None:
        if not vectors:
            return
        block = np.stack([np.frombuffer(vector, "<f2") for vector in vectors]).astype(np.float32)
        if self._blocks and block.shape[1] != self._blocks[0].shape[1]:
            raise ValueError("the embeddings have changed in length")
        self.size += block.nbytes
        if self._blocks and len(self._blocks[-1]) < 512:
            block = np.concatenate([self._blocks.pop(), block])
        self._blocks.append(block)

    def search(self, vector: bytes) -> dict[int, float]:
        query = np.frombuffer(vector, "<f2").astype(np.float32)
        if sum(map(len, self._blocks)) < _FEWEST_TO_JUDGE:
            return {}
        similarity = np.concatenate([block @ query for block in self._blocks])
        scores = (similarity - similarity.mean()) / (similarity.std() + 1e-4)
        if scores.max() < _RELEVANT:
            return {}
        best = np.argsort(-scores)[:_MOST_HITS]
        return {int(row): float(scores[row]) - _NOTEWORTHY for row in best if scores[row] > _NOTEWORTHY}
