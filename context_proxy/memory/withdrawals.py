"""Which messages of a user's memory their withdrawals cover.

A withdrawal names a message by a hash of its text, and not by its ID, which changes when an earlier message is edited
or dropped.
"""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from context_proxy.concurrency.tasks import run_sized
from context_proxy.history.conversation import conversation_of
from context_proxy.history.message import USER_ROLES, Message, MessageReader, digest
from context_proxy.recall.search import PastConversation, Pasts
from context_proxy.store.withdrawals import WHOLE, Withdrawal
from context_proxy.text import jsonio
from context_proxy.text.credentials import masked

_COVERED_BYTES = 200  # of memory


class Covered(NamedTuple):
    withdrawal: Withdrawal
    message: Message
    replies: range  # their addresses. A reply is likely to repeat what it answers, so it goes too


def withdrawal_of(message: Message, reader: MessageReader, start: int = WHOLE) -> Withdrawal:
    return Withdrawal(conversation_of(message.index), text_hash(message, reader), start)


def text_hash(message: Message, reader: MessageReader) -> bytes:
    """A memory holds no credentials, so they are masked for a message from anywhere else too."""
    return digest(jsonio.encode_text(masked(reader.text(message)).strip()))


class Coverage:
    """It is kept with a user's memory, so that a conversation is read again only when it or its withdrawals change."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[PastConversation, set[Withdrawal], list[Covered]]] = {}

    @property
    def memory_bytes(self) -> int:
        return _COVERED_BYTES * sum(len(covered) for *_, covered in self._known.values())

    async def of(self, withdrawals: Collection[Withdrawal], pasts: Pasts) -> list[Covered]:
        by_conversation: dict[int, set[Withdrawal]] = {}
        for withdrawal in withdrawals:
            if withdrawal.conversation in pasts:
                by_conversation.setdefault(withdrawal.conversation, set()).add(withdrawal)
        return [one for uid in sorted(by_conversation) for one in await self._in(pasts[uid], by_conversation[uid])]

    async def _in(self, past: PastConversation, withdrawals: set[Withdrawal]) -> list[Covered]:
        known = self._known.get(past.uid)
        if known is None or known[:2] != (past, withdrawals):
            covered = await run_sized(lambda: list(_covered(past, withdrawals)), analyses=past.messages)
            known = self._known[past.uid] = past, withdrawals, covered
        return known[2]


def _covered(past: PastConversation, withdrawals: set[Withdrawal]) -> Iterator[Covered]:
    by_hash: dict[bytes, list[Withdrawal]] = {}
    for withdrawal in sorted(withdrawals):
        by_hash.setdefault(withdrawal.text_hash, []).append(withdrawal)
    for place, message in enumerate(past.messages):
        for withdrawal in by_hash.get(text_hash(message, past.reader), ()):
            later = past.messages[place + 1 :] if message.role in USER_ROLES else ()
            replies = next((number for number, one in enumerate(later) if one.role in USER_ROLES), len(later))
            yield Covered(withdrawal, message, range(message.index + 1, message.index + 1 + replies))
