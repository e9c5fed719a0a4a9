"""The look-ups of one stored request: its own, and those of earlier replies that were replayed in its prompt."""

from collections.abc import Iterable, Mapping
from itertools import chain

from context_proxy.archive.excerpts import excerpt
from context_proxy.engine.offering import recall_tool
from context_proxy.history.content import Content, Kind, Role
from context_proxy.history.exchange import Lookup, Round, Stretch, decode_exchange
from context_proxy.history.records import RequestRecord
from context_proxy.inspector.pages import Readable
from context_proxy.memory.references import JoinedPath
from context_proxy.planning.checkpoint import Checkpoint
from context_proxy.prompt.render import Origin, Piece
from context_proxy.protocols.registry import ADAPTERS
from context_proxy.recall.memory.quotations import with_quotations
from context_proxy.recall_tool.replay import round_items
from context_proxy.text.jsonio import Object


class RequestLookups:
    def __init__(
        self, request: RequestRecord, checkpoint: Checkpoint, exchanges: Mapping[str, bytes], memory: JoinedPath
    ) -> None:
        """`exchanges` are those that the checkpoint replays, by request ID."""
        self._adapter = ADAPTERS[request.protocol]
        self._checkpoint = checkpoint
        self._rounds = with_quotations(decode_exchange(request.exchange), memory).rounds if request.exchange else ()
        # The last round's results wait for the next request. If the tool had to be withdrawn, the last prompt held no
        # results, so those of the round before it never went out either.
        self._rounds_forwarded = max(0, len(self._rounds) - (1 if checkpoint.offers_tool else 2))
        self.exchanges = {
            request_id: with_quotations(decode_exchange(data), memory) for request_id, data in exchanges.items()
        }
        self.replayed = {
            index: self.exchanges[replay.request].rounds
            for index, replay in sorted(checkpoint.replays.items())
            if replay.request in exchanges
        }
        self._fetched = _quoted(self._rounds[: self._rounds_forwarded])
        self._awaited = _quoted(self._rounds[-1:])
        # For each message that a replay quotes, the latest reply that fetched it.
        self._fetched_for = {message: index for index, rounds in self.replayed.items() for message in _quoted(rounds)}

    def describe(self) -> Object:
        replays = self._checkpoint.replays
        return {
            "offers_tool": self._checkpoint.offers_tool,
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
        tool = recall_tool(self._adapter.name)
        rounds = [one for one in self._rounds[:-1] if self._checkpoint.offers_tool or one.note]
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


def _describe_lookup(lookup: Lookup) -> Object:
    return {
        "arguments": excerpt(lookup.arguments, is_exported=False),
        "outcome": lookup.outcome,
        "result": excerpt(lookup.result, is_exported=False),
        "messages": lookup.messages,
    }


def _quoted(rounds: Iterable[Round]) -> set[int]:
    return {index for one in rounds for lookup in one.lookups for index in lookup.messages}
