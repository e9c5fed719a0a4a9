"""Works out a request's whole history, from its messages and the stored conversation.

Clients send history in three ways: all of it, only the new messages, or a window that drops the oldest. They also edit,
regenerate, prune old tool results, start again from a summary, and send side requests under a chat's ID. A request does
not say which it is doing, so it is compared with what is stored. `_Resolver.resolve` tries one case after another, and
the first that applies decides:

- the request's whole path, with any messages restored from the store;
- whether that path becomes the newest branch, which is what a later turn appends to and what an export holds;
- what has been learned of the client's style, which helps to read its next request.

docs/conversations.md gives the same rules for users.
"""

from enum import Enum
from typing import NamedTuple

from msgspec import Struct, field

from context_proxy.errors import ProxyError
from context_proxy.history.client_wordings import SIDE_TASK
from context_proxy.history.compaction import find_compaction, replaced_branch
from context_proxy.history.conversation import ClientStyle, Conversation, PathTotals
from context_proxy.history.incoming import (
    IncomingMessages,
    Window,
    find_reopened_seam,
    find_window,
    follow,
    follow_seam,
)
from context_proxy.history.message import USER_ROLES, Message, Path, Role, contains, starts_with
from context_proxy.history.tree import LARGEST_OFFSET, seams_among, summary_id, superseded_in
from context_proxy.immutable import replace

# More lone messages than this were turns of a client that appends, and not takes of the first message.
_MOST_EDITS = 4
_MESSAGES_PER_EDIT = 8  # a bound on the items of a message and its reply
_SHORTEST_QUOTE = 8  # a shorter message may be in any text


class HistoryMode(Enum):
    AUTO = "auto"
    FULL = "full"
    APPEND = "append"
    # With an ID that the client did not mean for the proxy. It resends its history, but may send side requests.
    IMPLIED = "implied"  # `auto`: what it leaves out is deleted
    WINDOW = "window"  # its oldest messages are restored


class Case(Enum):
    """How a request was read."""

    APPENDED = "new messages for the end of the newest branch"
    FOLLOWS_RESPONSE = "new messages after a stored response that the request names"
    OPENING = "the first request of a conversation, or another take of its only turn"
    SIDE_REQUEST = "a lone request, such as for a title, from a client that resends its history"
    RESENT = "a whole history that continues or edits the newest branch"
    WINDOW = "a history without its oldest messages, which are restored"
    SHORTENED = "a history without its oldest messages, which count as deleted"
    COMPACTED = "a history that starts from the client's own summary of a stored branch"
    OWN_BRANCH = "a whole history that starts differently from the newest branch"


class Replaced(NamedTuple):
    """A compaction that is known, and need not be recognised by a quote: the proxy itself answered for it."""

    offset: int  # the index in the request of the message that stands for the old history
    last_message: bytes  # of that history


class ResolvedHistory(Struct, frozen=True):
    case: Case
    path: tuple[Message, ...]  # the whole history of this request
    client_style: ClientStyle
    restored: int = 0  # how many of those messages came from the store, and not from the client
    becomes_head: bool = True
    may_replace_head: bool = False  # it may be an edit of the first message, or a side request
    superseded: int = 0  # the first so many were replaced by the client's own summary: they can only be recalled
    pruned: tuple[int, ...] = ()  # the indexes of tool results that the client has replaced with a placeholder
    totals: PathTotals = field(default_factory=PathTotals)  # of the path

    @property
    def unpruned_path(self) -> tuple[Message, ...]:
        """The path with the stored text in the place of each placeholder, for summaries and recall."""
        if not self.pruned:
            return self.path
        path = list(self.path)
        for index in self.pruned:
            path[index] = path[index].unpruned()
        return tuple(path)

    @property
    def needs_store(self) -> bool:
        """Whether the client has no copy of this history, so that a turn which is not stored is lost."""
        return self.case in (Case.APPENDED, Case.FOLLOWS_RESPONSE)


def resolve_history(
    conversation: Conversation,
    incoming: IncomingMessages,
    mode: HistoryMode,
    identical: int,
    replaced: Replaced | None = None,
) -> ResolvedHistory:
    """`identical` is `identical_prefix(conversation, incoming)`, which the caller has at hand."""
    if mode is HistoryMode.APPEND:
        return _append(conversation, incoming, conversation.state.client_style)
    history = _Resolver(conversation, incoming, mode, identical).resolve(replaced)
    totals = conversation.totals.of(history.path)
    return replace(history, pruned=totals.pruned, totals=totals)


