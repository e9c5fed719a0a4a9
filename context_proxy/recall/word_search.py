"""Search by words, with BM25. Each conversation that has folded, and each user's memory, gets a full-text index.

An index is built in memory from the stored messages when it is first needed. So it is the same on every store, takes no
room there, and cannot hold another tenant's words or outlive a delete.
"""

import asyncio
import math
import re
from array import array
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import asynccontextmanager
from itertools import accumulate, chain, islice, pairwise
from typing import NamedTuple

from msgspec import Struct

from context_proxy.concurrency.tasks import run_sized
from context_proxy.history.message import RESULT_ROLES, Message
from context_proxy.planning.checkpoint import Passage
from context_proxy.recall.passages import Calls, Corpus, PassageIndex, PassageText, in_brief, read_passages
from context_proxy.recall.rank import Ranking
from context_proxy.recall.search import MemoryIndex, PastConversation, Pasts, RecallQuery, Source, Texts
from context_proxy.recall.words import DEFINING_WORDS, Keyword, Keywords, Vocabulary, analyse, index_stems, plain_terms
from context_proxy.store.cache import PerConversation

# A posting is a row, and below it how often the text has the term.
_COUNT_BITS = 4
_MOST_COUNT = 2**_COUNT_BITS - 1
_NO_POSTINGS = array("I")

# Each `add` makes a segment. It joins the one before, unless that is far larger or would take long to join.
_SEGMENT_RATIO = 4
_LARGEST_JOINED_POSTINGS = 100_000

_SATURATION, _LENGTH_WEIGHT = 1.2, 0.75  # BM25's usual k1 and b

# Bounds on the work of one search. They are round figures that trade recall for time.
_MOST_KEYWORDS = 24
_MOST_POSTINGS = 1200
_MOST_HITS = 150
_MOST_KEYWORDS_WITH_FORMS = 16  # a longer question has enough words that match as they are
_MOST_FORM_POSTINGS = 100  # for one keyword
_COMMON_POSTINGS = 64  # a keyword with more, that is also in half of all texts, is not worth reading

_TEXTS_AT_ONCE = 500  # analysing holds the interpreter's lock, so even in a thread it must pause for the event loop
_MESSAGES_AT_ONCE = 2000  # of a memory, in one thread

_TELLING_KEYWORDS = 6  # a text that has so many of a long question's rarest is a full match

_FORM_WEIGHT = 0.6  # of another form of a keyword
_JOIN_WEIGHT = 1.5  # of adjacent keywords that a text has as one word

_DEFINING = frozenset(DEFINING_WORDS)
_DEFINED = "="  # in front of a term that follows one of those; no term has it

# Memory.
_EMPTY_BYTES = 3000
_SEGMENT_BYTES = 400
_ID_BYTES = 100
_SPOKEN_MESSAGE_BYTES = 60

_SPEAKER_WEIGHT = 2.0  # of the messages of somebody whom the question names
# A call's arguments are JSON, where "\nretry" at the start of a line would give the term "nretry".
_ESCAPE = re.compile(r"\\[\\nrt]")

# Clients that do not use the `name` field put the name in front of the text, often after a time: "[10:32] Ann: ...".
_LABEL = re.compile(r"(?:\[[^\]\n]{1,40}\] ?)?([^\W\d][\w.'-]{0,24}(?: [\w.'-]{1,24})?): ")


