"""Which call a tool result answers, and a few words that say what the call was for."""

import re
from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

from context_proxy.history.content import RESULT_ROLES, Content, Kind, Part, Role
from context_proxy.history.message import Message, MessageReader, Path
from context_proxy.protocols.bounded_json import arguments_of
from context_proxy.text import jsonio

_LONGEST_NAME = 40
_NOT_IN_A_NAME = re.compile(r"[^\w.-]+")
_LONGEST_SUBJECT = 100  # characters
_MOST_SUBJECTS = 2  # a search has both a pattern and a place
_SUBJECT_ARGUMENT = re.compile(r"(?:path|file|file_?name|cmd|command|pattern|query|url)s?\Z", re.IGNORECASE)
_FENCE = re.compile("<{3,}")

_MANY_MESSAGES = 64


class Call(NamedTuple):
    message: int
    part: Part


class Calls:
    """The calls on one path. A message that makes several is read only once."""

    def __init__(self, path: Path, reader: MessageReader) -> None:
        self._path = path
        self._reader = reader
        self._by_message: dict[int, dict[str, Part]] = {}

    def answered_by(self, result: Message, call_id: str) -> Call | None:
        """None if the call is not on the path."""
        earliest = result.index - result.depends_on
        # Among very many results each is a message of its own, whose call is the earliest that it depends on.
        likeliest = [earliest] if result.depends_on > _MANY_MESSAGES else []
        for index in chain(likeliest, reversed(range(earliest, result.index))):
            part = self._made_in(index).get(call_id)
            if part:
                return Call(index, part)
        return None

    def answered_at(self, message: Message, content: Content, offset: int) -> Call | None:
        """The call whose result holds this place in the message's plain text."""
        for speech in content.speeches(by_result=True):
            if speech.call_id is not None and speech.start <= offset < speech.end:
                return self.answered_by(message, speech.call_id)
        return None

    def results_of(self, index: int, most_tokens: int) -> Iterator[Message]:
        """The messages of at most so many tokens that answer this message's calls."""
        for later in range(index + 1, len(self._path)):
            message = self._path[later]
            if not message.depends_on:
                return
            may_answer = message.role in RESULT_ROLES and later - message.depends_on <= index
            if may_answer and message.tokens <= most_tokens:
                answered = self._reader.content(message).ids(Kind.RESULT)
                if not answered.isdisjoint(self._made_in(index)):
                    yield message

    def _made_in(self, index: int) -> dict[str, Part]:
        if index not in self._by_message:
            message = self._path[index]
            parts = self._reader.content(message).parts if message.role is Role.ASSISTANT else []
            self._by_message[index] = {part.id: part for part in parts if part.kind is Kind.CALL}
        return self._by_message[index]


def safe_name(name: str) -> str:
    """A name with nothing in it that could end a label."""
    return _NOT_IN_A_NAME.sub(" ", name[:_LONGEST_NAME]).strip()


def in_brief(call: Part, gap: str = "…") -> str:
    """Such as `read "src/app.py"`. A model wrote the arguments, so each is cut to one line and quoted as JSON."""
    subjects = _subjects(arguments_of(call))[:_MOST_SUBJECTS]
    return " ".join([safe_name(call.name), *(_quoted(subject, gap) for subject in subjects)]).strip()


def _subjects(arguments: Any) -> list[str]:
    """The arguments that name a file, a command or a search. Failing those, the first that is text or a number."""
    named = arguments if isinstance(arguments, dict) else {"": arguments}
    texts = {name: text for name, value in named.items() if (text := _as_text(value))}
    return [text for name, text in texts.items() if _SUBJECT_ARGUMENT.search(name)] or list(texts.values())[:1]


def _as_text(value: Any) -> str:
    if isinstance(value, list):  # a command's words, or several paths
        return " ".join(word for word in value if isinstance(word, str))
    return str(value) if type(value) in (str, int, float) else ""


def _quoted(text: str, gap: str) -> str:
    if len(text) > _LONGEST_SUBJECT:  # a command is known by its start, and a path by its end
        text = f"{text[: _LONGEST_SUBJECT // 2]}{gap}{text[-_LONGEST_SUBJECT // 2 :]}"
    if not text.isprintable():
        text = "".join(character if character.isprintable() else " " for character in text)
    return jsonio.dumps(_FENCE.sub("<<", " ".join(text.split()))).decode()
