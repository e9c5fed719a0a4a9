"""A user's profile: the statements in their conversations that hold beyond the one that they were made in."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from context_proxy.concurrency.tasks import run_sized
from context_proxy.history.message import USER_ROLES, Message, Role, digest
from context_proxy.memory.search import Memory
from context_proxy.memory.withdrawals import withdrawal_of
from context_proxy.recall.passages import Corpus
from context_proxy.recall.search import MemoryIndex, PastConversation, Pasts
from context_proxy.recall.words import fold
from context_proxy.statements import cues
from context_proxy.statements.find import Rank, own_stretches, sentences_of, statements_in
from context_proxy.statements.forgetting import Forgetting
from context_proxy.store.withdrawals import Withdrawal
from context_proxy.text import jsonio

ADDED_PREFIX = "profile-"  # of the name of a conversation that holds one statement, which was added by hand
_MOST_READ = 5000  # of a user's messages at once, the newest first. docs/memory.md states it
_SAID_BYTES = 250  # of memory, besides the text


class Said(NamedTuple):
    """A statement, where it was made."""

    message: Message  # its index is its address
    start: int
    end: int
    rank: Rank
    text: str
    tokens: int

    @property
    def id(self) -> str:
        return statement_id(self.text)


def statement_id(text: str) -> str:
    """The same words have one ID, however often they were said."""
    return digest(jsonio.encode_text(" ".join(text.lower().split()).rstrip(".!"))).hex()[:16]


class _Read(NamedTuple):
    statements: tuple[Said, ...] = ()
    role_play_from: int | None = None  # the place of the message at which one began


class _Statements(MemoryIndex):
    def __init__(self) -> None:
        super().__init__()
        self.by_conversation: dict[int, _Read] = {}

    @property
    def memory_bytes(self) -> int:
        return sum(_SAID_BYTES + len(one.text) for read in self.by_conversation.values() for one in read.statements)

    async def update(self, pasts: Pasts, corpus: Corpus) -> None:
        left, work = _MOST_READ, []
        for past in reversed(self.changed(pasts)):
            before = self.made_from.get(past.uid)
            known = before.shared_with(past.messages) if before else 0
            new = [message for message in past.messages[known:] if message.role in USER_ROLES][-left:] if left else []
            left -= len(new)
            work.append((past, self.by_conversation.get(past.uid, _Read()), known, new))
        unread = [message for *_, new in work for message in new]
        self.by_conversation |= await run_sized(lambda: {one[0].uid: _read(*one) for one in work}, analyses=unread)


def _read(past: PastConversation, before: _Read, known: int, new: list[Message]) -> _Read:
    """`known` messages are as they were `before`."""
    first = past.messages[0].index
    found = [one for one in before.statements if one.message.index - first < known]
    if before.role_play_from is not None and before.role_play_from < known:
        return _Read(tuple(found), before.role_play_from)
    for message in new:
        text, sentences = past.reader.text(message), sentences_of(message, past.reader)
        if past.name.startswith(ADDED_PREFIX) and len(past.messages) == 1:
            found.append(Said(message, 0, len(text), Rank.BINDING, text, past.reader.count(text)))
            continue
        if any(cues.ROLE_PLAY.search(sentence.words) for sentence in sentences):
            return _Read(tuple(found), message.index - first)
        for start, end, rank, is_lasting in statements_in(sentences):
            if is_lasting:
                found.append(Said(message, start, end, rank, text[start:end], past.reader.count(text[start:end])))
    return _Read(tuple(found))


async def all_statements(memory: Memory) -> list[Said]:
    """Oldest first, and withdrawn ones too."""
    async with memory.open(_Statements) as index:
        found = [
            one
            for uid, past in memory.pasts.items()
            if not past.is_role_play
            for one in index.by_conversation.get(uid, _Read()).statements
            if (held := memory.get(one.message.index)) and held.id == one.message.id
        ]
    return sorted(found, key=lambda one: (memory.time_of(one.message), one.message.index, one.start))


async def profile_of(memory: Memory) -> list[Said]:
    """Oldest first. Words that were said twice stand at their later place."""
    standing = [one for one in await all_statements(memory) if not memory.has_withdrawn(one.message.index, one.start)]
    return list({one.id: one for one in reversed(standing)}.values())[::-1]


async def forgotten_by(forgetting: Forgetting, asking: Message, memory: Memory) -> list[Withdrawal]:
    """What a message of the turn's own conversation asks to have forgotten, and that message itself."""
    own = [message for message in memory.own[: asking.index] if message.role is not Role.SYSTEM]
    others = [
        message for past in sorted(memory.pasts.values(), key=lambda past: past.times[-1]) for message in past.messages
    ]
    if forgetting.stems or forgetting.is_total:
        messages = [*others, *own]
        meant = await run_sized(lambda: list(_matching(forgetting, messages, memory)), analyses=messages)
    else:
        meant = [message for message in (*others, *own) if message.role in USER_ROLES][-1:]
    meant.append(asking)
    return await run_sized(lambda: [withdrawal_of(message, memory.reader) for message in meant], analyses=meant)


def _matching(forgetting: Forgetting, messages: Sequence[Message], memory: Memory) -> Iterator[Message]:
    """Each speaker's messages are matched apart, since a reply may name a subject more fully than the person did."""
    persons = [message for message in messages if message.role in USER_ROLES]
    said = ("\n".join(text for _, text in own_stretches(message, memory.reader)) for message in persons)
    texts = ["" if cues.FORGET.search(text.lower()) else fold(text) for text in said]
    yield from (persons[place] for place in forgetting.matches(texts))
    others = [message for message in messages if message.role not in USER_ROLES]
    yield from (others[place] for place in forgetting.matches([fold(memory.reader.text(one)) for one in others]))
