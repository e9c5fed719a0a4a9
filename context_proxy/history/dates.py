"""When messages were said, and the past days that a question names, such as "yesterday" or "on 3 May".

Messages carry no time, so it is that of the request in which the proxy saw them arrive. That holds only for a
conversation that is passing through. A history that comes in bulk was written at some earlier time, which nobody knows:
the first request of an old chat, or all that follows an edit. Of such a request, only the last message and the reply
are dated. An import has the times that its file gives, if any. A client may also write a *stamp* in front of a message,
such as "[8 May 2023, 13:56]", which dates the messages up to the next one.

Days are those of UTC, counted from 1970-01-01.
"""

import math
import re
from bisect import bisect_right
from calendar import monthrange
from collections.abc import Callable, Iterable, MutableMapping
from contextlib import suppress
from datetime import date, timedelta
from itertools import islice, takewhile
from typing import NamedTuple

from context_proxy.history.message import Message, Path, Role, starts_with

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

MONTH = "|".join([*_MONTHS.split(), *_MONTH_NUMBERS, "sept"])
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
      | (?:(?P<day>[0-9]{{1,2}}){_ORDINAL}\ (?:of\ )?(?P<month>{MONTH})(?!\ (?:be|have|not)\b)
          | (?P<month_first>{MONTH})\.?\ (?P<day_last>[0-9]{{1,2}}){_ORDINAL}
        )(?:,?\ (?P<year>[0-9]{{4}}))?
      | (?:(?<=\bin\ )|(?<=\bduring\ )|(?=\w+,?\ [0-9]{{4}}))(?P<whole_month>{MONTH})(?:,?\ (?P<its_year>[0-9]{{4}}))?
    )\b
    | (?P<unspaced_two_days>前天|一昨日|おととい|그저께)
    | (?P<unspaced_one_day>昨天|昨日|きのう|어제)
    """,
    re.VERBOSE,
)
_COUNT = rf"[0-9]{{1,3}}|(?:a\ )?(?:few|couple(?:\ of)?)|{'|'.join(_COUNTS)}"
_NOT_IN_A_NUMBER = r"(?<![0-9][.,/])(?<!half\ )(?<!(?:twen|thir|even|eigh|nine)ty[\ -])(?<!(?:for|fif|six)ty[\ -])"
_SEASONS = ("spring", "summer", "autumn", "fall", "winter")
# Words in a quote that mean something only beside its date. Some are spans, and some lie ahead. After an article, as in
# "the last week of term" or "our last night there", they count from something else.
_RELATIVE = re.compile(
    rf"""\b(?<!\bthe\ )(?<!\bmy\ )(?<!\b(?:his|her|our|its)\ )(?<!\byour\ )(?<!\btheir\ )(?:
        (?P<word>(?:the\ )?day\ (?:before\ yesterday|after\ tomorrow)|yesterday|last\ night|today|tonight|this\ morning
            |tomorrow|vorgestern|anteayer|anteontem|позавчера|gestern|gisteren|ayer|ontem|ieri|вчера)
      | (?P<since>for\ )?{_NOT_IN_A_NUMBER}(?P<count>{_COUNT})
        \ (?P<unit>day|weekend|week|month|year)s?\ (?(since)now|ago)
      | (?P<way>last|this\ past|next|this(?!\ (?:spring|fall)))  # those two need not be seasons
        \ (?P<period>weekend|week|month|year|{"|".join([*_SEASONS, *_WEEKDAY_NAMES])}|mon|tues?|fri)
    )\b""",
    re.VERBOSE,
)
# The same where it is plain prose: not in a quotation, in code, or in a name such as "USA Today".
_RELATIVE_IN_PROSE = re.compile(
    rf"""\"[^"\n]*\" | “[^“”]*” | `[^`]*`
    | (?<!\S)(?:(?<!\w\ )|(?-i:(?![A-Z]))){_RELATIVE.pattern}(?=[.,;:!?]*(?:\s(?!=)|$))""",
    re.VERBOSE | re.IGNORECASE,
)
_DAYS_AHEAD = {"today": 0, "tonight": 0, "this morning": 0, "tomorrow": 1, "day after tomorrow": 2}
_MOST_RESOLVED = 3  # in one quote
_STAMPED = re.compile(rb'"(?:content|text)":"[\[(]([^\]\\)"]{8,60})[\])]')
_STAMP_BYTES = 200  # of a message's JSON, within which its text starts
_LONGEST_STAMPED_RUN = 200  # messages that one stamp can date


class Dating(NamedTuple):
    """The days of messages, as seen from one question."""

    today: int  # the question's day
    time_of: Callable[[Message], float | None]

    def days_ago(self, message: Message) -> int | None:
        time = self.time_of(message)
        return None if time is None else max(self.today - day_of(time), 0)

    def date_of(self, message: Message) -> date | None:
        time = self.time_of(message)
        return None if time is None else as_date(day_of(time))


def day_of(time: float) -> int:
    return int(time // _DAY_SECONDS)


def end_of_day(time: float) -> float:
    return (day_of(time) + 1) * _DAY_SECONDS


def as_date(day: int) -> date:
    return _EPOCH + timedelta(days=day)


def month_number(name: str) -> int:
    return _MONTH_NUMBERS[name[:3]]


def spelt_out(day: date) -> str:
    return f"{day.day} {_month_of(day, 0)}"


def _month_of(day: date, ahead: int) -> str:
    year, month = divmod(day.year * 12 + day.month - 1 + ahead, 12)
    return f"{_MONTHS.split()[month].capitalize()} {year}"


class Stamps:
    """Those of one branch. It is extended as the branch grows, so each message is looked at once."""

    def __init__(self) -> None:
        self.days: list[tuple[int, int]] = []  # by the index of each stamped message
        self._length, self._last = 0, b""  # of what was read, less its end, which the next request may replace

    def read(self, path: Path) -> None:
        known = self._length if starts_with(path, self._length, self._last) else 0
        new = [(index, day) for index, one in enumerate(path[known:], known) if (day := _stamp_of(one))]
        self.days = [one for one in self.days if one[0] < known] + new
        self._length = max(len(path) - 3, 0)
        self._last = path[self._length - 1].id

    def time_of(self, index: int, path: Path, arrival_of: Callable[[Message], float | None]) -> float | None:
        """A stamp dates later messages only if nothing better is known: a person may paste a line of an old log."""
        arrival, place = arrival_of(path[index]), bisect_right(self.days, (index, math.inf))
        if not place:
            return arrival
        stamped, day = self.days[place - 1]
        if arrival is not None and stamped != index:
            is_habit = self.days[0][0] < 2  # the client has written one from the start
            if not (is_habit and day_of(arrival_of(path[stamped]) or 0) == day_of(arrival)):
                return arrival
        return day * _DAY_SECONDS if index - stamped <= _LONGEST_STAMPED_RUN else arrival


def _stamp_of(message: Message) -> int | None:
    """A whole date in brackets, at the start of a person's or the assistant's text."""
    found = _STAMPED.search(message.payload, 0, _STAMP_BYTES)
    if not found or message.role not in (Role.USER, Role.ASSISTANT):
        return None
    match = _FORMS.search(re.sub(r"(?<=\d)t(?=\d)", " ", found[1].decode(errors="replace").lower()))
    with suppress(ValueError):
        if match and (match["iso"] or match["year"]):
            return max((_date(match, _EPOCH) - _EPOCH).days, 0)
    return None


def resolved(text: str, said: date) -> list[tuple[str, str]]:
    """The relative times in a text that was written on that day, each with what it means."""
    text, found = text.lower(), {}
    for match in islice(_RELATIVE.finditer(text), _MOST_RESOLVED):
        with suppress(OverflowError):
            found[match[0]] = "since " * bool(match["since"]) + _meaning(match, said)
    return list(found.items())


def with_dates(text: str, said: date) -> str:
    """With the meaning of each relative time in its place, in brackets."""

    def in_place(match: re.Match[str]) -> str:
        meaning = dict(resolved(match[0], said)).get(match[0].lower())
        return f"({meaning})" if meaning else match[0]

    return _RELATIVE_IN_PROSE.sub(in_place, text)


def _meaning(match: re.Match[str], said: date) -> str:
    """It is no more exact than the words are."""
    if word := (match["word"] or "").removeprefix("the "):
        ahead = _DAYS_AHEAD[word] if word in _DAYS_AHEAD else -min(days_named(word, said))
        return spelt_out(said + timedelta(ahead))
    unit = match["unit"] or match["period"]
    if match["count"] and not (match["count"].isdigit() or match["count"] in _COUNTS):
        return f"a few {unit}s before {spelt_out(said)}"
    ahead = (
        {"next": 1, "this": 0}.get(match["way"], -1)
        if match["way"]
        else -int(_COUNTS.get(match["count"], match["count"]))
    )
    if unit == "year":
        return f"about {_month_of(said, -12)}" if match["count"] and ahead == -1 else str(said.year + ahead)
    if unit == "month":
        return _month_of(said, ahead)
    if unit == "day":
        return spelt_out(said + timedelta(ahead))
    if unit.startswith("week") or unit in _SEASONS:  # a season's months depend on the hemisphere
        span = f"the {unit}" if abs(ahead) < 2 else f"{abs(ahead)} {unit}s"
        return f"{span} {'before' if ahead < 0 else 'after' if ahead else 'of'} {spelt_out(said)}"
    weekday = [name[:3] for name in _WEEKDAY_NAMES].index(unit[:3])
    if not ahead:
        return f"{WEEKDAYS[weekday]} in the week of {spelt_out(said)}"
    days = ahead * (ahead * (weekday - said.weekday()) % 7 or 7)
    return f"{WEEKDAYS[weekday]} {spelt_out(said + timedelta(days))}"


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
        if match["whole_month"]:
            month = month_number(match["whole_month"])
            return _month(int(match["its_year"] or today.year - (month > today.month)), month, today)
        return _only((today - _date(match, today)).days)
    except ValueError:
        return range(0)  # such as 31 February


def _only(days: int) -> range:
    return range(days, days + 1)


def _month(year: int, month: int, today: date) -> range:
    first = (today - date(year, month, 1)).days
    return range(first + 1 - monthrange(year, month)[1], first + 1)


def _last(period: str, today: date) -> range:
    if period == "month":
        last_day = date.fromordinal(today.toordinal() - today.day)
        return _month(last_day.year, last_day.month, today)
    sunday = today.weekday() + 1
    return range(sunday, sunday + (7 if period == "week" else 2))


def _date(match: re.Match[str], today: date) -> date:
    """With no year, it is the latest such date."""
    if match["iso"]:
        return date.fromisoformat(match["iso"])
    month = month_number(match["month"] or match["month_first"])
    day = int(match["day"] or match["day_last"])
    year = today.year if (month, day) <= (today.month, today.day) else today.year - 1
    return date(int(match["year"] or year), month, day)
