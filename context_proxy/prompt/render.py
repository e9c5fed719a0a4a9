"""From a checkpoint to the messages of a prompt, each with its origin, and from those to the provider's body.

They are laid out here and nowhere else. A turn sends them to the provider, and the inspector lays them out again from
the request's stored checkpoint, so what it shows cannot differ from what was sent.

A step with a new kind of edit registers how it is made with `edited`. One whose insert holds a reference, and not its
words, registers how they are found with `words_of`.
"""

from collections.abc import Callable, Mapping
from enum import Enum
from functools import singledispatch
from typing import NamedTuple

from context_proxy.concurrency import in_flight
from context_proxy.concurrency.tasks import run_sized
from context_proxy.history.exchange import TOOL_NAME, ref_of
from context_proxy.history.message import RESULT_ROLES, Message, MessageReader, Path
from context_proxy.memory.references import JoinedHistory
from context_proxy.planning.budget import lowered_max_tokens
from context_proxy.planning.checkpoint import (
    GAP_TEXT,
    OPENING,
    Checkpoint,
    Edit,
    Excerpt,
    Form,
    Insert,
    Join,
    Pin,
    Recalled,
    Record,
    Shortened,
    Text,
)
from context_proxy.planning.compression import STUB_CHARACTERS, CannotFitError, check_fits
from context_proxy.prompt.auto import is_due
from context_proxy.prompt.draft import Draft, ReplayItems
from context_proxy.prompt.window import is_chatgpt, reserved_for_reply, too_large
from context_proxy.protocols.base import Prompt, ProtocolAdapter
from context_proxy.protocols.cache_marks import Marks, with_marks, with_tools_marked
from context_proxy.protocols.chat.reply import asking_for_usage, lacks_usage
from context_proxy.protocols.clip import Clip, WayBack
from context_proxy.protocols.media_tokens import Meter
from context_proxy.providers.refusals import Quirk
from context_proxy.summaries.message import JSON_NOTE
from context_proxy.text.jsonio import Object, ResentItems, Verbatim


class Origin(Enum):
    SYSTEM = "system"  # the client's system prompt
    SUMMARY = "summary"
    MESSAGE = "message"  # one of the history's, in the form that the checkpoint gives it
    RECALLED = "recalled"
    INSERT = "insert"  # any other step's
    FILLER = "filler"  # it stands between two messages that may not meet
    JSON_NOTE = "json_note"
    REPLAY = "replay"  # an earlier reply's rounds with the hidden tools
    LOOKUP = "lookup"  # this request's own


class Piece(NamedTuple):
    """One item of a prompt."""

    message: int  # an index of the history: that of its own message, or else of the nearest
    item: Object
    origin: Origin = Origin.MESSAGE
    made_of: "tuple[Piece, ...]" = ()  # if several were put together
    insert: Insert | None = None  # that it is the words of

    @property
    def ingredients(self) -> "tuple[Piece, ...]":
        return self.made_of or (self,)


class Sources(NamedTuple):
    """What a checkpoint's indexes and references stand for."""

    adapter: ProtocolAdapter
    reader: MessageReader
    path: Path
    item_at: Callable[[int], Object]  # a message as the request spelt it
    memory: JoinedHistory | None
    words: Mapping[tuple[type[Record], int], str]  # of the inserts that need not be worded again
    replayed: Mapping[int, ReplayItems]
    ending: list[Object]  # this turn's rounds with the hidden tools
    has_stale_thinking: Callable[[int], bool] | None


@singledispatch
def edited(edit: Edit, item: Object, adapter: ProtocolAdapter) -> Object:
    """A copy of the item, with the edit made."""
    raise NotImplementedError(edit.kind)


@singledispatch
def words_of(insert: Insert, checkpoint: Checkpoint, sources: Sources) -> str:
    """They end in a blank line, since the message's own text follows them."""
    assert isinstance(insert, Text), insert.kind
    return f"{insert.text}\n\n"


