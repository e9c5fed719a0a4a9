"""Makes a message's content smaller while keeping it acceptable to the provider.

Every function takes a `Clip`, with the number of characters to aim for. That is a target and not a guarantee, so
callers measure the result. The structure survives wherever it can: a list of parts keeps its length and order, and
arguments that were a JSON object stay one. The cuts are made inside the strings, and each leaves a note of how much is
missing.
"""

import re
from typing import Any, NamedTuple

from context_proxy.history.message import Kind, Part
from context_proxy.protocols.parts import (
    MEDIA_NAMES,
    TooManyValuesError,
    is_prose,
    parse_arguments,
    read_part,
    strings_in,
)
from context_proxy.text import jsonio, plain
from context_proxy.text.jsonio import as_object

# The Messages protocol has tool calls and results among its content parts, and its adapter shortens those itself.
TOOL_BLOCK_TYPES = ("tool_use", "tool_result")

_CHARS_PER_TOKEN = 4  # the usual rule of thumb for English

# Each string in a call's arguments may keep all the characters, so the whole is allowed to be some times larger, with a
# fixed margin for keys and notes. Both are round figures.
_ARGUMENTS_FACTOR = 3
_ARGUMENTS_MARGIN = 300

# What `Clip.applied_to` adds to a text.
_ADDED = re.compile(rf'{plain.NOTE_PATTERN}|\nThis [a-z ]+ had \d+ \w+\. To read all of it: \w+\(ref="[\w.]+"\)')
WHOLE_ARGUMENTS = "shortened_arguments"  # the one argument that is left of a call whose structure had to go


class WayBack(NamedTuple):
    """How the model can fetch the whole of a shortened text."""

    tool: str
    ref: str
    what: str  # such as "tool result"


class Clip(NamedTuple):
    keep: int  # characters
    way_back: WayBack | None = None

    def shared_by(self, texts: int) -> "Clip":
        return self._replace(keep=self.keep // max(1, texts))

    def of_result(self, number: int) -> "Clip":
        """For one of several tool results in a message, counted from one."""
        way_back = self.way_back
        return self._replace(way_back=way_back and way_back._replace(ref=f"{way_back.ref}.{number}"))

    def applied_to(self, text: str) -> str:
        short = plain.clip(text, self.keep)
        if self.way_back is None or len(short) == len(text):
            return short
        tool, ref, what = self.way_back
        lines = text.count("\n") + 1
        size = f"{lines} lines" if lines > 1 else f"{len(text)} characters"
        short += f'\nThis {what} had {size}. To read all of it: {tool}(ref="{ref}")'
        return short if len(short) < len(text) else text


def shorten_content(content: Any, clip: Clip, *, text_type: str = "text") -> Any:
    """Shorten a message's `content`. `text_type` is the protocol's name for a text part."""
    if isinstance(content, str):
        return clip.applied_to(content)
    if not isinstance(content, list):
        return content

    readings = [_read_unless_tool_block(part) for part in content]
    share = _share_of_each_text(readings, clip)
    shortened = []
    for part, reading in zip(content, readings, strict=True):
        if reading.kind is Kind.TEXT:
            shortened.append(_shorten_text(part, reading, clip=share, text_type=text_type))
        elif reading.kind is Kind.MEDIA and not reading.sealed:
            shortened.append(_shorten_opaque(part, reading, clip=clip, text_type=text_type))
        else:
            shortened.append(part)
    return shortened


def shorten_arguments(text: Any, clip: Clip) -> Any:
    """Shorten a call's arguments, given as JSON text. Valid JSON stays valid."""
    if not isinstance(text, str):
        return text
    clipped = clip.applied_to(text)
    if clipped == text:
        return text
    try:
        arguments = parse_arguments(text)
        jsonio.check_depth(arguments)
    except TooManyValuesError:
        return jsonio.dumps({WHOLE_ARGUMENTS: clipped}).decode()
    except ValueError:
        return clipped
    return jsonio.dumps(shorten_parsed_arguments(arguments, clip)).decode()


def shorten_parsed_arguments(arguments: Any, clip: Clip) -> Any:
    """Shorten a call's arguments, given as a JSON value. An object stays an object, as providers require."""
    shortened = clip_strings(arguments, clip, prose_only=False)
    if len(jsonio.dumps(shortened)) <= _ARGUMENTS_FACTOR * clip.keep + _ARGUMENTS_MARGIN:
        return shortened
    # The bulk is in many small values, such as a long array of numbers, so the structure itself has to go.
    return {WHOLE_ARGUMENTS: clip.applied_to(jsonio.dumps(arguments).decode())}


def clip_strings(value: Any, clip: Clip, *, prose_only: bool = True) -> Any:
    """The same JSON structure with each string clipped. By default data is left whole, since it may be signed."""
    if isinstance(value, dict):
        return {key: clip_strings(child, clip, prose_only=prose_only) for key, child in value.items()}
    if isinstance(value, list):
        return [clip_strings(child, clip, prose_only=prose_only) for child in value]
    if isinstance(value, str) and (not prose_only or is_prose(value)):
        return clip.applied_to(value)
    return value


def kept_stretches(text: str, short: str) -> list[range]:
    """Where the text has what clipping left of it. There is nothing if a note has taken the place of all of it."""
    if short == text:
        return [range(len(text))]
    notes = [note for note in _ADDED.finditer(short) if note[0] not in text]
    if not notes or not text.startswith(short[: notes[0].start()]):
        return []
    ends = [*(note.start() for note in notes[1:]), len(short)]
    later = [short[note.end() : end] for note, end in zip(notes, ends, strict=True) if note.end() < end]
    kept = [range(notes[0].start())]
    for place, piece in enumerate(later, 1):
        find = text.rfind if place == len(later) else text.find  # the last is the text's own end
        start = find(piece, kept[-1].stop)
        if start >= 0:
            kept.append(range(start, start + len(piece)))
    return kept


def _read_unless_tool_block(part: Any) -> Part:
    if as_object(part).get("type") in TOOL_BLOCK_TYPES:
        return Part(Kind.CALL)
    return read_part(part)


def _share_of_each_text(readings: list[Part], clip: Clip) -> Clip:
    """Only the long texts share the characters, so that a caption does not halve the document beside it."""
    if len(readings) <= 1:
        return clip
    even_share = clip.keep // len(readings)
    long_texts = [part for part in readings if part.kind is Kind.TEXT and len(part.text) > even_share]
    return clip.shared_by(len(long_texts))


def _shorten_text(part: Any, reading: Part, *, clip: Clip, text_type: str) -> Any:
    text = clip.applied_to(reading.text)
    if text == reading.text:
        return part
    if isinstance(part, dict) and "text" in part:
        return {**part, "text": text}
    # A bare string, a refusal or a text document becomes an ordinary text part.
    return {"type": text_type, "text": text}


def _shorten_opaque(part: Any, reading: Part, *, clip: Clip, text_type: str) -> Any:
    if len(reading.text) > clip.keep:
        prose = [text for text in strings_in(part) if is_prose(text)]
        return clip_strings(part, clip.shared_by(len(prose)))
    # Media cannot be clipped. It gives way to a note once it costs more than the text that may stay.
    if reading.name in MEDIA_NAMES and reading.estimate > clip.keep // _CHARS_PER_TOKEN:
        return {"type": text_type, "text": f"[{reading.name} left out]"}
    return part
