"""Exports a conversation, or all that is stored of a user, as JSON, and imports it again.

A whole export is the plain one, whose `messages` are the newest branch, with more fields. In `branches`, the first
entry stands for that branch. Each other one begins with the first `start` messages of the earlier entry `parent`, and
has only its own `messages`. `compactions` are the places where a client's own summary replaced what came before.
"""

import time
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from enum import Enum, auto
from functools import partial
from itertools import accumulate
from typing import NamedTuple

from context_proxy.archive.conversations import LARGEST_UID, snapshot_of, tenant_of
from context_proxy.archive.damage import damage_field, newest_remains
from context_proxy.concurrency import in_flight
from context_proxy.concurrency.tasks import run_heavy
from context_proxy.engine.commit import Addition
from context_proxy.engine.identity import Ownership, user_named
from context_proxy.errors import ProxyError, invalid
from context_proxy.history.anchors import of_user
from context_proxy.history.conversation import MADE, Conversation, ConversationKey, SystemPrompt, looks_generated
from context_proxy.history.message import CountTokens, Message, MessageReader, Path, Role, contains, message_id, root_id
from context_proxy.history.tree import LARGEST_OFFSET, summary_id
from context_proxy.immutable import replace
from context_proxy.memory.withdrawals import text_hash, withdrawal_of
from context_proxy.protocols import ADAPTERS
from context_proxy.protocols.base import ProtocolAdapter, Request
from context_proxy.settings.schema import Route, RouteTable
from context_proxy.size_limits import check_name
from context_proxy.store import media
from context_proxy.store.cache import ConversationCache
from context_proxy.store.conversations import Overview, list_overviews
from context_proxy.store.driver import Store
from context_proxy.store.users import read_writers
from context_proxy.store.withdrawals import WHOLE, Withdrawal, read_withdrawals, withdraw
from context_proxy.text import jsonio
from context_proxy.text.credentials import masked
from context_proxy.text.jsonio import Object, as_count, as_objects, as_text

_PROTOCOL_BY_ROOT = {root_id(protocol): protocol for protocol in ADAPTERS}


