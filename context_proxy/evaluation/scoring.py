"""Whether a reply has the expected answer, by rule; and how sure a count of right answers is.

An expected date is compared by value: the reply's must lie inside it. So "3 June 2023" answers "the week before 9 June
2023", and "June 2023" does not. Of any other answer the reply needs every number, and half of the other words.
"""

import calendar
import math
import re
from contextlib import suppress
from datetime import date, timedelta
from typing import NamedTuple

from context_proxy.history.dates import MONTH, WEEKDAYS, month_number
from context_proxy.recall.words import fold, index_stems, plain_terms

_UNITS = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
_NUMBER_WORDS = {word: value for value, word in enumerate(f"{_UNITS} seventeen eighteen nineteen".split())}
_TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")
_NUMBER_WORDS |= {word: 10 * value for value, word in enumerate(_TENS, 2)} | {"once": 1, "twice": 2, "hundred": 100}
_SPELT = re.compile(rf"\b({'|'.join(_NUMBER_WORDS)})\b(?:(?<=ty)[ -]({'|'.join(_UNITS.split()[1:10])})\b)?")
_NUMBER = re.compile(r"(?<![\w.])\d+(?:,\d{3})*(?:\.\d+)?")
_YES_OR_NO = re.compile(r"\b(?:yes|no)\b")

_DAY_NAMES = [name.lower() for name in WEEKDAYS]
_DATE = re.compile(
    rf"""(?:\b(?P<count>\d+|few)?\ ?(?P<unit>day|weekend|week|month|{"|".join(_DAY_NAMES)})s?
            \ (?P<way>before|after|of)\ (?:the\ )?)?
        \b(?: (?P<iso>\d{{4}}-\d\d-\d\d)
            | (?:(?P<day>\d\d?)(?:st|nd|rd|th)?\ ?(?:of\ )?)?(?P<month>{MONTH})\b\.?
              (?:\ (?P<day_last>\d\d?)(?:st|nd|rd|th)?\b)?(?:,?\ ?(?P<year>\d{{4}}))?
            | (?P<year_alone>(?:19|20)\d\d) )\b""",
    re.VERBOSE,
)
_DAYS = {"day": 1, "week": 7, "weekend": 7, "month": 30}
_LEAP_YEAR = 2000
_MOST_WORDS_BESIDE_A_DATE = 2  # such as "early" or "around". With more, the date is only a part of the answer
_Z = 1.96  # of a 95% interval


class Period(NamedTuple):
    first: date
    last: date


def is_right(reply: str, expected: str) -> bool:
    reply, expected = _with_digits(reply), _with_digits(expected)
    if verdict := _YES_OR_NO.match(expected):
        return _YES_OR_NO.findall(reply)[:1] == [verdict[0]]
    wanted = _periods(expected, _LEAP_YEAR)
    if wanted and len(plain_terms(_DATE.sub(" ", expected))) <= _MOST_WORDS_BESIDE_A_DATE:
        first, last = min(wanted).first, max(one.last for one in wanted)
        if first.year == _LEAP_YEAR and str(_LEAP_YEAR) not in expected:  # it names no year, so any will do
            reply = re.sub(r"\b\d{4}\b", str(_LEAP_YEAR), reply)
        return any(first <= given.first and given.last <= last for given in _periods(reply, last.year))
    words, numbers = _stems(_NUMBER.sub(" ", expected)), _numbers(expected)
    if not words and not numbers:
        return expected in reply
    return numbers <= _numbers(reply) and (
        2 * len(words & _stems(reply)) >= len(words) or bool(numbers and len(words) < 2)
    )


def _with_digits(text: str) -> str:
    def digits(match: re.Match[str]) -> str:
        return str(sum(_NUMBER_WORDS[word] for word in match.groups() if word))

    return _SPELT.sub(digits, " ".join(fold(text).split()))


def _numbers(text: str) -> set[float]:
    return {float(number.replace(",", "")) for number in _NUMBER.findall(text)}


def _stems(text: str) -> set[str]:
    return set(index_stems(plain_terms(text)))


def _periods(text: str, usual_year: int) -> list[Period]:
    periods = []
    for match in _DATE.finditer(text):
        with suppress(ValueError, OverflowError):  # such as 31 February
            if match[0] != "may":
                periods.append(_shifted(_named(match, usual_year), match))
    return periods


def _named(match: re.Match[str], usual_year: int) -> Period:
    if match["iso"]:
        return Period(*[date.fromisoformat(match["iso"])] * 2)
    year = int(match["year"] or match["year_alone"] or usual_year)
    if not match["month"]:
        return Period(date(year, 1, 1), date(year, 12, 31))
    month = month_number(match["month"])
    if day := match["day"] or match["day_last"]:
        return Period(*[date(year, month, int(day))] * 2)
    return Period(date(year, month, 1), date(year, month, calendar.monthrange(year, month)[1]))


def _shifted(period: Period, match: re.Match[str]) -> Period:
    """For "the Friday before", "two weeks after" or "the week of" a day."""
    unit, day = match["unit"], period.first
    if not unit or period.last != day:
        return period
    if match["way"] == "of":
        return Period(day - timedelta(6), day + timedelta(6))
    sign = 1 if match["way"] == "after" else -1
    if unit in _DAY_NAMES:
        nearest = farthest = sign * (_DAY_NAMES.index(unit) - day.weekday()) % 7 or 7
    elif match["count"] == "few":
        nearest, farthest = 1, 6 * _DAYS[unit]
    else:
        farthest = int(match["count"] or 1) * _DAYS[unit]
        nearest = farthest - _DAYS[unit] + 1
    return Period(*sorted(day + timedelta(sign * days) for days in (nearest, farthest)))


def interval(right: int, asked: int) -> tuple[float, float]:
    """Wilson's, for a share."""
    middle, spread = right + _Z**2 / 2, _Z * math.sqrt(right * (asked - right) / max(asked, 1) + _Z**2 / 4)
    return max((middle - spread) / (asked + _Z**2), 0), min((middle + spread) / (asked + _Z**2), 1)


def interval_of_difference(gained: int, lost: int, asked: int) -> tuple[float, float]:
    """Agresti and Min's, for two shares of the same questions. Only those on which the two differ tell."""
    total = asked + 2
    middle, spread = gained - lost, _Z * math.sqrt(gained + lost + 1 - (gained - lost) ** 2 / total)
    return max((middle - spread) / total, -1), min((middle + spread) / total, 1)
