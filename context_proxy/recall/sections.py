"""A message as the recall tool searches and shows it: in sections, each with one speaker.

Each tool result is a section, and so is what stands between or around them. A call's arguments are decoded, so that
code has its real line breaks and quotes:

    [calls edit]
    path:
    src/app.py
    edits[0].old:
    print("hello")

That is why the tool's offsets are not those of `Content.text()`. They count through the sections, one after another.
"""

from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from context_proxy.history.content import Content, Kind, Part, Role
from context_proxy.history.exchange import Ref
from context_proxy.history.message import MessageReader, Path
from context_proxy.protocols.bounded_json import arguments_of
from context_proxy.recall.calls import Calls
from context_proxy.text import jsonio


class Section(Struct, frozen=True, eq=False):
    ref: Ref  # the narrowest one that reads it
    offset: int  # where it starts in the text that this ref reads
    text: str
    role: Role
    name: str  # of the speaker, if the message gives one
    result: Part | None  # the part that opens it, if it is a tool result


def sections_of(content: Content, index: int) -> list[Section]:
    """A result has a section even if it is empty, so that results keep their numbers."""
    groups = _grouped(content)
    has_one_section = len(groups) == 1
    sections = []
    offset = results = 0
    for result, texts in groups:
        text = "\n".join(texts)
        role = content.role
        if role is Role.MIXED:
            role = Role.TOOL if result else Role.USER
        if result and not has_one_section:
            results += 1
            sections.append(Section(Ref(index, results), 0, text, role, content.name, result))
        else:
            sections.append(Section(Ref(index), offset, text, role, content.name, result))
        offset += len(text)
    return sections


def tool_name(section: Section, path: Path, reader: MessageReader) -> str:
    """The tool whose result this is; empty if it is none, or if its call is not on the path."""
    if section.result is None:
        return ""
    call = Calls(path, reader).answered_by(path[section.ref.message], section.result.id)
    return call.part.name if call else ""


def _grouped(content: Content) -> list[tuple[Part | None, list[str]]]:
    # Only the Messages protocol nests a result's parts. In the others, the whole message is the result.
    nests = content.role is Role.MIXED or any(part.in_result for part in content.parts)
    groups: list[tuple[Part | None, list[str]]] = []
    for part in content.parts:
        if part.kind is Kind.RESULT:
            groups.append((part, []))
            continue
        text = _call_text(part) if part.kind is Kind.CALL else part.plain_text()
        if not text:
            continue
        if not groups or (nests and groups[-1][0] and not part.in_result):
            groups.append((None, []))
        groups[-1][1].append(text)
    return groups


def _call_text(call: Part) -> str:
    values = (spelt(name, value) for name, value in named_values(arguments_of(call)))
    return "\n".join([call_heading(call), *values])


def call_heading(call: Part) -> str:
    return f"[calls {call.name}]"


def named_values(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves of a call's arguments, in order. A list that holds no text is one leaf."""
    if isinstance(value, dict) and value:
        for key, child in value.items():
            yield from named_values(child, f"{name}.{key}" if name else key)
    elif isinstance(value, list) and any(isinstance(child, str | dict | list) for child in value):
        for place, child in enumerate(value):
            yield from named_values(child, f"{name}[{place}]")
    else:
        yield name, value


def spelt(name: str, value: Any) -> str:
    text = value if isinstance(value, str) else jsonio.dumps(value).decode()
    return f"{name}:\n{text}" if name else text
