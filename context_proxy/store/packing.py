"""A commit's messages in the two forms in which they are kept.

In both, the messages that a new branch repeats give way to runs. The snapshot has stubs for media, and the store has
the data.
"""

from functools import partial
from itertools import pairwise, takewhile
from typing import NamedTuple

from context_proxy.concurrency.tasks import run_sized
from context_proxy.history.conversation import Conversation
from context_proxy.history.message import Message
from context_proxy.immutable import replace
from context_proxy.store import media
from context_proxy.store.driver import Driver
from context_proxy.store.rows import Commit


class Packed(NamedTuple):
    for_snapshot: Commit
    for_store: Commit


async def pack(commit: Commit, snapshot: Conversation, store: Driver, stubber: media.Stubber) -> Packed:
    new = commit.messages
    entries = await media.stubbed(new, stubber, commit.after.protocol)
    if entries is new and not snapshot.messages.has_stubs:
        commit = await _with_runs(snapshot, commit)
        return Packed(commit, commit)
    commit = await _with_runs(snapshot, replace(commit, messages=entries))
    whole = await media.as_stored(store, snapshot, commit.messages, originals=new)
    return Packed(for_snapshot=commit, for_store=replace(commit, messages=whole))


async def _with_runs(snapshot: Conversation, commit: Commit) -> Commit:
    """The commit with runs in place of the messages that a new branch repeats.

    The reply keeps rows of its own, since a later request may name any of its items.
    """
    request, before = commit.request, commit.before
    messages = [message for message in commit.messages if isinstance(message, Message)]
    sent = list(takewhile(lambda message: not request or message.index < request.length, messages))
    if len(sent) < 2 or not before.messages or sent[0].parent == before.head:
        return commit
    if any(message.parent != previous.id for previous, message in pairwise(messages)):
        return commit  # they fork, and a message inside a run cannot be a parent
    if snapshot.is_broken:
        return commit  # stored requests and responses name these messages, and could not find them inside a run
    entries = await run_sized(
        partial(snapshot.messages.as_entries, sent, request.protocol if request else commit.after.protocol),
        json_bytes=sum(len(message.payload) for message in sent),
        messages_read=len(sent),
        messages_walked=before.messages,
    )
    entries += messages[len(sent) :]
    return replace(commit, messages=entries, after=commit.after._replace(messages=before.messages + len(entries)))
