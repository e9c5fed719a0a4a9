"""Reads and edits a message's content parts, which the protocols spell in much the same way.

Text and thinking are recognised by their type. Every other part is opaque: media, or a type that did not exist when
this was written. An opaque part is not fetched or decoded here. Its strings are collected, and each is one of:

- prose, such as the text of a search result, which is counted, summarised and clipped like any other text;
- a blob, such as base64 data, whose length is only a hint of what the provider will charge;
- something short, such as an ID or a URL.

What is read here goes into stored message IDs, so it has to stay the same from one release to the next.
"""

import re
from collections.abc import Iterator
from typing import Any

from context_proxy import size_limits
from context_proxy.errors import UpstreamError
from context_proxy.history.message import ID_BYTES, Effect, Kind, Part, digest, first_handle
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object, as_object, as_objects, as_text

_TEXT_TYPES = ("text", "input_text", "output_text")
THINKING_TYPES = ("thinking", "redacted_thinking")
MEDIA_NAMES = ("image", "audio", "video", "file")
SEALED_TYPES = ("compaction", "configuration_update", "tool_addition", "tool_removal")

# Token estimates for what cannot be counted as text. They are round figures that hold for any model, and are the ones
# stored. `media_tokens.py` replaces them where the model's own rule is known.
_IMAGE_TOKENS = 800
_LOW_DETAIL_IMAGE_TOKENS = 100
_AUDIO_BASE_TOKENS = 100
_AUDIO_CHARS_PER_TOKEN = 1500
_FILE_BASE_TOKENS = 1000
_FILE_CHARS_PER_TOKEN = 1000
_UNKNOWN_BASE_TOKENS = 16
_SHORT_STRING_CHARS_PER_TOKEN = 3
BLOB_CHARS_PER_TOKEN = 8  # for encrypted thinking, and for the data in a part of unknown type

_MAX_TYPE_LENGTH = 40  # of an unknown type's name, which becomes its placeholder in transcripts

# A string that runs this long with no space or line break is taken for data.
_BLOB_LENGTH = 512
# Base64 can have line breaks too. It shows by its data URL prefix, or by starting with two long unbroken lines.
_WRAPPED_BASE64 = re.compile(r"data:[^,]*;base64,|([A-Za-z0-9+/]{60,}\r?\n){2}")

# A client may change these between two sendings of the same part.
_VOLATILE_FIELDS = ("cache_control", "status")


_COMPACTION = Effect("compaction")  # each takes in the one before
_OFFERED = "offered "
_NAMING_FIELDS = ("server_name", "mcp_server_name", "server_label", "namespace", "name")


def read_content(content: Any) -> list[Part]:
    """Read a message's `content`: a string, a list of parts, or null. Raises ValueError for anything else."""
    if isinstance(content, str):
        return [Part(Kind.TEXT, content)]
    if content is None:
        return []
    if not isinstance(content, list):
        raise ValueError("its content must be a string or a list of parts")
    return [read_part(part) for part in content]


