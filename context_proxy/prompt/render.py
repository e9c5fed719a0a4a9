"""The messages of a prompt, each with its origin.

They are laid out here and nowhere else. A turn sends them to the provider, and the inspector lays them out again from
the request's stored checkpoint, so what it shows cannot differ from what was sent.
"""

from collections.abc import Callable, Mapping
from enum import Enum
from typing import NamedTuple

from context_proxy.history.message import Path
from context_proxy.planning.checkpoint import GAP_TEXT, Checkpoint, Join
from context_proxy.prompt.draft import Pending, ResolvedTurn
from context_proxy.prompt.shaping import shaped
from context_proxy.protocols.base import Prompt, ProtocolAdapter
from context_proxy.providers.model_profile import ModelProfile
from context_proxy.providers.refusals import Quirk
from context_proxy.providers.upstream import Target
from context_proxy.recall_tool.definition import recall_tool
from context_proxy.recall_tool.replay import Exchanges, replayed_items
from context_proxy.summaries.message import JSON_NOTE
from context_proxy.text.jsonio import Object, ResentItems, Verbatim


class Origin(Enum):
    SYSTEM = "system"  # the client's system prompt
    SUMMARY = "summary"
    MESSAGE = "message"  # one of the history's, in the form that the checkpoint gives it
    RECALLED = "recalled"
    FILLER = "filler"  # it stands between two messages that may not meet
    JSON_NOTE = "json_note"
    REPLAY = "replay"  # an earlier reply's rounds with the recall tool
    LOOKUP = "lookup"  # this request's own


class Piece(NamedTuple):
    """One item of a prompt."""

    message: int  # an index of the history: that of its own message, or else of the nearest
    item: Object
    origin: Origin = Origin.MESSAGE
    made_of: "tuple[Piece, ...]" = ()  # if several were put together

    @property
    def ingredients(self) -> "tuple[Piece, ...]":
        return self.made_of or (self,)


class Materials(NamedTuple):
    """What a checkpoint's indexes and IDs stand for."""

    adapter: ProtocolAdapter
    path: Path
    item_at: Callable[[int], Object]  # a message as the request spelt it
    recalled: Mapping[int, str]  # the text to put in front of each user message that has any
    exchanges: Exchanges
    ending: list[Object]  # this turn's rounds with the recall tool
    has_summary: bool
    has_stale_thinking: Callable[[int], bool] | None  # None for a model that does not bind thinking to the prompt


def lay_out(checkpoint: Checkpoint, materials: Materials) -> list[Piece]:
    """All but the system prompt and the summary."""
    adapter, path = materials.adapter, materials.path
    pieces = [_kept(index, checkpoint, materials) for index in checkpoint.kept(len(path))]
    pieces = _with_joins(pieces, checkpoint.joins(path), adapter)
    pieces = _with_replays(pieces, checkpoint, materials)
    if materials.has_stale_thinking:
        pieces = _without_stale_thinking(pieces, materials.has_stale_thinking, adapter)
    pieces += [Piece(len(path), item, Origin.LOOKUP) for item in materials.ending]
    if checkpoint.is_compressed:
        pieces = _relinked(pieces, adapter)
    if checkpoint.asks_for_json and not materials.has_summary:
        pieces = _with_json_note(pieces, adapter)
    return pieces


def with_opening(
    pieces: list[Piece], system_messages: list[Object], summary: str | None, placement: str, adapter: ProtocolAdapter
) -> list[Piece]:
    """The whole prompt: with the system prompt in front, and the summary where the adapter puts it."""
    system = [Piece(0, item, Origin.SYSTEM) for item in system_messages]
    if summary is None:
        return system + pieces
    placed = adapter.place_summary(Prompt(system_messages, [piece.item for piece in pieces], summary, placement))
    items, whole = [*placed[0], *placed[1]], system + pieces
    if len(items) < len(whole):  # the system messages were joined, which the summary then changed
        joined, _ = adapter.place_summary(Prompt(system_messages, [], "", placement))
        whole = [Piece(0, item, Origin.SYSTEM) for item in joined] + pieces
    # The summary has either become an item, or changed one.
    place = next((place for place, piece in enumerate(whole) if items[place] is not piece.item), len(whole))
    if len(items) > len(whole):
        whole.insert(place, Piece(0, items[place], Origin.SUMMARY))
    else:
        whole[place] = _joined(_words(0, summary, Origin.SUMMARY), whole[place], items[place])
    return whole


