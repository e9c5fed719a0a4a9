"""Decides when summaries are written, and how long a request waits for them.

A request never writes a summary itself. It starts a background job, or joins one, and waits a bounded time. If the job
has not finished by then, the request goes out degraded, with a digest in the summary's place, and the job goes on. A
later request finds the summaries and heals the prompt. A lease keeps two replicas from running the same job.
On a route with no summariser there is never a job, and the digest is all that is meant to be sent.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from operator import attrgetter
from typing import NamedTuple

from msgspec import Struct

from context_proxy.concurrency.tasks import Background, Backoff, run_heavy, run_sized
from context_proxy.history.conversation import Conversation, Span, Spend, Summary
from context_proxy.history.dates import Dating
from context_proxy.history.message import MESSAGE_OVERHEAD, Message, MessageReader, Path, contains, starts_with
from context_proxy.immutable import replace
from context_proxy.planning.checkpoint import Checkpoint, SummaryLayout
from context_proxy.providers.helper_model import HelperModels
from context_proxy.providers.model_profile import ModelProfile
from context_proxy.providers.upstream import Caller, Target
from context_proxy.settings.schema import Route, has_summariser, summarises_stubs
from context_proxy.store.cache import CachedConversation, PerConversation
from context_proxy.store.leases import Leases
from context_proxy.summaries.message import MARKER_TOKENS, render_summary
from context_proxy.summaries.prompts import Task, task_before, tokens_with_stubs, transcript, with_stubs
from context_proxy.summaries.tree import Cover, Pair, SummaryTree, joined, key_of, leaves, next_size, split_at_edits
from context_proxy.summaries.writer import NoSummaryError, SummaryWriter, gather_all, summariser_of
from context_proxy.telemetry import tracing
from context_proxy.telemetry.logs import DegradedMode, Observer, store_optional

_SPANS_AT_ONCE = 8  # bounds the transcripts in memory
_MESSAGES_SHARE = 0.92  # of a transcript. The rest is for its dates
_SMALLEST_LEAF = 64  # tokens, where many spans share the limit
_MOST_STALLED_JOBS = 4
_HEALING_SECONDS = 1.0  # a degraded prompt is better than a slow one, so a request waits only this long to be healed
_MOST_UNMERGED = 10
_GIVING_WAY_SECONDS = 20


class SummaryJob(Struct, frozen=True):
    """What is to be summarised. A job is derived from the history, so there is no queue for a crash to lose."""

    conversation: CachedConversation
    path: Path
    reader: MessageReader
    checkpoint: Checkpoint  # its cut is the goal, and its spans are the summaries already in use
    limit: int  # tokens for all the summaries together
    least_room: int  # tokens that the summary message holds on to, however short it turns out
    target: Target  # the conversation's own route
    profile: ModelProfile
    caller: Caller
    dating: Callable[[], Awaitable[Dating]]

    def cover(self, tree: SummaryTree) -> Cover:
        return tree.cover(self.path, self.checkpoint.summary.spans, self.checkpoint.folded, self.limit)


def size_in_transcript(route: Route) -> Callable[[Message], int]:
    return tokens_with_stubs if summarises_stubs(route) else attrgetter("tokens")


class JobRun:
    """Each summary is stored and added to the tree as soon as it is written, so a failure loses only its own span."""

    def __init__(self, job: SummaryJob, tree: SummaryTree, writer: SummaryWriter, observer: Observer) -> None:
        self._job = job
        self._tree = tree
        self._writer = writer
        self._observer = observer
        self._slots = asyncio.Semaphore(_SPANS_AT_ONCE)
        self._by_turn = job.target.route.compression.compress_to >= 1
        self._stubs = summarises_stubs(job.target.route)

    async def run(self) -> bool:
        """Whether all the summaries could be written."""
        try:
            await self._summarise_gaps()
            await self._merge_until_they_fit()
        except NoSummaryError:
            succeeded = False
        else:
            succeeded = not self._job.cover(self._tree).gaps
        await self._store(None)  # rejected replies were paid for too
        return succeeded

    async def _summarise_gaps(self) -> None:
        gaps, path, writer = self._next_round().gaps, self._job.path, self._writer
        if not gaps:
            return
        edited = await self._edited_in(gaps)
        size_of = size_in_transcript(self._job.target.route)
        # A long history that comes at once is summarised to fit, since every merge costs a call and loses facts.
        most = writer.room()  # a larger message still gets one summary
        total = sum(min(size_of(message), most) for gap in gaps for message in path[gap.start : gap.end])
        writer.limit_size(max(self._job.limit // (total // most + 1), _SMALLEST_LEAF))
        room = int(writer.room() * _MESSAGES_SHARE)
        spans = [
            span
            for gap in gaps
            for part in split_at_edits(gap, edited)
            for span in leaves(path, part, tokens=room, by_turn=self._by_turn, size_of=size_of)
        ]
        dating = await self._job.dating()
        with suppress(NoSummaryError):  # a span that fails does not keep its neighbours from merging
            await gather_all(self._summarise(span, dating) for span in spans)

    async def _edited_in(self, gaps: list[Span]) -> set[int]:
        job, snapshot = self._job, self._job.conversation.snapshot
        has_one_branch = snapshot.state.messages == len(snapshot.branch)
        if has_one_branch and all(contains(job.path, head) for head in snapshot.branch[-1:]):
            return set()
        return await run_heavy(lambda: _edited_indexes(job, snapshot, gaps))

    async def _merge_until_they_fit(self) -> None:
        while not self._job.conversation.deleted:
            pairs = self._next_round().pairs
            if not pairs:
                return
            await gather_all(map(self._merge, pairs))

    def _next_round(self) -> Cover:
        cover = self._job.cover(self._tree)
        self._writer.limit_size(next_size(cover.summaries, self._job.limit))
        return cover

    async def _summarise(self, span: Span, dating: Dating) -> None:
        job = self._job
        async with self._slots:
            if job.conversation.deleted:
                return
            messages = job.path[span.start : span.end]
            days = list(map(dating.date_of, messages))
            names_days = any(map(dating.days_ago, [job.path[0], *messages]))  # on a first day, dates tell nothing

            def read() -> tuple[str, int, bytes]:
                contents = [job.reader.content(message) for message in messages]
                text = transcript(map(with_stubs, contents) if self._stubs else contents, days, names_days=names_days)
                if text and (task := task_before(job.path, span.start, job.reader)):
                    # It has no content key, or it would outlive an edit of that task.
                    return f"{task}\n{text}", job.reader.count(f"{task}\n{text}"), b""
                return text, job.reader.count(text), key_of(span.start, contents)

            text, tokens, content_key = await run_sized(read, analyses=messages)
            if text:
                task = Task.TURN if self._by_turn and len(messages) <= 2 else Task.SPAN
                text = await self._writer.condense(task, [text], tokens)
            await self._keep(span, depth=0, text=text, content_key=content_key)

    async def _merge(self, pair: Pair) -> None:
        text = f"{pair.left.text}\n\n{pair.right.text}".strip()
        if pair.left.text and pair.right.text:
            tokens = pair.left.tokens + pair.right.tokens + 1
            text = await self._writer.condense(Task.MERGE, [pair.left.text, pair.right.text], tokens)
        content_key = joined(pair.left.content_key, pair.right.content_key)
        await self._keep(pair.span, depth=pair.depth + 1, text=text, content_key=content_key)

    async def _keep(self, span: Span, *, depth: int, text: str, content_key: bytes) -> None:
        summary = Summary(
            start=span.start,
            end=span.end,
            last_message=self._job.path[span.end - 1].id,
            depth=depth,
            tokens=self._job.reader.count(text),
            text=text,
            content_key=content_key,
        )
        await self._store(summary)
        self._tree.add(summary)

    async def _store(self, summary: Summary | None) -> None:
        conversation = self._job.conversation
        spend = self._writer.take_spend()
        if summary is None and spend == Spend():
            return
        with store_optional(self._observer, "A summary is kept in memory alone."):
            await conversation.add_summary(summary, spend, self._job.target.name)


def _edited_indexes(job: SummaryJob, conversation: Conversation, gaps: list[Span]) -> set[int]:
    """The messages in the gaps that the branch before this one had otherwise."""
    path, reader = job.path, job.reader
    # The newest branch is this job's own, once its turn has been committed.
    for branch in islice(conversation.recent_branches(), 2):
        # Its last question and reply are left out: some clients resend a question without the documents it came with.
        shared = min(max(len(branch) - 2, 0), gaps[-1].end)
        if shared and branch[0].parent == path[0].parent and not contains(path, branch[shared - 1]):
            return {
                index
                for gap in gaps
                for index in range(gap.start, min(gap.end, shared))
                if branch[index].payload != path[index].payload
                and reader.content(branch[index]).normal_form() != reader.content(path[index]).normal_form()
            }
    return set()


class SummaryMessage(NamedTuple):
    text: str
    tokens: int


class _JobKey(NamedTuple):
    cut: int
    last_message: bytes
    limit: int


@dataclass(slots=True)
class _State:
    """The scheduler's own state for one conversation."""

    tree: SummaryTree = field(default_factory=SummaryTree)  # the stored summaries, and any that could not be stored
    summaries_read: int = 0  # of the snapshot's
    jobs: dict[_JobKey, asyncio.Task[None]] = field(default_factory=dict)
    waiting_requests: int = 0  # they make all of those jobs urgent, since each may hold the lease that another needs
    stalled: bool = False  # a request has already waited in vain for those jobs
    backoff: Backoff = field(default_factory=Backoff)
    choosing_cut: asyncio.Lock = field(default_factory=asyncio.Lock)
    message: SummaryMessage | None = None  # the latest one, which most requests use again
    message_key: tuple[bytes, int, SummaryLayout] | None = None  # its last folded message, its first, and its layout

    @property
    def memory_bytes(self) -> int:
        return self.tree.memory_bytes + (len(self.message.text) if self.message else 0)


