"""A conversation's index notes: the ones that hold on a path, and the job that writes the missing ones.

Stored notes are a log of the conversation, so every snapshot has those that any replica has written. The job is
derived from the history: it notes whatever is folded and has no notes, which also catches up on old conversations.
"""

import asyncio
from collections import deque
from collections.abc import Iterator, Sequence
from contextvars import Context, copy_context
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from context_proxy.concurrency.background import Background
from context_proxy.concurrency.backoff import Backoff
from context_proxy.concurrency.tasks import run_heavy, run_sized
from context_proxy.errors import StoreError
from context_proxy.history.conversation import noted_bytes
from context_proxy.history.message import Path, starts_with
from context_proxy.history.records import Note, NotedSpan, Span
from context_proxy.recall.arrivals import Arrivals
from context_proxy.recall.keys.batches import Batch, read_batches
from context_proxy.recall.keys.note_client import NoteClient, NoteSession, Outcome
from context_proxy.recall.note_spans import Coverage, Digests, Gap, find_coverage, to_compare
from context_proxy.recall.query import Scope
from context_proxy.store.cache import PerConversation
from context_proxy.store.cached import CachedConversation
from context_proxy.store.leases import Leases
from context_proxy.telemetry import tracing
from context_proxy.telemetry.observer import DegradedMode, Observer

_BATCHES_AT_ONCE = 4  # so that one cold conversation does not fill the queue for the model


@dataclass(slots=True)
class _State:
    digests: Digests = field(default_factory=Digests)
    unstored: list[NotedSpan] = field(default_factory=list)  # written while the store was down
    backoff: Backoff = field(default_factory=Backoff)  # before rejected batches are tried again
    jobs_begun: int = 0
    # The latest answer of `notes`, and the spans that it came from.
    holding: list[NotedSpan] = field(default_factory=list)
    notes: tuple[Note, ...] = ()

    @property
    def memory_bytes(self) -> int:
        return self.digests.memory_bytes + sum(map(noted_bytes, self.unstored))


class _Queued(NamedTuple):
    scope: Scope
    context: Context  # that of its request, whose routes may be newer than those that the job began with