def _kept(index: int, checkpoint: Checkpoint, materials: Materials) -> Piece:
    adapter = materials.adapter
    piece = Piece(index, shaped(materials.item_at(index), materials.path[index], checkpoint, adapter))
    if index in materials.recalled:
        return _prefixed(piece, materials.recalled[index], Origin.RECALLED, adapter)
    return piece


def _words(index: int, text: str, origin: Origin, role: str = "user") -> Piece:
    return Piece(index, {"role": role, "content": text}, origin)


def _joined(added: Piece, piece: Piece, item: Object) -> Piece:
    """`item` is the piece's own, with the other one's content in it."""
    return piece._replace(item=item, made_of=added.ingredients + piece.ingredients)


def _prefixed(piece: Piece, text: str, origin: Origin, adapter: ProtocolAdapter) -> Piece:
    return _joined(_words(piece.message, text, origin), piece, adapter.prepend(piece.item, text))


def _with_joins(pieces: list[Piece], joins: dict[int, Join], adapter: ProtocolAdapter) -> list[Piece]:
    if not joins:
        return pieces
    joined: list[Piece] = []
    for piece in pieces:
        join = joins.get(piece.message)
        if join is Join.MERGE:
            before = joined.pop()
            piece = _joined(before, piece, adapter.merged(before.item, piece.item))
        elif join:
            joined += [_words(piece.message - 1, GAP_TEXT, Origin.FILLER, role) for role in join.value]
        joined.append(piece)
    return joined


def _with_replays(pieces: list[Piece], checkpoint: Checkpoint, materials: Materials) -> list[Piece]:
    if not checkpoint.replays and not checkpoint.orphans:
        return pieces
    tool = recall_tool(materials.adapter.name)
    replayed: list[Piece] = []
    reply_start = reply_end = 0
    results: list[Object] = []  # that wait for the client's
    for piece in pieces:
        index = piece.message
        if index in checkpoint.replays:
            replay = checkpoint.replays[index]
            items, results = replayed_items(materials.exchanges[replay.request], tool)
            reply_start, reply_end = index, index + replay.length
            replayed += [Piece(index, item, Origin.REPLAY) for item in items]
        elif index >= reply_end and index not in checkpoint.orphans:
            if results:
                *own, item = tool.before_results(results, piece.item)
                replayed += [Piece(reply_start, one, Origin.REPLAY) for one in own]
                if not own:  # the protocol has all the results in one message
                    piece = _joined(Piece(reply_start, results[0], Origin.REPLAY), piece, item)
                results = []
            replayed.append(piece)
    return replayed


def _without_stale_thinking(
    pieces: list[Piece], is_stale: Callable[[int], bool], adapter: ProtocolAdapter
) -> list[Piece]:
    kept = []
    for piece in pieces:
        if not is_stale(piece.message):
            kept.append(piece)
        elif item := adapter.without_thinking(piece.item):
            kept.append(piece._replace(item=item))
    return kept


def _relinked(pieces: list[Piece], adapter: ProtocolAdapter) -> list[Piece]:
    items = [piece.item for piece in pieces]
    relinked = adapter.relinked(items)
    if relinked is items:
        return pieces
    return [
        piece if item is piece.item else Piece(piece.message, item, piece.origin, piece.made_of)
        for piece, item in zip(pieces, relinked, strict=True)
    ]


def _with_json_note(pieces: list[Piece], adapter: ProtocolAdapter) -> list[Piece]:
    """With no summary message to hold the word, it goes to the first user message."""
    place = next((place for place, piece in enumerate(pieces) if piece.item.get("role") == "user"), None)
    if place is None:
        return pieces
    noted = _prefixed(pieces[place], JSON_NOTE + "\n\n", Origin.JSON_NOTE, adapter)
    return [*pieces[:place], noted, *pieces[place + 1 :]]


# Turns a checkpoint into the body that the provider gets.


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
    return (
        recall_tool(turn.adapter.name, has_memory).offered_in(body, must_answer=must_answer)
        if checkpoint.offers_tool
        else body
    )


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
