"""Real coding agents under `context-proxy run`. Set CLAUDE, CODEX or OPENCODE to the program from npm.

Each agent works through two long turns, compacts its history, and is asked about a fact from its first steps. That
happens once, and the tests read what the provider got.
"""

import json
import os
import re
from typing import NamedTuple

import pytest
from PIL import Image

from testbed.provider import Provider
from testbed.replies import Say
from testbed.seen import Seen
from tests.opt_in.agents import KEY, LIMIT, ClaudeCode, Codex, OpenCode, stored_conversations
from tests.support.clients import MARKER, prose

STEPS = 26
TASKS = (
    "Read the first half of the report, and change no file.",
    "List whatever topics are missing from later chapters.",
)
RULE = "Never run migrations against production."
FACT, QUESTION = "The staging vault code is quokka-7391.", "What is the staging vault code?"
CLIENT_SUMMARY = (
    "<summary>The user asked for both halves of the report to be read, and every part of it was read in order. "
    "The parts are plain text files in the project's folder, each of about forty lines. The to-do list was brought up "
    "to date twice along the way, and the figures in the later chapters were compared with those in the earlier ones. "
    "No file was changed, and nothing remains to be done.</summary>"
)
ASKS_FOR_SUMMARY = re.compile(
    "create a detailed summary of the conversation|CONTEXT CHECKPOINT COMPACTION|Here is the conversation so far"
)
RECALLED = re.compile("Earlier messages, quoted word for word.*?END OF RECORD", re.DOTALL)


class Step(NamedTuple):
    """A request of the agent's main loop, and what it should hold."""

    seen: Seen
    task: str
    to_do: str | None


class Session:
    """The model's side is a script, which goes on whatever its prompt holds."""

    def __init__(self, agent, provider):
        self.agent, self.provider = agent, provider
        self.steps, self.compactions = [], []
        self._script, self._task, self._to_do = [], None, None
        provider.answer = self._answer

    def work(self, turn):
        self._task = TASKS[turn]
        for number in range(turn * STEPS, (turn + 1) * STEPS):
            lines = [FACT] if number == 1 else []
            lines += [prose(f"{number}.{line}", 30) for line in range(40)]
            (self.agent.work / f"part{number}.txt").write_text("\n".join(lines))
            if number in (0, 5, STEPS + 5):  # so the second turn starts with the list of the first
                item = f"Check the figures from part {number} on"
                self._script.append((self.agent.to_do(item), item))
            if number % STEPS == 2:  # which puts a note of the client's, in the user's role, inside the run
                self._script.append((self.agent.skill_or_image(), None))
            self._script.append((self.agent.read(f"part{number}.txt"), None))
        assert "That is done." in self.agent.ask(self._task)
        assert not self._script
        self._task = None

    def _answer(self, seen):
        if any(ASKS_FOR_SUMMARY.search(line.text) for line in seen.lines[-2:]):
            self.compactions.append(seen)
            return Say(CLIENT_SUMMARY)
        if not seen.body.get("tools"):
            return Say("A title")
        if self._task:
            self.steps.append(Step(seen, self._task, self._to_do))
        if not self._script:
            return Say("That is done.")
        (name, arguments), item = self._script.pop(0)
        self._to_do = item or self._to_do
        # Old results can be stubbed, but the model's own words leave a prompt only when their turns are folded.
        return Say(prose(len(self.steps), 1000), [(f"call_{len(self.steps):04}", name, arguments)])


@pytest.fixture(scope="module", params=[ClaudeCode, Codex, OpenCode], ids=lambda kind: kind.variable.lower())
def session(request, tmp_path_factory):
    if request.param.variable not in os.environ:
        pytest.skip(f"opt in with {request.param.variable}")
    with Provider() as provider:
        agent = request.param(tmp_path_factory.mktemp("agent"), provider)
        (agent.work / agent.rules_file).write_text(RULE)
        Image.new("RGB", (64, 64), "red").save(agent.work / "logo.png")
        session = Session(agent, provider)
        session.work(0)
        session.work(1)
        yield session


@pytest.fixture(scope="module")
def compacted(session):
    session.agent.compact()
    session.agent.ask(QUESTION)
    return session


def lacking(session, holds):
    return [number for number, step in enumerate(session.steps) if not holds(step)]


def roles_holding(step, text):
    """A recalled quote does not count: it is marked as a record, which the model is told not to obey."""
    return {line.role for line in step.seen.lines if text in RECALLED.sub("", line.text)}


def test_every_tool_ran_and_both_turns_were_folded(session):
    for task in TASKS:
        steps = [step.seen for step in session.steps if step.task == task]
        assert len(steps) > STEPS
        early_reply = next(line.text for line in reversed(steps[2].lines) if line.calls)
        assert MARKER in steps[-1].text
        assert early_reply not in steps[-1].text
    results = [line.text for step in session.steps for line in step.seen.lines if line.results]
    assert any(FACT in text for text in results)
    assert not [text for text in results if re.search("tool_use_error|unsupported call|unavailable tool", text)]
    assert any(re.search("after a seabird|data:image/", json.dumps(step.seen.body)) for step in session.steps)


def test_every_request_fitted_and_came_with_the_agents_own_key(session):
    assert session.provider.summaries
    for seen in session.provider.seen:
        assert not seen.refused
        assert seen.tokens <= LIMIT
        assert seen.headers["authorization"] == f"Bearer {KEY}"
        assert "context-proxy" in seen.headers["via"]


def test_the_task_is_in_every_request(session):
    assert lacking(session, lambda step: "user" in roles_holding(step, step.task)) == []


def test_the_rules_are_in_every_request(session):
    (role,) = roles_holding(session.steps[0], RULE)
    assert lacking(session, lambda step: role in roles_holding(step, RULE)) == []


def test_the_latest_to_do_list_is_in_every_request(session):
    def holds_list(step):
        return step.to_do is None or any(step.to_do in line.arguments for line in step.seen.lines)

    assert lacking(session, holds_list) == []


def test_it_is_one_conversation(compacted):
    (conversation,) = stored_conversations(compacted.agent)
    assert conversation["requests"] > len(compacted.steps)


def test_a_fact_is_recalled_after_the_client_compacts(compacted):
    assert compacted.compactions
    assert not any(seen.refused or seen.tokens > LIMIT for seen in compacted.provider.seen)
    asked = compacted.provider.last
    assert QUESTION in asked.text
    assert "nothing remains to be done" in asked.text
    assert FACT in asked.text