class SummaryScheduler:
    def __init__(self, helpers: HelperModels, leases: Leases, background: Background, observer: Observer) -> None:
        self._helpers = helpers
        self._leases = leases
        self._background = background
        self._observer = observer
        self._states = PerConversation(_State)
        self._awaited: list[asyncio.Task[None]] = []  # a job for each request that is waiting

    def choosing_cut(self, conversation: CachedConversation) -> asyncio.Lock:
        """Hold it from `prepared_cuts` to `start`, so that turns which arrive together choose the same cut."""
        return self._state(conversation).choosing_cut

    def is_busy(self, conversation: CachedConversation) -> bool:
        return bool(self._state(conversation).jobs)

    async def give_way(self) -> None:
        """Wait for the jobs that requests are waiting for. Less urgent calls may share a server with the summariser."""
        if self._awaited:
            await asyncio.wait(set(self._awaited), timeout=_GIVING_WAY_SECONDS)

    async def read_ahead(self, conversation: CachedConversation, path: Path) -> None:
        """Read the messages that other branches' summaries may hold for, so that the event loop does not have to."""
        tree = self._state(conversation).tree
        end = max((span.end for span in tree.spans_of_other_branches(path)), default=0)
        unread = tree.keys.unread(path[:end])
        if unread:
            await run_sized(lambda: tree.keys.read(path, unread), parses=unread)

    def prepared_cuts(self, conversation: CachedConversation, path: Path, start: int) -> set[int]:
        """The cuts past `start` whose summaries exist or are being written."""
        state = self._state(conversation)
        coming = {key.cut for key in state.jobs if starts_with(path, key.cut, key.last_message)}
        return state.tree.reachable_cuts(path, start) | coming

    def start(self, job: SummaryJob) -> asyncio.Task[None] | None:
        """The task that does this job. None if there is nothing to do, or the summariser must be left alone."""
        state = self._state(job.conversation)
        if not has_summariser(job.target.route) or job.conversation.deleted or job.cover(state.tree).complete:
            return None
        cut = job.checkpoint.cut
        key = _JobKey(cut, job.path[cut - 1].id, job.limit)
        if key not in state.jobs:
            resting = state.backoff.waiting or summariser_of(self._helpers, job.target, job.caller).is_resting
            if resting or (state.stalled and len(state.jobs) >= _MOST_STALLED_JOBS):
                return None
            state.jobs[key] = self._background.start(self._run_in_span(job, key))
        return state.jobs[key]

    async def wait(self, job: SummaryJob, task: asyncio.Task[None] | None, seconds: float) -> SummaryLayout:
        """The job's layout with the summaries that there are when its task ends, or the time is up."""
        if not has_summariser(job.target.route):
            return replace(job.checkpoint.summary, spans=(), is_digest=True)
        await self._wait_for(job.conversation, task, seconds)
        return _with_cover(job, self._cover(job)).summary

    async def heal(self, job: SummaryJob, *, may_start: bool) -> SummaryLayout:
        """A layout that is carried on, with real summaries in place of its digest if they are ready.

        They replace the digest all at once, so that the prefix changes a single time.
        """
        layout = job.checkpoint.summary
        if not has_summariser(job.target.route):
            return replace(layout, spans=(), is_digest=True)
        state = self._state(job.conversation)
        last_folded = job.path[job.checkpoint.cut - 1].id
        is_whole = not (layout.is_digest or job.checkpoint.is_degraded)
        if is_whole and state.message_key == (last_folded, job.checkpoint.start, layout):
            return layout  # the latest message was made from these very summaries
        if not state.message_key or state.message_key[0] != last_folded:
            await self.read_ahead(job.conversation, job.path)
        # A summary that was written while the store was down is lost at a restart.
        at_hand = tuple(summary.span for summary in state.tree.find_all(job.path, layout.spans))
        if at_hand != layout.spans or layout.is_digest:
            layout = replace(layout, spans=at_hand, is_digest=False)
            job = replace(job, checkpoint=replace(job.checkpoint, summary=layout))
        if not job.checkpoint.is_degraded:
            return layout

        if may_start and not state.jobs:
            seconds = min(_HEALING_SECONDS, job.target.route.summary.wait_seconds)
            await self._wait_for(job.conversation, self.start(job), seconds)
        cover = self._cover(job)
        healed = _with_cover(job, cover)
        # A span that the summariser will never take must not keep the others out.
        as_good_as_it_gets = not cover.pairs and not state.jobs and healed.summarised > job.checkpoint.summarised
        return healed.summary if cover.complete or as_good_as_it_gets else layout

    async def message(
        self, conversation: CachedConversation, path: Path, checkpoint: Checkpoint, reader: MessageReader
    ) -> SummaryMessage | None:
        layout, last_folded = checkpoint.summary, path[checkpoint.cut - 1].id
        if not layout.limit:
            return None
        state = self._state(conversation)
        key = last_folded, checkpoint.start, layout
        if state.message_key != key:
            summaries = state.tree.find_all(path, layout.spans)

            def render() -> SummaryMessage:
                text = render_summary(path, checkpoint, summaries, reader).text
                return SummaryMessage(text, reader.count(text) + MESSAGE_OVERHEAD)

            reads_messages = layout.trail_limit or checkpoint.summarised < checkpoint.cut - checkpoint.start
            state.message = await run_heavy(render) if reads_messages else render()
            state.message_key = key
            self._states.measure(conversation)
        return state.message

    def texts(self, conversation: CachedConversation, path: Path, spans: Iterable[Span]) -> list[str]:
        return [summary.text for summary in self._state(conversation).tree.find_all(path, spans)]

    def _state(self, conversation: CachedConversation) -> _State:
        """The state, with any summaries that the conversation's snapshot has gained."""
        state = self._states[conversation]
        stored = conversation.snapshot.summaries
        for summary in stored[state.summaries_read :]:
            state.tree.add(summary)
        state.summaries_read = len(stored)
        return state

    def _cover(self, job: SummaryJob) -> Cover:
        return job.cover(self._state(job.conversation).tree)

    async def _wait_for(
        self, conversation: CachedConversation, task: asyncio.Task[None] | None, seconds: float
    ) -> None:
        """Once one request has waited in vain, the next ones go straight out until a job ends."""
        state = self._state(conversation)
        if task and seconds > 0 and not state.stalled:
            self._awaited.append(task)
            state.waiting_requests += 1
            try:
                with tracing.span("wait_for_summary"):
                    await asyncio.wait([task], timeout=seconds)
            finally:
                self._awaited.remove(task)
                state.waiting_requests -= 1
            state.stalled = not task.done()

    async def _run_in_span(self, job: SummaryJob, key: _JobKey) -> None:
        with tracing.span("summary", conversation=job.conversation.key.name):
            await self._run(job, key)

    async def _run(self, job: SummaryJob, key: _JobKey) -> None:
        conversation = job.conversation
        state = self._state(conversation)
        try:
            async with self._leases.hold("fold", conversation.key):
                with store_optional(self._observer, "Summaries stay in memory."):
                    await conversation.reserve()  # this also reads what the lease's last holder wrote
                writer = await SummaryWriter.open(
                    self._helpers,
                    job.target,
                    job.profile,
                    job.caller,
                    next_size((), job.limit),
                    lambda: state.waiting_requests > 0,
                )
                if await JobRun(job, self._state(conversation).tree, writer, self._observer).run():
                    state.backoff.succeed()
                else:
                    state.backoff.fail()
                    tracing.current().fail(DegradedMode.SUMMARISER.value)
        finally:
            del state.jobs[key]
            state.stalled = False
            self._states.measure(conversation)


def _with_cover(job: SummaryJob, cover: Cover) -> Checkpoint:
    """The job's checkpoint with a cover's summaries.

    Summaries that are not merged yet would each be cut to a stump, so a digest stands in for the newer ones. At least
    one is left out, which keeps the checkpoint degraded until it can be healed.
    """
    checkpoint, summaries, limit = job.checkpoint, cover.summaries, job.checkpoint.summary.limit
    if cover.complete:  # extra room that the summaries leave unused goes back to the recent turns
        needed = MARKER_TOKENS + checkpoint.summary.trail_limit + sum(summary.tokens + 1 for summary in summaries)
        limit = min(limit, max(needed, job.least_room))
    if cover.pairs:
        summaries = summaries[: min(max(_MOST_UNMERGED, len(checkpoint.summary.spans)), len(summaries) - 1)]
    spans = tuple(summary.span for summary in summaries)
    return replace(checkpoint, summary=replace(checkpoint.summary, spans=spans, limit=limit, is_digest=False))
