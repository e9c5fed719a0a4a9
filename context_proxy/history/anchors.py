"""The hashes by which a conversation with no ID is found. They are part of the store's format.

Each reply that the proxy relays leaves up to three: the ID of its last message, which fixes the whole opening up to
there; a hash of the reply alone, if that is long; and a hash of the step from the reply before it.

It leaves them again for each other *spelling* in which its turn may be resent. A client may drop the thinking that a
reply has in its text, put the speaker's name before the reply, and leave out a reminder that it had added to the
request. Each gives the messages new IDs, so that no prompt gets the dropped text back. But the turn is the same one,
and its conversation has to be found by it.

What a client may drop is taken out of the stored turn, and what it may add out of the resent one. Neither is done on
both sides, or two people's turns that differ only in a name or a note would pass for one.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from itertools import islice, product

from context_proxy.history.message import (
    Content,
    CountTokens,
    Kind,
    Part,
    Path,
    Role,
    digest,
    looks_like_note,
    message_id,
)
from context_proxy.text import jsonio

# Where the chat template opens the tag, the reply has only its end.
_END_OF_THINKING = re.compile(r"</(?:seed:)?(?:think|thinking|thought|reasoning)>|\[/THINK\]|◁/think▷")
_SPEAKER = re.compile(
    r"""
    \s{0,8} (?:\[[^\]\n]{1,40}\][ ]?)?  # a time
    [*\[]{0,2} [\w.'-]{1,32} (?:[ ][\w.'()-]{1,32}){0,3} [*\]]{0,2}
    (?: :\*{0,2}\s | ： )
    """,
    re.VERBOSE,
)
_CLOSING_TAG = re.compile(r"</([\w-]{1,40})>\Z")
_LONGEST_CLOSING_TAG = 43

_Spelling = list[Content]

# A shorter reply, such as a greeting, is said to many people.
_DISTINCTIVE_TOKENS = 20
_COUNTED_CHARACTERS = 1000  # enough to hold that many tokens
_LONGEST_STEP = 64  # messages
_MOST_BROUGHT = 256  # replies of a first request that are anchored; an app's examples come first


def reply_anchors(
    path: Path, start: int, content_at: Callable[[int], Content], count: CountTokens, *, is_first: bool
) -> list[bytes]:
    """Those of the reply from `start` on. The replies that a first request brings along are marked as such."""
    if start == len(path):
        return []
    replies = _replies_as_resent(list(map(content_at, range(start, len(path)))))
    asked_at = run_start(lambda index: path[index].role is not Role.ASSISTANT, start)
    questions = questions_as_resent(list(map(content_at, range(asked_at, start))))
    parents = [path[start].parent, *(opening_anchor(path[asked_at].parent, asked) for asked in questions[1:])]
    found = [path[-1].id, *(opening_anchor(*turn) for turn in islice(product(parents, replies), 1, None))]

    before = previous_reply(lambda index: path[index].role, len(path) - 1)
    if before is not None:
        earlier = list(map(content_at, range(before, asked_at)))
        found += [step_anchor([*earlier, *asked, *reply]) for asked, reply in product(questions, replies)]
    found += [relayed_anchor(one.normal_form()) for reply in replies for one in reply if is_distinctive(one, count)]
    if is_first:
        indexes = islice((message.index for message in path[:start] if message.role is Role.ASSISTANT), _MOST_BROUGHT)
        brought = (content for content in map(content_at, indexes) if is_distinctive(content, count))
        found += [brought_anchor(content.normal_form()) for content in brought]
    return list(dict.fromkeys(found))


def opening_anchor(parent: bytes, contents: Iterable[Content]) -> bytes:
    """The ID of the last of these messages."""
    return reduce(message_id, contents, parent)


def relayed_anchor(normal_form: bytes) -> bytes:
    """A reply that the proxy relayed in the conversation."""
    return digest(b"relayed" + normal_form)


def brought_anchor(normal_form: bytes) -> bytes:
    """A reply that the conversation's first request brought along, such as an example that an app gives everyone."""
    return digest(b"brought" + normal_form)


def step_anchor(contents: Iterable[Content]) -> bytes:
    """Two replies in a row that the proxy relayed, with the messages between them."""
    return digest(b"step" + b"".join(content.normal_form() for content in contents if not content.is_reasoning))


def of_user(anchor: bytes, user: str | None) -> bytes:
    """As it is stored. Thousands of people may open with "hi", and a look-up then reads the rows of only one."""
    return digest(anchor + jsonio.encode_text(user)) if user else anchor


