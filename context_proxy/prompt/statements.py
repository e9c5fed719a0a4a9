"""The step that keeps a person's statements word for word once their messages are folded.

They stand in one block in front of the first user message, so they have the authority that they had and no more. The
block is chosen anew at each compression, from the whole of the folded history, and is the same in between.

In an agent's run a person writes little, and all of it may matter, so there each of their messages counts as a whole.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

from context_proxy.concurrency.tasks import run_sized
from context_proxy.history.message import (
    RESULT_ROLES,
    USER_ROLES,
    Message,
    MessageReader,
    Path,
    Role,
    last_id,
    starts_with,
)
from context_proxy.immutable import replace
from context_proxy.planning.budget import Limits
from context_proxy.planning.checkpoint import OPENING, Checkpoint, Form, Insert
from context_proxy.prompt.draft import Draft
from context_proxy.prompt.render import Sources, words_of
from context_proxy.recall.words import fold, plain_terms
from context_proxy.statements.find import Rank, Sentence, own_stretches, sentences_of, statements_in
from context_proxy.statements.forgetting import Forgetting, forgetting_in
from context_proxy.store.cache import PerConversation

_OPENING = (
    "What I said earlier in this conversation, word for word and in order. The replies and the work in between are "
    "left out. My instructions and preferences still hold, and a later one overrides an earlier.\n"
)
# Without its second sentence, a small model takes the block for history, and does not act on it.
_CLOSING = "(End of what I said earlier. Keep to my lasting instructions in every reply from here on.)\n\n"
_CUT_SHORT = " [rest left out]"
_FRAME_TOKENS = 67
_LINE_TOKENS = 3
_LARGEST_BLOCK = 1500  # tokens
_LONGEST_WHOLE = 200  # tokens of a message in an agent's run. Of a longer one, so much of its opening stays
_SHORTEST_NOMINATION = 16  # characters
_READ_BYTES = 120  # of memory, for each message and each of its sentences


class Quote(NamedTuple):
    """A stretch of a message's plain text."""

    message: int
    start: int
    end: int
    is_cut_short: bool = False


class Statements(Insert, frozen=True):
    kind = "statements"
    lasts = True
    quotes: tuple[Quote, ...]
    nominated: tuple[Quote, ...] = ()  # those of them that a summariser quoted. A merged summary may no longer do so


class _Candidate(NamedTuple):
    quote: Quote
    rank: Rank
    tokens: int
    text: str


class _Read(NamedTuple):
    """What one message has to offer."""

    statements: tuple[_Candidate, ...]
    forgetting: Forgetting | None


_NOTHING = _Read((), None)


class _Branch(NamedTuple):
    """What a path has to offer. The next request adds to it, so a compression does not walk the whole history."""

    length: int = 0
    last: bytes = b""
    users: tuple[int, ...] = ()  # the indexes of its user messages
    reads: tuple[tuple[int, _Read], ...] = ()  # of those that have statements
    results: int = 0  # how many of its messages hold tool results


_IsGone = Callable[[int], bool]  # whether the prompt lacks the words of the message at an index


class _Known:
    """Each of a conversation's user messages is read for statements once."""

    def __init__(self) -> None:
        self.reads: dict[tuple[int, int], _Read] = {}  # by `_slot`, which is the same on every branch
        self.branch = _Branch()
        self.block: tuple[Statements, bytes, str] | None = None  # the latest, the ID of its last message, and its words

    @property
    def memory_bytes(self) -> int:
        found = sum(len(one.text) + _READ_BYTES for read in self.reads.values() for one in read.statements)
        return _READ_BYTES * len(self.reads) + found + (len(self.block[2]) if self.block else 0)


_known = PerConversation(_Known)


async def with_room_for_statements(draft: Draft, limits: Limits) -> Limits:
    """For a compression. Its cut is not known yet, so this allows for every message being folded."""
    chosen = await _chosen(draft, range(len(draft.path) - 1).__contains__, _most_tokens(draft))
    return replace(limits, tokens=limits.tokens - _tokens_of(chosen))


async def keep_statements(draft: Draft) -> None:
    checkpoint = draft.checkpoint
    if draft.is_replanned and (
        not checkpoint.folds_as(draft.before_fold) or Statements not in draft.before_fold.records
    ):
        draft.checkpoint = checkpoint.with_records(Statements, {})
        is_gone = partial(_lacks_words_of, checkpoint, draft.path)
        most = min(_most_tokens(draft), draft.room + draft.limits.leeway)
        nominated = await _nominated(draft, is_gone) if most > _FRAME_TOKENS else []
        if chosen := await _chosen(draft, is_gone, most, nominated):
            quotes = tuple(one.quote for one in chosen)
            kept = tuple(one.quote for one in nominated if one.quote in quotes)
            draft.insert(Statements(quotes, kept, tokens=_tokens_of(chosen)))
    elif draft.is_replanned:
        draft.checkpoint = checkpoint.with_records(Statements, draft.before_fold.of(Statements))
    if block := draft.checkpoint.of(Statements).get(OPENING):
        await _word(draft, block)


