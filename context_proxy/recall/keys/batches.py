"""What the notes model reads of each message, and how much of that goes into one call."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from context_proxy.history import voices
from context_proxy.history.content import USER_ROLES, CountTokens, Role
from context_proxy.history.message import Message, MessageReader, Path
from context_proxy.history.records import Span
from context_proxy.recall.dates import Times, as_date, day_of
from context_proxy.recall.note_spans import Gap
from context_proxy.text.credentials import masked
from context_proxy.text.plain import clip, split

_MOST_PIECES = 30  # in one call; a small model loses track of more
_LONGEST_TEXT = 48_000  # characters of one message; past this, its middle gets no notes
_LONGEST_NAME = 64
_ENTRY_TOKENS = 6  # for the number and the speaker


class Piece(NamedTuple):
    """What was said in one message, or a part of that."""

    message: int  # its index
    speaker: str
    text: str
    tokens: int
    date: str  # on which it arrived, in words; empty if that is not known


class Batch(NamedTuple):
    span: Span
    pieces: Sequence[Piece]  # none, if the span holds only tool traffic
    failures: int  # of earlier attempts at its messages


def read_batches(gap: Gap, path: Path, reader: MessageReader, times: Times, *, cut: int, room: int) -> Iterator[Batch]:
    """Batches of `room` tokens for the gap, as far as the one that reaches the cut. A longer message has its own.

    A batch is of one day, so that a note can say what "yesterday" was.
    """
    # Each failure halves the batches, so that a message which the model will not take costs few others their notes.
    most_pieces = _MOST_PIECES >> gap.failures
    start = gap.span.start
    pieces: list[Piece] = []
    for message in path[start : gap.span.end]:
        piece = _piece_of(message, reader, times.get(message.id))
        if piece is None:
            continue
        is_full = len(pieces) == most_pieces or size_of(pieces) + piece.tokens > room
        if pieces and (is_full or piece.date not in ("", pieces[0].date)):
            yield Batch(Span(start, message.index), pieces, gap.failures)
            start, pieces = message.index, []
            if start >= cut:
                return
        pieces.append(piece)
    yield Batch(Span(start, gap.span.end), pieces, gap.failures)


def size_of(pieces: Sequence[Piece]) -> int:
    return sum(piece.tokens for piece in pieces)


def next_call(waiting: deque[Piece], room: int, count: CountTokens) -> list[Piece]:
    """The first pieces that fit in the room. They stay in `waiting`, where one that is too long has been split."""
    while waiting[0].tokens > room and len(waiting[0].text) > 1:
        long = waiting.popleft()
        characters = max(len(long.text) * room * 9 // 10 // long.tokens, 1)
        _, end = split(long.text, characters)[0]
        head_tokens = _tokens_of(long.text[:end], count)
        rest_tokens = max(long.tokens - head_tokens, 0) + _ENTRY_TOKENS
        waiting.appendleft(long._replace(text=long.text[end:], tokens=rest_tokens))
        waiting.appendleft(long._replace(text=long.text[:end], tokens=head_tokens))
    taken: list[Piece] = []
    for piece in waiting:
        if taken and size_of(taken) + piece.tokens > room:
            break
        taken.append(piece)
    return taken


def _piece_of(message: Message, reader: MessageReader, time: float | None) -> Piece | None:
    """Tool calls, their results, thinking and the client's own notes are left out, and credentials are masked."""
    if message.role not in (*USER_ROLES, Role.ASSISTANT):
        return None
    content = reader.content(message)
    if message.role is Role.ASSISTANT:
        speaker, texts = "assistant", list(voices.own_texts(content).values())
    else:
        speaker, texts = "user", voices.spoken_texts(content)
    text = clip(masked("\n".join(texts)).strip(), _LONGEST_TEXT)
    if not text:
        return None
    date = "" if time is None else f"{as_date(day_of(time)):%d %B %Y}".lstrip("0")
    return Piece(message.index, content.name[:_LONGEST_NAME] or speaker, text, _tokens_of(text, reader.count), date)


def _tokens_of(text: str, count: CountTokens) -> int:
    return count(text) + text.count("\n") + _ENTRY_TOKENS  # the prompt puts a mark before each line