async def render(draft: Draft) -> None:
    """Count the draft, check that it fits, and write its body."""
    turn, checkpoint, target = draft.turn, draft.checkpoint, draft.target
    measure(draft)
    lowered = None
    if asked := turn.request.max_tokens or target.profile.implied_max_tokens:
        lowered = lowered_max_tokens(
            draft.profile.window,
            asked=asked,
            reserved=reserved_for_reply(draft),
            prompt_tokens=draft.forwarded_tokens,
            scale=draft.profile.scale,
        )
    draft.max_tokens = lowered or turn.request.max_tokens

    restored, restored_bytes = [], 0
    if turn.history.restored:
        restored = [index for index in checkpoint.kept(turn.history.restored) if index < turn.history.restored]
        restored_bytes = sum(len(turn.path[index].payload) for index in restored)
        await in_flight.hold("text", restored_bytes)
    body = await run_sized(lambda: _body(draft, lowered), scans=restored, parses=turn.asked.body_bytes + restored_bytes)
    if restored:
        body = await turn.conversation.filled(body)
    draft.hides_usage = turn.request.stream and _wants_usage(draft) and lacks_usage(body)
    draft.body = asking_for_usage(body) if draft.hides_usage else body


def _wants_usage(draft: Draft) -> bool:
    """A program that calls the model itself would get the extra chunk, so there it has to be asked for."""
    setting, asked = draft.target.route.stream_usage, draft.turn.asked
    if asked.adapter.name != "chat" or Quirk.NO_STREAM_OPTIONS in draft.profile.quirks:
        return False
    return asked.is_proxied and draft.profile.prices is not None if setting == "auto" else setting


def measure(draft: Draft) -> None:
    """Count the draft and check that it fits."""
    checkpoint, tokens = draft.checkpoint, draft.checkpoint.original_tokens
    if checkpoint.records or checkpoint.replays or checkpoint.has_folded:
        tokens = checkpoint.kept_tokens(draft.path) - draft.saved_tokens
    if tokens > draft.limits.ceiling:  # the planner has seen to that, unless a later step has added too much
        try:
            check_fits(draft.path, checkpoint, tokens, draft.limits)
        except CannotFitError as error:
            raise too_large(error, draft) from None
    tokens += draft.fixed_tokens + checkpoint.tokens_set_aside() + draft.round_tokens
    draft.original_tokens = draft.fixed_tokens + draft.unloaded_tokens + checkpoint.original_tokens
    draft.forwarded_tokens = tokens + (draft.summary.tokens if draft.summary else 0)
    if checkpoint.changes_prompt:
        draft.action = "degraded" if checkpoint.is_degraded else "compressed"
        draft.is_compression = _is_compression(draft)


def _is_compression(draft: Draft) -> bool:
    checkpoint, before, replayed = draft.checkpoint, draft.previous_request, set(draft.previous.replays)
    if before and before.exchange and before.length < checkpoint.length:
        replayed.add(before.length)
    ends_replays = not replayed <= checkpoint.replays.keys()
    return checkpoint.is_compressed and (ends_replays or not checkpoint.folds_as(draft.previous))


def _body(draft: Draft, max_tokens: int | None) -> Object:
    turn, checkpoint, sent = draft.turn, draft.checkpoint, draft.turn.incoming.items
    summary = draft.summary.text if draft.summary and not draft.folds_all else None
    marks, draft.marks_tools = marks_for(draft), _will_add_a_tool(draft)
    pieces: list[Piece] = []
    known: Verbatim | None = None
    is_changed = draft.action != "none" or checkpoint.offers_tool or checkpoint.orphans or draft.has_stale_thinking
    if is_changed or draft.rounds or turn.history.restored:
        pieces = lay_out(checkpoint, _sources(draft), has_summary=summary is not None)
        items = [piece.item for piece in pieces]
    elif isinstance(sent, ResentItems) and sent.known.data and sent.new and not marks and _is_relayed(draft):
        known, items = sent.known, sent.new
    else:
        items = list(sent)

    system = turn.system_messages
    if marks:
        ends = _cacheable_ends(draft, marks, pieces, items)
        marked = with_marks([*system, *items], ends, marks, turn.adapter, turn.request.body)
        system, items = marked[: len(system)], marked[len(system) :]
    prompt = Prompt(system, items, summary, checkpoint.summary.placement, max_tokens)
    body = turn.adapter.assemble(turn.request, prompt)
    if known:
        listed = body[turn.adapter.field]
        body[turn.adapter.field] = [*listed[: -len(items)], known, *items]
    if draft.loaded_tools is not None:
        body["tools"] = draft.loaded_tools
    if offered := [definition for kind, definition in draft.offered.items() if kind in checkpoint.records]:
        must_answer = bool(draft.rounds and draft.rounds.must_answer)
        body = turn.adapter.hidden_tools().offered_in(body, offered, must_answer=must_answer)
    return with_tools_marked(body) if draft.marks_tools and not checkpoint.offers_tool else body


