"""Who wrote which message, in a chat between people with names."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from context_proxy.history.content import RESULT_ROLES
from context_proxy.history.messages import Message, Path
from context_proxy.recall.keywords import plain_terms

# Clients that do not use the `name` field put the name in front of the text, often after a time: "[10:32] Ann: ...".
_LABEL = re.compile(r"(?:\[[^\]\n]{1,40}\] ?)?([^\W\d][\w.'-]{0,24}(?: [\w.'-]{1,24})?): ")
_MESSAGE_BYTES = 60  # memory


@dataclass(frozen=True, slots=True)
class Written:
    """The indexes of the messages on a path that some people wrote."""

    path: Path
    ids: set[bytes]

    def __contains__(self, index: object) -> bool:
        return isinstance(index, int) and self.path[index].id in self.ids


class Speakers:
    def __init__(self) -> None:
        self._ids: dict[str, set[bytes]] = {}  # of messages, by each word of their speaker's name
        self._terms: dict[str, list[str]] = {}  # by name

    @property
    def memory_bytes(self) -> int:
        return _MESSAGE_BYTES * sum(map(len, self._ids.values()))

    def add(self, message: Message, name: str, text: str) -> None:
        """`name` is the message's own field, and `text` is how it starts."""
        if message.role in RESULT_ROLES:
            return
        if not name:
            label = _LABEL.match(text)
            name = label[1] if label else ""
        if name not in self._terms:
            self._terms[name] = plain_terms(name)
        for term in self._terms[name]:
            self._ids.setdefault(term, set()).add(message.id)

    def named_by(self, terms: Iterable[str], path: Path) -> Written | None:
        """The messages of whoever these terms name."""
        named = [self._ids[term] for term in terms if term in self._ids]
        if not named:
            return None
        return Written(path, named[0] if len(named) == 1 else set().union(*named))
