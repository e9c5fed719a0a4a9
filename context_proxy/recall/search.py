"""A search for the passages that bear on a question: what is asked, the sources that answer, and what comes of it.

The same sources search a conversation and its user's memory. Each gives a ranking, and rank.py makes one of them all.
"""

import asyncio
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Hashable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from functools import cached_property
from itertools import chain, islice, zip_longest
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec import Struct

from context_proxy.history.conversation import Note, QuotedUpTo, conversation_of
from context_proxy.history.message import USER_ROLES, Message, MessageReader, Path, Role, spoken_texts
from context_proxy.immutable import replace
from context_proxy.planning.checkpoint import Checkpoint, Excerpt, Passage, Recalled, Remembered
from context_proxy.providers.upstream import Caller
from context_proxy.recall.passages import ConversationCorpus, Corpus
from context_proxy.recall.rank import Ranking, best_match, fuse, rank, select
from context_proxy.recall.words import Keywords, asks, keywords_of
from context_proxy.settings.schema import Recall
from context_proxy.store.cache import CachedConversation, Sized
from context_proxy.text.credentials import masked
from context_proxy.text.plain import clip

if TYPE_CHECKING:
    from context_proxy.recall.day_search import Arrivals

QUESTION_CHARACTERS = 4000
_CONTEXT_CHARACTERS = 600
_MOST_LINES = 200
_COMPARED_MESSAGES = 3
_NUMBER = re.compile(r"[\w:.-]*\d[\w:.-]*")
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|(?<=[。！？])(?=.)")
_QUESTION_MARK = re.compile("[?？؟]")
_ENDS_WEIGHT = 0.02
_CONTEXT_MESSAGES = 200  # how far back the turn before is looked for
# The tool's hits are ranked as for this much room, whatever a result has, so that its pages follow one order.
_RANKING_TOKENS = 2000

# A memory's conversations that lack notes or vectors, as imported ones do, get them so many at each question.
# docs/memory.md states it.
CAUGHT_UP_AT_ONCE = 8


class RecallQuery(Struct, frozen=True, dict=True):
    """A request's conversation and settings, and what is to be found for it. Work ahead has no question."""

    conversation: CachedConversation
    path: Path  # with the real text of what the client has pruned
    reader: MessageReader
    checkpoint: Checkpoint
    settings: Recall
    caller: Caller
    route: str  # the one that search keys are charged to
    question_index: int = -1  # of the user's message
    task_index: int | None = None  # a message inside a run of tool steps is read together with the task
    text: str | None = None  # what the model asked the recall tool for, in place of any message
    others: Sequence[str] = ()  # what the same client sent in its user's role elsewhere, which shows its wrapping
    may_call_models: bool = True  # a preview may not
    memory: "MemoryCorpus | None" = None  # searched in the place of the conversation

    @cached_property
    def corpus(self) -> Corpus:
        # What came after a question is not "earlier". The recall tool asks from the end, and so finds it.
        end = self.question_index if self.question_index >= 0 else len(self.path)
        end += end in self.checkpoint.of(Excerpt)  # most of the question's own message is hidden
        return self.memory or ConversationCorpus(self.path, self.reader, self.checkpoint, end)

    @cached_property
    def question(self) -> str:
        return clip(self._whole_question(), QUESTION_CHARACTERS)

    @cached_property
    def masked_question(self) -> str:
        """For a model that makes search keys. It is masked before it is clipped, which could halve a credential."""
        return clip(masked(self._whole_question()), QUESTION_CHARACTERS)

    def _whole_question(self) -> str:
        if self.text is not None:
            return self.text
        indexes = {self.question_index} if self.task_index is None else {self.task_index, self.question_index}
        return "\n".join(unwrapped(self.path, at, self.reader, self.checkpoint, self.others) for at in sorted(indexes))

    @cached_property
    def keywords(self) -> Keywords:
        """A question with no subject of its own, such as "And why?", is about the turn before."""
        keywords = keywords_of(self.question)
        if not keywords.words and asks(self.question):
            return keywords_of(self.turn_before())
        return keywords

    def turn_before(self) -> str:
        """The question before this one and the reply that came last, with credentials masked."""
        if self.text is not None:
            return ""
        earlier = self.path[max(0, self.question_index - _CONTEXT_MESSAGES) : self.question_index]
        texts = []
        for role in (Role.USER, Role.ASSISTANT):
            latest = next((message for message in reversed(earlier) if message.role is role), None)
            if latest:
                texts.append(clip(masked(self.reader.text(latest)), _CONTEXT_CHARACTERS))
        return "\n".join(texts)


