"""Cosine similarity over one conversation's embeddings, by brute force.

Vectors are scaled to unit length when they are packed, so a search is a matrix product. They are stored as 16-bit
floats to halve their size, and searched as 32-bit ones, which NumPy multiplies much faster.

Embedding models differ in what similarity counts as close, so no fixed threshold would suit them all. A passage has to
stand out from the conversation's other passages instead: its score is in standard deviations above their mean.
"""

import math
from collections.abc import Sequence

import numpy as np

_STORED_TYPE = "<f2"  # little-endian, so that a store can move between machines

# The thresholds and bounds below are round figures, and the same for every model.
_RELEVANT_DEVIATIONS = 2.0  # unless the best passage stands out this far, the search finds nothing
_HIT_DEVIATIONS = 1.0  # if it does, every passage above this is a hit
_MIN_PASSAGES = 8  # with fewer, a mean and a deviation say too little
_MAX_HITS = 100
_CERTAIN_DEVIATIONS = 2.0  # above what the best of so many passages reaches by chance

# New vectors join the last block until it has this many rows, so that adding a few does not copy them all.
_BLOCK_ROWS = 512

_EPSILON = 1e-4  # avoids a division by zero when all passages are equally similar


class CosineIndex:
    def __init__(self) -> None:
        self._blocks: list[np.ndarray] = []  # matrices with one row for each passage
        self.size = 0  # the memory it takes, in bytes

    def pack(self, embedding: Sequence[float]) -> bytes:
        """A provider's embedding in the form that is stored, added and searched for. Raises ValueError if unusable."""
        try:
            vector = np.asarray(embedding, dtype=np.float32)
        except TypeError:
            raise ValueError("an embedding is not a list of numbers") from None
        norm = float(np.linalg.norm(vector))
        if vector.ndim != 1 or not 0 < norm < np.inf:
            raise ValueError("an embedding is empty, zero or not finite")
        return bytes((vector / norm).astype(_STORED_TYPE).tobytes())

    def add(self, vectors: Sequence[bytes]) -> None:
        """Index these packed vectors as the next rows."""
        if not vectors:
            return
        block = np.stack([np.frombuffer(vector, _STORED_TYPE) for vector in vectors]).astype(np.float32)
        if self._blocks and block.shape[1] != self._blocks[0].shape[1]:
            raise ValueError("the embeddings have changed in length")
        self.size += block.nbytes
        if self._blocks and len(self._blocks[-1]) < _BLOCK_ROWS:
            block = np.concatenate([self._blocks.pop(), block])
        self._blocks.append(block)

    def search(self, vector: bytes) -> dict[int, float]:
        """The rows closest to a packed vector, each with how far it is above the threshold for a hit."""
        query = np.frombuffer(vector, _STORED_TYPE).astype(np.float32)
        if sum(map(len, self._blocks)) < _MIN_PASSAGES:
            return {}
        similarity = np.concatenate([block @ query for block in self._blocks])
        scores = (similarity - similarity.mean()) / (similarity.std() + _EPSILON)
        if scores.max() < _RELEVANT_DEVIATIONS:
            return {}
        best = np.argsort(-scores)[:_MAX_HITS]
        return {int(row): float(scores[row]) - _HIT_DEVIATIONS for row in best if scores[row] > _HIT_DEVIATIONS}

    def match(self, score: float) -> float:
        """How sure a hit with this score is, from 0 to 1. The more passages there are, the more stand out by chance."""
        by_chance = math.sqrt(2 * math.log(max(sum(map(len, self._blocks)), 1)))
        return min(max((score + _HIT_DEVIATIONS - by_chance) / _CERTAIN_DEVIATIONS, 0), 1)
