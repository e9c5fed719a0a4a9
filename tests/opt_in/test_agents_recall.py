"""Real coding agents, whose model calls the recall tool in mid-run. Opt in as for test_agents.py.

The agent reads files until the first ones are stubbed. The model then follows two stubs: one with a look-up alone, and
one with a look-up beside a call of the agent's. The agent finishes, and is resumed for a second turn.
"""

import json
import os
import re
from itertools import pairwise

import pytest

from testbed.provider import Provider
from testbed.replies import Say
from tests.opt_in.agents import LIMIT, ClaudeCode, Codex, OpenCode
from tests.support.clients import prose

NAME = "context_recall"
WAY_BACK = re.compile(rf'{NAME}\(ref="(m[\d.]+)"\)')
ALONE, MIXED = "call_lookup_alone", "call_lookup_mixed"
FACTS = {ALONE: "The staging vault code is quokka-7391.", MIXED: "The backup runs on host petrel-52."}
PARTS = 40  # more than it takes to pass the limit
BEFORE, AFTER, DONE = "Let me look at the first part again.", "I have the code.", "That is done."


class OlderClaudeCode(ClaudeCode):
    """The default model binds its thinking to the prompt before it, which the proxy treats apart. This one does not."""

    def arguments(self, text, flags):
        return super().arguments(text, [*flags, "--model", "claude-opus-5"])


class Session:
    def __init__(self, agent, provider):
        self.agent = agent
        self.requests = []  # of the agent's main loop, with the proxy's further rounds
        self.called_in = {}  # for each look-up, the index of the request whose reply holds it
        self._script = self._replies()
        provider.answer = self._answer
        for number, fact in enumerate([*FACTS.values(), *[""] * PARTS][:PARTS]):
            lines = [prose(f"{number}.{line}", 30) for line in range(30)]
            lines.insert(15, fact)  # where no stub keeps it
            (agent.work / f"part{number}.txt").write_text("\n".join(lines))
        (agent.work / "short.txt").write_text("Nothing more to add.")

    def _answer(self, seen):
        if not seen.body.get("tools"):
            return Say("A title")
        self.requests.append(seen)
        return next(self._script)

    def _replies(self):
        for number in range(PARTS):
            if self._ref_of(part=0) and self._ref_of(part=1):
                break
            yield Say("", [(f"call_part{number}", *self.agent.read(f"part{number}.txt"))])
        else:
            yield Say("No stub named its way back.")
        short = self.agent.read("short.txt")
        yield Say(BEFORE, [self._look_up(ALONE, part=0)], thinking="thought-one")
        yield Say(AFTER, [("call_after", *short)], thinking="thought-two")
        yield Say("", [self._look_up(MIXED, part=1), ("call_beside", *short)])
        yield Say("", [("call_last", *short)])
        while True:
            yield Say(DONE)

    def _ref_of(self, part):
        way_back = WAY_BACK.search(result_of(f"call_part{part}", self.requests[-1]))
        return way_back and way_back[1]

    def _look_up(self, call_id, part):
        self.called_in[call_id] = len(self.requests) - 1
        return call_id, NAME, {"ref": self._ref_of(part)}


def result_of(call_id, seen):
    return "".join(line.text for line in seen.lines if call_id in line.results)


def without_cache_marks(value):
    """They move on with each request, and are no part of the prefix that a provider matches."""
    if isinstance(value, list):
        return [without_cache_marks(item) for item in value]
    if isinstance(value, dict):
        return {name: without_cache_marks(item) for name, item in value.items() if name != "cache_control"}
    return value


def items(seen):
    """Claude Code turns a string into a text block when it has a cache mark to put on it, and then back again."""
    return [
        {**item, "content": [{"type": "text", "text": item["content"]}]}
        if isinstance(item.get("content"), str)
        else item
        for item in without_cache_marks(seen.body.get("messages") or seen.body["input"])
    ]


@pytest.fixture(scope="module", params=[ClaudeCode, OlderClaudeCode, Codex, OpenCode], ids=lambda kind: kind.__name__)
def session(request, tmp_path_factory):
    if request.param.variable not in os.environ:
        pytest.skip(f"opt in with {request.param.variable}")
    with Provider() as provider:
        session = Session(request.param(tmp_path_factory.mktemp("agent"), provider), provider)
        assert DONE in session.agent.ask("Read the report, and change no file.")
        assert DONE in session.agent.ask("Is anything left?")
        assert not any(seen.refused or seen.tokens > LIMIT for seen in provider.seen)
        yield session


@pytest.mark.parametrize("call_id", FACTS)
def test_the_model_gets_the_stubbed_text_and_keeps_it(session, call_id):
    asked, *later = session.requests[session.called_in[call_id] :]
    assert FACTS[call_id] not in asked.text
    assert len(later) >= 3
    for seen in later:
        assert FACTS[call_id] in result_of(call_id, seen)


def test_the_agent_runs_its_own_calls(session):
    for call_id in ("call_after", "call_beside", "call_last"):
        assert result_of(call_id, session.requests[-1])
    assert "Nothing more to add." in result_of("call_after", session.requests[-1])


def test_each_request_goes_on_from_the_one_before(session):
    requests = session.requests[session.called_in[ALONE] :]
    for before, after in pairwise(requests):
        assert without_cache_marks(after.body["tools"]) == without_cache_marks(before.body["tools"])
        assert items(after)[: len(items(before))] == items(before)


def test_each_round_is_replayed_once_with_its_signed_thinking(session):
    prompt = json.dumps(items(session.requests[-1]))
    for text in (BEFORE, AFTER, "signed:thought-one", "signed:thought-two"):
        assert prompt.count(text) == 1
    assert prompt.index("signed:thought-one") < prompt.index(FACTS[ALONE]) < prompt.index("signed:thought-two")


def test_the_agent_never_sees_the_tool(session):
    agent = session.agent
    proxys_own = agent.home / ".local/share/context-proxy"
    files = [path for path in agent.home.rglob("*") if path.is_file() and proxys_own not in path.parents]
    kept = {"its output": agent.printed.encode()} | {str(path): path.read_bytes() for path in files}

    def holding(text):
        return [name for name, data in kept.items() if text.encode() in data]

    assert set(holding("call_beside")) - {"its output"}, "its transcript is among these files"
    assert set(holding(BEFORE)) - {"its output"}
    for hidden in (NAME, ALONE, MIXED):
        assert holding(hidden) == []