class WordSearch(Source):
    def __init__(self) -> None:
        self._indexes = PerConversation(_ConversationWords)

    async def search(self, query: RecallQuery) -> list[Ranking]:
        async with self.open(query) as index:
            found = index.words.search(query.keywords)
            hits = index.passages.hidden_hits(found.scores, query.corpus)
            named = index.speakers.named_by(keyword.term for keyword in query.keywords.words)
        match = found.match(max(hits.values(), default=0))
        return [Ranking("words", hits, favoured=named, favour=_SPEAKER_WEIGHT, match=match)]

    async def ranking(self, source: str, keywords: Keywords, query: RecallQuery) -> Ranking:
        """For words that are not the question's own. Its keys are the ones that each message matched."""
        async with self.open(query) as index:
            found = index.words.search(keywords)
            hits = index.passages.hidden_hits(found.scores, query.corpus)
            worst_first = sorted(found.scores, key=found.scores.__getitem__)
            keys = {index.passages.message_index(row): found.rarest_keyword(row) for row in worst_first}
        return Ranking(source, hits, keys=keys, match=found.match(max(hits.values(), default=0)))

    async def search_texts(self, query: RecallQuery, texts: Texts) -> list[Ranking]:
        return [await self.ranking_of_texts("words", query.keywords, texts)]

    async def ranking_of_texts(self, source: str, keywords: Keywords, texts: Texts) -> Ranking:
        async with texts.lock:
            if WordIndex not in texts.indexes:
                index = WordIndex()
                await run_sized(lambda: index.add(texts.texts), analyses=texts.texts)
                texts.indexes[WordIndex] = index
            found: WordHits = texts.indexes[WordIndex].search(keywords)
        hits = {Passage(row): score for row, score in found.scores.items()}
        return Ranking(source, hits, match=found.match(max(hits.values(), default=0)))

    @asynccontextmanager
    async def open(self, query: RecallQuery) -> AsyncIterator["MessageWords"]:
        """The index of the query's corpus, locked, with every message that is hidden."""
        if query.memory:
            async with query.memory.open(_MemoryWords) as words:
                yield words.index
            return
        index = self._indexes[query.conversation]
        hidden_end = query.checkpoint.hidden_end
        async with index.lock:
            missing = index.passages.unknown_tail(query.path, hidden_end)
            if index.passages.message_count > 2 * len(missing) > hidden_end:
                # Most of this path is new and most of the index is of other branches, as after early edits.
                index.clear()
                missing = list(query.path[:hidden_end])
            if missing:
                await index.add(missing, query.corpus)
                self._indexes.measure(query.conversation)
            yield index


class MessageWords:
    """The index of one conversation, or of one user's."""

    def __init__(self, assumed_rows: int = 0) -> None:
        self._assumed_rows = assumed_rows
        self.clear()

    @property
    def memory_bytes(self) -> int:
        return _EMPTY_BYTES + self.words.memory_bytes + self.passages.memory_bytes + self.speakers.memory_bytes

    def clear(self) -> None:
        self.words = WordIndex(self._assumed_rows)
        self.passages = PassageIndex()
        self.speakers = Speakers()

    async def add(self, messages: Sequence[Message], corpus: Corpus) -> None:
        words, passages, speakers = self.words, self.passages, self.speakers

        def add() -> None:
            found = read_passages(messages, corpus.reader)
            calls = Calls(corpus.messages, corpus.reader)
            words.add([_searched_text(passage, calls) for passage in found])
            passages.add(messages, found)
            for passage in found:
                if passage.passage.start == 0:
                    speakers.add(passage.message, passage.name, passage.text)

        try:
            await run_sized(add, analyses=[message.payload for message in messages])
        except BaseException:
            self.clear()  # the client left, and the thread may still be writing to the old index
            raise

    def hidden_with(self, term: str, corpus: Corpus, most: int) -> list[Passage]:
        """The newest passages that have a term, and that the model lacks."""
        rows = dict.fromkeys(self.words.rows_with(term, most), 1.0)
        return list(self.passages.hidden_hits(rows, corpus))


class _ConversationWords(MessageWords):
    def __init__(self) -> None:
        super().__init__()
        self.lock = asyncio.Lock()  # held to use it, since a thread may be adding to it


