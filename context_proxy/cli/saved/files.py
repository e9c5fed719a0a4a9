"""Reads conversations from a file, in the shapes that people save them in.

A shape is known by its fields, and never by the file's name. An agent's log is a run of rows that are read
together. A chat app's export is a list of chats, each of which is read by itself. Both hold much that is not a
message, and their makers keep adding to it, so what is not understood is skipped and counted. Anything else must be
messages as an API takes them, and there a fault is an error.
"""

import codecs
import io
import json
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from context_proxy.cli.saved import chat_exports, claude_code, codex, qwen_code
from context_proxy.cli.saved.conversation import Saved, Skipped, one_line
from context_proxy.errors import ProxyError, UsageError
from context_proxy.immutable import replace
from context_proxy.protocols import ADAPTERS
from context_proxy.protocols.base import ProtocolAdapter
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object, as_object, as_objects, as_text

# Each is a test that knows the log, and its reader.
_LOGS = ((qwen_code.is_row, qwen_code.read), (claude_code.is_row, claude_code.read), (codex.is_row, codex.read))

# A large export is split into numbered files, or into zips inside the zip.
_CHATS_FILE = re.compile(r"conversations(-\d+)?\.json", re.IGNORECASE)
_CHATS_ZIP = re.compile(r"conversations.*\.zip", re.IGNORECASE)
_OTHER_ARCHIVES = (".7z", ".bz2", ".gz", ".rar", ".tar", ".tgz", ".xz", ".zst")
_ZIP_START = b"PK\x03\x04"
# Between two values there may be white space, and a byte order mark where files were joined with `cat`.
_VALUE_START = re.compile(r"[^\s\ufeff]")

_SHAPES = (
    'It must be {"messages": [...]}, a list of messages, JSON Lines of either or of single messages, '
    "a session log of Claude Code, Codex or Qwen Code, or an export of ChatGPT, Claude or ShareGPT."
)
# Formats that keep a message's text under these names would be read as a conversation of empty messages.
_FOREIGN_FIELDS = {"text", "parts", "message"}
_FIELDS_CHARACTERS = 120
_ANY_MESSAGE = {"role": "user", "content": "."}


class Contents(NamedTuple):
    conversations: list[Saved]  # each with an ID
    skipped: Skipped


class _File(NamedTuple):
    name: str  # for messages
    data: bytes


class _Value(NamedTuple):
    line: int
    data: Any


def read_saved(path: Path, name: str | None = None) -> Contents:
    """`name` is the ID of an only conversation, and the start of each ID where there are several."""
    skipped: Skipped = Counter()
    conversations = [saved for file in _find(path) for saved in _read_file(file, skipped)]
    if skipped and not conversations:
        raise UsageError(f"{path} holds no messages.\n{describe_skipped(skipped)}\n{_SHAPES}")
    return Contents(list(_with_ids(conversations, name, stem=path.stem or path.resolve().name)), skipped)


def describe_skipped(skipped: Skipped) -> str:
    return "\n".join(["Skipped:", *(f"{count:>9,}  {what}" for what, count in skipped.most_common())])


def _read_file(file: _File, skipped: Skipped) -> list[Saved]:
    values = _values(file, skipped)
    entries = [entry for value in values for entry in _entries(value.data)]
    found: list[Saved | None]
    if read_log := _log_reader(as_objects(entries)):
        found = read_log(as_objects(entries), skipped)
        skipped.update("rows that are not objects" for entry in entries if not isinstance(entry, dict))
    elif entries and all(map(chat_exports.is_sharegpt_turn, entries)):
        lists = [value.data for value in values if isinstance(value.data, list)]
        found = [chat_exports.read_sharegpt({"conversations": turns}, skipped) for turns in lists or [entries]]
    elif any(map(chat_exports.reader_of, entries)):
        found = []
        for entry in entries:
            if read_chat := chat_exports.reader_of(entry):
                found.append(read_chat(entry, skipped))
            else:
                skipped["entries that are not chats"] += 1
    else:
        return _read_plain(values, file.name)
    skipped.update("empty conversations" for saved in found if saved is None)
    return [saved for saved in found if saved]