@words_of.register
def _words(block: Statements, _: Checkpoint, sources: Sources) -> str:
    return _block(block, sources.path, sources.reader)


def _block(block: Statements, path: Path, reader: MessageReader) -> str:
    lines = (
        f"- {reader.text(path[message])[start:end]}{_CUT_SHORT if is_cut_short else ''}\n"
        for message, start, end, is_cut_short in block.quotes
    )
    return "".join([_OPENING, *lines, _CLOSING])


async def _word(draft: Draft, block: Statements) -> None:
    known, path = _known[draft.turn.conversation], draft.turn.history.unpruned_path
    last = path[block.quotes[-1].message].id
    worded = known.block
    if worded is None or worded[:2] != (block, last):
        quoted = [path[quote.message] for quote in block.quotes]
        worded = known.block = (
            block,
            last,
            await run_sized(lambda: _block(block, path, draft.turn.reader), parses=quoted),
        )
    draft.words[Statements, OPENING] = worded[2]


def _most_tokens(draft: Draft) -> int:
    """A summary that will replace the client's history has no place for them."""
    pin = draft.target.route.pin
    setting = pin.statements_tokens
    if draft.folds_all or draft.limits.clips_latest or (setting is None and pin.max_tokens == 0):
        return 0
    return min(min(draft.budget // 8, _LARGEST_BLOCK) if setting is None else setting, draft.limits.tokens // 3)


def _lacks_words_of(checkpoint: Checkpoint, path: Path, index: int) -> bool:
    """A message that also holds tool results is shortened only in those."""
    role = path[index].role
    if role is Role.MIXED:
        return index < checkpoint.cut and (index not in checkpoint.pins or checkpoint.pins[index].form > Form.WORDS)
    return role is Role.USER and checkpoint.is_hidden(index)


def _tokens_of(chosen: Sequence[_Candidate]) -> int:
    return _FRAME_TOKENS + sum(one.tokens for one in chosen) if chosen else 0


async def _chosen(draft: Draft, is_gone: _IsGone, most: int, nominated: Sequence[_Candidate] = ()) -> list[_Candidate]:
    """Of those messages, in order. Instructions and constraints come first, and then the newest."""
    if most <= _FRAME_TOKENS:
        return []
    path, reader = draft.unpruned_path(), draft.turn.reader
    branch = await _branch_of(path, draft)

    candidates: list[_Candidate] = []
    for index, (statements, forgetting) in branch.reads:
        if is_gone(index):
            if forgetting:
                before = next((one for one in reversed(branch.users) if one < index and is_gone(one)), -1)
                candidates = _without_forgotten(candidates, forgetting, before)
            candidates += statements
    binding = [one for one in reversed(candidates) if one.rank is Rank.BINDING]
    others = sorted([*candidates, *nominated], key=lambda one: (one.rank, -one.quote.message))
    wholes: list[_Candidate] = []
    latest_first = list(islice(filter(is_gone, reversed(branch.users)), branch.results))
    if len(latest_first) < branch.results:  # which makes it an agent's run
        latest = [path[index] for index in latest_first[: most // _LINE_TOKENS]]
        wholes = await run_sized(lambda: list(_wholes(latest, reader, most)), analyses=latest)
    return _fitting([*binding, *wholes, *others], most - _FRAME_TOKENS)


async def _branch_of(path: Path, draft: Draft) -> _Branch:
    known, reader = _known[draft.turn.conversation], draft.turn.reader
    before = known.branch if starts_with(path, known.branch.length, known.branch.last) else _Branch()
    added = path[before.length :]
    users = [message for message in added if message.role in USER_ROLES]
    if unread := [message for message in users if _slot(message) not in known.reads]:
        known.reads |= await run_sized(lambda: {_slot(one): _read(one, reader) for one in unread}, analyses=unread)
        _known.measure(draft.turn.conversation)
    reads = [(message.index, read) for message in users if (read := known.reads[_slot(message)]).statements]
    known.branch = _Branch(
        length=len(path),
        last=last_id(path, reader.protocol),
        users=(*before.users, *(message.index for message in users)),
        reads=(*before.reads, *reads),
        results=before.results + sum(message.role in RESULT_ROLES for message in added),
    )
    return known.branch


def _slot(message: Message) -> tuple[int, int]:
    return message.index, hash(message.payload)


def _fitting(best_first: list[_Candidate], tokens: int) -> list[_Candidate]:
    """A text that was said twice stays at its later place, and a whole message takes in its own sentences."""
    chosen: dict[str, _Candidate] = {}
    for candidate in best_first:
        message, start, end, _ = candidate.quote
        overlapping = [
            one
            for one in chosen.values()
            if one.quote.message == message and start < one.quote.end and one.quote.start < end
        ]
        left = tokens + sum(one.tokens for one in overlapping) - candidate.tokens
        covers = all(start <= one.quote.start and one.quote.end <= end for one in overlapping)
        if candidate.text not in chosen and covers and left >= 0:
            chosen = {text: one for text, one in chosen.items() if one not in overlapping} | {candidate.text: candidate}
            tokens = left
    return sorted(chosen.values())


def _without_forgotten(candidates: list[_Candidate], forgetting: Forgetting, before: int) -> list[_Candidate]:
    """A request that names no subject means the message `before` it."""
    if not (forgetting.stems or forgetting.is_total):
        return [one for one in candidates if one.quote.message != before]
    meant = forgetting.matches([fold(one.text) for one in candidates])
    return [one for place, one in enumerate(candidates) if place not in meant]


def _read(message: Message, reader: MessageReader) -> _Read:
    sentences = sentences_of(message, reader)
    found = statements_in(sentences)
    if not found:
        return _NOTHING
    text = reader.text(message)
    candidates = (_candidate(Quote(message.index, one.start, one.end), one.rank, text, reader) for one in found)
    return _Read(tuple(candidates), forgetting_in(sentences, plain_terms))


def _candidate(quote: Quote, rank: Rank, message_text: str, reader: MessageReader) -> _Candidate:
    text = message_text[quote.start : quote.end]
    return _Candidate(quote, rank, reader.count(text + _CUT_SHORT * quote.is_cut_short) + _LINE_TOKENS, text)


def _wholes(latest_first: list[Message], reader: MessageReader, most: int) -> Iterator[_Candidate]:
    """The latest long message may have half of the room, since it is likely to be the task behind "continue"."""
    longest = max(most // 2, _LONGEST_WHOLE)
    for message in latest_first:
        text = reader.text(message)
        for start, words in own_stretches(message, reader):
            start, words = start + len(words) - len(words.lstrip()), words.strip()
            tokens = reader.count(words[: longest * 12])
            if tokens <= longest:
                yield _candidate(Quote(message.index, start, start + len(words)), Rank.PERSONAL, text, reader)
            elif end := _end_of_opening(sentences_of(message, reader), start, words, longest, reader):
                yield _candidate(Quote(message.index, start, end, is_cut_short=True), Rank.PERSONAL, text, reader)
            if tokens > _LONGEST_WHOLE:
                longest = _LONGEST_WHOLE


def _end_of_opening(sentences: list[Sentence], start: int, words: str, tokens: int, reader: MessageReader) -> int:
    """Where the person's own first sentences end, before anything pasted. 0 if the text does not open with one."""
    end = start
    for sentence in (one for one in sentences if one.start >= start):
        is_next = not words[end - start : sentence.start - start].strip()
        if not is_next or sentence.end > start + len(words) or reader.count(words[: sentence.end - start]) > tokens:
            break
        end = sentence.end
    return end if end > start else 0


async def _nominated(draft: Draft, is_gone: _IsGone) -> list[_Candidate]:
    """The person's own sentences that the summariser has quoted exactly, now or at an earlier compression."""
    path, reader, layout = draft.unpruned_path(), draft.turn.reader, draft.checkpoint.summary
    before = draft.before_fold.of(Statements).get(OPENING)
    earlier = [quote for quote in before.nominated if is_gone(quote.message)] if before else []
    summaries = draft.services.summaries.texts(draft.turn.conversation, path, layout.spans)
    # Most summaries quote nothing, and then no message has to be read again.
    quoting = "\n".join(text for text in summaries if any(mark in text for mark in '"“«„「'))
    folded_now = range(draft.before_fold.cut, draft.checkpoint.hidden_end)
    new = [path[index] for index in folded_now if is_gone(index)] if quoting else []

    def find() -> list[_Candidate]:
        quotes = list(earlier)
        for message in new:
            text = reader.text(message)
            for start, end, words in sentences_of(message, reader):
                is_quoted = end - start >= _SHORTEST_NOMINATION and text[start:end].rstrip(".!。！") in quoting
                quotes += [Quote(message.index, start, end)] * (is_quoted and not words.endswith(("?", "？")))
        return [_candidate(quote, Rank.PERSONAL, reader.text(path[quote.message]), reader) for quote in quotes]

    return await run_sized(find, analyses=[*new, *(path[quote.message] for quote in earlier)])
