"""The two scripts on every turn's path: bringing a snapshot up to date, and committing a turn.

No row is locked while a model answers. A commit names the lengths of the logs that its turn saw, and its UPDATE matches
only if they are still those. Otherwise another replica came first, and the caller catches up and tries again.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from operator import itemgetter
from time import time as now
from typing import Any, Generic, TypeVar

from msgspec import Struct, field

from context_proxy.concurrency import in_flight
from context_proxy.errors import StoreFullError
from context_proxy.history.conversation import (
    MADE,
    OLD,
    RECENT_REQUESTS,
    Bill,
    Changes,
    Conversation,
    ConversationKey,
    ConversationState,
    Note,
    NotedSpan,
    RequestRecord,
    Spend,
    Summary,
    SystemPrompt,
)
from context_proxy.history.message import ID_BYTES, LARGE_PAYLOAD_BYTES, Message, Role, digest
from context_proxy.history.tree import (
    UNDECODABLE,
    Entry,
    Losses,
    Removed,
    Run,
    salvaged,
    stored_bytes,
    unpack_positions,
)
from context_proxy.immutable import replace
from context_proxy.store import responses, usage
from context_proxy.store import users as writers
from context_proxy.store.driver import (
    BY_KEY,
    LIGHT_ROWS,
    OF_TENANT,
    STATE_COLUMNS,
    Access,
    Query,
    Script,
    Store,
    marks,
    operation,
    state_of,
)
from context_proxy.store.leases import RELEASE, LeaseId
from context_proxy.store.responses import ItemPlace, NewItem, ResponseRef, add_items, read_preamble_size, remove_item
from context_proxy.text import jsonio
from context_proxy.text.jsonio import decode_text, encode_text

# A conversation's four append-only logs, and how each entry maps to the columns of its table.

_LIGHT_BYTES = 32_000  # of a commit
_LONG_LOAD_MESSAGES = 1000

T = TypeVar("T")
Row = dict[str, Any]
_ROLES = {role.value: role for role in Role}  # quicker than calling the enum for each of many rows


class Commit(Struct, frozen=True):
    """One turn's rows. They are written only if the conversation is still in the state `before`."""

    before: ConversationState
    after: ConversationState
    time: float
    title: str
    length: int  # of the newest branch
    messages: Sequence[Entry]
    system_prompt: SystemPrompt
    request: RequestRecord | None  # None for an import
    new_anchors: Sequence[bytes] = ()  # by which a conversation with no ID is found
    response_refs: Sequence[ResponseRef] = ()
    lookup_tokens: int = 0  # the input of the request's rounds before its last, which count as forwarded too
    lookup_cached_tokens: int = 0
    user: str | None = None  # whose request it is
    ended_lease: LeaseId | None = None  # given back in the same transaction, which saves one
    new_items: Sequence[NewItem] = ()
    message_times: Mapping[bytes, float] | None = None  # by ID, where an imported file gives them
    removed: Removed | None = None
    removed_item: ItemPlace | None = None


class Log(Struct, Generic[T], frozen=True):
    """A table whose rows belong to one conversation, and are numbered from zero by `seq`."""

    table: str
    columns: tuple[str, ...]
    to_row: Callable[[T], Row]
    from_row: Callable[[Row], T]
    read_as: Mapping[str, str] = field(default_factory=dict)  # SQL for the columns that are not read as they stand

    def append(self, uid: int, first_seq: int, entries: Sequence[T]) -> Script[None]:
        if not entries:
            return
        rows = [
            (uid, seq, *itemgetter(*self.columns)(self.to_row(entry))) for seq, entry in enumerate(entries, first_seq)
        ]
        names = ", ".join(("conversation", "seq", *self.columns))
        sql = f"INSERT INTO {self.table} ({names}) VALUES ({marks(len(self.columns) + 2)}) ON CONFLICT DO NOTHING"
        yield Query(sql, rows, many=True)

    def read(self, uid: int, start: int, end: int) -> Script[list[T | None]]:
        """None stands for each row that is missing or cannot be decoded."""
        if start >= end:
            return []
        names = ", ".join(self.read_as.get(column, column) for column in self.columns)
        sql = f"SELECT seq, {names} FROM {self.table} WHERE conversation = ? AND seq >= ? AND seq < ? ORDER BY seq"
        rows = yield Query(sql, (uid, start, end))
        entries: list[T | None] = [None] * (end - start)
        for seq, *row in rows:
            try:
                entries[seq - start] = self.from_row(dict(zip(self.columns, row, strict=True)))
            except UNDECODABLE:
                continue
        return entries


