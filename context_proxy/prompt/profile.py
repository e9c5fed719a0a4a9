"""The steps that put a user's profile in front of each of their prompts, and that forget on request.

A conversation keeps the profile that it started with, so that its prefix stays in the provider's cache. It is chosen
anew when that cache is lost anyway: at a compression, or after a pause. A statement is held by reference, so it goes at
once when it is withdrawn, or its message is edited or deleted.
"""

from collections.abc import Sequence
from typing import NamedTuple

from context_proxy.concurrency.tasks import run_sized
from context_proxy.history.conversation import QuotedUpTo
from context_proxy.history.dates import as_date, day_of
from context_proxy.history.message import USER_ROLES, Message, Role
from context_proxy.immutable import replace
from context_proxy.memory.profile import forgotten_by, profile_of
from context_proxy.memory.references import JoinedHistory
from context_proxy.memory.search import Memory
from context_proxy.planning.checkpoint import OPENING, Checkpoint, Insert
from context_proxy.prompt.auto import has_expired
from context_proxy.prompt.draft import Draft
from context_proxy.prompt.render import Sources, words_of
from context_proxy.recall.words import plain_terms
from context_proxy.statements.find import sentences_of
from context_proxy.statements.forgetting import Forgetting, forgetting_in
from context_proxy.store.withdrawals import withdraw
from context_proxy.telemetry.logs import store_optional

_OPENING = (
    "What I have said in other conversations, word for word and oldest first. Follow it where it applies, and do not "
    "bring it up otherwise. A later one overrides an earlier, and this conversation overrides them all.\n"
)
_CLOSING = "(End of what I said in other conversations.)\n\n"
_ELSEWHERE = ", said to a different assistant"
_FRAME_TOKENS = 60
_LINE_TOKENS = 11  # with its date
_ELSEWHERE_TOKENS = 6
_USUAL_TOKENS = 500


class Entry(NamedTuple):
    address: int
    message: str  # its ID, in hexadecimal
    start: int
    end: int
    day: int  # counted from 1970-01-01
    is_elsewhere: bool  # it was said under another system prompt
    tokens: int

    @property
    def source(self) -> QuotedUpTo:
        return QuotedUpTo(self.address, bytes.fromhex(self.message))


class Profile(Insert, frozen=True):
    kind = "profile"
    entries: tuple[Entry, ...]


async def forget(draft: Draft) -> None:
    """Each request to forget is carried out once, when it is new. So the inspector can undo it."""
    memory, turn = draft.memory, draft.turn
    if memory is None or draft.rounds or turn.asked.dry_run:
        return
    new = [
        one
        for one in memory.own[draft.previous.length :]
        if one.role in USER_ROLES and one.id not in turn.snapshot.messages
    ]

    def requests() -> list[tuple[Message, Forgetting]]:
        found = ((message, forgetting_in(sentences_of(message, turn.reader), plain_terms)) for message in new)
        return [(message, forgetting) for message, forgetting in found if forgetting and not is_resent(message)]

    def is_resent(message: Message) -> bool:
        """It has a new ID once an earlier message is edited or dropped."""
        stored = (turn.reader.text(one) for one in turn.snapshot.branch if one.role in USER_ROLES)
        is_answered = any(one.role is Role.ASSISTANT for one in memory.own[message.index : -1])
        return is_answered and turn.reader.text(message) in stored

    for message, forgetting in await run_sized(requests, analyses=new) if new else ():
        withdrawals = await forgotten_by(forgetting, message, memory)
        await memory.withdraw(withdrawals)
        with store_optional(draft.services.observer, "A request to forget holds for this turn alone."):
            await withdraw(draft.services.store, withdrawals, turn.conversation.key)


async def add_profile(draft: Draft) -> None:
    memory = draft.memory
    if memory is None or not (memory.pasts and _most_tokens(draft)):
        return
    if not draft.rounds and has_expired(draft, draft.services.clock()):
        await _insert(draft, memory, await _chosen(memory, _most_tokens(draft)))
    elif before := draft.before_fold.of(Profile).get(OPENING):
        standing = [entry for entry in reversed(before.entries) if _stands(entry, memory)]
        await _insert(draft, memory, _fitting(standing, _most_tokens(draft)))


async def renew_profile(draft: Draft) -> None:
    """At a compression."""
    memory, checkpoint = draft.memory, draft.checkpoint
    if memory is None or not draft.is_replanned or checkpoint.folds_as(draft.previous) or not _most_tokens(draft):
        return
    before = checkpoint.of(Profile).get(OPENING)
    room = (before.tokens if before else 0) + max(draft.room, 0)
    await _insert(draft, memory, await _chosen(memory, min(_most_tokens(draft), room)))


def _most_tokens(draft: Draft) -> int:
    """It never takes the room that the latest message needs."""
    setting, room = draft.target.route.recall.profile_tokens, draft.budget - draft.fixed_tokens
    spare = (room - sum(message.tokens for message in draft.path[-1:])) // 4
    return max(min(_USUAL_TOKENS if setting is None else setting, spare), 0)


def _stands(entry: Entry, memory: Memory) -> bool:
    return memory.has(entry.source) and not memory.has_withdrawn(entry.address, entry.start)


async def _chosen(memory: Memory, tokens: int) -> list[Entry]:
    """Instructions and constraints come first, and then the newest."""
    entries = []
    newest_first = (await profile_of(memory))[::-1]
    for said in sorted(newest_first, key=lambda said: said.rank):
        if not memory.shares(said.message.index):
            day, is_elsewhere = (
                day_of(memory.time_of(said.message) or 0),
                memory.is_elsewhere(said.message),
            )
            size = said.tokens + _LINE_TOKENS + _ELSEWHERE_TOKENS * is_elsewhere
            entries.append(
                Entry(said.message.index, said.message.id.hex(), said.start, said.end, day, is_elsewhere, size)
            )
    chosen = _fitting(entries, tokens)
    return sorted(
        chosen, key=lambda entry: (memory.time_of(memory.messages[entry.address]), entry.address, entry.start)
    )


def _fitting(best_first: Sequence[Entry], tokens: int) -> list[Entry]:
    """In the opposite order."""
    chosen, tokens = [], tokens - _FRAME_TOKENS
    for entry in best_first:
        if entry.tokens <= tokens:
            chosen.append(entry)
            tokens -= entry.tokens
    return chosen[::-1]


async def _insert(draft: Draft, memory: Memory, entries: list[Entry]) -> None:
    profile = Profile(tuple(entries))
    if not entries and Profile not in draft.checkpoint.records:
        return
    draft.insert(replace(profile, tokens=_FRAME_TOKENS + sum(entry.tokens for entry in entries)))
    if not entries:
        draft.checkpoint = draft.checkpoint.with_records(Profile, {})
    quoted = [memory.messages[entry.address] for entry in entries]
    draft.words[Profile, OPENING] = await run_sized(lambda: _block(profile, memory), parses=quoted)


@words_of.register
def _words(profile: Profile, _: Checkpoint, sources: Sources) -> str:
    return _block(profile, sources.memory)


def _block(profile: Profile, memory: JoinedHistory | None) -> str:
    lines = []
    for entry in profile.entries:
        text = "[deleted since]"  # only the inspector shows this
        if memory and memory.has(entry.source):
            text = memory.reader.text(memory.messages[entry.address])[entry.start : entry.end]
        lines.append(f"- ({as_date(entry.day)}{_ELSEWHERE * entry.is_elsewhere}) {text}\n")
    return "".join([_OPENING, *lines, _CLOSING])
