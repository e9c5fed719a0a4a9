"""From search hits to the passages that are put back.

The sources' scores are scaled to their weights and added up. Long passages and calls are then marked down, and the best
hits pass a share of their scores to the messages around them. Hits and neighbours are sorted together,
and the best are taken as far as they fit, with their dates and what found them.

The weights here were chosen by evidence retention on the benchmarks' files: see docs/benchmarks.md.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from itertools import islice
from operator import attrgetter

from msgspec import Struct, field

from context_proxy.history import client_wordings
from context_proxy.history.conversation import conversation_of
from context_proxy.history.dates import Dating
from context_proxy.history.message import RESULT_ROLES, Message, Role, is_known_note
from context_proxy.immutable import replace
from context_proxy.planning.checkpoint import Clue, DateLine, Label, Passage, Recalled
from context_proxy.recall.passages import Corpus, Scores
from context_proxy.recall.quotes import Frame, Quoter, label_text, may_need_long_fence
from context_proxy.recall.sequels import is_edited_since, sequels_of
from context_proxy.text.plain import LONG_FENCE_EXTRA_TOKENS

_LONG_TOKENS = 150
_LONG_REPLY_WEIGHT = 0.35
_CALL_WEIGHT = 0.3  # a short call matches a path far better than the result does, which is what is wanted
# A long message comes back whole, and not in passages, if it takes no more than this share of the room.
_WHOLE_SHARES = {Role.USER: 1 / 3, Role.ASSISTANT: 1 / 6}
# The share of a hit's score that goes to a neighbour, by distance. An answer follows its cue, so later ones get more.
_NEIGHBOUR_SHARES = {1: 0.55, -1: 0.3, 2: 0.3, -2: 0.25, 3: 0.12}
_MOST_CENTRES = 32  # hits whose neighbours count
# A topic lasts a while, so the very best hits also lift many messages on either side, less the further they are.
TOPIC_MESSAGES = 20
_TOPIC_SHARES = {
    distance: _NEIGHBOUR_SHARES.get(distance, 0) + 0.2 * math.exp(-abs(distance) / 8)
    for distance in range(-TOPIC_MESSAGES, TOPIC_MESSAGES + 1)
}
_MOST_TOPICS = 8
_MOST_CANDIDATES = 180
_WEAKEST_SHARE = 0.08  # of the best score

_SMALLEST_QUOTE_TOKENS = 12
_SHORT_RESULT_TOKENS = 200  # a result of this size comes with its call

_ASSISTANT = Role.ASSISTANT  # looking a member up on its class takes as long as a call
_OWN_WORDS = "words"  # the source that needs no clue: the inspector can match the question again
_SECOND_CLUE_SHARE = 0.33  # of what the first source gave
_LONGEST_KEY = 80
_MEDIA_PART = re.compile(rb'"type":"(?:input_)?(?:image|file|document|audio|video)')  # to parse it would be slow
_MAY_BE_A_NOTE = re.compile(rb'"(?:content|text)":"(?:[<\[]|T(?:he|ool) |Base |Attached )')


class Ranking(Struct, frozen=True):
    """One source's hits. The scale of the scores does not matter: the best of them counts as `weight`."""

    source: str  # stored with a request, and shown by the inspector
    scores: Scores
    weight: float = 1.0
    keys: Mapping[int, str] = field(default_factory=dict)  # by message: what matched, if the question does not show it
    favoured: Set[int] = frozenset()  # messages that are likelier to be meant, whichever source finds them
    favour: float = 1.0  # what their scores are multiplied by
    match: float = 0.0  # how much of the question the best hit accounts for, from 0 to 1; 0 if the source cannot tell

    @property
    def scale(self) -> float:
        """What its scores are multiplied by, to be compared with those of other sources."""
        return self.weight / (max(self.scores.values(), default=0) or 1)


def best_match(rankings: Sequence[Ranking]) -> float:
    return max((ranking.match for ranking in rankings), default=0)


def rank(rankings: Sequence[Ranking], corpus: Corpus, tokens: int, *, with_topics: bool = True) -> list[Passage]:
    """The passages and neighbours that are worth showing, best first."""
    hits = _weigh(fuse(rankings), corpus, tokens)
    gains = _lift_neighbours(hits, corpus, with_topics)
    for ranking in rankings:
        if ranking.favoured:
            hits.update({hit: hits[hit] * ranking.favour for hit in hits if hit.message in ranking.favoured})
            gains.update({index: gains[index] * ranking.favour for index in gains if index in ranking.favoured})

    # Most neighbours fall short, so they are looked at only once they are known to rank high enough.
    scores = sorted([*hits.values(), *gains.values()], reverse=True)[:_MOST_CANDIDATES]
    weakest = max(scores[0] * _WEAKEST_SHARE, scores[-1]) if scores else 0
    ranked = {hit: score for hit, score in hits.items() if score >= weakest}
    messages, is_hidden, is_call = corpus.messages, corpus.is_hidden, corpus.is_call
    for index, gain in gains.items():
        if gain >= weakest and index >= 0 and is_hidden(index):
            message = messages[index]
            if message.tokens <= _LONG_TOKENS and not is_call(message):  # a call counts only by its own words
                ranked[Passage(index)] = gain
    return sorted(ranked, key=ranked.__getitem__, reverse=True)


