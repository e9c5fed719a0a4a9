"""A conversation's index notes: the ones that hold on a path, and the job that writes the missing ones.

Stored notes are a log of the conversation, so every snapshot has those that any replica has written. The job is
derived from the history: it notes whatever is folded and has no notes, which also catches up on old conversations.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextvars import Context, copy_context
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from context_proxy.concurrency.tasks import Background, Backoff, run_heavy, run_sized
from context_proxy.errors import StoreError
from context_proxy.history.conversation import Note, NotedSpan, Span, noted_bytes
from context_proxy.history.message import Path, starts_with
from context_proxy.providers.helper_model import (
    BadReplyError,
    Completion,
    CompletionError,
    HelperModel,
    HelperModels,
    ModelDownError,
    PromptTooLongError,
    Purpose,
    tokens_of,
)
from context_proxy.recall.day_search import Arrivals
from context_proxy.recall.key_prompts import Entry, notes_prompt, read_notes
from context_proxy.recall.note_batches import (
    Batch,
    Coverage,
    Digests,
    Gap,
    Piece,
    find_coverage,
    next_call,
    read_batches,
    size_of,
    to_compare,
)
from context_proxy.recall.search import RecallQuery
from context_proxy.store.cache import CachedConversation, PerConversation
from context_proxy.store.leases import Leases
from context_proxy.telemetry import tracing
from context_proxy.telemetry.logs import DegradedMode, Observer, store_optional
from context_proxy.text.jsonio import Object

_NOTES = Purpose(
    DegradedMode.NOTES,
    warning="{problem}. Recall goes on without it.",
    remedy="recall.notes_route to a route with an API key that is accepted",
    most_rejections=4,
)

# Sizes, in tokens.
_LARGEST_BATCH = 2400
_SMALLEST_BATCH = 64
_LARGEST_REPLY = 1200

_SECONDS = 60
_MOST_CUT_OFFS = 4  # in one batch; a model that repeats itself is cut off however little is left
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
    query: RecallQuery
    context: Context  # that of its request, whose routes may be newer than those that the job began with


class Notebook:
    def __init__(
        self,
        helpers: HelperModels,
        give_way: Callable[[], Awaitable[None]],
        arrivals: Arrivals,
        leases: Leases,
        background: Background,
        observer: Observer,
    ) -> None:
        """`give_way` is awaited before each call to the model."""
        self._helpers = helpers
        self._give_way = give_way
        self._arrivals = arrivals
        self._leases = leases
        self._background = background
        self._observer = observer
        self._states = PerConversation(_State)
        # For each conversation that has a job, what it is to do next.
        self._next: dict[CachedConversation, _Queued | None] = {}

    async def notes(self, query: RecallQuery) -> Sequence[Note]:
        """Those that hold on the path, by the order of their spans. It is the same object until they change."""
        holding = (await self._coverage(query)).holding
        state = self._states[query.conversation]
        if holding != state.holding:
            in_order = sorted(holding, key=lambda span: span.start)
            # Spans of two branches may overlap.
            state.notes = tuple(dict.fromkeys(note for span in in_order for note in span.notes))
            state.holding = holding
        return state.notes

    def write_ahead(self, query: RecallQuery) -> None:
        """Start writing the notes that are missing before the query's cut."""
        if query.settings.notes_route is None or not query.checkpoint.cut:
            return
        if query.conversation not in self._next:
            self._background.start(self._work(query.conversation))
        queued = self._next.get(query.conversation)
        # A foreseen cut is not given up for the present one of a later turn.
        if queued is None or not _reaches_further(queued.query, query):
            self._next[query.conversation] = _Queued(query, copy_context())

    async def _work(self, conversation: CachedConversation) -> None:
        try:
            while latest := self._next[conversation]:
                self._next[conversation] = None
                await asyncio.create_task(self._catch_up(latest.query), context=latest.context)
        finally:
            del self._next[conversation]

    async def _catch_up(self, query: RecallQuery) -> None:
        model = self._helpers.available(_NOTES, query.settings.notes_route, query.caller)
        if model is None or not await self._gaps(query, model.target.subject):
            return
        await model.find_profile()
        writer = _NoteWriter(query, model, self._give_way)
        async with self._leases.hold("notes", query.conversation.key):
            with store_optional(self._observer, "Stored notes cannot be read."):
                await query.conversation.refresh()  # for what the lease's last holder wrote
            gaps = await self._gaps(query, model.target.subject)
            dating = await self._arrivals.dating_of(query.conversation, query.path)
            read = partial(
                read_batches,
                path=query.path,
                reader=query.reader,
                dating=dating,
                cut=query.checkpoint.cut,
                room=writer.room(),
            )
            batches = await run_heavy(lambda: [batch for gap in gaps for batch in read(gap)])
            queue = self._in_order(query, batches)
            with tracing.span("index_notes", conversation=query.conversation.key.name):
                await asyncio.gather(*(self._write(query, writer, queue) for _ in range(_BATCHES_AT_ONCE)))

    def _in_order(self, query: RecallQuery, batches: Sequence[Batch]) -> Iterator[Batch]:
        """Rejected ones come last. Each job starts at another batch, in case one of them brings the provider down."""
        state = self._states[query.conversation]
        rotated = deque(batches)
        rotated.rotate(-state.jobs_begun)
        state.jobs_begun += 1
        return iter(sorted(rotated, key=lambda batch: batch.failures))

    async def _write(self, query: RecallQuery, writer: "_NoteWriter", queue: Iterator[Batch]) -> None:
        for batch in queue:
            outcome = await writer.write(batch)
            if outcome.rejected:
                self._states[query.conversation].backoff.fail()
            await self._keep(query, batch, outcome, writer.model)

    async def _keep(self, query: RecallQuery, batch: Batch, outcome: "_Outcome", model: HelperModel) -> None:
        conversation, state = query.conversation, self._states[query.conversation]
        spans, spend = [], model.take_spend()
        if outcome.noted.end > outcome.noted.start:
            spans.append(await self._record(query, outcome.noted, outcome.notes))
        if outcome.rejected:
            rest = await self._record(query, Span(outcome.noted.end, batch.span.end), ())
            spans.append(rest._replace(failed_on=model.target.subject))
        if not spans and not any(spend):
            return
        try:
            await conversation.add_notes(spans, spend, query.route)
            await conversation.refresh()
        except StoreError as error:
            self._observer.degraded(DegradedMode.STORE, "", f"{error.message} Notes are kept in memory alone.")
            state.unstored += spans
            self._states.measure(conversation)

    async def _record(self, query: RecallQuery, span: Span, notes: tuple[Note, ...]) -> NotedSpan:
        messages = query.path[span.start : span.end]
        await self._read_digests(query, messages)
        digests = self._states[query.conversation].digests.of(messages, query.reader)
        return NotedSpan(span.start, span.end, messages[-1].id, digests, notes)

    async def _gaps(self, query: RecallQuery, model: str) -> list[Gap]:
        """Those that were rejected are left out while the conversation rests."""
        coverage = await self._coverage(query)
        unnoted = [index for stretch in coverage.unnoted() for index in stretch]
        gaps = await run_sized(lambda: coverage.gaps(query.checkpoint.cut, model), scans=unnoted)
        if self._states[query.conversation].backoff.waiting:
            return [gap for gap in gaps if not gap.failures]
        return gaps

    async def _coverage(self, query: RecallQuery) -> Coverage:
        state = self._states[query.conversation]
        spans = [*query.conversation.snapshot.noted_spans, *state.unstored]
        await self._read_digests(query, to_compare(spans, query.path))
        return find_coverage(spans, query.path, state.digests, query.reader)

    async def _read_digests(self, query: RecallQuery, messages: Path) -> None:
        digests = self._states[query.conversation].digests
        unread = digests.unread(messages)
        if unread:
            await run_sized(lambda: digests.of(unread, query.reader), parses=unread)
            self._states.measure(query.conversation)


