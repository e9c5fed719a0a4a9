"""Jobs that bring the summaries up to a cut. They are derived from the history, so a crash loses none."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

from context_proxy.concurrency.background import compute
from context_proxy.errors import StoreError
from context_proxy.history.messages import Message, holds
from context_proxy.planning.checkpoint import Checkpoint, Span
from context_proxy.protocols.adapter import ProtocolAdapter
from context_proxy.providers.profile import ModelProfile
from context_proxy.providers.upstream import Caller, Target
from context_proxy.service.conversations import Conversations, Live
from context_proxy.service.means import Means
from context_proxy.service.summariser import Desk, NoSummaryError, Summariser, all_of
from context_proxy.store.leases import Leases
from context_proxy.summaries.prompts import Task, transcript
from context_proxy.summaries.tree import Cover, Summary, leaves, next_size
from context_proxy.telemetry.observer import DegradedMode

_MOST_JOBS = 4
_SPANS_AT_ONCE = 8


@dataclass(frozen=True, slots=True)
class Fold:
    live: Live
    path: list[Message]
    layout: Checkpoint
    limit: int  # tokens for all the summaries together
    adapter: ProtocolAdapter
    target: Target
    knowledge: ModelProfile
    caller: Caller

    def cover(self) -> Cover:
        return self.live.conversation.summaries.settle(self.path, self.layout.spans, self.layout.cut, self.limit)


def prepared_cuts(live: Live, path: list[Message], start: int) -> set[int]:
    """The cuts whose summaries exist or are being made."""
    coming = {cut for (node_id, _), (cut, _) in live.jobs.items() if holds(path, cut, node_id)}
    return live.conversation.summaries.reachable(path, start) | coming


class Folding:
    def __init__(self, means: Means, conversations: Conversations, leases: Leases, summariser: Summariser) -> None:
        self._means, self._conversations, self._leases, self._summariser = means, conversations, leases, summariser

    def start(self, fold: Fold) -> asyncio.Task[None] | None:
        """The job for this fold, unless it is time to leave the summariser alone."""
        live, key = fold.live, (fold.path[fold.layout.cut - 1].id, fold.limit)
        if key not in live.jobs:
            resting = live.backoff.waiting or self._summariser.is_resting(fold.target, fold.caller)
            if resting or (live.stalled and len(live.jobs) >= _MOST_JOBS):
                return None
            live.jobs[key] = fold.layout.cut, self._means.background.start(self._run(fold, key))
        return live.jobs[key][1]

    async def wait(self, fold: Fold, job: asyncio.Task[None] | None, seconds: float) -> None:
        """Once one request has waited in vain, the next ones go straight out until a job ends."""
        if job and seconds > 0 and not fold.live.stalled:
            await asyncio.wait([job], timeout=seconds)
            fold.live.stalled = not job.done()

    async def _run(self, fold: Fold, key: tuple[bytes, int]) -> None:
        live = fold.live
        try:
            async with self._leases.hold("fold", live.key):
                with suppress(StoreError):  # the summaries are then kept in memory alone
                    await self._conversations.establish(live)
                desk = await self._summariser.desk(fold.target, fold.caller, fold.knowledge, next_size((), fold.limit))
                try:
                    await self._complete(fold, desk)
                    live.backoff.succeed()
                except NoSummaryError:
                    live.backoff.fail()
                    await self._store(fold, desk, None)
        finally:
            del live.jobs[key]
            live.stalled = False
            self._conversations.keep(live)

    async def _complete(self, fold: Fold, desk: Desk) -> None:
        """Gaps first, then merges. A span that fails does not keep its neighbours from merging."""
        by_turn = fold.target.route.compression.compress_to >= 1
        slots = asyncio.Semaphore(_SPANS_AT_ONCE)
        cover = fold.cover()
        desk.size = min(desk.size, next_size(cover.summaries, fold.limit))
        spans = [span for gap in cover.gaps for span in leaves(fold.path, gap, self._summariser.room(desk), by_turn)]
        with suppress(NoSummaryError):
            await all_of(self._leaf(fold, desk, span, by_turn, slots) for span in spans)
        while not fold.live.deleted and (cover := fold.cover()).pairs:
            desk.size = min(desk.size, next_size(cover.summaries, fold.limit))
            await all_of(self._merge(fold, desk, *pair) for pair in cover.pairs)
        if cover.gaps:
            raise NoSummaryError

    async def _leaf(self, fold: Fold, desk: Desk, span: Span, by_turn: bool, slots: asyncio.Semaphore) -> None:
        async with slots:
            if fold.live.deleted:
                return
            nodes = fold.path[span.start : span.end]
            tokens = sum(node.tokens - node.estimated for node in nodes)
            text = await compute(tokens > 4000, lambda: transcript(fold.adapter.read(node.item()) for node in nodes))
            task = Task.TURN if by_turn and len(nodes) <= 2 else Task.SPAN
            await self._keep(fold, desk, span, 0, text and await self._summariser.condense(desk, task, text, tokens))

    async def _merge(self, fold: Fold, desk: Desk, left: Summary, right: Summary) -> None:
        text = f"{left.text}\n\n{right.text}".strip()
        if left.text and right.text:
            text = await self._summariser.condense(desk, Task.MERGE, text, left.tokens + right.tokens + 1)
        await self._keep(fold, desk, Span(left.start, right.end), max(left.depth, right.depth) + 1, text)

    async def _keep(self, fold: Fold, desk: Desk, span: Span, depth: int, text: str) -> None:
        summary = Summary(*span, fold.path[span.end - 1].id, depth, self._means.count(text), text)
        await self._store(fold, desk, summary)
        fold.live.conversation.summaries.add(summary)

    async def _store(self, fold: Fold, desk: Desk, summary: Summary | None) -> None:
        live, spend = fold.live, desk.take_spend()
        if (uid := live.conversation.state.uid) is None or live.deleted or not (summary or any(spend)):
            return
        try:
            exists = await self._means.store.add_summary(uid, summary, spend, live.key.found_by_content)
            if not exists and not live.deleted:
                self._conversations.forget(live.key)
        except StoreError as error:
            self._means.observer.degraded(DegradedMode.STORE, "", f"{error.message} A summary is kept in memory alone.")
