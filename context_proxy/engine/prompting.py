"""Turns a checkpoint into the body that the provider gets."""

from context_proxy.engine.turn import ResolvedTurn
from context_proxy.planning.checkpoint import Checkpoint
from context_proxy.protocols.adapter import Prompt
from context_proxy.providers.profile import ModelProfile
from context_proxy.providers.refusals import Quirk
from context_proxy.providers.upstream import Target
from context_proxy.recall.rendering import render_passages
from context_proxy.text.jsonio import Object


def build_body(
    turn: ResolvedTurn,
    checkpoint: Checkpoint,
    *,
    target: Target,
    profile: ModelProfile,
    summary: str | None,
    max_tokens: int | None,
) -> Object:
    """`max_tokens` replaces the request's own, if it is given."""
    if checkpoint.is_compressed or turn.history.restored:
        indexes = checkpoint.kept(len(turn.path))
        items = [_forwarded_item(turn, checkpoint, index) for index in indexes]
    else:
        indexes, items = list(range(len(turn.path))), turn.incoming.items

    if checkpoint.is_compressed and (target.binds_thinking or Quirk.BOUND_THINKING in profile.quirks):
        bare = dict(zip(indexes, map(turn.adapter.without_thinking, items), strict=True))
        indexes = [index for index, item in bare.items() if item]
        items = [item for item in bare.values() if item]

    marks_cache = target.route.cache_breakpoints
    if marks_cache is None:
        marks_cache = checkpoint.is_compressed and target.needs_breakpoints
    prompt = Prompt(
        system_messages=turn.system_messages,
        items=items,
        summary=summary,
        placement=profile.placement(target.route.summary.placement),
        max_tokens=max_tokens,
        cache_after=_cache_places(indexes, checkpoint) if marks_cache else [],
    )
    return turn.adapter.assemble(turn.request, prompt)


def _forwarded_item(turn: ResolvedTurn, checkpoint: Checkpoint, index: int) -> Object:
    item = turn.item(index)
    if index in checkpoint.shortened:
        item = turn.adapter.shorten(item, checkpoint.shortened[index].keep)
    if index == checkpoint.pinned:
        item = turn.adapter.without_results(item)  # their calls are folded
    if index in checkpoint.recalled:
        item = turn.adapter.prepend(item, render_passages(checkpoint.recalled[index].passages, turn.path, turn.reader))
    return item


def _cache_places(indexes: list[int], checkpoint: Checkpoint) -> list[int]:
    """The last point that will still match once the recalled passages are withdrawn, and the end of the prompt."""
    places = [len(indexes) - 1]
    if checkpoint.recalled:
        places.insert(0, indexes.index(max(checkpoint.recalled)) - 1)
    return [place for place in places if place >= 0]
