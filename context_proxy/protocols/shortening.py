"""Makes a message's content smaller while keeping it acceptable to the provider.

Every function takes `keep`, the number of characters to aim for. It is a target and not a guarantee, so callers measure
the result. The structure survives wherever it can: a list of parts keeps its length and order, and arguments that were
a JSON object stay one. The cuts are made inside the strings, and each leaves a note of how much is missing.
"""

from typing import Any

from context_proxy.history.content import Kind, Part
from context_proxy.protocols.parts import is_prose, read_part, strings_in
from context_proxy.text import jsonio
from context_proxy.text.clipping import clip
from context_proxy.text.jsonio import as_object

# The Messages protocol has tool calls and results among its content parts, and its adapter shortens those itself.
TOOL_BLOCK_TYPES = ("tool_use", "tool_result")

_MEDIA_NAMES = ("image", "audio", "video", "file")
_CHARS_PER_TOKEN = 4  # the usual rule of thumb for English

# Each string in a call's arguments may keep `keep` characters, so the whole is allowed to be some times larger, with a
# fixed margin for keys and notes. Both are round figures.
_ARGUMENTS_FACTOR = 3
_ARGUMENTS_MARGIN = 300


def shorten_content(content: Any, keep: int, *, text_type: str = "text") -> Any:
    """Shorten a message's `content`. `text_type` is the protocol's name for a text part."""
    if isinstance(content, str):
        return clip(content, keep)
    if not isinstance(content, list):
        return content

    readings = [_read_unless_tool_block(part) for part in content]
    share = _share_of_each_text(readings, keep)
    shortened = []
    for part, reading in zip(content, readings, strict=True):
        if reading.kind is Kind.TEXT:
            shortened.append(_shorten_text(part, reading, keep=share, text_type=text_type))
        elif reading.kind is Kind.MEDIA:
            shortened.append(_shorten_opaque(part, reading, keep=keep, text_type=text_type))
        else:
            shortened.append(part)
    return shortened


def _read_unless_tool_block(part: Any) -> Part:
    if as_object(part).get("type") in TOOL_BLOCK_TYPES:
        return Part(Kind.CALL)
    return read_part(part)


def _share_of_each_text(readings: list[Part], keep: int) -> int:
    """`keep` is divided among the long texts alone, so that a caption does not halve the document beside it."""
    if len(readings) <= 1:
        return keep
    even_share = keep // len(readings)
    long_texts = [part for part in readings if part.kind is Kind.TEXT and len(part.text) > even_share]
    return keep // max(1, len(long_texts))


def _shorten_text(part: Any, reading: Part, *, keep: int, text_type: str) -> Any:
    text = clip(reading.text, keep)
    if text == reading.text:
        return part
    if isinstance(part, dict) and "text" in part:
        return {**part, "text": text}
    # A bare string, a refusal or a text document becomes an ordinary text part.
    return {"type": text_type, "text": text}


def _shorten_opaque(part: Any, reading: Part, *, keep: int, text_type: str) -> Any:
    if len(reading.text) > keep:
        prose = [text for text in strings_in(part) if is_prose(text)]
        return clip_strings(part, keep // max(1, len(prose)))
    # Media cannot be clipped. It gives way to a note once it costs more than the text that may stay.
    if reading.name in _MEDIA_NAMES and reading.estimate > keep // _CHARS_PER_TOKEN:
        return {"type": text_type, "text": f"[{reading.name} left out]"}
    return part


def clip_strings(value: Any, keep: int, *, prose_only: bool = True) -> Any:
    """The same JSON structure with each string clipped. By default data is left whole, since it may be signed."""
    if isinstance(value, dict):
        return {key: clip_strings(child, keep, prose_only=prose_only) for key, child in value.items()}
    if isinstance(value, list):
        return [clip_strings(child, keep, prose_only=prose_only) for child in value]
    if isinstance(value, str) and (not prose_only or is_prose(value)):
        return clip(value, keep)
    return value


def shorten_parsed_arguments(arguments: Any, keep: int) -> Any:
    """Shorten a call's arguments, given as a JSON value. An object stays an object, as providers require."""
    shortened = clip_strings(arguments, keep, prose_only=False)
    if len(jsonio.dumps(shortened)) <= _ARGUMENTS_FACTOR * keep + _ARGUMENTS_MARGIN:
        return shortened
    # The bulk is in many small values, such as a long array of numbers, so the structure itself has to go.
    return {"shortened_arguments": clip(jsonio.dumps(arguments).decode(), keep)}


def shorten_arguments(text: Any, keep: int) -> Any:
    """Shorten a call's arguments, given as JSON text. Valid JSON stays valid."""
    if not isinstance(text, str):
        return text
    clipped = clip(text, keep)
    if clipped == text:
        return text
    try:
        arguments = jsonio.loads(jsonio.encode_text(text))
        jsonio.check_depth(arguments)
    except ValueError:
        return clipped
    return jsonio.dumps(shorten_parsed_arguments(arguments, keep)).decode()
