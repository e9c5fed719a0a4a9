"""A conversation's four append-only logs: bringing a snapshot up to date with them, and committing a turn to them.

No row is locked while a model answers. A commit names the lengths of the logs that its turn saw, and its UPDATE matches
only if they are still those. Otherwise another replica came first, and the caller catches up and tries again.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import attrgetter
from time import time as now
from typing import Any, Generic, TypeVar

from msgspec import Struct

from context_proxy.concurrency import in_flight
from context_proxy.errors import StoreFullError
from context_proxy.history.conversation import (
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
from context_proxy.store import responses, usage, users
from context_proxy.store.driver import (
    BY_KEY,
    LIGHT_ROWS,
    STATE_COLUMNS,
    Access,
    Query,
    Script,
    Store,
    marks,
    operation,
    state_of,
)
from context_proxy.store.leases import RELEASE_LEASE, LeaseId
from context_proxy.store.responses import ItemPlace, NewItem, ResponseRef
from context_proxy.text import jsonio
from context_proxy.text.jsonio import decode_text, encode_text

T = TypeVar("T")
Row = Sequence[Any]
UNREAD_PAYLOAD = b"{}"  # of a large message with media, until media.py has fetched it
_LIGHT_BYTES = 32_000  # of a commit
_LONG_LOAD_MESSAGES = 1000
_ROLES = {role.value: role for role in Role}  # quicker than calling the enum for each of many rows
_GONE = Changes(ConversationState())
_READ_STATE = f"SELECT {STATE_COLUMNS} FROM cp_conversations WHERE {BY_KEY}"
# These two take the same values first, and give the same row.
_ADVANCED = "RETURNING uid, owed_input, owed_output, owed_cost"
_CREATE = f"""INSERT INTO cp_conversations (
        messages, requests, protocol, head, preamble, habit, by_content, removals, head_route, space, updated,
        length, title, route, priced, compressions, original, forwarded, saved, cost, estimated,
        tenant, name, scope, created)
    VALUES ({marks(13)}, COALESCE(?, ''), {marks(11)}) ON CONFLICT DO NOTHING {_ADVANCED}"""
_ADVANCE = f"""UPDATE cp_conversations SET
        messages = ?, requests = ?, protocol = ?, head = ?, preamble = ?, habit = ?, by_content = ?, removals = ?,
        head_route = ?, space = ?, updated = ?, length = ?, title = ?, route = COALESCE(?, route),
        priced = priced | ?, compressions = compressions + ?, original = original + ?, forwarded = forwarded + ?,
        saved = saved + ?, cost = cost + ?, estimated = estimated + ?
    WHERE uid = ? AND messages = ? AND requests = ? AND removals = ? AND COALESCE(head, ?) = ?
    AND COALESCE(end_user, '') = ? {_ADVANCED}"""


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


async def read_changes(store: Store, key: ConversationKey, snapshot: Conversation) -> Changes | None:
    """What the snapshot lacks, if anything. A state with no `uid` means that the snapshot is void."""
    known = snapshot.state
    state = await _read_state(store, key)
    if state == known:
        return None
    access = Access.LOAD if state.messages - known.messages > _LONG_LOAD_MESSAGES else Access.READ
    if known.uid is None and state.messages and in_flight.largest():
        text, largest_media = await store.run(partial(_read_sizes, state), access)
        await in_flight.hold("snapshot", text)
        await in_flight.hold("media", largest_media)
    no_new_messages = known.uid is not None and state.messages == known.messages
    return await store.run(partial(_read_changes, snapshot, state), access, light=no_new_messages)


@operation(Access.READ, light=True)
def _read_state(key: ConversationKey) -> Script[ConversationState]:
    rows = yield Query(_READ_STATE, key)
    return state_of(rows[0]) if rows else _GONE.state


def _read_changes(snapshot: Conversation, state: ConversationState) -> Script[Changes]:
    known = snapshot.state
    if state.uid is None or known.uid not in (None, state.uid):
        return _GONE  # deleted, and perhaps begun again under the same name
    if any(getattr(state, log) < getattr(known, log) for log in ("messages", "requests", "summaries", "noted_spans")):
        return _GONE  # logs only grow, so a backup has been restored

    messages = yield from _MESSAGES_BUT_MEDIA.read(state.uid, known.messages, state.messages)
    summaries = yield from _SUMMARIES.read(state.uid, known.summaries, state.summaries)
    noted_spans = yield from _NOTED_SPANS.read(state.uid, known.noted_spans, state.noted_spans)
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


def _read_sizes(state: ConversationState) -> Script[tuple[int, int]]:
    """The bytes that loading it keeps in memory, and those of its largest message with media."""
    [(text, largest_media)] = yield Query(
        f"""SELECT sum(CASE WHEN estimated = 0 OR length(payload) <= {LARGE_PAYLOAD_BYTES} THEN length(payload) END),
        max(CASE WHEN estimated > 0 THEN length(payload) END) FROM cp_messages WHERE conversation = ?""",
        (state.uid,),
    )
    return (text or 0) + (yield from responses.read_preamble_size(state.uid, state.system_id)), largest_media or 0


async def read_system_prompt(store: Store, uid: int, system_id: bytes) -> SystemPrompt:
    size = await store.run(partial(responses.read_preamble_size, uid, system_id), Access.READ, light=True)
    await in_flight.hold("system prompt", size)
    return await store.run(partial(_read_system_prompt, uid, system_id), Access.READ)


def _read_system_prompt(uid: int, system_id: bytes) -> Script[SystemPrompt]:
    rows = yield Query("SELECT payload FROM cp_preambles WHERE conversation = ? AND id = ?", (uid, system_id))
    for (payload,) in rows:
        if isinstance(payload, bytes) and digest(payload) == system_id:
            return SystemPrompt(payload)
    return SystemPrompt()


async def write_commit(store: Store, key: ConversationKey, commit: Commit) -> int | None:
    """All or nothing. Returns the `uid`, or None if the conversation is no longer in the state `commit.before`."""
    system_id = commit.system_prompt.id
    sizes = list(map(stored_bytes, commit.messages))
    for ref in commit.response_refs:
        sizes += [len(ref.body or b""), *(len(echo) for _, echo in ref.echoes)]
    if commit.request and commit.request.exchange:
        sizes.append(len(commit.request.exchange))
    if system_id != commit.before.system_id:
        sizes.append(len(commit.system_prompt.payload))
    rows = len(sizes) + len(commit.new_items)
    light = not commit.removed and rows <= LIGHT_ROWS and sum(sizes) <= _LIGHT_BYTES
    try:
        return await store.run(partial(_write_commit, key, commit, system_id), Access.WRITE, light=light)
    except StoreFullError:
        store.refused_bytes = sum(sizes)
        raise


@operation(Access.WRITE)
def write_commits(key: ConversationKey, commits: Sequence[Commit], writers: Sequence[users.User]) -> Script[bool]:
    """Each follows the one before. False if the conversation is no longer in the state that the first one expects."""
    first, *later = commits
    uid = yield from _write_commit(key, first, first.system_prompt.id)
    if uid is None:
        return False
    for commit in later:  # the first has locked the row, so these meet no conflict
        yield from _write_commit(key, replace(commit, before=commit.before._replace(uid=uid)), commit.system_prompt.id)
    yield from users.enter(uid, writers)
    return True


def _write_commit(key: ConversationKey, commit: Commit, system_id: bytes) -> Script[int | None]:
    advanced = yield from _advance(key, commit)
    if advanced is None:
        return None
    uid, owed = advanced

    yield from MESSAGES.append(uid, commit.before.messages, commit.messages)
    if commit.request:
        request = yield from _with_owed(uid, commit.request, owed)
        yield from REQUESTS.append(uid, commit.before.requests, [request])
    if system_id and system_id != commit.before.system_id:
        yield Query(
            """INSERT INTO cp_preambles (conversation, id, payload) VALUES (?, ?, ?) ON CONFLICT (conversation, id)
            DO UPDATE SET payload = excluded.payload WHERE cp_preambles.payload <> excluded.payload""",
            (uid, system_id, commit.system_prompt.payload),
        )
    if commit.new_anchors:
        sql = "INSERT INTO cp_anchors (conversation, node) VALUES (?, ?) ON CONFLICT DO NOTHING"
        yield Query(sql, [(uid, anchor) for anchor in commit.new_anchors], many=True)
    if commit.response_refs:
        yield from responses.add_refs(uid, commit.response_refs)
    if commit.message_times:
        yield from _add_message_times(uid, commit.message_times, imported=commit.time)
    if commit.new_items:
        yield from responses.add_items(uid, commit.new_items)
    if commit.removed:
        yield from responses.log_removal(uid, commit.before.removals, commit.removed)
    if commit.removed_item:
        yield from responses.remove_item(uid, commit.removed_item)
    if commit.ended_lease:
        yield Query(RELEASE_LEASE, commit.ended_lease)
    if commit.request:
        account = usage.Account(uid, key.tenant, commit.user, commit.request.route, commit.request.arm)
        totals = usage.of_request(commit.request, commit.lookup_tokens, commit.lookup_cached_tokens)
        yield from usage.add(account, commit.request.time, totals)
    return uid


def _advance(key: ConversationKey, commit: Commit) -> Script[tuple[int, Spend] | None]:
    """Bring the conversation's row to its new state. Returns its `uid` and what it is owed, or None on a conflict."""
    before, after, request = commit.before, commit.after, commit.request
    values: Row = (
        *(after.messages, after.requests, after.protocol, after.head, after.system_id, int(after.client_style)),
        *(int(after.found_by_content), after.removals, after.head_route, after.space),
        *(commit.time, commit.length, commit.title),
    )
    totals: Row = (None, 0, 0, 0, 0, 0.0, 0.0, 0)
    if request:
        saved, cost = request.saved_dollars, request.cost_dollars
        totals = (
            *(request.route, int(saved is not None) | int(cost is not None) << 1, int(request.compression)),
            *(request.original_tokens, request.forwarded_tokens + commit.lookup_tokens),
            *(saved or 0.0, cost or 0.0, int(request.is_estimate)),
        )
    if before.uid is None:
        rows = yield Query(_CREATE, (*values, *totals, *key, commit.time))
    else:
        expected = before.uid, before.messages, before.requests, before.removals, b"", before.head, before.user or ""
        rows = yield Query(_ADVANCE, (*values, *totals, *expected))
    for uid, owed_input, owed_output, owed_cost in rows:
        return uid, Spend(input_tokens=owed_input, output_tokens=owed_output, dollars=owed_cost)
    return None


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


