"""Gets index notes from a model, and copes with its failures.

`NoteClient` lives as long as the process. For each job it opens a `NoteSession`, which knows how much the model can
read at once. A batch is usually one call. It becomes several when a message is long, the provider refuses the size, or
the reply is cut off.
"""

from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from context_proxy.concurrency.slots import Claim
from context_proxy.history.records import Note, Span, Spend
from context_proxy.providers.call_policy import Lane, RestingError
from context_proxy.providers.helper_model import Completion, CompletionError, ModelDownError, PromptTooLongError
from context_proxy.providers.learned import LearnedLimits
from context_proxy.providers.model_profile import ModelProfile
from context_proxy.recall.key_prompts import Entry, notes_prompt
from context_proxy.recall.keys.batches import Batch, Piece, next_call, size_of
from context_proxy.recall.keys.client import KeyClient
from context_proxy.recall.keys.replies import read_notes
from context_proxy.recall.query import Scope
from context_proxy.telemetry.observer import DegradedMode
from context_proxy.text.jsonio import Object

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

    def route(self, scope: Scope) -> Lane | None:
        """None while the model is being left alone after a failure."""
        name = scope.settings.notes_route
        return self._client.route(name, scope.caller, DegradedMode.NOTES) if name else None

    async def open(self, scope: Scope, route: Lane) -> "NoteSession":
        profile = await self._learned_limits.profile(route.target, scope.caller)
        return NoteSession(scope, route, profile, client=self._client, give_way=self._give_way)


class NoteSession:
    def __init__(
        self,
        scope: Scope,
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