def _entry_to_row(entry: Entry) -> Row:
    if isinstance(entry, Run):
        return {
            "id": entry.last,
            "parent": entry.parent,
            "depth": entry.start,
            **dict.fromkeys(("role", "tokens", "estimated", "reach"), 0),
            "payload": entry.sources,
            "run": entry.first + entry.protocol.encode(),
        }
    return {
        "id": entry.id,
        "parent": entry.parent,
        "depth": entry.index,
        "role": int(entry.role),
        "tokens": entry.tokens,
        "estimated": entry.estimated_tokens,
        "reach": entry.depends_on,
        "payload": entry.payload,
        "run": None,
    }


def _entry_from_row(row: Row) -> Entry:
    if row["run"]:
        unpack_positions(row["payload"])  # it raises if they are damaged
        return Run(
            parent=row["parent"],
            start=row["depth"],
            first=row["run"][:ID_BYTES],
            last=row["id"],
            protocol=row["run"][ID_BYTES:].decode(),
            sources=row["payload"],
        )
    if not (row["payload"].startswith(b"{") and row["payload"].endswith(b"}")):  # parsing each would cost too much
        raise ValueError("a message is not a JSON object")
    return Message(
        id=row["id"],
        parent=row["parent"],
        index=row["depth"],
        role=_ROLES[row["role"]],
        tokens=row["tokens"],
        estimated_tokens=row["estimated"],
        depends_on=row["reach"],
        payload=row["payload"],
        fingerprint=hash(row["payload"]),
    )


# Messages and runs share a table, so that one query reads both, and a run can name its sources by their `seq`.
MESSAGES: Log[Entry] = Log(
    table="cp_messages",
    columns=("id", "parent", "depth", "role", "tokens", "estimated", "reach", "payload", "run"),
    to_row=_entry_to_row,
    from_row=_entry_from_row,
)
# The same, but of a large message with media only the two ends are read, which show damage. media.py fetches the rest.
UNREAD_PAYLOAD = b"{}"
MESSAGES_BUT_MEDIA = replace(
    MESSAGES,
    read_as={
        "payload": f"""CASE WHEN estimated = 0 OR length(payload) <= {LARGE_PAYLOAD_BYTES} THEN payload
        ELSE CAST(substr(payload, 1, 1) || substr(payload, length(payload), 1) AS $BYTES) END"""
    },
)

# The text is stored as bytes, since PostgreSQL's TEXT takes neither NUL nor a lone surrogate.
SUMMARIES: Log[Summary] = Log(
    table="cp_summaries",
    columns=("span_start", "span_end", "node", "depth", "tokens", "text", "content_key"),
    to_row=lambda summary: {
        "span_start": summary.start,
        "span_end": summary.end,
        "node": summary.last_message,
        "depth": summary.depth,
        "tokens": summary.tokens,
        "text": encode_text(summary.text),
        "content_key": summary.content_key,
    },
    from_row=lambda row: Summary(
        start=row["span_start"],
        end=row["span_end"],
        last_message=row["node"],
        depth=row["depth"],
        tokens=row["tokens"],
        text=decode_text(row["text"]),
        content_key=row["content_key"] or b"",
    ),
)

