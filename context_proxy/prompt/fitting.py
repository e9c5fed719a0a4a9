"""What the planner and the summariser are given, for one turn on one model."""

from collections.abc import Callable
from typing import TypeVar

from msgspec import Struct

from context_proxy.concurrency.tasks import run_sized
from context_proxy.history.message import Path
from context_proxy.memory.search import Memory
from context_proxy.planning.budget import Limits
from context_proxy.planning.checkpoint import Checkpoint
from context_proxy.planning.cut import BULKY_TOKENS
from context_proxy.planning.focus import Focus
from context_proxy.planning.pins import Measure
from context_proxy.planning.planner import Planner
from context_proxy.prompt import limits as sizing
from context_proxy.prompt.draft import ResolvedTurn
from context_proxy.providers.model_profile import ModelProfile
from context_proxy.providers.upstream import Target
from context_proxy.store.cache import CachedConversation
from context_proxy.summaries.jobs import SummaryJob
from context_proxy.summaries.message import MARKER_TOKENS

T = TypeVar("T")
_SMALLEST_JOB_LIMIT = 64  # tokens; summaries are stored, so they are worth writing even where there is no room for them


class Fitting(Struct, frozen=True):
    """A turn, and the model that it is being fitted to."""

    turn: ResolvedTurn
    conversation: CachedConversation
    target: Target
    profile: ModelProfile
    limits: Limits
    focus: Focus
    path: Path  # the turn's history as this model counts it; and its reply, when the next turn is being foreseen
    offers_tool: bool = False
    memory: Memory | None = None  # the user's other conversations, where those may be recalled
    lost_passages: bool = False  # the question had some from there, and their source is gone

    def planner(self) -> Planner:
        return Planner(
            history=self.path,
            focus=self.focus,
            limits=self.limits,
            pin_settings=sizing.pin_settings(self.target.route),
            reader=self.turn.reader,
            measure=self.measure(),
            totals=self.turn.history.totals,
        )

    def measure(self) -> Measure:
        return sizing.measure_for(self.turn, self.target, self.path, offers_tool=self.offers_tool)

    def unpruned_path(self) -> Path:
        """Summaries and recall read the real text of what the client has pruned. They get the stored counts too."""
        history = self.turn.history
        return history.unpruned_path + tuple(self.path[len(history.path) :])

    def summary_job(self, checkpoint: Checkpoint) -> SummaryJob:
        limit = self.limits.summary_tokens - self.limits.trail_tokens - MARKER_TOKENS
        return SummaryJob(
            conversation=self.conversation,
            path=self.unpruned_path(),
            reader=self.turn.reader,
            checkpoint=checkpoint,
            limit=max(limit, _SMALLEST_JOB_LIMIT),
            target=self.target,
            profile=self.profile,
            caller=self.turn.asked.caller,
        )


def to_read(path: Path, previous: Checkpoint) -> Path:
    """The messages that a compression looks at."""
    first = previous.cut if previous.knows_standing else previous.start
    return [*(path[index] for index in {*previous.standing, *previous.pins}), *path[first:]]


async def run_planner(plan: Callable[[], T], messages: Path) -> T:
    """The planner reads these messages, and may shorten and count the bulky ones."""
    bulky_bytes = sum(len(message.payload) for message in messages if message.tokens > BULKY_TOKENS)
    return await run_sized(plan, messages_read=len(messages) // 4, text_bytes=bulky_bytes)  # it hashes none of them