class Notebook:
    def __init__(
        self, client: NoteClient, arrivals: Arrivals, leases: Leases, background: Background, observer: Observer
    ) -> None:
        self._client = client
        self._arrivals = arrivals
        self._leases = leases
        self._background = background
        self._observer = observer
        self._states = PerConversation(_State)
        # For each conversation that has a job, what it is to do next.
        self._next: dict[CachedConversation, _Queued | None] = {}

    async def notes(self, scope: Scope) -> Sequence[Note]:
        """Those that hold on the path, by the order of their spans. It is the same object until they change."""
        holding = (await self._coverage(scope)).holding
        state = self._states[scope.conversation]
        if holding != state.holding:
            in_order = sorted(holding, key=lambda span: span.start)
            # Spans of two branches may overlap.
            state.notes = tuple(dict.fromkeys(note for span in in_order for note in span.notes))
            state.holding = holding
        return state.notes

    def write_ahead(self, scope: Scope) -> None:
        """Start writing the notes that are missing before the scope's cut."""
        if scope.settings.notes_route is None or not scope.checkpoint.cut:
            return
        if scope.conversation not in self._next:
            self._background.start(self._work(scope.conversation))
        queued = self._next.get(scope.conversation)
        # A foreseen cut is not given up for the present one of a later turn.
        if queued is None or not _reaches_further(queued.scope, scope):
            self._next[scope.conversation] = _Queued(scope, copy_context())

    async def _work(self, conversation: CachedConversation) -> None:
        try:
            while latest := self._next[conversation]:
                self._next[conversation] = None
                await asyncio.create_task(self._catch_up(latest.scope), context=latest.context)
        finally:
            del self._next[conversation]

    async def _catch_up(self, scope: Scope) -> None:
        route = self._client.route(scope)
        if route is None or not await self._gaps(scope, route.target.subject):
            return
        session = await self._client.open(scope, route)
        async with self._leases.hold("notes", scope.conversation.key):
            try:
                await scope.conversation.refresh()  # for what the lease's last holder wrote
            except StoreError as error:
                self._observer.degraded(DegradedMode.STORE, "", f"{error.message} Stored notes cannot be read.")
            gaps = await self._gaps(scope, session.model)
            times = await self._arrivals.times(scope)
            read = partial(
                read_batches,
                path=scope.path,
                reader=scope.reader,
                times=times,
                cut=scope.checkpoint.cut,
                room=session.room(),
            )
            batches = await run_heavy(lambda: [batch for gap in gaps for batch in read(gap)])
            queue = self._in_order(scope, batches)
            with tracing.span("index_notes", conversation=scope.conversation.key.name):
                await asyncio.gather(*(self._write(scope, session, queue) for _ in range(_BATCHES_AT_ONCE)))

    def _in_order(self, scope: Scope, batches: Sequence[Batch]) -> Iterator[Batch]:
        """Rejected ones come last. Each job starts at another batch, in case one of them brings the provider down."""
        state = self._states[scope.conversation]
        rotated = deque(batches)
        rotated.rotate(-state.jobs_begun)
        state.jobs_begun += 1
        return iter(sorted(rotated, key=lambda batch: batch.failures))

    async def _write(self, scope: Scope, session: NoteSession, queue: Iterator[Batch]) -> None:
        for batch in queue:
            outcome = await session.write(batch)
            if outcome.rejected:
                self._states[scope.conversation].backoff.fail()
            await self._keep(scope, batch, outcome, session.model)

    async def _keep(self, scope: Scope, batch: Batch, outcome: Outcome, model: str) -> None:
        conversation, state = scope.conversation, self._states[scope.conversation]
        spans = []
        if outcome.noted.end > outcome.noted.start:
            spans.append(await self._record(scope, outcome.noted, outcome.notes))
        if outcome.rejected:
            rest = await self._record(scope, Span(outcome.noted.end, batch.span.end), ())
            spans.append(rest._replace(failed_on=model))
        if not spans and not any(outcome.spend):
            return
        try:
            await conversation.add_notes(spans, outcome.spend, scope.route)
            await conversation.refresh()
        except StoreError as error:
            self._observer.degraded(DegradedMode.STORE, "", f"{error.message} Notes are kept in memory alone.")
            state.unstored += spans
            self._states.measure(conversation)

    async def _record(self, scope: Scope, span: Span, notes: tuple[Note, ...]) -> NotedSpan:
        messages = scope.path[span.start : span.end]
        await self._read_digests(scope, messages)
        digests = self._states[scope.conversation].digests.of(messages, scope.reader)
        return NotedSpan(span.start, span.end, messages[-1].id, digests, notes)

    async def _gaps(self, scope: Scope, model: str) -> list[Gap]:
        """Those that were rejected are left out while the conversation rests."""
        coverage = await self._coverage(scope)
        unnoted = sum(map(len, coverage.unnoted()))
        gaps = await run_sized(lambda: coverage.gaps(scope.checkpoint.cut, model), messages_walked=unnoted)
        if self._states[scope.conversation].backoff.waiting:
            return [gap for gap in gaps if not gap.failures]
        return gaps

    async def _coverage(self, scope: Scope) -> Coverage:
        state = self._states[scope.conversation]
        spans = [*scope.conversation.snapshot.noted_spans, *state.unstored]
        await self._read_digests(scope, to_compare(spans, scope.path))
        return find_coverage(spans, scope.path, state.digests, scope.reader)

    async def _read_digests(self, scope: Scope, messages: Path) -> None:
        digests = self._states[scope.conversation].digests
        unread = digests.unread(messages)
        if unread:
            await run_sized(
                lambda: digests.of(unread, scope.reader),
                json_bytes=sum(len(message.payload) for message in unread),
                messages_read=len(unread),
            )
            self._states.measure(scope.conversation)


def _reaches_further(scope: Scope, other: Scope) -> bool:
    """Whether it folds more of the same branch."""
    cut = scope.checkpoint.cut
    return cut > other.checkpoint.cut and starts_with(other.path, cut, scope.path[cut - 1].id)
