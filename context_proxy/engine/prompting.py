"""Turns a checkpoint into the body that the provider gets."""

from collections.abc import Callable, Mapping

from context_proxy.engine.offering import recall_tool
from context_proxy.planning.checkpoint import Checkpoint
from context_proxy.prompt.draft import Pending, ResolvedTurn
from context_proxy.prompt.render import Materials, Piece, lay_out
from context_proxy.protocols.base import Prompt
from context_proxy.protocols.hidden_tool import OwnTool
from context_proxy.providers.model_profile import ModelProfile
from context_proxy.providers.refusals import Quirk
from context_proxy.providers.upstream import Target
from context_proxy.recall_tool.replay import Exchanges
from context_proxy.text.jsonio import Object
from context_proxy.text.verbatim import ResentItems, Verbatim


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
    sent, marks_cache = turn.incoming.items, _marks_cache(turn, checkpoint, target)
    marks_cache = marks_cache and Quirk.NO_CACHE_MARKS not in profile.quirks
    pieces: list[Piece] = []
    known: Verbatim | None = None
    is_edited = checkpoint.changes_prompt or checkpoint.offers_tool or checkpoint.orphans or checkpoint.stale_thinking
    if is_edited or ending or turn.history.restored:
        materials = Materials(
            adapter=turn.adapter,
            path=turn.path,
            item_at=turn.item,
            recalled=recalled,
            exchanges=exchanges,
            ending=ending,
            has_summary=summary is not None,
            has_stale_thinking=_stale_thinking(checkpoint, target, profile),
        )
        pieces = lay_out(checkpoint, materials)
        items = [piece.item for piece in pieces]
    elif (
        isinstance(sent, ResentItems) and sent.known.data and sent.new and not marks_cache and _is_relayed(turn, target)
    ):
        known, items = sent.known, sent.new
    else:
        items = list(sent)

    prompt = Prompt(
        system_messages=turn.system_messages,
        items=items,
        summary=summary,
        placement=checkpoint.placement,
        max_tokens=max_tokens,
        cache_after=_cache_places(len(items), pieces, checkpoint) if marks_cache else [],
    )
    body = turn.adapter.assemble(turn.request, prompt)
    if known:
        listed = body[turn.adapter.field]
        body[turn.adapter.field] = [*listed[: -len(items)], known, *items]
    return _with_tool(body, recall_tool(turn.adapter.name, has_memory), must_answer) if checkpoint.offers_tool else body


def binds_thinking(target: Target, profile: ModelProfile) -> bool:
    return target.binds_thinking or Quirk.BOUND_THINKING in profile.quirks


def pending_items(pending: Pending, bare_rounds: int, turn: ResolvedTurn) -> list[Object]:
    bare = (turn.adapter.without_thinking(item) for items in pending.items[:bare_rounds] for item in items)
    return [*filter(None, bare), *(item for items in pending.items[bare_rounds:] for item in items)]


def _is_relayed(turn: ResolvedTurn, target: Target) -> bool:
    """Whether the body is only written out again, so that its resent messages need no parsing."""
    return target.relays(turn.adapter.name) and not turn.asked.dry_run and not turn.asked.compacts


def _stale_thinking(checkpoint: Checkpoint, target: Target, profile: ModelProfile) -> Callable[[int], bool] | None:
    if not binds_thinking(target, profile):
        return None
    # Once a provider has refused any thinking, none is trusted in a prompt that the proxy has had a hand in.
    if Quirk.BOUND_THINKING in profile.quirks and (checkpoint.changes_prompt or checkpoint.stale_thinking):
        return lambda _: True
    return checkpoint.has_stale_thinking


def _with_tool(body: Object, tool: OwnTool, must_answer: bool) -> Object:
    if must_answer and tool.forces_a_call(body):
        return body  # the client counts on a call, so its own tools are the only ones left
    body = {**body, "tools": [*(body.get("tools") or ()), tool.definition()]}
    return tool.forbidding_calls(body) if must_answer else body


def _marks_cache(turn: ResolvedTurn, checkpoint: Checkpoint, target: Target) -> bool:
    if turn.adapter.name == "responses" and "responses" in target.protocols:
        return False  # the protocol has no such marks. Only a bridge reads them
    if target.route.cache_breakpoints is None:
        return checkpoint.changes_prompt and target.family.needs_cache_marks
    return target.route.cache_breakpoints


def _cache_places(length: int, pieces: list[Piece], checkpoint: Checkpoint) -> list[int]:
    """The last point that will still match once the recalled passages are withdrawn, and the end of the prompt."""
    places = [length - 1]
    if checkpoint.recalled:
        question = max(checkpoint.recalled)
        places.insert(0, sum(piece.message < question for piece in pieces) - 1)
    return [place for place in places if place >= 0]
