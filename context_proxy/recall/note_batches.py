"""Which stored notes hold on a path, which spans are still to be noted, and what the model reads of those.

Notes are written from their own span alone, so they hold on every branch with the same messages at the same indexes.
On the branch that they were written for, the ID of the span's last message shows that. On any other, the digests do.
"""

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from context_proxy.history.conversation import NotedSpan, Span
from context_proxy.history.dates import Dating, spelt_out
from context_proxy.history.message import (
    ID_BYTES,
    USER_ROLES,
    CountTokens,
    Message,
    MessageReader,
    Path,
    Role,
    digest,
    own_texts,
    spoken_texts,
    starts_with,
    total_tokens,
)
from context_proxy.text.credentials import masked
from context_proxy.text.plain import clip, split

_ATTEMPTS = 3  # at one message, when the model refuses or talks nonsense
_REWRITES = 2  # a client that has rewritten the same messages so often will go on doing so
_UNSETTLED = 2  # the last question and its reply, which clients regenerate, or resend in another form

# A span with fewer of both waits for more messages, since the instructions would be most of its call.
_FEWEST_MESSAGES = 6
_FEWEST_TOKENS = 300

_MOST_PIECES = 30  # in one call; a small model loses track of more
_LONGEST_TEXT = 48_000  # characters of one message; past this, its middle gets no notes
_LONGEST_NAME = 64
_ENTRY_TOKENS = 6  # for the number and the speaker
_DIGEST_MEMORY = 150


class Digests:
    """The digests of one conversation's messages. Each message is read once, on whichever branch."""

    def __init__(self) -> None:
        self._by_payload: dict[int, bytes] = {}

    @property
    def memory_bytes(self) -> int:
        return _DIGEST_MEMORY * len(self._by_payload)

    def unread(self, messages: Path) -> list[Message]:
        return [message for message in messages if hash(message.payload) not in self._by_payload]

    def of(self, messages: Path, reader: MessageReader) -> bytes:
        """End to end. A thread may call it, so that later calls have nothing left to read."""
        for message in self.unread(messages):
            self._by_payload[hash(message.payload)] = digest(reader.read(message.item()).normal_form())
        return b"".join(self._by_payload[hash(message.payload)] for message in messages)


class Gap(NamedTuple):
    """Messages that have no notes."""

    span: Span
    failures: int  # of earlier attempts at them


class Coverage(NamedTuple):
    path: Path
    holding: list[NotedSpan]
    outdated: list[tuple[NotedSpan, bytes]]  # each with the digests that this path has in its span

    def unnoted(self) -> list[range]:
        """The stretches of the path that have no notes, in order. Spans of two branches may overlap."""
        stretches = []
        position = 0
        for start, end in sorted((held.start, held.end) for held in self.holding if not held.failed_on):
            if position < start:
                stretches.append(range(position, start))
            position = max(position, end)
        return [*stretches, range(position, len(self.path))]

    def gaps(self, cut: int, model: str) -> list[Gap]:
        """Those that start before the cut. The last runs on past it, so that a batch can be filled.

        A cut at the very end asks for notes on everything, however little that is.

        Only this model's failures count, so another one gets attempts of its own.
        """
        end = max(cut, len(self.path) - _UNSETTLED)
        unnoted = {index for stretch in self.unnoted() for index in stretch}
        failures: Counter[int] = Counter()
        for held in self.holding:
            if held.failed_on == model:
                failures.update(range(held.start, held.end))
        # Edited messages get a span of their own, so that another edit of them leaves their neighbours' notes alone.
        edited = set(self._edited())
        rewrites = Counter(Span(old.start, old.end) for old, _ in self.outdated)

        gaps = []
        wanted = (index for index in sorted(unnoted) if index < end and failures[index] < _ATTEMPTS)
        # Neighbouring indexes keep the same distance from their place in the list.
        runs = groupby(enumerate(wanted), lambda pair: (pair[1] - pair[0], failures[pair[1]], pair[1] in edited))
        for (_, failed, _), pairs in runs:
            indexes = [index for _, index in pairs]
            span = Span(indexes[0], indexes[-1] + 1)
            has_notes_after = span.end < len(self.path) and span.end not in unnoted
            keeps_changing = rewrites[span] >= _REWRITES and has_notes_after
            will_grow = span.end == end and cut < len(self.path) and not failed and self._is_tiny(span)
            if span.start < cut and not keeps_changing and not will_grow:
                gaps.append(Gap(span, failed))
        return gaps

    def _edited(self) -> Iterator[int]:
        for span, digests in self.outdated:
            for index, offset in enumerate(range(0, len(digests), ID_BYTES), span.start):
                if digests[offset : offset + ID_BYTES] != span.digests[offset : offset + ID_BYTES]:
                    yield index

    def _is_tiny(self, span: Span) -> bool:
        messages = self.path[span.start : span.end]
        return len(messages) < _FEWEST_MESSAGES and total_tokens(messages) < _FEWEST_TOKENS


def to_compare(spans: Sequence[NotedSpan], path: Path) -> list[Message]:
    """The messages whose digests `find_coverage` needs."""
    others = {(span.start, span.end) for span in spans if not starts_with(path, span.end, span.last_message)}
    return list({message.index: message for start, end in others for message in path[start:end]}.values())


def find_coverage(spans: Sequence[NotedSpan], path: Path, digests: Digests, reader: MessageReader) -> Coverage:
    coverage = Coverage(path, holding=[], outdated=[])
    for span in spans:
        if starts_with(path, span.end, span.last_message):
            coverage.holding.append(span)
            continue
        here = digests.of(path[span.start : span.end], reader)
        if here == span.digests:
            coverage.holding.append(span)
        else:
            coverage.outdated.append((span, here))
    return coverage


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


def read_batches(
    gap: Gap, path: Path, reader: MessageReader, dating: Dating, *, cut: int, room: int
) -> Iterator[Batch]:
    """Batches of `room` tokens for the gap, as far as the one that reaches the cut. A longer message has its own.

    A batch is of one day, so that a note can say what "yesterday" was.
    """
    # Each failure halves the batches, so that a message which the model will not take costs few others their notes.
    most_pieces = _MOST_PIECES >> gap.failures
    start = gap.span.start
    pieces: list[Piece] = []
    for message in path[start : gap.span.end]:
        piece = _piece_of(message, reader, dating)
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


def _piece_of(message: Message, reader: MessageReader, dating: Dating) -> Piece | None:
    """Tool calls, their results, thinking and the client's own notes are left out, and credentials are masked."""
    if message.role not in (*USER_ROLES, Role.ASSISTANT):
        return None
    content = reader.content(message)
    if message.role is Role.ASSISTANT:
        speaker, texts = "assistant", list(own_texts(content).values())
    else:
        speaker, texts = "user", spoken_texts(content)
    text = clip(masked("\n".join(texts)).strip(), _LONGEST_TEXT)
    if not text:
        return None
    date = spelt_out(day) if (day := dating.date_of(message)) else ""
    return Piece(message.index, content.name[:_LONGEST_NAME] or speaker, text, _tokens_of(text, reader.count), date)


def _tokens_of(text: str, count: CountTokens) -> int:
    return count(text) + text.count("\n") + _ENTRY_TOKENS  # the prompt puts a mark before each line
