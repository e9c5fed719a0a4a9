"""As much of a text as an explanation shows, and where a search matches it."""

import re
import unicodedata

LONGEST_TEXT = 20_000
_LEAD = 1000  # characters shown before a match that lies deep in a longer text
_WHERE_IT_IS = " The export has the whole text."


def folded(text: str) -> str:
    """The same for any case, and whether or not an accent is a character of its own."""
    return unicodedata.normalize("NFC", text).casefold()


def find_text(text: str, search: str) -> re.Match[str] | None:
    return re.search(re.escape(search), text, re.IGNORECASE) if search else None


def excerpt(text: str, search: str = "", *, is_exported: bool = True) -> str:
    """A very long text's opening, or the part that matches. The note differs from a shortened message's on purpose."""
    if len(text) <= LONGEST_TEXT:
        return text
    match = find_text(text, search)
    start = max(0, match.start() - _LEAD) if match and match.end() > LONGEST_TEXT else 0
    end = start + LONGEST_TEXT
    note = "[{:,} more characters are not shown here.{}]"
    advice = _WHERE_IT_IS if is_exported else ""
    lines = [text[start:end]]
    if start:
        lines.insert(0, note.format(start, advice))
    if end < len(text):
        lines.append(note.format(len(text) - end, advice))
    return "\n".join(lines)
