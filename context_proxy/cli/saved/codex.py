"""A session log of Codex, which calls it a rollout.

Rows are `{type, payload}`. Those of type `response_item` hold the history, as items of the Responses protocol. Events
repeat some of those for the screen, and matter only where one takes turns back. A `compacted` row stands for the items
before it, so it is read only if they are missing. Early versions wrote a header and then bare items.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from context_proxy.cli.saved.conversation import (
    EMPTY_MESSAGES,
    LONE_CALLS,
    LONE_RESULTS,
    OTHER_BRANCHES,
    SUMMARIES,
    THINKING,
    Billing,
    Saved,
    Skipped,
    foreign,
    is_readable,
    of_type,
    persons_texts,
    read_time,
)
from context_proxy.history.message import Kind, Role
from context_proxy.protocols import ADAPTERS
from context_proxy.text.jsonio import Object, as_count, as_object, as_objects, as_text, without_nulls

_ADAPTER = ADAPTERS["responses"]
_ROW_TYPES = ("session_meta", "response_item", "event_msg", "turn_context", "compacted")
_ROLES = ("user", "assistant", "developer", "system")
_TEXT_TYPES = ("input_text", "output_text")
_OTHER_PART_TYPES = ("input_image", "input_file", "refusal")


class _Entry(NamedTuple):
    item: Object
    time: float | None


@dataclass
class _Session:
    header: Object
    entries: list[_Entry] = field(default_factory=list)
    billing: Billing = field(default_factory=Billing)


def is_row(row: Object) -> bool:
    return ("payload" in row and row.get("type") in _ROW_TYPES) or _is_early_header(row) or _is_early_marker(row)


def _is_early_header(row: Object) -> bool:
    return {"id", "timestamp", "instructions"} <= row.keys() and not row.keys() & {"type", "role", "messages"}


def _is_early_marker(row: Object) -> bool:
    return row.get("record_type") == "state"


def read(rows: list[Object], skipped: Skipped) -> list[Saved | None]:
    sessions = [_Session({})]
    for row in map(_in_envelope, rows):
        session, payload = sessions[-1], as_object(row["payload"])
        if row.get("type") != "session_meta":
            _read_row(row, session.entries, skipped)
            session.billing = _with_billing(row.get("type"), payload, session.billing)
        elif not session.header:
            session.header = payload
        elif session.entries and payload.get("id") != session.header.get("id"):
            sessions.append(_Session(payload))
        else:  # a fork has its parent's header after its own
            skipped[of_type("rows", "session_meta")] += 1
    return [_conversation(session, skipped) for session in sessions]


def _in_envelope(row: Object) -> Object:
    if "payload" in row:
        return row
    if "type" in row:
        return {"type": "response_item", "payload": row}
    return {"type": "session_meta" if "id" in row else row.get("record_type"), "payload": row}


def _read_row(row: Object, entries: list[_Entry], skipped: Skipped) -> None:
    kind, payload, time = row.get("type"), as_object(row["payload"]), read_time(row.get("timestamp"))
    if as_object(row.get("metadata")).get("compaction_output") or (kind == "compacted" and entries):
        skipped[SUMMARIES] += 1
    elif kind == "compacted":
        summary = {"type": "message", "role": "user", "content": payload.get("message")}
        for item in as_objects(payload.get("replacement_history")) or [summary]:
            entries += (_Entry(usable, time) for usable in _usable(item, skipped))
    elif kind == "response_item":
        entries += (_Entry(usable, time) for usable in _usable(payload, skipped))
    elif kind == "event_msg" and payload.get("type") == "thread_rolled_back":
        _roll_back(entries, as_count(payload.get("num_turns")) or 0, skipped)
    else:
        skipped[of_type("rows", kind)] += 1


def _with_billing(kind: object, payload: Object, known: Billing) -> Billing:
    if kind == "turn_context" and not known.model:
        return known._replace(model=as_text(payload.get("model")))
    if payload.get("type") == "additional_tools" and not known.preamble:
        return known._replace(preamble=payload.get("tools"))
    if payload.get("type") == "token_count" and not known.prompt_tokens:
        usage = as_object(as_object(payload.get("info")).get("last_token_usage"))
        return known._replace(prompt_tokens=as_count(usage.get("input_tokens")) or 0)
    return known


def _usable(logged: Object, skipped: Skipped) -> Iterator[Object]:
    """The item as the API takes it, unless it is unknown or empty."""
    item = {name: value for name, value in without_nulls(logged).items() if not name.startswith("internal_")}
    kind = as_text(item.get("type"))
    if not is_readable(_ADAPTER.name, item):
        skipped["malformed items"] += 1
    elif kind == "message" and item.get("role") in _ROLES:
        if content := _content(item.get("content"), skipped):
            yield {**item, "content": content}
        else:
            skipped[EMPTY_MESSAGES] += 1
    elif kind.endswith("_output") and "content" in as_object(item.get("output")):  # as early versions wrote it
        yield {**item, "output": as_text(item["output"]["content"])}
    elif kind == "reasoning" or kind.endswith(("_call", "_output")):
        yield item
    else:
        skipped[of_type("items", kind)] += 1


def _content(content: object, skipped: Skipped) -> str | list[Object]:
    if isinstance(content, str):
        return content
    parts = []
    for part in as_objects(content):
        if part.get("type") not in (*_TEXT_TYPES, *_OTHER_PART_TYPES):
            skipped[of_type("parts", part.get("type"))] += 1
        elif part["type"] not in _TEXT_TYPES or as_text(part.get("text")).strip():
            parts.append(part)
    return parts


def _roll_back(entries: list[_Entry], turns: int, skipped: Skipped) -> None:
    starts = [index for index, entry in enumerate(entries) if persons_texts(_ADAPTER.read(entry.item))]
    if turns and starts:
        start = starts[-turns:][0]
        skipped[OTHER_BRANCHES] += len(entries) - start
        del entries[start:]


def _conversation(session: _Session, skipped: Skipped) -> Saved | None:
    header = session.header
    entries = _without_lone_reasoning(_paired(session.entries, skipped), skipped)
    instructions = as_object(header.get("base_instructions")).get("text") or header.get("instructions")
    messages = [entry.item for entry in entries]
    document = {"protocol": "responses", "instructions": as_text(instructions), "messages": messages}
    times = [entry.time for entry in entries]
    saved = foreign(document, times, own_id=header.get("id"), began=read_time(header.get("timestamp")))
    return saved and saved._replace(billing=session.billing)


def _paired(entries: list[_Entry], skipped: Skipped) -> list[_Entry]:
    unanswered: dict[str, int] = {}  # the index of each call, by its ID
    lone: set[int] = set()
    for index, entry in enumerate(entries):
        content = _ADAPTER.read(entry.item)
        for call_id in content.ids(Kind.CALL):
            unanswered[call_id] = index
            lone.add(index)
        for call_id in content.ids(Kind.RESULT) - {""}:  # the provider's own tools have no IDs
            if call_id in unanswered:
                lone.remove(unanswered.pop(call_id))
            else:
                lone.add(index)
    skipped.update(LONE_RESULTS if entries[index].item["type"].endswith("_output") else LONE_CALLS for index in lone)
    return [entry for index, entry in enumerate(entries) if index not in lone]


def _without_lone_reasoning(entries: list[_Entry], skipped: Skipped) -> list[_Entry]:
    """The API refuses a reasoning item without the reply that it led to."""
    kept: list[_Entry] = []
    for entry in reversed(entries):
        if entry.item["type"] != "reasoning" or (kept and _ADAPTER.read(kept[-1].item).role is Role.ASSISTANT):
            kept.append(entry)
        else:
            skipped[THINKING] += 1
    return kept[::-1]
