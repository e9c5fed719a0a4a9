"""Old tool results that a client has replaced with a placeholder, to save room.

That is not an edit. The message keeps its ID, so the messages after it and the summaries over it stay valid, and the
store keeps its real text.
"""

from typing import Any

from context_proxy.history.client_wordings import PRUNED_RESULTS
from context_proxy.history.message import RESULT_ROLES, Content, Kind, Message, Part
from context_proxy.immutable import replace


class PrunedMessage(Message, frozen=True, eq=False, kw_only=True):
    """A stored message with the payload and counts of a sending that has placeholders. It is never stored itself."""

    original: Message
    placeholders: tuple[str, ...]  # for each of its results; empty for one that has its real text

    @classmethod
    def of(cls, original: Message, **as_sent: Any) -> "PrunedMessage":
        stored = {name: getattr(original, name) for name in Message.__struct_fields__}
        return cls(**(stored | as_sent), original=original)

    def unpruned(self) -> Message:
        return self.original

    def moved(self, parent: bytes, new_id: bytes) -> "PrunedMessage":
        """The same message on another branch."""
        return replace(self, id=new_id, parent=parent, original=replace(self.original, id=new_id, parent=parent))


def placeholders_of(message: Message) -> tuple[str, ...]:
    return message.placeholders if isinstance(message, PrunedMessage) else ()


def placeholders_in(content: Content) -> tuple[str, ...]:
    results = (group for group in _groups(content, nested=_is_nested(content)) if group[0].kind is Kind.RESULT)
    return tuple(group[1].text if _is_placeholder(group) else "" for group in results)


def has_placeholder(content: Content) -> bool:
    return content.role in RESULT_ROLES and any(map(_is_placeholder, _groups(content, nested=_is_nested(content))))


def with_results_of(stored: Content, sent: Content) -> Content:
    """The sent message, with the stored result of the same call in the place of each placeholder."""
    nested = _is_nested(sent)
    results = {group[0].id: group for group in _groups(stored, nested=nested) if group[0].kind is Kind.RESULT}
    parts = []
    for group in _groups(sent, nested=nested):
        parts += results.get(group[0].id, group) if _is_placeholder(group) else group
    return sent._replace(parts=parts)


def _is_nested(content: Content) -> bool:
    """Whether the protocol nests a result's parts in it. In the others, a result is the whole message."""
    return any(part.in_result for part in content.parts)


def _groups(content: Content, *, nested: bool) -> list[list[Part]]:
    """Each result together with its parts, and every other part alone."""
    groups: list[list[Part]] = []
    for part in content.parts:
        if groups and part.kind is not Kind.RESULT and (part.in_result or not nested):
            groups[-1].append(part)
        else:
            groups.append([part])
    return groups


def _is_placeholder(group: list[Part]) -> bool:
    if [part.kind for part in group] != [Kind.RESULT, Kind.TEXT]:
        return False
    return group[1].text.strip() in PRUNED_RESULTS