NOTED_SPANS: Log[NotedSpan] = Log(
    table="cp_notes",
    columns=("span_start", "span_end", "node", "digests", "notes", "failed_on"),
    to_row=lambda span: {
        "span_start": span.start,
        "span_end": span.end,
        "node": span.last_message,
        "digests": span.digests,
        "notes": jsonio.dumps([[note.text, note.messages] for note in span.notes]),
        "failed_on": span.failed_on,
    },
    from_row=lambda row: NotedSpan(
        start=row["span_start"],
        end=row["span_end"],
        last_message=row["node"],
        digests=row["digests"],
        notes=tuple(Note(text, tuple(messages)) for text, messages in jsonio.loads(row["notes"])),
        failed_on=row["failed_on"],
    ),
)


def _bill_fields(data: bytes | None) -> Row:
    """A request's checkpoint is of use even without its bill."""
    with suppress(*UNDECODABLE):
        return {"bill": Bill(*jsonio.loads(data)) if data else None}
    return {"has_lost_bill": True}


REQUESTS: Log[RequestRecord] = Log(
    table="cp_requests",
    columns=(
        *("id", "time", "route", "protocol", "action", "compression", "node", "length", "reply", "preamble", "budget"),
        *("original", "forwarded", "cached", "saved", "checkpoint", "summariser_input", "summariser_output"),
        *("exchange", "bill"),
    ),
    to_row=lambda request: {
        "id": request.id,
        "time": request.time,
        "route": request.route,
        "protocol": request.protocol,
        "action": request.action,
        "compression": int(request.compression),
        "node": request.last_message,
        "length": request.length,
        "reply": request.reply,
        "preamble": request.system_id,
        "budget": request.budget,
        "original": request.original_tokens,
        "forwarded": request.forwarded_tokens,
        "cached": request.cached_tokens,
        "saved": request.saved_dollars,
        "checkpoint": request.checkpoint,
        "summariser_input": request.summariser_input_tokens,
        "summariser_output": request.summariser_output_tokens,
        "exchange": request.exchange or None,
        "bill": jsonio.dumps(list(request.bill)) if request.bill else None,
    },
    from_row=lambda row: RequestRecord(
        id=row["id"],
        time=row["time"],
        route=row["route"],
        protocol=row["protocol"],
        action=row["action"],
        compression=bool(row["compression"]),
        last_message=row["node"],
        length=row["length"],
        reply=row["reply"],
        system_id=row["preamble"],
        budget=row["budget"],
        original_tokens=row["original"],
        forwarded_tokens=row["forwarded"],
        cached_tokens=row["cached"],
        saved_dollars=row["saved"],
        checkpoint=row["checkpoint"],
        summariser_input_tokens=row["summariser_input"],
        summariser_output_tokens=row["summariser_output"],
        exchange=row["exchange"] or b"",
        **_bill_fields(row["bill"]),
    ),
)


# When imported messages were written, as their file says. Any other message is dated by its request.


def add_message_times(uid: int, times: Mapping[bytes, float], *, imported: float) -> Script[None]:
    """The conversation begins and ends with these times too, and the time of the import is kept for retention."""
    yield Query(
        "INSERT INTO cp_message_times (conversation, node, time) VALUES (?, ?, ?) ON CONFLICT DO NOTHING",
        [(uid, message, time) for message, time in times.items()],
        many=True,
    )
    first, last = min(times.values()), max(times.values())
    yield Query(
        "UPDATE cp_conversations SET created = ?, updated = ?, imported = ? WHERE uid = ?",
        (min(first, imported), min(last, imported), imported, uid),
    )


async def message_times(store: Store, uid: int) -> dict[bytes, float]:
    """By message ID."""
    return await store.run(partial(_read, uid), Access.READ)


def _read(uid: int) -> Script[dict[bytes, float]]:
    rows = yield Query("SELECT node, time FROM cp_message_times WHERE conversation = ?", (uid,))
    return {bytes(message): time for message, time in rows}


_GONE = Changes(ConversationState())
_ADD_ANCHOR = "INSERT INTO cp_anchors (conversation, node) VALUES (?, ?) ON CONFLICT DO NOTHING"


def read_state(key: ConversationKey) -> Script[ConversationState]:
    rows = yield Query(f"SELECT {STATE_COLUMNS} FROM cp_conversations WHERE {BY_KEY}", key)
    return state_of(rows[0]) if rows else ConversationState()