def _will_add_a_tool(draft: Draft) -> bool:
    """Whether the next request gains the recall tool, and would then lose the client's tools from Claude's cache."""
    may_mark = draft.target.route.cache_breakpoints is not False and Quirk.NO_CACHE_MARKS not in draft.profile.quirks
    return may_mark and draft.profile.family.needs_cache_marks and is_due(draft.checkpoint)


def _sources(draft: Draft) -> Sources:
    turn, rounds = draft.turn, draft.rounds.items if draft.rounds else []
    bare = (turn.adapter.without_thinking(item) for items in rounds[: draft.bare_rounds] for item in items)
    return Sources(
        adapter=turn.adapter,
        reader=turn.reader,
        path=turn.history.unpruned_path,
        item_at=turn.item,
        memory=draft.memory,
        words=draft.words,
        replayed=draft.replayed,
        ending=[*filter(None, bare), *(item for items in rounds[draft.bare_rounds :] for item in items)],
        has_stale_thinking=draft.has_stale_thinking,
    )


def _is_relayed(draft: Draft) -> bool:
    """Whether the body is only written out again, so that its resent messages need no parsing."""
    asked = draft.turn.asked
    return draft.target.relays(asked.adapter.name) and not (asked.dry_run or asked.compacts or draft.marks_tools)


def marks_for(draft: Draft) -> Marks | None:
    """Breakpoints are the proxy's job wherever it has changed a prompt."""
    target, profile, protocol = draft.target, draft.profile, draft.turn.adapter.name
    setting = None if draft.is_observed else target.route.cache_breakpoints
    if not (draft.action != "none" if setting is None else setting) or Quirk.NO_CACHE_MARKS in profile.quirks:
        return None
    if profile.takes_breakpoints and not profile.family.needs_cache_marks:
        is_openais = protocol != "messages" and target.relays(protocol) and not is_chatgpt(target)
        return Marks.OPENAI if is_openais else None
    if protocol == "responses" and "responses" in target.protocols:
        return None  # only a bridge reads Anthropic's marks there
    return Marks.ANTHROPIC if setting or profile.family.needs_cache_marks else None


def _cacheable_ends(draft: Draft, marks: Marks, pieces: list[Piece], items: list[Object]) -> list[int]:
    """The indexes, among the system messages and the items, that end a prefix worth caching. The best comes first."""
    checkpoint, system = draft.checkpoint, draft.turn.system_messages

    def before(question: int) -> int:
        return len(system) + sum(piece.message < question for piece in pieces) - 1

    # The next question withdraws the passages, so nothing that is written after them will be read then.
    ends = [before(max(checkpoint.recalled))] if checkpoint.recalled else []
    if marks is Marks.ANTHROPIC and not (marks.count_in(items) or marks.field in draft.turn.request.body):
        ends.insert(0, len(system) + len(items) - 1)  # a client that sets its own has chosen how far it caches
        is_marked = marks.count_in([system, draft.turn.request.tools])
        draft.most_cached_without_proxy = draft.fixed_tokens if is_marked else 0
    # The next compression may leave only the instructions unchanged.
    is_apart = checkpoint.summary.placement not in ("joined", "merged")
    if checkpoint.is_compressed and is_apart and not marks.count_in(system):
        ends.append(len(system) - 1)
    # What the last request wrote before its passages may lie further back than a provider looks by itself.
    if withdrawn := draft.previous.recalled.keys() - checkpoint.recalled.keys():
        ends += [before(max(withdrawn))] if checkpoint.folds_as(draft.previous) else []
    return [end for end in ends if end >= 0]