def _values(file: _File, skipped: Skipped) -> list[_Value]:
    """A log may be copied, or its agent killed, in the middle of a line. Any other file must be whole."""
    try:
        return _json_values(file)
    except UsageError:
        rows, broken = _intact_lines(file)
        if not _log_reader([row.data for row in rows]):
            raise
        skipped.update(["lines that are cut off or are not JSON"] * broken)
        return rows


def _entries(value: Any) -> list[Any]:
    """Rows and chats may stand alone or in a list, and that list may be wrapped in an object."""
    wrapped = as_object(value).get("conversations")
    if isinstance(wrapped, list) and any(map(chat_exports.reader_of, wrapped)):
        return wrapped
    return value if isinstance(value, list) else [value]


def _log_reader(rows: list[Object]) -> Callable[[list[Object], Skipped], list[Saved | None]] | None:
    return next((read_log for is_row, read_log in _LOGS if any(map(is_row, rows))), None)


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


# From a path to JSON values: the files in a zip or a folder, their encoding, and JSON Lines


def _find(path: Path) -> Iterator[_File]:
    """The file itself, or those that hold the chats of an export, one at a time."""
    is_empty = True
    try:
        for file in _in_folder(path) if path.is_dir() else _in_file(path):
            is_empty = False
            yield file
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename or path}: {error.strerror}.") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:  # the last is for a password
        raise UsageError(f"Cannot unpack {path}: {error}. If its download broke off, fetch it again.") from None
    if is_empty:
        raise UsageError(f"{path} is not an export, as it holds no conversations.json. Name one file to read.")


def _in_folder(folder: Path) -> Iterator[_File]:
    for path in sorted(folder.rglob("*")):
        if path.is_file() and (_CHATS_FILE.fullmatch(path.name) or _CHATS_ZIP.fullmatch(path.name)):
            yield from _in_file(path)


def _in_file(path: Path) -> Iterator[_File]:
    if path.suffix.lower() in _OTHER_ARCHIVES:
        raise UsageError(f"{path} is a {path.suffix} file. Unpack it first.")
    with path.open("rb") as stream:
        # Most of a zip is pictures, so it is not read whole.
        if not stream.peek().startswith(_ZIP_START):
            yield _File(str(path), stream.read())
            return
        with zipfile.ZipFile(stream) as archive:
            yield from _in_zip(archive, str(path))
            for member in _members(archive, _CHATS_ZIP):
                with zipfile.ZipFile(io.BytesIO(archive.read(member))) as inner:
                    yield from _in_zip(inner, f"{path}/{member}")


def _in_zip(archive: zipfile.ZipFile, name: str) -> Iterator[_File]:
    for member in _members(archive, _CHATS_FILE):
        yield _File(f"{name}/{member}", archive.read(member))


def _members(archive: zipfile.ZipFile, pattern: re.Pattern[str]) -> list[str]:
    return sorted(member for member in archive.namelist() if pattern.fullmatch(PurePosixPath(member).name))


def _json_values(file: _File) -> list[_Value]:
    """Each JSON value with its line, whether they stand one to a line or are spread over many."""
    text = _text(file, is_whole=True)
    decoder = json.JSONDecoder()
    values = []
    line = 1
    start = end = 0
    while found := _VALUE_START.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            data, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            problem = f"not valid JSON ({error.msg}: column {error.colno})"
            raise UsageError(f"{file.name}:{error.lineno}: {problem}.") from None
        except (RecursionError, ValueError):
            problem = "the JSON is nested too deeply, or holds too long a number"
            raise UsageError(f"{file.name}:{line}: {problem}.") from None
        values.append(_Value(line, data))
    return values


def _intact_lines(file: _File) -> tuple[list[_Value], int]:
    """The lines that are JSON objects, and how many others there are that are not blank."""
    lines = [line.strip("\ufeff\0 \t\r") for line in _text(file, is_whole=False).split("\n")]
    rows = []
    for number, line in enumerate(lines, 1):
        if line.startswith("{"):
            with suppress(RecursionError, ValueError):
                rows.append(_Value(number, json.loads(line)))
    return rows, sum(map(bool, lines)) - len(rows)


