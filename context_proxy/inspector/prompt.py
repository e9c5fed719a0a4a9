"""The prompt of a stored request. None is stored: it is laid out again from the checkpoint, by the engine's code."""

from collections.abc import Mapping, Sequence
from functools import cache, partial

from context_proxy.archive.lookups import RequestLookups
from context_proxy.archive.remembered import describe_sources, remembered_text
from context_proxy.history.content import USER_ROLES, Content, Kind, Role
from context_proxy.history.records import Summary
from context_proxy.inspector.pages import Readable
from context_proxy.memory.references import JoinedPath
from context_proxy.planning.checkpoint import Checkpoint, Recalled
from context_proxy.prompt.render import Materials, Origin, Piece, lay_out, with_opening
from context_proxy.protocols.base import ProtocolAdapter
from context_proxy.recall.calls import Call
from context_proxy.recall.quotes import render_recalled
from context_proxy.summaries.message import RenderedSummary, render_summary
from context_proxy.text.jsonio import Object

_ADDED = (Origin.SUMMARY, Origin.RECALLED, Origin.JSON_NOTE)  # words that the proxy may put into another message
_OF_THE_HISTORY = (Origin.MESSAGE, Origin.REPLAY)


def role_name(role: Role) -> str:
    return "user" if role in USER_ROLES else role.name.lower()


class StoredPrompt:
    def __init__(
        self,
        adapter: ProtocolAdapter,
        checkpoint: Checkpoint,
        system_messages: list[Object],
        memory: JoinedPath,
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
        if checkpoint.has_folded and checkpoint.summary_limit:
            self.summary = render_summary(path, checkpoint, summaries, memory.reader)
        self.recalled = {index: self._recalled_text(one) for index, one in checkpoint.recalled.items()}
        materials = Materials(
            adapter=adapter,
            path=path,
            item_at=self.item_as_sent,
            recalled=self.recalled,
            exchanges=lookups.exchanges,
            ending=lookups.ending(),
            has_summary=self.summary is not None,
            has_stale_thinking=checkpoint.has_stale_thinking,
        )
        pieces = lay_out(checkpoint.keeping_replays(lookups.replayed), materials)
        summary = self.summary.text if self.summary else None
        self._pieces = with_opening(pieces, system_messages, summary, checkpoint.placement, adapter)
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

    def _recalled_text(self, recalled: Recalled) -> str:
        text = remembered_text(recalled.remembered, self._memory) if recalled.remembered else ""
        if recalled.passages:
            text += render_recalled(recalled, self._path, self._memory.reader, self._checkpoint.version)
        return text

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
            "role": role_name(self._path[piece.message].role if is_own else content.role),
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
        if piece.origin is Origin.RECALLED:
            remembered = self._checkpoint.recalled[piece.message].remembered
            source["remembered_from"] = describe_sources(remembered, self._memory) if remembered else []
        return source

    def _call_before(self, position: int, call_id: str) -> Call | None:
        for earlier in reversed(range(position)):
            content: Content = self._content(earlier)
            for part in content.parts:
                if part.kind is Kind.CALL and part.id == call_id:
                    return Call(self._pieces[earlier].message, part)
        return None
