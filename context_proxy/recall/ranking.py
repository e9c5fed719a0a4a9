"""From search hits to the passages that are put back.

The weights here were chosen by evidence retention on the benchmarks' files: see docs/benchmarks.md.
"""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from context_proxy.history.content import Role
from context_proxy.history.messages import Path
from context_proxy.planning.checkpoint import Checkpoint, Passage
from context_proxy.recall.index import Scores

_LONG_TOKENS = 150
_LONG_REPLY_WEIGHT = 0.35
# The share of a hit's score that goes to a neighbour, by distance. An answer follows its cue, so later ones get more.
_NEIGHBOUR_SHARES = {1: 0.55, -1: 0.3, 2: 0.3, -2: 0.25, 3: 0.12}
_MOST_CENTRES = 32  # hits whose neighbours count
_MOST_CANDIDATES = 160
_WEAKEST_SHARE = 0.08  # of the best score


@dataclass(frozen=True, slots=True)
class Ranking:
    """One source's hits. The scale of the scores does not matter: the best of them counts as `weight`."""

    source: str  # stored with a request, and shown by the inspector
    scores: Scores
    weight: float = 1.0
    keys: Mapping[int, str] = field(default_factory=dict)  # by message: what matched, if the question does not show it
    notable: Container[int] = ()  # messages that are likelier to be asked about, whichever source finds them


def fuse(rankings: Iterable[Ranking]) -> Scores:
    """Each ranking's best passage scores its weight, and the scores add up."""
    fused: Scores = {}
    for ranking in rankings:
        scale = ranking.weight / max(ranking.scores.values(), default=1)
        for passage, score in ranking.scores.items():
            fused[passage] = fused.get(passage, 0) + score * scale
    return fused


def rank(rankings: Sequence[Ranking], path: Path, checkpoint: Checkpoint, tokens: int) -> list[Passage]:
    """The passages and neighbours that are worth showing, best first."""
    scores = _weigh(fuse(rankings), path, tokens)
    _lift_neighbours(scores, path, checkpoint)
    ranked = sorted(scores, key=scores.__getitem__, reverse=True)[:_MOST_CANDIDATES]
    if not ranked:
        return []
    weakest = scores[ranked[0]] * _WEAKEST_SHARE
    return [passage for passage in ranked if scores[passage] >= weakest]


def _weigh(hits: Scores, path: Path, tokens: int) -> Scores:
    """What people wrote is asked about more than a long reply is, and comes back whole where there is room."""
    scores: Scores = {}
    for passage, score in hits.items():
        message = path[passage.message]
        if message.tokens <= _LONG_TOKENS:
            scores[passage] = score
        elif message.role is not Role.USER:
            scores[passage] = score * _LONG_REPLY_WEIGHT
        elif message.tokens <= tokens // 3:
            whole = Passage(message.index)
            scores[whole] = max(score, scores.get(whole, 0))
        else:
            scores[passage] = score
    return scores


def _lift_neighbours(scores: Scores, path: Path, checkpoint: Checkpoint) -> None:
    """An answer often shares no word with the question, but stands next to a message that does."""
    by_message: dict[int, float] = {}
    for passage, score in scores.items():
        by_message[passage.message] = max(score, by_message.get(passage.message, 0))

    gains: dict[int, float] = {}
    for centre in sorted(by_message, key=by_message.__getitem__, reverse=True)[:_MOST_CENTRES]:
        for distance, share in _NEIGHBOUR_SHARES.items():
            gains[centre + distance] = gains.get(centre + distance, 0) + by_message[centre] * share

    for index, gain in gains.items():
        whole = Passage(index)
        is_new = index >= 0 and index not in by_message
        if whole in scores:
            scores[whole] += gain
        elif is_new and checkpoint.is_hidden(index) and path[index].tokens <= _LONG_TOKENS:
            scores[whole] = gain