def _text(file: _File, *, is_whole: bool) -> str:
    """A file that is not whole may end inside a character."""
    try:
        return codecs.getincrementaldecoder(json.detect_encoding(file.data))().decode(file.data, final=is_whole)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding).count("\n") + 1
        problem = f"the file's encoding is not {error.encoding.upper()}"
        raise UsageError(f"{file.name}:{line}: {problem}. Save it as UTF-8.") from None


# Messages as an API takes them, and the proxy's own exports


def _read_plain(values: list[_Value], name: str) -> list[Saved]:
    """If every JSON value of the file is a message, they form one conversation. Otherwise each value is a conversation,
    or the only value is a list of them. A conversation is a list of messages, or an object with `messages`. Its
    protocol is the one it names, or else is inferred from its fields.
    """
    if not values:
        raise UsageError(f"{name} is empty. {_SHAPES}")
    return [_conversation(value.data, where=f"{name}:{value.line}") for value in _as_conversations(values)]


def _as_conversations(values: list[_Value]) -> list[_Value]:
    first = values[0]
    if all(_is_message(value.data) for value in values):
        return [_Value(first.line, [value.data for value in values])]
    if len(values) == 1 and isinstance(as_object(first.data).get("conversations"), list) and "user" in first.data:
        return [_Value(first.line, conversation) for conversation in first.data["conversations"]]  # a user's export
    if len(values) == 1 and _is_list_of_conversations(first.data):
        return [_Value(first.line, conversation) for conversation in first.data]
    return values


def _is_list_of_conversations(value: Any) -> bool:
    return isinstance(value, list) and len(value) > 0 and not any(_is_message(entry) for entry in value)


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and "messages" not in value and ("role" in value or "type" in value)


def _conversation(value: Any, where: str) -> Saved:
    document = {"messages": value} if isinstance(value, list) else value
    if not isinstance(document, dict) or "messages" not in document:
        raise UsageError(f"{where}: this is not a conversation, as it has no 'messages'.{_fields(value)} {_SHAPES}")
    # The rows of any program's log have a `type`, as Responses items do.
    rows = as_objects(document["messages"])
    if rows and "protocol" not in document and not any(row.keys() & {"role", "call_id"} for row in rows):
        raise UsageError(f"{where}: this is not a conversation, as nothing has a 'role'.{_fields(rows[0])} {_SHAPES}")
    protocol = document.get("protocol") or _infer_protocol(document)
    adapter = ADAPTERS.get(str(protocol))
    if adapter is None:
        raise UsageError(f"{where}: 'protocol' must be one of {', '.join(ADAPTERS)}.")
    try:
        if "branches" in document and document["messages"] == []:  # all of its newest branch had been deleted
            request = replace(adapter.from_export({**document, "messages": [_ANY_MESSAGE]}), items=[])
        else:
            request = adapter.from_export(document)
    except ProxyError as error:
        raise UsageError(f"{where}: {error}") from None

    # Number the messages as the file does: some protocols keep the system prompt outside the list.
    first_number = 1 + request.offset - len(request.system_messages)
    for number, item in enumerate([*request.system_messages, *request.items], start=first_number):
        try:
            _check_message(adapter, item)
        except ValueError as error:
            raise UsageError(f"{where}: message {number} is not valid: {error}.") from None
    return Saved(adapter, request, document, id=as_text(document.get("id")) if "branches" in document else "")


def _fields(value: Any) -> str:
    """They help the user to tell which program wrote the file."""
    names = one_line(", ".join(as_object(value)), _FIELDS_CHARACTERS)
    return f" The fields here are: {names}." if names else ""


def _check_message(adapter: ProtocolAdapter, item: Object) -> None:
    jsonio.check_depth(item)
    adapter.read(item)
    other_fields = item.keys() - {"role"}
    if "role" in item and other_fields and other_fields <= _FOREIGN_FIELDS:
        raise ValueError("it has no 'content'")


def _infer_protocol(document: Object) -> str:
    items = as_objects(document["messages"])
    part_types = {str(part.get("type")) for item in items for part in as_objects(item.get("content"))}
    if "system" in document or part_types & {"tool_use", "tool_result"}:
        return "messages"
    if "instructions" in document or part_types & {"input_text", "output_text"}:
        return "responses"
    if any("type" in item and "role" not in item for item in items):  # a function call or a reasoning item
        return "responses"
    return "chat"
