"""Finds the folded passages that bear on a question, with every source that applies to it."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property

from msgspec import Struct

from context_proxy.history import message as voices
from context_proxy.history.message import MessageReader, Path, Role
from context_proxy.planning.checkpoint import Checkpoint, Passage
from context_proxy.providers.upstream import Caller
from context_proxy.recall import rank
from context_proxy.recall.rank import Ranking
from context_proxy.recall.words import Keywords, asks, keywords_of
from context_proxy.settings.schema import Recall
from context_proxy.store.cache import CachedConversation
from context_proxy.text.credentials import masked
from context_proxy.text.plain import clip

# What a search is asked.

_QUESTION_CHARACTERS = 4000
_CONTEXT_CHARACTERS = 600
_CONTEXT_MESSAGES = 200  # how far back the turn before is looked for


class Scope(Struct, frozen=True):
    """What may be searched, what the model has of it, and under whose settings."""

    conversation: CachedConversation
    path: Path  # with the real text of what the client has pruned
    reader: MessageReader
    checkpoint: Checkpoint
    settings: Recall
    caller: Caller
    route: str  # the one that search keys are charged to

    def asking(self, text: str) -> "RecallQuery":
        """A search for what the model has asked the recall tool."""
        scope = {name: getattr(self, name) for name in Scope.__struct_fields__}
        return RecallQuery(**scope, question_index=len(self.path), text=text)


class RecallQuery(Scope, frozen=True, dict=True):
    """A search of the messages that a checkpoint hides, for the user message at `question_index`."""

    question_index: int
    task_index: int | None = None  # a message inside a run of tool steps is read together with the task
    text: str | None = None  # what the model asked the recall tool for, in place of any message
    may_call_models: bool = True  # a preview may not

    @cached_property
    def question(self) -> str:
        return clip(self._whole_question(), _QUESTION_CHARACTERS)

    @cached_property
    def masked_question(self) -> str:
        """For a model that makes search keys. It is masked before it is clipped, which could halve a credential."""
        return clip(masked(self._whole_question()), _QUESTION_CHARACTERS)

    def _whole_question(self) -> str:
        if self.text is not None:
            return self.text
        indexes = {self.question_index} if self.task_index is None else {self.task_index, self.question_index}
        return "\n".join("\n".join(self._own_words(index)) for index in sorted(indexes))

    @cached_property
    def keywords(self) -> Keywords:
        """A question with no subject of its own, such as "And why?", is about the turn before."""
        keywords = keywords_of(self.question)
        if not keywords.words and asks(self.question):
            return keywords_of(self.turn_before())
        return keywords

    def _own_words(self, index: int) -> list[str]:
        """What the person wrote, without the tool results and the client's notes that share its message."""
        message = self.path[index]
        simple = self.reader.simple_text(message)
        if simple is not None:
            return [simple]
        content = self.reader.content(message)
        return voices.spoken_texts(content) or [content.text()]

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


# What the retriever asks of each way of finding passages.


class Source(ABC):
    @abstractmethod
    def applies(self, query: RecallQuery) -> bool:
        """Whether it is turned on and has anything to search for. Every question asks this, so it must be quick."""

    @abstractmethod
    async def search(self, query: RecallQuery) -> list[Ranking]:
        """A source that fails reports that itself and finds nothing, so that recall goes on with the others."""

    def index_ahead(self, scope: Scope) -> None:  # noqa: B027
        """Start on whatever is too slow to build while a question waits. Most sources have nothing."""


# The tool's hits are ranked as for this much room, whatever a result has, so that its pages follow one order.
_RANKING_TOKENS = 2000


class Retriever:
    def __init__(self, sources: Sequence[Source]) -> None:
        self._sources = sources

    async def search(self, query: RecallQuery) -> list[Ranking]:
        sources = [source for source in self._sources if source.applies(query)]
        if len(sources) == 1:
            return await sources[0].search(query)  # the usual case, which needs no task
        found = await asyncio.gather(*(source.search(query) for source in sources))
        return [one for rankings in found for one in rankings]

    async def look_up(self, query: RecallQuery) -> list[Passage]:
        """The passages for a call of the recall tool, best first. The model can read on around a hit by its ref."""
        return rank.rank(await self.search(query), query.path, query.checkpoint, _RANKING_TOKENS, with_topics=False)

    def index_ahead(self, scope: Scope) -> None:
        for source in self._sources:
            source.index_ahead(scope)
