"""One turn's memory: its user's other conversations as a corpus to search, and whether a question is about them."""

import math
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Coroutine, Sequence
from contextlib import asynccontextmanager
from functools import cached_property
from typing import Any

from context_proxy.concurrency.tasks import Background
from context_proxy.history.conversation import ConversationState, SystemPrompt, conversation_of
from context_proxy.history.message import Message, MessageReader, Path
from context_proxy.memory.cache import Memories, Owner, UserMemory, persona_of
from context_proxy.memory.references import JoinedHistory
from context_proxy.memory.withdrawals import Coverage, Covered
from context_proxy.planning.checkpoint import Checkpoint
from context_proxy.providers.helper_model import HelperModels
from context_proxy.providers.upstream import Caller
from context_proxy.recall import build_retriever
from context_proxy.recall.rank import Ranking, best_match
from context_proxy.recall.search import Index, MemoryCorpus, PastConversation, Pasts, RecallQuery, State
from context_proxy.recall.words import fold, term_starts
from context_proxy.settings.schema import RouteTable
from context_proxy.store.cache import ConversationCache, Recent
from context_proxy.store.driver import Store
from context_proxy.store.leases import Leases
from context_proxy.store.withdrawals import WHOLE, Withdrawal, read_withdrawals
from context_proxy.telemetry.logs import Observer, store_optional

# Shares of the question, as `Ranking.match` gives them. They were chosen on LoCoMo and `benchmarks.unrelated`.
_ENOUGH_FOR_EACH_DOUBLING = 0.055  # of the number of messages: half of the question at 500
_LEAST_ENOUGH, _MOST_ENOUGH = 0.2, 0.6
_ENOUGH_IF_PERSONAL = 0.12

_MOST_SUBJECTS = 8
_SEARCHED_BYTES = 4000  # of a hit, for a subject

_THE_PAST = re.compile(
    r"""\b(?: remember | remind | again | last\ time | (?:did|have|had|am|was|were|where\ do)\ (?:i|you|we)
            | (?:i|you|we)\ (?:said|told|mentioned|asked|suggested|recommended|discussed|talked|decided|agreed) )\b
        | 我的 | 我们 | 记得 | 上次 | 私の | 僕の | 前回""",
    re.IGNORECASE | re.VERBOSE,
)
_OWNED = re.compile(
    r"""\b(?: my | our | mein\w* | unser\w* | mon | ma | mes | notre | mis? | nuestr\w+ | meus? | minhas? | mi[oa]
            | mijn | мо[йяёеию]\w* | наш\w* | 내 | 제 | 우리 )\ (\w+(?:\ \w+)?)""",
    re.IGNORECASE | re.VERBOSE,
)
_INNER_WORD = re.compile(r"(?<=[\w,] )\w{3,}")


class RecallService:
    """All of recall for one engine: the sources, and the memories of users that they search beside a conversation."""

    def __init__(
        self,
        store: Store,
        cache: ConversationCache,
        leases: Leases,
        helpers: HelperModels,
        background: Background,
        observer: Observer,
        *,
        routes: RouteTable,
        give_way: Callable[[], Awaitable[None]],
        memory_bytes: int,
        on_oversize: Callable[[int], None],
    ) -> None:
        self._store = store
        self.retriever = build_retriever(store, leases, helpers, background, observer, give_way)
        self.memories = Memories(
            store, cache, self.retriever.arrivals, background, observer, routes, Recent(memory_bytes, on_oversize)
        )

    async def open_memory(
        self,
        caller: Caller,
        state: ConversationState,
        own: Path,
        reader: MessageReader,
        *,
        space: str,
        system: SystemPrompt,
    ) -> "Memory | None":
        """For a turn in the conversation that has this state. None unless that is its user's alone."""
        if caller.user is None or state.is_shared or state.user not in (None, caller.user):
            return None
        memories, owner, uid = self.memories, Owner(caller.tenant, caller.user), state.uid or 0
        with store_optional(memories.observer, "Other conversations are not searched."):
            user = await memories.open(owner, but=uid)
            memory = Memory(memories, user, uid, own, reader, space=space or state.space, system=system)
            await memory.withdraw(await read_withdrawals(self._store, *owner) if memory.pasts else ())
            return memory
        return Memory(memories, UserMemory(owner), uid, own, reader)


