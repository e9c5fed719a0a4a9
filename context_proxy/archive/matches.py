"""Why recall chose a message, in sentences for people.

A checkpoint has clues only for what cannot be worked out again. The question's own words are matched here.
"""

from collections.abc import Iterable

from context_proxy.history import voices
from context_proxy.history.content import Kind
from context_proxy.history.message import MessageReader, Path
from context_proxy.history.records import Note
from context_proxy.planning.checkpoint import Checkpoint, Clue, Passage
from context_proxy.recall.calls import Calls
from context_proxy.recall.keywords import matching_words
from context_proxy.recall.passages import text_of
from context_proxy.recall.rank import TOPIC_MESSAGES
from context_proxy.text.plain import clip

_QUESTION_CHARACTERS = 4000
_MOST_WORDS = 8
# Where a message may stand whose match lifts this one, the likeliest first.
_NEIGHBOURS = [sign * distance for distance in range(1, TOPIC_MESSAGES + 1) for sign in (-1, 1)]
_PLAIN_CLUES = {
    "meaning": "It is close to the question in meaning.",
    "day": "It arrived on a day that the question names.",
}


class Matches:
    """The passages that were recalled for one question."""

    def __init__(
        self, question: int, checkpoint: Checkpoint, path: Path, reader: MessageReader, notes: Iterable[Note]
    ) -> None:
        self._checkpoint = checkpoint
        self._recalled = checkpoint.recalled[question]
        self._path = path
        self._reader = reader
        self._notes = notes
        self._matched: dict[int, bool] = {}
        content = reader.content(path[question])
        self._question = clip("\n".join(voices.spoken_texts(content)) or content.text(), _QUESTION_CHARACTERS)

    def reasons(self, index: int) -> list[str]:
        if self._checkpoint.version == 1:
            return []  # its passages were found by another search, which this one cannot explain
        reasons = [self._worded(clue) for clue in self._clues(index)]
        words = self._shared_words(index)[:_MOST_WORDS]
        if words:
            noun = "word" if len(words) == 1 else "words"
            reasons.append(f"It has the question's {noun} {', '.join(f'“{word}”' for word in words)}.")
        return reasons or [self._indirect_reason(index)]

    def _clues(self, index: int) -> list[Clue]:
        return [clue for clue in self._recalled.clues if clue.message == index]

    def _passages(self, index: int) -> list[Passage]:
        return [passage for passage in self._recalled.passages if passage.message == index]

    def _shared_words(self, index: int) -> list[str]:
        content = self._reader.content(self._path[index])
        text = content.text()
        quoted = [text_of(passage, text) for passage in self._passages(index)] or [text]
        return matching_words(self._question, "\n".join([content.name, *quoted]))

    def _worded(self, clue: Clue) -> str:
        if clue.source == "notes":
            note = next((note for note in self._notes if clue.message in note.messages and note.key == clue.key), None)
            return f"The question matches a note on it: “{note.text}”" if note else "The question matches a note on it."
        if clue.source == "query words":
            return f"It matches “{clue.key}”, which a model suggested as a search for the question."
        if clue.source == "definition":
            return f"It defines “{clue.key}”."
        return _PLAIN_CLUES.get(clue.source, f"The search by {clue.source} found it.")

    def _indirect_reason(self, index: int) -> str:
        message, calls = self._path[index], Calls(self._path, self._reader)
        for call_id in sorted(self._reader.content(message).ids(Kind.RESULT)):
            call = calls.answered_by(message, call_id)
            if call and self._passages(call.message) and self._has_matched(call.message):
                return f"It is the result of the call in message {call.message + 1}, which matched."
        for distance in _NEIGHBOURS:
            if self._has_matched(index + distance):
                place = "next to" if abs(distance) == 1 else "near"
                return f"It stands {place} message {index + distance + 1}, which matched."
        return "It has none of the question's words. It or a neighbour matches the task, or the turn before."

    def _has_matched(self, index: int) -> bool:
        if index not in self._matched:
            is_hidden = 0 <= index < len(self._path) and self._checkpoint.is_hidden(index)
            self._matched[index] = is_hidden and bool(self._clues(index) or self._shared_words(index))
        return self._matched[index]
