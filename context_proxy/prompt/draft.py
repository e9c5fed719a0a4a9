"""The immutable values that a turn passes through: what was asked, its whole history, and a plan for one model."""

import secrets
from typing import NamedTuple

from msgspec import Struct, field

from context_proxy.concurrency import in_flight
from context_proxy.history.conversation import Conversation, RequestRecord, SystemPrompt
from context_proxy.history.exchange import Round
from context_proxy.history.incoming import IncomingMessages
from context_proxy.history.message import Message, MessageReader, Path
from context_proxy.history.resolve import HistoryMode, Replaced, ResolvedHistory
from context_proxy.memory.search import Memory
from context_proxy.planning.budget import Caps, Limits
from context_proxy.planning.checkpoint import Checkpoint
from context_proxy.planning.focus import Focus
from context_proxy.protocols.base import ProtocolAdapter, Reply, Request
from context_proxy.providers.model_profile import ModelProfile
from context_proxy.providers.upstream import Caller, Target
from context_proxy.store.users import Writer
from context_proxy.text.jsonio import Object


def new_request_id() -> str:
    return f"req_{secrets.token_hex(8)}"


class TurnRequest(Struct, frozen=True):
    """A parsed request, and all that its sender has said about it."""

    adapter: ProtocolAdapter
    request: Request
    body_bytes: int
    caller: Caller
    conversation: str | None  # None: it is found by its content
    mode: HistoryMode
    target: Target  # the route that it names
    id: str = field(default_factory=new_request_id)
    writer: Writer | None = None  # the caller's user, if it has one
    dry_run: bool = False  # call no model and store nothing
    answers_tool: bool = True  # whoever calls the model will have the engine answer the recall tool
    compacts: bool = False  # the prompt becomes the client's new history, so nothing is recalled into it
    stores: bool = True  # false: none of its text may be stored
    replaced: Replaced | None = None  # what its compaction item stands for, once that has been looked up

    @property
    def shares(self) -> bool:
        """Whether its route lets several users write in one conversation."""
        return self.target.route.shared_conversations


class ResolvedTurn(Struct, frozen=True):
    """A request whose whole history is known."""

    asked: TurnRequest
    snapshot: Conversation
    incoming: IncomingMessages
    history: ResolvedHistory
    system_messages: list[Object]  # the request's own, or the stored ones if it has none

    @property
    def adapter(self) -> ProtocolAdapter:
        return self.asked.adapter

    @property
    def request(self) -> Request:
        return self.asked.request

    @property
    def reader(self) -> MessageReader:
        return self.incoming.reader

    @property
    def path(self) -> tuple[Message, ...]:
        return self.history.path

    def system_prompt(self) -> SystemPrompt:
        return SystemPrompt.of(self.system_messages)

    def item(self, index: int) -> Object:
        """A message as this request spelt it. A restored one loses its cache marks, since only four may be sent."""
        if index < self.history.restored:
            return self.adapter.unmarked(self.path[index].item())
        return self.incoming.items[index - self.history.restored]

    def restored_bytes(self, checkpoint: Checkpoint) -> int:
        """Those of the restored messages that its prompt is made from, with stubs for their media."""
        restored = self.history.restored
        kept = (index for index in checkpoint.kept(restored) if index < restored)
        return sum(len(self.path[index].payload) for index in kept)

    def caps(self, profile: ModelProfile) -> Caps:
        """A stored history may have more media than a request can hold. The oldest then go, as for a provider's cap."""
        most = in_flight.largest() if self.history.restored and self.snapshot.messages.has_stubs else None
        return profile.caps._replace(size=min(most, profile.caps.size or most)) if most else profile.caps


class Plan(Struct, frozen=True):
    """A turn laid out for one model. A turn may have several, as after a refusal or for a fallback."""

    target: Target
    profile: ModelProfile
    limits: Limits
    path: Path  # the turn's history as this model counts it
    focus: Focus
    previous_request: RequestRecord | None
    previous: Checkpoint
    checkpoint: Checkpoint
    body: Object  # to be read, never changed: it shares its messages with the request, some perhaps as a `Verbatim`
    fixed_tokens: int  # of the client's system messages and tools
    budget: int  # the most tokens that may be forwarded
    forwarded_tokens: int
    max_tokens: int | None  # as it stands in the body
    restored: int  # messages of its history that the client did not send, but for those that it has compacted
    waited_seconds: float  # for summaries
    bare_rounds: int = 0  # how many of the pending rounds are sent without their thinking
    summary: str | None = None
    memory: Memory | None = None
    hides_usage: bool = False  # the body asks for a stream's usage, and the client did not

    @property
    def original_tokens(self) -> int:
        return self.fixed_tokens + self.checkpoint.original_tokens

    @property
    def action(self) -> str:
        if self.checkpoint.is_degraded:
            return "degraded"
        return "compressed" if self.checkpoint.changes_prompt else "none"

    @property
    def is_compression(self) -> bool:
        """Whether the prompt's start differs from the previous request's."""
        before, replayed = self.previous_request, set(self.previous.replays)
        if before and before.exchange and before.length < self.checkpoint.length:
            replayed.add(before.length)
        ends_replays = not replayed <= self.checkpoint.replays.keys()
        return self.checkpoint.is_compressed and (ends_replays or not self.checkpoint.folds_as(self.previous))


class Answered(NamedTuple):
    plan: Plan
    reply: Reply


class Pending(Struct, frozen=True):
    """This turn's rounds with the recall tool so far. They go at the end of its next prompt."""

    after: Plan  # that of the latest round
    rounds: tuple[Round, ...]
    items: list[list[Object]]  # of each round: the reply, and its results
    must_answer: bool  # the model may not call the tool again

    @property
    def tokens(self) -> int:
        return sum(one.tokens for one in self.rounds)

    @property
    def messages(self) -> int:
        return sum(map(len, self.items))
