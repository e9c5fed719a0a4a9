"""As much of a text as an explanation shows."""

import re

_LONGEST_TEXT = 20_000
_LEAD = 1000  # characters shown before a match that lies deep in a longer text
_WHERE_IT_IS = " The export has the whole text."


def excerpt(text: str, search: str = "", *, is_exported: bool = True) -> str:
    """A very long text's opening, or the part that matches. The note differs from a shortened message's on purpose."""
    if len(text) <= _LONGEST_TEXT:
        return text
    match = re.search(re.escape(search), text, re.IGNORECASE)
    start = max(0, match.start() - _LEAD) if match and match.end() > _LONGEST_TEXT else 0
    end = start + _LONGEST_TEXT
    note = "[{:,} more characters are not shown here.{}]"
    advice = _WHERE_IT_IS if is_exported else ""
    lines = [text[start:end]]
    if start:
        lines.insert(0, note.format(start, advice))
    if end < len(text):
        lines.append(note.format(len(text) - end, advice))
    return "\n".join(lines)
