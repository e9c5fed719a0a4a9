"""Reads a message's content parts, which the three protocols spell in much the same way.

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

from context_proxy.history.content import Kind, Part
from context_proxy.history.message import ID_BYTES, digest
from context_proxy.history.stubs import first_stub
from context_proxy.protocols.bounded_json import parse_arguments
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object, as_object, as_text

_TEXT_TYPES = ("text", "input_text", "output_text")
THINKING_TYPES = ("thinking", "redacted_thinking")
MEDIA_NAMES = ("image", "audio", "video", "file")
SEALED_TYPES = ("compaction", "configuration_update", "tool_addition", "tool_removal")

# Token estimates for what cannot be counted as text. They are round figures that hold for any model, and are the ones
# stored. `metering.py` replaces them where the model's own rule is known.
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

    stub = first_stub(strings)
    if stub:
        identity, estimate = stub.identity.to_bytes(ID_BYTES).hex(), stub.estimate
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