def _read_changes(snapshot: Conversation, state: ConversationState) -> Script[Changes]:
    """The rows that bring a snapshot to this state. A result with no `uid` means that the snapshot is void."""
    known = snapshot.state
    if state.uid is None or known.uid not in (None, state.uid):
        return _GONE  # deleted, and perhaps begun again under the same name
    if any(getattr(state, log) < getattr(known, log) for log in ("messages", "requests", "summaries", "noted_spans")):
        return _GONE  # logs only grow, so a backup has been restored

    messages = yield from MESSAGES_BUT_MEDIA.read(state.uid, known.messages, state.messages)
    summaries = yield from SUMMARIES.read(state.uid, known.summaries, state.summaries)
    noted_spans = yield from NOTED_SPANS.read(state.uid, known.noted_spans, state.noted_spans)
    first_request = max(known.requests, state.requests - RECENT_REQUESTS)
    requests = yield from REQUESTS.read(state.uid, first_request, state.requests)
    system_prompt = None
    if state.system_id != known.system_id:
        system_prompt = yield from _read_system_prompt(state.uid, state.system_id)
    losses = Losses(
        messages=frozenset(position for position, entry in enumerate(messages, known.messages) if entry is None),
        summaries=summaries.count(None),
        noted_spans=noted_spans.count(None),
        requests=sum(request is None or request.has_lost_bill for request in requests),
    )
    lacks_rows = any(losses) or bool(state.system_id and system_prompt == SystemPrompt())
    if lacks_rows and not (yield Query("SELECT 1 FROM cp_conversations WHERE uid = ?", (state.uid,))):
        return _GONE  # deleted between two of these reads
    lost = snapshot.losses.messages | losses.messages
    return Changes(
        state,
        messages=salvaged(messages, snapshot.messages, lost) if lost else list(filter(None, messages)),
        summaries=list(filter(None, summaries)),
        noted_spans=list(filter(None, noted_spans)),
        requests=list(filter(None, requests)),
        system_prompt=system_prompt,
        losses=losses if lacks_rows else None,
    )


def read_sizes(state: ConversationState) -> Script[tuple[int, int]]:
    """The bytes that loading it keeps in memory, and those of its largest message with media."""
    [(text, largest_media)] = yield Query(
        f"""SELECT sum(CASE WHEN estimated = 0 OR length(payload) <= {LARGE_PAYLOAD_BYTES} THEN length(payload) END),
        max(CASE WHEN estimated > 0 THEN length(payload) END) FROM cp_messages WHERE conversation = ?""",
        (state.uid,),
    )
    return (text or 0) + (yield from responses.read_preamble_size(state.uid, state.system_id)), largest_media or 0


def _read_system_prompt(uid: int, system_id: bytes) -> Script[SystemPrompt]:
    rows = yield Query("SELECT payload FROM cp_preambles WHERE conversation = ? AND id = ?", (uid, system_id))
    for (payload,) in rows:
        if isinstance(payload, bytes) and digest(payload) == system_id:
            return SystemPrompt(payload)
    return SystemPrompt()


