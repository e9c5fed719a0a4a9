"""The search indexes of one user's memory. Each is built when it is first needed, and then only added to.

A hit counts only if its message is still at its address, so the rows of an edited branch can stay. Those of a deleted
conversation may not: then all the indexes are thrown away.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice

from context_proxy.history.message import Message, MessageReader
from context_proxy.history.records import Note
from context_proxy.memory.references import JoinedPath, Pasts
from context_proxy.recall.embeddings import PassageVectors
from context_proxy.recall.key_search import NoteIndex
from context_proxy.recall.memory.past import PastConversation, common_length
from context_proxy.recall.word_search import MessageWords

# Whether a word is rare decides whether anything is recalled at all, and a new user's few messages cannot tell.
_ASSUMED_ROWS = 100
_MESSAGES_AT_ONCE = 2000  # in one thread
_ID_BYTES = 100  # memory


class WordsOfUser:
    def __init__(self) -> None:
        self.index = MessageWords(_ASSUMED_ROWS)
        self.made_from: Pasts = {}
        # Conversations that open in the same way have the same messages, which are indexed once.
        self._indexed: set[bytes] = set()
        self._repeated: set[bytes] = set()

    @property
    def memory_bytes(self) -> int:
        return self.index.memory_bytes + _ID_BYTES * len(self._indexed)

    async def update(self, pasts: Pasts, reader: MessageReader) -> None:
        """Hold the index's lock, and let it run to its end."""
        changed = _changed(pasts, self.made_from)
        edited_away = {message.id for past in changed for message in self._edited_away(past)}
        self._indexed -= edited_away
        if edited_away & self._repeated or self.index.passages.message_count > 2 * len(self._indexed) + _ASSUMED_ROWS:
            self.index.clear()
            self.made_from, self._indexed, self._repeated = {}, set(), set()
            changed = _changed(pasts, {})
        path = JoinedPath((), reader, pasts)
        new = (message for past in changed for message in self._new_in(past))
        while batch := list(islice(new, _MESSAGES_AT_ONCE)):
            await self.index.add(batch, path, path.reader)
        self.made_from = pasts

    def _edited_away(self, past: PastConversation) -> Iterable[Message]:
        before = self.made_from.get(past.uid)
        return before.messages[common_length(before.messages, past.messages) :] if before else ()

    def _new_in(self, past: PastConversation) -> Iterator[Message]:
        before = self.made_from.get(past.uid)
        for message in past.messages[common_length(before.messages, past.messages) if before else 0 :]:
            if message.id in self._indexed:
                self._repeated.add(message.id)
            else:
                self._indexed.add(message.id)
                yield message


class NotesOfUser:
    def __init__(self) -> None:
        self.index = NoteIndex(_ASSUMED_ROWS)
        self.made_from: Pasts = {}

    async def update(self, pasts: Pasts) -> None:
        """Hold the index's lock, and let it run to its end."""
        changed = _changed(pasts, self.made_from)
        before = {note for past in changed if past.uid in self.made_from for note in self.made_from[past.uid].notes}
        notes: list[Note] = [note for past in changed for note in past.notes]
        if before.difference(notes):  # an edit has ended some
            self.index.clear()
            before, notes = set(), [note for past in _changed(pasts, {}) for note in past.notes]
        new = [note for note in notes if note not in before]
        if new:
            await self.index.add(new)
        self.made_from = pasts


class VectorsOfUser:
    """By one model."""

    def __init__(self) -> None:
        self.index = PassageVectors()
        self.asked_for: dict[int, PastConversation] = {}  # those whose stored vectors have been read
        self.incomplete: dict[int, None] = {}  # those of them that lacked some, the latest last


class Indexes:
    def __init__(self) -> None:
        self.words = WordsOfUser()
        self.notes = NotesOfUser()
        self.vectors: defaultdict[str, VectorsOfUser] = defaultdict(VectorsOfUser)

    @property
    def memory_bytes(self) -> int:
        vectors = sum(of_model.index.memory_bytes for of_model in self.vectors.values())
        return self.words.memory_bytes + self.notes.index.memory_bytes + vectors


def _changed(pasts: Pasts, before: Pasts) -> list[PastConversation]:
    """Oldest first: of a word that is in too many rows, a search reads the last."""
    changed = [past for uid, past in pasts.items() if before.get(uid) is not past]
    return sorted(changed, key=lambda past: (past.times[-1], past.uid))
