"""Finds the statements in a message.

A *statement* is a sentence in which the person sets something that stands. Structure decides first whose words a text
is: tool output, a client's notes, code, quotations and pasted documents are never the person's. Cues then decide among
the sentences that are left.
"""

import re
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

from context_proxy.history import client_wordings
from context_proxy.history.message import USER_ROLES, Kind, Message, MessageReader, spoken_texts
from context_proxy.statements import cues
from context_proxy.text.jsonio import as_object, as_objects

_LONGEST_SENTENCE = 600  # characters
_LONGEST_TYPED = 1500  # of a longer text, only the paragraph at one end is taken to be typed
_SCANNED = 4000  # at each end of a text

_NOT_SAID = re.compile(
    r"""(```|~~~|\"\"\"|''')(?s:.*?)(?:\1|\Z)
    | <([A-Za-z][\w-]*)(?:\ [^<>\n]*)?>(?s:.*?)</\2>
    | ^(?:[ \t]*>|\ {4}|\t).*""",
    re.MULTILINE | re.VERBOSE,
)
_QUOTED = re.compile(
    r"""\"[^"]+\" | “[^“”]+” | «[^«»]+» | „[^„“]+“ | 「[^「」]+」 | (?<!\w)'[^'\n]+'(?!\w) | `[^`\n]+`""", re.VERBOSE
)
_PERSONS_TAG = re.compile(client_wordings.PERSON_TAG.pattern.replace("<", "</?", 1))
_PARAGRAPH = re.compile(r"\S(?:[^\n]|\n(?![ \t]*\n))*")
_SENTENCE = re.compile(
    r"\S[^\n]*?(?:(?<!\b[A-Z])(?<!\be\.g)(?<!\bi\.e)(?<!\b[DM]r)(?<!\bvs)[.!?]+(?=\s)|[。！？।]+|$)", re.MULTILINE
)
_COLON = re.compile("[:：]")
_ASKING = ("?", "？")
_HIDDEN = "\0"  # stands for each character of a quotation while cues are looked for


class Rank(IntEnum):
    """When room is short, the lower ones stay."""

    BINDING = 0  # an instruction, a ban or a constraint
    PERSONAL = 1  # a preference, or who and where they are
    PASSING = 2


class Statement(NamedTuple):
    start: int  # in the message's plain text
    end: int
    rank: Rank
    is_lasting: bool = True  # it may hold in other conversations too


class Sentence(NamedTuple):
    start: int
    end: int
    words: str  # as the cues read it


_CUES = (
    (cues.INSTRUCTION, Rank.BINDING, True),
    (cues.CONSTRAINT, Rank.BINDING, True),
    (cues.IDENTITY, Rank.PERSONAL, True),
    (cues.PREFERENCE, Rank.PERSONAL, True),
    (cues.LOCAL_INSTRUCTION, Rank.BINDING, False),
    (cues.FORGET, Rank.BINDING, False),
    (cues.LIKING, Rank.PASSING, True),
)


def statements_in(sentences: list[Sentence]) -> list[Statement]:
    found = []
    for start, end, words in sentences:
        for cue, rank, is_lasting in _CUES:
            match = cue.search(words)
            if match and not _is_asked(words, match.start()) and not cues.REPORTED.search(words, 0, match.end()):
                is_lasting = is_lasting and not (cues.FOR_NOW.search(words) or cues.FORGET.search(words))
                found.append(Statement(start, end, rank, is_lasting))
                break
    return found


def _is_asked(words: str, cue_start: int) -> bool:
    """Whether a cue is part of a question, and not of a polite order or of a remark beside the question."""
    is_own_clause = (cue_start == 0 and "," in words) or "," in words[:cue_start] or cues.FIRST_PERSON.match(words)
    return words.endswith(_ASKING) and not is_own_clause and not cues.POLITE.search(words)