def _write_commit(key: ConversationKey, commit: Commit) -> Script[int | None]:
    """Returns the conversation's `uid`, or None if it is no longer in the state `commit.before`."""
    uid = commit.before.uid
    if uid is None:
        uid = yield from _create(key, commit.time)
    if uid is None:
        return None
    owed = yield from _advance(uid, commit)
    if owed is None:
        return None

    yield from MESSAGES.append(uid, commit.before.messages, commit.messages)
    if commit.request:
        request = yield from _with_owed(uid, commit.request, owed)
        yield from REQUESTS.append(uid, commit.before.requests, [request])
    system_id = commit.system_prompt.id
    if system_id and system_id != commit.before.system_id:
        yield Query(
            """INSERT INTO cp_preambles (conversation, id, payload) VALUES (?, ?, ?) ON CONFLICT (conversation, id)
            DO UPDATE SET payload = excluded.payload WHERE cp_preambles.payload <> excluded.payload""",
            (uid, system_id, commit.system_prompt.payload),
        )
    if commit.new_anchors:
        yield Query(_ADD_ANCHOR, [(uid, anchor) for anchor in commit.new_anchors], many=True)
    if commit.response_refs:
        yield from responses.write(uid, commit.response_refs)
    if commit.message_times:
        yield from add_message_times(uid, commit.message_times, imported=commit.time)
    if commit.new_items:
        yield from add_items(uid, commit.new_items)
    if commit.removed:
        yield from responses.log_removal(uid, commit.before.removals, commit.removed)
    if commit.removed_item:
        yield from remove_item(uid, commit.removed_item)
    if commit.ended_lease:
        yield Query(RELEASE, commit.ended_lease)
    if commit.request:
        account = usage.Account(uid, key.tenant, commit.user, commit.request.route)
        totals = usage.of_request(commit.request, commit.lookup_tokens, commit.lookup_cached_tokens)
        yield from usage.add(account, commit.request.time, totals)
    return uid


def _write_commits(key: ConversationKey, commits: Sequence[Commit], users: Sequence[writers.User]) -> Script[bool]:
    """Each follows the one before. False if the conversation is no longer in the state that the first one expects."""
    first, *later = commits
    uid = yield from _write_commit(key, first)
    if uid is None:
        return False
    for commit in later:  # the first has locked the row, so these meet no conflict
        yield from _write_commit(key, replace(commit, before=commit.before._replace(uid=uid)))
    yield from writers.enter(uid, users)
    return True


def _create(key: ConversationKey, time: float) -> Script[int | None]:
    rows = yield Query(
        """INSERT INTO cp_conversations (tenant, name, scope, created, updated) VALUES (?, ?, ?, ?, ?)
        ON CONFLICT DO NOTHING RETURNING uid""",
        (*key, time, time),
    )
    if not rows:
        return None
    (uid,) = rows[0]
    return int(uid)


def _advance(uid: int, commit: Commit) -> Script[Spend | None]:
    """Move the conversation's row to its new state. Returns what the summariser is owed, or None on a conflict."""
    after, request = commit.after, commit.request
    assignments: dict[str, object] = {
        "messages = ?": after.messages,
        "requests = ?": after.requests,
        "protocol = ?": after.protocol,
        "head = ?": after.head,
        "preamble = ?": after.system_id,
        "habit = ?": int(after.client_style),
        "by_content = ?": int(after.found_by_content),
        "removals = ?": after.removals,
        "head_route = ?": after.head_route,
        "updated = ?": commit.time,
        "title = ?": commit.title,
        "length = ?": commit.length,
    }
    if request:
        assignments |= {
            "route = ?": request.route,
            "compressions = compressions + ?": int(request.compression),
            "original = original + ?": request.original_tokens,
            "forwarded = forwarded + ?": request.forwarded_tokens + commit.lookup_tokens,
            "saved = saved + ?": request.saved_dollars or 0.0,
            "cost = cost + ?": request.cost_dollars or 0.0,
            "priced = priced | ?": int(request.saved_dollars is not None) | int(request.cost_dollars is not None) << 1,
            "estimated = estimated + ?": int(request.is_estimate),
        }
    before = commit.before
    lengths = before.messages, before.requests, before.removals
    rows = yield Query(
        f"""UPDATE cp_conversations SET {", ".join(assignments)}
        WHERE uid = ? AND messages = ? AND requests = ? AND removals = ? AND COALESCE(head, ?) = ?
        AND COALESCE(end_user, '') = ?
        RETURNING owed_input, owed_output, owed_cost""",
        (*assignments.values(), uid, *lengths, b"", before.head, before.user or ""),
    )
    if not rows:
        return None
    owed_input, owed_output, owed_cost = rows[0]
    return Spend(input_tokens=owed_input, output_tokens=owed_output, dollars=owed_cost)


