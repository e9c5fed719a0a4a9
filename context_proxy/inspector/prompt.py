"""The prompt of a stored request. None is stored: it is laid out again from the checkpoint, by the engine's code."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from itertools import chain

from context_proxy.concurrency.tasks import run_heavy
from context_proxy.history.conversation import Conversation, QuotedUpTo, RequestRecord, Summary, conversation_of
from context_proxy.history.exchange import Lookup, Round, Stretch, decode_exchange
from context_proxy.history.message import USER_ROLES, Content, CountTokens, Kind, MessageReader, Role, root_id
from context_proxy.inspector.pages import Readable, excerpt
from context_proxy.memory.references import JoinedHistory, addressed, with_quotations
from context_proxy.planning.checkpoint import Cause, Checkpoint, Need, Recalled, Remembered, ToolSet
from context_proxy.prompt.profile import Profile
from context_proxy.prompt.render import Origin, Piece, Sources, lay_out, with_opening
from context_proxy.prompt.thinking import has_stale_thinking
from context_proxy.protocols import ADAPTERS, READERS
from context_proxy.protocols.base import ProtocolAdapter
from context_proxy.recall.passages import ToolCall
from context_proxy.recall.search import PastConversation, Pasts
from context_proxy.recall_tool.lookups import replayed_items, round_items
from context_proxy.store import recall
from context_proxy.store.cache import ConversationCache
from context_proxy.store.driver import Store
from context_proxy.summaries.message import RenderedSummary, render_summary
from context_proxy.text.jsonio import Object

_ReaderOf = Callable[[str], MessageReader]  # by protocol

_ADDED = (
    Origin.SUMMARY,
    Origin.RECALLED,
    Origin.INSERT,
    Origin.JSON_NOTE,
    Origin.FILLER,
)  # words put into another message
_FIRST_WITH_REPORTS = 5  # a layout's version
_OF_THE_HISTORY = (Origin.MESSAGE, Origin.REPLAY)
_WHY_LOADED = {
    Need.FORCED: "The request's tool_choice called for it.",
    Need.ASKED: "The model asked for it.",
    Need.CALLED: "The model has called it.",
    Need.SUGGESTED: "It matches what the model asked for.",
    Need.NAMED: "The system prompt names it.",
    Need.MATCHED: "It matches what the user asked.",
}


class RequestLookups:
    """The look-ups of one stored request: its own, and those of earlier replies that were replayed in its prompt."""

    def __init__(
        self, request: RequestRecord, checkpoint: Checkpoint, exchanges: Mapping[str, bytes], memory: JoinedHistory
    ) -> None:
        """`exchanges` are those that the checkpoint replays, by request ID."""
        self._adapter = ADAPTERS[request.protocol]
        self._checkpoint = checkpoint
        self._rounds = with_quotations(decode_exchange(request.exchange), memory).rounds if request.exchange else ()
        # The last round's results wait for the next request. If the tool had to be withdrawn, the last prompt held no
        # results, so those of the round before it never went out either.
        self._rounds_forwarded = max(0, len(self._rounds) - (1 if checkpoint.has_hidden_tools else 2))
        self.exchanges = {
            request_id: with_quotations(decode_exchange(data), memory) for request_id, data in exchanges.items()
        }
        self.replayed = {
            index: self.exchanges[replay.request].rounds
            for index, replay in sorted(checkpoint.replays.items())
            if replay.request in exchanges
        }
        self._fetched = _quoted(self._rounds[: self._rounds_forwarded])
        self._refused = _quoted(self._rounds[self._rounds_forwarded : -1])
        self._awaited = _quoted(self._rounds[-1:])
        # For each message that a replay quotes, the latest reply that fetched it.
        self._fetched_for = {message: index for index, rounds in self.replayed.items() for message in _quoted(rounds)}

    def describe(self) -> Object:
        replays = self._checkpoint.replays
        return {
            "offers_tool": self._checkpoint.offers_tool,
            "tools": _describe_tools(self._checkpoint.tool_set),
            "rounds": [
                self._round(one, is_forwarded=place < self._rounds_forwarded) for place, one in enumerate(self._rounds)
            ],
            "replays": [
                {
                    "start": index,
                    "end": index + replays[index].length,
                    "request_id": replays[index].request,
                    "rounds": [self._round(one, is_forwarded=True) for one in rounds],
                }
                for index, rounds in self.replayed.items()
            ],
        }

    def ending(self) -> list[Object]:
        """The items that followed the history in the last prompt."""
        tool = self._adapter.hidden_tools()
        rounds = [one for one in self._rounds[:-1] if self._checkpoint.has_hidden_tools or one.note]
        return [item for one in rounds for item in round_items(one, tool)]

    def answered(self, piece: Piece, call_id: str) -> Lookup | None:
        """The look-up whose result is in this piece of the prompt, if it is one."""
        rounds = {Origin.LOOKUP: self._rounds, Origin.REPLAY: self.replayed.get(piece.message, ())}.get(
            piece.origin, ()
        )
        return next((lookup for one in rounds for lookup in one.lookups if lookup.call_id == call_id), None)

    def stretches(self, index: int) -> list[Stretch]:
        """What the results that the model got quote of this message."""
        rounds = chain(self._rounds[: self._rounds_forwarded], *self.replayed.values())
        quoted = (stretch for one in rounds for lookup in one.lookups for stretch in lookup.stretches)
        return [stretch for stretch in quoted if stretch.message == index]

    def brought_back(self, index: int) -> bool:
        """Whether the model got a result that quotes this message."""
        return index in self._fetched or index in self._fetched_for

    def reasons(self, index: int) -> list[str]:
        """What the look-ups add to the reason for a message's fate."""
        reasons = []
        if index in self._fetched:
            reasons.append("The model fetched all or part of it with a look-up in this request.")
        if index in self._fetched_for:
            reply = self._fetched_for[index] + 1
            reasons.append(f"The model still has all or part of it, in the replayed look-up for message {reply}.")
        if index in self._refused:
            reasons.append("The model asked for it with a look-up, but the tool was withdrawn before the result went.")
        if index in self._awaited:
            reasons.append("The reply asked for it with a look-up, whose result waits for the next request.")
        if index in self.replayed:
            reasons.append("It was forwarded with the look-ups that the model made for it.")
        return reasons

    def _round(self, one: Round, *, is_forwarded: bool) -> Object:
        own_calls = {lookup.call_id for lookup in one.lookups}
        parts = (part for item in one.items for part in self._adapter.read(item).parts)
        said = Content(
            Role.ASSISTANT, [part for part in parts if part.kind is not Kind.CALL or part.id not in own_calls]
        )
        return {
            "text": excerpt(said.text()),
            "blocks": Readable(said, self._adapter.name).describe(),
            "lookups": [_describe_lookup(lookup) for lookup in one.lookups],
            "results_forwarded": is_forwarded and bool(one.lookups),
        }


