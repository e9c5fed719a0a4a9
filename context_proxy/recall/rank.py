"""From search hits to the passages that are put back.

The sources' scores are scaled to their weights and added up. Long passages and calls are then marked down, and the best
hits pass a share of their scores to the messages around them. Hits and neighbours are sorted together.

The weights here were chosen by evidence retention on the benchmarks' files: see docs/benchmarks.md.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from itertools import islice
from operator import attrgetter

from msgspec import Struct, field

from context_proxy.history.content import RESULT_ROLES, Role
from context_proxy.history.message import Message, Path
from context_proxy.planning.checkpoint import Checkpoint, Passage
from context_proxy.recall.index import Scores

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


def _fuse(rankings: Iterable[Ranking]) -> Scores:
    """Each ranking's best passage scores its weight, and the scores add up."""
    fused: Scores = {}
    for ranking in rankings:
        scale = ranking.scale
        for passage, score in ranking.scores.items():
            fused[passage] = fused.get(passage, 0) + score * scale
    return fused


def rank(
    rankings: Sequence[Ranking], path: Path, checkpoint: Checkpoint, tokens: int, *, with_topics: bool = True
) -> list[Passage]:
    """The passages and neighbours that are worth showing, best first."""
    hits = _weigh(_fuse(rankings), path, tokens)
    gains = _lift_neighbours(hits, path, with_topics)
    for ranking in rankings:
        if ranking.favoured:
            hits.update({hit: hits[hit] * ranking.favour for hit in hits if hit.message in ranking.favoured})
            gains.update({index: gains[index] * ranking.favour for index in gains if index in ranking.favoured})

    # Most neighbours fall short, so they are looked at only once they are known to rank high enough.
    scores = sorted([*hits.values(), *gains.values()], reverse=True)[:_MOST_CANDIDATES]
    weakest = max(scores[0] * _WEAKEST_SHARE, scores[-1]) if scores else 0
    ranked = {hit: score for hit, score in hits.items() if score >= weakest}
    for index, gain in gains.items():
        if gain >= weakest and _may_be_neighbour(index, path, checkpoint):
            ranked[Passage(index)] = gain
    return sorted(ranked, key=ranked.__getitem__, reverse=True)


def _weigh(hits: Scores, path: Path, tokens: int) -> Scores:
    """What people wrote is asked about more than a long reply is, and a long passage takes the room of several."""
    scores: Scores = {}
    for passage, score in hits.items():
        message = path[passage.message]
        if message.tokens <= _LONG_TOKENS:
            scores[passage] = score * _CALL_WEIGHT if _is_call(message, path) else score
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


def _is_call(message: Message, path: Path) -> bool:
    after = message.index + 1
    return after < len(path) and path[after].role in RESULT_ROLES and message.role is Role.ASSISTANT


def _lift_neighbours(hits: Scores, path: Path, with_topics: bool) -> dict[int, float]:
    """An answer often shares no word with the question, but stands near a message that does.

    Raises the scores of hits that are near others, and returns the scores of the neighbours that are not hits.
    """
    best_of: dict[int, Passage] = {}  # by message, the best first
    for passage in sorted(hits, key=hits.__getitem__, reverse=True):
        best_of.setdefault(passage.message, passage)

    gains: defaultdict[int, float] = defaultdict(float)
    for place, (centre, passage) in enumerate(islice(best_of.items(), _MOST_CENTRES)):
        score = hits[passage]
        is_topic = with_topics and place < _MOST_TOPICS and not _is_among_steps(centre, path)
        for distance, share in (_TOPIC_SHARES if is_topic else _NEIGHBOUR_SHARES).items():
            gains[centre + distance] += score * share

    for index in gains.keys() & best_of.keys():
        gain, passage, message = gains.pop(index), best_of[index], path[index]
        if message.role in RESULT_ROLES or (passage.is_whole and not _is_call(message, path)):
            hits[passage] += gain
    return gains


def _is_among_steps(index: int, path: Path) -> bool:
    """There, nearness says little: one step reads a file, and the next another."""
    nearby = path[max(index - TOPIC_MESSAGES, 0) : index + TOPIC_MESSAGES + 1]
    return Role.TOOL in map(attrgetter("role"), nearby)


def _may_be_neighbour(index: int, path: Path, checkpoint: Checkpoint) -> bool:
    """A call is worth showing only for its own words."""
    if index < 0 or not checkpoint.is_hidden(index):
        return False
    return path[index].tokens <= _LONG_TOKENS and not _is_call(path[index], path)