def read_part(part: Any) -> Part:
    if isinstance(part, str):
        return Part(Kind.TEXT, part)
    if not isinstance(part, dict):
        raise ValueError("each part of its content must be an object")

    part_type = as_text(part.get("type"))
    if part_type in _TEXT_TYPES or (not part_type and "text" in part):
        return Part(Kind.TEXT, as_text(part.get("text")))
    if part_type == "refusal":
        return Part(Kind.TEXT, as_text(part.get("refusal")))
    if part_type in THINKING_TYPES:
        encrypted = as_text(part.get("data"))
        return Part(Kind.THINKING, as_text(part.get("thinking")), estimate=len(encrypted) // BLOB_CHARS_PER_TOKEN)
    if part_type == "document" and as_object(part.get("source")).get("type") == "text":
        about = {field: part[field] for field in ("title", "context") if part.get(field)}
        return Part(
            Kind.TEXT, as_text(part["source"].get("data")), detail=jsonio.dumps(about).decode() if about else ""
        )
    return read_opaque(part)


def read_opaque(part: Object) -> Part:
    """Read media, or a part of unknown type."""
    part_type = as_text(part.get("type"))
    strings = list(strings_in(part))
    prose = "\n".join(filter(is_prose, strings))
    blob_length = sum(len(text) for text in strings if is_blob(text))

    if "image" in part_type or part_type == "computer_screenshot":
        name = "image"
        estimate = _LOW_DETAIL_IMAGE_TOKENS if _is_low_detail(part) else _IMAGE_TOKENS
    elif "audio" in part_type:
        name = "audio"
        estimate = _AUDIO_BASE_TOKENS + blob_length // _AUDIO_CHARS_PER_TOKEN
    elif "video" in part_type or "file" in part_type or part_type == "document":
        name = "video" if "video" in part_type else "file"
        estimate = _FILE_BASE_TOKENS + blob_length // _FILE_CHARS_PER_TOKEN
    else:
        name = part_type[:_MAX_TYPE_LENGTH] or "unknown part"
        short_length = max(sum(map(len, strings)) - blob_length - len(prose), 0)
        # The blob may well be a picture, so it is not allowed to cost more than one.
        blob_tokens = min(blob_length // BLOB_CHARS_PER_TOKEN, _IMAGE_TOKENS)
        estimate = _UNKNOWN_BASE_TOKENS + short_length // _SHORT_STRING_CHARS_PER_TOKEN + blob_tokens

    handle = first_handle(strings)
    if handle:
        identity, estimate = handle.identity.to_bytes(ID_BYTES).hex(), handle.estimate
    else:
        # The strings are sorted so that the order of the part's keys makes no difference.
        identity = digest(jsonio.dumps(sorted(strings))).hex()
    return Part(
        Kind.MEDIA, prose, id=identity, name=name, estimate=estimate, sealed=part_type in SEALED_TYPES, source=part
    )


def _is_low_detail(image: Object) -> bool:
    """Responses has `detail` on the part, and Chat Completions inside its `image_url`."""
    return image.get("detail") == "low" or as_object(image.get("image_url")).get("detail") == "low"


def strings_in(value: Any) -> Iterator[str]:
    """Every scalar in a JSON value as a string, apart from nulls, empty strings and volatile fields."""
    if isinstance(value, dict):
        for key, child in value.items():
            if key not in _VOLATILE_FIELDS:
                yield from strings_in(child)
    elif isinstance(value, list):
        for child in value:
            yield from strings_in(child)
    elif value is not None and value != "":
        yield str(value)


def is_prose(text: str) -> bool:
    """Whether a string looks like language. Only its start is examined, since it may be megabytes long."""
    start = text[:_BLOB_LENGTH]
    # Chinese and Japanese have no spaces, but encoded data is always ASCII.
    has_words = " " in start or "\n" in start or not start.isascii()
    return has_words and not _WRAPPED_BASE64.match(start)


def is_blob(text: str) -> bool:
    return len(text) > _BLOB_LENGTH and not is_prose(text)


# Calls, and JSON whose size nothing has checked yet


def read_call(*, call_id: str, name: str, arguments: Any) -> Part:
    """Read a tool call, whose arguments may be JSON text or a parsed value.

    Clients parse the arguments and write them out again, so they are brought to one spelling: compact, with sorted
    keys. Text that is not JSON, or has too many values to parse, stays as it is.
    """
    try:
        parsed = parse_arguments(arguments) if isinstance(arguments, str) else arguments
        text = jsonio.dumps(parsed, sort=True).decode()
    except ValueError:
        text = as_text(arguments)
    return Part(Kind.CALL, text, call_id, name)


def arguments_of(call: Part) -> Any:
    """Parsed, or else as text: a tool may take free text, such as a patch, and a call may have been cut off."""
    try:
        arguments = parse_arguments(call.text)
        jsonio.check_depth(arguments)
    except ValueError:
        return call.text
    return arguments


class TooManyValuesError(ValueError):
    """The text may be valid JSON, but is not parsed."""


def parse_arguments(text: str) -> Any:
    """A tool call's arguments. Raises ValueError for those that are to be treated as plain text."""
    data = jsonio.encode_text(text)
    if _exceeds(data, size_limits.MAX_ARGUMENT_VALUES):
        raise TooManyValuesError
    return jsonio.loads(data)


def parse_reply(data: bytes) -> Any:
    """Raises ValueError if it is not JSON, and UpstreamError if it has too many values."""
    most = size_limits.MAX_REPLY_VALUES
    if _exceeds(data, most):
        raise UpstreamError(502, "upstream_invalid_reply", f"The provider's reply holds over {most:,} JSON values.")
    return jsonio.loads(data)


def _exceeds(data: bytes, most: int) -> bool:
    """The limit on a request's values has seen neither replies nor the JSON inside a string."""
    return jsonio.may_exceed(data, most) and jsonio.count_values(data, most) > most


# Adding text to a message, whether its content is a string or a list of parts


def with_prefix(message: Object, text: str, *, text_type: str = "text") -> Object:
    """The message with `text`, which has any separator, before its content. `text_type` is that of a text part."""
    content = message.get("content")
    if isinstance(content, list):
        return {**message, "content": [{"type": text_type, "text": text}, *content]}
    return {**message, "content": text + as_text(content)}


def with_suffix(message: Object, text: str, *, text_type: str = "text") -> Object:
    """The message with `text` after its content, as a new part or a new paragraph."""
    content = message.get("content")
    if isinstance(content, list):
        return {**message, "content": [*content, {"type": text_type, "text": text}]}
    return {**message, "content": f"{as_text(content)}\n\n{text}"}


def merge_messages(first: Object, second: Object, *, text_type: str = "text") -> Object:
    """The second message, with the content of the first in front of its own."""
    before, after = first.get("content"), second.get("content")
    if isinstance(before, str) and isinstance(after, str):
        return {**second, "content": f"{before}\n\n{after}"}
    return {**second, "content": as_parts(before, text_type=text_type) + as_parts(after, text_type=text_type)}


def as_parts(content: Any, *, text_type: str = "text") -> list[Any]:
    """Content as a list of parts. An empty string gives none, since Anthropic refuses an empty text part."""
    if isinstance(content, list):
        return content
    if not content:
        return []
    return [{"type": text_type, "text": content}]


# The lasting effects of items that change the tools or the settings, or that stand for a compacted history


def effects_of_message(message: Object) -> tuple[Effect, ...]:
    """For Anthropic Messages."""
    settings = as_object(message.get("output_config"))
    effects = [Effect(name) for name, value in settings.items() if value is not None]
    for block in as_objects(message.get("content")):
        if block.get("type") == "compaction" and block.get("content"):  # with none, it failed and does nothing
            effects.append(_COMPACTION)
            for change in as_objects(block.get("tool_changes")):
                effects += _of_tool_change(change)
        elif block.get("type") in ("tool_addition", "tool_removal"):
            effects += _of_tool_change(block)
    return tuple(effects)


def effects_of_item(item: Object) -> tuple[Effect, ...]:
    """For Responses."""
    item_type = item.get("type")
    if item_type == "compaction":
        return (_COMPACTION,)
    if item_type == "additional_tools":
        return tuple(effect for tool in as_objects(item.get("tools")) for effect in _of_definition(tool))
    if item_type == "configuration_update":
        return tuple(_of_update(item))
    return ()


def _of_update(update: Object) -> Iterator[Effect]:
    for group, settings in update.items():
        if group != "tools":
            yield from (Effect(f"{group}.{name}") for name, value in as_object(settings).items() if value is not None)
    tools = as_object(update.get("tools"))
    if tools.get("replace") is not None:
        yield Effect(_OFFERED, resets=True)
    for entry in as_objects(tools.get("replace")) + as_objects(tools.get("add")):
        if "reference" in entry:
            yield from _of_reference(as_object(entry["reference"]))
        else:
            yield from _of_definition(as_object(entry.get("definition")) or entry)
    for reference in as_objects(tools.get("remove")):
        yield from _of_reference(reference)


def _of_tool_change(block: Object) -> Iterator[Effect]:
    tool = as_object(block.get("tool"))
    return _of_definition(as_object(tool["definition"])) if "definition" in tool else _of_reference(tool)


def _of_definition(tool: Object) -> Iterator[Effect]:
    """A tool has two settings.

    Its definition holds until it is defined again, even while the tool is withdrawn, since a later item may bring it
    back by name. Whether it is offered holds until the next item that names it.
    """
    for name in _names_of(tool):
        yield Effect(f"defined {name}")
        yield Effect(_OFFERED + name)


def _of_reference(reference: Object) -> Iterator[Effect]:
    for name in _names_of(reference):
        yield Effect(_OFFERED + name, needs=f"defined {name}")


def _names_of(tool: Object) -> list[str]:
    """A hosted tool has only a type. A namespace may come a few tools at a time, so each of those is named too."""
    name = "/".join(filter(None, (as_text(tool.get(field)) for field in _NAMING_FIELDS))) or as_text(tool.get("type"))
    members = tool.get("tools")
    if not isinstance(members, list) or not members:
        return [name]
    return [f"{name}/{as_text(as_object(member).get('name')) or as_text(member)}" for member in members]
