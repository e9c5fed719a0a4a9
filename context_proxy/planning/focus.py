"""What the model is working on at the end of a history. It is read from the order of the roles.

    user, assistant,   user,   assistant, tool,   user,   assistant, tool
    `---exchange--'    task    `------------------run-------------------'
                                                  aside

A *run* is the tool steps since the model last answered in words. The *task* is the user message that opened it; in a
plain chat, that is simply the latest one. An *aside* is a user message inside the run: a person steering, or a client's
note. The *exchange* is the reply that the task follows, and the message which that reply answered.
"""

from msgspec import Struct

from context_proxy.history import client_wordings
from context_proxy.history import message as voices
from context_proxy.history.message import RESULT_ROLES, Kind, MessageReader, Path, Role
from context_proxy.immutable import replace
from context_proxy.planning.budget import AUTO_ROOM, Limits

_LONGEST_COMPACTION_REQUEST = 20_000  # characters; in a longer message, such words are part of a document
_MOST_TAGGED = 32  # messages that are looked past. An application may put every one in a tag, and each must be read
_LONGEST_PREFILL = 64  # tokens; the model needs the exchange less once it has more of its own reply to go on


class Focus(Struct, frozen=True):
    latest: int | None = None  # the latest user message, whoever wrote it
    task: int | None = None
    question: int | None = None  # the latest that a person wrote: the task, or an aside. Recall is for this one
    beside_task: tuple[int, ...] = ()  # user messages that came with the task, such as a client's reminders
    asides: tuple[int, ...] = ()  # the latest first
    last_reply: tuple[int, ...] = ()  # the items of the exchange's reply
    answered: int | None = None  # the exchange's user message, unless tool steps lie between the two
    beside_answered: tuple[int, ...] = ()  # user messages that came with that one, the latest first
    awaits_reply: bool = False  # nothing but user messages, and perhaps a prefill, has come since that exchange
    has_steps: bool = False  # the run has begun

    def essentials(self) -> set[int]:
        """What the model cannot do without."""
        indexes = {self.latest, self.task, self.question}
        if self.awaits_reply:
            indexes |= {*self.last_reply, self.answered}
        return {index for index in indexes if index is not None}


def find_focus(history: Path, reader: MessageReader, start: int = 0) -> Focus:
    """Messages before `start` are not looked at."""
    asides: list[int] = []
    group: list[int] = []  # user messages in a row, the latest first
    has_steps = False
    for index in reversed(range(start, len(history))):
        role = history[index].role
        if role is Role.USER:
            group.append(index)
        elif role in RESULT_ROLES:
            has_steps = True
            asides += group
            group = []
            if role is Role.MIXED:
                asides.append(index)
        elif role is Role.ASSISTANT and group:
            if not _is_a_nudge(history, group, reader):
                break
            asides += group
            group = []

    latest = next(iter(asides + group), None)
    if latest is None:
        return Focus(has_steps=has_steps)
    task = _main_message(history, group, reader) if group else None
    spoken = (index for index in asides if not voices.looks_like_note(reader.content(history[index])))
    awaits_reply = _is_unanswered(history, latest, reader)
    last_reply: tuple[int, ...] = ()
    asked: list[int] = []
    if asides and awaits_reply:
        last_reply = _step_before(history, latest, start)
    elif group:
        last_reply, asked = _exchange_before(history, group[-1], start, reader)
    answered = _main_message(history, asked, reader) if asked else None
    return Focus(
        latest=latest,
        task=task,
        question=next(spoken, task),
        beside_task=tuple(index for index in group if index != task),
        asides=tuple(asides),
        last_reply=last_reply,
        answered=answered,
        beside_answered=tuple(index for index in asked if index != answered),
        awaits_reply=awaits_reply,
        has_steps=has_steps,
    )


def earlier_task(history: Path, focus: Focus, reader: MessageReader, start: int) -> int | None:
    """The task that may still be in force, if the one in focus is wholly in a tag and follows tool steps.

    Such a message is either a client's nudge to a model that has stopped, or a person's words that an application has
    wrapped. Nothing tells the two apart, so the caller keeps both tasks.
    """
    follows_steps = False
    for _ in range(_MOST_TAGGED):
        if focus.task is None:
            return None
        if not voices.looks_like_note(reader.content(history[focus.task])):
            return focus.task if follows_steps else None
        focus = find_focus(history[: min((focus.task, *focus.beside_task))], reader, start)
        follows_steps = follows_steps or focus.has_steps
    return None