def _add_message_times(uid: int, times: Mapping[bytes, float], *, imported: float) -> Script[None]:
    """When imported messages were written, as their file says. Any other message is dated by its request.

    The conversation begins and ends with these times too, and the time of the import is kept for retention.
    """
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


# What is stored between turns.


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
    yield from _SUMMARIES.append(uid, summaries - len(added), added)
    return True


@operation(Access.WRITE, light=True)
def add_notes(uid: int, spans: Sequence[NotedSpan], spend: Spend, route: str) -> Script[bool]:
    """Charge calls for search keys, and keep any notes that they gave. False if the conversation was deleted."""
    length = yield from _charge(uid, spend, route, log="noted_spans", added=len(spans))
    if length is None:
        return False
    yield from _NOTED_SPANS.append(uid, length - len(spans), spans)
    return True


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


# The four logs, and how each entry maps to the columns of its table.


class _Log(Generic[T]):
    """A table whose rows belong to one conversation, and are numbered from zero by `seq`."""

    def __init__(self, table: str, columns: str, to_row: Callable[[T], Row], from_row: Callable[[Row], T]) -> None:
        self._to_row = to_row
        self._from_row = from_row
        self._select = (
            f"SELECT seq, {columns} FROM {table} WHERE conversation = ? AND seq >= ? AND seq < ? ORDER BY seq"
        )
        self._insert = f"""INSERT INTO {table} (conversation, seq, {columns})
            VALUES ({marks(columns.count(",") + 3)}) ON CONFLICT DO NOTHING"""

    def append(self, uid: int, first_seq: int, entries: Sequence[T]) -> Script[None]:
        if entries:
            rows = [(uid, seq, *self._to_row(entry)) for seq, entry in enumerate(entries, first_seq)]
            yield Query(self._insert, rows, many=True)

    def read(self, uid: int, start: int, end: int) -> Script[list[T | None]]:
        """None stands for each row that is missing or cannot be decoded."""
        if start >= end:
            return []
        entries: list[T | None] = [None] * (end - start)
        for seq, *row in (yield Query(self._select, (uid, start, end))):
            try:
                entries[seq - start] = self._from_row(row)
            except UNDECODABLE:
                continue
        return entries


