"""Scoring by rule."""

import pytest

from context_proxy.evaluation.questions import read_written
from context_proxy.evaluation.scoring import interval, interval_of_difference, is_right


@pytest.mark.parametrize(
    ("expected", "right", "wrong"),
    [
        (
            "7 May 2023",
            ["May 7th, 2023", "On 2023-05-07.", "7 May"],
            ["8 May 2023", "May 2023", "7 May 2022", "yesterday"],
        ),
        ("The week before 9 June 2023", ["3 June 2023", "the week before June 9, 2023"], ["June 2023", "9 June 2023"]),
        ("The Friday before 15 July 2023", ["Friday 14 July 2023"], ["7 July 2023", "last Friday"]),
        ("June 2023", ["in June", "12 June, 2023"], ["2023", "July 2023"]),
        ("2022", ["In 2022.", "March 2022"], ["2023", "It may be last year"]),
        ("13 August", ["August 13, 2023"], ["3 August"]),
        ("Three years", ["3 years", "For three."], ["4 years", "13 years"]),
        ("$1,200", ["1200.00 dollars"], ["$120", "1,200,000"]),
        ("twenty-one", ["21"], ["20", "one"]),
        ("No, she does not", ["No."], ["Yes, no doubt", "Nobody knows"]),
        ("Adoption agencies", ["She researched an adoption agency."], ["Art schools", ""]),
        ("pottery, camping, painting, swimming", ["She paints and camps"], ["Pottery"]),
        ("Zürich", ["zurich"], ["Bern"]),
        ("quokka-7391", ["It is QUOKKA-7391."], ["quokka-7392"]),
    ],
)
def test_dates_and_numbers_count_by_value_and_other_answers_by_their_words(expected, right, wrong):
    assert [reply for reply in [expected, *right, *wrong] if is_right(reply, expected)] == [expected, *right]


def test_the_intervals_are_those_of_their_formulas():
    assert interval(21, 40) == pytest.approx((0.375, 0.671), abs=0.001)
    assert interval(0, 0) == (0, 1)
    assert interval_of_difference(10, 2, 60) == pytest.approx((0.020, 0.238), abs=0.001)


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("Question: Where is the key?\nAnswer: under the mat.", "under the mat"),
        ('**Question:** Where is the key?\n\n**Answer:** "under the mat"', "under the mat"),
        ("Question: Where is the key?\nAnswer: beneath a rug", None),
        ("Question: Is the key under the mat?\nAnswer: under the mat", None),
        ("I cannot.", None),
    ],
)
def test_a_written_question_is_kept_only_if_its_answer_is_a_quote(reply, answer):
    question = read_written(reply, "I left the key under the mat today.", 3)
    assert (question and (question.text, question.answer)) == (answer and ("Where is the key?", answer))
