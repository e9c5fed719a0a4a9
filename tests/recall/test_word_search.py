from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from context_proxy.history.message import Role
from context_proxy.recall.word_search import InvertedIndex, Speakers
from context_proxy.recall.words import keywords_of

texts = st.lists(st.sampled_from("abcdef"), max_size=40)


@given(st.lists(st.lists(texts, max_size=12), max_size=12), st.integers(1, 30))
def test_it_finds_what_a_scan_does_however_the_texts_were_added(batches, most):
    in_batches, at_once, every = InvertedIndex(), InvertedIndex(), [text for batch in batches for text in batch]
    at_once.add(every)
    for batch in batches:
        in_batches.add(batch)
    for term in "abz":
        rows = [row for row in reversed(range(len(every))) if term in every[row]]
        assert len(in_batches.postings(term, most)) == len(rows[:most])
        assert list(in_batches.matches([term], most)) == rows[:most]
    assert in_batches.matches("abz", most) == at_once.matches("abz", most)


def test_a_text_scores_more_for_repeating_a_term_and_for_being_short():
    index = InvertedIndex()
    index.add([list("aabc"), list("abcd"), list("abcdefgh"), ["a"] * 40 + ["b"]])
    scores = index.matches("a", 9)
    assert scores[3] > scores[0] > scores[1] > scores[2]


def test_a_text_with_several_of_the_terms_counts_for_the_one_that_it_has_most_often():
    index = InvertedIndex()
    index.add([list("abbb"), list("aaab")])
    assert index.matches("ab", 9) == {1: index.matches("a", 9)[1], 0: index.matches("b", 9)[0]}


def is_named(name, question):
    speakers = Speakers()
    speakers.add(SimpleNamespace(role=Role.USER, index=0), name, "Hello.")
    return bool(speakers.named_by(keyword.term for keyword in keywords_of(question).words))


@pytest.mark.parametrize(
    ("name", "naming", "other"),
    [
        ("Will", "What did Will say?", "Who will come?"),
        ("Ines_Roth", "What did Ines say?", "What did Paul say?"),
        ("王小明", "小明说了什么？", "明天几点开会？"),
        ("李", "李说了什么？", "明天几点开会？"),
    ],
)
def test_a_speaker_is_named_by_their_name_and_not_by_a_word_like_it(name, naming, other):
    assert is_named(name, naming)
    assert not is_named(name, other)