def _entry_to_row(entry: Entry) -> Row:
    if isinstance(entry, Run):
        return entry.last, entry.parent, entry.start, 0, 0, 0, 0, entry.first + entry.protocol.encode(), entry.sources
    counts = entry.tokens, entry.estimated_tokens, entry.depends_on
    return entry.id, entry.parent, entry.index, int(entry.role), *counts, None, entry.payload


def _entry_from_row(row: Row) -> Entry:
    own_id, parent, index, role, tokens, estimated, depends_on, run, payload = row
    if run:
        unpack_positions(payload)  # it raises if they are damaged
        return Run(parent, index, first=run[:ID_BYTES], last=own_id, protocol=run[ID_BYTES:].decode(), sources=payload)
    if not (payload.startswith(b"{") and payload.endswith(b"}")):  # parsing each would cost too much
        raise ValueError("a message is not a JSON object")
    return Message(own_id, parent, index, _ROLES[role], tokens, estimated, depends_on, payload, hash(payload))


def _summary_to_row(summary: Summary) -> Row:
    text = encode_text(summary.text)  # PostgreSQL's TEXT takes neither NUL nor a lone surrogate
    return summary.start, summary.end, summary.last_message, summary.depth, summary.tokens, text, summary.content_key


def _summary_from_row(row: Row) -> Summary:
    start, end, last_message, depth, tokens, text, content_key = row
    return Summary(start, end, last_message, depth, tokens, decode_text(text), content_key or b"")


