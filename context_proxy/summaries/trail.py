"""The files that an agent's folded calls named. They are taken from the arguments, so no model can garble them."""

import re
from collections.abc import Iterator
from typing import Any

from context_proxy.history.content import Kind, Role
from context_proxy.history.message import MessageReader, Path
from context_proxy.history.records import Span
from context_proxy.protocols.bounded_json import arguments_of
from context_proxy.text import jsonio

_HEADING = "\nFiles named in earlier tool calls, latest first: "
_MOST_MESSAGES = 600  # how far back from the cut it looks
_LONGEST_PATH = 260
_COMMAND_CHARACTERS = 2000  # the rest of a longer command is the text that it writes

PATH_ARGUMENT = re.compile(r"(?:path|file|filename|file_name)s?\Z", re.IGNORECASE)
COMMAND_ARGUMENT = re.compile(r"(?:cmd|command)s?\Z", re.IGNORECASE)
_PATCHED_FILE = re.compile(r"^\*\*\* (?:Add|Update|Delete) File: (.+)$", re.MULTILINE)
# A word of a command that ends in a file's extension.
_FILE_IN_COMMAND = re.compile(r"""(?<![^\s"'<>=])[\w./~@-]{0,250}\w\.[A-Za-z]\w{0,5}(?![^\s"';|&)])""")


def render_trail(path: Path, folded: Span, tokens: int, reader: MessageReader) -> str:
    """A line of at most so many tokens, or nothing. Each name is a JSON string, so none can pass for an instruction."""
    left = tokens - reader.count(_HEADING)
    quoted: dict[str, str] = {}
    for name in _names(path, folded, reader) if left > 0 else ():
        if name not in quoted:
            quote = jsonio.dumps(name).decode()
            left -= reader.count(quote) + 1
            if left < 0:
                break
            quoted[name] = quote
    return _HEADING + ", ".join(quoted.values()) if quoted else ""


def _names(path: Path, folded: Span, reader: MessageReader) -> Iterator[str]:
    for message in reversed(path[max(folded.start, folded.end - _MOST_MESSAGES) : folded.end]):
        if message.role is not Role.ASSISTANT:
            continue
        for part in reversed(reader.content(message).parts):
            if part.kind is Kind.CALL:
                names = _names_in(arguments_of(part), argument="")
                yield from (name for name in names if 0 < len(name) <= _LONGEST_PATH and name.isprintable())


def _names_in(value: Any, argument: str) -> Iterator[str]:
    if isinstance(value, dict):
        for name, child in value.items():
            yield from _names_in(child, name)
    elif isinstance(value, list):
        for child in value:
            yield from _names_in(child, argument)
    elif not isinstance(value, str):
        return
    elif PATH_ARGUMENT.search(argument):
        yield value
    elif "*** " in value:
        yield from _PATCHED_FILE.findall(value)
    elif COMMAND_ARGUMENT.search(argument):
        yield from _FILE_IN_COMMAND.findall(value[:_COMMAND_CHARACTERS].partition("\n")[0])