class _MemoryWords(MemoryIndex):
    def __init__(self) -> None:
        super().__init__()
        self.index = MessageWords(self.ASSUMED_ROWS)
        # Conversations that open in the same way have the same messages, which are indexed once.
        self._indexed: set[bytes] = set()
        self._repeated: set[bytes] = set()

    @property
    def memory_bytes(self) -> int:
        return self.index.memory_bytes + _ID_BYTES * len(self._indexed)

    async def update(self, pasts: Pasts, corpus: Corpus) -> None:
        changed = self.changed(pasts)
        edited_away = {message.id for past in changed for message in self._edited_away(past)}
        self._indexed -= edited_away
        is_mostly_stale = self.index.passages.message_count > 2 * len(self._indexed) + self.ASSUMED_ROWS
        if is_mostly_stale or edited_away & self._repeated:
            self.index.clear()
            self.made_from, self._indexed, self._repeated = {}, set(), set()
            changed = self.changed(pasts)
        new = (message for past in changed for message in self._new_in(past))
        while batch := list(islice(new, _MESSAGES_AT_ONCE)):
            await self.index.add(batch, corpus)

    def _edited_away(self, past: PastConversation) -> Iterable[Message]:
        before = self.made_from.get(past.uid)
        return before.messages[before.shared_with(past.messages) :] if before else ()

    def _new_in(self, past: PastConversation) -> Iterator[Message]:
        before = self.made_from.get(past.uid)
        for message in past.messages[before.shared_with(past.messages) if before else 0 :]:
            if message.id in self._indexed:
                self._repeated.add(message.id)
            else:
                self._indexed.add(message.id)
                yield message


def _searched_text(passage: PassageText, calls: Calls) -> str:
    """With the speaker's name. The start of a result is also found by its call, as a file is by its path."""
    text = _ESCAPE.sub(" ", passage.text) if passage.has_calls else passage.text
    answered = (calls.answered_by(passage.message, call_id) for call_id in passage.answers)
    return " ".join([passage.name, *(in_brief(call.part) for call in answered if call), text])


class Speakers:
    """Who wrote which message, in a chat between people with names."""

    def __init__(self) -> None:
        self._indexes: dict[str, set[int]] = {}  # of messages, by each word of their speaker's name
        self._terms: dict[str, list[str]] = {}  # by name

    @property
    def memory_bytes(self) -> int:
        return _SPOKEN_MESSAGE_BYTES * sum(map(len, self._indexes.values()))

    def add(self, message: Message, name: str, text: str) -> None:
        """`name` is the message's own field, and `text` is how it starts."""
        if message.role in RESULT_ROLES:
            return
        if not name:
            label = _LABEL.match(text)
            name = label[1] if label else ""
        if name not in self._terms:
            self._terms[name] = _terms_of_name(name)
        for term in self._terms[name]:
            self._indexes.setdefault(term, set()).add(message.index)

    def named_by(self, terms: Iterable[str]) -> Set[int]:
        """The indexes of the messages of whoever these terms name. It only weighs hits, so branches need not differ."""
        named = [self._indexes[term] for term in terms if term in self._indexes]
        return named[0] if len(named) == 1 else frozenset().union(*named)  # one set may be too large to copy


def _terms_of_name(name: str) -> list[str]:
    """One character of a longer name is no name: the 明 of 王小明 is also in 明天, "tomorrow"."""
    terms = plain_terms(f"from {name}")  # "Will" and "May" are keywords only within a sentence
    return [term for term in terms if len(term) > 1] or terms


# The index.


