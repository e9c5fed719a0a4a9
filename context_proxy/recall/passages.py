"""Splitting messages into the passages that are searched and recalled."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from context_proxy.history.content import Content, Kind, Role
from context_proxy.history.message import Message, MessageReader
from context_proxy.planning.checkpoint import Passage
from context_proxy.recall.keywords import plain_terms
from context_proxy.recall.words import fold
from context_proxy.text.credentials import masked
from context_proxy.text.plain import split

# Stored vectors are keyed by a passage's start, so these sizes are part of the store's format.
_PASSAGE_BYTES = {Role.USER: 3000, Role.SYSTEM: 3000, Role.ASSISTANT: 1600, Role.TOOL: 900, Role.MIXED: 900}
_MATCHED_LETTERS = 5


class PassageText(NamedTuple):
    message: Message
    passage: Passage
    text: str
    name: str = ""  # of the speaker, if the message gives one
    has_calls: bool = False
    answers: tuple[str, ...] = ()  # the IDs of the calls whose results start in it


def text_of(passage: Passage, message_text: str) -> str:
    return message_text if passage.is_whole else message_text[passage.start : passage.end]


def read_passages(messages: Iterable[Message], reader: MessageReader) -> list[PassageText]:
    found: list[PassageText] = []
    for message in messages:
        text = reader.simple_text(message)
        if text is None:
            found += _with_parts(message, reader.content(message))
        else:
            found += [PassageText(message, one, text_of(one, text)) for one in split_passages(message, text)]
    return found


def masked_texts(passages: Sequence[PassageText], reader: MessageReader) -> list[str]:
    """Each message is masked as a whole, since a credential may reach over several of its passages."""
    texts = {message: masked(reader.text(message)) for message in {found.message for found in passages}}
    return [text_of(found.passage, texts[found.message]) for found in passages]


def _with_parts(message: Message, content: Content) -> Iterator[PassageText]:
    text, has_calls = content.text(), bool(content.ids(Kind.CALL))
    speeches = deque(content.speeches(by_result=True))
    for passage in split_passages(message, text):
        answers = []
        while speeches and (passage.is_whole or speeches[0].start < passage.end):
            answers.append(speeches.popleft().call_id)
        yield PassageText(
            message, passage, text_of(passage, text), content.name, has_calls, tuple(filter(None, answers))
        )


def may_be_split(message: Message) -> bool:
    return len(message.payload) > _PASSAGE_BYTES[message.role]


def closest_passage(message: Message, text: str, words: str) -> Passage:
    """The passage that has the most of these words, whatever their endings."""
    starts = [term[:_MATCHED_LETTERS] for term in plain_terms(words)]

    def matches(passage: Passage) -> int:
        folded = fold(text_of(passage, text))
        return sum(start in folded for start in starts)

    return max(split_passages(message, text), key=matches, default=Passage(message.index))


def split_passages(message: Message, text: str) -> list[Passage]:
    # Where a character takes several bytes it also takes more tokens, so passages hold fewer of them.
    size_in_bytes = max(len(text.encode("utf-8", "replace")), 1)
    characters = _PASSAGE_BYTES[message.role] * len(text) // size_in_bytes
    if len(text) > characters:
        return [Passage(message.index, start, end) for start, end in split(text, characters)]
    return [Passage(message.index)] if text.strip() else []