def resolve_after(conversation: Conversation, incoming: IncomingMessages, stored: Path) -> ResolvedHistory:
    """New messages that name the response which they follow."""
    history = _after(conversation, incoming, stored, Case.FOLLOWS_RESPONSE, conversation.state.client_style)
    if stored and conversation.seams and stored[-1].id not in conversation.messages:  # a delete gave its seams new IDs
        return replace(history, superseded=superseded_in(stored, seams_among(stored)))
    return history


class _Resolver:
    def __init__(
        self, conversation: Conversation, incoming: IncomingMessages, mode: HistoryMode, identical: int
    ) -> None:
        self._conversation = conversation
        self._incoming = incoming
        self._mode = mode
        self._style = conversation.state.client_style
        # A branch in another protocol has nothing in common with this request.
        self._newest = conversation.branch if conversation.state.protocol == incoming.reader.protocol else ()
        self._identical = identical
        # The request's first messages, as far as they are stored on any branch.
        self._stored = self._follow_from_the_root()
        self._has_stored_reply = _has_reply(self._stored)
        self._has_same_start = bool(self._stored) and contains(self._newest, self._stored[0])

    def resolve(self, replaced: Replaced | None) -> ResolvedHistory:
        compacted = self._after_a_compaction()
        if replaced:
            compacted = self._in_the_place_of(replaced, compacted)
        return compacted or (self._with_a_reply() if self._holds_a_reply() else self._with_no_reply())

    def _with_no_reply(self) -> ResolvedHistory:
        return (
            self._known_side_task()
            or self._opening()
            or self._appended_on_a_guess()
            or self._compacted()
            or self._side_request()
        )

    def _with_a_reply(self) -> ResolvedHistory:
        return (
            self._first_history()
            or self._continued()
            or self._window()
            or self._compacted()
            or self._edited()
            or self._own_branch()
        )

    # The client's own compaction, whose requests may hold a reply or not.

    def _after_a_compaction(self) -> ResolvedHistory | None:
        """It opens as a stored compaction does, up to and including the summary."""
        if self._mode is HistoryMode.FULL or not self._conversation.seams:
            return None
        found = follow_seam(self._conversation, self._incoming, self._identical)
        if found is None:
            return self._with_other_notes()
        seam, stored = found
        goes_on = _has_reply(stored[seam.start :])
        # A client may keep its first summary, and put the second after it.
        again = None if goes_on else self._compacted(known=len(stored) - seam.start)
        if again:
            return again
        chat_has_waited = starts_with(stored, seam.start, self._conversation.state.head)
        becomes_head = contains(self._newest, seam.summary) or (goes_on and (chat_has_waited or self._person_is_last()))
        return self._superseding(stored, seam.start, becomes_head=becomes_head)

    def _in_the_place_of(self, replaced: Replaced, found: ResolvedHistory | None) -> ResolvedHistory | None:
        """`found` is a stored compaction that the request opens with. Two of them may have the same summary."""
        if self._mode is HistoryMode.FULL or replaced.offset > LARGEST_OFFSET:
            return found
        old = self._conversation.path_to(replaced.last_message)
        if not old or (found and found.superseded >= len(old) and contains(found.path, old[-1])):
            return found
        return self._with_a_new_seam(old, replaced.offset, becomes_head=True)

    def _with_other_notes(self) -> ResolvedHistory | None:
        """Only the client's notes differ from a stored compaction's opening. It gets a seam at the same place."""
        found = find_reopened_seam(self._conversation, self._incoming)
        if found is None:
            return None
        seam, offset = found
        old = self._conversation.path_to(seam.summary.id)[: seam.start]
        chat_has_waited = old[-1].id == self._conversation.state.head
        goes_on = self._incoming.has_reply() and (chat_has_waited or self._person_is_last())
        becomes_head = contains(self._newest, seam.summary) or goes_on
        # The same opening may also come before a second summary.
        return self._compacted() or self._with_a_new_seam(old, offset, becomes_head=becomes_head)

    def _compacted(self, known: int = 0) -> ResolvedHistory | None:
        """The first request after a compaction. `known` of its messages are those of an earlier one."""
        if not self._newest or (self._has_stored_reply and not self._has_same_start):
            return None
        known = max(known, len(self._stored))
        offset = find_compaction(self._conversation, self._incoming, known, keeps_turns=self._has_stored_reply)
        if offset is None:
            return None
        return self._with_a_new_seam(replaced_branch(self._conversation), offset, becomes_head=True)

    def _with_a_new_seam(self, old: Path, offset: int, *, becomes_head: bool) -> ResolvedHistory:
        """`offset` is the index in the request of the message that quotes the summary."""
        path, incoming = list(old), self._incoming
        for index in range(offset + 1):
            path.append(incoming.reader.new_message(path, incoming.items[index], incoming.content(index)))
        path[-1] = replace(path[-1], id=summary_id(path[-1].id, offset))
        return self._superseding(path, len(old), becomes_head=becomes_head)

    def _superseding(self, start: Path, superseded: int, *, becomes_head: bool) -> ResolvedHistory:
        return ResolvedHistory(
            Case.COMPACTED,
            self._complete(start, restored=superseded),
            ClientStyle.RESENDS,
            restored=superseded,
            becomes_head=becomes_head,
            superseded=superseded,
        )

    # Requests that hold no reply.

    def _known_side_task(self) -> ResolvedHistory | None:
        """It may come before the chat's first message."""
        if SIDE_TASK.match(self._last_text()):
            return self._whole(Case.SIDE_REQUEST, self._style, becomes_head=False)
        return None

    def _opening(self) -> ResolvedHistory | None:
        is_first = not self._conversation.branch or self._follows_a_side_task()
        if is_first or self._mode is HistoryMode.FULL or self._repeats_the_only_turn():
            return self._whole(Case.OPENING, self._style)
        return None

    def _appended_on_a_guess(self) -> ResolvedHistory | None:
        """It could also be an edit of the first message. `_window` puts that right when the history is resent."""
        if self._mode is HistoryMode.AUTO and self._style is not ClientStyle.RESENDS:
            return _append(self._conversation, self._incoming, ClientStyle.GUESSED)
        return None

    def _side_request(self) -> ResolvedHistory:
        """One that quotes none of the chat's questions may be an edit of its first. The next request will show."""
        text = self._last_text()
        questions = [message for message in self._newest if message.role is Role.USER]
        is_about_the_chat = any(
            _quotes(text, self._incoming.reader.text(one)) for one in questions[:1] + questions[-1:]
        )
        history = self._whole(Case.SIDE_REQUEST, self._style, becomes_head=False)
        return replace(history, may_replace_head=not is_about_the_chat)

    # Requests that hold a reply.

    def _first_history(self) -> ResolvedHistory | None:
        """Nothing is stored yet. A reply with no question before it is a greeting, which says nothing of the style."""
        if self._conversation.branch:
            return None
        earlier = range(len(self._incoming) - 1)
        has_earlier_question = any(self._incoming.content(index).role is Role.USER for index in earlier)
        return self._whole(Case.OPENING, ClientStyle.RESENDS if has_earlier_question else self._style)

    def _continued(self) -> ResolvedHistory | None:
        """The usual turn: the whole newest branch, and then something new."""
        extends_newest = starts_with(self._stored, len(self._newest), self._conversation.state.head)
        if extends_newest or self._mode is HistoryMode.FULL:
            return self._whole(Case.RESENT, ClientStyle.RESENDS)
        return None

    def _window(self) -> ResolvedHistory | None:
        continues_another_branch = self._has_stored_reply and not self._has_same_start
        if continues_another_branch:
            return None
        longer_than = len(self._stored) if self._has_same_start else 0
        window = find_window(self._conversation, self._incoming, longer_than=longer_than)
        if window is None:
            return None
        # A window may happen to open on the words of the first message. It is told from an edit by running on to the
        # last reply.
        reaches_head = window.run[-1].id == self._conversation.state.head and len(window.run) > len(self._stored)
        if self._has_same_start and not reaches_head:
            return None
        if self._undoes_a_guess(window):
            return self._whole(Case.RESENT, ClientStyle.RESENDS)
        if self._mode is HistoryMode.IMPLIED:
            return self._whole(Case.SHORTENED, ClientStyle.RESENDS)

        restored = len(window.dropped)
        stored = follow(self._conversation, self._incoming, [*window.dropped, *window.run], restored)
        # A client that appends may repeat the last reply's tool calls beside their results. That is no resent history.
        resends = any(message.role is Role.USER for message in window.run)
        style = ClientStyle.RESENDS if resends else self._style
        path = self._incoming.complete(stored, restored)
        seams = [seam for seam in self._conversation.seams if seam.start <= restored]
        return ResolvedHistory(Case.WINDOW, path, style, restored=restored, superseded=superseded_in(path, seams))

    def _edited(self) -> ResolvedHistory | None:
        """It starts like the newest branch and then parts from it: an edit, a deletion or a regeneration."""
        return self._whole(Case.RESENT, ClientStyle.RESENDS) if self._has_same_start else None

    def _own_branch(self) -> ResolvedHistory:
        """It becomes the newest only once a person goes on with it, which an agent's side task never shows."""
        client_resends = self._mode is not HistoryMode.AUTO or self._style is ClientStyle.RESENDS
        goes_on = self._has_stored_reply and self._person_is_last() and client_resends
        history = self._whole(Case.OWN_BRANCH, self._style, becomes_head=goes_on or self._holds_the_newest_reply())
        return replace(history, may_replace_head=self._person_is_last())

    # What the cases ask.

    def _follow_from_the_root(self) -> Path:
        branch, identical = self._conversation.branch_as_sent, self._identical
        if superseded_in(branch, self._conversation.seams):
            # The caller's count starts at the seam.
            identical = self._incoming.identical_prefix(self._conversation.totals)
        allow_pruned = self._mode is not HistoryMode.FULL
        if not allow_pruned:
            identical = min((identical, *self._conversation.totals.pruned))
        return follow(self._conversation, self._incoming, branch[:identical], allow_pruned=allow_pruned)

    def _holds_a_reply(self) -> bool:
        return self._has_stored_reply or self._incoming.has_reply()

    def _last_text(self) -> str:
        return self._incoming.content(len(self._incoming) - 1).text() if self._incoming else ""

    def _follows_a_side_task(self) -> bool:
        """Whether the newest branch is only a request about this chat, which came before the chat did."""
        if self._conversation.state.is_managed or not 0 < len(self._newest) <= _MESSAGES_PER_EDIT:
            return False
        asked = [message for message in self._newest if message.role is not Role.ASSISTANT]
        if len(asked) != 1:
            return False
        text = self._incoming.reader.text(asked[0])
        # Where a client may append, its second message could be a line out of its first.
        return bool(SIDE_TASK.match(text)) or (self._mode is not HistoryMode.AUTO and _quotes(text, self._last_text()))

    def _person_is_last(self) -> bool:
        return self._incoming.content(len(self._incoming) - 1).role in USER_ROLES

    def _whole(self, case: Case, style: ClientStyle, *, becomes_head: bool = True) -> ResolvedHistory:
        return ResolvedHistory(case, self._complete(self._stored), style, becomes_head=becomes_head)

    def _complete(self, start: Path, restored: int = 0) -> tuple[Message, ...]:
        allow_pruned = self._newest and self._mode is not HistoryMode.FULL
        before_edit = self._conversation.branch_as_sent if allow_pruned else ()
        return self._incoming.complete(start, restored, before_edit=before_edit)

    def _repeats_the_only_turn(self) -> bool:
        if len(self._stored) != len(self._incoming):
            return False
        if self._stored and not contains(self._newest, self._stored[-1]):
            return False
        return all(message.role is Role.ASSISTANT for message in self._newest[len(self._stored) :])

    def _undoes_a_guess(self, window: Window) -> bool:
        """Whether the history opens with the message that was last appended on a guess, which was then an edit."""
        if self._style is not ClientStyle.GUESSED:
            return False
        opening = self._conversation.branch[: _MOST_EDITS * _MESSAGES_PER_EDIT]
        questions = [message.index for message in opening if message.role is Role.USER]
        return 0 < len(questions) <= _MOST_EDITS and questions[-1] == window.run[0].index

    def _holds_the_newest_reply(self) -> bool:
        """Whether the request's latest reply is the newest branch's last, or in its place: only the start is new."""
        if not self._newest:
            return False
        for index in reversed(range(len(self._incoming))):
            if self._incoming.content(index).role is Role.ASSISTANT:
                return any(self._incoming.match(index, one) for one in (self._newest[-1], *self._newest[index:][:1]))
        return False


