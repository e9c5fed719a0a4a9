"""Questions that name a place and no subject: "my first question", "last time", "what do you know about me"."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice

from context_proxy.history.message import USER_ROLES, Message, Path, Role
from context_proxy.planning.checkpoint import Passage
from context_proxy.recall.passages import split_passages
from context_proxy.recall.rank import Ranking
from context_proxy.recall.search import RecallQuery, Source

_LONGEST_QUESTION = 300  # characters; a longer message has a subject
_WEIGHT = 3.0  # the words of such a question match other messages only by chance
_MOST_HITS = 24
_MOST_READ = 2000  # messages, the newest first
_LONGEST_DISCLOSURE = 150  # tokens

_PLACES = re.compile(
    r"""(?P<first> \b(?: (?:first|opening|initial|original)\ (?:question|message|thing|request|prompt|words)
            | (?:ask|asked|say|said|talk\w*|discuss\w*)\b.{0,20}\b(?:first\W*$|at\ the\ (?:very\ )?(?:start|beginning))
            | primer[ao]?\ (?:pregunta|mensaje) | primeira\ (?:pergunta|mensagem) | premi[eè]re?\ (?:question|message)
            | prima\ domanda | erste\w*\ (?:frage|nachricht) | eerste\ vraag | перв\w+\ (?:вопрос|сообщени) )
        | 第一[个個条條句](?:问题|問題|消息|话) | 最初の(?:質問|メッセージ) | 첫\ ?(?:번째\ )?질문 )
    | (?P<last> \b(?: last\ time | (?:last|previous|latest|most\ recent)\ (?:chat|conversation|session)
    | where\ (?:were\ we|(?:did\ )?we\ le(?:ft|ave)\ off)
            | (?:la\ )?última\ (?:vez|conversa\w*) | derni[eè]re\ (?:fois|conversation) | ultima\ volta
            | letzte[ns]?\ (?:mal|gespräch)
            | vorige\ keer | в\ прошлый\ раз )
        | 上次 | 前回 | 지난\ ?번 )
    | (?P<self> \b(?: (?:know|remember|learned|learnt|told\ you|tell\ me)\b.{0,20}\babout\ (?:me|myself)\b
    | who\ am\ i\b
            | sab\w+\ (?:de|sobre)\ m(?:í|im|i(?!\ \w)) | (?:sais|savez)\W.{0,12}(?:de|sur)\ moi
            | sai\ di\ me | über\ mich | over\ mij
            | обо\ мне )\b
        | 关于我 | 了解我 | 私について | 나에\ 대해 )""",
    re.IGNORECASE | re.VERBOSE,
)
_OF_ONESELF = re.compile(
    r"(?:^|[.!:,] |\n)(?:i|i'm|i’m|i've|my|we|our|yo|mi|soy|tengo|eu|meu|minha|sou"
    r"|je|mon|ma|io|sono|ich|mein\w*|ik|mijn|я|у меня|мо[йяи])\b"
    r"[^?.!\n]*(?:[.!\n]|$)|(?:我|私|僕|저는|나는)[^？?。]*(?:。|$)",
    re.IGNORECASE,
)


class PositionSearch(Source):
    def applies(self, query: RecallQuery) -> bool:
        return len(query.question) <= _LONGEST_QUESTION and bool(_PLACES.search(query.question))

    async def search(self, query: RecallQuery) -> list[Ranking]:
        match, corpus = _PLACES.search(query.question), query.corpus
        place = match.lastgroup if match else None
        branches = list(corpus.branches())
        if query.memory:
            branches = [past.messages for past in sorted(query.memory.pasts.values(), key=lambda past: past.times[-1])]
        branches = [
            branch for branch in branches if any(corpus.is_hidden(message.index) for message in branch[::-1][:64])
        ]
        meant: Iterable[Message] = ()
        if place == "self":
            meant = _disclosures(branches, query)
        elif place == "first" and branches and (not query.memory or query.question_index == 0):
            meant = islice(_persons(branches[0]), 1)
        elif place == "last" and branches and query.memory:
            asked = list(_persons(branches[-1]))
            meant = [*asked[:1], *reversed(asked[1:])]

        scores: dict[Passage, float] = {}
        for message in islice((message for message in meant if corpus.is_hidden(message.index)), _MOST_HITS):
            for passage in split_passages(message, corpus.reader.text(message))[:1]:
                scores[passage] = 0.95 ** len(scores)
        return [Ranking("position", scores, weight=_WEIGHT, match=1.0)] if scores else []


def _persons(branch: Path) -> Iterator[Message]:
    return (message for message in branch if message.role in USER_ROLES)


def _disclosures(branches: list[Path], query: RecallQuery) -> Iterator[Message]:
    """Short messages in which the person says something of themselves, the newest first."""
    latest = (message for branch in reversed(branches) for message in reversed(branch) if message.role is Role.USER)
    short = (message for message in islice(latest, _MOST_READ) if message.tokens <= _LONGEST_DISCLOSURE)
    return (message for message in short if _OF_ONESELF.search(query.corpus.reader.text(message)))