class Memory(JoinedHistory, MemoryCorpus):
    """It is empty for a user's first conversation, and while the store is down."""

    def __init__(
        self,
        memories: Memories,
        user: UserMemory,
        uid: int,
        own: Path,
        reader: MessageReader,
        *,
        space: str = "",
        system: SystemPrompt | None = None,
    ) -> None:
        """`uid` and `system` are those of the turn's own conversation. Only those in its space are seen."""
        pasts = {other: past for other, past in user.pasts.items() if past.space == space and other != uid}
        super().__init__(own, reader, pasts)
        self._system = system
        self.covered: dict[tuple[int, int], Covered] = {}  # by address, and the start of a statement or `WHOLE`
        self._memories = memories
        self._user = user
        self._message_count = user.size.messages

    async def withdraw(self, withdrawals: Collection[Withdrawal]) -> None:
        """For this turn."""
        for covered in await self.state(Coverage).of(withdrawals, self.pasts) if withdrawals else ():
            self.covered[covered.message.index, covered.withdrawal.start] = covered
            self.withdrawn.update([covered.message.index], covered.replies)

    def has_withdrawn(self, address: int, start: int) -> bool:
        """Whether that goes for the statement which starts there. Another one of its message may still stand."""
        return (address, start) in self.covered or (address, WHOLE) in self.covered

    def is_elsewhere(self, message: Message) -> bool:
        persona = self.pasts[conversation_of(message.index)].persona
        return bool(persona) and persona != self._persona

    @cached_property
    def _persona(self) -> bytes:
        return persona_of(self._system, self.reader)[0] if self._system else b""

    def is_relevant(self, question: str, rankings: Sequence[Ranking]) -> bool:
        """A user's other conversations are mostly about something else, unlike a conversation's own folded part.

        Among thousands of messages some word of any question can be found. So the best hit must account for much of the
        question, and the more so the larger the memory is. A weak hit is enough if the question points to the past, or
        to somebody or something that the memory knows: "Biscuit", or "my dog".
        """
        match = best_match(rankings)
        if match >= min(max(_ENOUGH_FOR_EACH_DOUBLING * math.log2(self._message_count), _LEAST_ENOUGH), _MOST_ENOUGH):
            return True
        if match < _ENOUGH_IF_PERSONAL:
            return False
        names_a_speaker = any(ranking.source == "words" and ranking.favoured for ranking in rankings)
        return names_a_speaker or bool(_THE_PAST.search(question)) or self._knows_its_subject(question, rankings)

    def _knows_its_subject(self, question: str, rankings: Sequence[Ranking]) -> bool:
        """A name is a word that has a capital letter both inside the question's sentence and in a hit."""
        names = [word for word in _INNER_WORD.findall(question) if word.istitle()][:_MOST_SUBJECTS]
        owned = term_starts(" ".join(_OWNED.findall(question)))[:_MOST_SUBJECTS]
        if not names and not owned:
            return False
        hits = {self.messages[passage.message] for ranking in rankings for passage in ranking.scores}
        text = b"\n".join([hit.payload[:_SEARCHED_BYTES] for hit in hits]).decode("utf-8", "replace")
        folded = fold(text) if owned else ""
        return any(name in text for name in names) or any(stem in folded for stem in owned)

    @asynccontextmanager
    async def open(self, kind: type[Index]) -> AsyncIterator[Index]:
        index = self.state(kind)

        async def update(_: Pasts) -> None:
            async with index.lock:
                pasts = self._user.pasts  # they may have changed while the lock was awaited
                await index.update(pasts, JoinedHistory((), self.reader, pasts))
                index.made_from = pasts

        if index.made_from is not self._user.pasts:
            await self.update(update)
        async with index.lock:
            yield index

    def state(self, kind: type[State]) -> State:
        states = self._user.states
        if kind not in states:
            states[kind] = kind()
        state: State = states[kind]
        return state

    async def update(self, work: Callable[[Pasts], Coroutine[Any, Any, None]]) -> None:
        async def measured() -> None:
            await work(self._user.pasts)
            self._memories.measure(self._user)

        await self._memories.background.finish(measured())

    def take_unnoted(self, most: int) -> list[PastConversation]:
        sent = self._user.sent_for_notes
        lacking = [
            past for past in self.pasts.values() if past.lacks_notes and sent.get(past.uid) != past.messages[-1].id
        ]
        latest = sorted(lacking, key=lambda past: past.times[-1])[-most:]
        sent.update((past.uid, past.messages[-1].id) for past in latest)
        return latest

    def catch_up(
        self, pasts: Sequence[PastConversation], asking: RecallQuery, work: Callable[[RecallQuery], None]
    ) -> None:
        async def start() -> None:
            with store_optional(self._memories.observer, "Search keys are written later."):
                for past in pasts:
                    cached = await self._memories.conversation(self._user, past)
                    if cached and cached.snapshot.state.protocol == past.reader.protocol:
                        branch = cached.snapshot.branch
                        whole = Checkpoint(length=len(branch), cut=len(branch))
                        work(
                            RecallQuery(
                                cached, branch, past.reader, whole, asking.settings, asking.caller, asking.route
                            )
                        )

        if pasts:
            self._memories.background.start(start())
