"""A request's messages, and finding them among the stored ones.

Most clients send the whole history again at every turn. Reading, hashing and counting all of it would make a turn's
cost grow with the conversation. So each message first gets a fingerprint of its exact JSON, which is cheap, and only a
message with an unknown fingerprint is read.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from context_proxy.errors import invalid
from context_proxy.history.client_wordings import PRUNED_RESULTS
from context_proxy.history.conversation import Conversation, PathTotals
from context_proxy.history.message import (
    RESULT_ROLES,
    Content,
    Kind,
    Message,
    MessageReader,
    Part,
    Path,
    Role,
    contains,
    last_id,
    message_id,
    root_id,
    without_known_notes,
)
from context_proxy.history.tree import Seam, has_normal_form, superseded_in
from context_proxy.immutable import replace
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object, ResentItems

# A message such as "Continue." may occur thousands of times. Only so many are tried as the start of a window.
_MOST_STARTS = 64
_MOST_SEAMS = 32
_MOST_NEW_NOTES = 8  # messages that an opening may have gained


class IncomingMessages:
    """The messages after the leading system ones. `field` and `offset` say where they stand, for error messages."""

    def __init__(self, items: Sequence[Object], reader: MessageReader, *, field: str, offset: int = 0) -> None:
        self.items = items
        self.reader = reader
        self.fingerprints = items.fingerprints if isinstance(items, ResentItems) else jsonio.fingerprints(items)
        self._field = field
        self._offset = offset
        self._contents: dict[int, Content] = {}
        self._normal_forms: dict[int, bytes] = {}

    def __len__(self) -> int:
        return len(self.fingerprints)

    def content(self, index: int) -> Content:
        if index not in self._contents:
            try:
                jsonio.check_depth(self.items[index])
                self._contents[index] = self.reader.read(self.items[index])
            except ValueError as error:
                raise invalid(f"{self._field}[{index + self._offset}]", f"is not a valid message: {error}") from None
        return self._contents[index]

    def normal_form(self, index: int) -> bytes:
        if index not in self._normal_forms:
            self._normal_forms[index] = self.content(index).normal_form()
        return self._normal_forms[index]

    def has_reply(self) -> bool:
        return any(self.content(index).is_reply for index in range(len(self)))

    def ids(self) -> list[bytes]:
        """The ID of each message, if these are a whole history."""
        ids = []
        parent = root_id(self.reader.protocol)
        for index in range(len(self)):
            parent = message_id(parent, self.content(index))
            ids.append(parent)
        return ids

    def identical_prefix(self, totals: PathTotals, start: int = 0) -> int:
        """How many messages are byte for byte those of a path, from `start` on."""
        if not totals.path or totals.path[0].parent != root_id(self.reader.protocol):
            return 0
        return totals.identical_to(self.fingerprints, start)

    def match(self, index: int, known: Message, *, allow_pruned: bool = True) -> Message | None:
        """The known message as this request sends it, or None if the request has another one there.

        Two sendings of one message may differ in size, as when a client drops its thinking. The known one is never
        changed: the result is a copy that is counted as it was sent this time.
        """
        fingerprint = self.fingerprints[index]
        if allow_pruned and fingerprint == known.fingerprint:
            return known
        known = known.unpruned()
        if fingerprint == known.fingerprint:
            return known
        content = self.content(index)
        is_result_as_user = content.role is Role.USER and known.role is Role.TOOL
        if content.role is not known.role and not is_result_as_user:
            return None
        if not (has_normal_form(known, self.normal_form(index)) or self._has_an_older_id(index, known)):
            return self._as_pruned(index, known) if allow_pruned else None
        stored = self.reader.content(known)
        counted_from_payload = known.fingerprint == hash(known.payload)
        if counted_from_payload and content == stored:
            return replace(known, fingerprint=fingerprint)  # only its spelling differs, so the count holds
        says_the_same = content.text() == stored.text() and content.effects == stored.effects
        return replace(
            known,
            fingerprint=fingerprint,
            tokens=content.tokens(self.reader.count),
            estimated_tokens=content.estimated_tokens(),
            # Quotes are taken from the payload and charged by `tokens`, so the two must have the same text.
            payload=known.payload if says_the_same else jsonio.dumps(self.items[index]),
        )

    def complete(self, path: Path, restored: int = 0, *, before_edit: Path = ()) -> tuple[Message, ...]:
        """The path with the rest of these messages after it. Its first `restored` messages are not the request's.

        A result that is pruned takes its real text from the branch `before_edit`, if that has it in the same place.
        """
        whole = list(path)
        unedited = range(0)  # the last pruned result and its call, so that parallel results do not each compare them
        for index in range(len(path) - restored, len(self)):
            pruned = self._pruned_after_an_edit(index, whole, before_edit, unedited)
            if pruned:
                unedited = range(index - pruned.depends_on, index + 1)
            whole.append(pruned or self.reader.new_message(whole, self.items[index], self.content(index)))
        return tuple(whole)

    def _has_an_older_id(self, index: int, known: Message) -> bool:
        """Whether it is this message, stored when details were no part of an ID."""
        form, older_form = self.normal_form(index), self.content(index).form_without_details()
        if form == older_form or not has_normal_form(known, older_form):
            return False
        return self.reader.read(known.item()).normal_form() == form

    def _pruned_after_an_edit(self, index: int, path: Path, before_edit: Path, unedited: range) -> Message | None:
        place = len(path)
        if place >= len(before_edit) or not _has_placeholder(self.content(index)):
            return None
        found = self.match(index, before_edit[place])
        if not isinstance(found, PrunedMessage) or not 0 < found.depends_on <= index:
            return None
        # Some models number their calls, so an equal ID does not show that the call is the same.
        call = index - found.depends_on
        unchecked = range(unedited.stop if call in unedited else call, index)
        if not all(self.match(earlier, before_edit[earlier + place - index]) for earlier in unchecked):
            return None
        parent = last_id(path, self.reader.protocol)
        return found.moved(parent, message_id(parent, self.reader.content(found.original)))

    def _as_pruned(self, index: int, known: Message) -> Message | None:
        content = self.content(index)
        if not _has_placeholder(content):
            return None
        if not has_normal_form(known, _with_results_of(self.reader.content(known), content).normal_form()):
            return None
        return PrunedMessage(
            id=known.id,
            parent=known.parent,
            index=known.index,
            role=known.role,
            depends_on=known.depends_on,
            original=known,
            fingerprint=self.fingerprints[index],
            tokens=content.tokens(self.reader.count),
            estimated_tokens=content.estimated_tokens(),
            payload=jsonio.dumps(self.items[index]),
            placeholders=_placeholders_in(content),
        )


# Finding them among the stored ones


class Window(NamedTuple):
    """A stored run of messages that a request opens with, though it is not the start of its branch."""

    dropped: Path  # the messages before the run, as they are stored
    run: Path  # as the request sends them


def identical_prefix(conversation: Conversation, incoming: IncomingMessages) -> int:
    """How many of the request's messages are byte for byte what the client last had of the newest branch."""
    branch = conversation.branch_as_sent
    return incoming.identical_prefix(conversation.totals, superseded_in(branch, conversation.seams))


