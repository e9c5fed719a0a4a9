"""A conversation's four append-only logs, and how each entry maps to the columns of its table."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from operator import itemgetter
from typing import Any, Generic, TypeVar

from msgspec import Struct, field

from context_proxy.history.content import Role
from context_proxy.history.damage import UNDECODABLE
from context_proxy.history.message import ID_BYTES, Message
from context_proxy.history.records import Bill, Note, NotedSpan, RequestRecord, Summary
from context_proxy.history.runs import Run, unpack_positions
from context_proxy.history.stubs import LARGE_PAYLOAD_BYTES
from context_proxy.history.tree import Entry
from context_proxy.immutable import replace
from context_proxy.store.driver import Query, Script, marks
from context_proxy.text import jsonio
from context_proxy.text.jsonio import decode_text, encode_text

T = TypeVar("T")
Row = dict[str, Any]
_ROLES = {role.value: role for role in Role}  # quicker than calling the enum for each of many rows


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
