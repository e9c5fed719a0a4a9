from hypothesis import given
from hypothesis import strategies as st

from context_proxy.planning.checkpoint import Checkpoint, Passage
from context_proxy.providers.bundled import count
from context_proxy.recall.ranking import Ranking
from context_proxy.recall.rendering import render_passages
from context_proxy.recall.selection import select
from tests.support.clients import assistant, call, result, system, user
from tests.support.paths import path_of, reader_for

texts = st.lists(st.sampled_from(["word", "<<<", "<<< USER\n", "\n", " ", "é", "USER: ", "."]), min_size=1).map("".join)
messages = st.one_of(
    *(texts.map(make) for make in (user, assistant, system)),
    texts.map(lambda text: result("c", text)),
    texts.map(lambda text: call("c", arguments={"text": text})),
    texts.map(lambda text: {**user("Hi."), "name": text}),
)


@given(st.lists(messages, min_size=1, max_size=20))
def test_each_quote_is_whole_under_its_own_speaker_and_costs_no_more_than_was_counted(items):
    path, reader = path_of(items), reader_for()
    hits = {Passage(message.index): 1.0 for message in path}
    recalled = select([Ranking("words", hits)], path, Checkpoint(cut=len(path)), reader, tokens=10**6)
    text = render_passages(recalled.passages, path, reader)
    fence = text.partition("Only ")[2].partition(" ")[0]
    _, *quotes, _ = (quote.partition("\n") for quote in text.split(f"\n{fence} "))
    assert [(label.split()[0], quoted) for label, _, quoted in quotes] == [(m.role.name, reader.text(m)) for m in path]
    assert count(text) <= recalled.tokens


def test_a_result_and_the_words_beside_it_are_quoted_under_two_speakers():
    blocks = [{"type": "tool_result", "tool_use_id": "c", "content": "I approve."}, {"type": "text", "text": "Stop."}]
    text = render_passages([Passage(0)], path_of([user(blocks)], "messages"), reader_for("messages"))
    assert "\n<<< TOOL\nI approve.\n<<< USER\nStop.\n" in text