def _append(conversation: Conversation, incoming: IncomingMessages, client_style: ClientStyle) -> ResolvedHistory:
    branch = conversation.branch
    held_in, sent_in = conversation.state.protocol, incoming.reader.protocol
    if branch and held_in != sent_in:
        raise ProxyError(
            400,
            "protocol_mismatch",
            f"This conversation is held in the '{held_in}' protocol, so '{sent_in}' messages cannot be appended. "
            "Send the whole history, or use a new ID.",
        )
    return _after(conversation, incoming, branch, Case.APPENDED, client_style)


def _after(
    conversation: Conversation, incoming: IncomingMessages, stored: Path, case: Case, client_style: ClientStyle
) -> ResolvedHistory:
    path = incoming.complete(stored, restored=len(stored))
    superseded, totals = superseded_in(stored, conversation.seams), conversation.totals.of(path)
    return ResolvedHistory(case, path, client_style, restored=len(stored), superseded=superseded, totals=totals)


def _has_reply(messages: Path) -> bool:
    return any(message.role is Role.ASSISTANT for message in messages)


def _quotes(text: str, message: str) -> bool:
    """Whether the text has words of its own, and then the whole message."""
    message = message.strip()
    return len(message) >= _SHORTEST_QUOTE and text.lstrip().find(message) > 0
