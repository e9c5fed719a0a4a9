"""Reads conversations from a file, in the shapes that people save them in.

A shape is known by its fields, and never by the file's name. An agent's log is a run of rows that are read together. A
chat app's export is a list of chats, each of which is read by itself. Both hold much that is not a message, and their
makers keep adding to it, so what is not understood is skipped and counted. Anything else must be messages as an API
takes them, and there a fault is an error.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from context_proxy.cli.saved import chatgpt, claude, claude_code, codex, files, plain, sharegpt
from context_proxy.cli.saved.conversation import Saved, Skipped
from context_proxy.errors import UsageError
from context_proxy.text.jsonio import Object, as_object, as_objects

# Each is a test that knows the shape, and its reader.
_LOGS = ((claude_code.is_row, claude_code.read), (codex.is_row, codex.read))
_CHATS = ((chatgpt.is_chat, chatgpt.read), (claude.is_chat, claude.read), (sharegpt.is_chat, sharegpt.read))


class Contents(NamedTuple):
    conversations: list[Saved]  # each with an ID
    skipped: Skipped


def read(path: Path, name: str | None = None) -> Contents:
    """`name` is the ID of an only conversation, and the start of each ID where there are several."""
    skipped: Skipped = Counter()
    conversations = [saved for file in files.find(path) for saved in _read_file(file, skipped)]
    if skipped and not conversations:
        raise UsageError(f"{path} holds no messages.\n{describe_skipped(skipped)}")
    return Contents(list(_with_ids(conversations, name, stem=path.stem or path.resolve().name)), skipped)


def describe_skipped(skipped: Skipped) -> str:
    return "\n".join(["Skipped:", *(f"{count:>9,}  {what}" for what, count in skipped.most_common())])


def _read_file(file: files.File, skipped: Skipped) -> list[Saved]:
    values = _values(file, skipped)
    entries = [entry for value in values for entry in _entries(value.data)]
    found: list[Saved | None]
    if read_log := _log_reader(as_objects(entries)):
        found = read_log(as_objects(entries), skipped)
        skipped.update("rows that are not objects" for entry in entries if not isinstance(entry, dict))
    elif entries and all(map(sharegpt.is_turn, entries)):
        lists = [value.data for value in values if isinstance(value.data, list)]
        found = [sharegpt.read({"conversations": turns}, skipped) for turns in lists or [entries]]
    elif any(map(_chat_reader, entries)):
        found = []
        for entry in entries:
            if read_chat := _chat_reader(entry):
                found.append(read_chat(entry, skipped))
            else:
                skipped["entries that are not chats"] += 1
    else:
        return plain.read(values, file.name)
    skipped.update("empty conversations" for saved in found if saved is None)
    return [saved for saved in found if saved]


def _values(file: files.File, skipped: Skipped) -> list[files.Value]:
    """A log may be copied, or its agent killed, in the middle of a line. Any other file must be whole."""
    try:
        return files.json_values(file)
    except UsageError:
        rows, broken = files.intact_lines(file)
        if not _log_reader([row.data for row in rows]):
            raise
        skipped.update(["lines that are cut off or are not JSON"] * broken)
        return rows


def _entries(value: Any) -> list[Any]:
    """Rows and chats may stand alone or in a list, and that list may be wrapped in an object."""
    wrapped = as_object(value).get("conversations")
    if isinstance(wrapped, list) and any(map(_chat_reader, wrapped)):
        return wrapped
    return value if isinstance(value, list) else [value]


def _log_reader(rows: list[Object]) -> Callable[[list[Object], Skipped], list[Saved | None]] | None:
    return next((read_log for is_row, read_log in _LOGS if any(map(is_row, rows))), None)


def _chat_reader(entry: Any) -> Callable[[Object, Skipped], Saved | None] | None:
    return next((read_chat for is_chat, read_chat in _CHATS if is_chat(as_object(entry))), None)


def _with_ids(conversations: list[Saved], name: str | None, stem: str) -> Iterator[Saved]:
    uses: Counter[str] = Counter()
    for number, saved in enumerate(conversations, 1):
        if saved.id and not name:
            chosen = saved.id
        elif len(conversations) == 1:
            chosen = name or stem
        elif saved.id and saved.is_foreign:  # a later export has the same IDs in another order
            chosen = f"{name}-{saved.id}"
        else:
            chosen = f"{name or stem}-{number}"
        uses[chosen] += 1
        if uses[chosen] > 1 and saved.is_foreign:  # data sets repeat IDs
            chosen = f"{chosen}-{uses[chosen]}"
        yield saved._replace(id=chosen)
