"""How clients change a turn when they send it again.

A client may drop the thinking that a reply has in its text, put the speaker's name before the reply, and leave out a
reminder that it had added to the request. Each gives the messages new IDs, so that no prompt gets the dropped text
back. But the turn is the same one, and its conversation has to be found by it.

What a client may drop is taken out of the stored turn, and what it may add out of the resent one. Neither is done on
both sides, or two people's turns that differ only in a name or a note would pass for one.
"""

import re
from collections.abc import Iterable, Sequence

from context_proxy.history import voices
from context_proxy.history.content import Content, Kind, Part, Role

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

Spelling = list[Content]


def replies_as_resent(reply: Sequence[Content]) -> list[Spelling]:
    """The items of a relayed reply, and what a client may make of them."""
    spoken = [content for content in reply if not content.is_reasoning]
    return _distinct([list(reply), spoken, [one for one in map(_without_thinking, spoken) if not one.is_reasoning]])


def replies_as_relayed(reply: Sequence[Content]) -> list[Spelling]:
    """The items of a resent reply, and what they may have been."""
    unnamed = [content._replace(name="") for content in reply]
    return _distinct([list(reply), unnamed, list(map(_without_speaker, unnamed))])


def questions_as_resent(asked: Sequence[Content]) -> list[Spelling]:
    """The messages between two replies: as they came, without the reminder at their end, and without any."""
    if not asked:
        return [[]]
    *earlier, last = asked
    return _distinct([list(asked), [*earlier, *_without_reminders([last], most=1)], _without_reminders(asked)])


def is_same_reply(relayed: Sequence[Content], resent: Sequence[Content]) -> bool:
    return not set(map(form_of, replies_as_resent(relayed))).isdisjoint(map(form_of, replies_as_relayed(resent)))


def form_of(spelling: Iterable[Content]) -> bytes:
    return b"".join(content.normal_form() for content in spelling)


def _distinct(spellings: list[Spelling]) -> list[Spelling]:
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


def _without_reminders(asked: Sequence[Content], most: int | None = None) -> Spelling:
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
    return voices.looks_like_note(Content(Role.USER, [part]))
