"""Which of the ranked passages fit in the room that there is, with their dates and what found them."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from context_proxy.history.addresses import conversation_of
from context_proxy.history.content import Role
from context_proxy.history.message import MessageReader, Path
from context_proxy.planning.checkpoint import Checkpoint, Clue, DateLine, Passage, Recalled
from context_proxy.recall.dates import Dating
from context_proxy.recall.quotes import Frame, Quoter, may_need_long_fence
from context_proxy.recall.rank import Ranking, rank
from context_proxy.text.fences import LONG_FENCE_EXTRA_TOKENS

_SMALLEST_QUOTE_TOKENS = 12
_SHORT_RESULT_TOKENS = 200  # a result of this size comes with its call

_OWN_WORDS = "words"  # the source that needs no clue: the inspector can match the question again
_SECOND_CLUE_SHARE = 0.33  # of what the first source gave
_LONGEST_KEY = 80


def select(
    rankings: Sequence[Ranking],
    path: Path,
    checkpoint: Checkpoint,
    reader: MessageReader,
    tokens: int,
    dating: Dating | None = None,
) -> Recalled | None:
    """The best passages and their neighbours that fit in so many tokens, in the order in which they were said."""
    ranked = rank(rankings, path, checkpoint, tokens)
    is_memory = bool(ranked) and conversation_of(ranked[0].message) != 0
    if is_memory:
        ranked = _without_copies(ranked, path)
    room = _Room(path, checkpoint, Quoter(path, reader), tokens, dating)
    recalled = _fill(ranked, room, Frame(is_memory))
    if recalled and may_need_long_fence(path[passage.message] for passage in recalled.passages):
        recalled = _fill(ranked, room, Frame(is_memory, LONG_FENCE_EXTRA_TOKENS))
    return recalled._replace(clues=_clues(rankings, recalled.passages)) if recalled else None


class _Room(NamedTuple):
    path: Path
    checkpoint: Checkpoint
    quoter: Quoter
    tokens: int
    dating: Dating | None


def _without_copies(ranked: list[Passage], path: Path) -> list[Passage]:
    """Conversations that open in the same way have messages with the same IDs."""
    first: dict[bytes, int] = {}
    return [one for one in ranked if first.setdefault(path[one.message].id, one.message) == one.message]


def _fill(ranked: list[Passage], room: _Room, frame: Frame) -> Recalled | None:
    """Takes the best first, and passes over any that is too long for what is left. A call brings its short results."""
    path, quoter, dating = room.path, room.quoter, room.dating
    costs: dict[Passage, int] = {}  # best first
    is_whole: dict[int, bool] = {}  # by chosen message
    days: set[int | None] = set()
    conversations: set[int] = set()
    left = room.tokens - frame.tokens
    waiting = ranked[::-1]
    while waiting and left >= _SMALLEST_QUOTE_TOKENS:
        passage = waiting.pop()
        index = passage.message
        message = path[index]
        if index in is_whole and (is_whole[index] or not passage.end):
            continue  # it overlaps one that is chosen
        if passage.end and message.tokens * (passage.end - passage.start) / len(message.payload) > left:
            continue  # plainly too long, so it need not be read and counted
        cost = quoter.tokens(passage, frame.fence_tokens, most=left)
        days_ago = dating.days_ago(message) if dating else None
        line_cost = frame.date_line_tokens(days_ago) if dating and days_ago not in days else 0
        if conversations and conversation_of(index) not in conversations:
            line_cost += frame.conversation_line_tokens
        if cost + line_cost > left:
            continue

        costs[passage] = cost
        is_whole[index] = not passage.end
        left -= cost + line_cost
        days.add(days_ago)
        if frame.is_memory:
            conversations.add(conversation_of(index))
        if index + 1 < len(path) and path[index + 1].depends_on and message.role is Role.ASSISTANT:
            results = quoter.calls.results_of(index, _SHORT_RESULT_TOKENS)
            waiting += [Passage(result.index) for result in results if room.checkpoint.is_hidden(result.index)][::-1]
    return _dated(costs, room, frame)


def _dated(costs: dict[Passage, int], room: _Room, frame: Frame) -> Recalled | None:
    """One line for each day has been allowed for. A day needs another after an undated message, so a passage may go."""
    while costs:
        passages = tuple(sorted(costs))
        lines = _date_lines(passages, room.path, room.dating, frame) if room.dating else ()
        tokens = frame.tokens + sum(costs.values()) + sum(frame.date_line_tokens(line.days_ago) for line in lines)
        if frame.is_memory:
            further = len({conversation_of(passage.message) for passage in passages}) - 1
            tokens += further * frame.conversation_line_tokens
        if tokens <= room.tokens:
            return Recalled(passages, tokens, dates=lines, today=room.dating.today if room.dating and lines else 0)
        costs.popitem()
    return None


def _date_lines(passages: Iterable[Passage], path: Path, dating: Dating, frame: Frame) -> tuple[DateLine, ...]:
    """They begin at the first passage of an earlier day. From there on each change is marked, to end the day before.

    Passages of other conversations are dated from the first, even if that is of today.
    """
    lines: list[DateLine] = []
    for passage in passages:
        days_ago = dating.days_ago(path[passage.message])
        is_change = days_ago != lines[-1].days_ago if lines else bool(days_ago) or frame.is_memory
        if is_change:
            lines.append(DateLine(passage.message, days_ago))
    return tuple(lines)


def _clues(rankings: Sequence[Ranking], passages: Iterable[Passage]) -> tuple[Clue, ...]:
    """For each message, the one or two sources that gave it most."""
    if all(ranking.source == _OWN_WORDS for ranking in rankings):
        return ()
    shares: dict[int, dict[Clue, float]] = {passage.message: {} for passage in passages}
    for ranking in rankings:
        scale = ranking.scale
        for passage, score in ranking.scores.items():
            found = shares.get(passage.message)
            if found is not None and score > 0:
                clue = Clue(passage.message, ranking.source, ranking.keys.get(passage.message, "")[:_LONGEST_KEY])
                found[clue] = max(score * scale, found.get(clue, 0))

    clues = []
    for found in shares.values():
        best = sorted(found, key=found.__getitem__, reverse=True)[:2]
        strong = [clue for clue in best if found[clue] >= found[best[0]] * _SECOND_CLUE_SHARE]
        clues += [clue for clue in strong if clue.source != _OWN_WORDS]
    return tuple(sorted(clues, key=lambda clue: (clue.source, clue.message)))
