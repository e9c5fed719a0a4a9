"""Keeps the data of pictures, recordings and files in the store, and fetches it for whatever needs it whole.

A snapshot's messages have handles in its place: see `MediaHandle`. Rows with much media are read a few at a time, so
loading a conversation never holds all of it. What is fetched for a request counts as in flight.
"""

from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from functools import partial
from typing import TypeGuard, TypeVar

from context_proxy.concurrency import in_flight
from context_proxy.concurrency.tasks import run_sized
from context_proxy.errors import StoreError
from context_proxy.history.conversation import Conversation
from context_proxy.history.message import (
    LARGE_PAYLOAD_BYTES,
    MediaHandle,
    Message,
    read_handle,
    split_at_handles,
    whole_hash,
)
from context_proxy.history.tree import Entry
from context_proxy.immutable import replace
from context_proxy.store.driver import Access, Query, Script, Store, batches, marks
from context_proxy.store.turns import UNREAD_PAYLOAD
from context_proxy.text import jsonio
from context_proxy.text.jsonio import all_strings, map_strings

T = TypeVar("T")
AddHandles = Callable[[Message, str], Message]  # it is also given the message's likeliest protocol
_BYTES_AT_ONCE = 4 * 2**20  # or one row


async def entries_with_handles(entries: Sequence[Entry], add_handles: AddHandles, protocol: str) -> Sequence[Entry]:
    def needs_handles(entry: Entry) -> TypeGuard[Message]:
        return _has_media(entry) and len(entry.payload) > LARGE_PAYLOAD_BYTES and whole_hash(entry.payload) is None

    large = list(filter(needs_handles, entries))
    if not large:
        return entries
    return await run_sized(
        lambda: [add_handles(entry, protocol) if needs_handles(entry) else entry for entry in entries], parses=large
    )


async def loaded(
    store: Store, uid: int, entries: Sequence[Entry], *, first_seq: int, add_handles: AddHandles, protocol: str
) -> Sequence[Entry] | None:
    """The entries with the payloads that `read_changes` left unread. None if the conversation has gone."""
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
        for seq, entry in zip(payloads, await entries_with_handles(whole, add_handles, protocol), strict=True):
            complete[seq - first_seq] = entry
    return None if unread else complete


async def filled(store: Store, conversation: Conversation, value: T, *, is_held: bool = False) -> T:
    """A JSON value that was made from this snapshot's messages, with the data in the place of each handle.

    With `is_held`, the caller has counted that data as in flight.
    """
    tree, uid = conversation.messages, conversation.state.uid
    if not tree.has_handles or uid is None:
        return value
    walk = partial(run_sized, parses=range(conversation.state.messages))
    handles = await walk(lambda: list(filter(None, map(read_handle, all_strings(value)))))
    if not handles:
        return value
    if not is_held:
        size = sum(handle.length for handle in handles)  # a picture that is there twice is written out twice
        in_flight.check_size(size, "the stored pictures and files that it needs")
        await in_flight.hold("media", size)
    data = await _data_of(store, conversation, handles)

    def fill(text: str) -> str:
        handle = read_handle(text)
        return data[handle] if handle else text

    whole: T = await walk(lambda: map_strings(value, fill))
    return whole


async def written(store: Store, conversation: Conversation, value: object, size: int) -> AsyncIterator[bytes]:
    """The JSON of what `filled` would give, with one message's media at a time. `size` is about that of the value."""
    texts, handles = await run_sized(lambda: split_at_handles(jsonio.dumps(value)), parses=size)
    by_message: dict[int, set[MediaHandle]] = {}
    for handle in handles:
        by_message.setdefault(handle.payload_hash, set()).add(handle)
    await in_flight.hold("media", max((sum(one.length for one in own) for own in by_message.values()), default=0))
    data: dict[MediaHandle, str] = {}
    for text, handle in zip(texts, handles, strict=False):
        if handle not in data:
            data.clear()
            data = await _data_of(store, conversation, by_message[handle.payload_hash])
        yield text + await run_sized(partial(jsonio.dumps, data[handle]), parses=handle.length)
    yield texts[-1]


async def as_stored(
    store: Store, conversation: Conversation, entries: Sequence[Entry], originals: Sequence[Entry]
) -> list[Entry]:
    """The entries with no handles. `originals` are the same messages while whole, so most need no fetching."""
    by_id = {entry.id: entry for entry in originals if _has_media(entry)}
    whole = [by_id[entry.id] if _has_media(entry) else entry for entry in entries]
    for place, entry in enumerate(whole):
        if _has_media(entry) and whole_hash(entry.payload) is not None:
            whole[place] = replace(entry, payload=jsonio.dumps(await filled(store, conversation, entry.item())))
    return whole


def _has_media(entry: Entry) -> TypeGuard[Message]:
    return isinstance(entry, Message) and entry.estimated_tokens > 0


async def _data_of(store: Store, conversation: Conversation, handles: Iterable[MediaHandle]) -> dict[MediaHandle, str]:
    wanted: dict[int, list[MediaHandle]] = {}
    for handle in handles:
        wanted.setdefault(handle.payload_hash, []).append(handle)

    def take(payload: bytes) -> dict[MediaHandle, str]:
        own = wanted.pop(hash(payload), ())
        strings = all_strings(jsonio.loads(payload)) if own else []
        return {handle: strings[handle.place] for handle in own}

    data: dict[MediaHandle, str] = {}
    seqs = sorted(map(conversation.messages.position_of_whole, wanted))
    async for payloads in _payloads(store, conversation.state.uid or 0, seqs):
        for payload in payloads.values():
            data |= await run_sized(partial(take, payload), parses=payload)
    if wanted:
        raise StoreError("it no longer has this conversation's media")
    return data


async def _payloads(store: Store, uid: int, seqs: Sequence[int]) -> AsyncIterator[dict[int, bytes]]:
    for batch in batches(seqs):
        for group in await store.run(partial(_group_by_size, uid, batch), Access.READ):
            yield await store.run(partial(_read_payloads, uid, group), Access.READ)


def _group_by_size(uid: int, seqs: Sequence[int]) -> Script[list[list[int]]]:
    sql = f"SELECT seq, length(payload) FROM cp_messages WHERE conversation = ? AND seq IN ({marks(len(seqs))})"
    groups: list[list[int]] = []
    left = 0
    for seq, size in (yield Query(sql, (uid, *seqs))):
        if size > left or not groups:
            groups.append([])
            left = _BYTES_AT_ONCE
        groups[-1].append(seq)
        left -= size
    return groups


def _read_payloads(uid: int, seqs: Sequence[int]) -> Script[dict[int, bytes]]:
    sql = f"SELECT seq, payload FROM cp_messages WHERE conversation = ? AND seq IN ({marks(len(seqs))})"
    return {seq: bytes(payload) for seq, payload in (yield Query(sql, (uid, *seqs)))}