def _span_to_row(span: NotedSpan) -> Row:
    notes = jsonio.dumps([[note.text, note.messages] for note in span.notes])
    return span.start, span.end, span.last_message, span.digests, notes, span.failed_on


def _span_from_row(row: Row) -> NotedSpan:
    start, end, last_message, digests, data, failed_on = row
    notes = tuple(Note(text, tuple(messages)) for text, messages in jsonio.loads(data))
    return NotedSpan(start, end, last_message, digests=digests, notes=notes, failed_on=failed_on)


def _request_to_row(request: RequestRecord) -> Row:
    bill = jsonio.dumps(list(request.bill)) if request.bill else None
    return *_plain_fields(request), int(request.compression), request.exchange or None, bill


def _request_from_row(row: Row) -> RequestRecord:
    *plain, compression, exchange, bill = row
    fields = dict(zip(_PLAIN_COLUMNS, plain, strict=True))
    try:
        fields["bill"] = Bill(*jsonio.loads(bill)) if bill else None
    except UNDECODABLE:
        fields["has_lost_bill"] = True  # its checkpoint is still of use
    return RequestRecord(**fields, compression=bool(compression), exchange=exchange or b"")


# By the field of `RequestRecord` that each holds as it is.
_PLAIN_COLUMNS = {
    **{name: name for name in ("id", "time", "route", "protocol", "action", "length", "reply", "budget", "checkpoint")},
    "last_message": "node",
    "system_id": "preamble",
    "original_tokens": "original",
    "forwarded_tokens": "forwarded",
    "cached_tokens": "cached",
    "saved_dollars": "saved",
    "summariser_input_tokens": "summariser_input",
    "summariser_output_tokens": "summariser_output",
}
_plain_fields = attrgetter(*_PLAIN_COLUMNS)
REQUESTS = _Log(
    "cp_requests",
    f"{', '.join(_PLAIN_COLUMNS.values())}, compression, exchange, bill",
    _request_to_row,
    _request_from_row,
)
_SUMMARIES = _Log(
    "cp_summaries", "span_start, span_end, node, depth, tokens, text, content_key", _summary_to_row, _summary_from_row
)
_NOTED_SPANS = _Log("cp_notes", "span_start, span_end, node, digests, notes, failed_on", _span_to_row, _span_from_row)
# Messages and runs share a table, so that one query reads both, and a run can name its sources by their `seq`.
_ENTRY_COLUMNS = "id, parent, depth, role, tokens, estimated, reach, run"
MESSAGES = _Log("cp_messages", f"{_ENTRY_COLUMNS}, payload", _entry_to_row, _entry_from_row)
# For reading only. Of a large message with media it takes the two ends, which show damage.
_MESSAGES_BUT_MEDIA = _Log(
    "cp_messages",
    f"""{_ENTRY_COLUMNS}, CASE WHEN estimated = 0 OR length(payload) <= {LARGE_PAYLOAD_BYTES} THEN payload
    ELSE CAST(substr(payload, 1, 1) || substr(payload, length(payload), 1) AS $BYTES) END""",
    _entry_to_row,
    _entry_from_row,
)
