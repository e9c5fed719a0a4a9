"""Reading index notes and query words out of a model's reply."""

import re
from collections.abc import Sequence

from context_proxy.recall.keys.prompts import Entry
from context_proxy.text.replies import is_refusal, without_reasoning

_NOTE = re.compile(r"^\W*(\d{1,9}(?:, ?\d{1,9})*): *(\S.*)", re.MULTILINE)


def read_notes(reply: str, entries: Sequence[Entry]) -> list[tuple[str, tuple[int, ...]]] | None:
    """Each note with the numbers that it cites. None if the reply is not notes; empty if it says there are none."""
    text = without_reasoning(reply).strip()
    if text.lower() in ("", "none"):
        return []
    known = {entry.number for entry in entries}
    notes = []
    for numbers, note in _NOTE.findall(text):
        cited = tuple(sorted(known.intersection(map(int, numbers.split(",")))))
        if cited:
            notes.append((note.strip(), cited))
    return notes or None


def read_query_words(reply: str) -> tuple[str, ...] | None:
    """None if the reply is not a list of words; empty if it says there are none."""
    text = without_reasoning(reply).strip()
    if text.lower() in ("", "none"):
        return ()
    if is_refusal(text):
        return None
    return tuple(dict.fromkeys(re.findall(r"\w+", text))) or None