class Exporter:
    def __init__(self, store: Store, cache: ConversationCache) -> None:
        self._store = store
        self._cache = cache

    async def export(self, overview: Overview, *, all_branches: bool = False) -> tuple[list[str], AsyncIterator[bytes]]:
        """What it has lost, and one JSON document."""
        return await self._export(overview, await snapshot_of(self._cache, overview), all_branches=all_branches)

    async def _export(
        self, overview: Overview, conversation: Conversation, *, all_branches: bool
    ) -> tuple[list[str], AsyncIterator[bytes]]:
        newest = await newest_remains(self._store, overview, conversation)
        items, size = await _parsed(newest.messages, besides=len(conversation.system_prompt.payload))
        adapter = ADAPTERS[conversation.state.protocol or overview.protocol]
        document = adapter.export(await run_heavy(conversation.system_prompt.messages), items)
        document |= await damage_field(self._store, overview, conversation, newest)
        damage = document.get("damage", [])
        if not all_branches:
            return damage, media.written(self._store, conversation, document, size)
        writers = await read_writers(self._store, overview.uid) if overview.is_shared else []
        whole = {
            "id": overview.name,
            "tenant": overview.tenant,
            "user": overview.user,
            "shared": bool(overview.is_shared),
            "other_users": [user for user in writers if user != overview.user],
            **document,
            "summaries": [summary.text for summary in conversation.summaries],
            "notes": [note.text for note in conversation.notes],
            **({"space": conversation.state.space} if conversation.state.space else {}),
            **await self._withdrawn(overview, conversation),
        }
        return damage, self._with_branches(conversation, media.written(self._store, conversation, whole, size))

    async def _withdrawn(self, overview: Overview, conversation: Conversation) -> Object:
        """By the index of a message of the newest branch, and the start of a statement in it, or -1 for all of it."""
        user = conversation.state.user
        rows = await read_withdrawals(self._store, overview.tenant, user) if user else frozenset()
        own = [row for row in rows if row.conversation == overview.uid]
        if not own:
            return {}
        reader = MessageReader(conversation.state.protocol, ADAPTERS[conversation.state.protocol].read, len)
        places = await run_heavy(lambda: {text_hash(one, reader): one.index for one in conversation.branch})
        listed = sorted((places[row.text_hash], row.start) for row in own if row.text_hash in places)
        return {"withdrawn": [{"message": index, "start": start} for index, start in listed]} if listed else {}

    async def _with_branches(self, conversation: Conversation, document: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        """A branch at a time, since a text that is stored once may be on any number of them."""
        last = await anext(document)
        async for chunk in document:
            yield last
            last = chunk
        yield last.removesuffix(b"}") + b',"branches":['
        branches, comma = _describe_branches(conversation), b""
        while described := await run_heavy(partial(next, branches, None)):
            branch, own = described
            items, size = await _parsed(own)
            if comma:
                branch["messages"] = items
                yield comma
            async for chunk in media.written(self._store, conversation, branch, size):
                yield chunk
            comma = b","
        yield b"]}"

    async def export_user(self, tenant: str | None, user: str) -> tuple[int, AsyncIterator[bytes]]:
        """The number of conversations, and one JSON document, a conversation at a time. Shared ones are only named."""
        stored_as = user_named(user).id
        tenant = await tenant_of(self._store, tenant, stored_as)
        found = await list_overviews(self._store, tenant=tenant, user=stored_as, limit=LARGEST_UID) if tenant else []

        async def chunks() -> AsyncIterator[bytes]:
            # It goes with the first conversation, so that a lack of room for that is an error with a status.
            opening = b'{"user":%b,"tenant":%b,"conversations":[' % (jsonio.dumps(user), jsonio.dumps(tenant))
            shared, comma = [], b""
            for overview in found:
                # A slow reader leaves time for a delete, or for a second user, so the snapshot decides.
                conversation = (await self._cache.open(overview.key)).snapshot
                if conversation.state.uid != overview.uid:
                    continue
                if conversation.state.is_shared or overview.is_shared:
                    shared.append(overview.name)
                elif conversation.state.messages:  # an empty one has nothing to give, and could not be imported
                    _, document = await self._export(overview, conversation, all_branches=True)
                    yield opening + comma + await anext(document)
                    opening, comma = b"", b","
                    async for chunk in document:
                        yield chunk
            yield opening + b'],"shared":%b}' % jsonio.dumps(shared)

        return sum(not overview.is_shared for overview in found), chunks()


async def _parsed(messages: Sequence[Message], besides: int = 0) -> tuple[list[Object], int]:
    """Their items, and the bytes that now count as in flight."""
    size = besides + sum(len(message.payload) for message in messages)
    await in_flight.hold("text", size)
    return await run_heavy(lambda: [message.item() for message in messages]), size


def protocol_of(path: Path, conversation: Conversation) -> str:
    return _PROTOCOL_BY_ROOT[path[0].parent] if path else conversation.state.protocol


def branch_ends(conversation: Conversation) -> list[bytes]:
    """That of the newest branch, and then the others, oldest first."""
    head = conversation.state.head
    return [head, *(end for end in conversation.messages.ends() if end != head)]


def _describe_branches(conversation: Conversation) -> Iterator[tuple[Object, Path]]:
    """Each with the messages that it has to list. Those of the newest are elsewhere in an export."""
    first_held_by: dict[bytes, int] = {}  # by message
    for number, end in enumerate(branch_ends(conversation)):
        path = conversation.path_to(end)
        own = [message for message in path if message.id not in first_held_by]
        start = len(path) - len(own)
        branch: Object = {"protocol": protocol_of(path, conversation)}
        if start:
            branch |= {"parent": first_held_by[path[start - 1].id], "start": start}
        seams = [seam for seam in conversation.seams if seam.summary.index >= start and contains(path, seam.summary)]
        if seams:
            branch["compactions"] = [{"start": seam.start, "summary": seam.summary.index} for seam in seams]
        first_held_by.update((message.id, number) for message in own)
        yield branch, own if number else ()


class Likeness(Enum):
    """How a history that is imported stands to the one under its ID, so that a file can be imported again."""

    NEW = auto()  # nothing is stored
    STORED = auto()  # all of it is
    CHANGED = auto()  # it opens as an earlier import does, and that one has not been continued through the proxy
    OTHER = auto()


class Importer:
    """Stores a history that comes from a file, with no request to a model."""

    def __init__(self, store: Store, cache: ConversationCache, count: CountTokens) -> None:
        self._store = store
        self._cache = cache
        self._count = count
        self._ownership = Ownership(store, cache, RouteTable(()))

    async def key_of(self, tenant: str, name: str, users: Sequence[str], *, shared: bool) -> ConversationKey:
        """Where those users' requests will look for it."""
        check_name("id", name)
        check_name("tenant", tenant)
        user, route = user_named(users[0]).id if users else None, Route(name="import", shared_conversations=shared)
        key = (await self._ownership.find(tenant, name, user, route)).key
        is_new = not (await self._cache.open(key)).snapshot.state.messages
        return ConversationKey(tenant, name, MADE) if is_new and looks_generated(name) else key

    async def add(
        self,
        key: ConversationKey,
        adapter: ProtocolAdapter,
        request: Request,
        *,
        users: Sequence[str] = (),
        branches: object = None,
        space: str = "",
        withdrawn: object = None,
        title: str = "",
        times: Sequence[float] = (),
        updates: bool = False,
    ) -> int:
        """Import a history as a new conversation, with any other `branches` of a whole export. Returns their number.

        `times` are those of its items. If it `updates` an earlier import, it becomes the newest branch of that.
        """
        conversation = await self._cache.open(key)
        if conversation.snapshot.state.messages and not updates:
            raise ProxyError(409, "conversation_exists", f"There is already a conversation {key.name!r}.")
        if not request.items and not branches:
            raise invalid("messages", "holds only system messages")
        described = [{"protocol": adapter.name}] if branches is None else branches
        newest, *others = await run_heavy(lambda: _read_branches(described, request, adapter.field, self._count))
        writers = [user_named(user) for user in users]
        user = writers[0].id if writers else None
        is_made = key.scope == MADE
        replies = [message.id for message in newest.path if is_made and message.role is Role.ASSISTANT]
        writes = []
        for branch in (newest, *others):
            addition = Addition(
                reader=branch.reader,
                path=branch.path,
                system_prompt=SystemPrompt.of(request.system_messages),
                time=time.time(),
                found_by_content=is_made,
                route="",
                user=user,
                space=space and check_name("space", space),
                anchors=[of_user(reply, user) for reply in replies] if branch is newest else (),
                becomes_head=branch is newest,
                title=masked(title),
                message_times={message.id: said for message, said in zip(newest.path, times, strict=False)},
            )
            writes.append(addition.update_for)
        if not await conversation.commit_all(writes, writers):
            raise ProxyError(409, "conversation_exists", f"The conversation {key.name!r} has just been written to.")
        if rows := list(_read_withdrawals(withdrawn, newest)):
            await withdraw(self._store, rows, key)
        return len(others)

    async def compare(
        self, key: ConversationKey, adapter: ProtocolAdapter, request: Request, users: Sequence[str]
    ) -> Likeness:
        stored = (await self._cache.open(key)).snapshot
        writers = [user_named(user).id for user in users]
        return await run_heavy(lambda: _likeness(stored, adapter, request.items, writers))


def _likeness(
    stored: Conversation, adapter: ProtocolAdapter, items: Sequence[Object], users: Sequence[str]
) -> Likeness:
    state = stored.state
    if not state.messages:
        return Likeness.NEW
    if state.user != next(iter(users), None):
        return Likeness.OTHER
    ids = list(accumulate(map(adapter.read, items), message_id, initial=root_id(adapter.name)))[1:]
    if ids[-1] in stored.messages or any(message.id == ids[-1] for message in stored.branch):  # it may be inside a run
        return Likeness.STORED
    if ids[0] in stored.messages and not state.requests and not state.is_managed:
        return Likeness.CHANGED
    return Likeness.OTHER


class _Branch(NamedTuple):
    reader: MessageReader
    path: Path


class _Own(NamedTuple):
    """A branch's own messages, and where they stand in the document."""

    items: object
    field: str
    offset: int


def _read_withdrawals(listed: object, newest: _Branch) -> Iterator[Withdrawal]:
    for entry in as_objects(listed):
        index, start = as_count(entry.get("message")), as_count(entry.get("start"))
        if index is not None and index < len(newest.path):
            message = newest.path[index]
            yield withdrawal_of(message, newest.reader, WHOLE if start is None else min(start, len(message.payload)))


def _read_branches(described: object, newest: Request, field: str, count: CountTokens) -> list[_Branch]:
    """The newest comes first, and has its messages in `field`. Raises ProxyError, naming what is at fault."""
    entries = as_objects(described)
    if not entries or entries != described:
        raise invalid("branches", "must be a list of objects")
    branches: list[_Branch] = []
    for number, entry in enumerate(entries):
        own = _Own(entry.get("messages"), f"branches[{number}].messages", offset=0)
        if number == 0:
            own = _Own(newest.items, field, newest.offset)
        try:
            branches.append(_read_branch(entry, own, branches, count))
        except ValueError as error:
            raise invalid(f"branches[{number}]", f"is not valid: {error}") from None
    return branches


def _read_branch(entry: Object, own: _Own, earlier: list[_Branch], count: CountTokens) -> _Branch:
    adapter = ADAPTERS.get(as_text(entry.get("protocol")))
    if adapter is None:
        raise ValueError(f"its protocol must be one of {', '.join(ADAPTERS)}")
    if as_objects(own.items) != own.items:
        raise ValueError("its messages must be a list of objects")
    reader = MessageReader(adapter.name, adapter.read, count)
    path = _shared_start(entry, reader, earlier)
    starts = {as_count(one.get("summary")): as_count(one.get("start")) for one in as_objects(entry.get("compactions"))}
    for place, item in enumerate(as_objects(own.items), own.offset):
        try:
            jsonio.check_depth(item)
            message = reader.new_message(path, item, reader.read(item))
        except ValueError as error:
            raise invalid(f"{own.field}[{place}]", f"is not a valid message: {error}") from None
        path.append(_at_any_seam(message, starts))
    return _Branch(reader, tuple(path))


def _shared_start(entry: Object, reader: MessageReader, earlier: list[_Branch]) -> list[Message]:
    if "parent" not in entry:
        return []
    parent, start = as_count(entry["parent"]), as_count(entry.get("start"))
    if parent is None or parent >= len(earlier) or earlier[parent].reader.protocol != reader.protocol:
        raise ValueError("its parent must be an earlier branch of the same protocol")
    if start is None or start > len(earlier[parent].path):
        raise ValueError("its start must lie within its parent")
    return list(earlier[parent].path[:start])


def _at_any_seam(message: Message, starts: Mapping[int | None, int | None]) -> Message:
    start = starts.get(message.index)
    if start is None:
        return message
    if not 0 <= message.index - start <= LARGEST_OFFSET:
        raise ValueError("a compaction must start shortly before its summary")
    return replace(message, id=summary_id(message.id, message.index - start))
