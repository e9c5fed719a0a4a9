"""From search hits to the passages that are put back.

The weights here were chosen by evidence retention on the benchmarks' files: see docs/benchmarks.md.
"""

import math
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from context_proxy.history.content import RESULT_ROLES, Role
from context_proxy.history.messages import Message, Path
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
    distance: 0.2 * math.exp(-abs(distance) / 8) for distance in range(-TOPIC_MESSAGES, TOPIC_MESSAGES + 1)
}
_MOST_TOPICS = 8
_MOST_CANDIDATES = 160
_WEAKEST_SHARE = 0.03  # of the best score


@dataclass(frozen=True, slots=True)
class Ranking:
    """One source's hits. The scale of the scores does not matter: the best of them counts as `weight`."""

    source: str  # stored with a request, and shown by the inspector
    scores: Scores
    weight: float = 1.0
    keys: Mapping[int, str] = field(default_factory=dict)  # by message: what matched, if the question does not show it
    favoured: Container[int] = ()  # messages that are likelier to be meant, whichever source finds them
    favour: float = 1.0  # what their scores are multiplied by


def fuse(rankings: Iterable[Ranking]) -> Scores:
    """Each ranking's best passage scores its weight, and the scores add up."""
    fused: Scores = {}
    for ranking in rankings:
        scale = ranking.weight / max(ranking.scores.values(), default=1)
        for passage, score in ranking.scores.items():
            fused[passage] = fused.get(passage, 0) + score * scale
    return fused


def rank(
    rankings: Sequence[Ranking], path: Path, checkpoint: Checkpoint, tokens: int, *, with_topics: bool = True
) -> list[Passage]:
    """The passages and neighbours that are worth showing, best first."""
    scores = _weigh(fuse(rankings), path, tokens)
    _lift_neighbours(scores, path, checkpoint, with_topics)
    for ranking in rankings:
        if ranking.favoured:
            scores.update({p: score * ranking.favour for p, score in scores.items() if p.message in ranking.favoured})
    ranked = sorted(scores, key=scores.__getitem__, reverse=True)[:_MOST_CANDIDATES]
    if not ranked:
        return []
    weakest = scores[ranked[0]] * _WEAKEST_SHARE
    return [passage for passage in ranked if scores[passage] >= weakest]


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


def _lift_neighbours(scores: Scores, path: Path, checkpoint: Checkpoint, with_topics: bool) -> None:
    """An answer often shares no word with the question, but stands near a message that does."""
    best_first = sorted(scores, key=scores.__getitem__, reverse=True)
    best_of = {passage.message: passage for passage in reversed(best_first)}
    centres = [(passage.message, scores[passage]) for passage in best_first if best_of[passage.message] is passage]

    gains: defaultdict[int, float] = defaultdict(float)
    for centre, score in centres[:_MOST_CENTRES]:
        for distance, share in _NEIGHBOUR_SHARES.items():
            gains[centre + distance] += score * share
    for centre, score in centres[:_MOST_TOPICS] if with_topics else ():
        for distance, share in _topic_around(centre, path):
            gains[centre + distance] += score * share

    for index, gain in gains.items():
        if not 0 <= index < len(path) or _is_call(path[index], path):
            continue  # a call is worth showing only for its own words
        passage = best_of.get(index)
        if passage is None:
            if path[index].tokens <= _LONG_TOKENS and checkpoint.is_hidden(index):
                scores[Passage(index)] = gain
        elif passage.is_whole or path[index].role in RESULT_ROLES:
            scores[passage] += gain


def _topic_around(centre: int, path: Path) -> Iterable[tuple[int, float]]:
    """Among tool steps, nearness says little: one step reads a file, and the next another."""
    nearby = path[max(centre - TOPIC_MESSAGES, 0) : centre + TOPIC_MESSAGES + 2]
    return () if Role.TOOL in map(attrgetter("role"), nearby) else _TOPIC_SHARES.items()
