"""Turns a checkpoint into the body that the provider gets."""

from collections.abc import Mapping

from context_proxy.engine.offering import recall_tool
from context_proxy.engine.replaying import Exchanges, replayed_items
from context_proxy.engine.shaping import shaped
from context_proxy.engine.turn import Pending, ResolvedTurn
from context_proxy.planning.checkpoint import Checkpoint
from context_proxy.planning.joins import GAP_TEXT, Join
from context_proxy.protocols.adapter import Prompt
from context_proxy.protocols.own_tool import OwnTool
from context_proxy.providers.profile import ModelProfile
from context_proxy.providers.refusals import Quirk
from context_proxy.providers.upstream import Target
from context_proxy.summaries.rendering import JSON_NOTE
from context_proxy.text.jsonio import Object

_Placed = list[tuple[int, Object]]  # each item with the index of the last message that went into it


def build_body(
    turn: ResolvedTurn,
    checkpoint: Checkpoint,
    *,
    target: Target,
    profile: ModelProfile,
    summary: str | None,
    recalled: Mapping[int, str],
    max_tokens: int | None,
    exchanges: Exchanges,
    ending: list[Object],
    must_answer: bool,
    has_memory: bool,
) -> Object:
    """`max_tokens` replaces the request's own, if it is given. `ending` is this turn's rounds with the recall tool."""
    items = turn.incoming.items
    indexes: list[int] = []
    is_edited = checkpoint.changes_prompt or checkpoint.offers_tool or checkpoint.orphans or checkpoint.stale_thinking
    if is_edited or turn.history.restored:
        placed = [
            (index, _forwarded_item(turn, checkpoint, index, recalled)) for index in checkpoint.kept(len(turn.path))
        ]
        placed = _with_joins(placed, checkpoint.joins(turn.path), turn)
        placed = _with_replays(placed, checkpoint, exchanges, turn)
        if binds_thinking(target, profile):
            placed = _without_stale_thinking(placed, checkpoint, profile, turn)
        indexes = [index for index, _ in placed]
        items = [item for _, item in placed] + ending
        if checkpoint.is_compressed:
            items = turn.adapter.relinked(items)

    if summary is None and checkpoint.asks_for_json and items:
        items = _with_json_note(items, turn)
    marks_cache = _marks_cache(turn, checkpoint, target)
    prompt = Prompt(
        system_messages=turn.system_messages,
        items=items,
        summary=summary,
        placement=profile.placement(target.route.summary.placement),
        max_tokens=max_tokens,
        cache_after=_cache_places(len(items), indexes, checkpoint) if marks_cache else [],
    )
    body = turn.adapter.assemble(turn.request, prompt)
    return _with_tool(body, recall_tool(turn.adapter.name, has_memory), must_answer) if checkpoint.offers_tool else body


def binds_thinking(target: Target, profile: ModelProfile) -> bool:
    return target.binds_thinking or Quirk.BOUND_THINKING in profile.quirks


def pending_items(pending: Pending, bare_rounds: int, turn: ResolvedTurn) -> list[Object]:
    bare = (turn.adapter.without_thinking(item) for items in pending.items[:bare_rounds] for item in items)
    return [*filter(None, bare), *(item for items in pending.items[bare_rounds:] for item in items)]


def _without_stale_thinking(
    placed: _Placed, checkpoint: Checkpoint, profile: ModelProfile, turn: ResolvedTurn
) -> _Placed:
    # Once a provider has refused any thinking, none is trusted in a prompt that the proxy has had a hand in.
    trusts_none = Quirk.BOUND_THINKING in profile.quirks and (checkpoint.changes_prompt or checkpoint.stale_thinking)
    bare = (
        (index, turn.adapter.without_thinking(item) if trusts_none or checkpoint.has_stale_thinking(index) else item)
        for index, item in placed
    )
    return [(index, item) for index, item in bare if item]


def _with_tool(body: Object, tool: OwnTool, must_answer: bool) -> Object:
    if must_answer and tool.forces_a_call(body):
        return body  # the client counts on a call, so its own tools are the only ones left
    body = {**body, "tools": [*(body.get("tools") or ()), tool.definition()]}
    return tool.forbidding_calls(body) if must_answer else body


def _forwarded_item(turn: ResolvedTurn, checkpoint: Checkpoint, index: int, recalled: Mapping[int, str]) -> Object:
    item = shaped(turn.item(index), turn.path[index], checkpoint, turn.adapter)
    return turn.adapter.prepend(item, recalled[index]) if index in recalled else item


def _with_joins(placed: _Placed, joins: dict[int, Join], turn: ResolvedTurn) -> _Placed:
    if not joins:
        return placed
    joined: _Placed = []
    for index, item in placed:
        join = joins.get(index)
        if join is Join.MERGE:
            item = turn.adapter.merged(joined.pop()[1], item)
        elif join:
            joined += [(index - 1, {"role": role, "content": GAP_TEXT}) for role in join.value]
        joined.append((index, item))
    return joined


def _with_replays(placed: _Placed, checkpoint: Checkpoint, exchanges: Exchanges, turn: ResolvedTurn) -> _Placed:
    if not checkpoint.replays and not checkpoint.orphans:
        return placed
    tool = recall_tool(turn.adapter.name)
    replayed: _Placed = []
    reply_end = 0
    results: list[Object] = []  # that wait for the client's
    for index, item in placed:
        items: list[Object] = []
        if index in checkpoint.replays:
            replay = checkpoint.replays[index]
            items, results = replayed_items(exchanges[replay.request], tool)
            reply_end = index + replay.length
        elif index >= reply_end and index not in checkpoint.orphans:
            items, results = tool.before_results(results, item) if results else [item], []
        replayed += [(index, one) for one in items]
    return replayed


def _with_json_note(items: list[Object], turn: ResolvedTurn) -> list[Object]:
    """With no summary message to hold the word, it goes to the first user message."""
    place = next((place for place, item in enumerate(items) if item.get("role") == "user"), None)
    if place is None:
        return items
    return [*items[:place], turn.adapter.prepend(items[place], JSON_NOTE + "\n\n"), *items[place + 1 :]]


def _marks_cache(turn: ResolvedTurn, checkpoint: Checkpoint, target: Target) -> bool:
    if turn.adapter.name == "responses" and "responses" in target.protocols:
        return False  # the protocol has no such marks. Only a bridge reads them
    if target.route.cache_breakpoints is None:
        return checkpoint.changes_prompt and target.family.needs_cache_marks
    return target.route.cache_breakpoints


def _cache_places(length: int, indexes: list[int], checkpoint: Checkpoint) -> list[int]:
    """The last point that will still match once the recalled passages are withdrawn, and the end of the prompt."""
    places = [length - 1]
    if checkpoint.recalled:
        question = max(checkpoint.recalled)
        places.insert(0, sum(index < question for index in indexes) - 1)
    return [place for place in places if place >= 0]
