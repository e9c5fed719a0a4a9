"""A provider that signs each thinking block with everything before it, and refuses one whose prompt has changed."""

import hashlib
import json

import pytest

from context_proxy.protocols.cache_marks import without_cache_marks
from testbed.provider import error
from testbed.replies import Say
from tests.support.clients import MARKER, assistant, prose, result, system, turns, user

LOOK = {"name": "look", "input_schema": {"type": "object"}}


def blocks_of(body):
    for message in map(without_cache_marks, body["messages"]):
        content = message["content"]
        yield from [{"type": "text", "text": content}] if isinstance(content, str) else content


def signature(body, blocks):
    return hashlib.sha256(json.dumps([body.get("system"), body.get("tools"), blocks]).encode()).hexdigest()[:8]


def thoughts(seen):
    return [block["thinking"] for block in blocks_of(seen.body) if block["type"] == "thinking"]


class Agent:
    def __init__(self, rig, provider):
        self.client, self.provider = rig.client(protocol="messages", tools=[LOOK]), provider
        self.history, self.written = [], []
        provider.answer = self._answer

    def _answer(self, seen):
        blocks = list(blocks_of(seen.body))
        for index, block in enumerate(blocks):
            if block["type"] == "thinking" and block["thinking"] != signature(seen.body, blocks[:index]):
                return error(400, "The block is bound to a different conversation.")
        self.written.append(signature(seen.body, blocks))
        if blocks[-1].get("text", "").endswith("?"):
            return Say("So.", thinking=self.written[-1])
        return Say("", [(f"c{len(self.written)}", "look", {})], thinking=self.written[-1])

    def send(self, *messages, **extra):
        """Returns the thinking that the provider got."""
        self.history += messages
        self.history.append(assistant(self.client.send(self.history, **extra).json()["content"]))
        assert not any(seen.refused for seen in self.provider.seen)
        return thoughts(self.provider.last)

    def step(self, words=5, *more, **extra):
        return self.send(result(f"c{len(self.written)}", prose(len(self.written), words)), *more, **extra)


@pytest.fixture
def agent(start, provider):
    rig = start(model="anthropic/claude-opus-5-5", protocols=["messages"], recall={"max_tokens": 200})
    return Agent(rig, provider)


def test_thinking_is_kept_from_one_compression_to_the_next(agent, provider):
    agent.send(user("Go."))
    before, compressions = [], 0
    for _ in range(25):
        kept = agent.step(120)
        if agent.client.http.get("/context/conversations/talk/requests").json()["data"][-1]["compression"]:
            compressions += 1
        else:
            assert kept == [*before, agent.written[-2]]
        before = kept
    assert compressions > 1
    assert MARKER in provider.last.text


def test_withdrawn_passages_cost_only_the_thinking_after_them(agent, provider):
    agent.send(user("The code is quokka."), assistant("Kept."), *turns(40), user("Hm?"))
    assert agent.send(user("Eh?")) == agent.written[:1]
    assert agent.send(user("Which code?")) == agent.written[:2]
    assert "quokka" in provider.last.lines[-1].text
    assert agent.send(user("Oh?")) == agent.written[:2]
    assert agent.send(user("Ah?")) == [*agent.written[:2], agent.written[3]]


@pytest.mark.parametrize("change", ["tools", "system", "ending"])
def test_a_change_of_the_clients_makes_it_stale(agent, change):
    agent.send(system("Be brief."), *turns(40), user("Go."))
    assert agent.step(5, user("A reminder.")) == agent.written[:1]
    if change == "tools":
        agent.client.extra["tools"] = [LOOK, {**LOOK, "name": "other"}]
    elif change == "system":
        agent.history[0] = system("Be thorough.")
    else:
        del agent.history[-2]
    assert agent.written[1] not in agent.step()
    assert agent.step()[-1] == agent.written[2]


def test_thinking_that_was_written_after_a_summary_stays_out_when_the_history_fits_again(agent, provider):
    agent.send(*turns(11), user("Go."), max_tokens=1000)
    assert MARKER in provider.last.text
    assert agent.step(max_tokens=10) == []
    assert MARKER not in provider.last.text
    assert agent.step(max_tokens=10) == agent.written[1:2]