def unwrapped(path: Path, index: int, reader: MessageReader, checkpoint: Checkpoint, others: Sequence[str] = ()) -> str:
    """A message without the lines that its client puts around every one, such as a header with an ID and a time."""
    if index in checkpoint.of(Excerpt):
        return beside_a_document("\n\n".join(_own_words(path[index], reader)))
    lines = "\n".join(_own_words(path[index], reader)).split("\n", _MOST_LINES)
    follows_another = index > 0 and path[index - 1].role is Role.USER
    if len(lines) == 1 and not follows_another:
        return lines[0]
    earlier = (one for one in reversed(path[max(index - _CONTEXT_MESSAGES, 0) : index]) if one.role in USER_ROLES)
    texts = ["\n".join(_own_words(one, reader)) for one in islice(earlier, _COMPARED_MESSAGES)]
    repeated = {_shape(line) for text in (*texts, *others) for line in _ends(text)}
    own = [line for line in lines if line.strip() and _shape(line) not in repeated]
    if not own and follows_another:  # all of it is the client's, after the person's own message
        return unwrapped(path, index - 1, reader, checkpoint, others)
    # The same question may well be asked twice, and then its last line is the likeliest to be the person's.
    return "\n".join(own or lines[-1:])


def _own_words(message: Message, reader: MessageReader) -> list[str]:
    """What the person wrote, without the tool results and the client's notes that share its message."""
    simple = reader.simple_text(message)
    if simple is not None:
        return [simple]
    content = reader.content(message)
    return spoken_texts(content) or [content.text()]


def beside_a_document(text: str) -> str:
    """A person writes above or below what they paste, so it is the first and last paragraph; or whichever asks."""
    text = text.strip()
    first, last = text[:_CONTEXT_CHARACTERS], text[-_CONTEXT_CHARACTERS:]
    first = first.partition("\n")[0]
    last = last.rpartition("\n\n" if "\n\n" in last else "\n")[2]
    # Where no break sets the words apart, a sentence is all that can be told from the document.
    ends = [_SENTENCE_END.split(first)[0] if len(first) == _CONTEXT_CHARACTERS else first]
    ends.append(_SENTENCE_END.split(last)[-1] if len(last) == _CONTEXT_CHARACTERS else last)
    return "\n".join([end for end in ends if _QUESTION_MARK.search(end)] or ends)


def _away_from_the_ends(ranking: Ranking, excerpt: Excerpt) -> Ranking:
    """The first or last passage holds the question, which it matches best. The model has most of those two anyway."""
    ends = (one for one in ranking.scores if not one.start or one.end == excerpt.characters)
    lowered = {one: ranking.scores[one] * _ENDS_WEIGHT for one in ends if one.message == excerpt.message}
    return replace(ranking, scores=ranking.scores | lowered)


def _shape(line: str) -> str:
    return _NUMBER.sub("0", line[:_CONTEXT_CHARACTERS].strip())


def _ends(text: str) -> list[str]:
    """The lines at either end of a message, where a wrapping would be."""
    return [*text[:QUESTION_CHARACTERS].split("\n"), *text[QUESTION_CHARACTERS:][-QUESTION_CHARACTERS:].split("\n")]


class Texts:
    """Texts that are no messages, such as the definitions of tools. A hit's `message` is the place of one."""

    def __init__(self, texts: Sequence[str]) -> None:
        self.texts = texts
        self.indexes: dict[Hashable, Any] = {}  # what each source has made of them
        self.lock = asyncio.Lock()  # held to use an index, since a thread may be making it


