from datetime import date

import pytest

from context_proxy.recall.dates import days_named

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
        ("2026-05-08, 2027-01-01, next Tuesday", []),
        ("31 February, 2026-13-45, May 3 0000", []),
        ("Option 3 may be the best player.", []),
    ],
)
def test_the_days_that_a_text_names(text, days_ago):
    assert days_named(text, FRIDAY) == set(days_ago)
