"""Where a history may be cut. What belongs together is known here from how each history is built."""

import random

import pytest

from context_proxy.planning.compression import safe_cuts
from tests.support.clients import assistant, call, result, user
from tests.support.paths import path_of


def cuts_of(items, protocol, earliest=0):
    return list(safe_cuts(path_of(items, protocol), earliest))


def block(kind, **fields):
    return [{"type": kind, **fields}]


def chat_step(n):
    """The user speaks while a tool runs."""
    return [call(f"c{n}"), user("Hurry."), result(f"c{n}", "ok")]


def messages_step(n):
    """A tool that the provider runs answers in the next reply."""
    return [
        assistant(block("server_tool_use", id=f"s{n}", name="web_search", input={})),
        user("And?"),
        assistant(block("web_search_tool_result", tool_use_id=f"s{n}", content=[])),
    ]


def responses_step(n):
    """One reply is several items, and its results come in another order."""
    calls = [{"type": "function_call", "call_id": f"{name}{n}", "name": "look", "arguments": "{}"} for name in "ab"]
    results = [{"type": "function_call_output", "call_id": f"{name}{n}", "output": "ok"} for name in "ba"]
    return [{"type": "reasoning", "id": f"r{n}", "summary": []}, *calls, *results]


STEPS = {"chat": chat_step, "messages": messages_step, "responses": responses_step}


@pytest.mark.parametrize("protocol", STEPS)
def test_no_cut_falls_inside_a_step(protocol):
    step = STEPS[protocol](0)
    assert cuts_of([user("Go."), *step, user("Thanks.")], protocol) == [len(step) + 1, 0]


@pytest.mark.parametrize("protocol", STEPS)
@pytest.mark.parametrize("seed", range(10))
def test_cuts_fall_before_each_question_and_between_steps(protocol, seed):
    chance, items, expected = random.Random(seed), [], []
    for question in range(6):
        expected.append(len(items))
        items.append(user(f"Question {question}"))
        for step in range(chance.randint(1, 3)):
            if step:
                expected.append(len(items))
            items += STEPS[protocol](len(items))
    earliest = chance.choice(expected)

    assert cuts_of(items, protocol, earliest) == [cut for cut in reversed(expected) if cut >= earliest]
