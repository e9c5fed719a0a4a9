"""Finds where a function, class or constant that the question names is defined.

To a word search, a definition is one more passage with the name in it, and seldom the one that has it most often. So
the few passages that have the name are read, and one that defines it comes before every other hit.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import attrgetter

from context_proxy.concurrency.tasks import run_sized
from context_proxy.history.message import RESULT_ROLES, Message
from context_proxy.planning.checkpoint import Passage
from context_proxy.recall.passages import Calls, Scores, split_passages, text_of
from context_proxy.recall.rank import Ranking
from context_proxy.recall.search import RecallQuery, Source
from context_proxy.recall.word_search import WordSearch
from context_proxy.recall.words import DEFINING_WORDS, Keyword

_WEIGHT = 12.0  # enough to outweigh a short message that every other source puts first
_ELSEWHERE_SHARE = 0.5  # for a definition outside the files that the question names
_OTHER_FOLDER_SHARE = 0.7  # for one in a file of the same name, but not in the folder that the question names
_PLAIN_WORD_SHARE = 0.5  # for a name that may be meant as an ordinary word
_BODY_SHARE = 0.8  # for the passage after a definition's first line
_BODY_CHARACTERS = 600  # with fewer left in its own passage, the body is taken to go on in the next

_MOST_NAMES = 6
_MOST_PASSAGES = 60  # read for one name
_RECENT_MESSAGES = 40  # with a tool result among these, any word of a question may be a name in code

_FILE_NAME = re.compile(r"(?<![\w.-])[\w-]+(?:\.[\w-]+)*\.[A-Za-z]\w{0,5}\b")
_FOLDER_AND_FILE = re.compile(rf"(?:(?<![\w.-])([\w-][\w.-]*)[/\\]+)?({_FILE_NAME.pattern})")
_CODE_MARK = re.compile(r"`|\w\(|\w[/\\.]\w|\b(?:function|method|class)\b")

_PARAMETERS = r"\((?:[^()]|\([^()]{0,100}\)){0,400}\)"  # may hold brackets: a default, an annotation, a callback
_LINE_NUMBER = r"(?:\d+[→\t:|]\s*)?"
# Go, Rust and Swift have no brackets around a condition, so a call at its end looks like the start of a function.
_CONDITION = re.compile(r"\b(?:if|for|while|switch|match|guard)\b")
_STATEMENT_END = re.compile(r"[\n{}]|\\[nt]|\*/")
# In a call's arguments, line breaks are escaped.
_DEFINITION = rf"""
    (?:\b|\\[nt])(?:{"|".join(DEFINING_WORDS)})\*?\ +(?:\([^()\n]*\)\ *|self\.)?NAME\b      # def name, func (r T) name
    | (?P<bare>\bNAME)\ *(?:<[^<>\n]*>)?{_PARAMETERS}[^\n;(){{}}=]{{0,80}}+\s*+{_LINE_NUMBER}\{{   # int name(char c) {{
    | \bNAME\ *[:=]\ *(?:async\ +)?(?:function\b|{_PARAMETERS}[^\n=]{{0,80}}=>)   # name = (a) =>
    | (?:^|\\n)[\ \t\d→]{{0,8}}(?=[A-Z_][A-Z_\d]+\b)NAME\ *(?::[^\n=]{{1,80}})?=[^=]   # NAME = 3, after any line number
"""


class DefinitionSearch(Source):
    def __init__(self, words: WordSearch) -> None:
        self._words = words

    def applies(self, query: RecallQuery) -> bool:
        return bool(_names_in(query))

    async def search(self, query: RecallQuery) -> list[Ranking]:
        async with self._words.open(query) as index:
            places = {name: index.hidden_with(name.term, query.corpus, _MOST_PASSAGES) for name in _names_in(query)}
        messages = {query.corpus.messages[passage.message] for passages in places.values() for passage in passages}
        if not messages:
            return []
        ranking = await run_sized(lambda: _ranking(places, query), parses=messages, analyses=places.values())
        return [ranking]


def _names_in(query: RecallQuery) -> list[Keyword]:
    identifiers = [keyword for keyword in query.keywords.words if keyword.is_identifier]
    words = [keyword for keyword in query.keywords.words if keyword.weight == 1]
    if len(words) > _MOST_NAMES:
        words = []  # in a longer message, words are prose
    if not identifiers and not words:
        return []
    file_stems = {name.partition(".")[0] for name in _FILE_NAME.findall(query.question)}
    if any(keyword.spelling not in file_stems for keyword in identifiers):
        return identifiers[:_MOST_NAMES]
    uses_tools = any(message.role in RESULT_ROLES for message in query.path[-_RECENT_MESSAGES:])
    if not uses_tools and not _CODE_MARK.search(query.question):
        return []
    return (identifiers + words)[:_MOST_NAMES]


def _definition_in(text: str, name: str) -> re.Match[str] | None:
    if name not in text:
        return None  # the index ignores case and endings, and the pattern takes far longer to compile than this
    matches = re.finditer(_DEFINITION.replace("NAME", re.escape(name)), text, re.VERBOSE | re.MULTILINE)
    return next((match for match in matches if not _is_condition(match)), None)


def _is_condition(match: re.Match[str]) -> bool:
    if not match["bare"]:
        return False
    statement = _STATEMENT_END.split(match.string[: match.start()])[-1]
    return bool(_CONDITION.search(statement))


def _ranking(places: dict[Keyword, list[Passage]], query: RecallQuery) -> Ranking:
    finder = _Finder(query)
    scores: Scores = {}
    keys = {}
    for name, passages in places.items():
        share = 1 if name.is_identifier else _PLAIN_WORD_SHARE
        for index, of_message in groupby(passages, attrgetter("message")):
            for passage, score in finder.matches(name.spelling, query.corpus.messages[index], of_message):
                scores[passage] = max(scores.get(passage, 0), score * share)
                keys[index] = name.spelling
    best = max(scores.values(), default=0)
    return Ranking("definition", scores, weight=_WEIGHT * best, keys=keys, match=best)


class _Finder:
    def __init__(self, query: RecallQuery) -> None:
        self._reader = query.corpus.reader
        self._calls = Calls(query.corpus.messages, query.corpus.reader)
        self._files = _FOLDER_AND_FILE.findall(query.question)
        self._shares: dict[str, float] = {}  # by origin, which may be long

    def matches(self, name: str, message: Message, passages: Iterable[Passage]) -> Iterator[tuple[Passage, float]]:
        """The passages that define the name, and those in which its body goes on, with their scores."""
        content = self._reader.content(message)
        text = content.text()
        for passage in passages:
            own_text = text_of(passage, text)
            match = _definition_in(own_text, name)
            if not match:
                continue
            call = self._calls.answered_at(message, content, passage.start + match.start())
            score = self._share_of(call.part.text if call else text)
            yield passage, score
            if not passage.is_whole and len(own_text) - match.end() < _BODY_CHARACTERS:
                following = (after for after in split_passages(message, text) if after.start == passage.end)
                yield from ((after, score * _BODY_SHARE) for after in following)

    def _share_of(self, origin: str) -> float:
        """How well the files that a call or a message names agree with those of the question."""
        if not self._files:
            return 1.0
        if origin not in self._shares:
            shares = (
                _OTHER_FOLDER_SHARE if folder and asked_folder and folder != asked_folder else 1.0
                for folder, name in set(_FOLDER_AND_FILE.findall(origin))
                for asked_folder, asked_name in self._files
                if name == asked_name
            )
            self._shares[origin] = max(shares, default=_ELSEWHERE_SHARE)
        return self._shares[origin]
