"""Text files as editors and shells really save them."""

import codecs

from context_proxy.errors import UsageError

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def decode(raw: bytes, name: str) -> str:
    encoding = next((encoding for mark, encoding in _MARKS.items() if raw.startswith(mark)), "utf-8-sig")
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{name}:{line}: the file's encoding is not UTF-8. Save it as UTF-8.") from None
    if "\0" in text[:200]:
        raise UsageError(f"{name}: it holds NUL bytes, so it is binary or UTF-16 with no mark. Save it as UTF-8.")
    if text.lstrip().startswith("```"):
        raise UsageError(f"{name}: it starts with a Markdown fence. Remove the lines with ```.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
