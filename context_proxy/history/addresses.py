"""One number for a message of any of a user's conversations.

A message of the turn's own conversation is addressed by its index. One of another conversation has that conversation's
`uid` in the bits above. So neighbours stay neighbours, and whatever works with indexes works with addresses.
Checkpoints and exchanges store them, which makes the layout part of the store's format.
"""

from typing import NamedTuple

_INDEX_BITS = 24
END = 2**62  # above every address


class QuotedUpTo(NamedTuple):
    """The last message that is quoted from another conversation. Its ID fixes all those before it."""

    address: int
    id: bytes


def address(uid: int, index: int) -> int:
    return uid << _INDEX_BITS | index


def conversation_of(message: int) -> int:
    """Its `uid`, or 0 for the turn's own conversation."""
    return message >> _INDEX_BITS


def index_of(message: int) -> int:
    return message & (1 << _INDEX_BITS) - 1