class WordIndex:
    """Scores any texts by the keywords that they have. It knows nothing of messages.

    Each keyword is looked up by itself, so that it can have its own weight and its other forms. BM25 says how well a
    text matches it, and the number of texts that have it says how much that is worth.

    A search's cost grows with the postings that it reads, a posting being one text that holds one term. To keep that
    from growing with the conversation, it takes the rarest keywords first and stops at a fixed number of postings.
    """

    def __init__(self, assumed_rows: int = 0) -> None:
        """Among a few texts every word seems common. With `assumed_rows`, rarity counts so many more that lack it."""
        self._assumed_rows = assumed_rows
        self._engine = InvertedIndex()
        self._vocabulary = Vocabulary()

    @property
    def memory_bytes(self) -> int:
        return self._engine.memory_bytes + self._vocabulary.memory_bytes

    def add(self, texts: Sequence[str]) -> None:
        """Index these as the next rows, which count from zero."""
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            self._add(texts[start : start + _TEXTS_AT_ONCE])

    def _add(self, texts: Sequence[str]) -> None:
        analysed, terms = analyse(texts)
        stems = dict(zip(terms, index_stems(terms), strict=True))
        self._engine.add([[*map(stems.__getitem__, of_text), *_defined_in(of_text)] for of_text in analysed])
        self._vocabulary.add(terms)

    def rows_with(self, term: str, most: int) -> list[int]:
        """The newest rows that have a term. If there are too many, those where it follows a word like `def` as well."""
        if not self._vocabulary.known([term]):
            return []
        rows = self._engine.matches(index_stems([term]), most)
        if len(rows) == most:
            rows |= self._engine.matches([_DEFINED + term], most)
        return sorted(rows, reverse=True)

    def search(self, keywords: Keywords) -> "WordHits":
        joins = [
            Keyword(join, join, _JOIN_WEIGHT, is_identifier=True) for join in self._vocabulary.known(keywords.joins)
        ]
        searched = [*keywords.words, *joins]
        stems = index_stems([keyword.term for keyword in searched])
        postings = [self._engine.postings(stem, _MOST_POSTINGS) for stem in stems]
        counts = list(map(len, postings))
        worths = [keyword.weight * self._rarity(count) for keyword, count in zip(searched, counts, strict=True)]

        wants_forms = len(keywords.words) <= _MOST_KEYWORDS_WITH_FORMS
        rarest = sorted(one for one in zip(counts, searched, worths, postings, strict=True) if one[0] or wants_forms)
        common = max(_COMMON_POSTINGS, self._engine.rows // 2)
        matches: list[_Matches] = []
        postings_read = 0
        for count, keyword, worth, of_keyword in rarest[:_MOST_KEYWORDS]:
            postings_read += count
            if matches and (count > common or postings_read > _MOST_POSTINGS):
                break
            exact = self._engine.scores(of_keyword) if count else {}
            if exact:
                matches.append(_Matches(keyword, exact, worth))
            if wants_forms and not keyword.is_identifier:
                matches += self._by_other_forms(keyword, exact, is_english=keywords.is_english)

        telling = sorted(worths[: len(keywords.words)], reverse=True)[:_TELLING_KEYWORDS]
        # Common words alone, as in "That helps.", are no full match for anything.
        return WordHits(_best_totals(matches), matches, full_score=max(sum(telling), self._rarity(0)))

    def _by_other_forms(self, keyword: Keyword, exact: dict[int, float], *, is_english: bool) -> list["_Matches"]:
        forms = self._vocabulary.other_forms(keyword.spelling, is_english=is_english)
        if not forms:
            return []
        found = self._engine.matches(index_stems(forms), _MOST_FORM_POSTINGS)
        others = {row: score for row, score in found.items() if row not in exact}
        worth = keyword.weight * _FORM_WEIGHT * self._rarity(len(exact) + len(others))
        return [_Matches(keyword, others, worth)] if others else []

    def _rarity(self, count: int) -> float:
        """The inverse document frequency, in the form that is never negative."""
        return math.log(1 + (self._engine.rows + self._assumed_rows - count + 0.5) / (count + 0.5))


class _Matches(Struct, frozen=True):
    """The rows that have one keyword, or that have only its other forms."""

    keyword: Keyword
    scores: dict[int, float]  # by row; they say how the rows compare with each other
    worth: float  # what they add to a row on average


class WordHits(NamedTuple):
    scores: dict[int, float]  # by row
    matches: list[_Matches]  # the rarest keyword first
    full_score: float  # about what a text with all the keywords would get

    def rarest_keyword(self, row: int) -> str:
        return next(one.keyword.spelling for one in self.matches if row in one.scores)

    def match(self, best: float) -> float:
        """A score as a share of the whole question."""
        return min(best / self.full_score, 1)


def _defined_in(terms: Sequence[str]) -> list[str]:
    if _DEFINING.isdisjoint(terms):
        return []
    return [_DEFINED + term for before, term in pairwise(terms) if before in _DEFINING]


def _best_totals(matches: list[_Matches]) -> dict[int, float]:
    totals: dict[int, float] = {}
    for one in matches:
        scale = one.worth * len(one.scores) / sum(one.scores.values())
        for row, score in one.scores.items():
            if row in totals:
                totals[row] += score * scale
            else:
                totals[row] = score * scale
    if len(totals) <= _MOST_HITS:
        return totals
    best = sorted(totals, key=totals.__getitem__, reverse=True)  # at this size, quicker than a heap
    return {row: totals[row] for row in best[:_MOST_HITS]}


class InvertedIndex:
    """For each term, the texts that have it, in flat arrays. Texts are known by their rows, which count from zero.

    A process holds hundreds of these, and each question reads some forty terms. SQLite's FTS5 needs a connection for
    each index and a query for each term, which came to two fifths of a long turn. A dictionary of lists takes four
    times the memory.
    """

    def __init__(self) -> None:
        self._segments: list[_Segment] = []  # oldest first
        self._lengths = array("I")  # by row, in terms
        self._total_length = 0
        self.rows = 0

    @property
    def memory_bytes(self) -> int:
        segments = sum(_SEGMENT_BYTES + 12 * len(one.keys) + 4 * len(one.postings) for one in self._segments)
        return segments + 4 * self.rows

    def add(self, texts: Sequence[Sequence[str]]) -> None:
        """Index these as the next rows. Each is its terms."""
        by_key: defaultdict[int, list[int]] = defaultdict(list)
        for row, terms in enumerate(texts, self.rows):
            base = row << _COUNT_BITS
            for key, count in Counter(map(hash, terms)).items():
                by_key[key].append(base + count if count < _MOST_COUNT else base + _MOST_COUNT)
        self._lengths.extend(map(len, texts))
        self.rows = len(self._lengths)
        self._total_length += sum(map(len, texts))

        segment = _Segment.of(by_key)
        while self._segments:
            before = len(self._segments[-1].postings)
            if before > min(_SEGMENT_RATIO * len(segment.postings), _LARGEST_JOINED_POSTINGS):
                break
            segment = _joined(self._segments.pop(), segment)
        if segment.postings:
            self._segments.append(segment)

    def postings(self, term: str, most: int) -> Sequence[int]:
        """A term's newest postings, in the order of their rows. They are quick to get and to count, unlike scores."""
        key, found = hash(term), _NO_POSTINGS
        for segment in self._segments:
            keys = segment.keys
            place = bisect_right(keys, key) - 1
            if keys[place] == key:
                start, end = segment.starts[place], segment.starts[place + 1]
                newest = segment.postings[start if end - start < most else end - most : end]
                found = (found + newest)[-most:] if found else newest
        return found

    def scores(self, postings: Sequence[int]) -> dict[int, float]:
        """The rows of these postings, newest first. Each has its BM25 score, less the rarity."""
        fixed, lengths = _SATURATION * (1 - _LENGTH_WEIGHT), self._lengths
        for_each_term = _SATURATION * _LENGTH_WEIGHT * self.rows / (self._total_length or 1)
        once = 1 + fixed
        scores = {}
        for posting in reversed(postings):
            row, count = posting >> _COUNT_BITS, posting & _MOST_COUNT
            if count == 1:  # most are, and sums of floats alone are quicker
                scores[row] = 1.0 / (once + for_each_term * lengths[row])
            else:
                scores[row] = count / (count + fixed + for_each_term * lengths[row])
        return scores

    def matches(self, terms: Iterable[str], most: int) -> dict[int, float]:
        """The scores of the newest rows that have any of the terms. A row counts for the one that it has most often."""
        postings: list[int] = []
        for term in set(terms):
            postings += self.postings(term, most)
        postings.sort()
        by_row = {posting >> _COUNT_BITS: posting for posting in postings[-most:]}
        return self.scores(list(by_row.values()))


class _Segment(Struct, frozen=True):
    keys: Sequence[int]  # the hashes of its terms, in order
    starts: Sequence[int]  # of each one's postings, and then the end of them all
    postings: "array[int]"

    @classmethod
    def of(cls, by_key: Mapping[int, Sequence[int]]) -> "_Segment":
        keys = sorted(by_key)
        lists = list(map(by_key.__getitem__, keys))
        starts = array("I", accumulate(map(len, lists), initial=0))
        return cls(array("q", keys), starts, array("I", chain.from_iterable(lists)))

    def by_key(self) -> dict[int, "array[int]"]:
        bounds = zip(self.keys, self.starts, self.starts[1:], strict=False)
        return {key: self.postings[start:end] for key, start, end in bounds}


def _joined(older: _Segment, newer: _Segment) -> _Segment:
    by_key = older.by_key()
    for key, postings in newer.by_key().items():
        by_key[key] = by_key[key] + postings if key in by_key else postings
    return _Segment.of(by_key)
