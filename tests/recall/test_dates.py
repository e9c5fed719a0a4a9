from datetime import date

import pytest

from context_proxy.history.dates import days_named, note_request, resolved
from tests.support.clients import assistant, call, result, user
from tests.support.paths import path_of

ASK, REPLY = user("Well?"), assistant("Yes.")


@pytest.mark.parametrize(
    ("histories", "expected"),
    [
        pytest.param([[ASK], [ASK, REPLY, ASK]], [1, 1, 2, 2], id="turn by turn"),
        pytest.param([[ASK, REPLY, ASK]], [None, None, 1, 1], id="a history sent whole"),
        pytest.param([[ASK, ASK, ASK]], [None, None, 1, 1], id="a first request with no reply in it"),
        pytest.param([[ASK], [ASK, REPLY] * 2 + [ASK]], [1, 1, None, None, 2, 2], id="a turn made elsewhere"),
        pytest.param([[ASK], [ASK, REPLY, ASK, ASK]], [1, 1, 2, 2, 2], id="a question with a note"),
        pytest.param([[ASK], [ASK, REPLY, *[ASK] * 5]], [1, 1, *[None] * 4, 2, 2], id="a backlog"),
        pytest.param([[ASK], [ASK, assistant("Y."), ASK]], [1, 1, 2, 2], id="a reply in other words"),
        pytest.param([[ASK], [user("Edited."), REPLY, ASK]], [None, None, 2, 2], id="an edit"),
        pytest.param([[ASK, assistant("No."), ASK], [ASK]], [None, 2], id="an old question asked again"),
        pytest.param(
            [[ASK], [ASK, call("a", "b"), result("a", "A"), result("b", "B")]], [1, 1, 2, 2, 2], id="parallel results"
        ),
    ],
)
def test_only_messages_that_were_seen_to_arrive_have_a_time(histories, expected):
    times = {}
    for time, history in enumerate(histories, 1):
        path = path_of([*history, REPLY])
        note_request(times, reversed(path), len(history), time)
    assert [times[message.id] for message in path] == expected


FRIDAY = date(2026, 5, 8)


@pytest.mark.parametrize(
    ("text", "days_ago"),
    [
        ("What did I say Yesterday?", [1]),
        ("the day before yesterday", [2]),
        ("Was war gestern, und vorgestern?", [1, 2]),
        ("我昨天说了什么", [1]),
        ("three days ago, or 12 days ago", [3, 12]),
        ("a week ago", range(4, 11)),
        ("last Tuesday", [3]),
        ("on Friday", [7]),
        ("last week", range(5, 12)),
        ("last weekend", [5, 6]),
        ("last month", range(8, 38)),
        ("on 3 May", [5]),
        ("May 3rd, 2025", [370]),
        ("the 31st of Dec", [128]),
        ("2026-05-03", [5]),
        ("in April", range(8, 38)),
        ("in May", range(1, 8)),
        ("during December", range(128, 159)),
        ("the May 2025 trip", range(342, 373)),
        ("in May 3rd's notes", [5]),
        ("We may march in June 2027, or in May 0000", []),
        ("2026-05-08, 2027-01-01, next Tuesday", []),
        ("31 February, 2026-13-45, May 3 0000", []),
        ("Option 3 may be the best player.", []),
    ],
)
def test_the_days_that_a_text_names(text, days_ago):
    assert days_named(text, FRIDAY) == set(days_ago)


@pytest.mark.parametrize(
    ("words", "meaning"),
    [
        ("yesterday", "20 June 2023"),
        ("the day before yesterday", "19 June 2023"),
        ("gestern", "20 June 2023"),
        ("tomorrow", "22 June 2023"),
        ("three days ago", "18 June 2023"),
        ("a few days ago", "a few days before 21 June 2023"),
        ("last week", "the week before 21 June 2023"),
        ("2 weeks ago", "2 weeks before 21 June 2023"),
        ("next weekend", "the weekend after 21 June 2023"),
        ("last fri", "Friday 16 June 2023"),
        ("last wednesday", "Wednesday 14 June 2023"),
        ("next monday", "Monday 26 June 2023"),
        ("next month", "July 2023"),
        ("six months ago", "December 2022"),
        ("last year", "2022"),
        ("a year ago", "about June 2022"),
        ("ten years ago", "2013"),
        ("the day after tomorrow", "23 June 2023"),
        ("two weekends ago", "2 weekends before 21 June 2023"),
        ("next summer", "the summer after 21 June 2023"),
        ("for a month now", "since May 2023"),
        ("for 4 years now", "since 2019"),
    ],
)
def test_a_relative_time_is_resolved_no_more_exactly_than_it_was_said(words, meaning):
    assert resolved(f"We went {words.title()}, at last.", date(2023, 6, 21)) == [(words, meaning)]


@pytest.mark.parametrize("count", ["twenty two", "forty-one", "half a", "1.5", "1,000"])
def test_the_end_of_a_number_is_not_taken_for_the_count(count):
    assert resolved(f"We moved {count} years ago.", FRIDAY) == []


@pytest.mark.parametrize(
    "text",
    [
        "In the last week of term.",
        "Our last night there.",
        "We left the next Monday.",
        "We went for a week.",
        "This spring is bent.",
    ],
)
def test_a_time_that_counts_from_something_else_is_not_resolved(text):
    assert resolved(text, FRIDAY) == []