def for_compaction(limits: Limits, history: Path, focus: Focus, reader: MessageReader) -> Limits | None:
    """Other limits, if the latest message asks for a summary of the whole conversation.

    The client will keep nothing but the reply, so the model should see as much real text as fits.
    """
    if focus.latest is None or not focus.awaits_reply:
        return None
    texts = voices.own_texts(reader.content(history[focus.latest])).values()
    holds_transcript = any(client_wordings.COMPACTION_TRANSCRIPT.match(text) for text in texts)
    asks = any(
        len(text) < _LONGEST_COMPACTION_REQUEST and client_wordings.COMPACTION_REQUEST.search(text) for text in texts
    )
    if not asks and not holds_transcript:
        return None
    # Whatever is unfolded is paid for in full, so `auto` stops at the room that it usually works in.
    unused = max(limits.tokens - AUTO_ROOM, 0) if limits.keeps else 0
    limits = replace(limits, tokens=limits.tokens - unused, leeway=limits.leeway + unused, keeps=None)
    return replace(limits, compress_to=1.0, recall_tokens=0, stubs_results=False, clips_latest=holds_transcript)


def step_around(history: Path, index: int) -> range:
    """The smallest range with this message in it that parts no call from its result, nor the items of one reply."""
    first = last = index
    while last + 1 < len(history) and history[last + 1].depends_on:
        last += 1
    for position in reversed(range(last + 1)):
        if position < first:
            break
        first = min(first, position - history[position].depends_on)
    return range(first, last + 1)


def _is_unanswered(history: Path, latest: int, reader: MessageReader) -> bool:
    """A request may end in a *prefill*: the first words of the reply, for the model to continue.

    A short finished reply looks the same when the next turn is foreseen. That plan then allows for one exchange more
    than it needs, and so errs towards folding enough.
    """
    later = history[latest + 1 :]
    if any(message.role is not Role.SYSTEM for message in later[:-1]):
        return False
    if not later or later[-1].role is Role.SYSTEM:
        return True
    last = later[-1]
    return last.role is Role.ASSISTANT and last.tokens <= _LONGEST_PREFILL and not reader.content(last).ids(Kind.CALL)


def _is_a_nudge(history: Path, group: list[int], reader: MessageReader) -> bool:
    """A client may tell a model that has stopped to carry on, or a person answer a tool. Neither opens a task."""
    contents = (reader.content(history[index]) for index in group)
    return all(voices.is_known_note(content) or voices.has_result_label(content) for content in contents)


def _main_message(history: Path, group: list[int], reader: MessageReader) -> int:
    """Of user messages in a row, the latest that is not a note."""
    if len(group) == 1:
        return group[0]
    spoken = (index for index in group if not voices.looks_like_note(reader.content(history[index])))
    return next(spoken, group[0])


def _step_before(history: Path, index: int, start: int) -> tuple[int, ...]:
    """The reply, with any results, that an aside follows."""
    while index >= start and history[index].role in (Role.USER, Role.SYSTEM):
        index -= 1
    return tuple(step_around(history, index)) if index >= start else ()


def _exchange_before(history: Path, end: int, start: int, reader: MessageReader) -> tuple[tuple[int, ...], list[int]]:
    """The reply that ends at `end`, and the user messages in a row before it, the latest first."""
    reply: list[int] = []
    group: list[int] = []
    for index in reversed(range(start, end)):
        role = history[index].role
        if role is Role.ASSISTANT and not group:
            reply.append(index)
        elif role is Role.USER:
            group.append(index)
        elif role is not Role.SYSTEM:
            break
        if role is Role.ASSISTANT and reader.simple_text(history[index]) is None:
            calls = reader.content(history[index]).ids(Kind.CALL)
            if calls:
                return (), []  # it was interrupted, and a call with no result is no use to the model
    return tuple(reversed(reply)), group
