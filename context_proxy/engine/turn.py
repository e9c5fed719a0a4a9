"""A turn in progress: it can be prepared any number of times, and committed once."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from context_proxy.concurrency.tasks import run_sized
from context_proxy.engine import bill, pipeline
from context_proxy.engine.citations import Citations
from context_proxy.engine.commit import Addition, response_refs
from context_proxy.errors import StoreError
from context_proxy.history.anchors import of_user, reply_anchors
from context_proxy.history.conversation import Conversation, RequestRecord
from context_proxy.history.exchange import Exchange
from context_proxy.history.message import Content, Path, contains, last_id, total_tokens
from context_proxy.history.resolve import Case
from context_proxy.prompt.draft import Answered, Draft, ResolvedTurn, Services
from context_proxy.prompt.fold import work_ahead
from context_proxy.protocols.base import Reply
from context_proxy.providers.discovery import ModelProfiles
from context_proxy.providers.model_profile import ModelProfile
from context_proxy.providers.upstream import Target
from context_proxy.recall_tool.lookups import Lookups
from context_proxy.store import usage
from context_proxy.store.cache import Update
from context_proxy.store.responses import ResponseRef
from context_proxy.telemetry.logs import DegradedMode, store_optional
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object

STORE_UNAVAILABLE = "store_unavailable"
SILENT_TRUNCATION = "silent_truncation"
LIMIT_PASSED = "limit_passed"


class InvalidReplyError(ValueError):
    """A reply holds something that is not a message."""


@contextmanager
def _reading_a_reply() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise InvalidReplyError(str(error)) from None


class OpenTurn:
    def __init__(self, turn: ResolvedTurn, services: Services, profiles: ModelProfiles, lookups: Lookups) -> None:
        self.resolved = turn
        self.warnings: list[str] = []
        self.record: RequestRecord | None = None  # once it has been answered
        self.exchange: Exchange | None = None  # likewise, if the model used the recall tool
        self.lookups = lookups
        self.citations = Citations(turn)
        self._conversation = turn.conversation
        self._services = services
        self._profiles = profiles
        self._waited_seconds = 0.0  # `summary.wait_seconds` is for the whole turn, however often it is prepared
        if turn.store_failure:
            self._go_on_without_the_store(turn.store_failure)

    @property
    def conversation_name(self) -> str:
        """Empty for a request with no ID that is not to be stored."""
        asked = self.resolved.asked
        return self._conversation.key.name if asked.stores or asked.conversation else ""

    async def prepare(self, target: Target, profile: ModelProfile | None = None, *, folds_all: bool = False) -> Draft:
        """A prompt that fits the target, as it is known or as `profile` describes it. Raises ContextLengthError."""
        if profile is None:
            asked = self.resolved.asked
            profile = await self._profiles.of(target, asked.caller, ask_upstream=not asked.dry_run)
        turn, wait_seconds = self.resolved, target.route.summary.wait_seconds - self._waited_seconds
        draft = Draft(self._services, turn, target, profile, turn.path, self.lookups.pending, wait_seconds, folds_all)
        await pipeline.prepare(draft)
        self._waited_seconds += wait_seconds - draft.wait_seconds
        if draft.limits.passes_wish and LIMIT_PASSED not in self.warnings:
            self.warnings.append(LIMIT_PASSED)
        return draft

    async def unfolded(self) -> list[Object]:
        """The history since the client's last compaction, whole."""
        turn = self.resolved
        indexes = range(turn.history.superseded, len(turn.path))
        items = await run_sized(lambda: list(map(turn.item, indexes)), parses=indexes)
        return await self._conversation.filled(items)

    async def look_up(self, draft: Draft, reply: Reply) -> bool:
        """Whether the model must be asked again. If not, the reply is for `commit`.

        That is so if it calls only the recall tool, or has copied a marker. The next prompt then ends with the answer.
        Raises InvalidReplyError, and UpstreamError if the model goes on copying.
        """
        if await self.is_answer(draft, reply):
            return False
        with _reading_a_reply():
            await self.lookups.add_round(draft, await self._renumbered(draft, reply))
        return True

    async def is_answer(self, draft: Draft, reply: Reply) -> bool:
        with _reading_a_reply():
            return await self.lookups.is_answer(draft, reply)

    async def has_marker(self, draft: Draft, reply: Reply) -> bool:
        with _reading_a_reply():
            return bool(await self.lookups.markers.copied_into(reply, draft))

    async def _renumbered(self, draft: Draft, reply: Reply) -> Reply:
        return reply._replace(items=[await self.citations.renumbered(item, draft) for item in reply.items])

    async def commit(self, draft: Draft, reply: Reply) -> Reply:
        """Store the turn with its last round, and return the reply as the client is to have it.

        It runs to its end even if the caller is cancelled.
        Raises StoreError only if the client could not send this history again, and InvalidReplyError.
        """
        return await self._services.background.finish(self._commit(draft, reply))

    async def commit_compacted(self, keys: Sequence[str]) -> None:
        """Store the history with no reply, as what the compaction items with these keys stand for."""
        turn = self.resolved
        if not (turn.path and keys and turn.asked.stores):
            return
        state, is_new = turn.snapshot.state, not contains(turn.snapshot.branch, turn.path[-1])
        addition = Addition(
            reader=turn.reader,
            path=turn.path,
            system_prompt=turn.system_prompt(),
            time=time.time(),
            found_by_content=turn.found_by_content,
            route=turn.asked.target.name,
            user=turn.asked.caller.user,
            client_style=turn.history.client_style,
            becomes_head=is_new and turn.history.becomes_head and not state.is_managed,
            removals=state.removals if turn.history.restored else None,
            response_refs=[ResponseRef(key, turn.path[-1].id, removals=state.removals) for key in keys],
        )
        try:
            await self._services.background.finish(self._write(addition))
        except StoreError as error:
            self._go_on_without_the_store(error)

    async def _commit(self, draft: Draft, last: Reply) -> Reply:
        turn = self.resolved
        with _reading_a_reply():
            reply, self.exchange = await self.lookups.close(draft, await self._renumbered(draft, last))
            reply_bytes = len(jsonio.dumps(reply.items))
            path = await run_sized(lambda: turn.reader.extended(turn.path, reply.items), analyses=reply_bytes)
        try:
            await self._store(Answered(draft, last), reply, path, reply_bytes)
        except StoreError as error:
            if turn.history.needs_store:
                raise
            self._go_on_without_the_store(error)
        return reply

    async def _store(self, last: Answered, reply: Reply, path: Path, reply_bytes: int) -> None:
        turn, draft = self.resolved, last.draft
        if bill.is_truncated(turn, draft, reply.usage):
            self._warn_of_truncation(draft, reply)
        system_prompt = turn.system_prompt()
        record, self.exchange = bill.request_record(
            turn,
            [*self.lookups.answered, last],
            self.exchange,
            reply_id=last_id(path, turn.adapter.name),
            reply_tokens=total_tokens(path[len(turn.path) :]),
            system_id=system_prompt.id,
            now=time.time(),
        )
        self.record = record
        history, removals = turn.history, turn.snapshot.state.removals
        refs = []
        if turn.request.retrievable and turn.asked.stores:
            refs = response_refs(reply, path, record, restored=history.restored, removals=removals)
        addition = Addition(
            reader=turn.reader,
            path=path,
            system_prompt=system_prompt,
            time=record.time,
            found_by_content=turn.found_by_content,
            route=turn.asked.target.name,
            user=turn.asked.caller.user,
            client_style=history.client_style,
            becomes_head=history.becomes_head and not self._leaves_the_items(),
            may_replace_head=history.may_replace_head,
            removals=removals if history.restored else None,
            appended_at=history.restored if history.case is Case.APPENDED else None,
            request=record,
            response_refs=refs,
            ended_lease=turn.lease.id if turn.lease and turn.lease.held else None,
            anchors=await self._anchors(path, reply_bytes),
            lookup_tokens=self.exchange.lookup_input_tokens if self.exchange else 0,
            lookup_cached_tokens=self.exchange.lookup_cached_tokens if self.exchange else 0,
        )
        if turn.asked.stores:
            await self._store_turn(addition, record)
        else:
            self._conversation.keep_unstored(record, addition.anchors, addition.user)
            totals = usage.of_request(record, addition.lookup_tokens, addition.lookup_cached_tokens)
            await self._conversation.charge(record.route, totals)
        work_ahead(draft, self._conversation, path[len(turn.path) :])

    async def _store_turn(self, addition: Addition, record: RequestRecord) -> None:
        try:
            written = await self._write(addition)
        except StoreError:
            if not self.resolved.history.needs_store:
                self._conversation.keep_unstored(record, addition.anchors, addition.user)
            raise
        if written and self.resolved.lease:
            self.resolved.lease.let_go()
        with store_optional(self._services.observer, "Summaries stay in memory."):
            await self._conversation.store_unstored(addition.path)

    async def _write(self, addition: Addition) -> bool:
        def check_owner(conversation: Conversation) -> None:
            if not self.resolved.admits(conversation.state):
                raise StoreError("this conversation had no user, and went to another one while the model answered")

        def update_for(conversation: Conversation) -> Update | None:
            check_owner(conversation)
            return addition.update_for(conversation)

        asked = self.resolved.asked
        # This costs nothing, unless the user is new to the conversation or the store was down when the turn began.
        self._conversation = await self._conversation.entered(asked.writer, shares=asked.shares)
        check_owner(self._conversation.snapshot)
        return await self._conversation.commit(update_for)

    def _leaves_the_items(self) -> bool:
        """A turn that goes on from a managed conversation's response, or its compaction, adds no item to it."""
        turn = self.resolved
        return turn.snapshot.state.is_managed and turn.history.case in (Case.FOLLOWS_RESPONSE, Case.COMPACTED)

    async def _anchors(self, path: Path, reply_bytes: int) -> list[bytes]:
        turn = self.resolved
        if not turn.found_by_content:
            return []
        start, restored = len(turn.path), turn.history.restored
        is_first = not (turn.snapshot.branch or turn.snapshot.recent_requests)

        def content_at(index: int) -> Content:
            is_sent = restored <= index < start  # so it has been read already, if it is new
            return turn.incoming.content(index - restored) if is_sent else turn.reader.content(path[index])

        found = await run_sized(
            lambda: reply_anchors(path, start, content_at, turn.reader.count, is_first=is_first),
            parses=(reply_bytes, turn.asked.body_bytes if is_first else path[start - 1]),
            analyses=range(start if is_first else 0),
        )
        return [of_user(anchor, turn.asked.caller.user) for anchor in found]

    def _go_on_without_the_store(self, error: StoreError) -> None:
        if STORE_UNAVAILABLE not in self.warnings:
            self.warnings.append(STORE_UNAVAILABLE)
            self._services.observer.degraded(
                DegradedMode.STORE, "", f"{error.message} Request {self.resolved.asked.id} goes on."
            )

    def _warn_of_truncation(self, draft: Draft, reply: Reply) -> None:
        self.warnings.append(SILENT_TRUNCATION)
        self._services.observer.degraded(
            DegradedMode.TRUNCATION,
            draft.target.route.name,
            f"about {draft.forwarded_tokens} tokens were sent and the provider counted {reply.usage.prompt}, so it "
            "truncates. Set the route's context_window to the server's real one (for Ollama, OLLAMA_CONTEXT_LENGTH).",
        )