def follow(
    conversation: Conversation, incoming: IncomingMessages, start: Path, restored: int = 0, *, allow_pruned: bool = True
) -> Path:
    """Extend a path along stored messages, for as long as they are the request's.

    The first `restored` messages of `start` are not in the request.
    """
    followed = []
    parent = last_id(start, incoming.reader.protocol)
    likeliest: Path = conversation.branch_as_sent
    for place in range(len(start), len(incoming) + restored):
        index, found = place - restored, None
        if place < len(likeliest) and likeliest[place].parent == parent:
            found = incoming.match(index, likeliest[place], allow_pruned=allow_pruned)
        if found is None:
            on_another_branch = conversation.messages.get(message_id(parent, incoming.content(index)))
            found = incoming.match(index, on_another_branch) if on_another_branch else None
        if found is None and allow_pruned and _has_placeholder(incoming.content(index)):
            # The ID of a pruned message cannot be worked out from it, so the branches in use are tried in turn.
            for likeliest in conversation.recent_branches():
                if place < len(likeliest) and likeliest[place].parent == parent:
                    found = incoming.match(index, likeliest[place])
                if found:
                    break
        if found is None:
            break
        followed.append(found)
        parent = found.id
    return tuple(start) + tuple(followed)  # which copies nothing if all the rest is new


def follow_seam(conversation: Conversation, incoming: IncomingMessages, identical: int) -> tuple[Seam, Path] | None:
    """The stored compaction that the request opens with, and the stored path through it that the request follows."""
    newest = conversation.branch
    latest_first = conversation.seams[::-1]
    likeliest_first = sorted(latest_first, key=lambda seam: not contains(newest, seam.summary))
    for seam in likeliest_first[:_MOST_SEAMS]:
        length = seam.summary.index + 1 - seam.start
        if length > len(incoming) or not incoming.match(length - 1, conversation.as_last_sent(seam.summary)):
            continue
        branch = conversation.path_to(seam.summary.id)
        if branch[0].parent != root_id(incoming.reader.protocol):
            continue
        if seam is likeliest_first[0] and contains(newest, seam.summary) and identical >= length:
            run = list(conversation.branch_as_sent[seam.start : seam.start + identical])
        else:
            run = _run_from(conversation, branch, seam.start, incoming)
        if len(run) >= length:
            return seam, follow(conversation, incoming, [*branch[: seam.start], *run], seam.start)
    return None