def fuse(rankings: Iterable[Ranking]) -> Scores:
    """Each ranking's best passage scores its weight, and the scores add up."""
    fused: Scores = {}
    for ranking in rankings:
        scale = ranking.scale
        if not fused:
            fused = {passage: score * scale for passage, score in ranking.scores.items()}
            continue
        for passage, score in ranking.scores.items():
            fused[passage] = fused.get(passage, 0) + score * scale
    return fused


def _weigh(hits: Scores, corpus: Corpus, tokens: int) -> Scores:
    """What people wrote is asked about more than a long reply is, and a long passage takes the room of several."""
    scores: Scores = {}
    for passage, score in hits.items():
        message = corpus.messages[passage.message]
        if message.tokens <= _LONG_TOKENS:
            scores[passage] = score * _CALL_WEIGHT if corpus.is_call(message) else score
            continue
        size: float = message.tokens
        if message.tokens <= tokens * _WHOLE_SHARES.get(message.role, 0):
            passage = Passage(message.index)
        elif not passage.is_whole:
            size *= (passage.end - passage.start) / len(message.payload)
        if message.role is not Role.USER:
            score *= _LONG_REPLY_WEIGHT
        score *= math.sqrt(_LONG_TOKENS / max(size, _LONG_TOKENS))
        scores[passage] = max(score, scores.get(passage, 0))
    return scores


def _lift_neighbours(hits: Scores, corpus: Corpus, with_topics: bool) -> dict[int, float]:
    """An answer often shares no word with the question, but stands near a message that does.

    Raises the scores of hits that are near others, and returns the scores of the neighbours that are not hits.
    """
    best_of: dict[int, Passage] = {}  # by message, the best first
    for passage in sorted(hits, key=hits.__getitem__, reverse=True):
        if passage.message not in best_of:
            best_of[passage.message] = passage

    gains: defaultdict[int, float] = defaultdict(float)
    for place, (centre, passage) in enumerate(islice(best_of.items(), _MOST_CENTRES)):
        score = hits[passage]
        is_topic = with_topics and place < _MOST_TOPICS and not _is_among_steps(centre, corpus)
        for distance, share in (_TOPIC_SHARES if is_topic else _NEIGHBOUR_SHARES).items():
            gains[centre + distance] += score * share

    for index in gains.keys() & best_of.keys():
        gain, passage, message = gains.pop(index), best_of[index], corpus.messages[index]
        if message.role in RESULT_ROLES or not (passage.end or corpus.is_call(message)):
            hits[passage] += gain
    return gains


def _is_among_steps(index: int, corpus: Corpus) -> bool:
    """There, nearness says little: one step reads a file, and the next another."""
    return Role.TOOL in map(attrgetter("role"), corpus.around(index, TOPIC_MESSAGES))


def select(rankings: Sequence[Ranking], corpus: Corpus, tokens: int, dating: Dating | None = None) -> Recalled | None:
    """The best passages and their neighbours that fit in so many tokens, in the order in which they were said."""
    ranked = rank(rankings, corpus, tokens)
    if corpus.is_memory:
        ranked = _without_copies(ranked, corpus)
    for hit, sequels in sequels_of(ranked, corpus).items():
        after = ranked.index(hit) + 1
        if sequels:
            ranked[after:] = [*sequels, *(one for one in ranked[after:] if one not in sequels)]
    quoter = Quoter(corpus.messages, corpus.reader)

    def fitted(frame: Frame) -> Recalled | None:
        costs, labels = _fill(ranked, corpus, quoter, frame, tokens, dating)
        recalled = _dated(costs, corpus, frame, tokens, dating)
        return replace(recalled, labels=tuple(sorted(labels.items()))) if recalled and labels else recalled

    recalled = fitted(Frame(corpus.is_memory))
    if recalled and may_need_long_fence([corpus.messages[passage.message] for passage in recalled.passages]):
        recalled = fitted(Frame(corpus.is_memory, LONG_FENCE_EXTRA_TOKENS))
    return replace(recalled, clues=_clues(rankings, recalled.passages)) if recalled else None


def _without_copies(ranked: list[Passage], corpus: Corpus) -> list[Passage]:
    """Conversations that open in the same way have messages with the same IDs."""
    first: dict[bytes, int] = {}
    return [one for one in ranked if first.setdefault(corpus.messages[one.message].id, one.message) == one.message]