def lay_out(checkpoint: Checkpoint, sources: Sources, *, has_summary: bool) -> list[Piece]:
    """All but the system prompt and the summary."""
    adapter, path = sources.adapter, sources.path
    touched = set(checkpoint.pins).union(*checkpoint.records.values())
    pieces = [
        _kept(index, checkpoint, sources) if index in touched else Piece(index, sources.item_at(index))
        for index in checkpoint.kept(len(path))
    ]
    pieces = _with_joins(pieces, checkpoint.joins(path), adapter)
    pieces = _with_replays(pieces, checkpoint, sources)
    if sources.has_stale_thinking:
        pieces = _without_stale_thinking(pieces, sources.has_stale_thinking, adapter)
    pieces += [Piece(len(path), item, Origin.LOOKUP) for item in sources.ending]
    if checkpoint.is_compressed:
        pieces = _relinked(pieces, adapter)
    opening = _inserts_at(OPENING, checkpoint, sources)
    if checkpoint.summary.asks_for_json and not has_summary:  # otherwise that message holds the word
        opening.append(_words(0, f"{JSON_NOTE}\n\n", Origin.JSON_NOTE))
    return _with_opening_words(pieces, opening, adapter) if opening else pieces


def with_opening(
    pieces: list[Piece], system_messages: list[Object], summary: str | None, placement: str, adapter: ProtocolAdapter
) -> list[Piece]:
    """The whole prompt: with the system prompt in front, and the summary where the adapter puts it."""
    placed = adapter.place_summary(Prompt(system_messages, [piece.item for piece in pieces], summary, placement))
    items = [*placed.system_messages, *placed.items]
    whole = [*(Piece(0, item, Origin.SYSTEM) for item in items[: len(items) - len(pieces)]), *pieces]
    if summary is not None:
        holder, item = whole[placed.position], items[placed.position]
        own = _words(0, summary, Origin.SUMMARY)
        whole[placed.position] = own._replace(item=item) if placed.stands_alone else _joined(own, holder, item)
    return whole


def _kept(index: int, checkpoint: Checkpoint, sources: Sources) -> Piece:
    piece = Piece(index, shaped(sources.item_at(index), sources.path[index], checkpoint, sources.adapter))
    return _prefixed(piece, _inserts_at(index, checkpoint, sources), sources.adapter)


def _inserts_at(place: int, checkpoint: Checkpoint, sources: Sources) -> list[Piece]:
    pieces = []
    for insert in checkpoint.at(place, Insert):
        text = sources.words.get((type(insert), place)) or words_of(insert, checkpoint, sources)
        origin = Origin.RECALLED if isinstance(insert, Recalled) else Origin.INSERT
        pieces.append(_words(max(place, 0), text, origin)._replace(insert=insert))
    return pieces


def _words(index: int, text: str, origin: Origin, role: str = "user") -> Piece:
    return Piece(index, {"role": role, "content": text}, origin)


def _joined(added: Piece, piece: Piece, item: Object) -> Piece:
    """`item` is the piece's own, with the other one's content in it."""
    return piece._replace(item=item, made_of=added.ingredients + piece.ingredients)


def _prefixed(piece: Piece, prefixes: list[Piece], adapter: ProtocolAdapter) -> Piece:
    for prefix in reversed(prefixes):
        piece = _joined(prefix, piece, adapter.prepend(piece.item, prefix.item["content"]))
    return piece


def _with_opening_words(pieces: list[Piece], words: list[Piece], adapter: ProtocolAdapter) -> list[Piece]:
    """They join the first user message, since a message of their own could put two of one role in a row."""
    for place, piece in enumerate(pieces):
        if piece.item.get("role") == "user":
            return [*pieces[:place], _prefixed(piece, words, adapter), *pieces[place + 1 :]]
    return pieces


def _with_joins(pieces: list[Piece], joins: dict[int, Join], adapter: ProtocolAdapter) -> list[Piece]:
    if not joins:
        return pieces
    joined: list[Piece] = []
    for piece in pieces:
        join = joins.get(piece.message)
        if join in (Join.MERGE, Join.MERGE_OVER_GAP):
            before = joined.pop()
            if join is Join.MERGE_OVER_GAP:
                piece = _prefixed(piece, [_words(piece.message, f"{GAP_TEXT}\n\n", Origin.FILLER)], adapter)
            piece = _joined(before, piece, adapter.merged(before.item, piece.item))
        elif join is Join.NOTE:
            before, note = joined.pop(), _words(piece.message - 1, GAP_TEXT, Origin.FILLER)
            joined.append(_joined(note, before, adapter.merged(before.item, note.item)))
        elif join:
            joined += [_words(piece.message - 1, GAP_TEXT, Origin.FILLER, role) for role in join.value]
        joined.append(piece)
    return joined


