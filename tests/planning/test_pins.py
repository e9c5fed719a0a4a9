"""Pins, as properties of generated agent runs. What should be pinned is worked out here, not by the planner."""

from itertools import count as numbers
from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from context_proxy.planning.budget import Limits, recall_share, summary_share
from testbed.prompts import broken_pairs, lines_of
from tests.support.clients import assistant, call, result, user
from tests.support.planning import CHAT, count, forwarded, requests

RULES = "# AGENTS.md instructions for /app\n\nNever run migrations against production."
STEPS = ["read", "read", "read", "big", "parallel", "todo", "skill", "steer", "note"]


@st.composite
def runs(draw):
    """A history, and for each length of it the texts that the model must then have."""
    messages, needed, number = [user(RULES)], {}, numbers()
    standing = {"rules": RULES}

    def add(*new, **more):
        messages.extend(new)
        needed[len(messages)] = [*standing.values(), *current, *more.values()]

    exchange = {}
    for turn in range(draw(st.integers(1, 4))):
        task = f"Task {turn}. " + "word " * draw(st.sampled_from([3, 80]))
        current = [task]
        add(user(task), **exchange)
        steps = draw(st.lists(st.sampled_from(STEPS), max_size=25))
        for kind in steps:
            name = f"c{next(number)}"
            output = "word " * {"big": 5000, "read": 150}.get(kind, 20)
            if kind == "todo":
                standing["todo"] = output = f"List {name}."
                step, other = call(name, f"{name}b"), result(f"{name}b", "word " * 400)
                step["tool_calls"][0] = call(name, name="TodoWrite")["tool_calls"][0]
                add(step, result(name, output), other)
            elif kind == "skill":
                standing["skill"] = output = f"Skill {name}. " + "word " * 180
                add(call(name, name="skill"), result(name, output))
            elif kind == "parallel":
                add(call(name, f"{name}b"), result(name, output), result(f"{name}b", "word " * 300))
            elif kind == "steer":
                current = [task, f"Also mind {name}."]
                add(call(name), result(name, output), user(current[1]))
            elif kind == "note":
                add(call(name), result(name, output), user(f"<system-reminder>Nudge {name}.</system-reminder>"))
            else:
                add(call(name), result(name, output))
        reply = "word " * draw(st.sampled_from([5, 600])) + f"Shall I go on from {turn}?"
        messages.append(assistant(reply))
        exchange = {"reply": reply} if steps else {"reply": reply, "asked": task}
    return messages[:-1], needed


@st.composite
def limits(draw, sizes=(3000, 6000), messages=(10**6,)):
    tokens = draw(st.sampled_from(sizes))
    return Limits(
        tokens=tokens,
        ceiling=tokens,
        messages=draw(st.sampled_from(messages)),
        compress_to=draw(st.sampled_from([0.2, 0.5, 1.0])),
        summary_tokens=summary_share(tokens),
        recall_tokens=draw(st.sampled_from([0, recall_share(tokens, False), recall_share(tokens, True)])),
        pin_tokens=tokens // 4,
    )


@given(runs(), limits())
@settings(max_examples=200)
def test_a_pin_is_never_lost_while_it_fits(run, limits):
    messages, needed = run
    for planner, checkpoint, _ in requests(messages, limits):
        text = "\n".join(message["content"] or "" for message in forwarded(messages, planner, checkpoint))
        assert [wanted[:20] for wanted in needed[len(planner.history)] if wanted not in text] == []


@given(runs(), limits(sizes=(500, 900, 3000), messages=(6, 9, 14, 10**6)))
@settings(max_examples=300)
def test_pins_break_no_limit_pair_or_order_however_little_room_there_is(run, limits):
    messages, _ = run
    for planner, checkpoint, _ in requests(messages, limits):
        sent = forwarded(messages, planner, checkpoint)
        assert sum(CHAT.read(message).tokens(count) for message in sent) + checkpoint.summary_limit <= limits.tokens
        assert len(sent) + checkpoint.has_folded <= limits.messages
        assert not broken_pairs(lines_of("chat", {"messages": sent}))
        assert sent[0]["role"] == "user"
        neighbours = [(first["role"], first["content"], second["role"]) for first, second in pairwise(messages)]
        for first, second in pairwise(sent):
            if (first["role"], second["role"]) in (("user", "user"), ("assistant", "assistant"), ("tool", "user")):
                # Only where the client's own history had the two side by side.
                own = [
                    content
                    for before, content, after in neighbours
                    if (before, after) == (first["role"], second["role"])
                ]
                assert any(first["content"][-20:] == content[-20:] for content in own)


@given(runs(), limits())
def test_the_prefix_is_stable_between_compressions(run, limits):
    messages, _ = run
    before = []
    for planner, checkpoint, compressed in requests(messages, limits):
        sent = forwarded(messages, planner, checkpoint)
        assert compressed or sent[: len(before)] == before
        before = sent
