"""The end users who have written in each conversation, and those who were erased lately.

A user is entered as a conversation's writer before any work is done for them. Erasing them deletes the conversation's
row, so from then on that work can store nothing. A request that had arrived but was not yet entered would escape. So an
erasure leaves its time behind, under a hash, and a request that is older than that is not entered. Somebody who is new
to a conversation that others wrote in is entered only once they are answered, and nothing of theirs is stored before.

No two clocks are compared. The store says how old the erasure is, and the process how old its request is.
"""

import time
from collections.abc import Sequence
from typing import NamedTuple

from context_proxy.history.conversation import ConversationKey
from context_proxy.history.message import digest
from context_proxy.store.driver import Access, Query, Script, delete_where, operation
from context_proxy.text import jsonio

HASHED = "hash-"  # the start of a user's ID that is stored as its hash
WRITTEN_BY = "uid IN (SELECT conversation FROM cp_writers WHERE end_user = ?)"  # a condition on conversations
_ERASURE_SECONDS = 86_400  # it has to outlast any upload, and any wait for an earlier turn
_MOST_READINGS = 8


class User(NamedTuple):
    id: str  # as it is stored and compared
    as_sent: str | None = None  # where `id` is a hash of it


class Writer(NamedTuple):
    """The user of one request."""

    user: User
    arrived: float  # by `time.monotonic`, before the body was read


@operation(Access.WRITE, light=True)
def add_writer(key: ConversationKey, writer: Writer, time: float, *, shares: bool) -> Script[int | None]:
    """Note that a user is about to write in a conversation, which is made empty if there is none.

    Returns its `uid`, or None if the user has been erased since the request arrived. One that is another user's is
    left as it is, unless the writer `shares` it.
    """
    if not (yield from may_enter(key.tenant, writer)):
        return None
    [(uid, owner)] = yield Query(
        """INSERT INTO cp_conversations (tenant, name, scope, created, updated) VALUES (?, ?, ?, ?, ?)
        ON CONFLICT (tenant, name, scope) DO UPDATE SET created = cp_conversations.created
        RETURNING uid, end_user""",
        (*key, time, time),
    )
    if shares or owner is None:
        yield from enter(uid, [writer.user])
    return int(uid)


@operation(Access.READ, light=True)
def has_written(uid: int, user: str) -> Script[bool]:
    return bool((yield Query("SELECT 1 FROM cp_writers WHERE conversation = ? AND end_user = ?", (uid, user))))


@operation(Access.READ, light=True)
def is_erased(tenant: str, writer: Writer) -> Script[bool]:
    return (yield from _is_erased(tenant, writer))


@operation(Access.READ)
def read_writers(uid: int) -> Script[list[str]]:
    """Their IDs, as the application sent them."""
    rows = yield Query("SELECT end_user, as_sent FROM cp_writers WHERE conversation = ? ORDER BY end_user", (uid,))
    return [jsonio.decode_text(as_sent) if as_sent else str(user) for user, as_sent in rows]


@operation(Access.READ)
def read_tenants(user: str) -> Script[list[str]]:
    rows = yield Query(f"SELECT DISTINCT tenant FROM cp_conversations WHERE {WRITTEN_BY}", (user,))
    return [str(tenant) for (tenant,) in rows]


def enter(uid: int, users: Sequence[User]) -> Script[None]:
    """The first user of all becomes the conversation's own."""
    for user in users:
        as_sent = None if user.as_sent is None else jsonio.encode_text(user.as_sent)
        is_new = yield Query(
            """INSERT INTO cp_writers (conversation, end_user, as_sent) VALUES (?, ?, ?)
            ON CONFLICT DO NOTHING RETURNING conversation""",
            (uid, user.id, as_sent),
        )
        if is_new:
            yield Query(
                """UPDATE cp_conversations SET end_user = COALESCE(end_user, ?),
                shared = CASE WHEN end_user IS NULL THEN 0 ELSE 1 END WHERE uid = ?""",
                (user.id, uid),
            )


def may_enter(tenant: str, writer: Writer) -> Script[bool]:
    """The answer holds until the transaction ends."""
    yield from _lock(writer.user.id)
    return not (yield from _is_erased(tenant, writer))


def _is_erased(tenant: str, writer: Writer) -> Script[bool]:
    """Whether the user was erased after the request arrived.

    The store reads its clock at some moment between the question and the answer. If the result depends on which moment,
    it is asked again, since a busy machine is seldom slow twice. What stays in doubt counts as erased.
    """
    subjects = _subject(tenant, writer.user.id), _subject(None, writer.user.id)
    for _ in range(_MOST_READINGS):
        asked = time.monotonic()
        [(age,)] = yield Query("SELECT $NOW - MAX(erased) FROM cp_erasures WHERE subject IN (?, ?)", subjects)
        if age is None or time.monotonic() - age < writer.arrived:
            return False
        if asked - age > writer.arrived:
            break
    return True


@operation(Access.ERASE)
def erase_user(tenant: str | None, user: str) -> Script[list[ConversationKey]]:
    """Delete every conversation in which the user has written, or has begun to. With no tenant, in every one."""
    yield from record_erasure(tenant, user)
    return (yield from delete_where(f"tenant = COALESCE(?, tenant) AND {WRITTEN_BY}", (tenant, user)))


def record_erasure(tenant: str | None, user: str) -> Script[None]:
    """A tenant of None stands for every tenant."""
    yield from _lock(user)
    yield Query(
        """INSERT INTO cp_erasures (subject, erased) VALUES (?, $NOW)
        ON CONFLICT (subject) DO UPDATE SET erased = excluded.erased""",
        (_subject(tenant, user),),
    )


def expire_erasures() -> Script[None]:
    yield Query("DELETE FROM cp_erasures WHERE erased < $NOW - ?", (_ERASURE_SECONDS,))


def _lock(user: str) -> Script[None]:
    """Entering a user and erasing them take turns. Otherwise each could miss the other's uncommitted row."""
    yield Query("SELECT $LOCK(?)", (_subject(None, user),))


def _subject(tenant: str | None, user: str) -> int:
    return int.from_bytes(digest(jsonio.dumps([tenant, user]))[:8], signed=True)
