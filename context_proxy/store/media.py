"""Keeps the data of pictures, recordings and files in the store, and fetches it for whatever needs it whole.

A snapshot's messages have stubs in its place: see history/stubs.py. Rows with much media are read a few at a time, so
loading a conversation never holds all of it.
"""

from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial
from typing import TypeGuard, TypeVar

from context_proxy.concurrency.threads import run_sized
from context_proxy.errors import StoreError
from context_proxy.history.conversation import Conversation
from context_proxy.history.messages import Message
from context_proxy.history.stubs import LARGE_PAYLOAD_BYTES, all_strings, map_strings, read_stub, whole_hash
from context_proxy.history.tree import Entry
from context_proxy.immutable import replace
from context_proxy.store.logs import UNREAD_PAYLOAD
from context_proxy.store.scripts import Access, Driver, Query, Script, marks
from context_proxy.text import jsonio

T = TypeVar("T")
Stubber = Callable[[Message, str], Message]  # it is also given the message's likeliest protocol

_ROWS_AT_ONCE = 8
_PASSES = 4  # stubbing a message takes about as long as parsing it so many times


async def stubbed(entries: Sequence[Entry], stubber: Stubber, protocol: str) -> Sequence[Entry]:
    def needs_stubs(entry: Entry) -> TypeGuard[Message]:
        return _has_media(entry) and len(entry.payload) > LARGE_PAYLOAD_BYTES and whole_hash(entry.payload) is None

    size = sum(len(entry.payload) for entry in entries if needs_stubs(entry))
    if not size:
        return entries
    return await run_sized(
        lambda: [stubber(entry, protocol) if needs_stubs(entry) else entry for entry in entries],
        json_bytes=_PASSES * size,
    )


async def loaded(
    store: Driver, uid: int, entries: Sequence[Entry], *, first_seq: int, stubber: Stubber, protocol: str
) -> Sequence[Entry] | None:
    """The entries with the payloads that `MESSAGES_BUT_MEDIA` left out. None if the conversation has gone."""
    unread = {
        seq: entry
        for seq, entry in enumerate(entries, first_seq)
        if _has_media(entry) and entry.payload == UNREAD_PAYLOAD
    }
    if not unread:
        return entries
    complete = list(entries)
    async for payloads in _payloads(store, uid, list(unread)):
        whole = [replace(unread.pop(seq), payload=data, fingerprint=hash(data)) for seq, data in payloads.items()]
        for seq, entry in zip(payloads, await stubbed(whole, stubber, protocol), strict=True):
            complete[seq - first_seq] = entry
    return None if unread else complete


async def filled(store: Driver, conversation: Conversation, value: T) -> T:
    """A JSON value that was made from this snapshot's messages, with the data in the place of each stub."""
    tree, uid = conversation.messages, conversation.state.uid
    if not tree.has_stubs or uid is None:
        return value
    walk = partial(run_sized, messages_walked=4 * conversation.state.messages)
    wanted = await walk(lambda: {stub.payload_hash for stub in map(read_stub, all_strings(value)) if stub})
    if not wanted:
        return value

    strings: dict[int, list[str]] = {}
    async for payloads in _payloads(store, uid, sorted(map(tree.position_of_whole, wanted))):
        for payload in payloads.values():
            strings |= await run_sized(partial(_strings_by_hash, payload), json_bytes=len(payload))
    if not wanted <= strings.keys():
        raise StoreError("it no longer has this conversation's media")

    def fill(text: str) -> str:
        stub = read_stub(text)
        return strings[stub.payload_hash][stub.place] if stub else text

    whole: T = await walk(lambda: map_strings(value, fill))
    return whole


async def as_stored(
    store: Driver, conversation: Conversation, entries: Sequence[Entry], originals: Sequence[Entry]
) -> list[Entry]:
    """The entries with no stubs. `originals` are the same messages before `stubbed`, so most need no fetching."""
    by_id = {entry.id: entry for entry in originals if _has_media(entry)}
    whole = [by_id[entry.id] if _has_media(entry) else entry for entry in entries]
    for place, entry in enumerate(whole):
        if _has_media(entry) and whole_hash(entry.payload) is not None:
            whole[place] = replace(entry, payload=jsonio.dumps(await filled(store, conversation, entry.item())))
    return whole


def _has_media(entry: Entry) -> TypeGuard[Message]:
    return isinstance(entry, Message) and entry.estimated_tokens > 0


def _strings_by_hash(payload: bytes) -> dict[int, list[str]]:
    return {hash(payload): all_strings(jsonio.loads(payload))}


async def _payloads(store: Driver, uid: int, seqs: Sequence[int]) -> AsyncIterator[dict[int, bytes]]:
    for start in range(0, len(seqs), _ROWS_AT_ONCE):
        yield await store.run(partial(_read_payloads, uid, seqs[start : start + _ROWS_AT_ONCE]), Access.READ)


def _read_payloads(uid: int, seqs: Sequence[int]) -> Script[dict[int, bytes]]:
    sql = f"SELECT seq, payload FROM cp_messages WHERE conversation = ? AND seq IN ({marks(len(seqs))})"
    return {seq: bytes(payload) for seq, payload in (yield Query(sql, (uid, *seqs)))}
