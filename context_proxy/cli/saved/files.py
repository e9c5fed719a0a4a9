"""From a path to JSON values: the files in a zip or a folder, their encoding, and JSON Lines."""

import codecs
import io
import json
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from context_proxy.errors import UsageError

# A large export is split into numbered files, or into zips inside the zip.
_CHATS_FILE = re.compile(r"conversations(-\d+)?\.json", re.IGNORECASE)
_CHATS_ZIP = re.compile(r"conversations.*\.zip", re.IGNORECASE)
_OTHER_ARCHIVES = (".7z", ".bz2", ".gz", ".rar", ".tar", ".tgz", ".xz", ".zst")
_ZIP_START = b"PK\x03\x04"
# Between two values there may be white space, and a byte order mark where files were joined with `cat`.
_VALUE_START = re.compile(r"[^\s\ufeff]")


class File(NamedTuple):
    name: str  # for messages
    data: bytes


class Value(NamedTuple):
    line: int
    data: Any


def find(path: Path) -> Iterator[File]:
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


def _in_folder(folder: Path) -> Iterator[File]:
    for path in sorted(folder.rglob("*")):
        if path.is_file() and (_CHATS_FILE.fullmatch(path.name) or _CHATS_ZIP.fullmatch(path.name)):
            yield from _in_file(path)


def _in_file(path: Path) -> Iterator[File]:
    if path.suffix.lower() in _OTHER_ARCHIVES:
        raise UsageError(f"{path} is a {path.suffix} file. Unpack it first.")
    with path.open("rb") as stream:
        # Most of a zip is pictures, so it is not read whole.
        if not stream.peek().startswith(_ZIP_START):
            yield File(str(path), stream.read())
            return
        with zipfile.ZipFile(stream) as archive:
            yield from _in_zip(archive, str(path))
            for member in _members(archive, _CHATS_ZIP):
                with zipfile.ZipFile(io.BytesIO(archive.read(member))) as inner:
                    yield from _in_zip(inner, f"{path}/{member}")


def _in_zip(archive: zipfile.ZipFile, name: str) -> Iterator[File]:
    for member in _members(archive, _CHATS_FILE):
        yield File(f"{name}/{member}", archive.read(member))


def _members(archive: zipfile.ZipFile, pattern: re.Pattern[str]) -> list[str]:
    return sorted(member for member in archive.namelist() if pattern.fullmatch(PurePosixPath(member).name))


def json_values(file: File) -> list[Value]:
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
        values.append(Value(line, data))
    return values


def intact_lines(file: File) -> tuple[list[Value], int]:
    """The lines that are JSON objects, and how many others there are that are not blank."""
    lines = [line.strip("\ufeff\0 \t\r") for line in _text(file, is_whole=False).split("\n")]
    rows = []
    for number, line in enumerate(lines, 1):
        if line.startswith("{"):
            with suppress(RecursionError, ValueError):
                rows.append(Value(number, json.loads(line)))
    return rows, sum(map(bool, lines)) - len(rows)


def _text(file: File, *, is_whole: bool) -> str:
    """A file that is not whole may end inside a character."""
    try:
        return codecs.getincrementaldecoder(json.detect_encoding(file.data))().decode(file.data, final=is_whole)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding).count("\n") + 1
        problem = f"the file's encoding is not {error.encoding.upper()}"
        raise UsageError(f"{file.name}:{line}: {problem}. Save it as UTF-8.") from None
