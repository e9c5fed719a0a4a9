"""A request on its way to one model: what was asked, its whole history, and the draft that the steps work on."""

import asyncio
import secrets
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import msgspec
from cachetools import LRUCache
from msgspec import Struct

from context_proxy.concurrency.tasks import Background
from context_proxy.errors import StoreError
from context_proxy.history.appends_and_edits import HistoryMode, Replaced, ResolvedHistory
from context_proxy.history.conversation import Conversation, ConversationState, RequestRecord, SystemPrompt
from context_proxy.history.exchange import Round
from context_proxy.history.incoming import IncomingMessages
from context_proxy.history.message import Path
from context_proxy.immutable import replace
from context_proxy.memory.search import Memory, RecallService
from context_proxy.planning.budget import Limits
from context_proxy.planning.checkpoint import OPENING, Cause, Checkpoint, Insert, Record, Text
from context_proxy.planning.focus import Focus, find_focus
from context_proxy.protocols.base import ProtocolAdapter, Reply, Request
from context_proxy.protocols.cache_marks import without_cache_marks
from context_proxy.protocols.media_tokens import Meter
from context_proxy.providers.model_profile import ModelProfile
from context_proxy.providers.routes import Providers
from context_proxy.providers.upstream import Caller, Target
from context_proxy.recall.search import RecallQuery
from context_proxy.store.cache import CachedConversation, Recent
from context_proxy.store.driver import Store
from context_proxy.store.leases import Lease
from context_proxy.store.users import Writer
from context_proxy.summaries.jobs import SummaryMessage, SummaryScheduler
from context_proxy.telemetry.logs import Observer
from context_proxy.text.jsonio import Object

_EMPTY = Checkpoint()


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
    id: str = msgspec.field(default_factory=new_request_id)
    writer: Writer | None = None  # the caller's user, if it has one
    space: str = ""  # of its user's memory; by default the conversation's
    is_proxied: bool = False  # the gateway relays its reply
    dry_run: bool = False  # call no model and store nothing
    answers_tool: bool = True  # whoever calls the model will have the engine answer the hidden tools
    compacts: bool = False  # the prompt becomes the client's new history, so nothing is recalled into it
    stores: bool = True  # false: none of its text may be stored
    replaced: Replaced | None = None  # what its compaction item stands for, once that has been looked up

    @property
    def shares(self) -> bool:
        """Whether its route lets several users write in one conversation."""
        return self.target.route.shared_conversations


@dataclass(eq=False)
class ResolvedTurn:
    """A request whose whole history is known."""

    asked: TurnRequest
    conversation: CachedConversation
    snapshot: Conversation
    incoming: IncomingMessages
    history: ResolvedHistory
    system_messages: list[Object]  # the request's own, or the stored ones if it has none
    found_by_content: bool
    admits: Callable[[ConversationState], bool]  # whether the conversation is still open to this request's user
    lease: Lease | None = None
    store_failure: StoreError | None = None  # the store is down, but the request holds its whole history

    def __post_init__(self) -> None:
        self.adapter, self.request = self.asked.adapter, self.asked.request
        self.reader, self.path = self.incoming.reader, self.history.path
        self.system_prompt = SystemPrompt.of(self.system_messages)

    def item(self, index: int) -> Object:
        """A message as this request spelt it. A restored one loses its cache marks, since only four may be sent."""
        if index < self.history.restored:
            return without_cache_marks(self.path[index].item())
        return self.incoming.items[index - self.history.restored]


class Services(Struct, frozen=True):
    """What the steps may use, besides their draft. An engine has one."""

    store: Store
    providers: Providers
    observer: Observer
    background: Background
    summaries: SummaryScheduler
    recall: RecallService
    clock: Callable[[], float]
    counts: LRUCache[Hashable, Any] = msgspec.field(default_factory=lambda: LRUCache(65_536))  # of tokens
    toolboxes: Recent[Hashable, Any] = msgspec.field(default_factory=lambda: Recent(64 * 2**20))  # see tools.py


class Rounds(Struct, frozen=True):
    """This turn's rounds with the hidden tools so far. They go at the end of its next prompt."""

    after: "Draft"  # that of the latest
    rounds: tuple[Round, ...]
    items: list[list[Object]]  # of each round: the reply, and its results
    must_answer: bool  # the model may not call the tool again

    @property
    def tokens(self) -> int:
        return sum(one.tokens for one in self.rounds)

    @property
    def messages(self) -> int:
        return sum(map(len, self.items))

    def without_calls(self) -> "Rounds | None":
        """For a prompt that does not offer the tool: only the rounds that need none."""
        kept = [(one, items) for one, items in zip(self.rounds, self.items, strict=True) if one.note]
        if not kept:
            return None
        return replace(self, rounds=tuple(one for one, _ in kept), items=[items for _, items in kept])


class ReplayItems(NamedTuple):
    """What goes in the place of a reply that was written with look-ups."""

    items: list[Object]
    results: list[Object]  # of its last round's look-ups, which have to join the client's own