class Source(ABC):
    """One way of finding passages in `query.corpus`. They are listed in this package's `__init__.py`."""

    setting: str | None = None  # the field of a route's `recall` that turns it on; with none, it is always on

    def applies(self, query: RecallQuery) -> bool:
        """Whether the question gives it anything to search for. Every question asks this, so it must be quick."""
        return bool(query.keywords.words)

    @abstractmethod
    async def search(self, query: RecallQuery) -> list[Ranking]:
        """A source that fails reports that itself and finds nothing, so that recall goes on with the others."""

    async def search_texts(self, query: RecallQuery, texts: Texts) -> list[Ranking]:
        """The same among texts, for a source that needs no messages."""
        return []

    def start(self, query: RecallQuery) -> None:  # noqa: B027
        """The search will follow. Begin any call that it waits for, while the request waits for its summary."""

    def index_ahead(self, query: RecallQuery) -> None:  # noqa: B027
        """Start on whatever is too slow to build while a question waits."""


class Retriever:
    def __init__(self, sources: Sequence[Source], arrivals: "Arrivals") -> None:
        self._sources = sources
        self.arrivals = arrivals

    async def recall(self, query: RecallQuery, tokens: int, memory: "MemoryCorpus | None") -> Recalled | None:
        """The passages to put in front of the question, in so many tokens."""
        own = await self._search(query) if query.checkpoint.can_recall else []
        if excerpt := query.checkpoint.of(Excerpt).get(query.question_index):
            own = [_away_from_the_ends(ranking, excerpt) for ranking in own]
        remembered = None
        if memory and memory.pasts:
            remembered = await self._remember(replace(query, memory=memory), memory, tokens, own)
        taken = remembered.quoted.tokens if remembered else 0

        recalled = None
        if own:
            recalled = select(own, query.corpus, tokens - taken, await self.arrivals.dating(query))
        if remembered is None:
            return recalled
        recalled = recalled or Recalled(passages=(), tokens=0)
        return replace(recalled, tokens=recalled.tokens + taken, remembered=remembered)

    async def look_up(self, query: RecallQuery, text: str, memory: "MemoryCorpus | None") -> list[Passage]:
        """The passages for a call of the recall tool, best first. The model has asked, so even weak ones count."""

        async def ranked(query: RecallQuery) -> list[Passage]:
            # The model can read on around a hit by its ref, so a topic's other messages are left out.
            return rank(await self._search(query), query.corpus, _RANKING_TOKENS, with_topics=False)

        query = replace(query, question_index=len(query.path), text=text)
        own = await ranked(query) if query.checkpoint.hidden_end else []
        remembered = await ranked(replace(query, memory=memory)) if memory and memory.pasts else []
        # Their scores come from different indexes, so the two take turns.
        return list(filter(None, chain.from_iterable(zip_longest(own, remembered))))

    async def rank_texts(self, query: RecallQuery, texts: Texts) -> tuple[list[int], float]:
        """The places of those that match, best first, and how much of the question the best accounts for."""
        sources = [source for source in self._turned_on(query) if source.applies(query)]
        found = await asyncio.gather(*(source.search_texts(query, texts) for source in sources))
        rankings = list(chain.from_iterable(found))
        scores = fuse(rankings)
        return [hit.message for hit in sorted(scores, key=scores.__getitem__, reverse=True)], best_match(rankings)

    def start(self, query: RecallQuery) -> None:
        for source in self._turned_on(query):
            source.start(query)

    def index_ahead(self, query: RecallQuery) -> None:
        for source in self._turned_on(query):
            source.index_ahead(query)

    async def _remember(
        self, query: RecallQuery, memory: "MemoryCorpus", tokens: int, own: Sequence[Ranking]
    ) -> Remembered | None:
        """Of the conversation and the memory, the one with the better match gets most of the room."""
        if query.may_call_models:
            self.index_ahead(query)
        rankings = await self._search(query)
        if not memory.is_relevant(query.question, rankings):
            return None
        share = best_match(rankings) ** 2 / (best_match(rankings) ** 2 + best_match(own) ** 2)
        quoted = select(rankings, memory, int(tokens * share), await self.arrivals.dating(query))
        if quoted is None:
            return None
        last_quoted = {conversation_of(one.message): memory.messages[one.message] for one in quoted.passages}
        sources = tuple(QuotedUpTo(message.index, message.id) for message in last_quoted.values())
        return Remembered(replace(quoted, clues=()), sources)  # a note's key or a query word would be a trace of them

    async def _search(self, query: RecallQuery) -> list[Ranking]:
        sources = [source for source in self._turned_on(query) if source.applies(query)]
        if len(sources) == 1:
            return await sources[0].search(query)  # the usual case, which needs no task
        found = await asyncio.gather(*(source.search(query) for source in sources))
        return [one for rankings in found for one in rankings]

    def _turned_on(self, query: RecallQuery) -> list[Source]:
        return [one for one in self._sources if one.setting is None or getattr(query.settings, one.setting)]


