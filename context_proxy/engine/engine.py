"""The engine, put together from its parts. The gateway, preview, replay and the library all take their turns here.

    async with core.turn(asked) as turn:        # resolve.py: its conversation and whole history
        draft = await turn.prepare(target)      # pipeline.py: a prompt that fits
        reply = ...                             # the caller asks the model
        await turn.commit(draft, reply)         # commit.py: stored, all or nothing

While `turn.look_up` finds that a reply has only hidden calls, the turn is prepared and sent again.
The engine calls models for summaries, embeddings and search keys, but never for the conversation's own reply.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from functools import partial

from context_proxy.concurrency.tasks import Background, run_heavy, run_sized
from context_proxy.engine import bill, pipeline
from context_proxy.engine.citations import Citations
from context_proxy.engine.commit import store_compacted, store_turn
from context_proxy.engine.identity import Ownership
from context_proxy.engine.references import References
from context_proxy.engine.resent_bytes import Recogniser
from context_proxy.engine.resolve import Resolver
from context_proxy.errors import StoreError
from context_proxy.history.appends_and_edits import Case
from context_proxy.history.conversation import RequestRecord
from context_proxy.history.exchange import Exchange
from context_proxy.memory.search import RecallService
from context_proxy.prompt.draft import Answered, Draft, ResolvedTurn, Services, TurnRequest
from context_proxy.prompt.fold import work_ahead
from context_proxy.protocols import READERS
from context_proxy.protocols.base import Reply
from context_proxy.protocols.media import with_handles
from context_proxy.providers import catalog
from context_proxy.providers.discovery import ModelProfiles
from context_proxy.providers.helper_model import HelperModels, TextModel
from context_proxy.providers.model_profile import ModelProfile
from context_proxy.providers.routes import Providers
from context_proxy.providers.upstream import Target
from context_proxy.recall.embeddings import load_numpy
from context_proxy.recall_tool.lookups import Lookups
from context_proxy.recall_tool.markers import Copiers
from context_proxy.recall_tool.results import Answerer
from context_proxy.settings.schema import RouteTable, Settings
from context_proxy.store.cache import ConversationCache
from context_proxy.store.driver import Store
from context_proxy.store.leases import Leases
from context_proxy.store.retention import Retention
from context_proxy.summaries.jobs import SummaryScheduler
from context_proxy.telemetry.logs import DegradedMode, Observer
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object

STORE_UNAVAILABLE = "store_unavailable"
SILENT_TRUNCATION = "silent_truncation"
LIMIT_PASSED = "limit_passed"

_JOB_GRACE_SECONDS = 2  # at shutdown; a summary that is cut off is written again when it is next needed


class OpenTurn:
    """A turn in progress: it can be prepared any number of times, and committed once."""

    def __init__(self, turn: ResolvedTurn, services: Services, profiles: ModelProfiles, lookups: Lookups) -> None:
        self.resolved = turn
        self.warnings: list[str] = []
        self.record: RequestRecord | None = None  # once it has been answered
        self.exchange: Exchange | None = None  # likewise, if the model used a hidden tool
        self.lookups = lookups
        self.citations: Citations | None = None  # if those of the latest draft may have other numbers than the client's
        self._services = services
        self._profiles = profiles
        self._waited_seconds = 0.0  # `summary.wait_seconds` is for the whole turn, however often it is prepared
        if turn.store_failure:
            self._go_on_without_the_store(turn.store_failure)

    @property
    def conversation_name(self) -> str:
        """Empty for a request with no ID that is not to be stored."""
        asked = self.resolved.asked
        return self.resolved.conversation.key.name if asked.stores or asked.conversation else ""

    async def prepare(self, target: Target, profile: ModelProfile | None = None, *, folds_all: bool = False) -> Draft:
        """A prompt that fits the target, as it is known or as `profile` describes it. Raises ContextLengthError."""
        if profile is None:
            asked = self.resolved.asked
            profile = await self._profiles.of(target, asked.caller, ask_upstream=not asked.dry_run)
        turn, wait_seconds = self.resolved, target.route.summary.wait_seconds - self._waited_seconds
        draft = Draft(self._services, turn, target, profile, turn.path, self.lookups.pending, wait_seconds, folds_all)
        await pipeline.prepare(draft)
        self._waited_seconds += wait_seconds - draft.wait_seconds
        is_renumbered = draft.checkpoint.is_compressed or turn.history.case is Case.WINDOW
        self.citations = Citations(draft) if turn.adapter.name == "messages" and is_renumbered else None
        if draft.limits.passes_wish and LIMIT_PASSED not in self.warnings:
            self.warnings.append(LIMIT_PASSED)
        return draft

    async def unfolded(self) -> list[Object]:
        """The history since the client's last compaction, whole."""
        turn = self.resolved
        indexes = range(turn.history.superseded, len(turn.path))
        items = await run_sized(lambda: list(map(turn.item, indexes)), parses=indexes)
        return await turn.conversation.filled(items)

    async def look_up(self, draft: Draft, reply: Reply) -> bool:
        """Whether the model must be asked again. If not, the reply is for `commit`.

        That is so if it has only hidden calls, or has copied a marker. The next prompt then ends with the answer.
        Raises InvalidReplyError, and UpstreamError if the model goes on copying.
        """
        if await self.is_answer(draft, reply):
            return False
        with _reading_a_reply():
            await self.lookups.add_round(draft, await self._renumbered(reply))
        return True

    async def is_answer(self, draft: Draft, reply: Reply) -> bool:
        with _reading_a_reply():
            return await self.lookups.is_answer(draft, reply)

    async def has_marker(self, draft: Draft, reply: Reply) -> bool:
        with _reading_a_reply():
            return bool(await self.lookups.markers.copied_into(reply, draft))

    async def _renumbered(self, reply: Reply) -> Reply:
        if not self.citations:
            return reply
        return reply._replace(items=[await self.citations.renumbered(item) for item in reply.items])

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
        try:
            await self._services.background.finish(store_compacted(turn, keys))
        except StoreError as error:
            self._go_on_without_the_store(error)

    async def _commit(self, draft: Draft, last: Reply) -> Reply:
        turn = self.resolved
        with _reading_a_reply():
            reply, exchange = await self.lookups.close(draft, await self._renumbered(last))
            reply_bytes = len(jsonio.dumps(reply.items))
            path = await run_sized(lambda: turn.reader.extended(turn.path, reply.items), analyses=reply_bytes)
        if bill.is_truncated(draft, reply.usage):
            self._warn_of_truncation(draft, reply)
        rounds = [*self.lookups.answered, Answered(draft, last)]
        shadow = await pipeline.plan_shadow(draft, path[len(turn.path) :]) if draft.is_observed else None
        self.record, self.exchange = bill.request_record(rounds, exchange, path, shadow, now=self._services.clock())
        try:
            conversation = await store_turn(turn, self.record, self.exchange, reply, path, self._services.observer)
        except StoreError as error:
            if turn.history.needs_store:
                raise
            self._go_on_without_the_store(error)
        else:
            if not draft.is_observed:
                work_ahead(draft, conversation, path[len(turn.path) :])
        return reply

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


