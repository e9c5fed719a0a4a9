"""Turns a layout into the body that the provider gets."""

from collections.abc import Sequence

from context_proxy.planning.checkpoint import Checkpoint
from context_proxy.protocols.adapter import Prompt
from context_proxy.providers.profile import ModelProfile
from context_proxy.providers.refusals import Quirk
from context_proxy.providers.upstream import Target
from context_proxy.recall import passages
from context_proxy.service.turn import Turn
from context_proxy.text.jsonio import Object


def assemble(
    turn: Turn, target: Target, knowledge: ModelProfile, layout: Checkpoint, summary: str | None, max_tokens: int | None
) -> Object:
    adapter, route = turn.call.adapter, target.route
    if not layout.altered and not turn.reading.restored:
        kept: Sequence[int] = range(len(turn.path))
        items = turn.sent.items
    else:
        kept = layout.kept(len(turn.path))
        items = [_forwarded(turn, layout, index) for index in kept]
    if layout.altered and (target.binds_thinking or Quirk.BOUND_THINKING in knowledge.quirks):
        bare = {
            index: item for index, whole in zip(kept, items, strict=True) if (item := adapter.without_thinking(whole))
        }
        kept, items = list(bare), list(bare.values())
    marks = layout.altered and target.needs_breakpoints if route.cache_breakpoints is None else route.cache_breakpoints
    placement = knowledge.placement(route.summary.placement)
    places = _cache_places(kept, layout) if marks and items else []
    return adapter.assemble(turn.request, Prompt(turn.system_messages, items, summary, placement, max_tokens, places))


def _forwarded(turn: Turn, layout: Checkpoint, index: int) -> Object:
    item, adapter = turn.item(index), turn.call.adapter
    if short := layout.shortened.get(index):
        item = adapter.shorten(item, short.keep)
    if index == layout.pinned:
        item = adapter.without_results(item)
    if recalled := layout.recalled.get(index):
        item = adapter.prepend(item, passages.render(recalled.passages, turn.path, turn.read))
    return item


def _cache_places(kept: Sequence[int], layout: Checkpoint) -> list[int]:
    """The end of the prompt, and the last point that will still match once the recalled passages are withdrawn."""
    before_recall = kept.index(max(layout.recalled)) - 1 if layout.recalled else -1
    return [place for place in (before_recall, len(kept) - 1) if place >= 0]