# What a source that has an index of its own needs of a user's memory. The package `memory` provides it.


class PastConversation(Struct, frozen=True, eq=False):
    """The newest branch of one of a user's other conversations."""

    uid: int
    name: str
    reader: MessageReader
    messages: tuple[Message, ...]  # each has its address for an index
    times: Sequence[float] = ()  # for each message, when it was saved
    notes: tuple[Note, ...] = ()  # they cite addresses
    lacks_notes: bool = False  # on its last message
    text_bytes: int = 0
    space: str = ""
    persona: bytes = b""  # stands for its system prompt; empty if it has none
    is_role_play: bool = False  # by its system prompt

    def shared_with(self, branch: Path) -> int:
        """How many messages the two have in common. An ID fixes all before it, so the search starts at the end."""
        length = min(len(self.messages), len(branch))
        while length and self.messages[length - 1].id != branch[length - 1].id:
            length -= 1
        return length


Pasts = Mapping[int, PastConversation]  # by `uid`


class MemoryIndex(ABC):
    """An index of one user's conversations. It is built when it is first needed, and then only added to.

    A hit counts only if its message is still at its address, so the rows of an edited branch can stay. Those of a
    deleted conversation may not: then the whole index is thrown away.
    """

    # Whether a word is rare decides whether anything is recalled at all, and a new user's few messages cannot tell.
    ASSUMED_ROWS = 100

    def __init__(self) -> None:
        self.lock = asyncio.Lock()
        self.made_from: Pasts = {}

    @property
    @abstractmethod
    def memory_bytes(self) -> int: ...

    @abstractmethod
    async def update(self, pasts: Pasts, corpus: Corpus) -> None:
        """Add what has changed since `made_from`. `corpus` reads all of `pasts`."""

    def changed(self, pasts: Pasts) -> list[PastConversation]:
        """Oldest first: of a word that is in too many rows, a search reads the last."""
        changed = [past for uid, past in pasts.items() if self.made_from.get(uid) is not past]
        return sorted(changed, key=lambda past: (past.times[-1], past.uid))


Index = TypeVar("Index", bound=MemoryIndex)
State = TypeVar("State", bound=Sized)


class MemoryCorpus(Corpus):
    """A user's other conversations, as one turn sees them."""

    pasts: Pasts

    @abstractmethod
    def time_of(self, message: Message) -> float | None:
        """When it was saved."""

    @abstractmethod
    def is_relevant(self, question: str, rankings: Sequence[Ranking]) -> bool:
        """Whether these hits are good enough to be shown unasked."""

    @abstractmethod
    def open(self, kind: type[Index]) -> AbstractAsyncContextManager[Index]:
        """The user's index of this kind, locked and up to date."""

    @abstractmethod
    def state(self, kind: type[State]) -> State:
        """The user's one object of this kind. It goes when any of their conversations does."""

    @abstractmethod
    async def update(self, work: Callable[[Pasts], Coroutine[Any, Any, None]]) -> None:
        """Add to a state from all of the user's conversations. The work runs to its end, even if the client leaves."""

    @abstractmethod
    def take_unnoted(self, most: int) -> list[PastConversation]:
        """The latest that lack index notes. None is given again until it changes."""

    @abstractmethod
    def catch_up(
        self, pasts: Sequence[PastConversation], asking: RecallQuery, work: Callable[[RecallQuery], None]
    ) -> None:
        """Start work on the whole of each conversation, under the settings and the key of the one that is asking."""