def _with_owed(uid: int, request: RequestRecord, owed: Spend) -> Script[RequestRecord]:
    """Summaries are made between requests, so each request is charged for those made since the one before."""
    if owed == Spend():
        return request
    yield Query("UPDATE cp_conversations SET owed_input = 0, owed_output = 0, owed_cost = 0 WHERE uid = ?", (uid,))
    bill = request.bill
    if bill and bill.dollars is not None:
        bill = bill._replace(dollars=bill.dollars + owed.dollars)
    return replace(
        request,
        bill=bill,
        saved_dollars=None if request.saved_dollars is None else request.saved_dollars - owed.dollars,
        summariser_input_tokens=owed.input_tokens,
        summariser_output_tokens=owed.output_tokens,
    )


async def read_changes(store: Store, key: ConversationKey, snapshot: Conversation) -> Changes | None:
    """What the snapshot lacks, if anything. A state with no `uid` means that the snapshot is void."""
    known = snapshot.state
    state = await store.run(partial(read_state, key), Access.READ, light=True)
    if state == known:
        return None
    access = Access.LOAD if state.messages - known.messages > _LONG_LOAD_MESSAGES else Access.READ
    if known.uid is None and state.messages and in_flight.largest():
        text, largest_media = await store.run(partial(read_sizes, state), access)
        await in_flight.hold("snapshot", text)
        await in_flight.hold("media", largest_media)
    no_new_messages = known.uid is not None and state.messages == known.messages
    return await store.run(partial(_read_changes, snapshot, state), access, light=no_new_messages)


async def write_commit(store: Store, key: ConversationKey, commit: Commit) -> int | None:
    """All or nothing. Returns the `uid`, or None if the conversation is no longer in the state `commit.before`."""
    sizes = [stored_bytes(entry) for entry in commit.messages]
    sizes += [len(ref.body or b"") for ref in commit.response_refs]
    sizes += [len(echo) for ref in commit.response_refs for _, echo in ref.echoes]
    if commit.request and commit.request.exchange:
        sizes.append(len(commit.request.exchange))
    if commit.system_prompt.id != commit.before.system_id:
        sizes.append(len(commit.system_prompt.payload))
    rows = len(sizes) + len(commit.new_items)
    light = not commit.removed and rows <= LIGHT_ROWS and sum(sizes) <= _LIGHT_BYTES
    try:
        return await store.run(partial(_write_commit, key, commit), Access.WRITE, light=light)
    except StoreFullError:
        store.refused_bytes = sum(sizes)
        raise


@operation(Access.WRITE)
def write_commits(key: ConversationKey, commits: Sequence[Commit], users: Sequence[writers.User]) -> Script[bool]:
    return (yield from _write_commits(key, commits, users))


@operation(Access.SINGLE, light=True)
def reserve(key: ConversationKey, time: float, uid: int | None = None) -> Script[None]:
    """Make an empty conversation, or keep an empty one from expiring. It is not listed until it has a message.

    With a `uid` none is made, so a job cannot bring back the name of one that has been deleted.
    """
    if uid is not None:
        yield Query("UPDATE cp_conversations SET updated = ? WHERE uid = ? AND messages = 0", (time, uid))
        return
    yield Query(
        """INSERT INTO cp_conversations (tenant, name, scope, created, updated) VALUES (?, ?, ?, ?, ?)
        ON CONFLICT (tenant, name, scope)
        DO UPDATE SET updated = excluded.updated WHERE cp_conversations.messages = 0""",
        (*key, time, time),
    )


@operation(Access.WRITE, light=True)
def add_summary(uid: int, summary: Summary | None, spend: Spend, route: str) -> Script[bool]:
    """Charge summariser calls, and keep their result if they had one. False if the conversation was deleted."""
    added = [summary] if summary else []
    summaries = yield from _charge(uid, spend, route, log="summaries", added=len(added))
    if summaries is None:
        return False
    yield from SUMMARIES.append(uid, summaries - len(added), added)
    return True


