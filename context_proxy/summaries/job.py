"""One job: writing the summaries that a cut needs."""

import asyncio
from contextlib import suppress
from itertools import islice

from msgspec import Struct

from context_proxy.concurrency.tasks import run_heavy, run_sized
from context_proxy.errors import StoreError
from context_proxy.history.conversation import Conversation
from context_proxy.history.message import MessageReader, Path, contains
from context_proxy.history.records import Span, Spend, Summary
from context_proxy.planning.checkpoint import Checkpoint
from context_proxy.providers.model_profile import ModelProfile
from context_proxy.providers.upstream import Caller, Target
from context_proxy.store.cached import CachedConversation
from context_proxy.summaries.content_keys import joined, key_of
from context_proxy.summaries.prompts import Task, transcript
from context_proxy.summaries.tree import Cover, Pair, SummaryTree, leaves, next_size, split_at_edits
from context_proxy.summaries.writer import NoSummaryError, SummarySession, gather_all
from context_proxy.telemetry.observer import DegradedMode, Observer

_SPANS_AT_ONCE = 8  # bounds the transcripts in memory


class SummaryJob(Struct, frozen=True):
    """What is to be summarised. A job is derived from the history, so there is no queue for a crash to lose."""

    conversation: CachedConversation
    path: Path
    reader: MessageReader
    checkpoint: Checkpoint  # its cut is the goal, and its spans are the summaries already in use
    limit: int  # tokens for all the summaries together
    target: Target  # the conversation's own route
    profile: ModelProfile
    caller: Caller

    def cover(self, tree: SummaryTree) -> Cover:
        return tree.cover(self.path, self.checkpoint.spans, self.checkpoint.folded, self.limit)


class JobRun:
    """Each summary is stored and added to the tree as soon as it is written, so a failure loses only its own span."""

    def __init__(self, job: SummaryJob, tree: SummaryTree, session: SummarySession, observer: Observer) -> None:
        self._job = job
        self._tree = tree
        self._session = session
        self._observer = observer
        self._slots = asyncio.Semaphore(_SPANS_AT_ONCE)
        self._by_turn = job.target.route.compression.compress_to >= 1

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
        gaps = self._next_round().gaps
        edited = await self._edited_in(gaps)
        spans = [
            span
            for gap in gaps
            for part in split_at_edits(gap, edited)
            for span in leaves(self._job.path, part, tokens=self._session.room(), by_turn=self._by_turn)
        ]
        with suppress(NoSummaryError):  # a span that fails does not keep its neighbours from merging
            await gather_all(map(self._summarise, spans))

    async def _edited_in(self, gaps: list[Span]) -> set[int]:
        job, snapshot = self._job, self._job.conversation.snapshot
        has_one_branch = snapshot.state.messages == len(snapshot.branch)
        if not gaps or (has_one_branch and all(contains(job.path, head) for head in snapshot.branch[-1:])):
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
        self._session.limit_size(next_size(cover.summaries, self._job.limit))
        return cover

    async def _summarise(self, span: Span) -> None:
        job = self._job
        async with self._slots:
            if job.conversation.deleted:
                return
            messages = job.path[span.start : span.end]
            tokens = sum(message.tokens - message.estimated_tokens for message in messages)

            def read() -> tuple[str, bytes]:
                contents = [job.reader.content(message) for message in messages]
                return transcript(contents), key_of(span.start, contents)

            text, content_key = await run_sized(
                read,
                messages_read=len(messages),
                text_bytes=sum(len(message.payload) for message in messages),
            )
            if text:
                task = Task.TURN if self._by_turn and len(messages) <= 2 else Task.SPAN
                text = await self._session.condense(task, [text], tokens)
            await self._keep(span, depth=0, text=text, content_key=content_key)

    async def _merge(self, pair: Pair) -> None:
        text = f"{pair.left.text}\n\n{pair.right.text}".strip()
        if pair.left.text and pair.right.text:
            tokens = pair.left.tokens + pair.right.tokens + 1
            text = await self._session.condense(Task.MERGE, [pair.left.text, pair.right.text], tokens)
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
        spend = self._session.take_spend()
        if summary is None and spend == Spend():
            return
        try:
            await conversation.add_summary(summary, spend, self._job.target.name)
        except StoreError as error:
            self._observer.degraded(DegradedMode.STORE, "", f"{error.message} A summary is kept in memory alone.")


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
