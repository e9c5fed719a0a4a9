"""Which of a summariser's replies are good enough to keep."""

import re

from context_proxy.history.message import CountTokens
from context_proxy.summaries.digest import without_middle
from context_proxy.summaries.message import without_marker
from context_proxy.summaries.prompts import SPEAKER_LINE, Source, Task
from context_proxy.text.plain import is_refusal, whole_sentences, without_reasoning

# People in a chat are named in the `name` field, or in front of their text: "[10:32] Ann: ...".
_NAME = r"(?:\[[^\]\n]{1,60}\] ?)?([^\W\d][\w.'’-]{0,24}(?: [\w.'’-]{1,24}){0,2})"

_ENTRY = re.compile(rf"^(?:USER|ASSISTANT)(?: \(([^)\n]*)\))?: (?:{_NAME}(?:: |：))?", re.MULTILINE)

_LABELLED_LINE = re.compile(rf"^[ \t]*(\*\*)?{_NAME}(?:\*\*)?[:：](?:\*\*)?[ \t]*(\S.*)", re.MULTILINE)

_ROLES = ("user", "assistant", "human", "ai", "bot", "model")

_QUOTED = re.compile(r'"[^"]*"|“[^“”]*”|`[^`]*`')

_TALK = re.compile(r"\b(?:I|[Mm]y|[Yy]our?)\b|[?!](?:\s|$)|[？！]")

_ONE_SENTENCE_TOKENS = 64  # one sentence may be longer than a very short turn

# A reply is a copy if most of its pieces stand in the transcript as they are.
_PIECE_CHARACTERS = 40

_MOST_PIECES = 100

_FEWEST_PIECES = 4

_COPIED_SHARE = 0.8


class BadSummaryError(Exception):
    """The message is the reason."""


def accept(reply: str, source: Source, *, cut_off: bool, limit: int, count: CountTokens) -> str:
    """The reply as it may be stored, within `limit` tokens. Raises BadSummaryError."""
    text = without_marker(without_reasoning(reply)).strip()
    if cut_off:
        text = whole_sentences(text)
        if not text:
            raise BadSummaryError("it was cut off before a sentence ended")
    if not text:
        raise BadSummaryError("it was empty")
    if is_refusal(text):
        raise BadSummaryError("it was a refusal")
    if SPEAKER_LINE.search(text) or "<transcript" in text or _is_copy(text, source) or _goes_on(text, source):
        raise BadSummaryError("it echoed or continued the transcript")
    if count(text) > max(_ONE_SENTENCE_TOKENS, source.tokens):
        raise BadSummaryError("it was longer than the transcript")
    return without_middle(text, limit, count)


def _goes_on(text: str, source: Source) -> bool:
    """Whether the reply has a line of one of the chat's speakers, or opens with someone talking.

    A summary may have labels too, as in "Goal: ..." or "**Ann:** lost her job", so a label alone is not enough.
    """
    lines = _LABELLED_LINE.findall(text)
    if not lines:
        return False
    entries = _ENTRY.findall(source.text)
    labels = [label for _, label in entries if label]
    speakers = {name for name, _ in entries} | set(labels if len(labels) >= max(len(entries) / 2, 2) else ())
    if any(label in speakers and not bold for bold, label, _ in lines):
        return True
    _, label, words = lines[0]
    is_someone = label.lower() in _ROLES or label in source.text or any(label == line[1] for line in lines[1:])
    return is_someone and bool(_LABELLED_LINE.match(text) and _TALK.search(_QUOTED.sub("", words)))


def _is_copy(text: str, source: Source) -> bool:
    if source.task is Task.MERGE:
        return False  # keeping good sentences as they are is what a merge should do
    pieces = min(len(text) // _PIECE_CHARACTERS, _MOST_PIECES)
    starts = range(0, pieces * _PIECE_CHARACTERS, _PIECE_CHARACTERS)
    copied = [start for start in starts if text[start : start + _PIECE_CHARACTERS] in source.text]
    return pieces >= _FEWEST_PIECES and len(copied) >= _COPIED_SHARE * pieces
