"""Who wrote which message, in a chat between people with names."""

import re
from collections.abc import Iterable, Set

from context_proxy.history.content import RESULT_ROLES
from context_proxy.history.message import Message
from context_proxy.recall.keywords import plain_terms

# Clients that do not use the `name` field put the name in front of the text, often after a time: "[10:32] Ann: ...".
_LABEL = re.compile(r"(?:\[[^\]\n]{1,40}\] ?)?([^\W\d][\w.'-]{0,24}(?: [\w.'-]{1,24})?): ")
_MESSAGE_BYTES = 60  # memory


class Speakers:
    def __init__(self) -> None:
        self._indexes: dict[str, set[int]] = {}  # of messages, by each word of their speaker's name
        self._terms: dict[str, list[str]] = {}  # by name

    @property
    def memory_bytes(self) -> int:
        return _MESSAGE_BYTES * sum(map(len, self._indexes.values()))

    def add(self, message: Message, name: str, text: str) -> None:
        """`name` is the message's own field, and `text` is how it starts."""
        if message.role in RESULT_ROLES:
            return
        if not name:
            label = _LABEL.match(text)
            name = label[1] if label else ""
        if name not in self._terms:
            self._terms[name] = _terms_of_name(name)
        for term in self._terms[name]:
            self._indexes.setdefault(term, set()).add(message.index)

    def named_by(self, terms: Iterable[str]) -> Set[int]:
        """The indexes of the messages of whoever these terms name. It only weighs hits, so branches need not differ."""
        named = [self._indexes[term] for term in terms if term in self._indexes]
        return named[0] if len(named) == 1 else frozenset().union(*named)  # one set may be too large to copy


def _terms_of_name(name: str) -> list[str]:
    """One character of a longer name is no name: the 明 of 王小明 is also in 明天, "tomorrow"."""
    terms = plain_terms(f"from {name}")  # "Will" and "May" are keywords only within a sentence
    return [term for term in terms if len(term) > 1] or terms