def _with_replays(pieces: list[Piece], checkpoint: Checkpoint, sources: Sources) -> list[Piece]:
    if not checkpoint.replays and not checkpoint.orphans:
        return pieces
    replayed: list[Piece] = []
    reply_start = reply_end = 0
    results: list[Object] = []  # that wait for the client's
    for piece in pieces:
        index = piece.message
        if index in checkpoint.replays:
            items, results = sources.replayed[index]
            reply_start, reply_end = index, index + checkpoint.replays[index].length
            replayed += [Piece(index, item, Origin.REPLAY) for item in items]
        elif index >= reply_end and index not in checkpoint.orphans:
            if results:
                *own, item = sources.adapter.hidden_tools().before_results(results, piece.item)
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
    return [piece._replace(item=item) for piece, item in zip(pieces, relinked, strict=True)]


def shaped(item: Object, message: Message, checkpoint: Checkpoint, adapter: ProtocolAdapter) -> Object:
    """A sending of a kept message, in the one form that the planner counts, the prompt holds and the inspector shows.

    The planner's own changes come first, and then the edits of other steps. No insert is in front of it yet.
    """
    index = message.index
    way_back = _way_back(message) if checkpoint.offers_tool else None
    if index in checkpoint.of(Excerpt):
        way_back = None  # it would follow the question, so the excerpt's note has it
    if index in checkpoint.shortened:
        item = adapter.shorten(item, Clip(checkpoint.shortened[index].keep, way_back))
    if index in checkpoint.pins:
        item = _in_form(item, checkpoint.pins[index], way_back, adapter)
    for edit in checkpoint.at(index, Edit):
        if not isinstance(edit, Shortened):
            item = edited(edit, item, adapter)
    return item


def _way_back(message: Message) -> WayBack:
    return WayBack(TOOL_NAME, ref_of(message.index), "tool result" if message.role in RESULT_ROLES else "text")


def _in_form(item: Object, pin: Pin, way_back: WayBack | None, adapter: ProtocolAdapter) -> Object:
    if pin.form is Form.WHOLE:
        return item
    if pin.form is Form.WORDS:
        return adapter.without_results(item)
    if pin.form is Form.SEALED:
        return adapter.only_sealed(item)
    # Places count only the parts that say something, since a client may add or drop empty ones when it resends.
    parts = adapter.read(item).significant_parts()
    chosen = [parts[place] for place in pin.parts]
    if pin.form is Form.TEXTS:
        return {"role": "user", "content": "\n\n".join(part.text for part in chosen)}
    return adapter.shorten_other_results(item, Clip(STUB_CHARACTERS, way_back), spared={part.id for part in chosen})


class ItemMeasure:
    """The planner's `Measure`, for a history whose items come from `item_at`."""

    def __init__(
        self,
        path: Path,
        item_at: Callable[[int], Object],
        adapter: ProtocolAdapter,
        meter: Meter,
        *,
        offers_tool: bool,
    ) -> None:
        self._path = path
        self._item_at = item_at
        self._last_item: tuple[int, Object] | None = None  # one message is measured many times in a row
        self._adapter = adapter
        self._meter = meter
        self._offers_tool = offers_tool

    def shortened(self, index: int, keep: int) -> int:
        return self._tokens(self._adapter.shorten(self._item(index), Clip(keep, self._way_back(index))))

    def pinned(self, index: int, pin: Pin) -> int:
        return self._tokens(_in_form(self._item(index), pin, self._way_back(index), self._adapter))

    def _way_back(self, index: int) -> WayBack | None:
        return _way_back(self._path[index]) if self._offers_tool else None

    def _item(self, index: int) -> Object:
        if self._last_item is None or self._last_item[0] != index:
            self._last_item = index, self._item_at(index)
        return self._last_item[1]

    def _tokens(self, item: Object) -> int:
        return self._meter.tokens(self._adapter.read(item))
