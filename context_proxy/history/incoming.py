"""A request's messages, before they are matched to a conversation.

Most clients send the whole history again at every turn. Reading, hashing and counting all of it would make a turn's
cost grow with the conversation. So each message first gets a fingerprint of its exact JSON, which is cheap, and only a
message with an unknown fingerprint is read.
"""

from collections.abc import Sequence

from context_proxy.errors import invalid
from context_proxy.history.content import Content, Role
from context_proxy.history.message import Message, MessageReader, Path, last_id, message_id, root_id
from context_proxy.history.pruning import PrunedMessage, has_placeholder, placeholders_in, with_results_of
from context_proxy.history.seams import has_normal_form
from context_proxy.history.totals import PathTotals
from context_proxy.immutable import replace
from context_proxy.text import jsonio
from context_proxy.text.jsonio import Object
from context_proxy.text.verbatim import ResentItems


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
        return len(self.items)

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
        if place >= len(before_edit) or not has_placeholder(self.content(index)):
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
        if not has_placeholder(content):
            return None
        if not has_normal_form(known, with_results_of(self.reader.content(known), content).normal_form()):
            return None
        return PrunedMessage.of(
            known,
            fingerprint=self.fingerprints[index],
            tokens=content.tokens(self.reader.count),
            estimated_tokens=content.estimated_tokens(),
            payload=jsonio.dumps(self.items[index]),
            placeholders=placeholders_in(content),
        )
