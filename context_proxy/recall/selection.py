"""Which of the ranked passages fit in the room that there is."""

from collections.abc import Sequence

from context_proxy.history.messages import MessageReader, Path
from context_proxy.planning.checkpoint import Checkpoint, Passage, Recalled
from context_proxy.recall import rendering
from context_proxy.recall.ranking import Ranking, rank

_SMALLEST_QUOTE_TOKENS = 12


def select(
    rankings: Sequence[Ranking], path: Path, checkpoint: Checkpoint, reader: MessageReader, tokens: int
) -> Recalled | None:
    """The best passages and their neighbours that fit in so many tokens, in the order in which they were said."""
    ranked = rank(rankings, path, checkpoint, tokens)
    recalled = _fill(ranked, path, reader, tokens, long_fence=False)
    if recalled and rendering.may_need_long_fence(path[passage.message] for passage in recalled.passages):
        recalled = _fill(ranked, path, reader, tokens, long_fence=True)
    return recalled


def _fill(
    ranked: list[Passage], path: Path, reader: MessageReader, tokens: int, *, long_fence: bool
) -> Recalled | None:
    chosen = []
    left = tokens - rendering.frame_tokens(long_fence)
    for passage in ranked:
        if left < _SMALLEST_QUOTE_TOKENS:
            break
        message = path[passage.message]
        if passage.end and message.tokens * (passage.end - passage.start) / len(message.payload) > left:
            continue  # plainly too long, so it need not be read and counted
        cost = rendering.quote_tokens(passage, message, reader, long_fence)
        if cost <= left:
            chosen.append(passage)
            left -= cost
    return Recalled(tuple(sorted(chosen)), tokens - left) if chosen else None