def is_distinctive(content: Content, count: CountTokens) -> bool:
    """Whether it is a reply that is long enough to identify a conversation, without the thinking that clients drop."""
    if content.role is not Role.ASSISTANT:
        return False
    said = [part for part in content.parts if part.kind in (Kind.TEXT, Kind.CALL)]
    text = " ".join(filter(None, (field.strip() for part in said for field in (part.id, part.name, part.text))))
    opening = text[:_COUNTED_CHARACTERS]
    # Each word is at least a token, so most replies need no counting.
    return len(opening.split()) >= _DISTINCTIVE_TOKENS or count(opening) >= _DISTINCTIVE_TOKENS


def run_start(belongs: Callable[[int], bool], end: int) -> int:
    """The index of the first of the messages in a row before `end` that belong together, as far as they are near."""
    earliest = max(end - _LONGEST_STEP, 0)
    return next((index + 1 for index in range(end - 1, earliest - 1, -1) if not belongs(index)), earliest)


def previous_reply(role_at: Callable[[int], Role], index: int) -> int | None:
    """The index of the last message of the reply before the one that has this index, if that is near."""
    earlier = range(index - 1, max(index - _LONGEST_STEP, -1), -1)
    return next((at for at in earlier if role_at(at) is Role.ASSISTANT and role_at(at + 1) is not Role.ASSISTANT), None)


# How clients change a turn when they send it again


def _replies_as_resent(reply: Sequence[Content]) -> list[_Spelling]:
    """The items of a relayed reply, and what a client may make of them."""
    spoken = [content for content in reply if not content.is_reasoning]
    return _distinct([list(reply), spoken, [one for one in map(_without_thinking, spoken) if not one.is_reasoning]])


def replies_as_relayed(reply: Sequence[Content]) -> list[_Spelling]:
    """The items of a resent reply, and what they may have been."""
    unnamed = [content._replace(name="") for content in reply]
    return _distinct([list(reply), unnamed, list(map(_without_speaker, unnamed))])


def questions_as_resent(asked: Sequence[Content]) -> list[_Spelling]:
    """The messages between two replies: as they came, without the reminder at their end, and without any."""
    if not asked:
        return [[]]
    *earlier, last = asked
    return _distinct([list(asked), [*earlier, *_without_reminders([last], most=1)], _without_reminders(asked)])


def is_same_reply(relayed: Sequence[Content], resent: Sequence[Content]) -> bool:
    return not set(map(form_of, _replies_as_resent(relayed))).isdisjoint(map(form_of, replies_as_relayed(resent)))


def form_of(spelling: Iterable[Content]) -> bytes:
    return b"".join(content.normal_form() for content in spelling)


def _distinct(spellings: list[_Spelling]) -> list[_Spelling]:
    """An empty one would be anybody's."""
    return [one for place, one in enumerate(spellings) if not place or (one and one not in spellings[:place])]


def _without_thinking(content: Content) -> Content:
    for place, part in enumerate(content.parts):
        if part.kind is Kind.TEXT and (end := _END_OF_THINKING.search(part.text)):
            return _with_text(content, place, part.text[end.end() :])
    return content


def _without_speaker(content: Content) -> Content:
    for place, part in enumerate(content.parts):
        if part.kind is Kind.TEXT:
            label = _SPEAKER.match(part.text[:256] + " ")
            return _with_text(content, place, part.text[label.end() :]) if label else content
    return content


def _with_text(content: Content, place: int, text: str) -> Content:
    parts = list(content.parts)
    parts[place] = parts[place]._replace(text=text)
    return content._replace(parts=[part for part in parts if part.is_significant])


def _without_reminders(asked: Sequence[Content], most: int | None = None) -> _Spelling:
    """A reminder is a system message, or is in a tag: a message, a part, or the last lines of a text.

    Only the `most` last parts of each message are looked at.
    """
    kept = []
    for content in asked:
        start = max(len(content.parts) - most, 0) if most else 0
        parts = content.parts[:start]
        is_one_result = content.role is Role.TOOL and not any(part.in_result for part in content.parts)
        parts += [_without_last_note(part) for part in content.parts[start:] if is_one_result or not _is_note(part)]
        if parts and content.role is not Role.SYSTEM:
            kept.append(content._replace(parts=parts))
    return kept


def _without_last_note(part: Part) -> Part:
    closing = _CLOSING_TAG.search(part.text.rstrip()[-_LONGEST_CLOSING_TAG:]) if part.kind is Kind.TEXT else None
    start = part.text.rfind(f"\n<{closing[1]}") if closing else -1
    if start > 0 and _is_note(Part(Kind.TEXT, part.text[start:])):
        return part._replace(text=part.text[:start])
    return part


def _is_note(part: Part) -> bool:
    return looks_like_note(Content(Role.USER, [part]))
