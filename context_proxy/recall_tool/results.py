"""The answer to one call of the recall tool.

A call with a query is a search (hits.py), and one with only a ref reads that message. Either way the text comes from
the request's own path, or its user's memory if it has one, and paging.py fits it to the room that the result has.
"""

from collections.abc import Iterator, Sequence
from enum import Enum
from itertools import chain, islice, zip_longest
from typing import NamedTuple

from context_proxy.concurrency.tasks import run_heavy, run_sized
from context_proxy.history.exchange import Quotation, Ref, Stretch
from context_proxy.memory.references import JoinedPath
from context_proxy.memory.search import Memory
from context_proxy.planning.checkpoint import Passage
from context_proxy.recall.arguments import Arguments, BadArgumentsError, read_arguments
from context_proxy.recall.arrivals import Arrivals
from context_proxy.recall.branch import Branch
from context_proxy.recall.paging import MOST_HITS, Page, Pager
from context_proxy.recall.query import Scope
from context_proxy.recall.search import Retriever
from context_proxy.recall.wording import MISS, MISS_WITH_MEMORY, NO_MORE_HITS, Wording, no_text
from context_proxy.recall_tool.search import Hit, Search


class Outcome(Enum):
    FOUND = "found"
    MISS = "miss"
    ERROR = "error"


class Answer(NamedTuple):
    text: str
    outcome: Outcome
    stretches: tuple[Stretch, ...] = ()
    quotations: tuple[Quotation, ...] = ()


class Answerer:
    def __init__(self, retriever: Retriever, arrivals: Arrivals) -> None:
        self._retriever = retriever
        self._arrivals = arrivals

    async def answer(self, arguments: str, scope: Scope, tokens: int, memory: Memory | None = None) -> Answer:
        """`arguments` is the call's JSON as the model wrote it. The answer fits in `tokens`, which is 100 or more."""
        try:
            asked = read_arguments(arguments, len(scope.path))
            path = memory.path if memory else JoinedPath(scope.path, scope.reader, {})
            branch = Branch(path, scope.checkpoint)
            times = await self._arrivals.times(scope)
            wording = Wording(branch, lambda index: path.time_of(index) or times.get(path[index].id), tokens)
            pager = Pager(wording, scope.reader.count, tokens)
            ref = asked.ref
            if ref:
                await run_sized(lambda: _check(ref, branch), text_bytes=len(path[ref.message].payload))
            if ref and not asked.query:
                return await run_heavy(lambda: _read(ref, asked.offset, branch, wording, pager))

            search = Search(asked.query, branch, within=ref)
            hits = await self._hits(search, asked, scope, memory)
            answer = await run_heavy(lambda: _show(hits[asked.offset :], search, asked, wording, pager))
            return answer._replace(text=MISS_WITH_MEMORY) if memory and answer.text == MISS else answer
        except BadArgumentsError as error:
            return Answer(str(error), Outcome.ERROR)

    async def _hits(self, search: Search, asked: Arguments, scope: Scope, memory: Memory | None) -> list[Hit]:
        """Those before this page, enough to fill it, and one more to show that there is another."""
        wanted = asked.offset + MOST_HITS + 1
        hits = await _first(search.exact_hits(), wanted)
        if len(hits) == wanted or not search.wants_words:
            return hits
        passages: list[Passage] = []
        if asked.ref is None:
            query = scope.asking(asked.query)
            own = await self._retriever.look_up(query) if scope.checkpoint.hidden_end else []
            remembered = await memory.look_up(query) if memory else []
            # Their scores come from different indexes, so the two take turns.
            passages = list(filter(None, chain.from_iterable(zip_longest(own, remembered))))
        return hits + await _first(search.word_hits(passages), wanted - len(hits))


async def _first(hits: Iterator[Hit], count: int) -> list[Hit]:
    return await run_heavy(lambda: list(islice(hits, count)))


def _check(ref: Ref, branch: Branch) -> None:
    if branch.path[ref.message].index != ref.message:
        raise BadArgumentsError("There is no such message in this user's other conversations. Give a query.")
    if ref.result is not None and not branch.sections_at(ref):
        raise BadArgumentsError(f'That message has no such tool result. Read all of it with ref="{Ref(ref.message)}".')


def _read(ref: Ref, offset: int, branch: Branch, wording: Wording, pager: Pager) -> Answer:
    sections = branch.sections_at(ref)
    length = sum(len(section.text) for section in sections)
    if not length:
        return Answer(no_text(ref), Outcome.MISS)
    if offset >= length:
        raise BadArgumentsError(f"{ref} has only {length} characters. Give a smaller offset, or none.")
    return _found(pager.of_message(sections, ref, offset), wording)


def _show(hits: Sequence[Hit], search: Search, asked: Arguments, wording: Wording, pager: Pager) -> Answer:
    note = ""
    if search.in_view and not asked.offset and not any(hit.is_exact for hit in hits):
        note = wording.in_view(list(search.in_view))
    page = pager.of_hits(hits, asked, note) if hits else None
    if note and page is None:
        return Answer(f"{note} Do not retry this search.", Outcome.FOUND)
    if not hits:
        return Answer(NO_MORE_HITS if asked.offset else MISS, Outcome.MISS)
    return _found(page, wording)


def _found(page: Page | None, wording: Wording) -> Answer:
    if page is None:
        return Answer("There is no room for the result. Do not retry.", Outcome.ERROR)
    own = tuple(wording.stretches(page.excerpts))
    return Answer(page.text, Outcome.FOUND, own, tuple(wording.quotations(page.text, page.excerpts)))