def find_reopened_seam(conversation: Conversation, incoming: IncomingMessages) -> tuple[Seam, int] | None:
    """The compaction that the request opens with but for the client's notes, and the index of its summary there.

    A client may take a reminder out of that opening, or bring a note up to date. Any other change is an edit.
    """
    reader = incoming.reader
    in_force = [seam for seam in conversation.seams if contains(conversation.branch, seam.summary)]
    for seam in dict.fromkeys([*in_force[-1:], *conversation.seams[-1:]]):
        branch = conversation.path_to(seam.summary.id)
        if branch[0].parent != root_id(reader.protocol):
            continue
        opening = branch[seam.start :]
        stored = list(_apart_from_notes(map(reader.content, opening)))
        if not stored or stored[-1][0] != len(opening) - 1:
            continue  # the summary is itself in a note, so nothing is left to know it by
        contents = map(incoming.content, range(min(len(incoming), len(opening) + _MOST_NEW_NOTES)))
        sent = list(islice(_apart_from_notes(contents), len(stored)))
        if [form for _, form in sent] == [form for _, form in stored]:
            return seam, sent[-1][0]
    return None


def find_window(conversation: Conversation, incoming: IncomingMessages, *, longer_than: int) -> Window | None:
    """The longest stored run that the request opens with. It must hold a reply, or it could be a coincidence."""
    root = root_id(incoming.reader.protocol)
    for branch in conversation.recent_branches(longer_than=longer_than + 1):  # a window drops a message or more
        if not branch or branch[0].parent != root:
            continue
        best: list[Message] = []
        for start in _possible_starts(branch, incoming, len(branch) - longer_than):
            run = _run_from(conversation, branch, start, incoming)
            if len(run) > len(best) and any(message.role is Role.ASSISTANT for message in run):
                best = run
            if best and len(best) >= len(incoming) - 1:
                break  # all but the new message
        if best:
            return Window(dropped=branch[: best[0].index], run=best)
    return None


def _possible_starts(branch: Path, incoming: IncomingMessages, end: int) -> Iterator[int]:
    """The places before `end` where the branch has the request's first message, the likeliest first."""
    likeliest = min(max(1, len(branch) + 1 - len(incoming)), end)  # where it starts if the request has one new message
    outward = (likeliest + sign * step for step in range(end) for sign in ((1, -1) if step else (1,)))
    starts = (start for start in outward if 0 < start < end and incoming.match(0, branch[start]))
    return islice(starts, _MOST_STARTS)


def _run_from(conversation: Conversation, branch: Path, start: int, incoming: IncomingMessages) -> list[Message]:
    run = []
    for index, stored in enumerate(branch[start : start + len(incoming)]):
        found = incoming.match(index, conversation.as_last_sent(stored))
        if found is None:
            break
        run.append(found)
    return run


def _apart_from_notes(contents: Iterable[Content]) -> Iterator[tuple[int, bytes]]:
    """The index of each message that is more than a client's notes, and the normal form of the rest of it."""
    for index, content in enumerate(map(without_known_notes, contents)):
        if content.parts:
            yield index, content.normal_form()


# Tool results that a client has pruned


class PrunedMessage(Message, frozen=True, eq=False, kw_only=True):
    """A stored message with the payload and counts of a sending that has placeholders. It is never stored itself.

    To save room, a client may replace an old tool result with a placeholder. That is not an edit. The message keeps its
    ID, so the messages after it and the summaries over it stay valid, and the store keeps its real text.
    """

    original: Message
    placeholders: tuple[str, ...]  # for each of its results; empty for one that has its real text

    def unpruned(self) -> Message:
        return self.original

    def moved(self, parent: bytes, new_id: bytes) -> "PrunedMessage":
        """The same message on another branch."""
        return replace(self, id=new_id, parent=parent, original=replace(self.original, id=new_id, parent=parent))


def placeholders_of(message: Message) -> tuple[str, ...]:
    return message.placeholders if isinstance(message, PrunedMessage) else ()


def _placeholders_in(content: Content) -> tuple[str, ...]:
    results = (group for group in _groups(content, nested=_is_nested(content)) if group[0].kind is Kind.RESULT)
    return tuple(group[1].text if _is_placeholder(group) else "" for group in results)


def _has_placeholder(content: Content) -> bool:
    return content.role in RESULT_ROLES and any(map(_is_placeholder, _groups(content, nested=_is_nested(content))))


def _with_results_of(stored: Content, sent: Content) -> Content:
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