def _reaches_further(query: RecallQuery, other: RecallQuery) -> bool:
    """Whether it folds more of the same branch."""
    cut = query.checkpoint.cut
    return cut > other.checkpoint.cut and starts_with(other.path, cut, query.path[cut - 1].id)


class _Outcome(NamedTuple):
    """What came of a batch. Messages after `noted` were not done."""

    noted: Span
    notes: tuple[Note, ...]
    rejected: bool  # it was the text or the reply that failed, and not the provider


class _DeletedError(Exception):
    """The conversation is gone."""


class _NoteWriter:
    """Gets one job's notes from its model.

    A batch is usually one call. It becomes several when a message is long, the provider refuses the size, or the reply
    is cut off.
    """

    def __init__(self, query: RecallQuery, model: HelperModel, give_way: Callable[[], Awaitable[None]]) -> None:
        self.model = model
        self._query = query
        self._give_way = give_way
        self._instruction_tokens = tokens_of(notes_prompt([], date="30 September 2000"))
        self._largest_batch = _LARGEST_BATCH

    def room(self) -> int:
        """The most tokens of messages for one call."""
        fitting = self.model.profile.room(self._reply_limit(), None).budget - self._instruction_tokens
        return max(min(fitting, self._largest_batch), _SMALLEST_BATCH)

    async def write(self, batch: Batch) -> _Outcome:
        """A failure is reported here, and ends the batch."""
        waiting = deque(batch.pieces)
        notes: list[Note] = []
        cut_offs = 0
        rejected = False
        try:
            while waiting:
                pieces = next_call(waiting, self.room(), self._query.reader.count)
                entries = [Entry(number, piece.speaker, piece.text) for number, piece in enumerate(pieces, 1)]
                reply_limit = self._reply_limit()
                try:
                    completion = await self._ask(notes_prompt(entries, date=pieces[0].date))
                except PromptTooLongError as error:
                    self._shrink_after(error, size_of(pieces), reply_limit)
                    continue
                found, done = _read(completion, entries, pieces)
                notes += found
                for _ in range(done):
                    waiting.popleft()
                if not done:
                    raise BadReplyError("its reply was cut off before any note")
                if done < len(pieces):
                    cut_offs += 1
                if cut_offs > _MOST_CUT_OFFS:
                    raise BadReplyError("its replies keep being cut off")
        except _DeletedError:
            pass
        except CompletionError as error:
            rejected = not isinstance(error, ModelDownError)
            self.model.report(error)
        if rejected or (batch.pieces and not waiting):
            self.model.judge(is_good=not rejected)

        noted = Span(batch.span.start, waiting[0].message) if waiting else batch.span
        return _Outcome(noted, _within(noted, notes), rejected)

    async def _ask(self, prompt: list[Object]) -> Completion:
        async with self.model.slot():
            await self._give_way()
            if self._query.conversation.deleted:
                raise _DeletedError
            return await self.model.complete(prompt, max_tokens=self._text_limit(), seconds=_SECONDS)

    def _shrink_after(self, error: PromptTooLongError, tokens: int, reply_limit: int) -> None:
        def is_smaller() -> bool:
            return self.room() < tokens or self._reply_limit() < reply_limit

        if is_smaller():
            return  # a call that ran beside this one was refused first
        self.model.heed_overflow(error, forwarded=tokens + self._instruction_tokens, reply_limit=reply_limit)
        self._largest_batch = min(self._largest_batch, tokens * 4 // 5)
        if not is_smaller():
            raise error

    def _reply_limit(self) -> int:
        return self.model.reply_limit(self._text_limit())

    def _text_limit(self) -> int:
        window = self.model.profile.window
        return min(_LARGEST_REPLY, window.tokens // 4) if window else _LARGEST_REPLY


def _read(completion: Completion, entries: Sequence[Entry], pieces: Sequence[Piece]) -> tuple[list[Note], int]:
    """The reply's notes, and how many of the pieces it has dealt with. Raises BadReplyError."""
    if completion.refused:
        raise BadReplyError("its reply was a refusal")
    if completion.cut_off:
        whole_lines, _, _ = completion.text.rpartition("\n")
        found = read_notes(whole_lines, entries) or []
        # Notes come in the order of their messages, so the last one shows how far the model had read.
        done = max(found[-1][1]) if found else 0
    else:
        read = read_notes(completion.text, entries)
        if read is None:
            raise BadReplyError("its reply was not a list of notes")
        found, done = read, len(pieces)
    return [Note(text, tuple(sorted({pieces[number - 1].message for number in cited}))) for text, cited in found], done


def _within(span: Span, notes: Sequence[Note]) -> tuple[Note, ...]:
    """A note may cite only its own span, since that is all that is compared on another branch."""
    narrowed = (Note(note.text, tuple(index for index in note.messages if index < span.end)) for note in notes)
    return tuple(dict.fromkeys(note for note in narrowed if note.messages))