class StoredPrompt:
    def __init__(
        self,
        adapter: ProtocolAdapter,
        checkpoint: Checkpoint,
        system_messages: list[Object],
        memory: JoinedHistory,
        summaries: Sequence[Summary],
        lookups: RequestLookups,
    ) -> None:
        """`memory` has the request's own history, and what it quoted of other conversations."""
        self._adapter = adapter
        self._checkpoint = checkpoint
        self._memory = memory
        self._path = path = memory.own
        self._lookups = lookups
        self.summary: RenderedSummary | None = None
        if checkpoint.has_folded and checkpoint.summary.limit:
            self.summary = render_summary(path, checkpoint, summaries, memory.reader)
        tool = adapter.hidden_tools()
        replayed = {
            index: replayed_items(lookups.exchanges[checkpoint.replays[index].request], tool)
            for index in lookups.replayed
        }
        sources = Sources(
            adapter=adapter,
            reader=memory.reader,
            path=path,
            item_at=self.item_as_sent,
            memory=memory,
            words={},
            replayed=replayed,
            ending=lookups.ending(),
            has_stale_thinking=partial(lost_its_thinking, checkpoint),
        )
        summary = self.summary.text if self.summary else None
        pieces = lay_out(checkpoint.keeping_replays(replayed), sources, has_summary=summary is not None)
        self._pieces = with_opening(pieces, system_messages, summary, checkpoint.summary.placement, adapter)
        self.recalled: Mapping[int, str] = {
            one.message: one.item["content"]
            for piece in pieces
            for one in piece.made_of
            if one.origin is Origin.RECALLED
        }
        self._content = cache(lambda position: adapter.read(self._pieces[position].item))
        # Each message that went as itself, in the form that it had before anything was added to it.
        self.forms: Mapping[int, Object] = {
            one.message: one.item for piece in pieces for one in piece.ingredients if one.origin is Origin.MESSAGE
        }

    def item_as_sent(self, index: int) -> Object:
        item = self._path[index].item()
        placeholders = self._checkpoint.pruned.get(index)
        return self._adapter.with_placeholders(item, placeholders) if placeholders else item

    def describe(self, *, start: int, limit: int, outline: bool, statuses: Sequence[str]) -> Object:
        """An `outline` passes over the plain recent messages. If it is too long, it loses its middle."""
        positions: Sequence[int] = range(len(self._pieces))
        if outline:
            positions = [position for position in positions if self._stands_out(self._pieces[position])]
            if len(positions) > limit:
                positions = [*positions[: limit // 2], *positions[limit // 2 - limit :]]
        else:
            positions = positions[start : start + limit]
        return {"total": len(self._pieces), "data": [self._entry(position, statuses) for position in positions]}

    def _stands_out(self, piece: Piece) -> bool:
        is_recent = self._checkpoint.cut <= piece.message < len(self._path) - 1
        return piece.origin is not Origin.MESSAGE or bool(piece.made_of) or not is_recent

    def _entry(self, position: int, statuses: Sequence[str]) -> Object:
        piece, content = self._pieces[position], self._content(position)
        readable = Readable(content, self._adapter.name)
        readable.mark_all(piece.origin)
        for one in piece.made_of:
            if one.origin in _ADDED:
                readable.mark_words(one.item["content"], one.origin)
        blocks = readable.describe(call_of=partial(self._call_before, position))
        for one in piece.ingredients:
            for block in blocks:
                lookup = self._lookups.answered(one, block["call_id"]) if block["type"] == "result" else None
                if lookup:
                    block |= {"outcome": lookup.outcome, "quotes": lookup.messages}
        is_own = piece.origin is Origin.MESSAGE
        return {
            "position": position,
            **speaker_of(content._replace(role=self._path[piece.message].role) if is_own else content),
            "sources": [self._source(one, statuses) for one in piece.ingredients],
            "blocks": blocks,
            "clears": content.is_passing,
        }

    def _source(self, piece: Piece, statuses: Sequence[str]) -> Object:
        source: Object = {"origin": piece.origin.value}
        if piece.origin in _OF_THE_HISTORY:
            source["index"] = piece.message
        if piece.origin is Origin.MESSAGE:
            pin = self._checkpoint.pins.get(piece.message)
            source |= {"whole": statuses[piece.message] == "kept", "pinned": pin.reason.name.lower() if pin else None}
        if piece.insert and piece.origin is Origin.INSERT:
            source |= {"kind": piece.insert.kind, "tokens": piece.insert.tokens}
        if isinstance(piece.insert, Recalled):
            remembered = piece.insert.remembered
            source["remembered_from"] = describe_sources(remembered, self._memory) if remembered else []
        return source

    def _call_before(self, position: int, call_id: str) -> ToolCall | None:
        for earlier in reversed(range(position)):
            content: Content = self._content(earlier)
            for part in content.parts:
                if part.kind is Kind.CALL and part.id == call_id:
                    return ToolCall(self._maker_of(self._pieces[earlier], call_id), part)
        return None

    def _maker_of(self, piece: Piece, call_id: str) -> int:
        """A replay stands at the first of its reply's messages, any of which may make the call."""
        length = self._checkpoint.replays[piece.message].length if piece.origin is Origin.REPLAY else 0
        reply = self._path[piece.message : piece.message + length]
        makers = (one.index for one in reply if call_id in self._memory.reader.content(one).ids(Kind.CALL))
        return next(makers, piece.message)


def speaker_of(content: Content) -> Object:
    role = "user" if content.role in USER_ROLES else content.role.name.lower()
    return {"role": role, "name": content.name, "thinking": has_thinking(content)}


def has_thinking(content: Content) -> bool:
    return any(part.kind is Kind.THINKING for part in content.parts)


def lost_its_thinking(checkpoint: Checkpoint, index: int) -> bool:
    return Cause.THINKING_REFUSED in checkpoint.causes or has_stale_thinking(checkpoint, index)


def reader_for(protocol: str, version: int, count: CountTokens) -> MessageReader:
    """It gives the plain text that a checkpoint of this version has quoted, and holds offsets into."""

    def without_reports(item: Object) -> Content:
        content = READERS[protocol](item)
        return content._replace(parts=[part._replace(report="") for part in content.parts])

    return MessageReader(protocol, READERS[protocol] if version >= _FIRST_WITH_REPORTS else without_reports, count)


def _describe_tools(tools: ToolSet | None) -> Object | None:
    if tools is None:
        return None
    loaded = [{"name": name, "need": need.name.lower(), "reason": _WHY_LOADED[need]} for name, need in tools.loaded]
    return {"total": tools.total, "loaded": loaded}


def _describe_lookup(lookup: Lookup) -> Object:
    return {
        "tool": lookup.tool,
        "arguments": excerpt(lookup.arguments, is_exported=False),
        "outcome": lookup.outcome,
        "result": excerpt(lookup.result, is_exported=False),
        "messages": lookup.messages,
    }


def _quoted(rounds: Iterable[Round]) -> set[int]:
    return {index for one in rounds for lookup in one.lookups for index in lookup.messages}


def sources_of(request: RequestRecord, checkpoint: Checkpoint, replayed: Mapping[str, bytes]) -> list[QuotedUpTo]:
    """What a stored request quoted from its user's other conversations."""
    sources: list[QuotedUpTo] = []
    for recalled in checkpoint.recalled.values():
        sources += recalled.remembered.sources if recalled.remembered else ()
    sources += [entry.source for profile in checkpoint.of(Profile).values() for entry in profile.entries]
    for data in filter(None, (request.exchange, *replayed.values())):
        sources += decode_exchange(data).sources
    return sources


async def read_sources(
    store: Store, cache: ConversationCache, tenant: str, sources: Iterable[QuotedUpTo], reader_of: _ReaderOf
) -> Pasts:
    """Each as far as it was quoted, on the branch that was its newest then."""
    furthest = {conversation_of(source.address): source for source in sorted(sources)}
    pasts = {}
    for uid, key in (await recall.keys(store, tenant, list(furthest))).items():
        snapshot = (await cache.open(key)).snapshot
        read = partial(_up_to, furthest[uid], key.name, snapshot, reader_of)
        past = await run_heavy(read) if snapshot.state.uid == uid else None
        if past:
            pasts[uid] = past
    return pasts


def _up_to(source: QuotedUpTo, name: str, snapshot: Conversation, reader_of: _ReaderOf) -> PastConversation | None:
    branch, uid = snapshot.path_to(source.id), conversation_of(source.address)
    protocol = next((one for one in READERS if branch and branch[0].parent == root_id(one)), None)
    if protocol is None:
        return None
    return PastConversation(uid, name, reader_of(protocol), addressed(uid, branch))


def describe_sources(remembered: Remembered, path: JoinedHistory) -> list[Object]:
    """A conversation that has been deleted since, or is shared now, has no ID."""
    counts = Counter(conversation_of(passage.message) for passage in remembered.quoted.passages)
    return [
        {"conversation": path.pasts[uid].name if uid in path.pasts else None, "passages": passages}
        for uid, passages in counts.items()
    ]