class EngineCore:
    def __init__(
        self,
        settings: Settings,
        *,
        store: Store,
        providers: Providers,
        observer: Observer,
        summary_model: TextModel | None = None,
        clock: Callable[[], float] | None = None,
    ) -> None:
        """`summary_model` writes the summaries in place of the routes' providers. `clock` times the requests."""
        self._store = store
        self._providers = providers
        self._observer = observer
        self._first_settings = settings
        self._routes = RouteTable(settings.routes)
        self._background = background = Background()
        self.cache = ConversationCache(
            store,
            most_bytes=settings.server.cache_bytes,
            most_large_bytes=settings.server.large_cache_bytes,
            readers=READERS,
            observer=observer,
            add_handles=with_handles,
            on_oversize=partial(_warn_of_size, observer, "A conversation", "cache_mb"),
        )
        self.recogniser = Recogniser(settings.server.cache_bytes, settings.server.large_cache_bytes)
        self.profiles = ModelProfiles(providers.windows, store, observer)
        self.retention = Retention(store, self.cache, observer, days=settings.retention_days)

        self.leases = leases = Leases(store, background, observer)
        helpers = HelperModels(providers, self.profiles, observer, settings.server.summary_concurrency, summary_model)
        scheduler = SummaryScheduler(helpers, leases, background, observer)
        recall = RecallService(
            store,
            self.cache,
            leases,
            helpers,
            background,
            observer,
            routes=self._routes,
            give_way=scheduler.give_way,
            memory_bytes=int(settings.server.user_memory_mb * 2**20),
            on_oversize=partial(_warn_of_size, observer, "A user's memory", "user_memory_mb"),
        )
        self.memories = recall.memories
        self._services = Services(store, providers, observer, background, scheduler, recall, clock or _now)
        self._copiers = Copiers()
        self._answerer = Answerer(recall.retriever)
        self.ownership = ownership = Ownership(store, self.cache, self._routes)
        self.references = References(store, self.cache, leases, ownership, catalog.count)
        self._resolver = Resolver(store, self.cache, leases, ownership, self.references, observer, catalog.count)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Open the store and do the housekeeping. At the end, close the store and the providers' connections."""
        await run_heavy(lambda: load_tables(self._first_settings))
        await self._store.open()
        sweeper = asyncio.create_task(self.retention.sweep_forever())
        watcher = asyncio.create_task(self.retention.watch_forever(self.cache.drop_deleted, self.memories.drop_deleted))
        try:
            yield
        finally:
            sweeper.cancel()
            watcher.cancel()
            await self._background.close(_JOB_GRACE_SECONDS)
            await self._providers.close()
            await self._store.close()

    @asynccontextmanager
    async def turn(self, asked: TurnRequest) -> AsyncIterator[OpenTurn]:
        async with self._resolver.resolve(asked) as turn:
            yield OpenTurn(turn, self._services, self.profiles, Lookups(turn, self._answerer, self._copiers))

    def reload(self, settings: Settings) -> None:
        """Take new routes and a new retention period. Call `load_tables` first, in a thread."""
        self._providers.replace_routes(settings.routes)
        self._routes.routes = settings.routes
        self.retention.keep_for(settings.retention_days)

    async def idle(self) -> None:
        """Wait until every summary, note and embedding that has been started is finished."""
        await self._background.idle()


class InvalidReplyError(ValueError):
    """A reply holds something that is not a message."""


@contextmanager
def _reading_a_reply() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise InvalidReplyError(str(error)) from None


def load_tables(settings: Settings) -> None:
    """Load what the first turn would otherwise wait for."""
    catalog.count("")
    catalog.facts("")
    if any(route.recall.embedding_route for route in settings.routes):
        load_numpy()


def _now() -> float:
    return time.time()


def _warn_of_size(observer: Observer, what: str, setting: str, size: int) -> None:
    problem = f"{what} takes {size / 2**20:.1f} MB, more than half of server.{setting}."
    observer.degraded(DegradedMode.OVERSIZE, "", f"{problem} Only one such stays in memory, so raise that setting.")