def _fill(
    ranked: list[Passage], corpus: Corpus, quoter: Quoter, frame: Frame, tokens: int, dating: Dating | None
) -> tuple[dict[Passage, int], dict[int, Label]]:
    """The passages that fit, best first, with their tokens and labels. One that is too long is passed over."""
    costs: dict[Passage, int] = {}
    labels: dict[int, Label] = {}
    is_whole: dict[int, bool] = {}  # by chosen message
    days: set[int | None] = set()
    conversations: set[int] = set()
    left = tokens - frame.tokens
    waiting = ranked[::-1]
    while waiting and left >= _SMALLEST_QUOTE_TOKENS:
        passage = waiting.pop()
        index = passage.message
        message = corpus.messages[index]
        if index in is_whole and (is_whole[index] or not passage.end):
            continue  # it overlaps one that is chosen
        if passage.end and message.tokens * (passage.end - passage.start) / len(message.payload) > left:
            continue  # plainly too long, so it need not be read and counted
        cost = quoter.tokens(passage, frame.fence_tokens, most=left)
        days_ago = dating.days_ago(message) if dating else None
        line_cost = frame.date_line_tokens(days_ago) if dating and days_ago not in days else 0
        if conversations and conversation_of(index) not in conversations:
            line_cost += frame.conversation_line_tokens
        if cost + line_cost > left or (message.tokens <= _LONG_TOKENS and _is_noise(message, corpus)):
            continue
        if dating and days_ago:
            cost += quoter.meaning_tokens(passage, dating.today - days_ago, frame.fence_tokens)
            if cost + line_cost > left:
                continue
        may_have_label = frame.is_memory or message.depends_on or message.estimated_tokens
        if may_have_label and (label := labels.get(index) or _label_of(message, corpus, quoter)):
            speakers = len(quoter.quotes([passage])) if message.role in RESULT_ROLES else 1
            cost += speakers * corpus.reader.count(label_text(label))
            if cost + line_cost > left:
                continue
            labels[index] = label

        costs[passage] = cost
        is_whole[index] = not passage.end
        left -= cost + line_cost
        if dating:
            days.add(days_ago)
        if frame.is_memory:
            conversations.add(conversation_of(index))
        if message.role is _ASSISTANT and (after := corpus.following(message)) and after.depends_on:
            waiting += _short_results(message, corpus, quoter)[::-1]
    return costs, labels


def _is_noise(message: Message, corpus: Corpus) -> bool:
    """A client's nudge or heartbeat, or a reply that knew of nothing, which would only be repeated."""
    payload = message.payload
    if message.role is Role.USER:
        if b"HEARTBEAT" in payload:
            return True
        return bool(_MAY_BE_A_NOTE.search(payload)) and is_known_note(corpus.reader.content(message))
    is_suspect = message.role is _ASSISTANT and (b" have " in payload or b"_" in payload)
    return is_suspect and bool(client_wordings.NOISE.search(payload))


def _label_of(message: Message, corpus: Corpus, quoter: Quoter) -> Label:
    label = Label.ELSEWHERE if corpus.is_elsewhere(message) else Label(0)
    if is_edited_since(message, corpus, quoter.calls):
        label |= Label.EDITED
    if message.estimated_tokens and _MEDIA_PART.search(message.payload):
        label |= Label.MEDIA
    return label


def _short_results(call: Message, corpus: Corpus, quoter: Quoter) -> list[Passage]:
    """The hidden ones that answer a message's calls, which come with it."""
    results = []
    later = corpus.following(call)
    while later and later.depends_on:
        is_wanted = later.tokens <= _SHORT_RESULT_TOKENS and corpus.is_hidden(later.index)
        if is_wanted and quoter.calls.answers(later, call.index):
            results.append(Passage(later.index))
        later = corpus.following(later)
    return results


def _dated(
    costs: dict[Passage, int], corpus: Corpus, frame: Frame, most_tokens: int, dating: Dating | None
) -> Recalled | None:
    """One line for each day has been allowed for. A day needs another after an undated message, so a passage may go."""
    while costs:
        passages = tuple(sorted(costs))
        lines = _date_lines(passages, corpus, dating) if dating else ()
        tokens = frame.tokens + sum(costs.values()) + sum(frame.date_line_tokens(line.days_ago) for line in lines)
        if frame.is_memory:
            further = len({conversation_of(passage.message) for passage in passages}) - 1
            tokens += further * frame.conversation_line_tokens
        if tokens <= most_tokens:
            return Recalled(passages, tokens=tokens, dates=lines, today=dating.today if dating and lines else 0)
        costs.popitem()
    return None


def _date_lines(passages: Iterable[Passage], corpus: Corpus, dating: Dating) -> tuple[DateLine, ...]:
    """They begin at the first passage of an earlier day. From there on each change is marked, to end the day before.

    Passages of other conversations are dated from the first, even if that is of today.
    """
    lines: list[DateLine] = []
    for passage in passages:
        days_ago = dating.days_ago(corpus.messages[passage.message])
        is_change = days_ago != lines[-1].days_ago if lines else bool(days_ago) or corpus.is_memory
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