@operation(Access.WRITE, light=True)
def add_notes(uid: int, spans: Sequence[NotedSpan], spend: Spend, route: str) -> Script[bool]:
    """Charge calls for search keys, and keep any notes that they gave. False if the conversation was deleted."""
    length = yield from _charge(uid, spend, route, log="noted_spans", added=len(spans))
    if length is None:
        return False
    yield from NOTED_SPANS.append(uid, length - len(spans), spans)
    return True


async def read_system_prompt(store: Store, uid: int, system_id: bytes) -> SystemPrompt:
    size = await store.run(partial(read_preamble_size, uid, system_id), Access.READ, light=True)
    await in_flight.hold("system prompt", size)
    return await store.run(partial(_read_system_prompt, uid, system_id), Access.READ)


@operation(Access.READ, light=True)
def read_states(tenant: str, name: str, scopes: Sequence[str]) -> Script[dict[str, ConversationState]]:
    """By scope, of those that have this name."""
    rows = yield Query(
        f"""SELECT scope, {STATE_COLUMNS} FROM cp_conversations
        WHERE tenant = ? AND name = ? AND scope IN ({marks(len(scopes))})""",
        (tenant, name, *scopes),
    )
    return {scope: state_of(row) for scope, *row in rows}


async def read_holders(
    store: Store, tenant: str, user: str | None, anchors: Sequence[bytes]
) -> list[tuple[bytes, ConversationKey]]:
    """For each anchor, up to two conversations that have it and may be this user's."""
    return await store.run(partial(_holders, tenant, user, anchors), Access.READ, light=len(anchors) <= LIGHT_ROWS)


@operation(Access.READ)
def read_unanswered_summaries(
    tenant: str, user: str | None, *, since: float, conversations: int
) -> Script[list[tuple[str, int, bytes]]]:
    """Each one's conversation, end and last message, in the latest conversations that have nothing else."""
    rows = yield Query(
        f"""SELECT name, span_end, node FROM (
            SELECT uid, name FROM cp_conversations WHERE messages = 0 AND summaries > 0 AND scope = '{MADE}'
            AND tenant || '' = ? AND COALESCE(end_user, '') = ? AND updated > ? ORDER BY updated DESC LIMIT ?
        ) c CROSS JOIN cp_summaries WHERE conversation = uid""",  # `|| ''` keeps it to the index of empty ones
        (tenant, user or "", since, conversations),
    )
    return [(name, end, last_message) for name, end, last_message in rows]


def _charge(uid: int, spend: Spend, route: str, *, log: str, added: int) -> Script[int | None]:
    """Charge the proxy's own calls, and lengthen a log. Returns its new length, or None if the conversation is gone."""
    increments = {
        log: added,
        "summariser_input": spend.input_tokens,
        "summariser_output": spend.output_tokens,
        "cost": spend.dollars,
        "saved": -spend.dollars,
        "owed_input": spend.input_tokens,
        "owed_output": spend.output_tokens,
        "owed_cost": spend.dollars,
    }
    assignments = ", ".join(f"{column} = {column} + ?" for column in increments)
    rows = yield Query(
        f"UPDATE cp_conversations SET {assignments} WHERE uid = ? RETURNING {log}, tenant, end_user",
        (*increments.values(), uid),
    )
    if not rows:
        return None
    length, tenant, user = rows[0]
    if any(spend):
        yield from usage.add(usage.Account(uid, tenant, user, route), now(), usage.of_spend(spend))
    return int(length)


_HOLDERS = f"""SELECT * FROM (SELECT node, name, scope FROM cp_anchors {OF_TENANT} AND node = ? AND shared = 0
    AND (COALESCE(end_user, '') = ? OR (end_user IS NULL AND scope = '{OLD}')) LIMIT 2) h"""


MOST_ANCHORS = 200  # in one call of `holders`


def _holders(tenant: str, user: str | None, anchors: Sequence[bytes]) -> Script[list[tuple[bytes, ConversationKey]]]:
    arguments = [value for anchor in anchors for value in (tenant, anchor, user or "")]
    rows = yield Query(" UNION ALL ".join([_HOLDERS] * len(anchors)), arguments)
    return [(bytes(anchor), ConversationKey(tenant, name, scope)) for anchor, name, scope in rows]
