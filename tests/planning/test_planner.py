"""The planner's promises, as properties of generated histories."""

from hypothesis import given, settings
from hypothesis import strategies as st

from context_proxy.history.message import Role
from context_proxy.planning.budget import Limits, recall_share, summary_share
from context_proxy.planning.checkpoint import Checkpoint
from context_proxy.planning.compression import CannotFitError
from testbed.prompts import broken_pairs, lines_of
from tests.support.clients import assistant, call, result, system, user
from tests.support.planning import CHAT, count, forwarded, planner_for, requests

LONGEST_QUESTION = 260  # tokens, in the generated histories
LONGEST_STUB = 60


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
    recall_tokens = draw(st.sampled_from([0, recall_share(tokens, False), recall_share(tokens, True)]))
    return Limits(
        tokens=tokens,
        ceiling=tokens,
        messages=draw(st.sampled_from([8, 20, 10**6])),
        compress_to=draw(st.sampled_from([0.2, 0.5, 1.0])),
        summary_tokens=summary_share(tokens),
        pin_tokens=tokens // 4,
        recall_tokens=recall_tokens,
        extra_summary_tokens=0 if recall_tokens else draw(st.sampled_from([0, recall_share(tokens, False)])),
    )


def broken(messages):
    return broken_pairs(lines_of("chat", {"messages": messages}))


@given(histories(), limits())
@settings(max_examples=300)
def test_every_layout_fits_breaks_no_pair_and_keeps_the_question(messages, limits):
    cut = 0
    for planner, checkpoint, _ in requests(messages, limits):
        sent, history = forwarded(messages, planner, checkpoint), planner.history
        assert sum(CHAT.read(m).tokens(count) for m in sent) + checkpoint.summary.limit <= limits.tokens
        assert len(sent) + bool(checkpoint.cut) <= limits.messages
        assert not broken(sent)
        assert sent[0]["role"] == "user"
        question = max(message.index for message in history if message.role is Role.USER)
        assert not checkpoint.is_hidden(question)
        assert cut <= checkpoint.cut
        cut = checkpoint.cut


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
    planned = requests(messages, limits)
    for length in lengths:
        try:
            planner, checkpoint, _ = next(planned)
        except CannotFitError:
            # A refusal needs a last step that cannot fit beside the question and the summary, even as stubs.
            step = last_step(messages[:length])
            assert len(step) + 2 > limits.messages or LONGEST_QUESTION + len(step) * LONGEST_STUB > limits.tokens
            return
        assert broken(forwarded(messages, planner, checkpoint)) <= broken(messages[:length])


@given(histories(), limits())
def test_one_plan_is_enough(messages, limits):
    for planner, checkpoint, _ in requests(messages, limits):
        assert checkpoint.folds_as(planner.hold(checkpoint) or planner.compress(checkpoint).checkpoint)


def test_bulky_old_results_become_stubs_before_any_turn_is_folded():
    messages = [
        m for n in range(6) for m in (user("Next."), call(f"c{n}"), result(f"c{n}", "x " * 1500), assistant("Ok."))
    ]
    messages.append(user("And now?"))
    checkpoint, _ = planner_for(messages, Limits(4000, 4000, summary_tokens=300)).compress(Checkpoint())
    assert checkpoint.cut == 0
    assert set(checkpoint.shortened) >= {2, 6, 10, 14}
    assert 22 not in checkpoint.shortened


def test_a_summary_squeezed_by_a_large_question_gets_its_room_back():
    messages = [user("word " * 100), assistant("word " * 100)] * 4 + [
        user("word " * 770),
        assistant("Ok."),
        user("So?"),
    ]
    *_, (_, squeezed, _), (_, after, _) = requests(messages, Limits(1000, 1000, summary_tokens=110))
    assert squeezed.summary.limit < 55
    assert after.summary.limit == 110
