"""When messages were said. They carry no time, so it is that of the request in which the proxy saw them arrive.

That holds only for a conversation that is passing through. A history that comes in bulk was written at some earlier
time, which nobody knows: the first request of an old chat, or all that follows an edit. Of such a request, only the
last message and the reply are dated. An import has the times that its file gives, if any.

Days are those of UTC, counted from 1970-01-01.
"""

from collections.abc import Callable, Iterable, MutableMapping
from datetime import date, timedelta
from itertools import takewhile
from typing import NamedTuple

from context_proxy.history.content import Role
from context_proxy.history.message import Message

Times = MutableMapping[bytes, float | None]  # by message ID; None for a message that came in bulk

WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")  # whatever the locale
_EPOCH = date(1970, 1, 1)
_DAY_SECONDS = 86400
_MOST_LIVE_USER_MESSAGES = 4  # a question with a client's notes; more is a backlog, as in a group chat


class Dating(NamedTuple):
    """The days of messages, as seen from one question."""

    today: int  # the question's day
    time_of: Callable[[Message], float | None]

    def days_ago(self, message: Message) -> int | None:
        time = self.time_of(message)
        return None if time is None else max(self.today - day_of(time), 0)


def day_of(time: float) -> int:
    return int(time // _DAY_SECONDS)


def as_date(day: int) -> date:
    return _EPOCH + timedelta(days=day)


def note_request(times: Times, latest_first: Iterable[Message], length: int, time: float) -> None:
    """Add the new messages of one request. The first `length` on its path are its history, and the rest its reply."""
    new = list(takewhile(lambda message: message.id not in times, latest_first))[::-1]
    times.update((message.id, time) for message in new)
    sent = [message for message in new if message.index < length]
    if not sent:
        return

    time_before = times.get(sent[0].parent)
    # A client may resend the last reply in other words, as when it strips the reasoning. That makes a new message.
    reply_before = list(takewhile(lambda message: message.role is Role.ASSISTANT, sent))
    roles = [message.role for message in sent[len(reply_before) :]]
    if time_before is None or Role.ASSISTANT in roles or roles.count(Role.USER) > _MOST_LIVE_USER_MESSAGES:
        times.update((message.id, None) for message in sent[:-1])
    else:
        times.update((message.id, time_before) for message in reply_before)
