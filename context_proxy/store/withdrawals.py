"""What has been withdrawn from a user's memory. A row goes with the conversation that holds its message."""

from collections.abc import Sequence
from typing import NamedTuple

from context_proxy.history.conversation import ConversationKey
from context_proxy.store.driver import BY_KEY, Access, Query, Script, operation

WHOLE = -1  # the `start` of a message that is withdrawn with all of its statements


class Withdrawal(NamedTuple):
    """Any row keeps its message, and the reply to that, from being recalled."""

    conversation: int  # its `uid`
    text_hash: bytes  # see memory/withdrawals.py
    start: int = WHOLE  # of one statement, in the message's plain text


@operation(Access.READ, light=True)
def read_withdrawals(tenant: str, user: str) -> Script[frozenset[Withdrawal]]:
    sql = "SELECT conversation, text_hash, start FROM cp_withdrawals WHERE tenant = ? AND end_user = ?"
    rows = yield Query(sql, (tenant, user))
    return frozenset(Withdrawal(uid, bytes(text_hash), start) for uid, text_hash, start in rows)


@operation(Access.WRITE)
def withdraw(withdrawals: Sequence[Withdrawal], own: ConversationKey | None = None) -> Script[None]:
    """A `conversation` of 0 is that of `own`. One that has been deleted meanwhile is passed over."""
    for uid in {one.conversation for one in withdrawals}:
        condition, arguments = ("uid = ?", (uid,)) if uid else (BY_KEY, own)
        # The update changes nothing. It locks the row, so that a delete comes wholly before or after the insert.
        sql = f"UPDATE cp_conversations SET habit = habit WHERE {condition} AND end_user IS NOT NULL"
        for found in (yield Query(f"{sql} RETURNING uid, tenant, end_user", arguments or ())):
            yield Query(
                """INSERT INTO cp_withdrawals (conversation, tenant, end_user, text_hash, start) VALUES (?, ?, ?, ?, ?)
                ON CONFLICT DO NOTHING""",
                [(*found, one.text_hash, one.start) for one in withdrawals if one.conversation == uid],
                many=True,
            )


@operation(Access.WRITE)
def restore(withdrawals: Sequence[Withdrawal]) -> Script[None]:
    yield Query(
        "DELETE FROM cp_withdrawals WHERE conversation = ? AND text_hash = ? AND start = ?", withdrawals, many=True
    )
