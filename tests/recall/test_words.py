from types import SimpleNamespace

import pytest

from context_proxy.history.message import Role
from context_proxy.recall.words import Speakers, keywords_of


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