@dataclass(eq=False)
class Draft:
    """A turn as it is being laid out for one model. Nothing changes it once it has been rendered.

    A turn may have several: after a refusal, for a fallback, and for each round.
    """

    services: Services
    turn: ResolvedTurn
    target: Target
    profile: ModelProfile
    path: Path  # the turn's history, which `count_tokens` counts again as this model does
    rounds: Rounds | None
    wait_seconds: float  # that the turn may still wait for summaries
    folds_all: bool  # keep as little as can be kept, and do not put the summary into the body

    # What is decided, and stored with the request.
    checkpoint: Checkpoint = _EMPTY
    causes: tuple[Cause, ...] = ()

    # Where it starts from.
    previous_request: RequestRecord | None = None
    previous: Checkpoint = _EMPTY  # that request's
    before_fold: Checkpoint = _EMPTY  # what still holds of that, or of the last round's

    # Its room.
    meter: Meter = field(init=False)
    fixed_tokens: int = 0  # of the client's system messages, and those of its tools that are forwarded
    tool_tokens: int = 0  # the tools' part of those
    tools_key: Hashable = None  # equal for requests of one tenant with the same tools
    unloaded_tokens: int = 0  # of the tools that are not forwarded
    budget: int = 0  # the most tokens that may be forwarded
    limits: Limits = field(init=False)
    saved_tokens: int = 0  # by edits that the planner does not count on

    # What a step leaves for a later one.
    is_observed: bool = False  # the history goes whole, whatever the route's limits: see observe.py
    assumed_cuts: set[int] = field(default_factory=set)  # where the summaries end that a shadow does not have written
    assumed_dollars: float = 0.0  # what this request's would cost
    memory: Memory | None = None  # the user's other conversations, where those may be recalled
    lost_passages: bool = False  # the question had some from there, and their source is gone
    saves_by_folding: bool = False  # `auto` wants a compression, though the history may fit
    is_replanned: bool = False  # a limit was passed, so the checkpoint was not simply carried on
    summary_task: asyncio.Task[None] | None = None  # it writes the summaries that the new cut lacks
    summary: SummaryMessage | None = None
    words: dict[tuple[type[Record], int], str] = field(default_factory=dict)  # of inserts, where a step has them ready
    loaded_tools: list[Object] | None = None  # the body's `tools`, where some are left out
    unloaded_schemas: Mapping[str, Any] = field(default_factory=dict)  # of those, by name
    offered: dict[type[Insert], Object] = field(default_factory=dict)  # the hidden tools' definitions, by their record
    replayed: dict[int, ReplayItems] = field(default_factory=dict)
    has_stale_thinking: Callable[[int], bool] | None = None  # asked of a message's index
    bare_rounds: int = 0  # how many of the rounds are sent without their thinking

    # Once it is rendered.
    body: Object = field(init=False)  # it shares its messages with the request, some perhaps as a `Verbatim`
    action: str = "none"
    is_compression: bool = False  # the prompt's start differs from the previous request's
    original_tokens: int = 0
    forwarded_tokens: int = 0
    max_tokens: int | None = None  # as it stands in the body
    marks_tools: bool = False  # the body may have gained a cache mark on its last tool
    most_cached_without_proxy: int | None = None  # set where only the proxy's marks get the history cached
    hides_usage: bool = False  # the body asks for a stream's usage, and the client did not

    def insert(self, insert: Insert, place: int = OPENING) -> None:
        """Before `fold`, room is made for it. After that, it has to fit in `room`."""
        if isinstance(insert, Text):
            insert = replace(insert, tokens=self.turn.reader.count(insert.text))
        before, kind = self.checkpoint, type(insert)
        self.checkpoint = before.with_records(kind, {**before.of(kind), place: insert})
        self.limits = self.limits.less(tokens=self.checkpoint.tokens_set_aside() - before.tokens_set_aside())

    @cached_property
    def focus(self) -> Focus:
        return find_focus(self.path, self.turn.reader, self.turn.history.superseded)

    @property
    def room(self) -> int:
        """The tokens that are still free."""
        return self.limits.tokens - self.checkpoint.occupied_tokens(self.path) - self.round_tokens

    @property
    def round_tokens(self) -> int:
        return self.rounds.tokens if self.rounds else 0

    @property
    def is_changed(self) -> bool:
        """Whether its body has anything that the client did not send, or lacks anything."""
        return self.action != "none" or self.checkpoint.offers_tool or self.hides_usage or self.marks_tools

    @property
    def is_as_last_round(self) -> bool:
        return self.rounds is not None and self.checkpoint == self.rounds.after.checkpoint

    def unpruned_path(self) -> Path:
        """Summaries and recall read the real text of what the client has pruned. They get the stored counts too."""
        history = self.turn.history
        return history.unpruned_path + tuple(self.path[len(history.path) :])

    def recall_query(self, checkpoint: Checkpoint) -> RecallQuery:
        """What may be recalled under that checkpoint."""
        return RecallQuery(
            conversation=self.turn.conversation,
            path=self.unpruned_path(),
            reader=self.turn.reader,
            checkpoint=checkpoint,
            settings=self.target.route.recall,
            caller=self.turn.asked.caller,
            route=self.target.name,
        )


class Answered(NamedTuple):
    draft: Draft
    reply: Reply
