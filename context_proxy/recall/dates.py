"""When messages were said, and the past days that a question names, such as "yesterday" or "on 3 May".

Messages carry no time, so it is that of the request in which the proxy saw them arrive. That holds only for a
conversation that is passing through. A history that comes in bulk was written at some earlier time, which nobody knows:
the first request of an old chat, or all that follows an edit. Of such a request, only the last message and the reply
are dated. An import has the times that its file gives, if any.

Days are those of UTC, counted from 1970-01-01.
"""

import re
from collections.abc import Callable, Iterable, MutableMapping
from datetime import date, timedelta
from itertools import takewhile
from typing import NamedTuple

from context_proxy.history.message import Message, Role

Times = MutableMapping[bytes, float | None]  # by message ID; None for a message that came in bulk

WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")  # whatever the locale
_EPOCH = date(1970, 1, 1)
_DAY_SECONDS = 86400
_MOST_LIVE_USER_MESSAGES = 4  # a question with a client's notes; more is a backlog, as in a group chat

_MONTHS = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {name[:3]: number for number, name in enumerate(_MONTHS.split(), 1)}
_NUMBERS = "one two three four five six seven eight nine ten eleven twelve"
_COUNTS = {"a": 1, **{word: number for number, word in enumerate(_NUMBERS.split(), 1)}}
_WEEKDAY_NAMES = [name.lower() for name in WEEKDAYS]

_MONTH = "|".join([*_MONTHS.split(), *_MONTH_NUMBERS, "sept"])
_ORDINAL = "(?:st|nd|rd|th)?"
# docs/dates.md lists these. French "hier" is left out, since it is "here" in German and Dutch.
_FORMS = re.compile(
    rf"""\b(?:
        (?P<two_days>day\ before\ yesterday|vorgestern|anteayer|anteontem|позавчера)
      | (?P<one_day>yesterday|last\ night|gestern|gisteren|ayer|ontem|ieri|вчера)
      | (?P<count>[0-9]{{1,3}}|{"|".join(_COUNTS)})\ (?P<unit>day|week)s?\ ago
      | (?:last|on)\ (?P<weekday>{"|".join(_WEEKDAY_NAMES)})
      | last\ (?P<period>weekend|week|month)
      | (?P<iso>[0-9]{{4}}-[0-9]{{2}}-[0-9]{{2}})
      | (?:(?P<day>[0-9]{{1,2}}){_ORDINAL}\ (?:of\ )?(?P<month>{_MONTH})(?!\ (?:be|have|not)\b)
          | (?P<month_first>{_MONTH})\.?\ (?P<day_last>[0-9]{{1,2}}){_ORDINAL}
        )(?:,?\ (?P<year>[0-9]{{4}}))?
    )\b
    | (?P<unspaced_two_days>前天|一昨日|おととい|그저께)
    | (?P<unspaced_one_day>昨天|昨日|きのう|어제)
    """,
    re.VERBOSE,
)


class Dating(NamedTuple):
    """The days of messages, as seen from one question."""

    today: int  # the question's day
    time_of: Callable[[Message], float | None]

    def days_ago(self, message: Message) -> int | None:
        time = self.time_of(message)
        return None if time is None else max(self.today - day_of(time), 0)


def day_of(time: float) -> int:
    return int(time // _DAY_SECONDS)


def end_of_day(time: float) -> float:
    return (day_of(time) + 1) * _DAY_SECONDS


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


def names_a_day(text: str) -> bool:
    return _FORMS.search(text.lower()) is not None


def without_days(text: str) -> str:
    return _FORMS.sub(" ", text.lower())


def days_named(text: str, today: date) -> set[int]:
    """Each as a number of days ago. Today and later days are left out."""
    return {days for match in _FORMS.finditer(text.lower()) for days in _days_ago(match, today) if days > 0}


def _days_ago(match: re.Match[str], today: date) -> range:
    if match["one_day"] or match["unspaced_one_day"]:
        return _only(1)
    if match["two_days"] or match["unspaced_two_days"]:
        return _only(2)
    if match["count"]:
        count = _COUNTS.get(match["count"]) or int(match["count"])
        # Nobody means "two weeks ago" to the day.
        return _only(count) if match["unit"] == "day" else range(7 * count - 3, 7 * count + 4)
    if match["weekday"]:
        return _only((today.weekday() - _WEEKDAY_NAMES.index(match["weekday"])) % 7 or 7)
    if match["period"]:
        return _last(match["period"], today)
    try:
        return _only((today - _date(match, today)).days)
    except ValueError:
        return range(0)  # such as 31 February


def _only(days: int) -> range:
    return range(days, days + 1)


def _last(period: str, today: date) -> range:
    if period == "month":
        last_day = date.fromordinal(today.toordinal() - today.day)
        return range(today.day, today.day + last_day.day)
    sunday = today.weekday() + 1
    return range(sunday, sunday + (7 if period == "week" else 2))


def _date(match: re.Match[str], today: date) -> date:
    """With no year, it is the latest such date."""
    if match["iso"]:
        return date.fromisoformat(match["iso"])
    month = _MONTH_NUMBERS[(match["month"] or match["month_first"])[:3]]
    day = int(match["day"] or match["day_last"])
    year = today.year if (month, day) <= (today.month, today.day) else today.year - 1
    return date(int(match["year"] or year), month, day)
