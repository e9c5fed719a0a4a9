"""The planner's promises, as properties of generated histories."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from context_proxy.history.content import Role
from context_proxy.history.messages import grow
from context_proxy.planning import planner
from context_proxy.planning.budget import Limits, recall_share, summary_share
from context_proxy.planning.checkpoint import Checkpoint, Passage, Recalled, Shortened, Span
from context_proxy.protocols.chat.adapter import Chat
from context_proxy.summaries.tree import Summary, SummaryTree, next_size
from testbed.prompts import broken_pairs, lines_of
from tests.support.clients import assistant, call, result, system, user

CHAT = Chat()
LONGEST_QUESTION = 260  # tokens, in the generated histories
LONGEST_STUB = 60


def count(text):
    return math.ceil(len(text) / 4)


def path_of(messages):
    path = []
    for message in messages:
        grow(path, message, CHAT.read(message), "chat", CHAT.read, count)
    return path


def measure_of(messages):
    return lambda index, keep: CHAT.read(CHAT.shorten(messages[index], keep)).tokens(count)


texts = st.sampled_from([0, 10, 60, 60, 200, 200, 900, 9000]).map(lambda size: "word " * (size // 5))


@st.composite
def histories(draw, malformed=False):
    messages = []
    for turn in range(draw(st.integers(1, 14))):
        if turn and draw(st.integers(0, 9)) == 0:
            messages.append(system(f"Rule {turn}."))
        messages.append(user(draw(texts)[:1000] or "?"))
        for step in range(draw(st.integers(0, 3))):
            ids = [f"c{turn}.{step}.{part}" for part in range(draw(st.integers(1, 3)))]
            if malformed and draw(st.booleans()):
                ids[0] = "used-twice"
            messages += [call(*ids), *(result(name, draw(texts)) for name in ids)]
        messages.append(assistant(draw(texts)))
    return [message for message in messages if not malformed or draw(st.integers(0, 7))] or [user("?")]


@st.composite
def limits(draw):
    tokens = draw(st.sampled_from([700, 1500, 4000]))
    return Limits(
        tokens=tokens,
        ceiling=tokens,
        messages=draw(st.sampled_from([8, 20, 10**6])),
        compress_to=draw(st.sampled_from([0.2, 0.5, 1.0])),
        summary=summary_share(tokens),
        recall=draw(st.sampled_from([0, recall_share(tokens, False), recall_share(tokens, True)])),
    )


def layouts(messages, limits):
    """The layout of each request that the history was made by."""
    path, layout = path_of(messages), Checkpoint()
    for length in range(1, len(messages) + 1):
        if length == len(messages) or messages[length]["role"] == "assistant":
            history = path[:length]
            layout = planner.hold(history, layout, limits) or planner.compress(
                history, layout, limits, measure_of(messages)
            )
            yield history, layout


def broken(messages):
    return broken_pairs(lines_of("chat", {"messages": messages}))


@given(histories(), limits())
@settings(max_examples=300)
def test_every_layout_fits_breaks_no_pair_and_keeps_the_question(messages, limits):
    cut = 0
    for history, layout in layouts(messages, limits):
        kept = layout.kept(len(history))
        forwarded = [
            CHAT.shorten(messages[i], layout.shortened[i].keep) if i in layout.shortened else messages[i] for i in kept
        ]
        assert sum(CHAT.read(m).tokens(count) for m in forwarded) + layout.summary_limit <= limits.tokens
        assert len(kept) + bool(layout.cut) <= limits.messages
        assert not broken(forwarded)
        assert forwarded[0]["role"] == "user"
        question = max(node.depth for node in history if node.role is Role.USER)
        assert question in kept
        assert question not in layout.shortened
        assert set(kept) | set(range(layout.cut)) == set(range(len(history)))
        assert cut <= layout.cut
        cut = layout.cut


def last_step(messages):
    """The shortest ending that opens with a user's or an assistant's message and parts no result from its call."""
    wanted = set()
    for index in reversed(range(len(messages))):
        message = messages[index]
        wanted -= {made["id"] for made in message.get("tool_calls", [])}
        if message["role"] == "tool":
            wanted.add(message["tool_call_id"])
        earlier = {made["id"] for before in messages[:index] for made in before.get("tool_calls", [])}
        if message["role"] in ("user", "assistant") and not wanted & earlier:
            return messages[index:]
    return messages


@given(histories(malformed=True), limits())
@settings(max_examples=300)
def test_a_malformed_history_gains_no_new_breakage(messages, limits):
    lengths = [n for n in range(1, len(messages) + 1) if n == len(messages) or messages[n]["role"] == "assistant"]
    planned = layouts(messages, limits)
    for length in lengths:
        try:
            _, layout = next(planned)
        except planner.CannotFitError:
            # A refusal needs a last step that cannot fit beside the question and the summary, even as stubs.
            step = last_step(messages[:length])
            assert len(step) + 2 > limits.messages or LONGEST_QUESTION + len(step) * LONGEST_STUB > limits.tokens
            return
        assert broken([messages[i] for i in layout.kept(length)]) <= broken(messages[:length])


@given(histories(), limits())
def test_one_plan_is_enough(messages, limits):
    for history, layout in layouts(messages, limits):
        again = planner.hold(history, layout, limits) or planner.compress(history, layout, limits, measure_of(messages))
        assert (again.cut, again.shortened) == (layout.cut, layout.shortened)


def test_bulky_old_results_become_stubs_before_any_turn_is_folded():
    messages = [
        m for n in range(6) for m in (user("Next."), call(f"c{n}"), result(f"c{n}", "x " * 1500), assistant("Ok."))
    ]
    messages.append(user("And now?"))
    layout = planner.compress(path_of(messages), Checkpoint(), Limits(4000, 4000, summary=300), measure_of(messages))
    assert layout.cut == 0
    assert set(layout.shortened) >= {2, 6, 10, 14}
    assert 22 not in layout.shortened


def test_a_summary_squeezed_by_a_large_question_gets_its_room_back():
    messages = [user("word " * 100), assistant("word " * 100)] * 4 + [
        user("word " * 770),
        assistant("Ok."),
        user("So?"),
    ]
    *_, (_, squeezed), (_, after) = layouts(messages, Limits(1000, 1000, summary=110))
    assert squeezed.summary_limit < 55
    assert after.summary_limit == 110


@pytest.mark.parametrize("leaves", [20, 300, 5000])
def test_the_summary_tree_stays_shallow_and_covers_everything(leaves):
    path, tree, spans = path_of([user("x")] * leaves), SummaryTree(), []
    size = next_size([], 400)
    for cut in range(1, leaves + 1):
        tree.add(Summary(cut - 1, cut, path[cut - 1].id, 0, size, "leaf"))
        while (cover := tree.settle(path, spans, cut, 400)).pairs:
            for left, right in cover.pairs:
                tree.add(Summary(left.start, right.end, right.node, max(left.depth, right.depth) + 1, size, "parent"))
        spans, size = [summary.span for summary in cover.summaries], next_size(cover.summaries, 400)
        assert [span.start for span in spans] + [cut] == [0] + [span.end for span in spans]
        assert sum(summary.tokens + 1 for summary in cover.summaries) <= 400
    assert max(summary.depth for summary in cover.summaries) <= 1.5 * math.log2(leaves)


def test_a_checkpoint_survives_its_stored_form():
    recalled = {9: Recalled((Passage(1), Passage(2, 0, 40), Passage(2, 80, 120)), 77)}
    layout = Checkpoint(12, 900, 8, 5, {10: Shortened(160, 50)}, (3,), (Span(0, 4), Span(4, 8)), 200, recalled, 1.25)
    assert Checkpoint.decode(layout.encode()) == layout
