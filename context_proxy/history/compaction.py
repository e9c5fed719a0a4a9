"""Recognising a client's own compaction: it asks the model for a summary, and starts a new history with the reply.

The sign is a long quote of the newest reply in the request's opening, where that reply answered a request for a
summary. Three other things may have such a quote, and each is told apart by its structure:

- a request for a title or tags quotes a transcript, so it has the question as well as the reply;
- an edit of the first message shares text with a reply that quoted it, but that text was in the old opening too;
- a history whose start was edited or dropped holds the reply in its old place, or after its own question.

A client may keep its first turns, and put the summary after them.
"""

from collections.abc import Iterator
from itertools import islice, takewhile
from typing import NamedTuple

from context_proxy.history.client_wordings import (
    COMPACTION_REQUEST,
    COMPACTION_TRANSCRIPT,
    CONVERSATION_WORD,
    SUMMARY_WORD,
)
from context_proxy.history.conversation import Conversation
from context_proxy.history.incoming import IncomingMessages
from context_proxy.history.message import USER_ROLES, Kind, Message, MessageReader, Path, Role
from context_proxy.history.tree import superseded_in

_QUOTE_CHARACTERS = 200
_QUESTION_SAMPLE = 60  # characters from either end, since a client may add documents to a question for one request
_SHORTEST_QUESTION = 20  # a shorter one may be in a client's wrapping of the summary by chance
_BARE_REQUEST = 20  # characters, as in "Summarise, please."

# Bounds on the search, which takes time in proportion to the product of the two lengths.
_MOST_SIDE_REQUESTS = 4
_MOST_OPENING_MESSAGES = 1000
_LONGEST_REPLY = 50_000
_LONGEST_OPENING = 400_000


def find_compaction(
    conversation: Conversation, incoming: IncomingMessages, known: int, *, keeps_turns: bool
) -> int | None:
    """The index in the request of the message that quotes the summary.

    Its first `known` messages are stored already, so a quote in them is not new. `keeps_turns` says that they are a
    stored history's first turns, a reply included.
    """
    finder = _Finder(conversation, incoming, known, keeps_turns=keeps_turns)
    offsets = map(finder.quote_of, _newest_summaries(conversation, incoming.reader))
    return next((offset for offset in offsets if offset is not None), None)


def replaced_branch(conversation: Conversation) -> Path:
    """The branch that a compaction stands for: the newest, unless that is a lone turn and a longer one is in use.

    An agent may ask for a title before anything else. Its work is then on another branch until a person speaks again.
    """
    newest = conversation.branch
    if any(map(_is_reply, newest[: _reply_start(newest)])):
        return newest
    in_its_protocol = (branch for branch in conversation.recent_branches() if branch[0].parent == newest[0].parent)
    return max(in_its_protocol, key=len)


class _SummaryTurn(NamedTuple):
    """A request for a summary, and its reply."""

    history: Path  # all before the reply
    question: str
    reply: Path
    text: str
    is_aside: bool  # it is not on the newest branch


def _newest_summaries(conversation: Conversation, reader: MessageReader) -> Iterator[_SummaryTurn]:
    """The newest branch's last, and the side requests since: some clients ask for the summary in one of those."""
    head = conversation.state.head
    since_head = takewhile(lambda request: request.reply != head, reversed(conversation.recent_requests))
    asides = [request.reply for request in since_head if request.protocol == reader.protocol]
    for end in [head, *asides[:_MOST_SIDE_REQUESTS]]:
        path = conversation.path_to(end)
        start = _reply_start(path)
        parts = [part for message in path[start:] for part in reader.content(message).parts]
        text = _single_spaced(" ".join(part.text for part in parts if part.kind is Kind.TEXT)[-_LONGEST_REPLY:])
        # A reply that calls a tool is a step of the work. A subagent's prompt may well quote it.
        if len(text) < _QUOTE_CHARACTERS or any(part.kind is Kind.CALL for part in parts):
            continue
        asked = next((message for message in reversed(path[:start]) if message.role in USER_ROLES), None)
        question = _single_spaced(reader.text(asked)) if asked else ""
        if _asks_for_a_summary(question, is_aside=end != head):
            yield _SummaryTurn(path[:start], question, path[start:], text, is_aside=end != head)


def _asks_for_a_summary(question: str, *, is_aside: bool) -> bool:
    """Of the conversation, and not of some text in it. A side request brings the conversation along, in any words."""
    if COMPACTION_REQUEST.search(question) or COMPACTION_TRANSCRIPT.match(question):
        return True
    is_of_it = is_aside or len(question) <= _BARE_REQUEST or CONVERSATION_WORD.search(question)
    return bool(is_of_it and SUMMARY_WORD.search(question))


