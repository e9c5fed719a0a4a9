"""Content parts, which the three protocols spell in much the same way."""

import re
from collections.abc import Iterator
from typing import Any

from context_proxy.history.content import Kind, Part
from context_proxy.history.messages import digest
from context_proxy.text import jsonio
from context_proxy.text.clipping import clip
from context_proxy.text.jsonio import Object, as_object, as_text

IMAGE_TOKENS = 800
_TEXT_TYPES = ("text", "input_text", "output_text")
_BLOB_LENGTH = 512
_WRAPPED_BASE64 = re.compile(r"data:[^,]*;base64,|([A-Za-z0-9+/]{60,}\r?\n){2}")
_CALLS_AND_RESULTS = ("tool_use", "tool_result")  # the Messages protocol shortens these itself


def read_content(content: Any) -> list[Part]:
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
    kind = as_text(part.get("type"))
    if kind in _TEXT_TYPES or (not kind and "text" in part):
        return Part(Kind.TEXT, as_text(part.get("text")))
    if kind == "refusal":
        return Part(Kind.TEXT, as_text(part.get("refusal")))
    if kind in ("thinking", "redacted_thinking"):
        return Part(Kind.THINKING, as_text(part.get("thinking")), estimate=len(as_text(part.get("data"))) // 8)
    if kind == "document" and as_object(part.get("source")).get("type") == "text":
        return Part(Kind.TEXT, as_text(part["source"].get("data")))
    return opaque(part)


def opaque(part: Object) -> Part:
    """Media, or a part of unknown type: counted by its kind, and never fetched or decoded. Prose in it is read."""
    kind = as_text(part.get("type"))
    strings = list(_strings(part))
    blob = sum(len(text) for text in strings if _is_blob(text))
    prose = "\n".join(filter(_is_prose, strings))
    if "image" in kind or kind == "computer_screenshot":
        low = "low" in (part.get("detail"), as_object(part.get("image_url")).get("detail"))
        name, estimate = "image", 100 if low else IMAGE_TOKENS
    elif "audio" in kind:
        name, estimate = "audio", 100 + blob // 1500
    elif "file" in kind or "video" in kind or kind == "document":
        name, estimate = "video" if "video" in kind else "file", 1000 + blob // 1000
    else:
        name = kind[:40] or "unknown part"
        estimate = 16 + max(sum(map(len, strings)) - blob - len(prose), 0) // 3 + min(blob // 8, IMAGE_TOKENS)
    identity = digest(jsonio.dumps(sorted(strings))).hex()
    return Part(Kind.MEDIA, prose, identity, name, estimate)


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        value = [child for key, child in value.items() if key not in ("cache_control", "status")]
    if isinstance(value, list):
        for child in value:
            yield from _strings(child)
    elif value is not None and value != "":
        yield str(value)


def _is_prose(text: str) -> bool:
    start = text[:_BLOB_LENGTH]
    return (" " in start or "\n" in start or not start.isascii()) and not _WRAPPED_BASE64.match(start)


def _is_blob(text: str) -> bool:
    return len(text) > _BLOB_LENGTH and not _is_prose(text)


def call_arguments(value: Any) -> str:
    """One spelling for a call's arguments, since clients parse them and write them out again."""
    try:
        parsed = jsonio.loads(jsonio.encode_text(value)) if isinstance(value, str) else value
        return jsonio.dumps(parsed, sort=True).decode()
    except ValueError:
        return as_text(value)


def shorten_content(content: Any, keep: int, text_type: str) -> Any:
    """Long texts share `keep` characters. Media gives way to a note once it is dearer than the text that is left."""
    if isinstance(content, str):
        return clip(content, keep)
    if not isinstance(content, list):
        return content
    read = [
        Part(Kind.CALL) if as_object(part).get("type") in _CALLS_AND_RESULTS else read_part(part) for part in content
    ]
    share = keep // max(1, sum(part.kind is Kind.TEXT and len(part.text) > keep // len(read) for part in read))
    return [_shorten_part(part, form, keep, share, text_type) for part, form in zip(content, read, strict=True)]


def _shorten_part(part: Any, form: Part, keep: int, share: int, text_type: str) -> Any:
    if form.kind is Kind.MEDIA and len(form.text) > keep:
        return clip_strings(part, keep // max(1, sum(map(_is_prose, _strings(part)))))
    if form.kind is Kind.MEDIA and form.name in ("image", "audio", "video", "file") and form.estimate > keep // 4:
        return {"type": text_type, "text": f"[{form.name} left out]"}
    if form.kind is not Kind.TEXT or (text := clip(form.text, share)) == form.text:
        return part
    return {**part, "text": text} if isinstance(part, dict) and "text" in part else {"type": text_type, "text": text}


def clip_strings(value: Any, keep: int, blobs: bool = False) -> Any:
    """The same structure with shorter texts. A blob is left whole unless asked, since it may be signed."""
    if isinstance(value, dict):
        return {key: clip_strings(child, keep, blobs) for key, child in value.items()}
    if isinstance(value, list):
        return [clip_strings(child, keep, blobs) for child in value]
    return clip(value, keep) if isinstance(value, str) and (blobs or _is_prose(value)) else value


def shorten_object(value: Any, keep: int) -> Any:
    """A call's arguments must stay a JSON object, so the cuts are made inside its strings."""
    shortened = clip_strings(value, keep, blobs=True)
    if len(jsonio.dumps(shortened)) <= 3 * keep + 300:
        return shortened
    return {"shortened_arguments": clip(jsonio.dumps(value).decode(), keep)}


def shorten_arguments(text: Any, keep: int) -> Any:
    if not isinstance(text, str) or clip(text, keep) == text:
        return text
    try:
        value = jsonio.loads(jsonio.encode_text(text))
        jsonio.check_depth(value)
    except ValueError:
        return clip(text, keep)
    return jsonio.dumps(shorten_object(value, keep)).decode()


def with_prefix(message: Object, text: str, text_type: str = "text") -> Object:
    content = message.get("content")
    if isinstance(content, list):
        return {**message, "content": [{"type": text_type, "text": text}, *content]}
    return {**message, "content": text + as_text(content)}


def with_suffix(message: Object, text: str, text_type: str = "text") -> Object:
    content = message.get("content")
    if isinstance(content, list):
        return {**message, "content": [*content, {"type": text_type, "text": text}]}
    return {**message, "content": f"{as_text(content)}\n\n{text}"}


def as_parts(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [{"type": "text", "text": content}] if content else []


def without_cache_marks(item: Object) -> Object:
    bare = {key: value for key, value in item.items() if key != "cache_control"} if "cache_control" in item else item
    if not isinstance(content := bare.get("content"), list):
        return bare
    return {**bare, "content": [without_cache_marks(part) if isinstance(part, dict) else part for part in content]}


def with_cache_marks(items: list[Object], places: list[int], others: Any) -> list[Object]:
    """Anthropic allows four breakpoints. A client that marks its own messages is left alone."""
    elsewhere = jsonio.dumps(others) if places else b""
    spare = 4 - elsewhere.count(b'"cache_control":')
    # A mark with a short life may not come before one with a long life; ours come last, so they are always allowed.
    if not places or spare <= 0 or b'"cache_control":' in jsonio.dumps(items):
        return items
    marked = list(items)
    for place in places[-spare:]:
        parts = as_parts(marked[place].get("content"))
        if parts and isinstance(parts[-1], dict) and "thinking" not in as_text(parts[-1].get("type")):
            last = {**parts[-1], "cache_control": {"type": "ephemeral"}}
            marked[place] = {**marked[place], "content": [*parts[:-1], last]}
    return marked