def own_stretches(message: Message, reader: MessageReader) -> list[tuple[int, str]]:
    """What the person sent in a message, each text with its place in the plain text."""
    if message.role not in USER_ROLES:
        return []
    simple = reader.simple_text(message)
    if simple is not None:
        return [] if _is_the_clients(simple) else [(0, simple)]
    content = reader.content(message)
    # A document of plain text is read as any other text is, so only its JSON tells it apart.
    listed = as_objects(message.item().get("content")) if b'"document"' in message.payload else []
    documents = [as_object(part.get("source")).get("data") for part in listed]
    spoken, stretches, start = spoken_texts(content), [], 0
    for part in () if content.is_passing else content.parts:
        is_typed = part.kind is Kind.TEXT and not (part.in_result or part.detail or part.text in documents)
        if is_typed and part.text in spoken and not _is_the_clients(part.text):
            stretches.append((start, part.text))
        if length := len(part.plain_text()):
            start += length + 1
    return stretches


def sentences_of(message: Message, reader: MessageReader) -> list[Sentence]:
    """Those that the person has written as their own."""
    found = []
    for offset, text in own_stretches(message, reader):
        if len(text) > 2 * _SCANNED:
            text = text[:_SCANNED] + " " * (len(text) - 2 * _SCANNED) + text[-_SCANNED:]
        found += [Sentence(offset + start, offset + end, words) for start, end, words in _typed_sentences(text)]
    return found


def _is_the_clients(text: str) -> bool:
    openings = (client_wordings.CODEX_CONTEXT, client_wordings.LOCAL_COMMAND, client_wordings.RESULT_AS_USER)
    is_framed = client_wordings.is_note(text) or client_wordings.is_aside(text)
    return is_framed or any(opening.match(text.lstrip()) for opening in openings) or not text.strip()


def _typed_sentences(text: str) -> Iterator[Sentence]:
    if "<" in text:
        text = _PERSONS_TAG.sub(lambda tag: "\n" * len(tag[0]), text)
    text = _NOT_SAID.sub(lambda other: "\n" * len(other[0]), text)
    is_long = len(text) - text.count("\n") > _LONGEST_TYPED
    # A quotation stays in its sentence, as in: never use the word "delve". Its own words are no cue.
    text = _QUOTED.sub(lambda quote: _HIDDEN * len(quote[0]), text).replace("’", "'")
    paragraphs = [_sentences(text, *found.span()) for found in _PARAGRAPH.finditer(text)]
    if len(paragraphs) > 1 and _asks(paragraphs[-1], is_long) and not _asks(paragraphs[0], is_long):
        paragraphs = paragraphs[-1:]  # the text came first, and then the request
    elif is_long:
        paragraphs = paragraphs[:1]
    paragraphs = [one for one in paragraphs if one[-1].end - one[0].start <= _LONGEST_TYPED]
    for sentence in (sentence for paragraph in paragraphs for sentence in paragraph):
        opens_a_text = cues.ABOUT_A_TEXT.search(sentence.words)
        colon = _COLON.search(sentence.words, opens_a_text.start()) if opens_a_text else None
        if colon:
            sentence = Sentence(sentence.start, sentence.start + colon.end(), sentence.words[: colon.end()])
        if sentence.end - sentence.start <= _LONGEST_SENTENCE:
            yield sentence
        if (opens_a_text and not cues.INSTRUCTION.search(sentence.words)) or _opens_a_quote(sentence.words):
            return


def _sentences(text: str, start: int, end: int) -> list[Sentence]:
    found = ((match.start(), match[0].rstrip()) for match in _SENTENCE.finditer(text, start, end))
    return [Sentence(at, at + len(words), words.lower()) for at, words in found]


def _asks(paragraph: list[Sentence], is_long: bool) -> bool:
    """Whether it asks for work on a text. Beside a long one, any question does."""
    is_request = any(
        cues.ABOUT_A_TEXT.search(one.words) or (is_long and one.words.endswith(_ASKING)) for one in paragraph
    )
    return is_request and not paragraph[-1].words.endswith(":")


def _opens_a_quote(words: str) -> bool:
    """A line that ends in a colon brings somebody's text, unless it announces the person's own rules."""
    return words.endswith((":", "：")) and not (cues.INSTRUCTION.search(words) or cues.OWN_LIST.search(words))
