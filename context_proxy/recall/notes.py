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

from context_proxy.concurrency.tasks import Background, run_heavy, run_sized
from context_proxy.errors import ProxyError, StoreError
from context_proxy.history.conversation import Note, NotedSpan, Span, Spend, noted_bytes
from context_proxy.history.message import MESSAGE_OVERHEAD, CountTokens, Path, starts_with
from context_proxy.planning.budget import Window
from context_proxy.providers.call_policy import Backoff, CallPolicy, Claim, Lane, RestingError
from context_proxy.providers.helper_model import (
    Completion,
    CompletionError,
    ModelDownError,
    PromptTooLongError,
    ProviderTextModel,
)
from context_proxy.providers.learned import LearnedLimits
from context_proxy.providers.model_profile import ModelProfile
from context_proxy.providers.routes import Providers
from context_proxy.providers.upstream import Caller
from context_proxy.recall.day_search import Arrivals
from context_proxy.recall.key_prompts import Entry, notes_prompt, read_notes
from context_proxy.recall.note_spans import (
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
from context_proxy.telemetry.logs import DegradedMode, Observer
from context_proxy.text.jsonio import Object

# What the calls for index notes and for query words share: their cost and their warnings.


class KeyClient:
    def __init__(
        self, model: ProviderTextModel, providers: Providers, policy: CallPolicy, observer: Observer, count: CountTokens
    ) -> None:
        self._model = model
        self._providers = providers
        self._observer = observer
        self._count = count
        self._policy = policy

    def route(self, name: str, caller: Caller, failure: DegradedMode) -> Lane | None:
        """None while it is being left alone after a failure, or if no model has that name."""
        try:
            target = self._providers.resolve(name)
        except ProxyError as error:
            self._observer.degraded(failure, name, error.message)
            return None
        lane = self._policy.lane(failure, target, caller)
        return None if lane.is_resting else lane

    def reply_limit(self, route: Lane, max_tokens: int, window: Window | None) -> int:
        return self._model.reply_limit(route.target, max_tokens, window)

    async def ask(
        self, route: Lane, prompt: list[Object], *, max_tokens: int, window: Window | None = None
    ) -> tuple[Completion, Spend]:
        """The reply and its cost, which is counted here if the provider gives no usage. Raises CompletionError."""
        target = route.target
        completion = await self._model.complete_chat(target, route.caller, prompt, max_tokens=max_tokens, window=window)
        read = (completion.usage.prompt or self.tokens_of(prompt)) * completion.calls
        written = completion.usage.completion or self._count(completion.text)
        dollars = target.prices.call(read, written, completion.usage) if target.prices else 0.0
        self._observer.summarised(target.route.name, read, written, dollars)
        return completion, Spend(read, written, dollars)

    def tokens_of(self, prompt: list[Object]) -> int:
        return sum(self._count(message["content"]) + MESSAGE_OVERHEAD for message in prompt)

    def report(self, route: Lane, problem: str) -> None:
        self._observer.degraded(route.failure, route.target.route.name, f"{problem}. Recall goes on without it.")


# Gets index notes from a model, and copes with its failures.
#
# `NoteClient` lives as long as the process. For each job it opens a `NoteSession`, which knows how much the model can
# read at once. A batch is usually one call. It becomes several when a message is long, the provider refuses the size,
# or the reply is cut off.

# Sizes, in tokens.
_LARGEST_BATCH = 2400
_SMALLEST_BATCH = 64
_LARGEST_REPLY = 1200

_SECONDS = 60
_MOST_REJECTIONS = 4  # in a row; past that, it is the model that is at fault and not the text
_MOST_CUT_OFFS = 4  # in one batch; a model that repeats itself is cut off however little is left


class Outcome(NamedTuple):
    """What came of a batch. Messages after `noted` were not done."""

    noted: Span
    notes: tuple[Note, ...]
    spend: Spend
    rejected: bool  # it was the text or the reply that failed, and not the provider


class _DeletedError(Exception):
    """The conversation is gone."""


class NoteClient:
    def __init__(
        self, client: KeyClient, learned_limits: LearnedLimits, give_way: Callable[[], Awaitable[None]]
    ) -> None:
        """`give_way` is awaited before each call."""
        self._client = client
        self._learned_limits = learned_limits
        self._give_way = give_way

    def route(self, scope: RecallQuery) -> Lane | None:
        """None while the model is being left alone after a failure."""
        name = scope.settings.notes_route
        return self._client.route(name, scope.caller, DegradedMode.NOTES) if name else None

    async def open(self, scope: RecallQuery, route: Lane) -> "NoteSession":
        profile = await self._learned_limits.profile(route.target, scope.caller)
        return NoteSession(scope, route, profile, client=self._client, give_way=self._give_way)


class NoteSession:
    def __init__(
        self,
        scope: RecallQuery,
        route: Lane,
        profile: ModelProfile,
        *,
        client: KeyClient,
        give_way: Callable[[], Awaitable[None]],
    ) -> None:
        self._scope = scope
        self._route = route
        self._profile = profile
        self._client = client
        self._give_way = give_way
        self._instruction_tokens = client.tokens_of(notes_prompt([], date="30 September 2000"))
        self._largest_batch = _LARGEST_BATCH

    @property
    def model(self) -> str:
        return self._route.target.subject

    def room(self) -> int:
        """The most tokens of messages for one call."""
        fitting = self._profile.room(self._max_tokens(), None).budget - self._instruction_tokens
        return max(min(fitting, self._largest_batch), _SMALLEST_BATCH)

    async def write(self, batch: Batch) -> Outcome:
        """A failure is reported here, and ends the batch."""
        waiting = deque(batch.pieces)
        notes: list[Note] = []
        spend = Spend()
        cut_offs = 0
        rejected = False
        try:
            while waiting:
                pieces = next_call(waiting, self.room(), self._scope.reader.count)
                entries = [Entry(number, piece.speaker, piece.text) for number, piece in enumerate(pieces, 1)]
                max_tokens = self._max_tokens()
                try:
                    completion, cost = await self._ask(notes_prompt(entries, date=pieces[0].date))
                except PromptTooLongError as error:
                    self._shrink_after(error, size_of(pieces), max_tokens)
                    continue
                spend = spend.plus(cost)
                found, done = _read(completion, entries, pieces)
                notes += found
                for _ in range(done):
                    waiting.popleft()
                if not done:
                    raise CompletionError("its reply was cut off before any note")
                if done < len(pieces):
                    cut_offs += 1
                if cut_offs > _MOST_CUT_OFFS:
                    raise CompletionError("its replies keep being cut off")
        except (RestingError, _DeletedError):
            pass
        except CompletionError as error:
            rejected = not isinstance(error, ModelDownError)
            self._client.report(self._route, str(error))
        if rejected or (batch.pieces and not waiting):
            self._judge_model(rejected=rejected)

        noted = Span(batch.span.start, waiting[0].message) if waiting else batch.span
        return Outcome(noted, _within(noted, notes), spend, rejected)

    async def _ask(self, prompt: list[Object]) -> tuple[Completion, Spend]:
        route = self._route
        async with route.slots.hold(Claim(self._scope.caller.tenant)):
            await self._give_way()
            if self._scope.conversation.deleted:
                raise _DeletedError
            async with route.call(_SECONDS):
                return await self._client.ask(route, prompt, max_tokens=self._text_limit(), window=self._profile.window)

    def _shrink_after(self, error: PromptTooLongError, tokens: int, max_tokens: int) -> None:
        def is_smaller() -> bool:
            return self.room() < tokens or self._max_tokens() < max_tokens

        if is_smaller():
            return  # a call that ran beside this one was refused first
        forwarded = tokens + self._instruction_tokens
        self._profile = self._profile.after_overflow(error.overflow, forwarded=forwarded, max_tokens=max_tokens)
        self._largest_batch = min(self._largest_batch, tokens * 4 // 5)
        if not is_smaller():
            raise error

    def _judge_model(self, *, rejected: bool) -> None:
        health = self._route.health
        health.rejections = health.rejections + 1 if rejected else 0
        if health.rejections >= _MOST_REJECTIONS:
            health.backoff.fail()
        elif not rejected:
            health.backoff.succeed()

    def _max_tokens(self) -> int:
        return self._client.reply_limit(self._route, self._text_limit(), self._profile.window)

    def _text_limit(self) -> int:
        window = self._profile.window
        return min(_LARGEST_REPLY, window.tokens // 4) if window else _LARGEST_REPLY


def _read(completion: Completion, entries: Sequence[Entry], pieces: Sequence[Piece]) -> tuple[list[Note], int]:
    """The reply's notes, and how many of the pieces it has dealt with. Raises CompletionError."""
    if completion.refused:
        raise CompletionError("its reply was a refusal")
    if completion.cut_off:
        whole_lines, _, _ = completion.text.rpartition("\n")
        found = read_notes(whole_lines, entries) or []
        # Notes come in the order of their messages, so the last one shows how far the model had read.
        done = max(found[-1][1]) if found else 0
    else:
        read = read_notes(completion.text, entries)
        if read is None:
            raise CompletionError("its reply was not a list of notes")
        found, done = read, len(pieces)
    return [Note(text, tuple(sorted({pieces[number - 1].message for number in cited}))) for text, cited in found], done


def _within(span: Span, notes: Sequence[Note]) -> tuple[Note, ...]:
    """A note may cite only its own span, since that is all that is compared on another branch."""
    narrowed = (Note(note.text, tuple(index for index in note.messages if index < span.end)) for note in notes)
    return tuple(dict.fromkeys(note for note in narrowed if note.messages))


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
    scope: RecallQuery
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

    async def notes(self, scope: RecallQuery) -> Sequence[Note]:
        """Those that hold on the path, by the order of their spans. It is the same object until they change."""
        holding = (await self._coverage(scope)).holding
        state = self._states[scope.conversation]
        if holding != state.holding:
            in_order = sorted(holding, key=lambda span: span.start)
            # Spans of two branches may overlap.
            state.notes = tuple(dict.fromkeys(note for span in in_order for note in span.notes))
            state.holding = holding
        return state.notes

    def write_ahead(self, scope: RecallQuery) -> None:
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

    async def _catch_up(self, scope: RecallQuery) -> None:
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

    def _in_order(self, scope: RecallQuery, batches: Sequence[Batch]) -> Iterator[Batch]:
        """Rejected ones come last. Each job starts at another batch, in case one of them brings the provider down."""
        state = self._states[scope.conversation]
        rotated = deque(batches)
        rotated.rotate(-state.jobs_begun)
        state.jobs_begun += 1
        return iter(sorted(rotated, key=lambda batch: batch.failures))

    async def _write(self, scope: RecallQuery, session: NoteSession, queue: Iterator[Batch]) -> None:
        for batch in queue:
            outcome = await session.write(batch)
            if outcome.rejected:
                self._states[scope.conversation].backoff.fail()
            await self._keep(scope, batch, outcome, session.model)

    async def _keep(self, scope: RecallQuery, batch: Batch, outcome: Outcome, model: str) -> None:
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

    async def _record(self, scope: RecallQuery, span: Span, notes: tuple[Note, ...]) -> NotedSpan:
        messages = scope.path[span.start : span.end]
        await self._read_digests(scope, messages)
        digests = self._states[scope.conversation].digests.of(messages, scope.reader)
        return NotedSpan(span.start, span.end, messages[-1].id, digests, notes)

    async def _gaps(self, scope: RecallQuery, model: str) -> list[Gap]:
        """Those that were rejected are left out while the conversation rests."""
        coverage = await self._coverage(scope)
        unnoted = sum(map(len, coverage.unnoted()))
        gaps = await run_sized(lambda: coverage.gaps(scope.checkpoint.cut, model), messages_walked=unnoted)
        if self._states[scope.conversation].backoff.waiting:
            return [gap for gap in gaps if not gap.failures]
        return gaps

    async def _coverage(self, scope: RecallQuery) -> Coverage:
        state = self._states[scope.conversation]
        spans = [*scope.conversation.snapshot.noted_spans, *state.unstored]
        await self._read_digests(scope, to_compare(spans, scope.path))
        return find_coverage(spans, scope.path, state.digests, scope.reader)

    async def _read_digests(self, scope: RecallQuery, messages: Path) -> None:
        digests = self._states[scope.conversation].digests
        unread = digests.unread(messages)
        if unread:
            await run_sized(
                lambda: digests.of(unread, scope.reader),
                json_bytes=sum(len(message.payload) for message in unread),
                messages_read=len(unread),
            )
            self._states.measure(scope.conversation)


def _reaches_further(scope: RecallQuery, other: RecallQuery) -> bool:
    """Whether it folds more of the same branch."""
    cut = scope.checkpoint.cut
    return cut > other.checkpoint.cut and starts_with(other.path, cut, scope.path[cut - 1].id)
