from hypothesis import given
from hypothesis import strategies as st

from context_proxy.text.plain import clip, split, trim, whole_sentences

texts = st.text("ab .\n。", max_size=300)


def test_a_clip_keeps_both_ends_and_says_how_much_is_missing():
    assert clip("a" * 100 + "z" * 100, 10) == "aaaaaa\n[... 190 characters left out ...]\nzzzz"


def test_a_clip_never_lengthens_a_text():
    assert all(len(clip("x" * length, 10)) <= length for length in range(200))


def test_a_sentence_ends_after_its_closing_quote_and_not_inside_a_number():
    assert whole_sentences('She said "Stop." It cost 3.50 and') == 'She said "Stop."'


def test_a_trim_ends_on_a_sentence_unless_that_gives_up_most_of_the_room():
    assert trim("This one is whole. This one is not.", 25, len) == "This one is whole."
    assert trim("Hi. This one runs on for much longer.", 12, len) == "Hi. This on…"


@given(texts, st.integers(1, 40))
def test_the_pieces_of_a_split_fit_and_cover_the_text(text, size):
    pieces = [text[start:end] for start, end in split(text, size)]
    assert "".join(pieces) == text
    assert max(map(len, pieces)) <= size


def test_a_split_prefers_a_paragraph_break_to_a_later_space():
    assert split("First one.\n\nThen a second.", 20) == [(0, 12), (12, 26)]
