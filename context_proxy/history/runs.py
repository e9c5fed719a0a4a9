"""Messages that a branch repeats from other branches.

An edit gives every later message a new ID, though not a new text. A client that rewrites an early message at each turn
would have its whole history stored again each time. So such messages are logged as a `Run`, which names the entries
that hold their text. Their IDs are worked out again when the branch is needed.
"""

import zlib
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from context_proxy.text import jsonio


class Run(NamedTuple):
    """Consecutive messages of one path, each equal to an earlier entry of the log but for its place."""

    parent: bytes  # of its first message
    start: int  # the index of that message
    first: bytes  # the IDs of its first and last message
    last: bytes
    protocol: str
    sources: bytes  # as `pack_positions` gives them


def pack_positions(positions: Sequence[int]) -> bytes:
    """Each as a step from the one before. Turns are much alike, so thousands of steps deflate to a few dozen bytes."""
    return zlib.compress(jsonio.dumps([after - before for before, after in pairwise([0, *positions])]))


def unpack_positions(packed: bytes) -> list[int]:
    return list(accumulate(jsonio.loads(zlib.decompress(packed))))