class _Finder:
    def __init__(
        self, conversation: Conversation, incoming: IncomingMessages, known: int, *, keeps_turns: bool
    ) -> None:
        self._incoming = incoming
        self._reader = incoming.reader
        self._known = known
        self._keeps_turns = keeps_turns
        self._first = conversation.branch[0]
        self._start = superseded_in(conversation.branch, conversation.seams)
        self._held = conversation.branch[self._start :]  # what the client had until this request

    def quote_of(self, turn: _SummaryTurn) -> int | None:
        quoting = next((found for found in self._opening() if self._quotes(found[1], turn.text)), None)
        if quoting is None:
            return None
        offset, text = quoting
        if self._keeps_turns and not self._replaces_turns(offset, turn):
            return None
        if not turn.is_aside and self._is_in_place(turn.reply[-1].index - self._start):
            return None

        if self._incoming.content(offset).role is Role.ASSISTANT:
            is_summary = turn.is_aside or self._has_a_new_question(offset, turn)
            return offset if is_summary and not self._is_in_place(offset) else None
        later = range(min(len(self._incoming), _MOST_OPENING_MESSAGES))
        is_lone = not any(self._incoming.content(index).role in USER_ROLES for index in later if index != offset)
        may_be_transcript = is_lone or len(turn.question) >= _SHORTEST_QUESTION
        return None if may_be_transcript and _is_transcript(text, turn.question, turn.text) else offset

    def _opening(self) -> Iterator[tuple[int, str]]:
        """The index and text of each new user message before the first new reply, and of that reply."""
        room = _LONGEST_OPENING
        for index in range(self._known, min(len(self._incoming), _MOST_OPENING_MESSAGES)):
            content = self._incoming.content(index)
            text = content.text()[:room]
            if text and content.role is not Role.SYSTEM:
                room -= len(text)
                yield index, _single_spaced(text)
            if text and content.role is Role.ASSISTANT:
                return

    def _quotes(self, text: str, reply: str) -> bool:
        passages = list(_shared_passages(reply, text, _QUOTE_CHARACTERS))
        if not passages:
            return False
        opening = islice(takewhile(lambda message: not _is_reply(message), self._held), _MOST_OPENING_MESSAGES)
        old_text = _single_spaced(" ".join(map(self._reader.text, opening))[:_LONGEST_OPENING])
        return any(passage.strip() not in old_text for passage in passages)

    def _is_in_place(self, index: int) -> bool:
        """Whether the request has the same message at this index as the client had before."""
        if not 0 <= index < min(len(self._incoming), len(self._held)):
            return False
        return self._incoming.match(index, self._held[index]) is not None

    def _replaces_turns(self, offset: int, turn: _SummaryTurn) -> bool:
        """Whether a user message stands where whole turns were, between the kept ones and the request for a summary."""
        dropped = turn.history[self._start + self._known :]
        return self._incoming.content(offset).role in USER_ROLES and any(map(_is_reply, dropped))

    def _has_a_new_question(self, offset: int, turn: _SummaryTurn) -> bool:
        """Whether the reply stands for earlier turns, after a line of the client's that is not what it answered."""
        if not offset or not any(map(_is_reply, turn.history[self._start :])):
            return False
        if self._incoming.match(0, self._first) and not COMPACTION_REQUEST.search(turn.question):
            return False  # the messages in between may just have been deleted
        return _single_spaced(self._incoming.content(0).text()) not in turn.question


def _is_transcript(text: str, question: str, reply: str) -> bool:
    """Whether the text quotes the question too, and not only where the reply does."""
    samples = (question[:_QUESTION_SAMPLE], question[-_QUESTION_SAMPLE:])
    return any(sample and text.count(sample) > reply.count(sample) for sample in samples)


def _reply_start(path: Path) -> int:
    """Where its last reply starts, which may be several items long."""
    return len(path) - sum(1 for _ in takewhile(_is_reply, reversed(path)))


def _is_reply(message: Message) -> bool:
    return message.role is Role.ASSISTANT


def _single_spaced(text: str) -> str:
    """Whoever quotes a text may indent it or wrap its lines again."""
    return " ".join(text.split())


def _shared_passages(source: str, text: str, length: int) -> Iterator[str]:
    """Passages of `source` that are in `text` too, each of at least `length` characters.

    The source is cut into blocks of half that length, so any such passage holds a whole block. Each block is looked for
    once, and then extended both ways.
    """
    size = length // 2
    for start in range(0, len(source) - size + 1, size):
        found = text.find(source[start : start + size])
        if found < 0:
            continue
        before = _agreeing(source[max(0, start - size) : start][::-1], text[max(0, found - size) : found][::-1])
        after = _agreeing(source[start : start + length], text[found : found + length])
        if before + after >= length:
            yield source[start - before : start + after]


def _agreeing(one: str, other: str) -> int:
    """How many characters the two have in common at their start."""
    differing = (index for index, (left, right) in enumerate(zip(one, other, strict=False)) if left != right)
    return next(differing, min(len(one), len(other)))
