"""Works out a request's whole history, from its messages and the stored conversation.

Clients send history in three ways: all of it, only the new messages, or a window that drops the oldest. They also edit,
regenerate, and send side requests under a chat's ID. A request does not say which it is doing, so it is compared with
what is stored. `_Resolver.resolve` tries one case after another, and the first that applies decides:

- the request's whole path, with any messages restored from the store;
- whether that path becomes the newest branch, which is what a later turn appends to and what an export holds;
- what has been learned of the client's style, which helps to read its next request.

docs/conversations.md gives the same rules for users.
"""

from dataclasses import dataclass
from enum import Enum

from context_proxy.errors import ProxyError
from context_proxy.history.content import USER_ROLES, Role
from context_proxy.history.conversation import ClientStyle, Conversation
from context_proxy.history.incoming import IncomingMessages
from context_proxy.history.matching import Window, find_window, follow
from context_proxy.history.messages import Message, Path, contains, starts_with

# More lone messages than this were turns of a client that appends, and not takes of the first message.
_MOST_EDITS = 4
_MESSAGES_PER_EDIT = 8  # a bound on the items of a message and its reply


class HistoryMode(Enum):
    AUTO = "auto"
    FULL = "full"
    APPEND = "append"
    IMPLIED = "implied"  # `auto` with no X-Conversation-Id: the client resends its history, but may send side requests


class Case(Enum):
    """How a request was read."""

    APPENDED = "new messages for the end of the newest branch"
    FOLLOWS_RESPONSE = "new messages after a stored response that the request names"
    OPENING = "the first request of a conversation, or another take of its only turn"
    SIDE_REQUEST = "a lone request, such as for a title, from a client that resends its history"
    RESENT = "a whole history that continues or edits the newest branch"
    WINDOW = "a history without its oldest messages, which are restored"
    OWN_BRANCH = "a whole history that starts differently from the newest branch"


@dataclass(frozen=True, slots=True)
class ResolvedHistory:
    case: Case
    path: tuple[Message, ...]  # the whole history of this request
    client_style: ClientStyle
    restored: int = 0  # how many of those messages came from the store, and not from the client
    becomes_head: bool = True
    superseded: int = 0  # the first so many were replaced by the client's own summary: they can only be recalled
    pruned: tuple[int, ...] = ()  # the indexes of tool results that the client has replaced with a placeholder

    @property
    def unpruned_path(self) -> tuple[Message, ...]:
        """The path with the stored text in the place of each placeholder, for summaries and recall."""
        return self.path

    @property
    def needs_store(self) -> bool:
        """Whether the client has no copy of this history, so that a turn which is not stored is lost."""
        return self.case in (Case.APPENDED, Case.FOLLOWS_RESPONSE)


def resolve_history(
    conversation: Conversation, incoming: IncomingMessages, mode: HistoryMode, identical: int
) -> ResolvedHistory:
    """`identical` is `incoming.identical_prefix(conversation.branch_as_sent)`, which the caller has at hand."""
    if mode is HistoryMode.APPEND:
        return _append(conversation, incoming, conversation.state.client_style)
    return _Resolver(conversation, incoming, mode, identical).resolve()


def resolve_after(conversation: Conversation, incoming: IncomingMessages, message_id: bytes) -> ResolvedHistory:
    """New messages that name the one they follow."""
    stored = conversation.path_to(message_id)
    path = incoming.complete(stored, restored=len(stored))
    return ResolvedHistory(Case.FOLLOWS_RESPONSE, path, conversation.state.client_style, restored=len(stored))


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
    path = incoming.complete(branch, restored=len(branch))
    return ResolvedHistory(Case.APPENDED, path, client_style, restored=len(branch))


def _has_reply(messages: Path) -> bool:
    return any(message.role is Role.ASSISTANT for message in messages)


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
        # The request's first messages, as far as they are stored on any branch.
        self._stored = follow(conversation, incoming, conversation.branch_as_sent[:identical])
        self._has_stored_reply = _has_reply(self._stored)
        self._has_same_start = bool(self._stored) and contains(self._newest, self._stored[0])

    def resolve(self) -> ResolvedHistory:
        if not self._has_stored_reply and not self._incoming.has_reply():
            return self._opening() or self._appended_on_a_guess() or self._side_request()
        return self._first_history() or self._continued() or self._window() or self._edited() or self._own_branch()

    # Requests that hold no reply.

    def _opening(self) -> ResolvedHistory | None:
        if self._mode is HistoryMode.FULL or not self._conversation.branch or self._repeats_the_only_turn():
            return self._whole(Case.OPENING, self._style)
        return None

    def _appended_on_a_guess(self) -> ResolvedHistory | None:
        """It could also be an edit of the first message. `_window` puts that right when the history is resent."""
        if self._mode is HistoryMode.AUTO and self._style is not ClientStyle.RESENDS:
            return _append(self._conversation, self._incoming, ClientStyle.GUESSED)
        return None

    def _side_request(self) -> ResolvedHistory:
        return self._whole(Case.SIDE_REQUEST, self._style, becomes_head=False)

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
        if self._mode is not HistoryMode.AUTO or continues_another_branch:
            return None
        window = find_window(self._conversation, self._incoming)
        if window is None:
            return None
        # A window may happen to open on the words of the first message. It is told from an edit by running on to the
        # last reply.
        reaches_head = window.run[-1].id == self._conversation.state.head and len(window.run) > len(self._stored)
        if self._has_same_start and not reaches_head:
            return None
        if self._undoes_a_guess(window):
            return self._whole(Case.RESENT, ClientStyle.RESENDS)

        restored = len(window.dropped)
        stored = follow(self._conversation, self._incoming, [*window.dropped, *window.run], restored)
        # A client that appends may repeat the last reply's tool calls beside their results. That is no resent history.
        resends = any(message.role is Role.USER for message in window.run)
        style = ClientStyle.RESENDS if resends else self._style
        return ResolvedHistory(Case.WINDOW, self._incoming.complete(stored, restored), style, restored=restored)

    def _edited(self) -> ResolvedHistory | None:
        """It starts like the newest branch and then parts from it: an edit, a deletion or a regeneration."""
        return self._whole(Case.RESENT, ClientStyle.RESENDS) if self._has_same_start else None

    def _own_branch(self) -> ResolvedHistory:
        """It becomes the newest only once a person goes on with it, which an agent's side task never shows."""
        ends_with_a_person = self._incoming.content(len(self._incoming) - 1).role in USER_ROLES
        client_resends = self._mode is HistoryMode.IMPLIED or self._style is ClientStyle.RESENDS
        goes_on = self._has_stored_reply and ends_with_a_person and client_resends
        return self._whole(Case.OWN_BRANCH, self._style, becomes_head=goes_on or self._holds_the_newest_reply())

    # What the cases ask.

    def _whole(self, case: Case, style: ClientStyle, *, becomes_head: bool = True) -> ResolvedHistory:
        return ResolvedHistory(case, self._incoming.complete(self._stored), style, becomes_head=becomes_head)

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
        """Whether the request's latest reply is the newest branch's: the same chat, with its start rewritten."""
        if not self._newest:
            return False
        for index in reversed(range(len(self._incoming))):
            if self._incoming.content(index).role is Role.ASSISTANT:
                return self._incoming.match(index, self._newest[-1]) is not None
        return False
