"""Reading index notes and query words out of a model's reply.

Small models keep to a format loosely, so markup, JSON and chatter around the answer are all read past. But a wrong key
pushes a right passage out of the prompt, so a line counts only if it has the shape of a key: a note must cite a message
of its prompt, and query words must be a list and not a sentence. A reply without one such line is nonsense, unless it
says that there is nothing to write.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from http import HTTPStatus
from typing import Any

from context_proxy.recall.key_prompts import EXAMPLE_NOTES, EXAMPLE_WORDS, Entry
from context_proxy.text import jsonio
from context_proxy.text.replies import is_refusal, without_reasoning

# Each bound is well past what the prompts ask for, and stops only a model that runs on.
MOST_NOTE_CHARACTERS = 300
MOST_NOTES_PER_ENTRY = 4
SPARE_NOTES = 16  # one long message may hold many facts
MOST_WORDS = 24
_MOST_WORD_CHARACTERS = 60
_MOST_LINE_CHARACTERS = 1000
_MOST_REPLY_CHARACTERS = 100_000

_CODE_FENCE = re.compile(r"^[ \t]*(?:```|~~~)\w*[ \t]*$|^<<<\w*$", re.MULTILINE)
_MARKUP = re.compile("\\*\\*|[`\0\ud800-\udfff]")  # with NULs and lone surrogates, which a store cannot hold
_BULLET = re.compile(r"\A(?:[-*•+]|\d{1,2}[.)]) +")
_STATUS_PHRASES = "|".join(re.escape(status.phrase) for status in HTTPStatus if status >= HTTPStatus.BAD_REQUEST)
_ERROR_PAGE = re.compile(
    rf"""
    <(?:!doctype|html|head|body|title|h1|\?xml)\b
    | (?:\w*error|exception)(?:\ \d+)?: | traceback\ \(
    | (?:(?:HTTP\S*|error)\ )?[45]\d\d\W+(?:{_STATUS_PHRASES})
    | (?:{_STATUS_PHRASES})\.?\Z
    """,
    re.IGNORECASE | re.VERBOSE,
)
_NOTHING = re.compile(
    r"\W*(?:none|nothing|n/a|null|empty|(?:there (?:is|are) )?no (?:\w+ )?(?:facts?|notes?|words)\b[^.:]{0,40})\W*",
    re.IGNORECASE,
)

_NUMBERS = r"\#?\d{1,9}(?:\ ?(?:[-–,，、&/]|,?\ ?and)\ ?\#?\d{1,9}|\ \#\d{1,9})*"
_NOTE_SHAPES = [
    re.compile(shape, re.IGNORECASE | re.VERBOSE)
    for shape in (
        rf"(?:messages?\ )?[\[(]?(?P<numbers>{_NUMBERS})[\])]?\ ?(?::(?!\d\d\b)|：)(?P<note>.*)",  # 3,4: but not 3:45
        rf"(?P<numbers>{_NUMBERS})\ [-–—]\ (?P<note>.*)",  # 3 - note
        rf"\[(?P<numbers>{_NUMBERS})\]\ (?P<note>.*)",  # [3] note
        rf"(?=\#)(?P<numbers>{_NUMBERS})\.?\ (?P<note>.*)",  # #3 note
        rf"(?P<note>.*)\ (?:\[|\((?=\#)|\(messages?\ )(?P<numbers>{_NUMBERS})[\])]\.?",  # note [3], or note (#3)
    )
]
_RANGE = re.compile(r"(\d+)(?: ?[-–] ?#?(\d+))?")
_LOOP_REPEATS = 3  # a note that uses each of its words this often, on average, is a loop

_LABEL = re.compile(r"\A.*[:：](?: |\Z)")  # "Search words:", or a whole line that leads up to the list
_ITEM_SEPARATOR = re.compile(r"[,;|，、；،]")
_SENTENCE_END = re.compile(r"[.!?](?: |\Z)|[。！？।؟]")
_EDGE_PUNCTUATION = "\"'“”‘’«»„()[]{}<>.!?:*。！？…"
_MOST_ITEM_WORDS = 3
_MOST_UNSPACED_ITEM_CHARACTERS = 6
_UNSPACED_SCRIPT = re.compile("[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]")  # Thai, Lao, kana and Han
_GRAMMAR_WORDS = frozenset(
    """
    a an and are as at be but by can do for have i i'm in is it me my not of on or please that the there this to was
    we what with you your
    """.split()  # noqa: SIM905
)
_PROSE_SHARE = 0.3  # grammar words are over a third of most English sentences, and rare in a list of phrases


def read_notes(reply: str, entries: Sequence[Entry]) -> list[tuple[str, tuple[int, ...]]] | None:
    """Each note with the numbers that it cites. None if the reply is not notes; empty if it says there are none."""
    lines = _lines(reply)
    if lines is None:
        return None
    by_number = {entry.number: entry for entry in entries}
    says_nothing = not lines or bool(_NOTHING.fullmatch(lines[0]))
    cited_by_note: dict[str, set[int]] = {}
    for line in lines:
        note, cited = _note(line, by_number)
        if not cited:
            continue
        if not note or _NOTHING.fullmatch(note):
            says_nothing = True
        elif not is_refusal(note) and not _is_echo(line, note, by_number[min(cited)]):
            cited_by_note.setdefault(_bounded(note), set()).update(cited)
    if not cited_by_note and not says_nothing:
        return None
    notes = [(note, tuple(sorted(cited))) for note, cited in cited_by_note.items()]
    return notes[: SPARE_NOTES + MOST_NOTES_PER_ENTRY * len(entries)]


def _note(line: str, entries: Mapping[int, Entry]) -> tuple[str, set[int]]:
    """The line's note, and those of the entries that it cites."""
    for shape in _NOTE_SHAPES:
        if match := shape.fullmatch(line):
            ranges = [range(int(first), int(last or first) + 1) for first, last in _RANGE.findall(match["numbers"])]
            return match["note"].strip(), {number for number in entries if any(number in span for span in ranges)}
    return "", set()


def _is_echo(line: str, note: str, entry: Entry) -> bool:
    """Whether the line is from the prompt's example, or repeats or continues its entries."""
    text = " ".join(entry.text.split())
    return (
        note in EXAMPLE_NOTES
        or note in (text, f"{entry.speaker}: {text}")
        or line.startswith(f"#{entry.number} {entry.speaker}:")
    )


def _bounded(note: str) -> str:
    words = note.split()
    distinct = dict.fromkeys(words)
    if len(words) >= _LOOP_REPEATS * len(distinct):
        note = " ".join(distinct)
    return note[:MOST_NOTE_CHARACTERS]


def read_query_words(reply: str) -> tuple[str, ...] | None:
    """None if the reply is not a list of words; empty if it says there are none."""
    lines = _lines(reply)
    if lines is None:
        return None
    if not lines or _NOTHING.fullmatch(lines[0]):
        return ()
    if is_refusal(lines[0]):
        return None
    words: dict[str, str] = {}
    for line in lines:
        listed = _LABEL.sub("", line)
        if not _is_prose(listed):
            for word in _words(listed):
                words.setdefault(word.casefold(), word)
    if not words or " ".join(words) in EXAMPLE_WORDS:
        return None
    return tuple(words.values())[:MOST_WORDS]


def _words(line: str) -> list[str]:
    """Split at spaces and list separators only, which leaves identifiers and paths whole."""
    words = (word.strip(_EDGE_PUNCTUATION) for word in _ITEM_SEPARATOR.sub(" ", line).split())
    return [word for word in words if len(word) <= _MOST_WORD_CHARACTERS and any(map(str.isalnum, word))]


def _is_prose(line: str) -> bool:
    """English is known by its grammar words, and any language by a stop together with a clause."""
    words = [word.lower() for word in _words(line)]
    if sum(word in _GRAMMAR_WORDS for word in words) > _PROSE_SHARE * len(words):
        return True
    if not _SENTENCE_END.search(line):
        return False
    items = _ITEM_SEPARATOR.split(line)
    return len(items) <= 2 or any(map(_is_clause, items))


def _is_clause(item: str) -> bool:
    return len(item.split()) > _MOST_ITEM_WORDS or len(_UNSPACED_SCRIPT.findall(item)) > _MOST_UNSPACED_ITEM_CHARACTERS


def _lines(reply: str) -> list[str] | None:
    """The answer's lines, without markup. None for an error page, or for reasoning that never came to an answer."""
    answer = without_reasoning(reply)[:_MOST_REPLY_CHARACTERS]
    if reply.strip() and not answer.strip() and "</think" not in reply.lower():
        return None
    answer = _CODE_FENCE.sub("", answer).strip()
    if _ERROR_PAGE.match(answer):
        return None
    try:
        value = jsonio.loads(jsonio.encode_text(answer))
        jsonio.check_depth(value)
    except ValueError:
        lines = answer.splitlines()
    else:
        if isinstance(value, dict) and value.keys() & {"error", "detail"}:
            return None
        lines = list(_json_lines(value))
    tidied = (_BULLET.sub("", " ".join(_MARKUP.sub("", line[:_MOST_LINE_CHARACTERS]).split())) for line in lines)
    return [line for line in tidied if line]


def _json_lines(value: Any) -> Iterator[str]:
    """A JSON answer as the lines that were asked for. Models name the fields freely, so they are told by type."""
    if isinstance(value, list):
        for item in value:
            yield from _json_lines(item)
    elif isinstance(value, dict):
        numbers = [number for field in value.values() for number in _integers(field)]
        citation = ",".join(map(str, numbers))
        for key, field in value.items():
            cited = key if re.fullmatch(_NUMBERS, key, re.VERBOSE) else citation
            for line in _json_lines(field):
                yield f"{cited}: {line}" if cited else line
    elif isinstance(value, str):
        yield from value.splitlines()


def _integers(field: Any) -> list[int]:
    return [item for item in (field if isinstance(field, list) else [field]) if type(item) is int]
